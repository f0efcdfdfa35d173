"""How a claim keeps to a rate, and shares out its runs among partitions.

The memory store and the SQL stores use this within the atomic step of `Store.claim`, and give it
their records as `LimitedRecords`. Redis has the same steps in `lua/include/limited_claims.lua`.

Partitions stand in line by their *turns*. Each write of a pending run gives its partition a turn,
and a claim takes the first turns, and gives a new one to each partition that still has runs. So a
partition that has nothing ready, or is held, or has used up its rate, costs a claim nothing.

An ordered run's first claim moves it before all other positions, so that its retry also holds back
a run whose transaction committed late.
"""

import math
from collections import Counter
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from itertools import chain, islice, zip_longest
from operator import itemgetter
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from onbeat._core import limits
from onbeat._core.limits import LimitEntry, Rate
from onbeat._core.operations import ClaimRequest, EntryKey, PartitionRules, WaitingRun
from onbeat._core.partitions import (
    NameRange,
    parent_queue,
    partition_queue,
    range_of_ordered,
    range_of_unordered,
)
from onbeat._core.records import Run, has_expired
from onbeat._policy.rates import Allowance

# Milliseconds until a partition's next turn, if its ready runs wait for their keys or are locked.
RECHECK_AFTER = 250
# Even a claim for one run looks at so many partitions, since their runs may all have expired.
FEWEST_LOOKED_AT = 16
# Milliseconds until a partition's next turn, if its next run has another name of its task. The
# nodes with that name may not know of this one, and would then give it no turn.
RECHECK_AFTER_RENAME = 5000


class PartitionTurn(NamedTuple):
    """From `at` on, a claim of the queue should look at the partition."""

    queue: str
    partition: str
    at: int


class RunningRun(NamedTuple):
    """As much of a running run as limits depend on."""

    job: str
    queue: str
    key: str | None


class LimitedRecords(Protocol):
    """A store's records, while no other claim can take runs of the request's job."""

    def running(self, jobs: Sequence[str]) -> list[RunningRun]:
        """List these jobs' running runs."""

    def entries(self, keys: Sequence[EntryKey], now: int) -> Iterable[LimitEntry]:
        """Read those of these entries that exist and have not lapsed."""

    def put_entries(self, entries: Sequence[LimitEntry]) -> None: ...

    def ready(self, request: ClaimRequest, now: int) -> list[Run]:
        """Lock and read what a request without partitions may take."""

    def first_in_line(
        self, request: ClaimRequest, count: int, now: int, passed_over: Collection[str]
    ) -> list[str] | None:
        """Name the first partitions whose turn has come, without those `passed_over`.

        None means that the store has only tidied up, and should be asked again.
        """

    def end_turns(self, queue: str, partitions: Iterable[str]) -> None:
        """Delete the turns that these partitions had when `first_in_line` named them."""

    def add_turns(self, turns: Sequence[PartitionTurn]) -> None:
        """Put each behind the others of its time. Of a partition's turns, the earliest counts."""

    def fronts(self, ranges: Sequence[NameRange], count: int) -> list[list[WaitingRun]]:
        """For each range of queues, list its first pending runs, by queue and then `ready_at`."""

    def lock(self, run_ids: Sequence[str]) -> list[Run]:
        """Lock and read those of these live runs that nobody else has locked."""


class Taken(NamedTuple):
    """The pending runs that a request gets."""

    runs: list[Run]
    # For `ClaimResult.ask_again`.
    ask_again: Mapping[str, int] = {}


def take_within_limits(records: LimitedRecords, request: ClaimRequest, now: int) -> Taken:
    """Choose a request's runs, and write all that follows but the runs' own change of state."""
    names = request.names
    logs, holds = limits.entry_keys(names)
    task = _allowance(request.rate, logs, holds, _read(records, logs + holds, now), now)
    room = int(min(request.limit, task.room()))
    is_counted = request.most_running is not None or request.partitions
    running = records.running(names) if room and is_counted else []
    if request.most_running is not None:
        room = min(room, request.most_running - len(running))
    runs: list[Run] = []
    ready_queues: set[str] = set()
    if request.partitions and request.partitions.waits_for_unordered:
        queues = (partition_queue(run.queue) for run in running)
        room = room if all(queue and queue.position for queue in queues) else 0
    if room > 0 and request.partitions:
        round_ = _Round(records, replace(request, limit=room), request.partitions, running, now)
        runs, ready_queues = round_.take()
    elif room > 0:
        runs = records.ready(replace(request, limit=room), now)
    task.count(starts := _count_starts(runs, now))
    if task.has_changed:
        records.put_entries([task.log(*logs[0])])
    ask_again = dict.fromkeys(ready_queues, now)
    if (opens_at := task.opens_at()) > now or starts < len(runs):
        ask_again[request.queue] = opens_at
    return Taken(runs, ask_again)


