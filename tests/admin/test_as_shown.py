"""An action applies to what was shown or is refused, and what is shown is true."""

from datetime import timedelta

import pytest

from onbeat import Admin, ConfigError, Locks, NotFound, Outdated, current_run
from onbeat._policy.stats import HourStats, add_hour
from onbeat.admin import overview
from tests.support.cluster import START


class Till:
    """One node. `charge` takes `seconds`, and fails while `is_declining`."""

    def __init__(self, cluster):
        self.cluster, self.admin, self.advance = cluster, cluster.admin, cluster.advance
        self.is_declining = True
        self.app = cluster.app(node_name="a", node_timeout="10m")

        @self.app.task(name="charge")
        def charge(seconds: int = 0):
            if seconds:
                current_run().sleep(seconds)
            if self.is_declining:
                raise ValueError("declined")

        self.charge = charge
        self.app.task(name="stubborn")(cluster.handler("5s", stubborn=True))
        self.node = cluster.start(self.app)

    def failures(self, *keys):
        ids = [self.admin.enqueue("charge", key=key) for key in keys]
        self.advance("2s")
        return ids

    def failed_keys(self):
        return sorted(run.key for run in self.admin.runs(state="failed"))


@pytest.fixture
def till(cluster):
    return Till(cluster)


@pytest.fixture
def memory_till(memory_cluster):
    return Till(memory_cluster)


def test_a_retried_run_keeps_its_due_time_unless_it_is_to_run_now(till):
    till.is_declining = False
    kept, early = (till.admin.enqueue("charge", key=key, delay="29s") for key in "ab")
    for run_id in (kept, early):
        till.admin.cancel(run_id)
    assert till.admin.retry(kept)
    assert till.admin.retry(early, now=True)
    till.advance("28s")
    assert (till.admin.run(kept).state, till.admin.run(early).state) == ("pending", "succeeded")
    assert till.admin.run(early).due == START
    till.advance("3s")
    assert till.admin.run(kept).started >= till.admin.run(kept).due == START + timedelta(seconds=29)
    changes = [(each.action, each.run, each.key) for each in till.admin.changes(limit=2)]
    assert changes == [("run early", early, "b"), ("retry", kept, "a")]


@pytest.mark.parametrize("action", ["discard_failed", "retry_failed"])
def test_a_bulk_action_leaves_the_runs_that_failed_since(till, action):
    till.failures("a", "b")
    shown = till.admin.count_failed("charge")
    till.advance("1s")
    till.failures(*"cdefg")
    assert getattr(till.admin, action)("charge", version=shown.version) == shown.count == 2
    assert till.failed_keys() == list("cdefg")


def test_a_bulk_action_is_refused_if_an_earlier_failure_was_written_since(memory_till):
    till = memory_till
    till.failures("a")
    till.admin.enqueue("charge", "[2]", key="b")
    till.advance("1500ms")
    till.node.link.down = True
    till.advance("3s")
    shown = till.admin.count_failed("charge")
    till.node.link.down = False
    till.advance("40s")
    with pytest.raises(Outdated, match="more failed runs than the 1 that were shown"):
        till.admin.discard_failed("charge", version=shown.version)
    with pytest.raises(ConfigError, match="count them again"):
        till.admin.discard_failed("charge", version="soon")
    assert till.failed_keys() == ["a", "b"]


def test_the_runs_under_an_old_name_are_counted_and_discarded(memory_till):
    till = memory_till
    till.failures("a")
    app = till.cluster.app()
    app.task(name="bill", aliases=["charge"])(lambda: None)
    till.cluster.start(app)
    till.advance("2s")
    shown = till.admin.count_failed("bill")
    assert till.admin.discard_failed("bill", version=shown.version) == shown.count == 1


def test_a_run_that_has_changed_is_not_cancelled_retried_or_discarded(till):
    admin = till.admin
    pending = admin.run(admin.enqueue("charge", "[3]", delay="1s"))
    till.advance("3s")
    with pytest.raises(Outdated, match="not cancelled; its state is now running"):
        admin.cancel(pending.id, version=pending.version)
    till.advance("3s")
    failed = admin.run(pending.id)
    assert admin.retry(failed.id, version=failed.version)
    till.advance("6s")
    for action in (admin.retry, admin.discard):
        with pytest.raises(Outdated, match="has changed since it was shown"):
            action(failed.id, version=failed.version)
    assert admin.discard(failed.id, version=admin.run(failed.id).version)
    with pytest.raises(NotFound):
        admin.retry(failed.id)


def test_a_selected_run_that_has_failed_again_is_not_retried(memory_till):
    till, admin = memory_till, memory_till.admin
    ids = till.failures("a", "b")
    versions = {each: admin.run(each).version for each in ids}
    admin.retry(ids[0])
    till.advance("2s")
    retried = admin.retry_many(ids, versions=versions)
    assert (retried, retried.left, till.failed_keys()) == (1, 1, ["a"])
    with pytest.raises(ConfigError, match="give a dict"):
        admin.retry_many(ids, versions=list(versions.values()))


def test_a_debounced_call_that_took_a_runs_place_is_not_cancelled(memory_till):
    admin, options = memory_till.admin, {"key": "a", "delay": "1m", "max_delay": "1h"}
    shown = admin.run(admin.enqueue("charge", "[1]", **options))
    memory_till.advance("1s")
    assert admin.enqueue("charge", "[2]", **options) == shown.id
    with pytest.raises(Outdated, match="has changed"):
        admin.cancel(shown.id, version=shown.version)


