"""The cause of a stop decides the outcome, and a thread that lives on keeps what it has."""

from contextlib import suppress

from onbeat import Cancelled, Scheduler, current_run
from onbeat.testing import Harness


def test_a_cancelled_handler_that_returns_normally_is_still_cancelled(memory_cluster):
    cluster, app = memory_cluster, memory_cluster.app()

    @app.task(retries=3)
    def work():
        with suppress(Cancelled):
            current_run().sleep("1m")
        return "done"

    cluster.start(app)
    handle = work.enqueue()
    cluster.advance("1s")
    assert cluster.admin.cancel(handle.id)
    cluster.advance("5s")
    assert [(run.state, run.attempt, run.result) for run in cluster.admin.runs()] == [
        ("cancelled", 1, None)
    ]


def test_a_timed_out_handler_that_returns_normally_is_retried(memory_cluster):
    cluster, app = memory_cluster, memory_cluster.app()

    @app.task(timeout="1s", retries=1, backoff=0)
    def work():
        with suppress(Cancelled):
            current_run().sleep("1m")
        return "done"

    cluster.start(app)
    work.enqueue()
    cluster.advance("5s")
    assert [(run.state, run.attempt, run.result) for run in cluster.admin.runs()] == [
        ("failed", 2, None)
    ]


def test_a_thread_that_outlives_its_timeout_keeps_its_slot_and_its_lock():
    app = Scheduler("memory://", workers=1)
    lock = app.lock("export", at_most="1h")

    @app.task(timeout="1s", lock=lock)
    def stubborn():
        current_run()._clock.sleep(10)

    following = app.task(lambda: None, name="following")
    with Harness(app, nodes=1) as harness:
        first = stubborn.enqueue()
        harness.advance(0)
        second = following.enqueue()
        harness.advance("9s")
        assert (first.status(), second.status()) == ("running", "pending")
        assert lock.try_acquire() is None
        harness.advance("2s")
        assert (first.status(), second.status()) == ("failed", "succeeded")
        assert lock.try_acquire().release()
