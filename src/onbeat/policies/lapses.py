"""When the definitions that no node declares any more lapse."""

from collections import defaultdict

from onbeat.model.operations import Members
from onbeat.model.records import Node
from onbeat.policies.stored import is_stored


def lapsed_manifests(members: Members, retire_after: int) -> list[str]:
    """Those that no node has had while others ran for `retire_after`. Downtime does not count."""
    return [manifest for manifest, millis in absences(members).items() if millis >= retire_after]


def absences(members: Members) -> dict[str, int]:
    """For how long the cluster has run without each manifest that no live node has."""
    in_use = {node.manifest for node in members.nodes if node.state == "alive"}
    last_seen: dict[str, int] = defaultdict(int)
    for node in members.nodes:
        last_seen[node.manifest] = max(last_seen[node.manifest], node.seen)
    return {
        manifest: _uptime(members.nodes, last_seen[manifest])
        for manifest in members.manifests
        if manifest not in in_use and not is_stored(manifest)
    }


def _uptime(nodes: list[Node], since: int) -> int:
    """For how long after `since` at least one node was running."""
    total = 0
    for node in sorted(nodes, key=lambda node: node.started):
        total += max(0, node.seen - max(node.started, since))
        since = max(since, node.seen)
    return total
