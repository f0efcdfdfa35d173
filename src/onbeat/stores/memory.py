"""`memory://`: the store in plain Python, and the reference for what the others must do."""

import time
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from threading import Condition
from weakref import WeakValueDictionary

from msgspec.structs import replace

from onbeat.model.definitions import Manifest
from onbeat.model.operations import (
    Amendment,
    Catalog,
    Claimed,
    Fired,
    Firing,
    Head,
    HistoryGroup,
    Members,
    Position,
    Pulse,
    Taken,
    Topic,
    Want,
)
from onbeat.model.records import Job, Node, NodeState, Run, RunState
from onbeat.stores.memory_locks import open_locks
from onbeat.stores.protocols import Store, StoreOptions, highest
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

    def running(self, node_ids: Sequence[str]) -> list[Run]:
        with self._lock:
            live = self._data.live.values()
            return [run for run in live if run.state == "running" and run.node in node_ids]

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
                data.jobs[job.name] = replace(job, cursor=firing.cursor, wake_at=firing.wake_at)
                fired.jobs.append(job.name)
                live_before = [data.live_counts[run.job, run.shard] for run in firing.runs]
                for run, live in zip(firing.runs, live_before, strict=True):
                    full = firing.most_live is not None and live >= firing.most_live
                    if run.state == "pending" and full:
                        fired.blocked.append(run.id)
                        run = replace(
                            run, state="skipped", reason=blocked_reason, finished=self._now()
                        )
                    self._put(run)
            return fired

    def claim(self, node: Node, wants: Sequence[Want]) -> Claimed:
        with self._lock:
            data, now, declared = self._data, self._now(), self._declared(node)
            heads = [self._head(lane, now) for lane in sorted(data.lanes)]
            data.token += 1
            claimed = []
            for want in wants:
                ready = chain.from_iterable(
                    islice(data.lanes[lane], bisect_left(data.lanes[lane], (now + 1,)))
                    for lane in want.lanes
                    if lane in data.lanes
                )
                runs = (data.live[run_id] for _, run_id in ready)
                for run in list(islice((run for run in runs if run.job in declared), want.limit)):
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
                    self._put(run)
                else:
                    refused.append(run.id)
            return refused

    def prune_history(self, before: int, limit: int) -> int:
        with self._lock:
            old = [run for run in self._data.history.values() if (run.finished or 0) < before]
            return self._delete(old[:limit])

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
        if run.state == "pending":
            insort(self._data.lanes.setdefault(run.lane, []), (run.ready_at, run.id))
            self._signal("runs")

    def _remove(self, run: Run) -> None:
        del self._data.live[run.id]
        self._data.live_counts[run.job, run.shard] -= 1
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
