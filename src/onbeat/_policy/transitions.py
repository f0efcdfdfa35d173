"""What becomes of a claimed run: the record that replaces it in the store.

Each transition, such as `succeeded` or `orphaned`, takes the running run and returns its *outcome*,
which is either final or pending again. Around them are the decisions that choose one:
`pre_start_check` before the handler, `retry_delay` and `stop_decides` after it, and `fallbacks` for
an outcome that the store cannot hold.
"""

import json
import re
from collections.abc import Callable, Iterator
from enum import Enum
from typing import TypeAlias

from msgspec.structs import replace

from onbeat._core.definitions import Controls, Definition
from onbeat._core.limits import LimitEntry, unique_keys
from onbeat._core.partitions import partition_queue
from onbeat._core.placement import ANYWHERE, Candidate, selector_text
from onbeat._core.records import KvEntry, Run, RunState, node_name, run_created_at
from onbeat._core.time import HOUR, SECOND
from onbeat._core.verdicts import RetryLater
from onbeat._policy.cluster import matches, short_id
from onbeat._policy.crashes import DeathAssessment
from onbeat._policy.keys import waiting_key
from onbeat._policy.queues import (
    HEAVY_PAYLOAD,
    after_death,
    own_queue,
    parse_queue_name,
    unsuspected,
)
from onbeat._policy.run_meta import PastAttempt, encode_meta, read_meta

# How many of a run's attempts may be put down to its node's lack of memory or descriptors.
_MOST_EXCUSES = 3
_ATTEMPTS_KEPT = 10
_LONGEST_REASON = 200

EXPIRED = "it expired before it could start"

# How long a run that may not start yet is deferred for.
_RECHECK_AFTER = SECOND

_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
_LONGEST_FALLBACK_REASON = 300

# An outcome, and the job's state that is written with it.
_Write: TypeAlias = tuple[Run, KvEntry | None]


class StopCause(Enum):
    """Why a handler was told to stop."""

    SHUTDOWN = "its node was shutting down"
    LEASE = "its node could not renew its lease"
    TIMEOUT = "it timed out"
    OPERATOR = "an operator cancelled it"
    SHORTAGE = "its node ran out of memory or file descriptors"


def pre_start_check(
    run: Run, definition: Definition, node: Candidate, controls: Controls, known_at: int, now: int
) -> Run | None:
    """The outcome of a claimed run that must not start on this node, or None if it may.

    These are the checks that the run's queue could not express. `definition` is the node's own, and
    `known_at` is a time at which `controls` were current. To save time, the executor calls this
    only for a run with metadata, or while some job is paused or has a placement.
    """
    if outcome := _check_placement(run, node, controls, now):
        return outcome
    if outcome := _check_code(run, definition, controls, known_at, now):
        return outcome
    if run.job in controls.paused_jobs and not read_meta(run.meta).request:
        return deferred(run, now + _RECHECK_AFTER, "its job is paused")
    return None


def _check_placement(run: Run, node: Candidate, controls: Controls, now: int) -> Run | None:
    """The outcome of a run that is meant for another node."""
    job = controls.new_names.get(run.job, run.job)
    required = controls.placements.get(job, ANYWHERE).require
    queue = parse_queue_name(run.queue)
    pinned_to = queue.node if queue and queue.affinity == "pinned" else None
    if pinned_to and pinned_to != short_id(node.id):
        return skipped(run, now, "its node left the cluster, or was drained")
    if required and not matches(node, required):
        reason = f"it requires {selector_text(required)}"
        if pinned_to:
            return skipped(run, now, reason)
        return deferred(replace(run, queue=own_queue(run.queue, run.job)), now, reason)
    return None


def _check_code(
    run: Run, definition: Definition, controls: Controls, known_at: int, now: int
) -> Run | None:
    """The outcome of a hook or shard that this node's release of the job does not have.

    During a deploy, it waits for a node that has it. After a rollback no node does, so it ends.
    Only controls that are newer than the run can tell the two apart.
    """
    job, hook = controls.new_names.get(run.job, run.job), read_meta(run.meta).hook
    controls_are_newer = known_at > run_created_at(run.id)
    if hook and hook not in definition.hooks:
        option = f"{hook}_window="
        if controls_are_newer and hook not in controls.hooks.get(job, ()):
            return succeeded(run, now, remark=f"its job has no {option} any more")
        return deferred(run, now + _RECHECK_AFTER, f"it waits for a node with {option}")
    if not hook and run.shards > 1 and not definition.is_sharded:
        if controls_are_newer and controls.placements.get(job, ANYWHERE).shards is None:
            return skipped(run, now, "its job has no shards= any more")
        return deferred(run, now + _RECHECK_AFTER, "it waits for a node whose code has shards=")
    return None


