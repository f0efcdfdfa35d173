"""Fake time, and the threads, event loop and clock that follow it.

Code that may block runs in a `SimThread`, which moves only while the driver waits for it. So
exactly one thing runs at any moment, in an order that repeats.
"""

import asyncio
import math
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from selectors import DefaultSelector, SelectorKey
from threading import Event, Lock, Thread, current_thread
from typing import Any, Protocol

from onbeat._core.errors import Cancelled, OnbeatError
from onbeat._core.time import Clock

# More rounds than this at one instant are taken for an endless loop.
MOST_ROUNDS = 100_000
_ROUNDS_TO_UNWIND = 1000
# Real seconds that a handler gets for an answer from a socket or a thread, before time moves on.
_REAL_WAIT = 0.5
# Seconds. With a recurring job there is always a next event, so a wait needs an end.
_LONGEST_SKIP = 366 * 86_400


class SimProcess:
    """What freezes as one: a node, and all that its handlers have started."""

    frozen = False


# The process that the running code belongs to. The test itself has none.
current_process: ContextVar[SimProcess | None] = ContextVar("onbeat_process", default=None)


def whole_millis(seconds: float) -> float:
    """Seconds as milliseconds, rounded up so that no wait ends early, but not for float error."""
    return seconds if seconds == math.inf else math.ceil(round(seconds * 1000, 2))


def never() -> bool:
    """The condition of a wait that only time can end."""
    return False


class SimThread:
    """A real thread that takes turns with the driver, so that only one of the two ever runs."""

    def __init__(self, work: Callable[[], object], name: str, process: SimProcess | None) -> None:
        self.process = process
        # It goes on at this time, or as soon as `ready` is true.
        self.until: float = 0
        self.ready: Callable[[], bool] = never
        self.ended = False
        self.thread = Thread(target=Context().run, args=[self._main, work], name=name, daemon=True)
        self._error: BaseException | None = None
        # Each is released to let that side go on.
        self._its_turn, self._drivers_turn = Lock(), Lock()
        self._its_turn.acquire()
        self._drivers_turn.acquire()

    def is_current(self) -> bool:
        """Whether the caller is this thread."""
        return self.thread is current_thread()

    def resume(self) -> None:
        """From the driver: let the thread run until it pauses or ends, and raise what it raised."""
        if self.thread.ident is None:
            self.thread.start()
        else:
            self._its_turn.release()
        self._drivers_turn.acquire()
        if self.ended:
            self.thread.join()
        if self._error:
            raise self._error

    def pause(self) -> None:
        """From the thread: let the driver go on, until it resumes this one."""
        self._drivers_turn.release()
        self._its_turn.acquire()

    def _main(self, work: Callable[[], object]) -> None:
        current_process.set(self.process)
        try:
            with suppress(Cancelled):
                work()
        except BaseException as error:
            self._error = error
        self.ended = True
        self._drivers_turn.release()


class Guest(Protocol):
    """An event loop that runs in real time, but on which the nodes' code follows a timeline."""

    loop: asyncio.AbstractEventLoop

    def turn(self) -> bool:
        """Let the nodes' code run, or wait for its sockets. False if it only waits for time."""

    def next_event(self) -> float:
        """The `elapsed` of the first of the nodes' timers."""

    def is_current(self) -> bool:
        """Whether the caller runs on the loop."""

    def in_node(self) -> bool:
        """Whether the caller belongs to one of the nodes."""

    def refuse_to_block(self) -> None:
        """Raise `ConfigError` unless the loop can go on while the caller waits for it."""

    async def drive(self, call: Callable[[], Any]) -> Any:
        """From the test: make a call that moves the cluster."""


