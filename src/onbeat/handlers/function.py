"""A Python function as a handler."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from onbeat.model.errors import ConfigError, shown
from onbeat.policies.lanes import PoolName


class Handler(NamedTuple):
    call: Callable[[], Any]
    pool: PoolName


def function_handler(function: Callable[..., Any], job: str) -> Handler:
    """Refuse now what would otherwise fail, or silently do nothing, at every window."""
    if not callable(function):
        raise ConfigError(f"job {job!r} needs a function, not {shown(function)}")
    body = function
    while isinstance(body, partial):
        body = body.func
    if not inspect.isroutine(body):
        body = type(body).__call__
    if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
        raise ConfigError(f"job {job!r} is a generator, whose body would never run; remove `yield`")
    try:
        # A decorator may supply the wrapped function's arguments.
        inspect.signature(function, follow_wrapped=False).bind()
    except TypeError as error:
        raise ConfigError(
            f"job {job!r} is called with no arguments, but is {error}; "
            "give it a default, and use current_run() for the run's details"
        ) from None
    except ValueError:
        pass  # Some built-in functions have no signature.
    return Handler(function, "coroutines" if inspect.iscoroutinefunction(body) else "threads")
