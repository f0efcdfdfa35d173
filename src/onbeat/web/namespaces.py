"""The namespaces that a console shows, each with an `Admin` that keeps its caches."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from onbeat.admin import Admin
from onbeat.model.errors import ConfigError, NotFound, shown
from onbeat.model.names import checked_namespace
from onbeat.web.findings import Findings

MOST_OPEN = 16


class Namespace:
    def __init__(self, admin: Admin) -> None:
        self.admin = admin
        self.findings = Findings(admin)


class Namespaces:
    def __init__(self, admin: Admin, allowed: Sequence[str] | None, *, owned: bool) -> None:
        """An `admin` that is not `owned` is the application's to close."""
        self._allowed = None if allowed is None else _checked(allowed)
        if self._allowed and admin.namespace not in self._allowed:
            admin, owned = admin.in_namespace(self._allowed[0]), True
        self.home = Namespace(admin)
        self._owned = owned
        # The least recently used first.
        self._others: OrderedDict[str, Namespace] = OrderedDict()
        self._lock = threading.Lock()

    def names(self) -> list[str]:
        admin = self.home.admin
        return sorted(self._allowed or {admin.namespace, *admin.namespaces()})

    def opened(self, name: str | None) -> Namespace | None:
        """Without any I/O."""
        if not name or name == self.home.admin.namespace:
            return self.home
        with self._lock:
            if name in self._others:
                self._others.move_to_end(name)
            return self._others.get(name)

    def open(self, name: str) -> Namespace:
        if name not in (names := self.names()):
            known = ", ".join(names[:20]) + (" and more" if names[20:] else "")
            raise NotFound(f"there is no namespace {shown(name)} in this console; it has {known}")
        with self._lock:
            if not (namespace := self._others.get(name)):
                namespace = self._others[name] = Namespace(self.home.admin.in_namespace(name))
            evicted = self._others.popitem(last=False)[1] if len(self._others) > MOST_OPEN else None
        if evicted:
            evicted.admin.close()
        return namespace

    def close(self) -> None:
        with self._lock:
            closing = [*self._others.values(), *([self.home] if self._owned else [])]
            self._others.clear()
        for namespace in closing:
            namespace.admin.close()


def _checked(names: object) -> list[str]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else []
    if not listed:
        raise ConfigError(
            f'namespaces={shown(names)} is not a list of names; write it like ["production"], '
            "or leave it out to show all"
        )
    return list(dict.fromkeys(map(checked_namespace, listed)))
