"""A client's copy of a namespace's records, and the limits on their size.

`Records` are the memory store's, with a journal of what each operation has changed. `SizeLimits`
keep them few enough for ZooKeeper, and every client, to hold in memory.
"""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from heapq import heapify, heapreplace
from itertools import chain, islice
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from onbeat._core.definitions import Manifest
from onbeat._core.operations import Channel, Firing
from onbeat._core.records import LIVE_STATES, Job, KvEntry, Node, Run, text_size
from onbeat._policy.retention import KEPT_AT_LEAST
from onbeat.stores.memory.data import LIMITS_BUCKET, Data, JobTable
from onbeat.stores.urls import StoreUrl
from onbeat.stores.zookeeper.settings import ZookeeperSettings

T = TypeVar("T")

log = logging.getLogger("onbeat")

# About what a record takes, apart from its long texts.
_RECORD_BYTES = 200
_RECORDS_IN_A_PIECE = 100

_MIB = 1024 * 1024
BACKLOG_BYTES = 32 * _MIB
HISTORY_BYTES = 16 * _MIB
# A full history is cut to this share of its limits, so that not every write has to cut it.
_SHARE_KEPT = 0.95
# So many of each job's latest runs in each state are deleted last.
_LATEST_SPARED = 10
_SECONDS_BETWEEN_WARNINGS = 60


class Changes(Struct, omit_defaults=True, rename={"kv_entries": "notes"}):
    """One line of a log entry or a snapshot, and so a stored format.

    It has whole records, and None in place of one deletes it. The first three fields are None if
    they have not changed.
    """

    revision: int | None = None
    token: int | None = None
    controls: str | None = None
    nodes: dict[str, Node | None] = {}
    manifests: dict[str, Manifest | None] = {}
    # Each with its name and key.
    jobs: list[tuple[str, str, Job | None]] = []
    kv_entries: list[KvEntry] = []
    runs: dict[str, Run | None] = {}


class Usage(Struct):
    """A number of records, and about how many bytes they take."""

    count: int = 0
    size: int = 0

    def add(self, size: int, sign: int) -> None:
        """Count a record in, with the sign 1, or out, with -1."""
        self.count += sign
        self.size += sign * size


class _JournaledJobs(JobTable):
    """Remembers how each record was before its first change, and counts the dynamic schedules."""

    def __init__(self, backlog: Usage) -> None:
        super().__init__()
        self._backlog = backlog
        self.before: dict[tuple[str, str], Job | None] = {}

    def put(self, job: Job) -> None:
        self._replacing(job.name, job.key)
        self._count(job, 1)
        super().put(job)

    def remove(self, name: str, key: str) -> bool:
        self._replacing(name, key)
        return super().remove(name, key)

    def _replacing(self, name: str, key: str) -> None:
        old = self.get(name, key)
        self.before.setdefault((name, key), old)
        self._count(old, -1)

    def _count(self, job: Job | None, sign: int) -> None:
        if job and job.key:
            size = _RECORD_BYTES + len(job.stored_definition) + len(job.payload or "")
            self._backlog.add(size, sign)


