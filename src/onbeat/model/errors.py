"""The exceptions that onbeat raises."""

import reprlib


class OnbeatError(Exception):
    """The base of every error that onbeat raises."""


class ConfigError(OnbeatError, ValueError):
    """A setting, schedule or definition is wrong. Trying again will not help."""


class NotFound(ConfigError):
    """There is no such job, run or node."""


class StoreError(OnbeatError):
    """The store did not answer, or refused. The outcome of a write is unknown."""


class FormatTooNew(StoreError):
    """The store was migrated by a later release, in a way that this one cannot use."""


class LockHeld(OnbeatError):
    """The lock is held elsewhere."""


class NotLocked(OnbeatError, AssertionError):
    """Code that needs a lock was called without it."""


class LeaseLost(OnbeatError):
    """The lease ran out, and may have passed to another holder."""


class RunFailed(OnbeatError):
    """The run has no result to give."""


class Cancelled(BaseException):
    """The run was told to stop. `except Exception` does not swallow it."""


_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


def shown(value: object) -> str:
    """A user's value for an error message: quoted, escaped and cut to a readable length."""
    try:
        return _brief.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "<a huge number>"
