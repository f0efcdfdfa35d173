"""Each write: what it does to a cluster, and what the audit log then says."""

from datetime import timedelta

import pytest

from onbeat import Locks
from tests.support.cluster import START
from tests.web.support import API, refused

pytestmark = pytest.mark.slow

CHANGED, UNCHANGED = {"changed": True}, {"changed": False}


def test_pause_and_resume(shop, operator):
    assert [operator.write("jobs/report/pause") for _ in "12"] == [CHANGED, UNCHANGED]
    job = operator.read("jobs/report")
    assert (job["state"], job["paused"]) == ("paused", {"by": "api", "at": "2030-01-07T00:00:00Z"})
    shop.advance("90s")
    assert [operator.write("jobs/report/resume") for _ in "12"] == [CHANGED, UNCHANGED]
    shop.advance("1m")
    assert shop.cluster.started("report") == [120]
    assert operator.audit() == [("pause", "report", None), ("resume", "report", None)]


def test_pausing_a_group_and_everything(shop, operator, namespace):
    def paused():
        return [each["name"] for each in operator.items("jobs", state="paused")]

    assert operator.write("groups/mail/pause") == operator.write("pause") == CHANGED
    assert paused() == ["charge", "export", "report", "sync"]
    assert (operator.write("resume"), paused()) == (CHANGED, ["report"])
    assert (operator.write("groups/mail/resume"), paused()) == (CHANGED, [])
    assert operator.audit() == [
        ("pause group", "mail", None),
        ("pause everything", namespace, None),
        ("resume everything", namespace, None),
        ("resume group", "mail", None),
    ]


def test_a_pause_that_names_its_job_in_the_wrong_place_pauses_nothing(shop, operator):
    refused(operator.post(f"{API}/pause", json={"job": "report"}), 400)
    refused(operator.post(f"{API}/pause?job=report"), 400)
    refused(operator.post(f"{API}/jobs//pause"), 404)
    assert operator.audit() == []


def test_run_now_and_cancel(shop, operator):
    run_id = operator.write("jobs/export/run-now")["id"]
    shop.advance("2s")
    run = operator.read(f"runs/{run_id}")
    assert (run["state"], run["node"], run["request"]) == ("running", "a", "run now by api")
    assert operator.write(f"runs/{run_id}/cancel") == CHANGED | {
        "remark": "the run was told to stop, and goes on until its handler notices"
    }
    shop.advance("20s")
    run = operator.read(f"runs/{run_id}")
    assert (run["state"], run["reason"]) == ("cancelled", "cancelled by api")
    assert operator.write(f"runs/{run_id}/cancel") == UNCHANGED
    assert operator.audit() == [("run now", "export", run_id), ("cancel", "export", run_id)]


def test_retrying_one_run_several_and_all_of_a_job(shop, operator):
    ids = shop.failures(5)
    assert {each["id"] for each in operator.items("dead-letters")} == set(ids)
    shop.is_declining = False
    assert operator.write(f"runs/{ids[0]}/retry") == CHANGED
    assert operator.write(f"runs/{ids[0]}/retry") == UNCHANGED | {
        "remark": "the run was not retried: its state is pending, not failed, lost or cancelled"
    }
    assert operator.write("runs/retry", {"ids": [*ids[:3], ids[1], "gone"]})["count"] == 2
    assert operator.write("jobs/charge/retry-failed") == {"changed": True, "count": 2, "left": 0}
    assert operator.write("jobs/charge/retry-failed") == {"changed": False, "count": 0, "left": 0}
    shop.advance("2s")
    assert sorted(order for order, _ in shop.charged) == [0, 1, 2, 3, 4]
    assert operator.items("dead-letters") == []
    assert operator.audit() == [
        ("retry", "charge", ids[0]),
        ("retry runs", "charge", "2"),
        ("retry failed", "charge", "2"),
    ]


def test_discarding_dead_letters(shop, operator):
    ids = shop.failures(3)
    assert operator.write(f"runs/{ids[0]}", method="DELETE") == CHANGED
    refused(operator.get(f"{API}/runs/{ids[0]}"), 404)
    assert operator.write("jobs/charge/discard-failed")["count"] == 2
    assert operator.items("dead-letters") == []
    assert operator.audit() == [("discard", "charge", ids[0]), ("discard failed", "charge", "2")]


