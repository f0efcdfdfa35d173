"""The one store for all SQL databases, which passes each operation to the part for its subject."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from onbeat._core.limits import LimitEntry
from onbeat._core.operations import (
    CancelResult,
    Catalog,
    CatalogUpdate,
    ClaimRequest,
    ClaimResult,
    DueJobs,
    DynamicSchedule,
    Effects,
    EntryKey,
    Envelope,
    ExpiredRuns,
    FinishedRun,
    FireResult,
    Firing,
    HeartbeatResult,
    HistoryGroup,
    InsertParams,
    Membership,
    QueueSize,
    Record,
    RecordKind,
    RunPosition,
    ScanCursor,
    ScanPage,
    ServerInfo,
    WaitingRun,
    When,
)
from onbeat._core.partitions import NameRange
from onbeat._core.records import Job, KvEntry, Node, NodeStatus, Run, RunState
from onbeat.stores.protocols import FORMAT, Listener, Transaction
from onbeat.stores.sql import tables
from onbeat.stores.sql.attempts import SqlAttempts
from onbeat.stores.sql.catalog import SqlCatalog, SqlKeyValues
from onbeat.stores.sql.context import SqlContext, SqlNotifier
from onbeat.stores.sql.history import SqlHistory
from onbeat.stores.sql.limits import SqlLimits
from onbeat.stores.sql.partitions import SqlPartitions
from onbeat.stores.sql.queue import SqlQueue
from onbeat.stores.sql.schedules import SqlSchedules
from onbeat.stores.sql.transactions import HandlerTransaction
from onbeat.stores.sql.transfer import SqlTransfer


class SqlParts(NamedTuple):
    """The classes of a store's parts. A dialect names only those that it replaces.

    The defaults do each operation as an ordinary transaction.
    """

    notifier: type[SqlNotifier] = SqlNotifier
    limits: type[SqlLimits] = SqlLimits
    partitions: type[SqlPartitions] = SqlPartitions
    queue: type[SqlQueue] = SqlQueue
    schedules: type[SqlSchedules] = SqlSchedules
    attempts: type[SqlAttempts] = SqlAttempts
    history: type[SqlHistory] = SqlHistory
    transfer: type[SqlTransfer] = SqlTransfer


class SqlStore:
    """A `Store` on an SQL database. That protocol says what each operation promises."""

    def __init__(self, context: SqlContext, parts: SqlParts) -> None:
        # `borrowing` uses the attributes that are not private.
        self.context = context
        self.parts = parts
        self._notifier = parts.notifier(context)
        self._catalog = SqlCatalog(context, self._notifier)
        self._key_values = SqlKeyValues(context)
        self._limits = parts.limits(context)
        self._partitions = parts.partitions(context)
        self.queue = parts.queue(context, self._notifier, self._limits, self._partitions)
        self._schedules = parts.schedules(context, self._notifier, self._catalog, self.queue)
        self.attempts = parts.attempts(
            context, self._catalog, self.queue, self._schedules, self._key_values
        )
        self._history = parts.history(context, self.queue)
        self._transfer = parts.transfer(context, self.queue)

    # The store as a whole

    def stored_format(self) -> int:
        return tables.stored_format(self.context.database)

    def migrate(self) -> int:
        version = self.context.migrate()
        tables.check_rights_on_new_tables(self.context.database)
        return version

    def migration_script(self) -> str:
        return tables.migration_script(self.context.database)

    def server_info(self) -> ServerInfo:
        version = self.stored_format()
        database = self.context.database
        server, settings = database.call(database.describe, inspects=True)
        if version < FORMAT:
            # The search reads tables that may not be there yet.
            return ServerInfo(server, version, settings)
        blocker = database.vacuum_blocker(self.context.namespace, self.context.now)
        has_alembic = database.call(tables.shares_schema_with_alembic, inspects=True)
        return ServerInfo(server, version, settings, blocker, has_alembic)

    @contextmanager
    def transaction(self, limit: float) -> Iterator[Transaction]:
        self.context.ensure_migrated()
        database = self.context.database
        with database.handler_connection(limit) as connection:
            yield HandlerTransaction(database, connection, self.attempts.complete_on)

    def listen(self) -> Listener | None:
        return self._notifier.listen()

    def close(self) -> None:
        self.context.database.close()

    # Nodes and the catalog

    def join(self, node: Node) -> HeartbeatResult:
        # The format may have changed while this node was frozen.
        self.migrate()
        return self._catalog.join(node)

    def renew(self, node: Node) -> HeartbeatResult:
        return self._catalog.renew(node)

    def end_node(self, node_id: str, state: NodeStatus, seen: int | None) -> bool:
        return self._catalog.end_node(node_id, state, seen)

    def forget_nodes(self, node_ids: Sequence[str]) -> None:
        self._catalog.forget_nodes(node_ids)

    def members(self) -> Membership:
        return self._catalog.members()

    def catalog(self) -> Catalog:
        return self._catalog.catalog()

    def controls(self) -> str:
        return self._catalog.controls()

    def revision(self) -> int:
        return self._catalog.revision()

    def namespaces(self) -> list[str]:
        return self._catalog.namespaces()

    def update_catalog(self, update: CatalogUpdate) -> bool:
        return self._catalog.update_catalog(update)

    # Key-value entries

    def kv_entries(self, bucket: str, first: str, limit: int) -> list[KvEntry]:
        return self._key_values.entries(bucket, first, limit)

    def write_kv(self, entries: Sequence[KvEntry], /) -> None:
        self._key_values.write(entries)

    def write_kv_for(self, run: Run, entries: Sequence[KvEntry], /) -> bool:
        return self.attempts.write_kv_for(run, entries)

    def swap_kv(self, guard: KvEntry, entries: Sequence[KvEntry], /) -> bool:
        return self._key_values.swap(guard, entries)

    # Jobs and dynamic schedules

    def jobs(self, after: str, limit: int) -> list[Job]:
        return self._schedules.jobs(after, limit)

    def schedules(self, job: str, first: str, limit: int) -> list[Job]:
        return self._schedules.schedules(job, first, limit)

    def put_schedules(self, schedules: Sequence[DynamicSchedule]) -> None:
        self._schedules.put_schedules(schedules)

    def drop_schedule(self, job: str, key: str) -> bool:
        return self._schedules.drop_schedule(job, key)

    def move_schedules(self, old_name: str, new_name: str, limit: int) -> bool:
        return self._schedules.move_schedules(old_name, new_name, limit)

    def append_messages(self, messages: Sequence[Envelope]) -> None:
        self._schedules.append_messages(messages)

    def acquire_due(self, node: Node, limit: int, hold: int) -> DueJobs:
        return self._schedules.acquire_due(node, limit, hold)

    def fire(self, node: Node | None, firings: Sequence[Firing], blocked_reason: str) -> FireResult:
        return self._schedules.fire(node, firings, blocked_reason)

    # Pending runs

    def enqueue(
        self, inserts: Sequence[InsertParams], wake: bool, connection: object = None
    ) -> list[str]:
        return self.queue.enqueue(inserts, wake, connection)

    def enqueue_if(
        self,
        guard: KvEntry,
        entries: Sequence[KvEntry],
        inserts: Sequence[InsertParams],
        connection: object = None,
    ) -> KvEntry | None:
        swap = partial(self._key_values.swap_in, guard=guard, entries=entries)
        return self.queue.enqueue_if(swap, inserts, connection)

    def live_ids(self, first: str, end: str, limit: int) -> list[str]:
        return self.queue.live_ids(first, end, limit)

    def count_live(self, first: str, end: str) -> int:
        return self.queue.count_live(first, end)

    def pending_id(self, job: str, key: str, connection: object = None) -> str | None:
        return self.queue.pending_id(job, key, connection)

    def cancel_by_key(self, job: str, key: str, connection: object = None) -> CancelResult:
        return self.queue.cancel_by_key(job, key, connection)

    def reschedule(self, job: str, key: str, when: When, connection: object = None) -> bool:
        return self.queue.reschedule(job, key, when, connection)

    def waiting(self, queue: str, after: RunPosition | None, limit: int) -> list[Run]:
        return self.queue.waiting(queue, after, limit)

    def queue_sizes(self, cap: int) -> list[QueueSize]:
        return self.queue.sizes(cap)

    def fronts(self, ranges: Sequence[NameRange], count: int) -> list[list[WaitingRun]]:
        return self.context.call(lambda own: self._partitions.fronts(own, ranges, count))

    # Limits

    def limit_entries(self, keys: Sequence[EntryKey]) -> list[LimitEntry]:
        return self.context.call(lambda own: self._limits.read(own, keys, self.context.now(own)))

    def prune_limit_entries(self, limit: int) -> int:
        return self._limits.prune(limit)

    # Attempts

    def claim(
        self, node: Node, requests: Sequence[ClaimRequest], survey: bool = True
    ) -> ClaimResult:
        return self.attempts.claim(node, requests, survey)

    def running(self, node_ids: Sequence[str]) -> list[Run]:
        return self.attempts.running(node_ids)

    def take_key(self, run: Run, /) -> bool:
        return self.attempts.take_key(run)

    def set_progress(self, runs: Sequence[Run], /) -> None:
        self.attempts.set_progress(runs)

    def complete(
        self, runs: Sequence[Run], effects: Mapping[str, Effects] | None = None, /
    ) -> list[str]:
        return self.attempts.complete(runs, effects or {})

    def cancel(self, run_id: str, reason: str, effects: Effects | None = None) -> CancelResult:
        return self.attempts.cancel(run_id, reason, effects)

    def expired(self, limit: int) -> ExpiredRuns:
        return self.attempts.expired(limit)

    def expire(self, runs: Sequence[Run], effects: Mapping[str, Effects], /) -> list[str]:
        return self.attempts.expire(runs, effects)

    def retry(self, runs: Sequence[Run], reservations: Sequence[LimitEntry] = (), /) -> list[str]:
        return self.attempts.retry(runs, reservations)

    # Listings and the history

    def run(self, run_id: str) -> Run | None:
        return self._history.run(run_id)

    def runs(
        self, job: str | None, state: RunState | None, before: RunPosition | None, limit: int
    ) -> list[Run]:
        return self._history.runs(job, state, before, limit)

    def count(self, job: str | None, state: RunState, cap: int) -> int:
        return self._history.count(job, state, cap)

    def busy_shards(self, job: str, shards: Sequence[int]) -> set[int]:
        return self._history.busy_shards(job, shards)

    def history_groups(self) -> list[HistoryGroup]:
        return self._history.groups()

    def finished(self, since: int, before: int, limit: int) -> list[FinishedRun]:
        return self._history.finished(since, before, limit)

    def prune_history(self, before: int, limit: int) -> int:
        return self._history.prune(before, limit)

    def delete_history(self, run_ids: Sequence[str]) -> int:
        return self._history.delete(run_ids)

    def compact(self) -> None:
        self._history.compact()

    # Copies and backups

    def scan(self, kind: RecordKind, cursor: ScanCursor, limit: int, size: int) -> ScanPage:
        return self._transfer.scan(kind, cursor, limit, size)

    def load(self, records: Sequence[Record]) -> list[str]:
        return self._transfer.load(records)

    def unload(self, records: Sequence[Record]) -> None:
        self._transfer.unload(records)

    def last_token(self) -> int:
        return self._transfer.last_token()

    def raise_tokens(self, floor: int) -> None:
        self._transfer.raise_tokens(floor)
