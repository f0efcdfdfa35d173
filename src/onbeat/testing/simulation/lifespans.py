"""A node's lifespans in a harness, on whichever loop its handlers use."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextvars import Context
from typing import Any

from onbeat._app.scheduler import Scheduler
from onbeat._core.errors import OnbeatError
from onbeat._core.runtime import NO_FRAMEWORK
from onbeat._core.time import Clock
from onbeat._engine.lifespan import opened_resources
from onbeat._engine.service import log
from onbeat.testing.simulation.timeline import FakeClock, TimelineDriver

# Seconds for opening, and for closing. They are real ones on the test's own loop.
_LONGEST_WAIT = 120


class NodeLifespan:
    """Keeps one node's resources open, in a task of their own."""

    def __init__(
        self, driver: TimelineDriver, app: Scheduler, on_failure: Callable[[], None]
    ) -> None:
        """`on_failure` is called if the lifespan ends before it is told to."""
        self._driver = driver
        self._guest = driver.handlers_guest()
        self._functions = list(app._lifespans)
        self._on_failure = on_failure
        self._opened: Future[Mapping[str, Any]] = Future()
        self._may_close: Future[None] = Future()
        self._closed: Future[None] = Future()

    def open(self) -> Mapping[str, Any]:
        """Wait for the resources, or raise what a lifespan raised."""
        if self._guest:
            self._guest.refuse_to_block()
        loop = self._guest.loop if self._guest else self._driver.loop
        self._task = Context().run(asyncio.run_coroutine_threadsafe, self._hold(), loop)
        if not self._wait_for(self._opened):
            self._may_close.set_result(None)
            self._task.cancel()
            raise OnbeatError(f"a lifespan did not reach its yield within {_LONGEST_WAIT} s")
        return self._opened.result()

    def close(self) -> None:
        """Have the resources closed, and wait for that."""
        if self._may_close.done():
            return
        if self._guest:
            self._guest.refuse_to_block()
        self._may_close.set_result(None)
        if not self._wait_for(self._closed):
            log.warning("a lifespan did not close within %d s", _LONGEST_WAIT)

    def _wait_for(self, future: Future[Any]) -> bool:
        if self._guest:
            return bool(wait([future], _LONGEST_WAIT).done)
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

    async def _hold(self) -> None:
        clock = Clock() if self._guest else FakeClock(self._driver)
        try:
            async with opened_resources(self._functions, NO_FRAMEWORK, clock) as resources:
                self._opened.set_result(resources)
                await asyncio.shield(asyncio.wrap_future(self._may_close))
        except BaseException as error:
            if not self._opened.done():
                self._opened.set_exception(error)
            elif not self._may_close.done():
                log.error("stopping, because the lifespan has ended too soon", exc_info=error)
                self._on_failure()
            else:
                log.error("the lifespan failed as it closed", exc_info=error)
        finally:
            self._closed.set_result(None)
