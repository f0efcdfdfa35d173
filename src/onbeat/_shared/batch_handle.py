"""`Batch`, which follows the members of one batch."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from onbeat._core.batches import NOT_KEPT, STORED_APART, member_id
from onbeat._core.errors import RunFailed
from onbeat._core.polling import pauses_until, seconds_in
from onbeat._core.time import Clock, Duration
from onbeat._shared import batches
from onbeat._shared.batches import BatchState, StoredBatch
from onbeat.stores.protocols import Store

# How many results a coroutine fetches at a time.
_PAGE = 64


class BatchSource(NamedTuple):
    """What a handle needs from the scheduler or the node that made it."""

    store: Callable[[], Store]
    # The store for a change, which is part of any transaction that the caller is in.
    changing: Callable[[], AbstractContextManager[Store]]
    clock: Clock
    # From a task's name and one of its stored results to the value.
    decode_result: Callable[[str, str], Any]
    # A block in which the caller waits for these tasks. It gives a check of whether to stop.
    waiting_for: Callable[[tuple[str, ...]], AbstractContextManager[Callable[[], None]]]


class BatchStatus(NamedTuple):
    """A batch at one moment.

    Attributes:
        state: "filling" while calls are being stored, "running", and then "ended". A batch that
            never got its last call is "abandoned" or "cancelled".
        total: How many members it has.
        succeeded: How many of them have succeeded.
        failed: How many have ended in any other way. The rest are pending or running.
    """

    state: BatchState
    total: int
    succeeded: int
    failed: int


class Batch:
    """A group of enqueued calls, as `app.batch(...)` and `current_run().batch` give it.

    Everything but `id` is read from the store when it is asked for, and can raise `StoreError`. It
    raises `RunFailed` if the batch is not committed, or is no longer kept.

    >>> from onbeat import Scheduler
    >>> from onbeat.testing import Harness
    >>> app = Scheduler("memory://")
    >>> @app.task
    ... def square(n: int) -> int:
    ...     return n * n
    >>> with Harness(app):
    ...     batch = app.batch(square.prepare(n) for n in range(4))
    ...     batch.wait(timeout="1m")
    ...     batch.succeeded, list(batch.results())
    (4, [0, 1, 4, 9])

    Attributes:
        id: With it, `app.get_batch` gives a handle in any process.
    """

    def __init__(self, batch_id: str, source: BatchSource) -> None:
        self.id = batch_id
        self._source = source

    def __repr__(self) -> str:
        return f"<batch {self.id}>"

    @property
    def total(self) -> int:
        """How many members it has."""
        return self._read().total

    @property
    def succeeded(self) -> int:
        """How many members have succeeded."""
        return self.status().succeeded

    @property
    def failed(self) -> int:
        """How many members have ended without success: failed, lost, cancelled or expired."""
        return self.status().failed

    def status(self) -> BatchStatus:
        """Read the state and all the counts together."""
        batch = self._read()
        counts = batches.count_members(self._source.store(), batch)
        state = batch.state_at(self._source.clock.wall())
        return BatchStatus(state, batch.total, counts.succeeded, counts.failed)

    def results(self) -> Iterator[Any]:
        """Stream the results of the members that have succeeded, in the order of the calls.

        Members that have not succeeded are left out. To match results with calls, use `items`.

        Raises:
            RunFailed: A member succeeded, but its result could not be stored.
        """
        return (result for _, result in self.items())

    def items(self) -> Iterator[tuple[int, Any]]:
        """Like `results`, but gives pairs of a call's position, from 0, and its result."""
        self._read()
        for index, task, text in batches.read_results(self._source.store(), self.id):
            if text.startswith((NOT_KEPT, STORED_APART)):
                why = msgspec.json.decode(text[1:]) if text[1:] else "its result is no longer kept"
                raise RunFailed(f"run {member_id(self.id, index)} of {task!r} succeeded, but {why}")
            yield index, self._source.decode_result(task, text) if text else None
        # Its results are deleted after it, so none was missed if it is still there.
        self._read()

    def wait(self, timeout: Duration | None = None) -> None:
        """Wait until every member has ended, in whatever way. `then` has been enqueued by then.

        A handler may wait in this way, and meanwhile lends its slot to the members' tasks.

        Raises:
            TimeoutError: It did not end within `timeout`. The default is to wait for ever.
            RunFailed: It was abandoned or cancelled before its last call was stored.
        """
        clock = self._source.clock
        pauses = pauses_until(timeout, clock, f"batch {self.id}")
        with self._source.waiting_for(self._read().tasks) as check:
            clock.skip_until(self._has_ended, seconds_in(timeout))
            while not self._has_ended():
                check()
                clock.sleep(next(pauses))

    def cancel(self) -> int:
        """Cancel the pending members, tell the running ones to stop, and return how many.

        They count as failed, and `then` still runs when the last of them has ended.
        """
        batch, now = self._read(), self._source.clock.wall()
        with self._source.changing() as store:
            return batches.cancel_batch(store, batch.id, "its batch was cancelled", now)

    async def astatus(self) -> BatchStatus:
        """The same as `status`, for a coroutine."""
        return await asyncio.to_thread(self.status)

    async def aresults(self) -> AsyncIterator[Any]:
        """The same as `results`, for `async for`."""
        async for _, result in self.aitems():
            yield result

    async def aitems(self) -> AsyncIterator[tuple[int, Any]]:
        """The same as `items`, for `async for`."""
        items = self.items()
        while page := await asyncio.to_thread(list, islice(items, _PAGE)):
            for item in page:
                yield item

    async def await_(self, timeout: Duration | None = None) -> None:
        """The same as `wait`, for a coroutine."""
        clock = self._source.clock
        pauses = pauses_until(timeout, clock, f"batch {self.id}")
        with self._source.waiting_for((await asyncio.to_thread(self._read)).tasks):
            await clock.offload(lambda: clock.skip_until(self._has_ended, seconds_in(timeout)))
            while not await asyncio.to_thread(self._has_ended):
                await clock.asleep(next(pauses))

    async def acancel(self) -> int:
        """The same as `cancel`, for a coroutine."""
        return await asyncio.to_thread(self.cancel)

    def _read(self) -> StoredBatch:
        if batch := batches.read_batch(self._source.store(), self.id):
            return batch
        raise RunFailed(f"there is no batch {self.id}: it is not committed, or is no longer kept")

    def _has_ended(self) -> bool:
        state = self._read().state_at(self._source.clock.wall())
        if state in ("abandoned", "cancelled"):
            raise RunFailed(f"batch {self.id} was {state} before its last call was stored")
        return state == "ended"
