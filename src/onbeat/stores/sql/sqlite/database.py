"""Connections to an SQLite file, and keeping that file safe from checkpoints, forks and moves."""

import math
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import mkstemp
from threading import Lock, RLock
from typing import Any, TypeAlias, cast
from urllib.parse import quote
from weakref import WeakSet

from sqlalchemy import Connection, NullPool, text
from sqlalchemy.exc import DBAPIError

from onbeat._core.errors import ConfigError, UnfitStore
from onbeat._core.forks import ForkGate, missed_a_fork, reset_after_fork
from onbeat.stores.sidecar import gil_wait, measure_gil_wait
from onbeat.stores.sql.database import Database, ErrorKind
from onbeat.stores.sql.dialects import NOW
from onbeat.stores.sql.sessions import SqlSession, on_driver
from onbeat.stores.sql.sqlite.write_lock import WriteTurns, wait_for_timer
from onbeat.stores.urls import StoreUrl

# Seconds that a fork waits for the calls in progress.
_LONGEST_FORK_DELAY = 15
# SQLite has a writer try ever more rarely, so that newer ones starve it unless it starts over.
BUSY_WAIT = 0.003
# About how often a short transaction loses the GIL: a few times for each statement.
_GIL_WAITS_IN_A_WRITE = 20
# In bytes. Just under the 1,000 pages at which the application's own connections would checkpoint.
LONGEST_LOG = 4_000_000
CHECKPOINT_SETTINGS = (
    # See `_checkpoint`.
    "wal_autocheckpoint = 0",
    # So that the file is longer than this only while the log is.
    f"journal_size_limit = {LONGEST_LOG}",
)
_SETTINGS = (
    # Anything less can lose a commit in a power cut, and so repeat a window.
    "synchronous = FULL",
    # On macOS, a plain fsync leaves the data in the disk's cache.
    "fullfsync = ON",
    *CHECKPOINT_SETTINGS,
)
_NEW_IN_UTF_16 = """
SELECT 1 FROM pragma_encoding WHERE encoding <> 'UTF-8'
    AND NOT EXISTS (SELECT 1 FROM sqlite_schema WHERE name = 'onbeat_format')"""
_REPLACED = (
    "the file, or its -wal or -shm file, was replaced or removed while this process had it open, "
    "so other processes would not see its writes; stop all that use the store, remove any -wal "
    "and -shm files that belong to a former file, and start them again"
)

# The device and inode of each file, or None for one that is missing.
_Identity: TypeAlias = tuple[tuple[int, int] | None, ...]


class FileConnection(sqlite3.Connection):
    """A connection that knows which files it opened, and gives up an overdue transaction."""

    # The three files' names and identities, while it is open: SQLite keeps all three that long.
    opened: tuple[tuple[str, ...], _Identity] | None = None
    # From when onbeat's own transaction on it is given up, if the process is starved.
    overdue_at = math.inf

    def cursor(self, *factory: Any) -> Any:
        # A transaction that began before the process was starved would block the sidecar too.
        if self.in_transaction and time.monotonic() > self.overdue_at and gil_wait():
            self.rollback()
            raise _starved()
        return super().cursor(*factory)

    def close(self) -> None:
        self.opened = None
        super().close()

    def __del__(self) -> None:
        # A pool only drops one that is detached, or was in use when the pool was closed.
        with suppress(sqlite3.ProgrammingError):
            self.close()


def _starved() -> sqlite3.OperationalError:
    error = sqlite3.OperationalError("other threads kept the GIL, so a write was not made")
    # Then it is tried again until its deadline, and so outlasts a single pause.
    error.sqlite_errorcode = sqlite3.SQLITE_BUSY
    return error


