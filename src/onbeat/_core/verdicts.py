"""Exceptions with which a handler says what should become of its run."""

from typing import Literal, TypeAlias, get_args

from onbeat._core.errors import OnbeatError
from onbeat._core.time import Duration, read_retry_after, to_millis
from onbeat._core.validation import checked_choice

Hold: TypeAlias = Literal["task", "partition"]


class RetryLater(OnbeatError):
    """Raise this in a handler to end the attempt, and have the run start again after `delay`.

    It does not use up `retries`. `delay` is a duration such as "5m", a number of seconds or a
    `timedelta`. It may also be the text of a `Retry-After` header, which counts for up to a day.
    Anything else raises `ConfigError`. `reason` is recorded with the run.

    With `hold="task"`, no other run of the task starts on any node until then, which suits a reply
    of "429 Too Many Requests". `hold="partition"` does the same for the run's partition.

    >>> from onbeat import RetryLater, Scheduler, current_run
    >>> from onbeat.testing import Harness
    >>> app = Scheduler("memory://")
    >>> @app.task(name="export")
    ... def export() -> int:
    ...     if current_run().attempt == 1:
    ...         raise RetryLater("5s", "the report is not ready")
    ...     return current_run().attempt
    >>> with Harness(app, nodes=1) as cluster:
    ...     handle = export.enqueue()
    ...     cluster.advance("6s")
    ...     handle.result()
    2
    """

    def __init__(self, delay: Duration, reason: str = "", *, hold: Hold | None = None) -> None:
        super().__init__(delay, reason)
        self.hold = None if hold is None else checked_choice(hold, "hold", get_args(Hold))
        # So that a wrong delay is refused where it is written.
        self._millis_from(0)

    def __str__(self) -> str:
        return str(self.args[1])

    def _millis_from(self, now: int) -> int:
        delay = self.args[0]
        by_header = read_retry_after(delay, now) if isinstance(delay, str) else None
        return to_millis(delay, "delay") if by_header is None else by_header


class FailForGood(OnbeatError):
    """Raise this in a handler to fail the run at once, whatever `retries` are left.

    Use it when another attempt cannot help, as in `raise FailForGood("the card has expired")`. The
    message becomes part of the run's reason.
    """
