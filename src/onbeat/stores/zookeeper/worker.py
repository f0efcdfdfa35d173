"""The thread that serves a client's calls, all that are waiting at once.

So a heartbeat never queues behind a crowd of other threads, and a copy that takes longer to load
than a call may last is still loaded.
"""

from collections.abc import Callable
from concurrent.futures import wait
from threading import Lock, Thread
from typing import TypeVar, cast

from onbeat.stores import forks
from onbeat.stores.zookeeper.connection import Connection
from onbeat.stores.zookeeper.replica import Draft, Replica, Request

T = TypeVar("T")


class Worker:
    def __init__(self, connection: Connection, new_replica: Callable[[], Replica]) -> None:
        self._connection = connection
        self._new_replica = new_replica
        self._replica = new_replica()
        self._serving = False
        self._lock = Lock()
        self._requests: list[Request] = []
        self._threads: list[Thread] = []
        forks.reset_after_fork(self, even_if_missed=True)

    def ask(self, operation: Callable[[Draft], T], *, timed: bool, seconds: float) -> T:
        request = Request(operation, timed)
        with self._lock:
            self._requests.append(request)
            was_serving, self._serving = self._serving, True
        try:
            if not was_serving:
                self._start(self._serve, daemon=True)
            wait([request.answer], seconds)
        finally:
            is_overdue = request.answer.cancel()
        if is_overdue:
            raise self._connection.overdue()
        return cast(T, request.answer.result())

    def finish(self) -> None:
        """Wait for work in progress, which would otherwise open the connection again."""
        for thread in list(self._threads):
            thread.join(self._connection.deadline)

    def _serve(self) -> None:
        while requests := self._waiting():
            try:
                # Not a daemon, or a short-lived producer would never complete a snapshot.
                self._replica.attempt(requests, lambda work: self._start(work, daemon=False))
            except Exception as error:
                for request in requests:
                    request.fail(error)

    def _waiting(self) -> list[Request]:
        with self._lock:
            self._requests = [each for each in self._requests if not each.answer.done()]
            self._serving = bool(self._requests)
            return list(self._requests)

    def _start(self, work: Callable[[], None], *, daemon: bool) -> None:
        thread = Thread(target=work, name="onbeat-zookeeper-store", daemon=daemon)
        try:
            thread.start()
        except RuntimeError:  # The interpreter is exiting, or has no thread to spare.
            work()
            return
        with self._lock:
            self._threads = [*(each for each in self._threads if each.is_alive()), thread]

    def _after_fork(self) -> None:
        if self._serving:
            # The copy may be halfway through a change.
            self._replica = self._new_replica()
        self._serving, self._lock, self._requests, self._threads = False, Lock(), [], []
