"""Blocks of the history: runs of one job that succeeded together, kept in one row.

A row of its own, with its four index entries, would be a third of all that a run costs. A block's
runs are close together in id, in `due` and in `finished`, and the block is indexed by the bounds of
each. So finding one run, or a page of them, reads only a few blocks.

Large runs, failed runs and the runs of a quiet node keep a row each. So do runs that a producer of
format 1 enqueued, since it looks for their results there. A deletion writes a block again without
the runs that it removes.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, astuple
from sqlalchemy import (
    ColumnElement,
    Connection,
    Delete,
    Update,
    bindparam,
    func,
    literal_column,
    select,
)

from onbeat._core.operations import FinishedRun, HistoryGroup, RunPosition
from onbeat._core.records import Run
from onbeat.stores.protocols import merge_run_pages
from onbeat.stores.sql.context import SqlContext, as_json, built_once, chunks
from onbeat.stores.sql.sessions import SqlSession
from onbeat.stores.sql.tables import Query, blocks, using_index

# These two are stored formats. Ids that share so many characters were made within 4,096 ms. In one
# block, no two `due` times, and no two `finished` times, are so many milliseconds apart.
_ID_PREFIX = 8
_SPAN = 4096

# Later ids are longer. A producer of format 1 may still be waiting for the result of such a run,
# and would report it as lost unless it has a row of its own.
_FORMAT_1_ID_LENGTH = 28

_FEWEST_RUNS, _MOST_RUNS = 6, 500
# Reading one run decodes its whole block, so large runs get rows of their own.
_MOST_CHARACTERS_A_RUN = 1000
_FIRST_PAGE, _LARGEST_PAGE = 4, 64

_FIELDS = Run.__struct_encode_fields__[1:]
_DEFAULTS = astuple(Run("", "", 0, "", 0))[1:]
_LARGE_FIELDS = ("payload", "result", "error", "output")
# Each index has a condition that always holds, which only the queries meant for it repeat.
_ZERO: ColumnElement[int] = literal_column("0")
_HAS_KEY = (blocks.c.id_prefix == bindparam("prefix")) & (blocks.c.last_id == bindparam("key"))
# Comes before the `fields` of a block that has lost runs. Its row is then younger than they are, so
# `postgres.vacuum_blockers` must not tell the time by it.
_REWRITTEN_MARK = " "


class Block(Struct, frozen=True, gc=False):
    """A row of the table of blocks. Each `first_` and `last_` is a lowest and a highest value."""

    id_prefix: str
    first_id: str
    last_id: str
    job: str
    first_due: int
    last_due: int
    first_finished: int
    last_finished: int
    # As in a `HistoryGroup`.
    size: int
    bytes: int
    # A JSON list.
    ids: str
    # A JSON object of the other fields: for each the runs' common value, or a list with each run's.
    # A field that has its default in all of them is left out.
    fields: str

    def runs(self) -> list[Run]:
        """Decode the block."""
        stored = msgspec.json.decode(self.fields)
        values = (stored.get(*each) for each in zip(_FIELDS, _DEFAULTS, strict=True))
        columns = (each if isinstance(each, list) else repeat(each) for each in values)
        return list(map(Run, msgspec.json.decode(self.ids), *columns))


def prefix_of(run_id: str) -> str:
    """The `id_prefix` of any block that holds this run."""
    return run_id[:_ID_PREFIX]


def pack(finished: Iterable[Run]) -> tuple[list[Block], list[Run]]:
    """Split finished runs into blocks, and those that need a row each."""
    alike: defaultdict[object, list[Run]] = defaultdict(list)
    packed, single = [], []
    for run in finished:
        is_success = run.state == "succeeded" and not run.dead_letter
        if is_success and run.finished is not None and len(run.id) != _FORMAT_1_ID_LENGTH:
            alike[run.job, run.id[:_ID_PREFIX], run.due // _SPAN, run.finished // _SPAN].append(run)
        else:
            single.append(run)
    for group in alike.values():
        if len(group) < _FEWEST_RUNS:
            single += group
            continue
        for runs in chunks(group, _MOST_RUNS):
            block = _block_of(runs)
            if len(block.fields) > len(runs) * _MOST_CHARACTERS_A_RUN:
                single += runs
            else:
                packed.append(block)
    return packed, single


def _block_of(runs: Sequence[Run]) -> Block:
    ids, *others = zip(*map(astuple, runs), strict=True)
    columns: dict[str, tuple[Any, ...]] = dict(zip(_FIELDS, others, strict=True))
    fields: dict[str, object] = {}
    for (name, column), default in zip(columns.items(), _DEFAULTS, strict=True):
        first = column[0]
        if first != column[-1] or column.count(first) < len(column):
            fields[name] = column
        elif first != default:
            fields[name] = first
    large = "".join(["".join(filter(None, columns[name])) for name in _LARGE_FIELDS])
    due, finished = columns["due"], columns["finished"]
    return Block(
        ids[0][:_ID_PREFIX],
        min(ids),
        max(ids),
        runs[0].job,
        min(due),
        max(due),
        min(finished),
        max(finished),
        len(ids),
        len(large.encode()),
        as_json(ids),
        as_json(fields),
    )


class HistoryBlocks:
    """The blocks of one namespace. Each method is a step of a call that another part makes."""

    def __init__(self, context: SqlContext) -> None:
        self.built = context.built
        self._context = context

    # Writing

    def lock_some(
        self, connection: Connection, run_ids: set[str]
    ) -> tuple[list[list[Run]], set[str]]:
        """Lock blocks that hold these runs. Return all the runs of each, and the ids to try again.

        A block's key changes when it loses its highest id, so there is no order of locking that all
        calls agree on. Instead this waits only for its first block, and passes over any later one
        that is locked. Trying again needs a read that sees the present, as in READ COMMITTED.
        """
        locked: list[list[Run]] = []
        passed_over: set[str] = set()
        for at, (last_id, held) in enumerate(self._holders(connection, run_ids)):
            # By its whole key, as MySQL would lock, and wait for, every block in a range.
            if row := connection.execute(self._lock_query(at > 0), _with_key(last_id)).first():
                locked.append(Block(*row).runs())
            else:
                passed_over |= held
        return locked, passed_over

    def lock_all(self, connection: Connection, run_ids: set[str]) -> list[list[Run]]:
        """Do `lock_some` until none is left. Two such calls may deadlock, and one is made again."""
        locked = []
        while run_ids:
            some, run_ids = self.lock_some(connection, run_ids)
            locked += some
        return locked

    def remove(
        self, connection: Connection, locked: Iterable[list[Run]], run_ids: Container[str]
    ) -> int:
        """Take these runs out of the blocks that are locked, and return how many were there."""
        removed = 0
        for runs in locked:
            key = _with_key(max(run.id for run in runs))
            rest = [run for run in runs if run.id not in run_ids]
            removed += len(runs) - len(rest)
            if not rest:
                connection.execute(self._delete_statement(), key)
            elif len(rest) < len(runs):
                block = _block_of(rest)
                changes = asdict(block) | {"fields": _REWRITTEN_MARK + block.fields}
                connection.execute(self._update_statement(), key | changes)
        return removed

    def _holders(self, connection: Connection, run_ids: set[str]) -> Iterator[tuple[str, set[str]]]:
        """The `last_id` of each block that holds any of these runs, and which of them it holds."""
        for prefixes in chunks(sorted({run_id[:_ID_PREFIX] for run_id in run_ids})):
            values = {"prefixes": prefixes, "lowest": min(run_ids), "highest": max(run_ids)}
            for last_id, ids in connection.execute(self._ids_query(), values).all():
                if held := run_ids.intersection(msgspec.json.decode(ids)):
                    yield last_id, held

    @built_once
    def _lock_query(self, skip_locked: bool) -> Query:
        query = using_index(self._all(), blocks, "PRIMARY").where(_HAS_KEY)
        return query.with_for_update(skip_locked=skip_locked)

    @built_once
    def _update_statement(self) -> Update:
        return using_index(blocks.update(), blocks, "PRIMARY").where(_HAS_KEY)

    @built_once
    def _delete_statement(self) -> Delete:
        return blocks.delete().where(_HAS_KEY)

    @built_once
    def _ids_query(self) -> Query:
        query = self._all().with_only_columns(blocks.c.last_id, blocks.c.ids)
        query = using_index(query, blocks, "PRIMARY")
        return query.where(
            blocks.c.id_prefix.in_(bindparam("prefixes")),
            blocks.c.last_id >= bindparam("lowest"),
            blocks.c.first_id <= bindparam("highest"),
        ).order_by(blocks.c.id_prefix, blocks.c.last_id)

    # Reading

    def run(self, session: SqlSession, run_id: str) -> Run | None:
        values = {"prefix": run_id[:_ID_PREFIX], "id": run_id, "quoted": as_json(run_id)}
        for row in session.execute_cached(self._holder_query(), values).rows:
            for run in Block(*row).runs():
                if run.id == run_id:
                    return run
        return None

    @built_once
    def _holder_query(self) -> Query:
        # The blocks of jobs that were enqueued in turns all overlap, so their bounds do not tell.
        has_id = func.replace(blocks.c.ids, bindparam("quoted"), "") != blocks.c.ids
        query = using_index(self._all(), blocks, "PRIMARY").where(
            blocks.c.id_prefix == bindparam("prefix"),
            blocks.c.last_id >= bindparam("id"),
            blocks.c.first_id <= bindparam("id"),
            has_id,
        )
        # All the members of a batch share one prefix.
        return query.order_by(blocks.c.last_id).limit(literal_column("1"))

    def page(
        self, connection: Connection, job: str | None, before: RunPosition | None, limit: int
    ) -> list[Run]:
        """The blocks' part of `Store.runs`."""
        last_due, last_id = blocks.c.last_due, blocks.c.last_id
        query = self._of_job(job).order_by(last_due.desc(), last_id.desc())
        if before:
            is_below = _is_below(blocks.c.first_due, blocks.c.first_id, before)
            query = query.where(last_due < before[0] + _SPAN, is_below)
        found: list[Run] = []
        rest, size = query, _FIRST_PAGE
        while page := _read(connection, rest.limit(size)):
            for block in page:
                top = block.last_due, block.last_id
                if len(found) >= limit and (not found or top < _position(found[-1])):
                    return found
                runs = (run for run in block.runs() if not before or _position(run) < before)
                found = merge_run_pages([*found, *runs], limit)
            if len(page) < size:
                break
            rest, size = query.where(_is_below(last_due, last_id, top)), _next_size(size)
        return found

    def count(self, connection: Connection, job: str | None, cap: int) -> int:
        """How many runs there are, of one job or of all, or else at least `cap`."""
        sizes = self._of_job(job).with_only_columns(blocks.c.size).order_by(blocks.c.last_due)
        return int(connection.scalar(select(func.sum(sizes.limit(cap).subquery().c.size))) or 0)

    def groups(self, connection: Connection) -> list[HistoryGroup]:
        sums = func.sum(blocks.c.size), func.sum(blocks.c.bytes)
        query = self._by_job().with_only_columns(blocks.c.job, *sums).group_by(blocks.c.job)
        rows = connection.execute(query).all()
        return [HistoryGroup(job, "succeeded", int(size), int(total)) for job, size, total in rows]

    def finished(
        self, connection: Connection, since: int, before: int, limit: int
    ) -> list[FinishedRun]:
        """The blocks' part of `Store.finished`."""
        first_finished = blocks.c.first_finished
        query = (
            using_index(self._all(), blocks, "onbeat_blocks_by_age")
            .where(blocks.c.last_finished >= since, blocks.c.last_finished >= _ZERO)
            .order_by(first_finished)
        )
        found: list[FinishedRun] = []
        start, end, size = since - _SPAN + 1, before, _FIRST_PAGE
        # A page is of whole instants. A deletion meanwhile can only raise a block's
        # `first_finished`, so the block may then be read twice, but is never passed over.
        while start < end:
            rest = query.where(first_finished >= start)
            times = rest.with_only_columns(first_finished).where(first_finished < end)
            last = connection.scalar(times.offset(size - 1).limit(1))
            start, size = end if last is None else last + 1, _next_size(size)
            found += [
                FinishedRun(at, run.id, run.job, run.state)
                for block in _read(connection, rest.where(first_finished < start))
                for run in block.runs()
                if since <= (at := run.finished or 0) < end
            ]
            found = oldest({run.id: run for run in found}.values(), limit)
            if len(found) >= limit:
                end = found[-1].at + 1
        return found

    def _all(self) -> Query:
        return self._context.records(blocks)

    def _by_job(self) -> Query:
        return using_index(self._all(), blocks, "onbeat_blocks_by_job").where(blocks.c.size > _ZERO)

    def _of_job(self, job: str | None) -> Query:
        """The blocks of one job or of all, along an index that ends in `last_due` and `last_id`."""
        if job is not None:
            return self._by_job().where(blocks.c.job == job)
        by_due = using_index(self._all(), blocks, "onbeat_blocks_by_due")
        return by_due.where(blocks.c.bytes >= _ZERO)


def oldest(runs: Iterable[FinishedRun], limit: int) -> list[FinishedRun]:
    """Cut a page as `Store.finished` does: after `limit` runs and those of the same instant."""
    ordered = sorted(runs, key=attrgetter("at", "id"))
    if len(ordered) <= limit:
        return ordered
    return ordered[: bisect_left(ordered, ordered[limit - 1].at + 1, key=attrgetter("at"))]


def _with_key(last_id: str) -> dict[str, object]:
    """The values for `_HAS_KEY`."""
    return {"prefix": last_id[:_ID_PREFIX], "key": last_id}


def _is_below(
    due: ColumnElement[int], run_id: ColumnElement[str], position: RunPosition
) -> ColumnElement[bool]:
    return (due <= position[0]) & ((due < position[0]) | (run_id < position[1]))


def _position(run: Run) -> RunPosition:
    return run.due, run.id


def _next_size(size: int) -> int:
    return min(2 * size, _LARGEST_PAGE)


def _read(connection: Connection, query: Query) -> list[Block]:
    return [Block(*row) for row in connection.execute(query).all()]
