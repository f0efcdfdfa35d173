"""The node's own clocks, behind an interface so that tests can step them."""

import time
from collections.abc import Callable
from threading import Event


class Clock:
    """The real clocks of this process."""

    monotonic: Callable[[], float] = staticmethod(time.monotonic)

    def wall(self) -> int:
        """Epoch milliseconds. Nothing is scheduled by it; it only shows the node's skew."""
        return round(time.time() * 1000)

    def wait(self, event: Event, seconds: float) -> None:
        event.wait(seconds)
