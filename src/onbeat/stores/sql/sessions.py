"""Sessions: one way to run statements, on our own connection or on whatever kind a caller has.

A caller may give an SQLAlchemy connection, an ORM session or a DB-API connection. Its search path
is not ours, so on such a connection the tables' names are qualified with their schema.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cache
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

from sqlalchemy import URL, ClauseElement, Connection, CursorResult, Dialect, event

from onbeat._core.errors import ConfigError

# How the modules of each database's drivers begin.
_DRIVERS = {
    "sqlite": ("sqlite3", "pysqlite"),
    "postgresql": ("psycopg", "pg8000"),
    "mysql": ("pymysql", "MySQLdb", "mysql", "mariadb"),
}
_PARAMETER_STYLES = {"sqlite": "named", "postgresql": "pyformat", "mysql": "pyformat"}
# The key in a connection's `info` while `qualifying` is in force.
_SCHEMA_KEY = "onbeat_schema"
# The names of our tables, except before a column, where the bare name still serves.
_RELATION = re.compile(
    r"\bonbeat_(format|namespaces|nodes|manifests|declarations|jobs|notes|runs|history"
    r"|history_blocks|limits|turns|tokens)\b(?!\.)"
)

# Each cached statement's SQL, its parameters, and their order if the driver takes them by position.
_compiled: defaultdict[
    str, WeakKeyDictionary[object, tuple[str, dict[str, Any], list[str] | None]]
] = defaultdict(WeakKeyDictionary)


class StatementResult(NamedTuple):
    rows: list[tuple[Any, ...]]
    # How many rows it inserted, updated or deleted.
    changed: int


class SqlSession(Protocol):
    """Runs SQLAlchemy statements on some connection, within any transaction that it has open."""

    def execute(self, statement: Any) -> StatementResult: ...

    def execute_cached(self, statement: Any, values: Mapping[str, object]) -> StatementResult:
        """Run a statement that was built once, whose parameters are plain numbers and text."""

    def execute_many(self, statement: Any, rows: Sequence[Mapping[str, object]]) -> None: ...


class CoreSession:
    """A session on an SQLAlchemy connection."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def execute(self, statement: Any) -> StatementResult:
        return self._result_of(self.connection.execute(statement))

    def execute_cached(self, statement: Any, values: Mapping[str, object]) -> StatementResult:
        return self._result_of(self.connection.execute(statement, values))

    def _result_of(self, result: "CursorResult[*tuple[Any, ...]]") -> StatementResult:
        rows = list(map(tuple, result)) if result.returns_rows else []
        return StatementResult(rows, result.rowcount)

    def execute_many(self, statement: Any, rows: Sequence[Mapping[str, object]]) -> None:
        self.connection.execute(statement, rows)


class OwnSession(CoreSession):
    """A session on one of our own connections, which sends cached statements to the driver.

    For a frequent statement, SQLAlchemy's share of the work would cost more than the database's.
    """

    def execute_cached(self, statement: Any, values: Mapping[str, object]) -> StatementResult:
        dialect = self.connection.dialect
        # A caller's connection may have another driver, which marks parameters in its own way.
        of_driver = _compiled[dialect.driver]
        if not (known := of_driver.get(statement)):
            compiled = statement.compile(dialect=dialect)
            binds = {name: bind for bind, name in compiled.bind_names.items()}
            known = of_driver[statement] = str(compiled), binds, compiled.positiontup
        sql, binds, order = known
        named = {name: values.get(name, bind.effective_value) for name, bind in binds.items()}
        parameters = named if order is None else [named[name] for name in order]
        return on_driver(self.connection, qualified(self.connection, sql), parameters)


def on_driver(connection: Connection, sql: str, *parameters: Any) -> StatementResult:
    """Run SQL on the DB-API connection behind this one. Errors are the driver's own."""
    try:
        # Closed at once, since SQLite keeps a closed connection's lock while a cursor is left.
        with closing(connection.connection.cursor()) as cursor:
            cursor.execute(sql, *parameters)
            rows = list(cursor.fetchall()) if cursor.description else []
            return StatementResult(rows, cursor.rowcount)
    except BaseException as error:
        if not isinstance(error, connection.dialect.loaded_dbapi.Error):
            # After an interrupt, a reply may still come and be taken for the next statement's.
            connection.invalidate()
        raise


