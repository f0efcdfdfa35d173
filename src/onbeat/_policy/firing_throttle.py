"""The firing throttle, which keeps claims small around a window, so that it starts on time.

Pruning waits too. A node makes way only for the jobs and schedules that it can run.
"""

from typing import NamedTuple

# The throttle is on from this long before a window until this long after. In milliseconds.
_THROTTLE_BEFORE, _THROTTLE_AFTER = 60, 30
# On a node that always has windows, other work would else be held back for ever.
_LONGEST_DEFERRAL = 200
_FEWEST_TASKS, _MOST_TASKS = 64, 1000
# How many tasks a node can be expected to finish, and write back, in a millisecond.
_TASKS_A_MILLI = 8


class FiringThrottle(NamedTuple):
    """The time around a window in which a node's other work makes way. Times are the store's."""

    # When the last windows were fired, or will have been at the latest.
    fired_by: int = 0
    # When the next window is due.
    next_due: int | None = None
    # When the throttle came on for those, or for earlier ones if it has been on ever since.
    since: int = 0

    def is_on(self, now: int) -> bool:
        """Whether a window is about to be fired, or has just been."""
        is_near = self.next_due is not None and now > self.next_due - _THROTTLE_BEFORE
        return is_near or now < self.fired_by + _THROTTLE_AFTER

    def is_on_too_long(self, now: int) -> bool:
        """Whether the throttle has been on for so long that deferred work must go ahead."""
        return now - self._began(now) >= _LONGEST_DEFERRAL

    def most_tasks(self, now: int) -> int:
        """The most runs that one claim may take from a task's queue.

        A window waits for the dispatcher's round, so rounds shrink before it.
        """
        if self.is_on(now):
            return _FEWEST_TASKS
        if self.next_due is None:
            return _MOST_TASKS
        time_left = self.next_due - _THROTTLE_BEFORE - now
        return min(_FEWEST_TASKS + time_left * _TASKS_A_MILLI, _MOST_TASKS)

    def after_planning(self, now: int, firing_for: int, next_due: int | None) -> "FiringThrottle":
        """The throttle after the planner has looked for due jobs.

        `firing_for` is how long the planner holds the jobs that it has found, if any.
        """
        if firing_for or (self.next_due is not None and self.next_due <= now):
            return FiringThrottle(now + firing_for, next_due, self._began(now))
        return FiringThrottle(min(self.fired_by, now), next_due, self.since)

    def _began(self, now: int) -> int:
        begins = now if self.next_due is None else min(self.next_due - _THROTTLE_BEFORE, now)
        return self.since if begins < self.fired_by + _THROTTLE_AFTER else begins
