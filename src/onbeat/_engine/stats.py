"""Counts a node's outcomes and locks in memory, and adds them to the cluster's stats.

A node writes only when it has counted something: soon after a failure, when it stops, and otherwise
after a pause that grows with the cluster and with the time that the last write took. The check of
`expect_success_every` allows for the usual pause.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from threading import Lock

from onbeat._core.records import Run, node_name
from onbeat._core.time import SECOND
from onbeat._engine.completer import Completion
from onbeat._engine.service import IDLE, Service
from onbeat._engine.state import NodeState
from onbeat._policy.cluster import short_id
from onbeat._policy.stats import LONGEST_PAUSE, NodeCounts, usual_pause
from onbeat._shared.stats import StatsWriter
from onbeat.events import Event, LockEvent

# All in seconds. The first wait lets the rest of a window's runs end, and stays out of their way.
_FIRST_WAIT = 1.0
_PAUSE_AFTER_INCIDENT = 1.0
# A pause lasts this many times as long as the last write took, so writers seldom collide.
_PAUSE_FACTOR = 50
_TRIES = 5


class StatsFlusher(Service):
    """Writes what the node has counted to the store, every few seconds and when the node stops.

    Any thread may call the `on_` methods, which do the counting.
    """

    name = "stats-flusher"
    vital = False

    def __init__(self, node_state: NodeState) -> None:
        super().__init__(node_state.clock, node_state.outages)
        self._node_state = node_state
        self._lock = Lock()
        self._counts = NodeCounts()
        self._counted_since = 0.0
        # Set apart, and kept as it is until the store is known to have it. With its serial, a batch
        # whose reply was lost counts only once.
        self._batch = NodeCounts()
        self._serial = 0
        self._writer: StatsWriter | None = None
        self._node_name = ""
        self._written_at = -math.inf
        self._write_took = 0.0

    def on_completed(self, completions: Sequence[Completion]) -> None:
        """Count the attempts whose outcomes the store has accepted."""
        now = self._node_state.time.now()
        with self._counting() as counts:
            counts.count_attempts([(each.run, each.outcome) for each in completions], now)

    def on_fired(self, runs: Iterable[Run]) -> None:
        """Count the windows that the planner has skipped."""
        with self._counting() as counts:
            for run in runs:
                if run.state == "skipped":
                    counts.count_skip(run)

    def on_slow(self, run: Run, reason: str) -> None:
        """Count a run that has outlasted `warn_after`."""
        with self._counting() as counts:
            counts.count_incident("slow", run, self._node_state.time.now(), reason)

    def on_event(self, event: Event) -> None:
        """Count the event if it is a lock's."""
        # Before the node has joined, it does not know the store's time.
        if isinstance(event, LockEvent) and self._node_state.lease:
            with self._counting() as counts:
                counts.count_lock(event, self._node_state.time.now())

    def step(self) -> float:
        node_state = self._node_state
        if lease := node_state.lease:
            self._node_name = node_name(lease.node.id)
            self._writer = self._writer or StatsWriter(node_state.store, short_id(lease.node.id))
        if not (writer := self._writer):
            return IDLE
        if self._batch and not self._write_batch(writer):
            # Other nodes keep coming first, so the pause is random.
            return self._write_took * (1 + node_state.random.random() * _PAUSE_FACTOR)
        if not self._counts:
            return IDLE
        if (wait := self._next_write_at() - self._clock.monotonic()) > 0:
            return wait
        with self._lock:
            self._batch, self._counts = self._counts, NodeCounts()
        self._serial += 1
        is_written = self._write_batch(writer)
        return IDLE if is_written and not self._counts else _FIRST_WAIT

    def _next_write_at(self) -> float:
        if self._node_state.drained:
            return -math.inf
        usual = usual_pause(self._node_state.live_nodes) / SECOND
        pause = _PAUSE_AFTER_INCIDENT if self._counts.has_incidents else usual
        pause = min(max(pause, self._write_took * _PAUSE_FACTOR), LONGEST_PAUSE / SECOND)
        return max(self._counted_since + _FIRST_WAIT, self._written_at + pause)

    def _write_batch(self, writer: StatsWriter) -> bool:
        """Return whether the store has the batch. It has not if other writers came first."""
        for _ in range(_TRIES):
            began = self._clock.monotonic()
            now = self._node_state.time.now()
            added = writer.add(self._batch, self._serial, self._node_name, now)
            self._written_at = self._clock.monotonic()
            self._write_took = self._written_at - began
            if added:
                self._batch = NodeCounts()
                return True
        return False

    @contextmanager
    def _counting(self) -> Iterator[NodeCounts]:
        """Yield the counts to add to. The first count, and the first incident, wake the service."""
        with self._lock:
            counts = self._counts
            had_any, had_incident = bool(counts), counts.has_incidents
            yield counts
            if not had_any:
                self._counted_since = self._clock.monotonic()
            if bool(counts) != had_any or counts.has_incidents != had_incident:
                self.wakeup.set()
