"""The REST operations on jobs, on groups of jobs, and on the jobs that are defined in the store."""

from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct

from onbeat._core.errors import NotFound, short_repr
from onbeat._policy.deploys import version_of
from onbeat.admin import JobRecord, ScheduleRecord, ShardRecord
from onbeat.admin.controls import OverridePart
from onbeat.admin.importing import outdated_edit
from onbeat.admin.records import GraphRecord, GroupRecord, Page, PreviewRecord, WindowRecord
from onbeat.triggers.cron.fields import CronDialect
from onbeat.web.access import Visitor
from onbeat.web.redaction import find_schedules, redact, redact_job, redact_jobs, redact_shards
from onbeat.web.rest.operations import (
    DEFAULT_LIMIT,
    After,
    AwareDatetime,
    Changed,
    Counted,
    Created,
    Limit,
    OperationGroup,
    count_reply,
    paged,
)

api = OperationGroup("jobs")
# Commands and HTTP calls that are defined in the store. Their tables may hold secrets.
stored_api = OperationGroup("stored jobs")

Version: TypeAlias = Annotated[
    str, Meta(description="The `version` that you read. If it has changed since, the reply is 409.")
]


class Override(Struct, frozen=True, forbid_unknown_fields=True):
    """`schedule` is a cron expression, or like "every 5m". What is left out stays as it is."""

    schedule: str | None = None
    timezone: str | None = None
    dialect: CronDialect | None = None
    shards: int | Literal["per-node"] | list[Any] | None = None
    prefer: str | list[str] | dict[str, str | list[str]] | None = None
    require: str | list[str] | dict[str, str | list[str]] | None = None
    concurrency: int | None = None
    rate: str | None = None
    partition_concurrency: int | None = None
    partition_rate: str | None = None


class Backfill(Struct, frozen=True, forbid_unknown_fields=True):
    """The windows from `start` to before `end`, or up to now."""

    start: AwareDatetime
    end: AwareDatetime | None = None


class StoredJob(Struct, frozen=True):
    """`table` has the keys of a jobs file."""

    name: str
    table: dict[str, Any]
    version: str


class Definition(Struct, frozen=True, forbid_unknown_fields=True):
    """`table` has the keys of a jobs file. `create` refuses a name that a job has already.

    With the `version` of the stored job that you read, it is refused if that has changed since.
    """

    table: dict[str, Any]
    create: bool = False
    version: str | None = None


class Saved(Struct, frozen=True):
    changed: bool
    warnings: list[str]


@api.read("/jobs")
def list_jobs(
    visitor: Visitor,
    *,
    search: str = "",
    group: str | None = None,
    state: Literal["active", "paused", "retired"] | None = None,
    kind: Literal["job", "task", "stored"] | None = None,
    after: After = "",
    limit: Limit = DEFAULT_LIMIT,
) -> Page[JobRecord]:
    """Jobs and tasks, in order of name."""
    found = visitor.admin.find_jobs(
        search=search, group=group, state=state, kind=kind, after=after or None, limit=limit
    )
    return redact_jobs(found, visitor)


@api.read("/jobs/{name}")
def get_job(visitor: Visitor, name: str) -> JobRecord:
    """One job. A former name leads to the job that has it now."""
    return redact_job(visitor.admin.job(name), visitor)


@api.read("/jobs/{name}/windows")
def list_windows(visitor: Visitor, name: str, *, limit: Limit = 20) -> Page[WindowRecord]:
    """The fate of its latest windows, the newest first."""
    return Page(items=[redact(each, visitor) for each in visitor.admin.windows(name, limit)])


@api.read("/jobs/{name}/graph")
def get_graph(visitor: Visitor, name: str, *, limit: Limit = 10) -> GraphRecord:
    """The jobs that lead to it and follow from it, with up to 100 of their latest windows."""
    return visitor.admin.graph(name, limit)


@api.read("/jobs/{name}/shards")
def list_shards(
    visitor: Visitor, name: str, *, after: After = "", limit: Limit = DEFAULT_LIMIT
) -> Page[ShardRecord]:
    """Each shard, with the node that its next window is meant for."""
    shards = redact_shards(visitor.admin.shards(name), visitor)
    return paged(shards, lambda each: (each.shard, ""), after, limit)


