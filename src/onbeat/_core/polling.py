"""The pauses of a caller that waits for the store, or for something in it."""

import math
from collections.abc import Callable, Iterator
from typing import TypeVar

from onbeat._core.errors import FormatTooNew, StoreError, Unstorable
from onbeat._core.time import Clock, Duration, format_millis, to_millis

T = TypeVar("T")

# In seconds: between looks, and between tries while the store is away.
_FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.25
_FIRST_RETRY = 0.05
_LONGEST_RETRY = 1.0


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


def through_outage(
    call: Callable[[], T], clock: Clock, on_error: Callable[[StoreError], None]
) -> T:
    """Make a store call again until the store answers. `on_error` may raise, to give up."""
    pause = _FIRST_RETRY
    while True:
        try:
            return call()
        except (FormatTooNew, Unstorable):
            raise
        except StoreError as error:
            on_error(error)
        clock.sleep(pause)
        pause = min(pause * 2, _LONGEST_RETRY)
