"""Reads and writes the cluster's stats, which are a few key-value entries.

The jobs are spread over 64 entries, the locks have one, and each hour has one. Every write is a
compare-and-set on one more entry, the *guard*, which makes it atomic.

The guard holds each writer's last serial, so a batch whose reply was lost counts once. When a job's
totals expire, its entry keeps them in a sum, so that the cluster's counters never fall.
"""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import TypeVar
from zlib import crc32

import msgspec
from msgspec import Struct

from onbeat._core.records import HOURLY_STATS_BUCKET, STATS_BUCKET, KvEntry, hour_key
from onbeat._core.time import DAY, HOUR
from onbeat._policy import stats
from onbeat._policy.stats import ClusterStats, HourStats, JobStats, NodeCounts
from onbeat.stores.protocols import Reader, Store

T = TypeVar("T", bound=Struct)

HOURS_KEPT = 8 * 24
# The guard sorts first, then the jobs' parts, then the locks. All three are stored formats.
_GUARD, _LOCKS = "guard", "locks"
_PARTS = 64
_MOST_ENTRIES = _PARTS + 2
_JOBS_KEPT, _LOCKS_KEPT = 400 * DAY, 35 * DAY
_MOST_WRITERS = 500
# One more call to the store takes about as long as reading this many more characters.
_CHARACTERS_PER_CALL = 50_000


class _Guard(Struct):
    # Each recent writer's last batch, the oldest writer first. A batch is thus added only once.
    writers: dict[str, int] = {}


class StoredStats(ClusterStats, omit_defaults=True):
    """The stats of jobs and locks, and the sum of the jobs' stats that have expired."""

    # Without it a sum over all jobs would fall, and Prometheus would count the rest again.
    expired: JobStats = msgspec.field(default_factory=JobStats)


def read_stats(store: Reader) -> StoredStats:
    """The stats of all jobs and locks."""
    total = StoredStats()
    for entry in store.kv_entries(STATS_BUCKET, "", _MOST_ENTRIES):
        part = _read(entry.text, StoredStats)
        total.jobs |= part.jobs
        total.locks |= part.locks
        stats.add_job(total.expired, part.expired)
    return total


def read_hours(store: Reader, first: int, count: int) -> dict[int, HourStats]:
    """The stats of up to `count` hours from `first` on, by the hour's number since the epoch."""
    entries = store.kv_entries(HOURLY_STATS_BUCKET, hour_key(first), count)
    return {int(entry.key, 16): _read(entry.text, HourStats) for entry in entries}


class StatsWriter:
    """Adds one node's counts to the cluster's stats. `writer` identifies it in the guard."""

    def __init__(self, store: Store, writer: str) -> None:
        self._store = store
        self._writer = writer
        # The characters in all the entries, when they were last read together.
        self._size = 0

    def add(self, counts: NodeCounts, serial: int, node: str, now: int) -> bool:
        """Add a batch of counts, unless the batch with this `serial` has been added already.

        Returns False if another writer came between. Then, or after an error, give the same batch
        again.
        """
        parts: defaultdict[str, list[str]] = defaultdict(list)
        for job in counts.jobs:
            parts[f"jobs/{crc32(job.encode()) % _PARTS:02}"].append(job)
        texts = self._texts([_GUARD, *parts, *([_LOCKS] if counts.locks else [])])
        writers = _read(texts.get(_GUARD), _Guard).writers
        if writers.pop(self._writer, None) == serial:
            return True
        others = dict(list(writers.items())[-_MOST_WRITERS:])
        changed: dict[str, Struct] = {_GUARD: _Guard(others | {self._writer: serial})}
        for key, jobs in parts.items():
            changed[key] = _with_jobs(_read(texts.get(key), StoredStats), counts, jobs, now)
        if counts.locks:
            changed[_LOCKS] = _with_locks(_read(texts.get(_LOCKS), ClusterStats), counts, node, now)
        entries = [KvEntry(STATS_BUCKET, key, _text(each)) for key, each in changed.items()]
        guard = KvEntry(STATS_BUCKET, _GUARD, texts.get(_GUARD))
        return self._store.swap_kv(guard, entries + self._hours(counts, now))

    def _texts(self, keys: Collection[str]) -> dict[str, str | None]:
        """The texts of at least these entries, read one by one or all together, as is cheaper.

        The guard is read no later than the rest, so any change to them voids the write.
        """
        if len(keys) * _CHARACTERS_PER_CALL < self._size:
            return {
                key: entry.text
                for key in keys
                for entry in self._store.kv_entries(STATS_BUCKET, key, 1)
                if entry.key == key
            }
        entries = self._store.kv_entries(STATS_BUCKET, "", _MOST_ENTRIES)
        self._size = sum(len(entry.text or "") for entry in entries)
        return {entry.key: entry.text for entry in entries}

    def _hours(self, counts: NodeCounts, now: int) -> list[KvEntry]:
        """The hours' entries with these counts added.

        A new hour also deletes a few expired ones.
        """
        entries = []
        for number, new in counts.hours.items():
            if not (total := read_hours(self._store, number, 1).get(number)):
                total = HourStats()
                oldest = hour_key(now // HOUR - HOURS_KEPT)
                first = self._store.kv_entries(HOURLY_STATS_BUCKET, "", 10)
                entries += [
                    KvEntry(HOURLY_STATS_BUCKET, each.key, None)
                    for each in first
                    if each.key < oldest
                ]
            stats.add_hour(total, new)
            entries.append(KvEntry(HOURLY_STATS_BUCKET, hour_key(number), _text(total)))
        return entries


def _with_jobs(part: StoredStats, counts: NodeCounts, jobs: list[str], now: int) -> StoredStats:
    for job in jobs:
        total = part.jobs.get(job) or part.jobs.setdefault(job, JobStats())
        stats.add_job(total, counts.jobs[job])
        total.touched = now
    for job in [job for job, each in part.jobs.items() if each.touched <= now - _JOBS_KEPT]:
        stats.add_job(part.expired, part.jobs.pop(job))
    # They quote errors, which must not outlast the job's stats.
    part.expired.incidents.clear()
    return part


def _with_locks(part: ClusterStats, counts: NodeCounts, node: str, now: int) -> ClusterStats:
    locks = {label: each for label, each in part.locks.items() if each.touched > now - _LOCKS_KEPT}
    for label, new in counts.locks.items():
        stats.add_lock(locks, label, new, node).touched = now
    return ClusterStats(locks=locks)


def _read(text: str | None, kind: type[T]) -> T:
    """Decode an entry. A damaged one starts from nothing, which Prometheus takes for a restart."""
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(text or "{}", type=kind)
    return kind()


def _text(document: Struct) -> str:
    return msgspec.json.encode(document).decode()
