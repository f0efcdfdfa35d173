"""From the way a handler ended to its run's outcome, a line in the log, and the end of its span.

`completion_of` chooses the outcome. The records themselves come from `_policy.transitions`.
"""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from random import Random
from typing import TYPE_CHECKING

from msgspec.structs import replace

from onbeat._core.errors import ConfigError, OnbeatError, RunFailed
from onbeat._core.records import KvEntry, Progress, Run, state_bucket
from onbeat._core.time import format_millis, from_epoch
from onbeat._core.verdicts import FailForGood, RetryLater
from onbeat._engine.completer import Completion
from onbeat._engine.pools import Execution
from onbeat._policy import transitions
from onbeat._policy.flow_control import hold_for
from onbeat._policy.run_meta import read_meta, shard_of, state_key_of
from onbeat._policy.transitions import StopCause, lock_delay, retry_delay, stop_decides
from onbeat._runner.arguments import encode_state
from onbeat._runner.context import Attempt
from onbeat._runner.failures import Failure, describe, sanitize
from onbeat._runner.tracing.attributes import outcome_label

if TYPE_CHECKING:
    from onbeat._runner.tracing.spans import Spans

run_log = logging.getLogger("onbeat.runs")

# The attribute of a log record that says which run it is about. The fields are all under this one
# name, which no application's record has.
RUN_ATTRIBUTE = "onbeat_run"

_UNCOMMITTED = "its transaction() did not commit, and the handler went on as if it had"
_LONGEST_REMARK = 500


def completion_of(
    execution: Execution, error: BaseException | None, result: object, now: int, random: Random
) -> Completion | None:
    """Choose and log the outcome of a handler that raised `error` or returned `result`.

    Return None if the run's own transaction has already completed it.
    """
    run, attempt = execution.run, execution.attempt
    if attempt.completed:
        if error is not None:
            _log_error(logging.ERROR, run, "raised after its transaction", error, describe(error))
        return None
    state = None
    if not (outcome := _unsuccessful_outcome(execution, error, now, random)):
        try:
            state = None if attempt.state is None else changed_state(attempt)
        except ConfigError as unstorable:
            # The work is done, so this must not be a reason to do it again.
            outcome = _failed(execution, FailForGood(str(unstorable)), now, random)
        else:
            outcome = _succeeded(execution, result, now)
    if attempt.progress or attempt.output is not None:
        outcome = with_report(outcome, attempt)
    if error is None or not isinstance(error, RetryLater):
        return Completion(run, outcome, state)
    return Completion(run, outcome, state, hold_for(run, error.hold, now + error._millis_from(now)))


def changed_state(attempt: Attempt) -> KvEntry | None:
    """The entry that saves the job's `state` with a success, if the handler has changed it."""
    if attempt.state is None or not attempt.keeps_state:
        return None
    text = encode_state(attempt.state)
    if text == attempt.stored_state:
        return None
    job, run = attempt.names[0], attempt.run
    return KvEntry(state_bucket(job), state_key_of(run), text)


def with_report(outcome: Run, attempt: Attempt) -> Run:
    """The outcome with the attempt's output and, if it is final, with its last progress."""
    if attempt.keeps_logs:
        outcome = replace(outcome, output=attempt.output or None)
    elif attempt.output is not None:
        outcome = replace(outcome, output=attempt.output or None, result=attempt.result)
    if attempt.progress is None or outcome.state == "pending":
        return outcome
    return replace(outcome, progress=attempt.progress)


def _next_retry(
    execution: Execution, error: BaseException, failure: Failure, random: Random
) -> int | None:
    """Milliseconds until the attempt after one that has failed, or None if there is none."""
    chance = random.random()
    decision = failure.decision or execution.handler.retry_rules.decide(error, execution.context)
    if not decision.is_retried:
        return None
    if decision.backoff is not None:
        return decision.backoff
    return retry_delay(execution.definition, execution.run.failures + 1, chance)


def _unsuccessful_outcome(
    execution: Execution, error: BaseException | None, now: int, random: Random
) -> Run | None:
    """The outcome, if it is anything but success."""
    attempt = execution.attempt
    if attempt.stray_commit:
        # Whatever else has happened, another attempt could repeat its writes.
        return _failed(execution, attempt.stray_commit, now, random)
    if execution.stop.cause and (cause := _deciding_stop(execution, error)):
        return _stopped(execution, cause, error, now, random)
    if error is not None:
        if isinstance(error, RetryLater):
            return _postponed(attempt, error, now)
        return _failed(execution, error, now, random)
    if attempt.completing:
        return _failed(execution, OnbeatError(_UNCOMMITTED), now, random)
    if attempt.skip_reason:
        return _locked_out(execution.run, attempt.skip_reason, now, random)
    return None


def _deciding_stop(execution: Execution, error: BaseException | None) -> StopCause | None:
    """Why the handler was told to stop, if that decides its outcome."""
    cause, noticed = execution.stop.cause, execution.stop.noticed
    is_final = error is not None and execution.handler.retry_rules.is_final(error)
    return cause if cause and stop_decides(cause, noticed, error, is_final) else None


