"""The Redis store, its listener, and its guard against running out of memory.

Most operations only run the script of their name.

A small Redis fills in seconds, and may have no node at all. So the store trims the history itself,
as outcomes are written and when a write is refused.

Wake-ups use the channel `onbeat:{namespace}:signals`, and the keys have the same prefix:

    meta                                  The format, revision, controls and last token
    nodes                                 Nodes and their leases
    manifests, manifest:ID                The sets of jobs that nodes declare
    names, plans, cursors, memos, wake    Jobs and dynamic schedules
    schedules, payloads,
    schedule_wake, schedule_times         The rest of dynamic schedules
    notes, note_index                     Key-value entries
    live, live_index, live_counts,
    queue, claims, keys                   Pending and running runs
    flow, flow_index                      Rates, holds, unique keys and partitions' turns
    history, history_index, history_ages  Finished runs
"""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from threading import Lock
from typing import Any, NoReturn, cast

import msgspec

from onbeat._core.batches import appends_for
from onbeat._core.definitions import Manifest, encode
from onbeat._core.errors import StoreError
from onbeat._core.forks import reset_after_fork
from onbeat._core.limits import LimitEntry
from onbeat._core.operations import (
    MOST_ARRIVALS,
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
    HistoryCut,
    HistoryGroup,
    InsertParams,
    Membership,
    QueueHead,
    QueueSize,
    Record,
    RecordKind,
    RunPosition,
    ScanCursor,
    ScanPage,
    ServerInfo,
    WaitingRun,
    WakeUp,
    When,
    read_wake_up,
)
from onbeat._core.partitions import NameRange, all_partitions, job_of_partitions
from onbeat._core.records import (
    FINISHED_STATES,
    HISTORY_BUCKET,
    LAST_CUT_KEY,
    RESTARTED,
    Job,
    KvEntry,
    Node,
    NodeStatus,
    Run,
    RunState,
    as_running,
    text_size,
)
from onbeat._policy import retention
from onbeat.stores import protocols, upgrading
from onbeat.stores.protocols import (
    CANCELLED_BY_KEY,
    REPLACED,
    SUPERSEDED,
    UNSCHEDULED,
    Store,
    StoreOptions,
    merge_run_pages,
    not_sql,
    starts_of,
)
from onbeat.stores.redis import scripts
from onbeat.stores.redis.scripts import Scripts, is_write
from onbeat.stores.redis.server import Server

log = logging.getLogger("onbeat")

# A set outside every namespace's slot, so no script touches it, and an account may be denied it.
_NAMESPACES = "onbeat:namespaces"
# A script holds up the whole server, so it weighs only about this many runs at a time.
_RUNS_WEIGHED_AT_ONCE = 2000
# A full server refuses these scripts before they have written anything.
_REFUSED_WHEN_FULL = {"enqueue", "put_schedules", "retry"}

# The bytes of a finished run with no arguments and no result.
_RECORD_BYTES = 700
_BYTES_BETWEEN_MEMORY_CHECKS = 256 * 1024
_RUNS_DELETED_AT_ONCE = 1000
_END_OF_TIME = 10**15
# After a count of the history that found nothing to delete.
_SECONDS_BEFORE_RECOUNT = 5.0
_SECONDS_BETWEEN_WARNINGS = 600.0

_decode_node = msgspec.json.Decoder(Node).decode


