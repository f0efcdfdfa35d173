"""How many runs of quick tasks to prefetch.

Those are claimed before they have a slot, so that no slot waits for the store.
"""

from onbeat._core.partitions import FIRST_PARTITIONED
from onbeat._core.records import Run

# How much work to prefetch, at the speed that the queue's handlers have lately shown.
_PREFETCH_SECONDS = 0.03
_MOST_PREFETCHED = 1000
# How many runs may be prefetched for each one that has lately ended.
_GROWTH = 8
# Seconds after which a prefetched run that still has no slot is released.
PREFETCH_TIMEOUT = 0.1


def can_prefetch(run: Run) -> bool:
    """Whether runs like this one may be prefetched.

    A keyed run may not, because a caller can no longer replace or cancel it once it is claimed.
    Nor may one of a partition, which would go before those of others whose turn comes meanwhile.
    """
    is_plain = run.key is None and run.queue < FIRST_PARTITIONED
    return is_plain and run.failover and run.payload is not None


class PrefetchEstimator:
    """Keeps a moving average of how long each queue's runs take, and sizes its prefetch by that."""

    def __init__(self) -> None:
        # For each queue: how many runs have lately ended, and for how long they had their slots.
        self._queues: dict[str, list[float]] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def record_duration(self, queue: str, seconds: float) -> None:
        """Count a run that had its slot for `seconds`."""
        recent = self._queues.get(queue) or self._queues.setdefault(queue, [0, 0])
        recent[0] += 1
        recent[1] += seconds

    def age(self, passed_over: set[str]) -> None:
        """Halve the weight of all that was counted so far. Call it with each claim.

        Queues that wait for their turn keep theirs, or it would be gone when the turn comes.
        """
        for queue in self._queues.keys() - passed_over:
            recent = self._queues[queue]
            if recent[0] > 1:
                recent[0] /= 2
                recent[1] /= 2
            else:
                del self._queues[queue]

    def forget(self, queue: str) -> None:
        """Stop prefetching from this queue, until more of its runs are counted."""
        self._queues.pop(queue, None)

    def prefetch_limit(self, queue: str, slots: int, most: int, queues: int) -> int:
        """How many runs to prefetch from one of so many `queues`, up to `most` from them all.

        It grows in steps, since a few quick runs say little about the next hundreds.
        """
        runs, seconds = self._queues.get(queue, (0, 0))
        in_time = _PREFETCH_SECONDS * slots * runs / seconds if seconds else most
        in_all = int(min(in_time, most, _MOST_PREFETCHED))
        return min(in_all // queues, int(_GROWTH * runs))
