"""The pages about runs: the history, the queue, the dead letters, and one run."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from onbeat._core.errors import ConfigError, NotFound, short_repr
from onbeat._core.records import RUN_STATES
from onbeat._core.validation import checked_name
from onbeat.admin import Page, RunRecord
from onbeat.admin.dead_letters import FAILED_STATES
from onbeat.web.access import Visitor
from onbeat.web.pages.rendering import page, required_parameter, times_of, typed_parameter
from onbeat.web.redaction import find_pending, find_steps, redact, redact_runs

_RUNS_PER_PAGE = 50
_QUEUES_SHOWN = 10
_NAMES_SUGGESTED = 10


class JobFilter:
    """A page's filter by job. While it is being typed, it may well be no job's name."""

    def __init__(self, request: Request, visitor: Visitor) -> None:
        self.name = typed_parameter(request, "job")
        self.is_unknown = False
        typed = self.name.casefold()
        entries = visitor.admin._context.job_index().entries
        names = [each.name for each in entries if typed in each.name.casefold()]
        names.sort(key=lambda name: not name.casefold().startswith(typed))
        self.suggestions = names[:_NAMES_SUGGESTED]

    def apply(self, find: Callable[[str | None], Page[RunRecord]]) -> Page[RunRecord]:
        """Call `find` with the name. For an unknown one, return an empty page."""
        if not self.name:
            return find(None)
        try:
            if _is_valid_name(self.name):
                return find(self.name)
        except NotFound:
            pass
        self.is_unknown = True
        return Page(items=[])


def runs(request: Request, visitor: Visitor) -> Response:
    query, job = request.query_params, JobFilter(request, visitor)
    state: Any = query.get("state") or None
    times = times_of(request, visitor.admin.now())
    since, until = _read_instant(request, "since"), _read_instant(request, "until")
    # Delayed tasks would crowd out what has happened, and they have the queue's page.
    bound = until or (None if state else times.now)
    found = job.apply(
        lambda name: visitor.admin.find_runs(
            job=name,
            state=state,
            since=since,
            until=bound,
            after=query.get("after"),
            limit=_RUNS_PER_PAGE,
        )
    )
    return page(
        request,
        visitor,
        "runs.html",
        times,
        found=redact_runs(found, visitor),
        job=job,
        states=RUN_STATES,
        since=since,
        until=until,
        filtered=bool(job.name or state or since or until),
    )


def queue(request: Request, visitor: Visitor) -> Response:
    job, key = JobFilter(request, visitor), typed_parameter(request, "key")
    after = request.query_params.get("after")
    found = job.apply(lambda name: find_pending(visitor, name, key or None, after, _RUNS_PER_PAGE))
    queues = sorted(visitor.admin.queues(), key=lambda each: (-each.age, -each.pending))
    return page(
        request,
        visitor,
        "queue.html",
        found=found,
        job=job,
        queues=queues[:_QUEUES_SHOWN],
        queue_count=len(queues),
        filtered=bool(job.name or key),
    )


def dead_letters(request: Request, visitor: Visitor) -> Response:
    admin, job = visitor.admin, JobFilter(request, visitor)
    after = request.query_params.get("after")
    found = job.apply(
        lambda name: admin.find_runs(
            job=name, state=FAILED_STATES, after=after, limit=_RUNS_PER_PAGE
        )
    )
    return page(
        request,
        visitor,
        "dead_letters.html",
        found=redact_runs(found, visitor),
        job=job,
        failed=admin.count_failed(job.name) if job.name and found.items else None,
    )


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


def _is_valid_name(text: str) -> bool:
    try:
        checked_name(text, "job")
    except ConfigError:
        return False
    return True


def _read_instant(request: Request, name: str) -> datetime | None:
    """Parse a filter by time. One without an offset is in UTC, so a link means the same to all."""
    if not (text := typed_parameter(request, name)):
        return None
    try:
        instant = datetime.fromisoformat(text)
    except ValueError:
        raise ConfigError(
            f"{name}={short_repr(text)} is not a time; choose one in the filter"
        ) from None
    return instant if instant.tzinfo else instant.replace(tzinfo=UTC)
