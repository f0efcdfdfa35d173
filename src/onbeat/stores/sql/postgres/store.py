"""The parts of the store that PostgreSQL does its own way.

Each hot operation is one statement in autocommit, kept in `statements/`. What such a statement
cannot do, such as a key or a concurrency limit, falls back on a transaction.

A batch travels in a few long values. The statements look rows up by key and join nothing,
which leaves the query planner no way to be quadratic when its statistics are stale.
"""

import selectors
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from importlib.resources import files
from itertools import starmap
from operator import attrgetter
from typing import Any, TypeVar, cast

import msgspec
import psycopg
from msgspec.structs import replace
from sqlalchemy import (
    ColumnElement,
    Connection,
    CursorResult,
    TableClause,
    any_,
    bindparam,
    func,
    select,
    text,
)

from onbeat._core.batches import appends_for
from onbeat._core.definitions import fingerprint
from onbeat._core.limits import HELD_TASKS, LimitEntry
from onbeat._core.operations import (
    MOST_ARRIVALS,
    Channel,
    ClaimRequest,
    ClaimResult,
    DueJobs,
    Effects,
    EntryKey,
    FireResult,
    Firing,
    InsertParams,
    QueueSize,
    WaitingRun,
    WakeUp,
    read_wake_up,
)
from onbeat._core.partitions import FIRST_PARTITIONED, NameRange
from onbeat._core.records import Job, Node, Run
from onbeat.stores.inserts import frees_its_key
from onbeat.stores.limited_claims import PartitionTurn
from onbeat.stores.protocols import starts_of
from onbeat.stores.sql.attempts import SqlAttempts, in_rounds, within_limit
from onbeat.stores.sql.context import (
    ROWS_AT_ONCE,
    Batches,
    RowKey,
    Rows,
    SqlContext,
    SqlNotifier,
    as_json,
    built_once,
    chunks,
    lock_order,
)
from onbeat.stores.sql.history import SqlHistory
from onbeat.stores.sql.history_blocks import Block, pack
from onbeat.stores.sql.limits import SqlLimits
from onbeat.stores.sql.networked import Selector
from onbeat.stores.sql.partitions import SqlPartitions
from onbeat.stores.sql.postgres.database import PostgresDatabase, PsycopgConnection, driver_of
from onbeat.stores.sql.postgres.transfer import PostgresTransfer
from onbeat.stores.sql.queue import SqlQueue
from onbeat.stores.sql.schedules import SqlSchedules
from onbeat.stores.sql.sessions import SqlSession, qualified
from onbeat.stores.sql.store import SqlParts
from onbeat.stores.sql.tables import runs

T = TypeVar("T")

