"""The links between a parent process and the nodes that it runs as children.

A socket carries signals to each child, and tells the child when the parent has died. Its ends are
`NodeProcess` in the parent and `ParentPipe` in the child. A second socket, from `HealthReporter` to
`HealthMonitor`, tells a supervisor that its workers make progress, with no need of the store.
"""

import io
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import IO, NamedTuple

from msgspec import Struct

import onbeat
from onbeat._app.scheduler import Scheduler
from onbeat._core.definitions import decode, encode
from onbeat._engine.node import NodeThreads, NodeUsage
from onbeat.cli.errors import FAILED
from onbeat.cli.logs import log
from onbeat.stores.sidecar.program import LONGEST_SILENCE, is_computing

# The exit status of a child whose lifespan failed. Unlike a bad definition, that may pass.
NOT_STARTED = 3

# Sent to a child in place of a signal's number.
_RETIRE, _LIFT_RUN_LIMIT = 254, 255
_STDIN = 0
_MAX_REASON_BYTES = 65_536
_MAX_REASON_LENGTH = 4000
_MAX_REPORT_BYTES = 4096

# Seconds in which a signal that was sent to every process at once has reached this one.
_BROADCAST_SECONDS = 0.1
# Seconds that a stop may take, until the node's settings are known.
_LONGEST_STOP = 30.0
# Seconds. The shortest silence that means a stall is three.
_REPORT_INTERVAL = 0.5
# Seconds, while the supervisor may be waiting to replace one worker with another.
_QUICK_REPORT_INTERVAL = 0.1
# Seconds before a worker's first report. An application's import can take minutes.
_LONGEST_START = 300.0
# Seconds that a process needs to exit once its node has stopped.
_TIME_TO_EXIT = 3.0


class NodeProcess:
    """A fresh interpreter that runs `module`, with a socket to this process as its stdin."""

    def __init__(
        self,
        module: str,
        arguments: Sequence[str],
        environment: Mapping[str, str] | None = None,
        folder: Path | None = None,
        stderr: IO[bytes] | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        # -P keeps the folder's files from shadowing our imports, unless onbeat is among them.
        isolation = [] if Path(onbeat.__file__).parents[1] == (folder or Path.cwd()) else ["-P"]
        self._socket, child_end = socket.socketpair()
        self._socket.setblocking(False)
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, *isolation, "-m", module, *arguments],
                stdin=child_end.fileno(),
                stderr=stderr,
                pass_fds=descriptors,
                env=environment,
                cwd=folder,
                # Out of the terminal's reach, so that only the parent hears Ctrl-C.
                start_new_session=True,
            )
        self.pid = self._process.pid

    def status(self) -> int | None:
        """Return the exit status: None while it runs, and minus the signal's number if killed."""
        return self._process.poll()

    def forward(self, number: int) -> None:
        """Send the child a signal, which it raises as soon as it can take one cleanly."""
        with suppress(OSError):
            self._socket.send(bytes([number]))

    def retire(self) -> None:
        """Have the child take no more work, and exit after its last run, however long that is."""
        self.forward(_RETIRE)

    def lift_run_limit(self) -> None:
        """Have the child go on taking tasks, however many runs it has had."""
        self.forward(_LIFT_RUN_LIMIT)

    def fatal_reason(self) -> str:
        """Return why starting the child again would not help, if it said so before it exited."""
        with suppress(OSError):
            return self._socket.recv(_MAX_REASON_BYTES).decode(errors="replace")
        return ""

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def disconnect(self) -> None:
        """Close the socket. A child that still runs then drains and exits."""
        self._socket.close()


def describe_exit(status: int) -> str:
    """Put a child's exit status into words."""
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


@contextmanager
def queued_signals(*numbers: signal.Signals) -> Iterator[SimpleQueue[int]]:
    """Queue these signals, so that none lands between starting a child and recording it."""
    queue: SimpleQueue[int] = SimpleQueue()
    previous = {each: signal.signal(each, lambda number, _: queue.put(number)) for each in numbers}
    try:
        yield queue
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


