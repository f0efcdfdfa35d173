"""Hides an application's data from the visitors who may not see it.

The `redact` functions take records that `Admin` has returned. The `find` functions also make the
search, because a search by a hidden value could give that value away.
"""

import glob
import re
from fnmatch import fnmatchcase
from string import Formatter
from typing import TypeVar, cast

from msgspec.structs import replace

from onbeat._core.runtime import cached_property
from onbeat._core.secrets import logged_name, without_addresses, without_message
from onbeat.admin import (
    Admin,
    ChangeRecord,
    JobRecord,
    RunRecord,
    ScheduleRecord,
    ShardRecord,
    overview,
)
from onbeat.admin.access import LARGEST_PAGE
from onbeat.admin.doctor.findings import LOCK_STUCK, LOCK_ZONE
from onbeat.admin.records import BatchRecord, FindingRecord, Page, StepRecord, WindowRecord
from onbeat.locks.names import fixed_name
from onbeat.stores.lock_protocol import LockRecord
from onbeat.web.access import Visitor
from onbeat.web.http import HttpError
from onbeat.web.wording import reword_reason

R = TypeVar("R", bound=RunRecord | WindowRecord)

_TRACEBACK_FRAME = re.compile(r'^  File "[^"\n]*", line \d+, in [\w<>]+$', re.MULTILINE)
# An HTTP job's method and origin, or a program's name.
_COMMAND_HEAD = re.compile(r"[A-Z]+ https?://[^/\s]*|[^\s=]*")
# The shards' parameters, in the audit log's entry for an override.
_PARAMETERS = re.compile(r"\bshards \[.*\]", re.DOTALL)
# The other findings about locks go by the stats, which have templates for names already.
_FINDINGS_OF_ONE_LOCK = (LOCK_STUCK.code, LOCK_ZONE.code)
# The audit log has a key or a partition as the detail of these.
_ACTIONS_ON_KEYS = (
    "cancel key",
    "pause partition",
    "resume partition",
    "pause schedule",
    "resume schedule",
    "unschedule",
)


def redact(record: R, visitor: Visitor) -> R:
    """Return a run or a window as `visitor` may see it. On a page, its reason is reworded too."""
    if record.reason and visitor.format_time:
        record = replace(record, reason=reword_reason(record.reason, visitor.format_time))
    if isinstance(record, RunRecord):
        return cast(R, _redact_run(record, visitor) if visitor.hide_arguments else record)
    reason = record.reason
    if reason and visitor.hide_arguments:
        reason = _redact_reason(reason, record.fate)
    runs = [redact(each, visitor) for each in record.runs]
    return cast(R, replace(record, reason=reason, runs=runs))


def redact_runs(page: Page[RunRecord], visitor: Visitor) -> Page[RunRecord]:
    return replace(page, items=[redact(each, visitor) for each in page.items])


def redact_batch(batch: BatchRecord, visitor: Visitor) -> BatchRecord:
    return replace(batch, key=None) if visitor.hide_keys else batch


def redact_batches(page: Page[BatchRecord], visitor: Visitor) -> Page[BatchRecord]:
    return replace(page, items=[redact_batch(each, visitor) for each in page.items])


def find_steps(visitor: Visitor, run_id: str) -> list[StepRecord]:
    """List a run's steps. Their names are hidden as keys are, since they often hold an id."""
    steps = visitor.admin.steps(run_id)
    if visitor.hide_keys:
        steps = [replace(each, name=f"(hidden {n})") for n, each in enumerate(steps, 1)]
    return [replace(each, result=None) for each in steps] if visitor.hide_arguments else steps


def redact_job(job: JobRecord, visitor: Visitor) -> JobRecord:
    """Cut a job's command short, except for an operator, and hide its partitions as keys are.

    No pattern knows every secret in a command's arguments or a webhook's path.
    """
    if visitor.hide_keys:
        hidden = enumerate(job.paused_partitions.values(), 1)
        job = replace(job, paused_partitions={f"(hidden {n})": each for n, each in hidden})
    if visitor.role == "operator":
        return job
    # A hash of what is hidden would let a viewer test guesses at it.
    job = replace(job, version="")
    head = job.command and _COMMAND_HEAD.match(job.command)
    if not head or head[0] == job.command:
        return job
    return replace(job, command=f"{head[0]} ...")


def redact_jobs(page: Page[JobRecord], visitor: Visitor) -> Page[JobRecord]:
    return replace(page, items=[redact_job(each, visitor) for each in page.items])


def redact_shards(shards: list[ShardRecord], visitor: Visitor) -> list[ShardRecord]:
    return [replace(each, parameter=None) for each in shards] if visitor.hide_keys else shards


def redact_findings(findings: list[FindingRecord], visitor: Visitor) -> list[FindingRecord]:
    """Hide the data in the names of the locks that findings are about."""
    if not visitor.hide_keys:
        return findings
    names = _LockNames(visitor.admin)
    return [
        _redact_finding(each, names) if each.code in _FINDINGS_OF_ONE_LOCK else each
        for each in findings
    ]


