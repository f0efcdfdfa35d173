"""Reading nodes, and changing one only if it is still exactly what was read."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from uuid import uuid4

from kazoo.exceptions import (
    BadVersionError,
    NodeExistsError,
    NoNodeError,
    NotEmptyError,
    RolledBackError,
)

from onbeat.stores.zookeeper.connection import Call


class Node(NamedTuple):
    path: str
    data: bytes
    # kazoo's ZnodeStat.
    stat: Any


def read(call: Call, path: str) -> Node | None:
    return next(iter(read_many(call, [path])), None)


def read_many(call: Call, paths: Sequence[str]) -> list[Node]:
    """Those that exist."""

    def attempt() -> list[Node]:
        # A follower may lag behind the leader until it is told to catch up.
        caught_up = call.kazoo.sync_async("/")
        requests = [call.kazoo.get_async(path) for path in paths]
        call.result(caught_up)
        found = []
        for path, request in zip(paths, requests, strict=True):
            with suppress(NoNodeError):
                data, stat = call.result(request)
                found.append(Node(path, data or b"", stat))
        return found

    return call.repeatable(attempt)


def children(call: Call, path: str) -> list[str]:
    def attempt() -> list[str]:
        call.result(call.kazoo.sync_async("/"))
        try:
            return sorted(call.result(call.kazoo.get_children_async(path)))
        except NoNodeError:
            return []

    return call.repeatable(attempt)


def create(call: Call, path: str, data: bytes) -> Node | None:
    """None if the node exists."""
    try:
        _, stat = call.result(call.kazoo.create_async(path, data, makepath=True, include_data=True))
    except NodeExistsError:
        return None
    return Node(path, data, stat)


def replace(call: Call, node: Node, data: bytes) -> Node | None:
    """None if the node has changed."""
    if transaction := _pinned_transaction(call, node):
        transaction.set_data(node.path, data, node.stat.version)
        if results := _commit(call, transaction):
            return Node(node.path, data, results[-1])
    return None


def delete(call: Call, node: Node) -> bool:
    """False if the node has changed, or has children."""
    if transaction := _pinned_transaction(call, node):
        transaction.delete(node.path, node.stat.version)
        return bool(_commit(call, transaction))
    return False


def _pinned_transaction(call: Call, node: Node) -> Any:
    """Begin a transaction that fails if the node is deleted, even if it is then recreated.

    A version is not enough, because a recreated node counts from 0 again. So the node gets an
    ephemeral child, the pin, which the transaction removes: nobody can delete the node and leave
    the pin. Returns None if the node has already changed.
    """
    pin = f"{node.path}/onbeat-pin-{uuid4().hex}"
    pinned = call.kazoo.create_async(pin, ephemeral=True)
    current = call.kazoo.exists_async(node.path)
    try:
        call.result(pinned)
    except NoNodeError:
        return None
    stat = call.result(current)
    if not stat or stat.mzxid != node.stat.mzxid:
        _unpin(call, pin)
        return None
    transaction = call.kazoo.transaction()
    transaction.delete(pin)
    return transaction


def _commit(call: Call, transaction: Any) -> list[Any] | None:
    results: list[Any] = call.result(transaction.commit_async())
    errors = [each for each in results if isinstance(each, Exception)]
    if not errors:
        return results
    _unpin(call, transaction.operations[0].path)
    cause = next(error for error in errors if not isinstance(error, RolledBackError))
    if isinstance(cause, BadVersionError | NoNodeError | NotEmptyError):
        return None
    raise cause


def _unpin(call: Call, pin: str) -> None:
    with suppress(NoNodeError):
        call.result(call.kazoo.delete_async(pin))
