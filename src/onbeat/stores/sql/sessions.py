"""One way to run statements on our own connection or on whatever kind the caller has."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import cache
from typing import Any, NamedTuple, Protocol

from sqlalchemy import URL, ClauseElement, Connection, Dialect

from onbeat.model.errors import ConfigError

_DRIVERS = {
    "sqlite": ("sqlite3", "pysqlite"),
    "postgresql": ("psycopg", "pg8000"),
    "mysql": ("pymysql", "MySQLdb", "mysql", "mariadb"),
}


class Answer(NamedTuple):
    rows: list[tuple[Any, ...]]
    changed: int


class Session(Protocol):
    def execute(self, statement: Any) -> Answer: ...

    def execute_many(self, statement: Any, rows: Sequence[Mapping[str, object]]) -> None: ...


class CoreSession:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def execute(self, statement: Any) -> Answer:
        result = self._connection.execute(statement)
        return Answer(list(map(tuple, result)) if result.returns_rows else [], result.rowcount)

    def execute_many(self, statement: Any, rows: Sequence[Mapping[str, object]]) -> None:
        self._connection.execute(statement, rows)


class _DriverSession:
    def __init__(self, connection: Any, dialect: Dialect) -> None:
        self._connection = connection
        self._dialect = dialect

    def execute(self, statement: ClauseElement) -> Answer:
        compiled = statement.compile(
            dialect=self._dialect, compile_kwargs={"render_postcompile": True}
        )
        with closing(self._connection.cursor()) as cursor:
            cursor.execute(str(compiled), compiled.params)
            rows = cursor.fetchall() if cursor.description else []
            # The caller may have asked its driver for dictionaries.
            values = [tuple(row.values() if isinstance(row, Mapping) else row) for row in rows]
            return Answer(values, cursor.rowcount)

    def execute_many(self, statement: ClauseElement, rows: Sequence[Mapping[str, object]]) -> None:
        with closing(self._connection.cursor()) as cursor:
            cursor.executemany(str(statement.compile(dialect=self._dialect)), rows)


def callers_session(connection: Any, database: str) -> Session:
    """For an SQLAlchemy connection or session, or a DB-API connection, to the store's database."""
    kind = type(connection).__name__
    if hasattr(connection, "run_sync"):
        raise ConfigError(f"connection= is an {kind}; await aenqueue, acancel or areschedule")
    if inspect.iscoroutinefunction(getattr(type(connection), "connection", None)):
        raise ConfigError(
            f"connection= is an {kind}; call it, and give the session that it returns"
        )
    if hasattr(connection, "get_bind"):
        connection = connection.connection()
    if isinstance(connection, Connection):
        _require_same(connection.dialect.name.replace("mariadb", "mysql"), database)
        return CoreSession(connection)
    if not hasattr(connection, "cursor") or not _commits_synchronously(connection):
        raise ConfigError(
            f"connection= is a {kind}; give an SQLAlchemy connection or session, "
            "or a blocking DB-API connection"
        )
    # What `engine.raw_connection()` returns is a wrapper.
    driver = getattr(connection, "dbapi_connection", connection)
    modules = [each.__module__ for each in type(driver).__mro__]
    for name, drivers in _DRIVERS.items():
        if any(module.startswith(drivers) for module in modules):
            _require_same(name, database)
    return _DriverSession(connection, _dialect(database))


def _commits_synchronously(connection: object) -> bool:
    commit = getattr(connection, "commit", None)
    return commit is not None and not inspect.iscoroutinefunction(commit)


def _require_same(given: str, database: str) -> None:
    if given != database:
        raise ConfigError(
            f"connection= leads to {given}, but the store is on {database}; "
            "a transaction cannot span the two"
        )


@cache
def _dialect(database: str) -> Dialect:
    kind: Any = URL.create(database).get_dialect()
    dialect: Dialect = kind(paramstyle="named" if database == "sqlite" else "pyformat")
    return dialect
