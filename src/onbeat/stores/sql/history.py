"""Listing and counting runs, live or finished, and deleting finished ones.

Each listing follows an index, so that most cost the same however large the tables are. A finished
run has a row of the history, or is in one of the `history_blocks`, so each answer merges the two.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Executable,
    TableClause,
    bindparam,
    false,
    func,
    literal_column,
    select,
    tuple_,
    union_all,
)

from onbeat._core.operations import FinishedRun, HistoryGroup, RunPosition
from onbeat._core.records import FINISHED_STATES, LIVE_STATES, Run, RunState
from onbeat.stores.protocols import merge_run_pages
from onbeat.stores.sql.context import SqlContext, built_once
from onbeat.stores.sql.history_blocks import oldest
from onbeat.stores.sql.queue import SqlQueue
from onbeat.stores.sql.sessions import OwnSession
from onbeat.stores.sql.tables import Query, history, live_shards, runs, using_index

# So many live runs are sorted in about the time that it takes to ask for one job's page.
_STRIDE = 1000
_LARGE_COLUMNS = ("payload", "result", "error", "output")
# A literal, because a partial index is used only when the statement repeats its condition.
_ZERO: ColumnElement[int] = literal_column("0")


class SqlHistory:
    """The part of the store that lists runs and prunes the history."""

    def __init__(self, context: SqlContext, queue: SqlQueue) -> None:
        self.built = context.built
        self._context = context
        self._namespace = context.namespace
        self._queue = queue
        self._blocks = queue.blocks

    # Live and finished runs

    def run(self, run_id: str) -> Run | None:
        def read(connection: Connection) -> Run | None:
            def row_of(table: TableClause) -> Run | None:
                row = connection.execute(self._with_id(table), {"id": run_id}).first()
                return Run(*row) if row else None

            # The live runs again at the end, for a run that is retried between the reads.
            return (
                row_of(runs)
                or self._blocks.run(OwnSession(connection), run_id)
                or row_of(history)
                or row_of(runs)
            )

        return self._context.call(read)

    def runs(
        self, job: str | None, state: RunState | None, before: RunPosition | None, limit: int
    ) -> list[Run]:
        due, run_id = before or (None, None)
        values = {"job": job, "due": due, "id": run_id, "limit": limit}
        listing = self._listing(job is not None, state, before is not None)

        def read(connection: Connection) -> list[Run]:
            # Live runs first, so that one which finishes meanwhile is not missed.
            found: list[Run] = []
            if job is None and state is None:
                # Before the pending ones too, for a run that returns to its queue meanwhile.
                running = self._page(self._live_runs(False, "running"), runs, before is not None)
                found = _read(connection, running, values)
            if job is None and state in (None, "pending"):
                for page in self._pending_pages_of_all_jobs(connection, values):
                    found = merge_run_pages([*found, *page], limit)
            if listing is not None:
                found += _read(connection, listing, values)
            if state in (None, "succeeded"):
                found += self._blocks.page(connection, job, before, limit)
            return found

        return merge_run_pages(self._context.call(read), limit)

    def count(self, job: str | None, state: RunState, cap: int) -> int:
        if job is None and state == "pending":
            matching = self._queue.pending_runs().order_by(runs.c.lane, runs.c.ready_at)
        elif state == "running":
            matching = self._live_runs(job is not None, state)
        elif state == "pending":
            matching = self._live_runs(True, state).order_by(runs.c.due)
        else:
            matching = self._finished_runs(job is not None, state).order_by(history.c.due)
        ones: Query = matching.with_only_columns(
            literal_column("1").label("one"), maintain_column_froms=True
        )
        query = select(func.count()).select_from(ones.limit(cap).subquery())

        def read(connection: Connection) -> int:
            in_blocks = self._blocks.count(connection, job, cap) if state == "succeeded" else 0
            return min(in_blocks + (connection.scalar(query, {"job": job}) or 0), cap)

        return self._context.call(read)

    def busy_shards(self, job: str, shards: Sequence[int]) -> set[int]:
        live = select(live_shards(self._namespace, job).c.shard)
        return self._context.call(lambda connection: set(connection.scalars(live)) & set(shards))

    @built_once
    def _with_id(self, table: TableClause) -> Query:
        return self._context.records(table).where(table.c.id == bindparam("id"))

    @built_once
    def _listing(self, of_job: bool, state: RunState | None, bounded: bool) -> Executable | None:
        """One statement, and so one moment, for all rows but the pending runs of all jobs.

        None if that leaves nothing.
        """
        # One page for each state, because that is the order of the indexes.
        pages = [
            self._page(self._live_runs(of_job, live), runs, bounded)
            for live in LIVE_STATES
            if state in (None, live) and (of_job or live == "running")
        ]
        pages += [
            self._page(self._finished_runs(of_job, final), history, bounded)
            for final in FINISHED_STATES
            if state in (None, final)
        ]
        pages = [self._for_union(page) for page in pages]
        return union_all(*pages) if len(pages) > 1 else next(iter(pages), None)

    def _pending_pages_of_all_jobs(
        self, connection: Connection, values: dict[str, Any]
    ) -> Iterator[list[Run]]:
        """Read pages that between them hold the highest pending runs.

        No index orders them across jobs, since every enqueue would pay for it. So this skips
        `_STRIDE` runs at a time along the index by job. It sorts the runs of the jobs that it
        skips, and takes a page from the index for the job that it reaches, which may have many.
        """
        next_job, of_skipped, of_reached, of_rest = self._strides(values["id"] is not None)
        values = values | {"past": ""}
        while (job := connection.scalar(next_job, values)) is not None:
            for page in (of_skipped, of_reached):
                yield _read(connection, page, values | {"job": job})
            values["past"] = job
        yield _read(connection, of_rest, values)

    @built_once
    def _strides(self, bounded: bool) -> tuple[Query, Query, Query, Query]:
        is_past = runs.c.job > bindparam("past")
        next_job = self._live_runs(False, "pending").with_only_columns(runs.c.job).where(is_past)
        next_job = next_job.order_by(runs.c.job).offset(_STRIDE).limit(1)
        of_rest = self._page(self._live_runs(False, "pending").where(is_past), runs, bounded)
        of_skipped = of_rest.where(runs.c.job < bindparam("job"))
        of_reached = self._page(self._live_runs(True, "pending"), runs, bounded)
        return next_job, of_skipped, of_reached, of_rest

    def _live_runs(self, of_job: bool, state: RunState) -> Query:
        query = self._context.records(runs)
        if of_job:
            query = query.where(runs.c.job == bindparam("job"))
        if state == "running":
            # Not by job, where they lie among any number of pending runs.
            return using_index(query.where(runs.c.node.is_not(None)), runs, "onbeat_runs_held")
        query = query.where(runs.c.node.is_(None), runs.c.shards > _ZERO)
        return using_index(query, runs, "onbeat_runs_by_job")

    def _finished_runs(self, of_job: bool, state: RunState) -> Query:
        query = self._context.records(history).where(history.c.state == state)
        if of_job:
            query = query.where(history.c.job == bindparam("job"), history.c.shards > _ZERO)
            return using_index(query, history, "onbeat_history_by_job")
        query = query.where(history.c.windows > _ZERO)
        return using_index(query, history, "onbeat_history_by_state")

    def _page(self, matching: Query, table: TableClause, bounded: bool) -> Query:
        """The highest `:limit` of these runs; if `bounded`, of those below `:due` and `:id`."""
        if bounded:
            matching = matching.where(self._is_below(table, bindparam("due"), bindparam("id")))
        return matching.order_by(table.c.due.desc(), table.c.id.desc()).limit(bindparam("limit"))

    def _is_below(
        self, table: TableClause, due: ColumnElement[int], run_id: ColumnElement[str]
    ) -> ColumnElement[bool]:
        return (table.c.due <= due) & (tuple_(table.c.due, table.c.id) < tuple_(due, run_id))

    def _for_union(self, page: Query) -> Query:
        """The page, in a form that can be part of a UNION."""
        return page

    # Finished runs alone

    def groups(self) -> list[HistoryGroup]:
        group = history.c.job, history.c.state
        sums = [
            func.coalesce(func.sum(self._byte_length(history.c[name])), 0)
            for name in _LARGE_COLUMNS
        ]
        query = select(*group, func.count(), *sums).group_by(*group)
        query = query.where(history.c.namespace == self._namespace, history.c.shards > _ZERO)
        query = using_index(query, history, "onbeat_history_by_job")

        def read(connection: Connection) -> list[HistoryGroup]:
            found = {(each.job, each.state): each for each in self._blocks.groups(connection)}
            for job, state, size, *lengths in connection.execute(query).all():
                packed = found.get((job, state), HistoryGroup(job, state, 0))
                total = packed.bytes + int(sum(lengths))
                found[job, state] = HistoryGroup(job, state, packed.size + size, total)
            return [found[each] for each in sorted(found)]

        return self._context.call(read, bulk=True)

    def finished(self, since: int, before: int, limit: int) -> list[FinishedRun]:
        at = history.c.finished
        span = select(at, history.c.id, history.c.job, history.c.state).where(
            history.c.namespace == self._namespace, history.c.dead_letter == false(), at >= since
        )
        span = using_index(span, history, "onbeat_history_by_age")
        last = span.with_only_columns(at).order_by(at).offset(limit - 1).limit(1)

        def read(connection: Connection) -> list[FinishedRun]:
            last_at = connection.scalar(last)
            end = before if last_at is None else min(last_at + 1, before)
            rows = connection.execute(span.where(at < end)).all()
            in_blocks = self._blocks.finished(connection, since, end, limit)
            return oldest([*(FinishedRun(*row) for row in rows), *in_blocks], limit)

        return self._context.call(read)

    def prune(self, before: int, limit: int) -> int:
        old = (
            select(history.c.id)
            .where(history.c.namespace == self._namespace, history.c.finished < before)
            .where(history.c.dead_letter == false())
            .order_by(history.c.finished)
            .limit(limit)
        )
        # In two calls, so that a deletion which has to wait searches only once.
        run_ids = self._context.call(lambda connection: connection.scalars(old).all())
        # Checked again, for a run that was retried and has failed anew since the read.
        deleted = self._delete_if(run_ids, history.c.dead_letter == false())
        if not (room := limit - deleted):
            return deleted
        packed = self._context.call(lambda own: self._blocks.finished(own, 0, before, room))
        return deleted + self._delete_from_blocks([run.id for run in packed[:room]], before)

    def delete(self, run_ids: Sequence[str]) -> int:
        deleted = self._delete_if(run_ids, history.c.namespace == self._namespace)
        return deleted + (self._delete_from_blocks(run_ids) if deleted < len(run_ids) else 0)

    def compact(self) -> None:
        """Do nothing, since most databases reclaim space soon enough by themselves."""

    def _delete_if(self, run_ids: Sequence[str], condition: ColumnElement[bool]) -> int:
        if not run_ids:
            return 0
        deletion = history.delete().where(history.c.id.in_(run_ids), condition)
        return self._context.call(
            lambda connection: connection.execute(deletion).rowcount,
            atomic=self._context.database.has_one_writer,
        )

    def _delete_from_blocks(self, run_ids: Sequence[str], before: float = math.inf) -> int:
        """Delete those of these runs that are in blocks, and finished before `before`."""

        def write(connection: Connection) -> tuple[int, set[str]]:
            locked, passed_over = self._blocks.lock_some(connection, wanted)
            old = {run.id for block in locked for run in block if (run.finished or 0) < before}
            return self._blocks.remove(connection, locked, old & wanted), passed_over

        deleted, wanted = 0, set(run_ids)
        # A transaction for each try, so that none waits for a block while it holds another.
        while wanted:
            removed, wanted = self._context.call(write, atomic=True)
            deleted += removed
        return deleted

    def _byte_length(self, column: ColumnElement[str]) -> ColumnElement[int]:
        return func.octet_length(column)


def _read(connection: Connection, statement: Executable, values: dict[str, Any]) -> list[Run]:
    return [Run(*row) for row in connection.execute(statement, values).all()]
