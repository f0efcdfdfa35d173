"""The store's clock, as an offset from this process's monotonic one."""

import math
from threading import Lock

from onbeat.model.clock import Clock


class StoreTime:
    def __init__(self, clock: Clock, tolerance: float) -> None:
        self._clock = clock
        self._tolerance = tolerance * 1000
        self._offset: float | None = None
        self._highest = math.inf
        self._lock = Lock()
        # When, on the monotonic clock, the store's last jumped; and by how many milliseconds.
        self.stepped_at = -math.inf
        self.stepped_by = 0

    def observe(self, store_now: int, asked_at: float) -> None:
        """Learn from a reading that was taken between `asked_at` and now.

        The offset stays at the low end of what the readings allow, so a wait never ends early.
        """
        received = self._clock.monotonic()
        lowest, highest = store_now - received * 1000, store_now + 1 - asked_at * 1000
        with self._lock:
            if self._offset is None:
                self._offset, self._highest = lowest, highest
                return
            jump = max(lowest - self._highest, 0) + min(highest - self._offset, 0)
            if abs(jump) > self._tolerance:
                self.stepped_at, self.stepped_by = received, round(jump)
            if not lowest <= self._offset <= highest:
                self._offset = lowest
            self._highest = highest

    def now(self) -> int:
        # With half a microsecond more, so that float error cannot cost a whole millisecond.
        return math.floor(self._exactly_now() + 0.0005)

    def until(self, instant: float) -> float:
        """Seconds until the store's clock reaches `instant`."""
        return 0 if instant <= self.now() else max(instant - self._exactly_now(), 0) / 1000

    def skew(self) -> int:
        """This host's wall clock minus the store's."""
        return 0 if self._offset is None else self._clock.wall() - self.now()

    def _exactly_now(self) -> float:
        return self._clock.monotonic() * 1000 + (self._offset or 0)
