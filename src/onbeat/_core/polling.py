"""The pauses of a caller that waits for something in the store."""

import math
from collections.abc import Iterator

from onbeat._core.time import Clock, Duration, format_millis, to_millis

# In seconds.
_FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.25


def seconds_in(timeout: Duration | None) -> float:
    return math.inf if timeout is None else to_millis(timeout, "timeout") / 1000


def pauses_until(timeout: Duration | None, clock: Clock, subject: str) -> Iterator[float]:
    """The seconds to sleep before each further look. It raises `TimeoutError` at its end."""
    seconds = seconds_in(timeout)
    give_up_at = clock.monotonic() + seconds

    def pauses() -> Iterator[float]:
        pause = _FIRST_PAUSE
        while (left := give_up_at - clock.monotonic()) > 0:
            yield min(pause, left)
            pause = min(pause * 1.5, _LONGEST_PAUSE)
        raise TimeoutError(f"{subject} did not end within {format_millis(round(seconds * 1000))}")

    return pauses()
