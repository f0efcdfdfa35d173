"""How much work there is for each kind of worker, which is what an autoscaler needs to know.

Work is told apart by the labels that it requires. A ready run is *startable* if it lacks only a
free slot. The queues' sizes give the counts, so what is read here does not grow with a backlog.

Under a rate or a concurrency, as many ready runs count as there is room for now. An ordered
partition counts its first run, if none is running. A job that keeps killing nodes counts one run of
each queue, once its pause has passed. Paused, retired, held and `per-node` work does not count. A
task that no node has ever declared counts only while no node is alive. A due window of a job that
no live node declares counts with its shards, and so does a run that waits for a running one with
its key. Plain functions and coroutines count together, since the store cannot tell them apart.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby

from onbeat._core.limits import LimitEntry, Rate, entry_keys
from onbeat._core.operations import EntryKey, QueueSize, WaitingRun
from onbeat._core.partitions import (
    partition_queue,
    range_of_partition,
    range_of_task,
)
from onbeat._core.placement import PER_NODE, selector_text
from onbeat._core.records import BREAKERS_BUCKET, Job, Run
from onbeat._policy import crashes
from onbeat._policy.demand import PartitionBacklog, startable_in_partitions
from onbeat._policy.effective_definition import EffectiveDefinition
from onbeat._policy.jitter import start_time
from onbeat._policy.queues import QueueSpec, parse_queue_name
from onbeat._policy.rates import Allowance
from onbeat.admin.directory import Survey
from onbeat.stores.limited_claims import position_of
from onbeat.stores.protocols import Reader

# Partitions are read in pages, of which each task gets at least one.
_LONGEST_PAGE = 200
_SHORTEST_PAGE = 10
_MOST_PAGES = 50
_MOST_RUNS_READ = 10_000
# How many runs of the queues that jobs share are read, to find those of paused jobs.
_MOST_WINDOWS_READ = 1000


@dataclass
class Demand:
    """The runs of all the jobs and tasks that require the same labels."""

    startable: int = 0
    claimed: int = 0


@dataclass
class _Work:
    """One active job's or task's ready and running runs."""

    # Its name, and then its old names.
    names: tuple[str, ...]
    effective: EffectiveDefinition
    running: list[Run] = field(default_factory=list)
    # How many ready runs have no partition, and how many have one under each of its names.
    ready: int = 0
    in_partitions: Counter[str] = field(default_factory=Counter)
    # The first runs of each partition that was read, and the partitions that have more.
    fronts: defaultdict[str, list[WaitingRun]] = field(default_factory=lambda: defaultdict(list))
    long_partitions: set[str] = field(default_factory=set)
    has_unread_partitions: bool = False


def read_demand(store: Reader, survey: Survey, sizes: Sequence[QueueSize]) -> dict[str, Demand]:
    """Return the demand for each `require` in force, as text. The empty text is always there."""
    demand = {"": Demand()}
    demand_by_name: dict[str, Demand] = {}
    active: dict[str, _Work] = {}
    for job, effective, next_window, declared in survey.jobs:
        if not effective:
            continue
        stored = effective.stored_definition
        names = (job.name, *stored.old_names)
        selector = selector_text(effective.placement.require or {})
        demand_by_name |= dict.fromkeys(names, demand.setdefault(selector, Demand()))
        if not (stored.paused or stored.retired):
            active |= dict.fromkeys(names, work := _Work(names, effective))
            if next_window and not declared:
                work.ready += _unfired_runs(job, effective, next_window, survey.now)

    for run in store.running([node.id for node in survey.nodes if node.state == "alive"]):
        demand_by_name.get(run.job, demand[""]).claimed += 1
        if run.job in active:
            active[run.job].running.append(run)

    # Only a node can say whether it knows a name that the store does not, so one is asked for.
    wants_a_node = not survey.live_nodes and not survey.cluster_view.controls.everything
    for name, queue, ready in _ready_runs(store, survey, sizes):
        if name in active and queue.partitioning:
            active[name].in_partitions[name] += ready
        elif name in active:
            active[name].ready += ready
        elif name is None or (wants_a_node and name not in demand_by_name):
            demand[""].startable += ready

    waiting = {each.names: each for each in active.values() if each.ready or each.in_partitions}
    for work, startable in _within_limits(store, list(waiting.values()), survey.now):
        demand_by_name[work.names[0]].startable += startable
    return demand


def _unfired_runs(job: Job, effective: EffectiveDefinition, window: int, now: int) -> int:
    """The runs of a window that is due, and that no node is there to fire."""
    if start_time(job, effective.schedule, effective.definition.jitter, window) > now:
        return 0
    if effective.placement.shards == PER_NODE:
        return 0
    return max(effective.placement.count - len(effective.stored_definition.controls.disabled), 0)


def _ready_runs(
    store: Reader, survey: Survey, sizes: Sequence[QueueSize]
) -> Iterator[tuple[str | None, QueueSpec, int]]:
    """Yield counts of the ready runs that a new node could claim, with their job if it is known."""
    breakers = crashes.breakers_in(store.kv_entries(BREAKERS_BUCKET, "", crashes.MOST_BREAKERS))
    controls, now = survey.cluster_view.controls, survey.now
    windows_to_read = _MOST_WINDOWS_READ if controls.paused_jobs else 0
    for size in sizes:
        queue = parse_queue_name(size.queue)
        if not size.ready or not queue or queue.affinity == "pinned" or controls.everything:
            continue
        ready = size.ready
        breaker = breakers.get(queue.job or "")
        if breaker and breaker.covers(queue) and not breaker.has_expired(now):
            if breaker.next_try > now:
                continue
            ready = 1
        if not queue.job and windows_to_read > 0:
            runs = store.waiting(size.queue, None, min(ready, windows_to_read))
            yield from ((run.job, queue, 1) for run in runs)
            ready -= len(runs)
            windows_to_read -= len(runs)
        yield queue.job, queue, ready


def _within_limits(store: Reader, waiting: list[_Work], now: int) -> Iterator[tuple[_Work, int]]:
    """Yield each job with as many of its ready runs as its limits and holds allow."""
    entries = _read_entries(store, (entry_keys(work.names) for work in waiting))
    rooms = [(work, _room_of_job(work, entries, now)) for work in waiting]
    are_open = [work for work, room in rooms if room]
    _read_partitions(store, are_open)
    entries = _read_entries(
        store, (entry_keys(work.names, each) for work in are_open for each in work.fronts)
    )
    for work, room in rooms:
        if room:
            seen = list(_partition_backlogs(work, entries, now))
            in_partitions = startable_in_partitions(
                work.in_partitions.total(), seen, not work.has_unread_partitions
            )
            yield work, int(min(work.ready + in_partitions, room))


def _room_of_job(work: _Work, entries: Mapping[EntryKey, LimitEntry], now: int) -> float:
    definition, limits = work.effective.definition, work.effective.limits
    most = definition.most_running if definition.is_exclusive else limits.concurrency
    allowed = _allowed(limits.rate, entry_keys(work.names), entries, now)
    return min(allowed, _free(most, len(work.running)))


def _partition_backlogs(
    work: _Work, entries: Mapping[EntryKey, LimitEntry], now: int
) -> Iterator[PartitionBacklog]:
    effective = work.effective
    limits, is_ordered = effective.limits, effective.definition.ordered
    running = Counter(_partition_of(run.queue) for run in work.running)
    for partition, front in work.fronts.items():
        room = min(
            _allowed(limits.partition_rate, entry_keys(work.names, partition), entries, now),
            _free(1 if is_ordered else limits.partition_concurrency, running[partition]),
        )
        is_held_back = is_ordered and min(front, key=position_of).ready_at > now
        if is_held_back or partition in effective.stored_definition.controls.paused_partitions:
            room = 0
        ready = sum(run.ready_at <= now for run in front)
        yield PartitionBacklog(ready, room, partition in work.long_partitions)


def _read_partitions(store: Reader, tasks: list[_Work]) -> None:
    """Fill in the tasks' `fronts`, stepping over the rest of each partition that fills a page."""
    work_by_name = {name: work for work in tasks for name in work.in_partitions}
    unread = {name: range_of_task(name) for name in work_by_name}
    runs_left = _MOST_RUNS_READ
    for _ in range(_MOST_PAGES):
        if not unread or runs_left <= 0:
            break
        length = max(min(runs_left // len(unread), _LONGEST_PAGE), _SHORTEST_PAGE)
        pages = store.fronts(list(unread.values()), length)
        for name, page in zip(list(unread), pages, strict=True):
            work, end = work_by_name[name], unread[name][1]
            runs_left -= len(page)
            by_partition = groupby(page, lambda run: _partition_of(run.queue))
            fronts = {partition: list(runs) for partition, runs in by_partition}
            if len(page) < length:
                del unread[name]
            elif len(fronts) == 1:
                work.long_partitions.update(fronts)
                unread[name] = range_of_partition(name, *fronts)[1], end
            else:
                # The page may have ended within its last partition, so the next begins with that.
                unread[name] = range_of_partition(name, fronts.popitem()[0])[0], end
            for partition, front in fronts.items():
                work.fronts[partition] += front
    for name in unread:
        work_by_name[name].has_unread_partitions = True


def _read_entries(
    store: Reader, keys: Iterable[tuple[list[EntryKey], list[EntryKey]]]
) -> dict[EntryKey, LimitEntry]:
    wanted = [key for logs, holds in keys for key in chain(logs, holds)]
    return {(each.bucket, each.key): each for each in store.limit_entries(wanted)} if wanted else {}


def _allowed(
    rate: Rate | None,
    keys: tuple[list[EntryKey], list[EntryKey]],
    entries: Mapping[EntryKey, LimitEntry],
    now: int,
) -> float:
    logs, holds = ([entries.get(key) or LimitEntry(*key, 0) for key in some] for some in keys)
    return Allowance(rate, logs, holds, now).room()


def _free(most: int | None, running: int) -> float:
    return max(most - running, 0) if most else math.inf


def _partition_of(queue: str) -> str:
    below = partition_queue(queue)
    return below.partition if below else ""
