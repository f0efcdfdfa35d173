"""A scheduler's way to the queue, for its tasks."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from onbeat import producer
from onbeat.model.operations import Submission, When
from onbeat.stores.protocols import Store

T = TypeVar("T")


class Queue:
    def __init__(self, store: Callable[[], Store], nudge: Callable[[], None]) -> None:
        """`nudge` wakes this process's own node, which not every store can do."""
        self.store = store
        self._nudge = nudge

    def enqueue(self, submissions: list[Submission], connection: object) -> list[str]:
        soon = producer.any_due_soon(submissions)
        ids = self.store().enqueue(submissions, soon, connection)
        if soon and connection is None:
            self._nudge()
        return ids

    def reschedule(self, task: str, key: str, when: When, connection: object) -> bool:
        moved = self.store().reschedule(task, key, when, connection)
        if moved and connection is None:
            self._nudge()
        return moved


async def awaited(call: Callable[[Any], T], connection: Any) -> T:
    """Make a store call from a coroutine. `call` takes the connection to use."""
    if connection is None:
        return await asyncio.to_thread(call, None)
    if hasattr(connection, "run_sync"):  # SQLAlchemy's AsyncSession or AsyncConnection.
        result: T = await connection.run_sync(call)
        return result
    # A blocking connection may be tied to its thread, so it is used where it is.
    return call(connection)
