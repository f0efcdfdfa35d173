"""Pending runs: adding them, finding them by key, and looking along their queues."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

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

from onbeat._core.batches import batch_of
from onbeat._core.errors import OnbeatError
from onbeat._core.operations import (
    CancelResult,
    InsertParams,
    QueueHead,
    QueueSize,
    RunPosition,
    When,
)
from onbeat._core.partitions import FIRST_PARTITIONED, job_of_partitions
from onbeat._core.records import KvEntry, Run
from onbeat.stores.inserts import frees_its_key, reservation, timed
from onbeat.stores.limited_claims import turns_after, turns_for
from onbeat.stores.protocols import CANCELLED_BY_KEY, REPLACED
from onbeat.stores.sql.context import SqlContext, SqlNotifier, built_once
from onbeat.stores.sql.history_blocks import Block, HistoryBlocks, pack
from onbeat.stores.sql.limits import SqlLimits
from onbeat.stores.sql.partitions import SqlPartitions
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

    def __init__(
        self,
        context: SqlContext,
        notifier: SqlNotifier,
        limits: SqlLimits,
        partitions: SqlPartitions,
    ) -> None:
        self.built = context.built
        self._context = context
        self._notifier = notifier
        self.limits = limits
        self.partitions = partitions
        self.blocks = HistoryBlocks(context)

    # A producer's operations

    def enqueue(self, inserts: Sequence[InsertParams], wake: bool, connection: object) -> list[str]:
        # A run must not be stored without its partition's turn, nor a unique key without its run.
        is_whole = any(
            params.unique_for is not None or params.run.queue >= FIRST_PARTITIONED
            for params in inserts
        )
        connection = self._unless_in_autocommit(connection) if is_whole else connection
        has_keys = any(params.run.key is not None for params in inserts)
        atomic = is_whole or has_keys or not self._adds_in_one_statement
        return self.produce(
            lambda session: self._enqueue(session, inserts, wake), connection, atomic=atomic
        )

    def enqueue_if(
        self,
        swap: Callable[[SqlSession], KvEntry | None],
        inserts: Sequence[InsertParams],
        connection: object,
    ) -> KvEntry | None:
        """`swap` checks the guard and writes the entries."""

        def write(session: SqlSession) -> KvEntry | None:
            # Out of the usual order of locks, but nobody locks a guard while holding runs.
            if not (found := swap(session)) and inserts:
                self._enqueue(session, inserts, wake=True)
            return found

        return self.produce(write, self._unless_in_autocommit(connection))

    def _enqueue(
        self, session: SqlSession, inserts: Sequence[InsertParams], wake: bool
    ) -> list[str]:
        if all(map(_is_plain, inserts)):
            run_ids = self._add_or_replace(session, list(inserts), wake)
        else:
            run_ids = self._add_by_the_clock(session, inserts, wake)
        return [run_ids[params.run.id] for params in inserts]

    def _unless_in_autocommit(self, connection: object) -> object:
        """The caller's connection if it is in a transaction, and else None for one of our own."""
        is_in_transaction = self._context.database.is_in_transaction
        return (
            connection
            if connection is None or self.produce(is_in_transaction, connection)
            else None
        )

    def live_ids(self, first: str, end: str, limit: int) -> list[str]:
        # Downwards, because nodes take the lowest first, and leave dead rows there.
        query = self._between(first, end, runs.c.id).order_by(runs.c.id.desc()).limit(limit)
        return self._context.fetch(str, query)

    def count_live(self, first: str, end: str) -> int:
        return self._context.fetch(int, self._between(first, end, func.count()))[0]

    def _between(self, first: str, end: str, column: ColumnElement[Any]) -> Query:
        # Ids are unique among all namespaces, and a condition on that would tempt other indexes.
        query = using_index(select(column).select_from(runs), runs, "PRIMARY")
        return query.where(runs.c.id >= first, runs.c.id < end)

    def pending_id(self, job: str, key: str, connection: object) -> str | None:
        return self.produce(
            lambda session: self._read_pending_id(session, job, key), connection, atomic=False
        )

    def cancel_by_key(self, job: str, key: str, connection: object) -> CancelResult:
        def write(session: SqlSession) -> CancelResult:
            states = self._states(session, job, key)
            # Left by a caller in autocommit that was cut off, and is now trying again.
            if "cancelled" in states:
                self._archive(session, job, [key])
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

    def _add_by_the_clock(
        self, session: SqlSession, inserts: Sequence[InsertParams], wake: bool
    ) -> dict[str, str]:
        """Do as `_add_or_replace`, for a batch with runs that are not plain."""
        now = self._now(session)
        unique = {each.run.id: each for each in inserts if each.unique_for is not None}
        wanted = [reservation(each, run_id, now) for run_id, each in unique.items()]
        run_ids = self.limits.reserve(session, wanted, now)
        new = [each for each in inserts if each.run.id not in run_ids]
        runs = self.partitions.placed(session, [timed(each, now) for each in new], now)
        exact = [
            replace(each, run=run) if each.max_delay is not None else _as_it_is(each, run)
            for each, run in zip(new, runs, strict=True)
        ]
        stored = self._add_or_replace(session, exact, wake, now)
        # The key's pending run was kept, and so the key stands for that.
        if kept := [each for each in unique.keys() & stored.keys() if stored[each] != each]:
            entries = [reservation(unique[each], stored[each], now) for each in kept]
            self.limits.change_reservations(session, entries)
        added = (run for run in runs if stored[run.id] == run.id)
        self.partitions.add_turns(session, turns_for(added, now))
        return run_ids | stored

    def _add_or_replace(
        self, session: SqlSession, inserts: list[InsertParams], wake: bool, now: int = 0
    ) -> dict[str, str]:
        """Map the id of each insert's run to that of the run which stands for it.

        Only debounced runs need `now`.
        """
        run_ids: dict[str, str] = {}
        is_first_try = True
        while inserts:
            for params in inserts:
                if params.max_delay is not None:
                    run_ids |= self._debounce(session, params, now, only_visible=is_first_try)
            inserts = [params for params in inserts if params.run.id not in run_ids]
            replacing = (each for each in inserts if not each.keep and each.max_delay is None)
            for job, keys in _keys_by_job(replacing).items():
                self._cancel(session, job, keys, REPLACED, only_visible=is_first_try)
            is_first_try = False
            if inserts:
                new = [e if e.max_delay is None else _as_it_is(e, e.run) for e in inserts]
                self._add(session, new, wake)
            # Another producer may have got in first, whose run is then kept or replaced.
            run_ids |= self._resulting_ids(session, inserts)
            inserts = [params for params in inserts if params.run.id not in run_ids]
        return run_ids

    def _debounce(
        self, session: SqlSession, insert: InsertParams, now: int, only_visible: bool
    ) -> dict[str, str]:
        """Put the run in the place of its key's pending run, and map the new id to the old."""
        job, key = insert.run.job, insert.run.key or ""
        query = using_index(self._context.records(runs), runs, _BY_KEY)
        query = query.where(*self.has_key(job, [key], "pending"))
        # As in `_cancel`, an absent key is not locked at first.
        if only_visible and "pending" not in self._states(session, job, key):
            return {}
        if not (rows := session.execute(query.with_for_update()).rows):
            return {}
        pending = Run(*rows[0])
        if batch_of(pending.id):
            self._cancel(session, job, [key], REPLACED)
            return {}
        run = timed(insert, now, pending)
        update = using_index(runs.update(), runs, "PRIMARY").where(runs.c.id == run.id)
        # On a connection in autocommit, it may have been claimed since.
        update = update.where(self._is_in_state("pending"))
        if not (session.execute(update.values(self._context.row(run))).changed or run == pending):
            return {}
        turns = turns_after([pending.queue], now) + turns_for([run], now)
        self.partitions.add_turns(session, turns)
        if run.ready_at < pending.ready_at or run.queue != pending.queue:
            self._notifier.notify(session, "runs")
        return {insert.run.id: run.id}

    def _now(self, session: SqlSession) -> int:
        return int(session.execute_cached(self._context.clock_query(), {}).rows[0][0])

    def _add(self, session: SqlSession, inserts: list[InsertParams], wake: bool) -> None:
        """Insert each run, unless its key has a pending one."""
        now = self._now(session)
        records = []
        for params in inserts:
            due = params.when.resolve(now)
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
        # First, because MySQL's later assignments see what the earlier ones have set.
        expires = runs.c.finished, runs.c.finished + due - runs.c.ready_at
        update = update.ordered_values(expires, (runs.c.due, due), (runs.c.ready_at, due))
        if not session.execute(update).changed:
            return False
        moved = select(runs.c.lane, runs.c.ready_at).where(*self.has_key(job, [key], "pending"))
        for queue, ready_at in session.execute(moved).rows:
            if queue >= FIRST_PARTITIONED:
                now, run = self._now(session), Run("", job, ready_at, queue, ready_at)
                self.partitions.add_turns(
                    session, turns_after([queue], now) + turns_for([run], now)
                )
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
        now = self._context.clock_sql()
        update = update.values(state="cancelled", reason=reason, started=None, finished=now)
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
        found = select(runs.c.id, runs.c.lane, runs.c["key"]).where(*is_cancelled)
        cancelled = [
            Run(run_id, job, 0, queue, 0, key=key)
            for run_id, queue, key in session.execute(found).rows
        ]
        self.limits.free_keys(session, cancelled)
        self.let_next_go(session, cancelled)
        self._context.batches.delete_by_id(session, runs, [run.id for run in cancelled])

    # Steps of the other parts' transactions

    def insert(self, connection: Connection, records: list[Run]) -> None:
        """Put pending runs in their queues, and finished ones in the history."""
        if pending := [run for run in records if run.state == "pending"]:
            self._insert_into(connection, runs, pending)
            if any(run.queue >= FIRST_PARTITIONED for run in pending):
                turns = turns_for(pending, self._context.now(connection))
                self.partitions.add_turns(OwnSession(connection), turns)
            self._notifier.notify(CoreSession(connection), "runs")
        if unsuccessful := [run for run in records if run.key and frees_its_key(run)]:
            self.limits.free_keys(OwnSession(connection), unsuccessful)
        packed, single = pack(run for run in records if run.state != "pending")
        self.insert_blocks(connection, packed)
        if single:
            self._insert_into(connection, history, single)

    def let_next_go(self, session: SqlSession, ended: list[Run]) -> None:
        """Give a turn to each ordered partition in which one of these pending runs has ended."""
        queues = [run.queue for run in ended if run.queue >= FIRST_PARTITIONED]
        if queues and (turns := turns_after(queues, self._now(session))):
            self.partitions.add_turns(session, turns)
            self._notifier.notify(session, "runs")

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

    def insert_into(self, connection: Connection, table: TableClause, records: list[Run]) -> None:
        """Add a row for each run, and do nothing that would follow from it."""
        if records:
            self._insert_into(connection, table, records)

    def _insert_into(self, connection: Connection, table: TableClause, records: list[Run]) -> None:
        self._context.batches.insert(connection, table, map(self._context.row, records))

    # Looking along the queues

    def waiting(self, queue: str, after: RunPosition | None, limit: int) -> list[Run]:
        if (job := job_of_partitions(queue)) is None:
            in_queue = self.pending_runs().where(runs.c.lane == queue)
        else:
            in_queue = self.partitions.pending_runs(job)
        page = in_queue.where(self._is_ready_after(after)) if after else in_queue
        later = in_queue.where(runs.c.ready_at > after[0]) if after else in_queue
        # The index orders no ties, so without an end some databases would sort the whole queue.
        times = later.with_only_columns(runs.c.ready_at).order_by(runs.c.ready_at)
        end = times.offset(limit).limit(1).correlate(None).scalar_subquery()
        page = page.where(runs.c.ready_at <= func.coalesce(end, _END_OF_TIME))
        return self._context.fetch(Run, page.order_by(runs.c.ready_at, runs.c.id).limit(limit))

    def sizes(self, cap: int) -> list[QueueSize]:
        return self._sizes_without_partitions(cap) + self.partitions.sizes(cap)

    def _sizes_without_partitions(self, cap: int) -> list[QueueSize]:
        front = self._ready_times_of_queue().limit(cap).subquery()
        counts = select(func.count(case((front.c.ready_at <= bindparam("now"), 1))), func.count())

        def read(connection: Connection) -> list[QueueSize]:
            now = self._context.now(connection)
            sizes = []
            queue = ""
            while row := connection.execute(self._next_queue(), {"queue": queue}).first():
                queue, first = row
                if queue >= FIRST_PARTITIONED:
                    break
                ready, pending = connection.execute(counts, {"queue": queue, "now": now}).one()
                # The queue may have been emptied between the two statements.
                if pending or not cap:
                    sizes.append(QueueSize(queue, first, ready, pending))
            return sizes

        return self._context.call(read)

    def all_heads(self, connection: Connection, now: int) -> list[QueueHead]:
        """Read the front of every queue that has pending runs, but of only one partition's."""
        execute = OwnSession(connection).execute_cached
        heads = []
        queue = ""
        while queue < FIRST_PARTITIONED and (
            rows := execute(self._next_queue(), {"queue": queue}).rows
        ):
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


def _is_plain(insert: InsertParams) -> bool:
    """Whether the statement that adds the run can work out its times, and it needs nothing else."""
    has_options = not (insert.expires is insert.max_delay is insert.unique_for is None)
    return not has_options and insert.run.queue < FIRST_PARTITIONED


def _as_it_is(insert: InsertParams, run: Run) -> InsertParams:
    """The insert of a run that has its times already."""
    return InsertParams(run, When(run.due, is_delay=False), insert.keep)


def _keys_by_job(inserts: Iterable[InsertParams]) -> dict[str, list[str]]:
    keys = defaultdict(list)
    for params in inserts:
        if params.run.key is not None:
            keys[params.run.job].append(params.run.key)
    return keys
