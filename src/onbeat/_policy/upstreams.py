"""Jobs that run after others: which windows several upstreams share, and when all have succeeded.

Each upstream tells the job how each of its windows ended. The job's planner keeps a `Join` for a
window until all of them have succeeded, and records the window as skipped when one first fails.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from onbeat._core.operations import Envelope
from onbeat._core.records import Run
from onbeat._policy.effective_definition import is_empty
from onbeat._policy.misfire import Skip
from onbeat._policy.schedule_state import (
    Join,
    ScheduleState,
    UpstreamFailed,
    UpstreamSucceeded,
    encode_messages,
    failure_of,
)
from onbeat._policy.window_runs import DISABLED
from onbeat.triggers.schedule import PacedSchedule, Schedule, UnionSchedule

# A join stays open while a failed upstream may be retried. Beyond this many, the oldest go.
MOST_JOINS = 1000
# Those of windows that not all upstreams have are kept only in case a schedule has just changed.
_MOST_UNSHARED_JOINS = 20
# For so many of the latest, the upstreams' history is searched for a skip that was never told.
_MOST_LOOKED_UP = 5
# How many of the schedules' times a search for shared windows looks at.
_SEARCH_STEPS = 5000
# In 2020. A fixed time, so that an application which starts today also starts next year.
_SEARCH_FROM = 1_577_836_800_000


class UpstreamJob(NamedTuple):
    """As much of a job as decides which windows it passes on."""

    # Its name, and then its old ones.
    names: tuple[str, ...]
    schedule: Schedule | None
    after: tuple[str, ...]


class Upstreams:
    """A job's upstreams, with the schedules of all the jobs from which they get windows."""

    def __init__(self, names: Sequence[str], find: Callable[[str], UpstreamJob | None]) -> None:
        self.names = names
        self.are_all_known = True
        self._find = find
        self._found: dict[str, UpstreamJob | None] = {}
        sources = [self._sources_of(name) for name in names]
        self._schedules = [
            UnionSchedule(each for job in jobs.values() if (each := _fixed_schedule(job)))
            for jobs in sources
        ]
        # The jobs from which all of them get windows.
        self._common = [job for name, job in sources[0].items() if all(name in s for s in sources)]

    def _sources_of(self, name: str) -> dict[str, UpstreamJob]:
        sources, unvisited = {}, [name]
        while unvisited:
            if (name := unvisited.pop()) not in self._found:
                self._found[name] = self._find(name)
            if not (job := self._found[name]):
                self.are_all_known = False
            elif job.names[0] not in sources:
                sources[job.names[0]] = job
                unvisited += job.after
        return sources

    def declared_as(self, job: str) -> list[str]:
        """The names under which `after` has this job, which may have been renamed since."""
        return [
            name
            for name in self.names
            if job == name or job in getattr(self._found[name], "names", ())
        ]

    def can_share(self) -> bool:
        """Whether there can be a window that all of them have."""
        return bool(self._common) or any(self._shared_after(_SEARCH_FROM))

    def shared(self, first: int, last: int, *, is_requested: bool) -> list[int]:
        """Those windows of one upstream, from `first` to `last`, that all the others have too."""
        has_any_time = is_requested or any(
            not (_fixed_schedule(job) or job.after) for job in self._common
        )
        if self._common and has_any_time:
            return [first]
        return list(self._shared_after(first - 1, last))

    def _shared_after(self, time: int, until: int | None = None) -> Iterator[int]:
        """Each schedule leaps to where the furthest has got, until all stand on the same time."""
        for _ in range(_SEARCH_STEPS):
            times = [schedule.next_after(time) for schedule in self._schedules]
            found = [each for each in times if each is not None]
            if len(found) < len(times) or (until is not None and max(found) > until):
                return
            if min(found) == (time := max(found)):
                yield time
            else:
                time -= 1


def _fixed_schedule(job: UpstreamJob) -> Schedule | None:
    schedule = job.schedule
    return (
        None
        if not schedule or isinstance(schedule, PacedSchedule) or is_empty(schedule)
        else schedule
    )


