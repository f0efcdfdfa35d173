"""`memory://`: the store in plain Python, and the reference for what the others must do."""

import time
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from threading import Condition
from typing import NoReturn
from weakref import WeakValueDictionary

from msgspec.structs import replace

from onbeat.model.definitions import Manifest
from onbeat.model.operations import (
    Amendment,
    CancelResult,
    Catalog,
    Claimed,
    Fired,
    Firing,
    Head,
    HistoryGroup,
    Members,
    Position,
    Pulse,
    Submission,
    Taken,
    Topic,
    Want,
    When,
)
from onbeat.model.records import Job, Node, NodeState, Run, RunState
from onbeat.stores.memory_locks import open_locks
from onbeat.stores.protocols import (
    REPLACED,
    SUPERSEDED,
    WITHDRAWN,
    Store,
    StoreOptions,
    highest,
    not_sql,
)
from onbeat.stores.urls import StoreUrl

__all__ = ["open_locks", "open_store"]


@dataclass
class _Data:
    lock: Condition = field(default_factory=Condition)
    revision: int = 0
    token: int = 0
    nodes: dict[str, Node] = field(default_factory=dict)
    manifests: dict[str, Manifest] = field(default_factory=dict)
    jobs: dict[str, Job] = field(default_factory=dict)
    live: dict[str, Run] = field(default_factory=dict)
    live_counts: Counter[tuple[str, int]] = field(default_factory=Counter)
    # The id of the live run of each job, key and state.
    keys: dict[tuple[str, str | None, RunState], str] = field(default_factory=dict)
    running: dict[str, Run] = field(default_factory=dict)
    # Each lane's pending runs as (ready_at, id), sorted.
    lanes: dict[str, list[tuple[int, str]]] = field(default_factory=dict)
    history: dict[str, Run] = field(default_factory=dict)
    signals: Counter[Topic] = field(default_factory=Counter)


_named: WeakValueDictionary[tuple[str, str], _Data] = WeakValueDictionary()


def open_store(url: StoreUrl, options: StoreOptions) -> Store:
    """`memory://` is private to its owner; `memory://name` is shared within the process."""
    if not url.addresses:
        return MemoryStore(_Data(), options)
    return MemoryStore(_named.setdefault((str(url), options.namespace), _Data()), options)


