"""`onbeat run`."""

import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from onbeat.cli import worker
from onbeat.cli.children import Child
from onbeat.cli.logs import LogLevel, install_logging, log
from onbeat.cli.options import Namespace, Store, Target
from onbeat.cli.supervisor import Supervisor
from onbeat.cli.targets import load_scheduler, no_jobs_warning
from onbeat.model.definitions import encode
from onbeat.model.errors import ConfigError
from onbeat.model.options import checked_count


def run(
    target: Target,
    processes: Annotated[
        int | None,
        typer.Option(metavar="N", help="Run this many nodes, and restart any that dies."),
    ] = None,
    log_level: Annotated[
        LogLevel | None,
        typer.Option(
            metavar="LEVEL",
            case_sensitive=False,
            help="debug, info (the default), warning or error.",
        ),
    ] = None,
    store: Store = None,
    namespace: Namespace = None,
) -> None:
    """Run an application's jobs until SIGINT or SIGTERM.

    --store and --namespace win over the code. The variables only fill in what it leaves out.
    """
    if processes is not None:
        checked_count(processes, "--processes", most=256)
    # Taken before the import, which may change them, and which each child repeats.
    folder, environment = Path.cwd(), dict(os.environ)
    scheduler = load_scheduler(target, store, namespace)
    install_logging(log_level)
    if not scheduler._registry.roster().manifest:
        log.warning("%s", no_jobs_warning(target))
    if processes is None:
        # Or a Ctrl-C that comes while Python exits would print a traceback.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        scheduler.run()
        return
    if processes > 1 and scheduler._choice.url.scheme == "memory":
        raise ConfigError(
            "processes cannot share memory://, so each would run every job; "
            "use a store such as sqlite:///onbeat.db"
        )
    environment[worker.FLAGS_VARIABLE] = encode(worker.Flags(store, namespace, log_level))
    Supervisor(lambda: Child(worker.__name__, [target], environment, folder), processes).run()
