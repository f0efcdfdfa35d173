"""The parts of the store that SQLite does its own way.

On the hot path a batch travels as one JSON document. The driver lets go of the GIL for each row, so
row by row a batch would wait for this process's handlers hundreds of times, and all the while hold
the database's only write lock.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import starmap
from typing import Any

import msgspec
from msgspec.structs import astuple, fields
from sqlalchemy import (
    JSON,
    ColumnElement,
    Connection,
    LargeBinary,
    TableClause,
    bindparam,
    func,
    select,
    text,
)

from onbeat._core.batches import appends_for
from onbeat._core.operations import ClaimRequest, Effects, QueueHead, WaitingRun
from onbeat._core.partitions import FIRST_PARTITIONED, NameRange
from onbeat._core.records import Node, Run
from onbeat.stores.limited_claims import PartitionTurn
from onbeat.stores.sql.attempts import SqlAttempts
from onbeat.stores.sql.context import Batches, as_json, chunks
from onbeat.stores.sql.history import SqlHistory
from onbeat.stores.sql.history_blocks import Block
from onbeat.stores.sql.partitions import SqlPartitions
from onbeat.stores.sql.queue import SqlQueue
from onbeat.stores.sql.sessions import OwnSession, SqlSession, on_driver
from onbeat.stores.sql.sqlite.wake_ups import SqliteNotifier
from onbeat.stores.sql.store import SqlParts
from onbeat.stores.sql.tables import Query, runs

_COLUMNS = ", ".join(f'"{name}"' for name in runs.c.keys())  # noqa: SIM118
_FIELDS = ", ".join(f'r."{name}"' for name in Run.__struct_encode_fields__)
# One request's part of a claim. The names of its own values end in its number.
_READY = """
SELECT * FROM (
    SELECT * FROM onbeat_runs AS r
    WHERE namespace = :namespace AND state = 'pending' AND lane = :queue{0}
        AND ready_at BETWEEN :since{0} AND :now
        AND EXISTS (
            SELECT 1 FROM onbeat_declarations
            WHERE namespace = :namespace AND manifest = :manifest AND job = r.job
        )
        AND ("key" IS NULL OR NOT EXISTS (
            SELECT 1 FROM onbeat_runs
            WHERE namespace = :namespace AND job = r.job AND "key" = r."key" AND state = 'running'
        ))
    ORDER BY ready_at LIMIT :limit{0}
)"""
_MOST_REQUESTS_AT_ONCE = 32
_PENDING = "FROM onbeat_runs WHERE namespace = :namespace AND state = 'pending'"
# Hops from queue to queue along the index, so the cost does not grow with the backlog.
_ALL_HEADS = f"""
WITH RECURSIVE queues (name) AS (
    SELECT (SELECT lane {_PENDING} ORDER BY lane LIMIT 1)
    UNION ALL
    SELECT (SELECT lane {_PENDING} AND lane > name ORDER BY lane LIMIT 1)
    FROM queues WHERE name < '{FIRST_PARTITIONED}'
)
SELECT json_group_array(json_object(
    'lane', name,
    'first', (SELECT min(ready_at) {_PENDING} AND lane = name),
    'upcoming', (SELECT min(ready_at) {_PENDING} AND lane = name AND ready_at > :now)
)) FROM queues WHERE name IS NOT NULL"""
_HEADS = f"""
SELECT json_group_array(json_object(
    'lane', name,
    'first', first,
    'upcoming', (
        SELECT min(ready_at) {_PENDING} AND lane = name AND ready_at > max(:now, first - 1)
    )
)) FROM (
    SELECT start.key AS name,
        (SELECT min(ready_at) {_PENDING} AND lane = start.key AND ready_at >= start.value) AS first
    FROM json_each(:starts) AS start LIMIT -1
) WHERE first IS NOT NULL"""
_FRONTS = f"""
SELECT json_group_array(json((
    SELECT json_group_array(json_array(id, job, lane, ready_at, "key")) FROM (
        SELECT id, job, lane, ready_at, "key" {_PENDING}
            AND lane >= json_extract(range.value, '$[0]')
            AND lane < json_extract(range.value, '$[1]')
        ORDER BY lane, ready_at LIMIT :count
    )
))) FROM json_each(:ranges) AS range"""
_ADD_TURNS = text(
    """INSERT INTO onbeat_turns (namespace, lane, "key", ready_at)