class Records(Data):
    """The memory store's data, which can tell what has changed in it, and take that back."""

    jobs: _JournaledJobs

    def __init__(self) -> None:
        # What may not be cut: live runs, dead letters, dynamic schedules and `LimitEntry`s.
        self.backlog = Usage()
        super().__init__(jobs=_JournaledJobs(self.backlog))
        # The rest of the history.
        self.expendable = Usage()
        self.begin()

    def begin(self) -> None:
        """Start a new journal."""
        self.channels: set[Channel] = set()
        self._before = self._small_records()
        self._texts_before: dict[tuple[str, str], str | None] = {}
        self.jobs.before = {}

    def journal(self) -> tuple[Changes, Changes]:
        """Return what has changed since `begin`, and the changes that would undo that."""
        old, new = self._before, self._small_records()
        done, undo = _difference(old, new), _difference(new, old)
        for run_id, old_run in old.runs.items():
            if (run := self._run(run_id)) != old_run:
                done.runs[run_id] = run
                undo.runs[run_id] = old_run
        for (name, key), old_job in self.jobs.before.items():
            if (job := self.jobs.get(name, key)) != old_job:
                done.jobs.append((name, key, job))
                undo.jobs.append((name, key, old_job))
        for (bucket, key), old_text in self._texts_before.items():
            if (text := self.kv_text(bucket, key)) != old_text:
                done.kv_entries.append(KvEntry(bucket, key, text))
                undo.kv_entries.append(KvEntry(bucket, key, old_text))
        return done, undo

    def everything(self) -> Changes:
        """Return the changes that lead here from nothing. Later operations do not alter them."""
        whole = self._small_records()
        whole.jobs = [(job.name, job.key, job) for job in self.jobs]
        whole.kv_entries = [
            KvEntry(bucket, key, text)
            for bucket, texts in self.buckets.items()
            for key, text in texts.items()
        ]
        whole.runs = {**self.history, **self.live}
        return whole

    def apply(self, changes: Changes) -> None:
        """Make the changes, and start a new journal."""
        if changes.revision is not None:
            self.revision = changes.revision
        if changes.token is not None:
            self.token = changes.token
        if changes.controls is not None:
            self.controls = changes.controls
        _update(self.nodes, changes.nodes)
        _update(self.manifests, changes.manifests)
        for name, key, job in changes.jobs:
            if job:
                self.jobs.put(job)
            else:
                self.jobs.remove(name, key)
        for entry in changes.kv_entries:
            self.write_entry(entry)
        # All go before any comes, because a key can pass from one run to another.
        for old in filter(None, map(self._run, changes.runs)):
            if old.state in LIVE_STATES:
                self.remove(old)
            else:
                self.forget(old)
        for run in filter(None, changes.runs.values()):
            self.put(run)
        self.begin()

    def put(self, run: Run) -> None:
        self._before.runs.setdefault(run.id, None)
        self._count(run, 1)
        super().put(run)

    def remove(self, run: Run) -> None:
        self._before.runs.setdefault(run.id, run)
        self._count(run, -1)
        super().remove(run)

    def forget(self, run: Run) -> None:
        self._before.runs.setdefault(run.id, run)
        self._count(run, -1)
        super().forget(run)

    def write_entry(self, entry: KvEntry) -> None:
        place = entry.bucket, entry.key
        self._texts_before.setdefault(place, old_text := self.kv_text(*place))
        if entry.bucket == LIMITS_BUCKET:
            self.backlog.add(_RECORD_BYTES, (entry.text is not None) - (old_text is not None))
        super().write_entry(entry)

    def signal(self, *channels: Channel) -> None:
        self.channels.update(channels)

    def _small_records(self) -> Changes:
        """Copy the records that are few enough to copy for each operation."""
        return Changes(
            self.revision, self.token, self.controls, dict(self.nodes), dict(self.manifests)
        )

    def _run(self, run_id: str) -> Run | None:
        return self.live.get(run_id) or self.history.get(run_id)

    def _count(self, run: Run, sign: int) -> None:
        stays = run.dead_letter or run.state in LIVE_STATES
        (self.backlog if stays else self.expendable).add(_size_of(run), sign)


def in_pieces(whole: Changes) -> Iterator[Changes]:
    """Split the changes of a snapshot into small ones that together come to the same."""
    yield replace(whole, jobs=[], kv_entries=[], runs={})
    entries, jobs, runs = iter(whole.kv_entries), iter(whole.jobs), iter(whole.runs.items())
    while some_entries := list(islice(entries, _RECORDS_IN_A_PIECE)):
        yield Changes(kv_entries=some_entries)
    while some_jobs := list(islice(jobs, _RECORDS_IN_A_PIECE)):
        yield Changes(jobs=some_jobs)
    while some_runs := dict(islice(runs, _RECORDS_IN_A_PIECE)):
        yield Changes(runs=some_runs)


def _size_of(run: Run) -> int:
    return _RECORD_BYTES + text_size(run)


def _difference(old: Changes, new: Changes) -> Changes:
    return Changes(
        None if new.revision == old.revision else new.revision,
        None if new.token == old.token else new.token,
        None if new.controls == old.controls else new.controls,
        _changed(old.nodes, new.nodes),
        _changed(old.manifests, new.manifests),
    )


def _changed(old: Mapping[str, T], new: Mapping[str, T]) -> dict[str, T | None]:
    return {key: new.get(key) for key in {*old, *new} if old.get(key) is not new.get(key)}


def _update(records: dict[str, T], changes: Mapping[str, T | None]) -> None:
    for key, record in changes.items():
        if record is None:
            records.pop(key, None)
        else:
            records[key] = record


