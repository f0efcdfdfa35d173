"""An SQL store at work on a connection that belongs to its caller.

`store_on` serves a producer's `connection=`, and `transaction_on` a framework such as Django, whose
own connection must carry a handler's transaction.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar, cast

from sqlalchemy import Connection, NullPool
from sqlalchemy.exc import DBAPIError

from onbeat._core.errors import OnbeatError, StoreError
from onbeat.stores.protocols import Store
from onbeat.stores.sidecar import unrelayed
from onbeat.stores.sql.database import Database
from onbeat.stores.sql.sessions import callers_session, core_connection, plain_row, qualifying
from onbeat.stores.sql.store import SqlStore
from onbeat.stores.sql.transactions import HandlerTransaction

T = TypeVar("T")


def store_on(store: Store, connection: Any) -> Store:
    """The same store, with its statements in the transaction of this connection.

    That is an SQLAlchemy connection or session, or a DB-API connection.
    """
    own = cast(SqlStore, unrelayed(store))
    # Checks that the connection leads to the store, and that the tables exist.
    own.queue.produce(lambda _: None, connection)
    connection = core_connection(connection) or connection
    database = cast(Database, _BorrowedDatabase(own.context.database, connection))
    return SqlStore(own.context.borrowing(database), own.parts)


@contextmanager
def transaction_on(store: Store, driver: Any, limit: float) -> Iterator[HandlerTransaction]:
    """Do `store.transaction(limit)` on a DB-API connection that is idle, and not in autocommit."""
    own = cast(SqlStore, store)
    database = own.context.database
    borrowed = _BorrowedDatabase(database, driver)
    with ExitStack() as stack:
        stack.callback(database.undo_write_turn, driver)
        connection = as_sqlalchemy(database.engine, _Unclosed(driver))
        stack.callback(borrowed.give_back, connection)
        with borrowed.guarding(connection):
            with callers_session(driver, database.name, database.schema()) as session:
                database.check_is_here(session)
            stack.enter_context(database.write_turn(connection, limit))
        yield HandlerTransaction(cast(Database, borrowed), connection, own.attempts.complete_on)


class _Unclosed:
    """A DB-API connection that only its owner closes."""

    def __init__(self, driver: Any) -> None:
        self._driver = driver

    def __getattr__(self, name: str) -> Any:
        return getattr(self._driver, name)

    def close(self) -> None:
        pass


class NonCommittingConnection(_Unclosed):
    """A DB-API connection whose transaction, too, only its owner ends."""

    def commit(self) -> None:
        pass

    def rollback(self) -> None:
        pass


class _WithPlainRows(NonCommittingConnection):
    """A caller's DB-API connection, whose rows are tuples even if it asks for dictionaries."""

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        return _PlainCursor(self._driver.cursor(*args, **kwargs))


class _PlainCursor:
    def __init__(self, cursor: Any) -> None:
        self._cursor = cursor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)

    def fetchone(self) -> tuple[Any, ...] | None:
        return None if (row := self._cursor.fetchone()) is None else plain_row(row)

    def fetchall(self) -> list[tuple[Any, ...]]:
        return list(map(plain_row, self._cursor.fetchall()))


def as_sqlalchemy(engine: Any, driver: _Unclosed) -> Connection:
    """Make an SQLAlchemy connection of a DB-API one.

    It bypasses the engine's own pool, which would set the connection up anew and reset it after.
    """
    pool = NullPool(lambda: cast(Any, driver), reset_on_return=None)
    return Connection(engine, pool.connect())


class _BorrowedDatabase:
    """Stands in for a `Database`, and does each call on the caller's connection.

    It makes no second try and sets no deadline, since both are for the owner to decide.
    """

    def __init__(self, database: Database, connection: Any) -> None:
        self._database = database
        self._connection = connection

    def __getattr__(self, name: str) -> Any:
        return getattr(self._database, name)

    def call(self, work: Callable[[Connection], T], **_: object) -> T:
        with self.guarding(None), ExitStack() as stack:
            if not isinstance(connection := self._connection, Connection):
                connection = as_sqlalchemy(self._database.engine, _WithPlainRows(connection))
                stack.callback(connection.close)
            stack.enter_context(qualifying(connection, self._database.schema()))
            return work(connection)

    @contextmanager
    def guarding(self, connection: Connection | None) -> Iterator[None]:
        try:
            yield
        except OnbeatError:
            raise
        # The driver is the owner's choice, so its errors may be of any class.
        except Exception as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            raise self._database.url.failure(cause) from error

    def give_back(self, connection: Connection) -> None:
        # The error of a lost connection would hide how the block ended.
        with suppress(StoreError), self.guarding(connection):
            connection.close()
