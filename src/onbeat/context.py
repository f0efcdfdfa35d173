"""What a handler knows about the run that it is serving."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from datetime import datetime
from threading import Event, Lock
from typing import TYPE_CHECKING

from onbeat.model.clock import Clock
from onbeat.model.durations import Duration, to_millis
from onbeat.model.errors import Cancelled, ConfigError, OnbeatError
from onbeat.model.instants import from_epoch
from onbeat.model.names import node_name
from onbeat.model.records import Run
from onbeat.policies.outcomes import Stop

if TYPE_CHECKING:
    from sqlalchemy import Connection


class StopSignal:
    """The engine's request that a handler stop, and whether the handler has heard it."""

    __slots__ = ("_event", "_lock", "cause", "interrupt", "noticed")

    def __init__(self) -> None:
        self.cause: Stop | None = None
        self.noticed = False
        # Set by a pool that can break into its handler.
        self.interrupt: Callable[[], object] | None = None
        self._event: Event | None = None
        self._lock = Lock()

    def send(self, cause: Stop) -> None:
        with self._lock:
            if self.cause:
                return
            self.cause = cause
            if self._event:
                self._event.set()
        if self.interrupt:
            self.interrupt()

    def event(self) -> Event:
        """Made on demand: few handlers sleep, and an event costs more than the rest of a run."""
        with self._lock:
            self._event = self._event or Event()
            if self.cause:
                self._event.set()
            return self._event


class RunContext:
    """The run in progress, as `current_run()` returns it."""

    __slots__ = (
        "_clock",
        "_completed",
        "_completing",
        "_run",
        "_skip_reason",
        "_stop",
        "_transact",
        "_transacted",
    )

    def __init__(
        self,
        run: Run,
        stop: StopSignal,
        clock: Clock,
        transact: Callable[["RunContext"], AbstractContextManager["Connection"]],
    ) -> None:
        self._run = run
        self._stop = stop
        self._transact = transact
        self._transacted = self._completing = self._completed = False
        self._clock = clock
        # Set when the job's lock was held elsewhere, so that the handler did nothing.
        self._skip_reason: str | None = None

    def __repr__(self) -> str:
        return f"<run {self.id} of {self.job!r}, due {self.due.isoformat()}>"

    @property
    def id(self) -> str:
        """The same on every attempt, so it can serve as an idempotency key."""
        return self._run.id

    @property
    def job(self) -> str:
        return self._run.job

    @property
    def due(self) -> datetime:
        """The scheduled instant, in UTC, however late the run is."""
        return from_epoch(self._run.due)

    @property
    def attempt(self) -> int:
        """Counts from 1."""
        return self._run.attempt

    @property
    def token(self) -> int:
        """A fencing token: higher than that of any earlier claim in the namespace."""
        return self._run.token

    @property
    def node(self) -> str:
        """The name of this node."""
        return node_name(self._run.node or "")

    @property
    def key(self) -> str | None:
        return self._run.key

    @property
    def shard(self) -> int:
        return self._run.shard

    @property
    def shards(self) -> int:
        return self._run.shards

    @property
    def cancelled(self) -> bool:
        """Whether the run has been told to stop."""
        if self._stop.cause is None:
            return False
        self._stop.noticed = True
        return True

    def check(self) -> None:
        """Raise `Cancelled` if the run has been told to stop."""
        if self.cancelled and self._stop.cause:
            raise Cancelled(self._stop.cause.value)

    def transaction(self) -> AbstractContextManager["Connection"]:
        """A connection to the store's database, whose writes commit with the run's completion.

        Leaving the block commits both, or raises `LeaseLost` and writes nothing.
        """
        return self._transact(self)

    def sleep(self, duration: Duration) -> None:
        """Wait, but raise `Cancelled` as soon as the run is told to stop."""
        seconds = to_millis(duration, "duration") / 1000
        if self._stop.interrupt and _on_event_loop():
            raise ConfigError(
                "sleep() would block the event loop; use `await asyncio.sleep(...)`, "
                "which is cancelled when the run is told to stop"
            )
        self._clock.wait(self._stop.event(), seconds)
        self.check()


active_run: ContextVar[RunContext] = ContextVar("onbeat_run")


def current_run() -> RunContext:
    """The run that the calling handler is serving."""
    try:
        return active_run.get()
    except LookupError:
        raise OnbeatError(
            "current_run() was called outside a run; it works in a handler that onbeat started, "
            "and in threads that are given its context (contextvars.copy_context().run)"
        ) from None


def _on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
