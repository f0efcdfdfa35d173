"""An event loop on a timeline. Nodes share it, because they share the application's globals."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from selectors import DefaultSelector, SelectorKey
from typing import Any

from onbeat.testing.simulation.timeline import Timeline, owner

# Real seconds that a handler gets for an answer from a socket or a thread, before time moves on.
_PATIENCE = 0.5

_Events = list[tuple[SelectorKey, int]]


class _Selector(DefaultSelector):
    def __init__(self, idle: Callable[[float | None], None]) -> None:
        super().__init__()
        self._idle = idle

    def select(self, timeout: float | None = None) -> _Events:
        self._idle(timeout)
        return super().select(0)

    def hears(self, seconds: float) -> bool:
        return bool(super().select(seconds))


class SteppedLoop(asyncio.SelectorEventLoop):
    def __init__(self, timeline: Timeline, has_handlers: Callable[[], bool]) -> None:
        self._timeline = timeline
        self._has_handlers = has_handlers
        self._sockets = _Selector(self._idle)
        self._woken = False
        self._offloaded = 0
        # The callbacks of frozen nodes.
        self._held: list[tuple[Callable[[], object], Context]] = []
        super().__init__(self._sockets)
        # Months into a test, a float cannot hold the default nanosecond, and timers would not fire.
        self._clock_resolution = 1e-4
        timeline.spawn(self._serve, "onbeat-loop", None)

    def time(self) -> float:
        return self._timeline.monotonic()

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        self._woken = True
        context = copy_context() if context is None else context
        return super().call_soon(self._gate, lambda: callback(*args), context, context=context)

    def call_soon_threadsafe(  # type: ignore[override]
        self, callback: Any, *args: Any, context: Any = None
    ) -> asyncio.Handle:
        handle = super().call_soon_threadsafe(callback, *args, context=context)
        self._woken = True
        return handle

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> "asyncio.Future[Any]":  # type: ignore[override]
        future = self.create_future()

        def settle(setter: Callable[[Any], None], value: object) -> None:
            self._offloaded -= 1
            if not future.done():
                setter(value)

        def work() -> None:
            outcome: tuple[Callable[[Any], None], object]
            try:
                outcome = future.set_result, func(*args)
            except BaseException as error:
                outcome = future.set_exception, error
            with suppress(RuntimeError):  # The loop has closed.
                self.call_soon_threadsafe(settle, *outcome)

        self._offloaded += 1
        self._timeline.spawn(work, "onbeat-offloaded", owner.get())
        return future

    def _serve(self) -> None:
        # Leaving the runner cancels what handlers have left behind, and closes the loop.
        with asyncio.Runner(loop_factory=lambda: self):
            while True:
                with suppress(SystemExit, KeyboardInterrupt):
                    return self.run_forever()

    def _gate(self, callback: Callable[[], object], context: Context) -> None:
        if self._timeline.is_frozen(owner.get()):
            self._held.append((callback, context))
        else:
            callback()

    def _idle(self, timeout: float | None) -> None:
        self._woken = False
        if timeout != 0 and not self._sockets.hears(self._patience(timeout)):
            seconds = math.inf if timeout is None else timeout
            self._timeline.suspend(seconds, lambda: self._woken or self._any_thawed())
        if self._any_thawed():
            held, self._held = self._held, []
            for callback, context in held:
                self.call_soon(callback, context=context)

    def _any_thawed(self) -> bool:
        return any(not self._timeline.is_frozen(context.get(owner)) for _, context in self._held)

    def _patience(self, timeout: float | None) -> float:
        # The loop has one socket of its own. With no timer, only a thread could wake a handler.
        outside = len(self._sockets.get_map()) > 1 or timeout is None
        awaited = outside and not self._offloaded and not self._timeline.closed
        return _PATIENCE if awaited and self._has_handlers() else 0
