"""The pages about jobs: the list, one job, a task's schedules, and the editor of stored jobs.

A job's page opens with its verdicts, which answer "did it run, where, and if not, why?".
"""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from starlette.requests import Request
from starlette.responses import Response

from onbeat._core.errors import ConfigError, NotFound, pluralize, short_repr
from onbeat._core.time import SECOND, to_millis
from onbeat._jobfiles.reading import as_list
from onbeat._policy.deploys import version_of
from onbeat._policy.window_runs import DISABLED
from onbeat.admin.controls import parse_trigger
from onbeat.admin.overview import missing_jobs
from onbeat.admin.records import JobRecord, RunRecord, WindowRecord
from onbeat.triggers.cron.dialects import DIALECTS
from onbeat.web.access import Visitor
from onbeat.web.http import HttpError
from onbeat.web.pages import charts
from onbeat.web.pages.formatting import PageTimes, duration, listed, plain
from onbeat.web.pages.rendering import page, required_parameter, times_of, typed_parameter
from onbeat.web.redaction import find_schedules, redact, redact_job, redact_shards

# Each job's strip of recent windows is a call to the store.
_JOBS_PER_PAGE = 25
_STRIP_WINDOWS = 20
_TIMELINE_WINDOWS = 30
_SHARDS_PER_PAGE = 48
_GRAPH_WINDOWS = 3
_SCHEDULES_OF_A_JOB = 10
_SCHEDULES_PER_PAGE = 50

# A planner takes a moment to fire a window.
_OVERDUE_SECONDS = 5
_GOOD_FATES = ("succeeded", "late")

_UpstreamWindow: TypeAlias = tuple[str, WindowRecord]

# The keys of a stored job's table that the editor has a field for.
_FORM_KEYS = (
    *("description", "group", "cwd", "timezone", "dialect"),
    *("retries", "timeout", "overlap", "missed", "shards"),
)
_FORM_HTTP_KEYS = ("url", "method", "body")
_EDITABLE_KEYS = {*_FORM_KEYS, "command", "env", "http", "cron", "every", "after"}


def jobs(request: Request, visitor: Visitor) -> Response:
    query = request.query_params
    search = query.get("search", "")
    admin = visitor.admin
    filters: dict[str, Any] = {name: query.get(name) or None for name in ("group", "state", "kind")}
    found = admin.find_jobs(
        search=search.strip(), after=query.get("after"), limit=_JOBS_PER_PAGE, **filters
    )
    return page(
        request,
        visitor,
        "jobs.html",
        found=found,
        filtered=bool(search) or any(filters.values()),
        groups=admin.groups(),
        strips={job.name: _windows(visitor, job.name, _STRIP_WINDOWS) for job in found.items},
        strip_length=_STRIP_WINDOWS,
        is_overdue=_is_overdue,
        deciding_run=_deciding_run,
    )


def job(request: Request, visitor: Visitor) -> Response:
    name = required_parameter(request, "name")
    first_shard = _read_first_shard(request.query_params.get("shard", "0"))
    admin = visitor.admin
    record = redact_job(admin.job(name), visitor)
    is_task = record.schedule == "task"
    times = times_of(request, admin.now())
    times = times if is_task else times.in_zone(record.timezone)
    windows = _windows(visitor, record.name, _TIMELINE_WINDOWS)
    verdicts = _verdicts(record, windows, _awaited_upstream(visitor, record), times)
    found = find_schedules(visitor, record.name, None, _SCHEDULES_OF_A_JOB) if is_task else None
    related = [*record.upstreams, *record.downstream]
    graph = admin.graph(name, _GRAPH_WINDOWS) if related else None
    if graph:
        related += [each.name for each in graph.jobs]
    return page(
        request,
        visitor,
        "job.html",
        times,
        job=record,
        dialects=DIALECTS,
        is_task=is_task,
        windows=windows,
        verdicts=verdicts,
        last_failure=_last_failure(visitor, record, verdicts),
        expression=_expression(record),
        durations=charts.durations(windows, times),
        shard_map=_shard_map(visitor, record, windows, first_shard),
        schedules=found,
        graph=graph,
        missing=missing_jobs(admin._context, related),
        deciding_run=_deciding_run,
    )


def schedules(request: Request, visitor: Visitor) -> Response:
    task, query = required_parameter(request, "name"), request.query_params
    prefix = typed_parameter(request, "prefix")
    found = find_schedules(visitor, task, query.get("after"), _SCHEDULES_PER_PAGE, prefix)
    missing = missing_jobs(visitor.admin._context, [task])
    return page(
        request, visitor, "schedules.html", task=task, found=found, prefix=prefix, missing=missing
    )


def _expression(job: JobRecord) -> str:
    """Return the job's schedule as it can be typed, or nothing if it is more than that can say."""
    with suppress(ConfigError):
        parse_trigger(job.schedule, job.dialect)
        return job.schedule
    return ""