class ParentPipe:
    """The child's end of the socket to its parent.

    A thread raises the signals that the parent forwards, and ends the process if the parent dies.
    """

    def __init__(self) -> None:
        self.told_to_stop = False
        # Gives the running node, for the parent's requests that are not signals.
        self.node: Callable[[], NodeThreads | None] = lambda: None
        # Seconds for which the process may outlive its parent.
        self.longest_stop = _LONGEST_STOP
        # Taken off stdin, where a handler or its subprocess might read from it.
        self._socket = socket.socket(fileno=os.dup(_STDIN))
        # A default timeout for all sockets would look like the parent's end.
        self._socket.setblocking(True)
        with Path(os.devnull).open("rb") as nothing:
            os.dup2(nothing.fileno(), _STDIN)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)
        # Until the node starts there is nothing to drain, and no use for a traceback.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        self._stops_received = 0
        # Python writes the number of each signal that it handles to this pipe.
        self._signal_pipe, sink = os.pipe()
        os.set_blocking(self._signal_pipe, False)
        os.set_blocking(sink, False)
        signal.set_wakeup_fd(sink, warn_on_full_buffer=False)
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
        Thread(target=self._listen, name="onbeat-parent-pipe", daemon=True).start()

    def report_fatal(self, reason: str) -> None:
        """Tell the parent why starting this process again would not help."""
        with suppress(OSError):
            self._socket.sendall(reason[:_MAX_REASON_LENGTH].encode(errors="backslashreplace"))

    def _listen(self) -> None:
        # A process that is out of memory may fail anywhere in here, or be unable to stop. Nobody
        # else is left to end it, and these last steps need no memory.
        try:
            self._forward_signals()
            time.sleep(self.longest_stop)
        finally:
            os._exit(FAILED)

    def _forward_signals(self) -> None:
        """Return once the parent is gone, and the node has been told to stop."""
        forwarded = 0
        with suppress(OSError):
            while message := self._socket.recv(1):
                if message[0] == signal.SIGHUP:
                    os.kill(os.getpid(), signal.SIGHUP)
                    continue
                if message[0] in (_RETIRE, _LIFT_RUN_LIMIT):
                    if node := self.node():
                        (node.retire if message[0] == _RETIRE else node.lift_run_limit)()
                    continue
                forwarded += 1
                self._stop(message[0], forwarded)
        if not forwarded:
            log.warning("the parent process is gone, so this node stops")
            self._stop(signal.SIGTERM, 1)

    def _stop(self, number: int, nth: int) -> None:
        """Raise the `nth` stop signal, unless this process has received that many by itself."""
        # systemd signals parent and child alike, and a node takes a second signal as "stop now".
        self.told_to_stop = True
        time.sleep(_BROADCAST_SECONDS)
        with suppress(BlockingIOError):
            handled = os.read(self._signal_pipe, 65_536)
            self._stops_received += handled.count(signal.SIGINT) + handled.count(signal.SIGTERM)
        if self._stops_received < nth:
            os.kill(os.getpid(), number)


class HealthReport(Struct, frozen=True):
    """What a worker tells its supervisor at least twice a second."""

    pid: int
    stalled: list[str]
    # Seconds of silence that mean a stall.
    stall_after: float
    # Seconds that it may need after SIGTERM.
    longest_stop: float = 0
    usage: NodeUsage = NodeUsage()
    # Its resident memory, in bytes.
    memory: int = 0


class ReceivedReport(NamedTuple):
    """A worker's latest report, with the monotonic time at which it arrived."""

    at: float
    report: HealthReport


def find_stalls(
    started: Mapping[int, float], reports: Mapping[int, ReceivedReport], now: float
) -> list[str]:
    """Name the workers and their services that make no progress. Both mappings are by pid."""
    found = []
    for pid, start in started.items():
        # A worker that has not reported yet is still importing the application.
        heard_at, report = reports.get(pid) or (start, HealthReport(pid, [], _LONGEST_START))
        silence = now - heard_at
        if silence > report.stall_after and not _is_in_a_long_call(pid, silence):
            found.append(f"process {pid}")
        else:
            found += [f"{service} of process {pid}" for service in report.stalled]
    return found


