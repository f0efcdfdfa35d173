"""The parts of the store that MySQL and MariaDB do their own way.

Nodes poll, so the default notifier serves. There is no NOTIFY, and a counter's row would stay
locked until each caller commits.
"""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, TableClause, bindparam, select, text

from onbeat._core.limits import LimitEntry
from onbeat._core.operations import EntryKey, RunPosition
from onbeat._core.partitions import range_of_task
from onbeat.stores.sql.attempts import SqlAttempts
from onbeat.stores.sql.context import Batches, chunks
from onbeat.stores.sql.history import SqlHistory
from onbeat.stores.sql.limits import SqlLimits
from onbeat.stores.sql.partitions import SqlPartitions
from onbeat.stores.sql.queue import SqlQueue
from onbeat.stores.sql.sessions import OwnSession, SqlSession
from onbeat.stores.sql.store import SqlParts
from onbeat.stores.sql.tables import PENDING, Query, history, runs, using_index

# A plain DELETE scans a small table, and then waits for callers' uncommitted rows. It takes no
# FORCE INDEX, so MariaDB and MySQL each read their own comment, which keeps them to the index.
_DELETION = (
    "/*M! SET STATEMENT sql_safe_updates = 1 FOR */ "
    "DELETE /*+ INDEX({table} PRIMARY) */ FROM {table} WHERE id IN :ids"
)


class MysqlBatches(Batches):
    """Spells upserts and deletions as MySQL does."""

    appended_text = "CONCAT(old.text, new.text)"

    def delete_by_id(self, session: SqlSession, table: TableClause, ids: Collection[Any]) -> None:
        if ids:
            deletion = text(_DELETION.format(table=table.name))
            session.execute(deletion.bindparams(bindparam("ids", list(ids), expanding=True)))

    def _new_value(self, column: str) -> str:
        return f"VALUES({column})"

    def _or_update(self, table: TableClause) -> str:
        return "ON DUPLICATE KEY UPDATE"


class MysqlLimits(SqlLimits):
    """Looks at the present on a connection of our own, as `MysqlQueue` does."""

    _reads_may_be_stale = True

    def _committed(self, session: SqlSession, keys: Sequence[EntryKey]) -> list[LimitEntry]:
        seen = self._visible(session, keys)
        # Only the caller sees that it has itself freed a key.
        return list(set(seen) & set(self._present(keys))) if seen and _is_callers(session) else seen

    def _candidates(self, session: SqlSession, keys: Sequence[EntryKey]) -> list[LimitEntry]:
        # Only the caller sees a key that it has reserved itself.
        return self._visible(session, keys) + (self._present(keys) if _is_callers(session) else [])

    def _present(self, keys: Sequence[EntryKey]) -> list[LimitEntry]:
        return self._context.call(lambda own: self._visible(OwnSession(own), keys))

    def _void(self, entries: list[LimitEntry], now: int) -> list[LimitEntry]:
        # The loser of a race for a key locks its entry, which a run that fails meanwhile leaves.
        failed = select(history.c.id).where(history.c.state != "succeeded")
        ended: set[str] = set()
        for some in chunks(entry.text for entry in entries if entry.until > now):
            ended.update(self._context.fetch(str, failed.where(history.c.id.in_(some))))
        return [entry for entry in entries if entry.until <= now or entry.text in ended]


class MysqlPartitions(SqlPartitions):
    """Does without a partial index, so a listing of a task's partitions reads them all."""

    def pending_runs(self, job: str) -> Query:
        low, high = range_of_task(job)
        query = using_index(self._context.records(runs), runs, "onbeat_runs_waiting")
        return query.where(PENDING, runs.c.lane >= low, runs.c.lane < high)


class MysqlQueue(SqlQueue):
    """Allows for a caller's transaction in MySQL's usual isolation, REPEATABLE READ.

    There a plain read shows an old snapshot, and a write that finds no row locks a gap in the
    index. So a key is first looked up on a connection of our own, which sees the present.
    """

    _reads_may_be_stale = True

    def _read_pending_id(self, session: SqlSession, job: str, key: str) -> str | None:
        if not _is_callers(session):
            return super()._read_pending_id(session, job, key)
        if "pending" not in self._states(session, job, key):
            return None
        return self._lock_pending_id(session, job, key)

    def _states(self, session: SqlSession, job: str, key: str) -> set[str]:
        seen = super()._states(session, job, key)
        if not _is_callers(session):
            return seen
        query = self._states_query(job, key)
        present: set[str] = self._context.call(lambda own: set(own.scalars(query)))
        # Only the caller sees a run that it has enqueued itself.
        return (seen & {"pending"}) | present

    def _move(self, session: SqlSession, job: str, key: str, due: ColumnElement[int]) -> bool:
        if _is_callers(session) and "pending" not in self._states(session, job, key):
            return False
        if super()._move(session, job, key, due):
            return True
        # A caller's connection may not count a row that is moved to where it is.
        return bool(self._lock_pending_id(session, job, key))

    def _is_ready_after(self, position: RunPosition) -> ColumnElement[bool]:
        # MySQL takes no range of an index from a comparison of rows.
        ready_at, run_id = position
        return (runs.c.ready_at > ready_at) | ((runs.c.ready_at == ready_at) & (runs.c.id > run_id))


class MysqlAttempts(SqlAttempts):
    """Draws tokens outside the claim's transaction, or all claims would wait for one row."""

    def _next_token(self, connection: Connection) -> int:
        # The claim has locked its runs by now, so any later claim of one draws a later token.
        return self._context.call(super()._next_token)


class MysqlHistory(SqlHistory):
    """Compares column by column, as MySQL takes no range of an index from a comparison of rows."""

    def _is_below(
        self, table: TableClause, due: ColumnElement[int], run_id: ColumnElement[str]
    ) -> ColumnElement[bool]:
        return (table.c.due < due) | ((table.c.due == due) & (table.c.id < run_id))


def _is_callers(session: SqlSession) -> bool:
    return not isinstance(session, OwnSession)


MYSQL_PARTS = SqlParts(
    limits=MysqlLimits,
    partitions=MysqlPartitions,
    queue=MysqlQueue,
    attempts=MysqlAttempts,
    history=MysqlHistory,
)
