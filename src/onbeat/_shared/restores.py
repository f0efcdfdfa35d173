"""The mark that keeps nodes, and backups, off a namespace that is only half restored."""

from onbeat._core.errors import UnfitStore
from onbeat._core.records import RESTORE_BUCKET, UNFINISHED_KEY
from onbeat.stores.protocols import Reader, read_entry


def is_half_restored(store: Reader) -> bool:
    return read_entry(store, RESTORE_BUCKET, UNFINISHED_KEY) is not None


def refuse_if_half_restored(store: Reader) -> None:
    """Raise `UnfitStore` if the namespace may have only a part of its records."""
    if is_half_restored(store):
        raise UnfitStore(
            "an `onbeat copy` or `onbeat restore` into this namespace has not finished, so it may "
            "hold only a part of its data; wait for that command, or if it has ended, run it again"
        )
