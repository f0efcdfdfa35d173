"""From a job's runs to the fate of each of its windows."""

from collections import defaultdict
from collections.abc import Iterable
from typing import get_args

from onbeat.admin.insights import Fate, WindowRecord
from onbeat.admin.records import RunRecord

# Seconds after its time from which a window's start counts as late.
LATE = 5.0

_RANK = {fate: rank for rank, fate in enumerate(get_args(Fate))}
_ORDER = {"before": -1, None: 0, "after": 1}


def window_records(
    runs: Iterable[RunRecord], of_task: bool, is_downstream: bool
) -> list[WindowRecord]:
    """In the order of the runs."""
    windows: defaultdict[object, list[RunRecord]] = defaultdict(list)
    for run in runs:
        windows[run.id if of_task else (run.due, run.request)].append(run)
    return [_window(parts, is_downstream) for parts in windows.values()]


def _window(runs: list[RunRecord], is_downstream: bool) -> WindowRecord:
    runs.sort(key=lambda run: (_ORDER.get(run.hook, 0), run.shard))
    worst = min(runs, key=lambda run: _RANK[run.state])
    starts = [run.attempts[0].started if run.attempts else run.started for run in runs]
    began = min(filter(None, starts), default=None)
    ends = [run.finished for run in runs]
    ended = max(filter(None, ends)) if all(ends) else None
    # A downstream window has its upstream's `due`, and a retry overwrites `ready`.
    fired = min((run.ready for run in runs if not run.attempts), default=None)
    since = fired if is_downstream else worst.due
    lateness = max((began - since).total_seconds(), 0) if began and since else None
    # A backfill is late on purpose.
    is_late = worst.state == "succeeded" and not worst.request and (lateness or 0) > LATE
    return WindowRecord(
        due=worst.due,
        fate="late" if is_late else worst.state,
        reason=worst.reason,
        windows=max(run.windows for run in runs),
        lateness=lateness,
        duration=(ended - began).total_seconds() if began and ended else None,
        nodes=sorted({run.node for run in runs if run.node}),
        runs=runs,
    )
