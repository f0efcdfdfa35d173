"""Starting, stopping and repeating runs at an operator's request.

The functions without a docstring are described by the methods of `Admin` that call them.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from itertools import islice

import msgspec
from msgspec.structs import replace

from onbeat._core.definitions import Definition
from onbeat._core.errors import ConfigError, Outdated, short_repr
from onbeat._core.operations import CancelResult, Envelope, batched
from onbeat._core.partitions import partition_queue
from onbeat._core.placement import PER_NODE
from onbeat._core.records import Job, Run, new_run_id
from onbeat._core.time import SECOND, to_epoch
from onbeat._core.validation import checked_name, checked_switch
from onbeat._core.values import DEFAULT_MAX_PAYLOAD
from onbeat._policy import transitions
from onbeat._policy.effective_definition import EffectiveDefinition, effective_definition_of
from onbeat._policy.keys import own_key, waiting_key
from onbeat._policy.misfire import OVERLAP
from onbeat._policy.planning import firing_of, run_now_step
from onbeat._policy.run_meta import read_meta
from onbeat._policy.schedule_state import (
    HOOK_SLOT,
    AnyMessage,
    Backfill,
    ClearRequests,
    RunNow,
    UpstreamRepeats,
    effects_of,
    encode_messages,
    read_schedule_state,
)
from onbeat._runner.arguments import checked_arguments
from onbeat._shared.steps import delete_steps
from onbeat.admin.access import BATCH, LARGEST_PAGE, AdminContext, random
from onbeat.admin.controls import handled_until
from onbeat.admin.dead_letters import FAILED_STATES, failed_batches
from onbeat.admin.records import RetryCount
from onbeat.admin.views import run_version
from onbeat.tasks import enqueueing
from onbeat.tasks.enqueueing import EnqueueOptions, Key
from onbeat.tasks.remote import check_names, insert_without_code
from onbeat.triggers.schedule import Schedule

_LONGEST_BACKFILL = 100_000
_MOST_REQUESTS = 100
# A retried shard waits this long, so that it can be cancelled if a planner fires at that moment.
_UNDO_PERIOD = SECOND
_ARGUMENTS_HINT = """write an object, like '{"order_id": 42}', or an array, like '[42]'"""


# Enqueueing a task without its code


def enqueue(context: AdminContext, task: str, arguments: str, options: EnqueueOptions) -> str:
    job = context.get_job(task)
    definition = effective_definition_of(job.stored_definition).definition
    if definition.schedule:
        raise ConfigError(f"{task!r} is a scheduled job; only a task can be enqueued")
    payload = _checked_payload(arguments, task, definition)
    params = insert_without_code(job.name, definition, payload, options)
    return enqueueing.submit(context.store, [params], {job.name: definition.aliases}, None)[0]


def _checked_payload(text: str, task: str, definition: Definition) -> str:
    """Check arguments that are JSON text. Values stay as typed, so that no number loses a digit."""
    if not isinstance(text, str):
        raise ConfigError(f"arguments={short_repr(text)} is not JSON text; {_ARGUMENTS_HINT}")
    try:
        checked_arguments(text.encode(), DEFAULT_MAX_PAYLOAD, task, adjustable=False)
        given = msgspec.json.decode(text, type=dict[str, msgspec.Raw] | list[msgspec.Raw])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ConfigError(f"the arguments cannot be read ({error}); {_ARGUMENTS_HINT}") from None
    check_names(given, task, definition)
    return msgspec.json.encode(given).decode()


# Requests for windows that the schedule does not call for


def run_now(context: AdminContext, name: str) -> str:
    job, effective, _ = _get_scheduled_job(context, name)
    audit = context.audit_stamp()
    if effective.definition.continuous and context.store.runs(job.name, "running", None, 1):
        raise ConfigError(f"job {name!r} is continuous, and is running already")
    request = RunNow(new_run_id(audit.at, random), audit.at, f"run now by {audit.by}")
    result = run_now_step(effective, job, request)
    firing = firing_of(job, result, effective.definition, None, audit.at, random)
    # Only a planner looks for a run under an old name, and places the parts of a window.
    needs_planner = effective.stored_definition.old_names or effective.definition.is_split
    if needs_planner or not context.store.fire(None, [firing], OVERLAP).applied:
        _send_to_planner(context, job, request)
    context.log_change(audit, "run now", job.name, request.id)
    return request.id


def backfill(context: AdminContext, name: str, start: datetime, end: datetime | None) -> int:
    job, effective, schedule = _get_scheduled_job(context, name)
    audit = context.audit_stamp()
    if effective.definition.continuous:
        raise ConfigError(f"job {name!r} is continuous, so its next run finds whatever was left")

    # In whole milliseconds, the range leaves out `after` and includes `until`.
    start_millis = to_epoch(start, "start")
    after = start_millis if start.microsecond % 1000 else start_millis - 1
    until = audit.at if end is None else to_epoch(end, "end") - 1
    if until < after:
        raise ConfigError(f"the backfill from {start.isoformat()} ends before it starts")
    # Later windows are still the schedule's own to fire.
    stored = effective.stored_definition
    until = min(until, audit.at if stored.paused else handled_until(job, stored))

    count = schedule.count(after, until)
    if count > _LONGEST_BACKFILL:
        raise ConfigError(
            f"{count:,} windows are too many to backfill; take {_LONGEST_BACKFILL:,} or fewer"
        )
    if count:
        request = Backfill(after, until, f"backfill by {audit.by}", schedule.data, stored.paused)
        repeats = encode_messages([UpstreamRepeats(job.name, after, until)])
        _send_to_planner(
            context, job, request, [Envelope(each, repeats) for each in stored.downstream]
        )
        context.log_change(audit, "backfill", job.name, f"{count:,} from {start.isoformat()}")
    return count


def clear_requests(context: AdminContext, name: str) -> bool:
    job = context.get_job(name)
    if not read_schedule_state(job.schedule_state).requests:
        return False
    context.store.append_messages([Envelope(job.name, encode_messages([ClearRequests()]))])
    context.log_change_now("clear requests", job.name)
    return True


def _get_scheduled_job(
    context: AdminContext, name: str
) -> tuple[Job, EffectiveDefinition, Schedule]:
    """Read a job that can have windows, and refuse a task or a retired job."""
    job = context.get_job(name)
    effective = effective_definition_of(job.stored_definition)
    if not effective.schedule:
        raise ConfigError(f"{name!r} is a task, and has no windows; enqueue it")
    if effective.stored_definition.retired:
        raise ConfigError(f"job {name!r} is retired, so no node would run it; deploy it again")
    return job, effective, effective.schedule


def _send_to_planner(
    context: AdminContext, job: Job, request: AnyMessage, others: Sequence[Envelope] = ()
) -> None:
    if len(read_schedule_state(job.schedule_state).requests) >= _MOST_REQUESTS:
        raise ConfigError(
            f"job {job.name!r} already has {_MOST_REQUESTS} requests waiting; "
            "let them run, or clear them"
        )
    context.store.append_messages([Envelope(job.name, encode_messages([request])), *others])


# Cancelling and discarding


def _is_as_shown(run: Run, version: str | None) -> bool:
    return version is None or version == run_version(run)


def _get_run(context: AdminContext, run_id: str, version: str | None, done: str) -> Run:
    """Read a run, and refuse one that has changed since the caller saw it at `version`."""
    run = context.get_run(run_id)
    if not _is_as_shown(run, version):
        raise Outdated(
            f"run {run.id} has changed since it was shown, so it was not {done}; "
            f"its state is now {run.state}"
        )
    return run


def cancel(context: AdminContext, run_id: str, version: str | None) -> bool:
    run = _get_run(context, run_id, version, "cancelled")
    audit = context.audit_stamp()
    reason = f"cancelled by {audit.by}"
    effects = effects_of(transitions.cancelled(run, audit.at, reason))
    if context.store.cancel(run.id, reason, effects) is CancelResult.NOT_FOUND:
        return False
    context.log_run_change("cancel", run)
    return True


def cancel_key(context: AdminContext, task: str, key: Key) -> CancelResult:
    job = context.get_job(task)
    key_text = enqueueing.checked_key(key)
    effective = effective_definition_of(job.stored_definition)
    if effective.schedule:
        raise ConfigError(f"{task!r} is a scheduled job, whose runs have no keys; give a task")
    names = (job.name, *effective.definition.aliases)
    result = enqueueing.cancel_by_key(context.store, names, key_text, None)
    if result is CancelResult.CANCELLED:
        context.log_change_now("cancel key", job.name, key_text)
    return result


def discard(context: AdminContext, run_id: str, version: str | None) -> bool:
    run = _get_run(context, run_id, version, "discarded")
    if not context.store.delete_history([run.id]):
        return False
    delete_steps(context.store, [run.id])
    context.log_run_change("discard", run)
    return True


def discard_failed(context: AdminContext, job: str, version: str | None) -> int:
    count = 0
    for batch in failed_batches(context, job, version):
        run_ids = [run.id for run in batch]
        count += context.store.delete_history(run_ids)
        delete_steps(context.store, run_ids)
    if count:
        context.log_change_now("discard failed", job, f"{count:,}")
    return count


# Retrying


def retry(context: AdminContext, run_id: str, now: bool, version: str | None) -> bool:
    run = _get_run(context, run_id, version, "retried")
    action = "retry"
    if checked_switch(now, "now") and run.due > (present := context.now()):
        run, action = replace(run, due=present), "run early"
    if not transitions.is_retriable(run) or not _retry_runs(context, [run], explain=True):
        return False
    context.log_run_change(action, run)
    return True


def why_not_retried(context: AdminContext, run_id: str) -> str:
    run, store = context.get_run(run_id), context.store
    if not transitions.is_retriable(run):
        return f"its state is {run.state}, not failed, lost or cancelled"
    key = waiting_key(run)
    if key is not None and (other := store.pending_id(run.job, key)):
        return f"its key {own_key(run)!r} already has a pending run, {other}; cancel that first"
    if wanted := transitions.reservation_of(run, 0):
        for entry in store.limit_entries([(wanted.bucket, wanted.key)]):
            return f"its key {run.key!r} is unique to another run, {entry.text}, for now"
    return "something else changed it meanwhile"


def retry_many(
    context: AdminContext, run_ids: Iterable[str], versions: Mapping[str, str] | None
) -> RetryCount:
    if isinstance(run_ids, str):
        raise ConfigError("run_ids is one id; give a list of them, or use retry()")
    versions = {} if versions is None else versions
    if not isinstance(versions, Mapping):
        raise ConfigError(f"versions={short_repr(versions)} is not allowed; give a dict, by run id")
    ids = list(islice(run_ids, LARGEST_PAGE + 1))
    if len(ids) > LARGEST_PAGE:
        raise ConfigError(f"over {LARGEST_PAGE:,} runs are too many; retry a job's failed runs")
    by_job: defaultdict[str, list[Run]] = defaultdict(list)
    ids = list(dict.fromkeys(checked_name(each, "run_id") for each in ids))
    for run_id in ids:
        run = context.store.run(run_id)
        if run and transitions.is_retriable(run) and _is_as_shown(run, versions.get(run_id)):
            by_job[run.job].append(run)
    total = 0
    for job, runs in by_job.items():
        if count := _retry_runs(context, runs):
            context.log_change_now("retry runs", job, _share(count, len(runs)))
            total += count
    return RetryCount(total, len(ids) - total)


def retry_failed(context: AdminContext, job: str, version: str | None) -> RetryCount:
    count = asked = 0
    # The position and id of each ordered run. The batches come newest first, and nodes would start
    # those before the older ones are back.
    ordered: list[tuple[str, str]] = []
    for batch in failed_batches(context, job, version):
        asked += len(batch)
        others = []
        for run in batch:
            if (queue := partition_queue(run.queue)) and queue.position:
                ordered.append((queue.as_enqueued().position, run.id))
            else:
                others.append(run)
        count += _retry_runs(context, others) if others else 0
    for some in batched(sorted(ordered), BATCH):
        found = filter(None, (context.store.run(run_id) for _, run_id in some))
        count += _retry_runs(context, [run for run in found if run.state in FAILED_STATES])
    if count:
        context.log_change_now("retry failed", job, _share(count, asked))
    return RetryCount(count, asked - count)


def _share(count: int, asked: int) -> str:
    return f"{count:,}" if count == asked else f"{count:,} of {asked:,}"


def _retry_runs(context: AdminContext, runs: list[Run], *, explain: bool = False) -> int:
    """Make finished runs pending again, and return how many are.

    With `explain`, a shard or hook that cannot safely run again raises `ConfigError` with the
    reason. Otherwise it is passed over.
    """
    now = context.now()
    standalone: list[Run] = []
    parts_by_job: defaultdict[str, list[Run]] = defaultdict(list)
    for run in runs:
        if read_meta(run.meta).window:
            parts_by_job[run.job].append(run)
        else:
            standalone.append(run)
    pending = [transitions.replayed(run, now) for run in standalone]
    reservations = [entry for run in pending if (entry := transitions.reservation_of(run, now))]
    count = len(context.store.retry(pending, reservations))
    for parts in parts_by_job.values():
        count += _retry_parts(context, parts, now, explain)
    return count


def _retry_parts(context: AdminContext, runs: list[Run], now: int, explain: bool) -> int:
    """Retry shards and hooks of one job's windows, without letting a shard overlap itself."""
    store = context.store
    job = context.get_job(runs[0].job)
    effective = effective_definition_of(job.stored_definition)
    shards = {HOOK_SLOT, *range(effective.placement.count), *(run.shard for run in runs)}
    busy = store.busy_shards(job.name, list(shards))
    chosen = _choose_parts(runs, job, effective, busy, explain)

    pending = [transitions.replayed(run, now) for run in chosen]
    retried = store.retry([replace(run, ready_at=now + _UNDO_PERIOD) for run in pending])
    if retried and effective.definition.is_exclusive and _has_fired_since(context, job):
        for run_id in retried:
            store.cancel(run_id, "its job fired as it was retried; retry it again")
        return 0
    return len(retried)


