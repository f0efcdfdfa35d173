"""Storing a stream of calls as a batch.

The calls go in groups, and each group is enqueued in one step with a change of the batch's record.
So the record always says how many members there are, and a second producer with the same key can
go on where a dead one stopped.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from random import SystemRandom

from msgspec.structs import replace

from onbeat._core.batches import MOST_MEMBERS, VALUES_BUCKET, member_id, new_batch_id
from onbeat._core.definitions import decode, encode
from onbeat._core.errors import ConfigError, OnbeatError
from onbeat._core.operations import InsertParams
from onbeat._core.records import KvEntry
from onbeat._policy.run_meta import encode_meta, read_meta
from onbeat._shared import batches
from onbeat._shared.batches import KEYS_BUCKET, OPEN_BUCKET, RECORDS_BUCKET, StoredBatch
from onbeat.stores.protocols import Store
from onbeat.tasks import enqueueing
from onbeat.tasks.enqueueing import Producer

# How many of its members' tasks a batch's record names.
_MOST_TASKS = 20

_random = SystemRandom()


class _Overtaken(Exception):
    """The guard of a write had another text, which `entry` has."""

    def __init__(self, entry: KvEntry) -> None:
        self.entry = entry


class BatchWriter:
    """Stores one batch, or the rest of the one that has its key."""

    def __init__(
        self, producer: Producer, then: InsertParams | None, key: str | None, connection: object
    ) -> None:
        self._producer = producer
        self._then = then
        self._key = key
        self._connection = connection
        # The record as this writer last saw it.
        self._stored: StoredBatch | None = None
        # How many calls it has gone through, and their hash.
        self._position = 0
        self._checksum = ""

    def write(self, inserts: Iterable[InsertParams]) -> str:
        """Store the calls, and return the batch's id."""
        try:
            for group, is_last in _with_last(enqueueing.batches(inserts)):
                stored = self._add(group, is_last)
                if not stored.is_incomplete:
                    break
        except Exception as error:
            self._abandon(error)
            raise
        return stored.id

    def _add(self, group: list[InsertParams], is_last: bool) -> StoredBatch:
        """See to it that the batch has these calls, and return its record."""
        start, end = self._position, self._position + len(group)
        if end > MOST_MEMBERS:
            raise ConfigError(f"a batch has at most {MOST_MEMBERS:,} calls; make several")
        calls = [(each.run.job, each.run.payload, each.run.key) for each in group]
        checksum = sha256((self._checksum + encode(calls)).encode()).hexdigest()[:16]
        while True:
            stored = self._stored
            if stored and stored.state == "cancelled":
                raise OnbeatError(
                    f"batch {stored.id} was cancelled while its calls were being stored"
                )
            if stored and not stored.is_incomplete:
                return stored
            if stored and stored.total >= end:
                if is_last or (stored.total == end and stored.checksum != checksum):
                    raise self._other_calls_error(stored)
                self._position, self._checksum = end, checksum
                return stored
            if stored and (stored.total, stored.checksum) != (start, self._checksum):
                raise self._other_calls_error(stored)
            if stored := self._try_to_add(group, checksum, is_last):
                self._position, self._checksum = end, checksum
                return stored

    def _try_to_add(
        self, group: list[InsertParams], checksum: str, is_last: bool
    ) -> StoredBatch | None:
        """Return the new record. None means that another producer came first."""
        producer, old = self._producer, self._stored
        now = producer.clock.wall()
        base = old or StoredBatch(new_batch_id(now, _random), "filling", now, self._key)
        tasks = tuple(dict.fromkeys([*base.tasks, *(each.run.job for each in group)]))
        total = base.total + len(group)
        new = replace(base, state="filling", changed=now, total=total, checksum=checksum)
        new = replace(new, tasks=tasks[:_MOST_TASKS])
        inserts = [
            replace(each, run=replace(each.run, id=member_id(new.id, index)))
            for index, each in enumerate(group, base.total)
        ]
        entries: list[KvEntry] = []
        if is_last:
            new, entries, then = self._completed(new, now)
            inserts += then
        if not old and new.state != "ended":
            entries.append(KvEntry(OPEN_BUCKET, new.id, ""))
        guard = old.entry if old else replace(new.entry, text=None)
        if not old and self._key is not None:
            guard = KvEntry(KEYS_BUCKET, self._key, None)
            entries.append(replace(guard, text=new.id))

        with producer.changing(self._connection) as store:

            def enqueue(runs: Sequence[InsertParams]) -> list[str]:
                if found := store.enqueue_if(guard, [new.entry, *entries], runs):
                    raise _Overtaken(found)
                return [each.run.id for each in runs]

            try:
                if inserts:
                    enqueueing.submit(store, inserts, producer.aliases, None, enqueue)
                else:
                    enqueue([])
            except _Overtaken as overtaken:
                self._stored = self._record_behind(store, overtaken.entry)
                return None
        self._stored = new
        producer.wake(store, planned=False)
        return new

    def _completed(
        self, batch: StoredBatch, now: int
    ) -> tuple[StoredBatch, list[KvEntry], list[InsertParams]]:
        """The record once the last call is stored, with the entries and the run that go with it."""
        if then := self._then:
            meta = encode_meta(replace(read_meta(then.run.meta), batch=batch.id))
            then = replace(then, run=replace(then.run, meta=meta))
            batch = replace(batch, then=then.run.job)
        if not batch.total:
            ended, inserts = batches.as_ended(batch, then, now)
            return ended, [], inserts
        entries = []
        if then:
            entries.append(KvEntry(VALUES_BUCKET, batches.then_key(batch.id), encode(then)))
        return replace(batch, state="running"), entries, []

    def _record_behind(self, store: Store, found: KvEntry) -> StoredBatch | None:
        """The batch that a guard was found to have, or to name."""
        if found.bucket == KEYS_BUCKET and found.text:
            # No record has this text, so this only reads, but as the caller's transaction sees it.
            guard = KvEntry(RECORDS_BUCKET, batches.record_key(found.text), "-")
            found = store.enqueue_if(guard, [], []) or guard
        if not found.text and self._position:
            raise OnbeatError("the batch was deleted, or rolled back, while its calls were stored")
        return decode(found.text, StoredBatch) if found.text else None

    def _abandon(self, error: Exception) -> None:
        """Say at once that no more calls are coming, unless another producer has added some."""
        stored = self._stored
        if not (stored and stored.state == "filling" and stored.total == self._position):
            return
        error.add_note(
            f"Batch {stored.id} had the first {stored.total:,} calls before this error. "
            "To complete it, make it again with the same key; or else cancel it."
        )
        # The caller's transaction may be broken, and the batch is found out later anyway.
        with suppress(OnbeatError), self._producer.changing(self._connection) as store:
            store.enqueue_if(stored.entry, [replace(stored, state="abandoned").entry], [])

    def _other_calls_error(self, stored: StoredBatch) -> ConfigError:
        self._stored = None
        return ConfigError(
            f"the incomplete batch {stored.id} has this key, and other calls; "
            "give the same calls in the same order, or cancel that batch first"
        )


def checked_member(insert: InsertParams) -> InsertParams:
    """Refuse a call that another run might stand for."""
    if insert.keep or insert.max_delay is not None or insert.unique_for is not None:
        raise ConfigError(
            f'a call of {insert.run.job!r} in a batch has on_conflict="keep", max_delay or '
            "unique_for, so it might get no run of its own; give the batch a key= instead"
        )
    return insert


def _with_last(groups: Iterator[list[InsertParams]]) -> Iterator[tuple[list[InsertParams], bool]]:
    """Each group, with whether it is the last. No calls at all are one empty group."""
    group = next(groups, [])
    for following in groups:
        yield group, False
        group = following
    yield group, True
