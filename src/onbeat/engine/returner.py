"""Writes the outcomes that may have to wait for an application's transaction."""

from collections.abc import Callable, Iterable

from onbeat.engine.outbox import Outbox
from onbeat.engine.presence import Presence
from onbeat.engine.service import IDLE, Service
from onbeat.model.records import Run


class Returner(Service):
    """A keyed run cannot return to pending while an enqueue of its key is uncommitted.

    On a thread of its own, that wait holds up neither windows nor other outcomes.
    """

    def __init__(self, presence: Presence, on_written: Callable[[Iterable[Run]], None]) -> None:
        super().__init__(presence.clock, presence.outages)
        self.outbox = Outbox(presence.store, on_written)

    def divert(self, run: Run) -> bool:
        """Take the outcome, if it is of that kind."""
        if run.key is None or run.state != "pending":
            return False
        self.outbox.put(run)
        self.alarm.set()
        return True

    def step(self) -> float:
        self.outbox.flush()
        return IDLE
