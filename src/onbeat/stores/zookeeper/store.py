"""The ZooKeeper store: the memory store's operations, run on a copy that a shared log keeps.

Also here is what lies outside that log: wake-ups, the list of namespaces, and who may see one.

An expired session costs nothing, since only `node_timeout` ends a node. When the backlog is full,
nodes keep working, but a job with `overlap="allow"` waits for its earlier runs. A node that joins
with an account makes an open namespace private.
"""

import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from threading import Event
from typing import Concatenate, NoReturn, ParamSpec, TypeAlias, TypeVar
from urllib.parse import unquote

from kazoo.exceptions import ConnectionLoss, NoAuthError, NoNodeError
from kazoo.security import CREATOR_ALL_ACL, OPEN_ACL_UNSAFE

from onbeat._core.batches import batch_of
from onbeat._core.operations import (
    CatalogUpdate,
    Channel,
    FireResult,
    Firing,
    HeartbeatResult,
    InsertParams,
    Record,
    ServerInfo,
    WakeUp,
)
from onbeat._core.records import KvEntry, Node
from onbeat.stores.protocols import StoreOptions, not_sql
from onbeat.stores.upgrading import refuse_if_too_old
from onbeat.stores.urls import StoreUrl
from onbeat.stores.zookeeper.connection import ZookeeperCall, ZookeeperConnection, children
from onbeat.stores.zookeeper.log import CHANNELS, Log
from onbeat.stores.zookeeper.records import SizeLimits
from onbeat.stores.zookeeper.replica import DraftStore, Replica, ReplicaWorker

P = ParamSpec("P")
T = TypeVar("T")
_Operation: TypeAlias = Callable[Concatenate[DraftStore, P], T]
_Method: TypeAlias = Callable[Concatenate["ZookeeperStore", P], T]

# The znode that puts a namespace on the list of those in use. The log cannot serve for that,
# because a mere read creates the log, and it is too large to load for a listing.
_MARK = "used"
_BATCH = 200
_VERSION = re.compile(r"version: (\d+(?:\.\d+)+)")
# Watches go with their connection, and not always with notice.
_SECONDS_BETWEEN_LOOKS = 5
# How many deadlines a call may take that carries thousands of jobs.
_BULK_DEADLINES = 10


