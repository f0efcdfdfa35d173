"""The stored results of a run's steps, which are entries that the run owns."""

from collections.abc import Iterable

from msgspec import Raw, Struct
from msgspec.structs import replace

from onbeat._core.batches import VALUES_BUCKET
from onbeat._core.definitions import decode, encode
from onbeat._core.records import KvEntry
from onbeat._shared.owned_entries import (
    delete_some,
    entries_under,
    is_run_gone,
    next_owner,
)
from onbeat.stores.protocols import Reader, Store, read_entry

# In bytes.
_LONGEST_LISTED = 4096


class StoredStep(Struct, frozen=True):
    """A step that has finished. This is a stored format."""

    name: str
    # The attempt that ran it, and its place among that attempt's steps.
    attempt: int
    number: int
    started: int
    finished: int
    # As in `RunMeta`.
    call: str | None
    result: Raw

    def entry(self, run_id: str) -> KvEntry:
        return KvEntry(VALUES_BUCKET, f"{run_id}/{self.name}", encode(self))


def read_step(store: Reader, run_id: str, name: str) -> StoredStep | None:
    text = read_entry(store, VALUES_BUCKET, f"{run_id}/{name}")
    return decode(text, StoredStep) if text else None


def list_steps(store: Reader, run_id: str) -> list[StoredStep]:
    """A run's steps, in the order in which they began. A long result is left empty."""
    entries = entries_under(store, VALUES_BUCKET, f"{run_id}/")
    steps = (decode(each.text or "", StoredStep) for each in entries)
    steps = (replace(s, result=Raw()) if len(s.result) > _LONGEST_LISTED else s for s in steps)
    return sorted(steps, key=lambda step: (step.attempt, step.number))


def delete_steps(store: Store, run_ids: Iterable[str]) -> None:
    """Delete the steps of those of these runs that are gone. Runs that have none cost little."""
    owner = ""
    for run_id in sorted(run_ids):
        if run_id > owner and not (owner := next_owner(store, VALUES_BUCKET, run_id) or ""):
            return
        if run_id == owner and is_run_gone(store, run_id):
            while delete_some(store, VALUES_BUCKET, run_id):
                pass
