"""The pages of the batches, and of one batch."""

from starlette.requests import Request
from starlette.responses import Response

from onbeat.web.access import Visitor
from onbeat.web.pages.rendering import page, required_parameter
from onbeat.web.redaction import redact_batch, redact_batches, redact_runs

_PER_PAGE = 25


def batches(request: Request, visitor: Visitor) -> Response:
    found = visitor.admin.find_batches(after=request.query_params.get("after"), limit=_PER_PAGE)
    return page(request, visitor, "batches.html", found=redact_batches(found, visitor))


def batch(request: Request, visitor: Visitor) -> Response:
    record = redact_batch(visitor.admin.batch(required_parameter(request, "id")), visitor)
    after = request.query_params.get("after")
    failed = visitor.admin.failed_members(record.id, after=after, limit=_PER_PAGE)
    return page(request, visitor, "batch.html", batch=record, found=redact_runs(failed, visitor))
