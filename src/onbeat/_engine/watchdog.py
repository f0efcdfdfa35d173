"""The two services that watch over a node's work: `Watchdog` its runs, `HealthCheck` its pools.

Neither ever calls the store, so they act on time even while store calls hang.

A pool's troubles are counted in checks and not in seconds, so that a freeze or a busy GIL is not
taken for one. When a stalled node exits, it leaves the run that holds its loop to the reaper. If
that run were released without a death, it would block one node after another.
"""

import math
from collections import Counter
from collections.abc import Callable
from datetime import timedelta

from onbeat._core.records import Run
from onbeat._core.time import format_millis
from onbeat._engine.executor import Executor
from onbeat._engine.listeners import EventDispatcher, run_event_fields
from onbeat._engine.outcomes import label, run_log
from onbeat._engine.pools import Execution
from onbeat._engine.service import IDLE, Service, log
from onbeat._engine.state import NodeLease, NodeState
from onbeat._policy.queues import PoolName
from onbeat._policy.transitions import StopCause
from onbeat.events import RunSlow, RunTimedOut
from onbeat.stores.protocols import UNSCHEDULED

# All in seconds. The first keeps float error from leaving a deadline to another round.
_SLACK = 1e-6
_POLL_DURING_WAIT = 0.1
_HEALTH_CHECK_INTERVAL = 1.0


class Watchdog(Service):
    """Tells handlers to stop, and reports those that outlast `warn_after`.

    A handler must stop when the node's lease lapses, the grace of a shutdown ends, an operator
    cancels its run, or it times out.
    """

    name = "watchdog"

    def __init__(
        self,
        node_state: NodeState,
        executor: Executor,
        event_dispatcher: EventDispatcher,
        on_remark: Callable[[], None],
        on_slow: Callable[[Run, str], None],
    ) -> None:
        """`on_remark` is called when an execution has a new remark for the store."""
        super().__init__(node_state.clock, node_state.outages)
        self._node_state = node_state
        self._executor = executor
        self._event_dispatcher = event_dispatcher
        self._on_remark = on_remark
        self._on_slow = on_slow

    def step(self) -> float:
        # Read first: a run claimed under a newer lease must not be judged by an older one.
        executions = self._executor.active()
        lease = self._node_state.trusted_lease()
        grace_ends = self._node_state.grace_ends
        now = self._clock.monotonic()
        delays = [lease.trusted_until - now if lease else IDLE]
        for execution in executions:
            self._check_lease(execution, lease, now)
            if grace_ends is not None and now >= grace_ends:
                execution.stop.send(StopCause.SHUTDOWN)
            reason = self._node_state.cancellations.get((execution.run.id, execution.run.token))
            if reason and reason != UNSCHEDULED:
                self._stop_with_remark(execution, StopCause.OPERATOR, reason)
            delays.append(self._check_warn_after(execution, now))
            delays.append(self._check_timeout(execution, now))
        if grace_ends is not None and grace_ends > now:
            delays.append(grace_ends - now)
        return max(min(delays), 0)

    def _check_lease(self, execution: Execution, lease: NodeLease | None, now: float) -> None:
        """Stop a run whose lease has lapsed, and take that back if the lease is renewed in time."""
        if not lease or execution.run.node != lease.node.id:
            execution.stop.kill_at = self._kill_at(execution.run, now)
            execution.stop.send(StopCause.LEASE)
        elif execution.stop.cause:
            execution.stop.kill_at = math.inf
            execution.stop.withdraw_lease_stop()

    def _kill_at(self, run: Run, now: float) -> float:
        """When to kill the run's child process, if it has one.

        That is half way from the lapse of the lease to when another node can take the run, or now
        if one already can.
        """
        lapsed = self._node_state.lease
        if lapsed and lapsed.node.id == run.node:
            return lapsed.trusted_until + self._node_state.settings.beat / 2
        return now

    def _check_warn_after(self, execution: Execution, now: float) -> float:
        """Report the run once if it is slow. Return the seconds until it will be."""
        limit = execution.definition.warn_after
        if not limit or execution.is_slow:
            return IDLE
        if (left := execution.began + limit / 1000 - now) > _SLACK:
            return left
        execution.is_slow = True
        run, after = execution.run, timedelta(milliseconds=limit)
        run_log.warning("%s is still running after %s", label(run), format_millis(limit))
        self._on_slow(run, f"still running after {format_millis(limit)}")
        self._event_dispatcher.publish([RunSlow(**run_event_fields(run), after=after)])
        return IDLE

    def _check_timeout(self, execution: Execution, now: float) -> float:
        """Stop the run if it has timed out. Return the seconds until it will have."""
        if not (limit := execution.definition.timeout):
            return IDLE
        # A wait to begin `transaction()` does not count.
        wait_began, wait_ended = execution.attempt.wait
        waited = max(min(wait_ended, now) - wait_began, 0)
        if (left := execution.began + waited + limit / 1000 - now) > _SLACK:
            # What is left does not shrink during the wait, and may be next to nothing.
            return max(left, _POLL_DURING_WAIT) if wait_ended > now else left
        reason = f"timed out after {format_millis(limit)}"
        if self._stop_with_remark(execution, StopCause.TIMEOUT, reason):
            run, after = execution.run, timedelta(milliseconds=limit)
            run_log.warning("%s %s, and is told to stop", label(run), reason)
            self._event_dispatcher.publish([RunTimedOut(**run_event_fields(run), after=after)])
        return IDLE

    def _stop_with_remark(self, execution: Execution, cause: StopCause, reason: str) -> bool:
        """Tell the handler to stop, and operators that it was told. False if it was told before."""
        if not execution.stop.send(cause, reason):
            return False
        execution.remark = f"{reason}; told to stop, but its code is still alive"
        self._on_remark()
        return True