def _on_replica(
    operation: _Operation[P, T], *, timed: bool = True, deadlines: int = 1
) -> _Method[P, T]:
    """Turn one of the memory store's operations into a method that runs it on the replica."""

    def method(store: "ZookeeperStore", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return store._ask(lambda draft: operation(draft, *args, **kwargs), timed, deadlines)

    return method


def _listing(operation: _Operation[P, T]) -> _Method[P, T]:
    """Do as `_on_replica`, for an operation that neither writes nor tells the time."""
    return _on_replica(operation, timed=False)


def _limited(operation: _Operation[P, T]) -> _Method[P, T]:
    """Do as `_on_replica`, for an operation that brings new work, which a full store refuses."""

    def method(store: "ZookeeperStore", /, *args: P.args, **kwargs: P.kwargs) -> T:
        admit = store._limits.admit
        return store._ask(
            lambda draft: admit(draft.records, lambda: operation(draft, *args, **kwargs))
        )

    return method


class ZookeeperStore:
    """A `Store` on ZooKeeper. The protocol describes each operation."""

    def __init__(self, url: StoreUrl, options: StoreOptions) -> None:
        connection = self._connection = ZookeeperConnection(url, options.deadline)
        self._namespace = options.namespace
        self._log = Log(url, connection.chroot, options.namespace)
        self._limits = SizeLimits(url, connection.settings)
        new_replica = partial(Replica, connection, self._log, self._limits, options)
        self._worker = ReplicaWorker(connection, new_replica)

    migrate = _listing(DraftStore.migrate)
    controls = _listing(DraftStore.controls)
    revision = _listing(DraftStore.revision)
    jobs = _listing(DraftStore.jobs)
    schedules = _listing(DraftStore.schedules)
    kv_entries = _listing(DraftStore.kv_entries)
    runs = _listing(DraftStore.runs)
    count = _listing(DraftStore.count)
    waiting = _listing(DraftStore.waiting)
    history_groups = _listing(DraftStore.history_groups)
    finished = _listing(DraftStore.finished)
    run = _listing(DraftStore.run)
    running = _listing(DraftStore.running)
    busy_shards = _listing(DraftStore.busy_shards)
    pending_id = _listing(DraftStore.pending_id)
    live_ids = _listing(DraftStore.live_ids)
    count_live = _listing(DraftStore.count_live)
    fronts = _listing(DraftStore.fronts)
    scan = _listing(DraftStore.scan)
    last_token = _listing(DraftStore.last_token)

    catalog = _on_replica(DraftStore.catalog, deadlines=_BULK_DEADLINES)
    members = _on_replica(DraftStore.members)
    queue_sizes = _on_replica(DraftStore.queue_sizes)
    limit_entries = _on_replica(DraftStore.limit_entries)
    expired = _on_replica(DraftStore.expired)
    renew = _on_replica(DraftStore.renew)
    end_node = _on_replica(DraftStore.end_node)
    forget_nodes = _on_replica(DraftStore.forget_nodes)
    drop_schedule = _on_replica(DraftStore.drop_schedule)
    move_schedules = _on_replica(DraftStore.move_schedules)
    append_messages = _on_replica(DraftStore.append_messages)
    write_kv = _on_replica(DraftStore.write_kv)
    write_kv_for = _on_replica(DraftStore.write_kv_for)
    swap_kv = _on_replica(DraftStore.swap_kv)
    acquire_due = _on_replica(DraftStore.acquire_due)
    claim = _on_replica(DraftStore.claim)
    complete = _on_replica(DraftStore.complete)
    take_key = _on_replica(DraftStore.take_key)
    set_progress = _on_replica(DraftStore.set_progress)
    cancel = _on_replica(DraftStore.cancel)
    cancel_by_key = _on_replica(DraftStore.cancel_by_key)
    reschedule = _on_replica(DraftStore.reschedule)
    delete_history = _on_replica(DraftStore.delete_history)
    prune_history = _on_replica(DraftStore.prune_history)
    prune_limit_entries = _on_replica(DraftStore.prune_limit_entries)
    expire = _on_replica(DraftStore.expire)
    unload = _on_replica(DraftStore.unload)
    raise_tokens = _on_replica(DraftStore.raise_tokens)

    enqueue = _limited(DraftStore.enqueue)
    put_schedules = _limited(DraftStore.put_schedules)
    retry = _limited(DraftStore.retry)

    def enqueue_if(
        self,
        guard: KvEntry,
        entries: Sequence[KvEntry],
        inserts: Sequence[InsertParams],
        connection: object = None,
    ) -> KvEntry | None:
        # The end of a batch is no new work, so a full store takes it.
        as_method = _limited if inserts and batch_of(inserts[0].run.id) else _on_replica
        return as_method(DraftStore.enqueue_if)(self, guard, entries, inserts, connection)

    def load(self, records: Sequence[Record]) -> list[str]:
        def load_within_limits(draft: DraftStore) -> list[str]:
            left_out = draft.load(records)
            self._limits.refuse_excess(draft.records)
            return left_out

        return self._ask(load_within_limits)

    def stored_format(self) -> int:
        with self._connection.call() as call:
            return self._log.stored_format(call)

    def namespaces(self) -> list[str]:
        # Asking the replica would create the log, or upgrade it.
        version = self.stored_format()
        refuse_if_too_old(self._log.url, version)
        is_used = version > 0 and self._ask(lambda draft: draft.records.is_used(), timed=False)
        with self._connection.call() as call:
            found = _used_namespaces(call, self._log.root)
        return sorted(found | {self._namespace} if is_used else found)

    def server_info(self) -> ServerInfo:
        version = self.stored_format()
        settings = self._connection.settings
        limits = {"max_pending": settings.max_pending, "max_history": settings.max_history}
        with self._connection.call() as call:
            return ServerInfo(_server_name(call), version, limits=limits)

    def join(self, node: Node) -> HeartbeatResult:
        heartbeat = self._ask(lambda draft: draft.join(node))
        self._mark_used()
        if self._connection.settings.private_nodes:
            with self._connection.call() as call:
                _make_private(call, self._log.root)
        return heartbeat

    def update_catalog(self, update: CatalogUpdate) -> bool:
        if updated := self._ask(
            lambda draft: draft.update_catalog(update), deadlines=_BULK_DEADLINES
        ):
            self._mark_used()
        return updated

    def fire(self, node: Node | None, firings: Sequence[Firing], blocked_reason: str) -> FireResult:
        def fire_within_limits(draft: DraftStore) -> FireResult:
            allowed = self._limits.limit_firings(draft.records, firings)
            return draft.fire(node, allowed, blocked_reason)

        return self._ask(fire_within_limits)

    def migration_script(self) -> None:
        return None

    def transaction(self, limit: float) -> NoReturn:
        raise not_sql("transaction()")

    def compact(self) -> None:
        pass

    def listen(self) -> "ZookeeperListener":
        # Or the creation of the znodes would count as a wake-up.
        self.migrate()
        return ZookeeperListener(self._connection, self._log.root)

    def close(self) -> None:
        self._worker.finish()
        self._connection.close()

    def _mark_used(self) -> None:
        with self._connection.call() as call:
            path = f"{self._log.root}/{_MARK}"
            call.repeatable(lambda: call.result(call.kazoo.ensure_path_async(path)))

    def _ask(
        self, operation: Callable[[DraftStore], T], timed: bool = True, deadlines: int = 1
    ) -> T:
        seconds = self._connection.deadline * deadlines
        return self._worker.ask(operation, timed=timed, seconds=seconds)


class ZookeeperListener:
    """A `Listener` that watches the znode of each channel."""

    def __init__(self, connection: ZookeeperConnection, root: str) -> None:
        self._connection = connection
        self._root = root
        touched = self._touched = Event()
        # Not a method, through which kazoo would keep a forgotten connection open.
        self._watch = lambda event: touched.set()
        self._heard = self._look()

    def wait(self, seconds: float) -> set[WakeUp]:
        until = time.monotonic() + seconds
        while True:
            touched = self._touched.wait(min(until, self._look_at) - time.monotonic())
            if touched or time.monotonic() >= self._look_at:
                before, self._heard = self._heard, self._look()
                if woken := [each for each in CHANNELS if self._heard[each] != before[each]]:
                    return set(woken)
            if time.monotonic() >= until:
                return set()

    def close(self) -> None:
        pass

    def _look(self) -> dict[Channel, int | None]:
        self._touched.clear()
        self._look_at = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        with self._connection.call() as call:
            return call.repeatable(lambda: self._last_writes(call))

    def _last_writes(self, call: ZookeeperCall) -> dict[Channel, int | None]:
        """Return the id of each channel's last write, and watch for the next."""
        paths = [f"{self._root}/{channel}" for channel in CHANNELS]
        requests = [call.kazoo.exists_async(path, self._watch) for path in paths]
        stats = zip(CHANNELS, map(call.result, requests), strict=True)
        return {channel: stat.mzxid if stat else None for channel, stat in stats}


def _make_private(call: ZookeeperCall, root: str) -> None:
    """Close a namespace that was created open. A znode keeps its ACL when it is rewritten.

    An ACL that somebody has chosen stays. The root is last, so that an interrupted pass is redone.
    """

    def close(paths: list[str]) -> None:
        call.extend()
        reads = [(call.kazoo.get_acls_async(path), path) for path in paths]
        still_open = []
        for read, path in reads:
            with suppress(NoNodeError, NoAuthError):
                acl, stat = call.result(read)
                if acl == OPEN_ACL_UNSAFE:
                    still_open.append((path, stat.numChildren))
        for path, has_children in still_open:
            if has_children:
                below = [f"{path}/{name}" for name in children(call, path)]
                for start in range(0, len(below), _BATCH):
                    close(below[start : start + _BATCH])
        for write in [call.kazoo.set_acls_async(path, CREATOR_ALL_ACL) for path, _ in still_open]:
            with suppress(NoNodeError, NoAuthError):
                call.result(write)

    call.repeatable(lambda: close([root]))


def _used_namespaces(call: ZookeeperCall, root: str) -> set[str]:
    """List the used namespaces beside the one at `root`, as far as this account may see."""
    parent = root.rpartition("/")[0]

    def marked(names: list[str]) -> set[str]:
        requests = [call.kazoo.exists_async(f"{parent}/{name}/{_MARK}") for name in names]
        found = set()
        for name, request in zip(names, requests, strict=True):
            with suppress(NoAuthError):
                if call.result(request):
                    found.add(unquote(name))
        return found

    try:
        names = children(call, parent)
    except NoAuthError:
        return set()
    return call.repeatable(lambda: marked(names))


def _server_name(call: ZookeeperCall) -> str:
    """Name the server, with its version unless the `srvr` command is turned off."""
    with suppress(ConnectionLoss, OSError):
        if found := _VERSION.search(call.kazoo.command(b"srvr")):
            return f"ZooKeeper {found[1]}"
    return "ZooKeeper"
