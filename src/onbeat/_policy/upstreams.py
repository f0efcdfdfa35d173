"""Jobs that run after others: which windows several upstreams share, and when all have succeeded.

Each upstream tells the job how each of its windows ended. The job's planner keeps a `Join` for a
window until all of them have succeeded, and records the window as skipped when one first fails.

Only the store knows which windows overlap, so a planner tells of skipped windows after it has
fired. If that is lost, the job finds the skip in the history, provided that another upstream has
reported on that window.

In a backfill, one upstream can be 100,000 windows ahead of another, or of the job itself. So all
but a few of the windows that wait are kept in packs, and taken out when their turn comes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from onbeat._core.operations import Envelope, batched
from onbeat._core.records import Run
from onbeat._policy.effective_definition import is_empty
from onbeat._policy.misfire import Skip
from onbeat._policy.packs import windows_of, with_windows
from onbeat._policy.schedule_state import (
    Join,
    ScheduleState,
    UpstreamFailed,
    UpstreamSucceeded,
    encode_messages,
    failure_of,
)
from onbeat._policy.window_runs import DISABLED
from onbeat.triggers.base import LATEST
from onbeat.triggers.schedule import PacedSchedule, Schedule

# So many joins, and so many requested windows that are ready, have a line each. More are packed.
MOST_LOOSE = 100
_PACK_SIZE = 10_000
# A join stays open while a failed upstream may be retried. Beyond this, the stalest packs go.
_MOST_PACKED_BYTES = 256 * 1024
_CROWDED_OUT = "too many windows were waiting for its upstreams"
# The joins of windows that not all upstreams have are kept only in case a schedule has changed.
_MOST_UNSHARED_JOINS = 20
# For so many of the latest, the upstreams' history is searched for a skip that was never told.
_MOST_LOOKED_UP = 5
# How many of the schedules' times a search for shared windows looks at.
_SEARCH_STEPS = 10_000
# In 2020. A fixed time, so that an application which starts today also starts next year.
_SEARCH_FROM = 1_577_836_800_000


class UpstreamJob(NamedTuple):
    """As much of a job as decides which windows it passes on."""

    # Its name, and then its old ones.
    names: tuple[str, ...]
    schedule: Schedule | None
    after: tuple[str, ...]


class Upstreams:
    """A job's upstreams, with all the jobs from which they get windows."""

    def __init__(self, names: Sequence[str], find: Callable[[str], UpstreamJob | None]) -> None:
        self.names = names
        self._find = find
        self._found: dict[str, UpstreamJob | None] = {}
        sources = [self._sources_of(name) for name in names]
        # The jobs from which all of them get windows.
        self._common = [job for name, job in sources[0].items() if all(name in s for s in sources)]
        # One of those has no fixed times, so any window may be shared.
        self._share_any_time = any(not (_fixed_schedule(job) or job.after) for job in self._common)
        self._steps_left = 0

    @property
    def are_all_known(self) -> bool:
        return None not in self._found.values()

    @property
    def has_given_up(self) -> bool:
        """Whether the last search ended before it had looked at all the time that it was to."""
        return self._steps_left < 0

    def _sources_of(self, name: str) -> dict[str, UpstreamJob]:
        sources, unvisited = {}, [name]
        while unvisited:
            if (name := unvisited.pop()) not in self._found:
                self._found[name] = self._find(name)
            if (job := self._found[name]) and job.names[0] not in sources:
                sources[job.names[0]] = job
                unvisited += job.after
        return sources

    def declared_as(self, job: str) -> set[str]:
        """The names under which `after` has this job, which may have been renamed since."""
        return {
            name
            for name in self.names
            if job == name or job in getattr(self._found[name], "names", ())
        }

    def can_share(self) -> bool:
        """Whether there can be a window that all of them have."""
        return self._share_any_time or any(self._search(_SEARCH_FROM, LATEST))

    def shared(self, first: int, last: int, *, is_requested: bool) -> list[int]:
        """Those windows of one upstream, from `first` to `last`, that all the others have too."""
        self._steps_left = 0
        if self._share_any_time or (self._common and is_requested and first == last):
            return [first]
        return list(self._search(first - 1, last))

    def _search(self, time: int, until: int) -> Iterator[int]:
        self._steps_left = _SEARCH_STEPS
        while due := self._next_shared(self.names, time, until, ()):
            yield (time := due)

    def _next_shared(
        self, names: Sequence[str], time: int, until: int, path: tuple[str, ...]
    ) -> int | None:
        """Each job leaps to where the furthest has got, until all stand on the same time."""
        while names:
            self._steps_left -= 1
            if self.has_given_up:
                break
            times = {self._next_window(name, time, until, path) or until + 1 for name in names}
            if max(times) > until:
                break
            if len(times) == 1:
                return max(times)
            time = max(times) - 1
        return None

    def _next_window(self, name: str, time: int, until: int, path: tuple[str, ...]) -> int | None:
        # Two applications can close a cycle that neither sees.
        if name in path or not (job := self._found.get(name)):
            return None
        own = schedule.next_after(time) if (schedule := _fixed_schedule(job)) else None
        return self._next_shared(job.after, time, min(own or until, until), (*path, name)) or own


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
    for repeat in state.repeats:
        first, names = repeat.after + 1, upstreams.declared_as(repeat.job)
        for join in state.joins.values():
            if first <= join.due <= repeat.until:
                state.joins[join.due] = _without(join, names)
        for kind, windows in _take_packed(state, range(first, repeat.until + 1)):
            _add_packed(state, _without(kind, names), windows)
    skips = [skip for each in state.failures for skip in _add_failure(state, upstreams, each)]
    reports, state.upstream = state.upstream, []
    _unpack(state, [each.due for each in reports if each.job])
    for success in reports:
        if not success.job:
            state.upstream.append(success)
            continue
        due, request = success.due, success.request
        is_shared = due in state.joins or upstreams.shared(due, due, is_requested=bool(request))
        join = state.joins.pop(due, Join(due, is_shared=bool(is_shared)))
        succeeded = {*join.succeeded, *upstreams.declared_as(success.job)}
        join = replace(join, succeeded=tuple(sorted(succeeded)), request=request or join.request)
        if succeeded >= set(upstreams.names):
            state.upstream.append(UpstreamSucceeded(due, success.finished, join.request))
        else:
            state.joins[due] = join
    _pack_stalest(state)
    return skips + _drop_stalest(state)


