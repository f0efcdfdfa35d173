"""Brings the store's jobs into line with the manifests, when one comes or goes."""

from collections.abc import Sequence

from onbeat.model.definitions import Manifest
from onbeat.model.operations import Amendment
from onbeat.policies.deploys import job_changes
from onbeat.stores.protocols import Store, all_jobs


def declare(store: Store, manifest_id: str, manifest: Manifest) -> None:
    """Make sure that the store has this manifest. Call it after joining, so that it stays."""
    # A lost race means that another node got further, so this ends.
    while manifest_id not in store.members().manifests:
        _amend(store, {manifest_id: manifest}, [])


def drop(store: Store, manifest_ids: Sequence[str]) -> bool:
    return _amend(store, {}, list(manifest_ids))


def _amend(store: Store, add: dict[str, Manifest], dropped: list[str]) -> bool:
    catalog = store.catalog()
    if not add.keys() - catalog.manifests.keys() and not catalog.manifests.keys() & set(dropped):
        return False
    manifests = [each for key, each in (catalog.manifests | add).items() if key not in dropped]
    changes = job_changes({job.name: job for job in all_jobs(store)}, manifests, catalog.now)
    return store.amend(Amendment(catalog.revision, changes, add, dropped))
