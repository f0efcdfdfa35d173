"""Reads the tables of django-celery-beat, in a Django project that is set up.

It uses the models alone. The library's scheduler saves rows as it loads them.
"""

import sys
from collections.abc import Callable
from datetime import datetime, timedelta
from itertools import islice, takewhile
from typing import Any

from celery import current_app
from celery.utils.time import maybe_make_aware
from django.apps import apps
from kombu.utils import json

from onbeat._convert.entries import Conversion, Entry, Reference
from onbeat._convert.from_celery import (
    celery_times,
    cron_of,
    cron_options,
    interval_times,
    sending,
    start_conversion,
)
from onbeat._core.errors import ConfigError
from onbeat.triggers import At, Cron, Every

# What the library itself reads the columns with. It also restores dates and decimals.
loads: Callable[[str], Any] = json.loads
_OPTIONS = ("queue", "exchange", "routing_key", "priority")


def project_celery() -> tuple[Any, Reference]:
    """The Celery application that the project has created, and where to import it from."""
    app = current_app._get_current_object()
    for module in sorted(sys.modules, key=lambda name: not name.endswith(".celery")):
        if module.partition(".")[0] not in ("celery", "__main__"):
            for name, value in getattr(sys.modules[module], "__dict__", {}).items():
                if value is app:
                    return app, Reference(module, name)
    raise ConfigError(
        "the project creates no Celery application as it starts; add --celery proj.celery:app"
    )


def read_tables(app: Any, reference: Reference, now: datetime, *, in_django: bool) -> Conversion:
    """Convert every periodic task. Each job sends its task through `app`."""
    if not apps.is_installed("django_celery_beat"):
        raise ConfigError("django_celery_beat is not in INSTALLED_APPS; check the settings module")
    conversion = start_conversion(app, reference, now, in_django=in_django)
    tasks = apps.get_model("django_celery_beat", "PeriodicTask").objects
    rows = list(tasks.select_related("crontab", "interval", "clocked").order_by("name"))
    for row in rows:
        with conversion.reading(repr(row.name)):
            conversion.add(_entry(app, reference, row, now))
    for name in sorted(set(app.conf.beat_schedule) - {row.name for row in rows}):
        conversion.failures.append(
            f"{name!r}: it is in beat_schedule and not yet in the tables; use --celery alone for it"
        )
    return conversion


def _entry(app: Any, reference: Reference, row: Any, now: datetime) -> Entry:
    options = {key: getattr(row, key) for key in _OPTIONS if getattr(row, key) not in (None, "")}
    if row.expires_:
        options["expires"] = row.expires_
    options["headers"] = loads(row.headers or "{}") | {"periodic_task_name": row.name}
    call = sending(reference, row.task, loads(row.args or "[]"), loads(row.kwargs or "{}"), options)
    start, end = _aware(row.start_time), _aware(row.expires)
    job_options = {"description": row.description} if row.description else {}
    trigger: At | Cron | Every
    if row.clocked:
        instant = maybe_make_aware(row.clocked.clocked_time)
        instant = max(instant, start or instant)
        trigger, times = At(instant, end=end), iter([instant] if instant > now else [])
    elif row.crontab:
        schedule = row.crontab.schedule
        schedule.app = app
        trigger = cron_of(schedule, start=start, end=end)
        times = celery_times(schedule, max(now, start - timedelta.resolution) if start else now)
        job_options |= cron_options(app)
    elif row.interval:
        schedule = row.interval.schedule
        schedule.app = app
        first = _first_of_interval(row, schedule.run_every, start)
        if end and first >= end:
            return Entry(row.name, [], call, iter(()), job_options)
        trigger = Every(schedule.run_every, start=first, end=end)
        times = interval_times(schedule, trigger, now)
    else:
        raise ConfigError(
            "onbeat has no trigger for a solar schedule; use a task that enqueues its own next run"
        )
    times = takewhile(lambda time: end is None or time < end, times)
    if row.one_off and (only := trigger.next_after(now)):
        trigger, times = At(only), islice(times, 1)
    entry = Entry(row.name, [trigger], call, times, job_options)
    if not row.enabled or (row.one_off and row.total_run_count):
        entry.off = "It was disabled"
    return entry


def _first_of_interval(row: Any, interval: timedelta, start: datetime | None) -> datetime:
    if start and not row.last_run_at:
        return start
    following: datetime = maybe_make_aware(row.last_run_at or row.date_changed) + interval
    return max(following, start or following)


def _aware(instant: datetime | None) -> datetime | None:
    return maybe_make_aware(instant) if instant else None
