"""Reading runs: the history, a job's windows, and the pending runs in their queues.

The functions without a docstring are described by the methods of `Admin` that call them.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import chain, product, takewhile

from onbeat._core.definitions import read_header
from onbeat._core.errors import NotFound
from onbeat._core.operations import QueueSize, RunPosition
from onbeat._core.placement import PER_NODE
from onbeat._core.records import RUN_STATES, Job, Run, RunState
from onbeat._core.time import from_epoch, to_epoch
from onbeat._core.validation import checked_choice, checked_count, checked_name
from onbeat._policy.deploys import stored_definition_of
from onbeat._policy.queues import parse_queue_name
from onbeat._shared import steps
from onbeat.admin import views
from onbeat.admin.access import COUNT_CAP, AdminContext, checked_limit, cut_page, read_page_token
from onbeat.admin.records import Page, RunRecord, StepRecord, WindowRecord
from onbeat.admin.waiting import reasons_to_wait
from onbeat.stores.protocols import Reader, Store, merge_run_pages
from onbeat.tasks.enqueueing import Key, checked_key

_MOST_LISTED = 10_000_000
# A list of windows reads no more runs than this for each window that is asked for, on average.
_RUNS_PER_WINDOW = 10
# The store cannot count the runs between two times, so up to this many are read to count them.
_MOST_READ_TO_COUNT = 1000


def describe_run(context: AdminContext, run_id: str) -> RunRecord:
    return _run_records(context, [context.get_run(run_id)])[0]


def list_steps(context: AdminContext, run_id: str) -> list[StepRecord]:
    return [
        StepRecord(
            name=step.name,
            attempt=step.attempt,
            started=from_epoch(step.started),
            finished=from_epoch(step.finished),
            result=bytes(step.result).decode() or None,
        )
        for step in steps.list_steps(context.store, context.get_run(run_id).id)
    ]


def list_runs(
    context: AdminContext, job: str | None, state: RunState | None, limit: int
) -> list[RunRecord]:
    if job is not None:
        checked_name(job, "job")
    if state is not None:
        checked_choice(state, "state", RUN_STATES)
    checked_count(limit, "limit", most=_MOST_LISTED)
    batches = context.run_batches(job, state, limit)
    return _run_records(context, [run for batch in batches for run in batch])


def find_runs(
    context: AdminContext,
    job: str | None,
    state: RunState | Iterable[RunState] | None,
    since: datetime | None,
    until: datetime | None,
    after: str | None,
    limit: int,
) -> Page[RunRecord]:
    limit = checked_limit(limit)
    states = _checked_states(state)
    first = 0 if since is None else to_epoch(since, "since")
    end = None if until is None else (to_epoch(until, "until") + 1, "")
    before = min(filter(None, [read_page_token(after), end]), default=None)
    if before and before[0] <= 0:
        return Page(items=[], total=0)

    # The store filters by one name and one state at a time, where None stands for any.
    store = context.store
    names: Sequence[str | None] = [None] if job is None else find_names(context, job)
    state_filters: Sequence[RunState | None] = states or [None]
    found = (
        run
        for name in names
        for state_filter in state_filters
        for run in store.runs(name, state_filter, before, limit + 1)
        if run.due >= first
    )
    runs, token = cut_page(merge_run_pages(found, limit + 1), limit, lambda run: (run.due, run.id))
    if (first or end) and not (after or token):
        total, capped = len(runs), False
    else:
        total, capped = count_runs(context, names, states or RUN_STATES[::-1], first, end)
    return Page(items=_run_records(context, runs), next=token, total=total, capped=capped)


def _checked_states(state: RunState | Iterable[RunState] | None) -> list[RunState]:
    if state is None:
        return []
    given = [state] if isinstance(state, str) or not isinstance(state, Iterable) else state
    chosen = {checked_choice(each, "state", RUN_STATES) for each in given}
    # Live states first, so that a run which finishes meanwhile is not missed.
    return [each for each in RUN_STATES if each in chosen]


def count_runs(
    context: AdminContext,
    names: Sequence[str | None],
    states: Sequence[RunState],
    first: int = 0,
    end: RunPosition | None = None,
) -> tuple[int, bool]:
    """Count the runs that are due from `first` to before `end`, and say if that stopped early."""
    store, total, may_read = context.store, 0, _MOST_READ_TO_COUNT
    for name, state in product(names, states):
        if first or (end and any(run.due >= end[0] for run in store.runs(name, state, None, 1))):
            runs = chain.from_iterable(context.run_batches(name, state, may_read, end))
            count = sum(1 for _ in takewhile(lambda run: run.due >= first, runs))
            may_read -= count
        else:
            count = store.count(name, state, COUNT_CAP - total)
        total += count
        if total >= COUNT_CAP or not may_read:
            return total, True
    return total, False


def kept_runs(context: AdminContext, run_ids: Iterable[str]) -> set[str]:
    """Return those of these ids whose runs the store still has."""
    return {run_id for run_id in set(run_ids) if context.store.run(run_id)}


def list_windows(context: AdminContext, name: str, limit: int) -> list[WindowRecord]:
    job = context.get_job(name)
    limit = checked_limit(limit)
    store, names = context.store, _names_of(job)
    stored = stored_definition_of(job)
    header = read_header(stored.definition) if stored else None
    is_task = header is not None and header.schedule == {}
    starts_after_due = header is not None and bool(header.after or header.jitter)

    wanted = limit * min(_runs_per_window(job), _RUNS_PER_WINDOW) + 1
    # A task's delayed runs are left out, or they would crowd out what has happened.
    before = (context.now() + 1, "") if is_task else None
    found = (run for each in names for run in store.runs(each, None, before, wanted))
    runs = merge_run_pages(found, wanted)
    if len(runs) == wanted and not is_task:
        runs = _without_partial_window(store, runs, names)
    windows = views.window_records(_run_records(context, runs), is_task, starts_after_due)
    if stored and stored.paused:
        windows = views.with_paused_windows(windows, job, context.now())
    return windows[:limit]


def _runs_per_window(job: Job) -> int:
    if not (stored := stored_definition_of(job)):
        return 1
    header = read_header(stored.definition)
    placement = stored.placement_over(header.placement)
    shards = _RUNS_PER_WINDOW if placement.shards == PER_NODE else placement.count
    return shards + len(header.hooks)


def _without_partial_window(store: Reader, runs: list[Run], names: Sequence[str]) -> list[Run]:
    """Drop the oldest window, which may have been read in part and so look better than it was."""
    if whole := [run for run in runs if run.due > runs[-1].due]:
        return whole
    # One window has more runs than were read. It stays, with a sample of each other state.
    due = runs[0].due
    samples = (
        run
        for name in names
        for state in RUN_STATES
        for run in store.runs(name, state, (due + 1, ""), _RUNS_PER_WINDOW)
    )
    return list({run.id: run for run in [*runs, *samples] if run.due == due}.values())


def find_pending(
    context: AdminContext, job: str | None, key: Key | None, after: str | None, limit: int
) -> Page[RunRecord]:
    limit = checked_limit(limit)
    previous = read_page_token(after)
    names = None if job is None else find_names(context, job)
    store = context.store
    sizes = store.queue_sizes(COUNT_CAP)
    if names is not None:
        sizes = [size for size in sizes if _job_of_queue(size) in names]

    if key is not None:
        found = _pending_with_key(store, checked_key(key), sizes)
        return _page_of_pending(context, found, previous, limit)
    if names and not any(map(_is_task_queue, sizes)):
        # A scheduled job's windows may share their queues with other jobs', and are few.
        found = [run for name in names for run in store.runs(name, "pending", None, COUNT_CAP)]
        return _page_of_pending(context, found, previous, limit)
    runs, token = cut_page(_soonest(store, sizes, previous, limit + 1), limit, _queue_position)
    return Page(
        items=_run_records(context, runs),
        next=token,
        total=sum(size.pending for size in sizes),
        capped=any(size.pending >= COUNT_CAP for size in sizes),
    )


def _page_of_pending(
    context: AdminContext, found: list[Run], previous: RunPosition | None, limit: int
) -> Page[RunRecord]:
    """Cut one page from a list of all the pending runs that match."""
    rest = [run for run in found if not previous or _queue_position(run) > previous]
    runs, token = cut_page(sorted(rest, key=_queue_position), limit, _queue_position)
    items = _run_records(context, runs)
    return Page(items=items, next=token, total=len(found), capped=len(found) >= COUNT_CAP)


def _soonest(
    store: Reader, sizes: list[QueueSize], previous: RunPosition | None, count: int
) -> list[Run]:
    """Merge the first `count` runs after `previous` from these queues, reading as few as it can."""
    found: list[Run] = []
    for size in sorted(sizes, key=lambda size: size.first):
        if len(found) == count and size.first > found[-1].ready_at:
            break
        by_id = {run.id: run for run in found + store.waiting(size.queue, previous, count)}
        found = sorted(by_id.values(), key=_queue_position)[:count]
    return found


def _pending_with_key(store: Store, key: str, sizes: list[QueueSize]) -> list[Run]:
    found = []
    for task in filter(None, {_job_of_queue(size) for size in sizes}):
        run_id = store.pending_id(task, key)
        if run_id and (run := store.run(run_id)) and run.state == "pending":
            found.append(run)
    return found


def _job_of_queue(size: QueueSize) -> str | None:
    queue = parse_queue_name(size.queue)
    return queue.job if queue else None


def _is_task_queue(size: QueueSize) -> bool:
    queue = parse_queue_name(size.queue)
    return queue is not None and queue.kind == "task"


def _queue_position(run: Run) -> RunPosition:
    return run.ready_at, run.id


def find_names(context: AdminContext, name: str) -> tuple[str, ...]:
    """Return every name under which this job may have runs, or raise `NotFound`."""
    try:
        return _names_of(context.get_job(name))
    except NotFound:
        # A job's history outlives its deletion, and a task can be enqueued before a deploy.
        if context.store.runs(name, None, None, 1):
            return (name,)
        raise


def _names_of(job: Job) -> tuple[str, ...]:
    if not (stored := stored_definition_of(job)):
        return (job.name,)
    old_names = {*stored.old_names, *read_header(stored.definition).aliases}
    return job.name, *sorted(old_names)


def _run_records(context: AdminContext, runs: list[Run]) -> list[RunRecord]:
    """Describe runs. A pending one that cannot start is given the reason for that."""
    obstacles, reasons = {}, {}
    if waiting := {run.job for run in runs if run.state == "pending"}:
        cluster_view = context.cluster_view()
        obstacles = {name: cluster_view.obstacle(name) for name in waiting}
        reasons = reasons_to_wait(context, runs, cluster_view.controls, cluster_view.at)
        for run in runs:
            queue = parse_queue_name(run.queue) if run.state == "pending" else None
            if obstacle := cluster_view.queue_obstacle(run.job, queue):
                reasons[run.id] = obstacle
    return [views.run_record(run, obstacles.get(run.job) or reasons.get(run.id)) for run in runs]
