"""The node's own clocks, behind an interface so that tests can step them."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from threading import Event, Thread
from typing import Any


class Clock:
    """The real clocks of this process, and the ways of waiting on them."""

    monotonic: Callable[[], float] = staticmethod(time.monotonic)

    def wall(self) -> int:
        """Epoch milliseconds. Nothing is scheduled by it; it only shows the node's skew."""
        return round(time.time() * 1000)

    def wait(self, event: Event, seconds: float) -> None:
        event.wait(seconds)

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def asleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def skip_until(self, done: Callable[[], bool], seconds: float) -> None:
        """Spare a caller its polling, by moving on for up to `seconds`. Real time cannot."""

    def spawn(self, work: Callable[[], object], name: str) -> None:
        """Start a thread that may wait on this clock."""
        Thread(target=work, name=name, daemon=True).start()

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Run it to its end, on a loop whose timers follow this clock."""
        return asyncio.run(coroutine)
