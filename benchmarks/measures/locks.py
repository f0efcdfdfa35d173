"""One client takes and frees one lock, again and again."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.contenders import bare
from benchmarks.contenders.base import Stopwatch
from benchmarks.rig.results import OURS, Figures, Measure, Target, Trial
from benchmarks.rig.site import STORES, Site
from onbeat import Locks

_RATE = "pairs/s"
_WARM_UP, _PAIRS = 50, 2000


def _rate(pair: Callable[[], object]) -> dict[str, float]:
    for _ in range(_WARM_UP):
        pair()
    with Stopwatch() as watch:
        for _ in range(_PAIRS):
            pair()
    return {_RATE: _PAIRS / watch.seconds}


def _ours(store: str) -> dict[str, float]:
    with Site(store) as site, Locks(site.url) as locks:
        lock = locks.lock("report")

        def pair() -> None:
            with lock:
                pass

        return _rate(pair)


def _bare(store: str) -> dict[str, float]:
    with Site(store) as site, bare.connect(site.url) as client:
        client.create()
        return _rate(partial(client.lock_and_unlock, "report", "holder"))


def _trials() -> Iterator[Trial]:
    for store in STORES:
        yield Trial(store, OURS, partial(_ours, store))
        yield Trial(store, "bare statements", partial(_bare, store))


def _targets(figures: Figures) -> Iterator[Target]:
    for store in figures.rounds:
        if ceiling := figures.bare(store, _RATE):
            for rate in figures.ours(store, _RATE).values():
                yield Target(f"{store}: onbeat / bare statements", rate / ceiling, 0.8)


LOCKS = Measure("Taking and freeing a lock", _trials, _targets)