def in_schema(sql: str, schema: str | None) -> str:
    """Qualify the tables in a statement of ours, which has users' text only in its parameters."""
    return _RELATION.sub(lambda found: f'"{schema}".{found[0]}', sql) if schema else sql


@contextmanager
def qualifying(connection: Connection, schema: str | None) -> Iterator[None]:
    """Within it, our statements on an application's connection name the tables' schema."""
    if not schema:
        yield
        return
    info = connection.info
    info[_SCHEMA_KEY] = schema
    event.listen(connection, "before_cursor_execute", _qualify, retval=True)
    try:
        yield
    finally:
        event.remove(connection, "before_cursor_execute", _qualify)
        info.pop(_SCHEMA_KEY, None)


def qualified(connection: Connection, sql: str) -> str:
    """Do what `qualifying` does, for a statement that goes straight to the driver."""
    return in_schema(sql, connection.info.get(_SCHEMA_KEY))


def _qualify(
    connection: Connection, _: object, sql: str, parameters: object, *rest: object
) -> tuple[str, object]:
    return qualified(connection, sql), parameters


class _DriverSession:
    """A session on a caller's DB-API connection."""

    def __init__(self, connection: Any, dialect: Dialect, schema: str | None) -> None:
        self._connection = connection
        self._dialect = dialect
        self._schema = schema

    def execute(self, statement: ClauseElement) -> StatementResult:
        return self.execute_cached(statement, {})

    def execute_cached(
        self, statement: ClauseElement, values: Mapping[str, object]
    ) -> StatementResult:
        compiled = statement.compile(
            dialect=self._dialect, compile_kwargs={"render_postcompile": not values}
        )
        with closing(self._connection.cursor()) as cursor:
            cursor.execute(
                in_schema(str(compiled), self._schema), {**(compiled.params or {}), **values}
            )
            rows = cursor.fetchall() if cursor.description else []
            return StatementResult(list(map(plain_row, rows)), cursor.rowcount)

    def execute_many(self, statement: ClauseElement, rows: Sequence[Mapping[str, object]]) -> None:
        sql = in_schema(str(statement.compile(dialect=self._dialect)), self._schema)
        with closing(self._connection.cursor()) as cursor:
            cursor.executemany(sql, rows)


def plain_row(row: Any) -> tuple[Any, ...]:
    """A row from a caller's driver, which the caller may have asked for dictionaries."""
    return tuple(row.values() if isinstance(row, Mapping) else row)


def core_connection(connection: Any) -> Connection | None:
    """The SQLAlchemy connection behind a `connection=`, or None if it is of another kind."""
    kind = type(connection).__name__
    if hasattr(connection, "run_sync"):
        raise ConfigError(
            f"connection= is an {kind}; await the call's async form, such as aenqueue"
        )
    if inspect.iscoroutinefunction(getattr(type(connection), "connection", None)):
        raise ConfigError(
            f"connection= is an {kind}; call it, and give the session that it returns"
        )
    if hasattr(connection, "get_bind"):
        connection = connection.connection()
    return connection if isinstance(connection, Connection) else None


@contextmanager
def callers_session(connection: Any, database: str, schema: str | None) -> Iterator[SqlSession]:
    """A session on a caller's `connection=`.

    Raises `ConfigError` unless that is an SQLAlchemy connection or session, or a blocking DB-API
    connection, to the same kind of database as the store's.
    """
    if (core := core_connection(connection)) is not None:
        _require_same(core.dialect.name.replace("mariadb", "mysql"), database)
        with qualifying(core, schema):
            yield CoreSession(core)
        return
    kind = type(connection).__name__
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
    yield _DriverSession(connection, _dialect(database), schema)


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
    dialect_class: Any = URL.create(database).get_dialect()
    dialect: Dialect = dialect_class(paramstyle=_PARAMETER_STYLES[database])
    return dialect