class _Round:
    """The turns of the partitions that are first in line."""

    def __init__(
        self,
        records: LimitedRecords,
        request: ClaimRequest,
        rules: PartitionRules,
        running: list[RunningRun],
        now: int,
    ) -> None:
        self._records = records
        self._request = request
        self._rules = rules
        self._now = now
        self._busy_keys = {(run.job, run.key) for run in running if run.key is not None}
        # How many runs each partition has running, and how many of those have a key.
        self._running: Counter[str] = Counter()
        self._keyed: Counter[str] = Counter()
        for run in running:
            if queue := partition_queue(run.queue):
                self._running[queue.partition] += 1
                self._keyed[queue.partition] += run.key is not None

    def take(self) -> tuple[list[Run], set[str]]:
        """Return the runs, and the queues in which another round may find more."""
        request, count = self._request, max(self._request.limit, FEWEST_LOOKED_AT)
        # A partition that is full or paused keeps its place, as no time would tell when it opens.
        passed_over = {each for each in self._running if not self._free_slots(each)}
        passed_over.update(self._rules.paused)
        partitions = self._records.first_in_line(request, count, self._now, passed_over)
        if not partitions:
            return [], {request.queue} if partitions is None else set()
        # Or a quiet partition would see the next free slot go to one that has all the others.
        partitions.sort(key=lambda each: self._running.get(each, 0))
        allowances = self._allowances(partitions)
        are_open = [each for each in partitions if allowances[each].room()]
        share = math.ceil(request.limit / max(len(are_open), 1))
        fronts = self._fronts(are_open, min(share, self._rules.concurrency or share))
        offers = {
            each: self._ready(front, min(share, self._free_slots(each), allowances[each].room()))
            for each, front in fronts.items()
        }
        in_turn = (run for runs in zip_longest(*offers.values()) for run in runs if run)
        chosen = {run.id: run for run in islice(in_turn, request.limit)}
        taken = self._lock(chosen)
        # So does one that is ready, but for which the claim has no room.
        for partition, offer in offers.items():
            if offer and offer[0].id not in chosen:
                del allowances[partition]
        ready_queues = self._give_next_turns(allowances, fronts, chosen, taken)
        if len(taken) == request.limit:
            ready_queues.discard(request.queue)
        elif len(partitions) == count or len(allowances) < len(partitions):
            ready_queues.add(request.queue)
        return list(taken.values()), ready_queues

    def _lock(self, chosen: Mapping[str, WaitingRun]) -> dict[str, Run]:
        """Those of the chosen runs that nobody has changed or is changing, by id."""
        locked = {run.id: run for run in self._records.lock(list(chosen))} if chosen else {}
        return {
            run.id: run
            for seen in chosen.values()
            if (run := locked.get(seen.id))
            and (run.state, run.queue, run.ready_at) == ("pending", seen.queue, seen.ready_at)
        }

    def _give_next_turns(
        self,
        allowances: Mapping[str, Allowance],
        fronts: Mapping[str, list[WaitingRun]],
        chosen: Container[str],
        taken: Mapping[str, Run],
    ) -> set[str]:
        """Count these partitions' starts, and send them to the back.

        Return the queues in which they have more runs ready.
        """
        queue, now = self._request.queue, self._now
        turns: list[tuple[int, PartitionTurn]] = []
        ready_queues = set()
        for partition, allowance in allowances.items():
            if partition not in fronts:
                turns.append((0, PartitionTurn(queue, partition, allowance.opens_at())))
                continue
            its_runs = [taken[run.id] for run in fronts[partition] if run.id in taken]
            allowance.count(_count_starts(its_runs, now))
            if rest := [run for run in fronts[partition] if run.id not in taken]:
                turn = self._next_turn(partition, rest, chosen, allowance.opens_at())
                turns.append((len(its_runs), turn))
                if rest[0].job != self._rules.job:
                    turns.append((0, PartitionTurn(queue, partition, now + RECHECK_AFTER_RENAME)))
                has_room = len(its_runs) < self._free_slots(partition)
                # No wake-up tells of a turn in another queue.
                if turn.at <= now and (has_room or turn.queue != queue):
                    ready_queues.add(turn.queue)
        self._records.end_turns(queue, allowances)
        # Those that got fewer runs go first.
        self._records.add_turns([turn for _, turn in sorted(turns, key=itemgetter(0))])
        bucket = limits.starts_of_partitions(self._request.names[0])
        changed = [each.log(bucket, name) for name, each in allowances.items() if each.has_changed]
        self._records.put_entries(changed)
        return ready_queues

    def _free_slots(self, partition: str) -> float:
        most = self._rules.concurrency
        return max(most - self._running[partition], 0) if most else math.inf

    def _allowances(self, partitions: list[str]) -> dict[str, Allowance]:
        names, rate, now = self._request.names, self._rules.rate, self._now
        buckets = list(map(limits.held_partitions, names))
        buckets += map(limits.starts_of_partitions, names if rate else ())
        keys = [(bucket, each) for bucket in buckets for each in partitions]
        if not (found := _read(self._records, keys, now)) and not rate:
            return dict.fromkeys(partitions, Allowance(None, (), (), now))
        return {
            each: _allowance(rate, *limits.entry_keys(names, each), found, now)
            for each in partitions
        }

    def _fronts(self, partitions: list[str], share: int) -> dict[str, list[WaitingRun]]:
        """Each partition's first runs: its share, and one more, which decides its next turn."""
        rules, queue, names = self._rules, self._request.queue, self._request.names
        if not rules.is_ordered:
            # Each running run with a key may stand in the way of one pending run.
            count = share + 1 + max((self._keyed[each] for each in partitions), default=0)
            ranges = [range_of_unordered(rules.job, each, queue) for each in partitions]
            return dict(zip(partitions, self._records.fronts(ranges, count), strict=True))
        ranges = [range_of_ordered(name, each) for each in partitions for name in names]
        found = iter(self._records.fronts(ranges, share + 1))
        return {
            each: sorted(chain(*islice(found, len(names))), key=position_of)[: share + 1]
            for each in partitions
        }

    def _ready(self, front: list[WaitingRun], most: float) -> list[WaitingRun]:
        """Those of a partition's first runs that may be claimed, up to `most`."""
        ready: list[WaitingRun] = []
        for run in front:
            if len(ready) >= most or run.ready_at > self._now:
                break
            if self._is_key_free(run) and self._parent_of(run) == self._request.queue:
                ready.append(run)
            elif self._rules.is_ordered:
                break
        return ready

    def _next_turn(
        self, partition: str, rest: list[WaitingRun], chosen: Container[str], opens_at: int
    ) -> PartitionTurn:
        """The turn of a partition whose first runs are now `rest`. Any `chosen` were locked."""
        ready_at = min(
            run.ready_at
            if self._is_key_free(run) and run.id not in chosen
            else max(run.ready_at, self._now + RECHECK_AFTER)
            for run in (rest[:1] if self._rules.is_ordered else rest)
        )
        return PartitionTurn(self._parent_of(rest[0]), partition, max(ready_at, opens_at))

    def _is_key_free(self, run: WaitingRun) -> bool:
        return (run.job, run.key) not in self._busy_keys

    def _parent_of(self, run: WaitingRun) -> str:
        # An ordered partition's next run may have another priority or name, or be a suspect.
        return parent_queue(run.queue) if self._rules.is_ordered else self._request.queue


