"""How many runs of a task or a partition may start, given its rate, its past starts and its holds.

A rate is kept as a log of recent starts, since a token bucket lets twice its size through in one
period. In a long log, starts that are close together count as the later one, which delays others by
at most 1/64 of the period and never lets more through. The log's text is a stored format.
"""

import math
from collections.abc import Iterable

from onbeat._core.limits import LimitEntry, Rate

_EXACT_ENTRIES = 64


class Allowance:
    """What one task or partition may start at the time `now`."""

    def __init__(
        self,
        rate: Rate | None,
        logs: Iterable[LimitEntry],
        holds: Iterable[LimitEntry],
        now: int,
    ) -> None:
        """The first of `logs` is the one to write, and the others are those of old names."""
        self._rate = rate
        self._now = now
        self.held_until = max((hold.until for hold in holds), default=0)
        # Whether `log` has anything new to say.
        self.has_changed = False
        self._own: list[tuple[int, int]] = []
        self._others: list[tuple[int, int]] = []
        if rate:
            self._own, *others = (self._recent(log, rate) for log in logs)
            self._others = [entry for log in others for entry in log if entry[0] <= now]
            # After a step back of the clock, these would stay in the log until it caught up.
            if self._own and self._own[-1][0] > now:
                self._own = [(min(at, now), count) for at, count in self._own]
                self.has_changed = True

    def room(self) -> float:
        """How many runs may start now, which is infinite with no rate."""
        if self.held_until > self._now:
            return 0
        return max(self._unused(self._rate), 0) if self._rate else math.inf

    def opens_at(self) -> int:
        """When the next run may start, which is now if there is room."""
        opens_at = self._now
        if self._rate and (unused := self._unused(self._rate)) <= 0:
            for at, count in sorted(self._own + self._others):
                if (unused := unused + count) > 0:
                    opens_at = at + self._rate.period
                    break
        return max(opens_at, self.held_until)

    def count(self, starts: int) -> None:
        """Record runs that start now."""
        if not (self._rate and starts):
            return
        log, now = self._own, self._now
        step = max(self._rate.period // _EXACT_ENTRIES, 1) if len(log) >= _EXACT_ENTRIES else 1
        if log and log[-1][0] // step == now // step:
            starts += log.pop()[1]
        log.append((now, starts))
        self.has_changed = True

    def log(self, bucket: str, key: str) -> LimitEntry:
        """The entry to store, if it `has_changed`."""
        text = " ".join(f"{at}:{count}" for at, count in self._own)
        return LimitEntry(bucket, key, self._now + (self._rate.period if self._rate else 0), text)

    def _unused(self, rate: Rate) -> int:
        return rate.starts - sum(count for _, count in self._own + self._others)

    def _recent(self, log: LimitEntry, rate: Rate) -> list[tuple[int, int]]:
        pairs = (entry.partition(":") for entry in log.text.split())
        since = self._now - rate.period
        return [(int(at), int(count)) for at, _, count in pairs if int(at) > since]
