"""A batch's members beside the same calls without one, and the memory that a large one takes."""

import tracemalloc
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.rig import ledger
from benchmarks.rig.results import Figures, Measure, Target, Trial
from benchmarks.rig.site import STORES, Site
from onbeat import Scheduler

_CALLS = 200_000
_PLAIN, _BATCH = "onbeat, plain calls", "onbeat, one batch"
_RATE = "tasks/s"

_SIZES = 10_000, 1_000_000
_MAKING, _READING = "MB to make", "MB to read"


def _declare(url: str) -> tuple[Scheduler, Any]:
    app = Scheduler(url)
    return app, app.task(name="task")(ledger.coroutine)


def _work(url: str) -> None:
    _declare(url)[0].run()


def _drain(store: str, entrant: str) -> dict[str, float]:
    with Site(store) as site:
        app, task = _declare(site.url)
        (app.batch if entrant == _BATCH else app.enqueue_many)(map(task.prepare, range(_CALLS)))
        app.admin.close()
        site.analyse()
        site.start(_work)
        cost = site.cost_between(_CALLS // 5, _CALLS * 4 // 5)
        site.wait_for_calls(_CALLS)
        starts = site.ledger.starts(_CALLS)
    return {_RATE: _CALLS / (max(starts) - min(starts)), **cost}


def _memory(size: int) -> dict[str, float]:
    """The most that Python allocates in the producer, and then in a reader of every result."""
    with Site("SQLite") as site:
        app, task = _declare(site.url)
        app.batch([task.prepare(0)]).cancel()
        tracemalloc.start()
        batch = app.batch(map(task.prepare, range(size)))
        making = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        site.start(_work)
        batch.wait()
        tracemalloc.start()
        if sum(1 for _ in batch.results()) != size:
            raise RuntimeError("the batch has lost results")
        reading = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        app.admin.close()
    return {_MAKING: making / 1e6, _READING: reading / 1e6}


def _drain_trials() -> Iterator[Trial]:
    for store in STORES:
        for entrant in (_PLAIN, _BATCH):
            yield Trial(store, entrant, partial(_drain, store, entrant))


def _drain_targets(figures: Figures) -> Iterator[Target]:
    for store in figures.rounds:
        rates = figures.ours(store, _RATE)
        if (plain := rates.get(_PLAIN)) and (members := rates.get(_BATCH)):
            yield Target(f"{store}: members / plain calls", members / plain, 0.8)


def _memory_trials() -> Iterator[Trial]:
    return (Trial("SQLite", f"onbeat, {size:,} members", partial(_memory, size)) for size in _SIZES)


def _memory_targets(figures: Figures) -> Iterator[Target]:
    for store in figures.rounds:
        for what in (_MAKING, _READING):
            if len(sizes := list(figures.ours(store, what).values())) == len(_SIZES):
                yield Target(
                    f"{store}: {what}, the larger / the smaller",
                    sizes[1] / sizes[0],
                    2,
                    at_most=True,
                )


DRAIN = Measure("A batch's members", _drain_trials, _drain_targets)
MEMORY = Measure("The memory that a batch takes", _memory_trials, _memory_targets, rounds=1)
