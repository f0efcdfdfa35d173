"""An `AsyncConnection` for a blocking connection, whose statements go to a thread.

A real async driver would need a second copy of each database's settings, locks and guards, and
could not share Django's connection. Here the transaction stays what it is, and only its cursors
change: SQLAlchemy's greenlets let them await the thread.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Dialect, Engine
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine
from sqlalchemy.util import concurrency

from onbeat._core.threads import BlockingCalls

# For each engine. A new dialect for each transaction would compile every statement anew.
_async_engines: WeakKeyDictionary[Engine, AsyncEngine] = WeakKeyDictionary()
# The attribute of a connection that has its `_Driver`.
_DRIVER = "_onbeat_driver"


@contextmanager
def awaiting(connection: Connection, calls: BlockingCalls) -> Iterator[AsyncConnection]:
    """Within the block, the connection can be used from a coroutine."""
    if not (engine := _async_engines.get(connection.engine)):
        own = connection.engine
        engine = AsyncEngine(Engine(own.pool, _async_dialect(own.dialect), own.url))
        _async_engines[own] = engine
    dialect, connection.dialect = connection.dialect, engine.dialect
    vars(connection)[_DRIVER] = _Driver(connection.connection.dbapi_connection, calls)
    try:
        yield AsyncConnection(engine, connection)
    finally:
        connection.dialect = dialect


def _async_dialect(dialect: Any) -> Dialect:
    class ExecutionContext(dialect.execution_ctx_cls):  # type: ignore[misc]
        def create_cursor(self) -> Any:
            cursor = super().create_cursor()
            return _Cursor(cursor, vars(self.root_connection)[_DRIVER], self._is_server_side)

        def create_server_side_cursor(self) -> Any:
            # SQLite's ordinary cursor already reads its rows as they are fetched.
            has_them = dialect.supports_server_side_cursors
            return super().create_server_side_cursor() if has_them else self.create_default_cursor()

    changed = copy.copy(dialect)
    changed.is_async = changed.supports_server_side_cursors = True
    changed.execution_ctx_cls = ExecutionContext
    return changed  # type: ignore[no-any-return]


class _Driver:
    """Makes the calls of one DB-API connection, one at a time."""

    def __init__(self, connection: Any, calls: BlockingCalls) -> None:
        self._connection = connection
        self._calls = calls
        self._lock = Lock()

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def locked() -> Any:
            with self._lock:
                return function(*args, **kwargs)

        # A blocking enqueue that joins the transaction is in no greenlet.
        if not concurrency.in_greenlet():
            return locked()
        return concurrency.await_only(self._calls.run(locked, self._interrupt))

    def _interrupt(self) -> None:
        """End the statement in progress, by SQLite's way or psycopg's. PyMySQL has none."""
        for name in ("interrupt", "cancel"):
            if interrupt := getattr(self._connection, name, None):
                interrupt()


class _Cursor:
    """A DB-API cursor that reads its rows with its statement, as async drivers' cursors do."""

    def __init__(self, cursor: Any, driver: _Driver, is_streaming: bool) -> None:
        self._cursor = cursor
        self._driver = driver
        self._is_streaming = is_streaming
        self._rows: deque[Any] = deque()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)

    def execute(self, *args: Any, **kwargs: Any) -> None:
        self._driver.call(self._and_read, partial(self._cursor.execute, *args, **kwargs))

    def executemany(self, *args: Any, **kwargs: Any) -> None:
        self._driver.call(self._cursor.executemany, *args, **kwargs)

    def fetchone(self) -> Any:
        return next(iter(self.fetchmany(1)), None)

    def fetchmany(self, size: int | None = None) -> list[Any]:
        size = self._cursor.arraysize if size is None else size
        if self._is_streaming:
            return list(self._driver.call(self._cursor.fetchmany, size))
        return [self._rows.popleft() for _ in range(min(size, len(self._rows)))]

    def fetchall(self) -> list[Any]:
        if self._is_streaming:
            return list(self._driver.call(self._cursor.fetchall))
        return self.fetchmany(len(self._rows))

    def close(self) -> None:
        if self._is_streaming:
            self._driver.call(self._cursor.close)
        else:
            self._cursor.close()

    async def _async_soft_close(self) -> None:
        """SQLAlchemy calls this on an async driver's cursor. The rows are already read."""

    def _and_read(self, execute: Callable[[], object]) -> None:
        execute()
        if self._cursor.description and not self._is_streaming:
            self._rows = deque(self._cursor.fetchall())
