"""Connections to PostgreSQL, direct or through a pooler.

A direct connection gets its settings once. Behind a pooler they would be lost, or leak to other
clients, so there every call is a transaction that sets them for itself.

The store's own calls do not depend on the server's defaults. They use READ COMMITTED and UTF8, and
turn `synchronous_commit` on if it is off. Their `lock_timeout` keeps a call that was given up from
staying queued, and `idle_in_transaction_session_timeout` frees a frozen client's locks. A
connection that is passed as `connection=` keeps all of its own settings.

Of libpq's `options=`, only `search_path` and `role` are made to hold through a pooler. A vacuum
there has the account's own rights, and not those of `role=`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, TypeAlias, cast
from weakref import WeakSet

import psycopg
from psycopg import errors
from psycopg.rows import tuple_row
from psycopg.sql import SQL, Identifier, Literal
from sqlalchemy import Connection, text

from onbeat._core.operations import VacuumBlocker
from onbeat.stores.sql.database import BULK_DEADLINE_FACTOR, ErrorKind
from onbeat.stores.sql.dialects import NOW
from onbeat.stores.sql.networked import NetworkedDatabase
from onbeat.stores.sql.postgres import upgrading
from onbeat.stores.sql.postgres.settings import host_count, read_scope
from onbeat.stores.sql.postgres.vacuum_blockers import find_blocker
from onbeat.stores.sql.sessions import SqlSession, in_schema
from onbeat.stores.urls import StoreUrl

PsycopgConnection: TypeAlias = psycopg.Connection[Any]

_OWN_SETTINGS = {
    # The queue tables swing between empty and full faster than statistics follow, so a plan that
    # suits one moment is ruinous the next. Plain index scans suit both, and mark dead entries as
    # they pass.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",
    "plan_cache_mode": "force_generic_plan",
    # Or the times of locks are rounded on their way here.
    "extra_float_digits": "3",
}
# Only "off" is changed, as every other value flushes a commit before it is acknowledged.
_FLUSH_COMMITS = (
    "SELECT set_config('synchronous_commit', 'on', {is_local}) "
    "WHERE current_setting('synchronous_commit') = 'off'"
)
_PUT_FIRST_IN_PATH = SQL(
    "SELECT set_config('search_path', "
    "concat_ws(', ', {}, nullif(current_setting('search_path'), '')), true)"
)
_SCHEMA_OF_TABLES = (
    "SELECT nspname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace "
    "WHERE pg_class.oid = 'onbeat_runs'::regclass"
)
_DURABILITY_SETTINGS = (
    "SELECT name, current_setting(name) "
    "FROM unnest(ARRAY['server_version', 'server_encoding', 'fsync', 'synchronous_commit']) AS name"
)
_CONFLICTS = (
    errors.DeadlockDetected,
    errors.SerializationFailure,
    # CREATE ... IF NOT EXISTS raises these when another node creates the same thing meanwhile.
    errors.UniqueViolation,
    errors.DuplicateTable,
    errors.DuplicateObject,
)


class PostgresDatabase(NetworkedDatabase):
    """A PostgreSQL database, with the role and schemas that its URL names."""

    name = "postgresql"
    driver = "psycopg"
    driver_error = psycopg.Error
    now = NOW["postgresql"]
    identity_sql = (
        "SELECT CAST(current_database() AS text) AS name, "
        "CAST(CAST(to_regclass('onbeat_runs') AS oid) AS bigint) AS runs"
    )
    grants_advice = ", and USAGE on the sequence onbeat_tokens"
    longest_upgrade = upgrading.LONGEST_UPGRADE_SECONDS

    def __init__(
        self, url: StoreUrl, deadline: float, connect: Callable[[], PsycopgConnection]
    ) -> None:
        super().__init__(url, deadline, connect, use_native_hstore=False)
        self._has_standby = host_count(url) > 1
        self._scope = read_scope(url)
        self._schema: str | None = None
        self._through_pooler: WeakSet[PsycopgConnection] = WeakSet()
        self._build_scripts(round(deadline * 1000))

    def _build_scripts(self, millis: int) -> None:
        """Write the SQL that applies our settings, for a deadline of this many milliseconds."""
        # A call that was given up must not stay queued on the server.
        lock_limit = {"lock_timeout": str(2 * millis)}
        # Frees the locks of a client that freezes in the middle of a transaction.
        idle_limit = {"idle_in_transaction_session_timeout": str(millis)}
        statement_limit = {"statement_timeout": str(2 * millis * BULK_DEADLINE_FACTOR)}
        own = _OWN_SETTINGS | lock_limit | statement_limit
        begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
        self._direct_set_up = _script(
            "SET default_transaction_isolation = 'read committed'",
            *_set_each("SESSION", own),
            *self._set_role_and_path("SESSION", self._scope.schemas),
            _FLUSH_COMMITS.format(is_local=False),
        )
        self._direct_begin = _script(begin, *_set_each("LOCAL", idle_limit))
        self._pooled_begin = _script(
            begin,
            *_set_each("LOCAL", own | idle_limit),
            *self._set_role_and_path("LOCAL", self._scope.schemas),
            _FLUSH_COMMITS.format(is_local=True),
        )
        self._before_completing = _script(
            *_set_each("LOCAL", lock_limit | idle_limit), _FLUSH_COMMITS.format(is_local=True)
        )

    def prepare(self, connection: PsycopgConnection) -> None:
        _make_plain(connection)
        if _is_direct(connection):
            connection.execute(self._direct_set_up)
            connection.prepare_threshold = 2
        else:
            self._through_pooler.add(connection)

    def prepare_for_handler(self, connection: PsycopgConnection) -> None:
        _make_plain(connection)
        connection.autocommit = False

    def needs_transaction(self, connection: Connection) -> bool:
        return driver_of(connection) in self._through_pooler

    @contextmanager
    def handler_connection(self, limit: float) -> Iterator[Connection]:
        # A handler keeps the application's search path, after the schema that the URL names.
        scope = self._scope
        statements = self._set_role_and_path("LOCAL", scope.search_path)
        if scope.schemas != scope.search_path:
            statements.append(_PUT_FIRST_IN_PATH.format(_path(scope.schemas)).as_string())
        with super().handler_connection(limit) as connection:
            if statements:
                with self.guarding(connection):
                    driver_of(connection).execute(_script(*statements))
            yield connection

    def _set_role_and_path(self, extent: str, path: tuple[str, ...]) -> list[str]:
        """The statements that set the URL's role and this path, with SESSION or LOCAL extent."""
        statements = []
        if role := self._scope.role:
            statements.append(f"SET {extent} ROLE {Identifier(role).as_string()}")
        if path:
            statements.append(f"SET {extent} search_path = {_path(path)}")
        return statements

    def schema(self) -> str | None:
        if self._scope.schemas and not self._schema:
            # Of several, it is whichever has the tables.
            self._schema = self.call(lambda own: own.exec_driver_sql(_SCHEMA_OF_TABLES).scalar())
        return self._schema

    def schema_for_new_tables(self) -> str | None:
        return next((name for name in self._scope.schemas if name != "$user"), None)

    def set_up_upgrade(self, connection: Connection) -> None:
        upgrading.set_up(driver_of(connection))

    def lock_for_upgrade(self, connection: Connection, give_up_at: float) -> None:
        upgrading.lock_tables(driver_of(connection), self.url, give_up_at)

    def vacuum(self, statement: str) -> None:
        """Run a VACUUM. It takes no transaction, so behind a pooler it lacks our path and role."""
        statement = in_schema(statement, self.schema())
        with (
            self.guarding(None),
            self.connection(self.deadline * BULK_DEADLINE_FACTOR, False) as own,
            # The server itself passes over tables that the account does not own.
            suppress(errors.InsufficientPrivilege),
        ):
            driver_of(own).execute(statement)

    def vacuum_blocker(
        self, namespace: str, now: Callable[[Connection], int]
    ) -> VacuumBlocker | None:
        # The server gives up before the deadline does, which would close all our connections.
        limits = {"lock_timeout": "100", "statement_timeout": str(round(self.deadline * 500))}

        def find(connection: Connection) -> VacuumBlocker | None:
            driver = driver_of(connection)
            driver.execute(_script(*_set_each("LOCAL", limits)), prepare=False)
            # Some servers hide their statistics, and the history may be locked or full of dead
            # rows. The doctor's other findings are still worth knowing.
            with suppress(psycopg.ProgrammingError, errors.LockNotAvailable, errors.QueryCanceled):
                return find_blocker(driver, namespace, now(connection))
            return None

        return self.call(find, atomic=True, inspects=True)

    def is_sound(self, connection: PsycopgConnection, info: dict[str, Any]) -> bool:
        if not super().is_sound(connection, info):
            return False
        # A demoted server gives a reader no error, but from version 14 each reply reports it.
        read_only = connection.pgconn.parameter_status(b"default_transaction_read_only")
        return bool(info.setdefault("read_only", read_only) == read_only)

    @contextmanager
    def limiting_idleness(self, connection: Connection) -> Iterator[None]:
        connection.exec_driver_sql(self._before_completing)
        yield

    @staticmethod
    def descriptor_of(connection: PsycopgConnection) -> int | None:
        return None if connection.closed else connection.fileno()

    def subscribe(self, channel: str) -> PsycopgConnection | None:
        """Open a connection that listens on `channel`, or return None through a pooler."""
        try:
            with self._within(self.deadline), ExitStack() as cleanup:
                connection: PsycopgConnection = cleanup.enter_context(closing(self.connect()))
                if not _is_direct(connection):
                    return None
                connection.execute(SQL("LISTEN {}").format(Identifier(channel)))
                cleanup.pop_all()
                return connection
        except (psycopg.Error, TimeoutError) as error:
            raise self.url.failure(error) from None

    def is_in_transaction(self, session: SqlSession) -> bool:
        # A local setting lasts until the commit.
        session.execute(text("SELECT set_config('onbeat.in_transaction', 'on', true)"))
        found = session.execute(text("SELECT current_setting('onbeat.in_transaction', true)"))
        return found.rows == [("on",)]

    def describe(self, connection: Connection) -> tuple[str, dict[str, str]]:
        settings = {name: value for name, value in connection.exec_driver_sql(_DURABILITY_SETTINGS)}  # noqa: C416
        if self._has_standby:
            name = "synchronous_standby_names"
            settings[name] = connection.exec_driver_sql(f"SHOW {name}").scalar_one()
        # A packager's name may follow the number.
        return f"PostgreSQL {settings.pop('server_version').split()[0]}", settings

    def begin(self, connection: Connection) -> None:
        begin = self._pooled_begin if self.needs_transaction(connection) else self._direct_begin
        driver_of(connection).execute(begin, prepare=False)

    def classify(self, error: BaseException) -> ErrorKind:
        if isinstance(error, _CONFLICTS):
            return ErrorKind.CONFLICT
        if isinstance(error, psycopg.DataError | errors.ProgramLimitExceeded):
            return ErrorKind.UNSTORABLE
        if isinstance(error, errors.UndefinedTable):
            return ErrorKind.NO_TABLE
        if isinstance(error, errors.InsufficientPrivilege | errors.InvalidSchemaName):
            return ErrorKind.DENIED
        if isinstance(error, errors.ReadOnlySqlTransaction):
            return ErrorKind.DEMOTED
        return ErrorKind.OTHER


def driver_of(connection: Connection) -> PsycopgConnection:
    """The psycopg connection behind SQLAlchemy's."""
    return cast(PsycopgConnection, connection.connection.dbapi_connection)


def _set_each(extent: str, settings: Mapping[str, str]) -> list[str]:
    return [
        f"SET {extent} {name} = {Literal(value).as_string()}" for name, value in settings.items()
    ]


def _path(schemas: tuple[str, ...]) -> str:
    return ", ".join(Identifier(name).as_string() for name in schemas)


def _script(*statements: str) -> str:
    return "; ".join(statements)


def _make_plain(connection: PsycopgConnection) -> None:
    """Undo what an application's engine may have chosen."""
    connection.autocommit = True
    connection.row_factory = tuple_row
    # There may be a pooler in between.
    connection.prepare_threshold = None
    # Under SQL_ASCII, psycopg would answer in bytes. Poolers keep this setting for each client.
    if connection.info.encoding != "utf-8":
        connection.execute("SET client_encoding = 'UTF8'")


def _is_direct(connection: PsycopgConnection) -> bool:
    """Whether no pooler is in between. A pooler makes up the process id that it announces."""
    row = connection.execute("SELECT pg_backend_pid()").fetchone()
    return row == (connection.info.backend_pid,)
