"""Takes the census, and keeps the manifests that it needs."""

from onbeat.model.controls import Controls
from onbeat.model.definitions import Manifest
from onbeat.policies.census import Census
from onbeat.policies.stored import StoredJob, in_force
from onbeat.stores.protocols import Reader


class CensusTaker:
    """Any thread may use it."""

    def __init__(self, store: Reader) -> None:
        self._store = store
        self._catalog: tuple[dict[str, Manifest], dict[str, StoredJob]] = {}, {}
        self.latest: Census | None = None

    def take(self, controls: Controls) -> Census:
        members, (manifests, stored) = self._store.members(), self._catalog
        # A manifest never changes under its id.
        if manifests.keys() != set(members.manifests):
            manifests = self._store.catalog().manifests
            self._catalog = manifests, (stored := in_force(manifests))
        census = self.latest = Census(members, manifests, controls, stored)
        return census

    def since(self, moment: float, controls: Controls) -> Census:
        """One that is no older than this."""
        census = self.latest
        if census and census.at >= moment and census.controls is controls:
            return census
        return self.take(controls)
