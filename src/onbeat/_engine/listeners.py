"""Tells the application's listeners what the engine has done.

The functions here build the public events from the records that were written. `EventDispatcher`
delivers them, and `CatalogWatcher` adds those for changes to jobs.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from threading import Lock
from typing import Any

from onbeat import events
from onbeat._core.definitions import StoredDefinition
from onbeat._core.records import Run, node_name
from onbeat._core.time import from_epoch
from onbeat._engine.service import IDLE, Service, log
from onbeat._engine.state import NodeState
from onbeat._policy.deploys import stored_definition_of
from onbeat._policy.misfire import MISSED
from onbeat._policy.run_meta import shard_of
from onbeat._shared.emitter import Emitter
from onbeat.stores.protocols import all_jobs

_MOST_WAITING = 100_000


class EventDispatcher(Service):
    """Calls the listeners, on a thread of its own, so that a slow one holds up no work."""

    name = "event-dispatcher"

    def __init__(self, node_state: NodeState, emitter: Emitter) -> None:
        super().__init__(node_state.clock, node_state.outages)
        self.emitter = emitter
        self._waiting: deque[events.Event] = deque()

    def publish(self, new_events: Iterable[events.Event]) -> None:
        """Queue events, from any thread. With no listener, they are not even iterated over."""
        if not self.emitter.is_used:
            return
        for event in new_events:
            if not self.emitter.has_listener_for(type(event)):
                continue
            if len(self._waiting) < _MOST_WAITING:
                self._waiting.append(event)
                self.wakeup.set()
            elif self._throttle.allows("full"):
                log.error("listeners are %d events behind, so events are dropped", _MOST_WAITING)

    def step(self) -> float:
        while self._waiting:
            self.emitter.emit(self._waiting.popleft())
            self.progress_at = self._clock.monotonic()
        return IDLE


class CatalogWatcher:
    """Publishes `JobChanged` for each change to a job, whichever process made it."""

    def __init__(self, node_state: NodeState, event_dispatcher: EventDispatcher) -> None:
        self._node_state = node_state
        self._event_dispatcher = event_dispatcher
        # The jobs as they were at the last check, and the catalog's revision then.
        self._jobs: dict[str, StoredDefinition] | None = None
        self._revision: int | None = None
        self._lock = Lock()

    def check(self) -> None:
        """Publish what has changed since the last check. The first only records how things are."""
        with self._lock:
            revision = self._node_state.revision
            unchanged = self._jobs is not None and revision == self._revision
            if unchanged or not self._event_dispatcher.emitter.has_listener_for(events.JobChanged):
                return
            jobs = {
                job.name: stored
                for job in all_jobs(self._node_state.store)
                if (stored := stored_definition_of(job))
            }
            if self._jobs is not None:
                self._event_dispatcher.publish(_events_for_catalog(self._jobs, jobs))
            self._jobs, self._revision = jobs, revision


def run_event_fields(run: Run) -> dict[str, Any]:
    """The fields that every `RunEvent` has."""
    return {
        **_window_event_fields(run),
        "attempt": run.attempt,
        "shard": shard_of(run),
        "node": node_name(run.node or ""),
    }


def event_for_window(run: Run) -> events.WindowEvent:
    """The event for a run that was just fired, or that stands for skipped windows."""
    if run.state == "pending":
        return events.WindowFired(**_window_event_fields(run))
    reason = run.reason or ""
    kind = events.WindowMissed if reason.startswith(MISSED) else events.WindowSkipped
    return kind(**_window_event_fields(run), windows=run.windows, reason=reason)


def events_for_outcome(run: Run, outcome: Run) -> Iterator[events.Event]:
    """The events for the end of an attempt. `run` is the record as it was claimed."""
    if outcome.state == "pending":
        # Otherwise its handler never began.
        if outcome.attempt == run.attempt:
            yield events.RunRetried(
                **run_event_fields(run),
                reason=outcome.reason,
                error=outcome.error,
                retry_at=from_epoch(outcome.ready_at),
            )
        return
    if outcome.state == "skipped":
        yield event_for_window(outcome)
    finished = outcome.finished or 0
    yield events.RunFinished(
        **run_event_fields(run),
        state=outcome.state,
        reason=outcome.reason,
        error=outcome.error,
        duration=timedelta(milliseconds=finished - (outcome.started or finished)),
    )


def _window_event_fields(run: Run) -> dict[str, Any]:
    return {"job": run.job, "run_id": run.id, "due": from_epoch(run.due), "key": run.key}


def _events_for_catalog(
    old: Mapping[str, StoredDefinition], new: Mapping[str, StoredDefinition]
) -> Iterator[events.JobChanged]:
    for name in sorted(old.keys() | new.keys()):
        for change in _changes(old.get(name), new.get(name)):
            yield events.JobChanged(job=name, change=change)


def _changes(old: StoredDefinition | None, new: StoredDefinition | None) -> Iterator[events.Change]:
    if not new:
        yield "deleted"
    elif new.alias_of:
        if old and not old.alias_of:
            yield "renamed"
    elif new.retired:
        if not old or not old.retired:
            yield "retired"
    elif not old or old.retired or old.alias_of:
        yield "declared"
    else:
        if old.definition != new.definition:
            yield "redefined"
        before, after = _overrides(old), _overrides(new)
        if before != after:
            yield "overridden" if any(after) else "override cleared"
        if bool(old.paused) != bool(new.paused):
            yield "paused" if new.paused else "resumed"


def _overrides(stored: StoredDefinition) -> tuple[object, ...]:
    controls = stored.controls
    return (
        controls.override,
        controls.placement_override,
        controls.disabled,
        controls.limits_override,
    )
