"""From what the engine has written to the events that listeners hear."""

from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

from onbeat.model import events
from onbeat.model.definitions import Plan
from onbeat.model.instants import from_epoch
from onbeat.model.names import node_name
from onbeat.model.records import Run
from onbeat.policies.memos import shard_of
from onbeat.policies.windows import MISSED


def about(run: Run) -> dict[str, Any]:
    """The fields of every `RunEvent`."""
    return {
        **_window(run),
        "attempt": run.attempt,
        "shard": shard_of(run),
        "node": node_name(run.node or ""),
    }


def of_window(run: Run) -> events.WindowEvent:
    if run.state == "pending":
        return events.WindowFired(**_window(run))
    reason = run.reason or ""
    kind = events.WindowMissed if reason.startswith(MISSED) else events.WindowSkipped
    return kind(**_window(run), windows=run.windows, reason=reason)


def of_outcome(run: Run, outcome: Run) -> Iterator[events.Event]:
    """`run` is the record of the attempt that ended so."""
    if outcome.state == "pending":
        # Else its handler never began.
        if outcome.attempt == run.attempt:
            yield events.RunRetried(
                **about(run),
                reason=outcome.reason,
                error=outcome.error,
                retry_at=from_epoch(outcome.ready_at),
            )
        return
    if outcome.state == "skipped":
        yield of_window(outcome)
    yield events.RunFinished(
        **about(run),
        state=outcome.state,
        reason=outcome.reason,
        error=outcome.error,
        duration=timedelta(milliseconds=(outcome.finished or 0) - (outcome.started or 0)),
    )


def of_catalog(old: Mapping[str, Plan], new: Mapping[str, Plan]) -> Iterator[events.JobChanged]:
    for name in sorted(old.keys() | new.keys()):
        for change in _changes(old.get(name), new.get(name)):
            yield events.JobChanged(job=name, change=change)


def _changes(old: Plan | None, new: Plan | None) -> Iterator[events.Change]:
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


def _overrides(plan: Plan) -> tuple[object, ...]:
    return plan.choices.override, plan.choices.relocation, plan.choices.disabled


def _window(run: Run) -> dict[str, Any]:
    return {"job": run.job, "run_id": run.id, "due": from_epoch(run.due), "key": run.key}
