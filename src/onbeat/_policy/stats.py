"""The stats behind charts, metrics and alerts: how a node counts, and how counts add up.

A node counts in memory, and `_shared.stats` adds that to the cluster's stats with the `add_`
functions here. The Structs are stored formats, and times are in milliseconds.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from heapq import nlargest
from operator import add, itemgetter
from typing import Literal, TypeAlias

import msgspec
from msgspec import Struct

from onbeat import events
from onbeat._core.records import Run
from onbeat._core.secrets import logged_name
from onbeat._core.time import HOUR, MINUTE, SECOND
from onbeat._policy.run_meta import read_meta

# The upper bounds of a histogram's buckets, but for the last, which has none.
BOUNDS = (10, 50, 250, SECOND, 5 * SECOND, 30 * SECOND, 2 * MINUTE, 10 * MINUTE, HOUR)
# Stands for all further locks, once there are too many names to count apart.
OTHER_LOCKS = "(other)"

IncidentKind: TypeAlias = Literal["failed", "lost", "slow"]
# A figure for each job, and each minute within an hour.
_ByMinute: TypeAlias = dict[str, dict[int, int]]

# Between a node's writes of what it has counted.
_SHORTEST_PAUSE, LONGEST_PAUSE = 5 * SECOND, 30 * SECOND

MOST_LOCKS = 200
_MOST_SLOWEST = 20
# More than are shown, because a job that drops out starts again from nothing.
_MOST_FAILING = 100
_LONGEST_REASON = 200
_IDS = re.compile(
    r"(?<![^\W_])(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|\d+|(?=[a-f]*\d)[0-9a-f]{8,})"
    r"(?![^\W_])|\d{3,}",
    re.IGNORECASE,
)


class Histogram(Struct, array_like=True, gc=False):
    """A distribution of durations over the buckets of `BOUNDS`."""

    # Each bucket's own count, not a running sum.
    counts: list[int] = msgspec.field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    # The sum of the durations.
    total: int = 0

    def observe(self, millis: int) -> None:
        self.counts[bisect_left(BOUNDS, millis)] += 1
        self.total += millis


class Incident(Struct, frozen=True, array_like=True, gc=False):
    """How often a job has had one kind of trouble, and the latest case."""

    count: int
    at: int
    run: str
    reason: str


class JobStats(Struct, omit_defaults=True, gc=False):
    """What the runs of one job have done."""

    # By final state, and "retried" for an attempt that another follows. Skips count windows.
    outcomes: dict[str, int] = {}
    # Of attempts. Lateness is from when one could have started to when it did.
    duration: Histogram = msgspec.field(default_factory=Histogram)
    lateness: Histogram = msgspec.field(default_factory=Histogram)
    last_success: int | None = None
    incidents: dict[IncidentKind, Incident] = {}
    # When it was last written, so that the stats of a job that is long gone can be dropped.
    touched: int = 0


class LockStats(Struct, omit_defaults=True, gc=False):
    """What has happened to one lock, or to all the locks of one template."""

    acquired: int = 0
    skipped: int = 0
    lost: int = 0
    # For how long it was held each time.
    held: Histogram = msgspec.field(default_factory=Histogram)
    last_acquired: int | None = None
    last_skipped: int | None = None
    # Who held it at the last skip, where the store says.
    holder: str | None = None
    # The skips since any node last acquired it, and the time of the first.
    starved: int = 0
    starved_since: int | None = None
    # The node that took it the last `streak` times, and how often others were skipped meanwhile.
    taker: str | None = None
    streak: int = 0
    rivals: int = 0
    # When it was last written.
    touched: int = 0


class ClusterStats(Struct, omit_defaults=True):
    """The stats of jobs and locks, summed over all nodes."""

    jobs: dict[str, JobStats] = {}
    # By template, or else by name with `*` in place of numbers and ids.
    locks: dict[str, LockStats] = {}


class MinuteStats(Struct, array_like=True, gc=False):
    """What all jobs together did in one minute."""

    succeeded: int = 0
    # Lost runs too.
    failed: int = 0
    retried: int = 0
    skipped: int = 0
    # How many attempts had their lateness measured, its sum, and its maximum.
    timed: int = 0
    lateness: int = 0
    worst_lateness: int = 0


class HourStats(Struct, omit_defaults=True):
    """What all jobs together did in one hour."""

    # By the minute within the hour.
    minutes: dict[int, MinuteStats] = {}
    # For the top jobs only: each one's longest attempt, and its failed and lost runs.
    slowest: dict[str, int] = {}
    failing: dict[str, int] = {}
    # The same by job and then by minute, for a span that begins within the hour.
    slowest_by_minute: _ByMinute = {}
    failing_by_minute: _ByMinute = {}

    def slowest_from(self, minute: int) -> dict[str, int]:
        """Each top job's longest attempt from this minute of the hour on."""
        return _scores_from(self.slowest_by_minute, minute, max) if minute > 0 else self.slowest

    def failing_from(self, minute: int) -> dict[str, int]:
        """Each top job's failed and lost runs from this minute of the hour on."""
        return _scores_from(self.failing_by_minute, minute, sum) if minute > 0 else self.failing


