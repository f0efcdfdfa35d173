"""The commands that start, stop and clear up runs.

They are `run-now`, `backfill`, `cancel`, `retry`, `discard` and `enqueue`.
"""

import json
from collections.abc import Callable
from datetime import UTC
from enum import StrEnum, auto
from typing import Annotated

import typer

from onbeat._core.errors import ConfigError, StoreError, pluralize
from onbeat._core.records import LIVE_STATES, Run
from onbeat._core.time import from_epoch, to_millis
from onbeat._core.values import DEFAULT_MAX_PAYLOAD
from onbeat.admin import Admin, JobRecord
from onbeat.cli.commands.jobs import try_find_job, write_outcome
from onbeat.cli.errors import FAILED, notice
from onbeat.cli.logs import logs_as_notices
from onbeat.cli.options import (
    ByFlag,
    JobArgument,
    NamespaceFlag,
    StoreFlag,
    existing_admin,
    read_instant,
    read_json_text,
)
from onbeat.cli.output import timestamp, write

RunIdsArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="RUN_ID...", help="As `onbeat runs` shows them.", show_default=False),
]
FailedJobFlag = Annotated[
    str | None, typer.Option("--job", metavar="NAME", help="All of its failed and lost runs.")
]


class ConflictChoice(StrEnum):
    REPLACE = auto()
    KEEP = auto()


def run_now(
    job: JobArgument, by: ByFlag = None, store: StoreFlag = None, namespace: NamespaceFlag = None
) -> None:
    """Run a job once, even if it is paused, and print the run's id.

    It returns at once. Unless the job allows overlap, the run waits until the job is idle.

    While it waits, it shows in `onbeat jobs`, and not in `onbeat runs`.
    """
    with existing_admin(store, namespace, by) as admin:
        write(f"{admin.run_now(job)}\n")
        record = try_find_job(admin, job)
    _warn_if_no_node(record)
    if record and record.requests:
        notice("it waits its turn, and until then shows in `onbeat jobs`, not in `onbeat runs`")


def backfill(
    job: JobArgument,
    start: Annotated[
        str | None,
        typer.Option("--from", metavar="INSTANT", help="From here on: 2030-01-31T00:00+01:00."),
    ] = None,
    end: Annotated[
        str | None,
        typer.Option("--to", metavar="INSTANT", help="To just before this. Now if left out."),
    ] = None,
    stop: Annotated[
        bool,
        typer.Option("--stop", help="Drop the rest of its backfills, and any run-now that waits."),
    ] = False,
    by: ByFlag = None,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
) -> None:
    """Run a job's past windows, one at a time, oldest first.

    It returns at once. Windows that have run before run again.
    """
    is_start = start is not None and not stop
    is_stop = stop and start is None and end is None
    if not (is_start or is_stop):
        raise ConfigError(
            "write `onbeat backfill JOB --from INSTANT [--to INSTANT]` "
            "or `onbeat backfill JOB --stop`"
        )
    first = None if start is None else read_instant(start, "--from", UTC)
    limit = None if end is None else read_instant(end, "--to", UTC)
    with existing_admin(store, namespace, by) as admin:
        if first is None:
            write_outcome(
                admin.clear_requests(job),
                f"Dropped the waiting requests of {job!r}. A run that one has created goes on",
                f"{job!r} has no backfill or run-now waiting",
            )
            return
        count = admin.backfill(job, first, limit)
        write_outcome(
            count > 0,
            f"Asked for {pluralize(count, 'window')} of {job!r}",
            f"{job!r} has no past windows to backfill in that range",
        )
        if count:
            _warn_if_no_node(try_find_job(admin, job))


