"""What a node's services share: its settings, its jobs, its lease and the store's time.

`NodeState`, at the end, holds all of it, and every service is given the same one.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from random import Random
from threading import Lock
from typing import Any

from msgspec import structs

from onbeat._core.definitions import Controls, Definition, Manifest, encode, fingerprint
from onbeat._core.operations import EntryKey
from onbeat._core.records import Node
from onbeat._core.runtime import cached_property
from onbeat._core.time import Clock
from onbeat._core.values import DEFAULT_MAX_PAYLOAD
from onbeat._engine.host import Reserve
from onbeat._engine.service import OutageLog
from onbeat._policy.backups import Turn
from onbeat._policy.dispatch import JobRouting
from onbeat._policy.firing_throttle import FiringThrottle
from onbeat._policy.flow_control import partitioning_of
from onbeat._policy.queues import Partitioning, PoolName
from onbeat._runner.carry import Carry
from onbeat._runner.function import Handler
from onbeat._shared.cluster import ClusterViewCache
from onbeat.stores.protocols import Store
from onbeat.stores.sidecar import Renewal, Route, gil_wait

DEFAULT_HISTORY_BYTES = 256 * 1024 * 1024
DEFAULT_MAX_TRANSACTIONS = 5

_GIL_WAITS_IN_A_ROUND = 100


@dataclass(frozen=True)
class NodeSettings:
    """The `Scheduler`'s options that concern a node, already checked.

    The fields give durations in milliseconds, and the properties in seconds.
    """

    workers: int
    async_workers: int
    node_timeout: int
    shutdown_grace: int
    retire_after: int
    history: int
    history_limit: int
    history_bytes: int = DEFAULT_HISTORY_BYTES
    max_transactions: int = DEFAULT_MAX_TRANSACTIONS
    max_payload: int = DEFAULT_MAX_PAYLOAD
    capacity: float = 1
    labels: dict[str, str] = field(default_factory=dict)
    exclusive: bool = False
    node_name: str | None = None
    carry: Carry = ()
    # From `--max-runs`: after so many runs, the node takes only windows until it is replaced.
    max_runs: int | None = None
    # From `--reload`: the pids of this node's predecessors on this host, which have ended.
    # Unless it is None, the definitions that no live node has lapse as soon as this one joins.
    supersedes: tuple[int, ...] | None = None

    @property
    def beat(self) -> float:
        """Seconds between renewals. Three in a row can fail before handlers are told to stop."""
        return self.node_timeout / 5000

    @property
    def deadline(self) -> float:
        """Seconds that a store call may take, so that a silent one leaves time to try again."""
        return min(max(self.node_timeout / 3000, 1), 10)

    @property
    def stall(self) -> float:
        """Seconds without progress that make a service stalled. A round may wait for many calls."""
        return max(self.node_timeout * 3 / 1000, 5)

    @property
    def longest_write_lock(self) -> float:
        """Seconds that a handler may keep all other writers out, the heartbeat among them."""
        return self.beat


@dataclass(frozen=True)
class LocalJobs:
    """The jobs and tasks that a node can run, at one moment.

    Each of the four mappings is by name, and has an entry for every alias too.
    """

    manifest: Manifest
    handlers: Mapping[str, Handler]
    definitions: Mapping[str, Definition]
    # A job's name, and then its aliases.
    names: Mapping[str, tuple[str, ...]]

    @cached_property
    def id(self) -> str:
        """The hash under which the manifest is stored."""
        return fingerprint(encode(self.manifest))

    @cached_property
    def jobs(self) -> list[str]:
        """The names, without the aliases."""
        return [name for name, names in self.names.items() if name == names[0]]

    @cached_property
    def renamed(self) -> set[str]:
        """The jobs that have aliases."""
        return {name for name in self.jobs if self.definitions[name].aliases}

    @cached_property
    def routings(self) -> dict[str, JobRouting]:
        """For each name, what the dispatcher must know to claim its runs."""
        return {
            name: JobRouting(
                self.handlers[name].pool,
                structs.replace(each.limits, concurrency=each.most_running),
                self.names[name],
                each.failover,
                partitioning_of(each),
                each.is_exclusive and not each.is_split,
            )
            for name, each in self.definitions.items()
        }

    @cached_property
    def limited(self) -> set[str]:
        """The jobs whose pending runs may have to wait for a running one to end."""
        return {
            name
            for name, each in self.definitions.items()
            if each.needs_own_queue or each.partition_concurrency or each.ordered
        }

    @cached_property
    def partitioned(self) -> dict[str, Partitioning]:
        """The tasks all of whose runs belong in partitions."""
        return {name: kind for name, each in self.routings.items() if (kind := each.partitioning)}

    @cached_property
    def shortest_expiry(self) -> float:
        """The least `expires` that a task declares, or infinity."""
        declared = (each.expires for each in self.definitions.values())
        return min((each for each in declared if each is not None), default=math.inf)

    @cached_property
    def tasks(self) -> list[str]:
        """The names that have no schedule."""
        return [name for name, definition in self.definitions.items() if not definition.schedule]


@dataclass(frozen=True)
class NodeLease:
    """A node's right to work under one id, as of its last heartbeat. Times are monotonic."""

    node: Node
    local_jobs: LocalJobs
    # Handlers are told to stop at this time, a beat before anyone may reap the node.
    trusted_until: float
    # Since when every renewal has succeeded; infinite after one that failed.
    steady_since: float


