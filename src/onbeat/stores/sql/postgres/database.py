"""Connections to PostgreSQL, direct or through a pooler."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, TypeAlias, cast

import psycopg
from psycopg import errors
from psycopg.rows import tuple_row
from psycopg.sql import SQL, Identifier
from sqlalchemy import Connection

from onbeat.stores.sql.database import Trouble
from onbeat.stores.sql.networked import NetworkedDatabase
from onbeat.stores.sql.postgres.settings import host_count
from onbeat.stores.urls import StoreUrl

Driver: TypeAlias = psycopg.Connection[Any]

# The queue tables swing between empty and full faster than statistics follow, so a plan that suits
# one moment is ruinous the next. Plain index scans suit both, and mark dead entries as they pass.
# These are for speed alone: nothing is set through a pooler, where they would leak to others.
_TUNING = (
    "SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off; "
    "SET plan_cache_mode = force_generic_plan; "
    "SET default_transaction_isolation = 'read committed'; "
    # A call that was given up must not stay queued on the server.
    "SET lock_timeout = {patience}"
)
_SETTINGS = (
    "SELECT name, current_setting(name) "
    "FROM unnest(ARRAY['server_version', 'fsync', 'synchronous_commit']) AS name"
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
    name = "postgresql"
    driver = "psycopg"
    driver_error = psycopg.Error
    now = "floor(date_part('epoch', statement_timestamp()) * 1000)::bigint"
    whereabouts = (
        "SELECT CAST(current_database() AS text) AS name, "
        "CAST(CAST(to_regclass('onbeat_runs') AS oid) AS bigint) AS runs"
    )

    def __init__(self, url: StoreUrl, deadline: float, connect: Callable[[], Driver]) -> None:
        super().__init__(url, deadline, connect, use_native_hstore=False)
        self._has_standby = host_count(url) > 1

    def prepare(self, connection: Driver) -> None:
        connection.autocommit = True
        connection.row_factory = tuple_row
        connection.prepare_threshold = None
        if _is_direct(connection):
            connection.execute(_TUNING.format(patience=round(self.deadline * 2000)))
            connection.prepare_threshold = 2

    def prepare_for_handler(self, connection: Driver) -> None:
        connection.autocommit = False
        connection.row_factory = tuple_row
        # There may be a pooler in between.
        connection.prepare_threshold = None

    def is_sound(self, connection: Driver, notes: dict[str, Any]) -> bool:
        if not super().is_sound(connection, notes):
            return False
        # A demoted server gives a reader no error, but from version 14 each reply reports it.
        read_only = connection.pgconn.parameter_status(b"default_transaction_read_only")
        return bool(notes.setdefault("read_only", read_only) == read_only)

    @contextmanager
    def idle_limited(self, connection: Connection) -> Iterator[None]:
        connection.exec_driver_sql(self._idle_limit())
        yield

    def _idle_limit(self) -> str:
        """Frees the locks of a client that freezes in the middle of a transaction."""
        return f"SET LOCAL idle_in_transaction_session_timeout = {round(self.deadline * 1000)}"

    @staticmethod
    def descriptor_of(connection: Driver) -> int | None:
        return None if connection.closed else connection.fileno()

    def subscribe(self, channel: str) -> Driver | None:
        """A connection of its own that listens on `channel`; None through a pooler."""
        try:
            with self._within(self.deadline), ExitStack() as cleanup:
                connection: Driver = cleanup.enter_context(closing(self.connect()))
                if not _is_direct(connection):
                    return None
                connection.execute(SQL("LISTEN {}").format(Identifier(channel)))
                cleanup.pop_all()
                return connection
        except (psycopg.Error, TimeoutError) as error:
            raise self.url.failure(error) from None

    def describe(self, connection: Connection) -> tuple[str, dict[str, str]]:
        settings = {name: value for name, value in connection.exec_driver_sql(_SETTINGS)}  # noqa: C416
        if self._has_standby:
            name = "synchronous_standby_names"
            settings[name] = connection.exec_driver_sql(f"SHOW {name}").scalar_one()
        # A packager's name may follow the number.
        return f"PostgreSQL {settings.pop('server_version').split()[0]}", settings

    def begin(self, connection: Connection) -> None:
        begin = f"BEGIN ISOLATION LEVEL READ COMMITTED; {self._idle_limit()}"
        driver_of(connection).execute(begin, prepare=False)

    def classify(self, error: BaseException) -> Trouble:
        if isinstance(error, _CONFLICTS):
            return Trouble.CONFLICT
        if isinstance(error, errors.InsufficientPrivilege | errors.InvalidSchemaName):
            return Trouble.DENIED
        return (
            Trouble.DEMOTED if isinstance(error, errors.ReadOnlySqlTransaction) else Trouble.OTHER
        )


def driver_of(connection: Connection) -> Driver:
    return cast(Driver, connection.connection.dbapi_connection)


def _is_direct(connection: Driver) -> bool:
    """A pooler makes up the process id that it announces."""
    row = connection.execute("SELECT pg_backend_pid()").fetchone()
    return row == (connection.info.backend_pid,)
