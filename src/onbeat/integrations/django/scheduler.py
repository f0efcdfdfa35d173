"""The project's scheduler, whose store follows `DATABASES`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from threading import RLock
from typing import Any, TypeVar

from asgiref.sync import sync_to_async
from django.db import connections, transaction
from django.db.backends.base.base import NO_DB_ALIAS, BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.utils.connection import ConnectionProxy

from onbeat.admin import Admin
from onbeat.integrations.django.connections import OrmConnections
from onbeat.integrations.django.databases import store_url
from onbeat.integrations.django.options import read_options
from onbeat.locks import Locks
from onbeat.scheduler import Scheduler
from onbeat.tasks.queue import awaited

T = TypeVar("T")

_CONNECTIONS = (BaseDatabaseWrapper, ConnectionProxy)


class DjangoScheduler(Scheduler):
    def __init__(self, alias: str | None, options: dict[str, Any]) -> None:
        """`alias` is the store's database, unless `options` name a store."""
        self._alias, self._url = alias, ""
        self._database: dict[str, Any] = {}
        self._following = RLock()
        self._test_store: str | None = options.pop("test_store", "memory://")
        if alias:
            self._read_database(alias)
            options = options | {"store": self._url}
        super().__init__(**options)
        self._surroundings = OrmConnections()
        self._queue.joined, self._queue.awaited = self._joined, self._awaited
        connection_created.connect(self._on_connection)

    @property
    def admin(self) -> Admin:
        self._follow()
        return super().admin

    @property
    def locks(self) -> Locks:
        self._follow()
        return super().locks

    def _shared_alias(self) -> str | None:
        """Django's name for the store's database, if the two can share a transaction."""
        self._follow()
        return self._alias if self._choice.target == self._url and self._can_join() else None

    def _can_join(self) -> bool:
        return not self._diverted and self._choice.url.scheme != "memory"

    def _read_database(self, alias: str) -> None:
        database = dict(connections.settings[alias])
        self._url = store_url(connections[alias].vendor, database)
        self._database = database

    def _follow(self) -> None:
        """Django's test runner renames the database after this object was made."""
        with self._following:
            if self._alias and connections.settings[self._alias] != self._database:
                earlier = self._url
                self._read_database(self._alias)
                if self._choice.target == earlier != self._url:
                    self._close_connections()
                    self._redirect(self._url, None)
            elif not self._alias and self._test_store and _is_testing():
                self._close_connections()
                self._redirect(self._test_store, None)
                self._test_store = None

    def _on_connection(self, connection: BaseDatabaseWrapper, **_: Any) -> None:
        # The test runner is about to copy or drop a database, which PostgreSQL refuses if in use.
        if connection.alias == NO_DB_ALIAS and self._shared_alias() and not self._threads:
            self._close_connections()
        self._follow()

    def _close_connections(self) -> None:
        self._choice.close()
        if self._locks and self._locks_follow_store:
            self._locks._choice.close()

    @contextmanager
    def _joined(self, given: object) -> Iterator[object]:
        if given is None and (alias := self._shared_alias()):
            given = connections[alias] if _in_transaction(connections[alias]) else None
        if not isinstance(given, _CONNECTIONS):
            yield given
        elif not self._can_join():
            yield None
        else:
            connection = connections[given.alias]
            # Like a model's `save()`: after a failure, the transaction can only be rolled back.
            with transaction.atomic(given.alias, savepoint=False):
                connection.validate_no_broken_transaction()
                yield connection.connection

    async def _awaited(self, call: Callable[[Any], T], connection: Any) -> T:
        """On the thread where the ORM's own coroutines go, which has any open transaction."""
        is_djangos = connection is None or isinstance(connection, _CONNECTIONS)
        if is_djangos and not self._diverted:
            return await sync_to_async(call)(connection)
        return await awaited(call, None if is_djangos else connection)

    def _after_fork(self) -> None:
        super()._after_fork()
        self._following = RLock()


def _is_testing() -> bool:
    """Django's test environment, which pytest-django also sets up, has an outbox for mail."""
    return hasattr(sys.modules.get("django.core.mail"), "outbox")


def _in_transaction(connection: BaseDatabaseWrapper) -> bool:
    return connection.in_atomic_block or (
        connection.connection is not None and not connection.autocommit
    )


@cache
def project_scheduler() -> DjangoScheduler:
    return DjangoScheduler(*read_options())
