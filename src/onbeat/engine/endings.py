"""From the way a handler ended to the run's outcome, and a line in the log."""

import logging
from random import Random

from onbeat.engine.pools import Execution
from onbeat.handlers.failures import Failure, describe, storable
from onbeat.model.durations import format_millis
from onbeat.model.errors import ConfigError
from onbeat.model.instants import from_epoch
from onbeat.model.records import Run
from onbeat.model.verdicts import FailForGood, RetryLater
from onbeat.policies import outcomes
from onbeat.policies.retries import retry_delay

log = logging.getLogger("onbeat.runs")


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
    if context._skip_reason:
        log.info("%s was skipped: %s", label(run), context._skip_reason)
        return outcomes.skipped(run, now, context._skip_reason)
    if log.isEnabledFor(logging.INFO):
        log.info("%s succeeded in %.3f s", label(run), (now - (run.started or now)) / 1000)
    return _success(execution, result, now)


def label(run: Run) -> str:
    return f"{run.job} (due {from_epoch(run.due).isoformat()}, run {run.id})"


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
