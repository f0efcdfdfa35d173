"""`Handle`, which follows one enqueued call."""

import asyncio
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, TypeVar, cast

from onbeat._core.errors import RunFailed
from onbeat._core.polling import pauses_until, seconds_in
from onbeat._core.records import LIVE_STATES, Run, RunState
from onbeat._core.time import Duration
from onbeat._runner.arguments import Codec
from onbeat._runner.context import active_run, attempt_of
from onbeat.stores.transactional import uncommitted_run
from onbeat.tasks.enqueueing import Producer

R = TypeVar("R")


class Handle(Generic[R]):
    """One enqueued call of a task, whose state and result can be read from any process.

    `task.enqueue(...)` returns a handle, and `task.handle(id)` makes one from its id. A result
    lasts as long as the run's history: by default at least five minutes, and at most seven days.

    >>> from onbeat import Scheduler
    >>> from onbeat.testing import Harness
    >>> app = Scheduler("memory://")
    >>> @app.task
    ... def add(a: int, b: int) -> int:
    ...     return a + b
    >>> with Harness(app):
    ...     handle = add.enqueue(2, 3)
    ...     handle.status(), handle.result(timeout="10s"), handle.status()
    ('pending', 5, 'succeeded')

    Attributes:
        id: The run's id, which is also `current_run().id` in the handler.
    """

    def __init__(
        self, run_id: str, names: tuple[str, ...], producer: Producer, codec: Codec
    ) -> None:
        self.id = run_id
        self._names = names
        self._task_name = names[0]
        self._producer = producer
        self._codec = codec
        # A handler may wait on a thread of its own, which does not know the run.
        self._creating_run = active_run.get(None)

    def __repr__(self) -> str:
        return f"<handle of run {self.id} of {self._task_name!r}>"

    def status(self) -> RunState | None:
        """Read the run's state from the store, such as "pending", "running" or "succeeded".

        Inside Django's `atomic()` or a run's `transaction()`, it also finds a run that was enqueued
        in that transaction.

        Returns:
            None if the store has no such run: it is not committed, or its record was pruned.

        Raises:
            StoreError: The store did not answer.
        """
        run = visible_run(self._producer, self.id)
        return run.state if run and run.job in self._names else None

    def result(self, timeout: Duration | None = None) -> R:
        """Wait for the run to end, through any retries, and return what its function returned.

        A handler may wait for another task in this way, and meanwhile lends its slot to that task.
        A node lends up to 1,000 slots, and each may cost a thread.

        Args:
            timeout: How long to wait. The default is for ever.

        Raises:
            RunFailed: The run did not succeed, its result could not be stored, or there is no
                such run.
            TimeoutError: The run did not end in time. It is not cancelled.
            Cancelled: The caller is a handler, and its own run has been told to stop.
            StoreError: The store did not answer.
        """
        pauses = pauses_until(timeout, self._producer.clock, f"run {self.id}")
        with self._lending_slot():
            self._advance_fake_clock(timeout)
            while (run := self._read()) and run.state in LIVE_STATES:
                if caller := active_run.get(None):
                    caller.check()
                self._producer.clock.sleep(next(pauses))
        return self._value(run)

    async def astatus(self) -> RunState | None:
        """The same as `status`, for a coroutine."""
        return await self._producer.awaited(lambda _: self.status(), None)

    async def aresult(self, timeout: Duration | None = None) -> R:
        """The same as `result`, for a coroutine."""
        pauses = pauses_until(timeout, self._producer.clock, f"run {self.id}")
        with self._lending_slot():
            await self._producer.clock.offload(lambda: self._advance_fake_clock(timeout))
            while (run := await asyncio.to_thread(self._read)) and run.state in LIVE_STATES:
                await self._producer.clock.asleep(next(pauses))
        return self._value(run)

    def _lending_slot(self) -> AbstractContextManager[object]:
        """While a handler waits, let the awaited task use its slot, or a full node would halt."""
        caller = active_run.get(self._creating_run)
        return (
            attempt_of(caller).services.waiting_for(caller, self._names)
            if caller
            else nullcontext()
        )

    def _read(self) -> Run | None:
        run = self._producer.store().run(self.id)
        return run if run and run.job in self._names else None

    def _advance_fake_clock(self, timeout: Duration | None) -> None:
        """In a test harness, move time on until the run ends. A real clock does nothing."""
        self._producer.clock.skip_until(
            lambda: not (run := self._read()) or run.state not in LIVE_STATES, seconds_in(timeout)
        )

    def _value(self, run: Run | None) -> R:
        label = f"run {self.id} of {self._task_name!r}"
        if not run:
            raise RunFailed(f"there is no {label}: it is not committed, or its record was pruned")
        if run.state != "succeeded" or run.reason:
            raise RunFailed(f"{label} ended as {run.state}: {run.reason}")
        return cast(R, None if run.result is None else self._codec.decode_result(run.result))


def visible_run(producer: Producer, run_id: str) -> Run | None:
    """Read a run that has been committed, or that the caller's open transaction has enqueued."""
    store = producer.store()
    # The store first, since the transaction's snapshot may show an earlier state.
    if run := store.run(run_id):
        return run
    with producer.joined(store, None) as joined:
        return uncommitted_run(joined, run_id)
