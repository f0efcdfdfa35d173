import json
import re
from pathlib import Path

import pytest

from tests.web.support import API, routes_of

pytestmark = pytest.mark.slow


@pytest.fixture
def document(viewer):
    return viewer.read("openapi.json")


def operations(document):
    paths = document["paths"]
    return {(method.upper(), path): each for path in paths for method, each in paths[path].items()}


def resolved(document, reference):
    for key in reference.split("/")[1:]:
        document = document[key]
    return document


def test_it_describes_each_route_of_the_api_and_no_other(console, document):
    routes = {route for route in routes_of(console) if route[1].startswith(API)}
    assert operations(document).keys() == routes - {("GET", f"{API}/openapi.json")}


def test_each_operation_has_its_own_id_its_parameters_and_its_refusals(document):
    described = operations(document)
    assert len({each["operationId"] for each in described.values()}) == len(described)
    for (method, path), each in described.items():
        in_path = [one["name"] for one in each["parameters"] if one["in"] == "path"]
        assert in_path == re.findall(r"{(\w+)}", path)
        assert each["summary"]
        assert {"200", "401", *([] if method == "GET" else ["403", "413"])} <= set(
            each["responses"]
        )
    assert document["security"] == [{"token": []}]


def test_each_reference_resolves_and_has_a_name_that_generators_accept(document):
    references = set(re.findall(r'"\$ref": "([^"]+)"', json.dumps(document)))
    assert "#/components/schemas/RunRecord" in references
    for reference in references:
        assert resolved(document, reference)
        assert re.fullmatch(r"#/components/\w+/[\w.-]+", reference)


def test_replies_have_the_fields_that_it_says(shop, viewer, document):
    shop.failures(1)
    for path in ("jobs", "runs", "nodes"):
        content = document["paths"][f"{API}/{path}"]["get"]["responses"]["200"]["content"]
        page = resolved(document, content["application/json"]["schema"]["$ref"])["properties"]
        item = resolved(document, page["items"]["items"]["$ref"])["properties"]
        reply = viewer.read(path)
        assert (reply.keys(), reply["items"][0].keys()) == (page.keys(), item.keys())


def test_the_manual_names_each_path(document):
    manual = (Path(__file__).parents[2] / "docs/reference/routes.md").read_text()
    routes = {(method.upper(), path) for path, each in document["paths"].items() for method in each}
    assert set(re.findall(r"^### `([A-Z]+) (\S+)`\n\n\w", manual, re.MULTILINE)) == routes