def join_windows(state: ScheduleState, upstreams: Upstreams) -> list[Skip]:
    """Apply what the upstreams have reported to the joins, and return the windows to record.

    `state.upstream` is left with the windows for which all the upstreams have succeeded.
    """
    skips = [skip for each in state.failures for skip in _add_failure(state, upstreams, each)]
    reports, state.upstream = state.upstream, []
    for success in reports:
        if not success.job:
            state.upstream.append(success)
            continue
        join = _join_at(state, upstreams, success.due, success.request)
        succeeded = tuple(sorted({*join.succeeded, *upstreams.declared_as(success.job)}))
        join = replace(join, succeeded=succeeded, request=success.request or join.request)
        state.joins[join.due] = join
        if set(succeeded) >= set(upstreams.names):
            del state.joins[join.due]
            state.upstream.append(UpstreamSucceeded(join.due, success.finished, join.request))
    return skips + _drop_oldest(state, upstreams)


def _join_at(state: ScheduleState, upstreams: Upstreams, due: int, request: str | None) -> Join:
    if join := state.joins.get(due):
        return join
    return Join(due, is_shared=bool(upstreams.shared(due, due, is_requested=bool(request))))


def _add_failure(state: ScheduleState, upstreams: Upstreams, failure: UpstreamFailed) -> list[Skip]:
    last = failure.due if failure.last is None else failure.last
    shared = upstreams.shared(failure.due, last, is_requested=bool(failure.request))
    joins = [state.joins.get(due) or Join(due) for due in shared]
    spans = [list(span) for is_new, span in groupby(joins, lambda j: not j.is_recorded) if is_new]
    for join in joins[-MOST_JOINS:]:
        state.joins[join.due] = replace(join, is_shared=True, is_recorded=True)
    reason = f"its upstream {failure.job} {failure.outcome}"
    if len(shared) == _SEARCH_STEPS and spans:
        # The search has given up, and all that it saw were shared.
        return [Skip(spans[0][0].due, failure.windows, reason)]
    return [Skip(span[0].due, len(span), reason) for span in spans]


def _drop_oldest(state: ScheduleState, upstreams: Upstreams) -> list[Skip]:
    joins = [join for _, join in sorted(state.joins.items())]
    shared = [join for join in joins if join.is_shared]
    unshared = [join for join in joins if not join.is_shared]
    kept = shared[-MOST_JOINS:] + unshared[-_MOST_UNSHARED_JOINS:]
    state.joins = {join.due: join for join in kept}
    return [
        Skip(join.due, 1, f"its upstream {min(missing)} had not ended {MOST_JOINS:,} windows later")
        for join in shared[:-MOST_JOINS]
        if not (join.is_recorded or join.request)
        and (missing := {*upstreams.names} - {*join.succeeded})
    ]


def awaited_windows(state: ScheduleState, upstreams: Sequence[str]) -> list[tuple[str, int]]:
    """The upstream and the time of the latest windows of which the job has not heard."""
    joins = [join for join in state.joins.values() if join.is_shared and not join.is_recorded]
    return [
        (name, join.due)
        for join in joins[-_MOST_LOOKED_UP:]
        for name in upstreams
        if name not in join.succeeded
    ]


def skip_of_window(record: Run, due: int) -> UpstreamFailed | None:
    """A window's skip, from the upstream's latest record up to it, once it has been fired."""
    is_skipped = record.state == "skipped" and record.reason != DISABLED
    if is_skipped and (record.due == due or record.windows > 1):
        return replace(failure_of(record), due=due)
    return None


def failures_to_tell(
    downstream: Iterable[str], fired: Sequence[Run], passed_on: Iterable[UpstreamFailed], now: int
) -> list[Envelope]:
    """What a firing tells the downstream jobs: its skipped windows, and those it never got."""
    failures = {each.due: each for each in passed_on}
    for run in fired:
        if run.state == "skipped" and run.reason != DISABLED:
            following = min((each.due for each in fired if each.due > run.due), default=now + 1)
            last = following - 1 if run.windows > 1 else None
            failures[run.due] = replace(failure_of(run), windows=run.windows, last=last)
    text = encode_messages(failures.values())
    return [Envelope(job, text) for job in downstream if text]