def _choose_parts(
    runs: list[Run], job: Job, effective: EffectiveDefinition, busy: set[int], explain: bool
) -> list[Run]:
    """Return the runs that can be retried together. `busy` has the shards with a live run."""
    # Hooks make a window one piece, so they allow only one window's runs at a time.
    has_hooks = bool(effective.definition.hooks)
    has_open_window = has_hooks and bool(busy or read_schedule_state(job.schedule_state).windows)
    chosen: list[Run] = []
    taken = set(busy)
    for run in runs:
        is_second_window = has_hooks and bool(chosen) and chosen[0].due != run.due
        would_overlap = has_open_window or is_second_window or run.shard in taken
        reason = _why_unsafe(run, effective, would_overlap)
        if not reason:
            chosen.append(run)
            taken.add(run.shard)
        elif explain:
            raise ConfigError(f"run {run.id} was not retried: {reason}")
    return chosen


def _why_unsafe(run: Run, effective: EffectiveDefinition, would_overlap: bool) -> str | None:
    meta, shards = read_meta(run.meta), effective.placement.shards
    if meta.hook == "before":
        return "its shards would not follow; run the job now, or backfill the whole window"
    if not effective.definition.is_exclusive:
        return None
    parameters = shards if isinstance(shards, tuple) else ()
    has_same_shards = run.shards == effective.placement.count and (
        meta.parameter == (parameters[run.shard] if parameters else None)
    )
    if not (meta.hook or shards == PER_NODE or has_same_shards):
        return "its job's shards have changed since; run the job now, or backfill the whole window"
    if would_overlap:
        return "it would overlap an unfinished run; try again when that has ended"
    return None


def _has_fired_since(context: AdminContext, job: Job) -> bool:
    """Whether a planner has moved the job on since `job` was read."""
    # Even an empty message voids any firing that was planned before the retry.
    context.store.append_messages([Envelope(job.name, "")])
    latest = context.get_job(job.name)
    if latest.cursor != job.cursor:
        return True
    state_now = read_schedule_state(latest.schedule_state)
    return state_now.text() != read_schedule_state(job.schedule_state).text()
