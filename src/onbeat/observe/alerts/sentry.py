"""The watcher: a service of a node, or a thread of its own beside a console."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from random import Random
from threading import Event, Thread

from onbeat.admin import Admin
from onbeat.engine.node import EngineNode
from onbeat.engine.service import IDLE, OutageLog, Service
from onbeat.model.clock import Clock
from onbeat.observe.alerts import pacing
from onbeat.observe.alerts.book import Book, Front
from onbeat.observe.alerts.channels import Channels
from onbeat.observe.alerts.courier import Courier
from onbeat.observe.alerts.lookout import Lookout

# Of a pause. Watchers wake at different times, so that they seldom race for a turn.
_JITTER = 0.1
# Seconds for a round to end, so that the store is not closed under it.
_LAST_ROUND = 2.0


class Sentry(Service):
    vital = False

    def __init__(
        self,
        admin: Admin,
        channels: Channels,
        clock: Clock,
        outages: OutageLog,
        random: Random,
        is_stopping: Callable[[], bool] = lambda: False,
    ) -> None:
        super().__init__(clock, outages)
        self._store = admin._store
        self._random = random
        self._is_stopping = is_stopping
        self._book = book = Book(self._store)
        self._lookout = Lookout(admin, book, clock, random)
        self._couriers = [
            Courier(channel, book, admin.namespace, clock, self.alarm.set) for channel in channels
        ]
        self._poll_at = -math.inf

    def step(self) -> float:
        for courier in self._couriers:
            if courier.has_news:
                courier.record(self._now())
        # A send that the exit cut off would be repeated, so what is left goes to other watchers.
        if self._is_stopping():
            return IDLE
        if self._clock.monotonic() >= self._poll_at:
            wait = self._poll() + self._random.random() * _JITTER * pacing.PAUSE
            self._poll_at = self._clock.monotonic() + wait / 1000
        return max(self._poll_at - self._clock.monotonic(), 0)

    def _poll(self) -> int:
        """Return the milliseconds until the next."""
        front, now = self._read()
        if sum(courier.keep_enrolled(front, now) for courier in self._couriers):
            front, now = self._read()
        if not pacing.until_look(front.turn.value, now):
            self._lookout.look(front.turn, now)
            for cursor in front.cursors.values():
                if pacing.is_abandoned(cursor.value, now):
                    self._book.forget(cursor)
            front, now = self._read()
        for courier in self._couriers:
            if not self._is_stopping():
                courier.dispatch(front, now)
        return min(pacing.until_look(front.turn.value, now), pacing.PAUSE)

    def _read(self) -> tuple[Front, int]:
        # The clock last, or a wait that another has just set could look too long to be true.
        return self._book.front(), self._now()

    def _now(self) -> int:
        return self._store.members().now


def post_sentry(node: EngineNode, admin: Admin, channels: Channels) -> Sentry:
    """Add one to the services of a node that has not started."""
    presence = node.presence
    sentry = Sentry(
        admin,
        channels,
        presence.clock,
        presence.outages,
        presence.random,
        lambda: presence.grace_ends is not None,
    )
    node.services.append(sentry)
    return sentry


@contextmanager
def watching(admin: Admin, channels: Channels) -> Iterator[None]:
    """Watch the cluster from its store alone, which also notices the death of its last node."""
    if not channels:
        yield
        return
    clock, stopped = Clock(), Event()
    sentry = Sentry(admin, channels, clock, OutageLog(clock), Random(), stopped.is_set)

    def drive() -> None:
        while not stopped.is_set():
            delay = sentry.turn()
            # Checked again, because a turn clears the alarm.
            if not stopped.is_set():
                sentry.alarm.wait(delay)

    thread = Thread(target=drive, name="onbeat-sentry", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        sentry.alarm.set()
        thread.join(_LAST_ROUND)