class LeaseKeeper:
    """Has the sidecar renew a node's lease while the heartbeat cannot get the GIL.

    With no route to a sidecar, as under a fake clock, it does nothing.
    """

    def __init__(self, route: Route | None = None) -> None:
        self._route = route
        self._lock = Lock()
        self._node_id = ""
        self._renewal: Renewal | None = None

    def follow(self, node: Node, due: float, beat: float) -> None:
        """Tell the sidecar of a lease that the heartbeat means to renew again at `due`."""
        if not self._route:
            return
        with self._lock:
            if node.id == self._node_id and self._renewal:
                self._renewal.postpone(due)
            elif route := self._route:
                self._renewal = self._renewal or Renewal()
                route.keep_node(self._renewal, structs.replace(node, details=""), due, beat)
                self._node_id = node.id

    def renewed_at(self, node_id: str) -> float:
        """When the sidecar last renewed this node's lease, on the monotonic clock."""
        renewal = self._renewal
        return renewal.renewed_at() if renewal and node_id == self._node_id else -math.inf

    def gil_allowance(self) -> float:
        """The seconds that a service's round may now spend on waiting for the GIL."""
        return _GIL_WAITS_IN_A_ROUND * gil_wait() if self._route else 0

    def end(self) -> None:
        """Have the sidecar stop renewing, for good."""
        with self._lock:
            self._route = None
            if self._renewal:
                self._renewal.cancel()


class StoreTime:
    """The store's clock, as an offset from this process's monotonic one.

    Instants are in milliseconds since the epoch. A change of the offset by more than `tolerance`
    seconds counts as a step of the store's clock.
    """

    def __init__(self, clock: Clock, tolerance: float) -> None:
        self._clock = clock
        self._tolerance = tolerance * 1000
        self._offset: float | None = None
        # The highest offset that the last reading allowed.
        self._highest = math.inf
        self._lock = Lock()
        # When, on the monotonic clock, the store's last jumped; and by how many milliseconds.
        self.stepped_at = -math.inf
        self.stepped_by = 0

    def observe(self, store_now: int, asked_at: float) -> None:
        """Learn from a reading that was taken between `asked_at` and now.

        The offset stays at the low end of what the readings allow, so a wait never ends early.
        """
        received_at = self._clock.monotonic()
        lowest = store_now - received_at * 1000
        highest = store_now + 1 - asked_at * 1000
        with self._lock:
            if self._offset is None:
                self._offset, self._highest = lowest, highest
                return
            forward = max(lowest - self._highest, 0)
            back = max(self._offset - highest, 0)
            if abs(forward - back) > self._tolerance:
                self.stepped_at, self.stepped_by = received_at, round(forward - back)
            if not lowest <= self._offset <= highest:
                self._offset = lowest
            self._highest = highest

    def now(self) -> int:
        """The store's time, without asking the store."""
        return self.at(self._clock.monotonic())

    def at(self, monotonic: float) -> int:
        """The store's time at this reading of the monotonic clock."""
        # With half a microsecond more, so that float error cannot cost a whole millisecond.
        return math.floor(monotonic * 1000 + (self._offset or 0) + 0.0005)

    def until(self, instant: float) -> float:
        """Seconds until the store's clock reaches `instant`."""
        return 0 if instant <= self.now() else max(instant - self._exactly_now(), 0) / 1000

    def skew(self) -> int:
        """This host's wall clock minus the store's."""
        return 0 if self._offset is None else self._clock.wall() - self.now()

    def _exactly_now(self) -> float:
        return self._clock.monotonic() * 1000 + (self._offset or 0)


