"""One child process of `onbeat run --processes`. The supervisor starts it with `python -m`."""

import os
import sys
from dataclasses import replace
from typing import Any, cast

from msgspec import Struct

from onbeat._alerts import Channels
from onbeat._app.scheduler import Scheduler
from onbeat._app.settings import SchedulerOptions
from onbeat._core.definitions import decode
from onbeat._core.errors import ConfigError, OnbeatError, UnfitStore
from onbeat._core.secrets import without_passwords
from onbeat._engine.node import is_from_lifespan
from onbeat.cli import errors
from onbeat.cli.logs import LogFormat, LogLevel, install_logging, prepare_logging
from onbeat.cli.supervisor.children import NOT_STARTED, HealthReporter, ParentPipe
from onbeat.cli.supervisor.reloading import ReloadListener, SharedContents
from onbeat.cli.targets import StoredJobFlags, load_scheduler

# Flags travel in the environment because any user of the host can read a process's arguments.
FLAGS_VARIABLE = "ONBEAT_WORKER_FLAGS"


class LifespanFailed(OnbeatError):
    """A node did not start, because its lifespan raised."""


class WorkerFlags(Struct):
    """The flags of `onbeat run` that each node needs, and the descriptors that a child inherits."""

    store: str | None
    namespace: str | None
    log_level: LogLevel | None
    log_format: LogFormat = LogFormat.TEXT
    allowed: StoredJobFlags | None = None
    alerts: list[str] | None = None
    factory: bool = False
    # Options of the `Scheduler`. A file's contents have them already.
    node: dict[str, Any] = {}
    # As in `NodeSettings`.
    max_runs: int | None = None
    supersedes: tuple[int, ...] | None = None
    # Of the `SharedContents`, which stand in for the target if that is a file.
    contents_descriptor: int | None = None
    # Of the socket to the supervisor's `HealthMonitor`.
    health_descriptor: int | None = None

    def apply(self, scheduler: Scheduler) -> None:
        """Put the flags that were given in the place of what the application's code says."""
        if self.allowed:
            self.allowed.apply(scheduler)
        if self.alerts:
            Channels.checked(self.alerts, "--alert")
            scheduler._configure({"alerts": self.alerts})
        if self.node:
            labels = scheduler._settings.labels | self.node.get("labels", {})
            scheduler._configure(cast(SchedulerOptions, self.node | {"labels": labels}))
        scheduler._settings = replace(
            scheduler._settings, max_runs=self.max_runs, supersedes=self.supersedes
        )

    def descriptors(self) -> list[int]:
        descriptors = (self.contents_descriptor, self.health_descriptor)
        return [each for each in descriptors if each is not None]


def run_node(scheduler: Scheduler) -> None:
    """Do as `Scheduler.run`, but put a lifespan's failure into one line that has no password."""
    try:
        scheduler.run()
    except (Exception, SystemExit) as error:
        if not is_from_lifespan(error):
            raise
        message = f"the node did not start, because its lifespan raised {errors.describe(error)}"
        raise LifespanFailed(without_passwords(message)) from None


def main(target: str) -> int:
    """Run a node until the supervisor stops it, and return the exit status."""
    flags = decode(os.environ.pop(FLAGS_VARIABLE), WorkerFlags)
    shared = reload_listener = reporter = None
    if flags.contents_descriptor is not None:
        shared = SharedContents(flags.contents_descriptor)
        # Before the parent pipe, which may have a SIGHUP waiting.
        reload_listener = ReloadListener()
    parent = ParentPipe()
    if flags.health_descriptor is not None:
        reporter = HealthReporter(flags.health_descriptor)
    prepare_logging(flags.log_format)
    try:
        if shared and reload_listener:
            scheduler = _scheduler_from(shared, reload_listener, flags)
        else:
            # The supervisor has shown the warnings.
            scheduler = load_scheduler(
                target, flags.store, flags.namespace, factory=flags.factory, show_warnings=False
            )
        flags.apply(scheduler)
        install_logging(flags.log_level, flags.log_format, scheduler)
        if reporter:
            reporter.report_on(scheduler, parent)
        # The application may have caught the signal while it was imported.
        if not parent.told_to_stop:
            run_node(scheduler)
    except (ConfigError, UnfitStore, LifespanFailed) as error:
        parent.report_fatal(str(error))
        return NOT_STARTED if isinstance(error, LifespanFailed) else errors.exit_status(error)
    except Exception as error:
        return errors.report(error)
    return 0


def _scheduler_from(
    shared: SharedContents, reload_listener: ReloadListener, flags: WorkerFlags
) -> Scheduler:
    """Build a scheduler from the shared contents, and update its jobs from them on each SIGHUP."""
    scheduler = shared.read().scheduler(flags.store, flags.namespace)
    reload_listener.start(lambda: shared.read().apply(scheduler))
    return scheduler


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
