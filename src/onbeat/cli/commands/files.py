"""The commands that read definitions of jobs.

`import`, `export` and `remove` manage the jobs that are defined in the store. `next` and `check`
preview a cron expression or a target, and need no store.
"""

import atexit
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer
from msgspec import Struct

from onbeat._core.definitions import Controls, StoredDefinition, encode
from onbeat._core.errors import ConfigError, pluralize
from onbeat._core.records import Job
from onbeat._core.time import Clock
from onbeat._core.validation import checked_count, checked_name
from onbeat._jobfiles import ParsedFile, read_crontab, read_toml
from onbeat.admin import Admin, DifferenceRecord, ImportRecord, JobRecord, views
from onbeat.admin.importing import ImportSource, import_sources
from onbeat.cli import options
from onbeat.cli.commands.jobs import try_list_jobs
from onbeat.cli.errors import BAD_USAGE, notice
from onbeat.cli.options import (
    ByFlag,
    DialectFlag,
    JsonFlag,
    NamespaceFlag,
    StoreFlag,
    existing_admin,
    missing_file_message,
    read_expression,
    read_instant,
)
from onbeat.cli.output import (
    Row,
    printable,
    timestamp,
    weekday,
    with_weekday,
    write,
    write_json,
    write_table,
)
from onbeat.cli.rows import local_next, schedule_cells
from onbeat.cli.targets import FileTarget, choose_target, load_scheduler, no_jobs_warning
from onbeat.triggers import Cron
from onbeat.triggers.inputs import read_zone

_MAX_NOTICES = 100
_STDOUT, _STDERR = 1, 2


class FiringTime(Struct):
    """One item of `onbeat next --json`."""

    at: datetime
    weekday: str
    timezone: str
    dialect: str


class CheckedJob(Struct, omit_defaults=True):
    """One item of `onbeat check --json`."""

    name: str
    schedule: str
    timezone: str
    next: datetime | None
    in_words: str
    after: str | list[str] | None
    aliases: list[str]
    command: str | None = None


def import_(
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE]...", help="Jobs files.", show_default=False),
    ] = None,
    crontab: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="A crontab. Repeatable.")
    ] = None,
    system: Annotated[
        bool, typer.Option("--system", help="The crontabs have a user column.")
    ] = False,
    any_user: Annotated[
        bool, typer.Option("--any-user", help="Drop that column: run as each node's own user.")
    ] = False,
    timezone: Annotated[
        str | None,
        typer.Option(
            metavar="ZONE", help="For jobs whose file names no zone. A crontab needs one."
        ),
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="What the store knows the files by; else their paths."),
    ] = None,
    prune: Annotated[bool, typer.Option("--prune", help="Remove all other stored jobs.")] = False,
    partial: Annotated[
        bool, typer.Option("--partial", help="Import the jobs that have no mistake.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the differences, and change nothing.")
    ] = False,
    by: ByFlag = None,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
) -> None:
    """Define jobs in the store, from jobs files or crontabs.

    An import replaces the jobs that came from the same file before. They run on
    nodes that were started with --allow-commands or --allow-http.

    The import is atomic. Unless you give --partial, one mistake keeps everything
    out, with status 2. Once it has returned, no run starts under an old
    definition, except one that a node had already claimed. Runs in progress go
    on, and an edited job keeps its pauses and overrides. A file's node settings
    are not imported. A jobs file that names no zone is in UTC, whatever the
    nodes' zone.

    A removed job is retired, with its history and pending runs. To rename a job,
    give its old name in aliases. A job that takes a retired job's name starts
    without its pause, overrides and disabled shards. If the old one was stored
    with another definition, its pending runs are cancelled. If a node declares a
    job of the same name in code or a file, the stored job waits until that
    declaration has lapsed.

    Give --source if one path stands for several files, as /etc/crontab does on
    several hosts, or if a pipe is to replace jobs. A job that two files name
    belongs to the one that was imported last. An empty file is refused if it
    would remove jobs; to remove them all, leave a comment in it. With --partial,
    a file that has mistakes removes a job only if a new one has its command.
    """
    if not files and not crontab:
        raise ConfigError("give a jobs file, or --crontab FILE")
    if (system and not crontab) or (any_user and not system):
        raise ConfigError("--system goes with --crontab FILE, and --any-user with --system")
    readings = [read_toml(path, timezone=timezone) for path in files or []]
    readings += [_read_crontab(path, timezone, system, any_user) for path in crontab or []]
    sources = [
        ImportSource(each, _file_identity(each.source))
        if source is None
        else ImportSource.named(each, source)
        for each in readings
    ]
    admin = Admin(store, namespace=namespace)
    if dry_run and missing_file_message(admin._context.handle):
        # A preview must leave no empty database behind.
        admin = Admin("memory://dry-run")
    if by is not None:
        admin = admin.acting_as(checked_name(by, "--by"))
    with admin:
        record = import_sources(
            admin._context, sources, prune=prune, partial=partial, dry_run=dry_run
        )
        _write_import(record)
        if dry_run and record.mistakes and not partial:
            notice(f"nothing would be imported, for {pluralize(len(record.mistakes), 'mistake')}")
            raise typer.Exit(BAD_USAGE)
        write(f"{'Would import' if dry_run else 'Imported'}: {record.summary}.\n")
        if not dry_run:
            _warn_if_no_node_allows(admin, record)


