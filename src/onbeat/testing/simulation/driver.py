"""Moves a cluster of nodes, and their handlers, through fake time, from each event to the next.

`Simulation` takes every step, on any store. `JumpingSimulation`, which `Harness` uses, leaves out
idle time, and has a store of its own for that.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from msgspec import structs

from onbeat._core.definitions import Manifest
from onbeat._core.errors import ConfigError, OnbeatError
from onbeat._core.limits import HELD_TASKS
from onbeat._core.operations import (
    ClaimRequest,
    ClaimResult,
    HistoryGroup,
    InsertParams,
    Membership,
)
from onbeat._core.records import Node
from onbeat._engine.state import NodeLease
from onbeat._policy.deploys import absences
from onbeat._shared.batches import has_live_members, open_batches
from onbeat.stores import StoreTarget
from onbeat.stores.memory.data import Data
from onbeat.stores.memory.store import MemoryStore
from onbeat.stores.protocols import StoreOptions
from onbeat.testing.simulation.borrowed_loop import BorrowedLoop
from onbeat.testing.simulation.lifespans import NodeLifespan
from onbeat.testing.simulation.node import SteppedNode
from onbeat.testing.simulation.timeline import (
    MOST_ROUNDS,
    Guest,
    SteppedLoop,
    Timeline,
    never,
    whole_millis,
)
from onbeat.testing.simulation.transaction_turns import TransactionTurns

if TYPE_CHECKING:
    from onbeat.testing.simulation.sql_store import SqlHarnessStore

# The most batches that are looked at for one that can end.
_ALL_BATCHES = 1_000_000
# Milliseconds in which every node polls for what another has done.
_ONE_POLL = 2000
# How many `node_timeout`s the nodes get to react to a change, or to a run that nobody takes.
_TIMEOUTS_TO_REACT = 3


class Simulation:
    """Nodes on one timeline. It takes every heartbeat and every poll, and so works on any store."""

    def __init__(self, epoch: int, timeline: Timeline | None = None) -> None:
        self.epoch = epoch
        self.timeline = timeline or Timeline()
        self.nodes: list[SteppedNode] = []
        self.loop = SteppedLoop(self.timeline, self._has_coroutine_handlers)

    def run_for(self, millis: float, done: Callable[[], bool] = never) -> None:
        """Do all that is due up to and including the end, unless `done` comes true first."""
        timeline = self.timeline
        if timeline.running:
            raise OnbeatError("a handler cannot move the clock; use current_run().sleep()")
        end = timeline.elapsed + millis
        self._run_until_idle()
        while timeline.elapsed < end and not done():
            self._move_on(end)
            self._run_until_idle()

    def handlers_guest(self) -> Guest | None:
        return None

    def active_nodes(self) -> list[SteppedNode]:
        """The nodes that are not frozen, and have not left."""
        return [node for node in self.nodes if node.active]

    def close(self) -> None:
        """Tell all handlers to stop, and let their threads end."""
        if self.timeline.closed:
            return
        for node in self.nodes:
            node.close()
        self._before_loop_stops()
        self.loop.call_soon(self.loop.stop)
        self.timeline.close()

    def _before_loop_stops(self) -> None:
        """A part of `close`, for what needs the handlers to have ended and the loop to run."""

    def _after_round(self) -> bool:
        """Called when all have had a turn. True if it has given them more to do."""
        return False

    def _move_on(self, limit: float) -> None:
        """Set the time to that of the next event, or to `limit` if that is sooner."""
        turns = (node.next_event() for node in self.active_nodes())
        self.timeline.elapsed = int(min(limit, self.timeline.next_event(), *turns))

    def _run_until_idle(self) -> None:
        """Do all that is due at the present instant."""
        for _ in range(MOST_ROUNDS):
            moved = self.timeline.run_ready()
            for node in self.nodes:
                if node.active and node.turn():
                    moved = True
            if not self._after_round() and not moved:
                return
        raise OnbeatError(
            "the nodes keep finding work without the clock moving; "
            "does a task enqueue itself with no delay?"
        )

    def _has_coroutine_handlers(self) -> bool:
        executions = (
            each for node in self.active_nodes() for each in node.engine.executor.active()
        )
        return any(each.stop.task for each in executions)


class JumpingSimulation(Simulation):
    """A simulation that jumps over the time in which nodes would only renew their leases and poll.

    Whenever anything else could happen, it takes every step. A service with a new kind of deadline
    must have it listed in `_deadlines`, unless it falls soon after a change of the nodes or jobs.
    """

    def __init__(self, epoch: int, target: "StoreTarget | None" = None) -> None:
        """`target` is an SQL database for the store, which is otherwise in memory."""
        self.sql: SqlHarnessStore | None = None
        if target is not None:
            # Here, so that other tests need not load SQLAlchemy.
            from onbeat.testing.simulation import sql_store

            self.sql = sql_store.SqlHarnessStore(target, self.now)
        super().__init__(epoch)
        self.store = self.sql or HarnessStore(self.now)
        self.turns = TransactionTurns(self.timeline, bool(self.sql and self.sql.has_one_writer))
        self.lifespans: dict[SteppedNode, NodeLifespan] = {}
        self.borrowed: BorrowedLoop | None = None
        # Whether coroutines start on the borrowed loop even while the test is not awaiting.
        self.stays_on_borrowed = False
        self._moves_seen = 0
        # The nodes, their leases and the catalog's revision, and when any of that last changed.
        self._cluster_state: object = None
        self._cluster_changed_at = 0
        self._called_at = 0

    def now(self) -> int:
        """The fake wall time, in milliseconds since the epoch."""
        return self.epoch + self.timeline.elapsed

    def run_for(self, millis: float, done: Callable[[], bool] = never) -> None:
        borrowed = self.borrowed
        if borrowed and borrowed.is_current() and (borrowed.is_driven or borrowed.in_node()):
            borrowed.refuse_to_block()
        # The test may have changed anything since the last call.
        self._called_at = self.timeline.elapsed
        if self.sql:
            self.sql.wake()
        super().run_for(millis, done)

    def borrow_loop(self) -> BorrowedLoop:
        """Make the running loop the timeline's guest, in the place of any that has closed."""
        if self.borrowed and self.borrowed.loop.is_closed() and not self.stays_on_borrowed:
            self.release_loop()
        if not self.borrowed:
            self.borrowed = BorrowedLoop(self.timeline, lambda process: process in self.nodes)
            self.timeline.guest = self.borrowed
        if not self.borrowed.is_current():
            raise ConfigError(
                "the harness's handlers run on another event loop; give the test and its "
                "fixtures the same loop"
            )
        return self.borrowed

    def release_loop(self) -> None:
        """Give the borrowed loop back, if there is one."""
        if borrowed := self.borrowed:
            self.borrowed = self.timeline.guest = None
            borrowed.release()

    def handlers_guest(self) -> Guest | None:
        if self.stays_on_borrowed:
            return self.borrowed
        # Resources belong to the loop on which they were opened.
        is_free = self.borrowed and self.borrowed.is_driven and not self.lifespans
        return self.borrowed if is_free else None

    def _before_loop_stops(self) -> None:
        if self.borrowed:
            self.borrowed.wake()
        if self.borrowed or self.lifespans:
            self.timeline.close()
        while self.lifespans:
            self.lifespans.popitem()[1].end()

    def _after_round(self) -> bool:
        for node in [each for each in self.lifespans if each.engine.heartbeat.left.is_set()]:
            self.lifespans[node].end()
            self.lifespans.pop(node, None)
        if not self.sql:
            return False
        self.sql.raise_failure()
        # A handler may have committed anything, on a connection of its own.
        has_moved, self._moves_seen = self.timeline.moves > self._moves_seen, self.timeline.moves
        if has_moved:
            self.sql.wake()
        return has_moved

    def _move_on(self, limit: float) -> None:
        timeline, nodes = self.timeline, self.active_nodes()
        jump = min(limit, timeline.next_event()) - timeline.elapsed
        if nodes and jump > _ONE_POLL:
            jump = min(jump, self._idle_for(nodes))
        if nodes and jump > _ONE_POLL:
            self._jump(nodes, int(jump))
        else:
            super()._move_on(limit)

    def _jump(self, nodes: list[SteppedNode], millis: int) -> None:
        """Move the time on, and leave the leases as the heartbeats in between would have."""
        self.timeline.elapsed += millis
        for node_state in (node.engine.node_state for node in nodes):
            if lease := node_state.lease:
                node_state.lease = replace(lease, trusted_until=lease.trusted_until + millis / 1000)
        # All renew before any of them looks for the dead.
        for node in nodes:
            node.turn_service(node.engine.heartbeat)

    def _idle_for(self, nodes: list[SteppedNode]) -> float:
        """Milliseconds for which nothing will happen, or zero if that is in doubt."""
        elapsed = self.timeline.elapsed
        last_activity = max(self._called_at, *(node.last_activity for node in nodes))
        if elapsed < last_activity + _ONE_POLL:
            return 0
        members = self.store.members()
        leases = {
            node: lease for node in nodes if (lease := node.engine.node_state.trusted_lease())
        }
        alive = {node.id for node in members.nodes if node.state == "alive"}
        # A node has yet to join, or to be reaped.
        if len(leases) < len(nodes) or alive != {lease.node.id for lease in leases.values()}:
            return 0
        state = alive, self.store.revision(), [lease.steady_since for lease in leases.values()]
        if state != self._cluster_state:
            self._cluster_state, self._cluster_changed_at = state, elapsed
        time_to_react = _TIMEOUTS_TO_REACT * max(lease.node.timeout for lease in leases.values())
        if elapsed < self._cluster_changed_at + time_to_react:
            return 0
        batches = open_batches(self.store, _ALL_BATCHES)
        if not all(each.is_incomplete or has_live_members(self.store, each.id) for each in batches):
            return 0
        ready_at = self.store.first_ready_after(self.now() - time_to_react)
        moments = ready_at, self.store.first_limit_after(self.now() - _ONE_POLL)
        waits = [math.inf, *(each - self.now() for each in moments if each is not None)]
        for node, lease in leases.items():
            waits += self._deadlines(node, lease, members)
        return min(waits)

    def _deadlines(
        self, node: SteppedNode, lease: NodeLease, members: Membership
    ) -> Iterator[float]:
        """Milliseconds until each thing that this node will do of its own accord."""
        engine, node_state = node.engine, node.engine.node_state
        if lease.local_jobs is not engine.job_loader.local_jobs():
            yield 0
        if node_state.working_lease():
            if not node_state.on_standby:
                wake_at = self.store.first_wake(lease.local_jobs.manifest)
                if wake_at is not None:
                    yield wake_at - members.now
            for absence in absences(members).values():
                # Early, because an absence is only known up to the last heartbeat.
                yield node_state.settings.retire_after - absence - lease.node.timeout
        for breaker in engine.executor.breakers.tripped.values():
            if members.now < breaker.next_try + _TIMEOUTS_TO_REACT * lease.node.timeout:
                yield breaker.next_try - members.now
        # The rest are on the monotonic clock.
        moments = [] if node_state.grace_ends is None else [node_state.grace_ends]
        moments += engine.dispatcher.quarantine.deadlines()
        for execution in engine.executor.active():
            limits = execution.definition.timeout, execution.definition.warn_after
            moments += [execution.began + limit / 1000 for limit in limits if limit]
        now = self.timeline.monotonic()
        yield from (left for moment in moments if (left := whole_millis(moment - now)) > 0)


