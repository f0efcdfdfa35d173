"""What becomes of a running run: the record that replaces it."""

from enum import Enum

from msgspec.structs import replace

from onbeat.model.names import node_name
from onbeat.model.records import Run, RunState

MOST_DEATHS = 3


class Stop(Enum):
    """Why a handler was told to stop."""

    SHUTDOWN = "its node was shutting down"
    LEASE = "its node could not renew its lease"


def succeeded(run: Run, now: int) -> Run:
    return _final(run, "succeeded", now)


def skipped(run: Run, now: int, reason: str) -> Run:
    return _final(run, "skipped", now, reason)


def failed(run: Run, now: int, summary: str, traceback: str) -> Run:
    return _final(run, "failed", now, summary, traceback)


def interrupted(run: Run, now: int, cause: Stop, delay: int = 0) -> Run:
    """The node stopped it and says so itself, which does not count as a death."""
    if run.failover:
        return _pending(run, now + delay if delay else run.ready_at)
    return _final(run, "lost", now, f"interrupted: {cause.value}")


def unstarted(run: Run) -> Run:
    """It was claimed, but its handler was never called."""
    return replace(_pending(run, run.ready_at), attempt=run.attempt - 1)


def orphaned(run: Run, now: int) -> Run:
    """Its node ended without a word about it."""
    run = replace(run, deaths=run.deaths + 1)
    if not run.failover:
        return _final(run, "lost", now, f"node {node_name(run.node or '')} died during the run")
    if run.deaths >= MOST_DEATHS:
        return _final(run, "failed", now, f"{run.deaths} nodes died while running it")
    return _pending(run, run.ready_at)


def stop_decides(cause: Stop, noticed: bool) -> bool:
    """Whether a stopped handler's own result is to be disregarded.

    A lapse of the lease is only a doubt. A handler that never heard of it has done all its work,
    and the store accepts its result unless the node has been reaped.
    """
    return noticed or cause is not Stop.LEASE


def _pending(run: Run, ready_at: int) -> Run:
    return replace(run, state="pending", ready_at=ready_at, node=None, started=None)


def _final(
    run: Run, state: RunState, now: int, reason: str | None = None, error: str | None = None
) -> Run:
    finished = max(now, run.started or 0)
    return replace(run, state=state, finished=finished, reason=reason, error=error)
