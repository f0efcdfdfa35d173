"""The commands for work that has parts: `batches`, `cancel-batch`, `graph` and `steps`."""

from typing import Annotated

import typer

from onbeat._core.errors import pluralize
from onbeat.admin import BatchRecord, StepRecord
from onbeat.cli.commands.jobs import write_outcome
from onbeat.cli.commands.listings import read_listing
from onbeat.cli.errors import notice
from onbeat.cli.options import (
    ByFlag,
    JobArgument,
    JsonFlag,
    LimitFlag,
    NamespaceFlag,
    StoreFlag,
    existing_admin,
)
from onbeat.cli.output import Row, records_json, timestamp, write, write_json, write_table
from onbeat.cli.rows import run_row

_BATCH_ID_HELP = "A batch's id, as `onbeat batches` shows it."


def batches(
    batch_id: Annotated[
        str | None, typer.Argument(metavar="[BATCH_ID]", help=_BATCH_ID_HELP, show_default=False)
    ] = None,
    failed: Annotated[
        bool, typer.Option("--failed", help="List that batch's failed members instead.")
    ] = False,
    limit: LimitFlag = 100,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """List batches with their progress, the newest first."""
    if failed:
        if batch_id is None:
            raise typer.BadParameter("it needs a batch's id", param_hint="--failed")
        runs = read_listing(
            store,
            namespace,
            lambda admin: admin.failed_members(batch_id, limit=limit).items,
            lambda _: ("failed members", "those that the history has lost are not listed"),
        )
        if as_json:
            write(records_json(runs))
        elif runs:
            rows = [run_row(run, tracebacks=False) for run in runs]
            optional = ["SHARD", "KEY", "PARTITION", "WINDOWS", "PROGRESS", "REQUEST"]
            write_table(rows, remarks="REASON", droppable=["TOOK", "NODE"], optional=optional)
        return
    records = read_listing(
        store,
        namespace,
        lambda admin: (
            [admin.batch(batch_id)] if batch_id else admin.find_batches(limit=limit).items
        ),
        lambda _: ("batches", "the application makes them with app.batch()"),
    )
    if as_json:
        write_json(records)
    elif records:
        rows = list(map(_batch_row, records))
        write_table(rows, remarks="TASKS", droppable=["MADE"], optional=["KEY", "THEN"])


def _batch_row(batch: BatchRecord) -> Row:
    cells = {
        "ID": batch.id,
        "MADE": timestamp(batch.created),
        "KEY": batch.key,
        "STATE": batch.state,
        "TOTAL": f"{batch.total:,}",
        "SUCCEEDED": f"{batch.succeeded:,}",
        "FAILED": f"{batch.failed:,}",
        "THEN": batch.then,
    }
    return Row(cells, ", ".join(batch.tasks))


def cancel_batch(
    batch_id: Annotated[
        str, typer.Argument(metavar="BATCH_ID", help=_BATCH_ID_HELP, show_default=False)
    ],
    by: ByFlag = None,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
) -> None:
    """Cancel a batch's pending members, and tell its running ones to stop."""
    with existing_admin(store, namespace, by) as admin:
        was_incomplete = admin.batch(batch_id).state in ("filling", "abandoned")
        count = admin.cancel_batch(batch_id)
        write_outcome(
            was_incomplete or count > 0,
            f"Cancelled batch {batch_id}, and {pluralize(count, 'member')} with it",
            f"Batch {batch_id} has no pending or running members",
        )


def graph(
    job: JobArgument,
    limit: Annotated[int, typer.Option(metavar="N", help="How many windows to show.")] = 3,
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the jobs before and after a job, and how their latest windows went."""
    with existing_admin(store, namespace) as admin:
        found = admin.graph(job, limit)
    if as_json:
        write_json(
            [
                {
                    "name": each.name,
                    "after": each.after,
                    "windows": dict(zip(found.windows, each.fates, strict=True)),
                }
                for each in found.jobs
            ]
        )
        return
    if not found.windows:
        notice("none of these jobs has had a window yet")
    dues = [timestamp(due) for due in found.windows]
    rows = [
        Row({"JOB": each.name, **dict(zip(dues, each.fates, strict=True))}, ", ".join(each.after))
        for each in found.jobs
    ]
    write_table(rows, remarks="AFTER", droppable=dues[:-1])


def steps(
    run_id: Annotated[
        str, typer.Argument(metavar="RUN_ID", help="A run's id.", show_default=False)
    ],
    store: StoreFlag = None,
    namespace: NamespaceFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """List the steps that a run has finished, with their results."""
    records = read_listing(
        store,
        namespace,
        lambda admin: admin.steps(run_id),
        lambda _: ("steps of that run", "a handler makes them with current_run().step()"),
    )
    if as_json:
        write(records_json(records))
    elif records:
        write_table(list(map(_step_row, records)), remarks="RESULT", droppable=["STARTED"])


def _step_row(step: StepRecord) -> Row:
    cells = {
        "STEP": step.name,
        "ATTEMPT": step.attempt,
        "STARTED": timestamp(step.started),
        "TOOK": f"{(step.finished - step.started).total_seconds():.3f}s",
    }
    return Row(cells, step.result)
