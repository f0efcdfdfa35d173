"""What listeners can hear of, and how they are told."""

import inspect
import logging
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from msgspec import Struct

from onbeat.model.errors import ConfigError, shown

log = logging.getLogger("onbeat")


class Event(Struct, frozen=True, kw_only=True):
    """The base of all events. Listen for it to hear of everything."""


class LockEvent(Event, frozen=True, kw_only=True):
    name: str


class LockAcquired(LockEvent, frozen=True, kw_only=True):
    at_most: timedelta


class LockSkipped(LockEvent, frozen=True, kw_only=True):
    # None where the store does not say.
    holder: str | None


class LockReleased(LockEvent, frozen=True, kw_only=True):
    held_for: timedelta


class LockLost(LockEvent, frozen=True, kw_only=True):
    held_for: timedelta
    reason: str


E = TypeVar("E", bound=Event)


class Emitter:
    def __init__(self) -> None:
        # Replaced whole, so that emitting needs no lock.
        self._listeners: tuple[tuple[type[Event], Callable[[Any], object]], ...] = ()

    def on(self, kind: type[E]) -> Callable[[Callable[[E], object]], Callable[[E], object]]:
        if not (isinstance(kind, type) and issubclass(kind, Event)):
            raise ConfigError(f"{shown(kind)} is not an event; give a class from onbeat.events")

        def register(listener: Callable[[E], object]) -> Callable[[E], object]:
            if not callable(listener) or inspect.iscoroutinefunction(listener):
                raise ConfigError(f"a listener must be a plain function, not {shown(listener)}")
            self._listeners += ((kind, listener),)
            return listener

        return register

    def emit(self, event: Event) -> None:
        for kind, listener in self._listeners:
            if isinstance(event, kind):
                try:
                    listener(event)
                except Exception:
                    log.exception("a listener for %s failed", type(event).__name__)
