"""Finds dead nodes and settles their runs."""

from collections.abc import Callable, Sequence

from onbeat.engine.herald import Herald
from onbeat.engine.outbox import Ending, settle
from onbeat.engine.presence import Presence
from onbeat.engine.service import log
from onbeat.model.events import NodeDied
from onbeat.model.names import node_name
from onbeat.model.operations import Members
from onbeat.model.records import Node
from onbeat.policies import outcomes

_BATCH = 500


class Reaper:
    def __init__(
        self, presence: Presence, herald: Herald, on_settled: Callable[[Sequence[Ending]], None]
    ) -> None:
        self._presence = presence
        self._herald = herald
        self._on_settled = on_settled
        # For each other live node: its `seen`, and since when this node has known that value.
        self._sightings: dict[str, tuple[int, float]] = {}
        # Ended nodes that are known to hold nothing.
        self.cleared: set[str] = set()

    def reap(self, members: Members, own_id: str) -> float:
        """Return the seconds until another node could next be found dead."""
        presence, now = self._presence, self._presence.clock.monotonic()
        others = [node for node in members.nodes if node.state == "alive" and node.id != own_id]
        self._sightings = {node.id: self._sighting(node, now) for node in others}
        ended = [node.id for node in members.nodes if node.state != "alive"]
        delays, awaited = [], False
        for node in others:
            lease_left = self._lease_left(node, members.now, now)
            if delay := max(lease_left, presence.may_judge_in()):
                delays.append(delay)
                awaited |= not lease_left
            elif presence.store.end_node(node.id, "dead", node.seen):
                log.warning("node %s is dead: it has not renewed its lease", node.id)
                self._herald.announce([NodeDied(node=node_name(node.id), node_id=node.id)])
                ended.append(node.id)
        # Whoever marked a node dead may have died before settling its runs, so everyone checks.
        uncleared = [node_id for node_id in ended if node_id not in self.cleared]
        for start in range(0, len(uncleared), _BATCH):
            self._settle(uncleared[start : start + _BATCH])
        self.cleared = set(ended)
        presence.awaits_reaping = awaited
        return min(delays, default=float("inf"))

    def _sighting(self, node: Node, now: float) -> tuple[int, float]:
        seen, since = self._sightings.get(node.id, (node.seen, now))
        return node.seen, since if seen == node.seen else now

    def _lease_left(self, node: Node, store_now: int, now: float) -> float:
        by_the_store = (node.seen + node.timeout - store_now) / 1000
        # The store's clock may have stepped back since the node's last renewal.
        by_watching = self._sightings[node.id][1] + node.timeout / 1000 - now
        return max(min(by_the_store, by_watching), 0)

    def _settle(self, node_ids: list[str]) -> None:
        store, now = self._presence.store, self._presence.time.now()
        endings = [Ending(run, outcomes.orphaned(run, now)) for run in store.running(node_ids)]
        refused = settle(store, endings) if endings else set()
        settled = [each for each in endings if each.run.id not in refused]
        self._on_settled(settled)
        for _, run, _ in settled:
            fate = "will start again" if run.state == "pending" else f"is {run.state}"
            log.warning("run %s of %s %s, because its node died", run.id, run.job, fate)