def _without(join: Join, names: set[str]) -> Join:
    return replace(join, succeeded=tuple(each for each in join.succeeded if each not in names))


def _add_failure(state: ScheduleState, upstreams: Upstreams, failure: UpstreamFailed) -> list[Skip]:
    last = failure.due if failure.last is None else failure.last
    shared = upstreams.shared(failure.due, last, is_requested=bool(failure.request))
    _unpack(state, shared)
    joins = [state.joins.pop(due, Join(due)) for due in shared]
    for join in joins:
        failed = _without(join, upstreams.declared_as(failure.job))
        state.joins[join.due] = replace(failed, is_shared=True, is_recorded=True)
    spans = [list(span) for is_new, span in groupby(joins, lambda j: not j.is_recorded) if is_new]
    reason = f"its upstream {failure.job} {failure.outcome}"
    if upstreams.has_given_up and len(spans) == 1:
        return [Skip(spans[0][0].due, failure.windows, reason, last, failure.request)]
    return [Skip(span[0].due, len(span), reason, span[-1].due, failure.request) for span in spans]


def _unpack(state: ScheduleState, windows: Sequence[int]) -> None:
    """Give those of these windows that are in packs a join of their own again."""
    if windows:
        span = range(min(windows), max(windows) + 1)
        for kind, found in _take_packed(state, span, set(windows)):
            state.joins.update((due, replace(kind, due=due)) for due in found)


def _take_packed(
    state: ScheduleState, span: range, only: set[int] | None = None
) -> list[tuple[Join, list[int]]]:
    """Take the windows of a span, or `only` some, out of the packs. Each comes with its kind."""
    taken, wanted = [], only or span
    packs, state.packs = state.packs, []
    for pack in packs:
        overlaps = pack.due < span.stop and span.start <= (pack.last or pack.due)
        windows = windows_of(pack) if overlaps else []
        if not (found := [due for due in windows if due in wanted]):
            state.packs.append(pack)
            continue
        taken.append((_kind_of(pack), found))
        if left := [due for due in windows if due not in wanted]:
            state.packs.append(_pack_of(pack, left))
    return taken


def _add_packed(state: ScheduleState, kind: Join, windows: list[int]) -> None:
    """Add windows to the latest pack of their kind, and to new ones when that is full."""
    if latest := next((each for each in reversed(state.packs) if _kind_of(each) == kind), None):
        state.packs.remove(latest)
        windows = windows_of(latest) + windows
    state.packs += [_pack_of(kind, sorted(some)) for some in batched(windows, _PACK_SIZE)]


