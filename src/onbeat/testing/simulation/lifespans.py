"""A node's lifespans in a harness, on whichever loop its handlers use."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NoReturn

from onbeat._app.scheduler import Scheduler
from onbeat._core.errors import OnbeatError
from onbeat._core.runtime import NO_FRAMEWORK
from onbeat._core.time import Clock
from onbeat._engine.lifespan import Lifespan
from onbeat.testing.simulation.timeline import FakeClock, TimelineDriver

# Seconds for opening, and for closing. They are real ones on the test's own loop.
_LONGEST_WAIT = 120


class NodeLifespan(Lifespan):
    """A `Lifespan` whose waits move the timeline, unless it is on the test's own loop."""

    def __init__(
        self, driver: TimelineDriver, app: Scheduler, on_failure: Callable[[], None]
    ) -> None:
        """`on_failure` is called if the lifespan ends before it is told to."""
        self._driver = driver
        self._guest = driver.handlers_guest()
        self._on_failure = on_failure
        clock = Clock() if self._guest else FakeClock(driver)
        super().__init__(list(app._lifespans), NO_FRAMEWORK, clock)

    def begin(self) -> Mapping[str, Any]:
        """Wait for the resources, or raise what a lifespan raised."""
        if self._guest:
            self._guest.refuse_to_block()

        def give_up() -> NoReturn:
            raise OnbeatError(f"a lifespan did not reach its yield within {_LONGEST_WAIT} s")

        loop = self._guest.loop if self._guest else self._driver.loop
        return self.open(loop, give_up, self._on_failure)

    def end(self) -> None:
        """Have the resources closed, and wait for that."""
        if self._guest and not self._may_close.done():
            self._guest.refuse_to_block()
        self.close(_LONGEST_WAIT)

    def _wait_for(self, future: Future[Any], seconds: float) -> bool:
        """Each wait is the longest, since nothing here would ask to give up sooner."""
        if self._guest:
            return super()._wait_for(future, _LONGEST_WAIT)
        driver = self._driver
        driver.loop.awaited = future
        for _ in range(_LONGEST_WAIT):
            # Woken, the loop gives its sockets some real time again.
            driver.loop.call_soon_threadsafe(lambda: None)
            if driver.timeline.closed:
                driver.timeline.close()
            else:
                driver.run_for(1000, future.done)
            if future.done() or driver.timeline.running:
                break
        driver.loop.awaited = None
        return future.done()
