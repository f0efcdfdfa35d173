"""A scheduler's way to the queue, for its tasks."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from onbeat import producer
from onbeat.admin import Admin
from onbeat.model.clock import Clock
from onbeat.model.operations import CancelResult, Standing, Submission, When
from onbeat.stores.protocols import Store

T = TypeVar("T")


class Queue:
    def __init__(
        self, admin: Callable[[], Admin], nudge: Callable[[bool], None], timezone: str
    ) -> None:
        """`nudge` wakes this process's own node, which not every store can do."""
        self.admin = admin
        self._nudge = nudge
        self.timezone = timezone
        self.clock = Clock()
        self.aliases: dict[str, tuple[str, ...]] = {}
        # From `connection=` to the one to use, which a framework's open transaction may supply.
        self.joined: Callable[[object], AbstractContextManager[object]] = nullcontext
        # The same for a coroutine: a framework knows on which thread its transaction is.
        self.awaited = awaited

    def store(self) -> Store:
        return self.admin()._store

    def enqueue(self, submissions: list[Submission], connection: object) -> list[str]:
        with self.joined(connection) as connection:
            ids = producer.submit(self.store(), submissions, self.aliases, connection)
        if connection is None and producer.any_due_soon(submissions):
            self._nudge(False)
        return ids

    def withdraw(self, names: tuple[str, ...], key: str, connection: object) -> CancelResult:
        with self.joined(connection) as connection:
            return producer.withdraw(self.store(), names, key, connection)

    def put_schedules(self, schedules: list[Standing]) -> None:
        self.store().put_schedules(schedules)
        self._nudge(True)

    def reschedule(self, names: tuple[str, ...], key: str, when: When, connection: object) -> bool:
        with self.joined(connection) as connection:
            moved = {self.store().reschedule(name, key, when, connection) for name in names}
        if True in moved and connection is None:
            self._nudge(False)
        return True in moved


async def awaited(call: Callable[[Any], T], connection: Any) -> T:
    """Make a store call from a coroutine. `call` takes the connection to use."""
    if connection is None:
        return await asyncio.to_thread(call, None)
    if hasattr(connection, "run_sync"):  # SQLAlchemy's AsyncSession or AsyncConnection.
        result: T = await connection.run_sync(call)
        return result
    # A blocking connection may be tied to its thread, so it is used where it is.
    return call(connection)
