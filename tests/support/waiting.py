"""Waiting for a condition, in place of sleeping for a guessed time."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

POLL_SECONDS = 0.02


def wait_for(
    condition: Callable[[], T | None], what: str, timeout: float = 30, every: float = POLL_SECONDS
) -> T:
    """Poll `condition` and return its first truthy value, or fail naming `what`."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() >= deadline:
            raise AssertionError(f"Waited {timeout:g} s for {what}; the last value was {value!r}")
        time.sleep(every)
    return value
