"""The SQL store's writes for producers, in their own transaction or in the caller's."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TypeVar

from sqlalchemy import BigInteger, ColumnElement, TextClause, literal, select, text
from sqlalchemy.exc import DBAPIError

from onbeat.model.errors import OnbeatError
from onbeat.model.operations import CancelResult, Submission, When
from onbeat.stores.protocols import REPLACED, WITHDRAWN
from onbeat.stores.sql import schema
from onbeat.stores.sql.sessions import CoreSession, Session, callers_session
from onbeat.stores.sql.store import SqlStore
from onbeat.stores.sql.tables import history, runs

T = TypeVar("T")


class SqlQueue(SqlStore):
    # Whether `_add` is one statement, which then needs no transaction around it.
    _adds_at_once = False

    def enqueue(
        self, submissions: Sequence[Submission], wake: bool, connection: object = None
    ) -> list[str]:
        def write(session: Session) -> list[str]:
            standing: dict[str, str] = {}
            waiting = list(submissions)
            while waiting:
                for job, keys in _keys_by_job(each for each in waiting if not each.keep).items():
                    self._cancel(session, job, keys, REPLACED)
                self._add(session, waiting, wake)
                # Another producer may have got in first, whose run is then kept or replaced.
                standing |= self._standing(session, waiting)
                waiting = [each for each in waiting if each.run.id not in standing]
            return [standing[each.run.id] for each in submissions]

        keyed = any(each.run.key is not None for each in submissions)
        return self._produce(write, connection, atomic=keyed or not self._adds_at_once)

    def withdraw(self, job: str, key: str, connection: object = None) -> CancelResult:
        def write(session: Session) -> CancelResult:
            while not self._cancel(session, job, [key], WITHDRAWN):
                live = session.execute(select(runs.c.id).where(*self._keyed(job, [key]))).rows
                # Else a run has come back to pending since the first statement.
                if not live or not self._pending_id(session, job, key):
                    return CancelResult.STARTED if live else CancelResult.NOT_FOUND
            return CancelResult.CANCELLED

        return self._produce(write, connection)

    def reschedule(self, job: str, key: str, when: When, connection: object = None) -> bool:
        millis = literal(when.millis, BigInteger)
        due = self._clock_sql() + millis if when.is_delay else millis
        pending = self._keyed(job, [key], "pending")

        def write(session: Session) -> bool:
            moved = session.execute(runs.update().where(*pending).values(due=due, ready_at=due))
            if moved.changed:
                self._signal(session, "runs")
                return True
            # A caller's MySQL connection may not count a row that is moved to where it is.
            return self._database.name == "mysql" and bool(self._pending_id(session, job, key))

        return self._produce(write, connection)

    def _produce(self, work: Callable[[Session], T], connection: object, atomic: bool = True) -> T:
        if connection is None:
            return self._call(lambda own: work(CoreSession(own)), atomic=atomic)
        try:
            session = callers_session(connection, self._database.name)
            self._database.check_is_here(session)
            if not self._migrated and self._database.has_one_writer:
                # The caller may be that writer, and would wait for us as we wait for it.
                schema.upgrade(self._database, session)
            elif not self._migrated:
                self.migrate()
            return work(session)
        except OnbeatError:
            raise
        except Exception as error:
            # The cause is the caller's own, and it may want to retry on a serialisation failure.
            cause = error.orig if isinstance(error, DBAPIError) else error
            raise self._database.url.failure(cause) from error

    def _add(self, session: Session, submissions: list[Submission], wake: bool) -> None:
        """Insert each run, unless its key has a pending one."""
        ((now,),) = session.execute(select(self._clock_sql())).rows
        rows = [
            self._row(each.run) | dict.fromkeys(("due", "ready_at"), each.when.resolve(int(now)))
            for each in submissions
        ]
        session.execute_many(self._insertion, rows)
        if wake:
            self._signal(session, "runs")

    @cached_property
    def _insertion(self) -> TextClause:
        names, quote = runs.c.keys(), self._database.engine.dialect.identifier_preparer.quote
        return text(
            f"INSERT INTO onbeat_runs ({', '.join(map(quote, names))}) "
            f"VALUES ({', '.join(f':{name}' for name in names)}) {self._database.or_nothing('id')}"
        )

    def _standing(self, session: Session, submissions: list[Submission]) -> dict[str, str]:
        """For each submission that is dealt with, the id of the run that stands for it."""
        live: set[str] = set()
        pending: dict[tuple[str, str | None], str] = {}
        for job, keys in _keys_by_job(submissions).items():
            found = select(runs.c["key"], runs.c.id, runs.c.state).where(*self._keyed(job, keys))
            for key, run_id, state in session.execute(found).rows:
                live.add(run_id)
                if state == "pending":
                    pending[job, key] = run_id
        standing = {}
        for each in submissions:
            run = each.run
            if run.key is None or run.id in live:
                standing[run.id] = run.id
            elif each.keep and (
                kept := pending.get((run.job, run.key))
                or self._pending_id(session, run.job, run.key)
            ):
                standing[run.id] = kept
            elif session.execute(select(history.c.id).where(history.c.id == run.id)).rows:
                # The caller's connection is in autocommit, and the run is over already.
                standing[run.id] = run.id
        return standing

    def _cancel(self, session: Session, job: str, keys: list[str], reason: str) -> bool:
        """The first statement decides, so this is safe even on a connection in autocommit."""
        ending = runs.update().where(*self._keyed(job, keys, "pending"))
        ending = ending.values(state="cancelled", reason=reason, finished=self._clock_sql())
        if not session.execute(ending).changed:
            return False
        ended = self._keyed(job, keys, "cancelled")
        session.execute(history.insert().from_select(runs.c.keys(), select(runs).where(*ended)))
        session.execute(runs.delete().where(*ended))
        return True

    def _keyed(self, job: str, keys: list[str], *state: str) -> list[ColumnElement[bool]]:
        return [
            runs.c.namespace == self._namespace,
            runs.c.job == job,
            runs.c["key"].is_not(None),
            runs.c["key"].in_(keys),
            *map(self._in_state, state),
        ]

    def _in_state(self, state: str) -> ColumnElement[bool]:
        return runs.c.state == state

    def _pending_id(self, session: Session, job: str, key: str) -> str | None:
        """A locking read, because in MySQL's usual isolation a plain one shows the past."""
        query = select(runs.c.id).where(*self._keyed(job, [key], "pending")).with_for_update()
        return next((run_id for (run_id,) in session.execute(query).rows), None)


def _keys_by_job(submissions: Iterable[Submission]) -> dict[str, list[str]]:
    keys = defaultdict(list)
    for each in submissions:
        if each.run.key is not None:
            keys[each.run.job].append(each.run.key)
    return keys
