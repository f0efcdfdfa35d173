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
from onbeat.cli.sharding import read_selector, read_shards
from onbeat.cli.text import inert
from onbeat.model.durations import to_millis
from onbeat.model.errors import ConfigError
from onbeat.triggers import Cron, Every, Trigger

_SELECTOR = typer.Option(
    metavar="LABEL=VALUE", help="Or a node's name. Repeat it for more, or give '' for none."
)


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
    clear: Annotated[bool, typer.Option("--clear", help="Return to what the code says.")] = False,
    timezone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="An IANA name. The job's own if left out.")
    ] = None,
    dialect: Dialect = None,
    shards: Annotated[
        str | None, typer.Option(metavar="COUNT", help="A count, or a JSON list of parameters.")
    ] = None,
    prefer: Annotated[list[str] | None, _SELECTOR] = None,
    require: Annotated[list[str] | None, _SELECTOR] = None,
    by: By = None,
    store: Store = None,
    namespace: Namespace = None,
) -> None:
    """Replace a job's schedule, shards or placement without a deploy, until --clear.

    A schedule replaces all of the job's triggers, and their exclusions with them.
    """
    moving = shards is not None or bool(prefer or require)
    if (words and every is not None) or clear == (bool(words) or every is not None or moving):
        raise ConfigError(
            "give a cron expression or --every, or any of --shards, --prefer and --require, "
            "or else --clear"
        )
    if not words and (timezone is not None or dialect is not None):
        raise ConfigError("--timezone and --dialect go with a cron expression")
    trigger = _trigger(words, every, dialect)
    with existing_admin(store, namespace, by) as admin:
        if clear:
            changed = admin.clear_override(job)
            say_outcome(changed, f"Cleared the override of {job!r}", f"{job!r} has no override")
        else:
            changed = admin.override(
                job,
                trigger,
                timezone=timezone,
                shards=read_shards(shards),
                prefer=read_selector(prefer),
                require=read_selector(require),
            )
            say_outcome(changed, f"Overrode {job!r}", f"{job!r} already has that override")
        if not (clear or trigger) or not (record := job_afterwards(admin, job)):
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
