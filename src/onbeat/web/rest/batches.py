"""The REST operations on batches."""

from onbeat.admin.records import BatchRecord, Page, RunRecord
from onbeat.web.access import Visitor
from onbeat.web.redaction import redact_batch, redact_batches, redact_runs
from onbeat.web.rest.operations import (
    DEFAULT_LIMIT,
    After,
    Counted,
    Limit,
    OperationGroup,
    count_reply,
)

api = OperationGroup("batches")


@api.read("/batches")
def list_batches(
    visitor: Visitor, *, after: After = "", limit: Limit = DEFAULT_LIMIT
) -> Page[BatchRecord]:
    """The batches that are kept, the newest first."""
    return redact_batches(visitor.admin.find_batches(after=after or None, limit=limit), visitor)


@api.read("/batches/{batch_id}")
def get_batch(visitor: Visitor, batch_id: str) -> BatchRecord:
    """One batch, with its counts."""
    return redact_batch(visitor.admin.batch(batch_id), visitor)


@api.read("/batches/{batch_id}/failed")
def list_failed_members(
    visitor: Visitor, batch_id: str, *, after: After = "", limit: Limit = DEFAULT_LIMIT
) -> Page[RunRecord]:
    """Its members that have ended without success, in the order of their calls."""
    page = visitor.admin.failed_members(batch_id, after=after or None, limit=limit)
    return redact_runs(page, visitor)


@api.write("/batches/{batch_id}/cancel")
def cancel_batch(visitor: Visitor, batch_id: str) -> Counted:
    """Cancel its pending members, and tell the running ones to stop."""
    return count_reply(visitor.admin.cancel_batch(batch_id))