@api.read("/jobs/{name}/schedules")
def list_schedules(
    visitor: Visitor,
    name: str,
    *,
    prefix: str = "",
    after: After = "",
    limit: Limit = DEFAULT_LIMIT,
) -> Page[ScheduleRecord]:
    """A task's run-time schedules, in order of key. Where keys are hidden, there is one page."""
    return find_schedules(visitor, name, after or None, limit, prefix)


@api.read("/upcoming")
def list_upcoming(visitor: Visitor, *, limit: Limit = 10) -> Page[JobRecord]:
    """The jobs that are due next, the soonest first."""
    return redact_jobs(Page(items=visitor.admin.upcoming(limit)), visitor)


@api.read("/groups")
def list_groups(
    visitor: Visitor, *, after: After = "", limit: Limit = DEFAULT_LIMIT
) -> Page[GroupRecord]:
    """The groups of jobs, in order of name."""
    return paged(visitor.admin.groups(), lambda each: (0, each.name), after, limit)


@api.read("/preview")
def preview(
    visitor: Visitor,
    *,
    schedule: str,
    timezone: str = "UTC",
    dialect: CronDialect | None = None,
    count: int = 5,
) -> PreviewRecord:
    """A cron expression, or the like of "every 5m", in words and with its next windows."""
    return visitor.admin.preview(schedule, timezone=timezone, dialect=dialect, count=count)


@api.write("/jobs/{name}/pause")
def pause_job(visitor: Visitor, name: str) -> Changed:
    """Stop it from starting runs. Those in progress go on."""
    return Changed(visitor.admin.pause(name))


@api.write("/jobs/{name}/partitions/pause")
def pause_partition(visitor: Visitor, name: str, *, partition: str) -> Changed:
    """Stop one partition of a task from starting runs."""
    return Changed(visitor.admin.pause(name, partition=partition))


@api.write("/jobs/{name}/partitions/resume")
def resume_partition(visitor: Visitor, name: str, *, partition: str) -> Changed:
    """Lift the pause of one partition."""
    return Changed(visitor.admin.resume(name, partition=partition))


@api.write("/jobs/{name}/schedules/pause")
def pause_schedule(visitor: Visitor, name: str, *, key: str) -> Changed:
    """Stop one of a task's run-time schedules from firing."""
    return Changed(visitor.admin.pause_schedule(name, key))


@api.write("/jobs/{name}/schedules/resume")
def resume_schedule(visitor: Visitor, name: str, *, key: str) -> Changed:
    """Let a run-time schedule go on from the present."""
    return Changed(visitor.admin.resume_schedule(name, key))


@api.write("/jobs/{name}/schedules", "DELETE")
def unschedule(visitor: Visitor, name: str, *, key: str, version: Version = "") -> Changed:
    """Delete a run-time schedule, and cancel its pending runs."""
    visitor.admin.unschedule(name, key, version=version or None)
    return Changed(True)


@api.write("/jobs/{name}/resume")
def resume_job(visitor: Visitor, name: str) -> Changed:
    """Lift its own pause. Paused windows are not replayed."""
    return Changed(visitor.admin.resume(name))


@api.write("/jobs/{name}/run-now")
def run_now(visitor: Visitor, name: str) -> Created:
    """Run it once, even if it is paused. If `overlap` forbids that, once it is idle."""
    return Created(visitor.admin.run_now(name))


@api.write("/jobs/{name}/backfill")
def backfill(visitor: Visitor, name: str, body: Backfill) -> Counted:
    """Run past windows, one at a time, whether or not they have run before."""
    return count_reply(visitor.admin.backfill(name, body.start, body.end))


@api.write("/jobs/{name}/requests", "DELETE")
def clear_requests(visitor: Visitor, name: str) -> Changed:
    """Drop the rest of a backfill, and any single run that waits for the job to be idle."""
    return Changed(visitor.admin.clear_requests(name))


@api.write("/jobs/{name}/reset-cursor")
def reset_cursor(visitor: Visitor, name: str) -> Changed:
    """Bring a cursor that is ahead of the store's clock back to the present."""
    return Changed(visitor.admin.reset_cursor(name))


