"""The moments around a window, in which a node's other work keeps out of its way."""

from typing import NamedTuple

# In milliseconds, as are all times here.
_BEFORE, _AFTER = 60, 30
_FEWEST_TASKS, _MOST_TASKS = 32, 1000
# What a node can be expected to finish in each, and write back.
_TASKS_A_MILLI = 2
# Chores wait no longer, or a node that always has windows would never do them.
_LONGEST_DEFERRAL = 200
_LOOK_AGAIN = 20


class Rush(NamedTuple):
    """Times are the store's."""

    # When the last windows were fired, or will have been at the latest.
    fired_by: int = 0
    next_due: int | None = None

    def is_on(self, now: int) -> bool:
        is_ahead = self.next_due is not None and now > self.next_due - _BEFORE
        return is_ahead or now < self.fired_by + _AFTER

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
            return Rush(now + firing_for, next_due)
        return Rush(min(self.fired_by, now), next_due)


class Deference:
    """Tells a chore when to let a rush pass first."""

    def __init__(self) -> None:
        self._since: int | None = None

    def seconds_to_wait(self, rush: Rush, now: int) -> float:
        if not rush.is_on(now):
            self._since = None
        elif self._since is None:
            self._since = now
        waiting = self._since is not None and 0 <= now - self._since < _LONGEST_DEFERRAL
        return _LOOK_AGAIN / 1000 if waiting else 0