def find_pending(
    visitor: Visitor, job: str | None, key: str | None, after: str | None, limit: int
) -> Page[RunRecord]:
    """Return a page of pending runs. Only a visitor who sees keys may search by one."""
    _refuse_search_by_key(key, visitor)
    return redact_runs(visitor.admin.queue(job=job, key=key, after=after, limit=limit), visitor)


def find_schedules(
    visitor: Visitor, task: str, after: str | None, limit: int, prefix: str = ""
) -> Page[ScheduleRecord]:
    """Return a page of a task's run-time schedules.

    The cursor of the next page is a key, so a visitor who sees no keys gets only one page.
    """
    _refuse_search_by_key(prefix or after, visitor)
    found = visitor.admin.schedules(task, prefix=prefix, after=after, limit=limit + 1)
    items, has_more = found[:limit], len(found) > limit
    if visitor.hide_arguments:
        items = [replace(each, arguments="null") for each in items]
    if visitor.hide_keys:
        items = [replace(each, key="", version="") for each in items]
        return Page(items=items, total=len(items), capped=has_more)
    return Page(items=items, next=items[-1].key if has_more else None)


def find_locks(visitor: Visitor, prefix: str, held_only: bool, limit: int) -> Page[LockRecord]:
    """Return the locks whose names begin with `prefix`.

    The prefix is matched with the name as it is shown, or a visitor could spell out the rest.
    """
    admin = visitor.admin
    if not visitor.hide_keys:
        return admin.find_locks(prefix=prefix, held_only=held_only, limit=limit)
    literal = re.split("[{*]", prefix)[0]
    names = _LockNames(admin)
    found = admin.find_locks(prefix=literal, held_only=held_only, limit=LARGEST_PAGE)
    renamed = (replace(each, name=names.redact(each.name)) for each in found.items)
    items = [each for each in renamed if each.name.startswith(prefix)]
    capped = len(items) > limit or (found.capped and bool(items))
    return Page(items=items[:limit], total=len(items[:limit]), capped=capped)


def find_changes(
    visitor: Visitor, search: str, after: str | None, limit: int
) -> Page[ChangeRecord]:
    """Return a page of the audit log. The search is of each change as it is shown."""
    admin = visitor.admin
    if not visitor.hide_keys:
        return admin.find_changes(search=search, after=after, limit=limit)
    names = _LockNames(admin)
    return overview.find_changes(
        admin._context, search, after, limit, lambda change: _redact_change(change, names)
    )


class _LockNames:
    """Replaces a lock's name with its template, such as `invoice-{order_id}`.

    A lock's record has only the filled-in name. The templates come from the cluster's stats.
    """

    def __init__(self, admin: Admin) -> None:
        self._admin = admin

    def redact(self, name: str) -> str:
        if name in self._labels:
            return logged_name(name)
        fitting = (text for text, pattern in self._patterns if fnmatchcase(name, pattern))
        return logged_name(name, next(fitting, None))

    @cached_property
    def _labels(self) -> set[str]:
        return set(self._admin._context.stats().locks)

    @cached_property
    def _patterns(self) -> list[tuple[str, str]]:
        """Each template with a glob for the names that it can become, the most exact first."""
        found = [(text, _pattern(text)) for text in self._labels if fixed_name(text) is None]
        return sorted(found, key=lambda each: (-len(each[1]), each[0]))


def _pattern(template: str) -> str:
    parts = Formatter().parse(template)
    return "".join(glob.escape(text) + ("" if field is None else "*") for text, field, *_ in parts)


def _refuse_search_by_key(key: str | None, visitor: Visitor) -> None:
    if key is not None and visitor.hide_keys:
        raise HttpError(403, "a viewer sees no keys, and may not search by one; ask an operator")


def _redact_run(run: RunRecord, visitor: Visitor) -> RunRecord:
    reason = run.reason and _redact_reason(run.reason, run.state)
    run = replace(
        run,
        arguments=None,
        meta=None,
        carried=None,
        result=None,
        output=None,
        reason=reason,
        error=run.error and "\n".join([*_TRACEBACK_FRAME.findall(run.error), reason or "", ""]),
        attempts=[
            replace(each, reason=_redact_reason(each.reason, "failed")) for each in run.attempts
        ],
    )
    return replace(run, key=None, partition=None, parameter=None) if visitor.hide_keys else run


def _redact_reason(reason: str, state: str) -> str:
    """Drop an error's message, which may quote a job's state or what it has fetched."""
    # The reason for a skip is onbeat's own text, and never a handler's.
    return without_addresses(reason if state == "skipped" else without_message(reason))


def _redact_finding(finding: FindingRecord, names: _LockNames) -> FindingRecord:
    if finding.subject is None:
        return replace(finding, summary="More locks have the same trouble")
    name = names.redact(finding.subject)
    return replace(finding, subject=name, summary=finding.summary.replace(finding.subject, name))


def _redact_change(change: ChangeRecord, names: _LockNames) -> ChangeRecord:
    change = replace(change, key=None)
    if change.action in _ACTIONS_ON_KEYS:
        return replace(change, detail=None)
    if change.action == "force open":
        return replace(change, target=names.redact(change.target))
    if change.action == "override" and change.detail:
        return replace(change, detail=_PARAMETERS.sub("shards (hidden)", change.detail))
    return change