_NOW = f"coalesce(%(now)s::bigint, {PostgresDatabase.now})"
_COLUMNS = ("namespace", *Run.__struct_encode_fields__)
_PLACE_IN_QUEUE = attrgetter("queue", "ready_at", "id")
_decode_run = msgspec.json.Decoder(Run).decode
# For fewer runs of one claim, a search for each costs less than reading all the claim's rows.
_FEWEST_FOUND_BY_CLAIM = 32
_WHEN_BLOCKED = {"state": "'skipped'", "reason": "%(reason)s", "finished": _NOW}
# What to notify of the rows in `added`.
_WAKE_UPS = (
    f"SELECT DISTINCT CASE WHEN count(*) OVER () > {MOST_ARRIVALS} THEN 'runs' "
    "ELSE min(ready_at) || ' ' || lane END AS payload FROM added GROUP BY lane"
)
# What the `{name}`s in the files of `statements/` stand for.
_FRAGMENTS = {
    "now": _NOW,
    "wake_ups": _WAKE_UPS,
    "first_partitioned": f"'{FIRST_PARTITIONED}'",
    "held_tasks": f"'{HELD_TASKS}'",
    "fields": ", ".join(Run.__struct_encode_fields__),
    "job_fields": ", ".join(Job.__struct_encode_fields__),
    "columns": ", ".join(_COLUMNS),
    "blocked_columns": ", ".join(_WHEN_BLOCKED.get(name, name) for name in _COLUMNS),
    "defaults": "(SELECT jsonb_populate_record(NULL::onbeat_runs, %(defaults)s::jsonb))",
    "live_node": (
        "SELECT FROM onbeat_nodes "
        "WHERE namespace = %(namespace)s AND id = %(node)s AND state = 'alive'"
    ),
    "declaration": (
        "SELECT true FROM onbeat_declarations "
        "WHERE namespace = %(namespace)s AND manifest = %(manifest)s"
    ),
    "firing": "%(firings)s::jsonb -> name",
    "is_busy": "(SELECT jobs FROM busy) ? name",
    "is_usual": (
        "((shard, shards, attempt, deaths, windows, failures, dead_letter) "
        "= (0, 1, 1, 0, 1, 0, false) AND "
        "num_nonnulls(key, finished, reason, error, result, progress, cancel_reason, output) = 0)"
    ),
    "block_bounds": ", ".join(Block.__struct_encode_fields__[:-2]),
    "block_fields": ", ".join(Block.__struct_encode_fields__),
}
# This also runs on callers' connections, whatever their driver, hence the casts through text.
# The OFFSET has the time worked out once, and not for each of its two columns.
_ADD = text(
    f"""WITH added AS (
    INSERT INTO onbeat_runs ({", ".join(_COLUMNS)})
    SELECT {", ".join("timing.at" if name in ("due", "ready_at") else name for name in _COLUMNS)}
    FROM jsonb_array_elements(CAST(CAST(:inserts AS text) AS jsonb)) AS params,
        jsonb_populate_record(
            (SELECT jsonb_populate_record(
                NULL::onbeat_runs, CAST(CAST(:defaults AS text) AS jsonb)
            )),
            params -> 'run'
        ),
        LATERAL (
            SELECT (params -> 'when' -> 'millis')::bigint + CASE
                WHEN (params -> 'when' -> 'is_delay')::boolean
                THEN coalesce(CAST(:now AS bigint), {PostgresDatabase.now}) ELSE 0
            END AS at
            OFFSET 0
        ) AS timing
    ON CONFLICT DO NOTHING
    RETURNING lane, ready_at
)
SELECT CAST(pg_notify(CAST(:channel AS text), payload) AS text) FROM ({_WAKE_UPS}) AS wake_ups
WHERE CAST(:channel AS text) <> ''"""
)
_ADD_TURNS = text(
    """INSERT INTO onbeat_turns (namespace, lane, key, ready_at)
SELECT CAST(:namespace AS text), turn ->> 0, turn ->> 1, CAST(turn ->> 2 AS bigint)
FROM jsonb_array_elements(CAST(CAST(:turns AS text) AS jsonb)) AS turn"""
)
# Through text, which a caller's driver of any kind passes on as it is.
_BATCH = "CAST(:batch AS text)"
_as_text = cache(text)
# Autovacuum comes once a minute at best, and by then every claim has to pass dead rows.
_VACUUM = "VACUUM (SKIP_LOCKED, INDEX_CLEANUP true) onbeat_jobs, onbeat_runs, onbeat_turns"


class PostgresBatches(Batches):
    """Does each batch in one statement, which looks every row up by its whole key."""

    def insert(self, connection: Connection, table: TableClause, rows: Rows) -> None:
        self._insert(connection, table, rows, "")

    def upsert(
        self, connection: Connection, table: TableClause, rows: Rows, changes: Mapping[str, str]
    ) -> None:
        self._insert(connection, table, rows, self._on_conflict(table, changes))

    def lock(
        self,
        connection: Connection,
        table: TableClause,
        row_keys: Iterable[RowKey],
        *columns: str,
    ) -> dict[RowKey, tuple[Any, ...]]:
        if not (ordered := sorted(set(row_keys), key=lock_order)):
            return {}
        query = _lock_query(table, table.c[1].name, "key", *columns)
        found = self._execute(connection, query, ordered)
        return {(row[0], row[1]): tuple(row[2:]) for row in found}

    def delete(
        self, connection: Connection, table: TableClause, row_keys: Iterable[RowKey]
    ) -> None:
        if held := list(row_keys):
            places = _lock_query(table, "ctid")
            deletion = f"DELETE FROM {table.name} WHERE ctid = ANY (ARRAY({places}))"
            self._execute(connection, deletion, held)

    def is_among(self, column: ColumnElement[Any], parameter: str) -> ColumnElement[bool]:
        return column == any_(bindparam(parameter))

    def _insert(
        self, connection: Connection, table: TableClause, rows: Rows, on_conflict: str
    ) -> None:
        statement = (
            f"{self.insert_into(table)} SELECT {', '.join(map(self._quote, table.c.keys()))} "
            f"FROM json_populate_recordset(NULL::{table.name}, CAST({_BATCH} AS json)) "
            f"{on_conflict}"
        )
        for chunk in chunks(rows, ROWS_AT_ONCE):
            self._execute(connection, statement, chunk)

    def _execute(
        self, connection: Connection, statement: str, batch: object
    ) -> "CursorResult[*tuple[Any, ...]]":
        arguments = {"namespace": self._namespace, "batch": as_json(batch)}
        return connection.execute(_as_text(statement), arguments)


