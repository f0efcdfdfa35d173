"""Ties process groups to this process, so that Linux kills them when it dies."""

import os
import signal
import socket
import sys
import threading
from contextlib import AbstractContextManager, ExitStack, suppress

_starting = threading.Lock()
# No fork may keep one of these open, or a child would not notice that this process has died.
_private: set[socket.socket] = set()


def starting_a_child() -> AbstractContextManager[object]:
    """Hold it while ends meant for one child are open here, so that no sibling gets them."""
    return _starting


def kept_from_forks(end: socket.socket, cleanup: ExitStack) -> socket.socket:
    _private.add(end)
    cleanup.callback(_private.discard, end)
    return cleanup.enter_context(end)


def kill_at_hangup(end: socket.socket, group: int) -> None:
    """Kill the group when the other end closes. PR_SET_PDEATHSIG would kill one process."""
    if sys.platform == "linux":
        import fcntl

        # It may be over and reaped already, if the application ignores SIGCHLD.
        with suppress(ProcessLookupError):
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


def _after_any_fork() -> None:
    global _starting
    _starting = threading.Lock()
    while _private:
        _private.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_any_fork)
