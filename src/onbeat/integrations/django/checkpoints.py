"""Keeps the ORM's connections to onbeat's SQLite file from making checkpoints that corrupt it.

onbeat puts the file in WAL mode. There, an older SQLite's own checkpoint can cross another
connection's commit; see `SqliteDatabase._checkpoint`. The ORM's connections make safe ones instead,
since a process may write for long with no node and no call to the store.
"""

import sqlite3
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

from onbeat.stores.sql.sqlite import sqlite_path
from onbeat.stores.sql.sqlite.database import BUSY_WAIT, CHECKPOINT_SETTINGS, LONGEST_LOG
from onbeat.stores.urls import StoreUrl

_FIRST_MENDED = (3, 51, 3)
_MENDED_BRANCHES = ((3, 50, 7), (3, 44, 6))


def take_over_checkpoints(connection: BaseDatabaseWrapper, urls: Iterable[StoreUrl]) -> None:
    """Set up a new connection, if it leads to one of these files and SQLite has the fault."""
    wrappers, driver = connection.execute_wrappers, connection.connection
    # Django keeps them from one connection to the next, which may be to a test's database.
    wrappers[:] = [each for each in wrappers if not isinstance(each, _Checkpoints)]
    if _is_mended(sqlite3.sqlite_version_info):
        return
    file = driver.execute("PRAGMA database_list").fetchall()[0][2]
    if file and (path := Path(file).resolve()) in [sqlite_path(url).resolve() for url in urls]:
        for setting in CHECKPOINT_SETTINGS:
            driver.execute(f"PRAGMA {setting}").fetchall()
        # First, because `execute_wrapper()` removes the last.
        wrappers.insert(0, _checkpoints_of(path))


def _is_mended(version: tuple[int, ...]) -> bool:
    return version >= _FIRST_MENDED or any(
        version[:2] == first[:2] and version >= first for first in _MENDED_BRANCHES
    )


class _Checkpoints:
    """An execute wrapper, which makes a checkpoint between transactions once the log is long."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._log = Path(f"{path}-wal")
        # The log's size and time at the last checkpoint. Its file is long until the next write.
        self._copied = (0, 0)

    def __call__(
        self, execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any
    ) -> Any:
        # Like SQLite's own, it may fail, and is then left to a later statement.
        with suppress(OSError, sqlite3.Error):
            if not (driver := context["connection"].connection).in_transaction:
                self._make_if_due(driver)
        return execute(sql, params, many, context)

    def _make_if_due(self, driver: sqlite3.Connection) -> None:
        log = self._log.stat()
        if log.st_size <= LONGEST_LOG or (log.st_size, log.st_mtime_ns) == self._copied:
            return
        # The write lock keeps commits out, and a connection cannot checkpoint while it has that.
        with closing(sqlite3.connect(self._path, timeout=BUSY_WAIT)) as holder:
            holder.execute("BEGIN IMMEDIATE")
            driver.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        self._copied = log.st_size, log.st_mtime_ns


_checkpoints_of = cache(_Checkpoints)
