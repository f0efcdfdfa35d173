"""How many of a partitioned task's ready runs could start at once, if there were workers enough.

Only the first runs of each partition are read, and of very many partitions only the first.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple


class PartitionBacklog(NamedTuple):
    """What was read of one partition."""

    # How many of the runs that were read are ready.
    ready: int
    # How many more runs its pause, hold, limits and order allow. It may be infinite.
    room: float
    # Whether it has runs that were not read.
    has_more: bool


def startable_in_partitions(ready: int, seen: Sequence[PartitionBacklog], saw_all: bool) -> int:
    """`ready` counts the ready runs of all partitions, and `saw_all` says that `seen` has each.

    The answer is exact if every run was read.
    """
    seen_ready = sum(each.ready for each in seen)
    startable = int(sum(min(each.ready, each.room) for each in seen))
    unseen = max(ready - seen_ready, 0)
    spare = [max(each.room - each.ready, 0) for each in seen if each.has_more]
    if not unseen or (saw_all and not spare):
        return startable
    if saw_all:
        # The unseen runs are in the long partitions, and at worst in the one with the least room.
        return startable + int(min(unseen, *spare))
    if spare:
        # With too little known for a ratio, one run keeps a worker there to find out.
        return startable + max(int(min(unseen, *spare)), 1)
    share = startable / seen_ready if seen_ready else 1
    return startable + max(math.ceil(unseen * share), 1)
