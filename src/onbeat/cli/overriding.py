"""`onbeat override`."""

from typing import Annotated

import typer

from onbeat.cli.errors import tell
from onbeat.cli.existing import existing_admin
from onbeat.cli.inputs import read_expression
from onbeat.cli.options import By, Dialect, JobName, Namespace, Store
from onbeat.cli.outcomes import job_afterwards, say_outcome
from onbeat.cli.output import write
from onbeat.cli.rows import next_cell
from onbeat.cli.text import inert
from onbeat.model.durations import to_millis
from onbeat.model.errors import ConfigError
from onbeat.triggers import Cron, Every, Trigger


def override(
    job: JobName,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[EXPRESSION]", help='Cron, in quotes: "0 8 * * MON-FRI".', show_default=False
        ),
    ] = None,
    every: Annotated[
        str | None, typer.Option(metavar="DURATION", help="An interval instead, such as 5m.")
    ] = None,
    clear: Annotated[
        bool, typer.Option("--clear", help="Return to the schedule in the code.")
    ] = False,
    timezone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="An IANA name. The job's own if left out.")
    ] = None,
    dialect: Dialect = None,
    by: By = None,
    store: Store = None,
    namespace: Namespace = None,
) -> None:
    """Replace a job's schedule without a deploy, until --clear.

    All of the job's triggers are replaced, and their exclusions with them.
    """
    if [bool(words), every is not None, clear].count(True) != 1:
        raise ConfigError("give one of a cron expression, --every DURATION and --clear")
    if not words and (timezone is not None or dialect is not None):
        raise ConfigError("--timezone and --dialect go with a cron expression")
    trigger = _trigger(words, every, dialect)
    with existing_admin(store, namespace, by) as admin:
        if trigger is None:
            changed = admin.clear_override(job)
            say_outcome(changed, f"Cleared the override of {job!r}", f"{job!r} has no override")
        else:
            changed = admin.override(job, trigger, timezone=timezone)
            say_outcome(changed, f"Overrode {job!r}", f"{job!r} already has that override")
        if not (record := job_afterwards(admin, job)):
            return
    # A wrong zone or dialect shows here, and not first at the wrong hour.
    write(f"Schedule: {inert(record.in_words)}\n")
    if record.state != "active":
        tell(f"job {job!r} is {record.state}, so its schedule starts no runs")
    elif record.next:
        write(f"Next: {next_cell(record)}\n")


def _trigger(words: list[str] | None, every: str | None, dialect: str | None) -> Trigger | None:
    if words:
        return Cron(read_expression(words, "onbeat override JOB"), dialect and dialect.lower())
    if every is None:
        return None
    to_millis(every, "--every", at_least=1)
    return Every(every)
