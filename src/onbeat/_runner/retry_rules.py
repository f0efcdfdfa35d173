"""The retry options that depend on the exception: `retry_on`, `fail_on` and a `backoff` function.

They are code, so only the process that has the exception can apply them. The rest of the policy is
data, and is in `_policy.transitions.retry_delay`.
"""

import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeAlias

from onbeat._core.errors import ConfigError, RunFailed, short_repr
from onbeat._core.signatures import signature_of
from onbeat._core.time import Duration, to_millis
from onbeat._core.verdicts import FailForGood, RetryLater
from onbeat._runner.context import RunContext
from onbeat._runner.failures import RetryDecision, describe

ExceptionTypes: TypeAlias = tuple[type[BaseException], ...]
BackoffFunction: TypeAlias = Callable[[int, Any], Duration]

log = logging.getLogger("onbeat.runs")


class RetryRules(NamedTuple):
    """Which of a job's exceptions are retried, and after how long."""

    # Empty for all.
    retry_on: ExceptionTypes = ()
    fail_on: ExceptionTypes = ()
    backoff: BackoffFunction | None = None

    @classmethod
    def read(cls, options: Mapping[str, Any]) -> Self:
        """Check these three among a job's options."""
        backoff = options.get("backoff")
        return cls(
            _checked_types(options.get("retry_on"), "retry_on"),
            _checked_types(options.get("fail_on"), "fail_on"),
            _checked_function(backoff) if callable(backoff) else None,
        )

    def decide(self, error: BaseException, run: RunContext) -> RetryDecision:
        """Say whether the run is tried again after this exception."""
        if run.last_attempt or self.is_final(error) or not self._is_listed(_cause_of(error)):
            return RetryDecision(is_retried=False)
        return RetryDecision(is_retried=True, backoff=self._backoff_after(_cause_of(error), run))

    def is_final(self, error: BaseException) -> bool:
        """Whether the exception, or one in its group, says that no attempt may follow."""
        error = _cause_of(error)
        if isinstance(error, (FailForGood, *self.fail_on)):
            return not isinstance(error, RetryLater)
        return isinstance(error, BaseExceptionGroup) and any(map(self.is_final, error.exceptions))

    def _is_listed(self, error: BaseException) -> bool:
        if not self.retry_on or isinstance(error, (RetryLater, *self.retry_on)):
            return True
        return isinstance(error, BaseExceptionGroup) and all(map(self._is_listed, error.exceptions))

    def _backoff_after(self, error: BaseException, run: RunContext) -> int | None:
        if not self.backoff:
            return None
        try:
            return to_millis(self.backoff(run.attempt, error), "backoff")
        except BaseException as fault:
            # A mistake in the function must not cost the run its retry.
            summary = describe(fault).summary
            log.error("job %r has the default backoff, as its own failed: %s", run.job, summary)
            return None


def _cause_of(error: BaseException) -> BaseException:
    """A dataflow run fails with `RunFailed`, which stands for its function's last exception."""
    return error.__cause__ if isinstance(error, RunFailed) and error.__cause__ else error


def _checked_types(given: object, option: str) -> ExceptionTypes:
    if given is None:
        return ()
    types = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not types or not all(isinstance(t, type) and issubclass(t, BaseException) for t in types):
        raise ConfigError(
            f"{option}={short_repr(given)} is not allowed; "
            "give an exception class, such as ConnectionError, or a tuple of them"
        )
    return types


def _checked_function(function: BackoffFunction) -> BackoffFunction:
    try:
        signature_of(function).bind(1, Exception())
        is_usable = not inspect.iscoroutinefunction(function)
    except (TypeError, ValueError):
        is_usable = False
    if not is_usable:
        raise ConfigError(
            f"backoff={short_repr(function)} is not allowed; "
            "give a plain function that takes (attempt, exception), and returns a duration"
        )
    return function
