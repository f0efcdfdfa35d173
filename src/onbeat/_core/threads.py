"""Helper threads that last only while they have work.

A `DeadlineWatcher` acts on deadlines as they pass, such as those of store calls and leases.

An `Offloader` makes blocking calls for coroutines, so that a cancellation leaks no lock.

`BlockingCalls` makes one coroutine's on a single thread, for code that is tied to its thread.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from threading import Condition, Lock, Thread
from typing import Any, Protocol, Self, TypeVar

from onbeat._core.forks import reset_after_fork
from onbeat._core.runtime import FrameworkHooks
from onbeat._core.time import Clock

_LONGEST_WAIT = 3600.0

T = TypeVar("T")

_MOST_THREADS = 16


class Deadline:
    """The time on the monotonic clock by which a call must end, counted from now."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.at = time.monotonic() + seconds

    def left(self) -> float:
        """The seconds that remain, or 0."""
        return max(self.at - time.monotonic(), 0)


class Watched(Protocol):
    """Something that needs attention at a certain time on the monotonic clock.

    The members are private because public classes implement them too.
    """

    @property
    def _due_at(self) -> float: ...

    def _attend(self) -> None: ...


class DeadlineWatcher:
    """One thread that attends to things as they fall due, and lasts only while there are any.

    Starting a thread costs more than a store call, so it stays for `linger` seconds in case more
    come. Most things are discarded before they are due, and those never wake it.
    """

    _thread: Thread | None

    def __init__(self, thread_name: str, linger: float) -> None:
        self._thread_name = thread_name
        self._linger = linger
        self._after_fork()
        reset_after_fork(self, even_if_missed=True)

    @property
    def is_idle(self) -> bool:
        """Whether there is nothing to watch, so that the thread is about to end."""
        return not self._watched

    def add(self, item: Watched) -> None:
        """Have `item` attended to once. Call this again if its time moves closer."""
        with self._changed:
            self._was_used = True
            if not (self._thread and self._thread.is_alive()):
                self._thread = Thread(target=self._watch, name=self._thread_name, daemon=True)
                # An exiting interpreter starts no thread, and its last calls must still be made.
                with suppress(RuntimeError):
                    self._thread.start()
            elif item._due_at < self._wake_at:
                self._changed.notify()
            # Last, or an interrupt during the start would leave it with nobody to discard it.
            self._watched.add(item)

    def discard(self, item: Watched) -> None:
        """Stop watching `item`. If it is already due, it may still be attended to."""
        with self._changed:
            self._watched.discard(item)
            if not self._watched and self._wake_at > time.monotonic() + self._linger:
                self._changed.notify()

    def _watch(self) -> None:
        while due := self._wait_for_due():
            for item in due:
                item._attend()

    def _wait_for_due(self) -> list[Watched]:
        """The items that have fallen due, or none if it is time for the thread to end."""
        with self._changed:
            while self._watched or self._was_used:
                now, items = time.monotonic(), list(self._watched)
                if due := [item for item in items if item._due_at <= now]:
                    self._watched.difference_update(due)
                    return due
                wait = self._linger if self._was_used else _LONGEST_WAIT
                self._was_used = False
                self._wake_at = min([now + wait, *(item._due_at for item in items)])
                self._changed.wait(self._wake_at - now)
            self._thread = None
            return []

    def _after_fork(self) -> None:
        self._changed = Condition()
        self._watched: set[Watched] = set()
        self._thread = None
        self._was_used = False
        self._wake_at = math.inf


