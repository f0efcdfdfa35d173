"""One engine node on a timeline, whose services have no threads and are turned by a driver."""

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import Context
from functools import partial
from random import Random

from onbeat._app.scheduler import Scheduler
from onbeat._core.errors import Cancelled
from onbeat._core.runtime import FrameworkHooks
from onbeat._core.verdicts import RetryLater
from onbeat._engine.node import EngineNode
from onbeat._engine.pools import CoroutinePool, Execution, ExecutionHooks, ThreadPool, WorkerPool
from onbeat._engine.service import Service
from onbeat._engine.state import NodeSettings
from onbeat._policy.queues import PoolName
from onbeat._policy.transitions import StopCause
from onbeat.stores.protocols import Store
from onbeat.testing.simulation.timeline import (
    FakeClock,
    SimProcess,
    TimelineDriver,
    current_process,
    whole_millis,
)
from onbeat.testing.simulation.transaction_turns import TransactionTurns

# Is given each exception that a handler raises, other than to obey a stop or to ask for a retry.
OnError = Callable[[Execution, BaseException], None]


class SteppedNode(SimProcess):
    """A real `EngineNode` for an application, with a fake clock and pools on the timeline."""

    def __init__(
        self,
        driver: TimelineDriver,
        store: Store,
        app: Scheduler,
        settings: NodeSettings,
        *,
        seed: str,
        on_error: OnError = lambda execution, error: None,
        wake_ups: bool = True,
        turns: TransactionTurns | None = None,
    ) -> None:
        """`seed` decides all the node's random draws.

        Without `notifier` the node only polls. A server's would arrive in real time.
        """
        self._timeline = driver.timeline
        self.clock = FakeClock(driver)
        self.local_jobs = app._registry.local_jobs

        def pools(executor: ExecutionHooks) -> dict[PoolName, WorkerPool]:
            hooks = _ErrorReporter(executor, on_error)
            framework = _TransactionsOnly(app._framework, turns)
            return {
                "threads": _SimThreadPool(hooks, framework, self.clock),
                "coroutines": _SimCoroutinePool(hooks, driver, framework),
            }

        self.engine = engine = EngineNode(
            store,
            settings,
            self.local_jobs,
            app._events,
            clock=self.clock,
            random=Random(seed),
            pools=pools,
            build_stored_job=app._stored_job_builder(),
        )
        engine.notifier.longest_wait = 0
        # When each service wants its next turn, on the timeline.
        self._turn_at: dict[Service, float] = {
            service: 0 for service in engine.services if wake_ups or service is not engine.notifier
        }
        self._context = Context()
        self._context.run(current_process.set, self)
        # When a service was last woken, or a handler last moved.
        self.last_activity = self._timeline.elapsed

    @property
    def active(self) -> bool:
        """Whether the node is not frozen, and has not left."""
        return not self.frozen and not self.engine.heartbeat.left.is_set()

    def begin_stop(self) -> None:
        """Begin a graceful stop, which goes on as the time moves."""
        self.engine.begin_stop(self.engine.node_state.settings.shutdown_grace / 1000)

    def turn(self) -> bool:
        """Give each service that wants one a turn. True if there may be more to do."""
        turned = False
        for service, turn_at in self._turn_at.items():
            if is_woken := service.wakeup.is_set():
                self.last_activity = self._timeline.elapsed
            is_due = is_woken or turn_at <= self._timeline.elapsed
            # Only a turn tells the notifier whether the store has a wake-up.
            if (is_due or service is self.engine.notifier) and self.active:
                self.turn_service(service)
                turned |= is_due
        return self.active and (turned or any(each.wakeup.is_set() for each in self._turn_at))

    def turn_service(self, service: Service) -> None:
        """Give one service a turn, and then let the threads run that this has made ready."""
        # A copy, because a listener that waits turns this node again from within.
        delay = self._context.copy().run(service.turn)
        millis = max(whole_millis(delay), 1) if delay else 0
        self._turn_at[service] = self._timeline.elapsed + millis
        if self._timeline.run_ready():
            self.last_activity = self._timeline.elapsed

    def next_event(self) -> float:
        """When the first of the services wants its next turn."""
        return min(self._turn_at.values())

    def close(self) -> None:
        """Freeze the node, and tell its handlers to stop."""
        self.frozen = True
        for execution in self.engine.executor.active():
            execution.stop.send(StopCause.SHUTDOWN)


class _TransactionsOnly(FrameworkHooks):
    """A framework's transactions without its other hooks.

    Handlers borrow the test's connections, so nothing may close those around a run.
    """

    def __init__(self, real: FrameworkHooks, turns: TransactionTurns | None) -> None:
        self._real = real
        self._turns = turns

    def transaction(self, store: Store, limit: float) -> AbstractContextManager[object]:
        begin = partial(self._real.transaction, store, limit)
        return self._turns.taken(begin) if self._turns else begin()


class _SimCoroutinePool(CoroutinePool):
    """Runs coroutines on the simulation's loop, or on the test's own."""

    def __init__(
        self, hooks: ExecutionHooks, driver: TimelineDriver, framework: FrameworkHooks
    ) -> None:
        super().__init__(hooks, driver.loop, framework)
        self._driver = driver
        self._is_on_guest = False

    def loop(self) -> asyncio.AbstractEventLoop:
        if guest := self._driver.handlers_guest():
            self._loop = guest.loop
        elif self._is_on_guest:
            self._loop = self._driver.loop
        self._is_on_guest = guest is not None
        return super().loop()

    def check(self) -> str | None:
        # The test's loop is never behind, since the clock waits for it.
        return None if self._is_on_guest else super().check()


class _SimThreadPool(ThreadPool):
    """Runs each plain handler in a `SimThread` of its own."""

    def __init__(self, hooks: ExecutionHooks, framework: FrameworkHooks, clock: FakeClock) -> None:
        super().__init__(hooks, framework)
        self._clock = clock

    def submit(self, executions: Sequence[Execution], busy: int) -> None:
        for execution in executions:
            self._clock.spawn(partial(self._execute_and_refill, execution), "onbeat-worker")

    def _execute_and_refill(self, execution: Execution) -> None:
        self._execute(execution)
        self.submit(self._hooks.take_prefetched("threads"), 0)


class _ErrorReporter:
    """Stands before the executor, to see the exceptions of which the store keeps only text."""

    def __init__(self, executor: ExecutionHooks, on_error: OnError) -> None:
        self._executor = executor
        self._on_error = on_error

    def admit(self, execution: Execution) -> bool:
        return self._executor.admit(execution)

    def around(self, execution: Execution) -> AbstractContextManager[None]:
        return self._executor.around(execution)

    def conclude(
        self, execution: Execution, error: BaseException | None, result: object = None
    ) -> None:
        obeyed = execution.stop.cause and isinstance(error, Cancelled | asyncio.CancelledError)
        if error is not None and not obeyed and not isinstance(error, RetryLater):
            self._on_error(execution, error)
        self._executor.conclude(execution, error, result)

    def has_prefetched(self, pool: PoolName) -> bool:
        return self._executor.has_prefetched(pool)

    def take_prefetched(self, pool: PoolName, most_busy: float = math.inf) -> list[Execution]:
        return self._executor.take_prefetched(pool, most_busy)
