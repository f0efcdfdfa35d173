"""Which finished runs go when the history is over its limit.

A count costs in proportion to the history's size, so each finished run leads to one with a chance
that falls with that size. The cost for each run is thus flat. The count also weighs each job's
runs, and `history_bytes` applies the same rule to the weights.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from onbeat._core.operations import FinishedRun, HistoryGroup
from onbeat._core.records import RunState
from onbeat._core.time import MINUTE

# How many runs of each job and state are still to go.
Excess: TypeAlias = Counter[tuple[str, RunState]]

# A caller has this long to fetch a result, however full the history is.
KEPT_AT_LEAST = 5 * MINUTE

_COUNTS_PER_HISTORY = 4
_COUNTED_PER_SECOND = 10_000
_SHORTEST_PAUSE = 30.0
# Reading this many bytes costs as much as counting a run.
BYTES_PER_COUNTED_RUN = 1000

# Shares of a server's memory. Past the first, the history is cut until the second is in use.
_SHORT_OF_MEMORY, _TARGET_USE = 0.75, 0.6
# The history keeps this share until a write is refused, or a shared server would leave no result to
# fetch.
_SPARED = 0.1


def excess(groups: Sequence[HistoryGroup], limit: int, *, slack: bool = True) -> Excess:
    """How many runs of each job and state must go for the history to be within `limit` runs.

    The largest jobs lose runs, each from its largest states, so that none crowds out another. With
    `slack`, nothing goes until the history is a tenth over, so that a pass is worth its cost.
    """
    found: Excess = Counter()
    if sum(each.size for each in groups) <= limit + (limit // 10 if slack else 0):
        return found
    by_job = defaultdict(list)
    for each in groups:
        by_job[each.job].append(each)
    share = _fair_cap([sum(each.size for each in own) for own in by_job.values()], limit)
    for own in by_job.values():
        # The latest stays in any case, to show how the job last fared.
        kept = max(_fair_cap([each.size for each in own], share), 1)
        found.update({(each.job, each.state): each.size - kept for each in own if each.size > kept})
    return found


def excess_in_bytes(groups: Sequence[HistoryGroup], limit: int, *, slack: bool = True) -> Excess:
    """Like `excess`, for a limit in bytes.

    A group's runs are taken to be alike in size, and the next count corrects that.
    """
    weighed = [HistoryGroup(each.job, each.state, size=each.bytes) for each in groups]
    extra_bytes = excess(weighed, limit, slack=slack)
    found: Excess = Counter()
    for group in groups:
        if extra := extra_bytes[group.job, group.state]:
            # Rounded up, but the latest run stays.
            runs = min((extra * group.size + group.bytes - 1) // group.bytes, group.size - 1)
            if runs > 0:
                found[group.job, group.state] = runs
    return found


def is_short_of_memory(used: int, most: int) -> bool:
    """Whether a server's history must be cut. `most` is its limit in bytes, or 0 for none."""
    return 0 < most * _SHORT_OF_MEMORY < used


def room_for_history(groups: Sequence[HistoryGroup], used: int, most: int, *, refused: bool) -> int:
    """The bytes that the history may keep on a server that is short of memory.

    `most` is 0 if the server does not tell. `refused` is whether it has turned a write away.
    """
    history = sum(each.bytes for each in groups)
    if not most:
        return history // 2
    if (rest := used - history) >= most:
        # Not even all of it would let a write in.
        return history
    return int(max(most * _TARGET_USE - rest, 0 if refused else most * _SPARED))


def pick(oldest: Iterable[FinishedRun], left: Excess) -> list[str]:
    """The ids of those of the `oldest` runs that go. Each is subtracted from `left`."""
    ids = []
    for run in oldest:
        if (group := (run.job, run.state)) in left:
            ids.append(run.id)
            left[group] -= 1
            if not left[group]:
                del left[group]
    return ids


def count_chance(size: int, limit: int) -> float:
    """The chance that writing a record leads to a count of the history.

    A count costs in proportion to the size, so the cost for each run is flat. Chance needs no
    counter that nodes would have to share or that a restart would lose.
    """
    return _COUNTS_PER_HISTORY / max(size, limit)


def pause_between_counts(size: int, nodes: int) -> float:
    """The seconds between a node's counts of the history by the clock.

    These counts find what producers write, and runs that have become old enough.
    """
    return max(size * nodes / _COUNTED_PER_SECOND, _SHORTEST_PAUSE)


def _fair_cap(sizes: list[int], limit: int) -> int:
    """The most that each may keep, if together they are to keep no more than `limit`."""
    for smaller, size in enumerate(sorted(sizes)):
        if size > (even := limit // (len(sizes) - smaller)):
            return even
        limit -= size
    return max(sizes)
