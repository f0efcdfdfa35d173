"""How fast one client adds tasks, with no worker running."""

from collections.abc import Iterator
from functools import partial

from benchmarks.contenders import peers
from benchmarks.contenders.bare import Bare
from benchmarks.contenders.base import Queue
from benchmarks.contenders.ours import Onbeat
from benchmarks.rig.results import OURS, Figures, Measure, Target, Trial
from benchmarks.rig.site import STORES, Site

_COUNTS = {"single/s": 2000, "bulk/s": 20_000}


def _enqueue(store: str, queue: Queue) -> dict[str, float]:
    rates = {}
    for column, tasks in _COUNTS.items():
        if (bulk := column == "bulk/s") <= queue.has_bulk:
            with Site(store) as site:
                rates[column] = tasks / queue.enqueue(site.url, range(tasks), bulk=bulk)
    return rates


def _trials() -> Iterator[Trial]:
    for store in STORES:
        yield Trial(store, OURS, partial(_enqueue, store, Onbeat()))
        for queue in (*peers.on(store), Bare()):
            yield Trial(store, queue.name, partial(_enqueue, store, queue))


def _targets(figures: Figures) -> Iterator[Target]:
    for store in figures.rounds:
        for column in _COUNTS:
            # A peer with no bulk call adds many tasks one at a time.
            others = figures.peers(store, "single/s") | figures.peers(store, column)
            for rate in figures.ours(store, column).values() if others else ():
                best = max(others, key=others.__getitem__)
                yield Target(f"{store}: {column} / {best}", rate / others[best], 1)


ENQUEUE = Measure("Enqueueing", _trials, _targets)
