"""The `onbeat demo` command, and the steps of its takeover."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from onbeat._core.errors import ConfigError, OnbeatError
from onbeat._core.runtime import require_posix
from onbeat.cli.demo.cluster import TakeoverCluster
from onbeat.cli.demo.node import Ledger, WindowCounts, count_windows, unfinished
from onbeat.cli.demo.views import DemoView, open_view, write_counts, write_introduction
from onbeat.cli.serving import DEFAULT_BIND, BindAddress
from onbeat.cli.supervisor.children import queued_signals

_WINDOWS_BEFORE_KILL = 7
_WINDOWS_AFTER_TAKEOVER = 5
_POLL_SECONDS = 0.05
_TIMEOUT_SECONDS = 30


def demo(
    console: Annotated[
        bool, typer.Option("--console", help="Instead, fill the web console with a shop's jobs.")
    ] = False,
    bind: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help=f"With --console: a loopback address; else {DEFAULT_BIND}."
        ),
    ] = None,
) -> None:
    """Watch three processes share a job, and survive the death of one.

    It needs no server. The closing count comes from a ledger in which the handlers record each
    start and finish. A duplicate is a further start of a window, apart from the one that replaces
    the killed start, and a gap is a window that no handler finished. Either gives status 1.

    With --console, the shop has an hour of history, and its HTTP jobs may call only a small site
    that the demo serves on loopback.
    """
    require_posix("`onbeat demo`")
    # A demo's failures must not reach the user's real alert channels.
    os.environ.pop("ONBEAT_ALERTS", None)
    if console:
        # Imported here, because no other command has a use for the simulation.
        from onbeat.cli.demo.showcase import show_console

        show_console(BindAddress.read(DEFAULT_BIND if bind is None else bind, "--bind"))
    elif bind is not None:
        raise ConfigError("--bind says where the console listens; give it with --console")
    else:
        _show_a_takeover()


def _show_a_takeover() -> None:
    write_introduction()
    with ExitStack() as cleanup:
        signals = cleanup.enter_context(
            queued_signals(signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        )
        folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="onbeat-demo-")))
        cluster = TakeoverCluster(folder, cleanup)
        view = cleanup.enter_context(open_view(cluster.pids))
        counts = _Takeover(cluster, Ledger(folder), view, signals).play()
    write_counts(counts)
    if counts.duplicates or counts.gaps:
        raise OnbeatError("the handlers did not run every window exactly once")


class _Takeover:
    """Lets the job run, kills a node in the middle of a run, and waits for another to take over."""

    def __init__(
        self, cluster: TakeoverCluster, ledger: Ledger, view: DemoView, signals: SimpleQueue[int]
    ) -> None:
        self._cluster = cluster
        self._ledger = ledger
        self._view = view
        self._signals = signals

    def play(self) -> WindowCounts:
        self._watch_until(self._cluster.has_formed, "the nodes to join")
        self._watch_windows(_WINDOWS_BEFORE_KILL)
        self._watch_until(self._kill_a_busy_node, "a run to interrupt")
        self._watch_until(lambda: self._counts().takeovers > 0, "the takeover")
        self._watch_windows(_WINDOWS_AFTER_TAKEOVER)
        self._cluster.drain()
        self._watch_until(self._cluster.has_stopped, "the nodes to stop")
        return self._counts()

    def _counts(self) -> WindowCounts:
        kill = self._cluster.kill
        return count_windows(self._ledger.read(), kill.run.node if kill else None)

    def _kill_a_busy_node(self) -> bool:
        if running := unfinished(self._ledger.read()):
            self._cluster.kill_during(running[-1])
        return self._cluster.kill is not None

    def _watch_windows(self, count: int) -> None:
        goal = self._counts().windows + count
        self._watch_until(lambda: self._counts().windows >= goal, "the job to run")

    def _watch_until(self, condition: Callable[[], bool], what: str) -> None:
        """Update the view until `condition` holds. `what` names it in the error of a timeout."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while True:
            met = condition()
            self._view.show(self._ledger.read(), self._cluster.kill)
            if met:
                return
            with suppress(Empty):
                number = self._signals.get(timeout=_POLL_SECONDS)
                raise typer.Exit(128 + number)
            self._cluster.raise_if_one_crashed()
            if time.monotonic() > deadline:
                raise OnbeatError(f"the demo waited {_TIMEOUT_SECONDS} s in vain for {what}")
