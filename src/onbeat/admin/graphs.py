"""A job's graph: the jobs that lead to it and follow from it, and how their windows went."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from graphlib import CycleError, TopologicalSorter
from typing import TypeAlias

from onbeat._core.errors import NotFound
from onbeat._core.records import Job
from onbeat._core.validation import checked_count
from onbeat._policy.effective_definition import EffectiveDefinition, effective_definition_of
from onbeat.admin.access import AdminContext
from onbeat.admin.records import Fate, GraphJobRecord, GraphRecord, WindowRecord
from onbeat.admin.runs import list_windows

# In each direction, the nearest first. Each costs a reading of its windows.
_MOST_JOBS = 25
_MOST_WINDOWS = 100

_Finder: TypeAlias = Callable[[str], Job | None]


def describe_graph(context: AdminContext, name: str, limit: int) -> GraphRecord:
    checked_count(limit, "limit", most=_MOST_WINDOWS)
    name = context.get_job(name).name
    find = cache(partial(_find_job, context))
    above = _reachable(find, name, lambda job: job.definition.upstreams)
    below = _reachable(find, name, lambda job: job.stored_definition.downstream)
    upstreams = {
        each: [_present_name(find, other) for other in job.definition.upstreams] if job else []
        for each, job in (above | below).items()
    }
    order = list(upstreams)
    # Two applications can close a cycle that neither sees.
    with suppress(CycleError):
        order = [each for each in TopologicalSorter(upstreams).static_order() if each in upstreams]
    fates = {
        each: _latest_fates(list_windows(context, each, limit)) if job else {}
        for each, job in (above | below).items()
    }
    # A window that the job is still waiting for shows among those of its upstreams.
    dues = sorted({due for each in above for due in fates[each]})[-limit:]
    jobs = [
        GraphJobRecord(name=each, after=upstreams[each], fates=list(map(fates[each].get, dues)))
        for each in order
    ]
    return GraphRecord(windows=dues, jobs=jobs)


def _latest_fates(windows: list[WindowRecord]) -> dict[datetime, Fate]:
    """A time can have several records, as after a backfill, and the last to change counts."""

    def changed_at(window: WindowRecord) -> datetime:
        times = (time for run in window.runs for time in (run.ready, run.started, run.finished))
        return max(filter(None, times), default=window.due)

    return {window.due: window.fate for window in sorted(windows, key=changed_at)}


def _reachable(
    find: _Finder, name: str, neighbours: Callable[[EffectiveDefinition], Iterable[str]]
) -> dict[str, EffectiveDefinition | None]:
    """The job and those that it leads to, by name. One that does not exist has None."""
    found: dict[str, EffectiveDefinition | None] = {}
    unvisited = [name]
    while unvisited and len(found) < _MOST_JOBS:
        if (name := _present_name(find, unvisited.pop(0))) not in found:
            found[name] = None
            if record := find(name):
                job = found[name] = effective_definition_of(record.stored_definition)
                unvisited += neighbours(job)
    return found


def _present_name(find: _Finder, name: str) -> str:
    return job.name if (job := find(name)) else name


def _find_job(context: AdminContext, name: str) -> Job | None:
    with suppress(NotFound):
        return context.get_job(name)
    return None
