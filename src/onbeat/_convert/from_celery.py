"""Reads a Celery application's `beat_schedule`. Each job sends the task that beat would send."""

from collections.abc import Iterator
from copy import copy
from datetime import UTC, datetime, timedelta
from itertools import chain
from typing import Any

from celery import schedules
from celery.app.backends import by_url

from onbeat._convert.entries import Call, Conversion, Entry, Reference, zone_of
from onbeat._convert.expressions import number_field, weekday_field
from onbeat._core.errors import ConfigError
from onbeat.triggers import Cron, Every

_DEFAULT_SCHEDULER = "celery.beat:PersistentScheduler"
# Beat looks again after each wait, which matters only when the clocks change meanwhile.
_MOST_WAITS = 10


def read_celery(app: Any, reference: Reference, now: datetime, *, in_django: bool) -> Conversion:
    """Convert the entries of `app`, which the printed module imports as `reference`."""
    conversion = start_conversion(app, reference, now, in_django=in_django)
    if (scheduler := app.conf.beat_scheduler) != _DEFAULT_SCHEDULER:
        conversion.warnings.append(
            f"beat uses {scheduler!r}, and only beat_schedule was read; "
            "for the tables of django-celery-beat, add --django-celery-beat"
        )
    for key, fields in (_built_in_entries(app) | dict(app.conf.beat_schedule)).items():
        name = _job_name(str(key), fields)
        with conversion.reading(repr(name)):
            conversion.add(_entry(app, reference, name, fields, now))
    return conversion


def start_conversion(
    app: Any, reference: Reference, now: datetime, *, in_django: bool
) -> Conversion:
    """Load the application as beat does, which lets its modules add their periodic tasks."""
    app.loader.import_default_modules()
    app.finalize()
    conversion = Conversion("Celery", now)
    # In Django, onbeat imports each app's tasks, and Celery's loader would set Django up again.
    if not in_django:
        conversion.setup = (
            Reference(reference.module, f"{reference.path}.loader.import_default_modules"),
            "Import the tasks, as beat does, so that their own queues and options apply.",
        )
    return conversion


def sending(app: Reference, task: str, args: Any, kwargs: Any, options: dict[str, Any]) -> Call:
    """The call that sends a task. Unlike `send_task`, a signature uses the task's own options."""
    given = {"args": list(args or ()), "kwargs": dict(kwargs or {}), "options": options}
    function = Reference(app.module, f"{app.path}.signature")
    return Call(
        function, (task,), {key: each for key, each in given.items() if each}, "apply_async"
    )


def cron_of(crontab: Any, **limits: Any) -> Cron:
    """The trigger for a `crontab`, from the values that Celery has parsed."""
    fields = [
        number_field(crontab.minute, 0, 59),
        number_field(crontab.hour, 0, 23),
        number_field(crontab.day_of_month, 1, 31),
        number_field(crontab.month_of_year, 1, 12),
        weekday_field(crontab.day_of_week),
    ]
    return Cron(" ".join(fields), "celery", zone_of(crontab.tz), **limits)


def cron_options(app: Any) -> dict[str, Any]:
    """The job's options for the application's limit on how late a crontab may fire."""
    deadline = app.conf.get("beat_cron_starting_deadline")
    return {} if deadline is None else {"missed": "skip", "grace": max(deadline, 1)}


def celery_times(schedule: Any, last: datetime) -> Iterator[datetime]:
    """When beat would send a task that it last sent at `last`. It sets the schedule's clock."""
    now = last = last.astimezone(UTC)
    schedule.nowfun = lambda: now.astimezone(schedule.tz)
    while True:
        for _ in range(_MOST_WAITS):
            wait = schedule.remaining_estimate(last.astimezone(schedule.tz))
            if wait <= timedelta() and now > last:
                break
            now += wait if wait > timedelta() else timedelta(minutes=1)
        yield now
        last = now


def interval_times(schedule: Any, trigger: Every, now: datetime) -> Iterator[datetime]:
    """Celery counts an interval from the last run, so its times follow on the trigger's first."""
    first = trigger.next_after(now)
    return chain([first], celery_times(schedule, first)) if first else iter(())


def _built_in_entries(app: Any) -> dict[str, Any]:
    """The entry that beat adds by itself, without which old results would pile up."""
    backend = app.backend_cls or app.conf.result_backend
    # Only the backend's class is looked up, since an instance may create tables.
    if (
        not (backend and app.conf.result_expires)
        or by_url(backend, app.loader)[0].supports_autoexpire
    ):
        return {}
    name, daily = "celery.backend_cleanup", schedules.crontab("0", "4")
    return {name: {"task": name, "schedule": daily, "options": {"expires": 12 * 3600}}}


def _job_name(key: str, fields: Any) -> str:
    """`add_periodic_task` names an entry after its call, whose arguments must not reach logs."""
    function, bracket, _ = key.partition("(")
    task = fields.get("task") if isinstance(fields, dict) else None
    is_call = bracket and task in (function, "celery.chain", "celery.chord", "celery.group")
    return function if is_call else key


def _entry(app: Any, reference: Reference, name: str, fields: Any, now: datetime) -> Entry:
    options = dict(fields.get("options") or {})
    call = sending(reference, fields["task"], fields.get("args"), fields.get("kwargs"), options)
    given = fields["schedule"]
    schedule = schedules.maybe_schedule(copy(given), fields.get("relative", False), app)
    if type(schedule) not in (schedules.crontab, schedules.schedule):
        raise ConfigError(
            f"onbeat has no trigger for a {type(schedule).__name__} schedule; "
            "use a task that enqueues its own next run"
        )
    # A copy leaves out a zone that was set on the schedule itself.
    schedule.tz = getattr(given, "__dict__", {}).get("tz", app.timezone)
    if type(schedule) is schedules.crontab:
        trigger = cron_of(schedule)
        entry = Entry(name, [trigger], call, celery_times(schedule, now), cron_options(app))
    else:
        every = Every(schedule.run_every)
        entry = Entry(name, [every], call, interval_times(schedule, every, now))
        entry.differences.append(
            "Celery counts the interval from beat's last run, and onbeat on a fixed grid, "
            "so the first run may come early; give Every a start= to choose it"
        )
    if getattr(given, "nowfun", None):
        entry.differences.append("its nowfun is left out; if that chose a zone, set timezone=")
    return entry
