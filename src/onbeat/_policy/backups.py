"""Which nodes of a large cluster are only backups for windows, and when those look for work.

If every node raced for every window, the store's work would grow with the number of nodes. So among
many nodes that can run the same jobs, two look at the exact time, and the others take turns at
looking in between. This only times the looks: any node may fire or claim whatever it finds.
"""

from collections.abc import Container
from typing import NamedTuple

from onbeat._core.operations import Membership
from onbeat._core.records import Node, node_name
from onbeat._core.time import SECOND
from onbeat._policy.cluster import has_lease, read_details

_MOST_WITHOUT_BACKUPS = 4
_PUNCTUAL_NODES = 2

# In milliseconds: the time between the looks of one backup and the next.
_SPACING = 250
# A backup that finds a window so late is needed, and is punctual for a while.
LATE = 100
# Windows are frequent once they have been announced for so long, with no gap so long.
_FREQUENT_FOR, _LONGEST_GAP = 3 * SECOND, 3 * SECOND


class Turn(NamedTuple):
    """A backup's place among so many."""

    place: int
    backups: int

    def next_look(self, after: int, longest: int | None = None) -> int:
        """The first instant of this node's turn that is later than `after`.

        Its turns are no more than `longest` apart.
        """
        period = self.backups * _SPACING
        period = min(period, longest or period)
        # In the middle of its share, and so not on the second, when the punctual nodes are at work.
        phase = (2 * self.place + 1) * period // (2 * self.backups)
        return after + period - (after - phase) % period


def backup_turn(members: Membership, own: Node, standby: Container[str]) -> Turn | None:
    """The node's turn if it is a backup, and None if it must be punctual.

    The newest nodes are the punctual ones, since they outlast a rolling deploy.
    """
    labels = read_details(own.details).labels
    alike = [
        node
        for node in members.nodes
        if node.manifest == own.manifest
        and has_lease(node, members.now)
        and node_name(node.id) not in standby
        and (details := read_details(node.details)).labels == labels
        and not (details.leaving or details.stalled)
    ]
    if len(alike) <= _MOST_WITHOUT_BACKUPS:
        return None
    alike.sort(key=lambda node: (node.started, node.id))
    backups = [node.id for node in alike[:-_PUNCTUAL_NODES]]
    return Turn(backups.index(own.id), len(backups)) if own.id in backups else None


class Announcements(NamedTuple):
    """When a node last heard of new windows, and since when it has without a long gap."""

    since: int = 0
    last: int = 0

    def after(self, now: int) -> "Announcements":
        """What is known after one more."""
        return Announcements(self.since if 0 <= now - self.last < _LONGEST_GAP else now, now)

    @property
    def are_frequent(self) -> bool:
        """Whether a backup leaves windows to its turn. A burst after a pause needs every node."""
        return self.last - self.since >= _FREQUENT_FOR
