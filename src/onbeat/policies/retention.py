"""How much history each job keeps."""

_SMALLEST_SHARE = 100
_TRIMS_PER_SHARE = 4


def share(history_limit: int, jobs: int) -> int:
    """The most records that one job keeps in one state, so that no job crowds out another's."""
    return max(history_limit // max(jobs, 1), min(history_limit, _SMALLEST_SHARE))


def trim_chance(kept: int) -> float:
    """The chance that writing a record leads to a trim of its group.

    Chance needs no counter that nodes would have to share or that a restart would lose, and it
    spreads the work evenly. A group is over its share by a quarter, on average.
    """
    return _TRIMS_PER_SHARE / kept
