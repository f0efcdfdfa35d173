"""`postgresql://`: each hot operation is one statement, in autocommit."""

from functools import partial

import psycopg
from sqlalchemy import Engine

from onbeat.stores.protocols import Store, StoreOptions
from onbeat.stores.sql.postgres.database import PostgresDatabase, connections_like
from onbeat.stores.sql.postgres.settings import conninfo
from onbeat.stores.sql.postgres.store import PostgresStore
from onbeat.stores.urls import StoreUrl


def open_store(url: StoreUrl, options: StoreOptions, engine: Engine | None = None) -> Store:
    return PostgresStore(_database(url, options.deadline, engine), options)


def _database(url: StoreUrl, deadline: float, engine: Engine | None) -> PostgresDatabase:
    if engine and engine.driver == "psycopg" and not engine.dialect.is_async:
        return PostgresDatabase(url, deadline, connections_like(engine))
    return PostgresDatabase(url, deadline, partial(psycopg.connect, conninfo(url)))
