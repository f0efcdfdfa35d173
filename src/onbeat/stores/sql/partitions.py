"""Partitions: their turns, the fronts of their queues, and the positions of ordered runs.

Turns are only ever added and deleted. If a partition had one row, an application's open transaction
that has enqueued for it would hold up its claims, and other producers. So a partition may have many
turns, of which the earliest counts, and claims delete the rest as they meet them.

A turn commits with its run. So a claim that reads the turns first, and the runs after, has seen the
run of each turn that it deletes.

After a million single enqueues that no node has claimed from, deleting the spare turns takes a few
seconds.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from operator import attrgetter

from sqlalchemy import (
    Connection,
    TextClause,
    bindparam,
    case,
    func,
    literal_column,
    select,
    text,
)

from onbeat._core.operations import ClaimRequest, QueueHead, QueueSize, WaitingRun
from onbeat._core.partitions import (
    FIRST_PARTITIONED,
    LAST,
    NameRange,
    all_partitions,
    job_of_partitions,
    partition_queue,
    range_of_ordered,
    range_of_task,
)
from onbeat._core.records import Run
from onbeat.stores.inserts import placed_after
from onbeat.stores.limited_claims import PartitionTurn
from onbeat.stores.sql.context import SqlContext, built_once, chunks
from onbeat.stores.sql.sessions import OwnSession, SqlSession
from onbeat.stores.sql.tables import PENDING, Query, runs, turns, using_index

# How many surplus turns one statement reads, to delete them.
_MOST_SURPLUS = 5000
_RANGES_AT_ONCE = 32
_FRONT = """(
    SELECT {0}, id, job, lane, ready_at, `key` FROM onbeat_runs FORCE INDEX (onbeat_runs_waiting)
    WHERE namespace = :namespace AND state = 'pending' AND lane >= :low{0} AND lane < :high{0}
    ORDER BY lane, ready_at LIMIT :count
)"""
_ADD_TURN = text(
    "INSERT INTO onbeat_turns (namespace, lane, `key`, ready_at) "
    "VALUES (:namespace, :queue, :partition, :at)"
)
_PLACE = attrgetter("queue", "ready_at", "id")


class SqlPartitions:
    """The part of the store for partitions."""

    def __init__(self, context: SqlContext) -> None:
        self.built = context.built
        self._context = context

    # Turns

    def add_turns(self, session: SqlSession, new: Sequence[PartitionTurn]) -> None:
        if new:
            rows = [{"namespace": self._context.namespace, **turn._asdict()} for turn in new]
            session.execute_many(_ADD_TURN, rows)

    def delete_turns(self, connection: Connection, ids: Collection[int]) -> None:
        for some in chunks(ids):
            self._context.batches.delete_by_id(OwnSession(connection), turns, some)

    def first_in_line(
        self,
        connection: Connection,
        request: ClaimRequest,
        count: int,
        now: int,
        passed_over: Collection[str],
    ) -> dict[str, set[int]] | None:
        """Do `LimitedRecords.first_in_line`, and give the ids of each partition's turns."""
        values = {"queue": request.queue, "since": request.since, "now": now}
        execute, small = OwnSession(connection).execute_cached, count + len(passed_over)
        for size in (small, small + _MOST_SURPLUS):
            page = execute(self._line_query(), values | {"limit": size}).rows
            earliest: dict[str, int] = {}
            for turn, partition in page:
                earliest.setdefault(partition, turn)
            if size > small:
                self.delete_turns(connection, [t for t, each in page if t != earliest[each]])
            first = [each for each in earliest if each not in passed_over][:count]
            # Otherwise repeats have filled the page, and may hide partitions that are next in line.
            if len(first) == count or len(page) < size:
                ids = {each: {earliest[each]} for each in first}
                self._add_other_turns(connection, request.queue, ids)
                return ids
        return None

    def _add_other_turns(
        self, connection: Connection, queue: str, ids: dict[str, set[int]]
    ) -> None:
        for some in chunks(ids):
            values = {"queue": queue, "partitions": some, "limit": len(some) + _MOST_SURPLUS}
            for turn, partition in connection.execute(self._turns_of_query(), values):
                ids[partition].add(turn)

    def parents(self, connection: Connection) -> list[str]:
        """Name the queues that have turns."""
        execute, found = OwnSession(connection).execute_cached, [""]
        while rows := execute(self._next_parent_query(), {"queue": found[-1]}).rows:
            found.append(rows[0][0])
        return found[1:]

    def heads(self, connection: Connection, starts: Mapping[str, int], now: int) -> list[QueueHead]:
        """Read the first turn of each of these queues, from its time on."""
        execute, heads = OwnSession(connection).execute_cached, []
        for queue, since in starts.items():
            values = {"queue": queue, "since": since, "later": max(now + 1, since)}
            ((first, upcoming),) = execute(self._head_query(), values).rows
            if first is not None:
                heads.append(QueueHead(queue, first, upcoming))
        return heads

    def _in_line(self) -> Query:
        # The literal repeats the condition of a partial index, which keeps other queries off it.
        return using_index(select(turns.c.ready_at), turns, "onbeat_turns_in_line").where(
            turns.c.namespace == self._context.namespace, turns.c.lane != literal_column("''")
        )

    @built_once
    def _line_query(self) -> Query:
        query = self._in_line().with_only_columns(turns.c.id, turns.c["key"])
        query = query.where(turns.c.lane == bindparam("queue"))
        query = query.where(turns.c.ready_at.between(bindparam("since"), bindparam("now")))
        return query.order_by(turns.c.ready_at, turns.c.id).limit(bindparam("limit"))

    @built_once
    def _turns_of_query(self) -> Query:
        query = select(turns.c.id, turns.c["key"]).where(
            self._context.batches.is_among(turns.c["key"], "partitions"),
            turns.c.lane == bindparam("queue"),
            turns.c.namespace == self._context.namespace,
        )
        return using_index(query, turns, "onbeat_turns_by_partition").limit(bindparam("limit"))

    @built_once
    def _next_parent_query(self) -> Query:
        query = self._in_line().with_only_columns(turns.c.lane)
        return query.where(turns.c.lane > bindparam("queue")).order_by(turns.c.lane).limit(1)

    @built_once
    def _head_query(self) -> Query:
        in_queue = self._in_line().where(turns.c.lane == bindparam("queue"))
        firsts = (
            in_queue.where(turns.c.ready_at >= bindparam(start)).order_by(turns.c.ready_at).limit(1)
            for start in ("since", "later")
        )
        return select(*(first.scalar_subquery() for first in firsts))

    # Runs

    def fronts(
        self, connection: Connection, ranges: Sequence[NameRange], count: int
    ) -> list[list[WaitingRun]]:
        found = self._read_fronts(connection, ranges, count) if ranges else []
        return [sorted(front, key=_PLACE) for front in found]

    def _read_fronts(
        self, connection: Connection, ranges: Sequence[NameRange], count: int
    ) -> list[list[WaitingRun]]:
        """The same, with each front in any order. This is in MySQL's words."""
        fronts: list[list[WaitingRun]] = []
        for some in chunks(ranges, _RANGES_AT_ONCE):
            values: dict[str, object] = {"namespace": self._context.namespace, "count": count}
            for number, (low, high) in enumerate(some):
                values |= {f"low{number}": low, f"high{number}": high}
            found: list[list[WaitingRun]] = [[] for _ in some]
            for number, *run in connection.execute(_fronts_query(len(some)), values):
                found[number].append(WaitingRun._make(run))
            fronts += found
        return fronts

    def placed(self, session: SqlSession, records: Iterable[Run], now: int) -> list[Run]:
        """The runs, each with its position if it asks for the last."""
        placed: list[Run] = []
        last_queues: dict[NameRange, str] = {}
        for run in records:
            queue = partition_queue(run.queue)
            if not queue or queue.position != LAST:
                placed.append(run)
                continue
            low, high = names = range_of_ordered(queue.job, queue.partition, begun=False)
            if names not in last_queues:
                rows = session.execute_cached(self._last_query(), {"low": low, "high": high}).rows
                last_queues[names] = rows[0][0] if rows else ""
            placed.append(placed_after(run, last_queues[names], now))
            last_queues[names] = placed[-1].queue
        return placed

    def _queues(self) -> Query:
        query = select(runs.c.lane).where(runs.c.namespace == self._context.namespace, PENDING)
        return using_index(query, runs, "onbeat_runs_waiting")

    @built_once
    def _last_query(self) -> Query:
        query = self._queues().where(runs.c.lane >= bindparam("low", ""))
        query = query.where(runs.c.lane < bindparam("high", ""))
        return query.order_by(runs.c.lane.desc()).limit(1)

    def pending_runs(self, job: str) -> Query:
        """A query for the pending runs of all a task's partitions."""
        is_partitioned = runs.c.lane >= literal_column(f"'{FIRST_PARTITIONED}'")
        query = self._context.records(runs).where(is_partitioned, runs.c.node.is_(None))
        return query.where(runs.c.job == job)

    def sizes(self, cap: int) -> list[QueueSize]:
        def read(connection: Connection) -> list[QueueSize]:
            sizes, start = [], FIRST_PARTITIONED
            while job := job_of_partitions(connection.scalar(following, {"start": start}) or ""):
                times = self.pending_runs(job).with_only_columns(runs.c.ready_at)
                front = times.order_by(runs.c.ready_at).limit(max(cap, 1)).subquery().c.ready_at
                is_ready = case((front <= self._context.clock_sql(), 1))
                counts = select(func.min(front), func.count(is_ready), func.count(front))
                first, ready, pending = connection.execute(counts).one()
                # The runs may have been claimed between the two statements.
                if pending:
                    sizes.append(
                        QueueSize(all_partitions(job), first, min(ready, cap), min(pending, cap))
                    )
                _, start = range_of_task(job)
            return sizes

        following = self._queues().where(runs.c.lane >= bindparam("start"))
        following = following.order_by(runs.c.lane).limit(1)
        return self._context.call(read)


@cache
def _fronts_query(ranges: int) -> TextClause:
    return text(" UNION ALL ".join(map(_FRONT.format, range(ranges))))