def test_a_schedule_fires_as_its_preview_said_until_it_is_cleared(shop, operator):
    choice = {"schedule": "*/20 * * * * *", "timezone": "Asia/Tokyo"}
    preview = operator.read("preview", count=2, **choice)
    assert preview["next"] == ["2030-01-07T09:00:20+09:00", "2030-01-07T09:00:40+09:00"]
    assert [operator.write("jobs/report/override", choice, "PUT") for _ in "12"] == [
        CHANGED,
        UNCHANGED,
    ]
    job = operator.read("jobs/report")
    assert (job["in_words"], job["declared_schedule"]) == (preview["in_words"], "every 1m")
    shop.advance("50s")
    assert operator.write("jobs/report/override", method="DELETE") == CHANGED
    shop.advance("50s")
    assert shop.cluster.started("report") == [20, 40, 60]
    assert operator.audit() == [
        ("override", "report", "*/20 * * * * * (Asia/Tokyo)"),
        ("clear override", "report", None),
    ]


def test_a_rare_schedule_is_accepted_and_an_impossible_one_is_not(shop, operator):
    for schedule, first in [("0 0 29 2 *", "2032-02-29"), ("0 0 31 2 mon", "2030-02-04")]:
        assert operator.write("jobs/report/override", {"schedule": schedule}, "PUT") == CHANGED
        assert operator.read("jobs/report")["next"].startswith(first)
    response = operator.put(f"{API}/jobs/report/override", json={"schedule": "0 0 31 2 *"})
    assert "never fires" in refused(response, 400)
    assert operator.read("jobs/report")["schedule"] == "0 0 31 2 mon"


def test_changing_and_disabling_shards(shop, operator):
    assert operator.write("jobs/sync/override", {"shards": 3}, "PUT") == CHANGED
    assert operator.write("jobs/sync/shards/1/disable") == CHANGED
    shop.advance("65s")
    shards = operator.items("jobs/sync/shards")
    assert [(each["node"], each["disabled"]) for each in shards] == [
        ("a", False),
        ("a", True),
        ("a", False),
    ]
    (window,) = operator.items("jobs/sync/windows")
    assert [run["state"] for run in window["runs"]] == ["succeeded", "skipped", "succeeded"]
    assert operator.write("jobs/sync/shards/1/enable") == CHANGED
    assert operator.read("jobs/sync")["disabled_shards"] == []
    assert operator.audit() == [
        ("override", "sync", "shards 3"),
        ("disable shard", "sync", "1"),
        ("enable shard", "sync", "1"),
    ]


def test_a_drained_node_takes_no_runs(shop, operator):
    (node,) = operator.items("nodes")
    assert operator.write("nodes/-/drain", name=node["id"]) == CHANGED
    assert operator.items("nodes")[0]["standby"]["by"] == "api"
    shop.advance("30s")
    operator.write("jobs/report/run-now")
    shop.advance("5s")
    assert shop.cluster.started("report") == []
    assert operator.write("nodes/a/undrain") == CHANGED
    shop.advance("20s")
    assert shop.cluster.started("report") == [30]
    assert operator.audit()[::2] == [("drain", "a", None), ("undrain", "a", None)]


def test_forcing_a_lock_open(url, operator):
    with Locks(url) as locks:
        lease = locks.lock("nightly", at_most="1h").try_acquire()
        assert [(each["name"], each["held"]) for each in operator.items("locks")] == [
            ("nightly", True)
        ]
        holder = locks.records()[0].holder
        assert [operator.write("locks/nightly/force-open") for _ in "12"] == [CHANGED, UNCHANGED]
        assert operator.items("locks") == []
        assert not lease.extend("1h")
        assert locks.lock("nightly").try_acquire()
    assert operator.audit() == [("force open", "nightly", f"held by {holder}")]


def test_a_backfill_and_clearing_what_is_left_of_it(shop, operator):
    start = (START - timedelta(days=3)).isoformat()
    assert operator.write("jobs/export/backfill", {"start": start, "end": START.isoformat()}) == {
        "changed": True,
        "count": 3,
    }
    shop.advance("5s")
    assert shop.cluster.started("export") == [-3 * 86400]
    assert operator.write("jobs/export/requests", method="DELETE") == CHANGED
    assert operator.audit() == [
        ("backfill", "export", f"3 from {start}"),
        ("clear requests", "export", None),
    ]


def test_resetting_a_cursor_after_the_clock_went_back(shop, operator):
    assert operator.write("jobs/report/reset-cursor") == UNCHANGED
    shop.cluster.store_step = -3_600_000
    assert operator.write("jobs/report/reset-cursor") == CHANGED
    assert operator.read("jobs/report")["next"] == "2030-01-06T23:01:00Z"
    assert operator.audit() == [("reset cursor", "report", None)]


