"""Reading and writing whole records as they are, for copies and backups."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import product
from operator import add, itemgetter
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Connection, TableClause, func, select, text

from onbeat._core.errors import ConfigError
from onbeat._core.limits import LimitEntry
from onbeat._core.operations import Record, RecordKind, ScanCursor, ScanPage, batched_by_size
from onbeat._core.records import LIVE_STATES, Job, KvEntry, Run
from onbeat.stores.limited_claims import turns_for
from onbeat.stores.sql import tables
from onbeat.stores.sql.attempts import TOKEN_COUNTER
from onbeat.stores.sql.context import SqlContext, chunks
from onbeat.stores.sql.history_blocks import Block, pack, prefix_of
from onbeat.stores.sql.queue import SqlQueue
from onbeat.stores.sql.sessions import OwnSession
from onbeat.stores.sql.tables import Query, blocks, counters, history, runs, using_index


class _Source(NamedTuple):
    """A table that a scan goes through, along its primary key."""

    table: TableClause
    key: tuple[str, ...]
    # The columns that can be large.
    texts: tuple[str, ...]
    records_of: Callable[[Sequence[Any]], Sequence[Record]]


_RUN_TEXTS = ("payload", "result", "error", "output", "terms")
_SOURCES: dict[RecordKind, list[_Source]] = {
    "jobs": [
        _Source(tables.jobs, ("name", "key"), ("plan", "memo", "payload"), lambda row: [Job(*row)])
    ],
    "limits": [
        _Source(tables.limit_entries, ("topic", "key"), ("text",), lambda row: [LimitEntry(*row)])
    ],
    "live": [_Source(runs, ("id",), _RUN_TEXTS, lambda row: [Run(*row)])],
    "history": [
        _Source(history, ("id",), _RUN_TEXTS, lambda row: [Run(*row)]),
        _Source(blocks, ("id_prefix", "last_id"), ("ids", "fields"), lambda r: Block(*r).runs()),
    ],
    "entries": [
        _Source(tables.kv_entries, ("topic", "key"), ("text",), lambda row: [KvEntry(*row)])
    ],
}
# Each has up to 500 runs.
_BLOCKS_AT_ONCE = 16
_ADD_COUNTER = "INSERT INTO onbeat_counters (namespace, name, value) VALUES (:namespace, :name, 0)"


class SqlTransfer:
    """The part of the store for `TransferOperations`."""

    def __init__(self, context: SqlContext, queue: SqlQueue) -> None:
        self._context = context
        self._batches = context.batches
        self._queue = queue

    # Reading

    def scan(self, kind: RecordKind, cursor: ScanCursor, limit: int, size: int) -> ScanPage:
        """A cursor is the number of a source, and then the key of the last row."""
        number, *after = cursor or ("0",)
        source = _SOURCES[kind][int(number)]
        limit = min(limit, _BLOCKS_AT_ONCE) if source.table is blocks else limit
        lengths = (func.coalesce(self._length(source.table.c[name]), 0) for name in source.texts)
        weight: ColumnElement[int] = reduce(add, lengths)

        def read(connection: Connection) -> Sequence[Any]:
            for query in self._following(source, after):
                # The sizes first, so that a thousand large rows are never in memory together.
                sizes = connection.execute(query.with_only_columns(weight).limit(limit)).all()
                count = len(next(batched_by_size(sizes, limit, size, itemgetter(0)), []))
                if count and (rows := connection.execute(query.limit(count)).all()):
                    return rows
            return []

        if rows := self._context.call(read, bulk=True):
            records = [record for row in rows for record in source.records_of(row)]
            return ScanPage(records, (number, *(rows[-1]._mapping[name] for name in source.key)))
        following = int(number) + 1
        return ScanPage([], (str(following),) if following < len(_SOURCES[kind]) else None)

    def _following(self, source: _Source, after: Sequence[str]) -> Iterator[Query]:
        """Queries that in turn list the rows after a key. Each is one range of the index."""
        key = [source.table.c[name] for name in source.key]
        query = using_index(self._context.records(source.table), source.table, "PRIMARY")
        if not after:
            yield query.order_by(*key)
        for at in reversed(range(len(after))):
            same = (key[each] == after[each] for each in range(at))
            yield query.where(*same, key[at] > after[at]).order_by(*key[at:])

    def _length(self, column: ColumnElement[str]) -> ColumnElement[int]:
        return func.length(column)

    # Writing

    def load(self, records: Sequence[Record]) -> list[str]:
        context, upsert = self._context, self._batches.upsert

        def write(connection: Connection) -> list[str]:
            jobs = (context.job_row(each) for each in records if isinstance(each, Job))
            upsert(connection, tables.jobs, jobs, {"version": "old.version"})
            left_out = self._load_runs(connection, [r for r in records if isinstance(r, Run)])
            for table, kind in ((tables.kv_entries, KvEntry), (tables.limit_entries, LimitEntry)):
                rows = (context.row(each) for each in records if isinstance(each, kind))
                upsert(connection, table, rows, {"text": "old.text"})
            return left_out

        return context.call(write, atomic=True, bulk=True)

    def _load_runs(self, connection: Connection, given: list[Run]) -> list[str]:
        context, present = self._context, self._present(connection, given)
        new = [run for run in given if run.id not in present]
        live = [run for run in new if run.state in LIVE_STATES]
        taken = self._taken_keys(connection, live)
        added = [run for run in live if (run.job, run.key, run.state) not in taken]
        self._queue.insert_into(connection, runs, added)
        turns = turns_for([run for run in added if run.state == "pending"], context.now(connection))
        self._queue.partitions.add_turns(OwnSession(connection), turns)
        packed, single = pack(run for run in new if run.state not in LIVE_STATES)
        self._queue.insert_blocks(connection, packed)
        self._queue.insert_into(connection, history, single)
        return [run.id for run in live if (run.job, run.key, run.state) in taken]

    def _present(self, connection: Connection, given: list[Run]) -> set[str]:
        """The ids of those of these runs that are stored. Namespaces share one set of ids."""
        wanted, owners = {run.id for run in given}, dict[str, str]()
        for some, table in product(chunks(sorted(wanted)), (runs, history)):
            query = select(table.c.id, table.c.namespace).where(table.c.id.in_(some))
            owners.update((run_id, owner) for run_id, owner in connection.execute(query))
        for some in chunks(sorted(wanted)):
            query = using_index(select(blocks.c.ids, blocks.c.namespace), blocks, "PRIMARY").where(
                blocks.c.id_prefix.in_({prefix_of(run_id) for run_id in some}),
                blocks.c.last_id >= some[0],
                blocks.c.first_id <= some[-1],
            )
            for ids, owner in connection.execute(query):
                owners |= dict.fromkeys(wanted.intersection(msgspec.json.decode(ids)), owner)
        for run_id, owner in owners.items():
            if owner != self._context.namespace:
                raise ConfigError(
                    f"run {run_id} is in the namespace {owner!r} of {self._context.database.url}, "
                    "and a database can hold it only once; use another database"
                )
        return set(owners)

    def _taken_keys(self, connection: Connection, live: list[Run]) -> set[tuple[Any, ...]]:
        """The job, key and state of the stored runs that have any of these runs' keys."""
        taken: set[tuple[Any, ...]] = set()
        for job in {run.job for run in live if run.key is not None}:
            for keys in chunks(run.key for run in live if run.job == job and run.key is not None):
                query = select(runs.c.job, runs.c["key"], runs.c.state)
                query = query.where(*self._queue.has_key(job, keys))
                taken.update(map(tuple, connection.execute(query)))
        return taken

    def unload(self, records: Sequence[Record]) -> None:
        run_ids = {each.id for each in records if isinstance(each, Run)}

        def write(connection: Connection) -> None:
            jobs = [(each.name, each.key) for each in records if isinstance(each, Job)]
            self._batches.delete(connection, tables.jobs, jobs)
            for some, table in product(chunks(run_ids), (runs, history)):
                is_ours = table.c.namespace == self._context.namespace
                connection.execute(table.delete().where(table.c.id.in_(some), is_ours))
            locked = self._queue.blocks.lock_all(connection, run_ids)
            self._queue.blocks.remove(connection, locked, run_ids)
            for table, kind in ((tables.kv_entries, KvEntry), (tables.limit_entries, LimitEntry)):
                keys = [(each.bucket, each.key) for each in records if isinstance(each, kind)]
                self._batches.delete(connection, table, keys)

        self._context.call(write, atomic=True, bulk=True)

    # Tokens

    def last_token(self) -> int:
        query = select(counters.c.value).where(self._is_the_counter())
        return int(self._context.call(lambda connection: connection.scalar(query)) or 0)

    def raise_tokens(self, floor: int) -> None:
        addition = text(f"{_ADD_COUNTER} {self._context.database.or_nothing('name')}")
        update = counters.update().where(self._is_the_counter(), counters.c.value < floor)

        def write(connection: Connection) -> None:
            row = {"namespace": self._context.namespace, "name": TOKEN_COUNTER}
            connection.execute(addition, row)
            connection.execute(update.values(value=floor))

        self._context.call(write, atomic=True)

    def _is_the_counter(self) -> ColumnElement[bool]:
        in_namespace = counters.c.namespace == self._context.namespace
        return in_namespace & (counters.c.name == TOKEN_COUNTER)
