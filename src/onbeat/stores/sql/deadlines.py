"""Deadlines for drivers that have none: an overdue call's socket is shut under it.

Server-side timeouts and TCP keep-alives do not help against a frozen server or a proxy that has
gone silent, because the connection still looks healthy.
"""

import math
import socket
import time
from contextlib import suppress
from threading import Condition, Lock, Thread
from types import TracebackType

from onbeat.stores.forks import reset_after_fork

# In seconds. An overdue call may yet open a socket, so it is looked at again.
_TICK = 0.05
# Starting the thread costs more than a call, so it waits this long for another.
_LINGER = 1.0


class Deadline:
    """Within the block, the watched sockets are shut once `seconds` have passed."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.sockets: list[socket.socket] = []
        self.restart()

    def restart(self) -> None:
        self.at = time.monotonic() + self._seconds
        self.expired = False

    def watch(self, descriptor: int) -> None:
        # A duplicate, because the driver may close its own and the number be given to another.
        self.sockets.append(socket.socket(fileno=socket.dup(descriptor)))

    def __enter__(self) -> "Deadline":
        _enforcer.add(self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        _enforcer.remove(self)
        for duplicate in self.sockets:
            duplicate.close()


class _Enforcer:
    """One thread for the process, which lives only while calls are being made."""

    def __init__(self) -> None:
        self._after_fork()
        reset_after_fork(self, even_if_missed=True)

    def _after_fork(self) -> None:
        self._lock = Lock()
        self._sooner = Condition(self._lock)
        self._pending: set[Deadline] = set()
        self._running = self._used = False
        self._wake_at = -math.inf

    def add(self, deadline: Deadline) -> None:
        with self._lock:
            if not self._running:
                try:
                    Thread(target=self._enforce, name="onbeat-deadlines", daemon=True).start()
                except RuntimeError:
                    # An exiting interpreter starts no thread; its last calls must still be made.
                    return
            self._running = self._used = True
            self._pending.add(deadline)
            if deadline.at < self._wake_at:
                self._sooner.notify()

    def remove(self, deadline: Deadline) -> None:
        with self._lock:
            self._pending.discard(deadline)

    def _enforce(self) -> None:
        with self._lock:
            while self._pending or self._used:
                self._used, now = False, time.monotonic()
                looks = [_cut_if_overdue(deadline, now) for deadline in self._pending]
                self._wake_at = min([now + _LINGER, *looks])
                self._sooner.wait(self._wake_at - now)
            self._running = False


def _cut_if_overdue(deadline: Deadline, now: float) -> float:
    """Return when to look at it again."""
    if deadline.at > now:
        return deadline.at
    deadline.expired = True
    for duplicate in deadline.sockets:
        with suppress(OSError):
            duplicate.shutdown(socket.SHUT_RDWR)
    return now + _TICK


_enforcer = _Enforcer()
