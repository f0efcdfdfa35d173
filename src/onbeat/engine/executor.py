"""Runs claimed runs in the pools, and turns their ends into outcomes."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any

from msgspec.structs import replace

from onbeat.context import RunContext, StopSignal
from onbeat.engine.endings import ending_of, label
from onbeat.engine.outbox import Outbox
from onbeat.engine.pools import CoroutinePool, Execution, Pool, ThreadPool
from onbeat.engine.presence import Presence
from onbeat.engine.service import log
from onbeat.engine.settings import Roster
from onbeat.handlers.failures import describe
from onbeat.model.errors import ConfigError, LeaseLost
from onbeat.model.records import Run
from onbeat.model.words import counted
from onbeat.policies import outcomes
from onbeat.policies.lanes import PoolName, for_pool
from onbeat.policies.outcomes import Stop

# Time for an exiting process to be gone, with its threads, before their runs start elsewhere.
_EXIT_ALLOWANCE = 1000
_PAUSE_AFTER_REFUSAL = 1000


class Executor:
    def __init__(
        self,
        presence: Presence,
        outbox: Outbox,
        on_free: Callable[[], None],
        on_written: Callable[[Iterable[Run]], None],
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self._presence = presence
        self._outbox = outbox
        self._on_free = on_free
        self._on_written = on_written
        self._pools: dict[PoolName, Pool] = {
            "threads": ThreadPool(self),
            "coroutines": CoroutinePool(self, loop),
        }
        # Each pool has one slot more than its workers, for windows alone.
        self._slots: dict[PoolName, int] = {
            "threads": presence.settings.workers + 1,
            "coroutines": presence.settings.async_workers + 1,
        }
        self._lock = Lock()
        self._active: set[Execution] = set()
        self._suspects: set[Execution] = set()
        self._busy: Counter[PoolName] = Counter()

    def free(self) -> dict[PoolName, int]:
        return {pool: slots - self._busy[pool] for pool, slots in self._slots.items()}

    def most_deaths(self) -> int:
        with self._lock:
            return max((each.run.deaths for each in self._suspects), default=0)

    def active(self) -> list[Execution]:
        with self._lock:
            return list(self._active)

    def start(self, runs: Iterable[Run], roster: Roster) -> None:
        batches: dict[PoolName, list[Execution]] = defaultdict(list)
        with self._lock:
            for run in runs:
                handler = roster.handlers[run.job]
                if self._busy[handler.pool] >= self._slots[handler.pool]:
                    # A node whose handler is of the other kind put it in the other pool's lane.
                    lane = for_pool(run.lane, handler.pool)
                    self._outbox.put(replace(outcomes.unstarted(run), lane=lane))
                    continue
                stop = StopSignal()
                context = RunContext(run, stop, self._presence.clock, self._transaction)
                execution = Execution(run, handler, roster.definitions[run.job], stop, context)
                self._active.add(execution)
                if run.deaths:
                    self._suspects.add(execution)
                self._busy[handler.pool] += 1
                batches[handler.pool].append(execution)
        for pool, executions in batches.items():
            try:
                self._pools[pool].submit(executions, self._busy[pool])
            except RuntimeError as error:
                log.error("handing back %s: %s", counted(len(executions), "run"), error)
                again = self._presence.time.now() + _PAUSE_AFTER_REFUSAL
                for execution in executions:
                    self._release(
                        execution, replace(outcomes.unstarted(execution.run), ready_at=again)
                    )

    def admit(self, execution: Execution) -> bool:
        # The process may have been frozen since the claim, and the run given to another node.
        lease = self._presence.working_lease()
        if lease and lease.node.id == execution.run.node and not execution.stop.cause:
            return True
        self._release(execution, outcomes.unstarted(execution.run))
        return False

    def conclude(
        self, execution: Execution, error: BaseException | None, result: object = None
    ) -> None:
        run, now = execution.run, self._presence.time.now()
        try:
            outcome = ending_of(execution, error, result, now, self._presence.random)
        except Exception as trouble:
            # From the application's log handler, say. The slot must come free all the same.
            failure = describe(trouble if error is None else error)
            failed = outcomes.failed(run, now, failure.summary, failure.traceback, None)
            outcome = outcomes.succeeded(run, now) if error is None else failed
        self._release(execution, outcome)

    @contextmanager
    def _transaction(self, context: RunContext) -> Iterator[Any]:
        presence, run = self._presence, context._run
        if context._transacted:
            raise ConfigError("transaction() completes the run, so an attempt can use it only once")
        context._transacted = True
        with presence.store.transaction(presence.settings.longest_write_lock) as transaction:
            yield transaction.connection
            context._completing = True
            outcome = outcomes.succeeded(run, presence.time.now())
            if not transaction.complete(outcome):
                raise LeaseLost(f"{label(run)} no longer belongs to this node; nothing was written")
        context._completed = True
        self._on_written([outcome])

    def abandon(self) -> None:
        """Give up on the handlers that are still running, because the process is ending."""
        now = self._presence.time.now()
        for execution in self.active():
            outcome = outcomes.interrupted(execution.run, now, Stop.SHUTDOWN, _EXIT_ALLOWANCE)
            self._release(execution, outcome)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    def _release(self, execution: Execution, outcome: Run | None) -> None:
        with self._lock:
            if execution not in self._active:
                return
            # Into the outbox first, so that the run is never in neither place.
            if outcome:
                self._outbox.put(outcome)
            self._active.remove(execution)
            self._suspects.discard(execution)
            self._busy[execution.handler.pool] -= 1
            self._on_free()
