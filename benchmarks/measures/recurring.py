"""The most jobs that can each fire every second, for a minute, with no window missed."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from benchmarks.contenders import bare, ours, peers
from benchmarks.contenders.base import Recurring
from benchmarks.contenders.ours import MOST_JOBS, Onbeat
from benchmarks.measures.drain import defaults_against_the_best
from benchmarks.rig.ledger import Miscount
from benchmarks.rig.results import Figures, Measure, Target, Trial
from benchmarks.rig.site import PROCESSES, Site
from onbeat import Admin, StoreError
from tests.support.waiting import wait_for

RATE = "firings/s"
_SECONDS, _WARM_UP = 60, 4
_PROBE_JOBS, _SHORT_SECONDS = 3000, 3
_STEP = 0.87
_BARE_JOBS, _BARE_WINDOWS = 5000, 30
_PEER_JOBS, _PEER_SECONDS = 2000, 20
_SHARE_OF_BARE = {"PostgreSQL": 0.25, "Redis": 0.28}
_BILLIONS_A_DAY_ON_REDIS = 2


def settle_in(site: Site, nodes: int = PROCESSES) -> int:
    """Wait until all the nodes are at work, and return the second that begins then."""

    def are_at_work() -> bool:
        # Dozens of nodes that start at once on few cores can keep an answer waiting.
        with suppress(StoreError):
            return len(site.ledger) > 0 and len(admin.nodes()) == nodes
        return False

    with Admin(site.url) as admin:
        wait_for(are_at_work, "the nodes", 120, 0.5)
    first = math.ceil(time.time()) + _WARM_UP
    time.sleep(first - time.time())
    return first


def windows(site: Site, seconds: range) -> tuple[Counter[int], dict[int, float]]:
    """For each of these seconds: how many of its windows ran, and how late the last one began."""
    numbers, times = site.ledger.read()
    if len(set(numbers)) < len(numbers):
        raise Miscount("a window ran twice")
    ran: Counter[int] = Counter()
    last = dict.fromkeys(seconds, 0.0)
    for number, at in zip(numbers, times, strict=True):
        if (second := int(number) // MOST_JOBS) in last:
            ran[second] += 1
            last[second] = max(last[second], at - second)
    return ran, last


def _hold(store: str, node: Onbeat, jobs: int, seconds: int) -> list[float] | None:
    """How long each second's windows took, or None if any was missed."""
    with Site(store) as site, Admin(site.url) as admin:
        site.start(partial(node.fire, jobs=jobs))
        first, before = settle_in(site), len(site.ledger)
        for passed in range(1, seconds + 2):
            time.sleep(max(first + passed - time.time(), 0))
            # Only to give up early: the ledger decides.
            skipped = admin.runs(state="skipped", limit=1)
            if len(site.ledger) - before < (passed - 1) * jobs or any(
                first <= run.due.timestamp() < first + seconds for run in skipped
            ):
                return None
        site.stop_workers()
        ran, last = windows(site, range(first, first + seconds))
    return list(last.values()) if ran.total() == jobs * seconds else None


def search(holds: Callable[[int, int], object], guess: float) -> int:
    """The most jobs, in steps, for which `holds(jobs, seconds)` is true for the whole time.

    Short trials climb until one fails, so that a low guess does not cap the result. Full trials
    then come down, and those that fail end early.
    """

    def jobs(step: int) -> int:
        return int(guess / _STEP**step // 100 * 100)

    step = 0
    while holds(jobs(step), _SHORT_SECONDS):
        step += 2
    while jobs(step := step - 1):
        if holds(jobs(step), _SECONDS):
            return jobs(step)
    raise Miscount("even 100 jobs miss windows")


def _most_jobs(store: str, node: Onbeat) -> dict[str, float]:
    took = _hold(store, node, _PROBE_JOBS, _SHORT_SECONDS)
    return {RATE: search(partial(_hold, store, node), _PROBE_JOBS / min(took or [1]))}


def _overloaded(store: str, peer: Recurring, jobs: int) -> dict[str, float]:
    """The peer's rate with more jobs than it can fire, however many firings it misses.

    RedBeat counts an interval from the last firing, so it drifts under any load, and by our rule
    would score nothing. Leaving the rule out favours the peers.
    """
    with Site(store) as site:
        peer.declare(site.url, jobs)
        site.analyse()
        began = time.time()
        for part in peer.parts():
            site.start(part, count=1)
        # Each job once, since the first pass is part of starting.
        site.wait_for_calls(jobs)
        first = time.time()
        time.sleep(_PEER_SECONDS)
        # This fails if a worker has.
        site.wait_for_calls(jobs)
        site.stop_workers()
        numbers, times = site.ledger.read()
    if max(Counter(numbers).values()) > max(times) - began + 2:
        raise Miscount("a job ran more than once a second")
    rate = sum(first <= at < first + _PEER_SECONDS for at in times) / _PEER_SECONDS
    # Near the number of jobs, the schedule may have been the limit, and not the peer.
    return _overloaded(store, peer, jobs * 2) if rate > jobs * 0.75 else {RATE: rate}


def _bare(store: str) -> dict[str, float]:
    total = _BARE_JOBS * _BARE_WINDOWS
    with Site(store) as site:
        with bare.connect(site.url) as client:
            client.create()
            client.declare(_BARE_JOBS)
        site.analyse()
        site.start(partial(bare.Bare().fire, windows=_BARE_WINDOWS))
        site.wait_for_calls(total)
        starts = site.ledger.starts(total)
    return {RATE: total / (max(starts) - min(starts))}


def _trials() -> Iterator[Trial]:
    for store in _SHARE_OF_BARE:
        for node in ours.variants():
            # Each search takes minutes, and the targets are for default settings.
            yield Trial(store, node.name, partial(_most_jobs, store, node), 0 if node.tuned else 1)
        peer = peers.recurring_on(store)
        overloaded = partial(_overloaded, store, peer, _PEER_JOBS)
        yield Trial(store, f"{peer.name}, misses allowed", overloaded, rounds=1)
        yield Trial(store, bare.Bare.name, partial(_bare, store))


def _targets(figures: Figures) -> Iterator[Target]:
    for store in figures.rounds:
        rates = figures.ours(store, RATE)
        if best := max((v for name, v in rates.items() if name.endswith("defaults")), default=0):
            what = f"{store}: our best at defaults"
            if ceiling := figures.bare(store, RATE):
                yield Target(f"{what} / bare loop", best / ceiling, _SHARE_OF_BARE[store])
            if store == "Redis":
                billions = best * 86_400 / 1e9
                yield Target(f"{what}, billions a day", billions, _BILLIONS_A_DAY_ON_REDIS)
        if any(name.endswith("tuned") for name in rates):
            yield from defaults_against_the_best(store, rates)


RECURRING = Measure("Recurring firings, for 60 s with none missed", _trials, _targets)
