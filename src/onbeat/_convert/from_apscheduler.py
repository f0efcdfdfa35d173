"""Reads an APScheduler 3 scheduler: the jobs that its code adds, and those in its job stores.

The stores' own methods are not used. Starting one creates its table, and listing its jobs deletes
each that fails to load.
"""

import inspect
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from datetime import UTC, datetime, time, timedelta
from pathlib import Path
from typing import Any

import sqlalchemy
from apscheduler.schedulers.base import BaseScheduler
from apscheduler.triggers.cron.expressions import (
    LastDayOfMonthExpression,
    WeekdayPositionExpression,
)
from apscheduler.util import ref_to_obj

from onbeat._convert.entries import Call, Conversion, Entry, Reference, zone_of
from onbeat._convert.expressions import number_field, weekday_field
from onbeat._core.errors import ConfigError
from onbeat.triggers import At, CalendarEvery, Cron, CronPattern, Every, Trigger
from onbeat.triggers.cron.fields import YEAR
from onbeat.triggers.inputs import read_zone

_FIELDS = (
    *("id", "name", "trigger", "args", "kwargs", "executor"),
    *("coalesce", "misfire_grace_time", "max_instances", "next_run_time"),
)
_RANDOM_ID = re.compile("[0-9a-f]{32}")
# APScheduler may fire at its end date, and onbeat fires only before `end`.
_PAST_THE_END = timedelta(milliseconds=1)


@contextmanager
def starting_ignored() -> Iterator[list[Any]]:
    """Keep schedulers stopped while their module is imported. Yields those that it would start."""
    started: list[Any] = []

    def ignore(scheduler: Any, *args: Any, **kwargs: Any) -> None:
        started.append(scheduler)
        # A stopped scheduler refuses the shutdown that its module asks for, often at exit.
        scheduler.shutdown = lambda *args, **kwargs: None

    original, BaseScheduler.start = BaseScheduler.start, ignore
    try:
        yield started
    finally:
        BaseScheduler.start = original


def read_apscheduler(scheduler: Any, module: str, now: datetime, *, starts: bool) -> Conversion:
    """Convert the jobs of `scheduler`. `starts` says that importing its `module` starts it."""
    conversion = Conversion("APScheduler", now)
    if starts or scheduler.running:
        conversion.warnings.append(
            f"APScheduler starts when {module} is loaded; remove that call, or jobs will run twice"
        )
    jobs: dict[tuple[str, str], dict[str, Any]] = {}
    for alias, store in scheduler._jobstores.items():
        with conversion.reading(f"the job store {alias!r}"):
            for key, stored in _stored_jobs(store, conversion.warnings):
                with conversion.reading(repr(key)):
                    # APScheduler unpickles the same bytes whenever it starts.
                    state = stored if isinstance(stored, dict) else pickle.loads(stored)
                    jobs[alias, key] = state
    # A job with no id gets a new one at each start, so the store may hold it under another.
    unnamed = [_work_of(state) for (_, key), state in jobs.items() if _RANDOM_ID.fullmatch(key)]
    for job, alias, replaces in scheduler._pending_jobs:
        state = scheduler._job_defaults | _state_of(job)
        if _RANDOM_ID.fullmatch(job.id) and _work_of(state) in unnamed:
            unnamed.remove(_work_of(state))
            conversion.warnings.append(
                f"the code adds {job.name!r} with no id, and the store has a job with the same "
                "call and schedule; only the stored one was converted"
            )
        elif replaces or (alias, job.id) not in jobs:
            jobs[alias, job.id] = state
    for state in jobs.values():
        name = state["name"] if _RANDOM_ID.fullmatch(state["id"]) else state["id"]
        with conversion.reading(repr(name)):
            conversion.add(_entry(name, state, scheduler, module, now))
    return conversion


def _is_a(value: object, class_name: str) -> bool:
    # By name, because importing a store's class needs that store's driver.
    return any(each.__name__ == class_name for each in type(value).__mro__)


def _stored_jobs(store: Any, warnings: list[str]) -> list[tuple[str, Any]]:
    """Each job's id, with its state or the pickle of that."""
    if _is_a(store, "MemoryJobStore"):
        return [(job.id, _state_of(job)) for job in store.get_all_jobs()]
    if _is_a(store, "RedisJobStore"):
        pickles = store.redis.hgetall(store.jobs_key)
        return sorted((key.decode(), state) for key, state in pickles.items())
    if not _is_a(store, "SQLAlchemyJobStore"):
        raise ConfigError(
            f"a {type(store).__name__} cannot be read without the risk of changing it; "
            "copy its jobs to an SQLAlchemyJobStore first"
        )
    table, url = store.jobs_t, store.engine.url
    is_file = url.get_backend_name() == "sqlite" and "uri" not in url.query
    if is_file and url.database not in (None, "", ":memory:") and not Path(url.database).exists():
        # Connecting would create it.
        warnings.append(f"there is no file {Path(url.database).absolute()}, so no stored jobs")
        return []
    with store.engine.connect() as connection:
        connection.detach()  # So that it is closed, and does not stay in the pool.
        if not sqlalchemy.inspect(connection).has_table(table.name, table.schema):
            warnings.append(f"a job store's database has no table {table.name!r}, so no jobs")
            return []
        query = sqlalchemy.select(table.c.id, table.c.job_state).order_by(table.c.id)
        return [(key, state) for key, state in connection.execute(query)]


