"""One namespace's records in memory, with the indexes that keep operations on them cheap.

Runs, jobs and key-value entries change only through methods, so that the ZooKeeper store can
override those and see each change.
"""

from bisect import bisect_left, insort
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from heapq import merge
from itertools import islice, takewhile
from threading import Condition
from typing import Any, TypeAlias

from onbeat._core.batches import batch_of
from onbeat._core.definitions import Manifest
from onbeat._core.operations import MOST_ARRIVALS, Arrival, Channel, QueueHead, QueueSize, WakeUp
from onbeat._core.partitions import all_partitions, job_of_partitions
from onbeat._core.records import Job, KvEntry, Node, Run, RunState
from onbeat.stores.protocols import share_of

# A record's place in the order of waking: its `wake_at`, its name and its key.
_Wake: TypeAlias = tuple[int, str, str]
# A partition's place in line: the time of its turn, a number that breaks ties, and its name.
Turn: TypeAlias = tuple[int, int, str]

# Turns and `LimitEntry`s are kept as key-value entries, which the ZooKeeper store writes to its
# log. Their keys and texts are two fields with a tab between.
TURNS_BUCKET, LIMITS_BUCKET = "turns", "limits"


@dataclass
class _JobRecords:
    """The records of one name: the job's own, under the empty key, and its dynamic schedules."""

    by_key: dict[str, Job] = field(default_factory=dict)
    # Both lists are sorted. The second has only the dynamic schedules.
    keys: list[str] = field(default_factory=list)
    wakes: list[_Wake] = field(default_factory=list)


class JobTable:
    """Jobs and their dynamic schedules, kept so that no listing or poll walks all the schedules."""

    def __init__(self) -> None:
        self._by_name: dict[str, _JobRecords] = {}
        # When each job wakes, and each task's earliest dynamic schedule, sorted.
        self._heads: list[_Wake] = []

    def __iter__(self) -> Iterator[Job]:
        return (job for records in self._by_name.values() for job in records.by_key.values())

    def get(self, name: str, key: str) -> Job | None:
        records = self._by_name.get(name)
        return records.by_key.get(key) if records else None

    def page(self, after: str, limit: int) -> list[Job]:
        """Return what `Store.jobs` lists."""
        names = sorted(name for name in self._by_name if name > after)
        return [job for name in names if (job := self.get(name, ""))][:limit]

    def schedules(self, name: str, first: str, limit: int) -> list[Job]:
        """Return what `Store.schedules` lists."""
        records = self._by_name.get(name) or _JobRecords()
        start = bisect_left(records.keys, first)
        return [records.by_key[key] for key in records.keys[start : start + limit]]

    def earliest(self, names: Container[str]) -> int | None:
        """Return when the first record of these names wakes."""
        return next((at for at, name, _ in self._heads if name in names), None)

    def due(self, names: Container[str], now: int, limit: int) -> list[Job]:
        """Return what `Store.acquire_due` takes of the records of these names."""
        due_heads = takewhile(lambda head: head[0] <= now, self._heads)
        heads = list(islice((head for head in due_heads if head[1] in names), limit))
        # Each task's dynamic schedules are a group, and all the jobs are one more.
        groups = [self._by_name[name].wakes for _, name, key in heads if key]
        of_jobs: list[_Wake] = [(at, name, key) for at, name, key in heads if not key]
        if of_jobs:
            groups.append(of_jobs)
        share = share_of(limit, len(groups))
        wakes = merge(*(group[:share] for group in groups))
        return [self._by_name[name].by_key[key] for at, name, key in wakes if at <= now]

    def put(self, job: Job) -> None:
        """Add or replace a record."""
        records = self._by_name.get(job.name) or self._by_name.setdefault(job.name, _JobRecords())
        if job.key not in records.by_key:
            insort(records.keys, job.key)
        self._move_wake(records, records.by_key.get(job.key), job)
        records.by_key[job.key] = job

    def remove(self, name: str, key: str) -> bool:
        """Remove one record, and return whether it existed."""
        if not self.get(name, key):
            return False
        records = self._by_name[name]
        self._move_wake(records, records.by_key.pop(key), None)
        del records.keys[bisect_left(records.keys, key)]
        if not records.keys:
            del self._by_name[name]
        return True

    def delete(self, name: str) -> None:
        """Remove a job and its dynamic schedules."""
        for key in self._by_name.get(name, _JobRecords()).keys[::-1]:
            self.remove(name, key)

    def _move_wake(self, records: _JobRecords, old: Job | None, new: Job | None) -> None:
        # The task's earliest schedule may change, so it leaves the heads meanwhile.
        if records.wakes:
            del self._heads[bisect_left(self._heads, records.wakes[0])]
        if old and old.wake_at is not None:
            wakes = records.wakes if old.key else self._heads
            del wakes[bisect_left(wakes, (old.wake_at, old.name, old.key))]
        if new and new.wake_at is not None:
            insort(records.wakes if new.key else self._heads, (new.wake_at, new.name, new.key))
        if records.wakes:
            insort(self._heads, records.wakes[0])


