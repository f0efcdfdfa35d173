"""The commands that list what is in the store: `jobs`, `runs`, `nodes`, `schedules`, `changes`."""

import shlex
from collections.abc import Callable
from difflib import get_close_matches
from typing import Annotated, TypeVar, cast

import typer

from onbeat._core.records import RUN_STATES, RunState
from onbeat._core.validation import checked_choice, checked_count
from onbeat.admin import Admin
from onbeat.cli.errors import notice
from onbeat.cli.options import JsonFlag, LimitFlag, NamespaceFlag, StoreFlag, missing_file_message
from onbeat.cli.output import records_json, terminal_width, write, write_json, write_table
from onbeat.cli.rows import ON_REQUEST, TASK, change_row, job_row, node_row, run_row, schedule_row

T = TypeVar("T")

_ACTIONABLE_STATES = ("pending", "running", "failed", "lost")


def jobs(
    store: StoreFlag = None, namespace: NamespaceFlag = None, as_json: JsonFlag = False
) -> None:
    """List the jobs that nodes have declared, with any problems.

    The notes also say who paused or overrode a job, which requests wait, and its former names.
    """
    records = read_listing(
        store,
        namespace,
        Admin.jobs,
        lambda _: ("jobs", "a job appears once a node has declared it: onbeat run app.py"),
    )
    if as_json:
        write_json(records)
    elif records:
        rows = [job_row(job) for job in records]
        write_table(
            rows, remarks="NOTES", droppable=["TIMEZONE", "NODES", "GROUP"], optional=["GROUP"]
        )


