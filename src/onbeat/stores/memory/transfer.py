"""Reading and writing the memory store's records as they are. Callers hold the data's lock."""

from collections.abc import Iterable, Iterator
from heapq import nsmallest
from itertools import islice

from msgspec.structs import replace

from onbeat._core.limits import LimitEntry
from onbeat._core.operations import (
    Record,
    RecordKind,
    ScanCursor,
    ScanPage,
    batched_by_size,
    record_size,
)
from onbeat._core.records import LIVE_STATES, Job, KvEntry, Run
from onbeat.stores.memory.data import LIMITS_BUCKET, TURNS_BUCKET, Data
from onbeat.stores.memory.queues import MemoryQueues


def scan(data: Data, kind: RecordKind, cursor: ScanCursor, limit: int, size: int) -> ScanPage:
    """Do `Store.scan`. A cursor is the place of the last record."""
    if kind in ("live", "history"):
        runs, last = data.live if kind == "live" else data.history, "".join(cursor)
        ids = islice(sorted([run_id for run_id in runs if run_id > last]), limit)
        found: Iterable[tuple[ScanCursor, Record]] = [((each,), runs[each]) for each in ids]
    elif kind == "jobs":
        found = nsmallest(limit, ((at, job) for job in data.jobs if (at := _place(job)) > cursor))
    else:
        places = nsmallest(limit, (at for at in _entry_places(data, kind) if at > cursor))
        found = [(at, _entry(*at, data.buckets[at[0]][at[1]])) for at in places]
    page = next(batched_by_size(found, limit, size, lambda each: record_size(each[1])), [])
    return ScanPage([record for _, record in page], page[-1][0] if page else None)


def load(data: Data, queues: MemoryQueues, records: Iterable[Record]) -> list[str]:
    """Do `Store.load`."""
    left_out = []
    for record in records:
        if isinstance(record, Job):
            if not data.jobs.get(record.name, record.key):
                data.jobs.put(record)
        elif not isinstance(record, Run):
            entry = _as_stored(record)
            if data.kv_text(entry.bucket, entry.key) is None:
                data.write_entry(entry)
        elif record.id in data.live or record.id in data.history:
            continue
        elif record.state in LIVE_STATES and data.keyed(record.job, record.key, record.state):
            left_out.append(record.id)
        elif record.state == "pending":
            queues.put(record)
        else:
            data.put(record)
    return left_out


def unload(data: Data, records: Iterable[Record]) -> None:
    """Do `Store.unload`."""
    for record in records:
        if isinstance(record, Job):
            data.jobs.remove(record.name, record.key)
        elif not isinstance(record, Run):
            data.write_entry(replace(_as_stored(record), text=None))
        elif live := data.live.get(record.id):
            data.remove(live)
        elif finished := data.history.get(record.id):
            data.forget(finished)


def _place(job: Job) -> ScanCursor:
    return job.name, job.key


def _entry_places(data: Data, kind: RecordKind) -> Iterator[tuple[str, str]]:
    for bucket, texts in data.buckets.items():
        if bucket != TURNS_BUCKET and (bucket == LIMITS_BUCKET) == (kind == "limits"):
            yield from ((bucket, key) for key in texts)


def _entry(bucket: str, key: str, text: str) -> KvEntry | LimitEntry:
    if bucket != LIMITS_BUCKET:
        return KvEntry(bucket, key, text)
    (bucket, key), (until, text) = key.split("\t", 1), text.split("\t", 1)
    return LimitEntry(bucket, key, int(until), text)


def _as_stored(entry: KvEntry | LimitEntry) -> KvEntry:
    if isinstance(entry, KvEntry):
        return entry
    return KvEntry(LIMITS_BUCKET, f"{entry.bucket}\t{entry.key}", f"{entry.until}\t{entry.text}")
