"""Timers, the queue in which they wait, and the threads that run them. Times are seconds."""

import atexit
import heapq
import inspect
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar
from weakref import WeakValueDictionary

from onbeat._core.errors import ConfigError
from onbeat._core.secrets import log_failure
from onbeat._core.time import SECOND, Clock, Duration, to_epoch, to_millis

T = TypeVar("T")
RepeatMode: TypeAlias = Literal["grid", "after-start", "after-finish"]

log = logging.getLogger("onbeat.timers")

# Nothing announces a step of the wall clock, so it is read this often while a timer follows it.
WALL_CHECK_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 3600.0
# How many entries of removed timers the heaps may always keep.
_SPARE_ENTRIES = 64
# Threads with no timer left end after this long, so a forgotten executor leaks none.
IDLE_SECONDS = 60.0

# Of timers that are due together, the one with the lower number runs first.
_numbers = itertools.count()


class TimerClock(Clock):
    """The monotonic clock for delays, and the wall clock for instants."""

    # `wall` rounds to a millisecond, which would let a timer start before its instant.
    epoch: Callable[[], float] = staticmethod(time.time)


class Due(NamedTuple):
    """A point on the monotonic clock, or on the wall clock if there is an `epoch`."""

    # With an `epoch`, this is a forecast, which holds unless the wall clock is stepped.
    monotonic: float
    epoch: float | None = None

    @classmethod
    def after(cls, delay: Duration, option: str, clock: TimerClock) -> "Due":
        return cls(to_millis(delay, option) / SECOND + clock.monotonic())

    @classmethod
    def at(cls, instant: datetime, option: str, clock: TimerClock) -> "Due":
        to_epoch(instant, option)  # Refuses anything but an aware datetime.
        epoch = instant.timestamp()
        return cls(epoch - clock.epoch() + clock.monotonic(), epoch)

    def remaining(self, clock: TimerClock) -> float:
        if self.epoch is None:
            return self.monotonic - clock.monotonic()
        return self.epoch - clock.epoch()

    def reached(self, clock: TimerClock) -> float:
        """The monotonic time at which this fell due."""
        if self.epoch is None:
            return self.monotonic
        now = clock.monotonic()
        # Time that the wall clock jumped over never passed, so no runs are owed for it.
        return max(now + self.remaining(clock), min(self.monotonic, now))


@dataclass(slots=True)
class Repetition:
    """The options of a repeating timer, and the rule for when it is due again."""

    period: float
    mode: RepeatMode
    catch_up: bool
    stop_on_error: bool
    # For a fixed rate: when the first run was due, and how many periods later the next one is.
    _origin: float | None = None
    _periods: int = 0

    def following(self, due: float, started: float, finished: float) -> float:
        """When to run next, given the monotonic times of the run that has just ended."""
        if self.mode == "after-start":
            return started + self.period
        if self.mode == "after-finish":
            return finished + self.period
        if self._origin is None:
            self._origin = due
        if not self.catch_up:
            # That run stood for every period that had passed when it started.
            self._periods = max(self._periods, int((started - self._origin) / self.period))
        self._periods += 1
        # Multiplied, because a running sum would gather rounding errors.
        return self._origin + self._periods * self.period


class ScheduledFuture(Future[T]):
    """A `concurrent.futures.Future` for a timer, which also knows when it is due.

    `ScheduledExecutor` returns these. `cancel()` never interrupts a run, and a one-shot timer that
    has started cannot be cancelled. The future of a repeating timer stays pending from run to run,
    so it can be cancelled at any time; its `result()` blocks until then, or until `stop_on_error`
    ends it.

    >>> from onbeat import ScheduledExecutor
    >>> with ScheduledExecutor() as timers:
    ...     reminder = timers.schedule("1h", print, "time is up")
    ...     3500 < reminder.remaining() <= 3600
    ...     reminder.cancel()
    True
    True
    """

    def __init__(self, due: Due, clock: TimerClock) -> None:
        super().__init__()
        self._due = due
        self._clock = clock
        self._is_running = False

    def remaining(self) -> float:
        """Return the seconds until the next run: zero or less once it is due, and while it runs."""
        return self._due.remaining(self._clock)

    def running(self) -> bool:
        """Return whether the function is being called at this moment."""
        return self._is_running or super().running()


