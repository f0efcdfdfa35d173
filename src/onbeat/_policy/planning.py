"""What a planner does next for one job: which runs to create, and when to look again.

`next_step` works that out from the job's effective definition, its cursor and its schedule state.
`firing_of` turns the result into the write that carries it out.

A step serves one source of runs. In order, they are: windows that have begun, the job's own
schedule, its upstream jobs, and what operators have asked for. So a request that has to wait never
holds up a window.

A paced job's next window is at least a millisecond past its cursor, as its run may end after the
store's clock has stepped back.
"""

from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from onbeat._core.definitions import (
    Definition,
    Overlap,
    PausePeriod,
    SkippedRange,
    StoredDefinition,
    fingerprint,
)
from onbeat._core.operations import Firing
from onbeat._core.records import Job, Run, new_run_id
from onbeat._core.time import SECOND
from onbeat._policy import misfire
from onbeat._policy.effective_definition import EffectiveDefinition, anchored_schedule
from onbeat._policy.jitter import start_time
from onbeat._policy.keys import spare_key
from onbeat._policy.misfire import Skip
from onbeat._policy.queues import PoolName, QueueSpec, queue_name, task_queue, with_affinity
from onbeat._policy.run_meta import RunMeta, WaitReason, encode_meta
from onbeat._policy.schedule_state import (
    HOOK_SLOT,
    Backfill,
    RunNow,
    ShardLayout,
    UpstreamFailed,
    UpstreamSucceeded,
    read_schedule_state,
)
from onbeat._policy.upstreams import (
    Upstreams,
    is_worth_a_step,
    join_windows,
    pack_ready,
    take_ready,
)
from onbeat._policy.window_runs import NewRun, WindowRuns, layout_of
from onbeat._policy.zone_rules import Continuation
from onbeat.triggers.schedule import PacedSchedule, Schedule, schedule_from_data

# How many unfinished runs of a shard make its next window a skip.
_MOST_LIVE: dict[Overlap, int | None] = {"skip": 1, "queue": 2, "allow": None}
# The most overdue windows that one step fires, if they may overlap.
_CATCH_UP_BATCH = 20
# The most of its upstreams' windows that one step records as skipped.
_SKIP_BATCH = 100
# A run's end wakes its planner, unless the store itself ended it. So a planner also looks by then.
_RECHECK_AFTER = 30 * SECOND


class PlanInput(NamedTuple):
    """What a step depends on, beside the job's own record."""

    now: int
    # An unfinished run may be a leftover of a crash or an outage, and no overlap, to a window that
    # was due before this. That window waits for the run to end, until a later one is due.
    recovered_at: float = 0
    # For a dynamic schedule, its task's latest pause, which may have lasted until now.
    last_pause: PausePeriod | None = None
    # Those of `watched_slots` that have a live run.
    busy: frozenset[int] = frozenset()
    # For a per-node job, each node's slot and short id.
    nodes: tuple[tuple[int, str], ...] = ()
    # For a job that has several.
    upstreams: Upstreams | None = None
    # Their skipped windows that the job still waits for.
    upstream_skips: tuple[UpstreamFailed, ...] = ()


@dataclass
class PlanResult:
    """One step of a job. The fields that `Firing` has too are described there."""

    cursor: int
    wake_at: int | None = None
    # The runs to create, and the windows to record as skipped.
    start: list[NewRun] = field(default_factory=list)
    skip: list[Skip] = field(default_factory=list)
    # None if it stays as it is.
    schedule_state: str | None = None
    most_live: int | None = None
    only_if_idle: bool = False
    busy_wake_at: int | None = None
    # A dynamic schedule has had its last window.
    last: bool = False
    # At which node a rotating job's shards start.
    rotation: int = 0
    # With jitter: from each new run's `due` to when it could start.
    start_times: dict[int, int] = field(default_factory=dict)
    # The windows that its only upstream did not give it, of which its downstream jobs must hear.
    passed_on: list[UpstreamFailed] = field(default_factory=list)


def next_step(effective: EffectiveDefinition, job: Job, inputs: PlanInput) -> PlanResult:
    """Plan a job's next step."""
    return _Planning(effective, job, inputs).step()


def next_window(effective: EffectiveDefinition, job: Job) -> int | None:
    """The first window that has not been fired, if it is known."""
    return _Planning(effective, job, PlanInput(job.cursor)).upcoming()


