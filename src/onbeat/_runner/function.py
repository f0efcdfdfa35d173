"""`Handler`, which the engine calls for each run, and how a Python function becomes one."""

import asyncio
import inspect
import signal
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextlib import AsyncContextDecorator, ContextDecorator
from contextvars import ContextVar
from functools import partial, wraps
from types import AsyncGeneratorType, GeneratorType
from typing import Any, NamedTuple, TypeAlias

from onbeat._core.actions import Action
from onbeat._core.definitions import Hook
from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.forks import is_isolated
from onbeat._core.placement import StrategyFunction
from onbeat._core.signatures import signature_of
from onbeat._core.verdicts import FailForGood
from onbeat._policy.queues import PoolName
from onbeat._runner.arguments import Codec
from onbeat._runner.context import attempt_of, call_with_thread_hooks, current_run, run_coroutine
from onbeat._runner.retry_rules import RetryRules

LoopRunner: TypeAlias = Callable[[Coroutine[Any, Any, Any]], Any]

# How a worker thread has a coroutine run on the loop of the node's coroutine handlers.
loop_runner: ContextVar[LoopRunner | None] = ContextVar("onbeat_loop_runner", default=None)


class Handler(NamedTuple):
    """The code that a node runs for a job or task, and what the engine must know to run it."""

    call: Callable[..., Any]
    pool: PoolName
    # Only a task has one: a scheduled job takes no arguments and keeps no result.
    codec: Codec | None = None
    # `before_window` and `after_window`, which run in the job's pool.
    hooks: Mapping[Hook, Callable[[], Any]] | None = None
    # The application's own function for placing shards.
    strategy: StrategyFunction | None = None
    # What the application declared, if that is not `call` itself.
    function: Callable[..., Any] | None = None
    # What `call` performs, for a command or HTTP job.
    action: Action | None = None
    # Seconds that it may need once told to stop, which a node that shuts down allows it.
    time_to_stop: float = 0
    retry_rules: RetryRules = RetryRules()
    # From a call's `args` and `kwargs` to its partition, for a task that has a template.
    partition_of: Callable[[tuple[Any, ...], dict[str, Any]], str] | None = None

    def invoke(self, payload: str | None) -> Any:
        """Call it with the arguments in a run's payload. A coroutine is returned, not awaited."""
        if not self.codec:
            if payload is not None:
                raise FailForGood("it was enqueued as a task, but is now a scheduled job")
            return self.call()
        args, kwargs = self.codec.decode(payload or "{}")
        return self.call(*args, **kwargs)


def body_of(function: Callable[..., Any], subject: str) -> Callable[..., Any]:
    """The code that calling `function` runs. It raises `ConfigError` for one that would do nothing.

    `subject` says in errors what the function is for, such as "job 'report'".
    """
    if not callable(function):
        raise ConfigError(f"{subject} needs a function, not {short_repr(function)}")
    body = function
    while isinstance(body, partial):
        body = body.func
    # A task, or a compiled function, may say what it is without being a Python function.
    if not (inspect.isroutine(body) or inspect.iscoroutinefunction(body)):
        body = type(body).__call__
    if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
        raise ConfigError(
            f"{subject} got a generator, whose body a call does not run; remove `yield`"
        )
    return body


def pool_of(body: Callable[..., Any]) -> PoolName:
    """The pool that runs a function, given its `body_of`."""
    return "coroutines" if inspect.iscoroutinefunction(body) else "threads"


def function_handler(function: Callable[..., Any], job: str) -> Handler:
    """The handler of a scheduled job's function.

    It raises `ConfigError` for one that would fail, or silently do nothing, at every window.
    """
    body = body_of(function, f"job {job!r}")
    try:
        # A decorator may supply the wrapped function's arguments.
        signature_of(function, follow_wrapped=False).bind()
    except TypeError as error:
        raise ConfigError(
            f"job {job!r} is called with no arguments, but is {error}; "
            "give it a default, and use current_run() for the run's details"
        ) from None
    except ValueError:
        pass  # Some built-in functions have no signature.
    return Handler(function, pool_of(body))


