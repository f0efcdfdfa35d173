"""Blocks of the history: runs of one job that succeeded together, kept in one row.

A row of its own, with its four index entries, would be a third of all that a run costs. A block's
runs are close together in id, in `due` and in `finished`, and the block is indexed by the bounds of
each. So finding one run, or a page of them, reads only a few blocks.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, astuple
from sqlalchemy import ColumnElement, Connection, bindparam, func, literal_column, select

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

_FEWEST_RUNS, _MOST_RUNS = 6, 500
# Reading one run decodes its whole block, so large runs get rows of their own.
_MOST_CHARACTERS_A_RUN = 1000
_FIRST_PAGE, _LARGEST_PAGE = 4, 64

_FIELDS = Run.__struct_encode_fields__[1:]
_DEFAULTS = astuple(Run("", "", 0, "", 0))[1:]
_LARGE_FIELDS = ("payload", "result", "error", "output")
# Each index has a condition that always holds, which only the queries meant for it repeat.
_ZERO: ColumnElement[int] = literal_column("0")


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


def pack(finished: Iterable[Run]) -> tuple[list[Block], list[Run]]:
    """Split finished runs into blocks, and those that need a row each."""
    alike: defaultdict[object, list[Run]] = defaultdict(list)
    packed, single = [], []
    for run in finished:
        if run.state == "succeeded" and run.finished is not None and not run.dead_letter:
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

    def insert(self, connection: Connection, packed: Iterable[Block]) -> None:
        self._context.batches.insert(connection, blocks, map(self._context.row, packed))

    def remove(self, connection: Connection, run_ids: Collection[str]) -> list[Run]:
        """Take these runs out of their blocks, and return them. It needs a transaction."""
        wanted, removed = set(run_ids), []
        for run_id in self._one_of_each_block(connection, wanted):
            # By one of its ids, as the block's key changes if another call takes its last run.
            holder = self._holding(run_id)
            found = connection.execute(self._holder_query().with_for_update(), holder).first()
            if not found:
                continue
            block = Block(*found)
            runs = block.runs()
            removed += [run for run in runs if run.id in wanted]
            is_block = blocks.c.id_prefix == block.id_prefix, blocks.c.last_id == block.last_id
            if not (rest := [run for run in runs if run.id not in wanted]):
                connection.execute(blocks.delete().where(*is_block))
            elif len(rest) < len(runs):
                connection.execute(blocks.update().where(*is_block), asdict(_block_of(rest)))
        return removed

    def _one_of_each_block(self, connection: Connection, run_ids: set[str]) -> Iterator[str]:
        """One of these ids for each block that holds any, in the order of locking."""
        for prefixes in chunks(sorted({run_id[:_ID_PREFIX] for run_id in run_ids})):
            values = {"prefixes": prefixes, "lowest": min(run_ids), "highest": max(run_ids)}
            for (ids,) in connection.execute(self._ids_query(), values).all():
                if held := run_ids.intersection(msgspec.json.decode(ids)):
                    yield min(held)

    @built_once
    def _ids_query(self) -> Query:
        query = using_index(self._all(), blocks, "PRIMARY").with_only_columns(blocks.c.ids)
        return query.where(
            blocks.c.id_prefix.in_(bindparam("prefixes")),
            blocks.c.last_id >= bindparam("lowest"),
            blocks.c.first_id <= bindparam("highest"),
        ).order_by(blocks.c.id_prefix, blocks.c.last_id)

    # Reading

    def run(self, session: SqlSession, run_id: str) -> Run | None:
        for row in session.execute_cached(self._holder_query(), self._holding(run_id)).rows:
            for run in Block(*row).runs():
                if run.id == run_id:
                    return run
        return None

    def _holding(self, run_id: str) -> dict[str, str]:
        return {"prefix": run_id[:_ID_PREFIX], "id": run_id, "quoted": as_json(run_id)}

    @built_once
    def _holder_query(self) -> Query:
        # The blocks of jobs that were enqueued in turns all overlap, so their bounds do not tell.
        has_id = func.replace(blocks.c.ids, bindparam("quoted"), "") != blocks.c.ids
        return using_index(self._all(), blocks, "PRIMARY").where(
            blocks.c.id_prefix == bindparam("prefix"),
            blocks.c.last_id >= bindparam("id"),
            blocks.c.first_id <= bindparam("id"),
            has_id,
        )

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
        first_finished, last_id = blocks.c.first_finished, blocks.c.last_id
        query = (
            using_index(self._all(), blocks, "onbeat_blocks_by_age")
            .where(first_finished > since - _SPAN, first_finished < before)
            .where(blocks.c.last_finished >= since, blocks.c.last_finished >= _ZERO)
            .order_by(first_finished, last_id)
        )
        found: list[FinishedRun] = []
        rest, size = query, _FIRST_PAGE
        while page := _read(connection, rest.limit(size)):
            for block in page:
                if len(found) >= limit and block.first_finished > found[-1].at:
                    return found
                found += [
                    FinishedRun(at, run.id, run.job, run.state)
                    for run in block.runs()
                    if since <= (at := run.finished or 0) < before
                ]
                found = oldest(found, limit)
            if len(page) < size:
                break
            at = block.first_finished
            is_later = (first_finished >= at) & ((first_finished > at) | (last_id > block.last_id))
            rest, size = query.where(is_later), _next_size(size)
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
