"""Limits and partitions through REST and on the pages."""

import pytest

from tests.web.support import API, refused

pytestmark = pytest.mark.slow

TENANT = "ann@example.com/<b>"


def enqueue(operator, **options):
    return operator.write("jobs/charge/enqueue", {"arguments": [1], **options})["id"]


def set_partition(operator, verb):
    reply = operator.post(f"{API}/jobs/charge/partitions/{verb}", params={"partition": TENANT})
    return reply.json()["changed"]


def test_pausing_a_partition_holds_back_only_its_runs(shop, operator):
    shop.is_declining = False
    assert [set_partition(operator, "pause") for _ in "12"] == [True, False]
    held, other = enqueue(operator, partition=TENANT), enqueue(operator, partition=7)
    shop.advance("10s")
    run = operator.read(f"runs/{held}")
    assert (run["partition"], run["reason"]) == (TENANT, "its partition was paused by api")
    assert operator.read(f"runs/{other}")["state"] == "succeeded"
    assert list(operator.read("jobs/charge")["paused_partitions"]) == [TENANT]
    assert [set_partition(operator, "resume") for _ in "12"] == [True, False]
    shop.advance("10s")
    assert operator.read(f"runs/{held}")["state"] == "succeeded"


def test_a_viewer_sees_no_partition(shop, operator, viewer):
    set_partition(operator, "pause")
    run = enqueue(operator, partition=TENANT)
    routes = "jobs", "jobs/charge", "runs", f"runs/{run}", "queue", "queues", "changes", "doctor"
    pages = "/", "/jobs", "/job?name=charge", f"/run?id={run}", "/runs", "/queue", "/audit"
    for path in [*(f"{API}/{route}" for route in routes), *pages, "/metrics"]:
        reply = viewer.get(path)
        assert (reply.status_code, "example.com" in reply.text) == (200, False), path
    assert "ann@example.com/&lt;b&gt;" in operator.get("/job?name=charge").text


def test_overriding_limits(shop, operator):
    url = f"{API}/jobs/charge/override"
    assert operator.put(url, json={"rate": "1/m", "concurrency": 2}).json() == {"changed": True}
    job = operator.read("jobs/charge")
    assert job["limits"] == {"concurrency": "2", "rate": "1/m"}
    assert job["limits_overridden"]["by"] == "api"
    refused(operator.put(url, json={"rate": "often"}), 400)
    refused(operator.put(f"{API}/jobs/report/override", json={"rate": "1/m"}), 400)
    assert operator.delete(url).json() == {"changed": True}
    assert operator.read("jobs/charge")["limits"] == {}


def test_enqueue_takes_the_options_of_a_call(shop, operator):
    run = operator.read(f"runs/{enqueue(operator, delay='1m', expires=30)}")
    assert run["expires"] == "2030-01-07T00:01:30Z"
    for options in ({"key": 1, "unique_for": "1h"}, {"key": 2, "delay": 5, "max_delay": "1m"}):
        assert enqueue(operator, **options) == enqueue(operator, **options)
