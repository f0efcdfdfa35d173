"""Tells a handler's transaction that was rolled back from one that may have been committed.

Each begins with a savepoint, which is gone once it has ended in either way. So an end counts as a
commit unless something shows that it was a rollback.
"""

import re
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any
from weakref import WeakSet

from sqlalchemy import Connection
from sqlalchemy.engine import ExceptionContext

SAVEPOINT = "onbeat_run"

# The handlers' connections whose transactions the server or onbeat is known to have rolled back.
rolled_back: WeakSet[Connection] = WeakSet()

# The name too, since a server may answer in another language.
_NO_SAVEPOINT = re.compile(f"savepoint|{SAVEPOINT}", re.IGNORECASE)
# A deadlock, a row that changed after the snapshot, a lock's timeout, and too many locks.
_ROLLBACKS_ON_MYSQL = (1213, 1020, 1205, 1206)
# An I/O error, and a full disk.
_ROLLBACKS_ON_SQLITE = (10, 13)
# It rolls back only under `ON CONFLICT ROLLBACK`, or from a trigger's `RAISE(ROLLBACK, ...)`.
_CONSTRAINT_ON_SQLITE = 19


def savepoint_is_gone(driver: Any) -> bool:
    """Roll back to the savepoint, and say whether the database answers that there is none."""
    try:
        with closing(driver.cursor()) as cursor:
            # Unlike RELEASE, PostgreSQL takes this after a statement has failed.
            cursor.execute(f"ROLLBACK TO SAVEPOINT {SAVEPOINT}")
    except Exception as error:  # The driver may be Django's choice.
        return bool(_NO_SAVEPOINT.search(str(error)))
    return False


def note_error(connection: Connection, error: BaseException | None) -> None:
    """Remember it if the database may answer this error by rolling back the whole transaction."""
    if any(_rolls_back(each, connection.dialect.name) for each in _with_causes(error)):
        rolled_back.add(connection)


def has_ended(connection: Connection) -> bool:
    """Whether the driver knows, without asking, that no transaction is open. Only SQLite's does."""
    if connection.dialect.name == "sqlite":
        with suppress(Exception):  # It may have been closed.
            return not connection.connection.in_transaction
    return False


def note_failed_statement(connection: Connection, error: BaseException) -> None:
    """As `note_error`, for a statement before which `has_ended` was asked."""
    note_error(connection, error)
    if _CONSTRAINT_ON_SQLITE in map(_sqlite_code, _with_causes(error)) and has_ended(connection):
        rolled_back.add(connection)


def note_handlers_error(context: ExceptionContext) -> None:
    """SQLAlchemy's `handle_error` listener, which also sees the errors that a handler catches."""
    if context.connection is not None:
        note_failed_statement(context.connection, context.original_exception)


def _rolls_back(error: BaseException, dialect: str) -> bool:
    if dialect == "mysql":
        # By name, since each driver has its own classes.
        is_drivers = any(kind.__name__ == "DatabaseError" for kind in type(error).__mro__)
        return is_drivers and bool(error.args) and error.args[0] in _ROLLBACKS_ON_MYSQL
    # PostgreSQL keeps the savepoint through any error.
    return _sqlite_code(error) in _ROLLBACKS_ON_SQLITE


def _sqlite_code(error: BaseException) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__context__ if error.__cause__ is None else error.__cause__
