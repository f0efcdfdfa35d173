"""Bounds a handler's hold on SQLite's only write lock, which the heartbeats also need."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Event, Lock, Timer, current_thread
from typing import cast

from sqlalchemy import Connection, event

from onbeat._core.errors import StoreError
from onbeat.stores.sql.rollbacks import rolled_back, savepoint_is_gone

# A writer that SQLite keeps waiting tries again at least this often.
_BUSY_RETRY_SECONDS = 0.1
# Some tens of milliseconds of a statement's work.
_STEPS_BETWEEN_CHECKS = 2_000_000
# A statement that fails by itself reports no end, so the timer waits no longer for one.
_STATEMENT_WAIT_SECONDS = 0.1
# sqlite3 raises SystemError if another thread's call has cleared the error's code meanwhile.
_DRIVER_ERRORS = (sqlite3.Error, SystemError)

_holds: dict[Connection, "_Hold"] = {}


class WriteTurns:
    """Gives the write lock to one handler of this process at a time.

    A pause follows each turn, so that writers in other processes get the lock too.
    """

    def __init__(self) -> None:
        self._turn = Lock()
        # When the next turn may begin.
        self._open_at = 0.0

    @contextmanager
    def take(self, connection: Connection, limit: float) -> Iterator[None]:
        """Wait for a turn, and begin a transaction that is rolled back after `limit` seconds."""
        hold = _Hold(connection, limit, self._end)
        self._turn.acquire()
        try:
            _holds[connection] = hold
            time.sleep(max(self._open_at - time.monotonic(), 0))
            hold.begin()
            yield
        except Exception:
            if hold.expired:
                raise hold.error() from None
            raise
        finally:
            _holds.pop(connection, None)
            hold.end()

    def _end(self, held_for: float) -> None:
        self._open_at = time.monotonic() + min(held_for / 2, _BUSY_RETRY_SECONDS * 1.1)
        self._turn.release()


@contextmanager
def direct_statement(connection: Connection) -> Iterator[None]:
    """Surround a statement that a framework gives to this connection's driver, past SQLAlchemy."""
    if hold := _holds.get(connection):
        hold.before_statement()
    yield
    if hold:
        hold.after_statement()


def wait_for_timer(connection: Connection) -> None:
    """If the connection's turn has expired, wait until `rolled_back` is right about it."""
    if hold := _holds.get(connection):
        with hold.state_lock:
            pass


class _Hold:
    """One handler's hold on the write lock, with the timer that ends it."""

    def __init__(
        self, connection: Connection, limit: float, on_end: Callable[[float], None]
    ) -> None:
        self._connection = connection
        self._driver = cast(sqlite3.Connection, connection.connection.dbapi_connection)
        self._limit = limit
        self._on_end = on_end
        self._timer = Timer(limit, self._expire)
        self._timer.name = "onbeat-transaction"
        self._timer.daemon = True
        self._began = time.monotonic()
        self.state_lock = Lock()
        self._ended = False
        self._committing = False
        self._aborted_in_transaction = False
        self._no_statement = Event()
        self._no_statement.set()
        self.expired = False

    def begin(self) -> None:
        self._connection.exec_driver_sql("BEGIN IMMEDIATE")
        event.listen(self._connection, "before_cursor_execute", self.before_statement)
        event.listen(self._connection, "after_cursor_execute", self.after_statement)
        event.listen(self._connection, "commit", self._before_commit)
        # Not interrupt(), which a half-read result keeps in force against the rollback too.
        self._driver.set_progress_handler(self._must_abort, _STEPS_BETWEEN_CHECKS)
        self._began = time.monotonic()
        self._timer.start()

    def before_statement(self, *_: object) -> None:
        # Before the check, so that the timer waits for each statement that has passed it.
        self._no_statement.clear()
        if self.expired:
            self._no_statement.set()
            raise self.error()

    def after_statement(self, *_: object) -> None:
        self._no_statement.set()
        # sqlite3 loses an aborted statement's error if the timer's rollback comes in between.
        self._refuse_if_expired()

    def error(self) -> StoreError:
        return StoreError(
            f"the transaction held SQLite's only write lock for over {self._limit:g} s (a fifth of "
            "node_timeout), and was rolled back; do slow work, and use locks and Admin, "
            "before the block"
        )

    def end(self) -> None:
        """Roll back whatever is not committed, and let the next handler in."""
        self._timer.cancel()
        with self.state_lock:
            if self._ended:
                return
            self._ended = True
            if self.expired:
                # Or the rest of an executemany() in progress would commit, row by row.
                with suppress(*_DRIVER_ERRORS):
                    self._driver.execute("PRAGMA query_only = ON")
            with suppress(*_DRIVER_ERRORS):
                self._driver.rollback()
        self._on_end(time.monotonic() - self._began)

    def _must_abort(self) -> bool:
        if not self.expired or current_thread() is self._timer:
            return False
        # Aborting a write rolls back, before the timer may touch the connection.
        self._aborted_in_transaction |= self._is_in_transaction()
        self._no_statement.set()
        return True

    def _refuse_if_expired(self) -> None:
        if self.expired:
            raise self.error()

    def _before_commit(self, _: object) -> None:
        # A commit after the timer's rollback would report success for nothing.
        with self.state_lock:
            self._refuse_if_expired()
            self._committing = True

    def _expire(self) -> None:
        with self.state_lock:
            if self._ended or self._committing:
                return
            self.expired = True
            self._wait_for_statement()
            # This rollback must neither look like a commit of the handler's, nor hide one.
            is_open = self._is_in_transaction()
            if is_open and savepoint_is_gone(self._driver):
                rolled_back.discard(self._connection)
            elif is_open or self._aborted_in_transaction:
                rolled_back.add(self._connection)
        self.end()

    def _is_in_transaction(self) -> bool:
        with suppress(*_DRIVER_ERRORS):  # The handler may have closed the connection.
            return self._driver.in_transaction
        return False

    def _wait_for_statement(self) -> None:
        """Wait until the handler's statement, if one is running, has aborted.

        That statement has the connection's mutex, and needs the GIL to abort. With a recent
        SQLite, `execute` and even `in_transaction` would wait for that mutex with the GIL held,
        and the process would stop for good. `blobopen` lets go of the GIL first, and then finds
        no table.
        """
        # One that is about to begin does not have the mutex yet.
        self._no_statement.wait(_STATEMENT_WAIT_SECONDS)
        with suppress(*_DRIVER_ERRORS):
            self._driver.blobopen("", "", 0, readonly=True)
