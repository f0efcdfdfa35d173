"""Which nodes there are to give work to."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple
from zlib import crc32

from onbeat.model.caching import cached_property
from onbeat.model.controls import Controls
from onbeat.model.definitions import Manifest, decode, fingerprint
from onbeat.model.names import node_name
from onbeat.model.operations import Members
from onbeat.model.placement import (
    ANYWHERE,
    NODE_LABEL,
    Candidate,
    Placement,
    Selector,
    selector_text,
)
from onbeat.model.records import Node, NodeDetails
from onbeat.policies.outlines import outline
from onbeat.policies.stored import StoredJob, stored_entries

_SLOTS = 2**31


class Seat(NamedTuple):
    node: Candidate
    # Stands for the node in the names of lanes.
    tag: str
    manifest: str


class Census:
    """The cluster at one moment."""

    def __init__(
        self,
        members: Members,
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
        self._known = {tag_of(node.id) for node in members.nodes}
        willing = [
            node
            for node in sorted(members.nodes, key=lambda node: (node_name(node.id), node.started))
            if node.state == "alive"
            and not _details(node.details).leaving
            and node_name(node.id) not in controls.standby
        ]
        self._staying = {tag_of(node.id) for node in willing}
        # In order of name.
        self.seats = [seat_of(node) for node in willing if has_lease(node, members.now)]
        self._selections: dict[object, tuple[int, ...]] = {}
        self._live = Counter(each.manifest for each in members.nodes if has_lease(each, self.at))
        self._live_manifests = sorted(self._live.keys() & manifests.keys())

    def live_manifests(self) -> list[tuple[Manifest, int]]:
        """Each with the number of nodes behind it."""
        return [(self._manifests[each], self._live[each]) for each in self._live_manifests]

    @cached_property
    def displaced(self) -> set[str]:
        """The stored jobs that are not in force."""
        return stored_entries(self._manifests).keys() - self.stored.keys()

    def has_left(self, tag: str, since: int) -> bool:
        """`since` is a time by which the node had joined."""
        return tag not in self._staying and (tag in self._known or self.at > since)

    def able(self, job: str, placement: Placement) -> tuple[int, ...]:
        """The seats that may run the job, by position."""
        return self._select(job, placement, (placement.require,))

    def preferred(self, job: str, placement: Placement) -> tuple[int, ...]:
        return self._select(job, placement, (placement.require, placement.prefer))

    def candidates(self, job: str, placement: Placement) -> tuple[int, ...]:
        return self.preferred(job, placement) or self.able(job, placement)

    def obstacle(self, job: str) -> str | None:
        """Why no node can take the job's runs. That all nodes are down is left unsaid."""
        owner = self.controls.heirs.get(job, job)
        placement = self.controls.placements.get(owner, ANYWHERE)
        declared = any(job in self._manifests[each] for each in self._live_manifests)
        if job in self.stored and not declared:
            return self.stored[job].obstacle
        if not self._live_manifests or self.able(owner, placement):
            return None
        if not declared:
            return "no live node has a handler for it"
        if placement.require and self.able(job, ANYWHERE):
            return f"no node that takes work has {selector_text(placement.require)}, as it requires"
        return "every node that could take it is on standby, or shutting down"

    def slots(self, job: str, placement: Placement) -> tuple[tuple[int, str], ...]:
        """For a per-node job: a number that follows each node's name, and the node's tag.

        Overlap and state go by that number, which others' comings and goings do not move.
        """
        namesakes: Counter[str] = Counter()
        slots: dict[int, str] = {}
        for seat in (self.seats[index] for index in self.candidates(job, placement)):
            namesakes[name := seat.node.name] += 1
            slot = crc32(f"{name}/{namesakes[name]}".encode()) % _SLOTS
            while slot in slots:
                slot = (slot + 1) % _SLOTS
            slots[slot] = seat.tag
        return tuple(slots.items())

    def _select(
        self, job: str, placement: Placement, selectors: tuple[Selector | None, ...]
    ) -> tuple[int, ...]:
        declaring = tuple(
            each for each in self._live_manifests if _serves(self._manifests[each], job, placement)
        )
        # Most jobs have the same answer.
        alike = declaring, *(each and tuple(each.items()) for each in selectors)
        if alike not in self._selections:
            self._selections[alike] = tuple(
                index
                for index, seat in enumerate(self.seats)
                if seat.manifest in declaring and all(matches(seat.node, s) for s in selectors)
            )
        return self._selections[alike]


def matches(node: Candidate, selector: Selector | None) -> bool:
    return not selector or all(
        node.labels.get(label) in values or (label == NODE_LABEL and node.name in values)
        for label, values in selector.items()
    )


def has_lease(node: Node, now: int) -> bool:
    return node.state == "alive" and now < node.seen + node.timeout


def seat_of(node: Node) -> Seat:
    details = _details(node.details)
    candidate = Candidate(node.id, node_name(node.id), details.labels, details.capacity)
    return Seat(candidate, tag_of(node.id), node.manifest)


@lru_cache(maxsize=4096)
def tag_of(node_id: str) -> str:
    return fingerprint(node_id)


def _serves(manifest: Manifest, job: str, placement: Placement) -> bool:
    """A release that knows nothing of shards would do the whole work for each."""
    if job not in manifest or placement.shards is None:
        return job in manifest
    declared = outline(manifest[job]).placement
    return declared is not None and declared.shards is not None


@lru_cache(maxsize=4096)
def _details(text: str) -> NodeDetails:
    return decode(text, NodeDetails)
