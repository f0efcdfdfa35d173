"""Where the engine gets a `Schedule`: from a declared trigger, or from the store."""

from collections.abc import Callable
from typing import Any

from onbeat.model.errors import ConfigError, shown
from onbeat.triggers.base import Schedule, Trigger
from onbeat.triggers.cron.schedule import CronSchedule
from onbeat.triggers.every import GridSchedule

__all__ = ["Schedule", "schedule_from_data", "schedule_of"]

_READERS: dict[str, Callable[[dict[str, Any]], Schedule]] = {
    "cron": CronSchedule.from_data,
    "every": GridSchedule.from_data,
}


def schedule_of(trigger: Trigger, default_timezone: str) -> Schedule:
    """The trigger's schedule. `default_timezone` applies if the trigger has no zone."""
    if not isinstance(trigger, Trigger):
        raise ConfigError(
            f'{shown(trigger)} is not a trigger; give one such as Cron("0 8 * * *") or Every("5m")'
        )
    return trigger._schedule(default_timezone)


def schedule_from_data(data: dict[str, Any]) -> Schedule:
    """Read back `Schedule.data`. Anything else is a `ConfigError`."""
    kind = data.get("kind") if isinstance(data, dict) else None
    if not isinstance(kind, str):
        raise ConfigError(f"the stored schedule {shown(data)} has no kind; declare the job again")
    if kind not in _READERS:
        raise ConfigError(
            f"the stored schedule is of the unknown kind {shown(kind)}; "
            "upgrade onbeat if a later release wrote it"
        )
    return _READERS[kind](data)
