"""Flow control above the stores: which limits are in force, and in which queue a task's run waits.

Stores apply the limits within a claim, by `stores.limited_claims`.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from onbeat._core.definitions import Controls, Definition
from onbeat._core.limits import HELD_TASKS, LimitEntry, held_partitions
from onbeat._core.operations import EntryKey
from onbeat._core.partitions import LAST, PartitionQueue, partition_queue, position_at
from onbeat._core.records import Run
from onbeat._core.verdicts import Hold
from onbeat._policy.dispatch import JobRouting
from onbeat._policy.queues import Partitioning, parse_queue_name, with_partitioning


def routings_in_force(
    declared: Mapping[str, JobRouting], controls: Controls
) -> Mapping[str, JobRouting]:
    """A node's routings with operators' changes, and with the names that later releases have."""
    if not (controls.limits or controls.paused_partitions or controls.new_names):
        return declared
    all_names: dict[str, list[str]] = {}
    for old_name, new_name in sorted(controls.new_names.items()):
        all_names.setdefault(new_name, [new_name]).append(old_name)
    routings = dict(declared)
    for name, routing in declared.items():
        job = controls.new_names.get(name, name)
        if job in all_names:
            routing = routing._replace(names=(*dict.fromkeys([*routing.names, *all_names[job]]),))
        if (override := controls.limits.get(job)) and not routing.is_exclusive:
            routing = routing._replace(limits=routing.limits.under(override))
        if paused := controls.paused_partitions.get(job):
            routing = routing._replace(paused_partitions=paused)
        routings[name] = routing
    return routings


def partitioning_of(definition: Definition) -> Partitioning | None:
    """The kind of queue in which all of a task's runs belong. None if they may be in any."""
    if definition.ordered:
        return "ordered"
    has_limits = definition.partition_concurrency or definition.partition_rate
    return "partitioned" if definition.partition or has_limits else None


def queue_in_partition(
    job: str, queue: str, partition: str | None, partitioning: Partitioning | None
) -> str:
    """Where a new run waits. With `partitioning`, the runs that name no partition share one."""
    if partition is None and not partitioning:
        return queue
    parent = with_partitioning(queue, partitioning or "partitioned")
    return PartitionQueue(
        job, partition or "", LAST if partitioning == "ordered" else "", parent
    ).name


def is_misplaced(run: Run, partitioning: Partitioning | None) -> bool:
    """Whether a task's run was enqueued without what the task now declares."""
    spec = parse_queue_name(run.queue)
    return bool(spec and spec.lacks(partitioning))


def moved_into_partition(run: Run, partition: str, partitioning: Partitioning, now: int) -> Run:
    """A misplaced pending run, in its proper queue. Its `due` stands in for its enqueueing."""
    old = partition_queue(run.queue)
    position = position_at(min(run.due, now)) + run.id if partitioning == "ordered" else ""
    parent = with_partitioning(old.parent if old else run.queue, partitioning)
    return replace(run, queue=PartitionQueue(run.job, partition, position, parent).name)


def partition_of(run: Run) -> str | None:
    """The partition that users know a run by."""
    queue = partition_queue(run.queue)
    return (queue.partition or None) if queue else None


def hold_for(run: Run, hold: Hold | None, until: int) -> LimitEntry | None:
    """What a `RetryLater` holds back. With no partition that is its task; for a job, nothing."""
    if not hold or run.payload is None:
        return None
    queue = partition_queue(run.queue)
    if hold == "partition" and queue:
        return LimitEntry(held_partitions(run.job), queue.partition, until)
    return LimitEntry(HELD_TASKS, run.job, until)


def is_held(run: Run, holds: Mapping[EntryKey, int], now: int) -> bool:
    """Whether one of these holds, which are given with their ends, keeps the run from starting."""
    covering = filter(None, (hold_for(run, "task", 0), hold_for(run, "partition", 0)))
    return any(holds.get((hold.bucket, hold.key), 0) > now for hold in covering)
