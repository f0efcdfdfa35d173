"""`onbeat convert`, which prints another scheduler's entries as onbeat declarations."""

import os
import sys
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from onbeat._convert.entries import COMPARED, Conversion, Reference
from onbeat._convert.source import module_text
from onbeat._core.errors import ConfigError, pluralize
from onbeat.cli.commands.files import stdout_to_stderr
from onbeat.cli.errors import describe, notice
from onbeat.cli.targets import load_object


def convert(
    celery: Annotated[
        str | None,
        typer.Option(metavar="MODULE:NAME", help="A Celery application, for its beat_schedule."),
    ] = None,
    django_celery_beat: Annotated[
        bool, typer.Option("--django-celery-beat", help="The tables of this Django project.")
    ] = False,
    apscheduler: Annotated[
        str | None,
        typer.Option(metavar="MODULE:NAME", help="An APScheduler 3 scheduler, with its stores."),
    ] = None,
) -> None:
    """Print the schedules of Celery beat or APScheduler as a module of onbeat jobs.

    It compares each schedule's next times with the original's, and changes
    nothing. The status is 1 if something could not be converted.

    It imports the application, so whatever that does on import still happens,
    except APScheduler's start(). If an app factory adds the schedules, name a
    small module that calls it.

    From Celery it reads beat_schedule, what add_periodic_task adds, and
    celery.backend_cleanup if the result backend needs it. From django-celery-beat
    it reads the tables; add --celery if the project does not create its Celery
    application as it starts. From APScheduler it reads the jobs that the module
    adds, and those in its SQLAlchemy and Redis job stores.

    Zones, arguments, start and end dates and options are kept. A disabled entry
    becomes a job with no trigger, and its schedule is in a comment. An
    APScheduler interval with no start_date starts one interval after the
    conversion. In a Django project that has onbeat among its apps, the jobs are
    declared on the project's scheduler; move them into an app's jobs.py.

    The usual differences are on nights when the clocks change. A frequent
    schedule's 100 compared times may end before such a night.

    It does not convert solar and custom schedules, APScheduler's AndTrigger, week
    field and other job stores, a function that cannot be imported by name, or an
    argument that is not plain data, a date, a Decimal, a UUID or a path.
    """
    if bool(celery or django_celery_beat) == bool(apscheduler):
        raise ConfigError(
            "give one of --celery proj.celery:app, --django-celery-beat "
            "and --apscheduler proj.jobs:scheduler"
        )
    sys.dont_write_bytecode = True
    with stdout_to_stderr():
        try:
            if apscheduler:
                conversion = _from_apscheduler(apscheduler)
            else:
                conversion = _from_celery(celery, django_celery_beat)
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(f"reading the schedules raised {describe(error)}") from None
    if not (conversion.entries or conversion.failures):
        conversion.failures.append(
            "no schedule was found; if a function such as an app factory adds them, "
            "name a module that calls it. Check the settings and the database, too"
        )
    # Python source is UTF-8 in any locale.
    typer.echo(module_text(conversion, in_django=_in_django()).encode(), nl=False)
    _report(conversion)
    if conversion.failures:
        raise typer.Exit(1)


def _from_apscheduler(target: str) -> Conversion:
    _require("apscheduler", "APScheduler 3")
    from apscheduler.schedulers.base import BaseScheduler

    from onbeat._convert.from_apscheduler import read_apscheduler, starting_ignored

    with starting_ignored() as started:
        _set_up_django()
        scheduler, module, _ = load_object(target, BaseScheduler)
        now = datetime.now(UTC)
        conversion = read_apscheduler(scheduler, module, now, starts=scheduler in started)
    conversion.needs_django = _django_is_ready() and not _in_django()
    return conversion


def _from_celery(target: str | None, tables: bool) -> Conversion:
    _require("celery", "Celery")
    from celery import Celery

    from onbeat._convert.from_celery import read_celery

    if target:
        # First, because such a module usually names Django's settings.
        app, module, name = load_object(target, Celery)
        reference = Reference(module, name)
        if not reference.is_valid:
            raise ConfigError(f"an import statement cannot name the module {module!r}; rename it")
    has_django = _set_up_django()
    if not tables:
        return read_celery(app, reference, datetime.now(UTC), in_django=_in_django())
    if not has_django:
        raise ConfigError(
            "--django-celery-beat needs the project's settings; "
            "run `manage.py onbeat convert`, or set DJANGO_SETTINGS_MODULE"
        )
    from onbeat._convert.from_django_celery_beat import project_celery, read_tables

    if not target:
        app, reference = project_celery()
    return read_tables(app, reference, datetime.now(UTC), in_django=_in_django())


def _require(module: str, name: str) -> None:
    if not find_spec(module):
        raise ConfigError(f"{name} is not installed; run this in the application's environment")


def _django_is_ready() -> bool:
    return "django.apps" in sys.modules and sys.modules["django.apps"].apps.ready


def _set_up_django() -> bool:
    """Set up the Django project, if there is one, and return whether there is."""
    if os.environ.get("DJANGO_SETTINGS_MODULE") and not _django_is_ready():
        import django

        sys.path.insert(0, str(Path.cwd()))
        django.setup()
    return _django_is_ready()


def _in_django() -> bool:
    """Whether this is a Django project that has onbeat among its apps."""
    name = "onbeat.integrations.django"
    return _django_is_ready() and sys.modules["django.apps"].apps.is_installed(name)


def _report(conversion: Conversion) -> None:
    entries = conversion.entries
    for warning in conversion.warnings:
        notice(f"warning: {warning}")
    for entry in entries:
        for difference in entry.differences:
            notice(f"{entry.name!r} differs: {difference}")
    for failure in conversion.failures:
        notice(f"not converted: {failure}")
    notice(
        f"converted {pluralize(len(entries), 'schedule')}, and compared the next {COMPARED} times "
        f"of each with {conversion.library}'s: "
        f"{sum(bool(entry.differences) for entry in entries)} with differences, "
        f"{sum(bool(entry.off) for entry in entries)} switched off, "
        f"{len(conversion.failures)} not converted"
    )
