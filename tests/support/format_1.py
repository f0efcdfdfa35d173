"""Clients that act as those of format 1 did, to make a store that needs upgrading."""

import json
from contextlib import closing, contextmanager
from unittest.mock import patch

import redis

from onbeat._core.definitions import encode
from onbeat._core.records import Node, NodeDetails
from onbeat.stores import open_store, protocols
from onbeat.stores.protocols import StoreOptions
from onbeat.stores.sql import catalog
from onbeat.stores.sql.sqlite.wake_ups import SqliteNotifier
from onbeat.stores.sql.store import SqlStore

# In milliseconds.
LONG_LEASE = 3_600_000


@contextmanager
def old_release():
    """Within it, this process knows only format 1. No new node may be running meanwhile."""
    with (
        patch.multiple(protocols, FORMAT=1, OLDEST_READER=1),
        patch.object(catalog, "NODE_MARK", ""),
        # It had no table for these.
        patch.object(SqliteNotifier, "_append", lambda *_: None),
        # Its `join` did not look at the format again.
        patch.object(SqlStore, "join", lambda store, node: store._catalog.join(node)),
    ):
        yield


def old_node(name="old", timeout=LONG_LEASE):
    details = NodeDetails("host", 1, {}, 1.0, 1, 1)
    return Node(f"{name}/0123456789", "", timeout, encode(details))


def create(url, namespace, *nodes):
    """Make a store in format 1, which these nodes have joined."""
    with old_release(), closing(open_store(url, StoreOptions(namespace))) as store:
        store.forget_nodes([])
        for node in nodes:
            store.join(node)


def stop(url, namespace, node):
    with old_release(), closing(open_store(url, StoreOptions(namespace))) as store:
        assert store.end_node(node.id, "left", None)


def join_on_redis(url, namespace, node, now):
    """The write of an old node's join, which follows its look at the format."""
    fields = {name: getattr(node, name) for name in node.__struct_fields__}
    with redis.Redis.from_url(url) as client:
        record = json.dumps(fields | {"started": now, "seen": now})
        client.hset(f"onbeat:{{{namespace}}}:nodes", node.id, record)
