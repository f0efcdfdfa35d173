"""Which nodes there are to give work to, and which of them each run is meant for.

A planner takes a `ClusterView`, picks nodes with one of the strategies here, and puts each node's
short id in the name of its runs' queue. Any node may still claim them; `AffinityPolicy` says for
how long the others hold back.

A job with `prefer` or `require` has queues of its own, so that dispatchers can apply them. An
exclusive node counts as able to run only the jobs whose `require` it matches, but it still plans
every job's windows, and reaps.

A shard may be placed on a node that another has not heard of yet. So a node counts as gone only in
a view that was taken after its queue was seen.
"""

import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple
from zlib import crc32

from msgspec import Struct

from onbeat._core.definitions import Controls, Manifest, decode, encode, fingerprint, read_header
from onbeat._core.operations import Membership
from onbeat._core.placement import (
    ANYWHERE,
    NODE_LABEL,
    Candidate,
    Placement,
    Selector,
    selector_text,
)
from onbeat._core.records import Node, NodeDetails, node_name
from onbeat._core.runtime import cached_property
from onbeat._core.time import SECOND
from onbeat._policy.balance import Demand, balance
from onbeat._policy.deploys import StoredJob, stored_entries
from onbeat._policy.queues import QueueSpec

# The slots of a per-node job are below this.
_SLOT_RANGE = 2**31

# How long other nodes leave a placed or preferred run. After that, its node must be full or frozen.
_PREFERENCE_WAIT = 3 * SECOND
# The same for an offered run. An offer is only to spread the load, so it must not make a run late.
OFFER_WAIT = 200


class Member(NamedTuple):
    """A node that can be given work."""

    node: Candidate
    # Its short id, which stands for the node in the names of queues.
    short_id: str
    # The id of its manifest.
    manifest: str
    exclusive: bool = False

    def accepts(self, require: Selector | None) -> bool:
        """Whether it takes work that has this `require`. An exclusive node takes none without."""
        return matches(self.node, require) if require else not self.exclusive

    def is_peer_of(self, other: "Member") -> bool:
        """Whether both declare the same jobs, and neither is kept for other work than the other."""
        if (self.manifest, self.exclusive) != (other.manifest, other.exclusive):
            return False
        return not self.exclusive or self.node.labels == other.node.labels

    def required_by(self, jobs: Container[str], controls: Controls) -> list[str]:
        """Those of these jobs that have a `require` in force which this node matches."""
        return [
            job
            for job, placement in controls.placements.items()
            if job in jobs and placement.require and self.accepts(placement.require)
        ]


