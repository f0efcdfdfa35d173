"""Which of a job's due windows run, and which are recorded as passed over."""

from typing import NamedTuple

from onbeat.model.definitions import Gap, Overlap
from onbeat.model.instants import from_epoch
from onbeat.triggers.schedule import Schedule, schedule_from_data

OVERLAP_REASON = "overlap: the previous run had not finished"
_MOST_LIVE: dict[Overlap, int | None] = {"skip": 1, "allow": None}


class Skip(NamedTuple):
    first: int
    windows: int
    reason: str


class Windows(NamedTuple):
    run: list[int]
    skip: list[Skip]
    cursor: int
    following: int | None


def due_windows(schedule: Schedule | None, gap: Gap | None, cursor: int, now: int) -> Windows:
    """Account for every window in (cursor, now]. The newest runs, however late it is."""
    skips = []
    if gap and cursor < gap.until:
        if gap.schedule:
            skips += _skip(schedule_from_data(gap.schedule), cursor, gap.until, gap.reason)
        cursor = gap.until
    first = schedule.next_after(cursor) if schedule else None
    if not schedule or first is None or first > now:
        return Windows([], skips, cursor, first)
    newest, following = first, schedule.next_after(first)
    if following is not None and following <= now:
        newest = schedule.last_until(now) or following
        following = schedule.next_after(newest)
        skips += _skip(schedule, cursor, newest - 1, "missed: a later window was already due")
    return Windows([newest], skips, newest, following)


def most_live(overlap: Overlap) -> int | None:
    """How many unfinished runs of a shard make its next window a skip."""
    return _MOST_LIVE[overlap]


def _skip(schedule: Schedule, after: int, until: int, reason: str) -> list[Skip]:
    first, last = schedule.next_after(after), schedule.last_until(until)
    if first is None or last is None or first > until:
        return []
    count = schedule.count(after, until)
    if count > 1:
        reason += f" ({count:,} windows, the last at {from_epoch(last, schedule.zone).isoformat()})"
    return [Skip(first, count, reason)]
