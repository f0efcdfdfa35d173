"""Calls the listeners, on a thread of its own, so that a slow one holds up no work."""

from collections import deque
from collections.abc import Iterable

from onbeat.engine.presence import Presence
from onbeat.engine.service import IDLE, Service, log
from onbeat.model.emitter import Emitter
from onbeat.model.events import Event

_MOST_WAITING = 100_000


class Herald(Service):
    def __init__(self, presence: Presence, emitter: Emitter) -> None:
        super().__init__(presence.clock, presence.outages)
        self.emitter = emitter
        self._waiting: deque[Event] = deque()

    def announce(self, events: Iterable[Event]) -> None:
        """Any thread may call it. With no listener, `events` is not even read."""
        for event in events if self.emitter else ():
            if not self.emitter.hears(type(event)):
                continue
            if len(self._waiting) < _MOST_WAITING:
                self._waiting.append(event)
                self.alarm.set()
            elif self._throttle.allows("full"):
                log.error("listeners are %d events behind, so events are dropped", _MOST_WAITING)

    def step(self) -> float:
        while self._waiting:
            self.emitter.emit(self._waiting.popleft())
            self.progress_at = self._clock.monotonic()
        return IDLE
