"""Gives claimed runs their slots, starts them in the pools, and turns their ends into outcomes.

The dispatcher calls `Executor.start`. For each run, its pool then calls back `admit`, `around` and
`conclude`, and the last of these passes the outcome to the completer. A pool that has ended runs
asks for prefetched ones by itself, so that those need not wait for the dispatcher.
"""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import filterfalse, groupby
from operator import attrgetter
from threading import Lock
from typing import NamedTuple

from msgspec.structs import replace

from onbeat._core.errors import Cancelled, pluralize
from onbeat._core.limits import LimitEntry
from onbeat._core.records import Node, Run, has_expired
from onbeat._engine import observers
from onbeat._engine.completer import Completer, Completion
from onbeat._engine.crashes import CircuitBreakers
from onbeat._engine.listeners import EventDispatcher, run_event_fields
from onbeat._engine.outcomes import completion_of, end_span, label, with_span
from onbeat._engine.pools import Execution, PoolFactory
from onbeat._engine.prefetch import PrefetchBuffer
from onbeat._engine.run_services import RunServices
from onbeat._engine.service import LogThrottle, log
from onbeat._engine.state import LocalJobs, NodeState
from onbeat._policy import misfire, transitions
from onbeat._policy.cluster import member_of
from onbeat._policy.dispatch import TopQueues
from onbeat._policy.flow_control import is_held
from onbeat._policy.prefetch import can_prefetch
from onbeat._policy.queues import PoolName, for_pool
from onbeat._policy.run_meta import read_meta
from onbeat._policy.transitions import StopCause, pre_start_check
from onbeat._runner import carry, kept_logs, tracing
from onbeat._runner.context import Attempt, RunContext, StopSignal
from onbeat._runner.failures import describe, sanitize
from onbeat.events import RunStarted, RunStarting

# Milliseconds for an exiting process and its threads to be gone, before its runs start elsewhere.
_TIME_TO_EXIT = 1000
# Milliseconds for which the runs that a pool could not start are deferred.
_DEFER_AFTER_REFUSAL = 1000
# Milliseconds for which a node minds a hold itself. By then the store has it.
_LONGEST_LOCAL_HOLD = 1000
_LONGEST_VETO = 300
# For each pool. Each lent slot may cost a thread.
_MOST_LENT = 1000
_NO_MIDDLEWARE = nullcontext()


class _Loan(NamedTuple):
    """The slot of a handler that waits for a task's result, which that task may use meanwhile."""

    context: RunContext
    pool: PoolName
    # The task's name, and then its aliases.
    task: tuple[str, ...]


