"""The test's own event loop, as the home of a harness's coroutine handlers.

The loop keeps running, in real time, while a thread moves the cluster. Only code that belongs to a
node sees fake time, for which a few of the loop's methods are replaced until the harness ends.

No loop tells whether a task waits for a socket. So every wait counts as one for the outside world,
and holds the clock still, unless it is known to be for a timer, a task or the application's own
event, lock or queue.
"""

import asyncio
import math
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from heapq import heappop, heappush
from itertools import count, islice
from pathlib import PurePath
from threading import Event, Lock
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from onbeat._core.errors import Cancelled, ConfigError, OnbeatError
from onbeat._engine.service import log
from onbeat.testing.simulation.timeline import SimProcess, Timeline, current_process, whole_millis

T = TypeVar("T")
# A stack, as its files and lines.
_Place = tuple[tuple[str, int], ...]

# Real seconds of silence after which a handler's wait is taken to be one that will not end.
PATIENCE = 10.0
# The most rounds of the loop in one turn.
_ROUNDS = 10
_DEEPEST_STACK = 12


class _Timer(NamedTuple):
    at: float
    order: int
    handle: asyncio.TimerHandle
    call: Callable[[], object]
    context: Context


class _Origin(NamedTuple):
    """Where some work on the loop comes from."""

    process: SimProcess | None
    # The handler's own task, which started this work or is it.
    root: "asyncio.Future[Any]"
    # Where a future for the outside world was made, or a library made a task. Otherwise None.
    place: _Place | None = None