class DatabaseFiles:
    """Creates a database's file, and notices when it or its -wal or -shm file is replaced.

    An open file outlives its name, and would serve this process as a store of its own.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        # Never reset, because opening a new file beside the old one's log corrupts it.
        self._replaced = False
        self._log = ""
        self._after_fork()
        reset_after_fork(self, even_if_missed=True)

    def connect(self, busy_wait: float) -> FileConnection:
        self.refuse_if_replaced()
        if not self._path.parent.is_dir():
            raise sqlite3.OperationalError(f"there is no folder {self._path.parent}; create it")
        if not os.path.lexists(real := os.path.realpath(self._path)):
            _create(Path(real))
        return sqlite3.connect(
            self._path,
            timeout=busy_wait,
            isolation_level=None,
            check_same_thread=False,
            factory=FileConnection,
        )

    def watch(self, connection: FileConnection) -> None:
        """Record the files of a connection that has read something, and so has opened the log."""
        real = os.path.realpath(self._path)
        self._log = f"{real}-wal"
        names = (str(self._path), self._log, f"{real}-shm")
        connection.opened = names, _identity(names)
        with self._lock:
            self._connections.add(connection)

    def refuse_if_replaced(self) -> None:
        with self._lock:
            connection = next((each for each in self._connections if each.opened), None)
        if connection and (opened := connection.opened):
            names, identity = opened
            # The connection may have closed meanwhile, and the last one to close removes the log.
            if _identity(names) != identity and connection.opened is not None:
                self._replaced = True
        if self._replaced:
            raise sqlite3.OperationalError(_REPLACED)

    def log_size(self) -> int:
        """The size of the write-ahead log, in bytes."""
        try:
            return os.stat(self._log).st_size  # noqa: PTH116
        except OSError:
            return 0

    def _after_fork(self) -> None:
        self._lock = RLock()
        self._connections: WeakSet[FileConnection] = WeakSet()


def _create(path: Path) -> None:
    """Create an empty file that only its owner may use.

    SQLite gives the other two files the same mode. It also reports any failure, so this does not.
    """
    with suppress(OSError):
        # Under another name, since closing it would drop any lock that a thread had taken on it.
        descriptor, name = mkstemp(dir=path.parent, prefix=".onbeat-")
        os.close(descriptor)
        try:
            path.hardlink_to(name)
        finally:
            Path(name).unlink()


def _identity(names: tuple[str, ...]) -> _Identity:
    return tuple(map(_inode, names))


def _inode(name: str) -> tuple[int, int] | None:
    try:
        found = os.stat(name)  # noqa: PTH116
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise sqlite3.OperationalError(error) from None
    return found.st_dev, found.st_ino


class SqliteDatabase(Database):
    """An SQLite file in WAL mode, whose writers in this process take turns."""

    name = "sqlite"
    driver = "pysqlite"
    driver_error = sqlite3.Error
    now = NOW["sqlite"]
    has_one_writer = True

    def __init__(self, url: StoreUrl, path: Path, deadline: float) -> None:
        self.path = path
        self._files = DatabaseFiles(self.path)
        super().__init__(replace(url, path=f"/{self.path}"), deadline)
        self._writer = Lock()
        self._turns = WriteTurns()
        with _fork_gate.passage():
            _databases.add(self)

    def connect(self) -> sqlite3.Connection:
        return self._connect(BUSY_WAIT)

    def _connect(self, busy_wait: float) -> sqlite3.Connection:
        connection = self._files.connect(busy_wait)
        try:
            self._use_wal(connection)
            for setting in _SETTINGS:
                connection.execute(f"PRAGMA {setting}").fetchall()
            # A read, which opens the log of a new file.
            connection.execute("PRAGMA schema_version").fetchall()
            self._files.watch(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def connect_for_handler(self) -> sqlite3.Connection:
        connection = self._connect(self.deadline)
        # So that a write which comes after a rollback opens a transaction, and never commits.
        connection.isolation_level = "IMMEDIATE"
        return connection

    @contextmanager
    def handler_connection(self, limit: float) -> Iterator[Connection]:
        with (
            _fork_gate.passage(),
            super().handler_connection(limit) as connection,
            ExitStack() as turn,
        ):
            # Never reused: a half-read result pins an old snapshot, and an expiry forbids writes.
            connection.detach()
            with self.guarding(connection):
                turn.enter_context(self.write_turn(connection, limit))
            yield connection

    def write_turn(self, connection: Connection, limit: float) -> AbstractContextManager[None]:
        return self._turns.take(connection, limit)

    def wait_for_turn_timer(self, connection: Connection) -> None:
        wait_for_timer(connection)

    def undo_write_turn(self, driver: sqlite3.Connection) -> None:
        with suppress(sqlite3.Error):
            driver.set_progress_handler(None, 0)
            driver.execute("PRAGMA query_only = OFF")

    def refuse_if_unfit(self) -> None:
        if self.call(lambda connection: on_driver(connection, _NEW_IN_UTF_16).rows):
            raise UnfitStore(
                f"{self.url} keeps its text in UTF-16, in which names do not sort as "
                "they must; give onbeat a file of its own"
            )

    def is_in_transaction(self, session: SqlSession) -> bool:
        try:
            session.execute(text("BEGIN"))
        except Exception:  # The driver is the caller's choice.
            return True
        session.execute(text("ROLLBACK"))
        return False

    def check_is_here(self, session: SqlSession) -> None:
        with self.guarding(None):
            self._files.refuse_if_replaced()
        file = session.execute(text("PRAGMA database_list")).rows[0][2]
        if not file or Path(file).resolve() != self.path.resolve():
            raise ConfigError(
                f"connection= leads to {file or 'a database in memory'}, but the store is "
                f"{self.path}; a transaction cannot span the two"
            )

    @contextmanager
    def connection(self, seconds: float, atomic: bool) -> Iterator[Connection]:
        # SQLite makes a waiting writer sleep and retry; a lock hands over between threads at once.
        writer = self._writer
        if atomic and not writer.acquire(timeout=seconds):
            raise sqlite3.OperationalError("database is locked")
        try:
            with _fork_gate.passage():
                self._files.refuse_if_replaced()
                loan = self._connections.lend(self.is_sound)
                try:
                    if self._files.log_size() > LONGEST_LOG and not gil_wait():
                        self._checkpoint(loan.connection, insist=atomic)
                    yield loan.connection
                finally:
                    self._connections.take_back(loan)
        finally:
            if atomic:
                writer.release()

    @contextmanager
    def inspecting(self, seconds: float) -> Iterator[Connection]:
        # Our usual connections create a missing file, and switch somebody else's to WAL.
        if self._connections.has_lent or not self.path.parent.is_dir():
            with self.connection(seconds, False) as connection:
                yield connection
            return
        # Not as_uri(), which imports more on Python 3.14: a fork could cut that short.
        uri = f"file:{quote(os.fsencode(self.path), safe='')}?mode=rw"
        name = uri if os.path.exists(self.path) else ":memory:"  # noqa: PTH110
        pool = NullPool(lambda: sqlite3.connect(name, timeout=BUSY_WAIT, uri=True))  # type: ignore[arg-type]
        with _fork_gate.passage(), Connection(self.engine, pool.connect()) as connection:
            yield connection

    def describe(self, connection: Connection) -> tuple[str, dict[str, str]]:
        return f"SQLite {sqlite3.sqlite_version}", {}

    def begin(self, connection: Connection) -> None:
        # Before taking the write lock, since a statement keeps it through every wait for the GIL.
        if measure_gil_wait() * _GIL_WAITS_IN_A_WRITE > self.deadline:
            raise _starved()
        driver = cast(FileConnection, connection.connection.dbapi_connection)
        # If starvation sets in later, the wait has to be measured again.
        driver.overdue_at = time.monotonic() + (self.deadline if gil_wait() else 0)
        # A deferred transaction that reads and then writes fails at once instead of waiting.
        on_driver(connection, "BEGIN IMMEDIATE")

    def classify(self, error: BaseException) -> ErrorKind:
        if str(error).startswith("no such table"):
            return ErrorKind.NO_TABLE
        # The higher bytes of an extended code only say why.
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        return ErrorKind.BUSY if primary_code == sqlite3.SQLITE_BUSY else ErrorKind.OTHER

    def _checkpoint(self, connection: Connection, *, insist: bool) -> None:
        """Copy the log to the database, while holding the write lock.

        Before 3.51.3, a checkpoint that crosses another connection's commit can corrupt the file
        (the WAL-reset bug). SQLite's own checkpoints run without that lock, and even a FULL one
        goes ahead if it cannot get it. A writer must `insist`, which raises if the lock is taken,
        or busy writers would let the log grow for ever.
        """
        try:
            # A connection cannot checkpoint within its own transaction.
            with ExitStack() as held:
                loan = self._connections.lend(self.is_sound)
                held.callback(self._connections.take_back, loan)
                holder = cast(FileConnection, loan.connection.connection.dbapi_connection)
                held.callback(holder.rollback)
                holder.execute("BEGIN IMMEDIATE")
                on_driver(connection, "PRAGMA wal_checkpoint(PASSIVE)")
        except (sqlite3.Error, DBAPIError) as error:
            # Like SQLite's own, it may fail, on a full disk for example, and leave the call to run.
            if insist and self.classify(error) is ErrorKind.BUSY:
                raise

    def _use_wal(self, connection: sqlite3.Connection) -> None:
        """Switch to WAL mode, retrying: processes that switch together get no busy timeout."""
        end = time.monotonic() + self.deadline
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:
                if self.classify(error) is not ErrorKind.BUSY or time.monotonic() > end:
                    raise
            time.sleep(0.01)

    def _after_fork(self) -> None:
        if missed_a_fork():
            # The gate has not closed them, and new connections would share their record of locks.
            self.close()
        super()._after_fork()
        self._writer = Lock()
        self._turns = WriteTurns()


def _close_all() -> None:
    """Close every SQLite connection of ours, before a fork.

    SQLite keeps one record of a file's locks for the whole process, and a forked child inherits
    the record without the locks. Even its new connections would then take none, so another process
    could delete the write-ahead log under them, and their commits would be lost.
    """
    for database in list(_databases):
        database.close()


_databases: WeakSet[SqliteDatabase] = WeakSet()
_fork_gate = ForkGate(_LONGEST_FORK_DELAY, when_shut=_close_all)