def is_past_start_by(run: Run) -> bool:
    """Whether a run that was fired on time has since waited too long for a slot."""
    if not run.meta or run.attempt != 1:
        return False
    start_by = read_meta(run.meta).start_by
    return start_by is not None and (run.started or 0) > start_by


def as_declared(run: Run, definition_of: Callable[[str], Definition | None]) -> Run:
    """The run with the `failover`, `expires` and `on_failure` of the node that runs it.

    Only the code that runs it knows whether it may be repeated, whatever its producer said.
    """
    if not (definition := definition_of(run.job)):
        return run
    if run.failover != definition.failover:
        run = replace(run, failover=definition.failover)
    if definition.expires is not None:
        run = _with_expiry(run, definition.expires)
    if name := definition.on_failure:
        task = definition_of(name)
        return _with_on_failure(run, (name, task.priority if task else 0))
    return _with_on_failure(run, None) if run.meta else run


def _with_expiry(run: Run, declared: int) -> Run:
    """The call's own `expires` holds, if it has one."""
    meta = read_meta(run.meta)
    if meta.expires == 0:
        return run
    if meta.expires is None:
        run = replace(run, meta=encode_meta(replace(meta, expires=declared)))
    return run if run.finished is not None else replace(run, finished=run.ready_at + declared)


def _with_on_failure(run: Run, on_failure: tuple[str, int] | None) -> Run:
    meta = read_meta(run.meta)
    if meta.on_failure == on_failure:
        return run
    return replace(run, meta=encode_meta(replace(meta, on_failure=on_failure)))


# The remark of a success that was written before its handler could return a result.
COMPLETED_EARLY = (
    "its result was not kept: transaction() completes the run before the task returns; "
    "save the value in the transaction, and declare the task -> None"
)


def succeeded(run: Run, now: int, result: str | None = None, remark: str | None = None) -> Run:
    """The handler returned. `result` is kept for a task, and `remark` becomes the reason."""
    ended = _finished(run, "succeeded", now, remark)
    payload = run.payload
    if payload is None or (result == run.result and len(payload) <= HEAVY_PAYLOAD):
        return ended
    # Large arguments have served their purpose, and would crowd the history.
    return replace(ended, result=result, payload=payload if len(payload) <= HEAVY_PAYLOAD else None)


def skipped(run: Run, now: int, reason: str) -> Run:
    """The run ends without its handler being called."""
    return _finished(run, "skipped", now, reason)


def expired(run: Run, now: int) -> Run:
    """A pending or claimed run has waited too long to start. A retry keeps its last traceback."""
    waiting = run if run.state == "pending" else unstarted(run)
    return _finished(
        replace(waiting, started=None, key=run.key), "skipped", now, EXPIRED, run.error
    )


def cancelled(run: Run, now: int, reason: str) -> Run:
    """The run ends because it was cancelled."""
    return _finished(run, "cancelled", now, reason)


def failed(run: Run, now: int, summary: str, traceback: str | None, retry_in: int | None) -> Run:
    """The attempt failed. The run starts again after `retry_in`, or ends if that is None."""
    run = replace(run, failures=run.failures + 1)
    traceback = traceback or None
    if retry_in is None:
        return _finished(run, "failed", now, summary, traceback)
    return replace(
        _next_attempt(run, now, now + retry_in, summary), reason=summary, error=traceback
    )


def postponed(run: Run, now: int, delay: int, reason: str) -> Run:
    """The handler asked to run again after `delay`, which uses no retry."""
    return replace(_next_attempt(run, now, now + delay, reason), reason=reason, error=None)


def interrupted(run: Run, now: int, cause: StopCause, retry_in: int | None, delay: int = 0) -> Run:
    """The run's node stopped it and says so itself, which does not count as a death.

    Without `failover` it uses a retry, if it has one. It starts nowhere for `delay`.
    """
    reason = f"interrupted: {cause.value}"
    if run.failover:
        return _next_attempt(run, now, now + delay if delay else run.ready_at, reason)
    if retry_in is None:
        return _finished(run, "lost", now, reason)
    return failed(run, now, reason, None, max(retry_in, delay))


def unstarted(run: Run) -> Run:
    """The run is released: it was claimed, but its handler was never called."""
    return replace(_pending(run, run.ready_at), attempt=run.attempt - 1)


def deferred(run: Run, ready_at: int, reason: str) -> Run:
    """The handler could not begin, which is no attempt. The run waits until `ready_at`."""
    return replace(unstarted(run), ready_at=ready_at, reason=reason)