@dataclass
class NodeState:
    """A node's way to the store, and what it knows of its own place in the cluster.

    Any thread may read it. A field that changes is replaced whole, so readers need no lock.
    """

    store: Store
    settings: NodeSettings
    clock: Clock
    random: Random
    time: StoreTime = field(init=False)
    outages: OutageLog = field(init=False)
    cluster_view: ClusterViewCache = field(init=False)
    lease_keeper: LeaseKeeper = field(default_factory=LeaseKeeper)
    reserve: Reserve = field(default_factory=Reserve)
    # What the lifespans have yielded. It is set before the node joins.
    resources: Mapping[str, Any] = field(default_factory=dict)

    # Written by the heartbeat alone, like the rest of this group. None until the node has joined.
    lease: NodeLease | None = None
    # The revision of the catalog at which the controls were read.
    revision: int | None = None
    controls: Controls = field(default_factory=Controls)
    # When the store last confirmed that revision, by its own clock.
    confirmed_at: int = 0
    # Whether an operator has drained this node.
    on_standby: bool = False
    # Why an operator has cancelled each of this node's runs, by id and token.
    cancellations: dict[tuple[str, int], str] = field(default_factory=dict)

    # When the grace of a shutdown ends, on the monotonic clock, once one has begun.
    grace_ends: float | None = None
    # From the dispatcher: the node is stopping, holds no run any more, and will claim none.
    drained: bool = False
    # From the dispatcher: how many runs it has given to the executor.
    runs_taken: int = 0
    # From the notifier: whether the store's wake-ups are reaching this node.
    listening: bool = False
    # From the reaper: whether another node's lease has run out, or may have, and its runs are not
    # completed yet.
    awaits_reaping: bool = True
    # From the planner: when other work must make way for a window.
    firing_throttle: FiringThrottle = field(default_factory=FiringThrottle)
    # From maintenance: how many nodes are alive, and this one's turn if it is a backup among them.
    live_nodes: int = 1
    turn: Turn | None = None
    # From the planner and the dispatcher: until when a backup is punctual, on the monotonic clock.
    needed_until: float = -math.inf
    # From the executor: the ends of the holds that handlers here have just asked for. They cover
    # the runs that were claimed before the store had those holds.
    holds: dict[EntryKey, int] = field(default_factory=dict)
    # From the health check: the pools that failed it.
    unfit_pools: frozenset[PoolName] = frozenset()

    def __post_init__(self) -> None:
        self.time = StoreTime(self.clock, tolerance=self.settings.beat)
        self.outages = OutageLog(self.clock)
        self.cluster_view = ClusterViewCache(self.store)

    @property
    def is_retiring(self) -> bool:
        """Whether the node is stopping, but lets its runs take as long as they need."""
        return self.grace_ends == math.inf

    def trusted_lease(self) -> NodeLease | None:
        """The lease, if the heartbeat or the sidecar has renewed it recently enough."""
        lease = self.lease
        if not lease or (now := self.clock.monotonic()) < lease.trusted_until:
            return lease
        trusted_for = self.settings.node_timeout / 1000 - self.settings.beat
        until = self.lease_keeper.renewed_at(lease.node.id) + trusted_for
        # Not steady, since only the heartbeat notices an outage.
        return replace(lease, trusted_until=until, steady_since=math.inf) if now < until else None

    def working_lease(self) -> NodeLease | None:
        """The lease, if it is trusted and the node is not stopping, and so may take on new work."""
        return self.trusted_lease() if self.grace_ends is None else None

    def may_claim_for(self, pool: PoolName) -> bool:
        """Whether the pool is healthy, and no operator has drained the node."""
        return not (self.on_standby or self.reserve.shortage or pool in self.unfit_pools)

    def backup_turn(self) -> Turn | None:
        """The node's turn while it is a backup. Without wake-ups, no node can be one."""
        is_backup = self.listening and self.clock.monotonic() >= self.needed_until
        return self.turn if is_backup else None

    def step_in(self) -> None:
        """Have a backup be punctual for as long as it takes to learn that other nodes are gone."""
        self.needed_until = self.clock.monotonic() + self.settings.node_timeout / 1000

    def time_until_steady(self) -> float:
        """Seconds until this node may declare others dead, or judge the history by its age.

        After an outage, a freeze or a jump of the store's clock, every lease looks expired until
        its owner has had time to renew it.
        """
        lease = self.trusted_lease()
        if not lease:
            return math.inf
        since = max(lease.steady_since, self.time.stepped_at)
        return max(since + self.settings.node_timeout / 1000 - self.clock.monotonic(), 0)
