"""Ends the pending runs that have expired, for which no node may have a slot.

A pending run's `finished` is the time at which it expires, which spares the stores a column. A node
that claims an expired run first skips it.
"""

import math

from onbeat._engine.completer import Completion, OnCompleted
from onbeat._engine.service import log
from onbeat._engine.state import NodeLease, NodeState
from onbeat._policy import transitions
from onbeat._policy.schedule_state import effects_of

# Each may have large arguments.
_BATCH = 100
# In seconds. Under a steady stream of runs that expire, some are always about to.
_SHORTEST_PAUSE = 0.25


class Expirer:
    """Records expired runs as skipped. A node that claims one first does so itself."""

    def __init__(self, node_state: NodeState, on_completed: OnCompleted) -> None:
        self._node_state = node_state
        self._on_completed = on_completed
        self._look_at = -math.inf

    def sweep(self, lease: NodeLease, is_routine: bool) -> float:
        """End a batch of runs, and return the seconds until the next is due.

        A `routine` look finds those whose `expires` only their producer knew of.
        """
        node_state, clock = self._node_state, self._node_state.clock
        # A backup leaves the chores that go by the clock to other nodes.
        if node_state.turn:
            return math.inf
        if is_routine or clock.monotonic() >= self._look_at:
            self._look_at = self._end_expired(lease) + clock.monotonic()
        return max(self._look_at - clock.monotonic(), 0)

    def _end_expired(self, lease: NodeLease) -> float:
        store = self._node_state.store
        found = store.expired(_BATCH)
        if found.runs:
            outcomes = [transitions.expired(run, found.now) for run in found.runs]
            effects = {each.id: its for each in outcomes if (its := effects_of(each))}
            ended = set(store.expire(outcomes, effects))
            pairs = zip(found.runs, outcomes, strict=True)
            self._on_completed([Completion(run, end) for run, end in pairs if run.id in ended])
            # Another node may have ended them first.
            if ended:
                log.info("%d runs have expired, such as %s", len(ended), min(ended))
                if len(found.runs) == _BATCH:
                    return 0
        # A run that is enqueued from now on expires no sooner than its task says.
        millis = lease.local_jobs.shortest_expiry
        if found.earliest is not None:
            millis = min(millis, found.earliest + 1 - found.now)
        return max(millis / 1000, _SHORTEST_PAUSE)