def orphaned(run: Run, now: int, retry_in: int | None, assessment: DeathAssessment) -> Run:
    """The run's node ended without completing it.

    Without `failover` it uses a retry, if it has one.
    """
    run = replace(run, deaths=run.deaths + 1, result=None)
    if run.cancel_reason:
        return cancelled(run, now, run.cancel_reason)
    died = f"node {node_name(run.node or '')} died during the run"
    ready_at = run.ready_at
    if not run.failover:
        if retry_in is None:
            return _finished(run, "lost", now, died)
        run = replace(run, failures=run.failures + 1)
        ready_at = now + retry_in
    if assessment.is_cause:
        reason = f"{run.deaths} nodes died while running it, the last two with no other run"
        return _finished(run, "failed", now, reason)
    # Behind the other suspects, which may be sound.
    if assessment.group:
        ready_at = max(ready_at, now + assessment.delay)
    meta = encode_meta(replace(read_meta(run.meta), deaths=assessment.deaths))
    run = replace(run, meta=meta, queue=after_death(run.queue, assessment.group))
    return replace(_next_attempt(run, now, ready_at, died), reason=died, error=None)


def is_retriable(run: Run) -> bool:
    """Whether an operator may make the finished run pending again."""
    # A fallback may have added to the reason.
    is_expired = run.state == "skipped" and (run.reason or "").startswith(EXPIRED)
    return is_expired or run.state in ("failed", "lost", "cancelled")


def reservation_of(run: Run, now: int) -> LimitEntry | None:
    """The entry by which a run that is retried takes its unique key back, if it had one."""
    unique_for = read_meta(run.meta).unique_for
    if not (unique_for and run.key):
        return None
    return LimitEntry(unique_keys(run.job), run.key, now + unique_for, run.id)


def replayed(run: Run, now: int) -> Run:
    """A finished run as a pending one, with all its retries again. It keeps its due time."""
    queue = own_queue(unsuspected(run.queue), run.job)
    if run.attempt and run.started is not None:
        run = _with_attempt(run, run.finished or now, run.reason or run.state)
    # No planner waits for it any more, and it is late on purpose.
    late = replace(read_meta(run.meta), wait_reason=None, start_by=None, deaths=())
    meta = encode_meta(late if run.payload is None else replace(late, expires=0))
    if below := partition_queue(queue):
        queue = below.as_enqueued().name
    pending = _pending(run, max(now, run.due))
    fresh = replace(pending, failures=0, deaths=0, queue=queue, meta=meta, output=None)
    return replace(
        fresh, finished=None, reason=None, error=None, dead_letter=False, cancel_reason=None
    )


def retry_delay(definition: Definition, failures: int, chance: float) -> int | None:
    """Milliseconds until the next attempt after `failures` of them, or None for no more.

    `chance` is from 0 to 1. It spreads out the retries of runs that failed together.
    """
    if failures > definition.retries:
        return None
    backoff = definition.backoff
    if isinstance(backoff, int):
        return backoff
    if isinstance(backoff, tuple):
        return backoff[min(failures, len(backoff)) - 1]
    longest: int = min(SECOND * 2 ** min(failures - 1, 20), HOUR)
    return round(longest * (1 + chance) / 2)


def delay_after_interruption(definition: Definition, run: Run, chance: float) -> int | None:
    """As `retry_delay`, for a run without `failover` that was cut short.

    That is none of the exceptions in `retry_on`, so a job that lists any does not repeat the run.
    """
    return None if definition.retry_on else retry_delay(definition, run.failures + 1, chance)