class BorrowedLoop:
    """Makes a running loop a `Guest` of a timeline. Make it on that loop."""

    def __init__(self, timeline: Timeline, is_node: Callable[[SimProcess], bool]) -> None:
        self.loop = loop = asyncio.get_running_loop()
        # Whether a thread is moving the cluster for a coroutine of the test.
        self.is_driven = False
        self._timeline = timeline
        self._is_node = is_node
        self._zero = loop.time() - timeline.monotonic()
        self._driver = ThreadPoolExecutor(1, "onbeat-harness")
        self._is_cancelled = Event()
        self._is_released = False
        # Set whenever a node's callback is scheduled.
        self._woken = Event()
        self._timers: list[_Timer] = []
        self._timers_lock = Lock()
        self._order = count()
        self._frozen_callbacks: list[tuple[Callable[[], object], Context]] = []
        self._tasks: dict[asyncio.Future[Any], _Origin] = {}
        self._futures: WeakKeyDictionary[asyncio.Future[Any], _Origin] = WeakKeyDictionary()
        # Each wait for the outside world, as its handler and its place; and those given up on.
        self._waits: set[tuple[object, object]] = set()
        self._endless_waits: set[tuple[object, object]] = set()

        replacements: dict[str, Callable[..., Any]] = {
            "time": self._time,
            "call_soon": partial(self._call_soon, "call_soon"),
            "call_soon_threadsafe": partial(self._call_soon, "call_soon_threadsafe"),
            "call_at": self._call_at,
            "call_later": self._call_later,
            "create_future": self._create_future,
            "create_task": self._create_task,
            "run_in_executor": self._run_in_executor,
        }
        self._real: dict[str, Any] = {name: getattr(loop, name) for name in replacements}
        self._replaced = {name: vars(loop)[name] for name in replacements if name in vars(loop)}
        vars(loop).update(replacements)

    def is_current(self) -> bool:
        """Whether the caller runs on the loop."""
        return asyncio._get_running_loop() is self.loop

    def in_node(self, context: Context | None = None) -> bool:
        """Whether this context, or else the caller's, belongs to one of the nodes."""
        process = current_process.get() if context is None else context.get(current_process)
        return process is not None and not self._is_released and self._is_node(process)

    async def drive(self, call: Callable[[], T]) -> T:
        """From the test: make a call that moves the cluster, after any that are under way."""
        if self.in_node():
            raise OnbeatError("a handler cannot move the clock; use asyncio.sleep()")
        is_cancelled = Event()

        def work() -> T:
            self._is_cancelled, self.is_driven = is_cancelled, True
            try:
                return call()
            finally:
                self._is_cancelled, self.is_driven = Event(), False

        outcome = asyncio.wrap_future(self._driver.submit(copy_context().run, work))
        try:
            await asyncio.wait([outcome])
        except asyncio.CancelledError:
            is_cancelled.set()
            self._woken.set()
            with suppress(Exception, Cancelled):
                await outcome
            raise
        return outcome.result()

    def refuse_to_block(self) -> None:
        """Raise `ConfigError` unless the loop can go on while the caller waits for it."""
        if self.is_current() or not self.loop.is_running():
            raise ConfigError(
                "this call would block the event loop that the handlers run on; await its async "
                "form, such as cluster.aadvance(), cluster.aadd_node() or handle.aresult()"
            )

    def wake(self) -> None:
        """Have the loop take a turn."""
        self._woken.set()

    def turn(self) -> bool:
        if self._is_cancelled.is_set():
            raise Cancelled("the test no longer waits for the cluster")
        if self.loop.is_closed():
            return False
        if not (self._woken.is_set() or self._has_due_callbacks()):
            if not self._waits:
                return False
            self.refuse_to_block()
            if not self._woken.wait(PATIENCE):
                log.warning(
                    "a handler has had no answer for %g s, so the fake clock moves on; "
                    "does it wait for a transaction that the test has left open?",
                    PATIENCE,
                )
                self._endless_waits |= self._waits
        self.refuse_to_block()
        Context().run(asyncio.run_coroutine_threadsafe, self._settle(), self.loop).result()
        return True

    def next_event(self) -> float:
        with self._timers_lock:
            while self._timers and self._timers[0].handle.cancelled():
                heappop(self._timers)
            return self._timers[0].at if self._timers and not self.loop.is_closed() else math.inf

    def release(self) -> None:
        """Restore the loop. What is left of the nodes' timers goes on in real time."""
        self._is_released = True
        self._driver.shutdown()
        for name in self._real:
            vars(self.loop).pop(name, None)
        vars(self.loop).update(self._replaced)
        if self.loop.is_closed():
            return
        for callback, context in self._frozen_callbacks:
            self.loop.call_soon(callback, context=context)
        for timer in self._timers:
            if not timer.handle.cancelled():
                delay = (timer.at - self._timeline.elapsed) / 1000
                self.loop.call_later(delay, timer.call, context=timer.context)

    def _has_due_callbacks(self) -> bool:
        return self.next_event() <= self._timeline.elapsed or any(
            not self._timeline.is_frozen(context.get(current_process))
            for _, context in self._frozen_callbacks
        )

    async def _settle(self) -> None:
        """Let the nodes' callbacks run until none is left, and see what the handlers wait for."""
        due, self._frozen_callbacks = self._frozen_callbacks, []
        while self.next_event() <= self._timeline.elapsed:
            with self._timers_lock:
                timer = heappop(self._timers)
            due.append((timer.call, timer.context))
        for callback, context in due:
            self.loop.call_soon(callback, context=context)
        for _ in range(_ROUNDS):
            self._woken.clear()
            # Twice, since a wake-up may pass through a callback of the test's.
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            if not self._woken.is_set():
                waits = self._outside_waits()
                self._endless_waits &= waits
                self._waits = waits - self._endless_waits
                return

    def _outside_waits(self) -> set[tuple[object, object]]:
        self._tasks = {task: origin for task, origin in self._tasks.items() if not task.done()}
        for task, origin in self._tasks.items():
            awaited = getattr(task, "_fut_waiter", None)
            # That of `gather` has children.
            self._note_unknown(getattr(awaited, "_children", [awaited]), origin)
        origins = (
            origin
            for future, origin in self._futures.items()
            if origin.place is not None and not future.done() and future._callbacks
        )
        return {
            (each.root, each.place)
            for each in origins
            if not (each.root.done() or self._timeline.is_frozen(each.process))
        }

    def _time(self) -> float:
        if self.in_node():
            return self._zero + self._timeline.monotonic()
        return float(self._real["time"]())

    def _call_soon(self, name: str, callback: Any, *args: Any, context: Any = None) -> Any:
        if not self.in_node(context):
            return self._real[name](callback, *args, context=context)
        context = copy_context() if context is None else context
        call = partial(callback, *args)
        handle = self._real[name](self._call_unless_frozen, call, context, context=context)
        self._woken.set()
        return handle

    def _call_unless_frozen(self, callback: Callable[[], object], context: Context) -> None:
        if self._timeline.is_frozen(current_process.get()):
            self._frozen_callbacks.append((callback, context))
        else:
            callback()

    def _call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:
        if not self.in_node():
            return self._real["call_later"](delay, callback, *args, context=context)
        return self._call_at(self._time() + delay, callback, *args, context=context)

    def _call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:
        if not self.in_node():
            return self._real["call_at"](when, callback, *args, context=context)
        context = copy_context() if context is None else context
        handle = _TimerHandle(when, callback, args, self.loop, context)

        def call() -> None:
            if not handle.cancelled():
                callback(*args)

        timer = _Timer(whole_millis(when - self._zero), next(self._order), handle, call, context)
        with self._timers_lock:
            heappush(self._timers, timer)
        return handle

    def _create_task(self, coroutine: Any, **options: Any) -> Any:
        task = self._real["create_task"](coroutine, **options)
        if self.in_node():
            origin = self._current_origin() or _Origin(current_process.get(), task)
            self._tasks[task] = origin._replace(
                place=_library_place(sys._getframe(1), origin.place)
            )
        return task

    def _create_future(self) -> Any:
        future = self._real["create_future"]()
        if self.in_node() and (origin := self._current_origin()):
            maker = sys._getframe(1)
            if maker.f_globals.get("__name__") == "asyncio.tasks":
                # What `wait`, `wait_for` or `shield` was given.
                for given in maker.f_locals.values():
                    self._note_unknown(given if isinstance(given, set) else [given], origin)
            self._futures[future] = origin._replace(place=_outside_place(maker, origin.place))
        return future

    def _note_unknown(self, awaited: Iterable[Any], origin: _Origin) -> None:
        """Count the futures that were made without the loop's help, as anyio's threads' are."""
        for each in awaited:
            if type(each) is asyncio.Future and each not in self._futures:
                self._futures[each] = origin._replace(place=())

    def _current_origin(self) -> _Origin | None:
        task = asyncio.current_task(self.loop)
        return self._tasks.get(task) if task else None

    def _run_in_executor(self, executor: Any, function: Any, *args: Any) -> Any:
        if not self.in_node():
            return self._real["run_in_executor"](executor, function, *args)
        future = self._real["create_future"]()
        if origin := self._current_origin():
            self._futures[future] = origin._replace(place=None)

        def resolve(setter: Callable[[Any], None], value: object) -> None:
            if not future.done():
                setter(value)

        def work() -> None:
            try:
                outcome = future.set_result, function(*args)
            except BaseException as error:
                outcome = future.set_exception, error
            with suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(resolve, *outcome)

        self._timeline.spawn(work, "onbeat-offloaded", current_process.get())
        return future


