"""When a timer is due, and when it is due again. Times are seconds."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

from onbeat.model.clock import Clock
from onbeat.model.durations import SECOND, Duration, to_millis
from onbeat.model.instants import to_epoch


class TimerClock(Clock):
    # `wall` rounds to a millisecond, which would let a timer start before its instant.
    epoch: Callable[[], float] = staticmethod(time.time)


class Due(NamedTuple):
    """A point on the monotonic clock, or on the wall clock if there is an `epoch`."""

    monotonic: float
    """With an `epoch`, a forecast that holds unless the wall clock is stepped."""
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
    period: float
    mode: Literal["grid", "after-start", "after-finish"]
    catch_up: bool
    stop_on_error: bool
    _origin: float | None = None
    _beat: int = 0

    def following(self, due: float, started: float, finished: float) -> float:
        """When to run next, given the monotonic times of the run that has just ended."""
        if self.mode == "after-start":
            return started + self.period
        if self.mode == "after-finish":
            return finished + self.period
        if self._origin is None:
            self._origin = due
        if not self.catch_up:
            # That run stood for every beat that had passed when it started.
            self._beat = max(self._beat, int((started - self._origin) / self.period))
        self._beat += 1
        # Multiplied, because a running sum would gather rounding errors.
        return self._origin + self._beat * self.period
