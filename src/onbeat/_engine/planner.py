"""Turns due jobs into pending runs.

`Planner` acquires the due jobs, asks `_policy.planning` what each should do, and fires the batch.
Before it fires, `Placer` moves the new runs into the queues of the nodes that they are meant for.

Acquiring a job holds it for a moment, so that planners share the work. The hold decides nothing:
the cursor does. The jobs, and each task's dynamic schedules, get equal shares of a batch. So 60,000
schedules that are due together delay a job by one batch, and stores need not know of priorities.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from onbeat._core.definitions import PausePeriod
from onbeat._core.errors import OnbeatError, StoreError
from onbeat._core.operations import DueJobs, FireResult, Firing
from onbeat._core.placement import PER_NODE
from onbeat._core.records import Job, Run
from onbeat._core.time import SECOND, from_epoch
from onbeat._engine.completer import Completer, bisect_failures, is_record_error
from onbeat._engine.listeners import EventDispatcher, event_for_window
from onbeat._engine.service import IDLE, LogThrottle, Service, log
from onbeat._engine.state import NodeLease, NodeState
from onbeat._policy.backups import LATE
from onbeat._policy.cluster import OFFER_WAIT, ClusterView, assign, short_id
from onbeat._policy.effective_definition import EffectiveDefinition, effective_definition_of
from onbeat._policy.firing_throttle import FiringThrottle
from onbeat._policy.misfire import OVERLAP, PAUSED
from onbeat._policy.planning import PlanInput, PlanResult, firing_of, next_step, watched_slots
from onbeat._policy.queues import with_affinity
from onbeat._policy.schedule_state import HOOK_SLOT, UpstreamFailed, read_schedule_state
from onbeat._policy.upstreams import (
    UpstreamJob,
    Upstreams,
    awaited_windows,
    skip_of_window,
    skips_to_tell,
    to_each,
)
from onbeat._shared.catalog import awaits_old_names
from onbeat._shared.cluster import ShardAssigner

_BATCH = 500
# For how many milliseconds other planners leave an acquired job alone.
_HOLD = 500
# In seconds. The second is for jobs that another planner was just acquiring.
_POLL = 2.0
_POLL_WHEN_CONTENDED = 0.1
_LOG_INTERVAL_PER_JOB = 600.0

# An offer to a node that has just left only lapses, so a cluster view of this age will do.
_VIEW_AGE_FOR_OFFERS = SECOND
_SLACK_FOR_OFFERS = 3 * OFFER_WAIT
# So many runs overflow to the other nodes by themselves, and are claimed fastest from one queue.
_TOO_MANY_TO_OFFER = 400
# Fewer are too many among jobs that are due again so soon. Their runs must be short, and each node
# that is offered some costs the store several calls, every time.
_TOO_MANY_FREQUENT_TO_OFFER, _FREQUENT = 32, 3 * SECOND

# The results of one round, by all that decides them: a job's stored definition, its cursor, its
# schedule state and its task's last pause.
_ResultCache: TypeAlias = dict[tuple[str, int, str, PausePeriod | None], PlanResult]


class PlannedJob(NamedTuple):
    """A due job, what policy has decided for it, and the write that carries that out."""

    effective: EffectiveDefinition
    result: PlanResult
    firing: Firing


class Planner(Service):
    """Fires the windows that are due.

    Every node has one. If two plan the same job, the job's cursor lets only one of them fire.
    """

    name = "planner"

    def __init__(
        self,
        node_state: NodeState,
        completer: Completer,
        event_dispatcher: EventDispatcher,
        placer: "Placer",
        on_fired: Callable[[Sequence[Run]], None],
        on_due: Callable[[], None],
    ) -> None:
        """`on_due` is called when other nodes are firing, and no wake-up will say so."""
        super().__init__(node_state.clock, node_state.outages)
        self._node_state = node_state
        self._completer = completer
        self._event_dispatcher = event_dispatcher
        self._placer = placer
        self._on_fired = on_fired
        self._on_due = on_due
        self._job_throttle = LogThrottle(node_state.clock, _LOG_INTERVAL_PER_JOB)
        # The wakes that this planner has set within its own holds. Others may have seen only the
        # hold, and sleep until it ends, so even a backup must keep these.
        self._wakes: set[int] = set()
        # Those of this round's jobs that have downstream jobs, by name.
        self._followed: dict[str, PlannedJob] = {}

    def step(self) -> float:
        node_state = self._node_state
        lease = node_state.working_lease()
        if not lease or node_state.on_standby:
            return IDLE
        asked_at = self._clock.monotonic()
        due = node_state.store.acquire_due(lease.node, _BATCH, _HOLD)
        node_state.time.observe(due.now, asked_at)
        self._update_firing_throttle(due)
        self._wakes = {each for each in self._wakes if each > due.now}
        if due.jobs:
            if node_state.backup_turn() and due.now - (due.earliest or due.now) > LATE:
                node_state.step_in()
            firings = self._plan_batch(lease, due.jobs, due.now)
            held_until = due.now + _HOLD
            self._wakes.update(f.wake_at for f in firings if f.wake_at and f.wake_at < held_until)
            self._fire(lease, [each for each in firings if not each.key])
            # Apart and last, because one may have to wait for an uncommitted enqueue of its key.
            self._fire(lease, [each for each in firings if each.key])
            return 0
        if turn := node_state.backup_turn():
            # It does not learn when the next window is fired, so it cannot make way.
            node_state.firing_throttle = FiringThrottle()
            return node_state.time.until(min([turn.next_look(due.now), *self._wakes]))
        if due.earliest is None:
            return _POLL
        if due.earliest <= due.now:
            return _POLL_WHEN_CONTENDED
        return min(node_state.time.until(due.earliest), _POLL)

    def _update_firing_throttle(self, due: DueJobs) -> None:
        """Tell the other services whether windows are being fired, and when the next is due."""
        node_state = self._node_state
        expected = node_state.firing_throttle.next_due
        if not node_state.listening and expected is not None and expected <= due.now:
            self._on_due()
        next_due = due.earliest if (due.earliest or 0) > due.now else None
        held_for = _HOLD if due.jobs else 0
        node_state.firing_throttle = node_state.firing_throttle.after_planning(
            due.now, held_for, next_due
        )

    def _plan_batch(self, lease: NodeLease, jobs: list[Job], now: int) -> list[Firing]:
        """Plan and place each job. One that cannot be planned does not hold up the others."""
        batch = []
        self._placer.begin_round()
        recovered_at = self._recovered_at(lease, now)
        # Jobs that are due together mostly have the same schedule and cursor.
        cache: _ResultCache = {}
        for job in jobs:
            try:
                if planned := self._plan_job(lease, job, now, recovered_at, cache):
                    batch.append(planned)
            except Exception as error:
                if not _is_job_error(error):
                    raise
                self._leave_alone(job.name, error)
        # Placing only spreads the load, so a job for which it fails is fired all the same.
        unplaced = bisect_failures(
            batch, lambda some: self._placer.place(lease, some, now), _is_job_error
        )
        for planned, failure in unplaced:
            if self._job_throttle.allows(("unplaced", planned.firing.job)):
                log.error("job %r could not be placed", planned.firing.job, exc_info=failure)
        self._followed = {
            each.firing.job: each for each in batch if each.effective.stored_definition.downstream
        }
        return [planned.firing for planned in batch]

    def _plan_job(
        self, lease: NodeLease, job: Job, now: int, recovered_at: float, cache: _ResultCache
    ) -> PlannedJob | None:
        """Work out what a due job should do. None if it must do nothing in this round.

        A `job` with a key is one of a task's dynamic schedules.
        """
        node_state, local_jobs = self._node_state, lease.local_jobs
        last_pause = self._last_pause(job.name, now) if job.key else None
        effective = effective_definition_of(job.stored_definition)
        if self._continue_rename(lease, job, effective):
            return None
        cache_key = job.stored_definition, job.cursor, job.schedule_state, last_pause
        if not (result := cache.get(cache_key)):
            plan_input = self._with_shards(effective, job, PlanInput(now, recovered_at, last_pause))
            if len(names := effective.definition.upstreams) > 1:
                plan_input = self._with_upstreams(job, names, plan_input)
            result = next_step(effective, job, plan_input)
            if not (effective.definition.is_split or effective.definition.jitter or names):
                cache[cache_key] = result
        if not job.key and effective.stored_definition.definition != local_jobs.manifest[job.name]:
            self._report_conflict(job.name, effective)
        if effective.definition.aliases and awaits_old_names(
            node_state.store, effective.definition
        ):
            return None
        # A dynamic schedule's runs are its task's, and have that one's policies.
        definition = local_jobs.definitions[job.name] if job.key else effective.definition
        # With no pool, the runs go into the job's own queue. Only there can other nodes apply its
        # `prefer` or `require`.
        has_own_queue = effective.placement.has_selectors or self._lacks_nodes(job, effective)
        pool = None if has_own_queue else local_jobs.handlers[job.name].pool
        firing = firing_of(job, result, definition, pool, now, node_state.random)
        return PlannedJob(effective, result, firing)

    def _lacks_nodes(self, job: Job, effective: EffectiveDefinition) -> bool:
        """Whether this node is exclusive, and no other can take the job.

        An operator may then have it `require` this node, which reads no shared queue.
        """
        state = self._node_state
        if not state.settings.exclusive:
            return False
        view = state.cluster_view.since(state.time.now() - _VIEW_AGE_FOR_OFFERS, state.controls)
        return not view.able(job.name, effective.placement)

    def _with_shards(
        self, effective: EffectiveDefinition, job: Job, plan_input: PlanInput
    ) -> PlanInput:
        """Add the nodes of a per-node job, and those of the job's shards that have a live run."""
        if effective.placement.shards == PER_NODE:
            nodes = self._placer.cluster_view().slots(job.name, effective.placement)
            plan_input = plan_input._replace(nodes=nodes)
        # Read after the job. A run that ends later appends a message to the job's schedule state,
        # and the store then refuses this round's firing.
        if slots := watched_slots(effective, job, plan_input.nodes):
            busy = self._node_state.store.busy_shards(job.name, slots)
            plan_input = plan_input._replace(busy=frozenset(busy))
        return plan_input

    def _with_upstreams(self, job: Job, names: Sequence[str], plan_input: PlanInput) -> PlanInput:
        """Add a job's several upstreams, and any skips of theirs that a planner failed to tell."""
        skips = []
        for name, due in awaited_windows(read_schedule_state(job.schedule_state), names):
            if upstream := self._read_job(name):
                records = self._node_state.store.runs(upstream.name, None, (due + 1, ""), 1)
                skips += [
                    skip for each in records if (skip := skip_of_window(each, due, upstream.cursor))
                ]
        upstreams = Upstreams(names, self._read_upstream)
        return plan_input._replace(upstreams=upstreams, upstream_skips=tuple(skips))

    def _read_upstream(self, name: str) -> UpstreamJob | None:
        if not (job := self._read_job(name)):
            return None
        effective = effective_definition_of(job.stored_definition)
        definition = effective.definition
        return UpstreamJob(
            (job.name, *definition.aliases), effective.schedule, definition.upstreams
        )

    def _read_job(self, name: str) -> Job | None:
        name = self._node_state.controls.new_names.get(name, name)
        # A job's own record comes before its dynamic schedules.
        return next(iter(self._node_state.store.schedules(name, "", 1)), None)

    def _recovered_at(self, lease: NodeLease, now: int) -> float:
        """Since when, by the store's clock, no live run can be a leftover of a crash or outage."""
        if self._node_state.awaits_reaping:
            return math.inf
        return now - (self._clock.monotonic() - lease.steady_since) * 1000

    def _last_pause(self, task: str, now: int) -> PausePeriod | None:
        controls = self._node_state.controls
        if task in controls.paused_jobs:
            return PausePeriod(0, now, PAUSED)
        return controls.last_pauses.get(task)

    def _continue_rename(self, lease: NodeLease, job: Job, effective: EffectiveDefinition) -> bool:
        """Move a batch of a renamed job's schedules to its new name. True if it must not fire yet.

        An old name fires nothing, and the new one fires nothing until it has all that was left.
        """
        store, stored = self._node_state.store, effective.stored_definition
        new_name = self._node_state.controls.new_names.get(job.name) if job.key else stored.alias_of
        if not new_name:
            return bool(stored.old_names) and any(
                store.move_schedules(old_name, job.name, _BATCH) for old_name in stored.old_names
            )
        if not store.move_schedules(job.name, new_name, _BATCH) and not job.key:
            # Nothing is left under the old name, so it need never be due again.
            last_firing = Firing(job.name, job.version, job.cursor, job.cursor, None, [])
            store.fire(lease.node, [last_firing], OVERLAP)
        return True

    def _fire(self, lease: NodeLease, firings: list[Firing]) -> None:
        if not firings:
            return
        # Otherwise a window that has just ended here would still count as overlapping.
        if any(run.payload is None or run.key for run in self._completer.unwritten()):
            self._completer.flush()
        for firing, error in bisect_failures(firings, lambda some: self._write(lease, some)):
            self._leave_alone(firing.job, error)

    def _write(self, lease: NodeLease, firings: Sequence[Firing]) -> None:
        if self._followed:
            # First, because the firing forgets these, and telling of them twice does no harm.
            self._tell_downstream(firings, lambda planned: planned.result.passed_on)
        fired = self._node_state.store.fire(lease.node, firings, OVERLAP)
        runs = _created_runs(firings, fired)
        self._on_fired(runs)
        self._event_dispatcher.publish(event_for_window(run) for run in runs)
        for run in runs:
            if run.state == "skipped" and self._throttle.allows("skipped"):
                due = from_epoch(run.due).isoformat()
                log.warning("%s skipped its window at %s: %s", run.job, due, run.reason)
        if self._followed:
            # Only the store knows which windows overlap, so this cannot be part of the firing.
            self._tell_downstream(firings, lambda planned: _skips_of(planned, runs))

    def _tell_downstream(
        self, firings: Sequence[Firing], failures_of: Callable[[PlannedJob], list[UpstreamFailed]]
    ) -> None:
        messages = []
        for planned in filter(None, (self._followed.get(each.job) for each in firings)):
            messages += to_each(
                planned.effective.stored_definition.downstream, failures_of(planned)
            )
        if messages:
            self._node_state.store.append_messages(messages)

    def _leave_alone(self, job: str, error: Exception) -> None:
        """Log a job that this node cannot fire.

        Its hold lapses, and a node of a later release may be able to read it.
        """
        if self._job_throttle.allows(("left alone", job)):
            unexpected = None if isinstance(error, OnbeatError) else error
            log.error("job %r is left alone: %s", job, error, exc_info=unexpected)

    def _report_conflict(self, job: str, effective: EffectiveDefinition) -> None:
        # A node follows a stored job's changes by itself.
        if not effective.schedule or effective.definition.stored:
            return
        if self._job_throttle.allows(("conflict", job)):
            log.warning(
                "job %r follows a newer definition than this node's (%s, %s), until no node "
                "has declared that one for retire_after",
                job,
                effective.schedule.text,
                effective.schedule.timezone,
            )