def _lock_query(table: TableClause, *columns: str) -> str:
    """SQL that locks and reads the rows whose keys are in `:batch`.

    The lock also keeps the query planner from turning the look-ups into a join.
    """
    return (
        f"SELECT found.* FROM jsonb_array_elements(CAST({_BATCH} AS jsonb)) AS row_key, LATERAL ("
        f"SELECT {', '.join(columns)} FROM {table.name} WHERE namespace = :namespace "
        f"AND {table.c[1].name} = row_key ->> 0 AND key = row_key ->> 1 FOR UPDATE) AS found"
    )


class PostgresListener:
    """Hears wake-ups on a connection of its own, on which LISTEN has been run."""

    def __init__(self, connection: PsycopgConnection, database: PostgresDatabase) -> None:
        self._connection = connection
        self._database = database
        self._generation = database.generation
        # psycopg's own wait wakes ten times a second, which is most of an idle node's work.
        self._selector = Selector()
        self._selector.register(connection.fileno(), selectors.EVENT_READ)

    def wait(self, seconds: float) -> set[WakeUp]:
        if self._database.generation != self._generation:
            # A demoted or frozen server would seem only to have no news.
            raise self._database.url.failure("another server may be the primary now")
        if not self._selector.select(seconds):
            return set()
        try:
            heard = self._connection.notifies(timeout=0, stop_after=1)
            return {read_wake_up(each.payload) for each in heard}
        except psycopg.Error as error:
            raise self._database.url.failure(error) from None

    def close(self) -> None:
        self._connection.close()


class PostgresNotifier(SqlNotifier):
    """Sends wake-ups by NOTIFY. A namespace has one PostgreSQL channel, and ours are payloads."""

    def notify(self, session: SqlSession, channel: Channel) -> None:
        session.execute(select(func.pg_notify(_server_channel(self._context), channel)))

    def listen(self) -> PostgresListener | None:
        database = cast(PostgresDatabase, self._context.database)
        connection = database.subscribe(_server_channel(self._context))
        return PostgresListener(connection, database) if connection else None


class PostgresLimits(SqlLimits):
    """Looks each entry up by its whole key."""

    def read(self, connection: Connection, keys: Sequence[EntryKey], now: int) -> list[LimitEntry]:
        rows = _rows_of(self._context, connection, "limit_entries", keys=as_json(keys))
        return [entry for entry in starmap(LimitEntry, rows) if entry.until > now]


class PostgresPartitions(SqlPartitions):
    """Adds turns, and reads the fronts of many partitions, with one statement each."""

    def add_turns(self, session: SqlSession, new: Sequence[PartitionTurn]) -> None:
        if new:
            values = {"namespace": self._context.namespace, "turns": as_json(new)}
            session.execute_cached(_ADD_TURNS, values)

    def delete_turns(self, connection: Connection, ids: Collection[int]) -> None:
        _rows_of(self._context, connection, "delete_turns", ids=as_json(ids)[1:-1])

    def _read_fronts(
        self, connection: Connection, ranges: Sequence[NameRange], count: int
    ) -> list[list[WaitingRun]]:
        rows = _rows_of(self._context, connection, "fronts", ranges=as_json(ranges), count=count)
        found: list[list[WaitingRun]] = [[] for _ in ranges]
        for number, *run in rows:
            found[number - 1].append(WaitingRun._make(run))
        return found


class PostgresQueue(SqlQueue):
    """Enqueues a batch, and sizes the queues, with one statement each."""

    _adds_in_one_statement = True

    def _sizes_without_partitions(self, cap: int) -> list[QueueSize]:
        return _call(self._context, "queue_sizes", list[QueueSize], cap=cap)

    def _add(self, session: SqlSession, inserts: list[InsertParams], wake: bool) -> None:
        context = self._context
        values = {
            "inserts": as_json(inserts),
            "defaults": _default_row(context),
            "now": context.clock() if context.clock else None,
            "channel": _server_channel(context) if wake else "",
        }
        session.execute_cached(_ADD, values)

    def _is_in_state(self, state: str) -> ColumnElement[bool]:
        # An expression, which the query planner cannot match to the index of all waiting runs.
        return func.lower(runs.c.state) == state