def _state_of(job: Any) -> dict[str, Any]:
    state = {name: getattr(job, name) for name in _FIELDS if hasattr(job, name)}
    return state | {"func": job.func_ref, "callable": job.func}


def _work_of(state: dict[str, Any]) -> tuple[Any, ...]:
    """What a job calls, and on which schedule. The text of a trigger leaves out its start."""
    trigger = state["trigger"]
    zone = str(getattr(trigger, "timezone", ""))
    return state["func"], tuple(state["args"]), state["kwargs"], str(trigger), zone


def _entry(name: str, state: dict[str, Any], scheduler: Any, module: str, now: datetime) -> Entry:
    trigger = deepcopy(state["trigger"])
    jitter = _remove_jitter(trigger)
    due = state.get("next_run_time")
    # A stored time has its jitter in it. Only an interval counts on from there.
    upcoming = None if jitter and not _is_a(trigger, "IntervalTrigger") else due
    triggers = _triggers(trigger, upcoming)
    if upcoming and upcoming > now and not any(_fires_at(each, upcoming) for each in triggers):
        triggers.append(At(upcoming))
    entry = Entry(name, triggers, _call(state, module), _times(trigger, upcoming, now))
    if due and due <= now and not _is_a(trigger, "DateTrigger"):
        entry.differences.append(
            f"the run that was due at {due.isoformat(' ', 'seconds')} is left out, "
            "and a node's start causes none; if it is needed, use run-now"
        )
    if (grace := state["misfire_grace_time"]) is not None:
        entry.options |= {"missed": "skip", "grace": grace}
        if not state["coalesce"]:
            entry.differences.append("of several late windows within grace, only the newest runs")
    elif not state["coalesce"]:
        entry.options["missed"] = "all"
    if state["max_instances"] > 1:
        entry.options |= {"overlap": "allow", "concurrency": state["max_instances"]}
    if _is_a(scheduler._executors.get(state["executor"]), "ProcessPoolExecutor"):
        entry.options["isolate"] = True
    if jitter:
        entry.options["jitter"] = jitter
        entry.differences.append("its jitter is the same for every run, and was not compared")
    if "next_run_time" in state and state["next_run_time"] is None:
        entry.off = "It was paused"
    return entry


def _fires_at(trigger: Trigger, instant: datetime) -> bool:
    instant = instant.astimezone(UTC)
    firing = trigger.next_after(instant - 2 * _PAST_THE_END)
    return firing is not None and firing <= instant + _PAST_THE_END


def _call(state: dict[str, Any], own_module: str) -> Call:
    module, _, path = (state["func"] or "").partition(":")
    # A job that a script stored names the script so.
    module = own_module if module == "__main__" else module
    if Reference(module, path).is_valid:
        function = ref_to_obj(f"{module}:{path}")
        # A decorator such as `scheduled_job` may be below others, which then own the name.
        for candidate, suffix in (
            (function, ""),
            (getattr(function, "__wrapped__", 0), ".__wrapped__"),
        ):
            if candidate == state.get("callable", function):
                reference, is_async = (
                    Reference(module, path + suffix),
                    inspect.iscoroutinefunction(candidate),
                )
                return Call(reference, tuple(state["args"]), state["kwargs"], is_async=is_async)
    raise ConfigError(
        "its function cannot be imported by name, as a lambda or an object's method cannot; "
        "declare this job yourself"
    )


def _remove_jitter(trigger: Any) -> float:
    """Take the jitter out of a trigger and its parts, and return the largest."""
    own = getattr(trigger, "jitter", None) or 0
    if own:
        trigger.jitter = None
    return max([own, *map(_remove_jitter, getattr(trigger, "triggers", ()))])


def _times(trigger: Any, upcoming: datetime | None, now: datetime) -> Iterator[datetime]:
    if upcoming is None or (upcoming <= now and not _is_a(trigger, "IntervalTrigger")):
        upcoming = trigger.get_next_fire_time(None, now)
    elif upcoming <= now:
        # Skips the runs that are overdue, which may be millions.
        upcoming = (
            upcoming.astimezone(UTC) + (now - upcoming) // trigger.interval * trigger.interval
        )
    while upcoming:
        if upcoming > now:
            yield upcoming
        upcoming = trigger.get_next_fire_time(upcoming, upcoming)


