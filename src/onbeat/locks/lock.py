"""`Lock`, and the record of which locked blocks the running code is inside."""

import asyncio
import inspect
import os
import random
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from onbeat._core.errors import ConfigError, LockHeld, NotLocked, short_repr
from onbeat._core.threads import Offloader
from onbeat._core.time import Clock
from onbeat._runner.function import body_of
from onbeat.locks import guards
from onbeat.locks.lease import Lease, LockConfig
from onbeat.locks.names import NameTemplate, escaped, fixed_name

P = ParamSpec("P")
R = TypeVar("R")

# Seconds between tries, for a lock with `wait`.
_FIRST_PAUSE = 0.01
_MAX_PAUSE = 0.25

# The locked blocks that the running code is inside, outermost first. Tasks and threads that a block
# starts may inherit this. They count as locked, but do not own the lock.
_blocks: ContextVar[tuple["_Block", ...]] = ContextVar("onbeat_locks", default=())


class LeaseSource(Protocol):
    """What a `Lock` needs of the `Locks` that made it."""

    _clock: Clock
    _offloader: Offloader

    def _try(self, name: str, config: LockConfig, holder: threading.Thread) -> Lease | None: ...

    def _refusal(self, name: str, template: str | None) -> LockHeld: ...


@dataclass(eq=False)
class _Block:
    """One entry into a `with` block or a locked function."""

    locks: object
    lease: Lease
    owner: object
    closed: bool = False