class _TimerHandle(asyncio.TimerHandle):
    """The handle of a timer that the loop itself does not know of."""

    def cancel(self) -> None:
        asyncio.Handle.cancel(self)


def _outside_place(maker: FrameType, of_task: _Place | None) -> _Place | None:
    """The stack that is making a future, or None if the future is not for the outside world."""
    module = maker.f_globals.get("__name__")
    if module in ("asyncio.tasks", "asyncio.taskgroups") or _anyio_class(maker) == "TaskGroup":
        return None
    # Libraries also use these to wait for their sockets.
    if module in ("asyncio.locks", "asyncio.queues"):
        return _library_place(maker, of_task)
    return _place_of(maker)


def _library_place(frame: FrameType, of_task: _Place | None) -> _Place | None:
    """The stack, if asyncio's caller is a library. Without a caller, the task's maker counts."""
    while frame.f_back and (
        str(frame.f_globals.get("__name__")).startswith("asyncio.")
        or _anyio_class(frame) in ("Event", "TaskGroup")
    ):
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    if module == __name__:
        return of_task
    folders = PurePath(frame.f_code.co_filename).parts
    is_library = "site-packages" in folders or "dist-packages" in folders
    return _place_of(frame) if is_library and not module.startswith("onbeat.") else None


def _anyio_class(frame: FrameType) -> str | None:
    is_anyio = str(frame.f_globals.get("__name__")).startswith("anyio.")
    return frame.f_code.co_qualname.partition(".")[0] if is_anyio else None


def _place_of(frame: FrameType) -> _Place:
    stack = islice(walk_stack(frame), _DEEPEST_STACK)
    return tuple((each.f_code.co_filename, line) for each, line in stack)
