"""Where handlers run: plain functions on threads, and coroutines on an event loop.

A pool only calls handlers. The executor counts its slots, and decides through `ExecutionHooks`
whether each handler starts and what becomes of its run.
"""

import asyncio
import math
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractContextManager, suppress
from contextvars import Context, copy_context
from queue import SimpleQueue
from threading import Lock, Thread
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from msgspec import Struct

from onbeat._core.definitions import Definition
from onbeat._core.errors import unwrap_error
from onbeat._core.records import Run
from onbeat._core.runtime import NO_FRAMEWORK, FrameworkHooks
from onbeat._core.threads import Offloader
from onbeat._engine.host import OutlastingExecutor
from onbeat._engine.observers import OnEnd
from onbeat._policy.queues import PoolName
from onbeat._runner.context import (
    Attempt,
    RunContext,
    StopSignal,
    active_run,
    preload_state,
    run_coroutine,
)
from onbeat._runner.function import Handler, LoopRunner, loop_runner

if TYPE_CHECKING:
    from onbeat._runner.tracing.spans import OpenSpan

_LOST_OUTCOME = "workers (a run's end was lost)"
# A loop that misses fewer checks may only be waiting for the GIL.
_MISSES_OF_A_BLOCKED_LOOP = 2


class Execution(Struct, eq=False):
    """One attempt of one run on this node, for as long as it has a slot.

    The `Attempt` is what the engine shares with the running handler. The rest is the engine's own.
    """

    attempt: Attempt
    # The attempt's own, to have them at hand.
    run: Run
    stop: StopSignal
    # What `current_run()` gives the handler.
    context: RunContext
    handler: Handler
    definition: Definition
    # When it got its slot, on the monotonic clock.
    began: float
    # What operators should read about it.
    remark: str | None
    # The remark, progress and output that the store has, once they have been written.
    stored_status: tuple[str | None, str | None, str | None] | None = None
    # Whether it has outlasted `warn_after`.
    is_slow: bool = False
    span: "OpenSpan | None" = None
    endings: list[OnEnd] | None = None


class ExecutionHooks(Protocol):
    """What a pool calls for each execution, in this order. The executor implements it."""

    def admit(self, execution: Execution) -> bool:
        """Whether the handler may be called. If not, the execution is over."""

    def around(self, execution: Execution) -> AbstractContextManager[None]:
        """Set up the run's context. Return its span and middleware, to call the handler in."""

    def conclude(
        self, execution: Execution, error: BaseException | None, result: object = None
    ) -> None:
        """End the execution, with what its handler raised or returned."""

    def has_prefetched(self, pool: PoolName) -> bool:
        """Whether any run waits on this node for one of the pool's slots."""

    def take_prefetched(self, pool: PoolName, most_busy: float = math.inf) -> list[Execution]:
        """Give free slots to such runs, until `most_busy` are in use. The pool must start them."""


class WorkerPool(Protocol):
    """Calls the handlers of one kind."""

    def submit(self, executions: Sequence[Execution], busy: int) -> None:
        """Start these at once. `busy` counts them and all the pool's other executions.

        If it raises `RuntimeError`, as when the process may have no more threads, it started none.
        """

    def check(self) -> str | None:
        """Name what makes no progress, if the pool cannot work. It is asked about once a second."""

    def take_unstarted(self) -> list[Execution]:
        """Give up the executions that the pool has not started. It will never call them."""

    def blockers(self) -> list[Execution]:
        """The executions that may be what keeps the pool from working."""

    def close(self) -> None:
        """Let the pool's threads end, without waiting for them."""


PoolFactory: TypeAlias = Callable[[ExecutionHooks], dict[PoolName, WorkerPool]]


def real_pools(
    loop: asyncio.AbstractEventLoop | None = None, framework: FrameworkHooks = NO_FRAMEWORK
) -> PoolFactory:
    """The pools of a node that runs in real time. `loop` is the application's, if it has one."""
    offloader = Offloader() if loop else None

    def make_pools(hooks: ExecutionHooks) -> dict[PoolName, WorkerPool]:
        coroutines = CoroutinePool(hooks, loop, framework, offloader)
        return {"threads": ThreadPool(hooks, framework, coroutines.run), "coroutines": coroutines}

    return make_pools