@dataclass
class NodeCounts:
    """What one node has counted since it last wrote to the store."""

    jobs: dict[str, JobStats] = field(default_factory=dict)
    locks: dict[str, LockStats] = field(default_factory=dict)
    # By the hour's number since the epoch.
    hours: dict[int, HourStats] = field(default_factory=dict)
    # Whether there is an incident among them, which should be written soon.
    has_incidents: bool = False

    def __bool__(self) -> bool:
        return bool(self.jobs or self.locks)

    def count_skip(self, run: Run) -> None:
        """Count the windows of a skipped record."""
        outcomes = self._job(run.job).outcomes
        outcomes["skipped"] = outcomes.get("skipped", 0) + run.windows
        self._hour_and_minute(run.finished or 0)[1].skipped += run.windows

    def count_attempts(self, attempts: Iterable[tuple[Run, Run]], now: int) -> None:
        """Count attempts. Each is a run's record while it ran, and the one after."""
        job, this_minute = None, None
        for run, outcome in attempts:
            state = outcome.state
            if state == "skipped":
                self.count_skip(outcome)
                continue
            if outcome.attempt != run.attempt:
                continue  # Its handler never began.
            ended = now if state == "pending" else outcome.finished or now
            # A batch is mostly of one job and one minute.
            if run.job != job or ended // MINUTE != this_minute:
                job, this_minute = run.job, ended // MINUTE
                stats = self._job(job)
                hour, minute = self._hour_and_minute(ended)
                within = this_minute % 60
                longest = hour.slowest_by_minute.setdefault(job, {})
            meta = read_meta(run.meta) if run.meta else None

            label = "retried" if state == "pending" else state
            stats.outcomes[label] = stats.outcomes.get(label, 0) + 1
            if state == "succeeded":
                minute.succeeded += 1
                # A hook succeeds whether or not the job's own work does.
                if ended > (stats.last_success or -1) and not (meta and meta.hook):
                    stats.last_success = ended
            elif state == "pending":
                minute.retried += 1
            elif state == "failed" or state == "lost":
                minute.failed += 1
                hour.failing[job] = hour.failing.get(job, 0) + 1
                failures = hour.failing_by_minute.setdefault(job, {})
                failures[within] = failures.get(within, 0) + 1
                self.count_incident(state, run, ended, outcome.reason or "")

            started = run.started or ended
            # Nobody knows when a run whose node died came to its end.
            if outcome.deaths == run.deaths:
                duration = ended - started if ended > started else 0
                stats.duration.observe(duration)
                if duration > longest.get(within, -1):
                    longest[within] = duration
                    hour.slowest[job] = max(duration, hour.slowest.get(job, 0))
            # A backfill is late on purpose, and a failover keeps the first attempt's `ready_at`.
            if not run.deaths and not (meta and meta.request):
                lateness = started - run.ready_at if started > run.ready_at else 0
                stats.lateness.observe(lateness)
                minute.timed += 1
                minute.lateness += lateness
                if lateness > minute.worst_lateness:
                    minute.worst_lateness = lateness

    def count_incident(self, kind: IncidentKind, run: Run, now: int, reason: str) -> None:
        """Count an incident of the run's job."""
        incidents = self._job(run.job).incidents
        new = Incident(1, now, run.id, reason[:_LONGEST_REASON])
        incidents[kind] = _with_incident(incidents.get(kind), new)
        self.has_incidents = True

    def count_lock(self, event: events.LockEvent, now: int) -> None:
        """Count an event of a lock."""
        stats = _lock_in(self.locks, lock_label(event))
        if isinstance(event, events.LockAcquired):
            stats.acquired += 1
            stats.last_acquired = now
            stats.starved = 0
            stats.starved_since = None
        elif isinstance(event, events.LockSkipped):
            stats.skipped += 1
            stats.starved += 1
            stats.starved_since = stats.starved_since or now
            stats.last_skipped = now
            stats.holder = event.holder
        elif isinstance(event, events.LockReleased | events.LockLost):
            if isinstance(event, events.LockLost):
                stats.lost += 1
            stats.held.observe(round(event.held_for.total_seconds() * 1000))

    def _job(self, name: str) -> JobStats:
        return self.jobs.get(name) or self.jobs.setdefault(name, JobStats())

    def _hour_and_minute(self, at: int) -> tuple[HourStats, MinuteStats]:
        number, within = at // HOUR, at % HOUR // MINUTE
        hour = self.hours.get(number) or self.hours.setdefault(number, HourStats())
        return hour, hour.minutes.get(within) or hour.minutes.setdefault(within, MinuteStats())


def usual_pause(live_nodes: int) -> int:
    """How long a node keeps its counts, so that the cluster writes about once a second."""
    return min(max(live_nodes * SECOND, _SHORTEST_PAUSE), LONGEST_PAUSE)


def lock_label(event: events.LockEvent) -> str:
    """One name for all the locks of a kind, so that one lock for each order is one series."""
    name = logged_name(event.name, event.template)
    return name if event.template else _IDS.sub("*", name)


