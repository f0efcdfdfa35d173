"""Which of a schedule's due windows run, and which are recorded as skipped.

`due_windows` applies the `missed` policy to a job that is behind. `pass_over` deals with the
windows that fell in a pause or a retirement, or before a change of schedule.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from onbeat._core.definitions import Definition, PausePeriod, SkippedRange
from onbeat._core.time import format_millis, from_epoch
from onbeat.triggers.schedule import PacedSchedule, Schedule

# The reasons that skipped records give.
OVERLAP = "overlap: the previous run had not finished"
MISSED = "missed"
SUPERSEDED = f"{MISSED}: a later window was already due"
PAUSED = "the job was paused"
RETIRED = "the job was retired"
CHANGED = "the schedule changed"
# How far `missed="all"` may fall behind, in windows.
MOST_BEHIND = 1000


class Skip(NamedTuple):
    """Consecutive windows to record as skipped: the first one's time, how many, and why."""

    first: int
    windows: int
    reason: str
    # The last one's time, if they are not the windows of the job's own schedule.
    last: int | None = None
    # Set if they were asked for, so that the record is not taken for the regular window's.
    request: str | None = None


class DueWindows(NamedTuple):
    """What becomes of the windows that are due."""

    run: list[int]
    skip: list[Skip]
    # The job's cursor after those, and the schedule's next window after that.
    cursor: int
    following: int | None


class PassedOver(NamedTuple):
    """What becomes of the windows in a skipped range."""

    skip: list[Skip]
    # The next window in the range that is still to run. `skip` ends before it.
    owed: int | None
    # The job's cursor after `skip`.
    cursor: int


def due_windows(
    schedule: Schedule,
    definition: Definition,
    cursor: int,
    now: int,
    most: int,
    start_of: Callable[[int], int],
) -> DueWindows:
    """Account for the windows after `cursor` that may start, or for as many as give `most` runs.

    `start_of` says when a window may start, which is before the next one is due.
    """
    first, until = schedule.next_after(cursor), now
    if first is None or start_of(first) > now:
        return DueWindows([], [], cursor, first)
    if definition.jitter:
        until = started_until(schedule, start_of, now)
    if definition.missed == "all":
        return _catch_up(schedule, cursor, until, most)
    newest, following = first, schedule.next_after(first)
    if following is not None and following <= until:
        newest = schedule.last_until(until) or following
        following = schedule.next_after(newest)
    if is_too_late(definition, start_of(newest), now):
        return DueWindows(
            [], skip(schedule, cursor, newest, too_late(definition)), newest, following
        )
    skips = skip(schedule, cursor, newest - 1, SUPERSEDED) if newest != first else []
    return DueWindows([newest], skips, newest, following)


def started_until(schedule: Schedule, start_of: Callable[[int], int], instant: int) -> int:
    """`instant`, or just before a window that was due by then and still waited for its jitter."""
    latest = schedule.last_until(instant)
    return latest - 1 if latest is not None and start_of(latest) > instant else instant


def is_too_late(definition: Definition, ready: int, now: int) -> bool:
    """Whether a window that could have started at `ready` is past its job's grace."""
    return definition.missed == "skip" and now - ready > definition.grace


def too_late(definition: Definition) -> str:
    """The reason to record for a window that is past its job's grace."""
    return f"{MISSED}: it could not start within its grace of {format_millis(definition.grace)}"


def skip(schedule: Schedule, after: int, until: int, reason: str) -> list[Skip]:
    """One record for all the windows in (after, until], or none if there is no such window."""
    first, last = schedule.next_after(after), schedule.last_until(until)
    if first is None or last is None or first > until:
        return []
    count = schedule.count(after, until)
    if count > 1:
        reason += f" ({count:,} windows, the last at {from_epoch(last, schedule.zone).isoformat()})"
    return [Skip(first, count, reason)]


def pass_over(
    skipped: SkippedRange,
    former: Schedule,
    current: Schedule | None,
    definition: Definition,
    cursor: int,
    start_of: Callable[[int], int],
) -> PassedOver:
    """Account for a skipped range from `cursor` on. `former` is the range's own schedule."""
    until, owed = skipped.until, None
    if current and definition.jitter and not isinstance(current, PacedSchedule):
        # A window whose start was still to come is left to the schedule, if both have it.
        started = started_until(current, start_of, until)
        if started >= cursor and _has_window(former, started + 1):
            until = started
            skipped = replace(skipped, owed_until=min(skipped.owed_until, until))
    if current and (owed := _first_owed(skipped, former, current, definition, cursor, start_of)):
        until = owed - 1
    return PassedOver(skip(former, cursor, until, skipped.reason), owed, until)


def is_passed_over(last_pause: PausePeriod, definition: Definition, ready: int) -> bool:
    """Whether a window that could have started at `ready` is dropped because of this pause."""
    return ready < last_pause.until and (definition.missed != "all" or ready >= last_pause.since)


def _catch_up(schedule: Schedule, cursor: int, now: int, most: int) -> DueWindows:
    """For `missed="all"`: the oldest due windows, after skipping any beyond `MOST_BEHIND`."""
    skips = []
    if schedule.count(cursor, now) > MOST_BEHIND:
        kept_after = cursor + bisect_left(
            range(cursor, now), True, key=lambda after: schedule.count(after, now) <= MOST_BEHIND
        )
        reason = f"{MISSED}: more than {MOST_BEHIND:,} windows behind"
        skips = skip(schedule, cursor, kept_after, reason)
        cursor = kept_after
    run: list[int] = []
    while (due := schedule.next_after(cursor)) is not None and due <= now and len(run) < most:
        run.append(due)
        cursor = due
    return DueWindows(run, skips, cursor, due)


def _first_owed(
    skipped: SkippedRange,
    former: Schedule,
    current: Schedule,
    definition: Definition,
    cursor: int,
    start_of: Callable[[int], int],
) -> int | None:
    """The first window that was overdue when the range began, and that `missed` still runs.

    It must be a window of both schedules, so that a change makes up no new one.
    """
    is_paced = isinstance(former, PacedSchedule) or isinstance(current, PacedSchedule)
    if is_paced or skipped.owed_until <= cursor:
        return None
    if definition.missed == "all":
        if former.count(cursor, skipped.owed_until) > MOST_BEHIND:
            return None
        due = former.next_after(cursor)
        while due and due <= skipped.owed_until:
            if _has_window(current, due):
                return due
            due = former.next_after(due)
        return None
    # Whoever paused a job that was late did not want that window either.
    if skipped.reason == PAUSED:
        return None
    latest = former.last_until(skipped.owed_until)
    if not latest or latest <= cursor or is_too_late(definition, start_of(latest), skipped.until):
        return None
    return latest if _has_window(current, latest) else None


def _has_window(schedule: Schedule, due: int) -> bool:
    return schedule.next_after(due - 1) == due
