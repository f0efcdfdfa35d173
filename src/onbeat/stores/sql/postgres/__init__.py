"""`postgresql://`: each hot operation is one statement, in autocommit."""

from functools import partial

import psycopg
from sqlalchemy import Engine

from onbeat.stores.protocols import Store, StoreOptions
from onbeat.stores.sql.postgres.database import PostgresDatabase, connections_like
from onbeat.stores.sql.postgres.settings import conninfo
from onbeat.stores.sql.postgres.store import PostgresStore
from onbeat.stores.urls import StoreUrl


def open_store(url: StoreUrl, options: StoreOptions) -> Store:
    connect = partial(psycopg.connect, conninfo(url))
    return PostgresStore(PostgresDatabase(url, options.deadline, connect), options)


def open_engine(engine: Engine, url: StoreUrl, options: StoreOptions) -> Store:
    if engine.driver != "psycopg" or engine.dialect.is_async:
        return open_store(url, options)
    return PostgresStore(PostgresDatabase(url, options.deadline, connections_like(engine)), options)
