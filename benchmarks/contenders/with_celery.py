"""Celery without results, gossip or heartbeats, and with the deep prefetch for short tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import celery

from benchmarks.contenders.base import Queue, Stopwatch
from benchmarks.rig import ledger


@dataclass
class Celery(Queue):
    children: int = 2
    name = "Celery"
    backlog = 5000
    processes = 1

    def enqueue(self, url: str, numbers: Sequence[int], *, bulk: bool) -> float:
        app, task = _app(url)
        with app, app.producer_or_acquire() as producer:
            producer.connection.ensure_connection()
            with Stopwatch() as watch:
                for number in numbers:
                    task.apply_async((number,), producer=producer)
        return watch.seconds

    def work(self, url: str) -> None:
        alone = {f"without_{each}": True for each in ("gossip", "mingle", "heartbeat")}
        app = _app(url)[0]
        app.Worker(concurrency=self.children, loglevel="ERROR", quiet=True, **alone).start()


def _app(url: str) -> tuple[Any, Any]:
    app = celery.Celery(broker=url)
    app.conf.update(task_ignore_result=True, worker_prefetch_multiplier=128)
    return app, app.task(name="task")(ledger.plain)