def add_job(total: JobStats, new: JobStats) -> None:
    """Add `new` to `total`, in place."""
    for outcome, count in new.outcomes.items():
        total.outcomes[outcome] = total.outcomes.get(outcome, 0) + count
    _add_histogram(total.duration, new.duration)
    _add_histogram(total.lateness, new.lateness)
    total.last_success = _later(total.last_success, new.last_success)
    for kind, incident in new.incidents.items():
        total.incidents[kind] = _with_incident(total.incidents.get(kind), incident)


def add_lock(locks: dict[str, LockStats], label: str, new: LockStats, node: str) -> LockStats:
    """Add what `node` has counted of a lock to its entry in `locks`, and return that entry."""
    total = _lock_in(locks, label)
    total.acquired += new.acquired
    total.skipped += new.skipped
    total.lost += new.lost
    _add_histogram(total.held, new.held)
    if (new.last_skipped or 0) > (total.last_skipped or 0):
        total.last_skipped, total.holder = new.last_skipped, new.holder
    total.last_acquired = _later(total.last_acquired, new.last_acquired)
    # Nodes write in any order, so a stretch of skips counts only if it began after that.
    stretches = [
        (each.starved_since, each.starved)
        for each in (total, new)
        if each.starved_since and each.starved_since >= (total.last_acquired or 0)
    ]
    total.starved_since = min((since for since, _ in stretches), default=None)
    total.starved = sum(count for _, count in stretches)
    if new.acquired and node != total.taker:
        total.taker = node
        total.streak = total.rivals = 0
    total.streak += new.acquired
    if node != total.taker:
        total.rivals += new.skipped
    return total


def add_hour(total: HourStats, new: HourStats) -> None:
    """Add `new` to `total`, in place, and keep only the top jobs."""
    for within, minute in new.minutes.items():
        add_minute(total.minutes.setdefault(within, MinuteStats()), minute)
    for job, took in new.slowest.items():
        total.slowest[job] = max(took, total.slowest.get(job, 0))
    for job, count in new.failing.items():
        total.failing[job] = total.failing.get(job, 0) + count
    total.slowest = top_scores(total.slowest, _MOST_SLOWEST)
    total.failing = top_scores(total.failing, _MOST_FAILING)
    _add_by_minute(total.slowest_by_minute, new.slowest_by_minute, max)
    _add_by_minute(total.failing_by_minute, new.failing_by_minute, add)
    total.slowest_by_minute = _still_slowest(total.slowest_by_minute)
    total.failing_by_minute = {
        job: counts for job, counts in total.failing_by_minute.items() if job in total.failing
    }


def add_minute(total: MinuteStats, new: MinuteStats) -> None:
    """Add `new` to `total`, in place."""
    total.succeeded += new.succeeded
    total.failed += new.failed
    total.retried += new.retried
    total.skipped += new.skipped
    total.timed += new.timed
    total.lateness += new.lateness
    total.worst_lateness = max(total.worst_lateness, new.worst_lateness)


def top_scores(scores: dict[str, int], count: int) -> dict[str, int]:
    """The `count` highest scores, the highest first."""
    return dict(nlargest(count, scores.items(), key=itemgetter(1)))


def _add_by_minute(total: _ByMinute, new: _ByMinute, combine: Callable[[int, int], int]) -> None:
    for job, scores in new.items():
        known = total.setdefault(job, {})
        for minute, score in scores.items():
            known[minute] = combine(known.get(minute, 0), score)


def _still_slowest(longest: _ByMinute) -> _ByMinute:
    """Keep the attempts that are among the slowest from their own minute to the hour's end."""
    attempts = [(at, took, job) for job, each in longest.items() for at, took in each.items()]
    kept: _ByMinute = {}
    leaders: dict[str, int] = {}
    for minute, took, job in sorted(attempts, reverse=True):
        if job not in leaders and len(leaders) == _MOST_SLOWEST:
            last = min(leaders, key=leaders.__getitem__)
            if took <= leaders[last]:
                continue
            del leaders[last]
        if took > leaders.get(job, -1):
            leaders[job] = kept.setdefault(job, {})[minute] = took
    return kept


def _scores_from(
    scores: _ByMinute, first: int, combine: Callable[[list[int]], int]
) -> dict[str, int]:
    return {
        job: combine(later)
        for job, each in scores.items()
        if (later := [score for minute, score in each.items() if minute >= first])
    }


def _lock_in(locks: dict[str, LockStats], label: str) -> LockStats:
    """A lock's entry, which is made if need be. Beyond `MOST_LOCKS`, new locks share one."""
    if label not in locks and len(locks) >= MOST_LOCKS:
        label = OTHER_LOCKS
    return locks.get(label) or locks.setdefault(label, LockStats())


def _add_histogram(total: Histogram, new: Histogram) -> None:
    total.counts = list(map(add, total.counts, new.counts))
    total.total += new.total


def _with_incident(old: Incident | None, new: Incident) -> Incident:
    if not old:
        return new
    latest = new if new.at >= old.at else old
    return Incident(old.count + new.count, latest.at, latest.run, latest.reason)


def _later(one: int | None, other: int | None) -> int | None:
    return max(one or 0, other or 0) or None