class HarnessStore(MemoryStore):
    """The memory store, as a test wants it.

    It prunes nothing, orders tasks as they were enqueued, and tells when it next has work.
    """

    def __init__(self, now: Callable[[], int]) -> None:
        super().__init__(Data(), StoreOptions("default", 1, now))
        self._ids: set[str] = set()
        # When a rate or a hold next lets each queue's runs start, as its last claim was told.
        self._opens_at: dict[str, int] = {}

    def first_wake(self, manifest: Manifest) -> int | None:
        """When the first of these jobs is due."""
        with self._lock:
            return self._data.jobs.earliest(manifest)

    def first_ready_after(self, instant: int) -> int | None:
        """The earliest `ready_at` of a pending run that is later than this."""
        with self._lock:
            heads = [self._data.head(queue, 0, instant) for queue in self._data.queues]
        times = (head.upcoming for head in heads if head and head.upcoming is not None)
        return min(times, default=None)

    def first_limit_after(self, instant: int) -> int | None:
        """The first time after this at which a rate or a hold lets a run start, or one expires."""
        with self._lock:
            data = self._data
            turns = (data.head(queue, instant + 1, instant) for queue in data.turns)
            expiring = data.expiring[bisect_left(data.expiring, (instant,)) :][:1]
            times = [head.first for head in turns if head] + [at + 1 for at, _ in expiring]
            return min(
                (at for at in (*times, *self._opens_at.values()) if at > instant), default=None
            )

    def claim(
        self, node: Node, requests: Sequence[ClaimRequest], survey: bool = True
    ) -> ClaimResult:
        claimed = super().claim(node, requests, survey)
        self._opens_at |= claimed.ask_again
        # A request that is not limited is not told of a hold.
        keys = [(HELD_TASKS, name) for request in requests for name in request.names]
        self._opens_at |= {hold.key: hold.until for hold in self.limit_entries(keys)}
        return claimed

    def enqueue(
        self, inserts: Sequence[InsertParams], wake: bool, connection: object = None
    ) -> list[str]:
        return super().enqueue(self.numbered(inserts), wake, connection)

    def numbered(self, inserts: Sequence[InsertParams]) -> list[InsertParams]:
        """Give the runs ids in the order of their enqueueing, unless they have such ids already.

        Ids break ties between runs that are due together, and a producer's are random.
        """
        return [
            each
            if each.run.id in self._ids
            else structs.replace(each, run=structs.replace(each.run, id=self._next_id()))
            for each in inserts
        ]

    def prune_history(self, before: int, limit: int) -> int:
        return 0

    def history_groups(self) -> list[HistoryGroup]:
        return []

    def _next_id(self) -> str:
        self._ids.add(run_id := f"{self._now():011x}{len(self._ids):018x}")
        return run_id
