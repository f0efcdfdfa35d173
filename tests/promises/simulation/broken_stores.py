"""The simulation's store with one thing wrong, to show that the checker can fail."""

from msgspec.structs import replace

from onbeat._core.partitions import partition_queue
from onbeat._core.records import KvEntry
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
    def enqueue(self, inserts, wake, connection=None):
        return [each.run.id for each in inserts]


class DropsReplacements(SimulatedStore):
    """The later of two tasks with one key gives way."""

    def enqueue(self, inserts, wake, connection=None):
        keys = {run.key for run in self.runs(None, "pending", None, 100)} - {None}
        ids = super().enqueue(inserts, wake)
        for each, run_id in zip(inserts, ids, strict=True):
            if each.run.key in keys:
                self.cancel(run_id, "replaced", None)
        return ids


class NeverRetries(SimulatedStore):
    def complete(self, runs, *rest):
        ended = {"state": "failed", "finished": self._now(), "dead_letter": True}
        runs = [replace(r, **ended) if r.state == "pending" and r.failures else r for r in runs]
        return super().complete(runs, *rest)


class RepeatsSuccesses(SimulatedStore):
    def complete(self, runs, *rest):
        again = {"state": "pending", "finished": None, "node": None}
        runs = [
            replace(r, **again) if (r.state, r.attempt, r.failover) == ("succeeded", 1, True) else r
            for r in runs
        ]
        return super().complete(runs, *rest)


class LosesInterruptedRuns(SimulatedStore):
    """Without `failover`, whatever retries they have."""

    def complete(self, runs, *rest):
        def lost(run):
            ended = {"state": "lost", "finished": self._now(), "failures": run.failures - 1}
            return replace(run, node=self._held(run).node, **ended)

        def is_interrupted(run):
            cut_off = (run.reason or "").startswith(("interrupted", "node "))
            return cut_off and run.state == "pending" and not run.failover and self._held(run)

        return super().complete([lost(r) if is_interrupted(r) else r for r in runs], *rest)


class LosesSuccesses(SimulatedStore):
    def complete(self, runs, *rest):
        lost = {"state": "lost", "reason": "interrupted"}
        runs = [replace(r, **lost) if r.state == "succeeded" else r for r in runs]
        return super().complete(runs, *rest)


class BlamesBystanders(SimulatedStore):
    """Every run fails at its second death."""

    def complete(self, runs, *rest):
        def failed(run):
            ended = {"state": "failed", "finished": self._now(), "reason": "2 nodes died"}
            return replace(run, node=self._held(run).node, **ended)

        def is_blamed(run):
            held = self._held(run)
            return held and run.state == "pending" and run.deaths > held.deaths > 0

        return super().complete([failed(r) if is_blamed(r) else r for r in runs], *rest)


class SkipsWindows(SimulatedStore):
    def fire(self, node, firings, blocked_reason):
        skip = {"state": "skipped", "finished": self._now(), "reason": blocked_reason}
        firings = [replace(f, runs=[replace(run, **skip) for run in f.runs]) for f in firings]
        return super().fire(node, firings, blocked_reason)


class IgnoresDelays(SimulatedStore):
    def _take(self, request, declared, now):
        return super()._take(request, declared, now + 5000)


class NeverReaps(SimulatedStore):
    def end_node(self, node_id, state, seen):
        return state != "dead" and super().end_node(node_id, state, seen)


class AltersArguments(SimulatedStore):
    def enqueue(self, inserts, wake, connection=None):
        altered = [
            replace(each, run=replace(each.run, payload=each.run.payload.replace(":", ":-")))
            for each in inserts
        ]
        return super().enqueue(altered, wake)


class _ChangesRequests(SimulatedStore):
    def claim(self, node, requests, survey=True):
        return super().claim(node, list(map(self.changed, requests)), survey)


class IgnoresRates(_ChangesRequests):
    def changed(self, request):
        return replace(request, rate=None)


