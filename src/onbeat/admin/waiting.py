"""Why a run that is ready has not started: a pause, a hold, a rate, a limit or its turn.

The words name no partition, since those are an application's data.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from onbeat._core.definitions import Controls
from onbeat._core.errors import ConfigError
from onbeat._core.limits import LimitEntry, Rate, entry_keys
from onbeat._core.partitions import PartitionQueue, partition_queue, range_of_ordered
from onbeat._core.records import Run
from onbeat._core.time import from_epoch
from onbeat._policy.effective_definition import EffectiveDefinition, effective_definition_of
from onbeat._policy.rates import Allowance
from onbeat.admin.access import AdminContext
from onbeat.stores.limited_claims import position_of
from onbeat.stores.protocols import Reader, running_of


def reasons_to_wait(
    context: AdminContext, runs: list[Run], controls: Controls, now: int
) -> dict[str, str]:
    """By id, the reason for each of these runs that is ready, and lacks more than a free slot."""
    ready = [run for run in runs if run.state == "pending" and run.ready_at <= now]
    reasons = {}
    for name in sorted({run.job for run in ready}):
        # Nothing is known of a job that is not declared, or that a later release has declared.
        with suppress(ConfigError):
            job = context.get_job(name)
            its_runs = [run for run in ready if run.job == name]
            effective = effective_definition_of(job.stored_definition)
            state = _FlowState(context.store, job.name, effective, its_runs, now)
            is_paused = job.name in controls.paused_jobs
            for run in its_runs:
                if is_paused and run.payload is not None:
                    reasons[run.id] = "its task is paused"
                elif reason := next(state.reasons(run), None):
                    reasons[run.id] = reason
    return reasons


class _FlowState:
    """What a job's limits depend on, as far as it concerns some of its runs."""

    def __init__(
        self, store: Reader, job: str, effective: EffectiveDefinition, runs: list[Run], now: int
    ) -> None:
        self._now = now
        self._limits = effective.limits
        self._paused = effective.stored_definition.controls.paused_partitions
        self._names = names = (job, *effective.stored_definition.old_names)
        queues = [queue for run in runs if (queue := partition_queue(run.queue))]
        partitions = {queue.partition for queue in queues}
        keys = [key for each in (None, *partitions) for key in chain(*entry_keys(names, each))]
        self._entries = {(each.bucket, each.key): each for each in store.limit_entries(keys)}

        is_counted = self._limits.concurrency or partitions or any(run.key for run in runs)
        running = [run for name in names if is_counted for run in running_of(store, name)]
        self._running = len(running)
        self._running_keys = {(run.job, run.key) for run in running if run.key is not None}
        running_in = [(partition_queue(run.queue), run.id) for run in running]
        self._running_in = Counter(queue.partition for queue, _ in running_in if queue)
        # The run that each ordered partition waits for.
        self._first = {queue.partition: run_id for queue, run_id in running_in if queue}
        ordered = {queue.partition for queue in queues if queue.position}
        for partition in sorted(ordered - {*self._first}):
            fronts = store.fronts([range_of_ordered(name, partition) for name in names], 1)
            if first := min(
                (run for front in fronts for run in front), key=position_of, default=None
            ):
                self._first[partition] = first.id

    def reasons(self, run: Run) -> Iterator[str]:
        """What keeps the run from starting, with what lasts longest first."""
        queue = partition_queue(run.queue)
        if queue and queue.partition in self._paused:
            yield f"its partition was paused by {self._paused[queue.partition].by}"
        yield from self._by_allowance("task", None, self._limits.rate)
        if queue:
            yield from self._by_partition(run, queue)
        if (most := self._limits.concurrency) and self._running >= most:
            yield f"its job is at its concurrency limit of {most:,}"
        if (run.job, run.key) in self._running_keys:
            yield "another run with its key is running"

    def _by_partition(self, run: Run, queue: PartitionQueue) -> Iterator[str]:
        partition, most = queue.partition, self._limits.partition_concurrency
        if queue.position and (first := self._first.get(partition, run.id)) != run.id:
            yield f"its partition goes in order, and waits for run {first}"
        yield from self._by_allowance("partition", partition, self._limits.partition_rate)
        if most and self._running_in[partition] >= most:
            yield f"its partition is at its concurrency limit of {most:,}"

    def _by_allowance(
        self, subject: str, partition: str | None, rate: Rate | None
    ) -> Iterator[str]:
        logs, holds = (
            [self._entries.get(key) or LimitEntry(*key, 0) for key in keys]
            for keys in entry_keys(self._names, partition)
        )
        allowance = Allowance(rate, logs, holds, self._now)
        until = from_epoch(allowance.opens_at()).isoformat(timespec="seconds")
        if allowance.held_until > self._now:
            yield f"its {subject} is held by a RetryLater until {until}"
        elif not allowance.room():
            yield f"its {subject} has used its rate of {rate} until {until}"