@dataclass
class Data:
    """All the records of a namespace. Callers hold its `lock`."""

    lock: Condition = field(default_factory=Condition)
    revision: int = 0
    controls: str = ""
    # That of the latest claim.
    token: int = 0
    nodes: dict[str, Node] = field(default_factory=dict)
    manifests: dict[str, Manifest] = field(default_factory=dict)
    jobs: JobTable = field(default_factory=JobTable)
    # The texts of the key-value entries, by bucket and key.
    buckets: defaultdict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    # The pending and running runs, by id.
    live: dict[str, Run] = field(default_factory=dict)
    # How many of those there are, by job and then by shard.
    live_counts: defaultdict[str, Counter[int]] = field(
        default_factory=lambda: defaultdict(Counter)
    )
    # The id of the live run of each job, key and state.
    keys: dict[tuple[str, str | None, RunState], str] = field(default_factory=dict)
    running: dict[str, Run] = field(default_factory=dict)
    # Each queue's pending runs as (ready_at, id), sorted. A task's partitions count as one queue.
    queues: dict[str, list[tuple[int, str]]] = field(default_factory=dict)
    # The pending runs of all partitions as (queue, ready_at, id), sorted.
    partitioned: list[tuple[str, int, str]] = field(default_factory=list)
    # The turns of the partitions below each queue, sorted.
    turns: dict[str, list[Turn]] = field(default_factory=dict)
    # The pending runs that expire as (when, id), sorted.
    expiring: list[tuple[int, str]] = field(default_factory=list)
    # The ids of the live members of batches, sorted.
    members: list[str] = field(default_factory=list)
    history: dict[str, Run] = field(default_factory=dict)
    # How often each channel has been woken.
    signals: Counter[Channel] = field(default_factory=Counter)
    # What the latest wake-ups of `runs` were for.
    arrivals: deque[Arrival] = field(default_factory=lambda: deque(maxlen=MOST_ARRIVALS))

    def is_used(self) -> bool:
        """Whether `Store.namespaces` lists this namespace."""
        return bool(self.revision or self.nodes)

    def keyed(self, job: str, key: str | None, state: RunState) -> Run | None:
        """Return the job's live run that has this key and state."""
        run_id = self.keys.get((job, key, state))
        return self.live[run_id] if run_id else None

    def head(self, queue: str, since: int, now: int) -> QueueHead | None:
        """Return the front of a queue, without the runs that were ready before `since`."""
        order = self.turns.get(queue) or self.queues.get(queue, [])
        first = bisect_left(order, (since,))
        if first == len(order):
            return None
        future = bisect_left(order, (now + 1,), first)
        upcoming = order[future][0] if future < len(order) else None
        return QueueHead(queue, order[first][0], upcoming)

    def queue_size(self, queue: str, now: int, cap: int) -> QueueSize:
        order = self.queues[queue]
        ready = bisect_left(order, (now + 1,))
        return QueueSize(queue, order[0][0], min(ready, cap), min(len(order), cap))

    def put(self, run: Run) -> None:
        """Add a run to the live ones or to the history, as its state says."""
        if run.state not in ("pending", "running"):
            self.history[run.id] = run
            return
        self.live[run.id] = run
        self.live_counts[run.job][run.shard] += 1
        if batch_of(run.id):
            insort(self.members, run.id)
        if run.key is not None:
            self.keys[run.job, run.key, run.state] = run.id
        if run.state == "pending":
            if (listed_as := _listed_as(run)) != run.queue:
                insort(self.partitioned, (run.queue, run.ready_at, run.id))
            insort(self.queues.setdefault(listed_as, []), (run.ready_at, run.id))
            if run.finished is not None:
                insort(self.expiring, (run.finished, run.id))
            self.announce(run.queue, run.ready_at)
        else:
            self.running[run.id] = run

    def remove(self, run: Run) -> None:
        """Remove a live run, as it is stored."""
        del self.live[run.id]
        self.live_counts[run.job][run.shard] -= 1
        if batch_of(run.id):
            _delete(self.members, run.id)
        self.keys.pop((run.job, run.key, run.state), None)
        self.running.pop(run.id, None)
        if run.state == "pending":
            if (listed_as := _listed_as(run)) != run.queue:
                _delete(self.partitioned, (run.queue, run.ready_at, run.id))
            _delete(self.queues[listed_as], (run.ready_at, run.id))
            if not self.queues[listed_as]:
                del self.queues[listed_as]
            if run.finished is not None:
                _delete(self.expiring, (run.finished, run.id))

    def forget(self, run: Run) -> None:
        """Delete a finished run."""
        del self.history[run.id]

    def kv_text(self, bucket: str, key: str) -> str | None:
        return self.buckets.get(bucket, {}).get(key)

    def write_entry(self, entry: KvEntry) -> None:
        if entry.bucket == TURNS_BUCKET:
            self._move_turn(entry.key, self.kv_text(TURNS_BUCKET, entry.key), entry.text)
        if entry.text is None:
            self.buckets[entry.bucket].pop(entry.key, None)
        else:
            self.buckets[entry.bucket][entry.key] = entry.text

    def announce(self, queue: str, ready_at: int) -> None:
        """Wake the listeners with an arrival."""
        self.arrivals.append(Arrival(queue, ready_at))
        self.signal("runs")

    def signal(self, *channels: Channel) -> None:
        """Wake the listeners."""
        self.signals.update(channels)
        self.lock.notify_all()

    def _move_turn(self, key: str, old: str | None, new: str | None) -> None:
        queue, partition = key.split("\t")
        line = self.turns.setdefault(queue, [])
        if old:
            _delete(line, _read_turn(old, partition))
        if new:
            insort(line, _read_turn(new, partition))
        if not line:
            del self.turns[queue]


def _listed_as(run: Run) -> str:
    job = job_of_partitions(run.queue)
    return run.queue if job is None else all_partitions(job)


def _read_turn(text: str, partition: str) -> Turn:
    at, serial = text.split("\t")
    return int(at), int(serial), partition


def _delete(ordered: list[Any], item: Any) -> None:
    del ordered[bisect_left(ordered, item)]


class MemoryListener:
    """A `Listener` that compares the counts of wake-ups with those that it saw last."""

    def __init__(self, data: Data) -> None:
        self._data = data
        self._heard = data.signals.copy()

    def wait(self, seconds: float) -> set[WakeUp]:
        data = self._data
        with data.lock:
            data.lock.wait_for(lambda: data.signals != self._heard, seconds)
            unheard = data.signals - self._heard
            self._heard = data.signals.copy()
            if unheard["runs"] > len(data.arrivals):
                return set(unheard)
            arrivals = islice(reversed(data.arrivals), unheard.pop("runs", 0))
            return {*arrivals, *unheard}

    def close(self) -> None:
        pass
