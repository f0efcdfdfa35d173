"""The SQL store's ways out of `running` and out of the history, as ordinary transactions."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace
from sqlalchemy import Connection, TableClause, func, select

from onbeat.model.operations import Want
from onbeat.model.records import Run
from onbeat.stores.protocols import SUPERSEDED, Transaction
from onbeat.stores.sql.queue import SqlQueue
from onbeat.stores.sql.reader import along
from onbeat.stores.sql.sessions import CoreSession, Session
from onbeat.stores.sql.tables import history, jobs, runs
from onbeat.stores.sql.transactions import HandlerTransaction


class SqlSettling(SqlQueue):
    """A subclass adds `take_due`, `fire`, `claim`, `trim_history` and the wake-ups."""

    def settle(self, settled: Sequence[Run], /) -> list[str]:
        return self._call(lambda connection: self._settle(connection, settled), atomic=True)

    @contextmanager
    def transaction(self, limit: float) -> Iterator[Transaction]:
        if not self._migrated:
            self.migrate()
        with self._database.handler_connection(limit) as connection:
            yield HandlerTransaction(self._database, connection, self._settle)

    def revive(self, revived: Sequence[Run], /) -> list[str]:
        def write(connection: Connection) -> list[str]:
            taken, accepted = self._pending_keys(connection, revived), []
            for run in self._lock_matching(connection, history, revived):
                if run.key is None or (run.job, run.key) not in taken:
                    taken.add((run.job, run.key))
                    accepted.append(run)
            ids = [run.id for run in accepted]
            self._delete(CoreSession(connection), history, ids)
            self._insert(connection, accepted)
            return ids

        return self._call(write, atomic=True)

    def delete_history(self, run_ids: Sequence[str]) -> int:
        deletion = history.delete().where(
            history.c.id.in_(run_ids), history.c.namespace == self._namespace
        )
        return self._call(lambda connection: connection.execute(deletion).rowcount)

    def _settle(self, connection: Connection, settled: Sequence[Run]) -> list[str]:
        accepted = self._lock_matching(connection, runs, settled)
        ids = {run.id for run in accepted}
        self._delete(CoreSession(connection), runs, ids)
        # A key that becomes pending after this read fails the insert, and the call is made again.
        if taken := self._pending_keys(connection, accepted):
            now = self._now(connection)
            accepted = [
                replace(run, state="cancelled", reason=SUPERSEDED, finished=now)
                if run.state == "pending" and (run.job, run.key) in taken
                else run
                for run in accepted
            ]
        self._insert(connection, accepted)
        return [run.id for run in settled if run.id not in ids]

    def _delete(self, session: Session, table: TableClause, ids: Collection[str]) -> None:
        session.execute(table.delete().where(table.c.id.in_(ids)))

    def _lock_matching(
        self, connection: Connection, table: TableClause, given: Sequence[Run]
    ) -> list[Run]:
        """Those that the table has under the same token, and not as pending."""
        rows = connection.execute(
            along(select(table.c.id, table.c.token, table.c.state), table, "PRIMARY")
            .where(table.c.id.in_([run.id for run in given]))
            .order_by(table.c.id)
            .with_for_update()
        )
        tokens = {run_id: token for run_id, token, state in rows if state != "pending"}
        return [run for run in given if tokens.get(run.id) == run.token]

    def _pending_keys(
        self, connection: Connection, given: Sequence[Run]
    ) -> set[tuple[str, str | None]]:
        keyed = [(run.job, run.key) for run in given if run.key and run.state == "pending"]
        return {
            (job, key)
            for job in {job for job, _ in keyed}
            for key in connection.scalars(
                select(runs.c["key"]).where(
                    *self._keyed(job, [key for of, key in keyed if of == job], "pending")
                )
            )
        }

    def _insert(self, connection: Connection, records: list[Run]) -> None:
        if pending := [self._row(run) for run in records if run.state == "pending"]:
            connection.execute(runs.insert(), pending)
            self._signal(CoreSession(connection), "runs")
        if final := [self._row(run) for run in records if run.state != "pending"]:
            connection.execute(history.insert(), final)

    def _within_limits(self, connection: Connection, wants: Sequence[Want]) -> list[Want]:
        """Cut wants to the room that their jobs have, which stays so until the commit."""
        limited = [want.job for want in wants if want.most_running is not None]
        if not limited:
            return list(wants)
        connection.execute(
            select(jobs.c.name)
            .where(jobs.c.namespace == self._namespace, jobs.c.name.in_(limited))
            .order_by(jobs.c.name)
            .with_for_update()
        )
        # A statement of its own, so that it sees the claims that it has just waited for.
        rows = connection.execute(
            select(runs.c.job, func.count())
            .where(runs.c.namespace == self._namespace, runs.c.node.is_not(None))
            .group_by(runs.c.job)
        )
        running: dict[str | None, int] = {job: count for job, count in rows}  # noqa: C416
        return [
            want
            if want.most_running is None
            else replace(
                want, limit=max(min(want.limit, want.most_running - running.get(want.job, 0)), 0)
            )
            for want in wants
        ]
