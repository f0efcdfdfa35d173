"""Turns `Admin`'s records into the rows of the commands' tables."""

from collections.abc import Iterator
from datetime import datetime

import msgspec

from onbeat._core.errors import pluralize
from onbeat._core.placement import selector_text
from onbeat._policy.effective_definition import after_text
from onbeat.admin import (
    ChangeRecord,
    Decision,
    JobRecord,
    NodeRecord,
    RunRecord,
    ScheduleRecord,
    ShardRecord,
)
from onbeat.cli.output import Row, timestamp, with_weekday
from onbeat.triggers.inputs import read_zone

# What a `JobRecord` has for the schedule of a task, and of a job that nothing starts.
TASK = "task"
ON_REQUEST = "on request"

_PAUSE_WORDS = {
    "job": "paused",
    "group": "its group was paused",
    "everything": "everything was paused",
}


def job_row(job: JobRecord) -> Row:
    cells = {
        "NAME": job.name,
        "STATE": job.state,
        "GROUP": job.group,
        **schedule_cells(job),
        "NODES": job.nodes,
    }
    return Row(cells, "; ".join([*job.problems, *_job_remarks(job)]))


def schedule_cells(job: JobRecord) -> dict[str, str | None]:
    """Return the cells that say when a job runs, for `onbeat jobs` and `onbeat check`."""
    after = after_text(job.upstreams) if job.upstreams else None
    schedule = job.schedule
    if after and after != schedule:
        schedule += f"; {after}"
    has_times = job.schedule not in (TASK, ON_REQUEST, after)
    return {
        "SCHEDULE": schedule,
        "TIMEZONE": job.timezone if has_times else None,
        "NEXT": next_cell(job),
    }


def next_cell(record: JobRecord | ScheduleRecord) -> str | None:
    """Format the next window, in the schedule's own zone."""
    return with_weekday(local_next(record))


def local_next(record: JobRecord | ScheduleRecord) -> datetime | None:
    """Return the next window in the schedule's own zone, if there is one."""
    return record.next and record.next.astimezone(read_zone(record.timezone))


def _job_remarks(job: JobRecord) -> Iterator[str]:
    if job.stored:
        yield "imported"
    if job.paused and job.paused_as:
        yield f"{_PAUSE_WORDS[job.paused_as]} {_by_whom(job.paused)}"
    if job.overridden:
        yield f"overridden {_by_whom(job.overridden)} (its code says {job.declared_schedule})"
    yield from _placement_remarks(job)
    if job.limits_overridden:
        limits = ", ".join(f"{option} {text}" for option, text in job.limits.items())
        yield f"limits overridden {_by_whom(job.limits_overridden)} ({limits})"
    if job.paused_partitions:
        yield f"{pluralize(len(job.paused_partitions), 'partition')} paused"
    yield from job.requests
    if job.aliases:
        yield f"formerly {', '.join(job.aliases)}"


def _placement_remarks(job: JobRecord) -> Iterator[str]:
    disabled = f", {len(job.disabled_shards)} of them disabled" if job.disabled_shards else ""
    if job.shards != 1 or disabled:
        yield _shards(job.shards) + disabled
    for verb, selector in (("prefers", job.prefer), ("requires", job.require)):
        if selector:
            yield f"{verb} {selector_text(selector)}"
    if job.relocated:
        declared = f" (its code has {_shards(job.declared_shards)})"
        changed = job.shards != job.declared_shards
        yield f"placement overridden {_by_whom(job.relocated)}{declared if changed else ''}"


def _shards(count: int | str) -> str:
    return pluralize(count, "shard") if isinstance(count, int) else "a shard on each node"


def shard_row(shard: ShardRecord) -> Row:
    cells = {
        "SHARD": shard.shard,
        "STATE": "disabled" if shard.disabled else "active",
        "NODE": shard.node,
    }
    given = shard.parameter is not None
    return Row(cells, msgspec.json.encode(shard.parameter).decode() if given else None)


def run_row(run: RunRecord, tracebacks: bool, output: bool = False) -> Row:
    """Build a run's row, with its traceback and its output below it if those are asked for."""
    took = run.finished - run.started if run.finished and run.started else None
    cells = {
        "DUE": timestamp(run.due),
        "JOB": run.job,
        "SHARD": run.hook or (f"{run.shard}/{run.shards}" if run.shards > 1 else None),
        "KEY": run.key,
        "PARTITION": run.partition,
        "STATE": run.state,
        "WINDOWS": f"{run.windows:,}" if run.windows > 1 else None,
        "PROGRESS": _progress(run),
        "ATTEMPT": run.attempt or None,
        "NODE": run.node,
        "TOOK": None if took is None else f"{took.total_seconds():.3f}s",
        "ID": run.id,
        "REQUEST": run.request,
    }
    details = (tracebacks and run.error, output and run.output)
    return Row(cells, run.reason, "\n".join(each.rstrip("\n") for each in details if each))


def _progress(run: RunRecord) -> str:
    done = "/".join(f"{each:,}" for each in (run.done, run.total) if each is not None)
    if run.fetched is None:
        return done
    return f"{run.fetched:,} fetched, {done} done, {run.failed or 0:,} failed"


def node_row(node: NodeRecord) -> Row:
    state: str = node.state
    if node.standby and state == "alive":
        state = "draining" if node.running else "standby"
    stalled = node.stalled if node.state == "alive" else ()
    cells = {
        "NAME": node.name,
        "STATE": "stalled" if stalled else state,
        "HOST": node.host,
        "PID": node.pid,
        "RUNNING": node.running,
        "STARTED": _to_the_second(node.started),
        "LAST SEEN": _to_the_second(node.last_seen),
        "CLOCK": f"{node.clock_offset:+z.1f}s",
    }
    labels = ", ".join(f"{key}={value}" for key, value in node.labels.items())
    exclusive = "exclusive" if node.exclusive else None
    drained = f"drained {_by_whom(node.standby)}" if node.standby else None
    stall = f"no progress in its {', '.join(stalled)}" if stalled else None
    return Row(cells, "; ".join(filter(None, [stall, drained, exclusive, labels])))


def schedule_row(schedule: ScheduleRecord) -> Row:
    cells = {
        "KEY": schedule.key,
        "SCHEDULE": schedule.schedule,
        "TIMEZONE": schedule.timezone,
        "NEXT": "paused" if schedule.paused else next_cell(schedule),
    }
    return Row(cells, None if schedule.arguments in ("{}", "[]") else schedule.arguments)


def change_row(change: ChangeRecord) -> Row:
    cells = {
        "AT": _to_the_second(change.at),
        "BY": change.by,
        "ACTION": change.action,
        "TARGET": change.target,
        "KEY": change.key,
    }
    return Row(cells, change.detail)


def _by_whom(decision: Decision) -> str:
    return f"by {decision.by} at {_to_the_second(decision.at)}"


def _to_the_second(instant: datetime) -> str:
    return timestamp(instant.replace(microsecond=0))
