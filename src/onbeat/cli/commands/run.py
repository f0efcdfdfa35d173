"""The commands that run until they are stopped: `onbeat run` and `onbeat console`."""

import signal
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import Annotated

import typer

from onbeat._alerts import Channels, watching
from onbeat._core.errors import ConfigError
from onbeat._core.runtime import require_posix
from onbeat._core.validation import checked_count
from onbeat.admin import Admin
from onbeat.cli import options
from onbeat.cli.launching import Launcher
from onbeat.cli.logs import LogFormat, install_logging, log, prepare_logging
from onbeat.cli.options import missing_file_message, with_locks
from onbeat.cli.serving import DEFAULT_BIND, BindAddress, ConsoleServer
from onbeat.cli.supervisor import worker
from onbeat.cli.supervisor.children import queued_signals
from onbeat.cli.supervisor.supervisor import ChildLimits
from onbeat.cli.targets import (
    FileTarget,
    StoredJobFlags,
    StoredJobsOnly,
    choose_target,
)
from onbeat.locks import Locks

# Seconds. A signal that lands on another thread does not end the main one's wait.
_POLL = 0.25


def run(
    target: options.TargetArgument = None,
    processes: Annotated[
        int | None,
        typer.Option(metavar="N", help="Run this many nodes, and replace any that dies or stalls."),
    ] = None,
    factory: options.FactoryFlag = False,
    reload: Annotated[
        bool, typer.Option("--reload", help="Start again at each edit. For development.")
    ] = False,
    health: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Serve /healthz, /readyz and /metrics alone."),
    ] = None,
    console: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Serve the console too. A PORT alone is loopback."),
    ] = None,
    hide_arguments: options.HideArgumentsFlag = None,
    only_namespace: options.OnlyNamespaceFlag = None,
    alerts: options.AlertFlags = None,
    log_level: options.LogLevelFlag = None,
    log_format: options.LogFormatFlag = LogFormat.TEXT,
    store: options.StoreFlag = None,
    namespace: options.NamespaceFlag = None,
    crontab: options.CrontabFlag = None,
    system: options.SystemFlag = False,
    any_user: options.AnyUserFlag = False,
    timezone: options.TimezoneFlag = None,
    labels: options.LabelFlags = None,
    exclusive: options.ExclusiveFlag = None,
    node_name: options.NodeNameFlag = None,
    workers: options.WorkersFlag = None,
    async_workers: options.AsyncWorkersFlag = None,
    capacity: options.CapacityFlag = None,
    node_timeout: options.NodeTimeoutFlag = None,
    shutdown_grace: options.ShutdownGraceFlag = None,
    max_runs: options.MaxRunsFlag = None,
    max_memory: options.MaxMemoryFlag = None,
    allow_commands: options.AllowCommandsFlag = False,
    allow_http: options.AllowHttpFlags = None,
    allow_env: options.AllowEnvFlags = None,
) -> None:
    """Run the jobs of an application, a jobs file or a crontab until SIGINT or SIGTERM.

    SIGHUP reads a jobs file or a crontab again. With --allow-commands or --allow-http the node
    runs stored jobs too, and needs no TARGET.

    --store and --namespace win over the code. The variables only fill in what it leaves out.

    On SIGINT or SIGTERM, handlers get the shutdown grace to end, and a second signal ends the
    grace. If the store is away, the node says so and keeps trying. If the application has given the
    root logger or the `onbeat` logger a handler, its set-up stays, and --log-level sets only the
    level of the `onbeat` logger.

    With --processes, a supervisor starts that many nodes, which cannot share memory://. A child
    that dies is replaced after 0.25 s, and the delay doubles, up to 30 s, while children last under
    30 s. A child that is stalled or frozen gets SIGTERM, and SIGKILL if it outlasts its grace. If
    the supervisor is killed, the children finish their runs and exit.

    The supervisor stops with status 2 if a child cannot import the target. It stops with status 1
    if the store's format is too new, or if a lifespan fails before that child has ever joined. The
    status is also 1 if a child dies during the shutdown.

    --max-runs starts a child's successor at 90% of the limit. A child that uses up the rest before
    the successor has joined leaves tasks to it, so with a small limit tasks wait while the
    application starts. --max-memory is compared twice a second with the child's resident memory, or
    outside Linux with its peak. Commands and isolated runs do not count, and KB, MB and GB are
    powers of 1,024. A child works on past its limit while its successor cannot start, or while its
    predecessors number 16 or have as many runs as one node has workers.

    --reload watches the .py files below the current directory, or below the folder of a target
    outside it. With a jobs file or a crontab it watches only that file. At an edit, handlers are
    told to stop at once, and a process that has not exited after 5 s is killed. If the new code
    cannot start, the command shows why and waits for the next edit. --console and --health stay on
    the store that the target named at first.
    """
    prepare_logging(log_format)
    if processes is not None:
        require_posix("--processes", "start several `onbeat run` instead")
        checked_count(processes, "--processes", most=256)
    limits = ChildLimits(
        None if max_runs is None else checked_count(max_runs, "--max-runs", most=10**12),
        None if max_memory is None else options.read_size(max_memory, "--max-memory"),
    )
    if processes is None and (reload or any(limits)):
        require_posix("--reload" if reload else "--max-runs" if limits.runs else "--max-memory")
        processes = 1
    settings = options.node_settings(
        labels,
        timezone=timezone,
        node_name=node_name,
        exclusive=exclusive,
        workers=workers,
        async_workers=async_workers,
        capacity=capacity,
        node_timeout=node_timeout,
        shutdown_grace=shutdown_grace,
    )
    allowed = StoredJobFlags.given(allow_commands, allow_http, allow_env)
    flags = worker.WorkerFlags(
        store, namespace, log_level, log_format, allowed, alerts, factory, max_runs=limits.runs
    )
    launcher = Launcher(
        flags,
        processes,
        limits,
        reload,
        _console_server(console, hide_arguments, only_namespace),
        None if health is None else BindAddress.read(health, "--health"),
    )
    names_no_target = target is None and crontab is None and not system and not any_user
    if allowed and names_no_target and not factory:
        if reload:
            raise ConfigError("--reload needs a TARGET to watch; nodes follow stored jobs anyway")
        launcher.run_file(StoredJobsOnly(settings))
        return
    chosen = choose_target(target, crontab, system, any_user, settings, factory)
    if isinstance(chosen, FileTarget):
        launcher.run_file(chosen)
    else:
        launcher.run_application(chosen, settings)


