"""Evenly spaced firings, on a grid that no restart moves."""

from datetime import UTC, tzinfo
from functools import lru_cache
from math import lcm
from typing import Any

from onbeat.model.durations import DAY, format_millis
from onbeat.triggers.base import EARLIEST, LATEST, Rhythm
from onbeat.triggers.bitmaps import WHOLE_DAY, Firings, midnight_of
from onbeat.triggers.words import duration_amounts, every


class GridSchedule(Rhythm):
    """`origin` is any one firing. It is the trigger's `start`, and is stored as that."""

    local = False

    def __init__(self, interval_ms: int, origin: int = 0) -> None:
        self.interval_ms = interval_ms
        self._origin = origin

    def next_after(self, ms: int) -> int | None:
        firing = self._floor(max(ms, EARLIEST - 1)) + self.interval_ms
        return firing if firing <= LATEST else None

    def last_until(self, ms: int) -> int | None:
        firing = self._floor(min(ms, LATEST))
        return firing if firing >= EARLIEST else None

    def count(self, after: int, until: int) -> int:
        after, until = max(after, EARLIEST - 1), min(until, LATEST)
        return max(0, (self._floor(until) - self._floor(after)) // self.interval_ms)

    def firings_on(self, day: int) -> Firings:
        first = (self._origin - midnight_of(day)) % self.interval_ms
        # The grid returns to the same millisecond of a second after this long.
        period = lcm(self.interval_ms, 1000)
        comb = _comb(period // 1000)
        return Firings(
            (firing % 1000, comb << firing // 1000 & WHOLE_DAY)
            for firing in range(first, min(first + period, DAY), self.interval_ms)
        )

    def _floor(self, ms: int) -> int:
        return ms - (ms - self._origin) % self.interval_ms

    @property
    def data(self) -> dict[str, Any]:
        return {"kind": "every", "interval_ms": self.interval_ms, "mode": "grid"}

    @property
    def text(self) -> str:
        return f"every {format_millis(self.interval_ms)}"

    @property
    def phrase(self) -> str:
        return every(duration_amounts(self.interval_ms))

    @property
    def zone(self) -> tzinfo:
        return UTC


@lru_cache(maxsize=256)
def _comb(step: int) -> int:
    """Every `step`th second of a day."""
    comb = 1
    while step < DAY // 1000:
        comb |= comb << step
        step *= 2
    return comb & WHOLE_DAY
