"""Changing the catalog: pauses, overrides, disabled shards, standby, cursors and deleted jobs.

Each change is a compare-and-set on the catalog's revision, which is tried again until it applies.
The functions without a docstring are described by the methods of `Admin` that call them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, get_args
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from onbeat._core.definitions import (
    AuditStamp,
    Controls,
    JobControls,
    LimitsOverride,
    PlacementOverride,
    ScheduleOverride,
    StoredDefinition,
    decode,
    encode,
)
from onbeat._core.errors import ConfigError, NotFound, Outdated, short_repr
from onbeat._core.limits import Limits
from onbeat._core.operations import CatalogUpdate, Envelope, JobChange
from onbeat._core.placement import (
    ANYWHERE,
    MOST_SHARDS,
    PER_NODE,
    SelectorOption,
    ShardsOption,
    checked_selector,
    checked_shards,
    selector_text,
    shards_text,
)
from onbeat._core.records import Job, KvEntry, node_name, state_bucket
from onbeat._core.validation import checked_choice, checked_count, checked_name, checked_switch
from onbeat._policy.deploys import stored_definition_of
from onbeat._policy.disabled_shards import disables_every_shard
from onbeat._policy.effective_definition import EffectiveDefinition, effective_definition_of
from onbeat._policy.schedule_state import encode_messages, read_schedule_state
from onbeat._shared import catalog
from onbeat.admin.access import BATCH, AdminContext
from onbeat.admin.views import zone_in_force
from onbeat.stores.protocols import Reader
from onbeat.tasks.enqueueing import Key, checked_partition
from onbeat.triggers import Cron, Every, Trigger
from onbeat.triggers.inputs import read_zone
from onbeat.triggers.schedule import Schedule, schedule_of

OverridePart: TypeAlias = Literal["schedule", "placement", "limits"]

# Each claim of the task has to pass them.
_MOST_PAUSED_PARTITIONS = 1000

# Pauses


def pause(
    context: AdminContext,
    job: str | None,
    group: str | None,
    everything: bool,
    partition: Key | None,
) -> bool:
    if group is not None and checked_name(group, "group") not in group_names(context):
        known = ", ".join(map(repr, sorted(group_names(context)))) or "none"
        raise ConfigError(f"no job is in the group {short_repr(group)}; there are {known}")
    return _set_paused(context, job, group, everything, partition, paused=True)


def resume(
    context: AdminContext,
    job: str | None,
    group: str | None,
    everything: bool,
    partition: Key | None,
) -> bool:
    return _set_paused(context, job, group, everything, partition, paused=False)


def _set_partition_paused(
    context: AdminContext, job: str | None, partition: Key, *, paused: bool
) -> bool:
    action, name = "pause" if paused else "resume", checked_partition(partition)
    if job is None:
        raise ConfigError(f"a partition belongs to one task; say which task's to {action}")
    if effective_definition_of(context.get_job(job).stored_definition).schedule:
        raise ConfigError(f"{job!r} is a scheduled job, and has no partitions; {action} it whole")
    audit = context.audit_stamp()

    def update(old: JobControls) -> JobControls:
        names = old.paused_partitions
        names = {name: audit} | names if paused else _without(names, name)
        if len(names) > _MOST_PAUSED_PARTITIONS:
            raise ConfigError(
                f"task {job!r} has {_MOST_PAUSED_PARTITIONS:,} paused partitions already; "
                "resume some, or pause the whole task"
            )
        return replace(old, paused_partitions=names)

    return _update_job_controls(context, job, update, audit, f"{action} partition", name)


def group_names(context: AdminContext) -> set[str]:
    """Return the groups that any job is in, even a retired one."""
    return {entry.group for entry in context.job_index().entries if entry.group}


def _set_paused(
    context: AdminContext,
    job: str | None,
    group: str | None,
    everything: bool,
    partition: Key | None,
    *,
    paused: bool,
) -> bool:
    action = "pause" if paused else "resume"
    audit = context.audit_stamp()
    given = [job is not None, group is not None, checked_switch(everything, "everything")]
    if given.count(True) != 1:
        raise ConfigError(f"say what to {action}: one job, or a group, or everything")
    if partition is not None:
        return _set_partition_paused(context, job, partition, paused=paused)

    # What is paused already keeps the name and the time of that pause.
    def for_job(old: JobControls) -> JobControls:
        return replace(old, pause=(old.pause or audit) if paused else None)

    def for_group(old: Controls) -> Controls:
        name = checked_name(group, "group")
        groups = {name: audit} | old.groups if paused else _without(old.groups, name)
        return replace(old, groups=groups)

    def for_everything(old: Controls) -> Controls:
        return replace(old, everything=(old.everything or audit) if paused else None)

    if job is not None:
        return _update_job_controls(context, job, for_job, audit, action)
    if group is not None:
        return _update_controls(context, for_group, audit, f"{action} group", group)
    namespace = context.handle.namespace
    return _update_controls(context, for_everything, audit, f"{action} everything", namespace)


# Overrides


def override(
    context: AdminContext,
    job: str,
    schedule: str | Trigger | Sequence[Trigger] | None,
    timezone: str | ZoneInfo | None,
    shards: ShardsOption | None,
    prefer: SelectorOption | None,
    require: SelectorOption | None,
    limits: Limits,
    dialect: str | None,
    version: str | None,
) -> bool:
    effective = effective_definition_of(context.get_job(job).stored_definition)
    audit = context.audit_stamp()
    if isinstance(schedule, str):
        schedule = parse_trigger(schedule, dialect, timezone)
    elif dialect is not None:
        raise ConfigError("dialect= goes with a cron expression that is given as text")
    new_schedule = None
    if schedule is not None:
        new_schedule = _checked_schedule(job, effective, schedule, timezone, audit.at)
    placement = _checked_placement(job, effective, shards, prefer, require)
    _check_limits(job, effective, limits)
    if not new_schedule and (timezone is not None or not (placement or limits.as_text())):
        raise ConfigError(
            "say what to override: a schedule, shards=, prefer=, require= or a limit such as rate="
        )

    declared_shards = (effective.definition.placement or ANYWHERE).shards

    # What is in force already stays as it is: declared, or overridden under its old name and time.
    def update(controls: JobControls) -> JobControls:
        in_force = controls.override or effective.definition
        if new_schedule and new_schedule.data != in_force.schedule:
            controls = replace(controls, override=ScheduleOverride(new_schedule.data, audit))
        old_placement = controls.placement_override or PlacementOverride(audit)
        new_placement = replace(old_placement, **placement)
        if old_placement.shards is None and new_placement.shards == declared_shards:
            new_placement = replace(new_placement, shards=None)
        if new_placement != old_placement:
            controls = replace(controls, placement_override=replace(new_placement, stamp=audit))
        old_limits = controls.limits_override.limits if controls.limits_override else Limits()
        if (new_limits := old_limits.under(limits)) != old_limits:
            controls = replace(controls, limits_override=LimitsOverride(new_limits, audit))
        return controls

    details = [f"{new_schedule.text} ({new_schedule.timezone})"] if new_schedule else []
    details += [_option_text(option, value) for option, value in placement.items()]
    details += [f"{option} {text}" for option, text in limits.as_text().items()]
    detail = "; ".join(details)
    return _update_job_controls(context, job, update, audit, "override", detail, version)


def clear_override(
    context: AdminContext, job: str, only: OverridePart | None, version: str | None
) -> bool:
    if only is not None:
        checked_choice(only, "only", get_args(OverridePart))

    def update(old: JobControls) -> JobControls:
        return replace(
            old,
            override=None if only in (None, "schedule") else old.override,
            placement_override=None if only in (None, "placement") else old.placement_override,
            limits_override=None if only in (None, "limits") else old.limits_override,
        )

    audit = context.audit_stamp()
    return _update_job_controls(context, job, update, audit, "clear override", only, version)


def parse_trigger(
    text: str, dialect: str | None = None, timezone: str | ZoneInfo | None = None
) -> Trigger:
    """Read what an operator has typed: an interval such as "every 5m", or a cron expression."""
    words = text.split(maxsplit=1) if isinstance(text, str) else []
    if words and words[0].lower() == "every":
        return Every("".join(words[1:]).strip())
    return Cron(text, dialect, timezone)


def _checked_schedule(
    job: str,
    effective: EffectiveDefinition,
    given: Trigger | Sequence[Trigger],
    timezone: str | ZoneInfo | None,
    now: int,
) -> Schedule:
    if not effective.schedule:
        raise ConfigError(f"{job!r} is a task, and has no schedule to override")
    own_zone = zone_in_force(effective)
    zone = own_zone if timezone is None else read_zone(timezone).key
    schedule = schedule_of(given, zone)
    # An interval has no zone, but its exclusions may take this one.
    if (
        zone != own_zone
        and not schedule.has_zone
        and schedule.data == schedule_of(given, own_zone).data
    ):
        raise ConfigError(
            f"{schedule.text!r} is the same in every time zone, so {zone} would change nothing; "
            "leave the zone out, or give a cron expression"
        )
    if schedule.next_after(now) is None:
        raise ConfigError(f"{schedule.text!r} never fires from now on; to stop a job, pause it")
    return schedule


def _checked_placement(
    job: str, effective: EffectiveDefinition, shards: object, prefer: object, require: object
) -> dict[str, Any]:
    """Return the options that were given, as fields of a `PlacementOverride`."""
    selectors = {
        option: checked_selector(value, option) or {}
        for option, value in (("prefer", prefer), ("require", require))
        if value is not None
    }
    if shards is None:
        return selectors
    if not (declared := (effective.definition.placement or ANYWHERE).shards):
        raise ConfigError(
            f"job {job!r} has no shards= in its code, so each shard would do the whole work; "
            "deploy it with shards= first"
        )
    new_shards = checked_shards(shards)
    takes_parameters = isinstance(declared, tuple)
    if isinstance(new_shards, tuple) != takes_parameters:
        wanted = "a list of parameters" if takes_parameters else "a count"
        raise ConfigError(
            f"shards={short_repr(shards)} is not what job {job!r} reads; give {wanted}"
        )
    return {"shards": new_shards, **selectors}


def _check_limits(job: str, effective: EffectiveDefinition, limits: Limits) -> None:
    definition = effective.definition
    if definition.ordered and (limits.partition_concurrency or 1) > 1:
        raise ConfigError(f"task {job!r} is ordered, so one run of a partition goes at a time")
    if not effective.schedule:
        return
    if options := [option for option in limits.as_text() if option != "concurrency"]:
        raise ConfigError(f"{job!r} is a scheduled job, and only a task takes {options[0]}=")
    if limits.concurrency and definition.is_exclusive and not definition.is_split:
        raise ConfigError(
            f'job {job!r} has overlap="{definition.overlap}", under which one run goes at a time; '
            'deploy it with overlap="allow" first'
        )
    if limits.concurrency and not definition.concurrency:
        raise ConfigError(
            f"job {job!r} has no concurrency= in its code, so its runs share a queue with others; "
            "deploy it with concurrency= first"
        )


def _option_text(option: str, value: Any) -> str:
    if option == "shards":
        return f"shards {shards_text(value)}"
    return f"{option} {selector_text(value) or 'none'}"


# Shards


def disable_shard(context: AdminContext, job: str, shard: int, version: str | None) -> bool:
    effective = effective_definition_of(context.get_job(job).stored_definition)
    check_version(job, effective.stored_definition, version)
    placement = effective.placement
    if placement.shards is None or placement.shards == PER_NODE:
        remedy = "drain its node" if placement.shards else "pause it"
        raise ConfigError(f"job {job!r} has no numbered shards to disable; {remedy}")
    checked_count(shard, "shard", least=0, most=placement.count - 1)
    if {shard, *effective.stored_definition.controls.disabled} >= set(range(placement.count)):
        raise ConfigError(f"that would leave job {job!r} with no shard; pause it instead")

    def update(old: JobControls) -> JobControls:
        return replace(old, disabled=tuple(sorted({*old.disabled, shard})))

    audit = context.audit_stamp()
    return _update_job_controls(context, job, update, audit, "disable shard", str(shard), version)


def enable_shard(context: AdminContext, job: str, shard: int, version: str | None) -> bool:
    checked_count(shard, "shard", least=0, most=MOST_SHARDS)

    def update(old: JobControls) -> JobControls:
        return replace(old, disabled=tuple(sorted(set(old.disabled) - {shard})))

    audit = context.audit_stamp()
    return _update_job_controls(context, job, update, audit, "enable shard", str(shard), version)


# Standby


def drain(context: AdminContext, node: str) -> bool:
    name = _find_node_name(context.store, node)
    audit = context.audit_stamp()

    def update(old: Controls) -> Controls:
        return replace(old, standby={name: audit} | old.standby)

    return _update_controls(context, update, audit, "drain", name)


def undrain(context: AdminContext, node: str) -> bool:
    name = _find_node_name(context.store, node)

    def update(old: Controls) -> Controls:
        return replace(old, standby=_without(old.standby, name))

    return _update_controls(context, update, context.audit_stamp(), "undrain", name)


def _find_node_name(store: Reader, node: str) -> str:
    """Return the name of the node that has this name or id, or raise `NotFound`."""
    names_by_id = {each.id: node_name(each.id) for each in store.members().nodes}
    standby = catalog.read_controls(store.controls()).standby
    if checked_name(node, "node", 255) in (*names_by_id.values(), *standby):
        return node
    if node not in names_by_id:
        raise NotFound(f"there is no node {short_repr(node)}; `onbeat nodes` lists them")
    return names_by_id[node]


# Cursors


def reset_cursor(context: AdminContext, name: str) -> bool:
    while True:
        revision = context.store.catalog().revision
        job = context.get_job(name)
        audit = context.audit_stamp()
        now = audit.at
        stored = decode(job.stored_definition, StoredDefinition)
        if handled_until(job, stored) <= now:
            return False
        wake_at = None if stored.retired else now
        change = JobChange(job.name, encode(replace(stored, skipped_range=None)), wake_at, now)
        if context.store.update_catalog(CatalogUpdate(revision, [change])):
            break
    # The schedule state has a time of its own. Only the planner writes that, so it gets a message.
    bookmark = read_schedule_state(job.schedule_state).bookmark
    reset = replace(bookmark, due=bookmark.due and min(bookmark.due, now), offsets=())
    if reset != bookmark:
        context.store.append_messages([Envelope(job.name, encode_messages([reset]))])
    context.log_change(audit, "reset cursor", job.name)
    return True


def handled_until(job: Job, stored: StoredDefinition) -> int:
    """Return the instant up to which the job's windows have been fired or are to be skipped."""
    return max(job.cursor, stored.skipped_range.until if stored.skipped_range else 0)


