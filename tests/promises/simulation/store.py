"""The simulation's store, and the same with one safeguard taken away."""

from msgspec.structs import replace

from onbeat.stores.memory.data import Data
from onbeat.stores.memory.store import MemoryStore
from onbeat.stores.protocols import StoreOptions


class SimulatedStore(MemoryStore):
    """The memory store, with a table of the application's beside it, as in an SQL database."""

    def __init__(self, clock):
        super().__init__(Data(), StoreOptions(clock=clock))
        self.effects = []

    def commit(self, rows, run, effects):
        accepted = not self.settle([run], {run.id: effects})
        self.effects += rows if accepted else []
        return accepted

    def has_ready(self, wants):
        lanes = (self._data.lanes.get(want.lane) for want in wants)
        return any(lane and lane[0][0] <= self._now() for lane in lanes)

    def signals(self):
        return self._data.signals.total()


class WithoutTokenCheck(SimulatedStore):
    def _held(self, run):
        return self._data.running.get(run.id)


class WithoutCursorCheck(SimulatedStore):
    def fire(self, node, firings, blocked_reason):
        jobs = [self._data.jobs.get(each.job, each.key) for each in firings]
        firings = [
            replace(each, expected=job.cursor) if job else each
            for each, job in zip(firings, jobs, strict=True)
        ]
        return super().fire(node, firings, blocked_reason)


class WithoutDeadMark(SimulatedStore):
    """A claim does not look at the mark."""

    def _declared(self, node):
        return self._data.manifests.get(node.manifest, {})
