"""`@app.lifespan`, on nodes in this process. `tests/cli` has it under `onbeat run`."""

import asyncio
import threading
from contextlib import asynccontextmanager

import pytest

from onbeat import ConfigError, Jobs, Scheduler, current_run
from tests.support.waiting import wait_for


@pytest.fixture
def app(namespace):
    return Scheduler("memory://", namespace=namespace)


def test_they_open_before_the_first_claim_and_close_after_the_last_run(app):
    events, began = [], threading.Event()

    @app.lifespan
    def plain():
        thread = threading.current_thread()
        events.append(("plain opens", handle.status()))
        yield {"a": 1}
        events.append(("plain closes", threading.current_thread() is thread))

    @app.lifespan
    @asynccontextmanager
    async def awaited():
        task = asyncio.current_task()
        yield {"loop": asyncio.get_running_loop()}
        await asyncio.sleep(0)
        events.append(("async closes", asyncio.current_task() is task, handle.status()))

    @app.task
    async def work():
        began.set()
        while not app._stopping:
            await asyncio.sleep(0.01)
        resources = current_run().resources
        events.append((resources["a"], resources["loop"] is asyncio.get_running_loop()))

    for _ in range(2):
        app._stopping, handle = None, work.enqueue()
        with app:
            assert began.wait(30)
        assert events == [
            ("plain opens", "pending"),
            (1, True),
            ("async closes", True, "succeeded"),
            ("plain closes", True),
        ]
        events.clear()
        began.clear()


def test_with_the_applications_loop_it_runs_there(app):
    @app.lifespan
    async def resources():
        yield {"loop": asyncio.get_running_loop()}
        closed.append(True)

    @app.task
    def plain() -> int:
        return id(current_run().resources["loop"])

    async def main():
        async with app:
            assert await (await plain.aenqueue()).aresult("30s") == id(asyncio.get_running_loop())
        assert closed

    closed = []
    asyncio.run(main())


@pytest.mark.parametrize("error", [OSError("no database"), SystemExit(3)])
def test_if_one_fails_the_earlier_ones_close_and_no_node_starts(app, error):
    events, errors = [], [error]

    @app.lifespan
    async def first():
        yield
        events.append("closed")

    @app.lifespan
    def second():
        if errors:
            raise errors.pop()
        yield

    handle = app.task(lambda: None, name="work").enqueue()
    with pytest.raises(type(error)):
        app.start()
    assert (events, handle.status(), app.admin.nodes()) == (["closed"], "pending", [])
    with app:
        handle.result("30s")


def test_a_node_does_not_go_on_without_its_resources(app, caplog):
    fails = threading.Event()

    @app.lifespan
    async def resources():
        async def consume():
            await asyncio.to_thread(fails.wait)
            raise OSError("the broker has gone from amqp://shop:hunter2@queue")

        async with asyncio.TaskGroup() as group:
            group.create_task(consume())
            yield

    app.task(lambda: None, name="work")
    with app:
        fails.set()
        wait_for(lambda: app._threads.has_ended, "the node to leave")
        assert app.stalled() == ["lifespan"]
    assert "the broker has gone from amqp://shop:***@queue" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("how", ["stop", "cancel"])
def test_a_start_that_waits_for_it_can_be_given_up(app, how):
    began, ended = threading.Event(), threading.Event()

    @app.lifespan
    async def hangs():
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()
        yield

    async def main():
        entering = app.__aenter__() if how == "cancel" else asyncio.to_thread(app.start)
        starting = asyncio.ensure_future(entering)
        await asyncio.to_thread(began.wait)
        if how == "cancel":
            starting.cancel()
        else:
            await asyncio.to_thread(app.stop)
        await asyncio.wait([starting])
        assert starting.cancelled() if how == "cancel" else starting.result() is None
        assert await asyncio.to_thread(ended.wait, 30)

    asyncio.run(main())
    assert (app._threads, app.admin.nodes()) == (None, [])


def test_its_enqueue_goes_to_its_own_scheduler(app, namespace):
    jobs, other = Jobs(), Scheduler("memory://", namespace=f"{namespace}-other")
    ping = jobs.task(lambda: None, name="ping")
    app.include(jobs)
    other.include(jobs)

    @app.lifespan
    def enqueues():
        ping.enqueue()
        yield

    with app:
        assert (len(app.admin.runs()), other.admin.runs()) == (1, [])


@pytest.mark.parametrize("place", ["the disk", "redis://:hunter2@cache", "host=a password=hunter2"])
def test_a_failure_as_it_closes_is_logged_with_no_password(app, caplog, place):
    @app.lifespan
    def resources():
        yield
        raise OSError(f"not flushed to {place}")

    with app:
        pass
    assert f"not flushed to {place.replace('hunter2', '***')}" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("yielded", "message"), [([[1]], "yielded a list"), ([{"a": 1}, {"a": 2}], "resource 'a'")]
)
def test_what_is_yielded_is_checked(app, yielded, message):
    for each in yielded:

        @app.lifespan
        def resources(each=each):
            yield each

    with pytest.raises(ConfigError, match=message):
        app.start()


def test_a_function_that_could_not_serve_is_refused_at_once(app):
    async def returns():
        return {}

    async def as_in_fastapi(site):
        yield

    with pytest.raises(ConfigError, match="yields once"):
        app.lifespan(returns)
    for function in (as_in_fastapi, asynccontextmanager(as_in_fastapi)):
        with pytest.raises(ConfigError, match="no arguments"):
            app.lifespan(function)
