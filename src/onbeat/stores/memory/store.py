"""The memory store: each operation of `Store`, in plain Python under one lock."""

import time
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from heapq import nsmallest
from itertools import chain, islice, product
from typing import NoReturn

from msgspec.structs import replace

from onbeat._core.batches import appends_for, batch_of
from onbeat._core.definitions import Manifest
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
    JobChange,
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
from onbeat._core.partitions import FIRST_PARTITIONED, NameRange
from onbeat._core.records import (
    LIVE_STATES,
    RESTARTED,
    Job,
    KvEntry,
    Node,
    NodeStatus,
    Run,
    RunState,
    has_expired,
    text_size,
)
from onbeat.stores.inserts import reservation, timed
from onbeat.stores.limited_claims import Taken, take_within_limits
from onbeat.stores.memory import transfer
from onbeat.stores.memory.data import Data, MemoryListener
from onbeat.stores.memory.queues import MemoryQueues
from onbeat.stores.protocols import (
    CANCELLED_BY_KEY,
    FORMAT,
    REPLACED,
    SUPERSEDED,
    UNSCHEDULED,
    StoreOptions,
    merge_run_pages,
    not_sql,
    starts_of,
)


class MemoryStore:
    """A `Store` on one namespace's `Data`. The protocol describes each operation.

    `neighbours` returns the data of the other namespaces at the same URL, by name.
    """

    def __init__(
        self,
        data: Data,
        options: StoreOptions,
        neighbours: Callable[[], Mapping[str, Data]] = dict,
    ) -> None:
        self._namespace = options.namespace
        self._neighbours = neighbours
        self._data = data
        self._lock = data.lock
        self._now = options.clock or (lambda: time.time_ns() // 1_000_000)
        self._queues = MemoryQueues(data, self._now)

    # Lifecycle

    def stored_format(self) -> int:
        return self.migrate()

    def migrate(self) -> int:
        return FORMAT

    def migration_script(self) -> None:
        return None

    def server_info(self) -> ServerInfo:
        return ServerInfo("memory", self.migrate())

    def namespaces(self) -> list[str]:
        known = {**self._neighbours(), self._namespace: self._data}
        return sorted(name for name, data in known.items() if data.is_used())

    def compact(self) -> None:
        pass

    def transaction(self, limit: float) -> NoReturn:
        raise not_sql("transaction()")

    def listen(self) -> MemoryListener:
        return MemoryListener(self._data)

    def close(self) -> None:
        pass

    # Nodes

    def join(self, node: Node) -> HeartbeatResult:
        with self._lock:
            now = self._now()
            stored = self._data.nodes.setdefault(node.id, replace(node, started=now))
            if stored.state == "alive":
                self._data.nodes[node.id] = replace(node, started=stored.started, seen=now)
            return HeartbeatResult(now, stored.state == "alive", self._data.revision)

    def renew(self, node: Node) -> HeartbeatResult:
        with self._lock:
            now, nodes = self._now(), self._data.nodes
            if alive := self._is_alive(node.id):
                nodes[node.id] = replace(nodes[node.id], seen=now, skew=node.skew)
            return HeartbeatResult(now, alive, self._data.revision)

    def end_node(self, node_id: str, state: NodeStatus, seen: int | None) -> bool:
        with self._lock:
            nodes = self._data.nodes
            if not self._is_alive(node_id) or seen not in (None, nodes[node_id].seen):
                return False
            nodes[node_id] = replace(nodes[node_id], state=state)
            return True

    def forget_nodes(self, node_ids: Sequence[str]) -> None:
        with self._lock:
            for node_id in node_ids:
                if not self._is_alive(node_id):
                    self._data.nodes.pop(node_id, None)

    def members(self) -> Membership:
        with self._lock:
            nodes = [node for _, node in sorted(self._data.nodes.items())]
            return Membership(self._now(), nodes, sorted(self._data.manifests))

    def _is_alive(self, node_id: str) -> bool:
        return node_id in self._data.nodes and self._data.nodes[node_id].state == "alive"

    def _declared(self, node: Node) -> Manifest:
        """Return the node's jobs. One that has ended has none."""
        return self._data.manifests.get(node.manifest, {}) if self._is_alive(node.id) else {}

    # Catalog

    def catalog(self) -> Catalog:
        with self._lock:
            data = self._data
            return Catalog(self._now(), data.revision, dict(data.manifests), data.controls)

    def controls(self) -> str:
        return self._data.controls

    def revision(self) -> int:
        with self._lock:
            return self._data.revision

    def update_catalog(self, update: CatalogUpdate) -> bool:
        with self._lock:
            data = self._data
            in_use = {node.manifest for node in data.nodes.values() if node.state == "alive"}
            if data.revision != update.revision or in_use.intersection(update.drop):
                return False
            data.revision += 1
            for manifest in update.drop:
                data.manifests.pop(manifest, None)
            data.manifests.update(update.add)
            if update.controls is not None:
                data.controls = update.controls
            for job in [self._changed(change) for change in update.jobs]:
                data.jobs.put(job)
            for name in update.delete:
                data.jobs.delete(name)
            data.signal("jobs", "revision")
            return True

    def jobs(self, after: str, limit: int) -> list[Job]:
        with self._lock:
            return self._data.jobs.page(after, limit)

    def _changed(self, change: JobChange) -> Job:
        job = self._next_version(change.name, "")
        cursor = job.cursor if change.cursor is None else change.cursor
        if change.cursor_from and (source := self._data.jobs.get(change.cursor_from, "")):
            cursor = source.cursor
        return replace(
            job, stored_definition=change.stored_definition, wake_at=change.wake_at, cursor=cursor
        )

    def _next_version(self, name: str, key: str) -> Job:
        """Return the record with its version raised, or a blank one. Nothing is written."""
        if job := self._data.jobs.get(name, key):
            return replace(job, version=job.version + 1)
        return Job(name, "", self._now(), self._now(), None, key=key)

    # Schedules

    def schedules(self, job: str, first: str, limit: int) -> list[Job]:
        with self._lock:
            return self._data.jobs.schedules(job, first, limit)

    def put_schedules(self, schedules: Sequence[DynamicSchedule]) -> None:
        with self._lock:
            now = self._now()
            for each in schedules:
                job = self._next_version(each.job, each.key)
                if job.stored_definition != each.stored_definition:
                    job = replace(
                        job,
                        stored_definition=each.stored_definition,
                        schedule_state=job.schedule_state and f"{job.schedule_state}{RESTARTED}\n",
                        cursor=max(job.cursor, now),
                    )
                self._data.jobs.put(replace(job, payload=each.payload, wake_at=now))
            self._data.signal("jobs")

    def drop_schedule(self, job: str, key: str) -> bool:
        with self._lock:
            return bool(key) and self._data.jobs.remove(job, key)

    def append_messages(self, messages: Sequence[Envelope]) -> None:
        with self._lock:
            for message in messages:
                if job := self._data.jobs.get(message.job, message.key):
                    state = job.schedule_state + message.line
                    job = replace(job, schedule_state=state, version=job.version + 1)
                    self._data.jobs.put(replace(job, wake_at=self._now()))
                    self._data.signal("jobs")

    def move_schedules(self, old_name: str, new_name: str, limit: int) -> bool:
        with self._lock:
            jobs, old_job = self._data.jobs, self._next_version(old_name, "")
            moving = [each for each in jobs.schedules(old_name, "", limit + 1) if each.key][:limit]
            if not jobs.get(new_name, "") or not (old_job.schedule_state or moving):
                return False
            if old_job.schedule_state:
                jobs.put(replace(old_job, schedule_state=""))
            self.append_messages([Envelope(new_name, old_job.schedule_state)])
            for schedule in moving:
                target = self._next_version(new_name, schedule.key)
                cursor = max(schedule.cursor, target.cursor if target.stored_definition else 0)
                moved = replace(schedule, name=new_name, version=target.version, cursor=cursor)
                jobs.remove(old_name, schedule.key)
                jobs.put(replace(moved, wake_at=self._now()))
            return True

    def acquire_due(self, node: Node, limit: int, hold: int) -> DueJobs:
        with self._lock:
            jobs, now = self._data.jobs, self._now()
            declared = self._declared(node)
            earliest = jobs.earliest(declared)
            taken = [replace(job, wake_at=now + hold) for job in jobs.due(declared, now, limit)]
            for job in taken:
                jobs.put(job)
            return DueJobs(now, taken, earliest)

    def fire(self, node: Node | None, firings: Sequence[Firing], blocked_reason: str) -> FireResult:
        with self._lock:
            data, fired = self._data, FireResult([], [])
            if node and not self._is_alive(node.id):
                return fired
            for position, firing in enumerate(firings):
                job = data.jobs.get(firing.job, firing.key)
                if not job or (job.version, job.cursor) != (firing.version, firing.expected):
                    continue
                if firing.only_if_idle and self._live_counts(firing).total():
                    if firing.busy_wake_at is not None:
                        data.jobs.put(replace(job, wake_at=firing.busy_wake_at))
                    continue
                fired.applied.append(position)
                fired.blocked.extend(self._apply_firing(job, firing, blocked_reason))
            return fired

    def busy_shards(self, job: str, shards: Sequence[int]) -> set[int]:
        with self._lock:
            return {shard for shard in shards if self._data.live_counts[job][shard]}

    def _apply_firing(self, job: Job, firing: Firing, blocked_reason: str) -> list[str]:
        """Move the cursor and create the runs. Return the ids of those that were blocked."""
        data, blocked = self._data, []
        live_before = self._live_counts(firing).copy()
        if firing.schedule_state is not None:
            job = replace(job, schedule_state=firing.schedule_state, version=job.version + 1)
        data.jobs.put(replace(job, cursor=firing.cursor, wake_at=firing.wake_at))
        if firing.last and firing.key:
            data.jobs.remove(job.name, job.key)
        for run in firing.runs:
            if run.state == "pending":
                key = firing.spare_key if self._needs_spare_key(firing) else run.key
                keys = key, firing.spare_key
                full = firing.most_live is not None and live_before[run.shard] >= firing.most_live
                if full or any(data.keyed(run.job, each, "pending") for each in keys):
                    blocked.append(run.id)
                    run = self._ended(run, "skipped", blocked_reason)
                else:
                    run = replace(run, key=key)
            self._queues.put(run)
        return blocked

    def _live_counts(self, firing: Firing) -> Counter[int]:
        """Count, by shard, the live runs that can block a firing."""
        if not firing.key:
            return self._data.live_counts[firing.job]
        counted = set(product((firing.key, firing.spare_key), LIVE_STATES))
        if self._needs_spare_key(firing):
            counted.remove((firing.key, "pending"))
        runs = (self._data.keyed(firing.job, key, state) for key, state in counted)
        return Counter(run.shard for run in runs if run)

    def _needs_spare_key(self, firing: Firing) -> bool:
        """Whether the key has a pending run that is not due yet, beside which a window may run."""
        pending = self._data.keyed(firing.job, firing.key, "pending")
        return bool(firing.spare_key and pending and pending.due > self._now())

    # Queue

    def enqueue(
        self, inserts: Sequence[InsertParams], wake: bool, connection: object = None
    ) -> list[str]:
        _refuse_connection(connection)
        with self._lock:
            now = self._now()
            return [self._add_unless_reserved(insert, now) for insert in inserts]

    def enqueue_if(
        self,
        guard: KvEntry,
        entries: Sequence[KvEntry],
        inserts: Sequence[InsertParams],
        connection: object = None,
    ) -> KvEntry | None:
        _refuse_connection(connection)
        with self._lock:
            if not self.swap_kv(guard, entries):
                return replace(guard, text=self._data.kv_text(guard.bucket, guard.key))
            now = self._now()
            for insert in inserts:
                self._add_unless_reserved(insert, now)
            return None

    def live_ids(self, first: str, end: str, limit: int) -> list[str]:
        with self._lock:
            ids = self._data.members
            stop = bisect_left(ids, end)
            return ids[max(bisect_left(ids, first), stop - limit) : stop][::-1]

    def count_live(self, first: str, end: str) -> int:
        with self._lock:
            return bisect_left(self._data.members, end) - bisect_left(self._data.members, first)

    def pending_id(self, job: str, key: str, connection: object = None) -> str | None:
        _refuse_connection(connection)
        with self._lock:
            return self._data.keys.get((job, key, "pending"))

    def cancel_by_key(self, job: str, key: str, connection: object = None) -> CancelResult:
        _refuse_connection(connection)
        with self._lock:
            if pending := self._data.keyed(job, key, "pending"):
                self._cancel_pending(pending, CANCELLED_BY_KEY)
                return CancelResult.CANCELLED
            running = self._data.keyed(job, key, "running")
            return CancelResult.STARTED if running else CancelResult.NOT_FOUND

    def reschedule(self, job: str, key: str, when: When, connection: object = None) -> bool:
        _refuse_connection(connection)
        with self._lock:
            if pending := self._data.keyed(job, key, "pending"):
                due = when.resolve(self._now())
                expires_at = pending.finished and pending.finished + due - pending.ready_at
                self._queues.withdraw(pending)
                self._queues.put(replace(pending, due=due, ready_at=due, finished=expires_at))
            return pending is not None

    def claim(
        self, node: Node, requests: Sequence[ClaimRequest], survey: bool = True
    ) -> ClaimResult:
        with self._lock:
            data, now, declared = self._data, self._now(), self._declared(node)
            starts = dict.fromkeys(data.queues, 0) if survey else starts_of(requests)
            heads = {name: data.head(name, since, now) for name, since in starts.items()}
            token, claimed, ask_again = data.token + 1, [], dict[str, int]()
            for request in requests:
                taken = self._take(request, declared, now)
                ask_again.update(taken.ask_again)
                for run in taken.runs:
                    data.remove(run)
                    run = replace(run, state="running", node=node.id, started=now)
                    run = replace(run, token=token, attempt=run.attempt + 1)
                    data.token = token
                    data.put(run)
                    claimed.append(run)
            parents = [request.queue for request in requests if request.partitions]
            for name in data.turns if survey and data.partitioned else parents:
                heads[name] = data.head(name, starts.get(name, 0), now)
            found = (heads[name] for name in sorted(heads) if name < FIRST_PARTITIONED)
            return ClaimResult(now, claimed, [head for head in found if head], ask_again)

    def running(self, node_ids: Sequence[str]) -> list[Run]:
        with self._lock:
            return [run for run in self._data.running.values() if run.node in node_ids]

    def take_key(self, run: Run, /) -> bool:
        with self._lock:
            held = self._held(run)
            if not held or self._data.keyed(run.job, run.key, "running") not in (None, held):
                return False
            self._data.remove(held)
            self._data.put(replace(held, key=run.key, meta=run.meta))
            return True

    def set_progress(self, runs: Sequence[Run], /) -> None:
        with self._lock:
            for run in runs:
                if held := self._held(run):
                    self._data.remove(held)
                    report = replace(held, reason=run.reason, progress=run.progress)
                    self._data.put(replace(report, output=run.output))

    def complete(
        self, runs: Sequence[Run], effects: Mapping[str, Effects] | None = None, /
    ) -> list[str]:
        with self._lock:
            refused = []
            for run in runs:
                if not (held := self._held(run)):
                    refused.append(run.id)
                    continue
                self._data.remove(held)
                superseded = self._data.keyed(run.job, run.key, "pending") and SUPERSEDED
                if run.state == "pending" and (reason := held.cancel_reason or superseded):
                    run = self._ended(run, "cancelled", reason)
                self._queues.put(run)
                its_effects = effects.get(run.id) if effects else None
                if its_effects and held.cancel_reason == UNSCHEDULED:
                    its_effects = replace(its_effects, kv_entries=())
                self._write_effects(its_effects)
            self._append(appends_for(run for run in runs if run.id not in refused))
            return refused

    def _append(self, entries: Sequence[KvEntry]) -> None:
        for entry in entries:
            old = self._data.kv_text(entry.bucket, entry.key) or ""
            self._data.write_entry(replace(entry, text=f"{old}{entry.text}"))

    def cancel(self, run_id: str, reason: str, effects: Effects | None = None) -> CancelResult:
        with self._lock:
            data = self._data
            if not (run := data.live.get(run_id)):
                return CancelResult.NOT_FOUND
            if run.state == "pending":
                self._cancel_pending(run, reason)
                self._write_effects(effects)
                return CancelResult.CANCELLED
            data.remove(run)
            data.put(replace(run, cancel_reason=reason))
            data.revision += 1
            data.signal("revision")
            return CancelResult.STARTED

    def expired(self, limit: int) -> ExpiredRuns:
        with self._lock:
            expiring, now = self._data.expiring, self._now()
            first = expiring[: min(limit, bisect_left(expiring, (now,)))]
            runs = [self._data.live[run_id] for _, run_id in first]
            return ExpiredRuns(now, runs, expiring[0][0] if expiring else None)

    def expire(self, runs: Sequence[Run], effects: Mapping[str, Effects], /) -> list[str]:
        with self._lock:
            ended = []
            for run in runs:
                old = self._data.live.get(run.id)
                is_same = old and (old.state, old.token) == ("pending", run.token)
                if old and is_same and has_expired(old, self._now()):
                    self._data.remove(old)
                    self._queues.put_unclaimed(run)
                    self._write_effects(effects.get(run.id))
                    ended.append(run.id)
            return ended

    def retry(self, runs: Sequence[Run], reservations: Sequence[LimitEntry] = (), /) -> list[str]:
        with self._lock:
            retried, wanted = [], {entry.text: entry for entry in reservations}
            for run in runs:
                old = self._data.history.get(run.id)
                if not old or old.token != run.token:
                    continue
                keys = [(entry.bucket, entry.key)] if (entry := wanted.get(run.id)) else []
                is_unique = self._queues.entries(keys, self._now())
                if not (is_unique or self._data.keyed(run.job, run.key, "pending")):
                    self._queues.put_entries([entry] if entry else [])
                    self._data.forget(old)
                    self._queues.put(run)
                    retried.append(run.id)
            return retried

    def _add_unless_reserved(self, insert: InsertParams, now: int) -> str:
        if insert.unique_for is None:
            return self._add(insert, now)
        wanted = reservation(insert, insert.run.id, now)
        if found := self._queues.entries([(wanted.bucket, wanted.key)], now):
            return found[0].text
        run_id = self._add(insert, now)
        self._queues.put_entries([replace(wanted, text=run_id)])
        return run_id

    def _add(self, insert: InsertParams, now: int) -> str:
        pending = self._data.keyed(insert.run.job, insert.run.key, "pending")
        if pending and insert.keep:
            return pending.id
        insert = replace(insert, run=self._queues.placed(insert.run, now))
        if pending and (insert.max_delay is None or batch_of(pending.id)):
            self._cancel_pending(pending, REPLACED)
            pending = None
        elif pending:
            self._queues.withdraw(pending)
        run = timed(insert, now, pending)
        self._queues.put(run)
        return run.id

    def _take(self, request: ClaimRequest, declared: Manifest, now: int) -> Taken:
        if not declared or (request.partitions and request.partitions.job not in declared):
            return Taken([])
        taken = take_within_limits(self._queues.for_claim(declared), request, now)
        return taken if request.is_limited else Taken(taken.runs)

    def _held(self, run: Run) -> Run | None:
        """Return the stored run, if that is still running under the token of this one."""
        held = self._data.running.get(run.id)
        return held if held and held.token == run.token else None

    def _write_effects(self, effects: Effects | None) -> None:
        if effects:
            self.append_messages(effects.messages)
            self.write_kv(effects.kv_entries)
            for run in effects.runs:
                self._queues.put(run)
            self._queues.extend_holds(effects.holds)

    def _ended(self, run: Run, state: RunState, reason: str) -> Run:
        return replace(run, state=state, reason=reason, started=None, finished=self._now())

    def _cancel_pending(self, run: Run, reason: str) -> None:
        self._data.remove(run)
        self._queues.put_unclaimed(self._ended(run, "cancelled", reason))

    # Limits

    def limit_entries(self, keys: Sequence[EntryKey]) -> list[LimitEntry]:
        with self._lock:
            return self._queues.entries(keys, self._now())

    def prune_limit_entries(self, limit: int) -> int:
        with self._lock:
            return self._queues.prune_entries(limit)

    # History

    def run(self, run_id: str) -> Run | None:
        with self._lock:
            return self._data.live.get(run_id) or self._data.history.get(run_id)

    def runs(
        self, job: str | None, state: RunState | None, before: RunPosition | None, limit: int
    ) -> list[Run]:
        with self._lock:
            matching = [
                run
                for run in chain(self._data.live.values(), self._data.history.values())
                if job in (None, run.job)
                and state in (None, run.state)
                and (before is None or (run.due, run.id) < before)
            ]
        return merge_run_pages(matching, limit)

    def count(self, job: str | None, state: RunState, cap: int) -> int:
        with self._lock:
            data = self._data
            among = {"pending": data.live, "running": data.running}.get(state, data.history)
            in_state = (run for run in among.values() if run.state == state)
            matching = (run for run in in_state if job in (None, run.job))
            return sum(1 for _ in islice(matching, cap))

    def queue_sizes(self, cap: int) -> list[QueueSize]:
        with self._lock:
            now = self._now()
            return [self._data.queue_size(queue, now, cap) for queue in sorted(self._data.queues)]

    def waiting(self, queue: str, after: RunPosition | None, limit: int) -> list[Run]:
        with self._lock:
            order = self._data.queues.get(queue, [])
            start = bisect_right(order, after) if after else 0
            return [self._data.live[run_id] for _, run_id in order[start : start + limit]]

    def fronts(self, ranges: Sequence[NameRange], count: int) -> list[list[WaitingRun]]:
        with self._lock:
            return self._queues.fronts(ranges, count)

    def history_groups(self) -> list[HistoryGroup]:
        with self._lock:
            runs = list(self._data.history.values())
        sizes = Counter((run.job, run.state) for run in runs)
        bulks = Counter[tuple[str, str]]()
        for run in runs:
            bulks[run.job, run.state] += text_size(run)
        return [HistoryGroup(*group, size, bulks[group]) for group, size in sorted(sizes.items())]

    def finished(self, since: int, before: int, limit: int) -> list[FinishedRun]:
        with self._lock:
            found = [
                (at, run.id, run.job, run.state)
                for run in self._data.history.values()
                if since <= (at := run.finished or 0) < before and not run.dead_letter
            ]
        # The instant at which the page ends.
        last = max(nsmallest(limit, (each[0] for each in found)), default=-1)
        return [FinishedRun(*each) for each in sorted(each for each in found if each[0] <= last)]

    def delete_history(self, run_ids: Sequence[str]) -> int:
        with self._lock:
            history = self._data.history
            return self._forget([history[run_id] for run_id in history.keys() & set(run_ids)])

    def prune_history(self, before: int, limit: int) -> int:
        with self._lock:
            old = [run for run in self._data.history.values() if (run.finished or 0) < before]
            return self._forget([run for run in old if not run.dead_letter][:limit])

    def _forget(self, runs: list[Run]) -> int:
        for run in runs:
            self._data.forget(run)
        return len(runs)

    # Key-value

    def kv_entries(self, bucket: str, first: str, limit: int) -> list[KvEntry]:
        with self._lock:
            texts = self._data.buckets.get(bucket, {})
            keys = nsmallest(limit, (key for key in texts if key >= first))
            return [KvEntry(bucket, key, texts[key]) for key in keys]

    def write_kv(self, entries: Sequence[KvEntry]) -> None:
        with self._lock:
            for entry in entries:
                self._data.write_entry(entry)

    def write_kv_for(self, run: Run, entries: Sequence[KvEntry], /) -> bool:
        with self._lock:
            if is_held := self._held(run) is not None:
                self.write_kv(entries)
            return is_held

    def swap_kv(self, guard: KvEntry, entries: Sequence[KvEntry], /) -> bool:
        with self._lock:
            if holds := self._data.kv_text(guard.bucket, guard.key) == guard.text:
                self.write_kv(entries)
            return holds

    # Transfers

    def scan(self, kind: RecordKind, cursor: ScanCursor, limit: int, size: int) -> ScanPage:
        with self._lock:
            return transfer.scan(self._data, kind, cursor, limit, size)

    def load(self, records: Sequence[Record]) -> list[str]:
        with self._lock:
            return transfer.load(self._data, self._queues, records)

    def unload(self, records: Sequence[Record]) -> None:
        with self._lock:
            transfer.unload(self._data, records)

    def last_token(self) -> int:
        with self._lock:
            return self._data.token

    def raise_tokens(self, floor: int) -> None:
        with self._lock:
            self._data.token = max(self._data.token, floor)


def _refuse_connection(connection: object) -> None:
    if connection is not None:
        raise not_sql("connection=")
