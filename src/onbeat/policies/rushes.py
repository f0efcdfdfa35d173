"""The moments around a window, in which a node's other work keeps out of its way."""

from typing import NamedTuple

# In milliseconds, as are all times here.
_BEFORE, _AFTER = 60, 30
# On a node that always has windows, other work would else be held back for ever.
_LONGEST_DEFERRAL = 200
_FEWEST_TASKS, _MOST_TASKS = 32, 1000
# What a node can be expected to finish in each, and write back.
_TASKS_A_MILLI = 2


class Rush(NamedTuple):
    """Times are the store's."""

    # When the last windows were fired, or will have been at the latest.
    fired_by: int = 0
    next_due: int | None = None
    # When the rush for those began, or for earlier ones if there has been no gap.
    since: int = 0

    def is_on(self, now: int) -> bool:
        is_ahead = self.next_due is not None and now > self.next_due - _BEFORE
        return is_ahead or now < self.fired_by + _AFTER

    def is_overlong(self, now: int) -> bool:
        return now - self._began(now) >= _LONGEST_DEFERRAL

    def most_tasks(self, now: int) -> int:
        """For one claim. A window waits for the dispatcher's round, so rounds shrink before it."""
        if self.is_on(now):
            return _FEWEST_TASKS
        if self.next_due is None:
            return _MOST_TASKS
        return min(_FEWEST_TASKS + (self.next_due - _BEFORE - now) * _TASKS_A_MILLI, _MOST_TASKS)

    def after_look(self, now: int, firing_for: int, next_due: int | None) -> "Rush":
        """`firing_for` is how long the planner holds the jobs that it has found, if any."""
        if firing_for or (self.next_due is not None and self.next_due <= now):
            return Rush(now + firing_for, next_due, self._began(now))
        return Rush(min(self.fired_by, now), next_due, self.since)

    def _began(self, now: int) -> int:
        begins = now if self.next_due is None else min(self.next_due - _BEFORE, now)
        return self.since if begins < self.fired_by + _AFTER else begins
