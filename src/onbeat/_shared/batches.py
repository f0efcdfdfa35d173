"""Batches in the store: their records, their counts and results, and their end.

`_core.batches` says how members are known. A batch has ended once its last call is stored and no
member is live. Anyone may find that, and `end_if_done` lets only one of them enqueue `then`.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from onbeat._core import batches
from onbeat._core.batches import MEMBERS_IN_A_CHUNK, RESULTS_BUCKET, VALUES_BUCKET, member_id
from onbeat._core.definitions import decode, encode
from onbeat._core.operations import CancelResult, InsertParams
from onbeat._core.records import KvEntry, derived_run_id
from onbeat._core.time import MINUTE
from onbeat._policy.retention import KEPT_AT_LEAST
from onbeat._shared.owned_entries import entries_under, is_run_gone
from onbeat.stores.protocols import Reader, Store, read_entry

BatchState: TypeAlias = Literal["filling", "abandoned", "running", "ended", "cancelled"]

# Every batch's record; an empty entry for each that has not ended; and the id that each key has.
RECORDS_BUCKET, OPEN_BUCKET, KEYS_BUCKET = "batches", "batches/open", "batches/keys"
# A producer that has stored nothing for so long is taken for dead. If it is not, it may go on.
ABANDONED_AFTER = 10 * MINUTE

_NEWEST_FIRST = str.maketrans("0123456789abcdef", "fedcba9876543210")
_CANCEL_PAGE = 1000


class StoredBatch(Struct, frozen=True, omit_defaults=True):
    """A batch's record. This is a stored format."""

    id: str
    state: BatchState
    # When the record last changed.
    changed: int
    key: str | None = None
    # How many calls are stored, and a hash of them, by which another producer can go on.
    total: int = 0
    checksum: str = ""
    # The first few of its members' tasks.
    tasks: tuple[str, ...] = ()
    # The task of `then`, and its run once that is enqueued.
    then: str | None = None
    then_id: str | None = None

    @property
    def entry(self) -> KvEntry:
        return KvEntry(RECORDS_BUCKET, record_key(self.id), encode(self))

    @property
    def is_incomplete(self) -> bool:
        """Whether calls may still be added."""
        return self.state in ("filling", "abandoned")

    def state_at(self, now: int) -> BatchState:
        is_silent = self.state == "filling" and now - self.changed > ABANDONED_AFTER
        return "abandoned" if is_silent else self.state


class Counts(NamedTuple):
    succeeded: int
    failed: int
    live: int


def record_key(batch_id: str) -> str:
    """The key of a batch's record. Applied to such a key, this gives the id."""
    return batch_id.translate(_NEWEST_FIRST)


def then_key(batch_id: str) -> str:
    return f"{batch_id}/then"


def read_batch(store: Reader, batch_id: str) -> StoredBatch | None:
    text = read_entry(store, RECORDS_BUCKET, record_key(batch_id))
    return decode(text, StoredBatch) if text else None


def list_batches(store: Reader, after: str | None, limit: int) -> list[StoredBatch]:
    """List the batches that are older than the one with the id `after`, the newest first."""
    found = store.kv_entries(RECORDS_BUCKET, f"{record_key(after)}0" if after else "", limit)
    return [decode(each.text or "", StoredBatch) for each in found]


def open_batches(store: Reader, limit: int) -> list[StoredBatch]:
    """List the oldest batches that have not ended."""
    found = (read_batch(store, each.key) for each in store.kv_entries(OPEN_BUCKET, "", limit))
    return list(filter(None, found))


def count_members(store: Reader, batch: StoredBatch) -> Counts:
    # The live ones first, so that a member which succeeds meanwhile is not taken for failed.
    live = store.count_live(member_id(batch.id, 0), member_id(batch.id, batch.total))
    tallies = entries_under(store, RESULTS_BUCKET, batches.tally_prefix(batch.id))
    succeeded = min(sum(len(each.text or "") for each in tallies), batch.total)
    live = min(live, batch.total - succeeded)
    return Counts(succeeded, batch.total - succeeded - live, live)


def read_results(store: Reader, batch_id: str) -> Iterator[tuple[int, str, str]]:
    """The index, the task and the stored result of each member that has succeeded, in order."""
    first = batches.chunk_key(batch_id, 0)
    for entry in entries_under(store, RESULTS_BUCKET, f"{batch_id}/", first):
        for index, task, result in batches.read_chunk(entry.text or ""):
            if result == batches.STORED_APART:
                key = batches.result_key(batch_id, index)
                yield index, task, read_entry(store, VALUES_BUCKET, key) or result
            else:
                yield index, task, result


