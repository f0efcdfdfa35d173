"""`postgresql://`: each hot operation is one statement, in autocommit."""

from functools import partial

import psycopg
from sqlalchemy import Engine

from onbeat.stores.lock_protocol import LockOptions, LockProvider
from onbeat.stores.protocols import Store, StoreOptions
from onbeat.stores.sql.locks.postgres import PostgresDialect
from onbeat.stores.sql.locks.provider import SqlLocks
from onbeat.stores.sql.networked import connections_like
from onbeat.stores.sql.postgres.database import PostgresDatabase
from onbeat.stores.sql.postgres.settings import conninfo, seconds_to_connect
from onbeat.stores.sql.postgres.store import PostgresStore
from onbeat.stores.urls import StoreUrl


def open_store(url: StoreUrl, options: StoreOptions, engine: Engine | None = None) -> Store:
    return PostgresStore(_database(url, options.deadline, engine), options)


def open_locks(url: StoreUrl, options: LockOptions, engine: Engine | None = None) -> LockProvider:
    return SqlLocks(_database(url, options.deadline, engine), PostgresDialect(), options)


def _database(url: StoreUrl, deadline: float, engine: Engine | None) -> PostgresDatabase:
    if engine and engine.driver == "psycopg" and not engine.dialect.is_async:
        return PostgresDatabase(url, deadline, connections_like(engine, seconds_to_connect(url)))
    return PostgresDatabase(url, deadline, partial(psycopg.connect, conninfo(url)))
