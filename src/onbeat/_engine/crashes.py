"""Keeps runs that kill their node from bringing down the cluster.

There are two questions. `CircuitBreakers` asks whether a whole job is to blame, and `Quarantine`
which run is. The rules for both are in `_policy.crashes`.

Nodes that die at once never live long enough to reap, so a node that joins also counts those that
have merely missed a beat. That only delays work, and never takes a run from a node.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from onbeat._core.definitions import encode
from onbeat._core.operations import ClaimRequest
from onbeat._core.partitions import parent_queue
from onbeat._core.records import BREAKERS_BUCKET, KvEntry, Node, Run
from onbeat._engine.service import log
from onbeat._engine.state import NodeLease, NodeState
from onbeat._policy import crashes
from onbeat._policy.cluster import ClusterView, member_of
from onbeat._policy.crashes import CircuitBreaker
from onbeat._policy.dispatch import Capacity, SuspectQueue
from onbeat._policy.run_meta import read_meta

_MOST_SILENT_NODES = 500
# In milliseconds.
_CLUSTER_VIEW_LIFE = 900
# In `node_timeout`s: how long a likely killer waits for an idle node before it starts beside other
# runs, and before it does beside runs that a death has already set back.
_WAIT_BESIDE_OTHERS = 6
_WAIT_BESIDE_SURVIVORS = 360


class CircuitBreakers:
    """This node's copy of the jobs' circuit breakers, which the deaths of nodes trip.

    The reaper writes them, any run that ends resets its job's, and the dispatcher reads them. In a
    cluster where no node dies, they are read only when a node joins.
    """

    def __init__(self, node_state: NodeState) -> None:
        self._node_state = node_state
        # All of them, and the tripped ones. Each is replaced whole, so other threads need no lock.
        self.by_job: Mapping[str, CircuitBreaker] = {}
        self.tripped: Mapping[str, CircuitBreaker] = {}
        # The node id under which they were last read, and when to read them again.
        self._read_by = ""
        self._read_at = -math.inf
        self._is_stale = False
        # When a run of each of these jobs last ended here, and which the store has yet to hear.
        self._reset_at: dict[str, int] = {}
        self._unwritten_resets: set[str] = set()

    def record_deaths(self, dead: Sequence[Node], runs: Sequence[Run]) -> None:
        """Count these deaths against the jobs of the nodes' runs, before those are completed.

        Two reapers that race write the same.
        """
        now = self._node_state.time.now()
        old = self._read_stored()
        new = crashes.breakers_after_deaths(old, dead, runs)
        changed = {job: breaker for job, breaker in new.items() if breaker != old.get(job)}
        expired = [job for job, breaker in new.items() if breaker.has_expired(now)]
        entries = [KvEntry(BREAKERS_BUCKET, job, None) for job in expired]
        entries += [
            KvEntry(BREAKERS_BUCKET, job, encode(breaker)) for job, breaker in changed.items()
        ]
        if entries:
            self._node_state.store.write_kv(entries)
        for job, breaker in changed.items():
            if breaker.is_pausing:
                log.error(
                    "%s seems to kill its nodes: %s", job, crashes.describe_breaker(breaker, now)
                )
        self.invalidate()

    def invalidate(self) -> None:
        """From any thread: have the next `refresh` read the store, as nodes may have died."""
        self._is_stale = True

    def on_survived(self, run: Run) -> None:
        """From any thread: reset the breaker of a job whose run has not killed this node."""
        # A hook is not the job's own work.
        if run.job in self.by_job and not read_meta(run.meta).hook:
            self._reset_at[run.job] = self._node_state.time.now()
            self._unwritten_resets.add(run.job)

    def refresh(self, lease: NodeLease) -> None:
        """Write this node's resets, and read the breakers again if they may have changed."""
        if self._unwritten_resets:
            reset = sorted(self._unwritten_resets.copy())
            self._node_state.store.write_kv([KvEntry(BREAKERS_BUCKET, job, None) for job in reset])
            self._keep({job: breaker for job, breaker in self.by_job.items() if job not in reset})
            self._unwritten_resets.difference_update(reset)
        now = self._node_state.clock.monotonic()
        if self._is_stale or self._read_by != lease.node.id or now >= self._read_at:
            self._is_stale = False
            # So that a read which fails is tried again.
            self._read_at = -math.inf
            may_change = self._read(lease)
            self._read_by = lease.node.id
            self._read_at = now + self._node_state.settings.beat if may_change else math.inf

    def _read(self, lease: NodeLease) -> bool:
        """Read the breakers, and return whether they may soon change.

        Nodes that die at once never get to reap, so the silent ones count for the time being.
        """
        store = self._node_state.store
        members = store.members()
        silent = [node for node in crashes.silent_nodes(members) if node.id != lease.node.id]
        silent = sorted(silent, key=lambda node: node.seen)[-_MOST_SILENT_NODES:]
        # In this order, a death that is being reaped shows in one or the other.
        runs = store.running([node.id for node in silent]) if silent else []
        stored = self._read_stored()
        current = {}
        for job, breaker in crashes.breakers_after_deaths(stored, silent, runs).items():
            is_reset = job not in stored and breaker.at <= self._reset_at.get(job, 0)
            if not is_reset and not breaker.has_expired(members.now):
                current[job] = breaker
        self._keep(current)
        return bool(runs or self.tripped)

    def _read_stored(self) -> dict[str, CircuitBreaker]:
        entries = self._node_state.store.kv_entries(BREAKERS_BUCKET, "", crashes.MOST_BREAKERS)
        return crashes.breakers_in(entries)

    def _keep(self, breakers: Mapping[str, CircuitBreaker]) -> None:
        self.by_job = breakers
        self.tripped = {job: breaker for job, breaker in breakers.items() if breaker.is_tripped}