SELECT :namespace, json_extract(value, '$[0]'), json_extract(value, '$[1]'),
    json_extract(value, '$[2]')
FROM json_each(:turns)"""
)
_DELETE_TURNS = "DELETE FROM onbeat_turns WHERE id IN (SELECT value FROM json_each(?))"
_MARK_RUNNING = """
UPDATE onbeat_runs SET state = 'running', node = ?, token = ?, started = ?, attempt = attempt + 1
WHERE id IN (SELECT value FROM json_each(?))"""
_NOT_HELD = """
SELECT json_group_array(given.key) FROM json_each(?) AS given WHERE NOT EXISTS (
    SELECT 1 FROM onbeat_runs AS r
    WHERE r.id = given.key AND r.token = given.value AND r.state <> 'pending'
)"""
_BLOCK_COLUMNS = ("namespace", *Block.__struct_encode_fields__)
_ADD_BLOCKS = f"INSERT INTO onbeat_history_blocks ({', '.join(_BLOCK_COLUMNS)}) VALUES "
_BLOCK_VALUES = f"({', '.join('?' * len(_BLOCK_COLUMNS))})"
_MOST_BLOCKS_AT_ONCE = 32
_DELETE = "DELETE FROM onbeat_runs WHERE id IN (SELECT value FROM json_each(?))"
# A run's fields in order, since writing and reading their names would double the cost.
_Row: Any = tuple[*(each.type for each in fields(Run))]  # type: ignore[misc]
# Not strict, since SQLite's booleans are numbers.
_decode_rows = msgspec.json.Decoder(list[_Row], strict=False).decode


class SqliteBatches(Batches):
    """Passes a list as one parameter, so that its statement is prepared only once."""

    def is_among(self, column: ColumnElement[Any], parameter: str) -> ColumnElement[bool]:
        items = func.json_each(bindparam(parameter, type_=JSON)).table_valued("value")
        return column.in_(select(items.c.value))


class SqlitePartitions(SqlPartitions):
    """Adds and deletes turns, and reads the fronts of many partitions, with one statement each."""

    def add_turns(self, session: SqlSession, new: Sequence[PartitionTurn]) -> None:
        if new:
            values = {"namespace": self._context.namespace, "turns": as_json(new)}
            session.execute_cached(_ADD_TURNS, values)

    def delete_turns(self, connection: Connection, ids: Collection[int]) -> None:
        on_driver(connection, _DELETE_TURNS, [as_json(ids)])

    def _read_fronts(
        self, connection: Connection, ranges: Sequence[NameRange], count: int
    ) -> list[list[WaitingRun]]:
        values = {"namespace": self._context.namespace, "ranges": as_json(ranges), "count": count}
        ((found,),) = on_driver(connection, _FRONTS, values).rows
        return msgspec.json.decode(found, type=list[list[WaitingRun]])


class SqliteQueue(SqlQueue):
    """Inserts a batch of runs, and reads the queues' heads, with one statement each."""

    def all_heads(self, connection: Connection, now: int) -> list[QueueHead]:
        values = {"namespace": self._context.namespace, "now": now}
        ((found,),) = on_driver(connection, _ALL_HEADS, values).rows
        return msgspec.json.decode(found, type=list[QueueHead])

    def heads(self, connection: Connection, starts: Mapping[str, int], now: int) -> list[QueueHead]:
        in_order = as_json(dict(sorted(starts.items())))
        values = {"namespace": self._context.namespace, "now": now, "starts": in_order}
        ((found,),) = on_driver(connection, _HEADS, values).rows
        return msgspec.json.decode(found, type=list[QueueHead])

    def _add_records(self, session: SqlSession, records: list[Run]) -> None:
        if isinstance(session, OwnSession):
            or_nothing = self._context.database.or_nothing("id")
            self._insert_into(session.connection, runs, records, or_nothing)
        else:
            super()._add_records(session, records)

    def insert_blocks(self, connection: Connection, packed: list[Block]) -> None:
        # Their long texts would only be escaped again in a document.
        for some in chunks(packed, _MOST_BLOCKS_AT_ONCE):
            values = [
                value for block in some for value in (self._context.namespace, *astuple(block))
            ]
            on_driver(connection, _ADD_BLOCKS + ", ".join([_BLOCK_VALUES] * len(some)), values)

    def _insert_into(
        self, connection: Connection, table: TableClause, records: list[Run], on_conflict: str = ""
    ) -> None:
        # Most columns are the same throughout a batch, and reading one from JSON is not free. So
        # those go as parameters, and only the others in the document.
        expressions = ["?"]
        constant: list[object] = [self._context.namespace]
        varying: list[tuple[object, ...]] = []
        for column in zip(*map(astuple, records), strict=True):
            if column.count(column[0]) == len(column):
                expressions.append("?")
                constant.append(column[0])
            else:
                expressions.append(f"json_extract(value, '$[{len(varying)}]')")
                varying.append(column)
        # If nothing varies, the batch is one run, which still needs its element.
        document = as_json(list(zip(*varying, strict=True)) or [()])
        on_driver(
            connection,
            f"INSERT INTO {table.name} ({_COLUMNS}) SELECT {', '.join(expressions)} "
            f"FROM json_each(?) WHERE true {on_conflict}",
            [*constant, document],
        )


