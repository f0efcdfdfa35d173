"""Pure functions from what the store keeps to the records that `Admin` returns."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from typing import Literal, get_args

import msgspec
from msgspec.structs import replace

from onbeat._core.definitions import (
    AuditStamp,
    Backoff,
    Controls,
    Definition,
    decode,
    encode,
    fingerprint,
    read_header,
)
from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.placement import ANYWHERE, PER_NODE, Placement, Selector
from onbeat._core.records import (
    LIVE_STATES,
    Job,
    KvEntry,
    Node,
    NodeDetails,
    Progress,
    Run,
    node_name,
    run_created_at,
)
from onbeat._core.secrets import listed_command
from onbeat._core.time import DAY, MINUTE, Duration, format_millis, from_epoch, to_millis
from onbeat._policy.cluster import has_lease
from onbeat._policy.disabled_shards import disabled_in_force, has_enabled_shard
from onbeat._policy.effective_definition import (
    EffectiveDefinition,
    effective_definition_of,
    is_empty,
    schedule_in_words,
    schedule_text,
)
from onbeat._policy.flow_control import partition_of
from onbeat._policy.planning import next_window, paused_windows
from onbeat._policy.run_meta import RunMeta, batch_id_of, parameter_of, read_meta, shard_of
from onbeat._policy.schedule_state import Backfill, RunNow, read_schedule_state
from onbeat._policy.stats import HourStats, MinuteStats, add_minute, top_scores
from onbeat._policy.transitions import is_retriable
from onbeat._policy.window_runs import DISABLED
from onbeat.admin.access import StoredChange
from onbeat.admin.directory import job_state
from onbeat.admin.records import (
    ActivityRecord,
    AttemptRecord,
    ChangeRecord,
    Decision,
    Fate,
    JobRecord,
    NodeRecord,
    PeriodRecord,
    RunRecord,
    WindowRecord,
)
from onbeat.triggers.schedule import PacedSchedule, schedule_from_data

# Seconds after its time from which a window's start counts as late.
_LATE = 5.0
_FATE_RANKS = {fate: rank for rank, fate in enumerate(get_args(Fate))}
_HOOK_ORDER = {"before": -1, None: 0, "after": 1}

# The audit log has the run's id as the detail of these.
_ACTIONS_ON_RUNS = ("run now", "enqueue", "cancel", "retry", "run early", "discard")

_LONGEST_SPAN = 7 * DAY
# The lengths of a period, in minutes. Each divides a day, so that periods begin at round times.
_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 180)
_MOST_PERIODS = 72
_TOP_JOBS = 10


def decision(audit: AuditStamp | None) -> Decision | None:
    return Decision(by=audit.by, at=from_epoch(audit.at)) if audit else None


def change_record(entry: KvEntry) -> ChangeRecord:
    change = decode(entry.text or "", StoredChange)
    return ChangeRecord(
        at=from_epoch(change.at),
        by=change.by,
        action=change.action,
        target=change.target,
        detail=change.detail,
        run=change.detail if change.action in _ACTIONS_ON_RUNS else None,
        key=change.key,
    )


# Jobs


def job_record(
    job: Job, declared: Counter[str], has_orphans: bool, controls: Controls, now: int
) -> JobRecord:
    """Describe a job. One that this release cannot read gets only its name, nodes and a problem.

    `declared` counts the live nodes behind each definition of the job. `has_orphans` says that it
    has pending runs for which no node has a handler.
    """
    record = JobRecord(name=job.name, nodes=declared.total(), problems=[])
    try:
        effective = effective_definition_of(job.stored_definition)
        window = next_window(effective, job)
        declared_schedule = schedule_text(effective.definition)
    except ConfigError as error:
        return replace(record, problems=[f"{error}; deploy the job again"])
    stored, definition = effective.stored_definition, effective.definition
    schedule, placement = effective.schedule, effective.placement
    override, placement_override = stored.controls.override, stored.controls.placement_override
    in_code, limits_override = definition.placement or ANYWHERE, stored.controls.limits_override
    return replace(
        record,
        state=job_state(stored),
        version=stored.version,
        schedule=schedule.text if schedule and override else declared_schedule,
        in_words=schedule_in_words(effective),
        timezone=zone_in_force(effective),
        dialect=schedule.data.get("dialect") if schedule else None,
        next=None if window is None else from_epoch(window),
        failover=definition.failover,
        group=definition.group,
        description=definition.description,
        command=definition.command and listed_command(definition.command),
        stored=bool(definition.stored),
        aliases=list(definition.aliases),
        after=definition.after if isinstance(definition.after, str) else None,
        upstreams=list(definition.upstreams),
        paused=decision(stored.paused),
        paused_as=_paused_as(effective, controls),
        overridden=decision(override.stamp if override else None),
        declared_schedule=declared_schedule,
        shards=_shard_count(placement),
        disabled_shards=disabled_in_force(stored),
        strategy=placement.strategy,
        weight=placement.weight,
        prefer=_labels(placement.prefer),
        require=_labels(placement.require),
        relocated=decision(placement_override.stamp if placement_override else None),
        declared_shards=_shard_count(in_code),
        declared_prefer=_labels(in_code.prefer),
        declared_require=_labels(in_code.require),
        declared_timezone=declared_zone(definition),
        downstream=list(stored.downstream),
        options=_options(definition),
        limits=effective.limits.as_text(),
        limits_overridden=decision(limits_override.stamp if limits_override else None),
        paused_partitions={
            name: Decision(by=audit.by, at=from_epoch(audit.at))
            for name, audit in sorted(stored.controls.paused_partitions.items())
        },
        requests=[_request_text(each) for each in read_schedule_state(job.schedule_state).requests],
        problems=list(_problems(job, effective, window, declared, has_orphans, now)),
    )


def _paused_as(
    effective: EffectiveDefinition, controls: Controls
) -> Literal["job", "group", "everything"] | None:
    if not effective.stored_definition.paused:
        return None
    if effective.stored_definition.controls.pause:
        return "job"
    return "group" if effective.definition.group in controls.groups else "everything"


def zone_in_force(effective: EffectiveDefinition) -> str:
    """The job's zone: that of its override, if that has one, or else the declared one."""
    schedule = effective.schedule
    if schedule and schedule.has_zone:
        return schedule.timezone
    return declared_zone(effective.definition)