def test_a_retry_says_how_many_were_left_and_why(till):
    blocked, free = till.failures("a", "b")
    other = till.admin.enqueue("charge", key="a", delay="1h")
    retried = till.admin.retry_failed("charge")
    assert (retried, retried.left, till.admin.changes()[0].detail) == (1, 1, "1 of 2")
    assert till.admin.retry_many([blocked, free]).left == 2
    assert not till.admin.retry(blocked)
    assert f"key 'a' already has a pending run, {other}" in till.admin.why_not_retried(blocked)
    assert "its state is pending" in till.admin.why_not_retried(free)


def test_a_retry_names_the_run_that_has_the_unique_key(memory_till):
    admin = memory_till.admin
    failed = admin.enqueue("charge", key="a", unique_for="1h")
    memory_till.advance("2s")
    memory_till.is_declining = False
    other = admin.enqueue("charge", key="a", unique_for="1h")
    memory_till.advance("2s")
    assert not admin.retry(failed)
    assert f"unique to another run, {other}" in admin.why_not_retried(failed)


def test_a_run_that_ignores_a_cancel_is_not_called_cancelled(till):
    run_id = till.admin.enqueue("stubborn")
    till.advance("2s")
    till.admin.acting_as("ana").cancel(run_id)
    assert till.admin.run(run_id).reason == (
        "it was told to stop (cancelled by ana), but is still running"
    )
    till.advance("6s")
    run = till.admin.run(run_id)
    assert (run.state, run.reason) == ("succeeded", None)


def test_a_retried_run_took_as_long_in_its_window_as_by_itself(memory_till):
    till = memory_till
    run_id = till.admin.enqueue("charge", "[2]")
    till.advance("4m")
    till.admin.retry(run_id)
    till.advance("5s")
    run, (window,) = till.admin.run(run_id), till.admin.windows("charge")
    assert (run.attempt, (run.finished - run.started).total_seconds(), window.duration) == (2, 2, 2)


def test_the_leading_jobs_cover_the_same_time_as_the_totals(memory_till):
    till = memory_till
    till.admin.enqueue("charge", "[9]")
    till.admin.enqueue("stubborn")
    till.advance("30m")
    till.admin.enqueue("charge", "[2]")
    till.advance("35m")
    hour, day = till.admin.activity("1h"), till.admin.activity("24h")
    assert sum(period.failed for period in hour.periods) == 1
    assert (hour.failing, hour.slowest) == ([("charge", 1)], [("charge", 2)])
    assert (day.failing, day.slowest) == ([("charge", 2)], [("charge", 9), ("stubborn", 5)])


def test_an_hour_keeps_the_slowest_jobs_of_its_every_end():
    hour = HourStats()
    for minute in range(60):
        # Each minute's jobs are quicker than all before them.
        took = {f"{minute}/{n}": {minute: 10_000 - 100 * minute - n} for n in range(30)}
        add_hour(hour, HourStats(slowest_by_minute=took))
    for minute in range(1, 60):
        assert {f"{minute}/{n}" for n in range(10)} <= hour.slowest_from(minute).keys()
    assert len(hour.slowest_by_minute) == 60 * 20


def test_runs_between_two_times_are_listed_and_counted(till):
    for _ in range(6):
        till.failures(None)
    till.admin.enqueue("charge", delay="1h")
    since, until = (START + timedelta(seconds=each) for each in (2, 8))
    first = till.admin.find_runs(since=since, until=until, limit=3)
    last = till.admin.find_runs(since=since, until=until, limit=3, after=first.next)
    assert [till.cluster.seconds(run.due) for run in first.items + last.items] == [8, 6, 4, 2]
    assert (first.total, last.total, last.next) == (4, 4, None)
    assert till.admin.find_runs(until=till.cluster.now, limit=1).total == 6


def test_counting_between_two_times_stops_at_a_thousand(memory_till):
    for _ in range(1001):
        memory_till.charge.using(delay="1h").enqueue()
    page = memory_till.admin.find_runs(since=START)
    assert (page.total, page.capped) == (1000, True)


def test_a_search_of_the_audit_log_goes_on_where_it_stopped(till, monkeypatch):
    for key in ("Order-1", *"abcde", "order-12"):
        till.admin.cancel(till.admin.enqueue("charge", key=key, delay="1h"))
    assert [each.key for each in till.admin.changes(search=" cancel ORDER-1")] == [
        "order-12",
        "Order-1",
    ]
    monkeypatch.setattr(overview, "_MOST_SEARCHED", 3)
    pages = [till.admin.find_changes(search="order")]
    while pages[-1].next:
        pages.append(till.admin.find_changes(search="order", after=pages[-1].next))
    assert [[each.key for each in page.items] for page in pages] == [["order-12"], [], ["Order-1"]]


def test_a_lock_that_has_changed_hands_is_not_forced_open(lock_url, namespace):
    with Locks(lock_url) as locks, Admin("memory://", locks=locks) as admin:

        def shown():
            (record,) = admin.find_locks(prefix=namespace).items
            return record

        with locks.lock(namespace):
            first = shown()
        assert not any(
            each.holder for each in admin.find_locks(held_only=False).items if not each.held
        )
        assert not admin.force_open(namespace, lease=first.lease)
        lease = locks.lock(namespace).try_acquire()
        with pytest.raises(ConfigError, match="changed hands"):
            admin.force_open(namespace, lease=first.lease)
        second = shown()
        assert lease.extend("5m")
        assert admin.force_open(namespace, lease=second.lease)
        assert not lease.release()
        (change,) = admin.changes()
        assert change.detail == (second.holder and f"held by {second.holder}")
