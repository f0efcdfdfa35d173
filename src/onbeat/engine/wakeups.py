"""Passes the store's wake-ups on to the services. Without them the services poll."""

from collections.abc import Callable
from typing import get_args

from onbeat.engine.presence import Presence
from onbeat.engine.service import IDLE, Service, log
from onbeat.model.errors import StoreError
from onbeat.model.operations import Topic
from onbeat.stores.protocols import Listener

_RETRY = 2.0


class WakeUps(Service):
    def __init__(self, presence: Presence, on_topic: Callable[[Topic], None]) -> None:
        super().__init__(presence.clock, presence.outages)
        self._presence = presence
        self._on_topic = on_topic
        self._listener: Listener | None = None
        # Seconds that a step may block. A driver that steps a fake clock sets it to zero.
        self.patience = 0.2

    def step(self) -> float:
        if not self._presence.working_lease():
            self.close()
            return IDLE
        try:
            if self._listener:
                topics = self._listener.wait(self.patience)
            else:
                self._listener = self._presence.store.listen()
                # Anything may have happened while nobody listened.
                topics = set(get_args(Topic))
        except StoreError as error:
            log.debug("wake-ups are interrupted: %s", error)
            self.close()
            return _RETRY
        self._presence.listening = self._listener is not None
        for topic in sorted(topics):
            self._on_topic(topic)
        return 0 if self._listener and self.patience else IDLE

    def close(self) -> None:
        self._presence.listening = False
        if self._listener:
            self._listener.close()
            self._listener = None