def _is_job_error(error: Exception) -> bool:
    """Whether one job is to blame for the error, and not an outage or a shortage."""
    return is_record_error(error) or not isinstance(error, StoreError | MemoryError)


def _skips_of(planned: PlannedJob, created: list[Run]) -> list[UpstreamFailed]:
    its_runs = [run for run in created if run.job == planned.firing.job]
    return skips_to_tell(its_runs, planned.result.skip, planned.firing.cursor)


def _created_runs(firings: Sequence[Firing], fired: FireResult) -> list[Run]:
    """The runs of the firings that the store applied, as it has them."""
    blocked = set(fired.blocked)
    return [
        replace(run, state="skipped", reason=OVERLAP) if run.id in blocked else run
        for position in sorted(fired.applied)
        for run in firings[position].runs
    ]


class Placer:
    """Puts a batch's new runs into the queues of the nodes that they are meant for."""

    def __init__(self, node_state: NodeState, active_windows: Callable[[], int]) -> None:
        """`active_windows` counts the windows that this node is running."""
        self._node_state = node_state
        self._active_windows = active_windows
        self._shard_assigner = ShardAssigner(node_state.store, save=True)
        self._view: ClusterView | None = None

    def begin_round(self) -> None:
        """Forget the last round's cluster view."""
        self._view = None

    def cluster_view(self) -> ClusterView:
        """The cluster view of this round, which is taken when it is first needed."""
        self._view = self._view or self._node_state.cluster_view.take(self._node_state.controls)
        return self._view

    def place(self, lease: NodeLease, batch: Sequence[PlannedJob], now: int) -> None:
        """Change the queues of the firings' runs, in place."""
        to_offer = []
        for planned in batch:
            effective, result, firing = planned
            if firing.key or not result.start or effective.placement.shards == PER_NODE:
                continue
            if effective.placement.has_owners:
                self._place_shards(lease, planned)
            elif _can_wait_for_offer(planned, now):
                to_offer.append(planned)
        seldom = [each for each in to_offer if (each.result.wake_at or math.inf) > now + _FREQUENT]
        if len(to_offer) - len(seldom) >= _TOO_MANY_FREQUENT_TO_OFFER:
            to_offer = seldom
        if 0 < len(to_offer) < _TOO_MANY_TO_OFFER:
            self._offer(lease, to_offer, now)

    def _place_shards(self, lease: NodeLease, planned: PlannedJob) -> None:
        """Give each shard to the node that the job's strategy chooses."""
        effective, result, firing = planned
        strategy = lease.local_jobs.handlers[firing.job].strategy
        owners = self._shard_assigner.of(
            firing.job, effective.placement, self.cluster_view(), result.rotation, strategy
        )
        if not owners:
            return
        for index, run in enumerate(firing.runs):
            if run.state == "pending" and run.shard != HOOK_SLOT:
                # A window that has waited may have more shards than the job has now.
                owner = owners[run.shard % len(owners)]
                queue = with_affinity(run.queue, "placed", owner.short_id)
                firing.runs[index] = replace(run, queue=queue)

    def _offer(self, lease: NodeLease, batch: list[PlannedJob], now: int) -> None:
        """Offer each run to the least loaded node that can take it.

        Otherwise this node, which hears of the runs first, would take them all.
        """
        node_state = self._node_state
        view = node_state.cluster_view.since(now - _VIEW_AGE_FOR_OFFERS, node_state.controls)
        if len(view.eligible) < 2:
            return
        # Each pending run, as its firing and its index there, with the nodes that can take it.
        pending = [
            (firing, index, candidates)
            for effective, _, firing in batch
            if (candidates := view.candidates(firing.job, effective.placement))
            for index, run in enumerate(firing.runs)
            if run.state == "pending"
        ]
        loads, order = self._loads_and_order(lease, view)
        chosen = assign((candidates for *_, candidates in pending), view, loads, order)
        for (firing, index, _), position in zip(pending, chosen, strict=True):
            run = firing.runs[index]
            queue = with_affinity(run.queue, "offered", view.eligible[position].short_id)
            firing.runs[index] = replace(run, queue=queue)

    def _loads_and_order(self, lease: NodeLease, view: ClusterView) -> tuple[list[int], list[int]]:
        """For each eligible node, its load and its place in the order that breaks ties.

        This node knows only its own load. It comes first, and the others follow at random.
        """
        count = len(view.eligible)
        loads = [0] * count
        order = self._node_state.random.sample(range(count), count)
        for position, member in enumerate(view.eligible):
            if member.short_id == short_id(lease.node.id):
                loads[position] = self._active_windows()
                order[position] = -1
        return loads, order


def _can_wait_for_offer(planned: PlannedJob, now: int) -> bool:
    """Whether an offer that lapses would still cost the job no window."""
    definition, next_wake = planned.effective.definition, planned.result.wake_at
    if definition.missed == "skip" and definition.grace < _SLACK_FOR_OFFERS:
        return False
    return next_wake is None or next_wake - now >= _SLACK_FOR_OFFERS
