"""The stores, and how a URL finds one."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable
from difflib import get_close_matches
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, cast
from urllib.parse import quote

from onbeat.model.errors import ConfigError
from onbeat.model.names import checked_namespace
from onbeat.stores.protocols import Store, StoreOptions
from onbeat.stores.urls import StoreUrl, parse_url

if TYPE_CHECKING:
    from sqlalchemy import Engine

StoreTarget: TypeAlias = "str | Engine"
Opener: TypeAlias = Callable[[StoreUrl, StoreOptions], Store]

log = logging.getLogger("onbeat")

_POSTGRES = "onbeat.stores.sql.postgres"
_REDIS = "onbeat.stores.redis"
_MODULES = {
    "memory": "onbeat.stores.memory",
    "sqlite": "onbeat.stores.sql.sqlite",
    "postgresql": _POSTGRES,
    "postgres": _POSTGRES,
    "redis": _REDIS,
    "rediss": _REDIS,
    "valkey": _REDIS,
    "valkeys": _REDIS,
}
_EXTRAS = {_POSTGRES: "postgres", _REDIS: "redis"}


class StoreChoice:
    """The store and namespace that the arguments, or else the environment, ask for."""

    def __init__(self, target: StoreTarget | None, namespace: str | None, deadline: float) -> None:
        self.given = target
        if namespace is None:
            namespace = os.environ.get("ONBEAT_NAMESPACE") or "default"
        self.namespace = checked_namespace(namespace)
        if target is None:
            target = os.environ.get("ONBEAT_STORE") or None
        self._fallback: Path | None = None
        if target is None:
            self._fallback = Path("onbeat.db").absolute()
            target = f"sqlite:///{quote(str(self._fallback))}"
        self.url = url_of(target)
        self._store = open_store(target, StoreOptions(self.namespace, deadline))

    def use(self) -> Store:
        if self._fallback:
            log.warning(
                "no store is set, so onbeat uses %s, which coordinates the processes of this host "
                "only: two containers would each run every job. Pass a URL or set ONBEAT_STORE",
                self._fallback,
            )
            self._fallback = None
        return self._store

    def close(self) -> None:
        self._store.close()


def open_store(target: StoreTarget, options: StoreOptions) -> Store:
    """Check the URL and build its store, without connecting."""
    url = url_of(target)
    if not isinstance(target, str) and url.scheme == "postgresql":
        return _driver(_POSTGRES, "open_engine")(target, url, options)
    return _opener(url.scheme)(url, options)


def url_of(target: StoreTarget) -> StoreUrl:
    if isinstance(target, str):
        return parse_url(target)
    # Nobody holds an Engine without having imported SQLAlchemy.
    sqlalchemy = sys.modules.get("sqlalchemy")
    if sqlalchemy and isinstance(target, sqlalchemy.Engine):
        base, mark, query = target.url.render_as_string(hide_password=False).partition("?")
        # In options SQLAlchemy writes a space as +, which database URLs take literally.
        return parse_url(base + mark + query.replace("+", "%20"))
    raise ConfigError(
        f"the store is a {type(target).__name__}; give a URL as text, or an SQLAlchemy Engine"
    )


def _opener(scheme: str) -> Opener:
    if scheme in _MODULES:
        return _driver(_MODULES[scheme], "open_store")
    outside = entry_points(group="onbeat.stores")
    if scheme in outside.names:
        return cast(Opener, outside[scheme].load())
    known = sorted({*_MODULES, *outside.names})
    choices = get_close_matches(scheme, known, n=1) or known
    raise ConfigError(
        f"there is no store for {scheme}://; use {', '.join(f'{name}://' for name in choices)}"
    )


def _driver(module: str, function: str) -> Callable[..., Store]:
    try:
        return cast(Callable[..., Store], getattr(import_module(module), function))
    except ImportError as error:
        if module not in _EXTRAS:
            raise
        raise ConfigError(
            f"this store needs a driver ({error}); "
            f"install it with: pip install 'onbeat[{_EXTRAS[module]}]'"
        ) from None
