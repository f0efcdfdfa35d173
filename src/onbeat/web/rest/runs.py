"""The REST operations on runs: the history, the queue and the dead letters."""

from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta, Raw, Struct

from onbeat._core.errors import ConfigError
from onbeat._core.operations import CancelResult
from onbeat._core.records import RunState
from onbeat.admin.records import (
    FailedRunsRecord,
    Page,
    QueueRecord,
    RetryCount,
    RunRecord,
    StepRecord,
)
from onbeat.web.access import Visitor
from onbeat.web.redaction import find_pending, find_steps, redact, redact_runs
from onbeat.web.rest.operations import (
    DEFAULT_LIMIT,
    After,
    AwareDatetime,
    Changed,
    Counted,
    Created,
    Limit,
    OperationGroup,
    count_reply,
    paged,
)

api = OperationGroup("runs")

_ARGUMENTS = Meta(
    description="An object by name or an array, or either as JSON text. Every digit is kept.",
    extra_json_schema={"type": ["object", "array", "string"]},
)
_Version: TypeAlias = Annotated[
    str, Meta(description="The `version` that was read, to act on nothing but what it showed.")
]


class Call(Struct, frozen=True, forbid_unknown_fields=True):
    """`delay` and the last three are seconds, or a duration such as "30m"."""

    arguments: Annotated[Raw, _ARGUMENTS] = msgspec.field(default_factory=lambda: Raw(b"{}"))
    key: str | int | None = None
    delay: str | float | None = None
    at: AwareDatetime | None = None
    priority: int | None = None
    on_conflict: Literal["replace", "keep"] = "replace"
    partition: str | int | None = None
    expires: str | float | None = None
    max_delay: str | float | None = None
    unique_for: str | float | None = None


class ByKey(Struct, frozen=True, forbid_unknown_fields=True):
    key: str | int


class Cancellation(Struct, frozen=True):
    """Only a run that is "cancelled" will never start."""

    changed: bool
    result: CancelResult


class Outcome(Struct, frozen=True, omit_defaults=True):
    """`remark` says why nothing changed, or that a running run was only told to stop."""

    changed: bool
    remark: str | None = None


class Retried(Struct, frozen=True):
    """`count` runs are pending again, and `left` more could not be retried."""

    changed: bool
    count: int
    left: int


class RunIds(Struct, frozen=True, forbid_unknown_fields=True):
    """Up to 1,000. A run is left alone if `versions` has its id, and it has changed since."""

    ids: list[str]
    versions: dict[str, str] = {}


@api.read("/runs")
def list_runs(
    visitor: Visitor,
    *,
    job: str | None = None,
    state: tuple[RunState, ...] = (),
    since: AwareDatetime | None = None,
    until: AwareDatetime | None = None,
    after: After = "",
    limit: Limit = DEFAULT_LIMIT,
) -> Page[RunRecord]:
    """Live and finished runs, the latest `due` first."""
    page = visitor.admin.find_runs(
        job=job, state=state or None, since=since, until=until, after=after or None, limit=limit
    )
    return redact_runs(page, visitor)


@api.read("/runs/{run_id}")
def get_run(visitor: Visitor, run_id: str) -> RunRecord:
    """One run, with its attempts, traceback, output and progress."""
    return redact(visitor.admin.run(run_id), visitor)


@api.read("/runs/{run_id}/steps")
def list_steps(visitor: Visitor, run_id: str) -> Page[StepRecord]:
    """The steps that it has finished, in the order in which they began."""
    return Page(items=find_steps(visitor, run_id))


@api.read("/dead-letters")
def list_dead_letters(
    visitor: Visitor, *, job: str | None = None, after: After = "", limit: Limit = DEFAULT_LIMIT
) -> Page[RunRecord]:
    """Failed and lost runs. Those with `dead_letter` are kept until retried or discarded."""
    return list_runs(visitor, job=job, state=("failed", "lost"), after=after, limit=limit)


@api.read("/jobs/{name}/failed")
def count_failed(visitor: Visitor, name: str) -> FailedRunsRecord:
    """How many failed and lost runs a job has, with a `version` to retry or discard those."""
    return visitor.admin.count_failed(name)