class RedisStore:
    """A `Store` on Redis or Valkey. The protocol describes each operation."""

    def __init__(self, server: Server, options: StoreOptions) -> None:
        self._server = server
        self._scripts = Scripts(server, options)
        self._namespace = options.namespace
        self._migrated = False
        self._memory_guard = _MemoryGuard(
            partial(server.if_allowed, self._scripts.key, "INFO", "memory")
        )

    # Lifecycle

    def stored_format(self) -> int:
        meta = self._scripts.key + b"meta"
        stored = self._server.read(meta, "HMGET", meta, "format", "oldest_reader")
        version, oldest_reader = (int(each or 0) for each in stored)
        protocols.refuse_if_too_new(self._server.url, version, oldest_reader)
        return version

    def migrate(self) -> int:
        self._server.refuse_if_unfit(self._scripts.key)
        ours = (protocols.FORMAT, protocols.OLDEST_READER)
        found, oldest_reader, leased = self._scripts.run("migrate", ours)
        url, version = self._server.url, int(found)
        protocols.refuse_if_too_new(url, version, int(oldest_reader))
        upgrading.refuse_if_old_nodes(url, version, [(self._namespace, each) for each in leased])
        if version < protocols.FORMAT:
            upgrading.log_upgraded(url, version)
        self._migrated = True
        return max(version, protocols.FORMAT)

    def migration_script(self) -> None:
        return None

    def server_info(self) -> ServerInfo:
        version = self.stored_format()
        server, settings = self._server.describe(self._scripts.key)
        return ServerInfo(server, version, settings)

    def namespaces(self) -> list[str]:
        own = [self._namespace] if self._scripts.run("is_used", ()) else []
        listed = self._server.if_allowed(_NAMESPACES.encode(), "SMEMBERS", _NAMESPACES)
        return sorted({*own, *(listed or ())})

    def compact(self) -> None:
        pass

    def transaction(self, limit: float) -> NoReturn:
        raise not_sql("transaction()")

    def listen(self) -> "RedisListener":
        return RedisListener(self._server, self._scripts.prefix + "signals")

    def close(self) -> None:
        self._server.close()

    # Nodes

    def join(self, node: Node) -> HeartbeatResult:
        # A node also joins after the server has lost its data, and the format with it.
        self.migrate()
        now, alive, revision = self._run("join", node)
        self._mark_used()
        return HeartbeatResult(now, bool(alive), revision)

    def renew(self, node: Node) -> HeartbeatResult:
        now, alive, revision = self._run("renew", (node.id, node.skew))
        return HeartbeatResult(now, bool(alive), revision)

    def end_node(self, node_id: str, state: NodeStatus, seen: int | None) -> bool:
        return bool(self._run("end_node", (node_id, state, seen)))

    def forget_nodes(self, node_ids: Sequence[str]) -> None:
        self._run("forget_nodes", node_ids)

    def members(self) -> Membership:
        now, nodes, manifests = self._run("members", ())
        ordered = sorted(map(_decode_node, nodes), key=lambda node: node.id)
        return Membership(now, ordered, sorted(manifests))

    # Catalog

    def catalog(self) -> Catalog:
        while True:
            ids = self.members().manifests
            # The script may only read the keys that it is given, and refuses if they have changed.
            if answer := self._run("catalog", ids, ids):
                now, revision, entries, controls = answer
                manifests: dict[str, Manifest] = {
                    manifest: scripts.pairs(flat)
                    for manifest, flat in zip(ids, entries, strict=True)
                }
                return Catalog(now, revision, manifests, controls)

    def controls(self) -> str:
        return str(self._run("controls", ()))

    def revision(self) -> int:
        return int(self._run("revision", ()))

    def update_catalog(self, update: CatalogUpdate) -> bool:
        request = {
            "revision": update.revision,
            "jobs": update.jobs,
            "drop": update.drop,
            "add": list(update.add.items()),
            "controls": update.controls,
            "delete": update.delete,
        }
        if updated := bool(self._run("update_catalog", request, [*update.drop, *update.add])):
            self._mark_used()
        return updated

    def jobs(self, after: str, limit: int) -> list[Job]:
        return scripts.decode_jobs(*self._run("jobs", (after, limit)))

    # Schedules

    def schedules(self, job: str, first: str, limit: int) -> list[Job]:
        return scripts.decode_jobs(*self._run("schedules", (job, first, limit)))

    def put_schedules(self, schedules: Sequence[DynamicSchedule]) -> None:
        request = [
            (scripts.job_id(each.job, each.key), each.stored_definition, each.payload)
            for each in schedules
        ]
        self._run("put_schedules", (request, f"{RESTARTED}\n"))

    def drop_schedule(self, job: str, key: str) -> bool:
        return bool(self._run("drop_schedule", scripts.job_id(job, key)))

    def append_messages(self, messages: Sequence[Envelope]) -> None:
        self._run("append_messages", scripts.encode_messages(messages))

    def move_schedules(self, old_name: str, new_name: str, limit: int) -> bool:
        return bool(self._run("move_schedules", (old_name, new_name, limit)))

    def acquire_due(self, node: Node, limit: int, hold: int) -> DueJobs:
        now, earliest, columns = self._run("acquire_due", (node.id, limit, hold), [node.manifest])
        return DueJobs(now, scripts.decode_jobs(columns, [now + hold] * len(columns[0])), earliest)

    def fire(self, node: Node | None, firings: Sequence[Firing], blocked_reason: str) -> FireResult:
        batch = [scripts.encode_firing(firing) for firing in firings]
        request = node.id if node else None, batch, blocked_reason, MOST_ARRIVALS
        return FireResult(*self._run("fire", request))

    def busy_shards(self, job: str, shards: Sequence[int]) -> set[int]:
        counts = self._run("busy_shards", [f"{job}\t{shard}" for shard in shards]) if shards else []
        return {shard for shard, count in zip(shards, counts, strict=True) if count}

    # Queue

    def enqueue(
        self, inserts: Sequence[InsertParams], wake: bool, connection: object = None
    ) -> list[str]:
        batch = list(map(scripts.encode_insert, inserts))
        return list(self._produce("enqueue", (batch, REPLACED, wake, MOST_ARRIVALS), connection))

    def enqueue_if(
        self,
        guard: KvEntry,
        entries: Sequence[KvEntry],
        inserts: Sequence[InsertParams],
        connection: object = None,
    ) -> KvEntry | None:
        expected, *changes = scripts.encode_entries([guard, *entries])
        batch = list(map(scripts.encode_insert, inserts))
        found = self._produce(
            "enqueue_if", (expected, changes, batch, REPLACED, MOST_ARRIVALS), connection
        )
        return KvEntry(guard.bucket, guard.key, found[0]) if found else None

    def live_ids(self, first: str, end: str, limit: int) -> list[str]:
        return list(self._run("live_ids", (first, end, limit)))

    def count_live(self, first: str, end: str) -> int:
        return int(self._run("count_live", (first, end)))

    def pending_id(self, job: str, key: str, connection: object = None) -> str | None:
        run_id: str | None = self._produce("pending_id", f"{job}\t{key}", connection)
        return run_id

    def cancel_by_key(self, job: str, key: str, connection: object = None) -> CancelResult:
        request = (f"{job}\t{key}", CANCELLED_BY_KEY)
        return CancelResult(self._produce("cancel_by_key", request, connection))

    def reschedule(self, job: str, key: str, when: When, connection: object = None) -> bool:
        request = (f"{job}\t{key}", when.millis, when.is_delay)
        return bool(self._produce("reschedule", request, connection))

    def claim(
        self, node: Node, requests: Sequence[ClaimRequest], survey: bool = True
    ) -> ClaimResult:
        starts = None if survey else sorted(starts_of(requests).items())
        request = node.id, requests, starts
        now, token, records, heads, again = self._run("claim", request, [node.manifest])
        runs = [as_running(scripts.decode_run(record), token, now, node.id) for record in records]
        ask_again = {queue: int(at) for queue, at in scripts.pairs(again).items()}
        return ClaimResult(now, runs, [QueueHead(*head) for head in sorted(heads)], ask_again)

    def running(self, node_ids: Sequence[str]) -> list[Run]:
        return scripts.decode_runs(*self._run("running", [dict.fromkeys(node_ids, True)]))

    def take_key(self, run: Run, /) -> bool:
        return bool(self._run("take_key", (run.id, f"{run.token} ", run.key, run.meta or False)))

    def set_progress(self, runs: Sequence[Run], /) -> None:
        self._run("set_progress", [scripts.encode_progress(run) for run in runs])

    def complete(
        self, runs: Sequence[Run], effects: Mapping[str, Effects] | None = None, /
    ) -> list[str]:
        by_id = {run_id: scripts.encode_effects(each) for run_id, each in (effects or {}).items()}
        rows, appends = (
            list(map(scripts.encode_run, runs)),
            scripts.encode_entries(appends_for(runs)),
        )
        refused = list(self._run("complete", (rows, SUPERSEDED, by_id, UNSCHEDULED, appends)))
        if refused and appends:
            # The script has written nothing.
            refused += self.complete([run for run in runs if run.id not in refused], effects)
            return [run.id for run in runs if run.id in refused]
        self._memory_guard.count_written(self, sum(text_size(run) + _RECORD_BYTES for run in runs))
        return refused

    def cancel(self, run_id: str, reason: str, effects: Effects | None = None) -> CancelResult:
        request = (run_id, reason, scripts.encode_effects(effects or Effects()))
        return CancelResult(self._run("cancel", request))

    def expired(self, limit: int) -> ExpiredRuns:
        now, records, earliest = self._run("expired", limit)
        return ExpiredRuns(now, list(map(scripts.decode_run, records)), earliest)

    def expire(self, runs: Sequence[Run], effects: Mapping[str, Effects], /) -> list[str]:
        by_id = {run_id: scripts.encode_effects(each) for run_id, each in effects.items()}
        return list(self._run("expire", ([scripts.encode_run(run) for run in runs], by_id)))

    def retry(self, runs: Sequence[Run], reservations: Sequence[LimitEntry] = (), /) -> list[str]:
        by_run = {each.text: (f"{each.bucket}\t{each.key}", each.until) for each in reservations}
        return list(self._run("retry", ([scripts.encode_run(run) for run in runs], by_run)))

    # Limits

    def limit_entries(self, keys: Sequence[EntryKey]) -> list[LimitEntry]:
        found = self._run("limit_entries", ["\t".join(key) for key in keys])
        return [LimitEntry(keys[at][0], keys[at][1], until, text) for at, until, text in found]

    def prune_limit_entries(self, limit: int) -> int:
        return int(self._run("prune_limit_entries", limit))

    # History

    def run(self, run_id: str) -> Run | None:
        return next(iter(scripts.decode_runs(*self._run("run", run_id))), None)

    def runs(
        self, job: str | None, state: RunState | None, before: RunPosition | None, limit: int
    ) -> list[Run]:
        if state == "running":
            # These have no index. False asks for those of every node.
            matching = (
                run
                for run in scripts.decode_runs(*self._run("running", [False]))
                if job in (None, run.job) and (before is None or (run.due, run.id) < before)
            )
            return merge_run_pages(matching, limit)

        def span(fields: str) -> tuple[str, str]:
            """Return the ends of the range of an index's members that start with these fields."""
            top = f"{fields}\t{before[0]:015}\t{before[1]}" if before else f"{fields}\n"
            return f"({top}", f"[{fields}\t"

        scope = "*" if job is None else f"={job}"
        request = {
            "live": span(scope) if state in (None, "pending") else False,
            "only_pending": state == "pending",
            "final": [
                span(f"{scope}\t{each}") for each in FINISHED_STATES if state in (None, each)
            ],
            "limit": limit,
        }
        return merge_run_pages(scripts.decode_runs(*self._run("runs", request)), limit)

    def count(self, job: str | None, state: RunState, cap: int) -> int:
        return min(int(self._run("count", (state, job))), cap)

    def queue_sizes(self, cap: int) -> list[QueueSize]:
        plain, by_task = self._run("queue_sizes", cap)
        partitioned = [QueueSize(all_partitions(job), *counts) for job, *counts in by_task]
        return [QueueSize(*size) for size in plain] + partitioned

    def waiting(self, queue: str, after: RunPosition | None, limit: int) -> list[Run]:
        job = job_of_partitions(queue)
        name = queue if job is None else f"p\t{job}"
        low = f"[{name}\t{after[0]:015}\t{after[1]}\n" if after else f"[{name}\t"
        records = self._run("waiting", (low, f"({name}\n", limit, job is not None))
        return list(map(scripts.decode_run, records))

    def fronts(self, ranges: Sequence[NameRange], count: int) -> list[list[WaitingRun]]:
        found = self._run("fronts", (ranges, count))
        return [list(map(scripts.decode_waiting, front)) for front in found]

    def history_groups(self) -> list[HistoryGroup]:
        groups, low = [], "[="
        while page := self._run("history_groups", (low, _RUNS_WEIGHED_AT_ONCE)):
            groups += [HistoryGroup(*each) for each in page]
            low = f"[={groups[-1].job}\t{groups[-1].state}\n"
        return groups

    def finished(self, since: int, before: int, limit: int) -> list[FinishedRun]:
        found = []
        for member, at in scripts.pairs(self._run("finished", (since, before, limit))).items():
            job, state, _, run_id = member[1:].split("\t")
            found.append(FinishedRun(int(at), run_id, job, cast(RunState, state)))
        return sorted(found, key=lambda each: (each.at, each.id))

    def delete_history(self, run_ids: Sequence[str]) -> int:
        return int(self._run("delete_history", list(set(run_ids))))

    def prune_history(self, before: int, limit: int) -> int:
        return int(self._run("prune_history", (before, limit)))

    # Key-value

    def kv_entries(self, bucket: str, first: str, limit: int) -> list[KvEntry]:
        prefix = scripts.bucket_prefix(bucket)
        ids, texts = self._run("kv_entries", (f"[{prefix}\t{first}", f"({prefix}\n", limit))
        keys = (each[len(prefix) + 1 :] for each in ids)
        return [KvEntry(bucket, key, text) for key, text in zip(keys, texts, strict=True)]

    def write_kv(self, entries: Sequence[KvEntry]) -> None:
        self._run("write_kv", scripts.encode_entries(entries))

    def write_kv_for(self, run: Run, entries: Sequence[KvEntry], /) -> bool:
        request = run.id, f"{run.token} ", scripts.encode_entries(entries)
        return bool(self._run("write_kv_for", request))

    def swap_kv(self, guard: KvEntry, entries: Sequence[KvEntry], /) -> bool:
        (expected,) = scripts.encode_entries([guard])
        return bool(self._run("swap_kv", (expected, scripts.encode_entries(entries))))

    # Transfers

    def scan(self, kind: RecordKind, cursor: ScanCursor, limit: int, size: int) -> ScanPage:
        following, *page = self._run("scan", (kind, "".join(cursor), limit, size))
        records = list(scripts.decode_records(kind, page))
        return ScanPage(records, (following,) if following else None)

    def load(self, records: Sequence[Record]) -> list[str]:
        return list(self._run("load", scripts.encode_records(records)))

    def unload(self, records: Sequence[Record]) -> None:
        self._run("unload", scripts.encode_records(records))

    def last_token(self) -> int:
        return int(self._run("last_token", ()))

    def raise_tokens(self, floor: int) -> None:
        self._run("raise_tokens", str(floor))

    # Helpers

    def _mark_used(self) -> None:
        """List this namespace for `namespaces`."""
        # On Cluster the set may be on another primary, whose failure must not stop this namespace.
        with suppress(StoreError):
            self._server.if_allowed(_NAMESPACES.encode(), "SADD", _NAMESPACES, self._namespace)

    def _produce(self, script: str, request: object, connection: object) -> Any:
        """Run a script that an SQL store could run in the caller's transaction."""
        if connection is not None:
            raise not_sql("connection=")
        return self._run(script, request)

    def _run(self, script: str, request: object, manifests: Sequence[str] = ()) -> Any:
        """Run a script. If a full server refuses it, delete some history and try once more."""
        try:
            return self._run_once(script, request, manifests)
        except StoreError as error:
            if script not in _REFUSED_WHEN_FULL or "used memory >" not in str(error):
                raise
        self._memory_guard.make_room(self, refused=True)
        return self._run_once(script, request, manifests)

    def _run_once(self, script: str, request: object, manifests: Sequence[str]) -> Any:
        if not self._migrated:
            if is_write(script):
                self.migrate()
            else:
                # Without writing the format: an unfit server can be read, and is left as it was.
                self._migrated = self.stored_format() >= protocols.FORMAT
        return self._scripts.run(script, request, manifests)


