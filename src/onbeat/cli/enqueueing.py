"""`onbeat enqueue`."""

import json
from datetime import UTC
from enum import StrEnum, auto
from typing import Annotated

import typer

from onbeat.cli.existing import existing_admin
from onbeat.cli.inputs import read_instant, read_json_text
from onbeat.cli.logs import logs_told
from onbeat.cli.options import Namespace, Store
from onbeat.cli.output import write
from onbeat.model.durations import to_millis
from onbeat.model.errors import ConfigError
from onbeat.producer import DEFAULT_MAX_PAYLOAD


class Conflict(StrEnum):
    REPLACE = auto()
    KEEP = auto()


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
        Conflict, typer.Option(help="What becomes of the key's pending run, if it has one.")
    ] = Conflict.REPLACE,
    store: Store = None,
    namespace: Namespace = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Enqueue a task that a node has declared, and print the run's id."""
    if delay is not None and at is not None:
        raise ConfigError("--delay and --at were both given; use one of them")
    if delay is not None:
        to_millis(delay, "--delay")
    instant = None if at is None else read_instant(at, "--at", UTC)
    with logs_told(), existing_admin(store, namespace) as admin:
        run_id = admin.enqueue(
            name,
            read_json_text(arguments, DEFAULT_MAX_PAYLOAD),
            delay=delay,
            at=instant,
            key=key,
            priority=priority,
            on_conflict="keep" if on_conflict is Conflict.KEEP else "replace",
        )
    write((json.dumps({"id": run_id, "job": name, "key": key}) if as_json else run_id) + "\n")
