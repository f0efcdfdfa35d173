"""Holds the tasks that were claimed before they had a slot, so that one claim serves many.

Prefetched runs could take each slot as it comes free. So a node prefetches only if all its
first-ranked ready queues allow it, and a waiting run leaves the slots to a queue that outranks it.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence
from itertools import groupby, islice
from operator import attrgetter

from msgspec import Struct

from onbeat._core.records import Run
from onbeat._engine.state import LocalJobs
from onbeat._policy.dispatch import TopQueues, rank_of
from onbeat._policy.prefetch import PREFETCH_TIMEOUT, PrefetchEstimator
from onbeat._policy.queues import parse_queue_name

# How many of the queues that wait for their turn must allow prefetching too.
_LOOK_AHEAD = 64


class PrefetchedRun(Struct, frozen=True, gc=False):
    """A claimed run that waits for a slot."""

    # Its queue's.
    rank: int
    # When it is released if it still has no slot, on the monotonic clock.
    release_at: float
    run: Run
    # The node's jobs as they were at the claim.
    local_jobs: LocalJobs


class PrefetchBuffer:
    """The prefetched runs of one pool. The executor's lock guards it."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self.estimator = PrefetchEstimator()
        # In order of rank, and then of arrival.
        self._waiting: deque[PrefetchedRun] = deque()
        # Runs of a later rank leave the slots that come free to those that are still in the store.
        self._last_rank_to_start = math.inf

    def __bool__(self) -> bool:
        """Whether the pool has prefetched runs, or has lately ended runs that could be."""
        return bool(self._waiting or self.estimator)

    def has_runs(self) -> bool:
        """Whether any run waits here."""
        return bool(self._waiting)

    def runs(self) -> list[Run]:
        """The runs that wait here."""
        return [each.run for each in self._waiting]

    def add(self, runs: Sequence[Run], local_jobs: LocalJobs, now: float) -> None:
        """Have claimed runs wait for a slot."""
        release_at = now + PREFETCH_TIMEOUT
        for name, of_queue in groupby(runs, attrgetter("queue")):
            rank = rank_of(queue) if (queue := parse_queue_name(name)) else 0
            is_in_order = not self._waiting or self._waiting[-1].rank <= rank
            # A keyed run stays: back in its queue, a later call of its key would supersede it.
            self._waiting += [
                PrefetchedRun(rank, release_at if run.key is None else math.inf, run, local_jobs)
                for run in of_queue
            ]
            if not is_in_order:
                self._waiting = deque(sorted(self._waiting, key=attrgetter("rank")))

    def swap_for_earlier(self, run: Run, local_jobs: LocalJobs, now: float) -> PrefetchedRun | None:
        """Keep a queue's order when a run of it was claimed for a free slot.

        If an earlier run of that queue waits here, return that one, and have `run` wait instead.
        """
        if not run.failover:
            return None
        for place, earlier in enumerate(self._waiting):
            if earlier.run.queue == run.queue:
                del self._waiting[place]
                self.add([run], local_jobs, now)
                return earlier
        return None

    def about_to_start(self, busy: int) -> int:
        """How many runs `take` would return."""
        first = islice(self._waiting, max(self._workers - busy, 0))
        return len([each for each in first if each.rank <= self._last_rank_to_start])

    def take(self, busy: int, most_busy: float) -> list[PrefetchedRun]:
        """Remove and return the runs that may start beside `busy` others, up to `most_busy`."""
        waiting, taken = self._waiting, []
        # Up to `workers`, which leaves the slot that the pool keeps for windows.
        most_busy = most_busy if most_busy < self._workers else self._workers
        while busy < most_busy and waiting and waiting[0].rank <= self._last_rank_to_start:
            taken.append(waiting.popleft())
            busy += 1
        return taken

    def yield_to(self, top: TopQueues | None) -> None:
        """From now on, start no run that these queues outrank."""
        self._last_rank_to_start = top.rank if top else math.inf

    def room(self, top: TopQueues | None, most: int) -> dict[str, int]:
        """How many more runs may be prefetched from each of the top queues.

        None of them gets room unless all can, or it would starve the others.
        """
        if not top or not top.may_wait:
            return {}

        def limit_of(queue: str) -> int:
            return self.estimator.prefetch_limit(queue, self._workers, most, len(top.queues))

        limits = {queue: limit_of(queue) for queue in top.queues}
        of_later = (
            may_wait and limit_of(queue) for queue, may_wait in islice(top.later, _LOOK_AHEAD)
        )
        if not (all(limits.values()) and all(of_later)):
            return {}
        waiting = Counter([each.run.queue for each in self._waiting if each.rank <= top.rank])
        # What is left from the last turn's queues counts too, or each turn would add as much again.
        share = math.ceil((sum(limits.values()) - waiting.total()) / len(limits))
        return {
            queue: max(min(limit - waiting[queue], share), 0) for queue, limit in limits.items()
        }

    def next_release(self) -> float:
        """When the first of the runs will have waited too long."""
        return min(map(attrgetter("release_at"), self._waiting), default=math.inf)

    def take_overdue(self, by: float) -> list[Run]:
        """Remove and return the runs to release, if any has waited too long `by` then.

        The estimate has then proved wrong, so all go but the keyed ones. At infinity, those go too.
        """
        if self.next_release() > by:
            return []

        def leaves(run: Run) -> bool:
            return run.key is None or by == math.inf

        runs = list(filter(leaves, self.runs()))
        self._waiting = deque(each for each in self._waiting if not leaves(each.run))
        for run in runs:
            self.estimator.forget(run.queue)
        return runs