def export(store: StoreFlag = None, namespace: NamespaceFlag = None) -> None:
    """Print the stored jobs as a jobs file.

    Importing the output changes no job. Jobs that nodes declare in code or a file
    are left out.
    """
    with existing_admin(store, namespace) as admin:
        text = admin.export_jobs()
    # TOML is UTF-8 in any locale.
    typer.echo(text.encode(), nl=False)


def remove(
    jobs: Annotated[list[str], typer.Argument(metavar="JOB...", help="Stored jobs' names.")],
    by: ByFlag = None,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
) -> None:
    """Take imported jobs out of the store, which retires them at once.

    Runs in progress go on, and the history stays.
    """
    with existing_admin(store, namespace, by) as admin:
        admin.remove_jobs(*jobs)
    write(printable(f"Removed {', '.join(map(repr, jobs))}.") + "\n")


def _file_identity(path: str) -> str | None:
    """Return what the store knows a file by, or None for a pipe, whose content may be anything."""
    # Links are not followed, so that current/jobs.toml is the same file after a deploy.
    absolute = os.path.abspath(path)  # noqa: PTH100
    if not Path(path).is_file() or absolute.startswith(("/dev/stdin", "/dev/fd/", "/proc/")):
        return None
    return os.fsencode(absolute).decode(errors="backslashreplace")


def _read_crontab(path: str, timezone: str | None, system: bool, any_user: bool) -> ParsedFile:
    reading = read_crontab(path, system=system, timezone=timezone)
    reading.refuse_unknown_zone(
        "add --timezone with the zone of the host that it comes from, such as "
        "--timezone Europe/Berlin or --timezone UTC"
    )
    if any_user:
        for table in reading.tables.values():
            table.pop("user", None)
    return reading


def _write_import(record: ImportRecord) -> None:
    if rows := [_difference_row(job) for job in record.jobs if job.change != "unchanged"]:
        write_table(rows, remarks="COMMAND")
    for lines in (record.warnings, record.mistakes):
        for line in lines[:_MAX_NOTICES]:
            notice(line)
        if len(lines) > _MAX_NOTICES:
            notice(f"and {len(lines) - _MAX_NOTICES:,} more")
    if record.others:
        notice(
            f"the store keeps {pluralize(len(record.others), 'other job')}, such as "
            f"{record.others[0]!r}; --prune removes those that are not imported"
        )


def _difference_row(job: DifferenceRecord) -> Row:
    cells = {
        "CHANGE": job.change,
        "NAME": job.name,
        "SCHEDULE": job.schedule,
        "TIMEZONE": job.timezone,
        "NEXT": with_weekday(job.next and job.next.astimezone(read_zone(job.timezone))),
    }
    keys = job.keys.items() if job.change == "changed" else ()
    lines = (f"{key}: {old or 'unset'} -> {new or 'unset'}" for key, (old, new) in keys)
    return Row(cells, job.command, "\n".join(lines))


def _warn_if_no_node_allows(admin: Admin, record: ImportRecord) -> None:
    # No node has had the time to take a new job on, so only the lack of any such node is news.
    if all(job.change == "removed" for job in record.jobs):
        return
    jobs = try_list_jobs(admin)
    if jobs and not any(job.stored and job.nodes for job in jobs):
        notice("stored jobs run on nodes with --allow-commands or --allow-http; see `onbeat jobs`")


