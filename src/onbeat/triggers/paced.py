"""Intervals that count from the last run, which only the engine knows."""

from datetime import UTC, tzinfo
from typing import Any, Literal, TypeAlias

from onbeat.model.durations import format_millis
from onbeat.triggers.base import Schedule
from onbeat.triggers.grid import GridSchedule
from onbeat.triggers.limits import Limits
from onbeat.triggers.sieve import Sieve
from onbeat.triggers.words import amount_words, duration_amounts

PacedMode: TypeAlias = Literal["after-start", "after-finish"]


class PacedSchedule(Schedule):
    """Has no firings of its own: the engine places each run, and counts them against `times`."""

    def __init__(self, mode: PacedMode, interval_ms: int, limits: Limits) -> None:
        self.mode = mode
        self.interval_ms = interval_ms
        self.times = limits.times
        self._limits = limits
        # Excluded time always ends on a whole second.
        self._seconds = Sieve(GridSchedule(1000), limits)

    def earliest_from(self, ms: int) -> int | None:
        """The first instant at or after `ms` that `start`, `end` and the exclusions allow."""
        ms = max(ms, self._seconds.first)
        return ms if self._seconds.allows(ms) else self._seconds.next_after(ms)

    def next_after(self, ms: int) -> int | None:
        """A preview: the first run if `start` is ahead, else the run after an instant one."""
        start = self._limits.start
        ahead = start is not None and start > ms
        return self.earliest_from(ms if ahead else ms + self.interval_ms)

    def last_until(self, ms: int) -> int | None:
        return None

    def count(self, after: int, until: int) -> int:
        return 0

    @property
    def expires(self) -> bool:
        return self._limits.expires

    @property
    def data(self) -> dict[str, Any]:
        own = {"kind": "every", "interval_ms": self.interval_ms, "mode": self.mode}
        return own | self._limits.data

    @property
    def text(self) -> str:
        lead = f"every {format_millis(self.interval_ms)} {self.mode.replace('-', ' ')}"
        return self._limits.text(lead, UTC)

    @property
    def words(self) -> str:
        interval = amount_words(duration_amounts(self.interval_ms))
        event = "starts" if self.mode == "after-start" else "finishes"
        return self._limits.words(f"{interval} after each run {event}", None)

    @property
    def zone(self) -> tzinfo:
        return UTC
