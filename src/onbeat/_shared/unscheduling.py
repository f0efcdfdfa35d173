"""Ends the runs of a task's key whose dynamic schedule has been deleted.

`names` are the task's name and its aliases.
"""

from collections.abc import Iterable

from onbeat._core.errors import StoreError
from onbeat._core.operations import CancelResult
from onbeat._policy.keys import spare_key
from onbeat._policy.run_meta import read_meta
from onbeat.stores.protocols import UNSCHEDULED, Store, running_of

_MOST_TRIES = 20


def has_unfinished_window(store: Store, names: Iterable[str], key: str) -> bool:
    """Whether a window of the key's schedule is still pending or running.

    A schedule is deleted as its last window fires, so that window's run outlives it.
    """
    for job in names:
        ids = [store.pending_id(job, each) for each in (key, spare_key(key))]
        runs = [*map(store.run, filter(None, ids)), *running_of(store, job)]
        if any(run and not run.cancel_reason and read_meta(run.meta).key == key for run in runs):
            return True
    return False


def end_runs(store: Store, names: Iterable[str], key: str) -> None:
    """Cancel the key's pending runs. A running one finishes its attempt, and gets no other."""
    for job in names:
        # The key twice, because a window moves between the two as it is claimed and retried.
        for each in (key, spare_key(key), key):
            _end_runs_under(store, job, each)


def _end_runs_under(store: Store, job: str, key: str) -> None:
    for _ in range(_MOST_TRIES):
        found = store.cancel_by_key(job, key)
        if found is CancelResult.NOT_FOUND:
            return
        if found is CancelResult.STARTED and _make_last_attempt(store, job, key):
            return
    # Under REPEATABLE READ, the caller's snapshot shows the run as running for ever.
    raise StoreError(
        f"a run of {job!r} with this key has changed since the transaction began; "
        "roll back, and unschedule again"
    )


def _make_last_attempt(store: Store, job: str, key: str) -> bool:
    """Mark the key's running run so that it is not retried. False if there is none any more."""
    for run in running_of(store, job):
        if run.key == key:
            # An operator's cancel stands, as it also tells the handler to stop.
            if not run.cancel_reason:
                store.cancel(run.id, UNSCHEDULED)
            return True
    return False
