"""Claiming quick tasks before they have a slot, under a fake clock."""

from collections import Counter
from contextvars import ContextVar
from datetime import timedelta
from itertools import count

import pytest

from onbeat import current_run
from tests.support.cluster import START

WORKERS = 2
order = count()


class Worker:
    """A node whose task `work` takes as many milliseconds as its argument says."""

    def __init__(self, cluster, **options):
        self.cluster, self.app = cluster, cluster.app(workers=WORKERS)
        self.work = self.task("work", **options)

    def task(self, name, **options):
        def work(millis: int):
            self.cluster.handler(f"{millis}ms")()

        return self.app.task(name=name, **options)(work)

    def enqueue(self, task, *millis):
        """Overdue, and each a millisecond later than the last, which fixes their order."""
        times = (START - timedelta(hours=1, milliseconds=-next(order)) for _ in millis)
        self.app.enqueue_many(
            task.using(at=at).prepare(each) for at, each in zip(times, millis, strict=True)
        )

    def start(self, *millis):
        self.enqueue(self.work, *millis)
        self.node = self.cluster.start(self.app)
        return self

    def claimed(self):
        return len(self.cluster.store.running([self.node.id]))

    def most_claimed(self, millis):
        counts = []
        for _ in range(millis):
            self.cluster.advance("1ms")
            counts.append(self.claimed())
        return max(counts)


def test_one_claim_serves_many_quick_tasks(cluster):
    worker = Worker(cluster).start(*[0] * 120)
    assert len(cluster.ledger) == 120
    assert worker.node.link.calls.count("claim") <= 8
    assert Counter(state for _, state in cluster.history()) == {"succeeded": 120}


def test_no_more_run_at_once_than_there_are_workers(memory_cluster):
    worker = Worker(memory_cluster).start(*[2] * 100)
    assert worker.most_claimed(100) > WORKERS
    assert Counter(start.at for start in memory_cluster.ledger).most_common(1)[0][1] == WORKERS
    assert len(memory_cluster.ledger) == 100


@pytest.mark.parametrize(("millis", "most"), [(15, WORKERS + 4), (100, WORKERS)])
def test_a_node_prefetches_no_more_than_thirty_milliseconds_of_work(memory_cluster, millis, most):
    assert Worker(memory_cluster).start(*[millis] * 100).most_claimed(400) == most


@pytest.mark.parametrize("options", [{"failover": False}, {"concurrency": 50}])
def test_some_tasks_are_claimed_only_for_a_free_slot(memory_cluster, options):
    assert Worker(memory_cluster, **options).start(*[1] * 100).most_claimed(50) == WORKERS


def test_a_run_whose_producer_declared_no_failover_waits_like_the_rest(memory_cluster):
    worker, old_release = Worker(memory_cluster), Worker(memory_cluster, failover=False)
    for _ in range(20):
        worker.enqueue(worker.work, *[1] * 5)
        old_release.enqueue(old_release.work, 1)
    executor = worker.start().node.engine.executor
    for _ in range(80):
        memory_cluster.advance("1ms")
        assert all(run.failover for run in executor.held_runs())
    assert [start.attempt for start in memory_cluster.ledger] == [1] * 120


def stuck_with_tasks_waiting(cluster):
    worker = Worker(cluster).start(*[1] * 10, 60_000, 60_000, *[1] * 20)
    while len(cluster.ledger) < 12:
        cluster.advance("1ms")
    assert worker.claimed() > WORKERS
    return worker


def test_tasks_that_wait_are_released_for_another_node(memory_cluster):
    worker = stuck_with_tasks_waiting(memory_cluster)
    memory_cluster.advance("100ms")
    assert worker.claimed() == WORKERS
    Worker(memory_cluster).start()
    memory_cluster.advance("20ms")
    assert [start.attempt for start in memory_cluster.ledger] == [1] * 32


def test_a_node_that_stops_releases_them_at_once(memory_cluster):
    worker = stuck_with_tasks_waiting(memory_cluster)
    worker.node.begin_stop()
    assert worker.claimed() == WORKERS
    assert len(memory_cluster.admin.runs(state="pending")) == 20


def test_a_crash_loses_none_of_them(memory_cluster):
    stuck_with_tasks_waiting(memory_cluster).node.kill()
    Worker(memory_cluster).start()
    memory_cluster.advance("3m")
    assert Counter(state for _, state in memory_cluster.history()) == {"succeeded": 32}
    assert len(memory_cluster.ledger) == 32 + WORKERS


def test_prefetched_tasks_are_not_taken_for_unacknowledged_claims(memory_cluster):
    worker = stuck_with_tasks_waiting(memory_cluster)
    before, engine = worker.claimed(), worker.node.engine
    engine.dispatcher._release_unacknowledged(engine.node_state.lease)
    assert worker.claimed() == before