class IgnoresPartitionRates(_ChangesRequests):
    def changed(self, request):
        rules = request.partitions
        return replace(request, partitions=rules and replace(rules, rate=None))


class IgnoresPartitionConcurrency(_ChangesRequests):
    def changed(self, request):
        rules = request.partitions
        return replace(request, partitions=rules and replace(rules, concurrency=None))


class _ChangesEffects(SimulatedStore):
    def _write_effects(self, effects):
        super()._write_effects(effects and replace(effects, **{self.dropped: ()}))


class DropsHolds(_ChangesEffects):
    dropped = "holds"


class DropsFailureCalls(_ChangesEffects):
    dropped = "runs"


class LetsPartitionsKeepTheirTurn(SimulatedStore):
    def claim(self, node, requests, survey=True):
        turns = dict(self._data.buckets["turns"])
        claimed = super().claim(node, requests, survey)
        for key, text in list(self._data.buckets["turns"].items()):
            if key in turns and int(text.split()[0]) <= claimed.now:
                self.write_kv([KvEntry("turns", key, turns[key])])
        return claimed


class SendsRetriesToTheBack(SimulatedStore):
    def complete(self, runs, *rest):
        def last(run):
            queue = partition_queue(run.queue)
            is_ordered = queue and queue.position
            return replace(run, queue=queue._replace(position="9" * 16).name) if is_ordered else run

        return super().complete(list(map(last, runs)), *rest)


class _ChangesInserts(SimulatedStore):
    def enqueue(self, inserts, wake, connection=None):
        return super().enqueue(list(map(self.changed, inserts)), wake)


class IgnoresExpiry(_ChangesInserts):
    def changed(self, insert):
        return replace(insert, expires=None)


class ReplacesDebouncedRuns(_ChangesInserts):
    def changed(self, insert):
        return replace(insert, max_delay=None)


class KeepsTheFirstArguments(_ChangesInserts):
    def changed(self, insert):
        return replace(insert, keep=insert.max_delay is not None)


class IgnoresTheLongestWait(_ChangesInserts):
    def changed(self, insert):
        return replace(insert, max_delay=insert.max_delay and 10**6)


class IgnoresUniqueKeys(_ChangesInserts):
    def changed(self, insert):
        return replace(insert, unique_for=None)


class ListsNothingAsExpired(SimulatedStore):
    def expired(self, limit):
        return replace(super().expired(limit), runs=[])


class DelaysWindows(SimulatedStore):
    def fire(self, node, firings, blocked_reason):
        def delayed(firing):
            return replace(
                firing, runs=[replace(r, ready_at=r.ready_at + 2000) for r in firing.runs]
            )

        return super().fire(node, list(map(delayed, firings)), blocked_reason)


class EnqueuesThenTwice(SimulatedStore):
    def enqueue_if(self, guard, entries, inserts, connection=None):
        if guard.text and inserts:
            second = replace(inserts[0].run, id=inserts[0].run.id[:-1] + "x")
            inserts = [*inserts, replace(inserts[0], run=second)]
        return super().enqueue_if(guard, entries, inserts)


class OverlooksRunningMembers(SimulatedStore):
    def live_ids(self, first, end, limit):
        return [each for each in super().live_ids(first, end, 99) if each not in self._data.running]


class OverwritesResults(SimulatedStore):
    def _append(self, entries):
        self.write_kv(entries)


class _ChangesMessages(SimulatedStore):
    def append_messages(self, messages):
        super().append_messages([replace(each, line=self.changed(each.line)) for each in messages])


class DropsUpstreamFailures(_ChangesMessages):
    def changed(self, line):
        return "" if '"failure"' in line else line


class TakesOneUpstreamForAll(_ChangesMessages):
    def changed(self, line):
        return line.replace('"job":"orders",', "") if '"upstream"' in line else line


class StoresStaleSteps(SimulatedStore):
    def _write_step(self, run, entries):
        self.write_kv(entries)
        return True


class ForgetsSteps(SimulatedStore):
    def _write_step(self, run, entries):
        return super()._write_step(run, [])
