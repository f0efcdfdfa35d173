"""Which server is the primary for a key: the only one, the sentinels' choice, or its slot's owner.

redis-py's own Sentinel and Cluster clients have no deadline for a whole call, and the latter
repeats a command whose reply was lost.

One sentinel is enough, and a primary that works is kept while none answers. While a slot moves, its
calls wait, up to their deadline.
"""

import time
from collections.abc import Callable, Iterable
from typing import TypeAlias, TypeVar

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from onbeat._core.threads import Deadline
from onbeat.stores.redis.connections import Connections, RedisConnection
from onbeat.stores.redis.settings import RedisAddress, RedisSettings

T = TypeVar("T")
# Asks one server something, given a connection to it and its address.
_Question: TypeAlias = Callable[[RedisConnection, RedisAddress], T]

# A replaced primary can take writes for several seconds more, and gives no sign of it.
_SECONDS_BETWEEN_CHECKS = 1


class Router:
    """Finds the primary for a key. In this base class, that is the URL's one server."""

    def __init__(self, settings: RedisSettings) -> None:
        self._settings = settings

    def primary(self, key: bytes, deadline: Deadline) -> RedisAddress:
        return self._settings.addresses[0]

    def primaries(self, deadline: Deadline) -> list[RedisAddress]:
        return [self.primary(b"", deadline)]

    def slot(self, key: bytes) -> int:
        """Return the key's Cluster slot. Keys of one slot may share a command."""
        return 0

    def report_failure(self, address: RedisAddress) -> None:
        """Record that a call to this server failed, so another may be the primary now."""

    def close(self) -> None:
        pass


class _SeedNodes:
    """The sentinels, or the nodes of a cluster, in the order to ask them for the primary."""

    def __init__(
        self, settings: RedisSettings, arguments: dict[str, object], deadline: float
    ) -> None:
        self._addresses = list(settings.addresses)
        # A silent one must leave time for the next, and for the call itself.
        self._timeout = min(deadline / 3, 2)
        self.connections = Connections(arguments, self._timeout)

    def ask_first(self, question: _Question[T], deadline: Deadline) -> T:
        return self._ask(self._addresses[0], question, deadline)

    def ask_any(self, question: _Question[T], deadline: Deadline, what: str) -> T:
        """Ask each in turn until one answers. If none does, the error starts with `what`."""
        errors = []
        for address in self._addresses:
            try:
                return self._ask(address, question, deadline)
            except redis.RedisError as error:
                errors.append(f"{address[0]}:{address[1]}: {error}")
            if not deadline.left():
                break
        raise redis.ConnectionError(f"{what} ({'; '.join(errors)})")

    def ask_last(self, address: RedisAddress | None = None) -> None:
        """Move this server to the end of the order, or else the one that is first now."""
        last = address or self._addresses[0]
        self._addresses = sorted(self._addresses, key=last.__eq__)

    def replace(self, addresses: Iterable[RedisAddress]) -> None:
        """Use these servers from now on. Those that were known keep their order, and come first."""
        current = dict.fromkeys(addresses)
        kept = [each for each in self._addresses if each in current]
        self._addresses = list(dict.fromkeys([*kept, *current]))

    def _ask(self, address: RedisAddress, question: _Question[T], deadline: Deadline) -> T:
        try:
            own_deadline = Deadline(min(self._timeout, deadline.left()))
            with self.connections.borrow(address, own_deadline) as connection:
                return question(connection, address)
        except redis.RedisError:
            self.ask_last(address)
            raise


class SentinelRouter(Router):
    """Asks the sentinels for the primary, every second and after a failure."""

    def __init__(self, settings: RedisSettings, deadline: float) -> None:
        super().__init__(settings)
        self._sentinels = _SeedNodes(settings, settings.for_sentinels, deadline)
        self._primary: RedisAddress | None = None
        self._has_failed = False
        self._check_at = 0.0

    def primary(self, key: bytes, deadline: Deadline) -> RedisAddress:
        primary, has_failed = self._primary, self._has_failed
        if primary and not has_failed and time.monotonic() < self._check_at:
            return primary
        self._check_at = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        try:
            if primary and not has_failed:
                primary = self._sentinels.ask_first(self._ask, deadline)
            else:
                what = "no sentinel named the primary"
                primary = self._sentinels.ask_any(self._ask, deadline, what)
        except redis.RedisError:
            # A primary that may still work is not given up for want of a sentinel.
            if primary is None:
                raise
        self._primary, self._has_failed = primary, False
        self._check_at = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        return primary

    def report_failure(self, address: RedisAddress) -> None:
        if self._primary == address:
            self._has_failed = True
            # It may be cut off with the old primary, and never hear of the new one.
            self._sentinels.ask_last()

    def close(self) -> None:
        self._sentinels.connections.close()

    def _ask(self, connection: RedisConnection, sentinel: RedisAddress) -> RedisAddress:
        service = self._settings.service
        if answer := connection.ask("SENTINEL", "get-master-addr-by-name", service):
            return answer[0], int(answer[1])
        raise redis.ResponseError(f"it watches no {service!r}; use the name in sentinel.conf")


class ClusterRouter(Router):
    """Keeps the primary of each slot, and asks for them all again after a failure."""

    def __init__(self, settings: RedisSettings, deadline: float) -> None:
        super().__init__(settings)
        self._nodes = _SeedNodes(settings, settings.for_data, deadline)
        self._owners: list[RedisAddress | None] = []

    def primary(self, key: bytes, deadline: Deadline) -> RedisAddress:
        slot = self.slot(key)
        if owner := (self._owners or self._look_up(deadline))[slot]:
            return owner
        self._owners = []
        self._nodes.ask_last()
        raise redis.ConnectionError(f"no node serves slot {slot}; see redis-cli --cluster check")

    def primaries(self, deadline: Deadline) -> list[RedisAddress]:
        return sorted(filter(None, set(self._look_up(deadline))))

    def slot(self, key: bytes) -> int:
        return key_slot(key)

    def moved(self, slot: int, owner: RedisAddress) -> None:
        """Record a server's answer that a slot has moved."""
        if owners := self._owners:
            owners[slot] = owner

    def report_failure(self, address: RedisAddress) -> None:
        self._owners = []
        self._nodes.ask_last(address)

    def close(self) -> None:
        self._nodes.connections.close()

    def _look_up(self, deadline: Deadline) -> list[RedisAddress | None]:
        owners = self._owners = self._nodes.ask_any(self._ask, deadline, "no node listed the slots")
        return owners

    def _ask(self, connection: RedisConnection, node: RedisAddress) -> list[RedisAddress | None]:
        owners: list[RedisAddress | None] = [None] * REDIS_CLUSTER_HASH_SLOTS
        known = list(self._settings.addresses)
        for first, last, *servers in connection.ask("CLUSTER", "SLOTS"):
            # No host means that of the node which answers. The primary comes first.
            addresses = [(host or node[0], port) for host, port, *_ in servers]
            owners[first : last + 1] = addresses[:1] * (last + 1 - first)
            known += addresses
        self._nodes.replace(known)
        return owners


def router_for(variant: str | None, settings: RedisSettings, deadline: float) -> Router:
    """Return the router for a URL's variant."""
    if variant == "sentinel":
        return SentinelRouter(settings, deadline)
    if variant == "cluster":
        return ClusterRouter(settings, deadline)
    return Router(settings)
