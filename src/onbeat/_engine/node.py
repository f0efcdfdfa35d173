"""A whole node: `EngineNode` builds its services, and `NodeThreads` runs them in real time."""

import atexit
import gc
import logging
import math
import os
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from random import Random
from threading import Event, Thread
from typing import NamedTuple, cast

from onbeat._core.errors import ConfigError, OnbeatError, pluralize
from onbeat._core.operations import Arrival, WakeUp
from onbeat._core.records import Run
from onbeat._core.secrets import without_passwords
from onbeat._core.time import Clock, format_millis
from onbeat._engine import host
from onbeat._engine.batches import BatchCloser
from onbeat._engine.completer import Completer, Completion, RequeueCompleter
from onbeat._engine.dispatcher import Dispatcher, Notifier
from onbeat._engine.executor import Executor
from onbeat._engine.expiry import Expirer
from onbeat._engine.heartbeat import BuildStoredJob, Heartbeat, StoredJobLoader
from onbeat._engine.lifespan import Lifespan
from onbeat._engine.listeners import CatalogWatcher, EventDispatcher, events_for_outcome
from onbeat._engine.maintenance import Maintenance, Pruner, Reaper
from onbeat._engine.planner import Placer, Planner
from onbeat._engine.pools import CoroutinePool, PoolFactory, real_pools
from onbeat._engine.run_services import RunServices
from onbeat._engine.service import Service, log
from onbeat._engine.state import LocalJobs, NodeSettings, NodeState
from onbeat._engine.stats import StatsFlusher
from onbeat._engine.watchdog import HealthCheck, Watchdog
from onbeat._policy.schedule_state import effects_of
from onbeat._runner.failures import describe
from onbeat._shared.emitter import Emitter
from onbeat.stores.protocols import Store

# All in seconds: for handlers to unwind after the grace, and for the last writes after that.
_UNWIND = 1.0
_LAST_WRITES = 2.0
_LONGEST_WAIT = 3600.0
_PAUSE_AFTER_CRASH = 1.0


