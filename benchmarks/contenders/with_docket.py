"""pydocket on uvloop, with short polls and no record of finished tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import uvloop
from docket import Docket, Worker

from benchmarks.contenders.base import Queue, Stopwatch
from benchmarks.rig import ledger

_POLL = timedelta(milliseconds=20)


def _docket(url: str) -> Docket:
    return Docket("benchmark", f"{url}?max_connections=2000", execution_ttl=timedelta(0))


@dataclass
class Pydocket(Queue):
    at_once: int = 50
    name = "pydocket"
    backlog = 6000
    has_bulk = True

    def enqueue(self, url: str, numbers: Sequence[int], *, bulk: bool) -> float:
        async def enqueue() -> float:
            async with _docket(url) as docket:
                with Stopwatch() as watch:
                    if bulk:
                        await docket.add_many(docket.call(ledger.coroutine)(n) for n in numbers)
                    for number in () if bulk else numbers:
                        await docket.add(ledger.coroutine)(number)
            return watch.seconds

        return uvloop.run(enqueue())

    def work(self, url: str) -> None:
        async def work() -> None:
            polls = {"minimum_check_interval": _POLL, "scheduling_resolution": _POLL}
            async with (
                _docket(url) as docket,
                Worker(docket, concurrency=self.at_once, **polls) as worker,
            ):
                docket.register(ledger.coroutine)
                await worker.run_forever()

        uvloop.run(work())
