"""The checks that the doctor and the alerts share, so that the two never disagree.

The functions that take a store read from it. The others are pure.
"""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, TypeAlias

from onbeat._core.definitions import decode
from onbeat._core.records import BREAKERS_BUCKET, Node, NodeDetails, RunState
from onbeat._core.time import DAY, HOUR, MINUTE, SECOND, format_millis
from onbeat._policy import crashes
from onbeat._policy.cluster import ClusterView, has_lease, matches, member_of
from onbeat._policy.effective_definition import EffectiveDefinition
from onbeat._policy.jitter import start_time
from onbeat._policy.misfire import PAUSED
from onbeat._policy.queues import parse_queue_name
from onbeat._policy.stats import OTHER_LOCKS, ClusterStats, Incident, LockStats, usual_pause
from onbeat.admin.directory import Survey
from onbeat.stores.protocols import Reader

# For each job with pending runs, when the first of them was or will be ready.
ReadyTimes: TypeAlias = Mapping[str, int]

# How late a planner may be, and how long a node may be away for a restart.
SHORT_WAIT = MINUTE
# How long a ready run may wait.
LONG_WAIT = 5 * MINUTE

# How many runs are read from the front of a queue that jobs share.
_SHARED_QUEUE_SAMPLE = 500
_WINDOWS_TRIED = 3
# In the order that a run passes through them, so that none slips between two reads.
_NOT_CLEAN: tuple[RunState, ...] = ("pending", "running", "failed", "lost", "cancelled")
# A success reaches the stats after its node's pause, which is longer where writes are slow.
_MOST_STATS_LAG = 35 * SECOND
# A lock is always skipped after this many skips in a row that span this long. Many nodes can skip
# one window, so a count is not enough.
_SKIP_THRESHOLDS = ((10, 10 * MINUTE), (3, HOUR))


class Overdue(NamedTuple):
    """A job that should have run, or succeeded, by now."""

    job: str
    # No planner fires its window; its window gets no worker; `expect_success_every` has passed.
    kind: Literal["unfired", "unstarted", "no success"]
    # Follows the job's name in a sentence.
    text: str


class Unserved(NamedTuple):
    """A job that no live node can take."""

    job: str
    cause: str
    # Whether a deploy or a drain explains it, so far.
    is_transient: bool


# Reading the store


def read_ready_times(store: Reader, now: int) -> dict[str, int]:
    """Return when each job's first pending run was or will be ready.

    Of a queue that jobs share, only the front is read, and only if that has waited long.
    """
    ready_times: dict[str, int] = {}
    for size in store.queue_sizes(1):
        queue = parse_queue_name(size.queue)
        if queue and queue.job:
            heads = [(queue.job, size.first)]
        elif queue and size.first < now - LONG_WAIT:
            front = store.waiting(size.queue, None, _SHARED_QUEUE_SAMPLE)
            heads = [(run.job, run.ready_at) for run in front]
        else:
            continue
        for job, ready_at in heads:
            ready_times[job] = min(ready_at, ready_times.get(job, ready_at))
    return ready_times


def read_crashing(store: Reader, survey: Survey, ready_times: ReadyTimes) -> dict[str, str]:
    """Return the jobs that are held back because nodes die under them, each with an explanation."""
    breakers = crashes.breakers_in(store.kv_entries(BREAKERS_BUCKET, "", crashes.MOST_BREAKERS))
    crashing = {}
    for job, effective, _, _ in survey.jobs:
        breaker = breakers.get(job.name)
        if not breaker or not breaker.is_pausing or breaker.has_expired(survey.now):
            continue
        if not effective or effective.stored_definition.retired or is_paused(effective):
            continue
        if breaker.covers_new_runs or job.name in ready_times:
            crashing[job.name] = crashes.describe_breaker(breaker, survey.now)
    return crashing


def has_clean_window(store: Reader, job: str, incident: Incident) -> bool:
    """Whether every run has succeeded, in the window of this incident or in a later one."""
    failed_run = store.run(incident.run)
    earliest = failed_run.due if failed_run else incident.at
    before = None
    # More than one window is tried, because the newest may be unfinished.
    for _ in range(_WINDOWS_TRIED):
        found = store.runs(job, "succeeded", before, 1)
        if not found or (due := found[0].due) < earliest:
            return False
        others = (store.runs(job, state, (due + 1, ""), 1) for state in _NOT_CLEAN)
        if not any(runs and runs[0].due == due for runs in others):
            return True
        before = due, ""
    return False


# Jobs that are overdue


def overdue(survey: Survey, stats: ClusterStats, ready_times: ReadyTimes) -> Iterator[Overdue]:
    """Find the jobs that are overdue, each at most once. A paused job never is."""
    now, has_nodes = survey.now, bool(survey.live_nodes)
    for job, effective, next_window, declared in survey.jobs:
        if not effective or is_paused(effective):
            continue
        # While other nodes run, a job that none declares is on its way to retirement.
        allowed = LONG_WAIT if has_nodes and not declared else SHORT_WAIT
        waited = now - ready_times.get(job.name, now)
        # A planner that is waiting for the job's last run keeps moving `wake_at`.
        if next_window is not None and max(next_window, job.wake_at or 0) < now - allowed:
            ago = format_span(now - next_window)
            text = f"has a window that was due {ago} ago and has not been fired"
            yield Overdue(job.name, "unfired", text)
        elif waited > LONG_WAIT and _should_start_at_once(effective):
            text = f"has a window that has waited {format_span(waited)} to start"
            yield Overdue(job.name, "unstarted", text)
        elif missed := _missed_success(job.name, effective, stats, survey):
            yield missed