def next_(
    words: Annotated[
        list[str], typer.Argument(metavar="EXPRESSION", help='In quotes: "0 8 * * MON-FRI".')
    ],
    timezone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="An IANA name. The default is UTC.")
    ] = None,
    dialect: DialectFlag = None,
    count: Annotated[int, typer.Option(metavar="N", help="How many times to show.")] = 5,
    after: Annotated[
        str | None,
        typer.Option(metavar="INSTANT", help="Start here, not now: 2030-01-31T08:00+01:00."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show when a cron expression fires.

    Quote the expression, or the shell replaces its stars with file names. One that never fires
    gives a message and status 0. With --json, each entry has at, weekday, timezone and dialect.
    """
    cron = Cron(read_expression(words, "onbeat next"), dialect and dialect.lower(), timezone)
    zone = read_zone(cron.timezone or "UTC")
    now = datetime.now(UTC).replace(microsecond=0)
    start = now if after is None else read_instant(after, "--after", zone)
    times = list(islice(_firings(cron, start), checked_count(count, "--count", most=100_000)))
    if as_json:
        write_json([FiringTime(at, weekday(at), zone.key, cron.dialect) for at in times])
    elif times:
        lines = [f"{weekday(at):<9}  {timestamp(at)}\n" for at in times]
        write(f"Read as {cron.dialect} cron, in {zone.key}:\n{''.join(lines)}")
    if times and len(times) < count:
        notice("it never fires after that")
    elif not times:
        last = cron.previous_before(start)
        why = (
            f" again; it last fired on {with_weekday(last)}"
            if last
            else "; check its day and month"
        )
        notice(f"{cron.expression!r}, read as {cron.dialect} cron, never fires{why}")


def _firings(cron: Cron, after: datetime) -> Iterator[datetime]:
    while following := cron.next_after(after):
        yield following
        after = following


def check(
    target: options.TargetArgument = None,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
    as_json: JsonFlag = False,
    crontab: options.CrontabFlag = None,
    system: options.SystemFlag = False,
    any_user: options.AnyUserFlag = False,
    timezone: options.TimezoneFlag = None,
    factory: options.FactoryFlag = False,
) -> None:
    """Validate an application, a jobs file or a crontab, and show each job with its next run.

    It opens no store, so the next run is that of a first deploy, with no pause or override. It
    warns, with status 0, of a schedule that never fires again and of an `after` that names no job.
    Whatever the application prints goes to stderr.

    With --json, each entry has name, schedule, timezone, next, in_words, after and aliases. A
    command or HTTP job also has command.
    """
    settings = options.node_settings(timezone=timezone)
    chosen = choose_target(target, crontab, system, any_user, settings, factory)
    if isinstance(chosen, FileTarget):
        contents = chosen.read(lambda warning: notice(f"warning: {warning}"), to_run=False)
        scheduler = contents.scheduler(store, namespace)
    else:
        sys.dont_write_bytecode = True
        with stdout_to_stderr():
            scheduler = load_scheduler(chosen, store, namespace, factory=factory)
    scheduler._registry.check()
    local_jobs = scheduler._registry.local_jobs()
    now = Clock().wall()
    jobs = [
        _as_first_deployed(name, local_jobs.manifest[name], now) for name in sorted(local_jobs.jobs)
    ]
    if not jobs and isinstance(chosen, str):
        notice(no_jobs_warning(chosen))
    problems = [f"job {job.name!r}: {problem}" for job in jobs for problem in job.problems]
    for warning in [*scheduler._registry.unknown_names(), *problems]:
        notice(f"warning: {warning}")
    if as_json:
        write_json([_checked_job(job, local_jobs.definitions[job.name].command) for job in jobs])
    elif jobs:
        rows = [Row({"NAME": job.name, **schedule_cells(job)}, job.in_words) for job in jobs]
        write_table(rows, remarks="IN WORDS", droppable=["TIMEZONE"])


def _as_first_deployed(name: str, definition: str, now: int) -> JobRecord:
    """Return what `onbeat jobs` would show if one node declared the job now, in an empty store."""
    job = Job(name, encode(StoredDefinition(definition, ())), version=now, cursor=now, wake_at=now)
    return views.job_record(job, Counter([definition]), False, Controls(), now)


def _checked_job(job: JobRecord, command: str | None) -> CheckedJob:
    return CheckedJob(
        job.name,
        job.schedule,
        job.timezone,
        local_next(job),
        job.in_words,
        job.after or job.upstreams or None,
        job.aliases,
        command,
    )


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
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
