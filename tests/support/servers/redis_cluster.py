from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from tests.support.servers.base import HOST
from tests.support.servers.group import ServerGroup, addresses_of
from tests.support.servers.redis import RedisServer
from tests.support.waiting import wait_for


class ClusterNode(RedisServer):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.bus_port = self._another_port()
        self._settings |= {"cluster-enabled": "yes", "cluster-port": self.bus_port}

    @property
    def id(self) -> str:
        return self.ask("CLUSTER", "MYID")

    def meet(self, other: "ClusterNode") -> None:
        self.ask("CLUSTER", "MEET", HOST, other.port, other.bus_port)

    def knows(self, other: "ClusterNode") -> bool:
        return other.id in self.ask("CLUSTER", "NODES")

    def is_ready(self) -> bool:
        return "cluster_state:ok" in self.ask("CLUSTER", "INFO")


class RedisCluster(ServerGroup):
    """Three primaries, each with a third of the slots."""

    def __init__(self, *, tls: bool = False) -> None:
        self._tls = tls
        self.nodes: list[ClusterNode] = []

    @property
    def url(self) -> str:
        first = self.nodes[0]
        url = f"+cluster://:{first.password}@{addresses_of(self.nodes[:3])}"
        return f"rediss{url}?ssl_ca_certs={first.certificate}" if self._tls else f"redis{url}"

    def owner(self, key: str) -> ClusterNode:
        slot = key_slot(key.encode())
        ranges = self.nodes[0].ask("CLUSTER", "SLOTS")
        (port,) = (owner[1] for first, last, owner, *_ in ranges if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)

    @contextmanager
    def moving(self, key: str) -> Iterator["SlotMove"]:
        """The key's slot is on its way to another primary within the block, and there after it."""
        source = self.owner(key)
        target = self.nodes[(self.nodes.index(source) + 1) % 3]
        move = SlotMove(key_slot(key.encode()), source, target)
        target.ask("CLUSTER", "SETSLOT", move.slot, "IMPORTING", source.id)
        source.ask("CLUSTER", "SETSLOT", move.slot, "MIGRATING", target.id)
        try:
            yield move
        finally:
            while move.carry(100):
                pass
            for node in dict.fromkeys([target, source, *self.nodes[:3]]):
                node.ask("CLUSTER", "SETSLOT", move.slot, "NODE", target.id)

    def add_replicas(self, primary: ClusterNode, count: int) -> None:
        for replica in [self._add_node() for _ in range(count)]:
            wait_for(lambda each=replica: each.knows(primary), "the replica to join")
            replica.ask("CLUSTER", "REPLICATE", primary.id)
            # Meeting again spreads the news at once, where gossip takes seconds.
            for node in self.nodes[:3]:
                replica.meet(node)
        primary.wait_for_replicas(count)
        # A primary votes only for a node that it knows to be a replica.
        for node in self.nodes:
            wait_for(
                lambda each=node: len(each.ask("CLUSTER", "REPLICAS", primary.id)) == count,
                "every node to know the replicas",
            )

    def watch_closely(self) -> None:
        """Fail over after a second's silence. Until this call, a busy machine causes none."""
        for node in self.nodes:
            node.ask("CONFIG", "SET", "cluster-node-timeout", 1000)

    def _start(self) -> None:
        for third in range(3):
            first, end = (REDIS_CLUSTER_HASH_SLOTS * n // 3 for n in (third, third + 1))
            self._add_node(epoch=third + 1).ask("CLUSTER", "ADDSLOTS", *range(first, end))
        for node in self.nodes:
            wait_for(node.is_ready, "the cluster to form")

    def _add_node(self, epoch: int = 0) -> ClusterNode:
        alike = self.nodes[0].likeness() if self.nodes else {"tls": self._tls}
        # However long a replica has been cut off, it may be elected.
        settings = {"cluster-replica-validity-factor": 0}
        node = self._started(ClusterNode(settings=settings, **alike))
        node.ask("CLUSTER", "SET-CONFIG-EPOCH", epoch)
        for other in self.nodes:
            node.meet(other)
        self.nodes.append(node)
        return node


class SlotMove:
    def __init__(self, slot: int, source: ClusterNode, target: ClusterNode) -> None:
        self.slot, self.source, self.target = slot, source, target

    def carry(self, count: int) -> int:
        """Move up to so many of the slot's keys, and return how many that was."""
        if keys := self.source.ask("CLUSTER", "GETKEYSINSLOT", self.slot, count):
            place = (HOST, self.target.port, "", 0, 30_000, "AUTH", self.target.password)
            self.source.ask("MIGRATE", *place, "KEYS", *keys)
        return len(keys)
