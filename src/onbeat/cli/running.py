"""`onbeat run`."""

import os
import signal
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from onbeat.cli import allowing, file_options, worker
from onbeat.cli.children import Child
from onbeat.cli.file_targets import Contents, FileTarget, file_target
from onbeat.cli.logs import LogLevel, install_logging, log
from onbeat.cli.options import Namespace, Store
from onbeat.cli.reloading import Handout, Hangups, reload
from onbeat.cli.supervisor import Supervisor
from onbeat.cli.targets import load_scheduler, no_jobs_warning
from onbeat.model.definitions import encode
from onbeat.model.errors import ConfigError
from onbeat.model.options import checked_count
from onbeat.scheduler import Scheduler


def run(
    target: file_options.OptionalTarget = None,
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
    crontab: file_options.Crontab = None,
    system: file_options.System = False,
    any_user: file_options.AnyUser = False,
    timezone: file_options.Timezone = None,
    labels: file_options.Labels = None,
    node_name: file_options.NodeName = None,
    workers: file_options.Workers = None,
    capacity: file_options.Capacity = None,
    node_timeout: file_options.NodeTimeout = None,
    shutdown_grace: file_options.ShutdownGrace = None,
    allow_commands: allowing.Commands = False,
    allow_http: allowing.Http = None,
    allow_env: allowing.Env = None,
) -> None:
    """Run the jobs of an application, a jobs file or a crontab until SIGINT or SIGTERM.

    SIGHUP reads a jobs file or a crontab again. With --allow-commands or --allow-http the node
    runs stored jobs too, and needs no TARGET.

    --store and --namespace win over the code. The variables only fill in what it leaves out.
    """
    if processes is not None:
        checked_count(processes, "--processes", most=256)
    settings = file_options.node_settings(
        labels,
        timezone=timezone,
        node_name=node_name,
        workers=workers,
        capacity=capacity,
        node_timeout=node_timeout,
        shutdown_grace=shutdown_grace,
    )
    allowed = allowing.Allowed.given(allow_commands, allow_http, allow_env)
    flags = worker.Flags(store, namespace, log_level, allowed=allowed)
    if allowed and (target, crontab, system, any_user) == (None, None, False, False):
        _run_file(allowing.NoFile(settings), processes, flags)
        return
    chosen = file_target(target, crontab, system, any_user, settings)
    if isinstance(chosen, FileTarget):
        _run_file(chosen, processes, flags)
    else:
        _run_application(chosen, processes, flags)


def _run_application(target: str, processes: int | None, flags: worker.Flags) -> None:
    # Taken before the import, which may change them, and which each child repeats.
    folder, environment = Path.cwd(), dict(os.environ)
    scheduler = load_scheduler(target, flags.store, flags.namespace)
    install_logging(flags.log_level)
    if not (scheduler._registry.roster().manifest or flags.allowed or scheduler._allowance):
        log.warning("%s", no_jobs_warning(target))
    if processes is None:
        _run_alone(scheduler, flags)
    else:
        _supervisor(scheduler, target, processes, flags, environment, folder).run()


def _run_file(file: FileTarget, processes: int | None, flags: worker.Flags) -> None:
    hangups = Hangups()
    install_logging(flags.log_level)
    first = file.read(log.warning)
    scheduler = first.scheduler(flags.store, flags.namespace)
    if processes is None:
        hangups.answer(lambda: reload(file, first, lambda contents: contents.apply(scheduler)))
        _run_alone(scheduler, flags)
        return
    with tempfile.TemporaryFile() as shared:
        handout = Handout(shared.fileno())
        handout.write(first)
        flags.handout = handout.descriptor
        supervisor = _supervisor(scheduler, file.path, processes, flags, os.environ, Path.cwd())

        def hand_out(contents: Contents) -> None:
            handout.write(contents)
            supervisor.reload()

        hangups.answer(lambda: reload(file, first, hand_out))
        supervisor.run()


def _run_alone(scheduler: Scheduler, flags: worker.Flags) -> None:
    if flags.allowed:
        flags.allowed.apply(scheduler)
    # Or a Ctrl-C that comes while Python exits would print a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    scheduler.run()


def _supervisor(
    scheduler: Scheduler,
    target: str,
    processes: int,
    flags: worker.Flags,
    environment: Mapping[str, str],
    folder: Path,
) -> Supervisor:
    if processes > 1 and scheduler._choice.url.scheme == "memory":
        raise ConfigError(
            "processes cannot share memory://, so each would run every job; "
            "use a store such as sqlite:///onbeat.db"
        )
    variables = {**environment, worker.FLAGS_VARIABLE: encode(flags)}
    shared = [] if flags.handout is None else [flags.handout]
    return Supervisor(
        lambda: Child(worker.__name__, [target], variables, folder, descriptors=shared), processes
    )
