"""`onbeat doctor`."""

import json

import pytest

from onbeat import Scheduler
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

STORE = "sqlite:///shop.db"


def test_a_healthy_cluster_and_a_warning_give_status_0(onbeat):
    app = Scheduler(STORE)
    app.every("1h", name="report")(lambda: None)
    with app, app.admin as admin:
        wait_for(admin.nodes, "the node")
        result = onbeat("doctor", "--store", STORE)
        assert (result.status, result.out[:16]) == (0, "Nothing is wrong")
        onbeat("pause", "--all", "--store", STORE)
        result = onbeat("doctor", "--store", STORE)
    assert result.status == 0
    assert result.out.splitlines()[-1].startswith("1 warning in namespace 'default'")


def test_an_error_has_a_cause_and_a_remedy_and_gives_status_1(onbeat, declare):
    app = Scheduler(STORE)
    app.every("1h", name="report")(lambda: None)
    with app.admin:
        declare(app)
    result = onbeat("doctor", "--store", STORE)
    summary, cause, remedy, _, verdict = result.out.splitlines()
    assert (result.status, summary) == (1, "error   No node is running [no-nodes]")
    assert (cause.split()[0], remedy.split()[0]) == ("Cause:", "Remedy:")
    assert verdict.startswith("1 error")


def test_the_dump_has_no_secret(onbeat, postgres, namespace):
    app = Scheduler(postgres.url, namespace=namespace)

    @app.task(description="hunter2")
    def charge(card: str):
        raise ValueError(card)

    with app, app.admin as admin:
        admin.put_job("backup", {"every": "1h", "command": "backup hunter2"})
        charge.using(key="hunter2").enqueue("hunter2")
        charge.using(key="hunter2-b", delay="1h").enqueue("hunter2")
        wait_for(lambda: admin.runs(state="failed"), "the failure")
        result = onbeat("doctor", "--json", "--store", postgres.url, "--namespace", namespace)
    dump = json.loads(result.out)
    assert [job["name"] for job in dump["jobs"]] == ["backup", "charge"]
    assert dump["server"]["server"].startswith("PostgreSQL")
    assert (len(dump["nodes"]), dump["queues"][0]["pending"]) == (1, 1)
    assert {"python", "onbeat", "psycopg"} <= dump["versions"].keys()
    assert "hunter2" not in result.out + result.err
    assert postgres.password not in result.out + result.err


def test_a_store_that_is_away_is_a_finding(onbeat, unreachable_url):
    result = onbeat("doctor", "--json", "--store", unreachable_url)
    assert [each["code"] for each in json.loads(result.out)["findings"]] == ["store-away"]
    assert result.status == 1
    assert "hunter2" not in result.out + result.err


def test_it_creates_no_file(onbeat, folder):
    assert "there is no file" in onbeat("doctor", "--store", STORE).refusal()
    assert list(folder.iterdir()) == []