def test_a_timeout_counts_from_the_start_of_the_handler(memory_cluster):
    Worker(memory_cluster, timeout="8ms", retries=0).start(*[5] * 60)
    memory_cluster.advance("1s")
    runs = memory_cluster.admin.runs(limit=100)
    assert {(run.state, (run.finished - run.started).microseconds) for run in runs} == {
        ("succeeded", 5000)
    }


def test_windows_go_ahead_of_prefetched_tasks(memory_cluster):
    worker = Worker(memory_cluster)
    for number in range(5):
        worker.app.every("1s", name=f"tick-{number}")(memory_cluster.handler("2ms"))
    memory_cluster.advance("950ms")
    worker.start(*[2] * 200)
    memory_cluster.advance("49ms")
    assert worker.claimed() > WORKERS + 5
    memory_cluster.advance("10ms")
    jobs = [start.job for start in memory_cluster.ledger]
    first = next(at for at, job in enumerate(jobs) if job != "work")
    assert "work" not in jobs[first : first + 5]


def test_a_higher_priority_goes_ahead_of_prefetched_tasks(memory_cluster):
    worker = Worker(memory_cluster)
    urgent = worker.task("urgent", priority=1, failover=False)
    worker.start(*[2] * 200)
    memory_cluster.advance("49ms")
    assert worker.claimed() > WORKERS + 5
    before = len(memory_cluster.ledger)
    worker.app.enqueue_many(map(urgent.prepare, [2] * 4))
    memory_cluster.advance("4ms")
    assert [start.job for start in memory_cluster.ledger[before:]] == ["urgent"] * 4


def test_a_task_of_equal_priority_keeps_its_share(memory_cluster):
    worker = Worker(memory_cluster)
    other = worker.task("other", failover=False)
    worker.app.enqueue_many(map(other.prepare, [2] * 100))
    worker.start(*[2] * 100)
    memory_cluster.advance("49ms")
    assert Counter(start.job for start in memory_cluster.ledger) == {"work": 25, "other": 25}


def test_a_coroutine_inherits_nothing_from_the_run_whose_slot_it_takes(memory_cluster):
    app, seen = memory_cluster.app(async_workers=1), []
    tenant = ContextVar("tenant", default=None)

    @app.task
    async def work(number: int):
        seen.append((tenant.get(), current_run().attempt))
        tenant.set(number)

    app.enqueue_many(map(work.prepare, range(40)))
    node = memory_cluster.start(app)
    assert seen == [(None, 1)] * 40
    assert node.link.calls.count("claim") < 10


def test_few_are_prefetched_while_a_window_is_near(memory_cluster):
    worker = Worker(memory_cluster)
    worker.app.every("1s", name="tick")(memory_cluster.handler())
    calls = worker.start().node.link.calls

    def claims_after(duration):
        memory_cluster.advance(duration)
        calls.clear()
        worker.enqueue(worker.work, *[0] * 1000)
        memory_cluster.advance(0)
        return calls.count("claim")

    assert claims_after("500ms") < 1000 / (64 + WORKERS) <= claims_after("450ms")
    assert len(memory_cluster.ledger) == 2000


def test_one_that_is_cancelled_while_it_waits_never_starts(memory_cluster):
    worker = Worker(memory_cluster).start(*[1] * 10, 50, 50, *[1] * 20)
    memory_cluster.advance("10ms")
    executor = worker.node.engine.executor
    waiting, *_ = executor.held_runs()
    assert waiting not in [each.run for each in executor.active()]
    memory_cluster.admin.cancel(waiting.id)
    memory_cluster.advance("1s")
    assert memory_cluster.store.run(waiting.id).state == "cancelled"
    assert len(memory_cluster.ledger) == 31


def test_a_task_whose_runs_have_keys_is_claimed_only_for_a_free_slot(memory_cluster):
    worker = Worker(memory_cluster)
    worker.app.enqueue_many(worker.work.using(key=key).prepare(1) for key in range(100))
    assert worker.start().most_claimed(50) == WORKERS


def test_an_odd_run_with_a_key_keeps_its_place_and_is_not_superseded(memory_cluster):
    worker = Worker(memory_cluster)
    worker.enqueue(worker.work, *[1] * 10, 500, 500)
    first = worker.work.using(key="odd").enqueue(1)
    worker.start()
    memory_cluster.advance("10ms")
    assert first.status() == "running"
    worker.work.using(key="odd", on_conflict="keep", delay="1h").enqueue(1)
    memory_cluster.advance("1s")
    assert first.status() == "succeeded"


def test_they_start_in_order_beside_a_higher_priority_that_leaves_slots_free(memory_cluster):
    worker = Worker(memory_cluster)
    urgent = worker.task("urgent", priority=1, concurrency=1)
    worker.start(*[2] * 200)
    memory_cluster.advance("49ms")
    worker.enqueue(urgent, *[2] * 20)
    memory_cluster.advance("1s")
    starts = [(start.at, start.due) for start in memory_cluster.ledger if start.job == "work"]
    assert len(starts) == 200
    assert [due for _, due in sorted(starts)] == sorted(due for _, due in starts)
