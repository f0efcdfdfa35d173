"""Choosing a job's failed and lost runs for a bulk action: all of them, or those that were shown.

The runs that were shown may be too many to name. So their *version* holds the time at which they
were counted, and the count. A run that ended later is not among them.
"""

import math
import re
from collections.abc import Iterator, Sequence

from onbeat._core.errors import ConfigError, Outdated, short_repr
from onbeat._core.records import Run, RunState
from onbeat._core.validation import checked_name
from onbeat.admin.access import COUNT_CAP, AdminContext
from onbeat.admin.records import FailedRunsRecord
from onbeat.admin.runs import count_runs, find_names

# Lost runs last: one that is retried and then fails is not taken a second time.
FAILED_STATES: tuple[RunState, ...] = ("failed", "lost")

_VERSION = re.compile(r"([0-9]{1,16})-([0-9]{1,9})")


def count_failed(context: AdminContext, job: str) -> FailedRunsRecord:
    """Count the runs, and give them a version."""
    names = find_names(context, job)
    # The time first, so that no run which ends after the count seems to be in it.
    now = context.now()
    count, capped = count_runs(context, names, FAILED_STATES)
    return FailedRunsRecord(count=count, capped=capped, version=f"{now}-{count}")


def failed_batches(context: AdminContext, job: str, version: str | None) -> Iterator[list[Run]]:
    """Read a job's failed and lost runs, a batch at a time. A `version` says which."""
    if version is None:
        if not context.store.runs(checked_name(job, "job"), None, None, 1):
            context.get_job(job)  # Raises if there is no such job.
        return _ended_by(context, [job], math.inf)
    if not (parts := _VERSION.fullmatch(str(version))):
        raise ConfigError(
            f"version={short_repr(version)} is not that of a job's failed runs; count them again"
        )
    names, counted_at, count = find_names(context, job), int(parts[1]), int(parts[2])
    # A node may write a failure some time after it happened, as when the store was away.
    if count < COUNT_CAP and sum(map(len, _ended_by(context, names, counted_at))) > count:
        raise Outdated(
            f"{job!r} has more failed runs than the {count:,} that were shown, "
            "so nothing was done; look at them again"
        )
    return _ended_by(context, names, counted_at)


def _ended_by(context: AdminContext, names: Sequence[str], instant: float) -> Iterator[list[Run]]:
    for state in FAILED_STATES:
        for name in names:
            for batch in context.run_batches(name, state, math.inf):
                if ended := [run for run in batch if (run.finished or 0) <= instant]:
                    yield ended
