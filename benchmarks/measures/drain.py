"""How fast two processes work off tasks that are all due.

In `distant` and `slow`, each peer gets as many places as our default pool of its kind.
"""

from collections.abc import Iterator
from functools import partial

from benchmarks.contenders import ours, peers
from benchmarks.contenders.bare import Bare
from benchmarks.contenders.base import Queue
from benchmarks.rig.results import Figures, Measure, Target, Trial
from benchmarks.rig.site import STORES, Site

RATE = "tasks/s"
_TIMES_THE_BEST_PEER = {"PostgreSQL": 2.5, "Redis": 9, "SQLite": 10}
# One round is enough for those that are neither at our defaults nor likely to be the best peer.
_FOR_CONTEXT = ("tuned", "Celery", Bare.name)


def drain(store: str, queue: Queue, tasks: int, delay: float = 0, pause: float = 0) -> dict:
    """The rate is from the first handler's start to the last one's.

    The CPU time is from the middle three fifths, which leaves out the workers' start.
    """
    with Site(store) as site:
        queue.enqueue(site.url, range(tasks), bulk=queue.has_bulk)
        site.analyse()
        url = site.relay(delay).url if delay else site.url
        site.start(queue.work, url=url, count=queue.processes, pause=pause)
        cost = site.cost_between(tasks // 5, tasks * 4 // 5)
        site.wait_for_calls(tasks)
        site.stop_workers()
        starts = site.ledger.starts(tasks)
    return {RATE: tasks / (max(starts) - min(starts))} | cost


def _nearby() -> Iterator[Trial]:
    for store in STORES:
        for queue in (*ours.variants(), *peers.on(store), Bare()):
            rounds = 1 if queue.name.endswith(_FOR_CONTEXT) else None
            yield Trial(store, queue.name, partial(drain, store, queue, queue.backlog), rounds)


def _distant() -> Iterator[Trial]:
    for store in ("PostgreSQL", "Redis"):
        for queue in (*ours.variants(tuned=[False]), *peers.on(store, wide=True)):
            tasks = queue.backlog // (2 if queue.has_bulk else 4)
            yield Trial(store, queue.name, partial(drain, store, queue, tasks, delay=0.001))


def _slow() -> Iterator[Trial]:
    for store in STORES:
        for queue in (*ours.variants(), *peers.on(store, wide=True)):
            tasks = queue.backlog // (6 if queue.name == "onbeat, plain, defaults" else 2)
            yield Trial(store, queue.name, partial(drain, store, queue, tasks, pause=0.01))


def _targets(figures: Figures) -> Iterator[Target]:
    for store in figures.rounds:
        own, others = figures.ours(store, RATE), figures.peers(store, RATE)
        for name, rate in own.items():
            if others and name.endswith("defaults"):
                best = max(others, key=others.__getitem__)
                goal = _TIMES_THE_BEST_PEER[store]
                yield Target(f"{store}: {name} / {best}", rate / others[best], goal)
        yield from defaults_against_the_best(store, own)


def defaults_against_the_best(store: str, rates: dict[str, float]) -> Iterator[Target]:
    for name, rate in rates.items():
        if name.endswith("defaults"):
            yield Target(f"{store}: {name} / our best", rate / max(rates.values()), 0.5)


NEARBY = Measure("Draining due tasks", _nearby, _targets)
DISTANT = Measure("Draining through 1 ms each way", _distant, lambda figures: (), rounds=1)
SLOW = Measure("Draining with handlers of 10 ms", _slow, lambda figures: (), rounds=1)