class MemoryStore:
    def __init__(self, data: _Data, options: StoreOptions) -> None:
        self._data = data
        self._lock = data.lock
        self._now = options.clock or (lambda: time.time_ns() // 1_000_000)

    def migrate(self) -> int:
        return 1

    def migration_script(self) -> None:
        return None

    def members(self) -> Members:
        with self._lock:
            nodes = [node for _, node in sorted(self._data.nodes.items())]
            return Members(self._now(), nodes, sorted(self._data.manifests))

    def catalog(self) -> Catalog:
        with self._lock:
            return Catalog(self._now(), self._data.revision, dict(self._data.manifests))

    def jobs(self, after: str, limit: int) -> list[Job]:
        with self._lock:
            return [job for name, job in sorted(self._data.jobs.items()) if name > after][:limit]

    def runs(
        self, job: str | None, state: RunState | None, before: Position | None, limit: int
    ) -> list[Run]:
        with self._lock:
            matching = [
                run
                for run in chain(self._data.live.values(), self._data.history.values())
                if job in (None, run.job)
                and state in (None, run.state)
                and (before is None or (run.due, run.id) < before)
            ]
        return highest(matching, limit)

    def run(self, run_id: str) -> Run | None:
        with self._lock:
            return self._data.live.get(run_id) or self._data.history.get(run_id)

    def running(self, node_ids: Sequence[str]) -> list[Run]:
        with self._lock:
            return [run for run in self._data.running.values() if run.node in node_ids]

    def join(self, node: Node) -> Pulse:
        with self._lock:
            now = self._now()
            stored = self._data.nodes.setdefault(node.id, replace(node, started=now))
            if stored.state == "alive":
                self._data.nodes[node.id] = replace(node, started=stored.started, seen=now)
            return Pulse(now, stored.state == "alive")

    def renew(self, node: Node) -> Pulse:
        with self._lock:
            now, nodes = self._now(), self._data.nodes
            if alive := self._is_alive(node.id):
                nodes[node.id] = replace(nodes[node.id], seen=now, skew=node.skew)
            return Pulse(now, alive)

    def end_node(self, node_id: str, state: NodeState, seen: int | None) -> bool:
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

    def amend(self, amendment: Amendment) -> bool:
        with self._lock:
            data = self._data
            in_use = {node.manifest for node in data.nodes.values() if node.state == "alive"}
            if data.revision != amendment.revision or in_use.intersection(amendment.drop):
                return False
            data.revision += 1
            for manifest in amendment.drop:
                data.manifests.pop(manifest, None)
            data.manifests.update(amendment.add)
            for change in amendment.jobs:
                cursor = data.jobs[change.name].cursor if change.cursor is None else change.cursor
                data.jobs[change.name] = Job(
                    change.name, change.plan, data.revision, cursor, change.wake_at
                )
            self._signal("jobs")
            return True

    def take_due(self, node: Node, limit: int, hold: int) -> Taken:
        with self._lock:
            now, jobs, declared = self._now(), self._data.jobs, self._declared(node)
            waiting = sorted(
                (job.wake_at, name)
                for name, job in jobs.items()
                if job.wake_at is not None and name in declared
            )
            due = [name for wake_at, name in waiting[:limit] if wake_at <= now]
            taken = [replace(jobs[name], wake_at=now + hold) for name in due]
            jobs.update((job.name, job) for job in taken)
            return Taken(now, taken, waiting[0][0] if waiting else None)

    def fire(self, node: Node, firings: Sequence[Firing], blocked_reason: str) -> Fired:
        with self._lock:
            data, fired = self._data, Fired([], [])
            for firing in firings if self._is_alive(node.id) else ():
                job = data.jobs.get(firing.job)
                if not job or (job.version, job.cursor) != (firing.version, firing.expected):
                    continue
                if firing.only_if_idle and any(run.job == job.name for run in data.live.values()):
                    continue
                data.jobs[job.name] = replace(job, cursor=firing.cursor, wake_at=firing.wake_at)
                fired.jobs.append(job.name)
                live_before = [data.live_counts[run.job, run.shard] for run in firing.runs]
                for run, live in zip(firing.runs, live_before, strict=True):
                    full = firing.most_live is not None and live >= firing.most_live
                    if run.state == "pending" and full:
                        fired.blocked.append(run.id)
                        run = self._ended(run, "skipped", blocked_reason)
                    self._put(run)
            return fired

    def claim(self, node: Node, wants: Sequence[Want]) -> Claimed:
        with self._lock:
            data, now, declared = self._data, self._now(), self._declared(node)
            heads = [self._head(lane, now) for lane in sorted(data.lanes)]
            data.token += 1
            claimed = []
            for want in wants:
                for run in self._claimable(want, declared, now):
                    self._remove(run)
                    run = replace(run, state="running", node=node.id, started=now)
                    claimed.append(replace(run, token=data.token, attempt=run.attempt + 1))
                    self._put(claimed[-1])
            return Claimed(now, claimed, heads)

    def settle(self, runs: Sequence[Run]) -> list[str]:
        with self._lock:
            refused = []
            for run in runs:
                held = self._data.live.get(run.id)
                if held and held.state == "running" and held.token == run.token:
                    self._remove(held)
                    superseded = run.state == "pending" and self._keyed(run.job, run.key, "pending")
                    self._put(self._ended(run, "cancelled", SUPERSEDED) if superseded else run)
                else:
                    refused.append(run.id)
            return refused

    def transaction(self, limit: float) -> NoReturn:
        raise not_sql("transaction()")

    def enqueue(
        self, submissions: Sequence[Submission], wake: bool, connection: object = None
    ) -> list[str]:
        _refuse(connection)
        with self._lock:
            ids = []
            for submission in submissions:
                run, due = submission.run, submission.when.resolve(self._now())
                waiting = self._keyed(run.job, run.key, "pending")
                if waiting and submission.keep:
                    ids.append(waiting.id)
                    continue
                if waiting:
                    self._cancel(waiting, REPLACED)
                self._put(replace(run, due=due, ready_at=due))
                ids.append(run.id)
            return ids

    def withdraw(self, job: str, key: str, connection: object = None) -> CancelResult:
        _refuse(connection)
        with self._lock:
            if waiting := self._keyed(job, key, "pending"):
                self._cancel(waiting, WITHDRAWN)
                return CancelResult.CANCELLED
            running = self._keyed(job, key, "running")
            return CancelResult.STARTED if running else CancelResult.NOT_FOUND

    def reschedule(self, job: str, key: str, when: When, connection: object = None) -> bool:
        _refuse(connection)
        with self._lock:
            if waiting := self._keyed(job, key, "pending"):
                due = when.resolve(self._now())
                self._remove(waiting)
                self._put(replace(waiting, due=due, ready_at=due))
            return waiting is not None

    def revive(self, runs: Sequence[Run], /) -> list[str]:
        with self._lock:
            revived = []
            for run in runs:
                old = self._data.history.get(run.id)
                if old and old.token == run.token and not self._keyed(run.job, run.key, "pending"):
                    self._delete([old])
                    self._put(run)
                    revived.append(run.id)
            return revived

    def delete_history(self, run_ids: Sequence[str]) -> int:
        with self._lock:
            history = self._data.history
            return self._delete([history[run_id] for run_id in history.keys() & set(run_ids)])

    def prune_history(self, before: int, limit: int) -> int:
        with self._lock:
            old = [run for run in self._data.history.values() if (run.finished or 0) < before]
            return self._delete([run for run in old if not run.dead_letter][:limit])

    def trim_history(self, groups: Sequence[HistoryGroup], keep: int, limit: int) -> int:
        with self._lock:
            grouped = defaultdict(list)
            for run in self._data.history.values():
                grouped[HistoryGroup(run.job, run.state)].append(run)
            excess = (highest(grouped[group], len(grouped[group]))[keep:] for group in groups)
            return self._delete(list(chain.from_iterable(excess))[:limit])

    def compact(self) -> None:
        pass

    def listen(self) -> "_Listener":
        return _Listener(self._data)

    def close(self) -> None:
        pass

    def _is_alive(self, node_id: str) -> bool:
        return node_id in self._data.nodes and self._data.nodes[node_id].state == "alive"

    def _declared(self, node: Node) -> Manifest:
        return self._data.manifests.get(node.manifest, {}) if self._is_alive(node.id) else {}

    def _claimable(self, want: Want, declared: Manifest, now: int) -> list[Run]:
        data, limit = self._data, want.limit
        if want.most_running is not None:
            running = sum(run.job == want.job for run in data.running.values())
            limit = max(min(limit, want.most_running - running), 0)
        entries = data.lanes.get(want.lane, [])
        ready = (
            data.live[run_id] for _, run_id in islice(entries, bisect_left(entries, (now + 1,)))
        )
        free = (r for r in ready if r.job in declared and not self._keyed(r.job, r.key, "running"))
        return list(islice(free, limit))

    def _keyed(self, job: str, key: str | None, state: RunState) -> Run | None:
        run_id = self._data.keys.get((job, key, state))
        return self._data.live[run_id] if run_id else None

    def _ended(self, run: Run, state: RunState, reason: str) -> Run:
        return replace(run, state=state, reason=reason, finished=self._now())

    def _cancel(self, run: Run, reason: str) -> None:
        self._remove(run)
        self._put(self._ended(run, "cancelled", reason))

    def _head(self, lane: str, now: int) -> Head:
        entries = self._data.lanes[lane]
        future = bisect_left(entries, (now + 1,))
        return Head(lane, entries[0][0], entries[future][0] if future < len(entries) else None)

    def _put(self, run: Run) -> None:
        if run.state not in ("pending", "running"):
            self._data.history[run.id] = run
            return
        self._data.live[run.id] = run
        self._data.live_counts[run.job, run.shard] += 1
        if run.key is not None:
            self._data.keys[run.job, run.key, run.state] = run.id
        if run.state == "pending":
            insort(self._data.lanes.setdefault(run.lane, []), (run.ready_at, run.id))
            self._signal("runs")
        else:
            self._data.running[run.id] = run

    def _remove(self, run: Run) -> None:
        del self._data.live[run.id]
        self._data.live_counts[run.job, run.shard] -= 1
        self._data.keys.pop((run.job, run.key, run.state), None)
        self._data.running.pop(run.id, None)
        if run.state == "pending":
            entries = self._data.lanes[run.lane]
            del entries[bisect_left(entries, (run.ready_at, run.id))]
            if not entries:
                del self._data.lanes[run.lane]

    def _delete(self, runs: list[Run]) -> int:
        for run in runs:
            del self._data.history[run.id]
        return len(runs)

    def _signal(self, topic: Topic) -> None:
        self._data.signals[topic] += 1
        self._lock.notify_all()


def _refuse(connection: object) -> None:
    if connection is not None:
        raise not_sql("connection=")


class _Listener:
    def __init__(self, data: _Data) -> None:
        self._data = data
        self._heard = data.signals.copy()

    def wait(self, seconds: float) -> set[Topic]:
        data = self._data
        with data.lock:
            data.lock.wait_for(lambda: data.signals != self._heard, seconds)
            topics, self._heard = set(data.signals - self._heard), data.signals.copy()
        return topics

    def close(self) -> None:
        pass
