"""The ORM's connections around a run. Django itself looks after them only around a request.

A kept connection is tested before each run, so a restart of the database fails no run that starts
after it. Coroutines, dataflow threads and isolated runs have connections of their own, which are
closed at their end.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import Error, connections, reset_queries
from django.db.backends.base.base import BaseDatabaseWrapper

from onbeat._core.forks import abandon
from onbeat._core.runtime import FrameworkHooks
from onbeat.stores.protocols import Store, Transaction


class OrmConnections(FrameworkHooks):
    """Checks and closes the ORM's connections around each run, as Django does around a request."""

    def __init__(self, store_alias: Callable[[], str | None]) -> None:
        """`store_alias` gives the database that is the store outside tests, if one is."""
        self._store_alias = store_alias

    def transaction(self, store: Store, limit: float) -> AbstractContextManager[Transaction]:
        # Not at the top, because a project whose store is Redis need not load SQLAlchemy.
        from onbeat.integrations.django.completing import run_transaction

        return run_transaction(store, limit, self._store_alias())

    @contextmanager
    def of_worker(self) -> Iterator[None]:
        """Around a run on a pool's thread, whose connections last as `CONN_MAX_AGE` says."""
        for connection in _open_connections():
            # Whatever CONN_HEALTH_CHECKS says: a job may not get a second chance.
            with suppress(Error):
                connection.close_if_unusable_or_obsolete()
                if connection.connection is not None and not connection.is_usable():
                    connection.close()
        try:
            yield
        finally:
            reset_queries()
            for connection in _open_connections():
                # The run's work is done, and must not fail over this.
                with suppress(Error):
                    connection.close_if_unusable_or_obsolete()

    @contextmanager
    def of_thread(self) -> Iterator[None]:
        """Around the work of a thread that ends with its run, whose connections are then closed."""
        try:
            yield
        finally:
            _close_all()

    @asynccontextmanager
    async def of_coroutine(self) -> AsyncIterator[None]:
        """Around a coroutine's run, whose queries get a thread of their own, as a request's do."""
        async with ThreadSensitiveContext():
            try:
                yield
            finally:
                await sync_to_async(_close_all)()

    def start_blocking(self, call: Callable[[], Any]) -> asyncio.Future[Any]:
        """On the thread of the ORM's own async calls, so that a transaction covers those."""
        return asyncio.ensure_future(sync_to_async(call)())

    def after_isolation(self) -> None:
        """In a forked child, drop the parent's connections and pools without closing them."""
        for connection in connections.all(initialized_only=True):
            abandon(connection)
            del connections[connection.alias]
        for connection in connections.all():
            if pools := getattr(connection, "_connection_pools", None):
                abandon(dict(pools))
                pools.clear()

    @contextmanager
    def lent(self) -> Iterator[Callable[[], None]]:
        """Share this thread's connections, so that handlers see what a `TestCase` has written."""
        shared = connections.all()

        def borrow() -> None:
            for connection in shared:
                connections[connection.alias] = connection

        with ExitStack() as sharing:
            for connection in shared:
                connection.inc_thread_sharing()
                sharing.callback(connection.dec_thread_sharing)
            yield borrow


def _open_connections() -> list[BaseDatabaseWrapper]:
    return [each for each in connections.all(initialized_only=True) if each.connection is not None]


def _close_all() -> None:
    for connection in _open_connections():
        with suppress(Error):
            connection.close()
