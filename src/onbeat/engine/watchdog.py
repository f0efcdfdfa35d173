"""Tells handlers to stop on time. It never calls the store, so nothing can hold it up."""

from onbeat.engine.executor import Executor
from onbeat.engine.presence import Presence
from onbeat.engine.service import IDLE, Service
from onbeat.policies.outcomes import Stop


class Watchdog(Service):
    def __init__(self, presence: Presence, executor: Executor) -> None:
        super().__init__(presence.clock, presence.outages)
        self._presence = presence
        self._executor = executor

    def step(self) -> float:
        # Read first: a run claimed under a newer lease must not be judged by an older one.
        executions = self._executor.active()
        lease, grace_ends = self._presence.trusted_lease(), self._presence.grace_ends
        now = self._clock.monotonic()
        for execution in executions:
            if not lease or execution.run.node != lease.node.id:
                execution.stop.send(Stop.LEASE)
            elif grace_ends is not None and now >= grace_ends:
                execution.stop.send(Stop.SHUTDOWN)
        delays = [lease.trusted_until - now if lease else IDLE]
        if grace_ends is not None and grace_ends > now:
            delays.append(grace_ends - now)
        return max(min(delays), 0)
