"""What an isolated handler returns, raises and records reaches its node."""

import asyncio
import ctypes
import multiprocessing
import os
import resource
import signal
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from datetime import date, timedelta

import pytest

from onbeat import FailForGood, RetryLater, RunFailed, current_run
from tests.support.cluster import Cluster
from tests.support.pids import exists
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


@dataclass
class Receipt:
    pid: int
    day: date
    text: str


def test_arguments_and_a_large_result_cross_over_and_the_child_is_reaped(app):
    @app.task(isolate=True)
    def print_receipt(day: date) -> Receipt:
        return Receipt(os.getpid(), day, "é\n" * 60_000)

    app.start()
    receipt = print_receipt.enqueue(date(2030, 1, 2)).result(30)
    assert (receipt.day, receipt.text) == (date(2030, 1, 2), "é\n" * 60_000)
    assert receipt.pid != os.getpid()
    assert not exists(receipt.pid)


def test_a_coroutine_runs_in_the_child_and_knows_its_run(app):
    @app.task(isolate=True)
    async def identify() -> tuple[int, str]:
        await asyncio.sleep(0)
        return os.getppid(), current_run().id

    app.start()
    handle = identify.enqueue()
    assert handle.result(30) == (os.getpid(), handle.id)


def test_a_result_that_cannot_be_kept_does_not_repeat_the_work(app, outcome):
    run = outcome(app.task(lambda: object(), name="odd", isolate=True, retries=3))
    assert (run.state, run.attempt) == ("succeeded", 1)
    assert "its result was not kept" in run.reason


def test_the_retry_policy_sees_the_childs_own_exception(app, outcome):
    def backoff(attempt, error):
        return "1ms" if isinstance(error, ConnectionError) else "1h"

    @app.task(isolate=True, retries=9, retry_on=OSError, backoff=backoff)
    def charge():
        raise ConnectionError if current_run().attempt < 3 else ValueError

    run = outcome(charge)
    assert (run.state, run.attempt, run.reason) == ("failed", 3, "ValueError")
    assert run.ready - run.attempts[-1].finished == timedelta(milliseconds=1)


def fail():
    try:
        {}["missing"]
    except KeyError as error:
        raise ValueError("no such order") from error


async def fail_later():
    await asyncio.sleep(0)
    fail()


@pytest.mark.parametrize("handler", [fail, fail_later])
def test_an_exception_is_retried_and_keeps_its_traceback(app, outcome, caplog, handler):
    run = outcome(app.task(handler, isolate=True, retries=1, backoff="1ms"))
    assert (run.state, run.attempt, run.reason) == ("failed", 2, "ValueError: no such order")
    assert "KeyError: 'missing'" in run.error
    assert 'raise ValueError("no such order") from error' in run.error
    assert "onbeat/_runner" not in run.error
    assert "asyncio/" not in run.error
    assert run.error in caplog.text


def test_retry_later_uses_no_retry_and_fail_for_good_takes_none(app, outcome):
    @app.task(isolate=True, retries=1, backoff="1ms")
    def charge():
        raise RetryLater("1ms") if current_run().attempt < 4 else FailForGood("card stolen")

    run = outcome(charge)
    assert (run.state, run.attempt, run.reason) == ("failed", 4, "FailForGood: card stolen")


def test_retry_later_keeps_its_delay_and_reason(app):
    @app.task(isolate=True)
    def poll():
        raise RetryLater("1h", "not ready")

    poll.enqueue()
    app.start()
    (run,) = wait_for(lambda: [run for run in app.admin.runs() if run.reason], "the postponement")
    assert (run.state, run.attempt, run.reason) == ("pending", 1, "RetryLater: not ready")
    stored = app._store_handle.use().run(run.id)
    assert 3_600_000 <= stored.ready_at - stored.due < 3_660_000


def test_retry_later_holds_the_partition(app):
    @app.task(isolate=True, partition="{tenant}")
    def poll(tenant: str):
        raise RetryLater("1h", current_run().partition, hold="partition")

    first = poll.enqueue("acme")
    app.start()
    assert wait_for(lambda: app.admin.run(first.id).reason, "the hold") == "RetryLater: acme"
    assert "its partition is held" in app.admin.run(poll.enqueue("acme").id).reason


@pytest.mark.parametrize("in_memory", [True, False])
def test_a_step_outlives_its_process_and_then_reads_its_batch(app_on, in_memory):
    app = app_on("memory://") if in_memory else app_on()

    def stamp() -> Receipt:
        return Receipt(current_run().attempt, date(2030, 1, 7), "x" * 500_000)

    @app.task(isolate=True, retries=1, backoff="1ms")
    def work() -> Receipt:
        receipt = current_run().step("stamp", stamp)
        if current_run().attempt == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return receipt

    @app.task(isolate=True)
    def sum_up() -> list[int]:
        return [receipt.pid for receipt in current_run().batch.results()]

    batch = app.batch([work.prepare()], then=sum_up.prepare())
    app.start()
    batch.wait(timeout=60)
    assert sum_up.handle(app.admin.batch(batch.id).then_id).result(timeout=60) == [1]


