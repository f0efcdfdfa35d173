"""A task's run-time schedules: listing, pausing and deleting them.

The functions without a docstring are described by the methods of `Admin` that call them.
"""

from onbeat._core.errors import NotFound, Outdated, short_repr
from onbeat._core.records import Job
from onbeat._core.validation import checked_name
from onbeat._policy.effective_definition import effective_definition_of
from onbeat._policy.schedule_state import read_schedule_state
from onbeat.admin.access import AdminContext
from onbeat.tasks import schedules
from onbeat.tasks.enqueueing import Key, checked_key
from onbeat.tasks.schedules import ScheduleRecord


def list_schedules(
    context: AdminContext, task: str, prefix: str, after: Key | None, limit: int | None
) -> list[ScheduleRecord]:
    if prefix != "":
        prefix = checked_key(prefix, "prefix")
    return schedules.list_schedules(context.store, _names_of(context, task), after, limit, prefix)


def set_paused(context: AdminContext, task: str, key: Key, *, paused: bool) -> bool:
    names = _names_of(context, task)
    found = _get_schedule(context, names, key)
    if read_schedule_state(found.schedule_state).is_paused == paused:
        return False
    if changed := schedules.set_paused(context.store, names, found.key, paused):
        action = "pause schedule" if paused else "resume schedule"
        context.log_change_now(action, names[0], found.key)
    return changed


def unschedule(context: AdminContext, task: str, key: Key, version: str | None) -> None:
    names = _names_of(context, task)
    found = _get_schedule(context, names, key)
    if version not in (None, schedules.schedule_version(found)):
        raise Outdated(
            f"the schedule {short_repr(found.key)} has been replaced meanwhile; look at it again"
        )
    if schedules.drop_schedule(context.store, names, found.key):
        context.log_change_now("unschedule", names[0], found.key)


def _names_of(context: AdminContext, task: str) -> tuple[str, ...]:
    """Return the task's present name, and then its old ones."""
    found = context.store.schedules(checked_name(task, "task"), "", 1)
    # A task can have schedules before any node has declared it, and then has no record of its own.
    job = found[0] if found and found[0].key else context.get_job(task)
    return job.name, *effective_definition_of(job.stored_definition).stored_definition.old_names


def _get_schedule(context: AdminContext, names: tuple[str, ...], key: Key) -> Job:
    if found := schedules.find_schedule(context.store, names, checked_key(key)):
        return found
    raise NotFound(f"{names[0]!r} has no schedule with the key {short_repr(key)}; check the key")