class HealthCheck(Service):
    """Finds out which pools cannot work, and keeps runs away from them."""

    name = "health-check"

    def __init__(
        self, node_state: NodeState, executor: Executor, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called when a problem has come or gone."""
        super().__init__(node_state.clock, node_state.outages)
        self._node_state = node_state
        self._executor = executor
        self._on_change = on_change
        self._check_at = IDLE
        # For how many checks in a row each problem has lasted. A count, unlike the time, does not
        # grow while the whole process is frozen. Replaced whole.
        self._failed_checks: Counter[str] = Counter()

    def begin(self) -> None:
        """Start checking. A test harness never does: its loop is shared, and moves only if told."""
        self._check_at = self._clock.monotonic()

    def stalled(self) -> list[str]:
        """The problems that have lasted as long as a stall."""
        limit = self._node_state.settings.stall / _HEALTH_CHECK_INTERVAL
        return [problem for problem, checks in self._failed_checks.items() if checks >= limit]

    def suspects(self) -> set[Execution]:
        """The runs that may have stalled the node. Simply released, one would stall the next."""
        if not self.stalled():
            return set()
        return {each for pool in self._executor.pools.values() for each in pool.blockers()}

    def step(self) -> float:
        now = self._clock.monotonic()
        if now >= self._check_at:
            self._check_at = now + _HEALTH_CHECK_INTERVAL
            self._check()
        return self._check_at - now

    def _check(self) -> None:
        before = self._failed_checks
        had_shortage = self._node_state.reserve.shortage
        problems = self._problems()
        self._failed_checks = Counter({each: before[each] + 1 for each in problems.values()})
        self._node_state.unfit_pools = frozenset(problems)
        for pool in problems:
            self._executor.release_unstarted(pool)
        # A handler's failure may have shown a shortage since the last check.
        if had_shortage or before.keys() != self._failed_checks.keys():
            self._on_change()
        for problem in self._failed_checks.keys() - before.keys():
            if self._throttle.allows(problem):
                self._report(problem, [pool for pool in problems if problems[pool] == problem])

    def _problems(self) -> dict[PoolName, str]:
        """What is wrong with each pool that cannot work. A shortage concerns them all."""
        pools = self._executor.pools
        found = {name: problem for name, pool in pools.items() if (problem := pool.check())}
        if shortage := self._node_state.reserve.check():
            return dict.fromkeys(pools, f"workers (out of {shortage})")
        return found

    def _report(self, problem: str, unfit: list[PoolName]) -> None:
        blockers = (each for name in unfit for each in self._executor.pools[name].blockers())
        jobs = ", ".join(sorted({each.run.job for each in blockers}))
        log.warning(
            "this node makes no progress in its %s, and leaves the runs for its %s to others%s",
            problem,
            " and ".join(unfit),
            f"; look for a blocking call in {jobs}" if jobs else "",
        )
