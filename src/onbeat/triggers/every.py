"""The `Every` trigger."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, Self, TypeAlias, get_args

from onbeat.model.durations import Duration, format_millis, to_millis
from onbeat.model.errors import ConfigError, shown
from onbeat.triggers.base import Rhythm, Schedule
from onbeat.triggers.grid import GridSchedule
from onbeat.triggers.inputs import Instant
from onbeat.triggers.limited import LimitedTrigger
from onbeat.triggers.limits import Exclude, Limits, stored_limits
from onbeat.triggers.paced import PacedSchedule

SHORTEST_INTERVAL_MS = 10

Mode: TypeAlias = Literal["grid", "after-start", "after-finish"]


@dataclass(frozen=True, init=False, repr=False)
class Every(LimitedTrigger):
    """Fires each `interval` of elapsed time, which must be 10 ms or longer.

    In the "grid" mode it counts from `start`, or else from 1970-01-01 00:00 UTC: `Every("5m")`
    fires at :00, :05, :10 and so on, whenever the application started. In the modes "after-start"
    and "after-finish" it counts from the start or the finish of the last run.
    """

    interval: timedelta
    mode: Mode

    def __init__(
        self,
        interval: Duration,
        *,
        mode: Mode = "grid",
        start: Instant | None = None,
        end: Instant | None = None,
        times: int | None = None,
        exclude: Exclude = None,
    ) -> None:
        millis = to_millis(interval, "interval", at_least=SHORTEST_INTERVAL_MS)
        if mode not in get_args(Mode):
            raise ConfigError(
                f"mode={shown(mode)} is not a mode of Every; "
                'use "grid", "after-start" or "after-finish"'
            )
        limits = Limits.read(start, end, times, exclude)
        super().__init__(limits, interval=timedelta(milliseconds=millis), mode=mode)

    @classmethod
    def _from_data(cls, data: dict[str, Any]) -> Self:
        limits = stored_limits(data, interval_ms=int, mode=str)
        return cls(f"{data['interval_ms']}ms", mode=data["mode"], **limits)

    def __repr__(self) -> str:
        mode = None if self.mode == "grid" else self.mode
        return self._call(format_millis(self._interval_ms), mode=mode)

    def describe(self) -> str:
        if self.mode == "grid":
            return super().describe()
        return PacedSchedule(self.mode, self._interval_ms, self._limits).words

    @property
    def _interval_ms(self) -> int:
        return self.interval // timedelta(milliseconds=1)

    def _rhythm(self, timezone: str) -> Rhythm:
        return GridSchedule(self._interval_ms, self._limits.start or 0)

    def _schedule(self, default_timezone: str) -> Schedule:
        if self.mode == "grid":
            return super()._schedule(default_timezone)
        return PacedSchedule(self.mode, self._interval_ms, self._limits.settled(default_timezone))
