"""The list of commands, and the function that runs one of them."""

import inspect
import io
import re
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from onbeat.cli import errors
from onbeat.cli.commands import (
    data,
    files,
    jobs,
    listings,
    locks,
    maintenance,
    pipelines,
    run,
    runs,
)
from onbeat.cli.commands.convert import convert
from onbeat.cli.demo.command import demo
from onbeat.cli.output import write

_GROUPS: dict[str, list[Callable[..., object]]] = {
    "Run": [run.run, run.console, locks.lock, demo],
    "Preview, without a store": [files.check, files.next_, convert],
    "Inspect a cluster": [
        listings.jobs,
        listings.runs,
        listings.nodes,
        listings.schedules,
        pipelines.batches,
        pipelines.graph,
        pipelines.steps,
        listings.changes,
        locks.locks,
        maintenance.doctor,
    ],
    "Start and stop runs": [
        runs.run_now,
        runs.backfill,
        runs.enqueue,
        runs.cancel,
        pipelines.cancel_batch,
        runs.retry,
        runs.discard,
    ],
    "Control jobs and nodes": [
        jobs.pause,
        jobs.resume,
        jobs.unschedule,
        jobs.override,
        jobs.shards,
        jobs.drain,
        jobs.undrain,
    ],
    "Define jobs in the store": [files.import_, files.export, files.remove],
    "Move and save data": [data.copy, data.backup, data.restore],
    "Maintain a store": [maintenance.migrate, maintenance.reset_cursor, maintenance.delete],
}

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})


def _unwrapped(command: Callable[..., object]) -> str:
    """Join the lines of each paragraph, or Typer would keep their breaks and add its own."""
    return re.sub(r"(?<=\S)\n(?!\s|- )", " ", inspect.getdoc(command) or "")


def _add_commands() -> None:
    for title, commands in _GROUPS.items():
        for command in commands:
            # `import_` becomes `import`, and `run_now` becomes `run-now`.
            name = command.__name__.rstrip("_").replace("_", "-")
            app.command(name, help=_unwrapped(command), rich_help_panel=title)(command)


_add_commands()


def _show_version(asked: bool) -> None:
    if asked:
        write(f"onbeat {version('onbeat')}\n")
        raise typer.Exit


@app.callback()
def onbeat(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Scheduled work that runs once across many instances."""


def dispatch(arguments: Sequence[str] | None) -> int:
    """Run the command that `arguments` name, or else `sys.argv`, and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A job's name may not fit the locale, and what a handler prints should appear at once.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    # Calling `app` itself would install Typer's exception hook, and let it print usage errors,
    # which quote arguments that may hold a password.
    command = typer.main.get_command(app)
    try:
        # `obj` keeps the words as they were typed, since parsing drops a `--`.
        status = command.main(
            list(arguments) or ["--help"], "onbeat", standalone_mode=False, obj=list(arguments)
        )
    except Exception as error:
        return errors.report(error)
    if not arguments:
        return errors.BAD_USAGE
    return status or 0