class EngineNode:
    """Builds one node's services and connects them.

    It starts no thread. `NodeThreads`, or a simulation, gives the `services` their turns.
    """

    def __init__(
        self,
        store: Store,
        settings: NodeSettings,
        local_jobs: Callable[[], LocalJobs],
        emitter: Emitter,
        *,
        clock: Clock | None = None,
        random: Random | None = None,
        pools: PoolFactory | None = None,
        build_stored_job: BuildStoredJob | None = None,
        before_joining: Callable[[], None] = lambda: None,
    ) -> None:
        """`local_jobs` gives the jobs that the application declares, which may change.

        Without `build_stored_job`, the node runs no stored jobs. `before_joining` may refuse the
        node for good, with a `ConfigError`.
        """
        self.node_state = state = NodeState(store, settings, clock or Clock(), random or Random())

        # Reporting what happens.
        self.event_dispatcher = events = EventDispatcher(state, emitter)
        catalog_watcher = CatalogWatcher(state, events)
        self.stats_flusher = StatsFlusher(state)
        emitter.tap = self.stats_flusher.on_event

        # Belonging to the cluster.
        self.job_loader = StoredJobLoader(state, local_jobs, build_stored_job)
        self.heartbeat = Heartbeat(
            state,
            self.job_loader,
            events,
            catalog_watcher,
            on_change=self._wake_all_but_heartbeat,
            stalled=self.stalled,
            before_joining=before_joining,
        )
        self.notifier = Notifier(state, self._on_wakeup)

        # The path of a run, from its end back to its start.
        self.requeue_completer = RequeueCompleter(state, self._on_completed)
        self.completer = Completer(state, self._on_completed, self.requeue_completer.divert)
        self.executor = Executor(
            state,
            self.completer,
            events,
            RunServices(state, self._on_completed),
            wake_dispatcher=self._wake_dispatcher,
            wake_watchdog=self._wake_watchdog,
            make_pools=pools or real_pools(),
        )
        self.dispatcher = Dispatcher(
            state,
            self.completer,
            self.requeue_completer.completer,
            self.executor,
            self.job_loader,
            wake_heartbeat=self.heartbeat.wakeup.set,
        )
        self.planner = Planner(
            state,
            self.completer,
            events,
            Placer(state, self.executor.active_windows),
            on_fired=self._on_fired,
            on_due=self.dispatcher.poll_soon,
        )

        # Watching and cleaning up.
        self.watchdog = Watchdog(
            state,
            self.executor,
            events,
            on_remark=self.dispatcher.poll_now,
            on_slow=self.stats_flusher.on_slow,
        )
        self.health = HealthCheck(state, self.executor, on_change=self.dispatcher.poll_now)
        reaper = Reaper(state, events, self.executor.breakers, self._on_completed)
        self._pruner = Pruner(state)
        expirer = Expirer(state, self._on_completed)
        self._batch_closer = BatchCloser(state, on_ended=self.dispatcher.poll_now)
        self.maintenance = Maintenance(
            state,
            reaper,
            expirer,
            self._batch_closer,
            self._pruner,
            catalog_watcher,
            on_punctual=self._look_for_work,
        )

        self.services: list[Service] = [
            self.heartbeat,
            self.watchdog,
            self.planner,
            self.dispatcher,
            self.requeue_completer,
            self.maintenance,
            self.notifier,
            self.event_dispatcher,
            self.stats_flusher,
            self.health,
        ]

    def stalled(self) -> tuple[str, ...]:
        """Name the services that are stuck or crash in each round, and what stops a pool's work."""
        state = self.node_state
        since = state.clock.monotonic() - state.settings.stall - state.lease_keeper.gil_allowance()
        services = (each.name for each in self.services if each.vital and each.progress_at < since)
        return (*services, *self.health.stalled())

    def begin_stop(self, grace: float) -> None:
        """Take no more work, and tell handlers to stop after `grace` seconds. Then leave.

        A second call can only shorten the grace.
        """
        state = self.node_state
        state.outages.reports_recovery = False
        ends = state.clock.monotonic() + grace
        state.grace_ends = ends if state.grace_ends is None else min(ends, state.grace_ends)
        self.heartbeat.wakeup.set()
        self._wake_all_but_heartbeat()

    def _wake_all_but_heartbeat(self) -> None:
        for service in self.services:
            if service is not self.heartbeat:
                service.wakeup.set()

    def _wake_dispatcher(self) -> None:
        # Reading is free, where setting takes a lock.
        if not self.dispatcher.wakeup.is_set():
            self.dispatcher.wakeup.set()

    def _look_for_work(self) -> None:
        self.planner.wakeup.set()
        self.dispatcher.poll_now()

    def _wake_watchdog(self) -> None:
        if not self.watchdog.wakeup.is_set():
            self.watchdog.wakeup.set()

    def _on_wakeup(self, wake_up: WakeUp) -> None:
        if isinstance(wake_up, Arrival):
            self.dispatcher.on_arrival(wake_up)
        elif wake_up == "jobs":
            if not self.node_state.backup_turn():
                self.planner.wakeup.set()
        elif wake_up == "revision":
            self.heartbeat.wakeup.set()
        else:
            self.dispatcher.poll_now()

    def _on_fired(self, runs: Sequence[Run]) -> None:
        self._on_written(runs)
        self.stats_flusher.on_fired(runs)

    def _on_completed(self, completions: Sequence[Completion]) -> None:
        outcomes = [each.outcome for each in completions]
        effects = [found for run in outcomes if run.meta and (found := effects_of(run))]
        self._on_written(outcomes + [run for each in effects for run in each.runs])
        if self._batch_closer.on_written(outcomes):
            self.maintenance.wakeup.set()
        self.stats_flusher.on_completed(completions)
        self.event_dispatcher.publish(
            event for each in completions for event in events_for_outcome(each.run, each.outcome)
        )
        if any(each.messages for each in effects):
            self.planner.wakeup.set()

    def _on_written(self, runs: Sequence[Run]) -> None:
        self.dispatcher.on_written(runs)
        if self._pruner.on_written(runs):
            self.maintenance.wakeup.set()


class NodeUsage(NamedTuple):
    """Whether a node has joined, and how much it has done and is doing."""

    # None until it has joined.
    node_id: str | None = None
    runs: int = 0
    # The share of its fuller pool's slots that are in use.
    load: float = 0


