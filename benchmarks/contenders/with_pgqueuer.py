"""pgqueuer on asyncpg and uvloop, with large batches and a short wait for stragglers."""

from collections.abc import Sequence
from datetime import timedelta

import asyncpg
import uvloop
from pgqueuer import Queries, QueueManager

from benchmarks.contenders.base import Queue, Stopwatch, chunks
from benchmarks.rig import ledger


class Pgqueuer(Queue):
    name = "pgqueuer"
    backlog = 20_000
    has_bulk = True

    def enqueue(self, url: str, numbers: Sequence[int], *, bulk: bool) -> float:
        async def enqueue() -> float:
            connection = await asyncpg.connect(url)
            queries = Queries.from_asyncpg_connection(connection)
            await queries.install()
            with Stopwatch() as watch:
                for some in chunks(numbers) if bulk else ():
                    payloads = [b"%d" % number for number in some]
                    await queries.enqueue(["task"] * len(some), payloads, [0] * len(some))
                for number in () if bulk else numbers:
                    await queries.enqueue("task", b"%d" % number)
            await connection.close()
            return watch.seconds

        return uvloop.run(enqueue())

    def work(self, url: str) -> None:
        async def work() -> None:
            manager = QueueManager(Queries.from_asyncpg_connection(await asyncpg.connect(url)))

            @manager.entrypoint("task")
            async def task(job) -> None:
                await ledger.coroutine(int(job.payload))

            await manager.run(dequeue_timeout=timedelta(milliseconds=20), batch_size=100)

        uvloop.run(work())
