"""`onbeat retry` and `discard`."""

from typing import Annotated

import typer

from onbeat.cli.each_run import CHANGED, RunIds, each_run
from onbeat.cli.errors import FAILED, tell
from onbeat.cli.existing import existing_admin
from onbeat.cli.options import By, Namespace, Store
from onbeat.cli.output import write
from onbeat.model.errors import ConfigError
from onbeat.model.records import LIVE_STATES, Run

Job = Annotated[
    str | None, typer.Option("--job", metavar="NAME", help="All of its failed and lost runs.")
]


def retry(
    run_ids: RunIds = None,
    job: Job = None,
    by: By = None,
    store: Store = None,
    namespace: Namespace = None,
) -> None:
    """Make failed, lost or cancelled runs pending again.

    Each keeps its id, and has all its retries.
    """
    _check_choice("retry", run_ids, job)
    with existing_admin(store, namespace, by) as admin:
        if job is None:
            each_run(admin, run_ids or [], admin.retry, "retried", _why_not_retried)
            return
        # Counted first, because a retried run may at once fail again.
        found = sum(map(len, admin._dead_pages(job)))
        retried = admin.retry_failed(job)
    if left := max(found - retried, 0):
        tell(f"{left:,} of {found:,} not retried: a run stays while its key or shard has another")
    write(_summary("Retried", retried, job) if retried or left else _nothing(job))
    if left:
        raise typer.Exit(FAILED)


def discard(
    run_ids: RunIds = None,
    job: Job = None,
    by: By = None,
    store: Store = None,
    namespace: Namespace = None,
) -> None:
    """Delete finished runs, such as dead letters, for good."""
    _check_choice("discard", run_ids, job)
    with existing_admin(store, namespace, by) as admin:
        if job is None:
            each_run(admin, run_ids or [], admin.discard, "discarded", _why_not_discarded)
        else:
            count = admin.discard_failed(job)
            write(_summary("Discarded", count, job) if count else _nothing(job))


def _check_choice(command: str, run_ids: list[str] | None, job: str | None) -> None:
    if bool(run_ids) == (job is not None):
        raise ConfigError(f"write `onbeat {command} RUN_ID...` or `onbeat {command} --job NAME`")


def _why_not_retried(run: Run) -> str:
    if run.state not in ("failed", "lost", "cancelled"):
        return f"its state is {run.state}, not failed, lost or cancelled"
    return CHANGED if run.key is None else f"its key {run.key!r} already has a pending run"


def _why_not_discarded(run: Run) -> str:
    return f"it is still {run.state}" if run.state in LIVE_STATES else CHANGED


def _summary(done: str, count: int, job: str) -> str:
    return f"{done} {count:,} failed or lost {'run' if count == 1 else 'runs'} of {job!r}.\n"


def _nothing(job: str) -> str:
    return f"{job!r} has no failed or lost runs, so nothing changed.\n"