def _should_start_at_once(effective: EffectiveDefinition) -> bool:
    """Whether a wait is a fault. Tasks, shards and queued windows are meant to wait their turn."""
    definition = effective.definition
    waits = definition.is_split or definition.needs_own_queue
    return bool(effective.schedule) and not waits and not effective.stored_definition.retired


def _missed_success(
    name: str, effective: EffectiveDefinition, stats: ClusterStats, survey: Survey
) -> Overdue | None:
    """Check the job's `expect_success_every`."""
    if not (expected := effective.definition.expect_success_every):
        return None
    now, stored = survey.now, effective.stored_definition
    all_stats = filter(None, map(stats.jobs.get, (name, *stored.old_names)))
    last_success = max((each.last_success or 0 for each in all_stats), default=0)
    pause = stored.last_pause
    resumed = pause.until if pause and pause.reason == PAUSED else 0
    deadline = max(last_success or stored.adopted, resumed) + expected
    least_lag = usual_pause(len(survey.live_nodes)) + SECOND
    stats_lag = min(max(expected // 10, least_lag), _MOST_STATS_LAG)
    if now <= deadline + stats_lag:
        return None
    if last_success:
        so_far = f"last succeeded {format_span(now - last_success)} ago"
    else:
        so_far = "has never succeeded"
    text = f"{so_far}, and expects a success every {format_millis(expected)}"
    return Overdue(name, "no success", text)


# Jobs that have no node


def unserved(survey: Survey, ready_times: ReadyTimes) -> Iterator[Unserved]:
    """Find the jobs that no node can take. If all nodes are down, that is reported elsewhere."""
    cluster_view, now = survey.cluster_view, survey.now
    departing = _departing_nodes(survey)
    if not survey.live_nodes:
        return
    for job, effective, next_window, declared in survey.jobs:
        if not effective or is_paused(effective):
            continue
        if effective.stored_definition.retired and job.name not in ready_times:
            continue
        if not (cause := cluster_view.obstacle(job.name)):
            continue
        jitter = effective.definition.jitter
        start = start_time(job, effective.schedule, jitter, next_window) if next_window else now
        first_due = min(start, ready_times.get(job.name, now))
        is_recent = first_due >= now - LONG_WAIT
        is_transient = _may_pass(
            job.name, effective, bool(declared), is_recent, cluster_view, departing
        )
        yield Unserved(job.name, cause, is_transient)
    # A producer may be deployed a little before the nodes that have its task.
    for name in sorted(ready_times.keys() - {each.job.name for each in survey.jobs}):
        if name not in cluster_view.controls.paused_jobs and (cause := cluster_view.obstacle(name)):
            yield Unserved(name, cause, ready_times[name] >= now - LONG_WAIT)


def _may_pass(
    job: str,
    effective: EffectiveDefinition,
    is_declared: bool,
    is_recent: bool,
    cluster_view: ClusterView,
    departing: list[Node],
) -> bool:
    """Whether a job's lack of a node may be only a moment of a deploy."""
    required = effective.placement.require
    if not is_declared and job in cluster_view.stored:  # No node allows this stored job.
        return bool(departing)
    if not is_declared:
        return is_recent and not effective.stored_definition.retired
    if required and cluster_view.declaring(job):  # No node has its labels.
        return any(matches(member_of(node).node, required) for node in departing)
    return is_recent  # Its nodes are on standby.


def _departing_nodes(survey: Survey) -> list[Node]:
    """Return the nodes that are shutting down in good order, or just have."""
    return [
        node
        for node in survey.nodes
        if (node.state == "left" and node.seen >= survey.now - SHORT_WAIT)
        or (has_lease(node, survey.now) and decode(node.details, NodeDetails).leaving)
    ]


# Locks


def always_skipped(stats: ClusterStats, now: int) -> Iterator[tuple[str, LockStats]]:
    """Find the locks that nodes keep asking for, and that none of them has got for a long time."""
    for name, lock in sorted(stats.locks.items()):
        if name == OTHER_LOCKS or lock.starved_since is None or lock.last_skipped is None:
            continue
        lasted = lock.last_skipped - lock.starved_since
        is_current = now - lock.last_skipped <= max(lasted, HOUR)
        is_long = any(lock.starved >= skips and lasted >= span for skips, span in _SKIP_THRESHOLDS)
        if is_current and is_long:
            yield name, lock


def is_paused(effective: EffectiveDefinition) -> bool:
    """Whether a job is paused now, by itself or with others."""
    stored = effective.stored_definition
    # A retired job's `paused` stays as it was at its retirement, so only its own pause counts.
    return bool(stored.controls.pause if stored.retired else stored.paused)


def format_span(millis: int) -> str:
    """Format a duration for a message, rounded down to two units at most."""
    if millis >= DAY:
        unit = HOUR
    elif millis >= HOUR:
        unit = MINUTE
    else:
        unit = SECOND
    return format_millis(millis // unit * unit or millis)
