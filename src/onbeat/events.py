"""The events that `@app.on(...)` and `@locks.on(...)` can listen for.

A listener is a plain function that takes the event. Listen for a base class, such as `RunEvent`, to
hear of all its kinds. Events are not stored, so a crash loses those not yet heard. A listener that
raises is logged, and changes nothing.

Except for `RunStarting` and the events of locks, listeners run in turn on a thread of their own, so
a slow one delays no job.

>>> from onbeat import Scheduler, events
>>> from onbeat.testing import Harness
>>> app = Scheduler("memory://")
>>> @app.task(name="greet")
... def greet() -> None: ...
>>> @app.on(events.RunFinished)
... def report(event: events.RunFinished) -> None:
...     print(event.job, event.state)
>>> with Harness(app, nodes=1) as cluster:
...     handle = greet.enqueue()
...     cluster.advance("1s")
greet succeeded
"""

from datetime import datetime, timedelta
from typing import Literal, TypeAlias

from msgspec import Struct

from onbeat._core.records import RunState

Change: TypeAlias = Literal[
    "declared",
    "redefined",
    "renamed",
    "retired",
    "deleted",
    "paused",
    "resumed",
    "overridden",
    "override cleared",
]


class Event(Struct, frozen=True, kw_only=True):
    """The base of all events. Listen for it to hear of everything. Events are immutable."""


class WindowEvent(Event, frozen=True, kw_only=True):
    """The base of the events about a window, which the node that recorded the window emits.

    `job` is the job's name, `run_id` the id of the record, and `due` the window's time in UTC.
    `key` is the key of a task's run, such as that of its run-time schedule, or else None.
    """

    job: str
    run_id: str
    due: datetime
    key: str | None


class WindowFired(WindowEvent, frozen=True, kw_only=True):
    """A window was due, and now has a pending run. A sharded window has an event for each run."""


class WindowMissed(WindowEvent, frozen=True, kw_only=True):
    """The job was behind, and its `missed` policy passed over some windows.

    `windows` is how many, from `due` on, and `reason` says why.
    """

    windows: int
    reason: str


class WindowSkipped(WindowEvent, frozen=True, kw_only=True):
    """Some windows did not run, for a reason other than lateness, such as an overlap or a pause.

    `windows` is how many, from `due` on, and `reason` says why.
    """

    windows: int
    reason: str


class RunEvent(Event, frozen=True, kw_only=True):
    """The base of the events about one attempt of a run.

    `job` is the name of the job or task, and `run_id` is the same for all attempts. `due` is the
    time, in UTC, that the run was scheduled for. `key` is the key of a task's run, or None. `shard`
    counts from 0, and `attempt` from 1. `node` is the name of the node that made the attempt.
    """

    job: str
    run_id: str
    due: datetime
    key: str | None
    shard: int
    attempt: int
    node: str


class RunStarting(RunEvent, frozen=True, kw_only=True):
    """An attempt is about to call its handler, and a listener may still `veto()` it.

    The listener is called where the handler is about to run, so the run waits for it.
    """

    _vetoes: list[str] = []

    def veto(self, reason: str = "no reason given") -> None:
        """Have the run recorded as `skipped` with this `reason`, and its handler not called."""
        self._vetoes.append(str(reason))


class RunStarted(RunEvent, frozen=True, kw_only=True):
    """An attempt has begun. The run's node emits this."""


class RunSlow(RunEvent, frozen=True, kw_only=True):
    """An attempt is still running after its job's `warn_after`, which `after` gives.

    The run's node emits this, and lets the attempt go on.
    """

    after: timedelta


class RunTimedOut(RunEvent, frozen=True, kw_only=True):
    """An attempt has reached its job's `timeout`, which `after` gives, and was told to stop.

    The run's node emits this. A handler on a thread goes on until it notices the request.
    """

    after: timedelta


class RunRetried(RunEvent, frozen=True, kw_only=True):
    """An attempt is over, and there will be another, no earlier than `retry_at`.

    `reason` says in a line how the attempt ended, and `error` is its traceback, where there is one.
    The node that wrote the outcome emits this.
    """

    reason: str | None
    error: str | None
    retry_at: datetime


class RunFinished(RunEvent, frozen=True, kw_only=True):
    """A run has reached its final `state`: succeeded, failed, cancelled, skipped or lost.

    `reason` says why in a line, and `error` is the traceback, where there is one. `duration` is
    that of the last attempt. The node that wrote the outcome emits this. Cancelling a pending run
    emits no event.
    """

    state: RunState
    reason: str | None
    error: str | None
    duration: timedelta


class NodeEvent(Event, frozen=True, kw_only=True):
    """The base of the events about a node.

    `node` is its name, and `node_id` is unique to each time that it joins.
    """

    node: str
    node_id: str


class NodeJoined(NodeEvent, frozen=True, kw_only=True):
    """A node has joined the cluster. That node itself emits this."""


class NodeDied(NodeEvent, frozen=True, kw_only=True):
    """A node's lease ran out, and it was declared dead. The node that did so emits this."""


class JobChanged(Event, frozen=True, kw_only=True):
    """A deploy or an operator has changed the job named `job`. Every node emits this.

    `change` is "declared", "redefined", "renamed", "retired", "deleted", "paused", "resumed",
    "overridden" or "override cleared".
    """

    job: str
    change: Change


class LockEvent(Event, frozen=True, kw_only=True):
    """The base of the events about a lock, which the process that asked for the lock emits.

    `name` is the lock's full name. `template` is what that was made from, such as
    "order-{order_id}", or None. Listeners are called in the thread where the event happens.
    """

    name: str
    template: str | None = None


class LockAcquired(LockEvent, frozen=True, kw_only=True):
    """A lock was taken. `at_most` is the length of its lease."""

    at_most: timedelta


class LockSkipped(LockEvent, frozen=True, kw_only=True):
    """A lock was not taken, because it is held elsewhere.

    `holder` says who has it, or is None where the store does not say.
    """

    holder: str | None


class LockReleased(LockEvent, frozen=True, kw_only=True):
    """A lock's holder has released it, `held_for` after taking it."""

    held_for: timedelta


class LockLost(LockEvent, frozen=True, kw_only=True):
    """A lease ended before its holder released it, so another process may now have the lock.

    `held_for` is the time since it was taken, and `reason` says what happened.
    """

    held_for: timedelta
    reason: str


__all__ = [
    "Event",
    "JobChanged",
    "LockAcquired",
    "LockEvent",
    "LockLost",
    "LockReleased",
    "LockSkipped",
    "NodeDied",
    "NodeEvent",
    "NodeJoined",
    "RunEvent",
    "RunFinished",
    "RunRetried",
    "RunSlow",
    "RunStarted",
    "RunStarting",
    "RunTimedOut",
    "WindowEvent",
    "WindowFired",
    "WindowMissed",
    "WindowSkipped",
]