class Timeline:
    """The fake time, and the threads that wait for it. A driver moves it by setting `elapsed`."""

    thread_class = SimThread

    def __init__(self) -> None:
        # Milliseconds.
        self.elapsed = 0
        self.closed = False
        self.running: SimThread | None = None
        # Each new thread calls these first.
        self.preambles: list[Callable[[], object]] = []
        self.guest: Guest | None = None
        # How often a thread or the guest has moved.
        self.moves = 0
        self._threads: list[SimThread] = []

    def monotonic(self) -> float:
        """The seconds that have elapsed."""
        return self.elapsed / 1000

    def spawn(self, work: Callable[[], object], name: str, process: SimProcess | None) -> None:
        """Add a thread, which starts at the next `run_ready`."""

        def prepared() -> None:
            for preamble in self.preambles:
                preamble()
            work()

        self._threads.append(self.thread_class(prepared, name, process))

    def suspend(self, seconds: float, ready: Callable[[], bool]) -> None:
        """From a `SimThread`: let everything else go on, for this long or until `ready`."""
        thread = self.running
        if not thread or not thread.is_current():
            raise OnbeatError(
                "a thread that a handler started cannot wait for the harness's clock; "
                "wait in the handler itself"
            )
        thread.until, thread.ready = self.elapsed + whole_millis(seconds), ready
        thread.pause()

    def run_ready(self) -> bool:
        """Run the threads until each has ended or waits. True if any moved."""
        for rounds in range(MOST_ROUNDS):
            if not self._run_each():
                return rounds > 0
        raise OnbeatError(
            "a handler keeps waking without letting the clock move; does it loop over sleep(0), "
            "or sleep again after Cancelled?"
        )

    def next_event(self) -> float:
        """The `elapsed` at which the first wait of a thread that is not frozen ends."""
        soonest = self.guest.next_event() if self.guest else math.inf
        for thread in self._threads:
            if thread.until < soonest and self._may_run(thread):
                soonest = thread.until
        return soonest

    def is_frozen(self, process: SimProcess | None) -> bool:
        """Whether the code of this process must stand still. None does after `close`."""
        return process is not None and process.frozen and not self.closed

    def close(self) -> None:
        """Let every thread unwind, frozen or not. One that will not is left waiting for ever."""
        self.closed = True
        # If one is running, the driver was interrupted while it waited for a stuck handler.
        if self.running:
            return
        elapsed = self.elapsed
        for _ in range(_ROUNDS_TO_UNWIND):
            if not self._run_each():
                if (upcoming := self.next_event()) == math.inf:
                    break
                self.elapsed = int(upcoming)
        self.elapsed = elapsed

    def _run_each(self) -> bool:
        moved = False
        for thread in list(self._threads):
            if (thread.until <= self.elapsed or thread.ready()) and self._may_run(thread):
                moved = True
                self.running = thread
                try:
                    thread.resume()
                finally:
                    # Otherwise the driver was interrupted, and the thread is still running.
                    if thread.ended:
                        self._threads.remove(thread)
                        self.running = None
                self.running = None
        if self.guest and not moved:
            moved = self.guest.turn()
        self.moves += moved
        return moved

    def _may_run(self, thread: SimThread) -> bool:
        return not self.is_frozen(thread.process)


class _Selector(DefaultSelector):
    """Calls `idle` where the loop would block, and then only polls its sockets."""

    def __init__(self, idle: Callable[[float | None], None]) -> None:
        super().__init__()
        self._idle = idle

    def select(self, timeout: float | None = None) -> list[tuple[SelectorKey, int]]:
        self._idle(timeout)
        return super().select(0)

    def wait_for_socket(self, seconds: float) -> bool:
        """Wait in real time, and return whether a socket is ready."""
        return bool(super().select(seconds))


class SteppedLoop(asyncio.SelectorEventLoop):
    """An event loop on a timeline. Nodes share it, because they share the application's globals."""

    def __init__(self, timeline: Timeline, has_handlers: Callable[[], bool]) -> None:
        """`has_handlers` says whether a coroutine handler is running, and may await a socket."""
        self._timeline = timeline
        self._has_handlers = has_handlers
        self._sockets = _Selector(self._idle)
        self._woken = False
        # What the driver waits for, which may need a socket though no handler is running.
        self.awaited: Future[Any] | None = None
        # How many calls of `run_in_executor` have not ended.
        self._offloaded = 0
        # The callbacks of frozen nodes.
        self._frozen_callbacks: list[tuple[Callable[[], object], Context]] = []
        super().__init__(self._sockets)
        # Months into a test, a float cannot hold the default nanosecond, and timers would not fire.
        self._clock_resolution = 1e-4
        timeline.spawn(self._serve, "onbeat-loop", None)

    def time(self) -> float:
        return self._timeline.monotonic()

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        self._woken = True
        context = copy_context() if context is None else context
        return super().call_soon(
            self._call_unless_frozen, lambda: callback(*args), context, context=context
        )

    def call_soon_threadsafe(  # type: ignore[override]
        self, callback: Any, *args: Any, context: Any = None
    ) -> asyncio.Handle:
        handle = super().call_soon_threadsafe(callback, *args, context=context)
        self._woken = True
        return handle

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> "asyncio.Future[Any]":  # type: ignore[override]
        future = self.create_future()

        def resolve(setter: Callable[[Any], None], value: object) -> None:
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
                self.call_soon_threadsafe(resolve, *outcome)

        self._offloaded += 1
        self._timeline.spawn(work, "onbeat-offloaded", current_process.get())
        return future

    def _serve(self) -> None:
        # Leaving the runner cancels what handlers have left behind, and closes the loop.
        with asyncio.Runner(loop_factory=lambda: self):
            while True:
                with suppress(SystemExit, KeyboardInterrupt):
                    return self.run_forever()

    def _call_unless_frozen(self, callback: Callable[[], object], context: Context) -> None:
        if self._timeline.is_frozen(current_process.get()):
            self._frozen_callbacks.append((callback, context))
        else:
            callback()

    def _idle(self, timeout: float | None) -> None:
        self._woken = False
        if timeout != 0 and not self._sockets.wait_for_socket(self._real_wait(timeout)):
            seconds = math.inf if timeout is None else timeout
            self._timeline.suspend(seconds, lambda: self._woken or self._any_thawed())
        if self._any_thawed():
            held, self._frozen_callbacks = self._frozen_callbacks, []
            for callback, context in held:
                self.call_soon(callback, context=context)

    def _any_thawed(self) -> bool:
        return any(
            not self._timeline.is_frozen(context.get(current_process))
            for _, context in self._frozen_callbacks
        )

    def _real_wait(self, timeout: float | None) -> float:
        """For how many real seconds to wait for something that is not on the timeline."""
        # The loop has one socket of its own. With no timer, only a thread could wake a handler.
        may_await_outside = len(self._sockets.get_map()) > 1 or timeout is None
        if not may_await_outside or self._offloaded:
            return 0
        if self.awaited and not self.awaited.done():
            return _REAL_WAIT
        return _REAL_WAIT if not self._timeline.closed and self._has_handlers() else 0


