"""The simulation's store with one thing wrong, to show that the checker can fail."""

from msgspec.structs import replace

from tests.promises.simulation.store import SimulatedStore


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


class CommitsRefusedEffects(SimulatedStore):
    def commit(self, rows, run, effects):
        self.effects += rows
        return super().commit([], run, effects)


class ForgetsEnqueues(SimulatedStore):
    def enqueue(self, submissions, wake, connection=None):
        return [each.run.id for each in submissions]


class IgnoresDelays(SimulatedStore):
    def _claimable(self, want, declared, now):
        return super()._claimable(want, declared, now + 5000)


class NeverReaps(SimulatedStore):
    def end_node(self, node_id, state, seen):
        return state != "dead" and super().end_node(node_id, state, seen)


class AltersArguments(SimulatedStore):
    def enqueue(self, submissions, wake, connection=None):
        altered = [
            replace(each, run=replace(each.run, payload=each.run.payload.replace(":", ":-")))
            for each in submissions
        ]
        return super().enqueue(altered, wake)
