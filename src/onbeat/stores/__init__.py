"""The stores and lock providers, and how a URL finds one.

`protocols` and `lock_protocol` say what they must do. `memory`, `sql`, `redis` and `zookeeper` do
it, and a driver is imported only when a URL asks for it. `sidecar` renews leases from a second
process, and `transactional` ties writes to the application's transaction. `urls` parses URLs,
and `upgrading` has the rules for an older format.

This module opens them: at once with `open_store` and `open_locks`, or at first use through a
`StoreHandle`. The package may import `_core` and `_policy`.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar, cast

from onbeat._core.errors import ConfigError, missing_extra
from onbeat._core.forks import connecting, is_isolated, reset_if_fork_was_missed
from onbeat._core.runtime import IS_POSIX, cached_property
from onbeat._core.validation import checked_namespace
from onbeat.stores.lock_protocol import LockOptions, LockProvider
from onbeat.stores.memory.data import Data
from onbeat.stores.memory.store import MemoryStore
from onbeat.stores.protocols import Reader, Store, StoreOptions, operation_names
from onbeat.stores.sidecar import Route, add_route, gil_wait, relayed
from onbeat.stores.upgrading import refuse_if_too_old
from onbeat.stores.urls import StoreUrl, parse_url

if TYPE_CHECKING:
    from sqlalchemy import Engine

StoreTarget: TypeAlias = "str | Engine"
# Also the end of the name of the entry-point group, `onbeat.stores` or `onbeat.locks`.
_Kind: TypeAlias = Literal["stores", "locks"]
T = TypeVar("T", Store, LockProvider)

_STORE_VARIABLE = "ONBEAT_STORE"
_DEFAULT_NAMESPACE = "default"
# Matches an SQLite URL up to its path, if that is the relative name of a plain file.
_RELATIVE_SQLITE = re.compile(
    r"""\s*["']?(jdbc:)?sqlite(\+\w+)?:///(?![/~?"']|\s*$|[a-z]:|file:|%2F)""", re.IGNORECASE
)
# The reads that would create a store. The two that are left out create nothing.
_CREATING_READS = operation_names(Reader) - {"server_info", "namespaces"}


class _Backend(NamedTuple):
    """A module with `open_store` and `open_locks`, each a function of a URL and options."""

    module: str
    # The extra of onbeat's distribution that installs its driver.
    extra: str | None = None
    # Its functions also take the application's way of connecting, as a third argument.
    takes_source: bool = False


_POSTGRES = _Backend("sql.postgres", "postgres", takes_source=True)
_MYSQL = _Backend("sql.mysql", "mysql", takes_source=True)
_BACKENDS = {
    "memory": _Backend("memory"),
    "sqlite": _Backend("sql.sqlite"),
    **dict.fromkeys(("postgresql", "postgres"), _POSTGRES),
    **dict.fromkeys(("mysql", "mariadb"), _MYSQL),
    **dict.fromkeys(("redis", "rediss", "valkey", "valkeys"), _Backend("redis", "redis")),
    "zookeeper": _Backend("zookeeper", "zookeeper"),
}
# By URL, the functions given to `renew_for_each_connection`.
_url_renewers: dict[str, Callable[[], str]] = {}


