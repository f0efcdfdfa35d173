"""An application's own table, in the database that also holds the store."""

import sqlite3
from contextlib import ExitStack, closing, contextmanager

import psycopg
import pymysql
import pytest
from sqlalchemy import NullPool, column, create_engine, make_url, select, table, text

DATABASES = ("sqlite", "postgresql", "mysql")
_DRIVERS = {"sqlite": "pysqlite", "postgresql": "psycopg", "mysql": "pymysql"}


def on(*databases):
    return pytest.mark.parametrize("store_url", databases, indirect=True)


class Shop:
    def __init__(self, url, namespace):
        self.url, self.namespace = url, namespace
        parts = make_url(url)
        self.kind = parts.drivername
        self.address = parts.set(drivername=f"{self.kind}+{_DRIVERS[self.kind]}")
        self.engine = create_engine(self.address, poolclass=NullPool)
        self.table = table(f"orders_{namespace}", column("id"))
        self.cleanup = ExitStack()

    def adding(self, order):
        return f"INSERT INTO {self.table.name} (id) VALUES ({order})"

    def add(self, connection, order):
        connection.execute(text(self.adding(order)))

    def orders(self):
        with self.engine.connect() as connection:
            return sorted(connection.scalars(select(self.table)))

    def connect(self, *, autocommit=False, dict_rows=False):
        """A DB-API connection, with the driver's own defaults."""
        parts = self.address
        if self.kind == "sqlite":
            connection = sqlite3.connect(parts.database, isolation_level=None if autocommit else "")
            connection.row_factory = _as_dict if dict_rows else None
        elif self.kind == "postgresql":
            rows = psycopg.rows.dict_row if dict_rows else None
            connection = psycopg.connect(self.url, autocommit=autocommit, row_factory=rows)
        else:
            connection = pymysql.connect(
                **parts.translate_connect_args(username="user"),
                autocommit=autocommit,
                cursorclass=pymysql.cursors.DictCursor if dict_rows else pymysql.cursors.Cursor,
                ssl_disabled=True,
            )
        return self.cleanup.enter_context(closing(connection))


@contextmanager
def open_shop(url, namespace):
    """Its table has no key, so that a repeated write shows."""
    shop = Shop(url, namespace)
    with shop.engine.begin() as connection:
        connection.exec_driver_sql(f"CREATE TABLE {shop.table.name} (id integer NOT NULL)")
    with shop.cleanup:
        yield shop


def _as_dict(cursor, row):
    return {name: value for (name, *_), value in zip(cursor.description, row, strict=True)}