class Lock:
    """A named lock with its settings, as `Locks.lock` and `Scheduler.lock` make it.

    It holds nothing until it is used, in one of three ways. If the lock is held elsewhere:

    - a function that it decorates is not called, and returns None;
    - `with` and `async with` raise `LockHeld`;
    - `try_acquire()` returns None.

    A new asyncio task does not re-enter a lock, and finds it held. `create_task` and `gather` make
    one, and so do `asyncio.run` and, on Python 3.11, `asyncio.wait_for`. A forked child holds none
    of its parent's locks.

    The lock is released by `Locks.close()` and at the interpreter's exit, but not if a signal kills
    the process. At exit, a lock whose holder still runs on a daemon thread is kept one more second.
    A release that fails is logged, and does not hide the function's result.

    Below the decorator of a job or task, a lock covers both its runs and direct calls. It may also
    stand above a job's decorator, but not above `@app.task`, where it would hide `enqueue`. Applied
    later, as in `lock(send_report)`, it covers only calls of the function that it returns.

    >>> from onbeat import Locks
    >>> lock = Locks("memory://").lock("report", at_most="5m")
    >>> @lock
    ... def send_report() -> str:
    ...     return "sent"
    >>> with lock.try_acquire():  # This plays another instance.
    ...     print(send_report())
    None
    >>> send_report()
    'sent'

    Each way raises `StoreError` if the store does not answer, and the work then does not run. The
    first two raise `LeaseLost` if the lease is lost before the work can begin, and are re-entrant
    within one thread or asyncio task. A `Lock` may be shared, and used any number of times.

    Attributes:
        name: The name or template, as it was given.
    """

    def __init__(
        self, locks: LeaseSource, name: str, fixed: str | None, config: LockConfig
    ) -> None:
        self._locks = locks
        self.name = name
        # The name as it is stored, or None if it is a template.
        self._fixed = fixed
        self._config = config
        # A block is renewed unless that is switched off, and a bare lease only on request.
        self._block_config = replace(config, keep_alive=config.keep_alive is not False)
        self._entered: list[_Block] = []

    def __repr__(self) -> str:
        return f"<lock {self.name!r}>"

    def try_acquire(self) -> Lease | None:
        """Take the lock and return its lease, or None if it is held, even by this thread.

        The lease lasts for `at_most`. It is renewed only in `with`, or with `keep_alive=True`.

        Raises:
            ConfigError: The name is a template, which only a decorator can fill in.
            StoreError: The store did not answer. The lock may then stay held until `at_most`.
        """
        with suppress(LockHeld):
            return self._acquire(self._fixed_name(), self._config)
        return None

    async def atry_acquire(self) -> Lease | None:
        """The same as `try_acquire`, for a coroutine."""
        with suppress(LockHeld):
            return await self._aacquire(self._fixed_name(), self._config)
        return None

    def __enter__(self) -> Lease:
        self._entered.append(block := self._enter(self._fixed_name()))
        return block.lease

    def __exit__(self, *_: object) -> None:
        _leave(self._pop_block())

    async def __aenter__(self) -> Lease:
        self._entered.append(block := await self._aenter(self._fixed_name()))
        return block.lease

    async def __aexit__(self, *_: object) -> None:
        await _aleave(self._pop_block())

    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]]
    ) -> Callable[P, Coroutine[Any, Any, R | None]]: ...

    @overload
    def __call__(self, function: Callable[P, R]) -> Callable[P, R | None]: ...

    def __call__(self, function: guards.Function) -> guards.Function:
        """Hold the lock during each call. If it is held elsewhere, skip the call: return None."""
        if guards.is_task(function):
            raise ConfigError(
                f"the lock {self.name!r} is above @app.task, where it would hide `enqueue`; "
                f"write @app.task(lock=app.lock({self.name!r}))"
            )
        locked = self._decorate(function)
        guards.lock_declared_jobs(function, self._guard(), self._decorate)
        return locked

    def _fixed_name(self) -> str:
        if self._fixed is None:
            raise ConfigError(
                f"the lock name {short_repr(self.name)} is a template, which only a decorator can "
                f"fill in; use an f-string here, or write {short_repr(escaped(self.name))} "
                "for plain braces"
            )
        return self._fixed

    def _guard(self) -> guards.Guard:
        return guards.Guard(self._locks, self.name, self._config)

    def _decorate(self, function: guards.Function) -> guards.Function:
        """Wrap the function in this lock, without regard to any job that it is declared as."""
        body = body_of(function, f"the lock {self.name!r}")
        template = NameTemplate(self.name, guards.without_locks(function))
        guard = self._guard()

        def locked(*args: Any, **kwargs: Any) -> Any:
            try:
                block = self._enter(template.fill(args, kwargs))
            except LockHeld as held:
                return guard.record_skip(str(held))
            try:
                return _refuse_coroutine(function(*args, **kwargs), function)
            finally:
                _leave(block)

        async def alocked(*args: Any, **kwargs: Any) -> Any:
            try:
                block = await self._aenter(template.fill(args, kwargs))
            except LockHeld as held:
                return guard.record_skip(str(held))
            try:
                return await function(*args, **kwargs)
            finally:
                await _aleave(block)

        wrapper = wraps(function)(alocked if inspect.iscoroutinefunction(body) else locked)
        guards.register(wrapper, guard)
        return wrapper

    def _enter(self, name: str) -> _Block:
        outer = _outer_lease(self._locks, name)
        lease = outer or self._acquire(name, self._block_config)
        if lease.lost:
            if not outer:
                lease._abandon()
            raise lease._lost_error()
        return self._open_block(lease)

    async def _aenter(self, name: str) -> _Block:
        outer = _outer_lease(self._locks, name)
        lease = outer or await self._aacquire(name, self._block_config)
        if lease.lost:
            if not outer:
                await lease._offloader.run(lease._abandon)
            raise lease._lost_error()
        return self._open_block(lease)

    def _open_block(self, lease: Lease) -> _Block:
        block = _Block(self._locks, lease, _current_owner())
        lease._count_blocks(+1)
        lease._enter_block()
        _blocks.set((*_open_blocks(), block))
        return block

    def _pop_block(self) -> _Block:
        """Take the caller's own block, or the latest if a framework leaves on another thread."""
        entered, owner = list(self._entered), _current_owner()
        block = next((each for each in reversed(entered) if each.owner == owner), entered[-1])
        self._entered.remove(block)
        return block

    def _acquire(self, name: str, config: LockConfig) -> Lease:
        pauses = self._pauses()
        while not (lease := self._locks._try(name, config, threading.current_thread())):
            if (pause := next(pauses, None)) is None:
                raise self._locks._refusal(name, self._config.template)
            self._locks._clock.sleep(pause)
        return lease

    async def _aacquire(self, name: str, config: LockConfig) -> Lease:
        locks, pauses = self._locks, self._pauses()
        attempt = partial(locks._try, name, config, threading.current_thread())
        while not (lease := await locks._offloader.run(attempt, _abandon)):
            if (pause := next(pauses, None)) is None:
                raise await locks._offloader.run(
                    lambda: locks._refusal(name, self._config.template)
                )
            await locks._clock.asleep(pause)
        return lease

    def _pauses(self) -> Iterator[float]:
        """The seconds to sleep before each further try, until `wait` has passed from now."""
        give_up_at = self._locks._clock.monotonic() + self._config.wait / 1000

        def pauses() -> Iterator[float]:
            pause = _FIRST_PAUSE
            while (left := give_up_at - self._locks._clock.monotonic()) > 0:
                # Uneven, so that waiters do not keep arriving together.
                yield min(pause * random.uniform(0.5, 1), left)
                pause = min(pause * 2, _MAX_PAUSE)

        return pauses()


