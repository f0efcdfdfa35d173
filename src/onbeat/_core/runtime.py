"""What differs between the processes that onbeat runs in: platform, Python and framework."""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from onbeat._core.errors import ConfigError

if TYPE_CHECKING:
    from asyncio import Future

# Whether there are forks, process groups and POSIX signals.
IS_POSIX = hasattr(os, "fork")

_NOTHING = nullcontext()


def require_posix(feature: str, remedy: str = "use Linux or macOS, or WSL on Windows") -> None:
    """Raise `ConfigError` on a system that is not POSIX, saying that `feature` needs one."""
    if not IS_POSIX:
        raise ConfigError(f"{feature} needs a POSIX system; {remedy}")


def has_green_threads() -> bool:
    """Whether gevent or eventlet has replaced the process's real threads."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    return bool(
        (gevent and gevent.is_module_patched("threading"))
        or (eventlet and eventlet.is_monkey_patched("thread"))
    )


# Before Python 3.12, all instances of a class share the lock of a `cached_property`, which a forked
# child may inherit held.
if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property  # noqa: TID251
else:

    class cached_property(functools.cached_property):  # noqa: N801, TID251
        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))


class FrameworkHooks:
    """Lets a framework manage what it keeps for each thread, such as its database connections.

    Middleware wraps a run once, whereas these hooks wrap each place where a run's code executes.
    This class stands for no framework, and the Django integration overrides it.
    """

    def of_worker(self) -> AbstractContextManager[object]:
        """Wrap one run, on a thread that goes on to serve others."""
        return _NOTHING

    def of_thread(self) -> AbstractContextManager[object]:
        """Wrap all that a thread will do for onbeat."""
        return _NOTHING

    def of_coroutine(self) -> AbstractAsyncContextManager[object]:
        """Wrap a run's code on an event loop."""
        return _NOTHING

    def start_blocking(self, call: Callable[[], Any]) -> "Future[Any] | None":
        """Start a call on the framework's thread for a coroutine's blocking code, if it has one."""
        return None

    def transaction(self, store: Any, limit: float) -> AbstractContextManager[Any]:
        """The store's transaction for a run. A framework extends it to its own connection."""
        opening: AbstractContextManager[Any] = store.transaction(limit)
        return opening

    def after_isolation(self) -> None:
        """Prepare a run's own process, just forked from the thread that would have run it."""

    def lent(self) -> AbstractContextManager[Callable[[], object]]:
        """For tests: yield a function with which other threads share this one's connections."""
        return nullcontext(lambda: None)


NO_FRAMEWORK = FrameworkHooks()