class RedisListener:
    """A `Listener` on the namespace's one pub/sub channel, whose messages are wake-ups."""

    def __init__(self, server: Server, channel: str) -> None:
        self._server = server
        # A channel has its namespace's braces, so it leads to the same primary.
        self._key = channel.encode()
        self._primary = server.primary(self._key)
        self._pubsub = self._primary.pubsub()
        try:
            with server.errors():
                self._pubsub.subscribe(channel)
                # Signals count from the server's confirmation.
                if not self._pubsub.parse_response(block=False, timeout=server.deadline):
                    raise TimeoutError(f"no answer within {server.deadline:.3g} s")
        except BaseException:
            self.close()
            raise

    def wait(self, seconds: float) -> set[WakeUp]:
        if self._server.primary(self._key) is not self._primary:
            # The old one may be frozen, and would then seem only to have no news.
            raise self._server.url.failure("another server is the primary now")
        heard: set[WakeUp] = set()
        with self._server.errors():
            while message := self._pubsub.get_message(timeout=0 if heard else seconds):
                if message["type"] == "message":
                    heard.add(read_wake_up(message["data"]))
        return heard

    def close(self) -> None:
        self._pubsub.close()


class _MemoryGuard:
    """Deletes history early when Redis runs short of memory, where it would refuse new tasks."""

    def __init__(self, read_memory: Callable[[], Mapping[str, Any] | None]) -> None:
        """`read_memory` returns that section of INFO, or None if the account may not read it."""
        self._read_memory = read_memory
        self._written = 0
        self._count_at = self._warn_at = -math.inf
        self._after_fork()
        reset_after_fork(self, even_if_missed=True)

    def count_written(self, store: Store, size: int) -> None:
        """Count the bytes of completed runs, and now and then check the server's memory."""
        self._written += size
        if self._written >= _BYTES_BETWEEN_MEMORY_CHECKS:
            self._written = 0
            # The runs are completed, and the caller must hear so whatever happens here.
            with suppress(StoreError):
                self.make_room(store, refused=False)

    def make_room(self, store: Store, *, refused: bool) -> None:
        """Delete history if memory is short. `refused` is whether a write was just turned away."""
        with self._lock:
            memory = self._read_memory() or {}
            used, most = int(memory.get("used_memory", 0)), int(memory.get("maxmemory", 0))
            is_short = retention.is_short_of_memory(used, most) if memory else refused
            if not is_short or (not refused and time.monotonic() < self._count_at):
                return
            groups = store.history_groups()
            kept = retention.room_for_history(groups, used, most, refused=refused)
            excess = retention.excess_in_bytes(groups, kept, slack=False)
            if deleted := _delete_oldest(store, excess):
                self._report(store, deleted, most)
            else:
                self._count_at = time.monotonic() + _SECONDS_BEFORE_RECOUNT

    def _report(self, store: Store, deleted: int, most: int) -> None:
        """Tell the log, and leave an entry for the doctor."""
        if time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            log.warning(
                "Redis is short of memory, so finished runs are deleted early, with their results; "
                "raise maxmemory, or return smaller results"
            )
        with suppress(StoreError):
            cut = HistoryCut(store.members().now, deleted, most)
            store.write_kv([KvEntry(HISTORY_BUCKET, LAST_CUT_KEY, encode(cut))])

    def _after_fork(self) -> None:
        self._lock = Lock()


def _delete_oldest(store: Store, excess: retention.Excess) -> int:
    deleted = since = 0
    while excess and (page := store.finished(since, _END_OF_TIME, _RUNS_DELETED_AT_ONCE)):
        if ids := retention.pick(page, excess):
            deleted += store.delete_history(ids)
        since = page[-1].at + 1
    return deleted