@api.write("/jobs/{name}/override", "PUT")
def override(visitor: Visitor, name: str, body: Override, *, version: Version = "") -> Changed:
    """Put a schedule, shards, placement or limits in the place of what its code says."""
    return Changed(
        visitor.admin.override(
            name,
            body.schedule,
            timezone=body.timezone,
            dialect=body.dialect,
            shards=body.shards,
            prefer=body.prefer,
            require=body.require,
            concurrency=body.concurrency,
            rate=body.rate,
            partition_concurrency=body.partition_concurrency,
            partition_rate=body.partition_rate,
            version=version or None,
        )
    )


@api.write("/jobs/{name}/override", "DELETE")
def clear_override(
    visitor: Visitor, name: str, *, only: OverridePart | None = None, version: Version = ""
) -> Changed:
    """Return it to the schedule, the shards, the placement and the limits in its code."""
    return Changed(visitor.admin.clear_override(name, only=only, version=version or None))


@api.write("/jobs/{name}/shards/{shard}/disable")
def disable_shard(visitor: Visitor, name: str, shard: int, *, version: Version = "") -> Changed:
    """From the next window on, record this shard as skipped."""
    return Changed(visitor.admin.disable_shard(name, shard, version=version or None))


@api.write("/jobs/{name}/shards/{shard}/enable")
def enable_shard(visitor: Visitor, name: str, shard: int, *, version: Version = "") -> Changed:
    """Let a disabled shard run again."""
    return Changed(visitor.admin.enable_shard(name, shard, version=version or None))


@api.write("/jobs/{name}", "DELETE")
def delete_job(
    visitor: Visitor, name: str, *, force: bool = False, version: Version = ""
) -> Changed:
    """Forget a retired job. With `force`, also its pending runs and run-time schedules."""
    visitor.admin.delete(name, force=force, version=version or None)
    return Changed(True)


@api.write("/groups/{name}/pause")
def pause_group(visitor: Visitor, name: str) -> Changed:
    """Pause every job of a group."""
    return Changed(visitor.admin.pause(group=name))


@api.write("/groups/{name}/resume")
def resume_group(visitor: Visitor, name: str) -> Changed:
    """Lift a group's pause."""
    return Changed(visitor.admin.resume(group=name))


@stored_api.read("/stored-jobs", for_operators=True)
def list_stored_jobs(
    visitor: Visitor, *, after: After = "", limit: Limit = DEFAULT_LIMIT
) -> Page[StoredJob]:
    """The stored jobs with their tables, in order of name."""
    tables = visitor.admin.stored_jobs()
    jobs = (StoredJob(name, table, version_of(table)) for name, table in tables.items())
    return paged(jobs, lambda each: (0, each.name), after, limit)


@stored_api.read("/stored-jobs/{name}", for_operators=True)
def get_stored_job(visitor: Visitor, name: str) -> StoredJob:
    """One stored job's table."""
    if (table := visitor.admin.stored_jobs().get(name)) is None:
        raise NotFound(f"there is no stored job {short_repr(name)}; it may have been removed")
    return StoredJob(name, table, version_of(table))


@stored_api.write("/stored-jobs/{name}", "PUT")
def put_stored_job(visitor: Visitor, name: str, body: Definition) -> Saved:
    """Create or replace a stored job. Only nodes that allow its command or URL run it."""
    old = None
    if body.version is not None:
        old = visitor.admin.stored_jobs().get(name)
        if old is None or version_of(old) != body.version:
            raise outdated_edit(name, is_removed=old is None)
    outcome = visitor.admin.put_job(name, body.table, create=body.create, replacing=old)
    return Saved(any(each.change != "unchanged" for each in outcome.jobs), outcome.warnings)


@stored_api.write("/stored-jobs/{name}", "DELETE")
def remove_stored_job(visitor: Visitor, name: str, *, version: Version = "") -> Changed:
    """Retire a stored job at once. Its runs in progress go on. `version` is that of the job."""
    visitor.admin.remove_jobs(name, version=version or None)
    return Changed(True)
