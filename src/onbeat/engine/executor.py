"""Runs claimed runs in the pools, and turns their ends into outcomes."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from threading import Lock

from msgspec.structs import replace

from onbeat.context import RunContext, StopSignal
from onbeat.engine.outbox import Outbox
from onbeat.engine.pools import CoroutinePool, Execution, Pool, ThreadPool
from onbeat.engine.presence import Presence
from onbeat.engine.settings import Roster
from onbeat.handlers.failures import HIDDEN, describe
from onbeat.model.instants import from_epoch
from onbeat.model.records import Run
from onbeat.policies import outcomes
from onbeat.policies.lanes import WINDOW_LANES, PoolName
from onbeat.policies.outcomes import Stop

log = logging.getLogger("onbeat.runs")

# Time for an exiting process to be gone, with its threads, before their runs start elsewhere.
_EXIT_ALLOWANCE = 1000


class Executor:
    def __init__(
        self,
        presence: Presence,
        outbox: Outbox,
        on_free: Callable[[], None],
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self._presence = presence
        self._outbox = outbox
        self._on_free = on_free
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
        self._busy: Counter[PoolName] = Counter()

    def free(self, pool: PoolName) -> int:
        return self._slots[pool] - self._busy[pool]

    def active(self) -> list[Execution]:
        with self._lock:
            return list(self._active)

    def start(self, runs: Iterable[Run], roster: Roster) -> None:
        batches: dict[PoolName, list[Execution]] = defaultdict(list)
        with self._lock:
            for run in runs:
                handler = roster.handlers[run.job]
                if not self.free(handler.pool):
                    # A node whose handler is of the other kind put it in the other pool's lane.
                    lane = WINDOW_LANES[handler.pool]
                    self._outbox.put(replace(outcomes.unstarted(run), lane=lane))
                    continue
                stop = StopSignal()
                execution = Execution(
                    run, handler, stop, RunContext(run, stop, self._presence.clock)
                )
                self._active.add(execution)
                self._busy[handler.pool] += 1
                batches[handler.pool].append(execution)
        for pool, executions in batches.items():
            self._pools[pool].submit(executions, self._busy[pool])

    def admit(self, execution: Execution) -> bool:
        # The process may have been frozen since the claim, and the run given to another node.
        lease = self._presence.trusted_lease()
        if lease and lease.node.id == execution.run.node and not execution.stop.cause:
            return True
        self._release(execution, outcomes.unstarted(execution.run))
        return False

    def conclude(self, execution: Execution, error: BaseException | None) -> None:
        run, stop, now = execution.run, execution.stop, self._presence.time.now()
        if stop.cause and outcomes.stop_decides(stop.cause, stop.noticed):
            self._release(execution, outcomes.interrupted(run, now, stop.cause))
            log.warning("%s was interrupted: %s", _label(run), stop.cause.value)
        elif error is not None:
            summary, traceback = describe(error)
            self._release(execution, outcomes.failed(run, now, summary, traceback))
            if HIDDEN in traceback:
                # The exception itself would show the password that the text hides.
                log.error("%s failed\n%s", _label(run), traceback)
            else:
                log.error("%s failed", _label(run), exc_info=error)
        elif reason := execution.context._skip_reason:
            self._release(execution, outcomes.skipped(run, now, reason))
            log.info("%s was skipped: %s", _label(run), reason)
        else:
            self._release(execution, outcomes.succeeded(run, now))
            if log.isEnabledFor(logging.INFO):
                log.info("%s succeeded in %.3f s", _label(run), (now - (run.started or now)) / 1000)

    def abandon(self) -> None:
        """Give up on the handlers that are still running, because the process is ending."""
        now = self._presence.time.now()
        for execution in self.active():
            outcome = outcomes.interrupted(execution.run, now, Stop.SHUTDOWN, _EXIT_ALLOWANCE)
            self._release(execution, outcome)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    def _release(self, execution: Execution, outcome: Run) -> None:
        with self._lock:
            if execution not in self._active:
                return
            # Into the outbox first, so that the run is never in neither place.
            self._outbox.put(outcome)
            self._active.remove(execution)
            self._busy[execution.handler.pool] -= 1
            self._on_free()


def _label(run: Run) -> str:
    return f"{run.job} (due {from_epoch(run.due).isoformat()}, run {run.id})"