def paused_windows(effective: EffectiveDefinition, job: Job, now: int) -> Skip | None:
    """The windows that have gone by in the job's present pause. Only its end records them."""
    stored, bookmark = effective.stored_definition, read_schedule_state(job.schedule_state).bookmark
    if not stored.paused or stored.retired or not effective.schedule:
        return None
    if isinstance(effective.schedule, PacedSchedule):
        due = bookmark.due
        return Skip(due, 1, misfire.PAUSED, due) if due and job.cursor < due <= now else None
    schedule = effective.schedule.anchored(bookmark.since or job.cursor)
    # Under `missed="all"`, those that were overdue before the pause are still to run.
    is_owed = effective.definition.missed == "all"
    after = max(job.cursor, stored.paused.at) if is_owed else job.cursor
    if (first := schedule.next_after(after)) is None or first > now:
        return None
    return Skip(first, schedule.count(after, now), misfire.PAUSED, schedule.last_until(now))


def run_now_step(effective: EffectiveDefinition, job: Job, request: RunNow) -> PlanResult:
    """A step that serves this request alone, for an operator to take in a planner's place."""
    run = _requested_run(effective.stored_definition, request)
    return PlanResult(
        job.cursor,
        wake_at=job.wake_at and min(job.wake_at, request.due),
        start=[_with_end(run, effective.definition, effective.schedule)],
        # Rewritten as it is, so that a planner's step that crosses this one is planned again.
        schedule_state=job.schedule_state,
        only_if_idle=effective.definition.is_exclusive,
    )


def watched_slots(
    effective: EffectiveDefinition, job: Job, nodes: tuple[tuple[int, str], ...]
) -> list[int]:
    """The slots whose being busy would change the next step."""
    state, definition = read_schedule_state(job.schedule_state), effective.definition
    # With these the planner, and not the store, must judge the overlap of a split job.
    judges_overlap = bool(definition.hooks) or definition.overlap == "queue"
    is_watching = state.windows or (definition.is_split and (state.ended or judges_overlap))
    if not is_watching:
        return []
    layouts = [_layout(effective, nodes), *(window.layout for window in state.windows)]
    slots = (layout.slot(shard) for layout in layouts for shard in range(layout.count))
    return list({HOOK_SLOT, *slots})


def firing_of(
    job: Job,
    step: PlanResult,
    definition: Definition,
    pool: PoolName | None,
    now: int,
    random: Random,
) -> Firing:
    """The write that carries out a step. Without `pool`, its runs wait in the job's own queue."""
    queue, key = _queue_of(job, definition, pool), job.key or None
    runs = []
    for new in step.start:
        # These could not have started when they were due, so that wait is no lateness.
        was_held = definition.after or new.meta.request or new.meta.hook == "after"
        run = Run(
            new.id or new_run_id(now, random),
            job.name,
            new.due,
            with_affinity(queue, "pinned", new.pinned_to) if new.pinned_to else queue,
            ready_at=now if was_held else min(step.start_times.get(new.due, new.due), now),
            shard=new.slot,
            shards=new.shards,
            key=key,
            failover=definition.failover,
            payload=job.payload,
            meta=encode_meta(replace(new.meta, key=key) if key else new.meta),
        )
        if definition.expires is not None:
            run = replace(run, finished=run.ready_at + definition.expires)
        if new.skip_reason:
            run = replace(run, state="skipped", finished=now, reason=new.skip_reason)
        runs.append(run)
    for first, count, reason, _, request in step.skip:
        record = Run(new_run_id(now, random), job.name, first, queue, first, "skipped", key=key)
        meta = encode_meta(RunMeta(request=request))
        runs.append(replace(record, finished=now, reason=reason, windows=count, meta=meta))
    return Firing(
        job.name,
        job.version,
        expected=job.cursor,
        cursor=step.cursor,
        wake_at=step.wake_at,
        runs=runs,
        most_live=step.most_live,
        only_if_idle=step.only_if_idle,
        busy_wake_at=step.busy_wake_at,
        schedule_state=step.schedule_state,
        key=job.key,
        last=step.last,
        spare_key=spare_key(key) if key else "",
    )


