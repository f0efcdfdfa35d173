"""`sqlite:///path`: one file, shared by the processes of one host."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Lock

from sqlalchemy import Connection

from onbeat.model.errors import ConfigError
from onbeat.stores.protocols import Store, StoreOptions
from onbeat.stores.sql.database import Database, Trouble
from onbeat.stores.sql.portable import PortableStore
from onbeat.stores.urls import StoreUrl

_OLDEST_LIBRARY = (3, 35)


def open_store(url: StoreUrl, options: StoreOptions) -> Store:
    return PortableStore(SqliteDatabase(url, options.deadline), options)


class SqliteDatabase(Database):
    name = "sqlite"
    driver = "pysqlite"
    driver_error = sqlite3.Error
    now = "CAST(round((julianday('now') - 2440587.5) * 86400000) AS integer)"

    def __init__(self, url: StoreUrl, deadline: float) -> None:
        self._path = _path_of(url)
        super().__init__(replace(url, path=f"/{self._path}"), deadline)
        self._writer = Lock()

    def connect(self) -> sqlite3.Connection:
        if not self._path.parent.is_dir():
            raise sqlite3.OperationalError(f"there is no folder {self._path.parent}; create it")
        connection = sqlite3.connect(
            self._path, timeout=self.deadline, isolation_level=None, check_same_thread=False
        )
        try:
            self._use_wal(connection)
            # Anything less can lose a commit in a power cut, and so repeat a window.
            connection.execute("PRAGMA synchronous = FULL")
        except BaseException:
            connection.close()
            raise
        return connection

    @contextmanager
    def connection(self, seconds: float, atomic: bool) -> Iterator[Connection]:
        # SQLite makes a waiting writer sleep and retry; a lock hands over between threads at once.
        writer = self._writer
        if atomic and not writer.acquire(timeout=seconds):
            raise sqlite3.OperationalError("database is locked")
        try:
            with self.engine.connect() as connection:
                yield connection
        finally:
            if atomic:
                writer.release()

    def begin(self, connection: Connection) -> None:
        # A deferred transaction that reads and then writes fails at once instead of waiting.
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def classify(self, error: BaseException) -> Trouble:
        return Trouble.OTHER

    def _use_wal(self, connection: sqlite3.Connection) -> None:
        """The switch ignores the busy timeout when processes make it together."""
        end = time.monotonic() + self.deadline
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > end:
                    raise
            time.sleep(0.01)

    def _after_fork(self) -> None:
        super()._after_fork()
        self._writer = Lock()


def _path_of(url: StoreUrl) -> Path:
    if sqlite3.sqlite_version_info < _OLDEST_LIBRARY:
        raise ConfigError(f"this Python has SQLite {sqlite3.sqlite_version}; 3.35 is the oldest")
    if url.addresses:
        raise ConfigError(
            f"{url} names a host; write sqlite:///relative.db or sqlite:////absolute/path.db"
        )
    name = url.path[1:]
    if not name or ":memory:" in name:
        raise ConfigError(f"{url} names no file; give one, or use memory:// for tests")
    if name.startswith("file:") or "\0" in name:
        raise ConfigError(f"{url} is not a plain path; write it like sqlite:///onbeat.db")
    return Path(name).expanduser().absolute()
