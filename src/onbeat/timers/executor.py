"""`ScheduledExecutor`: the calls that users make, and the checks on their arguments."""

import inspect
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from types import TracebackType
from typing import Any, Literal, ParamSpec, TypeVar

from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.time import SECOND, Duration, to_millis
from onbeat._core.validation import checked_count, checked_switch
from onbeat.timers.pool import (
    Due,
    RepeatMode,
    Repetition,
    ScheduledFuture,
    Timer,
    TimerClock,
    TimerPool,
)

P = ParamSpec("P")
T = TypeVar("T")

_MOST_WORKERS = 10_000


class ScheduledExecutor(Executor):
    """A thread pool that also runs functions later, or repeatedly, inside this process.

    It is a `concurrent.futures.Executor`. Nothing is stored, so its timers end with the process;
    use a job for work that must survive a restart or run once across instances.

    >>> from onbeat import ScheduledExecutor
    >>> with ScheduledExecutor(max_workers=2) as timers:
    ...     timers.schedule("10ms", pow, 2, 10).result()
    1024

    A duration is a `timedelta`, seconds, or text such as "5m". Every argument after a function is
    passed to that function, so the options of a repetition go to `using`. An exception in a
    function is logged to `onbeat.timers`.

    The most overdue timer runs first, and on a tie the one that was submitted first. Delays and
    periods follow the monotonic clock, which on Linux stands still during suspend. Instants follow
    the wall clock, and a step of it is noticed within 250 ms. Threads end after a minute with no
    timer pending.

    A forked child inherits no timer, and may set its own. Futures from before the fork complete
    only in the parent. A process that ends through `os._exit`, as a `multiprocessing` child may,
    should call `shutdown` first.

    Args:
        max_workers: The most threads that run functions at once. They start when they are needed.
        name: The middle of the threads' names, which are `onbeat-<name>-<number>`.

    Raises:
        ConfigError: An argument is invalid. The methods raise it too, and for a coroutine function.
            After `shutdown`, they raise `RuntimeError` for new work.
    """

    _clock = TimerClock()

    def __init__(self, max_workers: int = 1, *, name: str = "timer") -> None:
        size = checked_count(max_workers, "max_workers", most=_MOST_WORKERS)
        if not isinstance(name, str) or not name:
            raise ConfigError(f'name={short_repr(name)} is not allowed; use text such as "cache"')
        self._pool = TimerPool(size, name, self._clock)

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> ScheduledFuture[T]:
        """Run `fn(*args, **kwargs)` as soon as a thread is free, and return its future."""
        return self._add(_bind(fn, args, kwargs), Due(self._clock.monotonic()))

    def schedule(
        self, delay: Duration, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> ScheduledFuture[T]:
        """Run `fn(*args, **kwargs)` once, after `delay`, and return its future.

        The delay follows the monotonic clock, so setting the system's time does not affect it.
        """
        return self._add(_bind(fn, args, kwargs), Due.after(delay, "delay", self._clock))

    def schedule_at(
        self, instant: datetime, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> ScheduledFuture[T]:
        """Run `fn(*args, **kwargs)` once, at an aware datetime, and return its future.

        It runs when the wall clock reaches `instant`, however the clock is set meanwhile, and at
        once if `instant` is past.
        """
        return self._add(_bind(fn, args, kwargs), Due.at(instant, "instant", self._clock))

    def at_fixed_rate(
        self, period: Duration, fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> ScheduledFuture[None]:
        """Run `fn(*args, **kwargs)` after 1, 2, 3... periods, until its future is cancelled.

        The runs do not drift and never overlap. Those that fall behind follow back to back.
        """
        return self.using().at_fixed_rate(period, fn, *args, **kwargs)

    def with_fixed_delay(
        self, delay: Duration, fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> ScheduledFuture[None]:
        """Run `fn(*args, **kwargs)` after `delay`, and again `delay` after the end of each run.

        It repeats until its future is cancelled.
        """
        return self.using().with_fixed_delay(delay, fn, *args, **kwargs)

    def using(
        self,
        *,
        first: Duration | datetime | None = None,
        catch_up: bool | None = None,
        from_start: bool = False,
        stop_on_error: bool = False,
    ) -> "Repeater":
        """Return a `Repeater`, which starts repeating timers with these options.

        Args:
            first: The delay or the instant of the first run; 0 is now. The default is one period or
                delay.
            catch_up: For a fixed rate. False merges the overdue runs into one.
            from_start: For a fixed delay. True measures it from the start of each run.
            stop_on_error: True ends the repetition at an exception, which its future then holds.

        Raises:
            ConfigError: An option is invalid.
        """
        if first is not None:
            _first_due(first, self._clock)  # A bad value is reported where it was written.
        return Repeater(
            self,
            first,
            None if catch_up is None else checked_switch(catch_up, "catch_up"),
            checked_switch(from_start, "from_start"),
            checked_switch(stop_on_error, "stop_on_error"),
        )

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuse new work, and cancel the repeating timers. Runs in progress finish.

        It does not block when one of the executor's own timers calls it.

        Args:
            wait: Block until every timer that is left has run, however far off that is.
            cancel_futures: Also cancel the one-shot timers that have not started.
        """
        self._pool.close(lambda _: cancel_futures)
        if wait:
            self._pool.join()

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> Literal[False]:
        if exc_type is not None:  # An error or Ctrl-C must not wait behind a far-off timer.
            self._pool.close_early()
        self.shutdown()
        return False

    def _add(
        self, call: partial[T], due: Due, repetition: Repetition | None = None
    ) -> ScheduledFuture[T]:
        timer = Timer(call, due, repetition, self._clock)
        self._pool.add(timer)
        return timer.future


@dataclass(frozen=True)
class Repeater:
    """Starts any number of repeating timers, with the options of `ScheduledExecutor.using`.

    >>> from onbeat import ScheduledExecutor
    >>> with ScheduledExecutor() as timers:
    ...     poll = timers.using(first="10m").at_fixed_rate("1h", print, "poll")
    ...     poll.remaining() <= 600
    True
    >>> poll.cancelled()
    True
    """

    _executor: ScheduledExecutor
    _first: Duration | datetime | None
    _catch_up: bool | None
    _from_start: bool
    _stop_on_error: bool

    def at_fixed_rate(
        self, period: Duration, fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> ScheduledFuture[None]:
        """Do as `ScheduledExecutor.at_fixed_rate` does, with these options.

        It raises `ConfigError` if `from_start` is set.
        """
        if self._from_start:
            raise ConfigError("from_start=True does not fit a fixed rate; use with_fixed_delay")
        return self._start(_bind(fn, args, kwargs), period, "period", "grid")

    def with_fixed_delay(
        self, delay: Duration, fn: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> ScheduledFuture[None]:
        """Do as `ScheduledExecutor.with_fixed_delay` does, with these options.

        It raises `ConfigError` if `catch_up` is True.
        """
        if self._catch_up:
            raise ConfigError("catch_up=True does not fit a fixed delay; use at_fixed_rate")
        mode: RepeatMode = "after-start" if self._from_start else "after-finish"
        return self._start(_bind(fn, args, kwargs), delay, "delay", mode)

    def _start(
        self,
        call: partial[Any],
        interval: Duration,
        option: str,
        mode: RepeatMode,
    ) -> ScheduledFuture[None]:
        if inspect.isgeneratorfunction(call) or inspect.isasyncgenfunction(call):
            raise ConfigError(
                f"{short_repr(call.func)} is a generator, whose body a call does not run; "
                "remove `yield`"
            )
        seconds = to_millis(interval, option, at_least=1) / SECOND
        due = _first_due(interval if self._first is None else self._first, self._executor._clock)
        repetition = Repetition(seconds, mode, self._catch_up is not False, self._stop_on_error)
        return self._executor._add(call, due, repetition)


def _first_due(first: Duration | datetime, clock: TimerClock) -> Due:
    if isinstance(first, datetime):
        return Due.at(first, "first", clock)
    return Due.after(first, "first", clock)


def _bind(fn: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> partial[T]:
    if not callable(fn):
        raise ConfigError(
            f"{short_repr(fn)} is not callable; give the function, then its arguments"
        )
    if inspect.iscoroutinefunction(fn):
        raise ConfigError(
            f"{short_repr(fn)} is a coroutine function, which a timer would never await; "
            "give a plain function, such as lambda: asyncio.run(fn())"
        )
    return partial(fn, *args, **kwargs)