def _succeeded(execution: Execution, result: object, now: int) -> Run:
    run, codec = execution.run, execution.handler.codec
    if run_log.isEnabledFor(logging.INFO):
        _log(logging.INFO, run, f"succeeded in {(now - (run.started or now)) / 1000:.3f} s")
    if result is None or not codec:
        return transitions.succeeded(run, now)
    try:
        return transitions.succeeded(run, now, codec.encode_result(result))
    except ConfigError as error:
        # The work is done, so this must not be a reason to do it again.
        _log(logging.WARNING, run, f"succeeded, but {error}")
        return transitions.succeeded(run, now, remark=sanitize(str(error))[:_LONGEST_REMARK])


def _failed(execution: Execution, error: BaseException, now: int, random: Random) -> Run:
    run, failure = execution.run, describe(error)
    delay = _next_retry(execution, error, failure, random)
    if delay is None:
        _log_error(logging.ERROR, run, "failed", error, failure)
    else:
        delay = max(delay, failure.retry_after)
        message = f"failed, and will be retried in {format_millis(delay)}"
        _log_error(logging.WARNING, run, message, error, failure)
    return transitions.failed(run, now, failure.summary, failure.traceback, delay)


def _stopped(
    execution: Execution, cause: StopCause, error: BaseException | None, now: int, random: Random
) -> Run:
    run, reason = execution.run, execution.stop.reason
    if cause is StopCause.OPERATOR:
        _log(logging.INFO, run, f"was {reason}")
        return transitions.cancelled(run, now, reason)
    if cause is StopCause.TIMEOUT:
        timeout = TimeoutError(reason)
        delay = _next_retry(execution, timeout, describe(timeout), random)
        _log(logging.ERROR, run, reason if delay is None else f"{reason}, and will be retried")
        # It shows where the handler was held up.
        traceback = None if error is None else describe(error).traceback
        return transitions.failed(run, now, reason, traceback, delay)
    _log(logging.WARNING, run, f"was interrupted: {reason}")
    delay = transitions.delay_after_interruption(execution.definition, run, random.random())
    return transitions.interrupted(run, now, cause, delay)


def _postponed(attempt: Attempt, request: RetryLater, now: int) -> Run:
    delay = request._millis_from(now)
    _log(logging.INFO, attempt.run, f"asked to run again in {format_millis(delay)}")
    outcome = transitions.postponed(attempt.run, now, delay, describe(request).summary)
    # A dataflow run carries on from its counts, where any other starts again.
    has_counts = Progress.read(attempt.progress).fetched is not None
    return replace(outcome, progress=attempt.progress) if has_counts else outcome


def _locked_out(run: Run, reason: str, now: int, random: Random) -> Run:
    """The outcome of a run whose job's lock was held elsewhere.

    The holder stands in for a fresh window, but not for a task, a request or a second attempt.
    """
    if run.payload is None and run.attempt == 1 and not read_meta(run.meta).request:
        _log(logging.INFO, run, f"was skipped: {reason}")
        return transitions.skipped(run, now, reason)
    _log(logging.DEBUG, run, f"waits: {reason}")
    delay = lock_delay(now - run.due, random.random())
    return transitions.deferred(run, now + delay, reason)


def label(run: Run) -> str:
    """How a message names a run."""
    return f"{run.job} (due {from_epoch(run.due).isoformat()}, run {run.id})"


def run_fields(run: Run) -> dict[str, object]:
    """What a structured log record says about its run."""
    return {"job": run.job, "run_id": run.id, "attempt": run.attempt, "shard": shard_of(run)}


def _log_error(level: int, run: Run, message: str, error: BaseException, failure: Failure) -> None:
    if failure.loggable:
        _log(level, run, message, error)
    else:
        _log(level, run, f"{message}\n{failure.traceback or failure.summary}")


def _log(level: int, run: Run, message: str, error: BaseException | None = None) -> None:
    if run_log.isEnabledFor(level):
        extra = {RUN_ATTRIBUTE: run_fields(run)}
        run_log.log(level, "%s %s", label(run), message, exc_info=error, extra=extra)


def with_span(
    spans: "Spans", execution: Execution, middleware: AbstractContextManager[None]
) -> AbstractContextManager[None]:
    """Start the execution's span, and make it current around the middleware."""
    execution.span = spans.attempt(execution.run, execution.context.job)
    return _nested(execution.span.current(), middleware)


def end_span(
    execution: Execution, completion: Completion | None, error: BaseException | None
) -> None:
    """End the execution's span, if any. With no completion, its transaction has succeeded."""
    if not execution.span:
        return
    outcome = outcome_label(execution.run, completion.outcome) if completion else "succeeded"
    cause = _deciding_stop(execution, error)
    error_type = None
    if outcome in ("lost", "postponed", "retried") and cause in (
        StopCause.SHUTDOWN,
        StopCause.LEASE,
    ):
        error_type = "interrupted"
    elif outcome in ("failed", "retried", "lost"):
        error_type = "timeout" if cause is StopCause.TIMEOUT else _error_type(error)
    execution.span.end({"onbeat.outcome": outcome}, error_type)


@contextmanager
def _nested(
    outer: AbstractContextManager[None], inner: AbstractContextManager[None]
) -> Iterator[None]:
    with outer, inner:
        yield


def _error_type(error: BaseException | None) -> str:
    if error is None:
        return "_OTHER"  # OpenTelemetry's word for a failure without a type.
    if isinstance(error, RunFailed):
        # It may stand for an isolated child's exception, whose summary begins with its type.
        failure = describe(error)
        if failure.traceback and (name := failure.summary.partition(":")[0]).isidentifier():
            return name
    return type(error).__name__
