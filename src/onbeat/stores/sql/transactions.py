"""A handler's own transaction, which commits only together with its run's completion."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from sqlalchemy import Connection, event

from onbeat._core.errors import ConfigError, StoreError
from onbeat._core.operations import Effects
from onbeat._core.records import Run
from onbeat.stores.sql import rollbacks
from onbeat.stores.sql.database import Database
from onbeat.stores.sql.sessions import qualifying

_COMMITS = re.compile(r"\s*(COMMIT|END)\b", re.IGNORECASE)
# MySQL also commits, unasked, before these statements.
_COMMITS_ON_MYSQL = re.compile(
    r"\s*(COMMIT|BEGIN(?!\s+NOT\b)|START|ALTER|RENAME|TRUNCATE|LOCK|GRANT|REVOKE|OPTIMIZE|REPAIR"
    r"|ANALYZE\s+TABLE|(CREATE|DROP)(?!\s+(OR\s+REPLACE\s+)?TEMPORARY\b))\b",
    re.IGNORECASE,
)
# By name, because Django checks its own statements too, and has no `Database`.
_COMMITS_BY_DIALECT = {"mysql": _COMMITS_ON_MYSQL}
# Within a compound statement, BEGIN and END only mark its blocks.
_COMPOUND = re.compile(r"\bBEGIN\b", re.IGNORECASE)
_COMMITS_IN_A_COMPOUND = re.compile(r"\s*(COMMIT)\b", re.IGNORECASE)
# Comments, and whatever is in quotes.
_NOT_CODE = re.compile(
    r"""--[^\n]*|/\*.*?\*/|\b[Ee]'(?:[^'\\]|\\.|'')*+'|'[^']*'|"[^"]*"|(\$\w*\$).*?\1""", re.DOTALL
)
_NOT_CODE_ON_MYSQL = re.compile(
    r"""(?:--\s|#)[^\n]*|/\*.*?\*/|'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|`[^`]*`""", re.DOTALL
)
_NOT_CODE_BY_DIALECT = {"mysql": _NOT_CODE_ON_MYSQL}


def refuse_commit(statement: str, dialect: str) -> None:
    """Raise `ConfigError` if this statement of a handler would commit its transaction."""
    commits = _COMMITS_BY_DIALECT.get(dialect, _COMMITS)
    # A driver may take several statements in one text.
    for part in _NOT_CODE_BY_DIALECT.get(dialect, _NOT_CODE).sub(" ", statement).split(";"):
        if found := commits.match(part):
            raise ConfigError(
                f"{found[1].upper()} would commit without the run; leaving the block commits both"
            )
        if _COMPOUND.search(part):
            commits = _COMMITS_IN_A_COMPOUND


class HandlerTransaction:
    """The `Transaction` of an SQL store, which keeps a handler from ending it without the run.

    `complete_on` writes a completion on the connection, and returns the ids of stale runs.
    """

    def __init__(
        self,
        database: Database,
        connection: Connection,
        complete_on: Callable[[Connection, Sequence[Run], Mapping[str, Effects]], list[str]],
    ) -> None:
        self.connection = connection
        self._database = database
        self._schema = database.schema()
        self._complete_on = complete_on
        self._completing = False
        self._rolled_back = False
        # None for as long as the savepoint can tell.
        self._may_have_committed: bool | None = None
        event.listen(connection, "commit", self._refuse_commit)
        event.listen(connection, "rollback", self._record_rollback)
        event.listen(connection, "before_cursor_execute", self._check_statement)
        with database.guarding(connection):
            connection.exec_driver_sql(f"SAVEPOINT {rollbacks.SAVEPOINT}")

    def complete(self, run: Run, effects: Effects | None = None) -> bool:
        """Write the completion and commit, or roll back and return False if its token is stale."""
        self.require_open()
        self._completing = True
        try:
            return self._commit_with(run, {run.id: effects} if effects else {})
        except BaseException:
            # It may still have the idle limit, which the next handler must not inherit.
            self._discard()
            raise

    def _commit_with(self, run: Run, effects: Mapping[str, Effects]) -> bool:
        connection = self.connection
        database = self._database
        with (
            database.guarding(connection),
            database.limiting_idleness(connection),
            # Progress, a cancellation or a message may have been written while the handler ran.
            database.ignoring_snapshot(connection),
        ):
            # Fails if the handler has ended the transaction, or the server has, as on a deadlock.
            connection.exec_driver_sql(f"RELEASE SAVEPOINT {rollbacks.SAVEPOINT}")
            self._may_have_committed = False
            with qualifying(connection, self._schema):
                is_stale = self._complete_on(connection, [run], effects)
            if is_stale:
                connection.rollback()
                return False
            connection.commit()
        return True

    def may_have_committed(self) -> bool:
        """Give the transaction up, and say whether the handler may have committed it itself.

        The exception that is being handled may show that the server has rolled it back instead.
        """
        if self._may_have_committed is None:
            connection = self.connection
            self._may_have_committed = False
            if connection.closed or connection.invalidated:
                return False
            self._database.wait_for_turn_timer(connection)
            rollbacks.note_error(connection, sys.exception())
            # Without it, the handler has closed the raw connection, and nothing can tell.
            driver = connection.connection.dbapi_connection
            is_gone = driver is None
            if not is_gone:
                with suppress(StoreError), self._database.guarding(connection):
                    is_gone = rollbacks.savepoint_is_gone(driver)
            self._may_have_committed = is_gone and connection not in rollbacks.rolled_back
        return self._may_have_committed

    def require_open(self) -> None:
        """Raise `ConfigError` if the handler has ended the transaction itself."""
        if rollbacks.has_ended(self.connection):
            # Now, since the next statement's failure could pass for the cause.
            self.may_have_committed()
        if self._rolled_back:
            raise ConfigError(
                "the handler ended the run's transaction itself, so nothing was written; "
                "raise to roll back, or use connection.begin_nested()"
            )

    def _check_statement(
        self, _: Connection, cursor: object, statement: str, *rest: object
    ) -> None:
        if self._completing:
            return
        self.require_open()
        refuse_commit(statement, self._database.name)

    def _discard(self) -> None:
        """Close the connection for good, which rolls the transaction back."""
        # While there is a connection to ask.
        self.may_have_committed()
        connection = self.connection
        if connection.closed or connection.invalidated:
            return
        if self._database.has_one_writer and connection.connection.dbapi_connection:
            # SQLite delays closing, and keeps its lock, for as long as a result is half read.
            with suppress(self._database.driver_error):
                connection.connection.rollback()
        connection.invalidate()

    def _refuse_commit(self, connection: Connection) -> None:
        if not self._completing:
            self._rolled_back = True
            # SQLAlchemy would otherwise return it to the pool with the transaction still open.
            self._discard()
            raise ConfigError("do not commit here: leaving the block commits, with the run")

    def _record_rollback(self, _: Connection) -> None:
        # Before the rollback takes the savepoint.
        self.may_have_committed()
        self._rolled_back = True