def declared_zone(definition: Definition) -> str:
    """The zone in the job's code: that of its triggers, or else of its scheduler or jobs file."""
    if definition.schedule and (schedule := schedule_from_data(definition.schedule)).has_zone:
        return schedule.timezone
    return definition.timezone or "UTC"


def _labels(selector: Selector | None) -> dict[str, list[str]]:
    return {label: list(values) for label, values in (selector or {}).items()}


def _options(definition: Definition) -> dict[str, str]:
    """Return the options that apply to the job, as they would be typed."""
    is_scheduled = bool(definition.schedule)
    plain = {
        "missed": definition.missed if is_scheduled else None,
        "overlap": definition.overlap if is_scheduled else None,
        "retries": definition.retries,
        "priority": definition.priority,
        **definition.limits.as_text(),
        "partition": definition.partition,
        "ordered": definition.ordered,
        "isolate": definition.isolate,
        "keep_logs": definition.keep_logs,
        "backoff": _backoff_text(definition.backoff),
        "retry_on": ", ".join(definition.retry_on),
        "fail_on": ", ".join(definition.fail_on),
        "on_failure": definition.on_failure,
    }
    durations = {
        "grace": definition.grace if definition.missed == "skip" else None,
        "jitter": definition.jitter or None,
        "expires": definition.expires,
        "timeout": definition.timeout,
        "warn_after": definition.warn_after,
        "expect_success_every": definition.expect_success_every,
    }
    options = {name: str(value) for name, value in plain.items() if value}
    for name, millis in durations.items():
        if millis is not None:
            options[name] = format_millis(millis)
    return options


def _backoff_text(backoff: Backoff | None) -> str | None:
    if isinstance(backoff, int):
        return format_millis(backoff)
    return ", ".join(map(format_millis, backoff)) if isinstance(backoff, tuple) else backoff


def _shard_count(placement: Placement) -> int | str:
    return PER_NODE if placement.shards == PER_NODE else placement.count


def _request_text(request: RunNow | Backfill) -> str:
    if isinstance(request, RunNow):
        return request.request
    left = schedule_from_data(request.schedule).count(request.after, request.until)
    return f"{request.request}: {left:,} to go"


def differing_nodes(declared: Counter[str], effective: EffectiveDefinition) -> int:
    """How many live nodes declare something other than the definition in force."""
    # Nodes go by a stored job's table, from which two releases may derive different definitions.
    if version := effective.definition.stored:
        return sum(nodes for text, nodes in declared.items() if read_header(text).stored != version)
    return declared.total() - declared[effective.stored_definition.definition]


