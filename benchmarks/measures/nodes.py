"""What the store pays for the same load, as more nodes share it."""

import time
from collections.abc import Iterator
from functools import partial

from benchmarks.contenders.ours import Onbeat
from benchmarks.measures.recurring import settle_in, windows
from benchmarks.rig.results import Figures, Measure, Target, Trial
from benchmarks.rig.site import STORE_CPU, Site

# A whole minute, so that each trial has one visit of PostgreSQL's autovacuum.
_JOBS, _SECONDS = 1000, 60
# Seconds. Each node reads the list of the others twice in this time.
_TO_LEARN_THE_CLUSTER = 10


def _shared(store: str, nodes: int) -> dict[str, float]:
    with Site(store) as site:
        relay = site.relay()
        site.start(partial(Onbeat().fire, jobs=_JOBS), url=relay.url, count=nodes)
        first = settle_in(site, nodes) + _TO_LEARN_THE_CLUSTER
        time.sleep(first - time.time())
        cpu, trips = site.store_cpu(), relay.round_trips
        time.sleep(_SECONDS)
        cpu, trips = site.store_cpu() - cpu, relay.round_trips - trips
        time.sleep(1)
        runs = windows(site, range(first, first + _SECONDS))[0].total()
    return {
        "round trips a run": trips / runs,
        STORE_CPU: cpu / runs * 1e6,
        "missed": _JOBS * _SECONDS - runs,
    }


def _trials() -> Iterator[Trial]:
    for store in ("PostgreSQL", "Redis"):
        for nodes in (2, 8, 32):
            rounds = None if store == "PostgreSQL" and nodes != 8 else 1
            yield Trial(store, f"onbeat, {nodes} nodes", partial(_shared, store, nodes), rounds)


def _targets(figures: Figures) -> Iterator[Target]:
    cost = figures.ours("PostgreSQL", STORE_CPU)
    if (few := cost.get("onbeat, 2 nodes")) and (many := cost.get("onbeat, 32 nodes")):
        yield Target("PostgreSQL: its CPU a run, 32 nodes / 2", many / few, 1.5, at_most=True)
        # A window that was missed costs little, and would flatter the ratio.
        missed = sum(figures.ours("PostgreSQL", "missed").values())
        yield Target("PostgreSQL: windows missed", missed, 0, at_most=True)


NODES = Measure("1,000 firings a second on more nodes", _trials, _targets)