def lock_delay(waited: int, chance: float) -> int:
    """Milliseconds until a run asks again for a lock: soon at first, and less often with time."""
    longest = min(max(waited // 2, SECOND // 5), 10 * SECOND)
    return round(longest * (1 + chance) / 2)


def excused_by_shortage(run: Run) -> bool:
    """Whether a failure on a node that has run out of something counts as an interruption.

    Only its first few do, because the run itself may be what uses everything up.
    """
    return run.failover and run.attempt - run.failures <= _MOST_EXCUSES


def stop_decides(
    cause: StopCause, noticed: bool, error: BaseException | None, is_final: bool
) -> bool:
    """Whether the request to stop decides a run's outcome, however its handler ended.

    A handler that has `noticed` the request may have cut its work short. One that has not, and
    returns or raises a verdict, has done all that it meant to. An error that `is_final`, since it
    is never retried, is such a verdict.
    """
    if noticed:
        return True
    if error is None or is_final:
        return False
    if isinstance(error, RetryLater):
        return cause is StopCause.OPERATOR
    # A shutdown may have closed what the handler was using, but a lapsed lease is only a doubt.
    return cause is not StopCause.LEASE


def written_before(outcome: Run, stored: Run | None) -> Run | None:
    """The outcome that the node itself has given this attempt, if the store's record shows one.

    A store refuses the repeat of a write whose reply was lost, just as it refuses a stale one.
    """
    if not stored:
        return None
    # A reaper keeps the token, but adds a death.
    is_own = (stored.token, stored.deaths) == (outcome.token, outcome.deaths)
    # A success may also be that of a `transaction()`, whose commit seemed to fail.
    if is_own and stored.state in (outcome.state, "succeeded"):
        return stored
    # It may have been claimed again since, but it keeps the list of its attempts.
    if outcome.state == "pending" and (attempts := read_meta(outcome.meta).attempts):
        last = attempts[-1]
        if last.number == outcome.attempt and last in read_meta(stored.meta).attempts:
            return outcome
    return None


def fallbacks(run: Run, outcome: Run, state: KvEntry | None, why: str) -> Iterator[_Write]:
    """What to try writing, in order, when the store has refused an outcome for what it holds.

    Each keeps less than the one before. None of them drops a task's arguments, or repeats its work.
    `why` is the store's own explanation.
    """
    tried = outcome, state
    for each in _plainer_writes(run, outcome, state, _plain_text(why)[:_LONGEST_FALLBACK_REASON]):
        if each != tried:
            tried = each
            yield each


def _next_attempt(run: Run, now: int, ready_at: int, reason: str) -> Run:
    expires = read_meta(run.meta).expires
    expires_at = max(ready_at, now) + expires if expires else None
    return replace(_pending(_with_attempt(run, now, reason), ready_at), finished=expires_at)


def _with_attempt(run: Run, ended: int, reason: str) -> Run:
    """The run with its present attempt added to the past ones in its metadata."""
    started = run.started or ended
    node = node_name(run.node or "")
    attempt = PastAttempt(run.attempt, node, started, max(ended, started), reason[:_LONGEST_REASON])
    meta = read_meta(run.meta)
    attempts = (*meta.attempts, attempt)[-_ATTEMPTS_KEPT:]
    return replace(run, meta=encode_meta(replace(meta, attempts=attempts)))


def _pending(run: Run, ready_at: int) -> Run:
    run = replace(run, state="pending", ready_at=ready_at, key=waiting_key(run))
    if below := partition_queue(run.queue):
        run = replace(run, queue=below.as_begun().name)
    return replace(run, node=None, started=None, progress=None)


def _finished(
    run: Run, state: RunState, now: int, reason: str | None = None, error: str | None = None
) -> Run:
    finished = now if now >= (run.started or 0) else run.started
    dead_letter = run.payload is not None and state in ("failed", "lost")
    return replace(
        run, state=state, finished=finished, reason=reason, error=error, dead_letter=dead_letter
    )


def _plainer_writes(run: Run, outcome: Run, state: KvEntry | None, why: str) -> Iterator[_Write]:
    # Every encoding has ASCII, and this loses nothing.
    outcome = replace(
        outcome,
        reason=outcome.reason and _plain_text(outcome.reason),
        error=outcome.error and _plain_text(outcome.error),
        output=outcome.output and _plain_text(outcome.output),
        result=_plain_json(outcome.result),
        meta=_plain_json(outcome.meta),
    )
    state = state and replace(state, text=_plain_json(state.text))
    yield outcome, state
    if outcome.error or outcome.output:
        lost = "output" if outcome.output else "traceback"
        outcome = _with_loss_noted(replace(outcome, error=None, output=None), lost, why)
        yield outcome, state
    if outcome.result:
        outcome = _with_loss_noted(replace(outcome, result=None), "result", why)
        yield outcome, state
    if state:
        # As a success, it would let the next run carry on from an older state unawares.
        reason = f"its state was not stored: {why}"
        outcome = replace(outcome, payload=run.payload)
        yield failed(outcome, outcome.finished or 0, reason, None, None), None


def _with_loss_noted(outcome: Run, lost: str, why: str) -> Run:
    before = f"{outcome.reason[:_LONGEST_FALLBACK_REASON]}; " if outcome.reason else ""
    return replace(outcome, reason=f"{before}its {lost} was not stored: {why}")


def _plain_text(text: str) -> str:
    return text.encode("ascii", "backslashreplace").decode()


def _plain_json(text: str | None) -> str | None:
    return text and _NOT_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], text)
