"""Whether something happened, outside the product, that excuses a repeat or a run given up."""

import json
import math

from onbeat._core.records import node_name
from onbeat._policy import misfire, transitions, window_runs
from onbeat._policy.crashes import DEATHS_TO_FAIL
from onbeat._policy.run_meta import read_meta
from tests.promises.workload import EXPIRES


class Causes:
    def __init__(self, evidence):
        self._evidence, self._shape_of = evidence, evidence.workload.shape_of
        # How long a fault's effects can outlast it, in seconds.
        self._margin = evidence.workload.node_timeout + evidence.allowances.recovery
        # For each node that has ended, the last sighting of it alive and the first one after that.
        self._ends, self._dead, alive = {}, set(), {}
        for sighting in evidence.sightings:
            for node_id, state in sighting.states.items():
                if state == "alive":
                    alive[node_id] = sighting.at
                else:
                    self._ends.setdefault(node_id, (alive.get(node_id, 0), sighting.at))
                if state == "dead":
                    self._dead.add(node_id)

    def explain(self, run, attempts):
        """For a run that has ended without success."""
        if run.payload is not None and run.dead_letter != (run.state in ("failed", "lost")):
            return False
        if run.state == "cancelled":
            return run.id in self._evidence.cancels or self._was_displaced(run)
        if run.reason.startswith(transitions.EXPIRED):
            has_stepped = any(each.kind.startswith("step") for each in self._evidence.faults)
            is_late = has_stepped or run.finished >= run.due + EXPIRES * 1000
            return is_late and self._shape_of(run.job).calls == "expiring"
        if run.state == "skipped":
            return run.payload is None and self._explain_skip(run)
        if run.state == "lost":
            return self._was_troubled(node_name(run.node or ""), -math.inf, math.inf) or any(
                map(self.may_have_been_cut_off, attempts)
            )
        shape = self._shape_of(run.job)
        deaths = min(run.deaths, len(self._ends))
        failures = sum(map(self.may_have_failed, attempts))
        if not shape.fails_over:
            # An interruption uses a retry too, as does a death before the handler's first line.
            cut_off = (each for each in attempts if not self.may_have_failed(each))
            failures += sum(map(self.may_have_been_interrupted, cut_off))
            failures += min(deaths, run.attempt - len(attempts))
        return failures > shape.options.get("retries", 0) or deaths >= DEATHS_TO_FAIL

    def looks_like_poison(self, run):
        """Faults from outside struck its last two nodes, which looks like its own doing."""
        evidence = self._evidence
        deaths = [each.node for each in read_meta(run.meta).attempts if " died " in each.reason]
        return evidence.allowances.starvation or all(
            any(fault.kind != "crash" for fault in evidence.faults_of(node))
            for node in [*deaths[-1:], node_name(run.node)]
        )

    def may_have_failed(self, attempt):
        shape = self._shape_of(attempt.start.job)
        if attempt.ended_as("failed"):
            return True
        if "timeout" in shape.options:
            return attempt.ended_as("stopped")
        # Its transaction comes after its entry in the ledger.
        return shape.handler == "transacting" and (
            self._evidence.allowances.starvation or self.may_have_been_cut_off(attempt)
        )

    def may_have_been_interrupted(self, attempt):
        """A handler that did all its work has succeeded, unless its node could not say so."""
        is_done = attempt.ended_as("finished")
        # Its transaction comes after its entry in the ledger.
        if is_done and self._shape_of(attempt.start.job).handler != "transacting":
            return any(node_name(each) == attempt.start.node for each in self._dead) and (
                self.may_have_been_cut_off(attempt)
            )
        return self.may_have_been_cut_off(attempt)

    def may_have_been_cut_off(self, attempt):
        """From the store, or told to stop, before its outcome was written."""
        evidence, start = self._evidence, attempt.start
        if evidence.allowances.starvation and attempt.ended_as("stopped"):
            return True
        end = attempt.end.at if attempt.end else math.inf
        return self._was_troubled(start.node, start.at - self._margin, end + self._margin)

    def _was_troubled(self, node, since, until):
        evidence = self._evidence
        if evidence.faults_of(node, since, until) or evidence.faults_of(None, since, until):
            return True
        return evidence.allowances.starvation and any(
            node_name(node_id) == node and alive <= until and since <= ended
            for node_id, (alive, ended) in self._ends.items()
        )

    def _was_displaced(self, run):
        """By a call for its key that ended after its own began, or raised and may arrive later."""
        if run.key is None:
            return False
        evidence, subject = self._evidence, (run.job, run.key)
        own = evidence.enqueues[json.loads(run.payload)["number"]]
        return any(
            (each.task, each.key) == subject
            and each is not own
            and (each.calls_before_reply > own.number or not each.run or not own.run)
            for each in evidence.enqueues
        ) or any(
            (each.task, each.key) == subject
            and (each.confirmed is None or (each.confirmed and each.after > own.number))
            for each in evidence.cancellations
        )

    def _explain_skip(self, run):
        evidence, shape = self._evidence, self._shape_of(run.job)
        if run.reason.startswith(misfire.PAUSED):
            return shape.name in evidence.paused
        if run.reason.startswith("its upstream"):
            # `PipelineCase` checks that one did fail.
            return isinstance(shape.options.get("after"), list)
        if run.reason.startswith(misfire.RETIRED):
            return len(shape.releases) == 1
        if run.reason.startswith("the schedule changed"):
            return bool(shape.changes)
        if run.reason == window_runs.UNPREPARED:
            return any(
                (each.job, each.due, read_meta(each.meta).hook) == (run.job, run.due, "before")
                and each.state != "succeeded"
                for each in evidence.history
            )
        if run.reason.startswith(misfire.OVERLAP):
            return shape.options["overlap"] != "allow" and self._was_busy(shape, run)
        was_held_up = evidence.faults or evidence.allowances.starvation or evidence.paused
        return (
            run.reason.startswith(misfire.MISSED)
            and shape.options["missed"] != "all"
            and bool(was_held_up or self._was_busy(shape, run))
        )

    def _was_busy(self, shape, skipped):
        evidence = self._evidence
        since = skipped.due / 1000 - self._margin
        # A record has the time when its handler ended, which a fault can keep from the store.
        delayed = any(
            each.ended < math.inf and each.touches(since, skipped.finished / 1000)
            for each in evidence.faults
        )
        # The store's times cannot be compared across a step of its clock.
        unsure = delayed or any(each.kind.startswith("step") for each in evidence.faults)
        unwritten_since = skipped.due - evidence.allowances.writing * 1000
        earliest = since * 1000 if evidence.allowances.starvation else unwritten_since
        return any(
            run.job in shape.names
            and (run.state != "skipped" or run.token)
            and run.id != skipped.id
            and (unsure or run.due <= skipped.finished)
            and (unsure or run.finished is None or run.finished >= earliest)
            for run in evidence.history
        )