class ClusterView:
    """The cluster at one moment: its nodes, what they declare, and which of them take work.

    Methods that choose nodes give their positions in `eligible`.
    """

    def __init__(
        self,
        members: Membership,
        manifests: Mapping[str, Manifest],
        controls: Controls,
        stored: Mapping[str, StoredJob],
    ) -> None:
        self.at = members.now
        self.members = members
        self.controls = controls
        # The stored jobs that are in force.
        self.stored = stored
        self._manifests = manifests
        self._known = {short_id(node.id) for node in members.nodes}
        willing = [
            node
            for node in sorted(members.nodes, key=lambda node: (node_name(node.id), node.started))
            if node.state == "alive"
            and not read_details(node.details).leaving
            and node_name(node.id) not in controls.standby
        ]
        self._staying = {short_id(node.id) for node in willing}
        # The nodes that take work, in order of name.
        self.eligible = [member_of(node) for node in willing if has_lease(node, members.now)]
        self._selections: dict[object, tuple[int, ...]] = {}
        self._live = Counter(each.manifest for each in members.nodes if has_lease(each, self.at))
        self._live_manifests = sorted(self._live.keys() & manifests.keys())

    def live_manifests(self) -> list[tuple[Manifest, int]]:
        """The manifests of the live nodes, each with the number of nodes that have it."""
        return [(self._manifests[each], self._live[each]) for each in self._live_manifests]

    @cached_property
    def displaced(self) -> set[str]:
        """The stored jobs that are not in force, because code declares one of their names."""
        return stored_entries(self._manifests).keys() - self.stored.keys()

    def has_left(self, node: str, since: int) -> bool:
        """Whether the node with this short id takes no more work.

        `since` is a time by which the node had joined. An older view may just not know of it yet.
        """
        return node not in self._staying and (node in self._known or self.at > since)

    def declaring(self, job: str) -> list[Member]:
        """The nodes that take work and have the job's code, wherever it is meant to run."""
        return [each for each in self.eligible if job in self._manifests.get(each.manifest, ())]

    def unrequired(self) -> list[Member]:
        """The exclusive nodes that none of their jobs requires, and that so run nothing."""
        return [
            each
            for each in self.eligible
            if each.exclusive
            and each.manifest in self._manifests
            and not each.required_by(self._manifests[each.manifest], self.controls)
        ]

    def able(self, job: str, placement: Placement) -> tuple[int, ...]:
        """The nodes that have the job's code, and accept its `require`."""
        return self._select(job, placement, None)

    def preferred(self, job: str, placement: Placement) -> tuple[int, ...]:
        """The nodes that are able to run the job, and meet its `prefer` too."""
        return self._select(job, placement, placement.prefer)

    def candidates(self, job: str, placement: Placement) -> tuple[int, ...]:
        """The nodes to place the job on: the preferred ones, or else all that are able."""
        return self.preferred(job, placement) or self.able(job, placement)

    def obstacle(self, job: str) -> str | None:
        """Why no node can take the job's runs. That all nodes are down is left unsaid."""
        owner = self.controls.new_names.get(job, job)
        placement = self.controls.placements.get(owner, ANYWHERE)
        declared = any(job in self._manifests[each] for each in self._live_manifests)
        if job in self.stored and not declared:
            return self.stored[job].obstacle
        if not self._live_manifests or self.able(owner, placement):
            return None
        if not declared:
            return "no live node has a handler for it"
        declaring = self.declaring(job)
        if placement.require and declaring:
            return f"no node that takes work has {selector_text(placement.require)}, as it requires"
        if declaring and all(each.exclusive for each in declaring):
            return "it has no `require`, and only exclusive nodes are there to take it"
        return "every node that could take it is on standby, or shutting down"

    def queue_obstacle(self, job: str, queue: QueueSpec | None) -> str | None:
        """Why no node takes a run from this queue, though one could take the job's newer runs."""
        if not queue or not queue.pool or queue.affinity == "pinned":
            return None
        if (declaring := self.declaring(job)) and all(each.exclusive for each in declaring):
            return "it is older than its job's `require`, so it needs a node that is not exclusive"
        return None

    def slots(self, job: str, placement: Placement) -> tuple[tuple[int, str], ...]:
        """For a per-node job: a number that follows each node's name, and its short id.

        Overlap and state go by that number, which others' comings and goings do not move.
        """
        namesakes: Counter[str] = Counter()
        slots: dict[int, str] = {}
        for member in (self.eligible[index] for index in self.candidates(job, placement)):
            name = member.node.name
            namesakes[name] += 1
            slot = crc32(f"{name}/{namesakes[name]}".encode()) % _SLOT_RANGE
            while slot in slots:
                slot = (slot + 1) % _SLOT_RANGE
            slots[slot] = member.short_id
        return tuple(slots.items())

    def _select(self, job: str, placement: Placement, prefer: Selector | None) -> tuple[int, ...]:
        selectors = placement.require, prefer
        declaring = tuple(
            each
            for each in self._live_manifests
            if _can_serve(self._manifests[each], job, placement)
        )
        # Most jobs have the same answer.
        cache_key = declaring, *(each and tuple(each.items()) for each in selectors)
        if cache_key not in self._selections:
            self._selections[cache_key] = tuple(
                index
                for index, member in enumerate(self.eligible)
                if member.manifest in declaring
                and member.accepts(placement.require)
                and matches(member.node, prefer)
            )
        return self._selections[cache_key]


def matches(node: Candidate, selector: Selector | None) -> bool:
    """Whether a node has one of the values of each of the selector's labels."""
    return not selector or all(
        node.labels.get(label) in values or (label == NODE_LABEL and node.name in values)
        for label, values in selector.items()
    )


def has_lease(node: Node, now: int) -> bool:
    """Whether a node is alive, and its lease has not run out."""
    return node.state == "alive" and now < node.seen + node.timeout


def member_of(node: Node) -> Member:
    details = read_details(node.details)
    candidate = Candidate(node.id, node_name(node.id), details.labels, details.capacity)
    return Member(candidate, short_id(node.id), node.manifest, details.exclusive)


@lru_cache(maxsize=4096)
def short_id(node_id: str) -> str:
    """A node's id in a form that fits in the name of a queue."""
    return fingerprint(node_id)


class ShardMap(Struct, frozen=True, rename={"nodes": "tags"}):
    """Where the balanced jobs' shards are. A stored format."""

    # The fingerprint of the jobs and the nodes that it was made for.
    inputs: str = ""
    # The short ids of those nodes.
    nodes: tuple[str, ...] = ()
    # By job, each shard's position in `nodes`.
    owners: dict[str, list[int]] = {}


def inputs_fingerprint(view: ClusterView) -> str:
    """The fingerprint of all that a `ShardMap` depends on, apart from the map before it."""
    eligible = [(member.short_id, member.manifest) for member in view.eligible]
    return fingerprint(encode([eligible, view.controls.placements]))


