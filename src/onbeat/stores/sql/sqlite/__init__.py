"""`sqlite:///path`: one file, shared by the processes of one host.

`database` has the connections and files, `write_lock` bounds a handler's transaction, and `store`
has the parts of the store that differ. It may import what `onbeat.stores.sql` may.
"""

import sqlite3
from pathlib import Path

from onbeat._core.errors import ConfigError
from onbeat.stores.lock_protocol import LockOptions, LockProvider
from onbeat.stores.protocols import Store, StoreOptions
from onbeat.stores.sql.context import SqlContext
from onbeat.stores.sql.lock_table import SqliteLockDialect
from onbeat.stores.sql.locks import SqlLocks
from onbeat.stores.sql.sqlite.database import SqliteDatabase
from onbeat.stores.sql.sqlite.store import SQLITE_PARTS, SqliteBatches
from onbeat.stores.sql.store import SqlStore
from onbeat.stores.urls import StoreUrl

_OLDEST_LIBRARY = (3, 35)


def open_store(url: StoreUrl, options: StoreOptions) -> Store:
    database = SqliteDatabase(url, sqlite_path(url), options.deadline)
    return SqlStore(SqlContext(database, options, SqliteBatches), SQLITE_PARTS)


def open_locks(url: StoreUrl, options: LockOptions) -> LockProvider:
    database = SqliteDatabase(url, sqlite_path(url), options.deadline)
    return SqlLocks(database, SqliteLockDialect(), options)


def sqlite_path(url: StoreUrl) -> Path:
    """The absolute path of the file that the URL names. Raises `ConfigError`."""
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
        raise ConfigError(f"{url} is not a plain path; write it like sqlite:///jobs.db")
    return Path(name).expanduser().absolute()