# Deleting a job


def delete_job(context: AdminContext, job: str, force: bool, version: str | None) -> None:
    store = context.store
    while True:
        revision = store.catalog().revision
        stored = stored_definition_of(context.get_job_or_alias(job))
        if not (stored and stored.retired):
            raise ConfigError(
                f"job {job!r} is not retired; remove it from the code or the store, or pause it"
            )
        check_version(job, stored, version)
        if not force and _has_work(store, job):
            raise ConfigError(
                f"job {job!r} has pending runs or run-time schedules; "
                "make it an alias of another job to keep them, or force it to drop them"
            )
        if store.update_catalog(CatalogUpdate(revision, delete=[job])):
            break
    audit = context.audit_stamp()
    context.log_change(audit, "delete", job)
    cancel_pending(context, job, f"its job was deleted by {audit.by}")
    while entries := store.kv_entries(state_bucket(job), "", BATCH):
        store.write_kv([KvEntry(entry.bucket, entry.key, None) for entry in entries])


def cancel_pending(context: AdminContext, job: str, reason: str) -> None:
    """Cancel all of a job's pending runs."""
    for batch in context.run_batches(job, "pending", math.inf):
        for run in batch:
            context.store.cancel(run.id, reason)


def _has_work(store: Reader, job: str) -> bool:
    """Whether the job has a pending run, or a dynamic schedule beside its own record."""
    return bool(store.runs(job, "pending", None, 1)) or len(store.schedules(job, "", 2)) > 1