def _kind_of(join: Join) -> Join:
    """What the joins of one pack have in common."""
    return replace(join, due=0, later="", last=None)


def _pack_of(kind: Join, windows: list[int]) -> Join:
    return replace(with_windows(kind, windows), last=windows[-1])


def _pack_stalest(state: ScheduleState) -> None:
    shared = [join for join in state.joins.values() if join.is_shared]
    unshared = [join for join in state.joins.values() if not join.is_shared]
    # Half of them go at once, so that most steps leave the packs alone.
    count = len(shared) - MOST_LOOSE // 2 if len(shared) > MOST_LOOSE else 0
    state.joins = {join.due: join for join in shared[count:] + unshared[-_MOST_UNSHARED_JOINS:]}
    kinds = defaultdict(list)
    for join in shared[:count]:
        kinds[_kind_of(join)].append(join.due)
    for kind, windows in kinds.items():
        _add_packed(state, kind, windows)


def _drop_stalest(state: ScheduleState) -> list[Skip]:
    skips = []
    while len(encode_messages(state.packs).encode()) > _MOST_PACKED_BYTES:
        if not (pack := state.packs.pop(0)).is_recorded:
            count = len(windows_of(pack))
            skips.append(Skip(pack.due, count, _CROWDED_OUT, pack.last, pack.request))
    return skips


def is_worth_a_step(heard: int, state: ScheduleState) -> bool:
    """Whether the state has become much shorter than it was with `heard` reports of upstreams."""
    return heard - len(state.upstream) >= MOST_LOOSE


def pack_ready(state: ScheduleState) -> None:
    """Pack the requested windows that wait only for the job itself, if they are many."""
    if sum(bool(each.request) for each in state.upstream) <= MOST_LOOSE:
        return
    requests = defaultdict(list)
    for success in state.upstream:
        requests[success.request].append(success)
    state.upstream = requests.pop(None, [])
    for request, successes in requests.items():
        kind = UpstreamSucceeded(0, max(each.finished for each in successes), request)
        windows = [due for each in successes for due in windows_of(each)]
        state.upstream += [with_windows(kind, some) for some in batched(windows, _PACK_SIZE)]


def take_ready(state: ScheduleState) -> UpstreamSucceeded:
    """Take the first of the windows that wait only for the job itself."""
    success = state.upstream.pop(0)
    if later := windows_of(success)[1:]:
        state.upstream.insert(0, with_windows(success, later))
    return replace(success, later="")


def awaited_windows(state: ScheduleState, upstreams: Sequence[str]) -> list[tuple[str, int]]:
    """The upstream and the time of the latest windows of which the job has not heard."""
    joins = [join for join in state.joins.values() if join.is_shared and not join.is_recorded]
    return [
        (name, join.due)
        for join in joins[-_MOST_LOOKED_UP:]
        for name in upstreams
        if name not in join.succeeded
    ]


def skip_of_window(record: Run, due: int, cursor: int) -> UpstreamFailed | None:
    """A window's skip, from the upstream's latest record up to it, and from that job's cursor."""
    # The store ends a cancelled run that would return to pending, and appends no message for it.
    if record.state == "cancelled" and record.due == due:
        return failure_of(record)
    is_skipped = record.state == "skipped" and record.reason != DISABLED
    if is_skipped and (record.due == due or (record.windows > 1 and due <= cursor)):
        return replace(failure_of(record), due=due)
    return None


def skips_to_tell(fired: Sequence[Run], skips: Iterable[Skip], cursor: int) -> list[UpstreamFailed]:
    """What a firing tells the downstream jobs of the windows that it has skipped."""
    ends = {skip.first: skip.last for skip in skips}
    failures = {}
    for run in fired:
        if run.state == "skipped" and run.reason != DISABLED:
            following = min((each.due for each in fired if each.due > run.due), default=cursor + 1)
            last = (ends.get(run.due) or following - 1) if run.windows > 1 else None
            failures[run.due] = replace(failure_of(run), windows=run.windows, last=last)
    return list(failures.values())


def to_each(jobs: Iterable[str], failures: Iterable[UpstreamFailed]) -> list[Envelope]:
    text = encode_messages(failures)
    return [Envelope(job, text) for job in jobs if text]