class StoreHandle(Generic[T]):
    """Holds a store or a lock provider, and opens it once its URL is known.

    That is the URL or engine that is given, or else `$ONBEAT_STORE` as it is at first use: an
    application often loads its variables after the import that builds its scheduler.
    """

    def __init__(self, given: StoreTarget | None, opener: Callable[[StoreTarget], T]) -> None:
        self.given: StoreTarget | None = given
        self._opener: Callable[[StoreTarget], T] = opener
        self.was_used: bool = False
        if given is not None:
            self._check(given)
            self.target = _anchored(given)
        elif likely_url := os.environ.get(_STORE_VARIABLE):
            with suppress(ConfigError):
                self._load_driver(likely_url)

    def __str__(self) -> str:
        return str(self.url) if self.is_resolved else f"${_STORE_VARIABLE}"

    @property
    def is_resolved(self) -> bool:
        """Whether the store is known, so that looking at it reads no variable too early."""
        return self.given is not None or "_unanchored" in vars(self)

    @cached_property
    def target(self) -> StoreTarget:
        """What opens the same store again, even after the working directory has changed."""
        return _anchored(self._unanchored)

    @cached_property
    def _unanchored(self) -> StoreTarget:
        """The target as the user wrote it, in which an SQLite path may be relative."""
        if self.given is not None:
            return self.given
        if url := os.environ.get(_STORE_VARIABLE):
            return url
        raise ConfigError(
            f"no store is set; give a URL, as an argument, with --store or in ${_STORE_VARIABLE}: "
            "postgresql://host/database, redis://host, or sqlite:///jobs.db for a single host"
        )

    @cached_property
    def url(self) -> StoreUrl:
        return url_of(self._unanchored)

    @cached_property
    def opened(self) -> T:
        """The store itself. To make calls on it, go through `use`."""
        with connecting.passage():
            return self._opener(self.target)

    def use(self) -> T:
        """Return the store, ready for calls from this process as it is now."""
        reset_if_fork_was_missed()
        self.was_used = True
        if is_isolated() and self.url.scheme == "memory":
            raise ConfigError(
                "a run with isolate=True has only a copy of memory://, which ends with its "
                "process; use a store such as sqlite:///jobs.db"
            )
        return relayed(self.opened) if gil_wait() else self.opened

    def close(self) -> None:
        """Close the connections, if the store was opened. A later call opens new ones."""
        if "opened" in vars(self):
            self.opened.close()

    def _check(self, given: StoreTarget) -> None:
        """Open it now, so that a bad URL is refused where it is written. That does not connect."""
        self.opened = self._opener(given)

    def _load_driver(self, url: str) -> None:
        """Import the driver now: a child that is forked during an import can never finish it."""
        self._opener(url)


class NamespaceHandle(StoreHandle[Store]):
    """A `StoreHandle` for one namespace: the given one, or `$ONBEAT_NAMESPACE` at first use."""

    def __init__(self, given: StoreTarget | None, namespace: str | None, deadline: float) -> None:
        self.given_namespace = None if namespace is None else checked_namespace(namespace)
        self._deadline = deadline
        # The store that `_check` opened, by its namespace.
        self._checked: dict[str, Store] = {}
        self._non_creating: _CreatedOnWrite | None = None
        super().__init__(given, self._open)

    @property
    def namespace(self) -> str:
        return self._name or _DEFAULT_NAMESPACE

    @property
    def is_named(self) -> bool:
        """Whether somebody chose the namespace, even if they chose "default"."""
        return self._name is not None

    def become(self, other: NamespaceHandle) -> None:
        """Lead to the store and namespace of `other`, so that whoever holds this one follows."""
        self.__dict__ = vars(other)

    def use_without_creating(self) -> Store:
        """Return the store, but so that reading it does not create or upgrade it.

        This is for operators, whose look at the wrong database must leave nothing in it.
        """
        store = self.use()
        if not self._non_creating or self._non_creating.store is not store:
            self._non_creating = _CreatedOnWrite(store, self.url)
        return self._non_creating.view()

    @cached_property
    def _name(self) -> str | None:
        return self._name_now()

    def _name_now(self) -> str | None:
        name = self.given_namespace or os.environ.get("ONBEAT_NAMESPACE")
        return checked_namespace(name) if name else None

    def _check(self, given: StoreTarget) -> None:
        # It is the one to use only if the namespace's variable does not change meanwhile.
        namespace = self._name_now() or _DEFAULT_NAMESPACE
        self._checked[namespace] = open_store(given, StoreOptions(namespace, self._deadline))

    def _load_driver(self, url: str) -> None:
        open_store(url, StoreOptions(_DEFAULT_NAMESPACE, self._deadline))

    def _open(self, target: StoreTarget) -> Store:
        checked = self._checked.get(self.namespace)
        return checked or open_store(target, StoreOptions(self.namespace, self._deadline))


