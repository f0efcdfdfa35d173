"""Waiting timers in the order that they fall due, on two clocks."""

import heapq
from typing import Any

from onbeat.timers.timer import Timer
from onbeat.timers.timing import TimerClock

# Nothing announces a step of the wall clock, so it is read this often while a timer follows it.
WALL_CHECK_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 3600.0
_SPARE_ENTRIES = 64


class TimerQueue:
    """Not thread-safe. A heap for each clock, because a step reorders one against the other."""

    def __init__(self, clock: TimerClock) -> None:
        self._clock = clock
        self._timers: dict[int, Timer[Any]] = {}
        self._monotonic: list[tuple[float, int]] = []
        self._wall: list[tuple[float, int]] = []

    def __len__(self) -> int:
        return len(self._timers)

    def timers(self) -> list[Timer[Any]]:
        return list(self._timers.values())

    def add(self, timer: Timer[Any]) -> None:
        self._timers[timer.number] = timer
        if timer.due.epoch is None:
            heapq.heappush(self._monotonic, (timer.due.monotonic, timer.number))
        else:
            heapq.heappush(self._wall, (timer.due.epoch, timer.number))

    def remove(self, number: int) -> Timer[Any] | None:
        timer = self._timers.pop(number, None)
        # Sweeping only when half are stale keeps the average cost of a removal constant.
        if len(self._monotonic) + len(self._wall) > 2 * len(self._timers) + _SPARE_ENTRIES:
            for heap in (self._monotonic, self._wall):
                heap[:] = [entry for entry in heap if entry[1] in self._timers]
                heapq.heapify(heap)
        return timer

    def pop_due(self) -> Timer[Any] | float:
        """The most overdue timer, or else the seconds to wait. The queue must not be empty."""
        heads = []
        for heap, now in (
            (self._monotonic, self._clock.monotonic),
            (self._wall, self._clock.epoch),
        ):
            while heap and heap[0][1] not in self._timers:
                heapq.heappop(heap)
            if heap:
                heads.append((heap[0][0] - now(), heap[0][1], heap))
        remaining, number, heap = min(heads)
        if remaining > 0:
            return min(remaining, WALL_CHECK_SECONDS if self._wall else _LONGEST_WAIT_SECONDS)
        heapq.heappop(heap)
        return self._timers.pop(number)