class Quarantine:
    """Keeps the runs that may kill a node apart, so that a death shows which of them did.

    A node tries the suspects of one queue at a time. Only the dispatcher uses this. Times are
    monotonic.
    """

    def __init__(
        self, node_state: NodeState, breakers: CircuitBreakers, held_runs: Callable[[], list[Run]]
    ) -> None:
        self._node_state = node_state
        self._breakers = breakers
        self._held_runs = held_runs
        # The suspects on this node, by id and token, each with the time at which it is cleared.
        self._watched: dict[tuple[str, int], tuple[Run, float]] = {}
        # The queue that they came from, and when.
        self._source = SuspectQueue("", 1)
        self._claimed_at = -math.inf
        # Since when a run that should be alone has been ready, and when to make room for one again.
        self._waiting_since = math.inf
        self._make_room_at = -math.inf

    def deadlines(self) -> list[float]:
        """When each of the suspects on this node will be cleared."""
        return [cleared_at for _, cleared_at in self._watched.values()]

    def review(self) -> None:
        """Forget the suspects that have ended, or have outlived the point of their deaths."""
        if not self._watched:
            return
        now = self._node_state.clock.monotonic()
        held = {(run.id, run.token) for run in self._held_runs()}
        for key, (run, cleared_at) in list(self._watched.items()):
            if key not in held:
                del self._watched[key]
            elif now >= cleared_at:
                del self._watched[key]
                self._breakers.on_survived(run)

    def restrict(
        self, lease: NodeLease, capacity: Capacity, ready: Sequence[SuspectQueue], is_idle: bool
    ) -> Capacity:
        """Say which of the `ready` suspects the next claim may take, and what beside them."""
        now = self._node_state.clock.monotonic()
        waiting_since = self._waiting_since
        # The wait starts again, unless this call gets as far as making room.
        self._waiting_since = math.inf
        if self._watched:
            return self._beside_watched(lease, capacity, now)
        if not ready or self._node_state.on_standby:
            return capacity
        suspects = ready[0]
        if suspects.most > 1:
            return capacity._replace(suspects=suspects)
        if self._may_have_to_reap() or (now < self._make_room_at and not is_idle):
            return capacity
        self._waiting_since = min(waiting_since, now)
        waited = now - self._waiting_since
        # One node makes room, so that the others work on. They step in if it does not take the run.
        if not (suspects.is_pinned or self._is_newest(lease)):
            waited -= self._node_timeout
        return self._make_room(capacity, suspects, waited, is_idle) if waited >= 0 else capacity

    def on_claimed(
        self, capacity: Capacity, requests: Sequence[ClaimRequest], runs: Sequence[Run]
    ) -> None:
        """Start watching the suspects among the runs of a claim."""
        source = capacity.suspects
        if not source or all(request.queue != source.queue for request in requests):
            return
        now, timeout = self._node_state.clock.monotonic(), self._node_state.settings.node_timeout
        breakers = self._breakers.by_job
        for run in runs:
            if parent_queue(run.queue) == source.queue:
                cleared_at = now + crashes.time_to_clear(run, breakers.get(run.job), timeout) / 1000
                self._watched[run.id, run.token] = run, cleared_at
        self._source = source
        self._claimed_at = now
        self._waiting_since = math.inf
        # A key, a lock or a pause may defer it again and again, and tasks must not wait for that.
        if source.most == 1:
            self._make_room_at = now + self._node_timeout

    @property
    def _node_timeout(self) -> float:
        """In seconds."""
        return self._node_state.settings.node_timeout / 1000

    def _make_room(
        self, capacity: Capacity, suspects: SuspectQueue, waited: float, is_idle: bool
    ) -> Capacity:
        """The capacity while a suspect that should run alone has `waited` seconds for this node."""
        if is_idle:
            return capacity._replace(suspects=suspects, takes="nothing")
        if waited < self._node_timeout:
            return capacity._replace(takes="windows")
        if suspects.is_likely:
            has_survivors = any(run.deaths for run in self._held_runs())
            timeouts = _WAIT_BESIDE_SURVIVORS if has_survivors else _WAIT_BESIDE_OTHERS
            if waited < timeouts * self._node_timeout:
                return capacity
        # Beside other runs it cannot be shown to be the cause, but it can finish.
        return capacity._replace(suspects=suspects)

    def _beside_watched(self, lease: NodeLease, capacity: Capacity, now: float) -> Capacity:
        """The capacity while this node is trying suspects."""
        if self._source.most > 1:
            return capacity._replace(suspects=self._source._replace(here=len(self._watched)))
        # The oldest node never stands still for long, so there is always one that works.
        if now < self._claimed_at + self._node_timeout or not self._is_oldest(lease):
            return capacity._replace(takes="nothing")
        return capacity

    def _may_have_to_reap(self) -> bool:
        """Whether other nodes may be dead. If this one died too, their runs would wait longer."""
        if self._node_state.time_until_steady() or self._node_state.awaits_reaping:
            return True
        members = self._cluster_view().members
        alive = (node for node in members.nodes if node.state == "alive")
        return any(crashes.is_overdue(node, members.now) for node in alive)

    def _is_oldest(self, lease: NodeLease) -> bool:
        return self._peers(lease)[0].id == lease.node.id

    def _is_newest(self, lease: NodeLease) -> bool:
        # The newest has the least to lose, and its death leaves one that is old enough to reap it.
        return self._peers(lease)[-1].id == lease.node.id

    def _peers(self, lease: NodeLease) -> list[Node]:
        """The working nodes that take the same jobs as this one, oldest first."""
        view = self._cluster_view()
        own = member_of(lease.node)
        ids = {member.node.id for member in view.eligible if member.is_peer_of(own)}
        peers = [
            node
            for node in view.members.nodes
            if node.id in ids and not crashes.is_overdue(node, view.at)
        ]
        return sorted(peers, key=lambda node: (node.started, node.id)) or [lease.node]

    def _cluster_view(self) -> ClusterView:
        node_state = self._node_state
        taken_since = node_state.time.now() - _CLUSTER_VIEW_LIFE
        return node_state.cluster_view.since(taken_since, node_state.controls)
