"""The handle on a timer."""

from concurrent.futures import Future
from typing import TypeVar

from onbeat.timers.timing import Due, TimerClock

T = TypeVar("T")


class ScheduledFuture(Future[T]):
    """A `Future` that knows when it is due.

    That of a repeating timer stays pending from run to run, so it can be cancelled at any time.
    """

    def __init__(self, due: Due, clock: TimerClock) -> None:
        super().__init__()
        self._due = due
        self._clock = clock
        self._mid_run = False

    def remaining(self) -> float:
        """Seconds until the next run. Once that is due, and while it runs, zero or less."""
        return self._due.remaining(self._clock)

    def running(self) -> bool:
        return self._mid_run or super().running()
