"""Starts what `onbeat run` was asked for: its nodes, a supervisor, a watcher and its servers."""

import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from msgspec.structs import replace

from onbeat._app.scheduler import Scheduler
from onbeat._core.definitions import encode
from onbeat._core.errors import ConfigError
from onbeat._core.runtime import require_posix
from onbeat.cli import errors
from onbeat.cli.logs import install_logging, log
from onbeat.cli.serving import BindAddress, ConsoleServer, serve_probes
from onbeat.cli.supervisor import worker
from onbeat.cli.supervisor.children import NodeProcess
from onbeat.cli.supervisor.reloading import ReloadListener, SharedContents, reload_file
from onbeat.cli.supervisor.supervisor import ChildLimits, Supervisor
from onbeat.cli.supervisor.watching import Watcher
from onbeat.cli.targets import (
    BrokenTarget,
    FileContents,
    FileTarget,
    load_scheduler,
    no_jobs_warning,
)


class Launcher(NamedTuple):
    """The flags of `onbeat run`, once they are checked."""

    flags: worker.WorkerFlags
    # None for a node in this very process, with no supervisor.
    processes: int | None
    limits: ChildLimits
    reload: bool
    console: ConsoleServer | None
    health: BindAddress | None

    def run_application(self, target: str, settings: dict[str, Any]) -> None:
        """Import a Python application, and run its scheduler with these settings on top."""
        flags = self.flags
        flags.node = settings
        # Taken before the import, which may change them, and which each child repeats.
        folder, environment = Path.cwd(), dict(os.environ)
        with self._watching(lambda: Watcher.of_application(target)) as watcher:
            try:
                scheduler = load_scheduler(
                    target, flags.store, flags.namespace, factory=flags.factory
                )
            except BrokenTarget as error:
                if not watcher:
                    raise
                _start_over_after_edit(error, watcher, environment, folder)
            self._set_up(scheduler)
            if not (scheduler._registry.local_jobs().manifest or scheduler._allow_list):
                log.warning("%s", no_jobs_warning(target))
            if self.processes is None:
                self._run_alone(scheduler)
                return
            supervisor = self._supervisor(target, environment, folder, watcher)
            if watcher:
                watcher.on_edit(supervisor.restart)
            self._supervise(scheduler, supervisor)

    def run_file(self, file: FileTarget) -> None:
        """Run the jobs of a file, and read the file again on each SIGHUP."""
        require_posix("running a jobs file, a crontab or stored jobs alone")
        reload_listener = ReloadListener()
        install_logging(self.flags.log_level, self.flags.log_format)
        with self._watching(lambda: Watcher.of_file(file.path)) as watcher:
            try:
                first = file.read(log.warning)
            except ConfigError as error:
                if not watcher:
                    raise
                _start_over_after_edit(error, watcher, os.environ, Path.cwd())
            scheduler = first.scheduler(self.flags.store, self.flags.namespace)
            self._set_up(scheduler)
            if self.processes is None:
                reload_listener.start(
                    lambda: reload_file(file, first, lambda contents: contents.apply(scheduler))
                )
                self._run_alone(scheduler)
                return
            with tempfile.TemporaryFile() as temporary:
                shared = SharedContents(temporary.fileno())
                shared.write(first)
                self.flags.contents_descriptor = shared.descriptor
                supervisor = self._supervisor(file.path, os.environ, Path.cwd(), watcher)

                def share_with_children(contents: FileContents) -> None:
                    shared.write(contents)
                    (supervisor.restart if watcher else supervisor.reload)()

                # Children that start again can take new settings too.
                kept = None if watcher else first
                reload_listener.start(lambda: reload_file(file, kept, share_with_children))
                if watcher:
                    watcher.on_edit(reload_listener.request)
                self._supervise(scheduler, supervisor)

    def _watching(self, build: Callable[[], Watcher]) -> AbstractContextManager[Watcher | None]:
        return build() if self.reload else nullcontext()

    def _set_up(self, scheduler: Scheduler) -> None:
        """Apply the flags. A supervisor does too, to refuse a bad flag before any child starts."""
        self.flags.apply(scheduler)
        node = scheduler if self.processes is None else None
        install_logging(self.flags.log_level, self.flags.log_format, node)
        # Or a Ctrl-C while the console starts, or while Python exits, would print a traceback.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def _run_alone(self, scheduler: Scheduler) -> None:
        def has_joined() -> bool:
            return bool((threads := scheduler._threads) and threads.usage().node_id)

        with self._serving(scheduler, scheduler.stalled, has_joined):
            worker.run_node(scheduler)

    def _supervisor(
        self, target: str, environment: Mapping[str, str], folder: Path, watcher: Watcher | None
    ) -> Supervisor:
        def start_child() -> NodeProcess:
            flags = self.flags
            if watcher:
                watcher.drop_bytecode()
                flags = replace(flags, supersedes=supervisor.ended())
            variables = {**environment, worker.FLAGS_VARIABLE: encode(flags)}
            return NodeProcess(
                worker.__name__, [target], variables, folder, descriptors=flags.descriptors()
            )

        supervisor = Supervisor(
            start_child, self.processes or 1, self.limits, waits_for_edits=self.reload
        )
        self.flags.health_descriptor = supervisor.health.descriptor
        return supervisor

    def _supervise(self, scheduler: Scheduler, supervisor: Supervisor) -> None:
        if scheduler._store_handle.url.scheme == "memory" and (harm := self._harm_of_memory()):
            raise ConfigError(
                f"processes cannot share memory://, so {harm}; "
                "use a store such as sqlite:///jobs.db"
            )
        with self._serving(scheduler, supervisor.health.stalled, supervisor.has_joined):
            supervisor.run()

    def _harm_of_memory(self) -> str | None:
        """What would go wrong if each child had a store of its own."""
        if self.console or self.health:
            return f"the {'console' if self.console else 'metrics'} would be empty"
        if self.processes != 1:
            return "each would run every job"
        return "each replacement would lose the runs that wait" if any(self.limits) else None

    @contextmanager
    def _serving(
        self,
        scheduler: Scheduler,
        stalled: Callable[[], Sequence[str]],
        has_joined: Callable[[], bool],
    ) -> Iterator[None]:
        with ExitStack() as servers:
            if self.console:
                servers.enter_context(self.console.serve_and_announce(scheduler.admin, stalled))
            if self.health:
                servers.enter_context(
                    serve_probes(self.health, scheduler.admin, stalled, has_joined)
                )
            yield


def _start_over_after_edit(
    error: ConfigError, watcher: Watcher, environment: Mapping[str, str], folder: Path
) -> NoReturn:
    """Show why the target cannot be loaded, wait for an edit, and then run the command again.

    Only a fresh interpreter is rid of the modules that a failed import has left behind.
    """
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    errors.report(error)
    errors.notice("warning: waiting for an edit")
    watcher.wait_for_edit()
    watcher.drop_bytecode()
    sys.stdout.flush()
    os.chdir(folder)
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