class ThreadPool:
    """The `WorkerPool` for plain functions. It adds a thread whenever all of its own are busy."""

    def __init__(
        self,
        hooks: ExecutionHooks,
        framework: FrameworkHooks = NO_FRAMEWORK,
        run_on_loop: LoopRunner | None = None,
    ) -> None:
        """With `run_on_loop`, a handler's thread can have a coroutine run on the node's loop."""
        self._run_on_loop = run_on_loop
        self._hooks = hooks
        self._framework = framework
        self._queue: SimpleQueue[Execution | None] = SimpleQueue()
        self._threads = 0
        self._threads_wanted = 0
        self._growing = Lock()
        self._lost_an_outcome = False

    def submit(self, executions: Sequence[Execution], busy: int) -> None:
        if self._threads < busy:
            self._grow(busy)
        for execution in executions:
            self._queue.put(execution)

    def check(self) -> str | None:
        try:
            self._grow()
        except RuntimeError:
            return "workers (out of threads)"
        return _LOST_OUTCOME if self._lost_an_outcome else None

    def take_unstarted(self) -> list[Execution]:
        # Each execution that was accepted has a thread.
        return []

    def blockers(self) -> list[Execution]:
        return []

    def close(self) -> None:
        with self._growing:
            self._threads_wanted = 0
            for _ in range(self._threads):
                self._queue.put(None)

    def _grow(self, wanted: int = 0) -> None:
        """Start threads up to `wanted`. Without it, try again for those that were refused."""
        with self._growing:
            self._threads_wanted = max(self._threads_wanted, wanted)
            while self._threads < self._threads_wanted:
                name = f"onbeat-worker-{self._threads}"
                # Daemons, so that a handler which ignores the stop cannot keep the process alive.
                Thread(target=self._work, name=name, daemon=True).start()
                self._threads += 1

    def _work(self) -> None:
        with self._framework.of_thread():
            execution = self._queue.get()
            while execution:
                following = []
                try:
                    # A fresh context, so that nothing leaks from one run into the next.
                    Context().run(self._execute, execution)
                    following = self._hooks.take_prefetched("threads", self._threads)
                except BaseException as error:
                    if not _try_to_conclude(self._hooks, execution, error):
                        self._lost_an_outcome = True
                # It keeps the first for itself, which is cheaper than waking another thread.
                for other in following[1:]:
                    self._queue.put(other)
                execution = following[0] if following else self._queue.get()

    def _execute(self, execution: Execution) -> None:
        if not self._hooks.admit(execution):
            return
        execution.attempt.framework = self._framework
        active_run.set(execution.context)
        loop_runner.set(self._run_on_loop)
        try:
            with self._framework.of_worker(), self._hooks.around(execution):
                result = execution.handler.invoke(execution.run.payload)
        except BaseException as error:
            self._hooks.conclude(execution, unwrap_error(error))
        else:
            self._hooks.conclude(execution, None, result)


