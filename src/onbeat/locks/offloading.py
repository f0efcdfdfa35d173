"""Store calls from coroutines, such that a cancellation strands no lock."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


async def offloaded(call: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
    """Run `call` on a thread, to its end even if the caller is cancelled; then `undo` it."""
    loop = asyncio.get_running_loop()
    # Not a task, which a loop that is shutting down would cancel too.
    outcome = loop.run_in_executor(None, call)
    try:
        return await asyncio.shield(outcome)
    except asyncio.CancelledError:
        # The call has a deadline, so this wait is short.
        while not outcome.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([outcome])
        if not outcome.exception() and undo:
            await offloaded(lambda: undo(outcome.result()))
        raise
