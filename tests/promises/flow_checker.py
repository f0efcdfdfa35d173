"""Judges the promises of flow control. Times are the store's milliseconds, unless named `at`."""

import json
from collections import Counter, defaultdict
from itertools import combinations, takewhile

from onbeat._core.limits import checked_limits
from onbeat._core.records import LIVE_STATES
from onbeat._policy.flow_control import partition_of
from onbeat._policy.run_meta import read_meta
from onbeat.stores.protocols import REPLACED
from tests.promises.workload import EXPIRES, HOLD, MAX_DELAY, NOISY, UNIQUE_FOR

# Seconds for a hold to reach the store, and for a run that was claimed before that to start.
TIME_TO_HOLD = 0.6


class FlowCase:
    def __init__(self, evidence, attempts):
        """`attempts` are the ledger's, by run."""
        self.evidence, self.attempts = evidence, attempts
        self.records = {run.id: run for run in evidence.history}
        steps = [each.kind for each in evidence.faults if each.kind.startswith("step")]
        self.has_stepped, self.has_stepped_back = bool(steps), any("-" in each for each in steps)

    def _runs_of(self, is_wanted):
        shape_of = self.evidence.workload.shape_of
        return [run for run in self.evidence.history if is_wanted(shape_of(run.job))]

    def _calls_of(self, kind):
        shape_of = self.evidence.workload.shape_of
        return [e for e in self.evidence.enqueues if shape_of(e.task).calls == kind and e.run]

    def _was_calm(self, since, until):
        """Whether no fault can have had a claimed run released, or have delayed a write."""
        evidence = self.evidence
        since -= evidence.allowances.recovery
        ends = {name: each.ended for name, each in evidence.processes.items()}
        return not (evidence.allowances.starvation or self.has_stepped) and not any(
            each.began <= until and since <= min(each.ended, ends.get(each.node, each.ended))
            for each in evidence.faults
            if each.node != "clients"
        )

    def passed_rates(self):
        starts = defaultdict(list)
        for run in [] if self.has_stepped_back else self.evidence.history:
            limits = checked_limits(self.evidence.workload.shape_of(run.job).options)
            times = [each.started for each in read_meta(run.meta).attempts]
            times += [run.started] if run.started and run.state != "pending" else []
            starts[limits.rate, run.job, None] += times
            starts[limits.partition_rate, run.job, partition_of(run)] += times
        for (rate, job, partition), times in starts.items():
            times.sort()
            for first, last in zip(times, times[rate.starts :], strict=False) if rate else ():
                if last - first < rate.period:
                    yield f"{job} ({partition}) passed its rate of {rate} from {first} to {last}"

    def claims_under_holds(self):
        for before, hold in [] if self.has_stepped_back else self.evidence.holds:
            for run in self.evidence.claims[before:]:
                if run.job == hold.key and run.started < hold.until:
                    yield f"run {run.id} was claimed during the hold {hold}"

    def ignored_holds(self):
        runs = self._runs_of(lambda shape: shape.handler == "throttled")
        attempts = [each for run in runs for each in self.attempts.get(run.id, [])]
        for end in (each.end for each in attempts if each.ended_as("postponed")):
            if end.run in self.evidence.cancels or not self._was_calm(end.at, end.at + HOLD):
                continue
            for each in attempts:
                if end.at + TIME_TO_HOLD < each.start.at < end.at + HOLD - 0.1:
                    yield f"{each.start} was during the hold of {end}"

    def unfair_turns(self):
        """Each quiet tenant has one run, which waits for at most one of the noisy tenant's."""
        for call in [] if self.has_stepped else self._calls_of("tenants"):
            claims = [run for run in self.evidence.claims if run.job == call.task]
            if call.partition == NOISY or all(run.id != call.run for run in claims):
                continue
            ready = max(call.acknowledged, call.not_before) * 1000 + 1
            before = [
                run.id
                for run in takewhile(lambda run, call=call: run.id != call.run, claims)
                # After a crash, a run may be a suspect, which waits in another queue.
                if partition_of(run) == NOISY and run.started > ready and run.attempt == 1
            ]
            if len(before) > 1:
                yield f"{call} waited for {before} of another partition"

    def broken_orders(self):
        for earlier, later in combinations(self._calls_of("ordered"), 2):
            if earlier.partition != later.partition or earlier.calls_before_reply > later.number:
                continue
            tokens = [
                [a.start.token for a in self.attempts.get(e.run, [])] for e in (earlier, later)
            ]
            if all(tokens) and min(tokens[1]) < max(tokens[0]):
                yield f"{later} went before an attempt of {earlier}"

    def wrong_expiries(self):
        for run in self._runs_of(lambda shape: shape.calls == "expiring"):
            ready = max([run.ready_at, *(each.finished for each in read_meta(run.meta).attempts)])
            has_started = any(a.start.token == run.token for a in self.attempts.get(run.id, []))
            is_late = run.started and run.started > ready + EXPIRES * 1000
            if has_started and is_late and run.state != "pending":
                yield f"run {run.id} of {run.job} started after it had expired"
            if run.state == "pending" and run.due <= self.evidence.until * 1000:
                yield f"run {run.id} of {run.job} has not expired"

    def wrong_debounces(self):
        calls, enqueues = defaultdict(list), self.evidence.enqueues
        for call in self._calls_of("debounced"):
            calls[call.run].append(call)
        for run in self._runs_of(lambda shape: shape.calls == "debounced"):
            if run.reason == REPLACED:
                yield f"run {run.id} of {run.job} was left as replaced"
            if not (its_calls := calls[run.id]):
                continue
            # A call that raised may arrive after later ones.
            stored = enqueues[json.loads(run.payload)["number"]]
            if stored.run and any(stored.calls_before_reply <= e.number for e in its_calls):
                yield f"run {run.id} has the arguments of {stored}, and not of {its_calls[-1]}"
            first = its_calls[0].acknowledged
            if run.due > (first + MAX_DELAY) * 1000 + 1 and self._was_calm(first, run.due / 1000):
                yield f"run {run.id} of {run.job} was put off beyond its max_delay"

    def repeated_keys(self):
        runs = self._runs_of(lambda shape: shape.calls == "unique")
        standing = [run for run in runs if run.state in (*LIVE_STATES, "succeeded")]
        for one, other in combinations([] if self.has_stepped_back else standing, 2):
            if one.key == other.key and abs(one.due - other.due) < UNIQUE_FOR * 1000:
                yield f"the unique key {one.key} has both {one.id} and {other.id}"

    def wrong_failure_calls(self):
        calls = self._runs_of(lambda shape: shape.handler == "notified")
        told = Counter(json.loads(run.payload)[0] for run in calls)
        for run in self._runs_of(lambda shape: "on_failure" in shape.options):
            allowed = (0, 1) if run.state in LIVE_STATES else (run.state in ("failed", "lost"),)
            if told[run.id] not in allowed:
                yield f"run {run.id} is {run.state}, and has {told[run.id]} on_failure calls"

    def late_jitters(self):
        for run in self._runs_of(lambda shape: "jitter" in shape.options):
            shape = self.evidence.workload.shape_of(run.job)
            is_as_fired = run.attempt == 1 and run.started and not read_meta(run.meta).request
            is_late = run.ready_at >= run.due + shape.options["every"] * 1000
            if is_as_fired and is_late and shape.name not in self.evidence.paused:
                yield f"run {run.id} of {run.job} was put off past its next window"