class CoroutinePool:
    """The `WorkerPool` for coroutines.

    It uses the application's loop if it is given one, and otherwise starts a private one.
    """

    def __init__(
        self,
        hooks: ExecutionHooks,
        loop: asyncio.AbstractEventLoop | None,
        framework: FrameworkHooks = NO_FRAMEWORK,
        offloader: Offloader | None = None,
    ) -> None:
        """With `offloader`, `state` is read beforehand on a thread, as the loop has other work."""
        self._offloader = offloader
        self._hooks = hooks
        self._framework = framework
        self._loop = loop
        self._owns_loop = loop is None
        self._starting = Lock()
        # The loop itself keeps only weak references.
        self._tasks: dict[Execution, asyncio.Task[None]] = {}
        # What the tasks' contexts are copied from. None until the pool has had a run.
        self._context: Context | None = None
        # Whether the loop is about to refill the slots that its present round frees.
        self._will_refill = False
        # Whoever pops one decides whether it starts: the loop, or `take_unstarted`.
        self._unstarted: dict[Execution, bool] = {}
        # The checks since the loop last answered one, or ended a run.
        self._missed_checks = 0
        self._lost_an_outcome = False

    def submit(self, executions: Sequence[Execution], busy: int) -> None:
        loop = self.loop()
        self._unstarted.update(dict.fromkeys(executions, True))
        if self._context is None:
            self._context = copy_context()
        loop.call_soon_threadsafe(self._spawn, loop, executions, context=self._context)

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """From another thread: run it on the loop, in that thread's context, and wait for it."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop()).result()

    def loop(self) -> asyncio.AbstractEventLoop:
        """The handlers' loop. A private one is started when it is first needed."""
        return self._loop or self._start_loop()

    def check(self) -> str | None:
        # A loop that has never had a run is no concern of the node's.
        if not self._loop or self._context is None:
            return None
        misses = self._missed_checks
        self._missed_checks = misses + 1
        if not misses:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._answer_check, context=self._context)
        if misses >= _MISSES_OF_A_BLOCKED_LOOP:
            return "event loop"
        return _LOST_OUTCOME if self._lost_an_outcome else None

    def take_unstarted(self) -> list[Execution]:
        return [each for each in self._unstarted.copy() if self._unstarted.pop(each, False)]

    def blockers(self) -> list[Execution]:
        if not self._loop or self._missed_checks <= _MISSES_OF_A_BLOCKED_LOOP:
            return []
        holder = asyncio.current_task(self._loop)
        tasks = self._tasks.copy()
        # All of them, if the loop is held by some other task, which any may have started.
        return [each for each, task in tasks.items() if task is holder] or list(tasks)

    def close(self) -> None:
        if self._loop and self._owns_loop:
            with suppress(RuntimeError):  # A handler has stopped it.
                self._loop.call_soon_threadsafe(self._loop.stop)

    def _answer_check(self) -> None:
        self._missed_checks = 0

    def _start_loop(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            if self._loop is None:
                try:
                    loop = asyncio.new_event_loop()
                except OSError as error:
                    raise RuntimeError(f"can't start an event loop: {error}") from error
                loop.set_default_executor(OutlastingExecutor(thread_name_prefix="asyncio"))
                try:
                    Thread(target=self._serve, args=[loop], name="onbeat-loop", daemon=True).start()
                except RuntimeError:
                    loop.close()
                    raise
                self._loop = loop
            return self._loop

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        # Leaving the runner cancels what handlers have left behind, and closes the loop.
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            asyncio.set_event_loop(runner.get_loop())
            while True:
                # asyncio lets these two escape from any task, and they must not end the others.
                with suppress(SystemExit, KeyboardInterrupt):
                    return loop.run_forever()

    def _refill(self, loop: asyncio.AbstractEventLoop) -> None:
        self._will_refill = False
        executions = self._hooks.take_prefetched("coroutines")
        self._unstarted.update(dict.fromkeys(executions, True))
        self._spawn(loop, executions)

    def _spawn(self, loop: asyncio.AbstractEventLoop, executions: Sequence[Execution]) -> None:
        for execution in executions:
            self._tasks[execution] = loop.create_task(self._execute(execution))

    async def _execute(self, execution: Execution) -> None:
        try:
            if self._offloader and execution in self._unstarted:
                await self._offloader.run(lambda: preload_state(execution.context))
            if self._unstarted.pop(execution, False) and self._hooks.admit(execution):
                execution.attempt.framework = self._framework
                active_run.set(execution.context)
                with self._hooks.around(execution):
                    coroutine = execution.handler.invoke(execution.run.payload)
                    # An eager task runs before it is listed.
                    task = self._tasks.get(execution)
                    result = await run_coroutine(execution.context, coroutine, task)
                self._hooks.conclude(execution, None, result)
        except BaseException as error:
            self._unstarted.pop(execution, False)
            if not _try_to_conclude(self._hooks, execution, error):
                self._lost_an_outcome = True
        finally:
            self._missed_checks = 0
            del self._tasks[execution]
            if not self._will_refill and self._loop and self._hooks.has_prefetched("coroutines"):
                self._will_refill = True
                self._loop.call_soon(self._refill, self._loop, context=self._context)


def _try_to_conclude(hooks: ExecutionHooks, execution: Execution, error: BaseException) -> bool:
    """End an execution with an error, and return whether that worked.

    It may not without memory, and then only the node's end frees the run.
    """
    try:
        hooks.conclude(execution, unwrap_error(error))
    except BaseException:
        return False
    return True