class Timer(Generic[T]):
    """One scheduled call, which may repeat, and its future.

    Whoever takes a timer off the queue must run it, put it back or `abandon` it.

    The future does not refer to its timer, so keeping a future keeps no arguments alive.
    """

    __slots__ = ("_call", "_clock", "future", "number", "repetition")

    def __init__(
        self, call: partial[T], due: Due, repetition: Repetition | None, clock: TimerClock
    ) -> None:
        self._call = call
        self._clock = clock
        self.future: ScheduledFuture[T] = ScheduledFuture(due, clock)
        self.number = next(_numbers)
        self.repetition = repetition

    @property
    def due(self) -> Due:
        return self.future._due

    def run(self) -> bool:
        """Call the function, and return whether the timer has another run to come."""
        if self.repetition:
            return self._run_repeating(self.repetition)
        if self.future.set_running_or_notify_cancel():
            try:
                result = self._checked_call()
            except BaseException as error:
                log_failure(log, f"Timer {_name(self._call.func)} failed", error)
                self.future.set_exception(error)
            else:
                self.future.set_result(result)
        return False

    def abandon(self) -> None:
        """Cancel the future, and tell whoever waits for it."""
        try:
            self.future.cancel()
        finally:
            # `wait` and `as_completed` do not see a cancellation until this is called.
            self.future.set_running_or_notify_cancel()

    def _checked_call(self) -> T:
        result = self._call()
        # A lambda or a callable object can hide a coroutine function until it is called.
        if inspect.iscoroutine(result):
            result.close()
            raise ConfigError(
                f"{_name(self._call.func)} returned a coroutine, which a timer would never await; "
                "give a plain function, such as lambda: asyncio.run(fn())"
            )
        return result

    def _run_repeating(self, repetition: Repetition) -> bool:
        future, clock = self.future, self._clock
        due, started = self.due.reached(clock), clock.monotonic()
        future._is_running = True
        try:
            if not future.cancelled():
                self._checked_call()
        except BaseException as error:
            suffix = "; it will not run again" if repetition.stop_on_error else ""
            log_failure(log, f"Timer {_name(self._call.func)} failed{suffix}", error)
            if repetition.stop_on_error:
                future._is_running = False
                if future.set_running_or_notify_cancel():
                    future.set_exception(error)
                return False
        future._due = Due(repetition.following(due, started, clock.monotonic()))
        future._is_running = False
        return True


def _name(function: Callable[..., Any]) -> str:
    # Not its repr, which may show arguments.
    return getattr(function, "__qualname__", type(function).__qualname__)


class TimerQueue:
    """The waiting timers, in the order in which they fall due. It is not thread-safe.

    Each clock has its own heap, because a step of the wall clock reorders one against the other. A
    removed timer's entry stays in its heap until it reaches the top or is swept.
    """

    def __init__(self, clock: TimerClock) -> None:
        self._clock = clock
        self._timers: dict[int, Timer[Any]] = {}
        self._monotonic: list[tuple[float, int]] = []
        self._wall: list[tuple[float, int]] = []

    def __len__(self) -> int:
        return len(self._timers)

    def timers(self) -> list[Timer[Any]]:
        return list(self._timers.values())

    def add(self, timer: Timer[Any]) -> None:
        self._timers[timer.number] = timer
        if timer.due.epoch is None:
            heapq.heappush(self._monotonic, (timer.due.monotonic, timer.number))
        else:
            heapq.heappush(self._wall, (timer.due.epoch, timer.number))

    def remove(self, number: int) -> Timer[Any] | None:
        timer = self._timers.pop(number, None)
        # Sweeping only when half are stale keeps the average cost of a removal constant.
        if len(self._monotonic) + len(self._wall) > 2 * len(self._timers) + _SPARE_ENTRIES:
            for heap in (self._monotonic, self._wall):
                heap[:] = [entry for entry in heap if entry[1] in self._timers]
                heapq.heapify(heap)
        return timer

    def pop_due(self) -> Timer[Any] | float:
        """Take the most overdue timer, or return the seconds to wait. It must not be empty."""
        heads = []
        for heap, now in (
            (self._monotonic, self._clock.monotonic),
            (self._wall, self._clock.epoch),
        ):
            while heap and heap[0][1] not in self._timers:
                heapq.heappop(heap)
            if heap:
                heads.append((heap[0][0] - now(), heap[0][1], heap))
        remaining, number, heap = min(heads)
        if remaining > 0:
            return min(remaining, WALL_CHECK_SECONDS if self._wall else _LONGEST_WAIT_SECONDS)
        heapq.heappop(heap)
        return self._timers.pop(number)


