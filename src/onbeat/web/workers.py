"""Threads for calls to the store."""

from collections.abc import Callable
from typing import TypeVar

from anyio import CapacityLimiter, to_thread
from anyio.lowlevel import RunVar

T = TypeVar("T")

MOST_THREADS = 16

# Apart from the server's own, so that a silent store cannot starve a hosting application.
_limiter = RunVar[CapacityLimiter]("onbeat.web.workers")


async def off_the_loop(call: Callable[[], T]) -> T:
    if (limiter := _limiter.get(None)) is None:
        _limiter.set(limiter := CapacityLimiter(MOST_THREADS))
    return await to_thread.run_sync(call, limiter=limiter)
