"""Connections, transactions and errors: what every use of an SQL database needs.

The store and the locks both work through a `Database`, of which each dialect has a subclass.
"""

import math
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from enum import Enum, auto
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

from sqlalchemy import Connection, Engine, NullPool, QueuePool, create_engine, event
from sqlalchemy.exc import DBAPIError, DisconnectionError
from sqlalchemy.pool import ConnectionPoolEntry

from onbeat._core.errors import StoreError, Unstorable
from onbeat._core.forks import abandon, reset_after_fork
from onbeat._core.operations import VacuumBlocker
from onbeat.stores.sql.rollbacks import note_handlers_error
from onbeat.stores.sql.sessions import SqlSession, on_driver
from onbeat.stores.urls import StoreUrl

T = TypeVar("T")

# Migrations and whole catalogs may take this many times the usual deadline.
BULK_DEADLINE_FACTOR = 10
# How often a call is made if it keeps losing races.
_TRIES = 4
_MOST_IDLE_CONNECTIONS = 8
# Seconds for which handlers' connections stay open unused. Other nodes may be waiting for them.
_HANDLER_IDLE_SECONDS = 10.0


class ErrorKind(Enum):
    """What a driver's error means for the call that met it."""

    # It lost a race and was rolled back, so it can simply be run again.
    CONFLICT = auto()
    # Another writer has the database, and nothing was done.
    BUSY = auto()
    # The account lacks a right.
    DENIED = auto()
    # The server is no longer the one to talk to.
    DEMOTED = auto()
    # The server cannot hold what was sent, for its encoding or its size.
    UNSTORABLE = auto()
    NO_TABLE = auto()
    OTHER = auto()


class NoTable(StoreError):
    """A table of the store is missing."""


class Loan(NamedTuple):
    """A connection that is in use, and where it goes afterwards."""

    connection: Connection
    # The list that it goes back to, unless that has been closed meanwhile.
    idle: list[Connection]


class ConnectionCache:
    """Keeps our own connections open between calls.

    It lends without limit, so that the heartbeat never waits for a connection. SQLAlchemy's pools
    cannot take its place, for two reasons:

    - They keep only the driver's connection. Wrapping that in a new `Connection` for each call
      costs as much as a small statement.
    - They lose sight of a connection that is in use. It would outlive a `close`, and a forked
      child could not find it to keep it from being closed under the parent.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.has_lent = False
        # No lock, since a pop and an append are atomic.
        self._idle: list[Connection] = []
        self._open: set[Connection] = set()

    def lend(self, is_sound: Callable[[Any, dict[str, Any]], bool]) -> Loan:
        """Lend the last connection used that is still sound, or else a new one."""
        idle = self._idle
        while connection := _pop(idle):
            sound = False
            try:
                pooled = connection.connection
                if sound := is_sound(pooled.dbapi_connection, pooled.info):
                    return Loan(connection, idle)
            finally:
                if not sound:
                    self._discard(connection)
        connection = self._engine.connect()
        self._open.add(connection)
        self.has_lent = True
        return Loan(connection, idle)

    def take_back(self, loan: Loan) -> None:
        connection, idle = loan
        if connection.invalidated or len(idle) >= _MOST_IDLE_CONNECTIONS:
            self._discard(connection)
            return
        idle.append(connection)
        # Checked last, so that a `close` in between cannot miss it.
        if idle is not self._idle:
            self._discard_all(idle)

    def close(self) -> None:
        """Close the idle connections now, and the others when they come back."""
        idle = self._idle
        self._idle = []
        self._discard_all(idle)

    def abandon(self) -> None:
        """Forget the connections without closing them, in a forked child: they are the parent's."""
        abandon(self._open)
        self._idle = []
        self._open = set()

    def _discard_all(self, idle: list[Connection]) -> None:
        while connection := _pop(idle):
            self._discard(connection)

    def _discard(self, connection: Connection) -> None:
        if connection in self._open:
            self._open.discard(connection)
            # Invalidated first, or closing would send a rollback to a server that may be silent.
            connection.invalidate()
            connection.close()


def _pop(idle: list[Connection]) -> Connection | None:
    try:
        return idle.pop()
    except IndexError:
        return None


