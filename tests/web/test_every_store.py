"""One operator's morning on each store."""

import re
from urllib.parse import urlsplit

import pytest

from onbeat import Locks
from tests.web.support import API, refused, routes_of

pytestmark = pytest.mark.slow


@pytest.fixture
def url(any_store_url):
    return any_store_url


def test_reading_and_steering(url, shop, console, operator, viewer, namespace):
    failed = shop.failures(3)
    assert sorted(p["items"][0]["id"] for p in viewer.pages("dead-letters", limit=1)) == sorted(
        failed
    )
    shop.is_declining = False
    operator.write("runs/retry", {"ids": failed[:2]})
    for key in ("é/1", "é/2"):
        operator.write("jobs/charge/enqueue", {"arguments": [9], "key": key, "delay": "1h"})
    operator.write("jobs/charge/cancel", {"key": "é/1"})
    assert [each["key"] for each in operator.items("queue")] == [None, None, "é/2"]
    operator.write("jobs/report/pause")
    operator.write("jobs/report/run-now")
    operator.write("jobs/sync/override", {"schedule": "every 5s", "shards": 3}, "PUT")
    operator.write("stored-jobs/%C3%A9%2Fx", {"table": {"command": "true", "every": "1h"}}, "PUT")
    shop.advance("7s")
    assert (len(shop.charged), shop.cluster.started("report")) == (2, [2])
    assert [len(each["runs"]) for each in viewer.items("jobs/sync/windows")] == [3]
    operator.write("nodes/a/drain")
    with Locks(url) as locks:
        assert locks.lock(f"{namespace}:é").try_acquire()
        (held,) = viewer.items("locks", prefix=namespace)
        operator.write("locks/-/force-open", name=held["name"])
        assert viewer.items("locks", prefix=namespace) == []
    assert [action for action, _, _ in viewer.audit()] == [
        *("retry runs", "enqueue", "enqueue", "cancel key", "pause", "run now", "override"),
        *("import", "drain", "force open"),
    ]

    password, batch = urlsplit(url).password, shop.app.batch([shop.charge.prepare(1)])
    for method, route in routes_of(console):
        if method == "GET" and route.startswith((API, "/metrics", "/readyz")):
            name = (
                "%C3%A9%2Fx" if "stored" in route else "charge" if "schedules" in route else "sync"
            )
            path = route.format(name=name, batch_id=batch.id, run_id=failed[2])
            response = operator.get(re.sub("preview$", "preview?schedule=@daily", path))
            assert response.status_code == 200, (path, response.text)
            assert not password or f":{password}@" not in response.text


def test_text_that_a_store_cannot_hold_is_not_taken_for_an_outage(shop, operator):
    for text in ("a\0b", "é" * 300):
        for path, option in [
            *(("runs", "job"), ("queue", "job"), ("queue", "key"), ("locks", "prefix")),
            *(("jobs/-", "name"), ("jobs/charge/schedules", "after"), ("runs", "after")),
        ]:
            assert refused(operator.get(f"{API}/{path}", params={option: text}), 400)