def segfault(depth=0):
    if depth:
        segfault(depth - 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


@pytest.mark.parametrize(
    ("die", "reason", "error"),
    [
        (lambda: os._exit(0), "its process exited with status 0 before the handler", "status 0"),
        (lambda: os._exit(3), "its process exited with status 3 before the handler", "status 3"),
        (lambda: sys.exit(3), "SystemExit: 3", "sys.exit(3)"),
        (
            lambda: signal.raise_signal(signal.SIGKILL),
            "its process was killed by SIGKILL",
            "memory",
        ),
        (segfault, "its process was killed by SIGSEGV", "ctypes.string_at(0)"),
        (lambda: segfault(200), "its process was killed by SIGSEGV", "ctypes.string_at(0)"),
    ],
    ids=["exit 0", "exit 3", "sys.exit", "SIGKILL", "segfault", "long stack"],
)
def test_a_death_fails_the_attempt_and_is_retried(app, outcome, caplog, die, reason, error):
    run = outcome(app.task(die, name="die", isolate=True, retries=1, backoff="1ms"))
    assert (run.state, run.attempt) == ("failed", 2)
    assert run.reason.startswith(reason)
    assert error in run.error
    assert reason in caplog.text


def test_only_a_success_saves_state(app):
    @app.task(isolate=True)
    def count(then: str) -> int:
        state = current_run().state
        state["runs"] = state.get("runs", 0) + 1
        if then == "raise":
            raise OSError
        if then == "spoil":
            state["file"] = object()
        if then == "date":
            state["day"] = date(2030, 1, 1)
        return state["runs"]

    app.start()
    keyed = count.using(key="k")
    assert keyed.enqueue("return").result(30) == 1
    with pytest.raises(RunFailed, match="OSError"):
        keyed.enqueue("raise").result(30)
    for fault in ("spoil", "date"):
        with pytest.raises(RunFailed, match="state cannot be kept"):
            keyed.enqueue(fault).result(30)
    assert keyed.enqueue("return").result(30) == 2
    # Without a key nothing is kept, so nothing can be wrong with it.
    assert [count.enqueue(then).result(30) for then in ("return", "spoil")] == [1, 1]


def test_progress_is_shown_during_the_run_and_kept_after_it(app, shared):
    @app.task(isolate=True)
    def export():
        current_run().progress(1, 3)
        shared.read("seen")
        current_run().progress(3, 3)

    app.start()
    handle = export.enqueue()
    wait_for(lambda: app.admin.runs()[0].done == 1, "the progress")
    shared.write("seen")
    handle.result(30)
    assert [(run.done, run.total) for run in app.admin.runs()] == [(3, 3)]


def test_middleware_runs_in_the_node_and_shares_the_state(app):
    seen = []

    @app.middleware
    def around(run):
        state = run.state
        state["before"] = 1
        yield
        seen.append(dict(state))

    @app.task(isolate=True)
    def work():
        current_run().state["during"] = current_run().state["before"] + 1

    app.start()
    work.enqueue().result(30)
    assert seen == [{"before": 1, "during": 2}]


def test_a_handler_may_have_a_process_pool(app):
    @app.task(isolate=True)
    def spread() -> list[int]:
        with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
            return list(pool.map(abs, [-1, -2]))

    app.start()
    # Python 3.12 warns of the child's own thread.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        assert spread.enqueue().result(30) == [1, 2]


def test_a_transaction_is_refused(app, outcome):
    run = outcome(app.task(lambda: current_run().transaction(), name="write", isolate=True))
    assert run.reason.startswith("ConfigError: transaction() does not work with isolate=True")


@pytest.mark.parametrize("use", ["enqueue", "lock"])
def test_a_memory_store_is_refused_in_the_child_alone(app_on, use):
    app = app_on("memory://")
    other = app.task(lambda: 7, name="other", isolate=True)

    @app.task(isolate=True)
    def work():
        other.enqueue() if use == "enqueue" else app.lock("export").try_acquire()

    app.start()
    with pytest.raises(RunFailed, match="only a copy of memory://"):
        work.enqueue().result(30)
    assert other.enqueue().result(30) == 7


def test_under_a_fake_clock_it_runs_in_the_tests_process(namespace):
    with closing(Cluster("memory://", namespace)) as cluster:
        app = cluster.app()
        app.cron("1 0 * * * *", name="job", isolate=True, timeout="3s")(cluster.handler("1m"))
        cluster.start(app)
        cluster.advance("4s")
        assert (cluster.started("job"), cluster.history()) == ([1], [(1, "failed")])
