"""The threads that serve a client's calls, all that are waiting at once, and write its snapshots.

So a heartbeat never queues behind a crowd of other threads, and a copy that takes longer to load
than a call may last is still loaded. On a node both threads last: each new one would take another
of the allocator's arenas, and leave memory there.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from threading import Condition, Thread
from typing import TypeVar, cast

from onbeat.stores import forks
from onbeat.stores.zookeeper.connection import Connection
from onbeat.stores.zookeeper.replica import Draft, Replica, Request

T = TypeVar("T")

_NAME = "onbeat-zookeeper-store"
# Seconds that the serving thread waits for another call. A node polls more often than this.
_LINGER = 1.5


class Worker:
    _requests: list[Request]
    _attended: bool
    _server: Thread | None
    _snapshot: Future[None] | None
    _scribe: ThreadPoolExecutor | None

    def __init__(self, connection: Connection, new_replica: Callable[[], Replica]) -> None:
        self._connection = connection
        self._new_replica = new_replica
        self._replica = new_replica()
        self._serving = False
        self._after_fork()
        forks.reset_after_fork(self, even_if_missed=True)

    def ask(self, operation: Callable[[Draft], T], *, timed: bool, seconds: float) -> T:
        request = Request(operation, timed)
        with self._changed:
            self._requests.append(request)
            self._changed.notify()
            was_attended, self._attended, self._lingers = self._attended, True, True
        try:
            if not was_attended:
                self._start_serving()
            wait([request.answer], seconds)
        finally:
            is_overdue = request.answer.cancel()
        if is_overdue:
            raise self._connection.overdue()
        return cast(T, request.answer.result())

    def finish(self) -> None:
        """Wait for work in progress, which would otherwise open the connection again."""
        with self._changed:
            self._lingers = False
            self._changed.notify()
        if server := self._server:
            server.join(self._connection.deadline)
        with self._changed:
            scribe, self._scribe = self._scribe, None
        if scribe:
            scribe.shutdown(wait=False)
        wait([self._snapshot] if self._snapshot else [], self._connection.deadline)

    def _start_serving(self) -> None:
        thread = Thread(target=self._serve, args=[_LINGER], name=_NAME, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # The interpreter is exiting, or has no thread to spare.
            self._serve(0)
        else:
            self._server = thread

    def _serve(self, linger: float) -> None:
        while requests := self._waiting(linger):
            try:
                self._replica.attempt(requests, self._in_background)
            except Exception as error:
                for request in requests:
                    request.fail(error)

    def _waiting(self, linger: float) -> list[Request]:
        def unanswered() -> list[Request]:
            self._requests = [each for each in self._requests if not each.answer.done()]
            return self._requests

        with self._changed:
            self._serving = False
            self._changed.wait_for(lambda: unanswered() or not self._lingers, linger)
            self._serving = self._attended = bool(self._requests)
            return list(self._requests)

    def _in_background(self, work: Callable[[], None]) -> None:
        """An exit waits for it, or a short-lived producer would never complete a snapshot."""
        if self._snapshot:
            # If it has not begun, this one will do instead.
            self._snapshot.cancel()
        # Once the main thread has ended, an executor refuses work, and later so does a thread.
        with suppress(RuntimeError), self._changed:
            self._scribe = self._scribe or ThreadPoolExecutor(1, _NAME)
            self._snapshot = self._scribe.submit(work)
            return self._snapshot.add_done_callback(_report)
        with suppress(RuntimeError):
            return Thread(target=work, name=_NAME, daemon=False).start()
        return work()

    def _after_fork(self) -> None:
        if self._serving:
            # The copy may be halfway through a change.
            self._replica = self._new_replica()
        self._changed = Condition()
        self._requests = []
        self._serving = self._attended = self._lingers = False
        self._server = self._scribe = self._snapshot = None


def _report(done: Future[None]) -> None:
    """What a callback raises is logged."""
    if not done.cancelled():
        done.result()
