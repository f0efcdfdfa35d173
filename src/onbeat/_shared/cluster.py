"""Reads the cluster view from the store, and assigns each shard to a node by its job's strategy.

The balanced placement is kept as a key-value entry with a fingerprint of its inputs. So it is
worked out once for each change, by whichever planner next needs it. Two planners may race to write
it, and either result is valid.
"""

import logging
from collections.abc import Sequence
from functools import lru_cache

import msgspec

from onbeat._core.definitions import Controls, Manifest, encode
from onbeat._core.errors import short_repr
from onbeat._core.placement import Placement, StrategyFunction
from onbeat._core.records import PLACEMENT_BUCKET, SHARD_MAP_KEY, KvEntry
from onbeat._core.secrets import log_failure
from onbeat._policy.cluster import (
    ClusterView,
    Member,
    ShardMap,
    average,
    inputs_fingerprint,
    rebalance,
    rotate,
)
from onbeat._policy.deploys import StoredJob, stored_jobs_in_force
from onbeat.stores.protocols import Reader, Store

log = logging.getLogger("onbeat")


class ClusterViewCache:
    """Reads cluster views, and keeps the latest with its manifests. Any thread may use it."""

    def __init__(self, store: Reader) -> None:
        self._store = store
        self._catalog: tuple[dict[str, Manifest], dict[str, StoredJob]] = {}, {}
        self.latest: ClusterView | None = None

    def take(self, controls: Controls) -> ClusterView:
        """Read a new view from the store."""
        membership = self._store.members()
        manifests, stored_jobs = self._catalog
        # A manifest never changes under its id.
        if manifests.keys() != set(membership.manifests):
            manifests = self._store.catalog().manifests
            stored_jobs = stored_jobs_in_force(manifests)
            self._catalog = manifests, stored_jobs
        view = self.latest = ClusterView(membership, manifests, controls, stored_jobs)
        return view

    def since(self, moment: float, controls: Controls) -> ClusterView:
        """A view with these controls that is no older than `moment`, read anew if need be."""
        view = self.latest
        if view and view.at >= moment and view.controls is controls:
            return view
        return self.take(controls)


class ShardAssigner:
    """Gives each shard a node, and works that out again only when jobs or nodes have changed.

    With `save`, it writes the balanced strategy's result to the store for the other planners.
    """

    def __init__(self, store: Store, *, save: bool) -> None:
        self._store = store
        self._save = save
        self._map: tuple[ClusterView, ShardMap] | None = None
        self._custom_owners: dict[str, tuple[object, list[Member]]] = {}

    def of(
        self,
        job: str,
        placement: Placement,
        view: ClusterView,
        rotation: int,
        function: StrategyFunction | None = None,
    ) -> list[Member]:
        """The node of each of the job's shards. Empty if no node can take the job.

        `rotation` is for the "rotate" strategy, and `function` is a custom one.
        """
        if not (nodes := view.candidates(job, placement)):
            return []
        if placement.strategy == "custom" and function:
            eligible = [view.eligible[position] for position in nodes]
            return self._custom(job, placement.count, eligible, function)
        positions = None
        if placement.strategy == "balanced":
            positions = self._shard_map(view).owners.get(job)
        elif placement.strategy == "rotate":
            positions = rotate(placement.count, nodes, rotation)
        # A stored definition can be a heartbeat ahead of the controls, which the map is made from.
        if not positions or len(positions) != placement.count:
            positions = average(placement.count, nodes)
        return [view.eligible[position] for position in positions]

    def _shard_map(self, view: ClusterView) -> ShardMap:
        if not self._map or self._map[0] is not view:
            # Read each time, so that planners which once saw different nodes come to agree.
            entries = self._store.kv_entries(PLACEMENT_BUCKET, SHARD_MAP_KEY, 1)
            current = _read_map(entries[0].text if entries else None)
            if current.inputs != inputs_fingerprint(view):
                current = rebalance(current, view)
                if self._save:
                    self._store.write_kv(
                        [KvEntry(PLACEMENT_BUCKET, SHARD_MAP_KEY, encode(current))]
                    )
            self._map = view, current
        return self._map[1]

    def _custom(
        self, job: str, count: int, eligible: list[Member], function: StrategyFunction
    ) -> list[Member]:
        inputs, owners = self._custom_owners.get(job, (None, []))
        if inputs != (count, eligible):
            try:
                owners = _call_strategy(function, job, count, eligible)
            except Exception as error:
                message = f'the strategy of job {job!r} failed, so "average" stands in'
                log_failure(log, message, error)
                owners = [eligible[position] for position in average(count, range(len(eligible)))]
            self._custom_owners[job] = (count, eligible), owners
        return owners


def _call_strategy(
    function: StrategyFunction, job: str, count: int, eligible: Sequence[Member]
) -> list[Member]:
    by_id = {member.node.id: member for member in eligible}
    chosen = list(function(job, count, [member.node for member in eligible]))
    if len(chosen) != count or any(getattr(node, "id", None) not in by_id for node in chosen):
        raise ValueError(
            f"it gave {short_repr(chosen)}, not one of its nodes for each of {count} shards"
        )
    return [by_id[node.id] for node in chosen]


@lru_cache(maxsize=2)
def _read_map(text: str | None) -> ShardMap:
    try:
        return msgspec.json.decode(text or "{}", type=ShardMap)
    except msgspec.DecodeError:
        return ShardMap()