@api.read("/queue")
def list_pending(
    visitor: Visitor,
    *,
    job: str | None = None,
    key: str | None = None,
    after: After = "",
    limit: Limit = DEFAULT_LIMIT,
) -> Page[RunRecord]:
    """Pending runs, the soonest first. `key` must match exactly, and is for those who see keys."""
    return find_pending(visitor, job, key, after or None, limit)


@api.read("/queues")
def list_queues(
    visitor: Visitor, *, after: After = "", limit: Limit = DEFAULT_LIMIT
) -> Page[QueueRecord]:
    """The depth and age of each queue that has pending runs."""
    return paged(visitor.admin.queues(), lambda each: (0, each.job or ""), after, limit)


@api.write("/jobs/{name}/enqueue")
def enqueue(visitor: Visitor, name: str, body: Call) -> Created:
    """Enqueue a task that a node has declared. The types of arguments are checked when it runs."""
    run_id = visitor.admin.enqueue(
        name,
        _json_text(body.arguments),
        delay=body.delay,
        at=body.at,
        key=body.key,
        priority=body.priority,
        on_conflict=body.on_conflict,
        partition=body.partition,
        expires=body.expires,
        max_delay=body.max_delay,
        unique_for=body.unique_for,
    )
    # `Admin` does not record what producers enqueue, but this took the operator's token.
    context = visitor.admin._context
    key = None if body.key is None else str(body.key)
    context.log_change(context.audit_stamp(), "enqueue", name, run_id, key)
    return Created(run_id)


@api.write("/jobs/{name}/cancel")
def cancel_key(visitor: Visitor, name: str, body: ByKey) -> Cancellation:
    """Cancel the task's pending run that has this key."""
    result = visitor.admin.cancel_key(name, body.key)
    return Cancellation(bool(result), result)


@api.write("/jobs/{name}/retry-failed")
def retry_failed(visitor: Visitor, name: str, *, version: _Version = "") -> Retried:
    """Retry the failed and lost runs of a job."""
    return _retried(visitor.admin.retry_failed(name, version=version or None))


@api.write("/jobs/{name}/discard-failed")
def discard_failed(visitor: Visitor, name: str, *, version: _Version = "") -> Counted:
    """Delete the failed and lost runs of a job."""
    return count_reply(visitor.admin.discard_failed(name, version=version or None))


@api.write("/runs/retry")
def retry_runs(visitor: Visitor, body: RunIds) -> Retried:
    """Retry those of these runs that failed, were lost, were cancelled or expired."""
    return _retried(visitor.admin.retry_many(body.ids, versions=body.versions))


@api.write("/runs/{run_id}/retry")
def retry_run(
    visitor: Visitor, run_id: str, *, now: bool = False, version: _Version = ""
) -> Outcome:
    """Make a run pending again, with all its retries. Without `now`, it keeps its due time."""
    if visitor.admin.retry(run_id, now=now, version=version or None):
        return Outcome(True)
    return Outcome(False, f"the run was not retried: {visitor.admin.why_not_retried(run_id)}")


@api.write("/runs/{run_id}/cancel")
def cancel_run(visitor: Visitor, run_id: str, *, version: _Version = "") -> Outcome:
    """Cancel a pending run, or tell a running one to stop."""
    if not visitor.admin.cancel(run_id, version=version or None):
        return Outcome(False)
    latest = visitor.admin._context.store.run(run_id)
    if latest and latest.state != "cancelled":
        return Outcome(True, "the run was told to stop, and goes on until its handler notices")
    return Outcome(True)


@api.write("/runs/{run_id}", "DELETE")
def discard_run(visitor: Visitor, run_id: str, *, version: _Version = "") -> Changed:
    """Delete a finished run, such as a dead letter."""
    return Changed(visitor.admin.discard(run_id, version=version or None))


def _retried(count: RetryCount) -> Retried:
    return Retried(count > 0, int(count), count.left)


def _json_text(arguments: Raw) -> str:
    """Return the arguments as JSON text, whether they came as a value or as text already.

    Text is what a run's record has, and what a browser can send without rounding a number.
    """
    text = bytes(arguments).decode()
    try:
        return msgspec.json.decode(text, type=str) if text.startswith('"') else text
    except msgspec.DecodeError as error:
        raise ConfigError(f"the arguments cannot be read ({error}); send valid Unicode") from None