@with_locks
def console(
    locks: Locks,
    bind: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to listen. A PORT alone is loopback.")
    ] = DEFAULT_BIND,
    hide_arguments: options.HideArgumentsFlag = None,
    only_namespace: options.OnlyNamespaceFlag = None,
    alerts: options.AlertFlags = None,
    log_level: options.LogLevelFlag = None,
    log_format: options.LogFormatFlag = LogFormat.TEXT,
    store: options.StoreFlag = None,
    namespace: options.NamespaceFlag = None,
) -> None:
    """Serve the web console, the REST API and the metrics until SIGINT or SIGTERM.

    It works from the store alone. The tokens are $ONBEAT_TOKEN, $ONBEAT_VIEWER_TOKEN and, for
    /metrics only, $ONBEAT_METRICS_TOKEN. Without $ONBEAT_TOKEN it generates one, which it prints
    only to a terminal. Otherwise it prints the path of a private file that holds the token.

    It starts even while the store is away. The port 0 stands for any free one.
    """
    prepare_logging(log_format)
    with ExitStack() as cleanup:
        address = BindAddress.read(bind, "--bind")
        server = ConsoleServer(address, hide_arguments, only_namespace is True)
        install_logging(log_level, log_format)
        signals = cleanup.enter_context(queued_signals(signal.SIGINT, signal.SIGTERM))
        channels = Channels.checked(alerts or None, "--alert")
        admin = cleanup.enter_context(Admin(store, namespace=namespace, locks=locks))
        if missing_file_message(admin._context.handle):
            # The console may well start before the application's first node.
            log.warning(
                "%s does not exist yet, so the console starts empty", admin._context.handle.url
            )
        cleanup.enter_context(server.serve_and_announce(admin))
        cleanup.enter_context(watching(admin, channels))
        _wait_for_signal(signals)


def _console_server(
    address: str | None, hide_arguments: bool | None, only_namespace: bool | None
) -> ConsoleServer | None:
    if address is not None:
        bind = BindAddress.read(address, "--console")
        return ConsoleServer(bind, hide_arguments, only_namespace is not False)
    if hide_arguments is not None:
        flag = "--hide-arguments" if hide_arguments else "--show-arguments"
    elif only_namespace is not None:
        flag = "--only-namespace" if only_namespace else "--all-namespaces"
    else:
        return None
    raise ConfigError(f"{flag} is about the console; give it with --console")


def _wait_for_signal(signals: SimpleQueue[int]) -> None:
    while True:
        with suppress(Empty):
            signals.get(timeout=_POLL)
            return
