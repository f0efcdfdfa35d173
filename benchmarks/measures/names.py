"""The cost of a run when the same runs have 1,000 task names in place of 10."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from benchmarks.contenders.ours import Onbeat
from benchmarks.rig.results import Figures, Measure, Target, Trial
from benchmarks.rig.site import PROCESSES, STORES, Site
from tests.support.waiting import wait_for

_COST = "CPU µs a run"
_FEW, _MANY = 10, 1000
_BACKLOG = 100_000
# Long enough to hold a write of the stats, which has a part for each name.
_SECONDS = 30
A_SECOND = 200
_NODE = Onbeat()


def enqueue_steadily(site: Site, tasks: Sequence[Any], numbers: range) -> None:
    """One at a time and to each task in turn. Return when all have started."""
    began = time.monotonic()
    for place, number in enumerate(numbers):
        time.sleep(max(began + place / A_SECOND - time.monotonic(), 0))
        tasks[number % len(tasks)].enqueue(number)
    site.wait_for_calls(numbers.stop)


def _with_total(cost: dict[str, float]) -> dict[str, float]:
    return {_COST: sum(cost.values())} | cost if cost else {}


def _backlog(store: str, names: int) -> dict[str, float]:
    with Site(store) as site:
        with _NODE.producer(site.url) as (app, first):
            tasks = _NODE.tasks(app, first, names)
            app.enqueue_many(tasks[n % names].prepare(n) for n in range(_BACKLOG))
        site.analyse()
        site.start(partial(_NODE.work_on, names=names))
        cost = site.cost_between(_BACKLOG // 5, _BACKLOG * 4 // 5)
        site.wait_for_calls(_BACKLOG)
        site.ledger.starts(_BACKLOG)
    return _with_total(cost)


def _steady(store: str, names: int) -> dict[str, float]:
    """A server's share includes the enqueueing. The producer's own CPU time is left out."""
    numbers = range(_MANY, _MANY + A_SECOND * _SECONDS)
    with Site(store) as site, _NODE.producer(site.url) as (app, first):
        tasks = _NODE.tasks(app, first, names)
        # As many in both trials, so that only the names differ.
        app.enqueue_many(tasks[n % names].using(delay="1d").prepare(-1) for n in range(_MANY))
        # Each name runs once beforehand, since its first run is part of starting.
        app.enqueue_many(tasks[n % names].prepare(n) for n in range(_MANY))
        site.analyse()
        site.start(partial(_NODE.work_on, names=names))
        site.wait_for_calls(_MANY)
        wait_for(lambda: len(app.admin.nodes()) == PROCESSES, "the nodes", every=0.2)
        cost = site.cost_of(partial(enqueue_steadily, site, tasks, numbers))
        site.ledger.starts(numbers.stop)
    return _with_total(cost)


# With their rounds. A backlog is measured for only two seconds, so one round is mostly noise.
_LOADS = {"backlog": (_backlog, 7), "steady": (_steady, 3)}


def _name(load: str, names: int) -> str:
    return f"onbeat, {load}, {names:,} names"


def _trials() -> Iterator[Trial]:
    for store in STORES:
        for load, (run, rounds) in _LOADS.items():
            for names in (_FEW, _MANY):
                yield Trial(store, _name(load, names), partial(run, store, names), rounds)


def _targets(figures: Figures) -> Iterator[Target]:
    for store in figures.rounds:
        cost = figures.ours(store, _COST)
        for load in _LOADS:
            if (few := cost.get(_name(load, _FEW))) and (many := cost.get(_name(load, _MANY))):
                what = f"{store}: CPU a run, {load}, {_MANY:,} names / {_FEW}"
                yield Target(what, many / few, 1.3, at_most=True)


NAMES = Measure("The same runs under more task names", _trials, _targets)
