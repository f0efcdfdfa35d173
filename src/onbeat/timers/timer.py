"""One scheduled call: running it, and settling its future."""

import inspect
import itertools
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from onbeat.model.errors import ConfigError
from onbeat.timers.future import ScheduledFuture
from onbeat.timers.timing import Due, Repetition, TimerClock

log = logging.getLogger("onbeat.timers")

T = TypeVar("T")

_numbers = itertools.count()


class Timer(Generic[T]):
    """Whoever takes a timer off the queue must run it, put it back or `abandon` it.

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
        """Call the function, and say whether the future is still to be settled."""
        if self.repetition:
            return self._run_repeating(self.repetition)
        if self.future.set_running_or_notify_cancel():
            try:
                result = self._result()
            except BaseException as error:
                log.exception("Timer %s failed", _name(self._call.func))
                self.future.set_exception(error)
            else:
                self.future.set_result(result)
        return False

    def abandon(self) -> None:
        try:
            self.future.cancel()
        finally:
            # `wait` and `as_completed` do not see a cancellation until this is called.
            self.future.set_running_or_notify_cancel()

    def _result(self) -> T:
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
        future._mid_run = True
        try:
            if not future.cancelled():
                self._result()
        except BaseException as error:
            sequel = "; it will not run again" if repetition.stop_on_error else ""
            log.exception("Timer %s failed%s", _name(self._call.func), sequel)
            if repetition.stop_on_error:
                future._mid_run = False
                if future.set_running_or_notify_cancel():
                    future.set_exception(error)
                return False
        future._due = Due(repetition.following(due, started, clock.monotonic()))
        future._mid_run = False
        return True


def _name(function: Callable[..., Any]) -> str:
    # Not its repr, which may show arguments.
    return getattr(function, "__qualname__", type(function).__qualname__)
