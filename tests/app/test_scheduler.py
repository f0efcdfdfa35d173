"""The Scheduler as an application uses it, in real time."""

import asyncio
import contextvars
import functools
import gc
import multiprocessing
import signal
import sys
import threading
from datetime import UTC, datetime, timedelta
from queue import SimpleQueue

import pytest

from onbeat import Admin, Cancelled, ConfigError, OnbeatError, Scheduler, current_run
from onbeat.triggers import Cron
from tests.support.waiting import wait_for


def first_run(app, state, job=None):
    return wait_for(lambda: app.admin.runs(job=job, state=state), f"a {state} run")[-1]


@pytest.mark.slow
def test_a_handler_sees_its_run(any_store_url, namespace, request):
    app, seen = Scheduler(any_store_url, namespace=namespace, node_name="a/b"), SimpleQueue()
    request.addfinalizer(app.admin.close)

    @app.every("100ms")
    def job():
        seen.put((current_run(), datetime.now(UTC)))

    with app:
        run, at = seen.get(timeout=30)
    record = first_run(app, "succeeded")
    assert (run.id, run.job, run.due, run.node) == (record.id, "job", record.due, "a/b")
    assert (run.attempt, run.shard, run.shards, run.key, run.cancelled) == (1, 0, 1, None, False)
    assert run.due <= record.started <= at + timedelta(milliseconds=1)
    assert record.node == "a/b"
    assert [node.state for node in app.admin.nodes(ended=True)] == ["left"]


@pytest.mark.parametrize(
    "error", [ValueError("no"), SystemExit(3), KeyboardInterrupt(), Cancelled()]
)
@pytest.mark.parametrize("kind", ["plain", "coroutine"])
@pytest.mark.slow
def test_an_exception_is_recorded_and_the_schedule_goes_on(kind, error, caplog):
    app = Scheduler("memory://")

    def plain():
        raise error

    async def coroutine():
        raise error

    app.every("20ms")(locals()[kind])
    with app:
        wait_for(lambda: len(app.admin.runs(state="failed")) >= 2, "two failures")
    run = first_run(app, "failed")
    assert run.reason.startswith(type(error).__name__)
    assert f"in {kind}\n    raise error" in run.error
    assert any(record.exc_info and record.exc_info[1] is error for record in caplog.records)


@pytest.mark.slow
def test_any_error_text_can_be_stored_and_holds_no_password(any_store_url, namespace, caplog):
    app = Scheduler(any_store_url, namespace=namespace)
    message = "\0 \ud800 postgresql://me:" + "s3cret@db/shop " + "x" * 1_000_000

    @app.every("100ms")
    def job():
        raise ValueError(message)

    with app:
        run = first_run(app, "failed")
    assert run.reason.startswith(r"ValueError: \x00 \ud800 postgresql://me:***@db/shop")
    assert "s3cret" not in run.error + caplog.text
    assert len(run.reason) == 300
    assert len(run.error) < 17_000


class Mute(Exception):
    def __str__(self):
        raise RuntimeError


class Reply(Exception):
    def __getattr__(self, field):
        return {}[field]


@pytest.mark.parametrize("kind", [Mute, Reply])
@pytest.mark.slow
def test_an_exception_that_cannot_be_printed_is_still_recorded(kind):
    app = Scheduler("memory://")

    @app.every("20ms")
    def job():
        raise kind

    with app:
        wait_for(lambda: len(app.admin.runs(state="failed")) >= 2, "two failures")
    assert first_run(app, "failed").reason.startswith(kind.__name__)


@pytest.mark.slow
def test_a_password_in_the_part_that_is_cut_does_not_reach_the_log(caplog):
    app = Scheduler("memory://")
    message = "\n" + "x" * 20_000 + " redis://:" + "s3cret@cache " + "x" * 20_000

    @app.every("20ms")
    def job():
        raise ValueError(message)

    with app:
        first_run(app, "failed")
    assert "ValueError" in caplog.text
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize("thread", ["onbeat-worker-0", "onbeat-loop"])
@pytest.mark.slow
def test_a_thread_that_cannot_be_started_costs_no_run(thread, monkeypatch):
    app, refused, start = Scheduler("memory://"), [], threading.Thread.start

    def start_all_but_one(self):
        if self.name == thread and not refused:
            refused.append(self)
            raise RuntimeError("can't start new thread")
        start(self)

    async def coroutine():
        pass

    monkeypatch.setattr(threading.Thread, "start", start_all_but_one)
    app.every("20ms", name="job")(coroutine if thread == "onbeat-loop" else lambda: None)
    with app:
        assert first_run(app, "succeeded").attempt == 1
    assert refused