def with_hooks(handler: Handler, hooks: Mapping[Hook, Callable[[], Any]], job: str) -> Handler:
    """Add the `before_window` and `after_window` functions, adapted to the handler's pool."""
    calls = {}
    for hook, function in hooks.items():
        pool = function_handler(function, f"{job}'s {hook}_window").pool
        blocks_the_loop = pool == "threads" and handler.pool == "coroutines"
        off_the_loop = partial(asyncio.to_thread, call_with_thread_hooks, function)
        call = off_the_loop if blocks_the_loop else function
        calls[hook] = to_completion(call, is_coroutine=handler.pool == "coroutines")
    return handler._replace(hooks=calls or None)


def with_strategy(handler: Handler, strategy: object) -> Handler:
    """Add `strategy` if it is a function, and not the name of a built-in strategy."""
    if not callable(strategy):
        return handler
    try:
        signature_of(strategy).bind("job", 1, [])
    except (TypeError, ValueError):
        raise ConfigError(
            f"strategy={short_repr(strategy)} must take (job, shards, nodes)"
        ) from None
    return handler._replace(strategy=strategy)


def to_completion(function: Callable[..., Any], *, is_coroutine: bool) -> Callable[..., Any]:
    """Wrap a function so that it returns only when its work is done, whatever its decorators do.

    The wrapper waits for any coroutine or future that `function` returns, fails the run if that is
    a generator, and takes `sys.exit(0)` for success.
    """

    # Without the function's attributes, one of which may mark it as a coroutine function.
    @wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            result = function(*args, **kwargs)
            if result is None:
                return None
            if isinstance(result, Future):
                result = result.result()
            if inspect.isawaitable(result):
                result = _await_from_thread(result)
        except SystemExit as request:
            if not _is_success(request):
                raise
            return None
        return _unless_lazy(result)

    @wraps(function, updated=())
    async def acall(*args: Any, **kwargs: Any) -> Any:
        try:
            result = await function(*args, **kwargs)
            if result is None:
                return None
            result = await _awaited(result)
        except SystemExit as request:
            if not _is_success(request):
                raise
            return None
        return _unless_lazy(result)

    return acall if is_coroutine else call


async def _awaited(result: Any) -> Any:
    while isinstance(result, Future) or inspect.isawaitable(result):
        result = await (asyncio.wrap_future(result) if isinstance(result, Future) else result)
    return result


def _await_from_thread(awaitable: Awaitable[Any]) -> Any:
    """Run an awaitable that a plain function returned, and block until it ends."""
    run = current_run()

    async def outcome() -> tuple[Any, BaseException | None]:
        # Handed over as a value, since SystemExit would stop the loop itself.
        try:
            return await run_coroutine(run, _awaited(awaitable)), None
        except BaseException as error:
            return None, error

    runner = loop_runner.get() or attempt_of(run).clock.run
    if is_isolated():
        # A forked child has no thread that serves the node's loop.
        runner = asyncio.run
    result, error = runner(outcome())
    if error is not None:
        raise error
    return result


def _is_success(request: SystemExit) -> bool:
    """Whether the handler itself said that it is done, as the `main()` of a script does."""
    attempt = attempt_of(current_run())
    was_rolled_back = attempt.transacted and not attempt.completed
    if request.code not in (None, 0) or was_rolled_back:
        return False
    # A server's signal handler may exit in the middle of whatever the main thread is doing.
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    return not any(frame.f_code in codes for frame, _ in traceback.walk_tb(request.__traceback__))


def _unless_lazy(result: Any) -> Any:
    """The result, unless it is work that has not started, which raises `FailForGood`."""
    # `contextmanager` keeps its generator there.
    is_manager = isinstance(result, ContextDecorator | AsyncContextDecorator)
    lazy = getattr(result, "gen", None) if is_manager else result
    if isinstance(lazy, GeneratorType | AsyncGeneratorType):
        raise FailForGood(
            f"it returned the generator {lazy.__qualname__}, whose body a call does not run; "
            "remove `yield`, or loop over the generator"
        )
    if isinstance(result, map):
        raise FailForGood("it returned a map(), which has called nothing yet; put it in list()")
    return result


def codec_of(handlers: Mapping[str, Handler], job: str) -> Codec | None:
    """The codec of a task, if it is among these handlers."""
    return handlers[job].codec if job in handlers else None
