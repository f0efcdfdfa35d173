"""A quiet tenant behind a noisy one, the cost of many partitions, and how closely a rate is met."""

import time
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any

from benchmarks.rig import ledger
from benchmarks.rig.results import Figures, Measure, Target, Trial
from benchmarks.rig.site import STORES, Site
from onbeat import Scheduler
from tests.support.waiting import wait_for

_NOISY_RUNS, _QUIET_RUNS = 1_000_000, 40
# The noisy tenant's limit, which is also all the slots that there are.
_SLOTS = 2
_RUN_SECONDS = 0.2
_WORST_WAIT = "worst ms"

_FEW, _MANY = 10, 100_000
_COST = "CPU µs a run"

_NODES, _A_SECOND, _SECONDS = 8, 500, 20
_REACHED, _FULLEST = "share of the rate", "fullest second / rate"


def _declare(url: str, slots: int = 256, **options: Any) -> tuple[Scheduler, Any]:
    app = Scheduler(url, async_workers=slots)
    return app, app.task(name="task", **options)(ledger.coroutine)


def _work(url: str, **options: Any) -> None:
    _declare(url, **options)[0].run()


def _quiet_tenant(store: str) -> dict[str, float]:
    """From the first end of a run after each quiet call, until that call starts."""
    enqueued, random = [], Random(0)
    with Site(store) as site:
        app, task = _declare(site.url)
        noisy = task.using(partition="noisy")
        app.enqueue_many(noisy.prepare(-1) for _ in range(_NOISY_RUNS))
        site.analyse()
        work = partial(_work, slots=_SLOTS, partition_concurrency=_SLOTS)
        site.start(work, count=1, pause=_RUN_SECONDS)
        site.wait_for_calls(_SLOTS)
        for number in range(_QUIET_RUNS):
            time.sleep(_RUN_SECONDS * (1 + random.random()))
            task.using(partition=f"quiet {number}").enqueue(number)
            enqueued.append(time.time())
            wait_for(lambda n=number: n in site.ledger.read()[0], "the quiet run", every=0.02)
        starts = site.ledger.starts(_QUIET_RUNS)
        ends = sorted(at + _RUN_SECONDS for at in site.ledger.read()[1])
        app.admin.close()
    freed = (ends[bisect_left(ends, at)] for at in enqueued)
    waits = sorted(max(start - end, 0) * 1000 for start, end in zip(starts, freed, strict=True))
    return {"median ms": waits[len(waits) // 2], _WORST_WAIT: waits[-1]}


def _partitions(store: str, partitions: int) -> dict[str, float]:
    """Each of the many has two runs, so half of a partition's turns are its last."""
    backlog = 2 * _MANY
    with Site(store) as site:
        app, task = _declare(site.url)
        app.enqueue_many(task.using(partition=n % partitions).prepare(n) for n in range(backlog))
        app.admin.close()
        site.analyse()
        site.start(_work)
        cost = site.cost_between(backlog // 5, backlog * 4 // 5)
        site.wait_for_calls(backlog)
        starts = site.ledger.starts(backlog)
    return {_COST: sum(cost.values()), **cost, "tasks/s": backlog / (max(starts) - min(starts))}


def _rate(store: str) -> dict[str, float]:
    """By the store's own record of each start."""
    total = _A_SECOND * _SECONDS
    with Site(store) as site:
        app, task = _declare(site.url)
        site.start(partial(_work, rate=f"{_A_SECOND}/s"), count=_NODES)
        wait_for(lambda: len(app.admin.nodes()) == _NODES, "the nodes", every=0.2)
        app.enqueue_many(map(task.prepare, range(total + _A_SECOND)))
        site.wait_for_calls(total + _A_SECOND)
        site.ledger.starts(total + _A_SECOND)
        runs = app.admin.runs(limit=2 * total)
        app.admin.close()
    starts = sorted(round(run.started.timestamp() * 1000) for run in runs)
    fullest = max(bisect_left(starts, at + 1000) - place for place, at in enumerate(starts))
    seconds = (starts[total] - starts[0]) / 1000
    return {_REACHED: total / seconds / _A_SECOND, _FULLEST: fullest / _A_SECOND}


def _with_partitions(count: int) -> str:
    return f"onbeat, {count:,} partitions"


def _one_on_each_store(run: Any) -> Iterator[Trial]:
    return (Trial(store, "onbeat", partial(run, store)) for store in STORES)


def _partition_trials() -> Iterator[Trial]:
    for store in STORES:
        for count in (_FEW, _MANY):
            yield Trial(store, _with_partitions(count), partial(_partitions, store, count))


def _tenant_targets(figures: Figures) -> Iterator[Target]:
    for store in figures.rounds:
        for wait in figures.ours(store, _WORST_WAIT).values():
            yield Target(f"{store}: the worst wait / 100 ms", wait / 100, 1, at_most=True)


def _partition_targets(figures: Figures) -> Iterator[Target]:
    for store in figures.rounds:
        cost = figures.ours(store, _COST)
        if (few := cost.get(_with_partitions(_FEW))) and (
            many := cost.get(_with_partitions(_MANY))
        ):
            what = f"{store}: CPU a run, {_MANY:,} partitions / {_FEW}"
            yield Target(what, many / few, 1.5, at_most=True)


def _rate_targets(figures: Figures) -> Iterator[Target]:
    for store in figures.rounds:
        for share in figures.ours(store, _REACHED).values():
            yield Target(f"{store}: {_REACHED}", share, 0.95)
        for share in figures.ours(store, _FULLEST).values():
            yield Target(f"{store}: {_FULLEST}", share, 1, at_most=True)


TENANTS = Measure(
    "A quiet tenant behind a million runs",
    partial(_one_on_each_store, _quiet_tenant),
    _tenant_targets,
    rounds=1,
)
PARTITIONS = Measure("The same runs in more partitions", _partition_trials, _partition_targets)
RATE = Measure("A rate on eight nodes", partial(_one_on_each_store, _rate), _rate_targets, rounds=1)
