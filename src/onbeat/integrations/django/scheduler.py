"""The project's scheduler, whose store follows `DATABASES`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import RLock
from typing import Any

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


class DjangoScheduler(Scheduler):
    def __init__(self, alias: str | None, options: dict[str, Any]) -> None:
        """`alias` is the store's database, unless `options` name a store."""
        self._alias, self._url = alias, ""
        self._database: dict[str, Any] = {}
        self._following = RLock()
        if alias:
            self._read_database(alias)
            options = options | {"store": self._url}
        super().__init__(**options)
        self._surroundings = OrmConnections()
        self._queue.joined = self._joined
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
        is_djangos = self._choice.target == self._url and self._choice.url.scheme != "memory"
        return self._alias if is_djangos and not self._diverted else None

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
        if isinstance(given, BaseDatabaseWrapper | ConnectionProxy):
            alias = given.alias
            joins = not self._diverted and self._choice.url.scheme != "memory"
        else:
            alias = self._shared_alias() if given is None else None
            joins = bool(alias) and _in_transaction(connections[alias or ""])
        if not alias or not joins:
            yield None if alias else given
            return
        # Like a model's `save()`: after a failure, the transaction can only be rolled back.
        with transaction.atomic(alias, savepoint=False):
            connections[alias].validate_no_broken_transaction()
            yield connections[alias].connection

    def _after_fork(self) -> None:
        super()._after_fork()
        self._following = RLock()


def _in_transaction(connection: BaseDatabaseWrapper) -> bool:
    return connection.in_atomic_block or (
        connection.connection is not None and not connection.autocommit
    )


@cache
def project_scheduler() -> DjangoScheduler:
    return DjangoScheduler(*read_options())