def _is_in_a_long_call(pid: int, silence: float) -> bool:
    """One long call that keeps the GIL also keeps the reports from being sent."""
    return silence < LONGEST_SILENCE and is_computing(pid)


class HealthReporter:
    """Sends a worker's health reports to the supervisor, from a thread."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)

    def report_on(self, scheduler: Scheduler, parent: ParentPipe) -> None:
        """Start reporting. `parent` is kept informed of the node, and how long a stop may take."""
        parent.node = lambda: scheduler._threads
        arguments = [scheduler, parent]
        Thread(target=self._send, args=arguments, name="onbeat-health-report", daemon=True).start()

    def _send(self, scheduler: Scheduler, parent: ParentPipe) -> None:
        settings = scheduler._settings
        parent.longest_stop = settings.shutdown_grace / 1000 + _TIME_TO_EXIT
        usage = NodeUsage()
        while True:
            # If the supervisor is gone, the parent pipe stops the node. If memory has run out,
            # the missing reports tell the supervisor.
            with suppress(OSError, MemoryError):
                if threads := scheduler._threads:
                    parent.longest_stop = threads.longest_stop() + _TIME_TO_EXIT
                    usage = threads.usage()
                stalled = scheduler.stalled()
                report = HealthReport(
                    os.getpid(),
                    stalled,
                    settings.stall,
                    parent.longest_stop,
                    usage,
                    _resident_bytes(),
                )
                self._socket.send(encode(report).encode())
            is_awaited = settings.max_runs or not usage.node_id
            time.sleep(_QUICK_REPORT_INTERVAL if is_awaited else _REPORT_INTERVAL)


def _resident_bytes() -> int:
    """The memory that this process uses: now on Linux, and elsewhere at its peak."""
    import resource

    if sys.platform != "linux":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024
    # A process that is out of descriptors must still report.
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * resource.getpagesize()
    return 0


class HealthMonitor:
    """Collects health reports in the supervisor. Workers share one socket: datagrams never mix."""

    def __init__(self, started: Callable[[], Mapping[int, float]]) -> None:
        """`started` gives the living workers' pids, with when each started."""
        self._started = started
        self._socket, self._worker_end = socket.socketpair(type=socket.SOCK_DGRAM)
        # The application may have set a default timeout for all sockets.
        self._socket.setblocking(True)
        self.descriptor = self._worker_end.fileno()
        # Replaced whole, so that other threads need no lock.
        self._reports: dict[int, ReceivedReport] = {}
        Thread(target=self._listen, name="onbeat-health-monitor", daemon=True).start()

    def stalled(self) -> list[str]:
        """Name whatever makes no progress, in any worker."""
        return find_stalls(self._started(), self._reports, time.monotonic())

    def stalls_of(self, pid: int, start: float) -> list[str]:
        """Name whatever makes no progress in the worker that started at `start`."""
        return find_stalls({pid: start}, self._reports, time.monotonic())

    def report_of(self, pid: int) -> HealthReport:
        """Return a worker's latest report, or a blank one."""
        received = self._reports.get(pid)
        return received.report if received else HealthReport(pid, [], _LONGEST_START)

    def longest_stop(self, pid: int) -> float:
        """Return how many seconds a worker may need to exit after SIGTERM."""
        received = self._reports.get(pid)
        return received.report.longest_stop if received else _TIME_TO_EXIT

    def _listen(self) -> None:
        while True:
            report = decode(self._socket.recv(_MAX_REPORT_BYTES).decode(), HealthReport)
            living = self._started()
            kept = {pid: each for pid, each in self._reports.items() if pid in living}
            self._reports = kept | {report.pid: ReceivedReport(time.monotonic(), report)}
