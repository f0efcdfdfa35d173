"""Lets objects drop, in a forked child, the threads and connections of the parent."""

# Now, and not at the first connection: a child that is forked during an import can never finish it.
import encodings.idna  # noqa: F401
import os
from threading import Lock
from typing import Protocol, TypeVar
from weakref import WeakSet

T = TypeVar("T")


class ForkAware(Protocol):
    def _after_fork(self) -> None: ...


_watched: WeakSet[ForkAware] = WeakSet()
_connected: WeakSet[ForkAware] = WeakSet()
_inherited: list[object] = []
_isolated = False
_known_pid = os.getpid()
# By process id, since an inherited lock may be held for ever.
_making_up: dict[int, Lock] = {}


def reset_after_fork(target: ForkAware, *, even_if_missed: bool = False) -> None:
    """`even_if_missed` is for parts of a store, which nothing touches before `Choice.use()`."""
    _watched.add(target)
    if even_if_missed:
        _connected.add(target)


def watched(kind: type[T]) -> list[T]:
    """The live objects of this kind in the process."""
    return [each for each in list(_watched) if isinstance(each, kind)]


def abandon(resource: object) -> None:
    """Keep it from being collected, which would close a connection that the parent still uses."""
    _inherited.append(resource)


def mark_as_isolated() -> None:
    """This process serves one run, and what it writes to its memory ends with that run."""
    global _isolated
    _isolated = True


def is_isolated() -> bool:
    return _isolated


def missed_a_fork() -> bool:
    """Whether this process was forked from C, as uWSGI does, without Python's hooks."""
    return os.getpid() != _known_pid


def make_up_for_missed_fork() -> None:
    global _known_pid
    if missed_a_fork():
        with _making_up.setdefault(os.getpid(), Lock()):
            for target in list(_connected) if missed_a_fork() else ():
                target._after_fork()
            _known_pid = os.getpid()


def _reset_all() -> None:
    global _known_pid
    _known_pid = os.getpid()
    for target in list(_watched):
        target._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
