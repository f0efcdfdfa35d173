"""The code in the guide to the REST API does what the guide says."""

import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

from onbeat import Scheduler
from onbeat.testing import Harness
from tests.manual.pages import run_page

pytestmark = pytest.mark.slow
TOKEN = "a-long-and-random-secret"


def test_the_mounted_console_answers_to_the_token(monkeypatch):
    monkeypatch.setenv("ONBEAT_TOKEN", TOKEN)
    app, site = Scheduler("memory://"), Starlette()
    app.task(name="eu/report")(lambda: None)
    with Harness(app):
        run_page("rest.md", monkeypatch, app=app, site=site)
        with TestClient(site) as client:
            path = "/ops/onbeat/api/v1/jobs/-?name=eu/report"
            assert client.get(path).status_code == 401
            reply = client.get(path, headers={"Authorization": f"Bearer {TOKEN}"})
        site.routes[0].app.close()
    assert reply.json()["name"] == "eu/report"
