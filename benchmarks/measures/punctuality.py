"""How late handlers start: under a light load, and behind a backlog.

Making way for four windows a second slows the backlog's drain, so compare its rate with `drain`.
"""

import math
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import partial

from benchmarks.contenders import ours, peers
from benchmarks.contenders.base import Queue
from benchmarks.rig.ledger import Miscount
from benchmarks.rig.results import Figures, Measure, Target, Trial, lateness
from benchmarks.rig.site import STORES, Site

_TASKS, _APART = 2000, timedelta(milliseconds=5)
_SECONDS_TO_LOAD = {True: 3, False: 7}
_BACKLOG = 100_000
# One job of a second would give only a few samples before the backlog is gone.
_TICKING_JOBS = 4


def _light_load(store: str, queue: Queue) -> dict[str, float]:
    with Site(store) as site:
        first = math.ceil(time.time()) + _SECONDS_TO_LOAD[queue.has_bulk]
        times = [datetime.fromtimestamp(first, UTC) + _APART * each for each in range(_TASKS)]
        queue.schedule(site.url, times)
        site.start(queue.work, count=queue.processes)
        if time.time() > first - 1:
            raise Miscount("loading took so long that it would count as lateness")
        time.sleep(times[-1].timestamp() - time.time())
        site.wait_for_calls(_TASKS)
        starts = site.ledger.starts(_TASKS)
    return lateness(start - due.timestamp() for start, due in zip(starts, times, strict=True))


def _behind_a_backlog(store: str, queue: ours.Onbeat) -> dict[str, float]:
    with Site(store) as site:
        queue.enqueue(site.url, range(_BACKLOG), bulk=True)
        site.analyse()
        site.start(partial(queue.tick, jobs=_TICKING_JOBS))
        site.wait_for_calls(_BACKLOG)
        # For the last tasks, in whose place windows were counted, and the windows behind them.
        time.sleep(1)
        site.stop_workers()
        starts = site.ledger.starts(_BACKLOG)
        windows = [(-n, at) for n, at in zip(*site.ledger.read(), strict=True) if n < 0]
    apart, began = 1000 // _TICKING_JOBS, dict(windows)
    if len(began) < len(windows):
        raise Miscount("a window ran twice")
    dues = range(math.ceil(min(starts) * 1000 / apart) * apart, int(max(starts) * 1000), apart)
    late = [began[due] - due / 1000 for due in dues if due in began]
    counts = {"windows": len(dues), "missed": len(dues) - len(late)}
    return lateness(late) | counts | {"tasks/s": _BACKLOG / (max(starts) - min(starts))}


def _lateness_trials() -> Iterator[Trial]:
    for store in STORES:
        rivals = [each for each in peers.on(store) if each.name == "APScheduler"]
        for queue in (*ours.variants(tuned=[False]), *rivals):
            yield Trial(store, queue.name, partial(_light_load, store, queue))


def _lateness_targets(figures: Figures) -> Iterator[Target]:
    for store in figures.rounds:
        for rival, theirs in figures.peers(store, "p99 ms").items():
            for name, p99 in figures.ours(store, "p99 ms").items():
                yield Target(f"{store}: p99 of {name} / {rival}", p99 / theirs, 1, at_most=True)


def _tick_trials() -> Iterator[Trial]:
    for store in STORES:
        for queue in ours.variants(tuned=[False]):
            rounds = None if store == "PostgreSQL" else 1
            yield Trial(store, queue.name, partial(_behind_a_backlog, store, queue), rounds)


def _tick_targets(figures: Figures) -> Iterator[Target]:
    for store in figures.rounds:
        for name, p99 in figures.ours(store, "p99 ms").items():
            yield Target(f"{store}: p99 ms of {name}", p99, 50, at_most=True)
        # In any round, since a window that never ran has no lateness.
        missed = sum(
            sum(figures.rounds[store][name]["missed"]) for name in figures.ours(store, "missed")
        )
        yield Target(f"{store}: windows missed", missed, 0, at_most=True)


LATENESS = Measure("Lateness at 200 tasks a second", _lateness_trials, _lateness_targets)
TICK = Measure("Lateness of one-second jobs behind 100,000 tasks", _tick_trials, _tick_targets)
