"""From the way a handler ended to the run's outcome, and a line in the log."""

import logging
from random import Random

from onbeat.engine.pools import Execution
from onbeat.handlers.failures import Failure, describe, storable
from onbeat.model.durations import format_millis
from onbeat.model.errors import ConfigError, OnbeatError
from onbeat.model.instants import from_epoch
from onbeat.model.records import Run
from onbeat.model.verdicts import FailForGood, RetryLater
from onbeat.policies import outcomes
from onbeat.policies.retries import lock_delay, retry_delay

log = logging.getLogger("onbeat.runs")

_SWALLOWED = "its transaction() did not commit, and the handler went on as if it had"


def ending_of(
    execution: Execution, error: BaseException | None, result: object, now: int, random: Random
) -> Run | None:
    """None if the run's own transaction has already completed it."""
    run, stop, context = execution.run, execution.stop, execution.context
    if context._completed:
        if error is not None:
            _log_error(
                logging.ERROR, f"{label(run)} raised after its transaction", error, describe(error)
            )
        return None
    if stop.cause and outcomes.stop_decides(stop.cause, stop.noticed):
        log.warning("%s was interrupted: %s", label(run), stop.cause.value)
        return outcomes.interrupted(run, now, stop.cause)
    if isinstance(error, RetryLater):
        log.info("%s asked to run again in %s", label(run), format_millis(error._millis))
        return outcomes.postponed(run, now, error._millis, describe(error).summary)
    if error is not None:
        return _failure(execution, error, now, random)
    if context._completing:
        return _failure(execution, OnbeatError(_SWALLOWED), now, random)
    if context._skip_reason:
        return _locked_out(run, context._skip_reason, now, random)
    if log.isEnabledFor(logging.INFO):
        log.info("%s succeeded in %.3f s", label(run), (now - (run.started or now)) / 1000)
    return _success(execution, result, now)


def label(run: Run) -> str:
    return f"{run.job} (due {from_epoch(run.due).isoformat()}, run {run.id})"


def _locked_out(run: Run, reason: str, now: int, random: Random) -> Run:
    """Whoever holds the lock is serving a fresh window, but not a task or a second attempt."""
    if run.payload is None and run.attempt == 1:
        log.info("%s was skipped: %s", label(run), reason)
        return outcomes.skipped(run, now, reason)
    log.debug("%s waits: %s", label(run), reason)
    delay = lock_delay(now - run.due, random.random())
    return outcomes.deferred(run, now + delay, reason)


def _success(execution: Execution, result: object, now: int) -> Run:
    run, codec = execution.run, execution.handler.codec
    if result is None or not codec:
        return outcomes.succeeded(run, now)
    try:
        return outcomes.succeeded(run, now, codec.encode_result(result))
    except ConfigError as error:
        # The work is done, so this must not be a reason to do it again.
        log.warning("%s succeeded, but %s", label(run), error)
        return outcomes.succeeded(run, now, remark=storable(str(error))[:500])


def _failure(execution: Execution, error: BaseException, now: int, random: Random) -> Run:
    run, failure, delay = execution.run, describe(error), None
    if not isinstance(error, FailForGood):
        delay = retry_delay(execution.definition, run.failures + 1, random.random())
    if delay is None:
        _log_error(logging.ERROR, f"{label(run)} failed", error, failure)
    else:
        message = f"{label(run)} failed, and will be retried in {format_millis(delay)}"
        _log_error(logging.WARNING, message, error, failure)
    return outcomes.failed(run, now, failure.summary, failure.traceback, delay)


def _log_error(level: int, message: str, error: BaseException, failure: Failure) -> None:
    if failure.loggable:
        log.log(level, "%s", message, exc_info=error)
    else:
        log.log(level, "%s\n%s", message, failure.traceback)
