"""The namespaces that a console shows, each with its own `Admin` and its cached findings."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Generic, Literal, TypeVar

from onbeat._core.errors import ConfigError, NotFound, StoreError, short_repr
from onbeat._core.forks import reset_after_fork
from onbeat._core.validation import checked_namespace
from onbeat.admin import Admin
from onbeat.admin.records import FindingRecord
from onbeat.web.tokens import log

T = TypeVar("T")

# Fresh findings are shown without asking the doctor again.
_FRESH_SECONDS = 5
# They also stay fresh for this many times as long as they took to get.
_FRESH_FACTOR = 40
# Older ones are still shown while new ones are on their way.
_USABLE_SECONDS = 60

# How many namespaces stay open beside the console's own.
MOST_OPEN = 16


class CachedCall(Generic[T]):
    """Runs a slow call on a thread, and shares its result among all who ask at about that time."""

    def __init__(self, compute: Callable[[], T], thread_name: str) -> None:
        self._compute = compute
        self._thread_name = thread_name
        self._latest: tuple[float, T] | None = None
        self._pending: Future[T] | None = None
        self._lock = threading.Lock()
        reset_after_fork(self)

    def within(self, seconds: float) -> T | None:
        """Return the latest result, if it is no older than this."""
        latest = self._latest
        return latest[1] if latest and time.monotonic() - latest[0] <= seconds else None

    def refresh(self) -> Future[T]:
        """Return the future of the call that is under way, or else start one."""
        with self._lock:
            if not self._pending or self._pending.done():
                future = Future[T]()
                # So that a waiter who gives up does not cancel it for the others.
                future.set_running_or_notify_cancel()
                threading.Thread(
                    target=self._run, args=(future,), name=self._thread_name, daemon=True
                ).start()
                self._pending = future
            return self._pending

    def _run(self, future: Future[T]) -> None:
        try:
            result = self._compute()
        except Exception as error:
            future.set_exception(error)
        else:
            self._latest = time.monotonic(), result
            future.set_result(result)

    def _after_fork(self) -> None:
        self._pending, self._lock = None, threading.Lock()


class FindingsCache:
    """The doctor's findings for the pages, which must not wait for a whole examination."""

    def __init__(self, admin: Admin) -> None:
        self._admin = admin
        self._fresh_for: float = _FRESH_SECONDS
        self._cached = CachedCall(self._examine, "onbeat-console-doctor")

    def latest(self, wait: float | None) -> list[FindingRecord] | None:
        """Return recent findings, or None if there are none after `wait` seconds.

        If `wait` is None, it waits as long as it takes, and raises the doctor's errors.
        """
        if (fresh := self._cached.within(self._fresh_for)) is not None:
            return fresh
        examination = self._cached.refresh()
        if (usable := self._cached.within(_USABLE_SECONDS)) is not None:
            return usable
        try:
            return examination.result(wait)
        except Exception:
            if wait is None:
                raise
            return None

    def _examine(self) -> list[FindingRecord]:
        began = time.monotonic()
        try:
            findings = self._admin.doctor()
        except StoreError:
            raise
        except Exception:
            # Often nobody is waiting for the result.
            log.exception("the doctor failed")
            raise
        took = time.monotonic() - began
        self._fresh_for = min(max(_FRESH_SECONDS, took * _FRESH_FACTOR), _USABLE_SECONDS / 2)
        return findings


class OpenNamespace:
    """What the console keeps for one namespace between requests."""

    def __init__(self, admin: Admin) -> None:
        self.admin = admin
        self.findings = FindingsCache(admin)


class Namespaces:
    """Opens namespaces as visitors ask for them, and closes the least recently used.

    `home` is the one that a request gets if it names none.
    """

    def __init__(
        self, admin: Admin, allowed: Sequence[str] | Literal["all"], *, owned: bool
    ) -> None:
        """An `admin` that is not `owned` is the application's to close."""
        self._allowed = None if allowed == "all" else _checked_names(allowed)
        if self._allowed and admin.namespace not in self._allowed:
            admin, owned = admin.in_namespace(self._allowed[0]), True
        self.home = OpenNamespace(admin)
        self._owned = owned
        # The least recently used first.
        self._others: OrderedDict[str, OpenNamespace] = OrderedDict()
        self._lock = threading.Lock()

    def names(self) -> list[str]:
        """Return the names that a visitor may choose among, which may take a call to the store."""
        admin = self.home.admin
        return sorted(self._allowed or {admin.namespace, *admin.namespaces()})

    def get_if_open(self, name: str | None) -> OpenNamespace | None:
        """Return a namespace that is open already, without any I/O."""
        if not name or name == self.home.admin.namespace:
            return self.home
        with self._lock:
            if name in self._others:
                self._others.move_to_end(name)
            return self._others.get(name)

    def open(self, name: str) -> OpenNamespace:
        """Open a namespace, or raise `NotFound` if the console has none of that name."""
        if name not in (names := self.names()):
            known = ", ".join(names[:20]) + (" and more" if names[20:] else "")
            raise NotFound(
                f"there is no namespace {short_repr(name)} in this console; it has {known}"
            )
        with self._lock:
            if not (namespace := self._others.get(name)):
                namespace = self._others[name] = OpenNamespace(self.home.admin.in_namespace(name))
            evicted = self._others.popitem(last=False)[1] if len(self._others) > MOST_OPEN else None
        if evicted:
            evicted.admin.close()
        return namespace

    def close(self) -> None:
        with self._lock:
            closing = list(self._others.values())
            self._others.clear()
        if self._owned:
            closing.append(self.home)
        for namespace in closing:
            namespace.admin.close()


def _checked_names(names: object) -> list[str]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else []
    if not listed:
        raise ConfigError(
            f"namespaces={short_repr(names)} is not a list of names; "
            'write it like ["production"], or give "all"'
        )
    return list(dict.fromkeys(map(checked_namespace, listed)))