class TimelineDriver(Protocol):
    """What a clock or a node needs from the `Simulation` that it is part of."""

    # The wall time at which the timeline starts, in milliseconds.
    epoch: int
    timeline: Timeline
    loop: SteppedLoop

    def handlers_guest(self) -> Guest | None:
        """The test's loop, if coroutines are now to start there and not on `loop`."""

    def run_for(self, millis: float, done: Callable[[], bool]) -> None:
        """Move the timeline on by so much, or until `done`."""


class FakeClock(Clock):
    """The clock that nodes, locks and handles get in a simulation.

    A handler that waits on it is suspended. When the test itself waits, the cluster moves on.
    """

    is_real = False

    def __init__(self, driver: TimelineDriver, skew: int = 0) -> None:
        self._driver = driver
        self._timeline = driver.timeline
        self.monotonic = driver.timeline.monotonic
        self.skew = skew

    def wall(self) -> int:
        return self._driver.epoch + self._timeline.elapsed + self.skew

    def wait(self, event: Event, seconds: float) -> None:
        self._wait_until(seconds, event.is_set)

    def sleep(self, seconds: float) -> None:
        self._wait_until(seconds, never)

    async def asleep(self, seconds: float) -> None:
        guest = self._current_guest()
        if asyncio.get_running_loop() is self._driver.loop or (guest and guest.in_node()):
            await asyncio.sleep(seconds)
        elif guest:
            await guest.drive(lambda: self.sleep(seconds))
        else:
            self.sleep(seconds)

    async def offload(self, call: Callable[[], object]) -> None:
        if (guest := self._current_guest()) and not guest.in_node():
            await guest.drive(call)
        else:
            await super().offload(call)

    def skip_until(self, done: Callable[[], bool], seconds: float) -> None:
        if not done():
            self._wait_until(_LONGEST_SKIP if seconds == math.inf else seconds, done)
        if seconds == math.inf and not done():
            raise TimeoutError(
                "the run did not end within a year of the harness's time; is its task paused, "
                "or is there no running node that declares it?"
            )

    def spawn(self, work: Callable[[], object], name: str) -> None:
        self._timeline.spawn(work, name, current_process.get())

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        task: Future[Any] | asyncio.Task[Any]
        if guest := self._driver.handlers_guest():
            task = asyncio.run_coroutine_threadsafe(coroutine, guest.loop)
        else:
            task = self._driver.loop.create_task(coroutine)
        self._timeline.suspend(math.inf, task.done)
        return task.result()

    def _current_guest(self) -> Guest | None:
        guest = self._timeline.guest
        return guest if guest and guest.is_current() else None

    def _wait_until(self, seconds: float, done: Callable[[], bool]) -> None:
        timeline = self._timeline
        if not timeline.running:
            self._driver.run_for(whole_millis(seconds), done)
            return
        timeline.suspend(seconds, lambda: timeline.closed or done())
        if timeline.closed:
            raise Cancelled("the test is over")
