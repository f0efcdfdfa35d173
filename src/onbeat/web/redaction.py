"""What `hide_arguments` keeps from visitors, and what viewers never see."""

import re
from typing import TypeVar, cast

from msgspec.structs import replace

from onbeat.admin.insights import Page, WindowRecord
from onbeat.admin.records import JobRecord, RunRecord, ScheduleRecord
from onbeat.web.access import Visitor

_Record = RunRecord | ScheduleRecord | WindowRecord
R = TypeVar("R", bound=_Record)

_FRAME = re.compile(r'^  File "[^"\n]*", line \d+, in [\w<>]+$', re.MULTILINE)
# An HTTP job's method and origin, or a program's name.
_OUTLINE = re.compile(r"[A-Z]+ https?://[^/\s]*|[^\s=]*")


def shown(record: R, visitor: Visitor) -> R:
    return cast(R, _hidden(record)) if visitor.hide_arguments else record


def shown_job(job: JobRecord, visitor: Visitor) -> JobRecord:
    """No pattern knows every secret in a command's arguments or a webhook's path."""
    found = _OUTLINE.match(job.command or "")
    if visitor.role == "operator" or not job.command or not found or found[0] == job.command:
        return job
    return replace(job, command=f"{found[0]} ...")


def shown_jobs(page: Page[JobRecord], visitor: Visitor) -> Page[JobRecord]:
    return replace(page, items=[shown_job(each, visitor) for each in page.items])


def _hidden(record: _Record) -> _Record:
    if isinstance(record, RunRecord):
        return _run(record)
    if isinstance(record, ScheduleRecord):
        return replace(record, arguments="null")
    quotes = not record.runs or any(map(_may_quote, record.runs))
    reason = _kind(record.reason) if record.reason and quotes else record.reason
    return replace(record, reason=reason, runs=[_run(each) for each in record.runs])


def _run(run: RunRecord) -> RunRecord:
    hidden = replace(run, arguments=None, result=None, output=None)
    if not _may_quote(run):
        return hidden
    reason = run.reason and _kind(run.reason)
    return replace(
        hidden,
        reason=reason,
        error=run.error and "\n".join([*_FRAME.findall(run.error), reason or "", ""]),
        attempts=[replace(each, reason=_kind(each.reason)) for each in run.attempts],
    )


def _may_quote(run: RunRecord) -> bool:
    """Whether its messages may repeat what is hidden. Success drops large arguments."""
    return run.state == "succeeded" or (run.arguments, run.result, run.output) != (None,) * 3


def _kind(reason: str) -> str:
    """Such as an exception's type. Its message often quotes the value that it was about."""
    kind, colon, _ = reason.partition(": ")
    return f"{kind}: (hidden)" if colon else kind
