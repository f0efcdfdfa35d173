"""The exceptions that onbeat raises, and helpers for wording their messages.

Those that a handler raises to steer its run are in `verdicts`, because `RetryLater` needs `time`,
which imports this module.
"""

import reprlib
from dataclasses import FrozenInstanceError

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


class OnbeatError(Exception):
    """The base of onbeat's exceptions. Only `Cancelled` does not derive from it."""


class ConfigError(OnbeatError, ValueError):
    """An option, argument, schedule or definition is wrong, so trying again will not help.

    The message says what is wrong and how to mend it. This is also a `ValueError`.

    >>> from onbeat import ConfigError, Scheduler
    >>> try:
    ...     Scheduler("memory://", node_timeout="30")
    ... except ConfigError as error:
    ...     print(error)
    node_timeout='30' has no unit; write "30s" for seconds or "30ms" for milliseconds
    """


class NotFound(ConfigError):
    """The job, run or node that was named does not exist."""


class Outdated(ConfigError):
    """What an action is about is no longer as the caller saw it, so the action was refused."""


class StoreError(OnbeatError):
    """The store did not answer in time, or refused a call.

    Trying again later may help. A write that raised this may or may not have taken effect.
    """

    # Set if no connection could be made, so that the call may be made another way.
    _is_unsent = False


class UnfitStore(StoreError):
    """The store answers, but onbeat cannot keep its promises on it. A node does not start."""


class FormatTooNew(UnfitStore):
    """The store was migrated by a later release, in a way that this one cannot use."""


class FormatTooOld(StoreError):
    """The store needs upgrading, which a caller that only reads does not do."""


class UpgradeBlocked(StoreError):
    """The store needs upgrading, but old nodes or open transactions are still using it."""


class Unstorable(StoreError):
    """The store refused a write for what it holds. Nothing was written, nor ever will be."""


class LockHeld(OnbeatError):
    """A lock could not be taken, because it is held elsewhere.

    Entering `with locks.lock(...)` raises this, after any wait that was asked for. The block does
    not run.
    """


class NotLocked(OnbeatError, AssertionError):
    """`assert_locked()` was called by code that does not hold the lock."""


class LeaseLost(OnbeatError):
    """The right to a lock or a run has ended, and may have passed to another process.

    For a lock, `assert_locked()` raises this once the lease is lost, and so does entering a block
    or a locked function under that lease. For a run, `transaction()` raises it, and writes nothing,
    if the run no longer belongs to this node. Stop the work that the lease protected.
    """


class RunFailed(OnbeatError):
    """A run has no result to give. The message says why.

    A handle's `result()` raises this if the run ended without succeeding, if its record is not in
    the store, or if its result could not be stored or does not fit the task's annotation.
    """


class Cancelled(BaseException):
    """The run was told to stop, as by an operator, a timeout, a shutdown or a lost lease.

    The `check()` and `sleep()` of a run's context raise this, with the reason as its message. Let
    it propagate, and clean up in `finally`. It derives from `BaseException`, so `except Exception`
    does not swallow it.

    >>> from onbeat import Cancelled, current_run
    >>> from onbeat.testing import fake_run
    >>> with fake_run(cancelled=True):
    ...     try:
    ...         current_run().check()
    ...     except Cancelled:
    ...         print("stopping")
    stopping
    """


def unwrap_error(error: BaseException) -> BaseException:
    """The exception that a handler raised, taken out of what Python has wrapped it in."""
    while True:
        if isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        # contextlib assigns to the traceback of what passes through it, even a frozen dataclass.
        elif isinstance(error, FrozenInstanceError) and "__traceback__" in str(error):
            if error.__context__ is None:
                return error
            error = error.__context__
        else:
            return error


def short_repr(value: object) -> str:
    """A user's value for an error message: quoted, escaped and cut to a readable length."""
    try:
        return _brief.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "<a huge number>"


def pluralize(count: int, noun: str) -> str:
    """A count with its noun, such as "1 run" or "1,200 runs"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def missing_extra(need: str, extra: str) -> ConfigError:
    """The error for a library that is not installed. onbeat is on no index, hence the two ways."""
    return ConfigError(
        f"{need}; install onbeat's extra with pip install '.[{extra}]' in a clone, "
        f"or with pip install 'onbeat[{extra}] @ git+URL'"
    )