def test_enqueue_and_cancel_by_key(shop, operator):
    def enqueue(order, key, **options):
        call = {"arguments": {"order": order}, "key": key, "delay": "30s", **options}
        return operator.write("jobs/charge/enqueue", call)["id"]

    shop.is_declining = False
    first = enqueue(1, "order/1")
    assert enqueue(2, "order/1", on_conflict="keep") == first
    doomed = enqueue(3, 3)
    assert [each["id"] for each in operator.items("queue", key="3")] == [doomed]
    assert [operator.write("jobs/charge/cancel", {"key": 3}) for _ in "12"] == [
        {"changed": True, "result": "cancelled"},
        {"changed": False, "result": "not_found"},
    ]
    shop.advance("29s")
    assert shop.charged == []
    shop.advance("3s")
    assert shop.charged == [(1, "order/1")]
    assert operator.audit() == [
        *(("enqueue", "charge", run_id) for run_id in (first, first, doomed)),
        ("cancel key", "charge", "3"),
    ]


@pytest.mark.parametrize("arguments", [{"order": 2**63 + 1}, [2**63 + 1], f"[{2**63 + 1}]"])
def test_arguments_keep_every_digit(shop, operator, arguments):
    shop.is_declining = False
    operator.write("jobs/charge/enqueue", {"arguments": arguments})
    shop.advance("2s")
    assert shop.charged == [(2**63 + 1, None)]


def test_enqueue_at_an_instant(shop, operator):
    call = {"arguments": [1], "at": "2030-01-08T09:00:00+09:00"}
    run = operator.read(f"runs/{operator.write('jobs/charge/enqueue', call)['id']}")
    assert (run["state"], run["due"]) == ("pending", "2030-01-08T00:00:00Z")


@pytest.mark.parametrize(
    ("action", "shown"),
    [
        ({"command": ["echo", "a b"]}, "echo 'a b'"),
        (
            {"http": {"url": "http://127.0.0.1/warm", "method": "POST"}},
            "POST http://127.0.0.1/warm",
        ),
    ],
    ids=["command", "http"],
)
def test_a_stored_job_from_creation_to_deletion(shop, operator, action, shown):
    def put(table, **options):
        return operator.write("stored-jobs/warm", {"table": table, **options}, "PUT")

    table = {"every": "5m", **action}
    assert put(table, create=True) == {"changed": True, "warnings": []}
    assert put(table)["changed"] is False
    assert put(table | {"retries": 2})["changed"] is True
    stored = operator.read("stored-jobs/warm")
    assert stored.pop("version")
    assert stored == {"name": "warm", "table": table | {"retries": 2}}
    assert operator.items("stored-jobs") == [operator.read("stored-jobs/warm")]
    (job,) = operator.items("jobs", kind="stored")
    assert (job["command"], job["options"]["retries"]) == (shown, "2")
    assert "no live node may run this stored job" in job["problems"][0]
    assert "not retired" in refused(operator.delete(f"{API}/jobs/warm"), 400)
    assert operator.write("stored-jobs/warm", method="DELETE") == CHANGED
    assert operator.read("jobs/warm")["state"] == "retired"
    assert operator.write("jobs/warm", method="DELETE") == CHANGED
    refused(operator.get(f"{API}/jobs/warm"), 404)
    assert operator.audit() == [
        ("import", "warm", "added"),
        ("import", "warm", "changed retries"),
        ("remove", "warm", None),
        ("delete", "warm", None),
    ]


def test_creating_a_job_never_replaces_one(shop, operator):
    operator.write("stored-jobs/backup", {"table": {"command": "true"}}, "PUT")
    for name in ("backup", "report"):
        body = {"table": {"command": "false"}, "create": True}
        assert name in refused(operator.put(f"{API}/stored-jobs/{name}", json=body), 409)
    assert shop.admin.stored_jobs() == {"backup": {"command": "true"}}


def test_each_mistake_in_a_table_is_listed(operator):
    table = {"command": "true", "cron": "61 * * * *", "retrys": 1}
    response = operator.put(f"{API}/stored-jobs/backup", json={"table": table})
    assert "2 mistakes" in refused(response, 400)
    assert "did you mean 'retries'" in " ".join(response.json()["details"])
    assert operator.items("stored-jobs") == operator.audit() == []
