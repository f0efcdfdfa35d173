"""Which nodes of a large cluster are only backups for windows, and when those look for work.

If every node raced for every window, the store's work would grow with the number of nodes. So among
many nodes that can run the same jobs, two look at the exact time, and the others take turns at
looking in between. This only times the looks: any node may fire or claim whatever it finds.

Nodes are *alike* if they take work, have the same manifest and labels, and are both exclusive or
both not. One that a `prefer` or `require` names is like only its namesakes. Among them the
*punctual* ones are the newest, which outlasts a rolling deploy, and the oldest, which outlasts a
cluster's shrinking. The oldest is chosen from another host if there is one. A node without wake-ups
is never a backup.

A backup hears arrivals of tasks, and of windows that are meant for it. It hears those of other
windows until they become frequent. Those that are meant for no node are counted apart, so a burst
beside a job that fires each second reaches every node. A backup applies no firing throttle, and
does not prune by the clock.

A backup *steps in*, and is punctual for one `node_timeout`, when it finds a job late, or empties a
queue of late windows.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from onbeat._core.definitions import Controls
from onbeat._core.operations import ClaimRequest, ClaimResult, Membership
from onbeat._core.placement import NODE_LABEL
from onbeat._core.records import Node, node_name
from onbeat._core.time import SECOND
from onbeat._policy.cluster import has_lease, read_details, short_id
from onbeat._policy.queues import parse_queue_name

_MOST_WITHOUT_BACKUPS = 4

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


def backup_turns(members: Membership, controls: Controls) -> dict[tuple[str, str], Turn]:
    """The turn of each backup, by its id and its manifest's. All other nodes must be punctual."""
    turns = {}
    for alike in _groups_of_alike_nodes(members, controls):
        if len(alike) > _MOST_WITHOUT_BACKUPS:
            punctual = _punctual_ids(alike)
            backups = [node for node in alike if node.id not in punctual]
            # Not by age or name, or the nodes of a host that fails would leave one long gap.
            backups.sort(key=lambda node: short_id(node.id))
            for place, node in enumerate(backups):
                turns[node.id, node.manifest] = Turn(place, len(backups))
    return turns


def _groups_of_alike_nodes(members: Membership, controls: Controls) -> Iterable[list[Node]]:
    """The nodes that take work, in groups within which any can stand in for any other."""
    named = {
        name
        for placement in controls.placements.values()
        for selector in (placement.prefer, placement.require)
        for name in (selector or {}).get(NODE_LABEL, ())
    }
    groups = defaultdict(list)
    for node in members.nodes:
        name = node_name(node.id)
        if has_lease(node, members.now) and name not in controls.standby:
            details = read_details(node.details)
            if not (details.leaving or details.stalled):
                labels = frozenset(details.labels.items())
                own_name = name if name in named else None
                groups[node.manifest, labels, details.exclusive, own_name].append(node)
    return groups.values()


def _punctual_ids(alike: list[Node]) -> tuple[str, str]:
    """The two nodes that are least likely to go together.

    One is the newest, which outlasts a rolling deploy. The other is the oldest, which outlasts a
    cluster's shrinking and nodes that keep restarting. It is on another host if there is one.
    """
    *older, newest = sorted(alike, key=lambda node: (node.started, node.id))
    host = read_details(newest.details).host
    elsewhere = (node for node in older if read_details(node.details).host != host)
    return newest.id, next(elsewhere, older[0]).id


def were_left_waiting(requests: Iterable[ClaimRequest], claimed: ClaimResult) -> bool:
    """Whether a claim emptied a queue of late windows, for which the punctual nodes had no room.

    A queue with more to give is in a burst, which they are still working through.
    """
    for request in requests:
        spec = parse_queue_name(request.queue)
        if spec and spec.kind == "window" and not spec.node and not request.most_running:
            times = [run.ready_at for run in claimed.runs if run.queue == request.queue]
            if 0 < len(times) < request.limit and claimed.now - min(times) > LATE:
                return True
    return False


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
