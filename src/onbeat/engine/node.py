"""Wires one node's services together. It starts no thread: a driver turns the services."""

import asyncio
from collections.abc import Callable, Iterable
from random import Random

from onbeat.engine.dispatcher import Dispatcher
from onbeat.engine.executor import Executor
from onbeat.engine.heartbeat import Heartbeat
from onbeat.engine.janitor import Janitor
from onbeat.engine.outbox import Outbox
from onbeat.engine.planner import Planner
from onbeat.engine.presence import Presence
from onbeat.engine.pruner import Pruner
from onbeat.engine.returner import Returner
from onbeat.engine.service import Service
from onbeat.engine.settings import Roster, Settings
from onbeat.engine.wakeups import WakeUps
from onbeat.engine.watchdog import Watchdog
from onbeat.model.clock import Clock
from onbeat.model.operations import Topic
from onbeat.model.records import Run
from onbeat.stores.protocols import Store


class EngineNode:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        roster: Callable[[], Roster],
        *,
        clock: Clock | None = None,
        random: Random | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.presence = presence = Presence(store, settings, clock or Clock(), random or Random())
        self._pruner = Pruner(presence)
        self.returner = Returner(presence, self._on_written)
        self.outbox = Outbox(store, self._on_written, self.returner.divert)
        self.executor = Executor(presence, self.outbox, self._on_free, self._on_written, loop)
        self.heartbeat = Heartbeat(presence, roster, self._wake_followers)
        self.watchdog = Watchdog(presence, self.executor)
        self.planner = Planner(presence, self.outbox, self._on_written)
        self.dispatcher = Dispatcher(
            presence, self.outbox, self.returner.outbox, self.executor, self.heartbeat.alarm.set
        )
        self.janitor = Janitor(presence, self._pruner, self._on_written)
        self.wake_ups = WakeUps(presence, self._on_topic)
        self.services: list[Service] = [
            self.heartbeat,
            self.watchdog,
            self.planner,
            self.dispatcher,
            self.returner,
            self.janitor,
            self.wake_ups,
        ]

    def begin_stop(self, grace: float) -> None:
        """Take no more work, and tell handlers to stop after `grace` seconds. Then leave."""
        presence = self.presence
        ends = presence.clock.monotonic() + grace
        presence.grace_ends = (
            ends if presence.grace_ends is None else min(ends, presence.grace_ends)
        )
        self._wake_followers()

    def _wake_followers(self) -> None:
        for service in self.services:
            if service is not self.heartbeat:
                service.alarm.set()

    def _on_free(self) -> None:
        # Reading is free, where setting takes a lock.
        if not self.dispatcher.alarm.is_set():
            self.dispatcher.alarm.set()

    def _on_written(self, runs: Iterable[Run]) -> None:
        runs = list(runs)
        self.dispatcher.note(runs)
        if self._pruner.note(runs):
            self.janitor.alarm.set()

    def _on_topic(self, topic: Topic) -> None:
        if topic == "jobs":
            self.planner.alarm.set()
        else:
            self.dispatcher.look()
