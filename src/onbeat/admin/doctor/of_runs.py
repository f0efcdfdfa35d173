"""Findings about runs that do not end."""

from collections.abc import Iterator, Sequence

from onbeat.admin import health
from onbeat.admin.doctor import findings
from onbeat.admin.insights import FindingRecord
from onbeat.admin.overview import Survey
from onbeat.model.definitions import Definition
from onbeat.model.durations import HOUR, MINUTE, SECOND, format_millis
from onbeat.model.names import node_name
from onbeat.model.records import Run
from onbeat.model.tallies import BOUNDS, Histogram, Totals

# How long a handler may take to notice its timeout.
_TO_STOP = 10 * SECOND
# For jobs that state no limit: at least this long, and this many times their usual length.
_LEAST, _TIMES = 15 * MINUTE, 10
_WITHOUT_PRECEDENT = 6 * HOUR


def of_runs(running: Sequence[Run], survey: Survey, totals: Totals) -> Iterator[FindingRecord]:
    definitions = {each.job.name: each.rules.definition for each in survey.jobs if each.rules}
    heirs = survey.census.controls.heirs
    for run in sorted(running, key=lambda run: (run.started or 0, run.id)):
        job = heirs.get(run.job, run.job)
        if not (definition := definitions.get(job)):
            continue
        took, tally = survey.now - (run.started or survey.now), totals.jobs.get(job)
        if verdict := _verdict(took, definition, tally.duration if tally else Histogram()):
            node = node_name(run.node or "")
            summary = f"A run of {job} seems hung, after {health.span(took)} on {node}"
            cause, is_certain = verdict
            yield findings.RUN_HUNG.found(run.id, summary, cause, error=is_certain)


def _verdict(took: int, definition: Definition, past: Histogram) -> tuple[str, bool] | None:
    timeout, warn_after = definition.timeout, definition.warn_after
    if timeout and took > timeout + _TO_STOP:
        return f"it timed out after {format_millis(timeout)}, but its code has not stopped", True
    if warn_after and took > warn_after:
        return f"its warn_after is {format_millis(warn_after)}", False
    if timeout or warn_after or definition.continuous:
        return None
    if not (count := sum(past.counts)):
        return ("no run of it has ever ended", False) if took > _WITHOUT_PRECEDENT else None
    usual = past.total // count
    # The last bucket has no bound, so a run that is in it lasted at least the one before.
    longest = max(bound for bound, n in zip([*BOUNDS, BOUNDS[-1]], past.counts, strict=True) if n)
    if took > max(_LEAST, usual * _TIMES, longest):
        return f"its runs usually take {health.span(usual)}", False
    return None