class Database(ABC):
    """One SQL database: how to connect to it, run a call within a deadline, and read its errors.

    It keeps two sets of connections. Our own are in autocommit and tuned for our statements. Those
    for handlers' transactions are as the application would have them. Any thread may use it.
    """

    # SQLAlchemy's names for the dialect and its driver.
    name: ClassVar[str]
    driver: ClassVar[str]
    driver_error: ClassVar[type[Exception]]
    # SQL for the database's clock, in epoch milliseconds.
    now: ClassVar[str]
    # Whether a transaction that writes shuts out all other writers.
    has_one_writer: ClassVar[bool] = False
    # What follows a CREATE TABLE's list of columns.
    # The end of the advice to an account that may not read the tables.
    grants_advice: ClassVar[str] = ""
    # The deadline of an upgrade, where that takes time in proportion to the rows.
    longest_upgrade: ClassVar[float | None] = None

    def __init__(self, url: StoreUrl, deadline: float, **engine_options: Any) -> None:
        self.url = url
        self.deadline = deadline
        # Rises with each `leave_server`, which makes the connections opened so far outdated.
        self.generation = 0
        # When the next call closes the handlers' unused connections.
        self._close_idle_at = math.inf
        # Weak, so that dropping the last reference to a store closes its connections.
        database = weakref.proxy(self)
        self.engine = create_engine(
            f"{self.name}+{self.driver}://",
            creator=lambda: database.connect(),
            # A single statement then costs one round trip, and a frozen client holds no lock.
            isolation_level="AUTOCOMMIT",
            poolclass=NullPool,
            **engine_options,
        )
        self._connections = ConnectionCache(self.engine)
        # Handlers get connections as the application would have them: transactional, and untuned.
        self._handler_engine = create_engine(
            f"{self.name}+{self.driver}://",
            creator=lambda: database.connect_for_handler(),
            poolclass=QueuePool,
            max_overflow=-1,
            **engine_options,
        )
        for close in (self._connections.close, self._handler_engine.dispose):
            weakref.finalize(self, close).atexit = False
        for engine in (self.engine, self._handler_engine):
            event.listen(engine, "checkout", partial(_refuse_if_unsound, database))
        event.listen(self._handler_engine, "connect", partial(_record_generation, database))
        event.listen(self._handler_engine, "checkin", partial(_close_if_outdated, database))
        event.listen(self._handler_engine, "handle_error", note_handlers_error)
        reset_after_fork(self, even_if_missed=True)

    def call(
        self,
        work: Callable[[Connection], T],
        *,
        atomic: bool = False,
        bulk: bool = False,
        inspects: bool = False,
        if_denied: str = "",
        seconds: float | None = None,
    ) -> T:
        """Do `work` within the deadline, in one transaction if `atomic`, or raise `StoreError`.

        Work that loses a race is done again. `bulk` work gets a longer deadline. Work that
        `inspects` only reads, and leaves no trace in a database that is not a store. `if_denied`
        is the remedy to add to the error if the account lacks a right. `seconds` replaces the
        deadline.
        """
        seconds = seconds or self.deadline * (BULK_DEADLINE_FACTOR if bulk else 1)
        now = time.monotonic()
        end = now + seconds
        tries_left = _TRIES
        if now > self._close_idle_at:
            self._close_idle_at = math.inf
            self._handler_engine.pool.dispose()
        while True:
            connection = None
            try:
                opening = self.inspecting(seconds) if inspects else self.connection(seconds, atomic)
                with opening as connection:
                    if atomic or self.needs_transaction(connection):
                        return self._transact(connection, work)
                    return work(connection)
            except (DBAPIError, self.driver_error, TimeoutError) as error:
                cause = error.orig if isinstance(error, DBAPIError) and error.orig else error
            kind = self.classify(cause)
            if kind is ErrorKind.BUSY and time.monotonic() < end:
                continue
            if kind is ErrorKind.UNSTORABLE:
                # The lines after the first may quote the record.
                raise Unstorable(*self.url.failure(str(cause).partition("\n")[0]).args)
            if kind is ErrorKind.NO_TABLE:
                raise NoTable(*self.url.failure(cause).args)
            tries_left -= 1
            if kind is ErrorKind.DEMOTED:
                self.leave_server()
            elif kind is ErrorKind.OTHER:
                # What broke this connection, a firewall perhaps, may have broken the others unseen.
                self._connections.close()
            if kind is not ErrorKind.CONFLICT or not tries_left:
                failure = self.url.failure(cause, if_denied if kind is ErrorKind.DENIED else "")
                # With one writer, no connection means that the turn to write did not come.
                failure._is_unsent = connection is None and not self.has_one_writer
                raise failure

    @contextmanager
    def handler_connection(self, limit: float) -> Iterator[Connection]:
        """A connection for a handler's transaction, which is rolled back unless it is committed."""
        with self.guarding(None):
            connection = self._handler_engine.connect()
        try:
            yield connection
        finally:
            self._close_idle_at = time.monotonic() + _HANDLER_IDLE_SECONDS
            # A lost connection is rolled back too, and its error would hide how the block ended.
            with suppress(StoreError), self.guarding(connection):
                connection.close()

    @contextmanager
    def guarding(self, connection: Connection | None) -> Iterator[None]:
        """Apply the deadline to our statements on a handler's connection, and raise our errors."""
        try:
            with self._bounded(connection):
                yield
        except (DBAPIError, self.driver_error, TimeoutError) as error:
            raise self.url.failure(error.orig if isinstance(error, DBAPIError) else error) from None

    def limiting_idleness(self, connection: Connection) -> AbstractContextManager[None]:
        """Within it, the server ends a handler's transaction if its client freezes."""
        return nullcontext()

    def ignoring_snapshot(self, connection: Connection) -> AbstractContextManager[None]:
        """Within it, a handler's transaction may lock rows that changed after its snapshot."""
        return nullcontext()

    def write_turn(self, connection: Connection, limit: float) -> AbstractContextManager[None]:
        """Within it, a handler has the only write lock, if there is one, for up to `limit` s."""
        return nullcontext()

    def wait_for_turn_timer(self, connection: Connection) -> None:
        """If `write_turn` is running out now, wait until it has noted whether it rolls back."""
        return

    def undo_write_turn(self, driver: Any) -> None:
        """Clear what `write_turn` left on a DB-API connection that its owner will use again."""
        return

    def migration_lock(self, connection: Connection) -> AbstractContextManager[None]:
        """Within it, no other client migrates, where a row's lock is not enough for that."""
        return nullcontext()

    def set_up_upgrade(self, connection: Connection) -> None:
        """Make the settings for the transaction that upgrades existing tables."""
        return

    def lock_for_upgrade(self, connection: Connection, give_up_at: float) -> None:
        """Take the tables that an upgrade alters, where applications' transactions hold them."""
        return

    def refuse_if_unfit(self) -> None:
        """Raise `UnfitStore` if the store's tables must not be created in this database."""
        return

    def inspecting(self, seconds: float) -> AbstractContextManager[Connection]:
        """Like `connection`, but connecting changes nothing."""
        return self.connection(seconds, False)

    def needs_transaction(self, connection: Connection) -> bool:
        """Whether even a single statement gets our settings only within a transaction."""
        return False

    def schema(self) -> str | None:
        """The schema that has the tables, if the URL chooses it. They must exist by now."""
        return None

    def schema_for_new_tables(self) -> str | None:
        """The schema that the URL names first. It does no I/O."""
        return None

    def or_nothing(self, column: str) -> str:
        """The end of an INSERT that passes over rows with a duplicate key."""
        return "ON CONFLICT DO NOTHING"

    def leave_server(self) -> None:
        """Drop the connections to a silent or demoted server, so new ones look for the primary."""
        self.generation += 1
        self._connections.close()
        # The pool stays, or connections that are in use would return to one that nobody closes.
        self._handler_engine.pool.dispose()

    def close(self) -> None:
        """Close the connections. A later call opens new ones."""
        self._connections.close()
        self._handler_engine.dispose()

    def is_sound(self, connection: Any, info: dict[str, Any]) -> bool:
        """Whether an idle DB-API connection may be used. `info` is kept with the connection."""
        return True

    def _bounded(self, connection: Connection | None) -> AbstractContextManager[None]:
        """Within it, statements on the connection end in an error at the deadline."""
        return nullcontext()

    def vacuum_blocker(
        self, namespace: str, now: Callable[[Connection], int]
    ) -> VacuumBlocker | None:
        """What has for long kept the server from removing dead rows, if the dialect can tell."""
        return None

    def _transact(self, connection: Connection, work: Callable[[Connection], T]) -> T:
        began = False
        try:
            self.begin(connection)
            began = True
            result = work(connection)
            on_driver(connection, "COMMIT")
        except BaseException as error:
            # Closing rolls back, even when the connection is past taking a ROLLBACK. An interrupted
            # BEGIN may have taken effect, and would swallow the next call's write.
            if began or self.classify(error) is not ErrorKind.BUSY:
                connection.invalidate()
            raise
        return result

    def _after_fork(self) -> None:
        self._connections.abandon()
        abandon(self._handler_engine.pool)
        self._handler_engine.dispose(close=False)

    @abstractmethod
    def connect(self) -> Any:
        """A new DB-API connection."""

    @abstractmethod
    def connect_for_handler(self) -> Any:
        """A new DB-API connection for handlers' transactions."""

    @abstractmethod
    def connection(self, seconds: float, atomic: bool) -> AbstractContextManager[Connection]:
        """A pooled connection, whose use ends in an error after `seconds`."""

    @abstractmethod
    def check_is_here(self, session: SqlSession) -> None:
        """Refuse a caller's connection that is known to lead to another database."""

    @abstractmethod
    def is_in_transaction(self, session: SqlSession) -> bool:
        """Whether a caller's statements commit together, and not each on its own."""

    @abstractmethod
    def describe(self, connection: Connection) -> tuple[str, dict[str, str]]:
        """The server's name and version, and its settings that bear on losing data."""

    @abstractmethod
    def begin(self, connection: Connection) -> None:
        """Begin a transaction on one of our own connections."""

    @abstractmethod
    def classify(self, error: BaseException) -> ErrorKind:
        """Say what kind of error the driver has raised."""


def _refuse_if_unsound(
    database: Database, connection: object, entry: ConnectionPoolEntry, _: object
) -> None:
    # A new connection that is already broken is left to fail in use. If it were refused, and the
    # next one too, the pool would raise an error that names no cause.
    if not database.is_sound(connection, entry.info) and entry.info.get("was_lent"):
        raise DisconnectionError
    entry.info["was_lent"] = True


def _record_generation(database: Database, connection: object, entry: ConnectionPoolEntry) -> None:
    entry.info["generation"] = database.generation


def _close_if_outdated(database: Database, connection: object, entry: ConnectionPoolEntry) -> None:
    with suppress(ReferenceError):
        if connection and entry.info.get("generation") != database.generation:
            entry.close()
