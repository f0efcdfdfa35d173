"""Handlers of each kind wait on the fake clock, and their failures show."""

import asyncio
import os
import socket
import threading

import pytest

from onbeat import OnbeatError, current_run


def plain():
    current_run().sleep("2h")
    return os.getpid()


async def coroutine():
    await asyncio.gather(asyncio.sleep(7200), asyncio.sleep(0.1))
    return os.getpid()


async def offloading():
    return await asyncio.to_thread(plain)


def behind_a_decorator():
    return coroutine()


each_kind = pytest.mark.parametrize("handler", [plain, coroutine, offloading, behind_a_decorator])


@each_kind
@pytest.mark.parametrize("isolate", [False, True])
def test_a_handler_sleeps_in_fake_time(app, harness, seconds, handler, isolate):
    task = app.task(handler, isolate=isolate)
    with harness() as cluster:
        assert task.using(delay="3000d").enqueue().status() == "pending"
        cluster.advance("3001d")
        (run,) = cluster.runs()
        assert (run.state, run.result) == ("succeeded", str(os.getpid()))
        assert seconds(run.finished) == 3000 * 86_400 + 7200


@each_kind
def test_a_timeout_stops_it(app, harness, seconds, handler):
    task = app.task(handler, timeout="1h")
    with harness() as cluster:
        task.enqueue()
        cluster.advance("1d")
    assert [(run.state, seconds(run.finished)) for run in cluster.runs()] == [("failed", 3600)]


@each_kind
def test_the_block_may_end_in_the_middle_of_it(app, harness, handler):
    task, before = app.task(handler), set(threading.enumerate())
    with harness() as cluster:
        task.enqueue()
        cluster.advance("1m")
        cluster.kill(cluster.runs()[0].node)
        cluster.advance("1m")
    assert [(run.state, run.attempt) for run in cluster.runs()] == [("running", 2)]
    assert set(threading.enumerate()) <= before


def test_a_frozen_nodes_coroutines_stand_still(app, harness, seconds):
    ticks = []

    async def tick():
        for _ in range(3):
            await asyncio.sleep(1)
            ticks.append(seconds(cluster.now))

    @app.task
    async def parent():
        await asyncio.create_task(tick())

    with harness(nodes=1) as cluster:
        handle = parent.enqueue()
        cluster.advance(1)
        cluster.freeze("node-1")
        cluster.advance(3)
        assert (ticks, cluster.nodes[0].state) == ([1], "frozen")
        cluster.thaw("node-1")
        handle.result()
    assert ticks == [1, 4, 5]


def test_a_node_frozen_for_long_loses_its_run_and_rejoins(app, harness):
    task = app.task(plain)
    with harness(nodes=2) as cluster:
        task.enqueue()
        cluster.advance(0)
        cluster.freeze("node-1")
        cluster.advance("1d")
        cluster.thaw("node-1")
        assert [(run.node, run.attempt) for run in cluster.runs()] == [("node-2", 2)]
        assert [node.name for node in cluster.admin.nodes()] == ["node-2", "node-1"]


def test_a_coroutine_may_use_a_socket(app, harness, start):
    ours, theirs = socket.socketpair()
    ours.setblocking(False)

    @app.task
    async def fetch() -> str:
        threading.Timer(0.01, theirs.send, [b"hello"]).start()
        async with asyncio.timeout(5):
            return (await asyncio.get_running_loop().sock_recv(ours, 5)).decode()

    with ours, theirs, harness() as cluster:
        assert (fetch.enqueue().result(), cluster.now) == ("hello", start)


def test_tasks_that_are_due_together_start_in_order(app, harness):
    order = []
    task = app.task(lambda number: order.append(number), name="note")
    with harness() as cluster:
        for number in range(100):
            task.enqueue(number)
        assert order == []
        cluster.advance(0)
    assert order == [*range(100)]


@pytest.fixture
def broken(app):
    @app.cron("0 8 * * *")
    def broken():
        raise KeyError("the cause")


@pytest.mark.usefixtures("broken")
def test_a_failed_test_shows_the_handlers_errors(harness):
    cluster = harness()

    def failing_test():
        with cluster:
            cluster.advance("5d")
            raise AssertionError

    with pytest.raises(AssertionError) as failure:
        failing_test()
    (note,) = failure.value.__notes__
    assert note.count("KeyError: 'the cause'") == 3
    assert "attempt 1 of broken" in note
    assert "2 more" in note
    assert [type(error) for error in cluster.errors] == [KeyError] * 5


@pytest.mark.usefixtures("broken")
def test_raise_errors_stops_at_each_error(harness, seconds):
    with harness(raise_errors=True) as cluster:
        for hours in (8, 32):
            with pytest.raises(KeyError, match="the cause"):
                cluster.advance("5d")
            assert seconds(cluster.now) == hours * 3600


def test_a_handler_cannot_move_the_clock(app, harness):
    task = app.task(lambda: cluster.advance(1), name="meddle")
    with harness(raise_errors=True) as cluster:
        task.enqueue()
        with pytest.raises(OnbeatError, match="cannot move the clock"):
            cluster.advance(0)