def _last_failure(visitor: Visitor, job: JobRecord, verdicts: list["Verdict"]) -> RunRecord | None:
    """Return the job's latest failed or lost run, unless a verdict links to it already."""
    for run in visitor.admin.find_runs(job=job.name, state=("failed", "lost"), limit=1).items:
        if not any(each.run and each.run.id == run.id for each in verdicts):
            return redact(run, visitor)
    return None


def _read_first_shard(text: str) -> int:
    try:
        shard = int(text)
    except ValueError:
        problem = "Input should be a valid integer, unable to parse string as an integer"
    else:
        if shard >= 0:
            return shard
        problem = "Input should be greater than or equal to 0"
    raise HttpError(400, f"shard={short_repr(text)}: {problem}")


def _windows(visitor: Visitor, job: str, limit: int) -> list[WindowRecord]:
    return [redact(each, visitor) for each in visitor.admin.windows(job, limit)]


def _awaited_upstream(visitor: Visitor, job: JobRecord) -> _UpstreamWindow | None:
    """Return the first upstream whose latest window has not succeeded, with that window."""
    for name in job.upstreams:
        with suppress(NotFound):
            for window in _windows(visitor, name, 1):
                if window.fate not in _GOOD_FATES:
                    return name, window
    return None


def _shard_map(
    visitor: Visitor, job: JobRecord, windows: list[WindowRecord], first: int
) -> dict[str, Any] | None:
    """Return one page of a job's shards, from `first` on, and how many shards each node has.

    A job that is not sharded has no map.
    """
    shards = redact_shards(visitor.admin.shards(job.name), visitor)
    has_parameters = any(each.parameter is not None for each in shards)
    if job.shards == job.declared_shards == 1 and not (has_parameters or job.disabled_shards):
        return None
    first = first if first < len(shards) else 0
    latest = next((each.runs for each in windows if each.runs), [])
    return {
        "shards": shards[first : first + _SHARDS_PER_PAGE],
        "count": len(shards),
        "owners": sorted(Counter(each.node for each in shards if each.node).items()),
        "parameters": [each.parameter for each in shards] if has_parameters else None,
        "latest": {run.shard: run for run in latest if not run.hook},
        "previous": max(first - _SHARDS_PER_PAGE, 0) if first else None,
        "following": first + _SHARDS_PER_PAGE if first + _SHARDS_PER_PAGE < len(shards) else None,
    }


@dataclass(frozen=True)
class Verdict:
    """One notice on a job's page. `run` is the run that it links to."""

    # A window's fate, or "overdue", "paused", "retired" or "none".
    state: str
    headline: str
    # The reasons, as the store has them.
    why: list[str] = field(default_factory=list)
    run: RunRecord | None = None


def _is_overdue(job: JobRecord, times: PageTimes) -> bool:
    """Whether the job's next window should have been fired by now."""
    allowed = _OVERDUE_SECONDS + to_millis(job.options.get("jitter", 0), "jitter") / SECOND
    return job.state == "active" and bool(job.next and times.since(job.next) > allowed)


def _deciding_run(window: WindowRecord) -> RunRecord | None:
    """Return the run that gave the window its fate."""
    state = "succeeded" if window.fate == "late" else window.fate
    alike = (run for run in window.runs if run.state == state)
    return next(alike, window.runs[0] if window.runs else None)


def _verdicts(
    job: JobRecord, windows: list[WindowRecord], upstream: _UpstreamWindow | None, times: PageTimes
) -> list[Verdict]:
    """Say what keeps the job from running now, if anything does, and how its latest window went."""
    latest = next((each for each in windows if each.due <= times.now), None)
    found = [_obstacle(job, latest, upstream, times), latest and _fate(job, latest, times)]
    if not any(found):
        why = []
        if job.next and not windows:
            why.append(f"Its first window is at {times.moment(job.next)}.")
        return [Verdict("none", "No run of it is on record yet.", why)]
    return [each for each in found if each]


def _obstacle(
    job: JobRecord, latest: WindowRecord | None, upstream: _UpstreamWindow | None, times: PageTimes
) -> Verdict | None:
    """Say what keeps the job from running now, or return None."""
    if job.state == "retired":
        why = "It was removed from the code or the store. Its history stays until it ages out."
        return Verdict("retired", "It is retired, so it no longer runs.", [why])
    if job.paused:
        what = {"group": f"its group, {job.group},", "everything": "everything"}
        who = f"{job.paused.by} paused {what.get(job.paused_as or '', 'it')}"
        why = f"{who} at {times.moment(job.paused.at)}, {times.age(job.paused.at)}."
        return Verdict("paused", "It is paused, so no window runs.", [why.replace(", now.", ".")])
    if job.next and _is_overdue(job, times):
        behind = duration(times.since(job.next))
        headline = f"The window of {times.moment(job.next)} has not run, and is {behind} overdue."
        unknown = "No node has fired it yet. The overview has the doctor's findings."
        return Verdict("overdue", headline, job.problems or [unknown])
    if upstream and not (latest and latest.due >= upstream[1].due):
        name, window = upstream
        headline = f"It has not run for {times.moment(window.due)}: it waits for {name}."
        why = f"That window of {name} {_outcome(window)}."
        state = "pending" if window.fate in ("pending", "running") else "overdue"
        reasons = [why, window.reason] if window.reason else [why]
        return Verdict(state, headline, reasons, _deciding_run(window))
    return None


