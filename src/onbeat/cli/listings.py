"""`onbeat jobs`, `runs` and `nodes`."""

from collections.abc import Callable
from datetime import datetime
from difflib import get_close_matches
from typing import Annotated, TypeVar, cast

import typer

from onbeat.admin import Admin, JobRecord, NodeRecord, RunRecord
from onbeat.cli.errors import tell
from onbeat.cli.existing import missing_file
from onbeat.cli.options import AsJson, Namespace, Store
from onbeat.cli.output import TASK, dated, terminal_width, timestamp, write, write_json
from onbeat.cli.run_json import runs_as_json
from onbeat.cli.tables import Row, write_table
from onbeat.model.options import checked_choice, checked_count
from onbeat.model.records import RUN_STATES, RunState
from onbeat.triggers.zones import read_zone

T = TypeVar("T")

_DEAD = ("failed", "lost")


def jobs(store: Store = None, namespace: Namespace = None, as_json: AsJson = False) -> None:
    """List the jobs that nodes have declared, with any problems."""
    records = _read(
        store,
        namespace,
        Admin.jobs,
        lambda _: ("jobs", "a job appears once a node has declared it: onbeat run app.py"),
    )
    if as_json:
        write_json(records)
    elif records:
        rows = [_job_row(job) for job in records]
        write_table(rows, remarks="PROBLEMS", spare=["TIMEZONE", "NODES"])


def runs(
    job: Annotated[str | None, typer.Option(metavar="NAME", help="Only this job's runs.")] = None,
    state: Annotated[
        str | None,
        typer.Option("--state", metavar="STATE", help=f"One of {', '.join(RUN_STATES)}."),
    ] = None,
    limit: Annotated[int, typer.Option(metavar="N", help="How many to show, at most.")] = 100,
    tracebacks: Annotated[
        bool, typer.Option("--tracebacks", help="Show the traceback of each failed run.")
    ] = False,
    store: Store = None,
    namespace: Namespace = None,
    as_json: AsJson = False,
) -> None:
    """List runs, the latest first, with the reason for each that did not succeed."""
    # Checked here too, since `Admin` is not asked about a file that is missing.
    checked_count(limit, "--limit", most=10_000_000)
    if state is not None:
        checked_choice(state, "--state", RUN_STATES)
    records = _read(
        store,
        namespace,
        lambda admin: admin.runs(job=job, state=cast(RunState | None, state), limit=limit),
        lambda admin: _why_no_runs(admin, job, state),
    )
    if as_json:
        write(runs_as_json(records))
    elif records:
        keys = any(run.key is not None for run in records)
        rows = [_run_row(run, keys, tracebacks) for run in records]
        # Whoever asks for dead letters needs their ids, to retry or discard them.
        spare = ["ATTEMPT", "TOOK", "NODE"] if state in _DEAD else ["ID", "ATTEMPT", "TOOK"]
        write_table(rows, remarks="REASON", spare=spare)
        if terminal_width() and not tracebacks and any(run.error for run in records):
            tell("add --tracebacks to see where the failed runs went wrong")


def nodes(
    ended: Annotated[
        bool, typer.Option("--all", help="Include the nodes that lately died or left.")
    ] = False,
    store: Store = None,
    namespace: Namespace = None,
    as_json: AsJson = False,
) -> None:
    """List the cluster's nodes, the oldest first."""
    advice = "start one with `onbeat run app.py`" + (
        "" if ended else ", or add --all for past ones"
    )
    records = _read(
        store, namespace, lambda admin: admin.nodes(ended=ended), lambda _: ("nodes", advice)
    )
    if as_json:
        write_json(records)
    elif records:
        rows = [_node_row(node) for node in records]
        write_table(rows, remarks="LABELS", spare=["HOST", "STARTED", "CLOCK"])


def _read(
    store: str | None,
    namespace: str | None,
    read: Callable[[Admin], list[T]],
    explain: Callable[[Admin], tuple[str, str]],
) -> list[T]:
    """If nothing is found, `explain` says what is missing and what to do."""
    with Admin(store, namespace=namespace) as admin:
        choice = admin._choice
        if problem := missing_file(choice):
            tell(problem)
            return []
        records = read(admin)
        if not records:
            missing, advice = explain(admin)
            tell(f"no {missing} in namespace {choice.namespace!r} of {choice.url}; {advice}")
        return records


def _why_no_runs(admin: Admin, job: str | None, state: str | None) -> tuple[str, str]:
    schedules = {known.name: known.schedule for known in admin.jobs()}
    if job is not None and job not in schedules:
        near = get_close_matches(job, schedules, n=1)
        return f"job {job!r}", f"did you mean {near[0]!r}?" if near else "`onbeat jobs` lists them"
    missing = (f"{state} runs" if state else "runs") + (f" of {job!r}" if job else "")
    if state:
        return missing, "leave out --state to see any others"
    if ({schedules[job]} if job else set(schedules.values())) == {TASK}:
        return missing, "a task runs once it is enqueued, by the application or `onbeat enqueue`"
    return missing, "`onbeat jobs` shows when each job is next due"


def _job_row(job: JobRecord) -> Row:
    cells = {
        "NAME": job.name,
        "STATE": job.state,
        "SCHEDULE": job.schedule,
        "TIMEZONE": None if job.schedule == TASK else job.timezone,
        "NEXT": dated(job.next and job.next.astimezone(read_zone(job.timezone))),
        "NODES": job.nodes,
    }
    return Row(cells, "; ".join(job.problems))


def _run_row(run: RunRecord, keys: bool, tracebacks: bool) -> Row:
    took = run.finished - run.started if run.finished and run.started else None
    cells = {
        "DUE": timestamp(run.due),
        "JOB": run.job,
        **({"KEY": run.key} if keys else {}),
        "STATE": run.state,
        "ATTEMPT": run.attempt or None,
        "NODE": run.node,
        "TOOK": None if took is None else f"{took.total_seconds():.3f}s",
        "ID": run.id,
    }
    return Row(cells, run.reason, run.error if tracebacks else None)


def _node_row(node: NodeRecord) -> Row:
    cells = {
        "NAME": node.name,
        "STATE": node.state,
        "HOST": node.host,
        "PID": node.pid,
        "RUNNING": node.running,
        "STARTED": _to_the_second(node.started),
        "LAST SEEN": _to_the_second(node.last_seen),
        "CLOCK": f"{node.clock_offset:+z.1f}s",
    }
    return Row(cells, ", ".join(f"{key}={value}" for key, value in node.labels.items()))


def _to_the_second(instant: datetime) -> str:
    return timestamp(instant.replace(microsecond=0))