class Offloader:
    """Makes store calls for coroutines, on threads of its own.

    The loop's default executor would not do. The application can fill it, and any
    `ThreadPoolExecutor` refuses work once the interpreter is exiting, when a node still drains its
    handlers.
    """

    def __init__(self) -> None:
        self._after_fork()
        reset_after_fork(self)

    async def run(self, call: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
        """Run `call` on a thread, and return its result.

        If the caller is cancelled, the call still runs to its end, and `undo` is then given its
        result. A lock that the call has taken is thus released.
        """
        # Not a task, which a loop that is shutting down would cancel too.
        return await _to_its_end(lambda each: asyncio.wrap_future(self._submit(each)), call, undo)

    def _submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._mutex:
            self._calls.append((call, future))
            if self._threads == _MOST_THREADS:
                return future
            self._threads += 1
        try:
            Thread(target=self._work, name="onbeat-store-call", daemon=True).start()
        except RuntimeError:
            # No more threads may start. Blocking the loop is better than leaving a lock held.
            self._work()
        return future

    def _work(self) -> None:
        while True:
            with self._mutex:
                if not self._calls:
                    self._threads -= 1
                    return
                call, future = self._calls.popleft()
            _settle(future, call)

    def _after_fork(self) -> None:
        self._mutex = Lock()
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._threads = 0


class BlockingCalls:
    """Makes a coroutine's blocking calls in order, all on one thread. Use it in a `with` block.

    The thread is its own, unless the framework has one for the purpose. The loop's default
    executor would not do, since calls that wait for their turn could fill it.
    """

    def __init__(self, framework: FrameworkHooks, clock: Clock) -> None:
        self._framework = framework
        self._clock = clock
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._calls:
            self._calls.put(None)

    async def run(self, call: Callable[[], T], interrupt: Callable[[], object]) -> T:
        """Make the call. A cancellation calls `interrupt` on a thread, and waits for its end."""
        outcome = self._start(partial(copy_context().run, call))
        try:
            return await asyncio.shield(outcome)
        except asyncio.CancelledError:
            if not outcome.done():
                await _ended(asyncio.get_running_loop().run_in_executor(None, interrupt))
            await _ended(outcome)
            raise

    @asynccontextmanager
    async def entered(self, manager: AbstractContextManager[T]) -> AsyncIterator[T]:
        """Enter and leave a blocking context manager."""
        # The same for both, so that the manager can reset a variable that it has set.
        context = copy_context()

        def leave(error: BaseException | None) -> bool | None:
            kind, trace = (type(error), error.__traceback__) if error else (None, None)
            return context.run(manager.__exit__, kind, error, trace)

        enter = partial(context.run, manager.__enter__)
        value = await _to_its_end(self._start, enter, lambda _: leave(asyncio.CancelledError()))
        try:
            yield value
        except BaseException as error:
            if not await _to_its_end(self._start, partial(leave, error)):
                raise
        else:
            await _to_its_end(self._start, partial(leave, None))

    def _start(self, call: Callable[[], T]) -> asyncio.Future[T]:
        if not self._clock.is_real:
            # A test harness knows only of the threads that its loop starts.
            return asyncio.get_running_loop().run_in_executor(None, call)
        if started := self._framework.start_blocking(call):
            return started
        if not self._calls:
            self._calls = SimpleQueue()
            Thread(target=self._work, name="onbeat-blocking", daemon=True).start()
        future: Future[T] = Future()
        self._calls.put((future, call))
        return asyncio.wrap_future(future)

    def _work(self) -> None:
        while self._calls and (item := self._calls.get()):
            _settle(*item)


def _settle(future: Future[T], call: Callable[[], T]) -> None:
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)


async def _to_its_end(
    start: Callable[[Callable[[], Any]], asyncio.Future[Any]],
    call: Callable[[], T],
    undo: Callable[[T], object] | None = None,
) -> T:
    """Await a call on a thread. If cancelled, wait for it all the same, and `undo` its result."""
    outcome: asyncio.Future[T] = start(call)
    try:
        return await asyncio.shield(outcome)
    except asyncio.CancelledError:
        if await _ended(outcome) and undo:
            await _to_its_end(start, lambda: undo(outcome.result()))
        raise


async def _ended(outcome: asyncio.Future[Any]) -> bool:
    """Wait for a call through any further cancellation, and return whether it succeeded."""
    while not outcome.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([outcome])
    return not (outcome.cancelled() or outcome.exception())
