"""An application's listeners and middleware. One that fails is logged, and changes nothing."""

import inspect
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeAlias, TypeVar

from onbeat._core.errors import ConfigError, short_repr, unwrap_error
from onbeat._core.secrets import log_failure
from onbeat.events import Event

log = logging.getLogger("onbeat")

E = TypeVar("E", bound=Event)
Wrapper: TypeAlias = Callable[[Any], AbstractContextManager[object]]


class Emitter:
    """Holds the listeners and the middleware of a scheduler or a `Locks`, and calls them."""

    def __init__(self) -> None:
        # Replaced whole, so that reading them needs no lock.
        self._listeners: tuple[tuple[type[Event], Callable[[Any], object]], ...] = ()
        self._middleware: tuple[Wrapper, ...] = ()
        # Lets the node count events. It is no listener, so no event is built for its sake.
        self.tap: Callable[[Event], None] | None = None
        # Whether there is any listener or middleware. Each run asks, so it is no method.
        self.is_used = False

    def on(self, kind: type[E]) -> Callable[[Callable[[E], object]], Callable[[E], object]]:
        """A decorator that adds a listener for this kind of event."""
        if not (isinstance(kind, type) and issubclass(kind, Event)):
            raise ConfigError(
                f"{short_repr(kind)} is not an event; give a class from onbeat.events"
            )

        def register(listener: Callable[[E], object]) -> Callable[[E], object]:
            if not callable(listener) or inspect.iscoroutinefunction(listener):
                raise ConfigError(
                    f"a listener must be a plain function, not {short_repr(listener)}"
                )
            if inspect.isgeneratorfunction(listener):
                raise ConfigError("a listener cannot yield; to wrap runs, use @app.middleware")
            self._listeners += ((kind, listener),)
            self.is_used = True
            return listener

        return register

    def add_middleware(self, function: Callable[[Any], Any]) -> None:
        """Add a generator function that yields once, or a function that gives a context manager."""
        body = inspect.unwrap(function) if callable(function) else None
        if not body or inspect.iscoroutinefunction(body) or inspect.isasyncgenfunction(body):
            raise ConfigError(
                f"middleware must be a plain function that yields once, "
                f"not {short_repr(function)}; it wraps coroutine handlers too"
            )
        is_generator = inspect.isgeneratorfunction(function)
        self._middleware += (contextmanager(function) if is_generator else function,)
        self.is_used = True

    def has_listener_for(self, kind: type[Event]) -> bool:
        """Whether any listener would get an event of this kind."""
        return any(issubclass(kind, heard) for heard, _ in self._listeners)

    def emit(self, event: Event) -> None:
        """Call the event's listeners, in this thread."""
        if tap := self.tap:
            tap(event)
        for kind, listener in self._listeners:
            if isinstance(event, kind):
                try:
                    listener(event)
                except BaseException as failure:
                    _report(failure, f"a listener for {type(event).__name__} failed")

    @contextmanager
    def around(self, run: object) -> Iterator[None]:
        """Wrap a block in all the middleware. The first that was added is the outermost."""
        with ExitStack() as stack:
            for wrapper in self._middleware:
                try:
                    manager = wrapper(run)
                    manager.__enter__()
                except BaseException as failure:
                    _report(failure, "middleware failed before the run")
                else:
                    stack.push(_exit_callback(manager))
            yield


def _exit_callback(manager: AbstractContextManager[object]) -> Callable[..., None]:
    """A middleware's exit, such that it can neither swallow nor replace the handler's exception."""

    def leave(kind: Any, error: Any, trace: Any) -> None:
        try:
            manager.__exit__(kind, error, trace)
        except BaseException as failure:
            if error is None or unwrap_error(failure) is not unwrap_error(error):
                _report(failure, "middleware failed after the run")

    return leave


def _report(failure: BaseException, message: str) -> None:
    # Only in the main thread can it be a Ctrl-C, which is meant for the program.
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and isinstance(failure, KeyboardInterrupt):
        raise failure
    log_failure(log, message, failure)
