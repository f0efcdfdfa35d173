"""Key-value entries that belong to a run or to a batch, such as steps and members' results.

Each key begins with its owner's id and a slash. Stores delete runs without a look at these, so
maintenance deletes the entries whose owner is gone.
"""

from collections.abc import Iterator

from onbeat._core.records import KvEntry
from onbeat.stores.protocols import Reader, Store

# An entry may have a few MiB.
_PAGE = 16


def entries_under(store: Reader, bucket: str, prefix: str, first: str = "") -> Iterator[KvEntry]:
    """Read the entries whose keys begin with `prefix`, from the key `first` on."""
    first = first or prefix
    while True:
        page = store.kv_entries(bucket, first, _PAGE)
        yield from (each for each in page if each.key.startswith(prefix))
        if len(page) < _PAGE or not page[-1].key.startswith(prefix):
            return
        # No key has a character below the space.
        first = page[-1].key + "\x01"


def next_owner(store: Reader, bucket: str, first: str) -> str | None:
    """The owner of the first entry from the key `first` on."""
    found = store.kv_entries(bucket, first, 1)
    return found[0].key.partition("/")[0] if found else None


def is_run_gone(store: Reader, run_id: str) -> bool:
    # Twice, since one look can miss a run that a retry is moving out of the history.
    return not (store.run(run_id) or store.run(run_id))


def delete_some(store: Store, bucket: str, owner: str) -> bool:
    """Delete a page of an owner's entries, and return whether it may have more."""
    page = [each for each in store.kv_entries(bucket, f"{owner}/", _PAGE) if _is_of(each, owner)]
    if page:
        store.write_kv([KvEntry(bucket, each.key, None) for each in page])
    return len(page) == _PAGE


def _is_of(entry: KvEntry, owner: str) -> bool:
    return entry.key.startswith(f"{owner}/")
