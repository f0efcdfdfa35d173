"""From the keys of a job's table that say when it runs, to its triggers and their exclusions."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import reduce
from operator import and_, or_
from typing import Any

from onbeat._core.errors import ConfigError, short_repr
from onbeat._jobfiles.reading import Mistakes, Table, as_list, checked_table
from onbeat.triggers import (
    AnnualDays,
    At,
    CalendarEvery,
    Cron,
    CronPattern,
    DailyEvery,
    DateRange,
    Dates,
    Every,
    Exclusion,
    MonthDays,
    TimeRange,
    Trigger,
    Weekdays,
)
from onbeat.triggers.calendar_every import CalendarStep
from onbeat.triggers.cron.dialects import names_a_zone
from onbeat.triggers.exclusions.base import DEEPEST
from onbeat.triggers.inputs import read_zone, zone_name
from onbeat.triggers.limits import TriggerLimits

_TRIGGER_KINDS = ("cron", "every", "at", "calendar", "daily")
_LIMITS = ("start", "end", "times", "exclude")
# Keys that modify a trigger, each with the kind that it belongs to.
_MODIFIERS = {"dialect": "cron", "mode": "every"}
_TRIGGER_KEYS = (*_TRIGGER_KINDS, *_MODIFIERS, *_LIMITS, "timezone")
TIMING_KEYS = (*_TRIGGER_KEYS, "triggers")

_DAY_SETS: dict[str, Callable[..., Exclusion]] = {
    "dates": Dates,
    "annual_days": AnnualDays,
    "month_days": MonthDays,
    "weekdays": Weekdays,
}
_RANGES: dict[str, Callable[..., Exclusion]] = {"date_range": DateRange, "time_range": TimeRange}
_EXCLUSION_KINDS = (*_DAY_SETS, *_RANGES, "cron", "outside", "all")
_EXCLUSION_EXAMPLE = '{ weekdays = "SAT,SUN" }'


def has_trigger(table: Table) -> bool:
    return any(table.get(kind) for kind in (*_TRIGGER_KINDS, "triggers"))


def triggers_of(table: Table, mistakes: Mistakes) -> list[Trigger]:
    """The job's own triggers, and those under `triggers`, which inherit its limits and zone."""
    shared = _zone_and_limits(table, None, mistakes, "")
    triggers = _triggers_in(table, shared, mistakes, "")
    for number, entry in enumerate(as_list(table.get("triggers", [])), 1):
        prefix = f"triggers.{number}."
        with mistakes.at("triggers"):
            own = checked_table(entry, '[{ cron = "0 8 * * *" }]')
            own = mistakes.known_keys(own, _TRIGGER_KEYS, prefix)
            if not has_trigger(own):
                kinds = ", ".join(_TRIGGER_KINDS)
                raise ConfigError(f"entry {number} has none of {kinds}; add one")
            settings = shared | _zone_and_limits(own, shared.get("timezone"), mistakes, prefix)
            triggers += _triggers_in(own, settings, mistakes, prefix)
    if not has_trigger(table) and not mistakes.found:
        for key in _LIMITS:
            if key in table:
                mistakes.add(key, "it limits a trigger, and the job has none; add one or remove it")
    return triggers


def _zone_and_limits(table: Table, zone: str | None, mistakes: Mistakes, prefix: str) -> Table:
    """Read a table's zone and limits, and leave out those that are wrong. `zone` is inherited."""
    settings: Table = {}
    if "timezone" in table:
        with mistakes.at(f"{prefix}timezone"):
            zone = settings["timezone"] = zone_name(table["timezone"])
    for key in _LIMITS:
        if key in table:
            with mistakes.at(f"{prefix}{key}"):
                settings[key] = _checked_limit(key, table[key], zone)
    return settings


def _checked_limit(key: str, value: Any, zone: str | None) -> Any:
    if key == "exclude":
        value = _exclusion_of(value, zone)
    elif key in ("start", "end"):
        value = _in_zone(value, key, zone)
    # Checked alone, so that a mistake is reported at its own key.
    alone: Table = dict.fromkeys(_LIMITS) | {key: value}
    TriggerLimits.read(**alone)
    return value