class SizeLimits:
    """Keeps the backlog and the history within the URL's limits, and those on their bytes."""

    def __init__(self, url: StoreUrl, settings: ZookeeperSettings) -> None:
        self._url = url
        self._backlog = Usage(settings.max_pending, BACKLOG_BYTES)
        self._history = Usage(settings.max_history, HISTORY_BYTES)
        self._warned_at = -math.inf

    def admit(self, records: Records, add: Callable[[], T]) -> T:
        """Call `add`, and raise if that took the backlog past a limit. The caller undoes it."""
        before, most = replace(records.backlog), self._backlog
        result = add()
        if records.backlog.count > max(before.count, most.count):
            limit = f"max_pending={most.count}"
        elif records.backlog.size > max(before.size, most.size):
            limit = f"{most.size // _MIB} MiB"
        else:
            return result
        raise self._url.failure(
            f"the store is full, and this batch was not added: with it, unfinished runs, dead "
            f"letters, unique keys and run-time schedules would pass the limit of {limit}",
            "let the nodes catch up, delete dead letters, or move to PostgreSQL or Redis",
        )

    def refuse_excess(self, records: Records) -> None:
        """Raise if loaded records pass a limit. Cutting the history would lose some of them."""
        for held, most, option, what in (
            (records.backlog, self._backlog, "max_pending", "unfinished work"),
            (records.expendable, self._history, "max_history", "history"),
        ):
            if held.count > most.count:
                cause = f"the {what} passes the limit of {option}={most.count}"
                raise self._url.failure(cause, "raise that in the URL, or use another store")
            if held.size > most.size:
                cause = f"the {what} passes the limit of {most.size // _MIB} MiB"
                raise self._url.failure(cause, "use another kind of store")

    def limit_firings(self, records: Records, firings: Sequence[Firing]) -> Sequence[Firing]:
        """Return the firings as they may be applied.

        In a full store every job still fires, but one with no bound of its own only if it is idle.
        """
        backlog, most = records.backlog, self._backlog
        if backlog.count < most.count and backlog.size < most.size:
            return firings
        if time.monotonic() >= self._warned_at + _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            log.warning(
                "%s is full (max_pending=%d, or %d MiB): it refuses new tasks, and a job whose "
                "runs may overlap waits for its earlier runs",
                self._url,
                most.count,
                most.size // _MIB,
            )
        return [
            replace(each, only_if_idle=True) if each.most_live is None else each for each in firings
        ]

    def cut_history(self, records: Records) -> None:
        """Delete finished runs, if there are too many or they are too large."""
        held, most = records.expendable, self._history
        if held.count > most.count:
            _cut(records, held.count - math.ceil(most.count * _SHARE_KEPT), lambda run: 1)
        if held.size > most.size:
            _cut(records, held.size - math.ceil(most.size * _SHARE_KEPT), _size_of)


def _cut(records: Records, excess: int, weigh: Callable[[Run], int]) -> None:
    """Delete finished runs that weigh `excess` in all.

    Results that a caller may still be waiting for go last, with each group's latest runs.
    """
    groups = defaultdict(list)
    runs = sorted(records.history.values(), key=lambda run: run.finished or 0)
    for run in runs:
        if not run.dead_letter:
            groups[run.job, run.state].append(run)
    # Not every write reads the server's clock, but the latest run has just ended.
    recent = (runs[-1].finished or 0) - KEPT_AT_LEAST
    first, last = [], []
    for group in groups.values():
        spared = {run.id for run in group[-_LATEST_SPARED:]}
        spared.update(run.id for run in group if run.result and (run.finished or 0) >= recent)
        first.append([run for run in group if run.id not in spared])
        last.append([run for run in group if run.id in spared])
    for run in chain(_largest_first(first, weigh), _largest_first(last, weigh)):
        if excess <= 0:
            return
        records.forget(run)
        excess -= weigh(run)


def _largest_first(groups: list[list[Run]], weigh: Callable[[Run], int]) -> Iterator[Run]:
    """Yield always the oldest run of the largest group, so that no group crowds out another."""
    # Weights are negative, because a heap gives its smallest first.
    largest = [(-sum(map(weigh, runs)), number, iter(runs)) for number, runs in enumerate(groups)]
    heapify(largest)
    while largest[0][0]:
        weight, number, oldest = largest[0]
        run = next(oldest)
        yield run
        heapreplace(largest, (weight + weigh(run), number, oldest))
