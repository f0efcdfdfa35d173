"""What the store pays for the same load, as more nodes share it."""

import time
from collections.abc import Iterator
from functools import partial

from benchmarks.contenders.ours import Onbeat
from benchmarks.measures.recurring import settle_in, windows
from benchmarks.rig.results import Measure, Trial
from benchmarks.rig.site import Site

_JOBS, _SECONDS = 1000, 30


def _shared(store: str, nodes: int) -> dict[str, float]:
    with Site(store) as site:
        relay = site.relay()
        site.start(partial(Onbeat().fire, jobs=_JOBS), url=relay.url, count=nodes)
        first = settle_in(site, nodes)
        cpu, trips = site.store_cpu(), relay.round_trips
        time.sleep(_SECONDS)
        cpu, trips = site.store_cpu() - cpu, relay.round_trips - trips
        time.sleep(1)
        runs = windows(site, range(first, first + _SECONDS))[0].total()
    return {
        "round trips a run": trips / runs,
        "store CPU µs a run": cpu / runs * 1e6,
        "missed": _JOBS * _SECONDS - runs,
    }


def _trials() -> Iterator[Trial]:
    for store in ("PostgreSQL", "Redis"):
        for nodes in (2, 8, 32):
            yield Trial(store, f"onbeat, {nodes} nodes", partial(_shared, store, nodes))


NODES = Measure("1,000 firings a second on more nodes", _trials, lambda figures: ())