@pytest.mark.slow
def test_every_caller_of_stop_waits_for_the_end():
    app, stopping = Scheduler("memory://"), threading.Event()

    @app.every("20ms")
    def job():
        app.stop()
        stopping.set()
        current_run().sleep("200ms")

    with app:
        assert stopping.wait(30)
    assert (app.admin.nodes(), len(app.admin.runs(state="succeeded"))) == ([], 1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.slow
def test_a_process_that_a_handler_forks_can_be_terminated():
    app, statuses = Scheduler("memory://"), []
    forking = multiprocessing.get_context("fork")
    ready = forking.Event()

    @app.every("20ms")
    def job():
        child = forking.Process(target=lambda: (ready.set(), threading.Event().wait(20)))
        child.start()
        ready.wait(30)
        child.terminate()
        child.join()
        statuses.append(child.exitcode)
        app.stop()

    app.run()
    assert statuses == [-signal.SIGTERM]


@pytest.mark.slow
def test_run_spares_old_objects_from_collection_until_it_returns(request):
    # As in a program that has frozen nothing itself.
    gc.unfreeze()
    request.addfinalizer(gc.freeze)
    app, old, spared = Scheduler("memory://"), [], []

    def is_collectable():
        return any(each is old for each in gc.get_objects())

    @app.every("20ms")
    def job():
        try:
            spared.append(wait_for(lambda: not is_collectable(), "the freeze"))
        finally:
            app.stop()

    app.run()
    assert spared == [True]
    assert is_collectable()


@pytest.mark.slow
def test_coroutines_run_on_the_applications_loop():
    async def main():
        app, loops = Scheduler("memory://"), asyncio.Queue()

        @app.every("20ms")
        async def job():
            await loops.put((asyncio.get_running_loop(), current_run().job))

        async with app:
            assert await loops.get() == (asyncio.get_running_loop(), "job")

    asyncio.run(main())


def through_a_plain_decorator(function):
    @functools.wraps(function)
    def wrapper():
        return function()

    return wrapper


@pytest.mark.parametrize("decorate", [lambda function: function, through_a_plain_decorator])
@pytest.mark.slow
def test_a_coroutine_is_cancelled_at_the_end_of_the_grace(decorate):
    app, events = Scheduler("memory://", shutdown_grace=0), SimpleQueue()

    @app.every("20ms")
    @decorate
    async def job():
        try:
            events.put("started")
            await asyncio.Event().wait()
        finally:
            events.put("unwound")

    with app:
        assert events.get(timeout=30) == "started"
    assert events.get_nowait() == "unwound"
    assert first_run(app, "lost").reason == "interrupted: its node was shutting down"


@pytest.mark.slow
def test_sleep_refuses_to_block_the_event_loop():
    app = Scheduler("memory://")

    @app.every("20ms")
    async def job():
        current_run().sleep("1h")

    with app:
        assert "await asyncio.sleep" in first_run(app, "failed").reason


@pytest.mark.slow
def test_a_thread_that_ignores_the_stop_keeps_its_run_until_it_ends():
    app = Scheduler("memory://", shutdown_grace=0)
    started, release = threading.Event(), threading.Event()

    @app.every("20ms", failover=True)
    def job():
        started.set()
        release.wait(60)

    with app:
        assert started.wait(30)
    assert [node.running for node in app.admin.nodes()] == [1]
    release.set()
    wait_for(lambda: not app.admin.nodes(), "the node to leave")
    assert [run.attempt for run in app.admin.runs(state="succeeded")] == [1]


@pytest.mark.slow
def test_a_failing_middleware_logs_no_password_of_the_handlers_error(caplog, namespace):
    app = Scheduler("memory://", namespace=namespace)

    @app.middleware
    def measure(run):
        try:
            yield
        finally:
            raise OSError("no metrics")

    @app.task
    def connect():
        raise ValueError("postgresql://shop:hunter2@db/shop")

    handle = connect.enqueue()
    with app:
        wait_for(lambda: handle.status() == "failed", "the run to fail")
    assert "no metrics" in caplog.text
    assert "hunter2" not in caplog.text


def test_run_reports_a_stubborn_handler_once(caplog, namespace):
    caplog.set_level("INFO", "onbeat")
    app, release = Scheduler("memory://", namespace=namespace, shutdown_grace=0), threading.Event()

    @app.task
    def stubborn():
        signal.raise_signal(signal.SIGTERM)
        release.wait(30)

    stubborn.enqueue()
    try:
        app.run()
        assert caplog.text.count("stopping: waiting") == 1
        assert caplog.text.count("stubborn did not stop in time") == 1
    finally:
        release.set()
        wait_for(lambda: app._stopping.has_ended, "the node to leave")
        app.stop()


def test_nothing_leaks_from_one_run_into_the_next():
    app, seen = Scheduler("memory://", workers=1), SimpleQueue()
    variable = contextvars.ContextVar("variable", default="clean")

    @app.every("10ms")
    def job():
        seen.put(variable.get())
        variable.set("dirty")

    with app:
        assert {seen.get(timeout=30) for _ in range(5)} == {"clean"}


@pytest.mark.slow
def test_a_scheduler_can_be_restarted_but_not_started_twice():
    app = Scheduler("memory://")
    app.stop()
    for _ in range(2):
        with app, pytest.raises(ConfigError, match="already started"):
            app.start()
    assert len({node.id for node in app.admin.nodes(ended=True)}) == 2


@pytest.mark.slow
def test_a_handler_can_stop_its_own_scheduler():
    app = Scheduler("memory://")

    @app.every("20ms")
    def job():
        app.stop()

    app.run()
    assert app.admin.nodes() == []
    assert first_run(app, "succeeded")


def test_a_decorated_function_is_the_plain_function():
    def double(number=21):
        return 2 * number

    assert Scheduler("memory://").job(Cron("@daily"))(double) is double
    with pytest.raises(OnbeatError, match="outside a run"):
        current_run()


@pytest.mark.slow
def test_the_schedulers_zone_applies_unless_the_job_has_one():
    app = Scheduler("memory://", timezone="Asia/Tokyo")
    app.cron("0 8 * * *", name="a")(print)
    app.cron("0 8 * * *", name="b", timezone="Europe/Berlin", group="g", description="d")(print)
    with app:
        a, b = app.admin.jobs()
    assert (a.timezone, a.next.hour, a.nodes) == ("Asia/Tokyo", 23, 1)
    assert (b.timezone, b.group, b.description) == ("Europe/Berlin", "g", "d")


@pytest.mark.slow
def test_the_store_and_namespace_come_from_the_environment(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("ONBEAT_STORE", f"sqlite:///{tmp_path}/env.db")
    monkeypatch.setenv("ONBEAT_NAMESPACE", "staging")
    with Scheduler(), Admin() as same, Admin(namespace="default") as other:
        assert (len(same.nodes()), other.nodes()) == (1, [])
    assert caplog.records == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "workers=0 .* from 1 to"),
        ({"workers": "4"}, "workers='4'"),
        ({"async_workers": True}, "async_workers=True"),
        ({"node_timeout": "10"}, 'write "10s"'),
        ({"node_timeout": "10ms"}, "use 1s or longer"),
        ({"shutdown_grace": -1}, "shutdown_grace=-1"),
        ({"history": 10**5000}, "too long"),
        ({"timezone": "Europe/Berln"}, "Europe/Berlin"),
        ({"namespace": "a{b}"}, "namespace='a{b}'"),
        ({"node_name": "a\nb"}, "does not print"),
        ({"labels": ["zone"]}, "not a mapping"),
        ({"labels": {"zone": 1}}, "zone=1"),
        ({"capacity": 0}, "above 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_settings_are_refused_with_a_remedy(options, message):
    with pytest.raises(ConfigError, match=message):
        Scheduler("memory://", **options)


def needs_an_argument(day):
    pass


def generator():
    yield


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda app: app.cron("0 0 31 2 *"), "never fires"),
        (lambda app: app.cron("0 0 0 1 1 ? 2020"), "never fires"),
        (lambda app: app.cron("0 0 8 ? * 2"), "dialect"),
        (lambda app: app.cron(generator), "cron"),
        (lambda app: app.every(generator), "not a duration"),
        (lambda app: app.job("0 8 * * *"), "not a trigger"),
        (lambda app: app.every("1s", fail_over=True), "did you mean failover"),
        (lambda app: app.every("1s", failover="no"), "True or False"),
        (lambda app: app.every("1s", overlap="maybe"), "use 'skip' or"),
        (lambda app: app.every("1s", description="x" * 1001), "1,000 characters"),
        (lambda app: app.every("1s", name="x" * 201)(print), "200 or fewer"),
        (lambda app: app.every("1s")(lambda: None), "give it name="),
        (lambda app: app.every("1s")(needs_an_argument), "'day'"),
        (lambda app: app.every("1s")(generator), "remove `yield`"),
        (lambda app: app.every("1s", name="a")(sys), "needs a function"),
        (lambda app: [app.every("1s")(print) for _ in range(2)], "two jobs are named 'print'"),
    ],
)
def test_bad_jobs_are_refused_when_declared(declare, message):
    with pytest.raises(ConfigError, match=message):
        declare(Scheduler("memory://"))


@pytest.mark.parametrize("expression", ["0 0 29 2 *", "0 0 31 2 mon"])
@pytest.mark.slow
def test_rare_schedules_are_accepted(expression):
    app = Scheduler("memory://")
    app.cron(expression, name="rare")(print)
    with app:
        assert app.admin.jobs()[0].next.month == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda admin: admin.runs(state="done"), "use 'pending' or"),
        (lambda admin: admin.runs(limit=0), "limit=0"),
        (lambda admin: admin.runs(job="a\0"), "does not print"),
        (lambda admin: admin.reset_cursor("reprot"), "did you mean 'report'"),
    ],
)
@pytest.mark.slow
def test_admin_refuses_bad_questions(call, message):
    app = Scheduler("memory://")
    app.cron("@daily", name="report")(print)
    with app, pytest.raises(ConfigError, match=message):
        call(app.admin)