def rebalance(old: ShardMap, view: ClusterView) -> ShardMap:
    """The "balanced" strategy: a map for the cluster as it is now, as near to `old` as is even."""
    short_ids = tuple(member.short_id for member in view.eligible)
    demands = {}
    base_load = [0.0] * len(short_ids)
    for job, placement in view.controls.placements.items():
        nodes = view.candidates(job, placement) if placement.has_owners else ()
        if nodes and placement.strategy == "balanced":
            demands[job] = Demand(placement.count, placement.weight, nodes)
        elif nodes and placement.strategy == "average":
            for node in average(placement.count, nodes):
                base_load[node] += placement.weight
    positions = {each: position for position, each in enumerate(short_ids)}
    moved_to = [positions.get(each, -1) for each in old.nodes]
    previous = {job: [moved_to[each] for each in owners] for job, owners in old.owners.items()}
    capacities = tuple(member.node.capacity for member in view.eligible)
    owners = balance(demands, capacities, previous, base_load)
    return ShardMap(inputs_fingerprint(view), short_ids, owners)


def average(shards: int, nodes: Sequence[int]) -> list[int]:
    """The "average" strategy: equal blocks, then the rest one each to the first nodes."""
    block, rest = divmod(shards, len(nodes))
    return [node for node in nodes for _ in range(block)] + list(nodes[:rest])


def rotate(shards: int, nodes: Sequence[int], rotation: int) -> list[int]:
    """The "rotate" strategy: the shards go round the nodes, starting one further each window."""
    return [nodes[(shard + rotation) % len(nodes)] for shard in range(shards)]


def assign(
    choices: Iterable[Sequence[int]], view: ClusterView, loads: list[int], order: Sequence[int]
) -> list[int]:
    """Give each run the least loaded of the nodes that `choices` has for it.

    `loads` and `order` have a number for each eligible node. The lower `order` breaks a tie.
    """
    capacities = [member.node.capacity for member in view.eligible]
    # How full each node would be with one more run.
    ranks = [
        ((load + 1) / capacity, tie_breaker)
        for load, capacity, tie_breaker in zip(loads, capacities, order, strict=True)
    ]
    assigned = []
    for nodes in choices:
        node = min(nodes, key=ranks.__getitem__)
        assigned.append(node)
        fullness, tie_breaker = ranks[node]
        ranks[node] = fullness + 1 / capacities[node], tie_breaker
    return assigned


class AffinityPolicy(NamedTuple):
    """Decides how long one node, `member`, leaves runs to the nodes that they are meant for."""

    member: Member
    controls: Controls
    cluster_view: ClusterView | None

    def ignores(self, queue: QueueSpec) -> bool:
        """Whether the queue is no concern of this node, which is exclusive.

        The runs of a job with `require` have queues of their own, so it ignores all shared ones.
        A run that was pinned to it before a change of `require` can go nowhere else.
        """
        member, job = self.member, queue.job or ""
        if not member.exclusive or (queue.affinity == "pinned" and queue.node == member.short_id):
            return False
        placement = self.controls.placements.get(self.controls.new_names.get(job, job), ANYWHERE)
        return not member.accepts(placement.require)

    def wait(self, queue: QueueSpec, job: str | None, known_since: int) -> float:
        """For how many milliseconds this node leaves a queue's ready runs to others.

        `known_since` is when this node learnt of those runs.
        """
        job = self.controls.new_names.get(job or "", job or "")
        view, placement = self.cluster_view, self.controls.placements.get(job, ANYWHERE)
        if queue.node is None and placement is ANYWHERE:
            return 0
        is_own = queue.node == self.member.short_id
        is_vacant = not queue.node or bool(view and view.has_left(queue.node, known_since))
        if queue.affinity == "pinned":
            # Whoever takes a departed node's run records it as skipped.
            return 0 if is_own or is_vacant else math.inf
        if not matches(self.member.node, placement.require):
            return math.inf
        if is_own:
            return 0
        is_preferred = matches(self.member.node, placement.prefer)
        if not is_preferred and (not view or view.preferred(job, placement)):
            return _PREFERENCE_WAIT
        if is_vacant:
            return 0
        return OFFER_WAIT if queue.affinity == "offered" else _PREFERENCE_WAIT


def _can_serve(manifest: Manifest, job: str, placement: Placement) -> bool:
    """Whether nodes with this manifest can run the job as it is placed.

    A release that knows nothing of shards would do the whole work for each.
    """
    if job not in manifest:
        return False
    if placement.shards is None:
        return True
    declared = read_header(manifest[job]).placement
    return declared is not None and declared.shards is not None


@lru_cache(maxsize=4096)
def read_details(text: str) -> NodeDetails:
    return decode(text, NodeDetails)
