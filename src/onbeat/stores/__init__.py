"""The stores and lock providers, and how a URL finds one."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable
from difflib import get_close_matches
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar, cast
from urllib.parse import quote

from onbeat.model.errors import ConfigError
from onbeat.model.names import checked_namespace
from onbeat.stores.forks import is_isolated, make_up_for_missed_fork
from onbeat.stores.lock_protocol import LockOptions, LockProvider
from onbeat.stores.protocols import Store, StoreOptions
from onbeat.stores.urls import StoreUrl, parse_url

if TYPE_CHECKING:
    from sqlalchemy import Engine

StoreTarget: TypeAlias = "str | Engine"
# Also the end of the name of the entry-point group, `onbeat.stores` or `onbeat.locks`.
_Kind: TypeAlias = Literal["stores", "locks"]
T = TypeVar("T", Store, LockProvider)

log = logging.getLogger("onbeat")


class _Backend(NamedTuple):
    """A module with `open_store` and `open_locks`, each a function of a URL and options."""

    module: str
    extra: str | None = None
    # Its functions also take the application's Engine, as a third argument.
    takes_engine: bool = False


_POSTGRES = _Backend("sql.postgres", "postgres", takes_engine=True)
_MYSQL = _Backend("sql.mysql", "mysql", takes_engine=True)
_BACKENDS = {
    "memory": _Backend("memory"),
    "sqlite": _Backend("sql.sqlite"),
    **dict.fromkeys(("postgresql", "postgres"), _POSTGRES),
    **dict.fromkeys(("mysql", "mariadb"), _MYSQL),
    **dict.fromkeys(("redis", "rediss", "valkey", "valkeys"), _Backend("redis", "redis")),
    "zookeeper": _Backend("zookeeper", "zookeeper"),
}


class Choice(Generic[T]):
    """The store that an argument, or else the environment, asks for."""

    def __init__(self, target: StoreTarget | None, open_it: Callable[[StoreTarget], T]) -> None:
        self.given = target
        if target is None:
            target = os.environ.get("ONBEAT_STORE") or None
        self.fallback: Path | None = None
        if target is None:
            self.fallback = Path("onbeat.db").absolute()
            target = f"sqlite:///{quote(str(self.fallback))}"
        self.target: StoreTarget = target
        self.url = url_of(target)
        self.opened: T = open_it(target)

    def use(self) -> T:
        make_up_for_missed_fork()
        if is_isolated() and self.url.scheme == "memory":
            raise ConfigError(
                "a run with isolate=True has only a copy of memory://, which ends with its "
                "process; use a store such as sqlite:///onbeat.db"
            )
        if self.fallback:
            log.warning(
                "no store is set, so onbeat uses %s, which coordinates the processes of this host "
                "only: two containers would each run every job. Pass a URL or set ONBEAT_STORE",
                self.fallback,
            )
            self.fallback = None
        return self.opened

    def close(self) -> None:
        self.opened.close()


class StoreChoice(Choice[Store]):
    def __init__(self, target: StoreTarget | None, namespace: str | None, deadline: float) -> None:
        if namespace is None:
            namespace = os.environ.get("ONBEAT_NAMESPACE") or "default"
        self.namespace = checked_namespace(namespace)
        options = StoreOptions(self.namespace, deadline)
        super().__init__(target, lambda target: open_store(target, options))


def open_store(target: StoreTarget, options: StoreOptions) -> Store:
    """Check the URL and build its store, without connecting."""
    return cast(Store, _open("stores", "open_store", target, options))


def open_locks(target: StoreTarget, options: LockOptions) -> LockProvider:
    """Check the URL and build its lock provider, without connecting."""
    return cast(LockProvider, _open("locks", "open_locks", target, options))


def url_of(target: StoreTarget) -> StoreUrl:
    return parse_url(url_text(target))


def url_text(target: StoreTarget) -> str:
    """With its password."""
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


def _open(kind: _Kind, function: str, target: StoreTarget, options: object) -> Any:
    url = url_of(target)
    backend = _BACKENDS.get(url.scheme)
    if not backend:
        return _outside(kind, url.scheme)(url, options)
    try:
        opener = getattr(import_module(f"{__name__}.{backend.module}"), function)
    except ImportError as error:
        if not backend.extra:
            raise
        raise ConfigError(
            f"this store needs a driver ({error}); "
            f"install it with: pip install 'onbeat[{backend.extra}]'"
        ) from None
    if backend.takes_engine and not isinstance(target, str):
        return opener(url, options, target)
    return opener(url, options)


def _outside(kind: _Kind, scheme: str) -> Any:
    outside = entry_points(group=f"onbeat.{kind}")
    if scheme in outside.names:
        return outside[scheme].load()
    known = sorted({*_BACKENDS, *outside.names})
    choices = ", ".join(f"{name}://" for name in get_close_matches(scheme, known, n=1) or known)
    raise ConfigError(f"there is no store for {scheme}://; use {choices}")
