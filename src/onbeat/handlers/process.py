"""A forked child as its parent sees it: whether it lives, how it died, and how to end it."""

import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from onbeat.handlers.process_groups import reap_orphans

# The child answers it without needing the GIL: it writes its stack, and dies.
DUMP_AND_DIE = signal.SIGUSR2 if hasattr(signal, "SIGUSR2") else signal.SIGTERM

_LONGEST_DUMP = 64 * 1024
_LONGEST_WAIT_FOR_DUMP = 0.5
# Killed processes that nobody reaps, as in a container without an init, never leave their group.
_LONGEST_WAIT_FOR_GROUP = 0.2


class Process:
    """It leads a process group of its own."""

    def __init__(self, pid: int, line: socket.socket, dumps: socket.socket) -> None:
        self._pid = pid
        self.line = line
        self._dumps = dumps
        # How it ended, once it has been reaped.
        self.fate = ""

    def alive(self) -> bool:
        self._reap(os.WNOHANG)
        return not self.fate

    def demand_dump(self) -> None:
        if self._signal(DUMP_AND_DIE):
            _wait_while(self.alive, _LONGEST_WAIT_FOR_DUMP)

    def dump(self) -> str:
        """What `faulthandler` wrote at a crash or on demand."""
        self._dumps.setblocking(False)
        with suppress(OSError):
            return self._dumps.recv(_LONGEST_DUMP).decode(errors="replace")
        return ""

    def end(self) -> None:
        """Kill and reap it, and whatever it has started."""
        # By its own id too, because it may not have made its group yet.
        self._signal(signal.SIGKILL)
        self._kill_group()
        self._reap(0)
        _wait_while(self._sweep_group, _LONGEST_WAIT_FOR_GROUP)

    def _signal(self, number: int) -> bool:
        """Never once it is reaped, when its id may be another's."""
        if alive := self.alive():
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)
        return alive

    def _reap(self, options: int) -> None:
        if self.fate:
            return
        try:
            pid, status = os.waitpid(self._pid, options)
            self.fate = _fate_of(os.waitstatus_to_exitcode(status)) if pid else ""
        except ChildProcessError:  # The application ignores SIGCHLD, or reaps every child.
            self.fate = "its process ended before the handler returned"

    def _sweep_group(self) -> bool:
        reap_orphans(self._pid)
        return self._kill_group()

    def _kill_group(self) -> bool:
        try:
            os.killpg(self._pid, signal.SIGKILL)
        except (ProcessLookupError, PermissionError):
            return False
        return True


def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    give_up_at = time.monotonic() + seconds
    while condition() and time.monotonic() < give_up_at:
        time.sleep(0.005)


def _fate_of(code: int) -> str:
    if code >= 0:
        return f"its process exited with status {code} before the handler returned"
    if code == -signal.SIGKILL:
        return "its process was killed by SIGKILL, as happens when memory runs out"
    return f"its process was killed by {signal_name(-code)}"


def signal_name(number: int) -> str:
    return {each.value: each.name for each in signal.Signals}.get(number, f"signal {number}")
