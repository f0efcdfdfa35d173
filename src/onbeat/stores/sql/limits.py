"""The table of `LimitEntry`s: holds, recent starts and unique keys.

Each kind has its own rows, so that claims, outcomes and producers do not wait for each other.
"""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from sqlalchemy import Connection, Delete, TextClause, bindparam, literal_column, select, text

from onbeat._core.limits import HELD_TASKS, LimitEntry, unique_keys
from onbeat._core.operations import EntryKey
from onbeat._core.records import Run
from onbeat.stores.sql.context import SqlContext, built_once, chunks
from onbeat.stores.sql.sessions import OwnSession, SqlSession
from onbeat.stores.sql.tables import Query, using_index
from onbeat.stores.sql.tables import limit_entries as table

_LONGER = {"until": "CASE WHEN old.until < new.until THEN new.until ELSE old.until END"}


class SqlLimits:
    """The part of the store for `LimitEntry`s."""

    # Whether a read without a lock may miss what another producer has just committed.
    _reads_may_be_stale: ClassVar[bool] = False

    def __init__(self, context: SqlContext) -> None:
        self.built = context.built
        self._context = context

    # Claims and outcomes

    def read(self, connection: Connection, keys: Sequence[EntryKey], now: int) -> list[LimitEntry]:
        """Read those of these entries that exist and have not lapsed."""
        wanted = set(keys)
        buckets = sorted({bucket for bucket, _ in wanted})
        found = (
            LimitEntry(*row)
            for some in chunks(sorted({key for _, key in wanted}))
            for row in connection.execute(self._read_query(), {"buckets": buckets, "keys": some})
        )
        return [each for each in found if each.until > now and (each.bucket, each.key) in wanted]

    @built_once
    def _read_query(self) -> Query:
        is_among = self._context.batches.is_among
        query = using_index(self._context.records(table), table, "PRIMARY")
        return query.where(is_among(table.c.topic, "buckets"), is_among(table.c["key"], "keys"))

    def held_tasks(self, connection: Connection, now: int) -> set[str]:
        """Name the tasks of which nothing may start."""
        rows = OwnSession(connection).execute_cached(self._holds_query(), {}).rows
        return {task for task, until in rows if until > now}

    @built_once
    def _holds_query(self) -> Query:
        query = self._context.records(table).with_only_columns(table.c["key"], table.c.until)
        return using_index(query, table, "PRIMARY").where(table.c.topic == HELD_TASKS)

    def put(self, connection: Connection, entries: Iterable[LimitEntry]) -> None:
        """Write entries that no other transaction is writing."""
        changes = {"until": "new.until", "text": "new.text"}
        self._context.batches.upsert(connection, table, map(self._context.row, entries), changes)

    def extend_holds(self, connection: Connection, holds: Iterable[LimitEntry]) -> None:
        """Write each hold, unless the one that it would replace lasts longer."""
        in_order = sorted(holds, key=lambda hold: (_key_of(hold), hold.until))
        longest = {_key_of(hold): self._context.row(hold) for hold in in_order}
        self._context.batches.upsert(connection, table, longest.values(), _LONGER)

    # Unique keys

    def reserve(self, session: SqlSession, wanted: list[LimitEntry], now: int) -> dict[str, str]:
        """Write each entry whose key is free. Map the others' run ids to those that have the keys.

        A repeated key takes no lock, which the end of the key's run would find in its way.
        """
        taken: dict[str, str] = {}
        remaining = {_key_of(entry): entry for entry in sorted(wanted, key=_key_of)}
        found = self._committed(session, list(remaining)) if wanted else []
        while True:
            ours = {entry.text for entry in remaining.values()}
            void = self._void([entry for entry in found if entry.text not in ours], now)
            for entry in set(found).difference(void):
                run_id = remaining.pop(_key_of(entry)).text
                taken |= {} if entry.text == run_id else {run_id: entry.text}
            if not remaining:
                return taken
            self._delete(session, void)
            session.execute_many(
                self._add_statement(), [*map(self._context.row, remaining.values())]
            )
            found = self._visible(session, list(remaining), lock=self._reads_may_be_stale)

    def _void(self, entries: list[LimitEntry], now: int) -> list[LimitEntry]:
        """Those of these entries that no longer reserve their keys."""
        return [entry for entry in entries if entry.until <= now]

    def change_reservations(self, session: SqlSession, entries: list[LimitEntry]) -> None:
        """Have keys that this transaction has reserved stand for other runs."""
        for entry in entries:
            update = table.update().where(table.c.namespace == self._context.namespace)
            update = update.where(table.c.topic == entry.bucket, table.c["key"] == entry.key)
            session.execute(update.values(text=entry.text))

    def free_keys(self, session: SqlSession, runs: Sequence[Run]) -> None:
        """Delete the entries by which unique keys stand for these runs."""
        keys = [(unique_keys(run.job), run.key or "") for run in runs]
        run_ids = {run.id for run in runs}
        if found := [each for each in self._candidates(session, keys) if each.text in run_ids]:
            # A producer that has locked one is taking the key over, and may be slow to commit.
            locked = self._visible(session, list(map(_key_of, found)), lock=True, skip_locked=True)
            self._delete(session, [each for each in locked if each.text in run_ids])

    def _committed(self, session: SqlSession, keys: Sequence[EntryKey]) -> list[LimitEntry]:
        """Read these entries as they are now, without a lock."""
        return self._visible(session, keys)

    def _candidates(self, session: SqlSession, keys: Sequence[EntryKey]) -> list[LimitEntry]:
        """The same, with those that the session itself has written."""
        return self._visible(session, keys)

    def _visible(
        self,
        session: SqlSession,
        keys: Sequence[EntryKey],
        lock: bool = False,
        skip_locked: bool = False,
    ) -> list[LimitEntry]:
        found = []
        for bucket in sorted({bucket for bucket, _ in keys}):
            in_bucket = using_index(self._context.records(table), table, "PRIMARY")
            in_bucket = in_bucket.where(table.c.topic == bucket)
            for some in chunks(key for its_bucket, key in keys if its_bucket == bucket):
                query = in_bucket.where(table.c["key"].in_(some))
                query = query.with_for_update(skip_locked=skip_locked) if lock else query
                found += [LimitEntry(*row) for row in session.execute(query).rows]
        return found

    @built_once
    def _add_statement(self) -> TextClause:
        context = self._context
        return text(
            f"{context.batches.insert_values(table)} {context.database.or_nothing('topic')}"
        )

    # Deleting

    def prune(self, limit: int) -> int:
        def delete(connection: Connection) -> int:
            rows = connection.execute(lapsed.with_for_update(skip_locked=True))
            entries = [LimitEntry(*row) for row in rows]
            self._delete(OwnSession(connection), entries)
            return len(entries)

        # The literal repeats the condition of a partial index, which keeps other queries off it.
        lapsed = using_index(self._context.records(table), table, "onbeat_limits_by_end").where(
            table.c.until >= literal_column("0"), table.c.until <= self._context.clock_sql()
        )
        lapsed = lapsed.order_by(table.c.until).limit(limit)
        # Most stores have none, and need not take the write lock to see that.
        if not self._context.call(lambda own: own.scalar(select(lapsed.limit(1).exists()))):
            return 0
        return self._context.call(delete, atomic=True)

    def _delete(self, session: SqlSession, entries: list[LimitEntry]) -> None:
        """Delete each that is still as it was read.

        One by one, as for a list MySQL may scan the table, and wait for callers' uncommitted rows.
        """
        if entries:
            session.execute_many(self._delete_statement(), list(map(self._context.row, entries)))

    @built_once
    def _delete_statement(self) -> Delete:
        return table.delete().where(*(column == bindparam(column.name) for column in table.c))


def _key_of(entry: LimitEntry) -> EntryKey:
    return entry.bucket, entry.key
