"""What becomes of the windows that a change, a pause or a retirement has passed over."""

from typing import NamedTuple

from onbeat.model.controls import Lull
from onbeat.model.definitions import Definition, Gap
from onbeat.policies import windows
from onbeat.policies.windows import Skip
from onbeat.triggers.schedule import PacedSchedule, Schedule


class Crossing(NamedTuple):
    skip: list[Skip]
    # The next window in the gap that is still to run.
    owed: int | None


def cross(
    gap: Gap, former: Schedule, current: Schedule | None, definition: Definition, cursor: int
) -> Crossing:
    owed = _owed(gap, former, current, definition, cursor) if current else None
    until = gap.until if owed is None else owed - 1
    return Crossing(windows.skip(former, cursor, until, gap.reason), owed)


def is_passed_over(lull: Lull, definition: Definition, ready: int) -> bool:
    """Whether a window that became ready then must not run after the lull."""
    return ready < lull.until and (definition.missed != "all" or ready >= lull.since)


def _owed(
    gap: Gap, former: Schedule, current: Schedule, definition: Definition, cursor: int
) -> int | None:
    """Only a window that both schedules have, so that a change makes up no new one."""
    paced = isinstance(former, PacedSchedule) or isinstance(current, PacedSchedule)
    if paced or gap.owed_until <= cursor:
        return None
    if definition.missed != "all":
        # Whoever paused a job that was late did not want that window either.
        due = None if gap.reason == windows.PAUSED else former.last_until(gap.owed_until)
        fresh = due and due > cursor and not windows.is_too_late(definition, due, gap.until)
        return due if due and fresh and current.next_after(due - 1) == due else None
    due = cursor if former.count(cursor, gap.owed_until) <= windows.MOST_BEHIND else None
    while due is not None and (due := former.next_after(due)) and due <= gap.owed_until:
        if current.next_after(due - 1) == due:
            return due
    return None
