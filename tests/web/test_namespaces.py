import pytest

from onbeat import Admin, Scheduler
from onbeat.web.namespaces import MOST_OPEN
from tests.web.support import API, TOKEN, refused

pytestmark = pytest.mark.slow


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path / 'onbeat.db'}"


def deploy(url, *namespaces):
    for namespace in namespaces:
        with Admin(url, namespace=namespace) as admin:
            admin.put_job("backup", {"command": "true", "every": "1h", "description": namespace})


def test_a_request_reads_and_changes_only_the_namespace_that_it_names(web, url):
    deploy(url, "default", "staging")
    web.console(url)
    operator = web.client(TOKEN)
    assert operator.items("namespaces") == ["default", "staging"]
    operator.write("jobs/backup/pause", namespace="staging")
    assert operator.read("jobs/backup")["state"] == "active"
    assert operator.read("jobs/backup", namespace="staging")["state"] == "paused"
    assert operator.items("changes", namespace="staging")[0]["by"] == "api"
    assert operator.audit() == [("import", "backup", "added")]
    metrics = operator.get("/metrics?namespace=staging").text
    assert ('namespace="staging"' in metrics, 'namespace="default"' in metrics) == (True, False)


def test_a_mistyped_namespace_is_not_created(web, url):
    deploy(url, "default")
    web.console(url)
    operator = web.client(TOKEN)
    assert "it has default" in refused(operator.post(f"{API}/pause?namespace=defualt"), 404)
    assert operator.items("namespaces") == ["default"]
    assert operator.read("summary")["paused"] is None
    # Only a visitor may learn which there are.
    refused(web.client().get(f"{API}/jobs?namespace=defualt"), 401)


def test_a_console_can_be_limited_to_some_namespaces(web, url):
    deploy(url, "default", "staging", "payroll")
    web.console(url, namespaces=["staging"])
    operator = web.client(TOKEN)
    assert operator.items("namespaces") == ["staging"]
    assert operator.read("jobs/backup")["description"] == "staging"
    for path in (f"{API}/jobs", "/metrics", "/jobs"):
        for namespace in ("default", "payroll"):
            assert operator.get(path, params={"namespace": namespace}).status_code == 404
    assert "payroll" not in operator.get("/jobs").text


@pytest.mark.parametrize("by_admin", [False, True])
def test_an_applications_console_shows_only_its_namespace_unless_widened(web, url, by_admin):
    deploy(url, "default", "shop", "payroll")
    app, operator = Scheduler(url, namespace="shop"), web.client(TOKEN)
    web.callback(app.admin.close)
    source = app.admin if by_admin else app
    web.console(source)
    assert operator.items("namespaces") == ["shop"]
    refused(operator.get(f"{API}/jobs?namespace=payroll"), 404)
    refused(operator.post(f"{API}/pause?namespace=payroll"), 404)
    web.console(source, namespaces=["shop", "payroll"])
    assert operator.items("namespaces") == ["payroll", "shop"]
    web.console(source, namespaces="all")
    assert operator.items("namespaces") == ["default", "payroll", "shop"]
    assert operator.read("jobs/backup")["description"] == "shop"


def test_there_may_be_more_namespaces_than_it_keeps_open(web, url):
    namespaces = [f"tenant-{number}" for number in range(MOST_OPEN + 1)]
    deploy(url, *namespaces)
    web.console(url)
    operator = web.client(TOKEN)
    for namespace in [*namespaces, namespaces[0]]:
        assert operator.read("jobs/backup", namespace=namespace)["description"] == namespace