def current_lease(name: str | None = None) -> Lease:
    """Return the lease of the locked function or `with` block that the caller is inside.

    >>> from onbeat import Locks, current_lease
    >>> @Locks("memory://").lock("order-{order_id}")
    ... def ship(order_id: int) -> str:
    ...     return current_lease().name
    >>> ship(42)
    'order-42'

    Args:
        name: The lock to look for: the lease's own name, or the text that was given to `lock`.
            The default is the innermost lock.

    Raises:
        AssertionError: The caller is inside no such block. The error is also an `OnbeatError`.
    """
    for block in reversed(_open_blocks()):
        lease = block.lease
        if name is None or name == lease._config.template or lease.name in (name, fixed_name(name)):
            return lease
    needed = "a lock" if name is None else f"the lock {name!r}"
    raise NotLocked(
        f"this code needs {needed}, "
        "but was called outside any function or `with` block that holds it"
    )


def assert_locked(name: str | None = None) -> None:
    """Raise unless the caller is inside a locked function or `with` block whose lease is good.

    Losing a lease does not stop its holder, so call this before a step that needs the lock. It asks
    no store.

    >>> from onbeat import Locks, assert_locked
    >>> with Locks("memory://").lock("report"):
    ...     assert_locked("report")
    >>> assert_locked("report")
    Traceback (most recent call last):
    onbeat._core.errors.NotLocked: this code needs the lock 'report', but was called outside ...

    Args:
        name: The lock to look for, as in `current_lease`. The default is the innermost lock.

    Raises:
        AssertionError: The caller is inside no such block. The error is also an `OnbeatError`.
        LeaseLost: The lock may have passed to another holder.
    """
    lease = current_lease(name)
    if lease.lost:
        raise lease._lost_error()


def _open_blocks() -> tuple[_Block, ...]:
    return tuple(each for each in _blocks.get() if not each.closed and not each.lease._disowned)


def _current_owner() -> object:
    """The process, and the asyncio task or else the thread, that the caller runs in."""
    try:
        task = asyncio.current_task()
    except RuntimeError:
        task = None
    return os.getpid(), task or threading.current_thread()


def _outer_lease(locks: object, name: str) -> Lease | None:
    """The lease on `name` of a block that this very thread or task is inside."""
    for block in _open_blocks():
        same_lock = block.locks is locks and block.lease.name == name
        if same_lock and block.owner == _current_owner():
            return block.lease
    return None


def _close_block(block: _Block) -> bool:
    """Return whether it was the lease's last block. Generators can leave theirs in any order."""
    # Frameworks may leave a block in another context than they entered it in, hence the mark.
    block.closed = True
    _blocks.set(_open_blocks())
    return block.lease._count_blocks(-1) == 0


def _leave(block: _Block) -> None:
    if _close_block(block):
        block.lease._release_quietly()


async def _aleave(block: _Block) -> None:
    if _close_block(block):
        await block.lease._offloader.run(block.lease._release_quietly)


def _abandon(lease: Lease | None) -> None:
    if lease:
        lease._abandon()


def _refuse_coroutine(result: object, function: guards.Function) -> object:
    if inspect.iscoroutine(result):
        result.close()
        raise ConfigError(
            f"{short_repr(function)} returned a coroutine, which would run after its lock was "
            "released; put the lock directly on the `async def`"
        )
    return result
