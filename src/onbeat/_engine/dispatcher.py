"""Claims pending runs for a node's free slots, and hands them to the executor.

`_policy.dispatch` decides which queues to ask, and for how much. `Dispatcher` makes the store
calls, and `Notifier` lets it, and other services, hear of new work sooner than by polling.

A poll *surveys* the heads of all queues. So does a claim of windows, since each node must see what
the others have taken, and the claim after an empty one that left other queues unasked. An *arrival*
is a wake-up that names a queue and a time, and leads to a claim with no poll first. Other wake-ups
cause a poll, as do arrivals of suspects, of placed jobs and of runs that are meant for another
node. Without a wake-up, a busy node learns only at its next poll of a new queue, or of a run that
was put before a known head.

The pause between polls grows with the number of queues. But a node that sees ready runs wait for
another node, or placed runs wait for a limit, polls each second, since no wake-up says when that
ends.

Two races with deploys end in a deferred run. A node may claim a stored job's run before it has
heard of an import, so it checks the table's version afterwards. And after a rename that was rolled
back and made again, a run under the new name waits while the old name has a live one.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import get_args

from msgspec.structs import replace

from onbeat._core.definitions import Controls
from onbeat._core.errors import StoreError
from onbeat._core.operations import Arrival, Channel, WakeUp
from onbeat._core.partitions import partition_queue
from onbeat._core.records import Run
from onbeat._core.time import SECOND
from onbeat._engine.completer import Completer, Completion, bisect_failures
from onbeat._engine.crashes import Quarantine
from onbeat._engine.executor import Executor
from onbeat._engine.heartbeat import StoredJobLoader
from onbeat._engine.service import IDLE, Service, log
from onbeat._engine.state import LocalJobs, NodeLease, NodeState
from onbeat._policy import transitions
from onbeat._policy.backups import Announcements, were_left_waiting
from onbeat._policy.cluster import AffinityPolicy, member_of, short_id
from onbeat._policy.dispatch import Capacity, JobRouting, QueueTracker, Shortlist, TopQueues
from onbeat._policy.flow_control import is_misplaced, moved_into_partition, routings_in_force
from onbeat._policy.keys import has_spare_key, with_key_in_use, with_own_key
from onbeat._policy.queues import PoolName, own_queue, parse_queue_name
from onbeat._runner.function import Handler
from onbeat._shared.catalog import awaits_old_names
from onbeat.stores.protocols import Listener, running_of

# In seconds.
_POLL = 1.0
# A producer sends no wake-up for a run that is five seconds away.
_LONGEST_POLL = 4
_POLL_WITHOUT_WAKE_UPS = 0.5
# Tasks, unlike windows, arrive at times that no node can foresee.
_POLL_FOR_TASKS = 0.2
_TIME_TO_FIRE = 0.05
_RETRY_LISTENING = 2.0
_PROGRESS_INTERVAL = 1.0

# Polls come less often where they would read the heads of more queues than this.
_SURVEYED_A_SECOND = 250

# Past this many hints that no round has applied, a poll is cheaper.
_MOST_HINTS = 1000

# In beats. A claim that failed can still commit, long after.
_BEATS_AFTER_FAILED_CLAIM = 15
_BEATS_BETWEEN_CHECKS = 15

# In milliseconds: a run that waits this long for another node is a reason to see if that is still
# there, but not again while the cluster view is younger than the second.
_SUSPICIOUS_WAIT = 100
_CLUSTER_VIEW_LIFE = 900
# For how many milliseconds a claimed run is deferred, by what it waits for: the heartbeat to learn
# of an import, its job's runs under old names to end, or its key to come free.
_DEFER_FOR_IMPORT = 100
_DEFER_FOR_OLD_NAMES = 1000
_DEFER_FOR_KEY = 1000


class Dispatcher(Service):
    """Writes the outcomes that are waiting, and claims runs for the slots that are free."""

    name = "dispatcher"

    def __init__(
        self,
        node_state: NodeState,
        completer: Completer,
        requeue_completer: Completer,
        executor: Executor,
        job_loader: StoredJobLoader,
        wake_heartbeat: Callable[[], None],
    ) -> None:
        super().__init__(node_state.clock, node_state.outages)
        self._node_state = node_state
        self._completer = completer
        self._requeue_completer = requeue_completer
        self._executor = executor
        self._job_loader = job_loader
        self._wake_heartbeat = wake_heartbeat
        self._queues = QueueTracker()
        # The routings in force, and what they were worked out from.
        self._routings: Mapping[str, JobRouting] = {}
        self._routed: tuple[LocalJobs | None, Controls | None] = None, None
        # By whether the windows were meant for one node. A burst is meant for none, and must not be
        # taken for more of a job that fires each second.
        self._announcements = {False: Announcements(), True: Announcements()}
        self._breakers = executor.breakers
        self.quarantine = Quarantine(node_state, executor.breakers, executor.held_runs)
        # Hints from other threads, which only add to these, so that `_queues` needs no lock: when
        # queues will have a ready run, and the jobs whose waiting runs may now be claimed.
        self._expected: deque[dict[str, int]] = deque(maxlen=_MOST_HINTS)
        self._unblocked: deque[set[str]] = deque(maxlen=_MOST_HINTS)
        self._poll_requested = False
        self._poll_requested_for = math.inf
        self._poll_at = self._progress_at = -math.inf
        # When next to check for unacknowledged claims, and until when to do so at every beat.
        self._check_claims_at = self._clock.monotonic() + self._beats(_BEATS_BETWEEN_CHECKS)
        self._claims_in_doubt_until = -math.inf

    def poll_now(self) -> None:
        """From any thread: poll now, because some queue has new runs."""
        self._poll_requested = True
        self.wakeup.set()

    def poll_soon(self) -> None:
        """From any thread: poll in a moment, because another node is about to fire."""
        self._poll_requested_for = self._clock.monotonic() + _TIME_TO_FIRE
        self.wakeup.set()

    def on_arrival(self, arrival: Arrival) -> None:
        """From any thread: learn of new runs in one queue, and poll only if that is not enough.

        A node that leaves runs to others must see when those have taken them. A backup leaves
        frequent windows to its turn, unless they are meant for it.
        """
        node_state, lease = self._node_state, self._node_state.lease
        if not (lease and (spec := parse_queue_name(arrival.queue))):
            self.poll_now()
            return
        if self._affinity_policy(lease).ignores(spec):
            return
        is_own = spec.node == short_id(lease.node.id)
        if spec.kind == "window":
            heard = self._announcements[bool(spec.node)].after(node_state.time.now())
            self._announcements[bool(spec.node)] = heard
            if heard.are_frequent and node_state.backup_turn() and not is_own:
                return
        job, controls = spec.job or "", node_state.controls
        is_placed = controls.new_names.get(job, job) in controls.placements
        if spec.suspicion or is_placed or (spec.node and not is_own):
            self.poll_now()
            return
        # Under a limit, a more urgent queue of the job may have been left for lack of room.
        if job in lease.local_jobs.limited or job in controls.limits:
            self._unblocked.append(set(lease.local_jobs.names.get(job, ())))
        self._expected.append({arrival.queue: arrival.ready_at})
        self.wakeup.set()

    def on_written(self, runs: Iterable[Run]) -> None:
        """From any thread: learn from runs that this node has written, without a poll."""
        lease, overridden = self._node_state.lease, self._node_state.controls.limits
        expected: dict[str, int] = {}
        unblocked: set[str] = set()
        for run in runs:
            if run.state == "pending":
                expected[run.queue] = min(run.ready_at, expected.get(run.queue, run.ready_at))
            if lease and (
                run.key is not None or run.job in lease.local_jobs.limited or run.job in overridden
            ):
                unblocked.update(lease.local_jobs.names.get(run.job, ()))
        if expected:
            self._expected.append(expected)
        if unblocked:
            self._unblocked.append(unblocked)
        if expected or unblocked:
            self.wakeup.set()

    def step(self) -> float:
        node_state = self._node_state
        # Read before the flush: until its outcome is written, a run can still die with the node.
        is_idle = self._executor.is_idle()
        self.quarantine.review()
        self._executor.release_prefetched(by=self._clock.monotonic())
        self._completer.flush()
        if node_state.grace_ends is not None:
            return self._drain()
        lease = node_state.trusted_lease()
        if not lease:
            return IDLE
        if self._clock.monotonic() >= self._check_claims_at:
            self._release_unacknowledged(lease)
        self._apply_hints()
        # A poll is a claim that is made even with nothing to ask for, to learn of every queue.
        polling = self._clock.monotonic() >= self._poll_at
        if polling:
            self._queues.reconsider()
        shortlist, capacity = self._shortlist_to_claim(lease, is_idle)
        capacity = self._with_task_limits(shortlist, capacity)
        self._claim(lease, shortlist, capacity, polling)
        if polling or self._clock.monotonic() >= self._progress_at:
            self._write_progress()
        return self._finish_round(lease)

    def _apply_hints(self) -> None:
        if len(self._expected) == _MOST_HINTS:
            self._poll_requested = True
        while self._expected:
            for queue, ready_at in self._expected.popleft().items():
                self._queues.expect(queue, ready_at, self._node_state.time.now())
        while self._unblocked:
            self._queues.unblock(self._unblocked.popleft())
        if self._poll_requested:
            self._poll_requested = False
            self._poll_at = -math.inf
        if self._poll_requested_for < math.inf:
            self._poll_at = min(self._poll_at, self._poll_requested_for)
            self._poll_requested_for = math.inf

    def _shortlist_to_claim(self, lease: NodeLease, is_idle: bool) -> tuple[Shortlist, Capacity]:
        """Do as `_shortlist`, by circuit breakers that are fresh enough to claim on."""
        self._breakers.refresh(lease)
        shortlist, capacity = self._shortlist(lease, is_idle)
        tries_one_suspect = capacity.suspects and capacity.suspects.most == 1
        if not (tries_one_suspect and capacity.tripped):
            return shortlist, capacity
        # Another node may just have died of the same try.
        self._breakers.invalidate()
        self._breakers.refresh(lease)
        return self._shortlist(lease, is_idle)

    def _shortlist(self, lease: NodeLease, is_idle: bool = False) -> tuple[Shortlist, Capacity]:
        """The queues to consider now, what the node has room for, and what it must leave alone."""
        node_state = self._node_state
        free = self._executor.free_slots()
        closed = frozenset(pool for pool in free if not node_state.may_claim_for(pool))
        controls = node_state.controls
        lent, awaited = self._executor.lent_slots()
        capacity = Capacity(
            free | dict.fromkeys(closed, 0),
            controls.paused_jobs,
            self._affinity_policy(lease),
            lent={pool: slots for pool, slots in lent.items() if pool not in closed},
            awaited=awaited,
            tripped=self._breakers.tripped,
            closed=closed,
        )
        if most := node_state.settings.max_runs:
            capacity = capacity._replace(tasks_left=max(most - node_state.runs_taken, 0))
        local_jobs, routed_by = self._routed
        if local_jobs is not lease.local_jobs or routed_by is not controls:
            self._routings = routings_in_force(lease.local_jobs.routings, controls)
            self._routed = lease.local_jobs, controls
        shortlist = self._queues.shortlist(node_state.time.now(), self._routings, capacity)
        suspects = shortlist.suspects(capacity)
        return shortlist, self.quarantine.restrict(lease, capacity, suspects, is_idle)

    def _affinity_policy(self, lease: NodeLease) -> AffinityPolicy:
        state = self._node_state
        return AffinityPolicy(member_of(lease.node), state.controls, state.cluster_view.latest)

    def _with_task_limits(self, shortlist: Shortlist, capacity: Capacity) -> Capacity:
        """Add the room for prefetched tasks, and the limit on tasks around a window."""
        throttle, now = self._node_state.firing_throttle, self._node_state.time.now()
        top_queues = self._top_queues(shortlist, capacity)
        most_tasks = throttle.most_tasks(now)
        room = self._executor.prefetch_room(top_queues, most_tasks) if top_queues else {}
        if throttle.is_on_too_long(now):
            return capacity._replace(prefetch_limits=room)
        return capacity._replace(prefetch_limits=room, most_tasks=most_tasks)

    def _top_queues(self, shortlist: Shortlist, capacity: Capacity) -> dict[PoolName, TopQueues]:
        """Each pool's first-ranked ready queues, which only a node that prefetches needs."""
        if not self._executor.is_prefetching():
            return {}
        found = shortlist.top_queues(capacity)
        return {pool: queues for pool, queues in found.items() if pool not in capacity.closed}

    def _claim(
        self, lease: NodeLease, shortlist: Shortlist, capacity: Capacity, polling: bool
    ) -> None:
        """Claim any runs that there is room for, defer those that must wait, and start the rest."""
        node_state = self._node_state
        requests, survey, _ = claim = shortlist.claim(capacity, polling)
        if not (requests or polling):
            return
        asked_at = self._clock.monotonic()
        try:
            claimed = node_state.store.claim(lease.node, requests, survey)
            node_state.time.observe(claimed.now, asked_at)
            runs = self._move_misplaced(claimed.runs, lease.local_jobs, claimed.now)
            runs, deferred = self._split_off_deferred(runs, lease.local_jobs)
        except StoreError:
            if requests:
                self._check_claims_at = asked_at
                in_doubt_for = self._beats(_BEATS_AFTER_FAILED_CLAIM)
                self._claims_in_doubt_until = self._clock.monotonic() + in_doubt_for
            raise
        for run, delay in deferred:
            later = replace(transitions.unstarted(run), ready_at=claimed.now + delay)
            self._completer.put(Completion(run, later))
        if capacity.tripped:
            runs = self._release_tripped(runs, capacity)
        self.quarantine.on_claimed(capacity, requests, runs)
        passed_over = self._queues.waiting(claim, claimed.now)
        self._executor.start(runs, lease.local_jobs, capacity.prefetch_limits, passed_over)
        node_state.runs_taken += len(runs)
        self._queues.observe(claim, claimed)
        if node_state.backup_turn() and were_left_waiting(requests, claimed):
            node_state.step_in()
        if polling:
            self._poll_at = self._next_poll(lease, asked_at)

    def _move_misplaced(self, runs: list[Run], local_jobs: LocalJobs, now: int) -> list[Run]:
        """Release into their partitions the runs that are not there yet, and return the others.

        They are windows, `on_failure` calls, and those of producers without the declaration.
        """
        if not local_jobs.partitioned:
            return runs
        starting, definition_of = [], local_jobs.definitions.get
        for run in runs:
            partitioning = local_jobs.partitioned.get(run.job)
            if partitioning and is_misplaced(run, partitioning):
                partition = _partition_of(run, local_jobs.handlers[run.job])
                pending = transitions.unstarted(transitions.as_declared(run, definition_of))
                moved = moved_into_partition(pending, partition, partitioning, now)
                self._completer.put(Completion(run, moved))
            else:
                starting.append(run)
        return starting

    def _split_off_deferred(
        self, runs: list[Run], local_jobs: LocalJobs
    ) -> tuple[list[Run], list[tuple[Run, int]]]:
        """The runs that may start, and the others, each with the milliseconds to wait."""
        delays = self._delays_by_job(runs, local_jobs)
        starting, deferred = [], []
        for run in runs:
            if run.job in delays:
                deferred.append((run, delays[run.job]))
            elif run.key is None or not has_spare_key(run):
                starting.append(run)
            elif self._node_state.store.take_key(keyed := with_own_key(run)):
                starting.append(keyed)
            else:
                deferred.append((run, _DEFER_FOR_KEY))
        if local_jobs.renamed and (overlapping := self._overlapping(starting, local_jobs)):
            waiting = {run.id for run in overlapping}
            starting = [run for run in starting if run.id not in waiting]
            # At random, so that two nodes that have made way for each other do not meet again.
            chance = self._node_state.random.random
            deferred += [(run, round(_DEFER_FOR_KEY * (0.5 + chance()))) for run in overlapping]
        return starting, deferred

    def _overlapping(self, runs: list[Run], local_jobs: LocalJobs) -> list[Run]:
        """The claimed runs whose key is running under another name of their task.

        The store keeps a key's runs apart only under one name. Each node looks after its own claim,
        so of two that race, at least one sees the other.
        """
        names = local_jobs.names
        keyed = [run for run in runs if run.key is not None and len(names[run.job]) > 1]
        others = {name for run in keyed for name in names[run.job] if name != run.job}
        store = self._node_state.store
        running = [run for name in sorted(others) for run in running_of(store, name)]
        return with_key_in_use(keyed, running, names)

    def _delays_by_job(self, runs: list[Run], local_jobs: LocalJobs) -> dict[str, int]:
        """The jobs whose runs must not start yet, each with the milliseconds to wait."""
        # Their runs would do what an import has since replaced.
        if outdated := self._job_loader.outdated(runs, local_jobs):
            self._wake_heartbeat()
        delays = dict.fromkeys(outdated, _DEFER_FOR_IMPORT)
        # After a rollback, the old name fires without regard to runs that wait under the new.
        for job in sorted(local_jobs.renamed.intersection([run.job for run in runs])):
            if awaits_old_names(self._node_state.store, local_jobs.definitions[job]):
                delays[job] = _DEFER_FOR_OLD_NAMES
        return delays

    def _release_tripped(self, runs: list[Run], capacity: Capacity) -> list[Run]:
        """Release the windows whose job's circuit breaker has tripped, and return the other runs.

        Each moves from a shared queue to its job's own, where the breaker applies.
        """
        starting = []
        for run in runs:
            breaker, queue = capacity.tripped.get(run.job), parse_queue_name(run.queue)
            if breaker and queue and queue.pool and breaker.covers(queue):
                moved = transitions.unstarted(replace(run, queue=own_queue(run.queue, run.job)))
                self._completer.put(Completion(run, moved))
            else:
                starting.append(run)
        return starting

    def _next_poll(self, lease: NodeLease, polled_at: float) -> float:
        node_state = self._node_state
        if not node_state.listening:
            return polled_at + (
                _POLL_FOR_TASKS if lease.local_jobs.tasks else _POLL_WITHOUT_WAKE_UPS
            )
        if turn := node_state.backup_turn():
            next_look = turn.next_look(node_state.time.now(), _LONGEST_POLL * SECOND)
            return self._clock.monotonic() + node_state.time.until(next_look)
        return polled_at + min(max(_POLL, len(self._queues) / _SURVEYED_A_SECOND), _LONGEST_POLL)

    def _write_progress(self) -> None:
        """Show operators how the active runs are doing, where that has changed."""
        self._progress_at = self._clock.monotonic() + _PROGRESS_INTERVAL
        changed = {}
        for execution in self._executor.active():
            run, attempt = execution.run, execution.attempt
            output = (attempt.output or None) if attempt.keeps_logs else run.output
            status = execution.remark, attempt.progress, output
            if status != (execution.stored_status or (run.reason, run.progress, run.output)):
                changed[execution] = status
        if not changed:
            return
        runs = [
            replace(execution.run, reason=remark, progress=progress, output=output)
            for execution, (remark, progress, output) in changed.items()
        ]
        # One that the store cannot hold is left to the run's outcome, which has plainer forms.
        bisect_failures(runs, self._node_state.store.set_progress)
        for execution, status in changed.items():
            execution.stored_status = status

    def _finish_round(self, lease: NodeLease) -> float:
        """Start the prefetched runs that no queue outranks. Return the seconds to wait."""
        shortlist, capacity = self._shortlist(lease)
        if self._check_for_departed_nodes(shortlist, capacity):
            shortlist, capacity = self._shortlist(lease)
        release_at = self._executor.start_prefetched(self._top_queues(shortlist, capacity))
        if self._completer:
            return 0
        left_to_others = shortlist.left_to_others(self._node_state.time.now(), capacity)
        if left_to_others is not None or self._queues.has_blocked_placed_runs():
            # No wake-up says that another node has taken such runs, or has made room for them.
            self._poll_at = min(self._poll_at, self._clock.monotonic() + _POLL)
        claim_at = shortlist.next_ask(capacity)
        next_timer = min(self._poll_at, self._check_claims_at, release_at)
        if not self._executor.is_idle():
            next_timer = min(next_timer, self._progress_at)
        delay = min(next_timer - self._clock.monotonic(), self._node_state.time.until(claim_at))
        return max(delay, 0)

    def _check_for_departed_nodes(self, shortlist: Shortlist, capacity: Capacity) -> bool:
        """Refresh the cluster view if ready runs are left to a node that does not take them.

        Return whether there is a new view.
        """
        node_state, now = self._node_state, self._node_state.time.now()
        seen_at = shortlist.left_to_others(now - _SUSPICIOUS_WAIT, capacity)
        if seen_at is None:
            return False
        # A node counts as gone only in a view that was taken after its queue was seen.
        taken_since = max(min(seen_at, now - 1), now - _CLUSTER_VIEW_LIFE)
        before = node_state.cluster_view.latest
        return node_state.cluster_view.since(taken_since, node_state.controls) is not before

    def _release_unacknowledged(self, lease: NodeLease) -> None:
        """Release the runs that the store says are this node's, but whose claim got no reply."""
        # In this order, a run that is known here is either still active or already completed.
        known = {(run.id, run.token) for run in self._executor.held_runs()}
        for completer in (self._completer, self._requeue_completer):
            known |= {(run.id, run.token) for run in completer.unwritten()}
        self._completer.flush()
        for run in self._node_state.store.running([lease.node.id]):
            if (run.id, run.token) not in known:
                log.info("releasing run %s of %s, whose claim got no reply", run.id, run.job)
                self._completer.put(Completion(run, transitions.unstarted(run)))
        self._completer.flush()
        now = self._clock.monotonic()
        in_doubt = now < self._claims_in_doubt_until
        self._check_claims_at = now + self._beats(1 if in_doubt else _BEATS_BETWEEN_CHECKS)

    def _drain(self) -> float:
        """A round of a stopping node. Once it holds nothing, the heartbeat is told to leave."""
        node_state = self._node_state
        self._executor.release_prefetched()
        self._completer.flush()
        if node_state.is_retiring and self._executor.active():
            # Its runs may go on for hours.
            if self._clock.monotonic() >= self._progress_at:
                self._write_progress()
            return _PROGRESS_INTERVAL
        if node_state.drained or self._executor.active():
            return IDLE
        has_had_failed_claim = self._claims_in_doubt_until > -math.inf
        if node_state.lease and has_had_failed_claim:
            self._release_unacknowledged(node_state.lease)
        self._completer.flush()
        self._requeue_completer.flush()
        node_state.drained = True
        self._wake_heartbeat()
        return IDLE

    def _beats(self, count: int) -> float:
        return count * self._node_state.settings.beat