class SqliteAttempts(SqlAttempts):
    """Claims and completes a batch of runs in a few statements, each of one row."""

    def complete(self, records: Sequence[Run], effects: Mapping[str, Effects]) -> list[str]:
        if effects or any(run.state == "pending" for run in records):
            return super().complete(records, effects)
        tokens = as_json({run.id: run.token for run in records})

        def finish(connection: Connection) -> list[str]:
            ((found,),) = on_driver(connection, _NOT_HELD, [tokens]).rows
            refused = msgspec.json.decode(found, type=set[str])
            held = [run for run in records if run.id not in refused]
            on_driver(connection, _DELETE, [as_json([run.id for run in held])])
            self._queue.insert(connection, held)
            self._key_values.append_on(connection, appends_for(held))
            return [run.id for run in records if run.id in refused]

        return self._context.call(finish, atomic=True)

    def lock_ready(
        self, connection: Connection, node: Node, requests: list[ClaimRequest], now: int
    ) -> list[Run]:
        found: list[Run] = []
        for some in chunks(requests, _MOST_REQUESTS_AT_ONCE):
            values = {"namespace": self._context.namespace, "manifest": node.manifest, "now": now}
            for number, request in enumerate(some):
                values[f"queue{number}"] = request.queue
                values[f"since{number}"] = request.since
                values[f"limit{number}"] = request.limit
            ((rows,),) = on_driver(connection, _ready_query_for(len(some)), values).rows
            found += starmap(Run, _decode_rows(rows))
        return found

    def _mark_running(
        self, connection: Connection, run_ids: list[str], node_id: str, token: int, now: int
    ) -> None:
        on_driver(connection, _MARK_RUNNING, [node_id, token, now, as_json(run_ids)])


@cache
def _ready_query_for(requests: int) -> str:
    """One statement for so many requests. A LIMIT cannot come from a row, so each has its own."""
    parts = map(_READY.format, range(requests))
    return f"SELECT json_group_array(json_array({_FIELDS})) FROM ({' UNION ALL '.join(parts)}) AS r"


class SqliteHistory(SqlHistory):
    """Does without what SQLite's SQL lacks."""

    def _for_union(self, page: Query) -> Query:
        # SQLite takes no LIMIT on a part of a union.
        return page.subquery().select()

    def _byte_length(self, column: ColumnElement[str]) -> ColumnElement[int]:
        # SQLite has octet_length only from 3.43.
        return func.length(column.cast(LargeBinary))


SQLITE_PARTS = SqlParts(
    notifier=SqliteNotifier,
    partitions=SqlitePartitions,
    queue=SqliteQueue,
    attempts=SqliteAttempts,
    history=SqliteHistory,
)
