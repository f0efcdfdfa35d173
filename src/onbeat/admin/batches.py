"""Reading and cancelling batches.

The functions without a docstring are described by the methods of `Admin` that call them.
"""

from itertools import islice

from onbeat._core.batches import index_of
from onbeat._core.errors import NotFound, short_repr
from onbeat._core.records import run_created_at
from onbeat._core.time import from_epoch
from onbeat._core.validation import checked_name
from onbeat._shared import batches
from onbeat._shared.batches import StoredBatch
from onbeat.admin import views
from onbeat.admin.access import AdminContext, checked_limit, cut_page, read_page_token
from onbeat.admin.records import BatchRecord, Page, RunRecord
from onbeat.stores.protocols import Reader


def find_batches(context: AdminContext, after: str | None, limit: int) -> Page[BatchRecord]:
    store, position = context.store, read_page_token(after)
    found = batches.list_batches(store, position and position[1], checked_limit(limit) + 1)
    page, token = cut_page(found, limit, lambda batch: (0, batch.id))
    now = context.now()
    return Page(items=[_batch_record(store, batch, now) for batch in page], next=token)


def describe_batch(context: AdminContext, batch_id: str) -> BatchRecord:
    return _batch_record(context.store, _get_batch(context, batch_id), context.now())


def failed_members(
    context: AdminContext, batch_id: str, after: str | None, limit: int
) -> Page[RunRecord]:
    store, batch, position = context.store, _get_batch(context, batch_id), read_page_token(after)
    total = batches.count_members(store, batch).failed
    ids = batches.failed_members(store, batch, position[0] + 1 if position else 0) if total else ()
    found = list(islice(ids, checked_limit(limit) + 1))
    page, token = cut_page(found, limit, lambda run_id: (index_of(run_id), ""))
    items = [views.run_record(run, None) for run in filter(None, map(store.run, page))]
    return Page(items=items, next=token, total=total)


def cancel_batch(context: AdminContext, batch_id: str) -> int:
    batch, audit = _get_batch(context, batch_id), context.audit_stamp()
    reason = f"its batch was cancelled by {audit.by}"
    count = batches.cancel_batch(context.store, batch.id, reason, audit.at)
    if count or batch.is_incomplete:
        context.log_change(audit, "cancel batch", batch.id, f"{count:,}")
    return count


def _get_batch(context: AdminContext, batch_id: str) -> StoredBatch:
    if batch := batches.read_batch(context.store, checked_name(batch_id, "batch_id")):
        return batch
    raise NotFound(f"there is no batch {short_repr(batch_id)}; `onbeat batches` lists them")


def _batch_record(store: Reader, batch: StoredBatch, now: int) -> BatchRecord:
    counts = batches.count_members(store, batch)
    return BatchRecord(
        id=batch.id,
        state=batch.state_at(now),
        key=batch.key,
        tasks=list(batch.tasks),
        total=batch.total,
        succeeded=counts.succeeded,
        failed=counts.failed,
        created=from_epoch(run_created_at(batch.id)),
        ended=from_epoch(batch.changed) if batch.state in ("ended", "cancelled") else None,
        then=batch.then,
        then_id=batch.then_id,
    )