def runs(
    job: Annotated[str | None, typer.Option(metavar="NAME", help="Only this job's runs.")] = None,
    state: Annotated[
        str | None,
        typer.Option("--state", metavar="STATE", help=f"One of {', '.join(RUN_STATES)}."),
    ] = None,
    limit: LimitFlag = 100,
    tracebacks: Annotated[
        bool, typer.Option("--tracebacks", help="Show the traceback of each failed run.")
    ] = False,
    output: Annotated[
        bool, typer.Option("--output", help="Show each command's output, or HTTP reply.")
    ] = False,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """List runs, the latest first, with the reason for each failure.

    A column such as KEY or PROGRESS appears only if some row has a value for it. A narrow terminal
    loses the lesser columns, such as the id, which --state keeps for pending, running, failed and
    lost runs. With --json, arguments and result are JSON values, or the stored text if that does
    not parse.
    """
    # Checked here too, since `Admin` is not asked about a file that is missing.
    checked_count(limit, "--limit", most=10_000_000)
    if state is not None:
        checked_choice(state, "--state", RUN_STATES)
    records = read_listing(
        store,
        namespace,
        lambda admin: admin.runs(job=job, state=cast(RunState | None, state), limit=limit),
        lambda admin: _why_no_runs(admin, job, state),
    )
    if as_json:
        write(records_json(records))
    elif records:
        # Whoever asks for runs to retry, discard or cancel needs their ids.
        droppable = (
            ["ATTEMPT", "TOOK", "NODE"]
            if state in _ACTIONABLE_STATES
            else ["ID", "ATTEMPT", "TOOK"]
        )
        write_table(
            [run_row(run, tracebacks, output) for run in records],
            remarks="REASON",
            droppable=["REQUEST", *droppable, "WINDOWS"],
            optional=["SHARD", "KEY", "PARTITION", "WINDOWS", "PROGRESS", "REQUEST"],
        )
        if terminal_width() and not tracebacks and any(run.error for run in records):
            notice("add --tracebacks to see where the failed runs went wrong")
        if terminal_width() and not output and any(run.output and run.reason for run in records):
            notice("add --output to see what the commands printed and the servers replied")


def nodes(
    ended: Annotated[
        bool, typer.Option("--all", help="Include the nodes that lately died or left.")
    ] = False,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """List the cluster's nodes, the oldest first."""
    advice = "start one with `onbeat run app.py`"
    if not ended:
        advice += ", or add --all for past ones"
    records = read_listing(
        store, namespace, lambda admin: admin.nodes(ended=ended), lambda _: ("nodes", advice)
    )
    if as_json:
        write_json(records)
    elif records:
        rows = [node_row(node) for node in records]
        write_table(rows, remarks="NOTES", droppable=["HOST", "STARTED", "CLOCK"])


def schedules(
    task: Annotated[
        str, typer.Argument(metavar="TASK", help="The task's name.", show_default=False)
    ],
    prefix: Annotated[
        str, typer.Option(metavar="TEXT", help="Only the keys that begin so.", show_default=False)
    ] = "",
    after: Annotated[
        str | None, typer.Option(metavar="KEY", help="Start beyond this key, for the next page.")
    ] = None,
    limit: LimitFlag = 100,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """List the schedules that a task was given at run time, by key."""
    checked_count(limit, "--limit", most=1_000_000)
    advice = "the application makes them with task.schedule()" if after is None else "that was all"
    if prefix and after is None:
        advice = f"no key begins with {prefix!r}"
    found = read_listing(
        store,
        namespace,
        lambda admin: admin.schedules(task, prefix=prefix, after=after, limit=limit + 1),
        lambda _: (f"{'' if after is None else 'further '}schedules of {task!r}", advice),
    )
    records = found[:limit]
    if as_json:
        write(records_json(records))
    elif records:
        write_table(list(map(schedule_row, records)), remarks="ARGUMENTS", droppable=["TIMEZONE"])
    if len(found) > limit:
        notice(
            f"there are more; raise --limit, or go on with --after {shlex.quote(records[-1].key)}"
        )


def changes(
    search: Annotated[
        str, typer.Option(metavar="WORDS", help="Only changes that have each of these words.")
    ] = "",
    limit: LimitFlag = 100,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """List who changed what in the last year, the newest first."""
    checked_count(limit, "--limit", most=100_000)
    records = read_listing(
        store,
        namespace,
        lambda admin: admin.changes(search=search, limit=limit),
        lambda _: (
            f"changes with {search!r}" if search else "changes",
            "commands such as `onbeat pause` are recorded, but deploys are not",
        ),
    )
    if as_json:
        write_json(records)
    elif records:
        write_table(list(map(change_row, records)), remarks="DETAIL", optional=["KEY"])


def read_listing(
    store: str | None,
    namespace: str | None,
    read: Callable[[Admin], list[T]],
    explain: Callable[[Admin], tuple[str, str]],
) -> list[T]:
    """Open the store and `read` it. If nothing is found, `explain` says what is missing and why."""
    with Admin(store, namespace=namespace) as admin:
        handle = admin._context.handle
        if problem := missing_file_message(handle):
            notice(problem)
            return []
        records = read(admin)
        if not records:
            missing, advice = explain(admin)
            notice(f"no {missing} in namespace {handle.namespace!r} of {handle.url}; {advice}")
        return records


def _why_no_runs(admin: Admin, job: str | None, state: str | None) -> tuple[str, str]:
    """Return what is missing from an empty list of runs, and some advice."""
    known = {name: each.schedule for each in admin.jobs() for name in (each.name, *each.aliases)}
    if job is not None and job not in known:
        near = get_close_matches(job, known, n=1)
        advice = f"did you mean {near[0]!r}?" if near else "`onbeat jobs` lists them"
        return f"job {job!r}", advice
    missing = f"{state} runs" if state else "runs"
    if job:
        missing += f" of {job!r}"
    if state:
        return missing, "leave out --state to see any others"
    kinds = {known[job]} if job else set(known.values())
    if kinds == {ON_REQUEST}:
        return missing, "a job with no trigger runs on `onbeat run-now`"
    if kinds == {TASK}:
        return missing, "a task runs once it is enqueued, by the application or `onbeat enqueue`"
    return missing, "`onbeat jobs` shows when each job is next due"
