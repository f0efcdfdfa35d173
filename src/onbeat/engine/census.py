"""Takes the census, and keeps the manifests that it needs."""

from onbeat.model.controls import Controls
from onbeat.model.definitions import Manifest
from onbeat.policies.census import Census
from onbeat.stores.protocols import Reader


class CensusTaker:
    """Any thread may use it."""

    def __init__(self, store: Reader) -> None:
        self._store = store
        self._manifests: dict[str, Manifest] = {}
        self.latest: Census | None = None

    def take(self, controls: Controls) -> Census:
        members, manifests = self._store.members(), self._manifests
        # A manifest never changes under its id.
        if not manifests.keys() >= set(members.manifests):
            manifests = self._manifests = self._store.catalog().manifests
        census = self.latest = Census(members, manifests, controls)
        return census

    def since(self, moment: float, controls: Controls) -> Census:
        """One that is no older than this."""
        census = self.latest
        if census and census.at >= moment and census.controls is controls:
            return census
        return self.take(controls)
