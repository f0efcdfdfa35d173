"""The pages about the cluster as a whole: the overview, nodes, locks and the audit log."""

from starlette.requests import Request
from starlette.responses import Response

from onbeat._core.errors import short_repr
from onbeat.admin.doctor.findings import JOB_ORPHANED
from onbeat.admin.overview import missing_jobs
from onbeat.admin.runs import kept_runs
from onbeat.web.access import Visitor
from onbeat.web.http import HttpError
from onbeat.web.pages import charts
from onbeat.web.pages.rendering import page, times_of, typed_parameter
from onbeat.web.redaction import find_changes, find_locks, redact, redact_findings, redact_job

# The doctor may take longer than a page may. The next refresh has its findings.
_DOCTOR_SECONDS = 0.05
_SPANS = ("1h", "6h", "24h", "7d")
_OVERVIEW_ROWS = 6
_CHANGES_PER_PAGE = 50
_LOCKS_PER_PAGE = 200


def overview(request: Request, visitor: Visitor) -> Response:
    """Show the first page: health, activity, and what runs now and next."""
    span = request.query_params.get("span", "1h")
    if span not in _SPANS:
        raise HttpError(400, f"span={short_repr(span)}: Input should be '1h', '6h', '24h' or '7d'")
    admin = visitor.admin
    summary, activity = admin.summary(), admin.activity(span)
    times = times_of(request, summary.now)
    running = admin.find_runs(state="running", limit=_OVERVIEW_ROWS).items
    findings = visitor.findings(_DOCTOR_SECONDS)
    # A task may have been enqueued before any node declared it, and then has no page.
    orphans = {each.subject for each in findings or () if each.code == JOB_ORPHANED.code}
    undeclared = missing_jobs(admin._context, filter(None, orphans))
    return page(
        request,
        visitor,
        "overview.html",
        times,
        summary=summary,
        span=span,
        activity=activity,
        throughput=charts.throughput(activity, times),
        lateness=charts.lateness(activity, times),
        running=[redact(run, visitor) for run in running],
        upcoming=[redact_job(job, visitor) for job in admin.upcoming(_OVERVIEW_ROWS)],
        undeclared=undeclared,
        findings=findings and redact_findings(findings, visitor),
    )


def nodes(request: Request, visitor: Visitor) -> Response:
    found = sorted(visitor.admin.nodes(ended=True), key=lambda node: node.name)
    ended = [node for node in found if node.state in ("dead", "left")]
    live = [node for node in found if node.state in ("alive", "silent")]
    live_names = {node.name for node in live}
    drained = visitor.admin.drained().items()
    return page(
        request,
        visitor,
        "nodes.html",
        live=live,
        drained=[(name, decision) for name, decision in drained if name not in live_names],
        ended=sorted(ended, key=lambda node: node.last_seen, reverse=True),
    )


def locks(request: Request, visitor: Visitor) -> Response:
    query = request.query_params
    held_only = query.get("show") != "all"
    found = find_locks(visitor, typed_parameter(request, "prefix"), held_only, _LOCKS_PER_PAGE)
    return page(request, visitor, "locks.html", found=found)


def audit(request: Request, visitor: Visitor) -> Response:
    search, after = typed_parameter(request, "search"), request.query_params.get("after")
    found = find_changes(visitor, search, after, _CHANGES_PER_PAGE)
    kept = kept_runs(visitor.admin._context, (each.run for each in found.items if each.run))
    return page(request, visitor, "audit.html", found=found, kept=kept, search=search)
