"""A handler's own transaction, which commits only together with its run."""

from collections.abc import Callable, Sequence

from sqlalchemy import Connection, event

from onbeat.model.errors import ConfigError
from onbeat.model.records import Run
from onbeat.stores.sql.database import Database


class HandlerTransaction:
    def __init__(
        self,
        database: Database,
        connection: Connection,
        settle: Callable[[Connection, Sequence[Run]], list[str]],
    ) -> None:
        self.connection = connection
        self._database = database
        self._settle = settle
        self._completing = self._rolled_back = False
        event.listen(connection, "commit", self._refuse_commit)
        event.listen(connection, "rollback", self._note_rollback)
        with database.guarding(connection):
            connection.exec_driver_sql("SAVEPOINT onbeat_run")

    def complete(self, run: Run) -> bool:
        connection = self.connection
        if self._rolled_back:
            raise ConfigError(
                "the handler ended the run's transaction itself, so nothing was written; "
                "raise to roll back, or use connection.begin_nested()"
            )
        with self._database.guarding(connection), self._database.idle_limited(connection):
            # Fails if the server has ended the transaction meanwhile, as MySQL does on a deadlock.
            connection.exec_driver_sql("RELEASE SAVEPOINT onbeat_run")
            if self._settle(connection, [run]):
                connection.rollback()
                return False
            self._completing = True
            connection.commit()
        return True

    def _refuse_commit(self, connection: Connection) -> None:
        if not self._completing:
            self._rolled_back = True
            # SQLAlchemy would otherwise return it to the pool with the transaction still open.
            connection.invalidate()
            raise ConfigError("do not commit here: leaving the block commits, with the run")

    def _note_rollback(self, _: Connection) -> None:
        self._rolled_back = True