def failed_members(store: Reader, batch: StoredBatch, first: int) -> Iterator[str]:
    """The ids of the members that have ended without success, from the index `first` on."""
    span = batches.MEMBERS_IN_A_TALLY
    for start in range(first - first % span, batch.total, span):
        end = min(start + span, batch.total)
        ids = member_id(batch.id, start), member_id(batch.id, end)
        live = store.count_live(*ids)
        tally = read_entry(store, RESULTS_BUCKET, batches.tally_key(batch.id, start)) or ""
        if live + len(tally) >= end - start:
            continue
        others = set(map(batches.index_of, store.live_ids(*ids, span)))
        chunks = entries_under(
            store, RESULTS_BUCKET, f"{batch.id}/", batches.chunk_key(batch.id, start)
        )
        for entry in islice(chunks, span // MEMBERS_IN_A_CHUNK):
            others.update(index for index, _, _ in batches.read_chunk(entry.text or ""))
        indexes = range(max(start, first), end)
        yield from (member_id(batch.id, index) for index in indexes if index not in others)


def has_live_members(store: Reader, batch_id: str) -> bool:
    return bool(
        store.live_ids(member_id(batch_id, 0), member_id(batch_id, batches.MOST_MEMBERS), 1)
    )


def end_if_done(store: Store, batch_id: str, now: int) -> bool:
    """End the batch and enqueue its `then`, if the time has come. Return whether this call did."""
    # The record first: while it is incomplete, a lull among the members means nothing.
    batch = read_batch(store, batch_id)
    if not batch or batch.state != "running" or has_live_members(store, batch_id):
        return False
    call = read_entry(store, VALUES_BUCKET, then_key(batch_id)) if batch.then else None
    ended, inserts = as_ended(batch, decode(call, InsertParams) if call else None, now)
    done = [
        KvEntry(OPEN_BUCKET, batch_id, None),
        KvEntry(VALUES_BUCKET, then_key(batch_id), None),
    ]
    return store.enqueue_if(batch.entry, [ended.entry, *done], inserts) is None


def as_ended(
    batch: StoredBatch, then: InsertParams | None, now: int
) -> tuple[StoredBatch, list[InsertParams]]:
    """The record of a batch that ends now, and the run to enqueue with it."""
    ended = replace(batch, state="ended", changed=now)
    if not then:
        return ended, []
    run = replace(then.run, id=derived_run_id(now, batch.id))
    return replace(ended, then_id=run.id), [replace(then, run=run)]


def cancel_batch(store: Store, batch_id: str, reason: str, now: int) -> int:
    """Cancel the live members, and return how many. An incomplete batch takes no more calls."""
    batch = read_batch(store, batch_id)
    while batch and batch.is_incomplete:
        entries = [
            replace(batch, state="cancelled", changed=now).entry,
            KvEntry(OPEN_BUCKET, batch_id, None),
        ]
        if batch.key is not None:
            entries.append(KvEntry(KEYS_BUCKET, batch.key, None))
        # A second read might show the same old snapshot for ever.
        found = store.enqueue_if(batch.entry, entries, [])
        batch = decode(found.text, StoredBatch) if found and found.text else None
    # From the last member down, which is away from those that nodes are claiming.
    count, end = 0, member_id(batch_id, batches.MOST_MEMBERS)
    while live := store.live_ids(member_id(batch_id, 0), end, _CANCEL_PAGE):
        count += sum(store.cancel(each, reason) is not CancelResult.NOT_FOUND for each in live)
        end = live[-1]
    end_if_done(store, batch_id, now)
    return count


def delete_if_over(store: Store, batch: StoredBatch, now: int) -> bool:
    """Delete a batch that has ended, once the history has lost its `then`, or else its last member.

    The entries that it owns are then orphans, which maintenance deletes.
    """
    if batch.state not in ("ended", "cancelled") or now - batch.changed < KEPT_AT_LEAST:
        return False
    last_run = batch.then_id or member_id(batch.id, max(batch.total - 1, 0))
    if not is_run_gone(store, last_run) or has_live_members(store, batch.id):
        return False
    if batch.key is not None:
        key = KvEntry(KEYS_BUCKET, batch.key, batch.id)
        store.swap_kv(key, [replace(key, text=None)])
    store.write_kv([replace(batch.entry, text=None)])
    return True
