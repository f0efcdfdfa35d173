"""Deadlines for drivers that have none: an overdue call's socket is shut under it.

Server-side timeouts and TCP keep-alives do not help against a frozen server or a proxy that has
gone silent, because the connection still looks healthy.
"""

import socket
import time
from contextlib import suppress
from threading import Lock, Thread
from types import TracebackType

from onbeat.stores.forks import reset_after_fork

_TICK = 0.05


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
        self._pending: set[Deadline] = set()
        self._running = False

    def add(self, deadline: Deadline) -> None:
        with self._lock:
            if not self._running:
                try:
                    Thread(target=self._enforce, name="onbeat-deadlines", daemon=True).start()
                except RuntimeError:
                    # An exiting interpreter starts no thread; its last calls must still be made.
                    return
            self._running = True
            self._pending.add(deadline)

    def remove(self, deadline: Deadline) -> None:
        with self._lock:
            self._pending.discard(deadline)

    def _enforce(self) -> None:
        while True:
            time.sleep(_TICK)
            with self._lock:
                now = time.monotonic()
                for deadline in self._pending:
                    if deadline.at <= now:
                        deadline.expired = True
                        for duplicate in deadline.sockets:
                            with suppress(OSError):
                                duplicate.shutdown(socket.SHUT_RDWR)
                if not self._pending:
                    self._running = False
                    return


_enforcer = _Enforcer()