class Executor:
    """Keeps track of every run that the node holds, from its claim until it has an outcome.

    It has no thread of its own, and any thread may use it.
    """

    def __init__(
        self,
        node_state: NodeState,
        completer: Completer,
        event_dispatcher: EventDispatcher,
        run_services: RunServices,
        wake_dispatcher: Callable[[], None],
        wake_watchdog: Callable[[], None],
        make_pools: PoolFactory,
    ) -> None:
        self._node_state = node_state
        self._completer = completer
        self._event_dispatcher = event_dispatcher
        self._run_services = run_services
        self._wake_dispatcher = wake_dispatcher
        self._wake_watchdog = wake_watchdog
        self._throttle = LogThrottle(node_state.clock)
        # Looked up with each claim, as the application may set up tracing at any time.
        self._spans = tracing.active()
        self.pools = make_pools(self)
        self.breakers = CircuitBreakers(node_state)
        workers: dict[PoolName, int] = {
            "threads": node_state.settings.workers,
            "coroutines": node_state.settings.async_workers,
        }
        # Each pool has one slot more than its workers, for windows alone.
        self._slots = {pool: count + 1 for pool, count in workers.items()}
        # Guards the four that follow.
        self._lock = Lock()
        # A dict for its order, so that a simulation repeats exactly.
        self._active: dict[Execution, None] = {}
        self._busy = dict.fromkeys(workers, 0)
        self._buffers = {pool: PrefetchBuffer(count) for pool, count in workers.items()}
        self._loans: list[_Loan] = []
        run_services.lend_slot = self._lend_slot

    # What the node holds, and has room for.

    def active(self) -> list[Execution]:
        """The executions that have a slot."""
        with self._lock:
            return list(self._active)

    def active_windows(self) -> int:
        """How many of the active runs are not tasks."""
        return sum(each.run.payload is None for each in self.active())

    def held_runs(self) -> list[Run]:
        """The prefetched runs and the active ones."""
        with self._lock:
            prefetched = [run for buffer in self._buffers.values() for run in buffer.runs()]
            return prefetched + [each.run for each in self._active]

    def is_idle(self) -> bool:
        """Whether there is no active or prefetched run."""
        with self._lock:
            return not (self._active or any(each.has_runs() for each in self._buffers.values()))

    def free_slots(self) -> dict[PoolName, int]:
        """Each pool's free slots, including the one that it keeps for windows."""
        with self._lock:
            return {
                pool: self._slots[pool] - busy - self._buffers[pool].about_to_start(busy)
                for pool, busy in self._busy.items()
            }

    def lent_slots(self) -> tuple[dict[PoolName, int], frozenset[str]]:
        """How many handlers of each pool wait for a task's result, and the tasks they wait for."""
        with self._lock:
            awaited = frozenset(name for loan in self._loans for name in loan.task)
            return self._count_lent(), awaited

    def is_prefetching(self) -> bool:
        """Whether any pool has prefetched runs, or has lately ended runs that could be."""
        return any(self._buffers.values())

    def prefetch_room(self, top: Mapping[PoolName, TopQueues], most: int) -> dict[str, int]:
        """How many runs may be claimed from each of the top queues, beyond the free slots."""
        room: dict[str, int] = {}
        with self._lock:
            # An awaited run must not wait in turn for a slot that is only lent.
            if not self._loans:
                for pool, buffer in self._buffers.items():
                    room |= buffer.room(top.get(pool), most)
        return room

    # Starting runs.

    def start(
        self,
        runs: Sequence[Run],
        local_jobs: LocalJobs,
        prefetched: Container[str],
        passed_over: set[str],
    ) -> None:
        """Start claimed runs. Those of the `prefetched` queues wait for `start_prefetched`.

        `passed_over` are the ready queues that the claim did not ask.
        """
        now = self._node_state.clock.monotonic()
        self._spans = tracing.active()
        for_slots, for_buffers = [], []
        definition_of = local_jobs.definitions.get
        for claimed in runs:
            run = transitions.as_declared(claimed, definition_of)
            if run.queue in prefetched:
                for_buffers.append(run)
            else:
                for_slots.append(run)
        with self._lock:
            for buffer in self._buffers.values():
                buffer.estimator.age(passed_over)
            batch = self._fill_slots(for_slots, local_jobs, now)
            self._fill_buffers(for_buffers, local_jobs, now)
        for pool, executions in batch.items():
            self._submit(pool, executions)

    def start_prefetched(self, top: Mapping[PoolName, TopQueues]) -> float:
        """Give free slots to the prefetched runs that the top queues do not outrank.

        Return the monotonic time at which the rest will have waited too long.
        """
        for pool, buffer in self._buffers.items():
            with self._lock:
                buffer.yield_to(top.get(pool))
            self._submit(pool, self.take_prefetched(pool))
        with self._lock:
            return min(buffer.next_release() for buffer in self._buffers.values())

    def _fill_slots(
        self, runs: list[Run], local_jobs: LocalJobs, now: float
    ) -> dict[PoolName, list[Execution]]:
        """Under the lock: use a slot for each run that was claimed for one."""
        lent = self._count_lent()
        batch: dict[PoolName, list[Execution]] = {pool: [] for pool in self._slots}
        buffered = {run.queue for buffer in self._buffers.values() for run in buffer.runs()}
        for run in runs:
            pool = local_jobs.handlers[run.job].pool
            if self._busy[pool] >= self._slots[pool] + lent.get(pool, 0):
                # A node whose handler is of the other kind put it in the other pool's queue.
                moved = transitions.unstarted(replace(run, queue=for_pool(run.queue, pool)))
                self._completer.put(Completion(run, moved))
            elif run.queue in buffered and (
                earlier := self._buffers[pool].swap_for_earlier(run, local_jobs, now)
            ):
                batch[pool].append(self._take_slot(earlier.run, earlier.local_jobs, now))
            else:
                batch[pool].append(self._take_slot(run, local_jobs, now))
        return batch

    def _fill_buffers(self, runs: list[Run], local_jobs: LocalJobs, now: float) -> None:
        """Under the lock: have prefetched runs wait for a slot."""
        for job, of_job in groupby(runs, attrgetter("job")):
            buffer, some = self._buffers[local_jobs.handlers[job].pool], list(of_job)
            # Such a run is claimed already, but no more like it should be.
            for run in filterfalse(can_prefetch, some):
                buffer.estimator.forget(run.queue)
            buffer.add(some, local_jobs, now)

    def _take_slot(self, run: Run, local_jobs: LocalJobs, now: float) -> Execution:
        """Under the lock: make the run active. The caller must submit what this returns."""
        handler, definition = local_jobs.handlers[run.job], local_jobs.definitions[run.job]
        if handler.hooks and (hook := read_meta(run.meta).hook):
            handler = handler._replace(call=handler.hooks.get(hook, handler.call))
        node_state, names, stop = self._node_state, local_jobs.names[run.job], StopSignal()
        is_timed = definition.timeout is not None
        clock, services = node_state.clock, self._run_services
        attempt = Attempt(run, names, stop, clock, services, is_timed, definition.retries)
        context = RunContext(attempt)
        execution = Execution(attempt, run, stop, context, handler, definition, now, run.reason)
        self._active[execution] = None
        self._busy[handler.pool] += 1
        if is_timed or definition.warn_after or node_state.cancellations:
            self._wake_watchdog()
        return execution

    def _submit(self, pool: PoolName, executions: list[Execution]) -> None:
        """Pass active executions to their pool."""
        if not executions:
            return
        try:
            self.pools[pool].submit(executions, self._busy[pool])
        except RuntimeError as error:
            self._release_refused(executions, error)

    # What a pool calls for each execution: see `ExecutionHooks`.

    def admit(self, execution: Execution) -> bool:
        """Make the last checks before a handler is called. If one fails, end the execution."""
        if outcome := self._outcome_without_starting(execution):
            self._end_unstarted(execution, outcome)
            return False
        if self._event_dispatcher.emitter.is_used:
            self._event_dispatcher.publish([RunStarted(**run_event_fields(execution.run))])
        return True

    def around(self, execution: Execution) -> AbstractContextManager[None]:
        """Set up the run's context. Return its span and middleware, to call the handler in."""
        if execution.run.meta and (variables := self._node_state.settings.carry):
            carry.restore(variables, read_meta(execution.run.meta).carried)
        if execution.definition.keep_logs:
            kept_logs.begin(execution.attempt)
        if observers.observers:
            execution.endings = observers.begin(execution.run, execution.definition)
        emitter = self._event_dispatcher.emitter
        middleware = emitter.around(execution.context) if emitter.is_used else _NO_MIDDLEWARE
        return with_span(self._spans, execution, middleware) if self._spans else middleware

    def conclude(
        self, execution: Execution, error: BaseException | None, result: object = None
    ) -> None:
        """Turn what the handler raised or returned into a completion, and free its slot."""
        run = execution.run
        shortage = error is not None and self._node_state.reserve.check(error)
        now = self._node_state.time.now()
        if shortage and transitions.excused_by_shortage(run):
            execution.stop.send(StopCause.SHORTAGE)
        try:
            completion = completion_of(execution, error, result, now, self._node_state.random)
        except Exception:
            # From the application's log handler, say. The slot must come free all the same.
            completion = _plain_completion(run, error, now)
        if completion and completion.hold:
            self._mind_hold(completion.hold, now)
        cancellations = self._node_state.cancellations
        reason = cancellations.get((run.id, run.token)) if cancellations else None
        if reason and completion and completion.outcome.state == "pending":
            # The store would end it too, but listeners would hear of a retry.
            log.info("%s does not start again: %s", label(run), reason)
            cancelled = transitions.cancelled(run, now, reason)
            cancelled = replace(cancelled, error=completion.outcome.error)
            completion = Completion(run, cancelled, hold=completion.hold)
        # First, so that a node which has stopped has no span left to end.
        if execution.span:
            end_span(execution, completion, error)
        if execution.endings:
            observers.end(execution.endings, completion.outcome if completion else None, error)
        self._free_slot(execution, completion, handler_ended=True)

    def has_prefetched(self, pool: PoolName) -> bool:
        """Whether any run waits on this node for one of the pool's slots."""
        return self._buffers[pool].has_runs()

    def take_prefetched(self, pool: PoolName, most_busy: float = math.inf) -> list[Execution]:
        """Give free slots to such runs, until `most_busy` are in use. The caller starts them."""
        batch, now = [], self._node_state.clock.monotonic()
        started = self._node_state.time.at(now)
        with self._lock:
            for waiting in self._buffers[pool].take(self._busy[pool], most_busy):
                run = waiting.run
                # So that its wait counts as lateness, and not as its duration.
                if started > (run.started or 0):
                    run = replace(run, started=started)
                batch.append(self._take_slot(run, waiting.local_jobs, now))
        return batch

    def _mind_hold(self, hold: LimitEntry, now: int) -> None:
        with self._lock:
            holds = {key: until for key, until in self._node_state.holds.items() if until > now}
            holds[hold.bucket, hold.key] = min(hold.until, now + _LONGEST_LOCAL_HOLD)
            self._node_state.holds = holds

    def _outcome_without_starting(self, execution: Execution) -> Run | None:
        """What becomes of a run that must not start after all, or None if it may."""
        node_state, run = self._node_state, execution.run
        # The process may have been frozen since the claim, and the run given to another node.
        lease = node_state.working_lease()
        if not lease or lease.node.id != run.node:
            return transitions.unstarted(run)
        if execution.stop.cause or node_state.reserve.shortage:
            return transitions.unstarted(run)
        # The watchdog does not see a run that waits for a slot.
        cancellations = node_state.cancellations
        if cancellations and (reason := cancellations.get((run.id, run.token))):
            return transitions.cancelled(run, node_state.time.now(), reason)
        if run.finished is not None and has_expired(run, run.started or 0):
            log.info("%s was skipped: %s", label(run), transitions.EXPIRED)
            return transitions.expired(run, node_state.time.now())
        if node_state.holds and is_held(run, node_state.holds, node_state.time.now()):
            return transitions.unstarted(run)
        controls = node_state.controls
        is_controlled = run.meta or controls.paused_jobs or controls.placements
        if is_controlled and (outcome := self._check_controls(execution, lease.node)):
            return outcome
        may_be_skipped = run.meta or self._event_dispatcher.emitter.is_used
        if may_be_skipped and (reason := self._skip_reason(execution)):
            log.info("%s was skipped: %s", label(run), reason)
            return transitions.skipped(run, node_state.time.now(), reason)
        return None

    def _check_controls(self, execution: Execution, node: Node) -> Run | None:
        """The outcome of a run that a pause, its placement or a deploy keeps from starting here."""
        node_state, run = self._node_state, execution.run
        # In this order, the controls are no older than the time.
        known_at = node_state.confirmed_at
        controls = node_state.controls
        candidate, now = member_of(node).node, node_state.time.now()
        return pre_start_check(run, execution.definition, candidate, controls, known_at, now)

    def _skip_reason(self, execution: Execution) -> str | None:
        """Why the run is skipped, if it is too late or a listener vetoes it."""
        run, emitter = execution.run, self._event_dispatcher.emitter
        if transitions.is_past_start_by(run):
            return misfire.too_late(execution.definition)
        if emitter.has_listener_for(RunStarting):
            event = RunStarting(**run_event_fields(run))
            emitter.emit(event)
            if event._vetoes:
                return f"vetoed: {sanitize(event._vetoes[0])[:_LONGEST_VETO]}"
        return None

    def _end_unstarted(self, execution: Execution, outcome: Run) -> None:
        self._free_slot(execution, Completion(execution.run, outcome))

    def _free_slot(
        self, execution: Execution, completion: Completion | None, handler_ended: bool = False
    ) -> None:
        """End an execution, unless it has ended."""
        pool, now = execution.handler.pool, self._node_state.clock.monotonic()
        with self._lock:
            if execution not in self._active:
                return
            # Into the completer first, so that the run is never in neither place.
            if completion:
                self._completer.put(completion)
            del self._active[execution]
            self._busy[pool] -= 1
            if handler_ended:
                run = execution.run
                if self.breakers.by_job:
                    self.breakers.on_survived(run)
                if can_prefetch(run):
                    self._buffers[pool].estimator.record_duration(run.queue, now - execution.began)
                elif run.payload is not None:
                    self._buffers[pool].estimator.forget(run.queue)
        self._wake_dispatcher()

    # Giving runs up. One that is released goes back to its queue, and has used no attempt.

    def release_prefetched(self, by: float = math.inf) -> None:
        """Release the prefetched runs of each pool in which one has waited too long `by` then."""
        with self._lock:
            for buffer in self._buffers.values():
                self._release_from(buffer, by)

    def release_unstarted(self, pool: PoolName) -> None:
        """Release all the runs that wait for a pool which cannot work."""
        with self._lock:
            self._release_from(self._buffers[pool], math.inf)
        for execution in self.pools[pool].take_unstarted():
            self._end_unstarted(execution, transitions.unstarted(execution.run))
        self._wake_dispatcher()

    def abandon(self, suspects: Container[Execution] = ()) -> None:
        """Give up on the handlers that are still running, because the process is ending.

        The `suspects` may be why. They are left to the reaper, which counts a death for each.
        """
        now = self._node_state.time.now()
        for pool in self.pools:
            self.release_unstarted(pool)
        for execution in self.active():
            if execution in suspects:
                continue
            run, chance = execution.run, self._node_state.random.random()
            retry_in = transitions.delay_after_interruption(execution.definition, run, chance)
            outcome = transitions.interrupted(run, now, StopCause.SHUTDOWN, retry_in, _TIME_TO_EXIT)
            completion = None if execution.attempt.completed else Completion(run, outcome)
            self._free_slot(execution, completion)
            end_span(execution, completion, Cancelled(StopCause.SHUTDOWN.value))

    def close(self) -> None:
        """Close the pools."""
        for pool in self.pools.values():
            pool.close()

    def _release_from(self, buffer: PrefetchBuffer, by: float) -> None:
        for run in buffer.take_overdue(by):
            self._completer.put(Completion(run, transitions.unstarted(run)))

    def _release_refused(self, executions: list[Execution], error: RuntimeError) -> None:
        log.error("releasing %s: %s", pluralize(len(executions), "run"), error)
        self.release_prefetched()
        ready_at = self._node_state.time.now() + _DEFER_AFTER_REFUSAL
        for execution in executions:
            deferred = replace(transitions.unstarted(execution.run), ready_at=ready_at)
            self._end_unstarted(execution, deferred)

    # Lending slots.

    @contextmanager
    def _lend_slot(self, context: RunContext, task: tuple[str, ...]) -> Iterator[None]:
        """Lend a handler's slot to the task that it waits for, or the two could wait for ever."""
        with self._lock:
            # One, or none if the execution has ended.
            loans = [
                _Loan(context, execution.handler.pool, task)
                for execution in self._active
                if execution.context is context
            ]
            self._loans += loans
            at_limit = len(self._loans) > _MOST_LENT and _MOST_LENT in self._count_lent().values()
        if at_limit and self._throttle.allows("loans"):
            log.warning(
                "%s handlers wait in result(), and no more can start for them on this node; "
                "have the last step enqueue the next one instead",
                f"{_MOST_LENT:,}",
            )
        self.release_prefetched()
        self._wake_dispatcher()
        try:
            yield
        finally:
            with self._lock:
                for loan in loans:
                    self._loans.remove(loan)

    def _count_lent(self) -> dict[PoolName, int]:
        # A handler that waits for several tasks at once has only one slot to lend.
        lenders = {(loan.context, loan.pool) for loan in self._loans}
        counts = Counter(pool for _, pool in lenders)
        return {pool: min(count, _MOST_LENT) for pool, count in counts.items()}


def _plain_completion(run: Run, error: BaseException | None, now: int) -> Completion:
    """A bare success or final failure, for when the proper outcome could not be put together."""
    if error is None:
        return Completion(run, transitions.succeeded(run, now))
    failure = describe(error)
    return Completion(run, transitions.failed(run, now, failure.summary, failure.traceback, None))