class NodeThreads:
    """Runs a node in real time, with a thread for each service that only takes turns and waits.

    If the program ends while the node is running, the node is stopped first.
    """

    def __init__(self, node: EngineNode, lifespan: Lifespan) -> None:
        self._node = node
        self._lifespan = lifespan
        self._has_abandoned_runs = False
        self._node_state = node.node_state
        self._pid = os.getpid()
        self._tried_to_join = Event()
        # Set when the services' threads are to end.
        self._halted = Event()
        self._has_waited_for_stop = False
        self._logged: set[str] = set()
        self._threads = [
            Thread(target=self._drive, args=[service], name=f"onbeat-{service.name}", daemon=True)
            for service in node.services
        ]

    def open_lifespan(self, give_up: Callable[[], bool]) -> None:
        """Call this before `start`. If it raises, there is nothing to stop."""
        if not self._lifespan:
            return
        pool = cast(CoroutinePool, self._node.executor.pools["coroutines"])
        try:
            self._node_state.resources = self._lifespan.open(pool.loop(), give_up, self.end_grace)
        except BaseException:
            self._node.executor.close()
            raise

    def start(self) -> None:
        """Start the threads, and return after the first try at joining.

        If the store is away, the node keeps trying.
        """
        self._node_state.reserve.open()
        self._node.health.begin()
        for thread in self._threads:
            thread.start()
        atexit.register(self._at_exit)
        host.exit_hooks.add(self._stop_before_exit)
        host.watch_main_thread()
        self._tried_to_join.wait()

    def serve(self, signals: SimpleQueue[int]) -> None:
        """Block until a signal, or a `stop` in another thread, has stopped the node.

        A second signal ends the grace. If the node was refused, or its lifespan failed, raise why.
        """
        was_frozen = gc.get_freeze_count() > 0
        # Or each full collection walks every module and job, and halts the node for tens of ms.
        _freeze_old_objects()
        try:
            while not self._is_stopping() and signals.empty():
                # Put back, so that the queue's size counts the signals.
                with suppress(Empty):
                    signals.put(signals.get(timeout=0.25))
        finally:
            # It is all objects or none, and those that the application froze must stay frozen.
            if not was_frozen:
                gc.unfreeze()
        self.stop(cut_grace=lambda: signals.qsize() > 1)
        if isinstance(refusal := self._node.heartbeat.refusal, ConfigError):
            raise refusal
        if failure := self._lifespan.failure:
            summary = without_passwords(describe(failure).summary)
            raise OnbeatError(f"the lifespan ended too soon: {summary}")

    def stop(self, *, wait: bool = True, cut_grace: Callable[[], bool] = lambda: False) -> None:
        """Begin to stop, and `wait` for the node to leave, but not for long after the grace.

        The grace ends early if `cut_grace` comes true.
        """
        node, grace = self._node, self._node_state.settings.shutdown_grace
        node.begin_stop(grace / 1000)
        if not wait:
            return
        if running := len(node.executor.active()):
            self._log_once(
                logging.INFO,
                "stopping: waiting up to %s for %s",
                format_millis(grace),
                pluralize(running, "run"),
            )
        while not node.heartbeat.left.wait(0.05):
            if cut_grace():
                self.end_grace()
            if time.monotonic() > (self._node_state.grace_ends or 0) + self._time_to_unwind():
                break
        self._has_waited_for_stop = True
        if still_running := node.executor.active():
            # Were the node to leave, these runs could start elsewhere while they still run here.
            self._log_once(
                logging.WARNING,
                "%s did not stop in time; the node keeps its lease until that code ends "
                "or the process exits",
                ", ".join(sorted({execution.run.job for execution in still_running})),
            )
        else:
            self._finish_stopping()

    @property
    def has_ended(self) -> bool:
        """Whether the node has left the cluster, or has given up on that."""
        return self._halted.is_set()

    def end_grace(self) -> None:
        """Begin to stop, and tell handlers to stop at once."""
        self._node.begin_stop(0)

    def retire(self) -> None:
        """Take no more work, and leave after the last run, however long that lasts.

        A later `stop`, or a signal, sets a limit to that.
        """
        self._node.begin_stop(math.inf)

    def lift_run_limit(self) -> None:
        """Go on taking tasks in spite of `max_runs`, because no successor is near."""
        self._node_state.settings = replace(self._node_state.settings, max_runs=None)
        self._node.dispatcher.poll_now()

    def usage(self) -> NodeUsage:
        """What a supervisor needs to know of the node. Any thread may ask."""
        state, settings = self._node_state, self._node_state.settings
        pools = [each.handler.pool for each in self._node.executor.active()]
        load = max(
            pools.count("threads") / settings.workers,
            pools.count("coroutines") / settings.async_workers,
        )
        lease = state.lease
        return NodeUsage(lease.node.id if lease else None, state.runs_taken, load)

    def longest_stop(self) -> float:
        """The seconds within which a stop that began now would be over."""
        grace = self._node_state.settings.shutdown_grace / 1000
        return grace + self._time_to_unwind() + (3 if self._lifespan else 2) * _LAST_WRITES

    def stalled(self) -> tuple[str, ...]:
        """See `EngineNode.stalled`. A lifespan that has ended too soon counts too."""
        return ("lifespan",) if self._lifespan.failure else self._node.stalled()

    def nudge(self, planned: bool) -> None:
        """Tell the node that this process has added a run, or a schedule if `planned`.

        A store with wake-ups says so itself.
        """
        if not self._node_state.listening:
            self._node.dispatcher.poll_now()
            if planned:
                self._node.planner.wakeup.set()

    def redeclare(self) -> None:
        """Declare the local jobs now, which have changed, and not only at the next beat."""
        self._node.heartbeat.wakeup.set()

    def _drive(self, service: Service) -> None:
        """The whole life of one service's thread."""
        while True:
            try:
                self._turn_and_wait(service)
            except BaseException:
                # Without memory even logging fails. If this goes on, the service is stalled.
                with suppress(BaseException):
                    log.exception("the %s failed, and will try again", service.name)
                time.sleep(_PAUSE_AFTER_CRASH)
            if self._halted.is_set():
                break
        node = self._node
        # Each is closed by the only thread that uses it.
        if service is node.notifier:
            node.notifier.close()
        elif service is node.dispatcher:
            # Abandoned handlers may still be using the resources.
            if not self._has_abandoned_runs:
                self._lifespan.close(self._time_to_close())
            node.executor.close()
        elif service in (node.event_dispatcher, node.stats_flusher):
            # For the last events and counts.
            service.turn()

    def _turn_and_wait(self, service: Service) -> None:
        delay = service.turn()
        if service is self._node.heartbeat:
            self._after_heartbeat()
        # Checked on both sides of the wait, because a turn clears the wake-up.
        if not self._halted.is_set() and delay > 0:
            service.wakeup.wait(min(delay, _LONGEST_WAIT))

    def _after_heartbeat(self) -> None:
        heartbeat = self._node.heartbeat
        if heartbeat.left.is_set():
            # After the first try, there is no caller of `start` to raise it to.
            if isinstance(heartbeat.refusal, ConfigError) and self._tried_to_join.is_set():
                log.error("this node cannot run: %s", heartbeat.refusal)
            self._halt()
        elif self._node_state.grace_ends is None and host.is_reloader():
            log.warning("stopping the reloader's node, which would go on running the old code")
            self.stop(wait=False)
        self._tried_to_join.set()

    def _log_once(self, level: int, message: str, *arguments: object) -> None:
        """Several callers may wait for one stop, such as `Scheduler.run` and `Scheduler.stop`."""
        if message not in self._logged:
            self._logged.add(message)
            log.log(level, message, *arguments)

    def _is_stopping(self) -> bool:
        state = self._node_state
        return (state.grace_ends is not None and not state.is_retiring) or self._halted.is_set()

    def _time_to_unwind(self) -> float:
        active = self._node.executor.active()
        return max((each.handler.time_to_stop for each in active), default=0) + _UNWIND

    def _time_to_close(self) -> float:
        """The lifespan gets what is left of the grace, or else a moment."""
        left = (self._node_state.grace_ends or 0) - time.monotonic()
        left = min(left, self._node_state.settings.shutdown_grace / 1000)
        return max(left, _LAST_WRITES) if self._lifespan else 0

    def _finish_stopping(self) -> None:
        """Give the last writes a moment, then end the threads and close the store."""
        node = self._node
        # An earlier stop may have given up on the store already.
        is_over = self.has_ended or node.heartbeat.left.wait(_LAST_WRITES)
        if not is_over and (node.completer or node.requeue_completer.completer):
            self._log_once(
                logging.ERROR,
                "the store is away, so some outcomes were not written; their runs will "
                "be treated as if this node had died",
            )
        self._halt()
        end = time.monotonic() + _LAST_WRITES
        if not self._has_abandoned_runs:
            end += self._time_to_close()
        for thread in self._threads:
            thread.join(max(end - time.monotonic(), 0))
        self._node_state.store.close()

    def _halt(self) -> None:
        """Tell the threads to end, and undo what `start` did."""
        self._halted.set()
        self._node_state.reserve.close()
        atexit.unregister(self._at_exit)
        host.exit_hooks.discard(self._stop_before_exit)
        self._node_state.lease_keeper.end()
        for service in self._node.services:
            service.wakeup.set()

    def _stop_before_exit(self) -> None:
        # A forked child inherits this hook, but not the node.
        if os.getpid() == self._pid and not self._has_waited_for_stop:
            self.stop()

    def _at_exit(self) -> None:
        self._stop_before_exit()
        if os.getpid() == self._pid and not self._halted.is_set():
            # The abandoned runs start elsewhere in a second, by when this process must be gone.
            # The interpreter's last collections could take longer than that.
            _freeze_old_objects()
            self._has_abandoned_runs = True
            self._node.executor.abandon(self._node.health.suspects())
            self._finish_stopping()


def is_from_lifespan(error: BaseException) -> bool:
    """Whether a node's start raised this because a lifespan did not open."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is NodeThreads.open_lifespan.__code__ for frame, _ in frames)


def _freeze_old_objects() -> None:
    """Keep the objects that exist now out of later garbage collections."""
    gc.collect()
    gc.freeze()
