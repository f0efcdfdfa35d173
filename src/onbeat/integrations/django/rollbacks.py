"""Keeps what one of Django's tests has stored from reaching the next.

A store in the test database is rolled back with a `TestCase`. One in memory has to be put back.
"""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any, NamedTuple

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from onbeat.integrations.django.blocks import test_case_blocks
from onbeat.stores.memory.data import Data
from onbeat.stores.memory.store import MemoryStore
from onbeat.stores.protocols import Store

_PAGE_SIZE = 200


class _Savepoint(NamedTuple):
    """A store's records as they were when one of a `TestCase`'s blocks first used it."""

    connection: BaseDatabaseWrapper
    block: object
    data: Data
    records: dict[str, Any]


class MemoryRollbacks:
    """Rolls a store in memory back with the blocks of a `TestCase`: its class's and each test's."""

    def __init__(self) -> None:
        self._savepoints: list[_Savepoint] = []

    def follow(self, store: Store) -> None:
        """Call it before each use of the store, since Django does not say when a test ends."""
        if not isinstance(store, MemoryStore):
            return
        for position, each in enumerate(self._savepoints):
            if each.block not in test_case_blocks(each.connection):
                with each.data.lock:
                    # The revision only grows, or readers would keep what they have cached.
                    vars(each.data).update(each.records, revision=each.data.revision + 1)
                del self._savepoints[position:]
                break
        data, known = store._data, [each.block for each in self._savepoints]
        for connection in connections.all(initialized_only=True):
            for block in test_case_blocks(connection):
                if block not in known:
                    with data.lock:
                        records = deepcopy(vars(data), {id(data.lock): data.lock})
                    self._savepoints.append(_Savepoint(connection, block, data, records))


def drop_schedules(store: Store, tasks: Iterable[str]) -> None:
    """Delete the tasks' run-time schedules, which Django's flush of a test database leaves."""
    for task in tasks:
        while keys := [each.key for each in store.schedules(task, "", _PAGE_SIZE) if each.key]:
            for key in keys:
                store.drop_schedule(task, key)
