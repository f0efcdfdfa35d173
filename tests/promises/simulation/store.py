"""The simulation's store."""

from onbeat.stores.memory.data import Data
from onbeat.stores.memory.store import MemoryStore
from onbeat.stores.protocols import StoreOptions


class SimulatedStore(MemoryStore):
    """The memory store, with a table of the application's beside it, as in an SQL database."""

    def __init__(self, clock):
        super().__init__(Data(), StoreOptions(clock=clock))
        self.effects = []
        self.claims, self.holds, self.steps = [], [], []

    def claim(self, node, requests, survey=True):
        claimed = super().claim(node, requests, survey)
        self.claims += claimed.runs
        return claimed

    def complete(self, runs, effects=None):
        refused = super().complete(runs, effects)
        for run_id, each in (effects or {}).items():
            if each and run_id not in refused:
                self.holds += [(len(self.claims), hold) for hold in each.holds]
        return refused

    def write_kv_for(self, run, entries):
        if is_written := self._write_step(run, entries):
            holder = self._data.running.get(run.id)
            self.steps += [(each.key, run.token, holder and holder.token) for each in entries]
        return is_written

    def _write_step(self, run, entries):
        return super().write_kv_for(run, entries)

    def commit(self, rows, run, effects):
        accepted = not self.complete([run], {run.id: effects})
        self.effects += rows if accepted else []
        return accepted

    def is_alive(self, node):
        return self._is_alive(node.id)

    def has_ready(self, requests):
        data = self._data
        queues = (data.queues.get(each.queue) or data.turns.get(each.queue) for each in requests)
        return any(queue and queue[0][0] <= self._now() for queue in queues)

    def signals(self):
        return self._data.signals.total()
