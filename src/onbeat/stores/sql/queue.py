"""Pending runs: adding them, finding them by key, and looking along their queues."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import ClassVar, TypeVar

from msgspec.structs import replace
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    TableClause,
    TextClause,
    bindparam,
    case,
    false,
    func,
    literal,
    select,
    text,
    tuple_,
)
from sqlalchemy.exc import DBAPIError

from onbeat._core.errors import OnbeatError
from onbeat._core.operations import (
    CancelResult,
    InsertParams,
    QueueHead,
    QueueSize,
    RunPosition,
    When,
)
from onbeat._core.records import Run
from onbeat.stores.protocols import CANCELLED_BY_KEY, REPLACED
from onbeat.stores.sql.context import SqlContext, SqlNotifier, built_once
from onbeat.stores.sql.history_blocks import Block, HistoryBlocks, pack
from onbeat.stores.sql.sessions import CoreSession, OwnSession, SqlSession, callers_session
from onbeat.stores.sql.tables import PENDING, Query, blocks, history, runs, upgrade, using_index

T = TypeVar("T")

_BY_KEY = "onbeat_runs_by_key"
_END_OF_TIME = 2**62


class SqlQueue:
    """The part of the store for pending runs.

    A producer's operations take a `connection`, and then work in that caller's transaction. Such a
    connection may be in autocommit, so each of their steps must be safe on its own.
    """

    # Whether `_add` is one statement, which then needs no transaction around it.
    _adds_in_one_statement: ClassVar[bool] = False
    # Whether a read without a lock may show a pending run that has since been replaced.
    _reads_may_be_stale: ClassVar[bool] = False

    def __init__(self, context: SqlContext, notifier: SqlNotifier) -> None:
        self.built = context.built
        self._context = context
        self._notifier = notifier
        self.blocks = HistoryBlocks(context)

    # A producer's operations

    def enqueue(self, inserts: Sequence[InsertParams], wake: bool, connection: object) -> list[str]:
        def write(session: SqlSession) -> list[str]:
            run_ids: dict[str, str] = {}
            remaining = list(inserts)
            is_first_try = True
            while remaining:
                replacing = (params for params in remaining if not params.keep)
                for job, keys in _keys_by_job(replacing).items():
                    self._cancel(session, job, keys, REPLACED, only_visible=is_first_try)
                is_first_try = False
                self._add(session, remaining, wake)
                # Another producer may have got in first, whose run is then kept or replaced.
                run_ids |= self._resulting_ids(session, remaining)
                remaining = [params for params in remaining if params.run.id not in run_ids]
            return [run_ids[params.run.id] for params in inserts]

        has_keys = any(params.run.key is not None for params in inserts)
        return self.produce(write, connection, atomic=has_keys or not self._adds_in_one_statement)

    def pending_id(self, job: str, key: str, connection: object) -> str | None:
        return self.produce(
            lambda session: self._read_pending_id(session, job, key), connection, atomic=False
        )

    def cancel_by_key(self, job: str, key: str, connection: object) -> CancelResult:
        def write(session: SqlSession) -> CancelResult:
            states = self._states(session, job, key)
            while "pending" in states:
                if self._cancel(session, job, [key], CANCELLED_BY_KEY):
                    return CancelResult.CANCELLED
                states = self._states(session, job, key)
                # Try again only if a run has really come back to pending since the update.
                if "pending" in states and not self._lock_pending_id(session, job, key):
                    states = self._states(session, job, key) - {"pending"}
            return CancelResult.STARTED if "running" in states else CancelResult.NOT_FOUND

        return self.produce(write, connection)

    def reschedule(self, job: str, key: str, when: When, connection: object) -> bool:
        millis = literal(when.millis, BigInteger)
        due = self._context.clock_sql() + millis if when.is_delay else millis
        return self.produce(lambda session: self._move(session, job, key, due), connection)

    def produce(
        self, work: Callable[[SqlSession], T], connection: object, atomic: bool = True
    ) -> T:
        """Do `work` on the caller's connection, or on one of our own if that is None."""
        if connection is None:
            return self._context.call(lambda own: work(OwnSession(own)), atomic=atomic)
        database = self._context.database
        try:
            if not database.has_one_writer:
                self._context.ensure_migrated()
            with callers_session(connection, database.name, database.schema()) as session:
                self._prepare_callers(session)
                return work(session)
        except OnbeatError:
            raise
        except Exception as error:
            # Chained, because the caller may want to retry on a serialisation failure.
            cause = error.orig if isinstance(error, DBAPIError) else error
            raise database.url.failure(cause) from error

    def _prepare_callers(self, session: SqlSession) -> None:
        database = self._context.database
        database.check_is_here(session)
        if not database.has_one_writer:
            return
        if not self._context.is_migrated:
            # The caller may be that writer, and would wait for us as we wait for it.
            upgrade(database, session)
        # A transaction that reads before it writes fails instead of waiting for the write lock.
        session.execute(runs.delete().where(false()))

    def _add(self, session: SqlSession, inserts: list[InsertParams], wake: bool) -> None:
        """Insert each run, unless its key has a pending one."""
        ((now,),) = session.execute_cached(self._context.clock_query(), {}).rows
        records = []
        for params in inserts:
            due = params.when.resolve(int(now))
            records.append(replace(params.run, due=due, ready_at=due))
        self._add_records(session, records)
        if wake:
            self._notifier.announce(session, records)

    def _add_records(self, session: SqlSession, records: list[Run]) -> None:
        session.execute_many(self._add_statement(), list(map(self._context.row, records)))

    @built_once
    def _add_statement(self) -> TextClause:
        context = self._context
        return text(f"{context.batches.insert_values(runs)} {context.database.or_nothing('id')}")

    def _resulting_ids(self, session: SqlSession, inserts: list[InsertParams]) -> dict[str, str]:
        """Map the id of each run that was added to itself, and of each other to the run kept.

        A run that is left out has to be tried again.
        """
        live: set[str] = set()
        pending: dict[tuple[str, str | None], str] = {}
        for job, keys in _keys_by_job(inserts).items():
            query = select(runs.c["key"], runs.c.id, runs.c.state).where(*self.has_key(job, keys))
            for key, run_id, state in session.execute(query).rows:
                live.add(run_id)
                if state == "pending" and not self._reads_may_be_stale:
                    pending[job, key] = run_id
        run_ids = {}
        for params in inserts:
            run = params.run
            if run.key is None or run.id in live:
                run_ids[run.id] = run.id
            elif params.keep and (
                kept := pending.get((run.job, run.key))
                or self._lock_pending_id(session, run.job, run.key)
            ):
                run_ids[run.id] = kept
            elif self._is_finished(session, run.id):
                # The caller's connection is in autocommit, and the run is over already.
                run_ids[run.id] = run.id
        return run_ids

    def _is_finished(self, session: SqlSession, run_id: str) -> bool:
        has_row = session.execute(select(history.c.id).where(history.c.id == run_id)).rows
        return bool(has_row or self.blocks.run(session, run_id))

    def _read_pending_id(self, session: SqlSession, job: str, key: str) -> str | None:
        query = select(runs.c.id).where(*self.has_key(job, [key], "pending"))
        return next((run_id for (run_id,) in session.execute(query).rows), None)

    def _lock_pending_id(self, session: SqlSession, job: str, key: str) -> str | None:
        """Read the id with a lock, because in MySQL's usual isolation a plain read is stale."""
        query = select(runs.c.id).where(*self.has_key(job, [key], "pending")).with_for_update()
        return next((run_id for (run_id,) in session.execute(query).rows), None)

    def _states(self, session: SqlSession, job: str, key: str) -> set[str]:
        """The states of the key's runs, read without a lock that a node would have to wait for."""
        return {state for (state,) in session.execute(self._states_query(job, key)).rows}

    def _states_query(self, job: str, key: str) -> Query:
        return select(runs.c.state).where(*self.has_key(job, [key]))

    def _move(self, session: SqlSession, job: str, key: str, due: ColumnElement[int]) -> bool:
        """Set when the key's pending run is due, and say whether there was one."""
        update = using_index(runs.update(), runs, _BY_KEY)
        update = update.where(*self.has_key(job, [key], "pending"))
        if not session.execute(update.values(due=due, ready_at=due)).changed:
            return False
        self._notifier.notify(session, "runs")
        return True

    def _cancel(
        self,
        session: SqlSession,
        job: str,
        keys: list[str],
        reason: str,
        only_visible: bool = False,
    ) -> bool:
        """Cancel the pending runs of these keys, and say whether there were any.

        One update decides, so this is safe even on a connection in autocommit.
        """
        present = select(runs.c["key"], runs.c.state).where(*self.has_key(job, keys))
        rows = session.execute(present).rows
        # Left by a caller in autocommit that was cut off, and in the way in the unique index.
        if left_over := [key for key, state in rows if state == "cancelled"]:
            self._archive(session, job, left_over)
        if only_visible:
            # For an absent key MySQL locks the gap, and callers with neighbouring keys deadlock.
            keys = [key for key, state in rows if state == "pending"]
            if not keys:
                return False
        update = using_index(runs.update(), runs, _BY_KEY)
        update = update.where(*self.has_key(job, keys, "pending"))
        update = update.values(state="cancelled", reason=reason, finished=self._context.clock_sql())
        if not session.execute(update).changed:
            return False
        self._archive(session, job, keys)
        return True

    def _archive(self, session: SqlSession, job: str, keys: list[str]) -> None:
        """Move the cancelled runs of these keys to the history."""
        is_cancelled = self.has_key(job, keys, "cancelled")
        rows = using_index(select(runs), runs, _BY_KEY).where(*is_cancelled)
        rows = rows.suffix_with(self._context.database.or_nothing("onbeat_history.id"))
        session.execute(history.insert().from_select(runs.c.keys(), rows))
        self._delete_where(session, is_cancelled)

    def _delete_where(self, session: SqlSession, conditions: list[ColumnElement[bool]]) -> None:
        session.execute(runs.delete().where(*conditions))

    # Steps of the other parts' transactions

    def insert(self, connection: Connection, records: list[Run]) -> None:
        """Put pending runs in their queues, and finished ones in the history."""
        if pending := [run for run in records if run.state == "pending"]:
            self._insert_into(connection, runs, pending)
            self._notifier.notify(CoreSession(connection), "runs")
        packed, single = pack(run for run in records if run.state != "pending")
        self.insert_blocks(connection, packed)
        if single:
            self._insert_into(connection, history, single)

    def delete(self, session: SqlSession, table: TableClause, run_ids: Collection[str]) -> None:
        """Delete runs by id, from the live ones or from the history."""
        session.execute(table.delete().where(table.c.id.in_(run_ids)))

    def has_key(self, job: str, keys: list[str], *state: str) -> list[ColumnElement[bool]]:
        """The conditions for the job's live runs with these keys, and in any state given."""
        return [
            runs.c.namespace == self._context.namespace,
            runs.c.job == job,
            runs.c["key"].is_not(None),
            runs.c["key"].in_(keys),
            *map(self._is_in_state, state),
        ]

    def _is_in_state(self, state: str) -> ColumnElement[bool]:
        return runs.c.state == state

    def insert_blocks(self, connection: Connection, packed: list[Block]) -> None:
        """Add blocks to the history."""
        self._context.batches.insert(connection, blocks, map(self._context.row, packed))

    def _insert_into(self, connection: Connection, table: TableClause, records: list[Run]) -> None:
        self._context.batches.insert(connection, table, map(self._context.row, records))

    # Looking along the queues

    def waiting(self, queue: str, after: RunPosition | None, limit: int) -> list[Run]:
        in_queue = self.pending_runs().where(runs.c.lane == queue)
        page = in_queue.where(self._is_ready_after(after)) if after else in_queue
        later = in_queue.where(runs.c.ready_at > after[0]) if after else in_queue
        # The index orders no ties, so without an end some databases would sort the whole queue.
        times = later.with_only_columns(runs.c.ready_at).order_by(runs.c.ready_at)
        end = times.offset(limit).limit(1).correlate(None).scalar_subquery()
        page = page.where(runs.c.ready_at <= func.coalesce(end, _END_OF_TIME))
        return self._context.fetch(Run, page.order_by(runs.c.ready_at, runs.c.id).limit(limit))

    def sizes(self, cap: int) -> list[QueueSize]:
        front = self._ready_times_of_queue().limit(cap).subquery()
        counts = select(func.count(case((front.c.ready_at <= bindparam("now"), 1))), func.count())

        def read(connection: Connection) -> list[QueueSize]:
            now = self._context.now(connection)
            sizes = []
            queue = ""
            while row := connection.execute(self._next_queue(), {"queue": queue}).first():
                queue, first = row
                ready, pending = connection.execute(counts, {"queue": queue, "now": now}).one()
                # The queue may have been emptied between the two statements.
                if pending or not cap:
                    sizes.append(QueueSize(queue, first, ready, pending))
            return sizes

        return self._context.call(read)

    def all_heads(self, connection: Connection, now: int) -> list[QueueHead]:
        """Read the front of every queue that has pending runs."""
        execute = OwnSession(connection).execute_cached
        heads = []
        queue = ""
        while rows := execute(self._next_queue(), {"queue": queue}).rows:
            ((queue, first),) = rows
            heads.append(self._head(connection, queue, first, now))
        return heads

    def heads(self, connection: Connection, starts: Mapping[str, int], now: int) -> list[QueueHead]:
        """Read the front of each of these queues, from its time on."""
        return [
            self._head(connection, queue, first, now)
            for queue, since in sorted(starts.items())
            if (first := self._first_since(connection, queue, since)) is not None
        ]

    def _head(self, connection: Connection, queue: str, first: int, now: int) -> QueueHead:
        upcoming = first if first > now else self._first_since(connection, queue, now + 1)
        return QueueHead(queue, first, upcoming)

    def _first_since(self, connection: Connection, queue: str, since: int) -> int | None:
        values = {"queue": queue, "since": since}
        rows = OwnSession(connection).execute_cached(self._first_since_query(), values).rows
        return rows[0][1] if rows else None

    def pending_runs(self) -> Query:
        """A query for all pending runs, along the index of the queues."""
        return using_index(self._context.records(runs).where(PENDING), runs, "onbeat_runs_waiting")

    @built_once
    def _next_queue(self) -> Query:
        """The name and earliest `ready_at` of the queue after `:queue`.

        Stepping from queue to queue along the index costs the same whatever the backlog.
        """
        later = self._ready_times().where(runs.c.lane > bindparam("queue"))
        return later.order_by(runs.c.lane, runs.c.ready_at).limit(1)

    @built_once
    def _first_since_query(self) -> Query:
        return self._ready_times_of_queue().where(runs.c.ready_at >= bindparam("since")).limit(1)

    def _ready_times(self) -> Query:
        return self.pending_runs().with_only_columns(runs.c.lane, runs.c.ready_at)

    def _ready_times_of_queue(self) -> Query:
        in_queue = self._ready_times().where(runs.c.lane == bindparam("queue"))
        return in_queue.order_by(runs.c.ready_at)

    def _is_ready_after(self, position: RunPosition) -> ColumnElement[bool]:
        return (runs.c.ready_at >= position[0]) & (tuple_(runs.c.ready_at, runs.c.id) > position)


def _keys_by_job(inserts: Iterable[InsertParams]) -> dict[str, list[str]]:
    keys = defaultdict(list)
    for params in inserts:
        if params.run.key is not None:
            keys[params.run.job].append(params.run.key)
    return keys
