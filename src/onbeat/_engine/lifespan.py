"""A node's lifespan: the clients and pools that its handlers share, from its start to its end."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from contextvars import Context
from types import MappingProxyType
from typing import Any, TypeAlias

from onbeat._core.errors import Cancelled, ConfigError, short_repr
from onbeat._core.runtime import FrameworkHooks
from onbeat._core.secrets import log_failure
from onbeat._core.threads import BlockingCalls
from onbeat._core.time import Clock
from onbeat._engine.service import log

LifespanFunction: TypeAlias = Callable[
    [], AbstractAsyncContextManager[Any] | AbstractContextManager[Any]
]

# Seconds between looks at whether to give up on opening.
_POLL = 0.1


def checked_lifespan(function: Any) -> LifespanFunction:
    """Read what `@app.lifespan` was given: a generator function, or one made a context manager."""
    body = inspect.unwrap(function) if callable(function) else None
    if not (inspect.isasyncgenfunction(body) or inspect.isgeneratorfunction(body)):
        raise ConfigError(
            f"a lifespan must be a function that yields once, not {short_repr(function)}; "
            "open its resources, yield a dict of them, and then close them"
        )
    try:
        # Any other decorator may supply the arguments.
        is_contextlibs = getattr(function, "__globals__", {}).get("__name__") == "contextlib"
        inspect.signature(function, follow_wrapped=is_contextlibs).bind()
    except TypeError as error:
        raise ConfigError(f"a lifespan is called with no arguments, but is {error}") from None
    if inspect.isasyncgenfunction(function):
        return asynccontextmanager(function)
    return contextmanager(function) if inspect.isgeneratorfunction(function) else function


@asynccontextmanager
async def _opened_resources(
    functions: Sequence[LifespanFunction], framework: FrameworkHooks, clock: Clock
) -> AsyncIterator[Mapping[str, Any]]:
    """Enter the lifespans in order, and give all that they yield. Plain ones get a thread."""
    resources: dict[str, Any] = {}
    async with framework.of_coroutine(), AsyncExitStack() as stack:
        blocking = stack.enter_context(BlockingCalls(framework, clock))
        for function in functions:
            manager = function()
            if not isinstance(manager, AbstractAsyncContextManager):
                manager = blocking.entered(manager)
            resources |= _checked_resources(await _entered(stack, manager), resources)
        yield MappingProxyType(resources)


async def _entered(stack: AsyncExitStack, manager: AbstractAsyncContextManager[Any]) -> Any:
    """Enter a lifespan, whose code after the `yield` runs even if a later one fails to open."""
    yielded = await manager.__aenter__()

    async def leave(kind: Any, error: BaseException | None, trace: Any) -> None:
        # A task group learns from the cancellation that one of its tasks has failed.
        is_cancelled = isinstance(error, asyncio.CancelledError)
        await manager.__aexit__(*((kind, error, trace) if is_cancelled else (None, None, None)))

    stack.push_async_exit(leave)
    return yielded


def _checked_resources(yielded: object, earlier: Mapping[str, Any]) -> Mapping[str, Any]:
    if yielded is None:
        return {}
    if not isinstance(yielded, Mapping):
        raise ConfigError(
            f"a lifespan yielded a {type(yielded).__name__}; "
            'yield a dict, as in {"http": client}, or nothing'
        )
    if repeated := [name for name in yielded if name in earlier]:
        raise ConfigError(f"two lifespans yield the resource {repeated[0]!r}; rename one")
    return yielded


class Lifespan:
    """Keeps the resources open on the handlers' loop, from the node's start to its end.

    One task opens and closes them, since a task group or a cancel scope must end where it began.
    """

    def __init__(
        self,
        functions: Sequence[LifespanFunction],
        framework: FrameworkHooks,
        clock: Clock | None = None,
    ) -> None:
        self._clock = clock or Clock()
        self._functions = functions
        self._framework = framework
        self._opened: Future[Mapping[str, Any]] = Future()
        self._may_close: Future[None] = Future()
        self._task: Future[None] | None = None
        # Why it ended while the node was still running.
        self.failure: BaseException | None = None

    def __bool__(self) -> bool:
        return bool(self._functions)

    def open(
        self,
        loop: asyncio.AbstractEventLoop,
        give_up: Callable[[], bool],
        on_failure: Callable[[], None],
    ) -> Mapping[str, Any]:
        """Wait for the resources. Raise what a lifespan raised, or `Cancelled` on `give_up`."""
        # A fresh context, so that none of the caller's variables stays set for the node's life.
        self._task = Context().run(asyncio.run_coroutine_threadsafe, self._hold(on_failure), loop)
        try:
            while not self._wait_for(self._opened, _POLL):
                if give_up():
                    raise Cancelled("the node was stopped while its lifespan was opening")
        except BaseException:
            self._may_close.set_result(None)
            self._task.cancel()
            raise
        return self._opened.result()

    def close(self, seconds: float) -> None:
        """Have the resources closed, and wait this long for that."""
        if not self._task or self._may_close.done():
            return
        self._may_close.set_result(None)
        if not self._wait_for(self._task, seconds):
            log.warning("the lifespan did not close in time; raise shutdown_grace if it needs more")

    def _wait_for(self, future: Future[Any], seconds: float) -> bool:
        return bool(wait([future], seconds).done)

    async def _hold(self, on_failure: Callable[[], None]) -> None:
        try:
            async with _opened_resources(
                self._functions, self._framework, self._clock
            ) as resources:
                self._opened.set_result(resources)
                await asyncio.shield(asyncio.wrap_future(self._may_close))
        except BaseException as error:
            if not self._opened.done():
                self._opened.set_exception(error)
            elif not self._may_close.done():
                log_failure(log, "stopping, because the lifespan has ended too soon", error)
                self.failure = error
                on_failure()
            else:
                log_failure(log, "the lifespan failed as it closed", error)