def cancel(
    run_ids: RunIdsArgument = None,
    by: ByFlag = None,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
) -> None:
    """Cancel pending runs, or tell running ones to stop.

    A handler that does not look for the request goes on, and its run can still succeed. The status
    is 1 if a run was refused or does not exist, and the others are cancelled all the same.
    """
    if not run_ids:
        raise ConfigError("write `onbeat cancel RUN_ID...`; `onbeat runs` lists them")
    with existing_admin(store, namespace, by) as admin:
        _for_each_run(
            admin,
            run_ids,
            admin.cancel,
            "cancelled",
            _why_not_cancelled,
            lambda run: _describe_stop_request(admin, run),
        )


def _warn_if_no_node(job: JobRecord | None) -> None:
    if job and not job.nodes:
        notice(f"no live node declares {job.name!r}, so nothing runs until one does")


def _why_not_cancelled(run: Run) -> str:
    return "it has just ended" if run.state in LIVE_STATES else f"it has ended, as {run.state}"


def _describe_stop_request(admin: Admin, run: Run) -> str | None:
    """Return the line for a run that was only told to stop, or None if it was cancelled outright.

    It reads the run again, because one that was pending may have started in the meantime.
    """
    latest = admin._context.store.run(run.id)
    if run.state == "running" or (latest and latest.state != "cancelled"):
        return f"Told run {run.id} of {run.job!r} to stop."
    return None


def retry(
    run_ids: RunIdsArgument = None,
    job: FailedJobFlag = None,
    now: Annotated[
        bool, typer.Option("--now", help="Run a cancelled run at once, even if it is not due yet.")
    ] = False,
    by: ByFlag = None,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
) -> None:
    """Make failed, lost or cancelled runs pending again.

    Each keeps its id and its due time, and has all its retries.

    An expired run can be retried too, but not one whose key has a pending run. The status is 1 if a
    run was refused or does not exist, and the others are retried all the same.
    """
    _check_choice("retry", run_ids, job)
    if now and job is not None:
        raise ConfigError("--now goes with the ids of runs; failed runs are due already")
    with existing_admin(store, namespace, by) as admin:
        if job is None:
            _for_each_run(
                admin,
                run_ids or [],
                lambda run_id: admin.retry(run_id, now=now),
                "retried",
                lambda run: admin.why_not_retried(run.id),
                lambda run: None if now else _describe_wait(admin, run),
            )
            return
        retried = admin.retry_failed(job)
    if left := retried.left:
        found = retried + left
        notice(f"{left:,} of {found:,} not retried: a run stays while its key or shard has another")
    write(_summary("Retried", retried, job) if retried or left else _nothing_failed(job))
    if left:
        raise typer.Exit(FAILED)


def discard(
    run_ids: RunIdsArgument = None,
    job: FailedJobFlag = None,
    by: ByFlag = None,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
) -> None:
    """Delete finished runs, such as dead letters, for good.

    The status is 1 if a run was refused or does not exist, and the others are deleted all the same.
    """
    _check_choice("discard", run_ids, job)
    with existing_admin(store, namespace, by) as admin:
        if job is None:
            _for_each_run(admin, run_ids or [], admin.discard, "discarded", _why_not_discarded)
        else:
            count = admin.discard_failed(job)
            write(_summary("Discarded", count, job) if count else _nothing_failed(job))


def _check_choice(command: str, run_ids: list[str] | None, job: str | None) -> None:
    if bool(run_ids) == (job is not None):
        raise ConfigError(f"write `onbeat {command} RUN_ID...` or `onbeat {command} --job NAME`")


def _describe_wait(admin: Admin, run: Run) -> str | None:
    """Return the line for a retried run that is not due yet."""
    if (due := from_epoch(run.due)) <= admin.now():
        return None
    return f"Run {run.id} of {run.job!r} is pending again, and is due at {timestamp(due)}."


def _why_not_discarded(run: Run) -> str:
    return (
        f"it is still {run.state}"
        if run.state in LIVE_STATES
        else "something else changed it meanwhile"
    )


def _summary(done: str, count: int, job: str) -> str:
    return f"{done} {pluralize(count, 'failed or lost run')} of {job!r}.\n"


def _nothing_failed(job: str) -> str:
    return f"{job!r} has no failed or lost runs, so nothing changed.\n"


