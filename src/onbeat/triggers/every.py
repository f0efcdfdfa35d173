"""Fixed intervals, on a grid that no restart moves."""

from dataclasses import dataclass
from datetime import UTC, timedelta, tzinfo
from typing import Any, Literal, Self

from onbeat.model.durations import Duration, format_millis, to_millis
from onbeat.model.errors import ConfigError, shown
from onbeat.triggers.base import EARLIEST, LATEST, Schedule, Trigger
from onbeat.triggers.stored import check_fields

SHORTEST_INTERVAL_MS = 10


@dataclass(frozen=True, init=False, repr=False)
class Every(Trigger):
    """Fires at each multiple of `interval`, counted from 1970-01-01 00:00 UTC.

    `Every("5m")` fires at :00, :05, :10 and so on, whenever the application started. The interval
    is elapsed time, so time zones play no part. It must be 10 ms or longer.
    """

    interval: timedelta
    mode: Literal["grid"]

    def __init__(self, interval: Duration, *, mode: Literal["grid"] = "grid") -> None:
        millis = to_millis(interval, "interval", at_least=SHORTEST_INTERVAL_MS)
        if mode != "grid":
            raise ConfigError(f'mode={shown(mode)} is not a mode of Every; use "grid"')
        object.__setattr__(self, "interval", timedelta(milliseconds=millis))
        object.__setattr__(self, "mode", mode)

    def __repr__(self) -> str:
        return f"Every({format_millis(self._interval_ms)!r})"

    @property
    def _interval_ms(self) -> int:
        return self.interval // timedelta(milliseconds=1)

    def _schedule(self, default_timezone: str) -> Schedule:
        return GridSchedule(self._interval_ms)


@dataclass(frozen=True)
class GridSchedule(Schedule):
    interval_ms: int

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Self:
        check_fields(data, interval_ms=int, mode=str)
        return cls(Every(f"{data['interval_ms']}ms", mode=data["mode"])._interval_ms)

    def next_after(self, ms: int) -> int | None:
        firing = (max(ms, EARLIEST - 1) // self.interval_ms + 1) * self.interval_ms
        return firing if firing <= LATEST else None

    def last_until(self, ms: int) -> int | None:
        firing = min(ms, LATEST) // self.interval_ms * self.interval_ms
        return firing if firing >= EARLIEST else None

    def count(self, after: int, until: int) -> int:
        after, until = max(after, EARLIEST - 1), min(until, LATEST)
        return max(0, until // self.interval_ms - after // self.interval_ms)

    @property
    def data(self) -> dict[str, Any]:
        return {"kind": "every", "interval_ms": self.interval_ms, "mode": "grid"}

    @property
    def text(self) -> str:
        return f"every {format_millis(self.interval_ms)}"

    @property
    def zone(self) -> tzinfo:
        return UTC