def _problems(
    job: Job,
    effective: EffectiveDefinition,
    next_due: int | None,
    declared: Counter[str],
    has_orphans: bool,
    now: int,
) -> Iterator[str]:
    stored, schedule = effective.stored_definition, effective.schedule
    follows_clock = schedule and not is_empty(schedule) and not isinstance(schedule, PacedSchedule)
    if follows_clock and next_due is None and not (stored.paused or stored.retired):
        yield "its schedule never fires again"
    if schedule and job.cursor > now + MINUTE:
        ahead = format_millis((job.cursor - now) // MINUTE * MINUTE)
        yield f"its cursor is {ahead} ahead of the store's clock; reset-cursor resumes it at once"
    if not (stored.retired or has_enabled_shard(stored)):
        yield "every shard that it has is disabled, so nothing runs; enable one"
    if outdated := differing_nodes(declared, effective):
        yield f"{outdated} of its {declared.total()} nodes declare an older definition"
    if effective.definition.stored and not stored.retired:
        return
    if not declared and not stored.retired:
        yield "no live node declares it"
    if has_orphans:
        yield "its pending runs have no handler; declare it, or list it in another job's aliases"


# Runs and nodes


def _carried_text(meta: RunMeta) -> str | None:
    values = {each.name: msgspec.Raw(each.text) for each in meta.carried}
    return encode(values) if values else None


def run_record(run: Run, obstacle: str | None = None) -> RunRecord:
    """Describe a run. `obstacle` is what a pending one waits for, beyond its time and a slot."""
    progress = Progress.read(run.progress)
    meta = read_meta(run.meta)
    is_pending = run.state == "pending"
    # The record of a live run uses these two fields for other times.
    started, finished = None if is_pending else run.started, run.finished
    expires = finished if is_pending else None
    finished = None if run.state in LIVE_STATES else finished
    return RunRecord(
        id=run.id,
        job=run.job,
        state=run.state,
        reason=obstacle if obstacle and is_pending else _reason_of(run),
        due=from_epoch(run.due),
        windows=run.windows,
        shard=shard_of(run),
        shards=run.shards,
        parameter=parameter_of(run),
        hook=meta.hook,
        key=run.key,
        partition=partition_of(run),
        batch=batch_id_of(run),
        attempt=run.attempt,
        node=run.node and node_name(run.node),
        node_id=run.node,
        started=None if started is None else from_epoch(started),
        finished=None if finished is None else from_epoch(finished),
        error=run.error,
        output=run.output,
        arguments=run.payload,
        meta=meta.user_meta,
        carried=_carried_text(meta),
        result=run.result,
        done=progress.done,
        total=progress.total,
        fetched=progress.fetched,
        failed=progress.failed,
        request=meta.request,
        ready=from_epoch(run.ready_at),
        expires=None if expires is None else from_epoch(expires),
        dead_letter=run.dead_letter,
        attempts=[
            AttemptRecord(
                attempt=each.number,
                node=each.node,
                started=from_epoch(each.started),
                finished=from_epoch(each.finished),
                reason=each.reason,
            )
            for each in meta.attempts
        ],
        retriable=is_retriable(run),
        version=run_version(run),
    )


def run_version(run: Run) -> str:
    """A short text that changes with anything on which an operator decides about the run."""
    return fingerprint(f"{run.state} {run.attempt} {run.due} {read_meta(run.meta).call}")


def _reason_of(run: Run) -> str | None:
    """Why the run is in its state. A request to stop does not mean that it has stopped."""
    if run.cancel_reason and run.state == "running":
        return f"it was told to stop ({run.cancel_reason}), but is still running"
    return run.reason or run.cancel_reason


def node_record(node: Node, running: int, controls: Controls, now: int) -> NodeRecord:
    """Describe a node that has `running` runs in hand."""
    details = decode(node.details, NodeDetails)
    return NodeRecord(
        id=node.id,
        name=node_name(node.id),
        state="silent" if node.state == "alive" and not has_lease(node, now) else node.state,
        host=details.host,
        pid=details.pid,
        labels=details.labels,
        exclusive=details.exclusive,
        capacity=details.capacity,
        started=from_epoch(node.started),
        last_seen=from_epoch(node.seen),
        clock_offset=node.skew / 1000,
        running=running,
        standby=decision(controls.standby.get(node_name(node.id))),
        workers=details.workers,
        async_workers=details.async_workers,
        stalled=list(details.stalled),
    )


# Windows


def window_records(
    runs: Iterable[RunRecord], is_task: bool, starts_after_due: bool
) -> list[WindowRecord]:
    """Group one job's runs into windows, in the order of the runs. A task's runs stay apart.

    `starts_after_due` is for a job with an upstream or with jitter, where that is no lateness.
    """
    windows: defaultdict[object, list[RunRecord]] = defaultdict(list)
    for run in runs:
        # A record of several skipped windows says nothing of how its first one went later.
        is_apart = is_task or run.windows > 1
        windows[run.id if is_apart else (run.due, run.request)].append(run)
    return [_window_record(parts, starts_after_due) for parts in windows.values()]


def with_paused_windows(windows: list[WindowRecord], job: Job, now: int) -> list[WindowRecord]:
    """Add one record, which has no runs, for the windows that the job's pause has passed over."""
    try:
        passed = paused_windows(effective_definition_of(job.stored_definition), job, now)
    except ConfigError:
        return windows
    if not passed:
        return windows
    record = WindowRecord(
        due=from_epoch(passed.first),
        fate="skipped",
        reason=passed.reason,
        windows=passed.windows,
        lateness=None,
        duration=None,
        nodes=[],
        runs=[],
    )
    later = sum(each.due > from_epoch(passed.last or passed.first) for each in windows)
    return [*windows[:later], record, *windows[later:]]


def _window_record(runs: list[RunRecord], starts_after_due: bool) -> WindowRecord:
    runs.sort(key=lambda run: (_HOOK_ORDER.get(run.hook, 0), run.shard))
    current = [run for run in runs if not _is_outdated_skip(run, runs)]
    # A disabled shard was not meant to run, so it says nothing about how the window went.
    meant = [run for run in current if (run.state, run.reason) != ("skipped", DISABLED)]
    worst = min(meant or current, key=lambda run: _FATE_RANKS[run.state])
    starts = [run.attempts[0].started if run.attempts else run.started for run in runs]
    began = min(filter(None, starts), default=None)
    could_begin = _fired_at(current) if starts_after_due else worst.due
    lateness = max((began - could_begin).total_seconds(), 0) if began and could_begin else None
    # A backfill is late on purpose.
    is_late = worst.state == "succeeded" and not worst.request and (lateness or 0) > _LATE
    return WindowRecord(
        due=worst.due,
        fate="late" if is_late else worst.state,
        reason=worst.reason,
        windows=max(run.windows for run in runs),
        lateness=lateness,
        duration=_time_at_work(runs),
        nodes=sorted({run.node for run in runs if run.node}),
        runs=runs,
    )


def _is_outdated_skip(run: RunRecord, runs: list[RunRecord]) -> bool:
    """Whether it skipped a whole window, which then ran after all, as on an upstream's retry."""
    return (run.state, run.shards) == ("skipped", 1) and any(
        other.state != "skipped" and run_created_at(other.id) > run_created_at(run.id)
        for other in runs
    )


def _time_at_work(runs: list[RunRecord]) -> float | None:
    """Seconds in which a last attempt was in progress, which leaves out the wait for a retry."""
    spans = sorted((run.started, run.finished) for run in runs if run.started and run.finished)
    if not spans or not all(run.finished for run in runs):
        return None
    total, covered = timedelta(), spans[0][0]
    for start, end in spans:
        if end > covered:
            total += end - max(start, covered)
            covered = end
    return total.total_seconds()


def _fired_at(runs: list[RunRecord]) -> datetime | None:
    """When a window became ready to start."""
    # A retry overwrites `ready`.
    return min((run.ready for run in runs if not run.attempts), default=None)


# Activity


def checked_span(span: Duration) -> int:
    """Return a span of activity in milliseconds, or raise `ConfigError` if it is out of range."""
    if (millis := to_millis(span, "span", at_least=MINUTE)) > _LONGEST_SPAN:
        raise ConfigError(
            f"span={short_repr(span)} is longer than activity is kept; use 7d or less"
        )
    return millis


def first_minute(span: int, now: int) -> int:
    """Return the minute, since the epoch, at which the first period of this span starts."""
    step = _step(span)
    periods = math.ceil(span / (step * MINUTE))
    current_period = now // MINUTE // step
    return (current_period - periods + 1) * step


def activity_record(hours: Mapping[int, HourStats], span: int, now: int) -> ActivityRecord:
    """Add up the minutes of the stored hours, by number since the epoch, into periods."""
    step, first = _step(span), first_minute(span, now)
    sums = {start: MinuteStats() for start in range(first, now // MINUTE + 1, step)}
    slowest: dict[str, int] = {}
    failing = Counter[str]()
    for number, hour in hours.items():
        for within, minute in hour.minutes.items():
            period_start = (number * 60 + within) // step * step
            if total := sums.get(period_start):
                add_minute(total, minute)
        failing.update(hour.failing_from(first - number * 60))
        for job, took in hour.slowest_from(first - number * 60).items():
            slowest[job] = max(took, slowest.get(job, 0))
    return ActivityRecord(
        step=step * 60,
        periods=[_period_record(start, total) for start, total in sums.items()],
        slowest=[(job, took / 1000) for job, took in top_scores(slowest, _TOP_JOBS).items()],
        failing=failing.most_common(_TOP_JOBS),
    )


def _step(span: int) -> int:
    """Return the shortest period, in minutes, that does not give too many for this span."""
    return next(step for step in _STEPS if step * MINUTE * _MOST_PERIODS >= span)


def _period_record(start: int, total: MinuteStats) -> PeriodRecord:
    return PeriodRecord(
        start=from_epoch(start * MINUTE),
        succeeded=total.succeeded,
        failed=total.failed,
        retried=total.retried,
        skipped=total.skipped,
        mean_lateness=total.lateness / total.timed / 1000 if total.timed else None,
        worst_lateness=total.worst_lateness / 1000 if total.timed else None,
    )
