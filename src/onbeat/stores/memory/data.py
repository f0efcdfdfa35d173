"""One namespace's records and their indexes. Callers hold its lock.

Runs, jobs and notes change only through methods, where the ZooKeeper store sees each change.
"""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from threading import Condition

from onbeat.model.definitions import Manifest
from onbeat.model.operations import Depth, Head, Topic
from onbeat.model.records import Node, Note, Run, RunState
from onbeat.stores.memory.jobs import Jobs


@dataclass
class Data:
    lock: Condition = field(default_factory=Condition)
    revision: int = 0
    controls: str = ""
    token: int = 0
    nodes: dict[str, Node] = field(default_factory=dict)
    manifests: dict[str, Manifest] = field(default_factory=dict)
    jobs: Jobs = field(default_factory=Jobs)
    notes: defaultdict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    live: dict[str, Run] = field(default_factory=dict)
    # By job, then by shard.
    live_counts: defaultdict[str, Counter[int]] = field(
        default_factory=lambda: defaultdict(Counter)
    )
    # The id of the live run of each job, key and state.
    keys: dict[tuple[str, str | None, RunState], str] = field(default_factory=dict)
    running: dict[str, Run] = field(default_factory=dict)
    # Each lane's pending runs as (ready_at, id), sorted.
    lanes: dict[str, list[tuple[int, str]]] = field(default_factory=dict)
    history: dict[str, Run] = field(default_factory=dict)
    signals: Counter[Topic] = field(default_factory=Counter)

    def is_used(self) -> bool:
        return bool(self.revision or self.nodes)

    def keyed(self, job: str, key: str | None, state: RunState) -> Run | None:
        run_id = self.keys.get((job, key, state))
        return self.live[run_id] if run_id else None

    def head(self, lane: str, now: int) -> Head:
        entries = self.lanes[lane]
        future = bisect_left(entries, (now + 1,))
        return Head(lane, entries[0][0], entries[future][0] if future < len(entries) else None)

    def depth(self, lane: str, now: int, cap: int) -> Depth:
        entries = self.lanes[lane]
        ready = bisect_left(entries, (now + 1,))
        return Depth(lane, entries[0][0], min(ready, cap), min(len(entries), cap))

    def put(self, run: Run) -> None:
        if run.state not in ("pending", "running"):
            self.history[run.id] = run
            return
        self.live[run.id] = run
        self.live_counts[run.job][run.shard] += 1
        if run.key is not None:
            self.keys[run.job, run.key, run.state] = run.id
        if run.state == "pending":
            insort(self.lanes.setdefault(run.lane, []), (run.ready_at, run.id))
            self.signal("runs")
        else:
            self.running[run.id] = run

    def remove(self, run: Run) -> None:
        del self.live[run.id]
        self.live_counts[run.job][run.shard] -= 1
        self.keys.pop((run.job, run.key, run.state), None)
        self.running.pop(run.id, None)
        if run.state == "pending":
            entries = self.lanes[run.lane]
            del entries[bisect_left(entries, (run.ready_at, run.id))]
            if not entries:
                del self.lanes[run.lane]

    def forget(self, run: Run) -> None:
        """Delete a finished run."""
        del self.history[run.id]

    def write_note(self, note: Note) -> None:
        if note.text is None:
            self.notes[note.topic].pop(note.key, None)
        else:
            self.notes[note.topic][note.key] = note.text

    def signal(self, *topics: Topic) -> None:
        self.signals.update(topics)
        self.lock.notify_all()


class MemoryListener:
    def __init__(self, data: Data) -> None:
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
