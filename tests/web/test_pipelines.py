"""Batches, graphs and steps through REST and on the pages."""

import pytest

from onbeat import current_run
from tests.web.support import API, refused

pytestmark = pytest.mark.slow

SECRET = "ann@example.com"


def test_a_batchs_progress_its_failed_members_and_its_cancelling(shop, operator, viewer):
    calls = [shop.charge.prepare(1, SECRET), shop.charge.using(delay="1h").prepare(2)]
    batch = shop.app.batch(calls, then=shop.charge.prepare(3), key=SECRET)
    shop.advance("2s")
    (listed,) = operator.items("batches")
    assert listed == operator.read(f"batches/{batch.id}")
    assert [listed[name] for name in ("state", "key", "total", "failed")] == [
        "running",
        SECRET,
        2,
        1,
    ]
    (failed,) = operator.items(f"batches/{batch.id}/failed")
    assert (failed["batch"], failed["reason"]) == (batch.id, f"ValueError: declined {SECRET}")
    assert "0 of 2 succeeded, 1 failed" in operator.get("/batches").text
    assert f"declined {SECRET}" in operator.get(f"/batch?id={batch.id}").text
    routes = "batches", f"batches/{batch.id}", f"batches/{batch.id}/failed"
    for path in ["/batches", f"/batch?id={batch.id}", *(f"{API}/{each}" for each in routes)]:
        reply = viewer.get(path)
        assert (reply.status_code, SECRET in reply.text) == (200, False), path

    assert operator.write(f"batches/{batch.id}/cancel") == {"changed": True, "count": 1}
    assert operator.read(f"batches/{batch.id}")["then_id"]
    assert operator.audit() == [("cancel batch", batch.id, "1")]
    refused(operator.get(f"{API}/batches/unknown"), 404)


def test_a_runs_steps(cluster, operator, viewer):
    app = cluster.app()
    work = app.task(name="work")(
        lambda: current_run().step(f"mail {SECRET}", lambda: SECRET) and None
    )
    run = work.enqueue()
    cluster.start(app)
    (step,) = operator.items(f"runs/{run.id}/steps")
    assert (step["name"], step["result"]) == (f"mail {SECRET}", f'"{SECRET}"')
    assert f"mail {SECRET}" in operator.get(f"/run?id={run.id}").text
    for path in (f"/run?id={run.id}", f"{API}/runs/{run.id}/steps"):
        assert "(hidden 1)" in (text := viewer.get(path).text)
        assert SECRET not in text


def test_a_jobs_graph(cluster, operator):
    app = cluster.app()
    app.every("1m", name="orders")(cluster.handler())
    app.every("1m", name="refunds")(cluster.handler("30s"))
    app.job(name="reconcile", after=["orders", "refunds"])(cluster.handler())
    cluster.start(app)
    cluster.advance("125s")
    assert operator.read("jobs/reconcile/graph") == {
        "windows": ["2030-01-07T00:01:00Z", "2030-01-07T00:02:00Z"],
        "jobs": [
            {"name": "orders", "after": [], "fates": ["succeeded", "succeeded"]},
            {"name": "refunds", "after": [], "fates": ["succeeded", "running"]},
            {"name": "reconcile", "after": ["orders", "refunds"], "fates": ["succeeded", None]},
        ],
    }
    page = operator.get("/job?name=reconcile").text
    assert "it waits for refunds" in page
    assert "after orders, refunds" in page