class _Planning:
    """The working out of one step, which changes `_step` and `_state` as it goes.

    Building one catches up with the past. Then call `step`, or `upcoming` to look without planning.

    A *paced* schedule has no fixed times: each window is due some time after the last run.
    """

    def __init__(self, effective: EffectiveDefinition, job: Job, inputs: PlanInput) -> None:
        self._effective = effective
        self._stored = stored = effective.stored_definition
        self._definition = effective.definition
        self._schedule = effective.schedule
        self._job = job
        self._inputs = inputs
        self._now = inputs.now
        self._state = state = read_schedule_state(job.schedule_state)
        self._is_active = not (
            stored.paused or stored.retired or stored.alias_of or state.is_paused
        )
        # For a dynamic schedule: the latest pause, its own or its task's.
        self._pause = inputs.last_pause
        if state.resumed_at and not (self._pause and self._pause.until > state.resumed_at):
            self._pause = PausePeriod(0, state.resumed_at, misfire.PAUSED)
        self._step = PlanResult(job.cursor)
        # A window within the skipped range that is still to run.
        self._owed: int | None = None
        self._catch_up()

    def _catch_up(self) -> None:
        """Take in what has happened since the last step, which both public methods depend on."""
        stored, job, inputs = self._stored, self._job, self._inputs
        former_anchor = self._state.bookmark.since
        if (window := self._state.inherited_window) and window <= job.cursor:
            self._inherit(window)
        self._anchor_schedule()
        skipped = stored.skipped_range
        if skipped and job.cursor < skipped.until and self._is_active:
            self._pass_over(skipped, former_anchor)
        self._window_runs = WindowRuns(
            self._definition, self._state, inputs.busy, stored.first_parameters
        )
        self._step.start += self._window_runs.advance(self._now)
        # The wait for a window ends with the last of its runs.
        if not inputs.busy or self._definition.overlap == "allow":
            self._apply_ended_runs()
        # Why an earlier step is waiting for a run to end, if it is.
        self._waiting_for = self._state.bookmark.wait_reason

    def upcoming(self) -> int | None:
        """The schedule's first window after the step's cursor, if it is known."""
        schedule, bookmark = self._schedule, self._state.bookmark
        if not schedule or not self._is_active:
            return None
        if not isinstance(schedule, PacedSchedule):
            after = max(self._step.cursor, self._state.resumed_at or 0)
            return self._continuation(schedule).schedule.next_after(after)
        if bookmark.due is None or (schedule.times and bookmark.fired >= schedule.times):
            return None
        return schedule.earliest_from(max(bookmark.due, self._step.cursor))

    def step(self) -> PlanResult:
        """Serve the first source that has runs to create, and finish the step."""
        step, state = self._step, self._state
        if step.start:
            # A window that had begun goes on. The schedule is left to the next step.
            step.wake_at = self._now
        else:
            self._follow_schedule()
        if self._schedule and step.cursor != self._job.cursor:
            self._record_local_times(self._schedule)
        heard = len(state.upstream) + len(state.failures)
        self._hear_upstreams()
        pack_ready(state)
        # The store may refuse a step that starts a run for as long as the job is busy, and the
        # reports would pile up meanwhile. So many of them are put away in a step of their own.
        if not (step.start or is_worth_a_step(heard, state)):
            self._follow_upstream()
            if not (step.start or step.skip) and self._open_requests():
                self._serve_request()

        self._set_wake_times()
        if self._definition.jitter:
            step.start_times = {due: self._start_of(due) for due in {run.due for run in step.start}}
        step.rotation = state.bookmark.rotation
        if state.resumed_at and step.cursor >= state.resumed_at:
            state.resumed_at = None
        if self._job.key and step.wake_at is None and not state.is_paused:
            step.last = True
            # There is no later window to make up for a skip.
            step.only_if_idle = bool(step.start)
        if (text := state.text()) != self._job.schedule_state:
            step.schedule_state = text
        return step

    # Catching up with what has happened since the last step.

    def _inherit(self, window: int) -> None:
        """Keep or record the window that was waiting for its jitter when its schedule was replaced.

        The store has moved the cursor past it, to the time of the replacement.
        """
        schedule = self._schedule
        is_fixed = not isinstance(schedule, PacedSchedule)
        if schedule and is_fixed and schedule.last_until(self._job.cursor) == window:
            self._step.cursor = window - 1
        else:
            self._step.skip.append(Skip(window, 1, misfire.CHANGED))

    def _anchor_schedule(self) -> None:
        """Give a schedule that counts its windows, or is paced, the time that it starts from."""
        schedule, fingerprint = self._schedule, self._effective.fingerprint
        if not (schedule and (schedule.expires or isinstance(schedule, PacedSchedule))):
            if self._state.bookmark.schedule:
                self._remember(schedule="", since=0, fired=0, due=None)
            return
        if self._state.bookmark.schedule != fingerprint:
            cursor, skipped = self._step.cursor, self._stored.skipped_range
            since = max(cursor, skipped.until if skipped else 0)
            # A cursor that has reached the change may stand on a window of the former trigger.
            first = since + 1 if skipped and skipped.until <= cursor else since
            self._remember(schedule=fingerprint, since=since, fired=0, due=first)
        self._schedule = anchored_schedule(self._job.stored_definition, self._state.bookmark.since)

    def _pass_over(self, skipped: SkippedRange, former_anchor: int) -> None:
        """Skip the windows of the range, up to the first that is still owed."""
        step = self._step
        if not skipped.schedule:
            step.cursor = skipped.until
            return
        former = schedule_from_data(skipped.schedule).anchored(former_anchor or step.cursor)
        skips, self._owed, step.cursor = misfire.pass_over(
            skipped, former, self._schedule, self._definition, step.cursor, self._start_of
        )
        step.skip += skips

    def _apply_ended_runs(self) -> None:
        """Stop waiting for a run that has ended, and set a paced schedule's next window by it."""
        schedule, ended = self._schedule, self._state.ended
        if any(each.wait_reason == self._state.bookmark.wait_reason for each in ended):
            self._remember(wait_reason=None)
        paced = [each for each in ended if each.wait_reason == "pace"]
        if paced and self._state.bookmark.due is None and isinstance(schedule, PacedSchedule):
            started = min(each.started for each in paced)
            finished = max(each.finished for each in paced)
            counted_from = started if schedule.mode == "after-start" else finished
            self._set_paced_due(max(counted_from + schedule.interval_ms, finished))

    # The job's own schedule.

    def _follow_schedule(self) -> None:
        schedule = self._schedule
        if self._owed is not None:
            self._step.cursor = self._owed
            self._step.wake_at = self._now
            self._start_window(self._owed, ready=self._start_of(self._owed))
        elif schedule and self._is_active:
            if isinstance(schedule, PacedSchedule):
                self._follow_paced(schedule)
            else:
                self._follow_fixed(self._continuation(schedule).schedule)

    def _follow_fixed(self, schedule: Schedule) -> None:
        step, definition, pause = self._step, self._definition, self._pause
        start_of = self._start_of
        if pause and step.cursor < pause.until:
            until = max(misfire.started_until(schedule, start_of, pause.until), step.cursor)
            step.skip += misfire.skip(schedule, step.cursor, until, pause.reason)
            step.cursor = until
        most = _CATCH_UP_BATCH if definition.overlap == "allow" else 1
        windows = misfire.due_windows(schedule, definition, step.cursor, self._now, most, start_of)
        step.cursor = windows.cursor
        step.wake_at = windows.following and start_of(windows.following)
        step.skip += windows.skip
        for due in windows.run:
            self._start_window(due, ready=start_of(due))
        if self._job.key and definition.jitter:
            self._remember(next_window=windows.following)

    def _start_of(self, due: int) -> int:
        return start_time(self._job, self._schedule, self._definition.jitter, due)

    def _follow_paced(self, schedule: PacedSchedule) -> None:
        step, now, fired = self._step, self._now, self._state.bookmark.fired
        if self._state.bookmark.due is None:
            # Applied only if the run is over although no word of that has come.
            step.only_if_idle = True
            self._remember(wait_reason=None)
            self._set_paced_due(now + schedule.interval_ms)
        elif (due := self.upcoming()) is not None and due <= now:
            step.cursor = due
            if reason := self._paced_skip_reason(due):
                step.skip.append(Skip(due, 1, reason))
                self._remember(fired=fired + 1, due=now + schedule.interval_ms)
            else:
                self._start_and_wait(due, "pace", ready=due)
                self._remember(fired=fired + 1, due=None)
                step.wake_at = now + _RECHECK_AFTER
                return
        step.wake_at = self.upcoming()

    def _paced_skip_reason(self, due: int) -> str | None:
        pause = self._pause
        if pause and due <= pause.until:
            return pause.reason
        if misfire.is_too_late(self._definition, due, self._now):
            return misfire.too_late(self._definition)
        return None

    def _set_paced_due(self, due: int) -> None:
        # After a step back of the store's clock, this could be the last window again.
        self._remember(due=max(due, self._job.cursor + 1))

    def _continuation(self, schedule: Schedule) -> Continuation:
        return Continuation(schedule, self._job.cursor, self._state.bookmark.offsets)

    def _record_local_times(self, schedule: Schedule) -> None:
        """Keep the local times that the new cursor stands for. `zone_rules` says why."""
        step, continuation = self._step, self._continuation(schedule)
        if (offsets := continuation.offsets_at(step.cursor)) != self._state.bookmark.offsets:
            self._remember(offsets=offsets)
        if continuation.schedule is not schedule and step.wake_at:
            # The next window may be by this node's zone rules again, and so earlier.
            step.wake_at = self._now

    # The upstream jobs, and operators' requests.

    def _hear_upstreams(self) -> None:
        step, state = self._step, self._state
        failures = [*state.failures, *self._inputs.upstream_skips]
        state.failures = [each for each in failures if not self._is_own(each)]
        if self._inputs.upstreams:
            state.upstream = [each for each in state.upstream if not self._is_own(each)]
            step.skip += join_windows(state, self._inputs.upstreams)
            return
        state.joins, state.packs = {}, []
        step.passed_on = [
            replace(each, job=self._job.name, outcome=f"did not run, as {each.job} {each.outcome}")
            for each in state.failures
        ]

    def _is_own(self, report: UpstreamSucceeded | UpstreamFailed) -> bool:
        """Whether the job's own trigger runs that window, whatever became of the upstream's."""
        schedule, due = self._schedule, report.due
        return not report.request and schedule is not None and schedule.next_after(due - 1) == due

    def _follow_upstream(self) -> None:
        """Go through the upstream's successes, until one of them starts a run."""
        step, waiting = self._step, self._state.upstream
        while waiting and not step.start and len(step.skip) < _SKIP_BATCH:
            success = take_ready(self._state)
            due = success.due
            if self._is_own(success):
                continue
            if reason := self._upstream_skip_reason(success, waiting):
                step.skip.append(Skip(due, 1, reason, request=success.request))
            elif success.request:
                self._start_and_wait(due, "backfill", request=success.request)
            else:
                self._start_window(due, ready=success.finished)

    def _upstream_skip_reason(
        self, success: UpstreamSucceeded, later: list[UpstreamSucceeded]
    ) -> str | None:
        definition, pause = self._definition, self._stored.last_pause
        if not self._is_active:
            return misfire.PAUSED
        if pause and misfire.is_passed_over(pause, definition, success.finished):
            return pause.reason
        if success.request:
            return None
        if misfire.is_too_late(definition, success.finished, self._now):
            return misfire.too_late(definition)
        if definition.missed != "all" and any(not each.request for each in later):
            return misfire.SUPERSEDED
        return None

    def _open_requests(self) -> list[RunNow | Backfill]:
        """The operators' requests that no pause holds up."""
        paused = self._stored.paused
        return [
            each
            for each in self._state.requests
            if not (paused and isinstance(each, Backfill) and each.despite != paused)
        ]

    def _serve_request(self) -> None:
        """Start a single run that was asked for, or else a backfill's next window."""
        requests = self._state.requests
        # A backfill can take hours, which a single run should not have to wait for.
        request = min(self._open_requests(), key=lambda each: isinstance(each, Backfill))
        index = requests.index(request)
        if isinstance(request, RunNow):
            del requests[index]
            self._open_window(_requested_run(self._stored, request))
            self._step.only_if_idle |= self._definition.overlap != "allow"
            return
        due = schedule_from_data(request.schedule).next_after(request.after)
        if due is None or due > request.until:
            del requests[index]
        else:
            requests[index] = replace(request, after=due)
            self._start_and_wait(due, "backfill", request=request.request)

    # Creating a window's runs. `ready` is the time from which the window could have started.

    def _start_window(self, due: int, ready: int) -> None:
        """Start a window under the job's `overlap` policy."""
        step, definition = self._step, self._definition
        if definition.missed == "all" and definition.overlap != "allow":
            self._start_and_wait(due, "catch-up")
            return
        # A backfill is no reason to skip a window, nor is the delay that it has caused.
        is_backfilling = self._waiting_for == "backfill" or any(
            isinstance(each, Backfill) for each in self._state.requests
        )
        is_excused = is_backfilling or ready < self._inputs.recovered_at
        if definition.overlap == "skip" and is_excused:
            step.only_if_idle = True
            self._remember(wait_reason=None)
        elif definition.hooks:
            # Hooks make a window one piece, which overlaps as a whole.
            if definition.overlap == "skip" and self._inputs.busy:
                step.skip.append(Skip(due, 1, misfire.OVERLAP))
                return
            step.only_if_idle = True
        self._open_window(NewRun(due, self._meta(ready=ready)))
        step.most_live = _MOST_LIVE[definition.overlap]

    def _start_and_wait(
        self, due: int, reason: WaitReason, *, ready: int | None = None, request: str | None = None
    ) -> None:
        """Start a window once the job is idle, and have its end wake the planner."""
        self._open_window(NewRun(due, self._meta(reason, ready, request)))
        # A job whose windows may overlap need never be idle, so only the awaited run counts.
        self._step.only_if_idle |= self._definition.overlap != "allow" or bool(self._waiting_for)
        self._remember(wait_reason=reason)

    def _open_window(self, whole: NewRun) -> None:
        """Add a window's first runs to the step. `whole` is its run if it is not split."""
        effective, definition = self._effective, self._definition
        whole = _with_end(whole, definition, self._schedule)
        if effective.placement.strategy == "rotate":
            self._remember(rotation=self._state.bookmark.rotation + 1)
        if effective.shards_fingerprint != self._state.bookmark.shards_fingerprint:
            # The work is cut differently, so any new shard could overlap any old one.
            self._step.only_if_idle |= definition.is_exclusive
            self._remember(shards_fingerprint=effective.shards_fingerprint)
        if not definition.is_split:
            self._step.start.append(whole)
            return
        # A request raises the version, so this differs even where a window is run again. The name
        # tells apart the windows of one job's several upstreams.
        window_id = f"{fingerprint(self._job.name)[:8]}/{self._job.version}/{whole.due}"
        layout = _layout(effective, self._inputs.nodes)
        self._step.start += self._window_runs.open(whole, window_id, layout, self._now)

    def _meta(
        self, reason: WaitReason | None = None, ready: int | None = None, request: str | None = None
    ) -> RunMeta:
        definition, start_by = self._definition, None
        # A queued window is late on purpose.
        if ready is not None and definition.missed == "skip" and definition.overlap != "queue":
            start_by = ready + definition.grace
        return RunMeta(reason, self._stored.downstream, start_by, request)

    # Finishing the step.

    def _set_wake_times(self) -> None:
        """Bring the next step forward, if there is more to serve or a run to wait for."""
        step, now = self._step, self._now
        recheck_at = now + _RECHECK_AFTER
        if step.only_if_idle and self._waiting_for:
            following = step.wake_at if step.wake_at and step.wake_at > now else recheck_at
            step.busy_wake_at = min(recheck_at, following)
        if self._state.upstream or self._open_requests():
            step.wake_at = now
        elif self._state.windows:
            step.wake_at = min(step.wake_at or recheck_at, recheck_at)

    def _remember(self, **changes: object) -> None:
        """Change fields of the bookmark."""
        self._state.bookmark = replace(self._state.bookmark, **changes)


def _requested_run(stored: StoredDefinition, request: RunNow) -> NewRun:
    meta = RunMeta(downstream=stored.downstream, request=request.request)
    return NewRun(request.due, meta, request.id)


def _with_end(run: NewRun, definition: Definition, schedule: Schedule | None) -> NewRun:
    """Have a continuous job's run end when the next window is due."""
    if not (definition.continuous and schedule):
        return run
    return run._replace(meta=replace(run.meta, until=schedule.next_after(run.due)))


def _layout(effective: EffectiveDefinition, nodes: tuple[tuple[int, str], ...]) -> ShardLayout:
    return layout_of(effective.placement, effective.stored_definition.controls.disabled, nodes)


def _queue_of(job: Job, definition: Definition, pool: PoolName | None) -> str:
    if job.key:
        return task_queue(job.name, definition.priority, job.payload or "")
    if definition.needs_own_queue or not pool:
        return queue_name(QueueSpec("window", definition.priority, job=job.name))
    return queue_name(QueueSpec("window", definition.priority, pool=pool))
