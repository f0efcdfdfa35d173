"""Makes a fork wait for work that a child must not inherit half done."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Condition, get_ident

from onbeat.stores.forks import reset_after_fork


class ForkGate:
    """A fork waits up to `longest_wait` seconds for the passages under way, and holds new ones."""

    _forks: int

    def __init__(self, longest_wait: float, when_shut: Callable[[], None] = lambda: None) -> None:
        self._longest_wait, self._when_shut = longest_wait, when_shut
        self._after_fork()
        reset_after_fork(self, even_if_missed=True)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._shut, after_in_parent=self._reopen)

    @contextmanager
    def passage(self) -> Iterator[None]:
        # These are the parent's if the block itself forks.
        changed, inside, thread = self._changed, self._inside, get_ident()
        with changed:
            # A thread that is inside would wait for the fork that is waiting for it.
            while self._forks and thread not in inside:
                changed.wait()
            inside.append(thread)
        try:
            yield
        finally:
            with changed:
                inside.remove(thread)
                if self._forks:
                    changed.notify_all()

    def _shut(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: not self._inside, self._longest_wait)
            self._when_shut()

    def _reopen(self) -> None:
        with self._changed:
            # A fork that had begun before the gate was built never shut it.
            self._forks = max(self._forks - 1, 0)
            self._changed.notify_all()

    def _after_fork(self) -> None:
        self._changed = Condition()
        self._inside: list[int] = []
        self._forks = 0


# OpenSSL takes locks of the whole process during a handshake. A child that inherits one of them
# held can never connect.
connecting = ForkGate(longest_wait=5)
