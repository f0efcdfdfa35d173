"""The commands for batches, graphs and steps."""

import json
import secrets

import pytest

from onbeat import current_run
from tests.engine.conftest import _cluster


@pytest.fixture
def cluster(namespace, monkeypatch, caplog):
    monkeypatch.setenv("ONBEAT_STORE", url := f"memory://{secrets.token_hex(6)}")
    monkeypatch.setenv("ONBEAT_NAMESPACE", namespace)
    yield from _cluster(url, namespace, caplog)


def rows(result):
    assert result.status == 0, result.err
    return [line.split() for line in result.out.splitlines()[1:]]


def test_listing_and_cancelling_a_batch(onbeat, cluster):
    app = cluster.app()
    divide = app.task(name="divide")(lambda by: 1 / by)
    batch = app.batch(
        [*map(divide.prepare, (1, 0)), divide.using(delay="1h").prepare(2)], key="sums"
    )
    cluster.start(app)
    ((batch_id, _, _, *rest),) = rows(onbeat("batches"))
    assert (batch_id, rest) == (batch.id, ["sums", "running", "3", "1", "1", "divide"])
    assert "ZeroDivisionError" in onbeat("batches", batch.id, "--failed").out
    assert "and 1 member with it" in onbeat("cancel-batch", batch.id).out
    assert "nothing changed" in onbeat("cancel-batch", batch.id).out
    assert json.loads(onbeat("batches", batch.id, "--json").out)[0]["failed"] == 2
    assert [onbeat(*each.split()).status for each in ("batches --failed", "batches x")] == [2, 2]


def test_a_graph_and_a_runs_steps(onbeat, cluster):
    app = cluster.app()
    app.every("2s", name="orders")(lambda: current_run().step("load", lambda: {"rows": 3}))
    app.every("2s", name="refunds")(lambda: 1 / 0)
    app.job(name="reconcile", after=["orders", "refunds"])(lambda: None)
    cluster.start(app)
    cluster.advance("3s")
    assert [row[:2] for row in rows(onbeat("graph", "reconcile"))] == [
        ["orders", "succeeded"],
        ["refunds", "failed"],
        ["reconcile", "skipped"],
    ]
    assert json.loads(onbeat("graph", "reconcile", "--json").out)[-1] == {
        "name": "reconcile",
        "after": ["orders", "refunds"],
        "windows": {"2030-01-07T00:00:02Z": "skipped"},
    }
    (run,) = cluster.admin.runs(job="orders")
    assert rows(onbeat("steps", run.id))[0][:2] == ["load", "1"]
    assert json.loads(onbeat("steps", run.id, "--json").out)[0]["result"] == {"rows": 3}