class PostgresSchedules(SqlSchedules):
    """Lists, acquires and fires jobs with one statement each."""

    def jobs(self, after: str, limit: int) -> list[Job]:
        return _call(self._context, "jobs", list[Job], after=after, limit=limit)

    def acquire_due(self, node: Node, limit: int, hold: int) -> DueJobs:
        values = {"node": node.id, "manifest": node.manifest, "limit": limit, "hold": hold}
        return _call(self._context, "acquire_due", DueJobs, **values)

    def fire(self, node: Node | None, firings: Sequence[Firing], blocked_reason: str) -> FireResult:
        # The positions of the firings that the one statement can do, by job, and of the others.
        plain: dict[str, int] = {}
        others = []
        for position, firing in enumerate(firings):
            has_key = firing.key or any(run.key is not None for run in firing.runs)
            if has_key or firing.last or firing.job in plain:
                others.append(position)
            else:
                plain[firing.job] = position
        fired = FireResult([], [])
        # These go first, because a key may have to wait for an application's open transaction.
        if plain or not others:
            by_job = {job: firings[position] for job, position in plain.items()}
            moved, blocked = _call(
                self._context,
                "fire",
                tuple[list[str], list[str]],
                node=node.id if node else None,
                firings=as_json(by_job),
                if_idle=as_json([job for job, firing in by_job.items() if firing.only_if_idle]),
                reason=blocked_reason,
            )
            fired = FireResult([plain[job] for job in moved], blocked)
        if others:
            rest = super().fire(node, [firings[position] for position in others], blocked_reason)
            fired.applied.extend(others[position] for position in rest.applied)
            fired.blocked.extend(rest.blocked)
        return fired


class PostgresAttempts(SqlAttempts):
    """Claims runs, records their progress and finishes them, with one statement each."""

    def _claim_plainly(
        self, node: Node, requests: Sequence[ClaimRequest], survey: bool
    ) -> ClaimResult:
        def take(connection: Connection) -> ClaimResult:
            running = self._count_running(connection, requests)

            def claim_round(together: list[ClaimRequest], is_first: bool) -> ClaimResult:
                (summary, _, token, *_), *rows = _rows_of(
                    self._context,
                    connection,
                    "claim",
                    node=node.id,
                    manifest=node.manifest,
                    requests=as_json([within_limit(request, running) for request in together]),
                    survey=is_first and survey,
                    starts=as_json(starts_of(requests) if is_first and not survey else {}),
                )
                claimed = msgspec.json.decode(summary, type=ClaimResult)
                claimed.runs.extend(_claimed_runs(rows, node, claimed.now, token))
                return claimed

            first_round, *later_rounds = in_rounds(requests)
            claimed = latest = claim_round(first_round, is_first=True)
            for together in later_rounds:
                running.update(run.job for run in latest.runs)
                latest = claim_round(together, is_first=False)
                claimed.runs.extend(latest.runs)
            return claimed

        has_limits = any(request.most_running is not None for request in requests)
        return self._context.call(take, atomic=has_limits)

    def _running_by_job(self, connection: Connection, names: set[str]) -> Counter[str]:
        rows = _rows_of(self._context, connection, "running_by_job", jobs=as_json(names))
        return Counter(dict(rows))

    def _next_token(self, connection: Connection) -> int:
        return int(_rows_of(self._context, connection, "next_token")[0][0])

    def set_progress(self, records: Sequence[Run]) -> None:
        changes = {
            run.id: {
                "token": run.token,
                "reason": run.reason,
                "progress": run.progress,
                "output": run.output,
            }
            for run in records
        }
        _call(self._context, "set_progress", int, runs=as_json(changes))

    def complete(self, records: Sequence[Run], effects: Mapping[str, Effects]) -> list[str]:
        effects = {run_id: each for run_id, each in effects.items() if each != Effects()}
        # The one statement does those that only move to the history.
        others = [
            run
            for run in records
            if run.state == "pending" or run.id in effects or (run.key and frees_its_key(run))
        ]
        other_ids = {run.id for run in others}
        plain = [run for run in records if run.id not in other_ids] if others else list(records)
        refused: list[str] = []
        if plain:
            refused += self._finish(plain)
        if others:
            refused += super().complete(others, effects)
        return refused

    def _finish(self, records: list[Run]) -> list[str]:
        values, appends = _values_to_finish(records), appends_for(records)

        def finish(connection: Connection) -> list[str]:
            ((found,),) = _rows_of(self._context, connection, "finish", **values)
            refused = msgspec.json.decode(found, type=list[str])
            held = (run for run in records if run.id not in refused)
            self._key_values.append_on(connection, appends_for(held) if refused else appends)
            return refused

        return self._context.call(finish, atomic=bool(appends))


