"""The memory store's pending runs, and what goes with them: turns, unique keys, holds and rates."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from copy import copy
from itertools import islice, takewhile
from typing import Self

from onbeat._core.limits import LimitEntry, unique_keys
from onbeat._core.operations import ClaimRequest, EntryKey, WaitingRun
from onbeat._core.partitions import LAST, NameRange, partition_queue, range_of_ordered
from onbeat._core.records import KvEntry, Run
from onbeat.stores.inserts import frees_its_key, placed_after
from onbeat.stores.limited_claims import PartitionTurn, RunningRun, turns_after, turns_for
from onbeat.stores.memory.data import LIMITS_BUCKET, TURNS_BUCKET, Data


class MemoryQueues:
    """Writes runs to `Data`, and is its `LimitedRecords`. Callers hold the data's lock."""

    def __init__(self, data: Data, now: Callable[[], int]) -> None:
        self._data = data
        self._now = now
        self._declared: Container[str] = ()

    # Writing runs

    def put(self, run: Run) -> None:
        """Add a pending or a finished run."""
        self._data.put(run)
        if run.state == "pending" and partition_queue(run.queue):
            self.add_turns(turns_for([run], self._now()))
        elif frees_its_key(run):
            entry = self._entry(unique_keys(run.job), run.key or "")
            if entry and entry.text == run.id:
                self._write_entry(entry.bucket, entry.key, None)

    def put_unclaimed(self, run: Run) -> None:
        """Add a finished run that was pending."""
        self.put(run)
        self._after_leaving(run)

    def withdraw(self, run: Run) -> None:
        """Remove a pending run that leaves no record."""
        self._data.remove(run)
        self._after_leaving(run)

    def placed(self, run: Run, now: int) -> Run:
        """The run with its position, if it asks for the last."""
        queue = partition_queue(run.queue)
        if not queue or queue.position != LAST:
            return run
        low, high = range_of_ordered(queue.job, queue.partition, begun=False)
        end = bisect_left(self._data.partitioned, (high,))
        last = self._data.partitioned[end - 1][0] if end else ""
        return placed_after(run, last if last >= low else "", now)

    def _after_leaving(self, run: Run) -> None:
        if turns := turns_after([run.queue], self._now()):
            self.add_turns(turns)
            self._data.announce(turns[0].queue, turns[0].at)

    # Entries

    def entries(self, keys: Sequence[EntryKey], now: int) -> list[LimitEntry]:
        return [entry for key in keys if (entry := self._entry(*key)) and entry.until > now]

    def put_entries(self, entries: Iterable[LimitEntry]) -> None:
        for entry in entries:
            self._write_entry(entry.bucket, entry.key, f"{entry.until}\t{entry.text}")

    def extend_holds(self, holds: Iterable[LimitEntry]) -> None:
        for hold in holds:
            if not self.entries([(hold.bucket, hold.key)], hold.until):
                self.put_entries([hold])

    def prune_entries(self, limit: int) -> int:
        texts, now = self._data.buckets.get(LIMITS_BUCKET, {}), self._now()
        lapsed = (key for key, text in texts.items() if int(text.partition("\t")[0]) <= now)
        keys = list(islice(lapsed, limit))
        for key in keys:
            self._data.write_entry(KvEntry(LIMITS_BUCKET, key, None))
        return len(keys)

    def _entry(self, bucket: str, key: str) -> LimitEntry | None:
        if not (stored := self._data.kv_text(LIMITS_BUCKET, f"{bucket}\t{key}")):
            return None
        until, _, text = stored.partition("\t")
        return LimitEntry(bucket, key, int(until), text)

    def _write_entry(self, bucket: str, key: str, stored: str | None) -> None:
        self._data.write_entry(KvEntry(LIMITS_BUCKET, f"{bucket}\t{key}", stored))

    # Claiming

    def for_claim(self, declared: Container[str]) -> Self:
        """A copy for the claim of a node that has these jobs."""
        queues = copy(self)
        queues._declared = declared
        return queues

    def running(self, jobs: Sequence[str]) -> list[RunningRun]:
        runs = self._data.running.values()
        return [RunningRun(run.job, run.queue, run.key) for run in runs if run.job in jobs]

    def ready(self, request: ClaimRequest, now: int) -> list[Run]:
        data = self._data
        queue = data.queues.get(request.queue, [])
        places = range(bisect_left(queue, (request.since,)), bisect_left(queue, (now + 1,)))
        ready = (data.live[queue[place][1]] for place in places)
        ours = (run for run in ready if run.job in self._declared)
        free = (run for run in ours if not data.keyed(run.job, run.key, "running"))
        return list(islice(free, request.limit))

    def first_in_line(
        self, request: ClaimRequest, count: int, now: int, passed_over: Collection[str]
    ) -> list[str]:
        line = self._data.turns.get(request.queue, [])
        places = range(bisect_left(line, (request.since,)), bisect_left(line, (now + 1,)))
        due = (line[place][2] for place in places)
        return list(islice((each for each in due if each not in passed_over), count))

    def end_turns(self, queue: str, partitions: Iterable[str]) -> None:
        for partition in partitions:
            self._data.write_entry(KvEntry(TURNS_BUCKET, f"{queue}\t{partition}", None))

    def add_turns(self, turns: Sequence[PartitionTurn]) -> None:
        for queue, partition, at in turns:
            key = f"{queue}\t{partition}"
            stored = self._data.kv_text(TURNS_BUCKET, key)
            if stored and int(stored.partition("\t")[0]) <= at:
                continue
            line = self._data.turns.get(queue, [])
            end = bisect_left(line, (at + 1,))
            serial = line[end - 1][1] + 1 if end and line[end - 1][0] == at else 0
            self._data.write_entry(KvEntry(TURNS_BUCKET, key, f"{at}\t{serial}"))

    def fronts(self, ranges: Sequence[NameRange], count: int) -> list[list[WaitingRun]]:
        return [self._front(low, high, count) for low, high in ranges]

    def lock(self, run_ids: Sequence[str]) -> list[Run]:
        return [self._data.live[run_id] for run_id in run_ids]

    def _front(self, low: str, high: str, count: int) -> list[WaitingRun]:
        start = bisect_left(self._data.partitioned, (low,))
        first = takewhile(
            lambda each: each[0] < high, self._data.partitioned[start : start + count]
        )
        runs = (self._data.live[run_id] for _, _, run_id in first)
        return [WaitingRun(run.id, run.job, run.queue, run.ready_at, run.key) for run in runs]
