"""`mysql://` and `mariadb://`, through PyMySQL."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy import Engine

from onbeat.stores.lock_protocol import LockOptions, LockProvider
from onbeat.stores.protocols import Store, StoreOptions
from onbeat.stores.sql.locks.mysql import MysqlDialect
from onbeat.stores.sql.locks.provider import SqlLocks
from onbeat.stores.sql.mysql.connecting import connect, with_a_database
from onbeat.stores.sql.mysql.database import MysqlDatabase
from onbeat.stores.sql.mysql.settings import read_settings, seconds_to_connect
from onbeat.stores.sql.mysql.store import MysqlStore
from onbeat.stores.sql.networked import connections_like
from onbeat.stores.urls import StoreUrl


def open_store(url: StoreUrl, options: StoreOptions, engine: Engine | None = None) -> Store:
    connector = partial(with_a_database, _connector(url, engine), url)
    return MysqlStore(MysqlDatabase(url, options.deadline, connector, None), options)


def open_locks(url: StoreUrl, options: LockOptions, engine: Engine | None = None) -> LockProvider:
    database = open_database(url, options.deadline, engine, options.connection_timezone)
    return SqlLocks(database, MysqlDialect(), options)


def open_database(
    url: StoreUrl, deadline: float, engine: Engine | None = None, timezone: str | None = None
) -> MysqlDatabase:
    return MysqlDatabase(url, deadline, _connector(url, engine), timezone)


def _connector(url: StoreUrl, engine: Engine | None) -> Callable[[], Any]:
    if engine and engine.driver == "pymysql":
        return connections_like(engine, seconds_to_connect(url))
    return partial(connect, read_settings(url))
