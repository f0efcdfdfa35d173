"""Which node each run is meant for, and how long the others leave it to that one."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from onbeat.model.controls import Controls
from onbeat.model.definitions import encode, fingerprint
from onbeat.model.durations import SECOND
from onbeat.model.placement import ANYWHERE
from onbeat.policies.balance import Demand, balance
from onbeat.policies.census import Census, Seat, matches
from onbeat.policies.lanes import Lane

# After this a preference lapses, because its node must be full or frozen.
PATIENCE = 3 * SECOND
# An offer is only to spread the load, so it must not make a run late.
OFFER = 200


class ShardMap(Struct, frozen=True):
    """Where the balanced jobs' shards are. A stored format."""

    # The fingerprint of the jobs and the nodes that it was made for.
    inputs: str = ""
    tags: tuple[str, ...] = ()
    # By job, each shard's position in `tags`.
    owners: dict[str, list[int]] = {}


def inputs_of(census: Census) -> str:
    seats = [(seat.tag, seat.manifest) for seat in census.seats]
    return fingerprint(encode([seats, census.controls.placements]))


def rebalance(old: ShardMap, census: Census) -> ShardMap:
    tags = tuple(seat.tag for seat in census.seats)
    demands, base_load = {}, [0.0] * len(tags)
    for job, placement in census.controls.placements.items():
        nodes = census.candidates(job, placement) if placement.has_owners else ()
        if nodes and placement.strategy == "balanced":
            demands[job] = Demand(placement.count, placement.weight, nodes)
        elif nodes and placement.strategy == "average":
            for node in average(placement.count, nodes):
                base_load[node] += placement.weight
    positions = {tag: position for position, tag in enumerate(tags)}
    moved_to = [positions.get(tag, -1) for tag in old.tags]
    previous = {job: [moved_to[each] for each in owners] for job, owners in old.owners.items()}
    capacities = tuple(seat.node.capacity for seat in census.seats)
    return ShardMap(inputs_of(census), tags, balance(demands, capacities, previous, base_load))


def average(shards: int, nodes: Sequence[int]) -> list[int]:
    """Equal blocks, and then the highest shards one each to the first nodes."""
    block, rest = divmod(shards, len(nodes))
    return [node for node in nodes for _ in range(block)] + list(nodes[:rest])


def rotate(shards: int, nodes: Sequence[int], turn: int) -> list[int]:
    return [nodes[(shard + turn) % len(nodes)] for shard in range(shards)]


def deal(
    choices: Iterable[Sequence[int]], census: Census, loads: list[int], order: Sequence[int]
) -> list[int]:
    """Give each run the least loaded of its seats. `order` ranks the seats, to break ties."""
    capacities, dealt = [seat.node.capacity for seat in census.seats], []
    ranks = [
        ((load + 1) / size, at) for load, size, at in zip(loads, capacities, order, strict=True)
    ]
    for seats in choices:
        dealt.append(seat := min(seats, key=ranks.__getitem__))
        ranks[seat] = ranks[seat][0] + 1 / capacities[seat], order[seat]
    return dealt


class Standpoint(NamedTuple):
    """What one node knows about itself and the others."""

    seat: Seat
    controls: Controls
    census: Census | None

    def wait(self, lane: Lane, job: str | None, known_since: int) -> float:
        """For how many milliseconds this node leaves a lane's ready runs to others."""
        job = self.controls.heirs.get(job or "", job or "")
        census, placement = self.census, self.controls.placements.get(job, ANYWHERE)
        if lane.node is None and placement is ANYWHERE:
            return 0
        own = lane.node == self.seat.tag
        vacant = not lane.node or bool(census and census.has_left(lane.node, known_since))
        if lane.tie == "pinned":
            # Whoever takes a departed node's run records it as skipped.
            return 0 if own or vacant else math.inf
        if not matches(self.seat.node, placement.require):
            return math.inf
        if own:
            return 0
        outranked = not matches(self.seat.node, placement.prefer)
        if outranked and (not census or census.preferred(job, placement)):
            return PATIENCE
        return 0 if vacant else OFFER if lane.tie == "offered" else PATIENCE