# The compare-and-set


def check_version(job: str, stored: StoredDefinition, version: str | None) -> None:
    """Raise `Outdated` if a version is given, and the job no longer has it."""
    if version is not None and version != stored.version:
        raise Outdated(f"job {job!r} has been changed meanwhile; look at it again first")


def _update_job_controls(
    context: AdminContext,
    name: str,
    update: Callable[[JobControls], JobControls],
    audit: AuditStamp,
    action: str,
    detail: str | None = None,
    version: str | None = None,
) -> bool:
    """Apply `update` to one job's controls and log it. Return False if it changes nothing."""
    while True:
        current = context.store.catalog()
        job = context.get_job(name)
        stored = decode(job.stored_definition, StoredDefinition)
        check_version(job.name, stored, version)
        if (new := update(stored.controls)) == stored.controls:
            return False
        if disables_every_shard(stored, replace(stored, controls=new)):
            raise ConfigError(
                f"that would leave job {name!r} with only disabled shards; enable one first"
            )
        if catalog.update_catalog(context.store, current, chosen={job.name: new}):
            context.log_change(audit, action, job.name, detail)
            return True


def _update_controls(
    context: AdminContext,
    update: Callable[[Controls], Controls],
    audit: AuditStamp,
    action: str,
    target: str,
) -> bool:
    """Apply `update` to the namespace's controls and log it. Return False if it changes nothing."""
    while True:
        current = context.store.catalog()
        old = catalog.read_controls(current.controls)
        if (new := update(old)) == old:
            return False
        if catalog.update_catalog(context.store, current, controls=new):
            context.log_change(audit, action, target)
            return True


def _without(by_name: dict[str, AuditStamp], name: str) -> dict[str, AuditStamp]:
    return {key: audit for key, audit in by_name.items() if key != name}