def enqueue(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The task's name.")],
    arguments: Annotated[
        str,
        typer.Option(
            "--args", metavar="JSON", help="An object by name, or an array. - reads standard input."
        ),
    ] = "{}",
    delay: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Run it after this long, such as 30m.")
    ] = None,
    at: Annotated[
        str | None, typer.Option(metavar="INSTANT", help="Run it then: 2030-01-31T08:00+01:00.")
    ] = None,
    key: Annotated[
        str | None,
        typer.Option("--key", metavar="KEY", help="A task has at most one pending run for a key."),
    ] = None,
    priority: Annotated[
        int | None, typer.Option(metavar="N", help="Higher first. The task's own if left out.")
    ] = None,
    on_conflict: Annotated[
        ConflictChoice, typer.Option(help="What becomes of the key's pending run, if it has one.")
    ] = ConflictChoice.REPLACE,
    partition: Annotated[
        str | None, typer.Option(metavar="NAME", help="By the task's template if left out.")
    ] = None,
    expires: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Skip it if it starts no sooner.")
    ] = None,
    max_delay: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Debounce the key, for up to this long.")
    ] = None,
    unique_for: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Drop repeats of the key for this long.")
    ] = None,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Enqueue a task that a node has declared, and print the run's id.

    The names and the number of the arguments are checked at once. Their types are checked when the
    task runs, and a wrong one makes a dead letter. Standard input may be UTF-8 or UTF-16. An
    ordered task with a template needs --partition.

    After status 1 the run may or may not be stored. With --key, the command is safe to repeat while
    the run waits. With --json, the object has id, job and key.
    """
    if delay is not None and at is not None:
        raise ConfigError("--delay and --at were both given; use one of them")
    durations = {
        "delay": delay,
        "expires": expires,
        "max-delay": max_delay,
        "unique-for": unique_for,
    }
    for flag, duration in durations.items():
        if duration is not None:
            to_millis(duration, f"--{flag}")
    instant = None if at is None else read_instant(at, "--at", UTC)
    with logs_as_notices(), existing_admin(store, namespace) as admin:
        run_id = admin.enqueue(
            name,
            read_json_text(arguments, DEFAULT_MAX_PAYLOAD),
            delay=delay,
            at=instant,
            key=key,
            priority=priority,
            on_conflict="keep" if on_conflict is ConflictChoice.KEEP else "replace",
            partition=partition,
            expires=expires,
            max_delay=max_delay,
            unique_for=unique_for,
        )
    write((json.dumps({"id": run_id, "job": name, "key": key}) if as_json else run_id) + "\n")


def _for_each_run(
    admin: Admin,
    run_ids: list[str],
    act: Callable[[str], bool],
    done: str,
    why_not: Callable[[Run], str],
    reword: Callable[[Run], str | None] = lambda _: None,
) -> None:
    """Call `act` on each run, and report on each. A run that is refused does not hold up the rest.

    `done` is the action's past participle, such as "retried". `why_not` explains a refusal, and
    `reword` may replace the line that reports a success.
    """
    lines = []
    refused = begun = False
    # Ids that come from a file may end in CR.
    unique_ids = dict.fromkeys(each.strip().removeprefix("\ufeff") for each in run_ids)
    try:
        for run_id in unique_ids:
            try:
                run = admin._context.get_run(run_id)
                begun = True
                if act(run_id):
                    lines.append(reword(run) or f"{done.capitalize()} run {run.id} of {run.job!r}.")
                    continue
                notice(f"run {run.id} was not {done}: {why_not(run)}")
            except ConfigError as error:
                notice(str(error))
            refused = True
    except (StoreError, KeyboardInterrupt):
        if begun:
            notice(f"stopped at run {run_id}, which may have been {done}; any after it were not")
        raise
    finally:
        # Last, or a reader that closes the pipe would end the work half-way.
        write("".join(f"{line}\n" for line in lines))
    if refused:
        raise typer.Exit(FAILED)
