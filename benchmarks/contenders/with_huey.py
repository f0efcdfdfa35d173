"""huey without results, with short polls. Its SQLite file is made as durable as ours."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from huey import RedisHuey, SqliteHuey
from huey.consumer import Consumer

from benchmarks.contenders.base import Queue, Stopwatch
from benchmarks.rig import ledger


@dataclass
class Huey(Queue):
    # In each process.
    threads: int = 1
    name = "huey"

    def enqueue(self, url: str, numbers: Sequence[int], *, bulk: bool) -> float:
        huey, task = _app(url)
        huey.pending_count()
        with Stopwatch() as watch:
            for number in numbers:
                task(number)
        huey.storage.close()
        return watch.seconds

    def work(self, url: str) -> None:
        polls = {"initial_delay": 0.01, "max_delay": 0.02}
        Consumer(_app(url)[0], workers=self.threads, periodic=False, **polls).run()


def _app(url: str) -> tuple[Any, Any]:
    if url.startswith("sqlite"):
        huey = SqliteHuey(filename=url.removeprefix("sqlite:///"), fsync=True, results=False)
    else:
        huey = RedisHuey(url=url, results=False)
    return huey, huey.task()(ledger.plain)