class TimerPool:
    """The threads of one executor, which wait for its timers and run them.

    One idle thread watches the clock; the others wait to take over when it starts a run. Futures
    are completed outside the lock, because their callbacks may call back in.
    """

    def __init__(self, size: int, name: str, clock: TimerClock) -> None:
        self._size = size
        self._name = name
        self._clock = clock
        self._closed = False
        self._thread_numbers = itertools.count(1)
        self.reset()
        _pools[id(self)] = self

    def reset(self) -> None:
        """Start with no timers or threads, and with locks that no thread of a parent holds."""
        self._lock = threading.Lock()
        self._watch_is_free = threading.Condition(self._lock)
        self._changed = threading.Event()
        self._threads: list[threading.Thread] = []
        self._workers = 0
        self._idle = 0
        # Whether a thread is watching the clock.
        self._watched = False
        self._retire_at: float | None = None
        self._queue = TimerQueue(self._clock)

    def add(self, timer: Timer[Any]) -> None:
        timer.future.add_done_callback(partial(self._forget, timer.number))
        with self._lock:
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._keep_one_idle()
            self._enqueue(timer)

    def close(self, drop: Callable[[Timer[Any]], bool]) -> None:
        """Refuse new timers. Cancel those that repeat, and those that `drop` picks."""
        with self._lock:
            self._closed = True
            dropped = [timer for timer in self._queue.timers() if timer.repetition or drop(timer)]
            for timer in dropped:
                self._queue.remove(timer.number)
            self._changed.set()
        for timer in dropped:
            timer.abandon()

    def close_early(self) -> None:
        """Close, keeping only the work that is already due."""
        self.close(lambda timer: timer.future.remaining() > 0)

    def join(self) -> None:
        """Wait for every thread to end, unless the caller is one of them."""
        while True:  # A thread may start another while we wait.
            with self._lock:
                alive = [thread for thread in self._threads if thread.is_alive()]
            if not alive or threading.current_thread() in alive:  # A run cannot wait for itself.
                return
            for thread in alive:
                thread.join()

    def _enqueue(self, timer: Timer[Any]) -> None:
        self._queue.add(timer)
        self._retire_at = None
        self._changed.set()

    def _forget(self, number: int, future: Future[Any]) -> None:
        """Drop a timer as soon as its future is cancelled, which frees its arguments."""
        if not future.cancelled():
            return
        with self._lock:
            timer = self._queue.remove(number)
            if not self._queue:
                self._changed.set()
        if timer:
            timer.abandon()

    def _keep_one_idle(self) -> None:
        """Start a thread to watch the clock, if all are busy and there is room for another."""
        if self._idle or self._workers == self._size:
            return
        name = f"onbeat-{self._name}-{next(self._thread_numbers)}"
        # A daemon, or the interpreter would wait for it before `_finish_all` could end it.
        thread = threading.Thread(target=self._work, name=name, daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            if not self._workers:
                raise
            log.warning("Could not start %s (%s); timers may run late", name, error)
            return
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        self._workers += 1
        self._idle += 1

    def _work(self) -> None:
        process = os.getpid()
        while timer := self._take():
            again = False
            try:
                again = timer.run()
            except BaseException as error:  # `Future` shields its caller only from an `Exception`.
                log_failure(log, "A callback of a timer's future failed", error)
            if os.getpid() != process:  # The function forked, and returned in the child.
                return
            self._finish(timer, again)
            del timer  # Or its arguments and result would live on through the wait.

    def _finish(self, timer: Timer[Any], again: bool) -> None:
        with self._lock:
            goes_on = again and not self._closed and not timer.future.cancelled()
            if goes_on:
                self._enqueue(timer)
            self._idle += 1
        if again and not goes_on:
            try:
                timer.abandon()
            except BaseException as error:
                log_failure(log, "A callback of a timer's future failed", error)

    def _take(self) -> Timer[Any] | None:
        """Wait for a timer to fall due. None ends the thread."""
        with self._lock:
            while self._watched:
                self._watch_is_free.wait()
            self._watched = True
        while True:
            with self._lock:
                found = self._queue.pop_due() if self._queue else self._time_to_retire()
                if found is None or isinstance(found, Timer):
                    self._watched = False
                    self._watch_is_free.notify()
                    self._idle -= 1
                    if found is None:
                        self._workers -= 1
                    elif self._queue:
                        self._keep_one_idle()
                    return found
                self._changed.clear()
            self._clock.wait(self._changed, found)

    def _time_to_retire(self) -> float | None:
        """The seconds that a thread should still wait for a new timer, or None if it should end."""
        now = self._clock.monotonic()
        if self._retire_at is None:
            self._retire_at = now + IDLE_SECONDS
        return None if self._closed or now >= self._retire_at else self._retire_at - now


# Every pool in the process, for the hooks that run at exit and after a fork.
_pools: WeakValueDictionary[int, TimerPool] = WeakValueDictionary()


def _live_pools() -> list[TimerPool]:
    # `valuerefs` copies in one step, so another thread may add a pool meanwhile.
    return [pool for reference in _pools.valuerefs() if (pool := reference())]


@atexit.register
def _finish_all() -> None:
    pools = _live_pools()
    for pool in pools:
        pool.close_early()
    for pool in pools:
        pool.join()


def _reset_all() -> None:
    for pool in _live_pools():
        pool.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
