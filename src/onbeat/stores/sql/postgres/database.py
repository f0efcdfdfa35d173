"""Connections to PostgreSQL, direct or through a pooler."""

import selectors
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar, copy_context
from threading import Thread
from typing import Any, TypeAlias, cast

import psycopg
from psycopg import errors
from psycopg.rows import tuple_row
from psycopg.sql import SQL, Identifier
from sqlalchemy import Connection, Engine, event
from sqlalchemy.exc import DisconnectionError

from onbeat.stores.sql.database import Database, Trouble
from onbeat.stores.sql.deadlines import Deadline
from onbeat.stores.sql.postgres.settings import seconds_to_connect
from onbeat.stores.urls import StoreUrl, parse_url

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
_CONFLICTS = (
    errors.DeadlockDetected,
    errors.SerializationFailure,
    # CREATE ... IF NOT EXISTS raises these when another node creates the same thing meanwhile.
    errors.UniqueViolation,
    errors.DuplicateTable,
    errors.DuplicateObject,
)
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
_deadline: ContextVar[Deadline] = ContextVar("deadline")


class PostgresDatabase(Database):
    name = "postgresql"
    driver = "psycopg"
    driver_error = psycopg.Error
    now = "floor(date_part('epoch', statement_timestamp()) * 1000)::bigint"

    def __init__(self, url: StoreUrl, deadline: float, connect: Callable[[], Driver]) -> None:
        super().__init__(url, deadline, use_native_hstore=False)
        self._connect = connect
        event.listen(self.engine, "checkout", _refuse_if_closed)

    def connect(self) -> Driver:
        connection = self._connect()
        try:
            # Connecting has its own limit, `connect_timeout`, for each host that it tries.
            _deadline.get().restart()
            _deadline.get().watch(connection.fileno())
            connection.autocommit = True
            connection.row_factory = tuple_row
            connection.prepare_threshold = None
            if _is_direct(connection):
                connection.execute(_TUNING.format(patience=round(self.deadline * 2000)))
                connection.prepare_threshold = 2
        except BaseException:
            connection.close()
            raise
        return connection

    @contextmanager
    def connection(self, seconds: float, atomic: bool) -> Iterator[Connection]:
        with self._within(seconds) as deadline, self.engine.connect() as connection:
            deadline.watch(driver_of(connection).fileno())
            yield connection

    def subscribe(self, channel: str) -> Driver | None:
        """A connection of its own that listens on `channel`; None through a pooler."""
        try:
            with self._within(self.deadline), ExitStack() as cleanup:
                connection = cleanup.enter_context(closing(self.connect()))
                if not _is_direct(connection):
                    return None
                connection.execute(SQL("LISTEN {}").format(Identifier(channel)))
                cleanup.pop_all()
                return connection
        except (psycopg.Error, TimeoutError) as error:
            raise self.url.failure(error) from None

    @contextmanager
    def _within(self, seconds: float) -> Iterator[Deadline]:
        with Deadline(seconds) as deadline:
            outer = _deadline.set(deadline)
            try:
                yield deadline
            except Exception:
                if not deadline.expired or not deadline.sockets:
                    raise
                # The idle connections are probably as silent as this one.
                self.close()
                raise TimeoutError(f"no answer within {seconds:.3g} s") from None
            finally:
                _deadline.reset(outer)

    def begin(self, connection: Connection) -> None:
        # The timeout frees the locks of a client that freezes in the middle.
        driver_of(connection).execute(
            "BEGIN ISOLATION LEVEL READ COMMITTED; "
            f"SET LOCAL idle_in_transaction_session_timeout = {round(self.deadline * 1000)}",
            prepare=False,
        )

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


def connections_like(engine: Engine) -> Callable[[], Driver]:
    """Connect as the application's engine does, without drawing on its pool."""

    def connect() -> Driver:
        pooled = engine.pool.recreate().connect()
        connection = cast(Driver, pooled.dbapi_connection)
        pooled.detach()
        # Keeps whatever the application's own set-up has set.
        connection.commit()
        return connection

    seconds = seconds_to_connect(parse_url(engine.url.render_as_string()))
    return lambda: _connect_within(seconds, connect)


def _connect_within(seconds: int, connect: Callable[[], Driver]) -> Driver:
    """The application's code has the socket, so only another thread can be given up on."""
    attempt: Future[Driver] = Future()

    def work() -> None:
        try:
            attempt.set_result(connect())
        except BaseException as error:
            attempt.set_exception(error)

    try:
        Thread(target=copy_context().run, args=[work], name="onbeat-connect", daemon=True).start()
    except RuntimeError:
        # An exiting interpreter starts no thread; its last calls must still be made.
        return connect()
    if wait([attempt], seconds).done:
        return attempt.result()
    attempt.add_done_callback(_discard)
    raise TimeoutError(
        f"no connection within {seconds} s (connect_timeout in the engine's URL sets this limit)"
    )


def _discard(attempt: Future[Driver]) -> None:
    if not attempt.exception():
        attempt.result().close()


def _refuse_if_closed(connection: Driver, *_: object) -> None:
    """An idle connection has something to read only when the server has closed it."""
    if connection.closed:
        raise DisconnectionError
    with _Selector() as selector:
        selector.register(connection.fileno(), selectors.EVENT_READ)
        if selector.select(0):
            raise DisconnectionError
