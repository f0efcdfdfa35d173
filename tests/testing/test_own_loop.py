"""`async with Harness(...)`: handlers on the test's own event loop."""

import asyncio
import time
import unittest

import anyio
import httpx
import psycopg
import pytest

from onbeat import ConfigError, Scheduler, current_run
from onbeat.testing import Harness
from onbeat.testing.simulation import borrowed_loop

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def client():
    """A client of a server on this loop, which answers after the seconds in the path."""

    async def serve(reader, writer):
        try:
            while request := await reader.readuntil(b"\r\n\r\n"):
                if (path := request.split()[1][1:]) != b"never":
                    await asyncio.sleep(float(path))
                    writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok")
        except asyncio.IncompleteReadError:
            writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with httpx.AsyncClient(base_url=url, trust_env=False) as opened:
            await opened.get("/0")
            yield opened
        await asyncio.gather(*(t for t in asyncio.all_tasks() if t.get_coro().__name__ == "serve"))


async def test_a_socket_is_waited_for_while_the_clock_stands_still(app, harness, client, start):
    @app.task
    async def fetch() -> str:
        async with asyncio.timeout(0.1):
            return (await client.get("/0.7")).text

    async with harness() as cluster:
        handle = await fetch.aenqueue()
        await cluster.aadvance(0)
        assert (await handle.astatus(), await handle.aresult()) == ("succeeded", "ok")
        assert cluster.now == start
    assert (await client.get("/0")).text == "ok"


async def test_so_are_a_database_and_a_librarys_thread(app, harness, postgres, start):
    @app.task
    async def query() -> None:
        async with asyncio.timeout(0.1), await psycopg.AsyncConnection.connect(postgres.url) as own:
            await own.execute("SELECT pg_sleep(0.2)")
            await anyio.to_thread.run_sync(time.sleep, 0.2)

    async with harness() as cluster:
        await (await query.aenqueue()).aresult()
        assert cluster.now == start


async def test_a_silent_socket_times_out_in_fake_time(app, harness, client, seconds, monkeypatch):
    monkeypatch.setattr(borrowed_loop, "PATIENCE", 0.3)

    @app.task
    async def fetch() -> None:
        with pytest.raises(httpx.ReadTimeout):
            await client.get("/never", timeout=600)

    async with harness() as cluster:
        await (await fetch.aenqueue()).aresult()
        assert seconds(cluster.now) == 600


async def test_only_handlers_see_fake_time(app, harness, seconds, caplog):
    loop = asyncio.get_running_loop()

    @app.task
    async def nap(hours: int) -> int:
        assert asyncio.get_running_loop() is loop
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.sleep, hours * 3600)
            await asyncio.gather(asyncio.sleep(2), asyncio.sleep(1))
        await asyncio.to_thread(current_run().sleep, "1m")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.Event().wait(), 60)
        return hours

    async with asyncio.timeout(600), harness() as cluster:
        handles = [await nap.aenqueue(hours) for hours in (1, 2)]
        assert await asyncio.gather(*(each.aresult() for each in handles)) == [1, 2]
        assert seconds(cluster.now) == 7320
        assert loop.time() == pytest.approx(time.monotonic(), abs=60)
        batch = app.batch(nap.prepare(hours) for hours in (3, 4))
        await batch.await_()
        assert list(batch.results()) == [3, 4]
    assert "time" not in vars(loop)
    assert "no answer" not in caplog.text


async def test_frozen_and_killed_nodes_stand_still_and_unwind_at_the_end(app, harness, seconds):
    ticks = []

    @app.task
    async def tick():
        try:
            while True:
                await asyncio.sleep(1)
                ticks.append(seconds(cluster.now))
        finally:
            await asyncio.sleep(1)
            ticks.append("unwound")

    async with harness(nodes=1) as cluster:
        await tick.aenqueue()
        await cluster.aadvance(1)
        cluster.freeze("node-1")
        await cluster.aadvance(3)
        await cluster.athaw("node-1")
        cluster.kill("node-1")
        await cluster.aadvance(3)
        assert ticks == [1, 4]
    assert ticks[-1] == "unwound"


async def test_a_blocking_call_is_refused_only_if_it_needs_the_loop(app, harness):
    plain = app.task(lambda: 1, name="plain")

    @app.task
    async def awaited() -> int:
        return 2

    async with harness() as cluster, app:
        assert plain.enqueue().result() == 1
        handle = awaited.enqueue()
        with pytest.raises(ConfigError, match=r"would block the event loop.*aadvance"):
            cluster.advance(0)
        assert await handle.aresult() == 2


async def test_a_plain_block_lends_the_loop_to_aadvance(app, harness, client):
    @app.task
    async def fetch() -> str:
        return (await client.get("/0")).text

    with harness() as cluster:
        handle = fetch.enqueue()
        await cluster.aadvance(0)
        assert handle.result() == "ok"


async def test_a_cancelled_advance_stops(app, harness, seconds):
    has_run = asyncio.Event()

    @app.every("1s")
    async def often():
        has_run.set()

    async with harness() as cluster:
        advancing = asyncio.create_task(cluster.aadvance("3000d"))
        await has_run.wait()
        advancing.cancel()
        with pytest.raises(asyncio.CancelledError):
            await advancing
        await cluster.aadvance(1)
        assert seconds(cluster.now) < 86_400


def test_under_unittest_the_harness_may_begin_and_end_in_other_tasks():
    app = Scheduler("memory://")

    @app.task
    async def nap() -> int:
        await asyncio.sleep(60)
        return id(asyncio.get_running_loop())

    class Case(unittest.IsolatedAsyncioTestCase):
        async def asyncSetUp(self):
            await self.enterAsyncContext(Harness(app))

        async def runTest(self):  # noqa: N802
            assert await nap.enqueue().aresult() == id(asyncio.get_running_loop())

    result = Case().run()
    assert (result.testsRun, result.errors, result.failures) == (1, [], [])