def _fate(job: JobRecord, window: WindowRecord, times: PageTimes) -> Verdict:
    run, when = _deciding_run(window), times.moment(window.due)
    noun = "run" if job.schedule == "task" or (run and run.request) else "window"
    subject = f"The {noun} of {when}"
    if window.windows > 1:
        subject += f", with the {window.windows - 1:,} after it,"
    why = [window.reason] if window.reason else []
    if run and len(window.runs) > 1 and window.fate not in _GOOD_FATES:
        alike = sum(each.state == run.state for each in window.runs)
        why.append(f"{alike:,} of {len(window.runs):,} runs: {run.state}.")
    if disabled := sum(each.reason == DISABLED for each in window.runs):
        why.append(f"It had {pluralize(disabled, 'disabled shard')}, which did not run.")
    if run and run.state == "pending" and run.ready > times.now:
        why.append(f"Its next attempt is at {times.moment(run.ready)}.")
    return Verdict(window.fate, f"{subject} {_outcome(window)}.", why, run)


def _outcome(window: WindowRecord) -> str:
    """Say how a window went, as the rest of a sentence that begins with the window."""
    # Of a sharded window that went wrong, name the nodes where it did.
    deciding_nodes = {run.node for run in window.runs if run.node and run.state == window.fate}
    nodes = sorted(deciding_nodes) or window.nodes
    where = f" on {listed(nodes)}" if nodes else ""
    took = "" if window.duration is None else f" in {duration(window.duration)}"
    return {
        "succeeded": f"succeeded{where}{took}",
        "late": f"succeeded{where}{took}, but began {duration(window.lateness or 0)} late",
        "failed": f"failed{where}",
        "lost": f"was lost{where}",
        "running": f"is running{where}",
        "pending": "is waiting to run",
        "cancelled": f"was cancelled{where}",
        "skipped": "was skipped",
    }[window.fate]


def editor(request: Request, visitor: Visitor) -> Response:
    """Show the form for a stored command or HTTP job, which is empty if no job is named.

    Its script applies only the changed fields to the table, so other keys stay. The table's version
    keeps it from saving over somebody else's change.
    """
    name = request.query_params.get("name")
    table: dict[str, Any] | None = {} if name is None else visitor.admin.stored_jobs().get(name)
    if table is None:
        raise NotFound(
            f"there is no stored job {short_repr(name)}; "
            "one that a node declares is edited in its code"
        )
    http = table.get("http", {})
    http = {"url": http} if isinstance(http, str) else http
    kept = [key for key in table if key not in _EDITABLE_KEYS]
    kept += [f"http.{key}" for key in http if key not in (*_FORM_HTTP_KEYS, "headers")]
    return page(
        request,
        visitor,
        "editor.html",
        name=name,
        version=version_of(table),
        job=None if name is None else _find_job(visitor, name),
        kind="http" if http else "command",
        fields=_form_fields(table, http),
        is_array=isinstance(table.get("command"), list),
        dialects=DIALECTS,
        kept=kept,
    )


def _find_job(visitor: Visitor, name: str) -> JobRecord | None:
    with suppress(NotFound):
        return visitor.admin.job(name)
    return None


def _form_fields(table: dict[str, Any], http: dict[str, Any]) -> dict[str, str | None]:
    """Return each field's text, or None if the form cannot express it and so leaves it alone."""
    command = table.get("command", "")
    return {
        **{key: plain(table.get(key, "")) for key in _FORM_KEYS},
        "after": "\n".join(as_list(table.get("after", []))),
        **{key: plain(http.get(key, "")) for key in _FORM_HTTP_KEYS},
        "command": command if isinstance(command, str) else json.dumps(command, ensure_ascii=False),
        "env": _pairs_as_lines(table.get("env", {}), "="),
        "headers": _pairs_as_lines(http.get("headers", {}), ": "),
        "schedule": _schedule_text(table),
    }


def _pairs_as_lines(pairs: dict[str, Any], separator: str) -> str | None:
    lines = [f"{name}{separator}{value}" for name, value in pairs.items()]
    return "\n".join(lines) if all(line.isprintable() for line in lines) else None


def _schedule_text(table: dict[str, Any]) -> str | None:
    cron, every = table.get("cron"), table.get("every")
    if (cron and every) or isinstance(cron or every, list):
        return None
    if every:
        return f"every {every}" if isinstance(every, str) else f"every {every}s"
    return str(cron or "")
