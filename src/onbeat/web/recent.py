"""A result that is slow to get, shared by all who ask at about the same time."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from onbeat.stores.forks import reset_after_fork

T = TypeVar("T")


class Recent(Generic[T]):
    def __init__(self, compute: Callable[[], T], thread_name: str) -> None:
        self._compute = compute
        self._thread_name = thread_name
        self._latest: tuple[float, T] | None = None
        self._pending: Future[T] | None = None
        self._lock = threading.Lock()
        reset_after_fork(self)

    def within(self, seconds: float) -> T | None:
        """The latest result, if it is no older than this."""
        latest = self._latest
        return latest[1] if latest and time.monotonic() - latest[0] <= seconds else None

    def refresh(self) -> Future[T]:
        """The computation that is under way, or else a new one."""
        with self._lock:
            if not self._pending or self._pending.done():
                future = Future[T]()
                # So that a waiter who gives up does not cancel it for the others.
                future.set_running_or_notify_cancel()
                threading.Thread(
                    target=self._run, args=(future,), name=self._thread_name, daemon=True
                ).start()
                self._pending = future
            return self._pending

    def _run(self, future: Future[T]) -> None:
        try:
            result = self._compute()
        except Exception as error:
            future.set_exception(error)
        else:
            self._latest = time.monotonic(), result
            future.set_result(result)

    def _after_fork(self) -> None:
        self._pending, self._lock = None, threading.Lock()
