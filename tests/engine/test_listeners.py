"""Events, vetoes and middleware."""

import asyncio
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from threading import Event as Flag

import pytest

from onbeat import ConfigError, Scheduler, current_run
from onbeat.events import (
    Event,
    JobChanged,
    NodeDied,
    NodeEvent,
    RunEvent,
    RunFinished,
    RunStarted,
    RunStarting,
    WindowEvent,
)
from tests.support.cluster import Cluster

ONCE = "1 0 * * * *"


@pytest.fixture
def careless_cluster(namespace):
    """Its listeners may log errors."""
    cluster = Cluster("memory://", namespace)
    yield cluster
    cluster.close()


def kinds(events):
    return [type(event).__name__ for event in events]


def test_a_run_is_heard_of_once_in_the_cluster(cluster):
    app, heard = cluster.app(), []
    app.on(RunEvent)(heard.append)
    app.on(WindowEvent)(heard.append)

    @app.cron(ONCE, retries=1, backoff="2s")
    def job():
        current_run().sleep("1s")
        if current_run().attempt == 1:
            raise OSError("down")

    for _ in range(2):
        cluster.start(app)
    cluster.advance("6s")
    assert sorted(kinds(heard)[:3]) == ["RunStarted", "RunStarting", "WindowFired"]
    assert kinds(heard)[3:] == ["RunRetried", "RunStarting", "RunStarted", "RunFinished"]
    retried, finished = heard[3], heard[-1]
    assert (retried.reason, cluster.seconds(retried.retry_at)) == ("OSError: down", 4)
    assert (finished.state, finished.attempt, finished.duration.seconds) == ("succeeded", 2, 1)
    assert {(each.job, each.run_id) for each in heard} == {("job", cluster.admin.runs()[0].id)}


def test_windows_that_do_not_run_are_heard_of(cluster):
    app, heard = cluster.app(), []
    app.on(WindowEvent)(heard.append)
    app.every("5s", name="job")(cluster.handler("12s"))
    cluster.start(app).begin_stop()
    cluster.advance("16s")
    cluster.start(app)
    cluster.advance("10s")
    assert [(type(each).__name__, cluster.seconds(each.due)) for each in heard] == [
        ("WindowFired", 15),
        ("WindowMissed", 5),
        ("WindowSkipped", 20),
        ("WindowSkipped", 25),
    ]
    assert heard[1].windows == 2


def test_a_survivor_tells_of_a_death_and_of_the_lost_run(cluster):
    def start(name):
        app = cluster.app(node_name=name, node_timeout="2s")
        app.cron(ONCE, name="job")(cluster.handler("1m"))
        app.on(NodeEvent)(heard.append)
        app.on(RunFinished)(heard.append)
        return cluster.start(app)

    heard = []
    victim = start("A")
    cluster.advance("2s")
    victim.kill()
    start("B")
    start("C")
    cluster.advance("4s")
    assert kinds(heard) == [*["NodeJoined"] * 3, NodeDied.__name__, "RunFinished"]
    assert ([each.node for each in heard], heard[-1].state) == ([*"ABCAA"], "lost")


def test_a_node_hears_of_changes_that_others_make(cluster):
    def version(interval):
        app = cluster.app(retire_after="2s", node_timeout="2s")
        app.every(interval, name="job")(cluster.handler())
        return cluster.start(app)

    watcher, heard = cluster.app(retire_after="2s", node_timeout="2s"), []
    watcher.on(JobChanged)(lambda event: heard.append((event.job, event.change)))
    watcher.task(lambda: None, name="own")
    cluster.start(watcher)
    nodes, admin = [], cluster.admin
    for change in (
        lambda: nodes.append(version("1h")),
        lambda: nodes.append(version("2h")),
        lambda: admin.pause("job"),
        lambda: admin.resume("job"),
        lambda: admin.override("job", "@daily"),
        lambda: admin.clear_override("job"),
        lambda: ([node.begin_stop() for node in nodes], cluster.advance("4s")),
        lambda: admin.delete("job"),
    ):
        change()
        cluster.advance("1s")
    assert heard[0] == ("own", "declared")
    assert [change for _, change in heard[1:]] == [
        "declared",
        "redefined",
        "paused",
        "resumed",
        "overridden",
        "override cleared",
        "retired",
        "deleted",
    ]


def test_a_veto_skips_one_run(cluster):
    app = cluster.app()
    app.every("2s", name="job")(cluster.handler())

    @app.on(RunStarting)
    def freeze(event):
        if cluster.seconds(event.due) == 4:
            event.veto("year-end freeze")

    cluster.start(app)
    cluster.advance("6s")
    assert cluster.started() == [2, 6]
    assert [run.reason for run in cluster.admin.runs(state="skipped")] == [
        "vetoed: year-end freeze"
    ]


def test_middleware_wraps_plain_and_coroutine_handlers_in_order(memory_cluster):
    app, trail, tenant = memory_cluster.app(), [], ContextVar("tenant")

    @app.middleware
    def outer(run):
        tenant.set(run.job)
        try:
            yield
        except OSError as error:
            trail.append(str(error))
            raise

    @app.middleware
    @contextmanager
    def inner(run):
        trail.append(f"before {tenant.get()}")
        yield
        trail.append("after")

    app.cron(ONCE, name="plain")(lambda: trail.append(tenant.get()))

    @app.cron("2 0 * * * *")
    async def coroutine():
        await asyncio.sleep(0)
        raise OSError(f"{tenant.get()} failed")

    memory_cluster.start(app)
    memory_cluster.advance("2s")
    assert trail == ["before plain", "plain", "after", "before coroutine", "coroutine failed"]


@pytest.mark.parametrize("fails", [False, True])
def test_broken_listeners_and_middleware_change_nothing(careless_cluster, caplog, fails):
    cluster = careless_cluster
    app = cluster.app()
    app.on(Event)(lambda event: 1 / 0)
    app.middleware(lambda run: 1 / 0)
    app.middleware(lambda run: suppress(OSError))

    @app.middleware
    def replaces(run):
        try:
            yield
        finally:
            raise SystemExit

    @app.cron(ONCE)
    def job():
        cluster.handler()()
        if fails:
            raise OSError("its own")

    cluster.start(app)
    cluster.advance("2s")
    (run,) = cluster.admin.runs()
    assert (run.state, run.reason) == (
        ("failed", "OSError: its own") if fails else ("succeeded", None)
    )
    assert cluster.started() == [1]
    for message in ("for RunStarting failed", "failed before the run", "failed after the run"):
        assert message in caplog.text


@pytest.mark.slow
def test_a_slow_listener_holds_up_no_run_and_misses_nothing_at_shutdown():
    app, gate, heard = Scheduler("memory://"), Flag(), []
    app.on(RunStarted)(lambda event: gate.wait(30))
    app.on(RunFinished)(heard.append)
    task = app.task(lambda: None, name="task")
    with app:
        for _ in range(3):
            task.enqueue().result(30)
        assert heard == []
        gate.set()
    assert len(heard) == 3


def test_listeners_and_middleware_of_the_wrong_kind_are_refused():
    async def coroutine(event):
        pass

    def generator(event):
        yield

    app = Scheduler("memory://")
    with pytest.raises(ConfigError, match="yields once"):
        app.middleware(coroutine)
    with pytest.raises(ConfigError, match=r"use @app\.middleware"):
        app.on(RunStarted)(generator)
