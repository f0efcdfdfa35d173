"""`onbeat next` and `check`, which need no store."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import UTC, datetime
from itertools import islice
from typing import Annotated

import typer
from msgspec import Struct

from onbeat.cli.errors import tell
from onbeat.cli.inputs import read_instant
from onbeat.cli.options import AsJson, Namespace, Store, Target
from onbeat.cli.output import TASK, dated, timestamp, weekday, write, write_json
from onbeat.cli.tables import Row, write_table
from onbeat.cli.targets import load_scheduler, no_jobs_warning
from onbeat.model.clock import Clock
from onbeat.model.definitions import Definition, decode
from onbeat.model.errors import ConfigError
from onbeat.model.instants import from_epoch
from onbeat.model.options import checked_count
from onbeat.triggers import Cron
from onbeat.triggers.schedule import schedule_from_data
from onbeat.triggers.zones import read_zone

_STDOUT, _STDERR = 1, 2


class Firing(Struct):
    at: datetime
    weekday: str
    timezone: str
    dialect: str


class CheckedJob(Struct):
    name: str
    schedule: str
    timezone: str
    next: datetime | None


def next_(
    words: Annotated[
        list[str], typer.Argument(metavar="EXPRESSION", help='In quotes: "0 8 * * MON-FRI".')
    ],
    timezone: Annotated[
        str, typer.Option(metavar="ZONE", help="An IANA name, such as Europe/Berlin.")
    ] = "UTC",
    dialect: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="unix, spring or quartz. Detected if left out."),
    ] = None,
    count: Annotated[int, typer.Option(metavar="N", help="How many times to show.")] = 5,
    after: Annotated[
        str | None,
        typer.Option(metavar="INSTANT", help="Start here, not now: 2030-01-31T08:00+01:00."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show when a cron expression fires."""
    zone = read_zone(timezone)
    cron = Cron(_expression(words), dialect and dialect.lower(), zone)
    now = datetime.now(UTC).replace(microsecond=0)
    start = now if after is None else read_instant(after, "--after", zone)
    times = list(islice(_firings(cron, start), checked_count(count, "--count", most=100_000)))
    if as_json:
        write_json([Firing(at, weekday(at), zone.key, cron.dialect) for at in times])
    elif times:
        lines = [f"{weekday(at):<9}  {timestamp(at)}\n" for at in times]
        write(f"Read as {cron.dialect} cron, in {zone.key}:\n{''.join(lines)}")
    if times and len(times) < count:
        tell("it never fires after that")
    elif not times:
        last = cron.previous_before(start)
        why = f" again; it last fired on {dated(last)}" if last else "; check its day and month"
        tell(f"{cron.expression!r}, read as {cron.dialect} cron, never fires{why}")


def _expression(words: list[str]) -> str:
    # Without quotes, the shell has put this folder's file names in place of each star.
    if len(words) > 1 and any(map(os.path.lexists, words)):
        raise ConfigError(
            "the shell replaced the expression's * with file names; "
            'put it in quotes: onbeat next "0 8 * * MON-FRI"'
        )
    return " ".join(words)


def _firings(cron: Cron, after: datetime) -> Iterator[datetime]:
    while following := cron.next_after(after):
        yield following
        after = following


def check(
    target: Target, store: Store = None, namespace: Namespace = None, as_json: AsJson = False
) -> None:
    """Validate an application, and show each job with its next run."""
    sys.dont_write_bytecode = True
    with _prints_diverted():
        scheduler = load_scheduler(target, store, namespace)
    now, manifest = Clock().wall(), scheduler._registry.roster().manifest
    jobs = [_checked(name, manifest[name], now) for name in sorted(manifest)]
    if not jobs:
        tell(no_jobs_warning(target))
    if as_json:
        write_json(jobs)
    elif jobs:
        write_table([_row(job) for job in jobs])


def _checked(name: str, definition: str, now: int) -> CheckedJob:
    if not (data := decode(definition, Definition).schedule):
        return CheckedJob(name, TASK, "UTC", None)
    schedule = schedule_from_data(data)
    following = schedule.next_after(now)
    due = None if following is None else from_epoch(following, schedule.zone)
    return CheckedJob(name, schedule.text, schedule.timezone, due)


def _row(job: CheckedJob) -> Row:
    return Row(
        {
            "NAME": job.name,
            "SCHEDULE": job.schedule,
            "TIMEZONE": None if job.schedule == TASK else job.timezone,
            "NEXT": dated(job.next),
        }
    )


@contextmanager
def _prints_diverted() -> Iterator[None]:
    """Send to stderr what the application prints: itself, through a child process, or at exit."""
    original = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, _STDOUT)
        os.close(original)
        # Registered after the application's own hooks, so it runs before them.
        atexit.register(os.dup2, _STDERR, _STDOUT)
