"""Real nodes on a real store, under a fake clock that leaps from each piece of work to the next.

The harness can leap only on its own memory store, and a plain `Simulation` takes every poll, which
for an hour on SQLite is minutes of real time.
"""

import math
from collections.abc import Iterable
from random import Random

from onbeat.admin import Admin
from onbeat.engine.service import Service
from onbeat.scheduler import Scheduler
from onbeat.stores import open_store
from onbeat.stores.protocols import StoreOptions, all_jobs
from onbeat.testing.simulation.driver import Simulation
from onbeat.testing.simulation.node import SteppedNode

_DEADLINE = 30
# Milliseconds by which nodes notice work, as real ones are never on the dot.
_USUAL_LATENESS = 25


class FastForward(Simulation):
    def __init__(self, url: str, namespace: str, epoch: int) -> None:
        super().__init__(epoch)
        self._store = open_store(url, StoreOptions(namespace, _DEADLINE, self.now))
        self._random = Random(epoch)
        self._quiet: list[_QuietNode] = []
        self._fire_at = self._claim_at = math.inf
        self._is_stale = True
        self.admin = Admin(url, namespace=namespace)
        self.admin._choice.opened = self._store

    def now(self) -> int:
        return self.epoch + self.timeline.elapsed

    def start(self, app: Scheduler) -> None:
        app._choice.opened = self._store
        seed = f"{app._settings.node_name} {self.now()}"
        node = _QuietNode(self, self._store, app, app._settings, seed=seed, wake_ups=False)
        app._queue.clock = node.clock
        # Nothing turns this service, which would pass for a stall.
        node.engine.wake_ups.vital = False
        # So that its planner does not send it looking for what other nodes may have fired.
        node.engine.presence.listening = True
        self._quiet.append(node)
        self.nodes.append(node)
        self.run_for(0)

    def stop_nodes(self) -> None:
        for node in self.active_nodes():
            node.begin_stop()
        while self.active_nodes():
            self.run_for(100)

    def close(self) -> None:
        super().close()
        self._store.close()

    def _move_on(self, limit: float) -> None:
        # Most moves only take a handler through its sleep, and change nothing in the store.
        if self._is_stale or any(node.has_worked for node in self._quiet):
            self._look_ahead()
        super()._move_on(min(limit, self._fire_at, self._claim_at))
        engines = [node.engine for node in self.active_nodes()]
        at_work = [each for each in engines if not each.presence.on_standby]
        now = self.timeline.elapsed
        if now == self._fire_at and at_work:
            self._random.choice(at_work).planner.alarm.set()
        if now == self._claim_at:
            # The first in line takes most of the work.
            self._random.shuffle(self.nodes)
            for engine in at_work:
                engine.dispatcher.look()
        self._is_stale = now in (self._fire_at, self._claim_at)

    def _look_ahead(self) -> None:
        self._fire_at = self._noticed(job.wake_at for job in all_jobs(self._store))
        self._claim_at = self._noticed(lane.first for lane in self._store.depths(1))
        for node in self._quiet:
            node.has_worked = False

    def _noticed(self, instants: Iterable[int | None]) -> float:
        """When the first of them is, on the timeline."""
        first = min((each for each in instants if each is not None), default=math.inf)
        lateness = 1 + round(self._random.expovariate(1 / _USUAL_LATENESS))
        return max(first, self.now()) + lateness - self.epoch


class _QuietNode(SteppedNode):
    """It polls no more often than it renews its lease."""

    has_worked = False

    def turn_service(self, service: Service) -> None:
        engine, now = self.engine, self._timeline.elapsed
        self.has_worked |= service is engine.planner or service is engine.dispatcher
        super().turn_service(service)
        if self._turn_at[service] > now and not engine.presence.grace_ends:
            beat = now + engine.presence.settings.beat * 1000
            self._turn_at[service] = max(self._turn_at[service], beat)
