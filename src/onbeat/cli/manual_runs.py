"""`onbeat run-now`, `backfill` and `cancel`."""

from datetime import UTC
from typing import Annotated

import typer

from onbeat.admin import Admin, JobRecord
from onbeat.cli.each_run import RunIds, each_run
from onbeat.cli.errors import tell
from onbeat.cli.existing import existing_admin
from onbeat.cli.inputs import read_instant
from onbeat.cli.options import By, JobName, Namespace, Store
from onbeat.cli.outcomes import job_afterwards, say_outcome
from onbeat.cli.output import write
from onbeat.model.errors import ConfigError
from onbeat.model.records import LIVE_STATES, Run


def run_now(job: JobName, by: By = None, store: Store = None, namespace: Namespace = None) -> None:
    """Run a job once, even if it is paused, and print the run's id.

    It returns at once. Unless the job allows overlap, the run waits until the job is idle.
    """
    with existing_admin(store, namespace, by) as admin:
        write(f"{admin.run_now(job)}\n")
        record = job_afterwards(admin, job)
    _tell_if_unattended(record)
    if record and record.requests:
        tell("it waits its turn, and until then shows in `onbeat jobs`, not in `onbeat runs`")


def backfill(
    job: JobName,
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
    by: By = None,
    store: Store = None,
    namespace: Namespace = None,
) -> None:
    """Run a job's past windows, one at a time, oldest first.

    It returns at once. Windows that have run before run again.
    """
    if stop == (start is not None) or (stop and end is not None):
        raise ConfigError(
            "write `onbeat backfill JOB --from INSTANT [--to INSTANT]` "
            "or `onbeat backfill JOB --stop`"
        )
    first = None if start is None else read_instant(start, "--from", UTC)
    limit = None if end is None else read_instant(end, "--to", UTC)
    with existing_admin(store, namespace, by) as admin:
        if first is None:
            say_outcome(
                admin.clear_requests(job),
                f"Dropped the waiting requests of {job!r}. A run that one has created goes on",
                f"{job!r} has no backfill or run-now waiting",
            )
            return
        count = admin.backfill(job, first, limit)
        say_outcome(
            count > 0,
            f"Asked for {count:,} {'window' if count == 1 else 'windows'} of {job!r}",
            f"{job!r} has no past windows to backfill in that range",
        )
        if count:
            _tell_if_unattended(job_afterwards(admin, job))


def cancel(
    run_ids: RunIds = None, by: By = None, store: Store = None, namespace: Namespace = None
) -> None:
    """Cancel pending runs, or tell running ones to stop."""
    if not run_ids:
        raise ConfigError("write `onbeat cancel RUN_ID...`; `onbeat runs` lists them")
    with existing_admin(store, namespace, by) as admin:
        each_run(
            admin,
            run_ids,
            admin.cancel,
            "cancelled",
            _why_not_cancelled,
            lambda run: _if_only_told(admin, run),
        )


def _tell_if_unattended(job: JobRecord | None) -> None:
    if job and not job.nodes:
        tell(f"no live node declares {job.name!r}, so nothing runs until one does")


def _why_not_cancelled(run: Run) -> str:
    return "it has just ended" if run.state in LIVE_STATES else f"it has ended, as {run.state}"


def _if_only_told(admin: Admin, run: Run) -> str | None:
    """Looks again, because a run that was pending may have started before it was cancelled."""
    latest = admin._store.run(run.id)
    if run.state == "running" or (latest and latest.state != "cancelled"):
        return f"Told run {run.id} of {run.job!r} to stop."
    return None
