"""How the sidecar reaches a store or a lock provider, and having it make that store's calls."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from onbeat._core.records import Node
from onbeat.stores.lock_protocol import Grant, LockOptions
from onbeat.stores.protocols import Store, StoreOptions, operation_names
from onbeat.stores.sidecar.link import Renewal, gil_wait, relay

T = TypeVar("T")

# These do no I/O, or concern connections of this process.
_LOCAL_CALLS = {"close", "listen", "migration_script", "transaction"}
_LOCK_CALLS = {"acquire", "extend", "release", "record"}
_RELAYED_CALLS = (operation_names(Store) - _LOCAL_CALLS) | _LOCK_CALLS
# Where a caller's own connection stands among the arguments.
_CONNECTION_AT = {
    "enqueue": 2,
    "enqueue_if": 3,
    "pending_id": 2,
    "cancel_by_key": 2,
    "reschedule": 3,
}


class Route:
    """What the sidecar needs to open a store, or a lock provider, for itself.

    Unless `is_exact`, the application connects in its own way, and `url` may lead elsewhere. The
    sidecar then only renews leases, which no other store would know.
    """

    def __init__(self, url: str, options: StoreOptions | LockOptions, is_exact: bool) -> None:
        self._address = pickle.dumps((url, options, is_exact))
        self._is_exact = is_exact

    def keep_node(self, renewal: Renewal, node: Node, due: float, period: float) -> None:
        """Have the node's lease renewed while this process is starved; see `Renewal`."""
        renewal.request(self._address, pickle.dumps((node,)), due, period)

    def keep_lock(
        self, renewal: Renewal, grant: Grant, at_most: int, due: float, period: float
    ) -> None:
        """Have the lock extended by `at_most` while this process is starved; see `Renewal`."""
        renewal.request(self._address, pickle.dumps((grant, at_most)), due, period)


_routes: WeakKeyDictionary[object, Route] = WeakKeyDictionary()


def add_route(store: object, route: Route) -> None:
    """Remember how the sidecar can reach a store or a lock provider."""
    # An outside store may take no weak reference, or have no hash.
    with suppress(TypeError):
        _routes[store] = route


def route_of(store: object) -> Route | None:
    """Return the route to a store, or None for one that no other process can reach."""
    try:
        return _routes.get(unrelayed(store))
    except TypeError:
        return None


def relayed(store: T) -> T:
    """Wrap a store, so that the sidecar makes its calls while this process is starved.

    A call then waits twice for the GIL, and holds none of the store's locks meanwhile.
    """
    route = None if isinstance(store, _Relayed) else route_of(store)
    return cast(T, _Relayed(store, route._address)) if route and route._is_exact else store


def unrelayed(store: T) -> T:
    """Return the store that `relayed` has wrapped, or else the argument itself."""
    return cast(T, store._store) if isinstance(store, _Relayed) else store


class _Relayed:
    """Stands in for a store, and decides at each call which process makes it."""

    def __init__(self, store: object, address: bytes) -> None:
        self._store, self._address = store, address

    def __eq__(self, other: object) -> bool:
        return self._store is unrelayed(other)

    def __hash__(self) -> int:
        return hash(self._store)

    def __getattr__(self, name: str) -> Any:
        local = getattr(self._store, name)
        return self._relaying(name, local) if name in _RELAYED_CALLS and gil_wait() else local

    def _relaying(self, name: str, local: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: object, **named: object) -> Any:
            if _has_connection(name, arguments, named):
                return local(*arguments, **named)
            answer = relay(self._address, pickle.dumps((name, arguments, named)))
            if not answer:
                # The sidecar sent nothing to the store, so this is no repeat.
                return local(*arguments, **named)
            result, error = pickle.loads(answer)
            if error:
                raise error
            return result

        return call


def _has_connection(name: str, arguments: tuple[object, ...], named: dict[str, object]) -> bool:
    """Whether the call is part of the caller's own transaction, which only this process has."""
    position = _CONNECTION_AT.get(name, len(arguments))
    return any(each is not None for each in (*arguments[position:], named.get("connection")))