def _partition_of(run: Run, handler: Handler) -> str:
    """The partition that a run was given, or else that its arguments make. Empty for none."""
    if queue := partition_queue(run.queue):
        return queue.partition
    # Arguments that do not decode will fail the run when it starts.
    with suppress(Exception):
        if handler.codec and handler.partition_of:
            return handler.partition_of(*handler.codec.decode(run.payload or "{}"))
    return ""


class Notifier(Service):
    """Passes the store's wake-ups, such as NOTIFY or pub/sub, on to the services.

    They only shorten sleeps. Without them, the services poll.
    """

    name = "notifier"

    def __init__(self, node_state: NodeState, on_wakeup: Callable[[WakeUp], None]) -> None:
        super().__init__(node_state.clock, node_state.outages)
        self._node_state = node_state
        self._on_wakeup = on_wakeup
        self._listener: Listener | None = None
        # Seconds that a step may block. A driver that steps a fake clock sets it to zero.
        self.longest_wait = 0.2

    def step(self) -> float:
        if not self._node_state.working_lease():
            self.close()
            return IDLE
        try:
            if self._listener:
                heard = self._listener.wait(self.longest_wait)
            else:
                self._listener = self._node_state.store.listen()
                # Anything may have happened while nobody listened.
                heard = set(get_args(Channel))
        except StoreError as error:
            log.debug("wake-ups are interrupted: %s", error)
            self.close()
            return _RETRY_LISTENING
        self._node_state.listening = self._listener is not None
        # In order, so that a simulation repeats exactly.
        for wake_up in sorted(heard, key=str):
            self._on_wakeup(wake_up)
        return 0 if self._listener and self.longest_wait else IDLE

    def close(self) -> None:
        """Stop listening, until a later step begins again."""
        self._node_state.listening = False
        if self._listener:
            self._listener.close()
            self._listener = None