def _triggers(trigger: Any, upcoming: datetime | None = None) -> list[Trigger]:
    kind = type(trigger).__name__
    if kind == "OrTrigger":
        return [each for part in trigger.triggers for each in _triggers(part)]
    if kind == "DateTrigger":
        return [At(upcoming or trigger.run_date)]
    if kind == "IntervalTrigger":
        first, end = upcoming or trigger.start_date, _end(trigger)
        return [] if end and first >= end else [Every(trigger.interval, start=first, end=end)]
    if kind == "CronTrigger":
        return _crons(trigger)
    if kind == "CalendarIntervalTrigger":
        zone = read_zone(zone_of(trigger.timezone))
        step = {unit: getattr(trigger, unit) for unit in ("years", "months", "weeks", "days")}
        start = datetime.combine(trigger.start_date, trigger._time, zone)
        end = trigger.end_date and datetime.combine(trigger.end_date, time.max, zone)
        return [CalendarEvery(**step, start=start, end=end, timezone=zone)]
    remedy = "keep one part, and exclude the time outside the others"
    raise ConfigError(
        f"onbeat has no trigger for its {kind}; "
        + (remedy if kind == "AndTrigger" else "declare this job yourself")
    )


def _end(trigger: Any) -> datetime | None:
    return trigger.end_date.astimezone(UTC) + _PAST_THE_END if trigger.end_date else None


def _crons(trigger: Any) -> list[Trigger]:
    """APScheduler requires every field to match, and its weekday 0 is Monday."""
    fields = {field.name: field.expressions for field in trigger.fields}
    if len(_values(fields["week"], 1, 53)) < 53:
        raise ConfigError(
            "onbeat's cron has no week of the year; "
            "use CalendarEvery(weeks=...), or check the week in the function"
        )

    def spelled(name: str, low: int, high: int) -> str:
        return number_field(_values(fields[name], low, high), low, high)

    second, month, year = (
        spelled("second", 0, 59),
        spelled("month", 1, 12),
        spelled("year", YEAR.low, YEAR.high),
    )
    settings = {
        "timezone": zone_of(trigger.timezone),
        "start": trigger.start_date,
        "end": _end(trigger),
    }
    weekdays = {(day + 1) % 7 for day in _values(fields["day_of_week"], 0, 6)}
    crons: list[Trigger] = []
    for day, weekday in _day_fields(fields["day"], weekdays):
        five = f"{spelled('minute', 0, 59)} {spelled('hour', 0, 23)} {day} {month} {weekday}"
        both_days = "*" not in (day, weekday)
        if year != "*" and not both_days:
            crons.append(Cron(f"{second} {five} {year}", "quartz", **settings))
        elif both_days or second != "0":
            limits = {} if year == "*" else _years_as_limits(trigger, fields["year"])
            crons.append(Cron(f"{second} {five}", "spring", **(settings | limits)))
        else:
            crons.append(Cron(five, **settings))
    return crons


def _years_as_limits(trigger: Any, expressions: list[Any]) -> dict[str, Any]:
    """Only the Quartz dialect has a year, and it cannot require both day fields."""
    years, zone = _values(expressions, YEAR.low, YEAR.high), read_zone(zone_of(trigger.timezone))
    start, end = (datetime(year, 1, 1, tzinfo=zone) for year in (min(years), max(years) + 1))
    limits: dict[str, Any] = {
        "start": max(start, trigger.start_date or start),
        "end": min(end, _end(trigger) or end),
    }
    if len(years) < end.year - start.year:
        limits["exclude"] = ~CronPattern(f"* * * * * ? {number_field(years, YEAR.low, YEAR.high)}")
    return limits


def _day_fields(expressions: list[Any], weekdays: set[int]) -> Iterator[tuple[str, str]]:
    """Pairs of day of month and day of week. "2nd fri" moves from the first to the second."""
    positions = [each for each in expressions if isinstance(each, WeekdayPositionExpression)]
    last = [each for each in expressions if isinstance(each, LastDayOfMonthExpression)]
    numbers = _values([e for e in expressions if not any(e is o for o in positions + last)], 1, 31)
    days = ([number_field(numbers, 1, 31)] if numbers else []) + ["L"] * bool(last)
    if days:
        yield ",".join(days), weekday_field(weekdays)
    for each in positions:
        if (weekday := (each.weekday + 1) % 7) in weekdays:
            nth = "L" if each.option_num == 5 else f"#{each.option_num + 1}"
            yield "*", weekday_field([weekday]) + nth


def _values(expressions: list[Any], low: int, high: int) -> set[int]:
    values: set[int] = set()
    for each in expressions:
        first, last = getattr(each, "first", low), getattr(each, "last", None)
        values.update(range(first, (high if last is None else min(last, high)) + 1, each.step or 1))
    return values