def position_of(run: WaitingRun) -> tuple[str, int, str]:
    """Sorts an ordered partition's runs, whatever name of their task they are under."""
    queue = partition_queue(run.queue)
    return queue.position if queue else "", run.ready_at, run.id


def turns_for(runs: Iterable[Run], now: int) -> list[PartitionTurn]:
    """The turns that go with a write of these pending runs."""
    earliest: dict[tuple[str, str], int] = {}
    for run in runs:
        if queue := partition_queue(run.queue):
            place = queue.parent, queue.partition
            earliest[place] = min(run.ready_at, earliest.get(place, run.ready_at))
    # A run from the past does not take its partition to the front of the line.
    return [PartitionTurn(*place, max(at, now)) for place, at in earliest.items()]


def turns_after(queues: Iterable[str], now: int) -> list[PartitionTurn]:
    """The turns that go with the end of pending runs, which may have held back ordered ones."""
    ordered = (each for each in map(partition_queue, queues) if each and each.position)
    return list(dict.fromkeys(PartitionTurn(each.parent, each.partition, now) for each in ordered))


def _count_starts(runs: list[Run], now: int) -> int:
    """An expired run will be skipped, and so uses none of a rate."""
    return sum(not has_expired(run, now) for run in runs)


def _read(records: LimitedRecords, keys: list[EntryKey], now: int) -> dict[EntryKey, LimitEntry]:
    return {(entry.bucket, entry.key): entry for entry in records.entries(keys, now)}


def _allowance(
    rate: Rate | None,
    logs: list[EntryKey],
    holds: list[EntryKey],
    found: Mapping[EntryKey, LimitEntry],
    now: int,
) -> Allowance:
    entries = [found.get(key) or LimitEntry(*key, 0) for key in logs]
    return Allowance(rate, entries, [found[key] for key in holds if key in found], now)
