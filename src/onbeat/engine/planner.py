"""Turns due jobs into runs."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from onbeat.engine.outbox import Outbox
from onbeat.engine.presence import Lease, Presence
from onbeat.engine.service import IDLE, Service, Throttle, log
from onbeat.model.definitions import Definition, Plan, decode
from onbeat.model.errors import ConfigError
from onbeat.model.instants import from_epoch
from onbeat.model.names import new_run_id
from onbeat.model.operations import Fired, Firing
from onbeat.model.records import Job, Run
from onbeat.policies.lanes import Lane, lane_name
from onbeat.policies.windows import OVERLAP_REASON, Windows, due_windows, most_live
from onbeat.triggers.schedule import Schedule, schedule_from_data

_BATCH = 500
# For how many milliseconds other planners leave a taken job alone.
_HOLD = 500
# Seconds before looking again at jobs that another planner was just taking.
_CONTENDED = 0.1
_POLL = 2.0
_PER_JOB_QUIET = 600.0


class _Reading(NamedTuple):
    plan: Plan
    definition: Definition
    # None for a task.
    schedule: Schedule | None


class Planner(Service):
    def __init__(
        self, presence: Presence, outbox: Outbox, on_written: Callable[[Iterable[Run]], None]
    ) -> None:
        super().__init__(presence.clock, presence.outages)
        self._presence = presence
        self._outbox = outbox
        self._on_written = on_written
        self._per_job = Throttle(presence.clock, _PER_JOB_QUIET)

    def step(self) -> float:
        presence = self._presence
        lease = presence.working_lease()
        if not lease:
            return IDLE
        asked_at = self._clock.monotonic()
        taken = presence.store.take_due(lease.node, _BATCH, _HOLD)
        presence.time.observe(taken.now, asked_at)
        if taken.jobs:
            self._fire(lease, self._firings(lease, taken.jobs, taken.now))
            return 0
        if taken.earliest is None:
            return _POLL
        if taken.earliest <= taken.now:
            return _CONTENDED
        return min(presence.time.until(taken.earliest), _POLL)

    def _firings(self, lease: Lease, jobs: list[Job], now: int) -> list[Firing]:
        firings = []
        # Jobs that are due together mostly have the same schedule and cursor.
        shared: dict[tuple[str, int], Windows] = {}
        for job in jobs:
            try:
                plan, definition, schedule = _read(job.plan)
                key = job.plan, job.cursor
                if key not in shared:
                    shared[key] = due_windows(schedule, plan.gap, job.cursor, now)
            except ConfigError as error:
                # Its hold lapses, and a node of a later release may be able to read it.
                if self._per_job.allows(("unreadable", job.name)):
                    log.error("job %r is left alone: %s", job.name, error)
                continue
            if schedule and plan.definition != lease.roster.manifest[job.name]:
                self._report_conflict(job.name, schedule)
            firings.append(self._firing(lease, job, definition, shared[key], now))
        return firings

    def _firing(
        self, lease: Lease, job: Job, definition: Definition, windows: Windows, now: int
    ) -> Firing:
        random = self._presence.random
        if definition.concurrency:
            lane = lane_name(Lane("window", definition.priority, job=job.name))
        else:
            pool = lease.roster.handlers[job.name].pool
            lane = lane_name(Lane("window", definition.priority, pool=pool))
        runs = [
            Run(new_run_id(now, random), job.name, due, lane, due, failover=definition.failover)
            for due in windows.run
        ]
        for first, count, reason in windows.skip:
            record = Run(new_run_id(now, random), job.name, first, lane, first, "skipped")
            runs.append(replace(record, finished=now, reason=reason, windows=count))
        return Firing(
            job.name,
            job.version,
            job.cursor,
            windows.cursor,
            windows.following,
            runs,
            limit := most_live(definition.overlap),
            only_if_idle=bool(limit and windows.run)
            and self._is_recovering(lease, windows.run[0], now),
        )

    def _is_recovering(self, lease: Lease, due: int, now: int) -> bool:
        """Whether an unfinished run may be a leftover of a crash or an outage, and no overlap.

        The window then waits for that run to end, until a later one is due.
        """
        steady_for = (self._clock.monotonic() - lease.steady_since) * 1000
        return self._presence.awaits_reaping or now - due > steady_for

    def _fire(self, lease: Lease, firings: list[Firing]) -> None:
        if not firings:
            return
        # Or a run that has just ended here would still count as overlapping.
        self._outbox.flush()
        fired = self._presence.store.fire(lease.node, firings, OVERLAP_REASON)
        written = _written(firings, fired)
        self._on_written(written)
        for run in written:
            if run.state == "skipped" and self._throttle.allows("skipped"):
                due = from_epoch(run.due).isoformat()
                log.warning("%s skipped its window at %s: %s", run.job, due, run.reason)

    def _report_conflict(self, job: str, schedule: Schedule) -> None:
        if self._per_job.allows(("conflict", job)):
            log.warning(
                "job %r follows a newer definition than this node's (%s, %s), until no node "
                "has declared that one for retire_after",
                job,
                schedule.text,
                schedule.timezone,
            )


@lru_cache(maxsize=16_384)
def _read(text: str) -> _Reading:
    plan = decode(text, Plan)
    definition = decode(plan.definition, Definition)
    return _Reading(
        plan, definition, schedule_from_data(definition.schedule) if definition.schedule else None
    )


def _written(firings: list[Firing], fired: Fired) -> list[Run]:
    moved, blocked = set(fired.jobs), set(fired.blocked)
    return [
        replace(run, state="skipped", reason=OVERLAP_REASON) if run.id in blocked else run
        for firing in firings
        if firing.job in moved
        for run in firing.runs
    ]