class PostgresHistory(SqlHistory):
    """Vacuums the busiest tables when it is asked to compact."""

    def compact(self) -> None:
        self._context.ensure_migrated()
        cast(PostgresDatabase, self._context.database).vacuum(_VACUUM)


def _claimed_runs(rows: Iterable[tuple[Any, ...]], node: Node, now: int, token: int) -> list[Run]:
    """Build runs from the rows of `claim.sql`, in the order of their queues."""
    found = [
        _decode_run(whole)
        if whole
        else Run(
            run_id,
            job,
            due,
            queue,
            ready_at,
            "running",
            failover=failover,
            attempt=1,
            token=token,
            node=node.id,
            started=now,
            payload=payload,
            meta=meta,
        )
        for run_id, job, due, queue, ready_at, failover, payload, meta, whole in rows
    ]
    return sorted(found, key=_PLACE_IN_QUEUE)


def _values_to_finish(records: list[Run]) -> dict[str, object]:
    """The values for `finish.sql`."""
    packed, single = pack(records)
    (((job, token), size),) = Counter(map(attrgetter("job", "token"), records)).most_common(1)
    if size < _FEWEST_FOUND_BY_CLAIM:
        job = ""
    return {
        "count": len(records),
        "ids": "\n".join([run.id for run in records]),
        "tokens": as_json([run.token for run in records])[1:-1].replace(",", "\n"),
        "claim_job": job,
        "claim_token": token,
        "other_ids": "\n".join([run.id for run in records if run.token != token or run.job != job]),
        "blocks": as_json([replace(block, ids="", fields="") for block in packed]),
        "block_ids": "\n".join([block.ids for block in packed]),
        "block_fields": "\n".join([block.fields for block in packed]),
        "runs": as_json(single),
    }


def _call(context: SqlContext, statement: str, result: type[T], **values: object) -> T:
    """Run a file of `statements/` as a call of its own, and decode the JSON that it returns."""
    rows = context.call(lambda connection: _rows_of(context, connection, statement, **values))
    return msgspec.json.decode(rows[0][0], type=result)


def _rows_of(
    context: SqlContext, connection: Connection, statement: str, **values: object
) -> list[tuple[Any, ...]]:
    """Run a file of `statements/`."""
    values.update(
        namespace=context.namespace,
        channel=_server_channel(context),
        defaults=_default_row(context),
        now=context.clock() if context.clock else None,
    )
    # Straight to the driver: SQLAlchemy's result objects would cost as much as a small batch.
    sql = qualified(connection, _read_statement(statement))
    return driver_of(connection).execute(sql, values, binary=True).fetchall()


@cache
def _read_statement(name: str) -> str:
    template = (files(__package__) / "statements" / f"{name}.sql").read_text("utf-8")
    # psycopg parses a statement of more than 4,096 bytes anew at each call.
    lines = (line.strip() for line in template.splitlines())
    return "\n".join(line for line in lines if not line.startswith("--")).format(**_FRAGMENTS)


@built_once
def _server_channel(context: SqlContext) -> str:
    """The name of the namespace's channel for LISTEN and NOTIFY."""
    return f"onbeat_{fingerprint(context.namespace)}"


@built_once
def _default_row(context: SqlContext) -> str:
    """A run's row as JSON, which supplies the columns that a run's own JSON leaves out."""
    return as_json(context.row(Run("", "", 0, "", 0)))


POSTGRES_PARTS = SqlParts(
    notifier=PostgresNotifier,
    limits=PostgresLimits,
    partitions=PostgresPartitions,
    queue=PostgresQueue,
    schedules=PostgresSchedules,
    attempts=PostgresAttempts,
    history=PostgresHistory,
    transfer=PostgresTransfer,
)
