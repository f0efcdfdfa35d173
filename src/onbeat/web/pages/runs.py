"""The pages about runs: the history, the queue, the dead letters, and one run."""

from datetime import datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from onbeat._core.errors import ConfigError, NotFound, short_repr
from onbeat._core.records import RUN_STATES
from onbeat.web.access import Visitor
from onbeat.web.pages.formatting import PageTimes
from onbeat.web.pages.rendering import page, required_parameter, times_of
from onbeat.web.redaction import find_pending, find_steps, redact, redact_runs

_RUNS_PER_PAGE = 50
_QUEUES_SHOWN = 10


def runs(request: Request, visitor: Visitor) -> Response:
    query = request.query_params
    job, state, until = (query.get(name, "") for name in ("job", "state", "until"))
    times = times_of(request, visitor.admin.now())
    filters: dict[str, Any] = {"job": job or None, "state": state or None}
    latest = _read_until(until, times)
    # Delayed tasks would crowd out what has happened, and they have the queue's page.
    bound = latest or (None if state else times.now)
    found = visitor.admin.find_runs(
        until=bound, after=query.get("after"), limit=_RUNS_PER_PAGE, **filters
    )
    return page(
        request,
        visitor,
        "runs.html",
        times,
        found=redact_runs(found, visitor),
        states=RUN_STATES,
        until=f"{times.local(latest):%Y-%m-%dT%H:%M:%S}" if latest else "",
        filtered=bool(job or state or until),
    )


def queue(request: Request, visitor: Visitor) -> Response:
    query = request.query_params
    job, key = query.get("job", ""), query.get("key", "")
    found = find_pending(visitor, job or None, key or None, query.get("after"), _RUNS_PER_PAGE)
    queues = sorted(visitor.admin.queues(), key=lambda each: (-each.age, -each.pending))
    return page(
        request,
        visitor,
        "queue.html",
        found=found,
        queues=queues[:_QUEUES_SHOWN],
        queue_count=len(queues),
        filtered=bool(job or key),
    )


def dead_letters(request: Request, visitor: Visitor) -> Response:
    query = request.query_params
    job = query.get("job", "")
    found = visitor.admin.find_runs(
        job=job or None, state=("failed", "lost"), after=query.get("after"), limit=_RUNS_PER_PAGE
    )
    return page(request, visitor, "dead_letters.html", found=redact_runs(found, visitor), job=job)


def run(request: Request, visitor: Visitor) -> Response:
    admin = visitor.admin
    record = redact(admin.run(required_parameter(request, "id")), visitor)
    times = times_of(request, admin.now())
    try:
        job = admin.job(record.job)
    except NotFound:  # History outlives a deleted job.
        job = None
    if job and job.schedule != "task":
        times = times.in_zone(job.timezone)
    return page(
        request,
        visitor,
        "run.html",
        times,
        run=record,
        job=job,
        steps=find_steps(visitor, record.id),
    )


def _read_until(text: str, times: PageTimes) -> datetime | None:
    """Parse the filter `until`. A time without an offset is in the page's zone."""
    if not text:
        return None
    try:
        instant = datetime.fromisoformat(text)
    except ValueError:
        raise ConfigError(
            f"until={short_repr(text)} is not a time; write it like 2030-01-07T08:00"
        ) from None
    return instant if instant.tzinfo else instant.replace(tzinfo=times.zone)