class _CreatedOnWrite:
    """Stands in for a `Store`. Its listings are empty until some client has created the store.

    They raise `FormatTooOld` until some client has upgraded it.
    """

    def __init__(self, store: Store, url: StoreUrl) -> None:
        self.store = store
        self._url = url
        self._exists = False

    def view(self) -> Store:
        """Return the store itself once it is known to exist, and until then this stand-in."""
        return self.store if self._exists else cast(Store, self)

    def __getattr__(self, name: str) -> Any:
        if name not in _CREATING_READS:
            return getattr(self.store, name)

        def listing(*arguments: object, **options: object) -> Any:
            if not self._exists:
                version = self.store.stored_format()
                refuse_if_too_old(self._url, version)
                self._exists = version > 0
            reader = self.store if self._exists else MemoryStore(Data(), StoreOptions())
            return getattr(reader, name)(*arguments, **options)

        return listing


def open_store(target: StoreTarget, options: StoreOptions) -> Store:
    """Check the URL and build its store, without connecting."""
    store = cast(Store, _open("stores", "open_store", target, options))
    if not options.clock:
        _add_sidecar_route(store, target, options)
    return store


def open_locks(target: StoreTarget, options: LockOptions) -> LockProvider:
    """Check the URL and build its lock provider, without connecting."""
    provider = cast(LockProvider, _open("locks", "open_locks", target, options))
    _add_sidecar_route(provider, target, options)
    return provider


def renew_for_each_connection(url: str, renew: Callable[[], str]) -> None:
    """Where this process opens the SQL server's `url`, connect to the URL that `renew` makes.

    That is for passwords that expire. Being text, `url` can still be handed to a command.
    """
    _url_renewers[url] = renew


def url_of(target: StoreTarget) -> StoreUrl:
    """Return the parsed URL of a store that is given as text or as an SQLAlchemy engine."""
    return parse_url(url_text(target))


def url_text(target: StoreTarget) -> str:
    """Return the URL of a store as text, with its password."""
    if isinstance(target, str):
        return target
    # Nobody holds an Engine without having imported SQLAlchemy.
    sqlalchemy = sys.modules.get("sqlalchemy")
    if sqlalchemy and isinstance(target, sqlalchemy.Engine):
        base, mark, query = target.url.render_as_string(hide_password=False).partition("?")
        # In options SQLAlchemy writes a space as +, which database URLs take literally.
        return f"{base}{mark}{query.replace('+', '%20')}"
    raise ConfigError(
        f"the store is a {type(target).__name__}; give a URL as text, or an SQLAlchemy Engine"
    )


def _anchored(target: StoreTarget) -> StoreTarget:
    """Make a relative SQLite path absolute."""
    if isinstance(target, str) and (found := _RELATIVE_SQLITE.match(target)):
        folder = Path.cwd().as_posix().replace("%", "%25").replace("?", "%3F")
        return f"{found[0]}{folder}/{target[found.end() :]}"
    return target


def _open(kind: _Kind, function: str, target: StoreTarget, options: object) -> Any:
    url = url_of(target)
    backend = _BACKENDS.get(url.scheme)
    if not backend:
        return _entry_point(kind, url.scheme)(url, options)
    try:
        opener = getattr(import_module(f"{__name__}.{backend.module}"), function)
    except ImportError as error:
        if not backend.extra:
            raise
        raise missing_extra(f"this store needs a driver ({error})", backend.extra) from None
    if backend.takes_source:
        return opener(
            url, options, _url_renewers.get(target) if isinstance(target, str) else target
        )
    return opener(url, options)


def _add_sidecar_route(
    opened: object, target: StoreTarget, options: StoreOptions | LockOptions
) -> None:
    scheme = url_of(target).scheme
    if scheme == "memory" or not IS_POSIX:
        return
    # An engine, a renewed URL or an outside store may connect in a way that the URL does not show.
    is_plain = isinstance(target, str) and scheme in _BACKENDS and target not in _url_renewers
    url = url_text(_anchored(url_text(target)))
    add_route(opened, Route(url, options, is_exact=is_plain or scheme == "sqlite"))


def _entry_point(kind: _Kind, scheme: str) -> Any:
    """Load the function with which another distribution opens this scheme."""
    registered = entry_points(group=f"onbeat.{kind}")
    if scheme in registered.names:
        return registered[scheme].load()
    known = sorted({*_BACKENDS, *registered.names})
    choices = ", ".join(f"{name}://" for name in get_close_matches(scheme, known, n=1) or known)
    raise ConfigError(f"there is no store for {scheme}://; use {choices}")
