"""The project's scheduler, whose store follows `DATABASES`."""

import asyncio
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib import import_module
from threading import RLock
from typing import Any, TypeVar, cast

from asgiref.sync import sync_to_async
from django.db import connections, transaction
from django.db.backends.base.base import NO_DB_ALIAS, BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.utils.connection import ConnectionProxy

from onbeat._app.scheduler import Scheduler
from onbeat._app.settings import SchedulerOptions
from onbeat._engine.node import NodeThreads
from onbeat._engine.run_services import in_run_transaction
from onbeat._runner.context import active_run
from onbeat.admin import Admin
from onbeat.integrations.django.blocks import OpenBlocks
from onbeat.integrations.django.connections import OrmConnections
from onbeat.integrations.django.operating import DjangoAdmin
from onbeat.integrations.django.rollbacks import MemoryRollbacks
from onbeat.integrations.django.settings import project_name, read_options, url_of_backend
from onbeat.locks import Locks
from onbeat.stores.protocols import Store
from onbeat.stores.transactional import DeferredStore, JoinedStore
from onbeat.tasks.enqueueing import awaited, joined

T = TypeVar("T")

_DJANGO_CONNECTIONS = (BaseDatabaseWrapper, ConnectionProxy)


class DjangoScheduler(Scheduler):
    """The project's `app`: a `Scheduler` that knows Django's databases, transactions and tests."""

    def __init__(self, alias: str | None, options: dict[str, Any]) -> None:
        """`alias` is the store's database, unless `options` name a store."""
        self._alias = alias
        # The entry of `DATABASES` as it was last read, and the URL that it gave.
        self._url = ""
        self._database: dict[str, Any] = {}
        self._settings_mutex = RLock()
        self._test_store: str | None = options.pop("test_store", "memory://")
        self._testing = False
        self._rollbacks = MemoryRollbacks()
        # What a node imports before it starts, for the tasks that are declared on the way.
        self._node_imports: list[str] = []
        if alias:
            self._read_database(alias)
            options = options | {"store": self._url}
        # The store that `DATABASES` named before any test, and the one that it has led to since.
        self._real_url = self._followed_url = self._url
        super().__init__(**options)
        self._application.name = project_name()
        self._framework = OrmConnections(self._store_alias)
        self._producer.joined = self._joined
        self._producer.awaited = self._awaited
        connection_created.connect(self._on_connection)
        # An app that was loaded earlier may have made a query.
        for connection in connections.all(initialized_only=True):
            if connection.connection is not None:
                self._guard_sqlite(connection)

    @property
    def admin(self) -> Admin:
        """An `Admin` whose changes inside `atomic()` are made only if the block commits."""
        self._follow_settings()
        return DjangoAdmin._on(self._store_handle, lambda: self.locks)

    @property
    def locks(self) -> Locks:
        """The project's `Locks`. A lock is taken at once, even inside `atomic()`."""
        self._follow_settings()
        return super().locks

    def _configure(self, changes: SchedulerOptions) -> None:
        is_change = bool(self._options)
        super()._configure(changes)
        if is_change and changes.keys() & {"store", "locks"}:
            # They count as a `STORE` and `LOCKS`, which tests must replace anew.
            self._testing = False
            if "store" in changes:
                self._alias = None

    def _store(self) -> Store:
        self._follow_settings()
        return super()._store()

    def _use_locks(self, locks: Locks) -> Locks:
        # A lock that was made on import must follow too, without a further look at `app.locks`.
        locks._before_use = self._follow_settings
        return super()._use_locks(locks)

    def _start(
        self, loop: asyncio.AbstractEventLoop | None, give_up: Callable[[], bool] = lambda: False
    ) -> NodeThreads:
        self._import_for_node()
        self._follow_settings()
        return super()._start(loop, give_up)

    def _import_for_node(self) -> None:
        for module in self._node_imports:
            import_module(module)

    def _store_alias(self) -> str | None:
        """Django's name for the store's database, even while a test's store stands in for it."""
        self._follow_settings()
        return self._alias if self._store_handle.given == self._followed_url else None

    def _shared_alias(self) -> str | None:
        """Django's name for the store's database, if the two can share a transaction."""
        self._follow_settings()
        return self._alias if self._store_handle.given == self._url and self._can_join() else None

    def _can_join(self) -> bool:
        return not self._in_harness and self._store_handle.url.scheme != "memory"

    def _read_database(self, alias: str) -> None:
        database = dict(connections.settings[alias])
        self._url = url_of_backend(connections[alias], database)
        self._database = database

    def _follow_settings(self) -> None:
        """Move to the store that the settings now name.

        Django's tests begin, and rename the database, after this object was made.
        """
        with self._settings_mutex:
            if self._in_harness:
                return
            if self._test_store and not self._testing and _is_testing():
                self._begin_testing(self._test_store)
            if self._alias:
                self._follow_database(self._alias)
            # A node that is running must not find its own record gone.
            if self._testing and not self._threads and self._store_handle.url.scheme == "memory":
                self._rollbacks.follow(self._store_handle.opened)

    def _begin_testing(self, test_store: str) -> None:
        """Replace a `STORE` and `LOCKS`, of which Django makes no test copy."""
        self._testing = True
        if not self._alias:
            self._move_to(test_store)
        if self._locks and not self._locks_are_in_the_store:
            self._locks._redirect(test_store)

    def _follow_database(self, alias: str) -> None:
        if connections.settings[alias] != self._database:
            self._read_database(alias)
        url = self._url
        # Django makes a test database only for the aliases that the chosen tests ask for.
        if self._test_store and self._testing and url == self._real_url:
            url = self._test_store
        # A store that the command line has chosen meanwhile is left alone.
        if url != self._followed_url and self._store_handle.given == self._followed_url:
            self._followed_url = url
            self._move_to(url)

    def _move_to(self, url: str) -> None:
        self._close_connections()
        self._redirect(url, None)

    def _on_connection(self, connection: BaseDatabaseWrapper, **_: Any) -> None:
        # The test runner is about to copy or drop a database, which PostgreSQL refuses if in use.
        if connection.alias == NO_DB_ALIAS and self._shared_alias() and not self._threads:
            self._close_connections()
        self._follow_settings()
        self._guard_sqlite(connection)

    def _guard_sqlite(self, connection: BaseDatabaseWrapper) -> None:
        if connection.vendor != "sqlite":
            return
        handles = (self._store_handle, self._locks._store_handle if self._locks else None)
        known = [each.url for each in handles if each and each.is_resolved]
        if urls := [url for url in known if url.scheme == "sqlite"]:
            # Not at the top, because a project whose store is Redis need not load SQLAlchemy.
            from onbeat.integrations.django.checkpoints import take_over_checkpoints

            take_over_checkpoints(connection, urls)

    def _close_connections(self) -> None:
        self._store_handle.close()
        if self._locks and self._locks_are_in_the_store:
            self._locks._store_handle.close()

    @contextmanager
    def _joined(self, store: Store, given: object) -> Iterator[Store]:
        """The store for a change: in a transaction on its own database, or waiting for others."""
        if given is not None and not isinstance(given, _DJANGO_CONNECTIONS):
            yield cast(Store, JoinedStore(store, given))
            return
        blocks = OpenBlocks()
        if given is not None and self._can_join():
            connection = connections[given.alias]
        elif (alias := self._shared_alias()) and _in_transaction(connections[alias]):
            connection = connections[alias]
        else:
            # A run's `transaction()` on a STORE has a connection of its own.
            with joined(store, None) if self._can_join() else nullcontext(store) as store:
                yield cast(Store, DeferredStore(store, blocks)) if blocks else store
            return
        # If this transaction is a `TestCase`'s, or is managed by hand, the other blocks decide.
        waits = given is None and blocks and connection not in blocks.connections
        # Like a model's `save()`: after a failure, the transaction can only be rolled back.
        with transaction.atomic(connection.alias, savepoint=False):
            connection.validate_no_broken_transaction()
            store = cast(Store, JoinedStore(store, connection.connection))
            yield cast(Store, DeferredStore(store, blocks)) if waits else store

    async def _awaited(self, call: Callable[[Any], T], connection: Any) -> T:
        """Make the call on the thread of the ORM's own async calls, which has any transaction."""
        if connection is not None and not isinstance(connection, _DJANGO_CONNECTIONS):
            return await awaited(call, connection)
        # A harness's handlers use only its own threads, which have the test's connections, and
        # `atransaction()` lets in only the calls that it makes itself.
        if active_run.get(None) and (self._in_harness or in_run_transaction(self._store())):
            return await awaited(call, None)
        return await sync_to_async(call)(connection)

    def _after_fork(self) -> None:
        super()._after_fork()
        self._settings_mutex = RLock()


def _is_testing() -> bool:
    """Whether `setup_test_environment()` is in force, as under Django's runner and pytest-django.

    Its visible effects prove nothing: the locmem mail backend makes an outbox in production too.
    """
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data")


def _in_transaction(connection: BaseDatabaseWrapper) -> bool:
    return connection.in_atomic_block or (
        connection.connection is not None and not connection.autocommit
    )


@cache
def project_scheduler() -> DjangoScheduler:
    """The project's one scheduler, which is built at the first call."""
    return DjangoScheduler(*read_options())
