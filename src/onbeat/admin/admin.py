"""`Admin`: a cluster as seen from its store alone, without the application's code."""

from typing import Self

from onbeat.admin.importing import Importing
from onbeat.admin.listings import Listings
from onbeat.admin.shards import Shards
from onbeat.admin.work import Work
from onbeat.model.names import checked_name
from onbeat.stores import StoreChoice, StoreTarget

_DEADLINE = 5.0


class Admin(Importing, Listings, Shards, Work):
    def __init__(self, store: "StoreTarget | None" = None, *, namespace: str | None = None) -> None:
        self._choice = StoreChoice(store, namespace, _DEADLINE)

    @classmethod
    def _on(cls, choice: StoreChoice) -> Self:
        admin = cls.__new__(cls)
        admin._choice = choice
        return admin

    def acting_as(self, operator: str) -> Self:
        """The same cluster, with changes recorded under this name and not as `user@host`."""
        admin = self._on(self._choice)
        admin._operator = checked_name(operator, "operator")
        return admin

    def migrate(self) -> int:
        """Create or upgrade the store, as first use also does, and return its format version."""
        return self._store.migrate()

    def close(self) -> None:
        """Close the idle connections. A later call opens new ones."""
        self._choice.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