def _in_zone(value: Any, key: str, zone: str | None) -> Any:
    """Turn a local time into an instant. Anything else is left for the trigger to judge."""
    try:
        local = datetime.fromisoformat(value)
    except (TypeError, ValueError):
        return value
    if local.tzinfo or zone is None:
        return value
    # An end on a day may mean its first moment or its last.
    if key != "start" and len(value) <= len("2040-06-01"):
        raise ConfigError(
            f"{short_repr(value)} has no time of day; write it like {local.isoformat()}"
        )
    first, second = (local.replace(tzinfo=read_zone(zone), fold=fold) for fold in (0, 1))
    if first.utcoffset() != second.utcoffset():
        problem = "comes twice" if first.astimezone(UTC) < second.astimezone(UTC) else "is skipped"
        raise ConfigError(
            f"{local.isoformat()} {problem} in {zone}, as the clocks change; "
            f"write {first.isoformat()} or {second.isoformat()}"
        )
    return first


def _triggers_in(table: Table, settings: Table, mistakes: Mistakes, prefix: str) -> list[Trigger]:
    """The triggers that are written in this one table, each with the zone and limits given."""
    for key, kind in _MODIFIERS.items():
        if key in table and kind not in table:
            mistakes.add(f"{prefix}{key}", f"it goes with {kind!r}; add that, or remove this")
    triggers = []
    for kind in _TRIGGER_KINDS:
        for value in as_list(table.get(kind, [])):
            with mistakes.at(f"{prefix}{kind}"):
                triggers.append(_trigger(kind, value, table, settings))
    return triggers


def _trigger(kind: str, value: Any, table: Table, settings: Table) -> Trigger:
    zone = settings.get("timezone")
    limits = {key: settings[key] for key in _LIMITS if key in settings}
    if kind == "cron":
        # The table's zone may be only the file's default.
        return Cron(value, table.get("dialect"), None if names_a_zone(value) else zone, **limits)
    if kind == "every":
        return Every(value, mode=table.get("mode", "grid"), **limits)
    if kind == "at":
        return At(_in_zone(value, "at", zone), **limits)
    if kind == "calendar":
        step = checked_table(value, "{ months = 1 }", CalendarStep._fields)
        return CalendarEvery(**step, timezone=zone, **limits)
    example = '{ every = "15m", between = ["09:00", "17:00"] }'
    daily = dict(checked_table(value, example, ("every", "between", "weekdays")))
    if "every" not in daily:
        raise ConfigError(f"it has no interval; write it like {example}")
    return DailyEvery(daily.pop("every"), **daily, timezone=zone, **limits)


def _exclusion_of(value: Any, timezone: str | None, depth: int = 0) -> Exclusion:
    """Read `exclude`: a table or a list of them. It covers the time that any of their keys does."""
    if depth > DEEPEST:
        raise ConfigError(f"it is nested more than {DEEPEST} deep; simplify it")
    parts = []
    for each in as_list(value):
        table = checked_table(each, _EXCLUSION_EXAMPLE, (*_EXCLUSION_KINDS, "dialect", "timezone"))
        zone, dialect = table.get("timezone", timezone), table.get("dialect")
        parts += [
            _exclusion_of_kind(key, table[key], zone, dialect, depth)
            for key in _EXCLUSION_KINDS
            if key in table
        ]
    if not parts:
        raise ConfigError(f"{short_repr(value)} names no time; write it like {_EXCLUSION_EXAMPLE}")
    return reduce(or_, parts)


def _exclusion_of_kind(
    kind: str, value: Any, zone: str | None, dialect: str | None, depth: int
) -> Exclusion:
    if kind in _DAY_SETS:
        return _DAY_SETS[kind](*as_list(value), timezone=zone)
    if kind in _RANGES:
        if len(as_list(value)) != 2:
            raise ConfigError(f"{kind}={short_repr(value)} is not a range; give [from, to]")
        return _RANGES[kind](*value, timezone=zone)
    if kind == "cron":
        return CronPattern(value, dialect, None if names_a_zone(value) else zone)
    if kind == "outside":
        return ~_exclusion_of(value, zone, depth + 1)
    # "all": the time that every entry covers. An empty one is passed on, to be refused.
    entries = as_list(value) if value else [[]]
    return reduce(and_, [_exclusion_of(each, zone, depth + 1) for each in entries])
