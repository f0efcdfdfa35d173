"""Judges a trial by the promises of docs/guarantees.md.

The cluster may still be working. So a trial asks again until nothing is wrong or its patience
ends: unfinished work goes away with time, and a broken promise stays.
"""

import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from onbeat._core.records import LIVE_STATES, node_name
from onbeat._policy.flow_control import partition_of
from onbeat._policy.run_meta import read_meta, shard_of
from tests.processes.ledger import Entry
from tests.promises.causes import Causes
from tests.promises.flow_checker import FlowCase
from tests.promises.pipeline_checker import PipelineCase

ONCE = "one run per window and shard"
NONE_VANISHES = "no window or task vanishes"
NOT_EARLY = "nothing starts early"
CRASH_REAPED = "a crash is noticed, and its runs are completed"
STALE_CHANGES_NOTHING = "a stale node changes nothing"
INNOCENT_FINISH = "innocent work finishes"
EFFECTS_ONCE = "exactly-once effects"
DATA_ONLY = "the store holds data, and nodes leave others' jobs alone"
WITHIN_LIMITS = "rates and holds are kept"
IN_TURN = "partitions take turns, and ordered runs keep their order"
EXPIRY = "an expired run is recorded, and does not start"
ONE_RUN_FOR_A_KEY = "debounced and unique calls come to one run"
FAILURE_TOLD = "on_failure is enqueued once"
JITTER = "jitter stays within its window"
THEN_ONCE = "a batch's then is enqueued once, after every member, and has their results"
JOINS = "a window runs if all its upstreams succeed, and is otherwise recorded"
STEP_ONCE = "a stored step does not run again"

# Seconds that a store call may take, at the workload's `node_timeout`.
CALL_DEADLINE = 1


class Violation(NamedTuple):
    promise: str
    detail: str


@dataclass
class Attempt:
    start: Entry
    end: Entry | None = None

    def ended_as(self, event):
        return self.end is not None and self.end.event == event


def violations(evidence):
    case = _Case(evidence)
    flow = FlowCase(evidence, case.attempts)
    pipelines = PipelineCase(evidence, case.attempts, case.windows)
    checks = {
        ONCE: [case.repeated_windows, case.repeated_tasks, case.needless_attempts],
        NONE_VANISHES: [case.missing_windows, case.missing_tasks, case.unexplained_records],
        NOT_EARLY: [case.early_starts],
        CRASH_REAPED: [case.unnoticed_crashes, case.wrong_losses, case.wrong_deaths],
        STALE_CHANGES_NOTHING: [case.stale_outcomes, case.deeds_of_the_dead, case.overlaps],
        INNOCENT_FINISH: [case.blamed_innocents, case.stranded_innocents],
        EFFECTS_ONCE: [case.wrong_effects],
        DATA_ONLY: [case.foreign_claims, case.changed_arguments],
        WITHIN_LIMITS: [flow.passed_rates, flow.claims_under_holds, flow.ignored_holds],
        IN_TURN: [flow.unfair_turns, flow.broken_orders],
        EXPIRY: [flow.wrong_expiries],
        ONE_RUN_FOR_A_KEY: [flow.wrong_debounces, flow.repeated_keys],
        FAILURE_TOLD: [flow.wrong_failure_calls],
        JITTER: [flow.late_jitters],
        THEN_ONCE: [pipelines.wrong_thens, pipelines.wrong_results],
        JOINS: [pipelines.wrong_joins],
        STEP_ONCE: [pipelines.repeated_steps],
    }
    return [
        Violation(promise, detail)
        for promise, finders in checks.items()
        for find in finders
        for detail in find()
    ]


def _by(key, items):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _label(run):
    return f"run {run.id} of {run.job} (due {run.due}, {run.state}: {run.reason})"


class _Case:
    def __init__(self, evidence):
        self.evidence = evidence
        self.shape_of = evidence.workload.shape_of
        self.causes = Causes(evidence)
        self.records = {run.id: run for run in evidence.history}
        self.until = evidence.until * 1000
        releases = {each.release for each in evidence.processes.values() if each.ended == math.inf}
        # Runs wait for a node that knows their job's name, which a deploy can take away.
        self.served = {job for each in releases for job in evidence.workload.declared_by(each)}
        ends = {(each.run, each.token): each for each in evidence.ledger if each.event != "started"}
        starts = sorted((e for e in evidence.ledger if e.event == "started"), key=lambda e: e.token)
        self.attempts = _by(
            lambda attempt: attempt.start.run,
            (Attempt(each, ends.get((each.run, each.token))) for each in starts),
        )
        self.calls = _by(
            lambda run: json.loads(run.payload)["number"],
            (run for run in evidence.history if run.payload and self.shape_of(run.job).calls),
        )
        # By the job's first name, then by instant. An operator's request is no window.
        self.windows = defaultdict(lambda: defaultdict(list))
        for run in evidence.history:
            if run.payload is None and not read_meta(run.meta).request:
                shape = self.shape_of(run.job)
                for due in self._instants(run, min(shape.intervals, default=0)):
                    self.windows[shape.name][due].append(run)

    @staticmethod
    def _instants(run, seconds):
        return [run.due + number * seconds * 1000 for number in range(run.windows)]

    def repeated_windows(self):
        for job, windows in self.windows.items():
            for due, runs in windows.items():
                parts = Counter(read_meta(run.meta).hook or shard_of(run) for run in runs)
                totals = {run.shards for run in runs if not read_meta(run.meta).hook}
                if max(parts.values()) > 1 or len(totals) > 1:
                    yield f"{job} has {', '.join(map(_label, runs))} for its window {due}"

    def repeated_tasks(self):
        for number, runs in self.calls.items():
            if len(runs) > 1:
                yield f"call {number} became {', '.join(map(_label, runs))}"

    def needless_attempts(self):
        for run in self.records.values():
            shape, attempts = self.shape_of(run.job), self.attempts.get(run.id, [])
            retries = shape.options.get("retries", 0)
            if not shape.fails_over and len(attempts) > 1 + retries:
                yield f"{_label(run)} started {len(attempts)} times without failover"
            for earlier, later in pairwise(attempts):
                retried = retries and self.causes.may_have_failed(earlier)
                repeatable = shape.fails_over or retries
                moved = repeatable and self._was_interrupted(run, earlier)
                asked = earlier.ended_as("postponed")
                if earlier.start.token == later.start.token or not (retried or moved or asked):
                    yield f"{_label(run)} started again as {later.start}, after {earlier}"

    def missing_windows(self):
        for shape in self.evidence.workload.shapes:
            windows = self.windows[shape.name]
            for due in sorted(self._owed(shape) - self._covered(shape)):
                yield f"{shape.name} has no record of its window {due}"
            ran = (due for due, runs in windows.items() if any(run.attempt for run in runs))
            is_served = "every" in shape.options and shape.name in self.served
            if is_served and max(ran, default=0) <= self.until:
                yield f"{shape.name} has stopped running"
            for due, runs in windows.items():
                shards = [run for run in runs if not read_meta(run.meta).hook]
                whole = shards and set(map(shard_of, shards)) == set(range(shards[0].shards))
                if due <= self.until and not whole and runs[0].job in self.served:
                    yield f"{shape.name} has only {', '.join(map(_label, runs))} for {due}"

    def _owed(self, shape):
        if isinstance(upstream := shape.options.get("after"), list):
            return set()  # `PipelineCase` judges those.
        if upstream:
            return {
                due
                for due, runs in self.windows[upstream].items()
                if due <= self.until
                and sum(run.state == "succeeded" for run in runs) == runs[0].shards
            }
        if not shape.intervals:
            return set()
        since, until, known = self.evidence.since * 1000, self.until, self.windows[shape.name]
        if len(shape.releases) == 1:
            # Its windows are accounted for only while a release has it, or when one revives it.
            since, until = min(known, default=0), min(max(known, default=0), until)
        # Where releases disagree, the windows that both have.
        step = math.lcm(*shape.intervals) * 1000
        return set(range(int(since // step + 1) * step, int(until) + 1, step))

    def _covered(self, shape):
        """A skipped span does not say which release's interval it counts in."""
        windows = self.windows[shape.name]
        spans = {run for runs in windows.values() for run in runs if run.windows > 1}
        longest = max(shape.intervals, default=0)
        return {*windows, *(due for run in spans for due in self._instants(run, longest))}

    def missing_tasks(self):
        for call in self.evidence.enqueues:
            if call.run and call.run not in self.records:
                yield f"{call} was acknowledged, and the store has no such run"

    def unexplained_records(self):
        for run in self.records.values():
            attempts = self.attempts.get(run.id, [])
            if run.state in LIVE_STATES:
                if self._is_owed(run) and not self.evidence.poisons:
                    yield f"{_label(run)} has not ended"
            elif run.state == "succeeded":
                if not any(a.start.token == run.token and a.ended_as("finished") for a in attempts):
                    yield f"{_label(run)} was not finished by any handler"
            elif not run.reason:
                yield f"{_label(run)} gives no reason"
            elif not self.causes.explain(run, attempts):
                yield f"{_label(run)} was given up without cause"
        for run_id, attempts in self.attempts.items():
            if run_id not in self.records and attempts[0].start.due <= self.evidence.until:
                yield f"{attempts[0].start} has no record"

    def _is_owed(self, run):
        return (run.due <= self.until or run.payload is not None) and run.job in self.served

    def blamed_innocents(self):
        for run in self.records.values():
            is_blamed = run.state == "failed" and "nodes died" in (run.reason or "")
            is_innocent = run.id not in self.evidence.poisons
            if is_blamed and is_innocent and not self.causes.looks_like_poison(run):
                yield f"{_label(run)} failed for the crashes of another run"

    def stranded_innocents(self):
        """The poison itself may still be waiting for its next try."""
        poisons = self.evidence.poisons
        for run in self.records.values() if poisons else ():
            if run.state in LIVE_STATES and self._is_owed(run) and run.id not in poisons:
                yield f"{_label(run)} has not ended, beside runs that kill their nodes"

    def early_starts(self):
        asked = {call.run: call.not_before for call in self.evidence.enqueues}
        for run_id, attempts in self.attempts.items():
            for start in (each.start for each in attempts):
                # Half a millisecond, for the rounding of floats.
                if self.evidence.store_clock(start.at) < asked.get(run_id, start.due) - 0.0005:
                    yield f"{start} was early"

    def unnoticed_crashes(self):
        evidence = self.evidence
        limit = evidence.workload.node_timeout + evidence.allowances.noticing
        joined = {}
        for sighting in evidence.sightings:
            alive = {node_name(each) for each, state in sighting.states.items() if state == "alive"}
            joined = dict.fromkeys(alive, sighting.at) | joined
            for name in sorted(alive | {node_name(each.node_id) for each in sighting.held}):
                ended = evidence.processes[name].ended
                # A renewal that the network has delayed can arrive after the crash.
                delays = (each.ended for each in evidence.faults_of(name) if each.kind == "network")
                overdue = sighting.at > max([ended, *delays]) + limit
                if overdue and any(
                    self._could_judge(*each, sighting.at) for each in joined.items()
                ):
                    yield f"{name} ended at {ended}, and was not reaped by {sighting.at}"
                    return

    def _could_judge(self, name, joined, at):
        evidence = self.evidence
        allowances = evidence.allowances
        since = at - evidence.workload.node_timeout - allowances.noticing - allowances.recovery
        faults = evidence.faults_of(name, since, at) + evidence.faults_of(None, since, at)
        return joined <= since and not faults

    def wrong_losses(self):
        for run in self.records.values():
            if run.state != "lost":
                continue
            shape, attempts = self.shape_of(run.job), self.attempts.get(run.id, [])
            if shape.fails_over or run.failures < shape.options.get("retries", 0) or not run.node:
                yield f"{_label(run)} has failover or a retry left, or was never claimed"
            last = [each for each in attempts if each.start.token == run.token]
            if last and not self._was_interrupted(run, last[0]):
                yield f"{_label(run)} was lost, though its node saw {last[0]} through"

    def _was_interrupted(self, run, attempt):
        causes = self.causes
        return causes.may_have_been_interrupted(attempt) or self._outlasted_the_exit(run, attempt)

    def _outlasted_the_exit(self, run, attempt):
        """It was still working when its exiting node gave it up, and ended during that write."""
        ends = [
            (each.reason, each.finished)
            for each in read_meta(run.meta).attempts
            if (each.number, each.node) == (attempt.start.attempt, attempt.start.node)
        ]
        if run.token == attempt.start.token:
            ends.append((run.reason, run.finished))
        if not attempt.end:
            return False
        # A node that is cut off goes by the store's clock as it last saw it, before any step back.
        start, end, store_clock = attempt.start.at, attempt.end.at, self.evidence.store_clock
        ended = max(store_clock(end), store_clock(start) + end - start)
        return any(
            "shutting down" in (reason or "") and ended * 1000 > given_up + 1
            for reason, given_up in ends
        )

    def wrong_deaths(self):
        evidence = self.evidence
        for sighting in () if evidence.allowances.starvation else evidence.sightings[-1:]:
            for node_id, state in sighting.states.items():
                if state == "dead" and not evidence.faults_of(node_name(node_id)):
                    yield f"{node_id} was taken for dead, with no fault of its own"

    def stale_outcomes(self):
        for run_id, attempts in self.attempts.items():
            run, last = self.records.get(run_id), attempts[-1].start
            if run and run.state not in LIVE_STATES and last.token > run.token:
                yield f"{_label(run)} ended under token {run.token}, and yet there was {last}"
            if any(a.start.attempt >= b.start.attempt for a, b in pairwise(attempts)):
                yield f"the attempts of {run_id} do not rise with their tokens: {attempts}"
        for asked in self.evidence.cancellations:
            if asked.confirmed and not any(
                (run.job, run.key, run.state) == (asked.task, asked.key, "cancelled")
                for run in self.records.values()
            ):
                yield f"{asked} was confirmed, and no run of that key is cancelled"

    def deeds_of_the_dead(self):
        for before, after in pairwise(self.evidence.sightings):
            ended = {node_id for node_id, state in before.states.items() if state != "alive"}
            for node_id in sorted(ended):
                if after.states.get(node_id) == "alive":
                    yield f"{node_id} came back to life at {after.at}"
            for held in sorted(after.held - before.held):
                if held.node_id in ended:
                    yield f"{held} was claimed at {after.at}, by a node that had ended"

    def overlaps(self):
        """A node tells its handlers to stop before their runs can pass on."""
        groups = defaultdict(list)
        for run in self.records.values():
            for attempt in self.attempts.get(run.id, []):
                if not self._could_not_be_told(attempt):
                    for group in self._exclusions(run):
                        groups[group].append(attempt)
        for (most, *what), attempts in groups.items():
            running = []
            for attempt in sorted(attempts, key=lambda each: (each.start.at, self._end_of(each))):
                running = [each for each in running if self._working_until(each) > attempt.start.at]
                if len(running) >= most:
                    yield f"for {what}, {attempt.start} overlapped {running}"
                running.append(attempt)

    def _exclusions(self, run):
        """Each is a limit, and what it applies to."""
        shape = self.shape_of(run.job)
        yield 1, run.id
        if run.key is not None:
            yield 1, shape.name, run.key
        if most := shape.options.get("concurrency"):
            yield most, shape.name
        if most := 1 if shape.calls == "ordered" else shape.options.get("partition_concurrency"):
            yield most, shape.name, "partition", partition_of(run)
        if shape.options.get("overlap", "allow") != "allow":
            yield 1, shape.name, shard_of(run)

    def _end_of(self, attempt):
        return attempt.end.at if attempt.end else self.evidence.processes[attempt.start.node].ended

    def _working_until(self, attempt):
        """A step whose store call gets no answer is told to stop only at that call's deadline."""
        end = self._end_of(attempt)
        if self.shape_of(attempt.start.job).handler != "stepping":
            return end
        faults = self.evidence.faults_of(attempt.start.node, end - CALL_DEADLINE, end)
        return end - CALL_DEADLINE if any(each.kind == "network" for each in faults) else end

    def _could_not_be_told(self, attempt):
        start = attempt.start
        if self.shape_of(start.job).handler == "stubborn":
            return bool(self.evidence.faults_of(start.node)) or self.evidence.allowances.starvation
        # A freeze can come between the node's last look at its lease and the handler's first line.
        since = start.at - self.evidence.allowances.noticing
        faults = self.evidence.faults_of(start.node, since, self._end_of(attempt))
        on_the_loop = self.shape_of(start.job).handler == "awaiting"
        return any(f.kind == "freeze" or (f.kind == "block" and on_the_loop) for f in faults)

    def wrong_effects(self):
        effects = Counter(self.evidence.effects)
        for run in self.records.values():
            if self.shape_of(run.job).handler == "transacting":
                # A live run may have ended since its record was read.
                allowed = (0, 1) if run.state in LIVE_STATES else (run.state == "succeeded",)
                if effects[run.id] not in allowed:
                    yield f"{_label(run)} had its effect {effects[run.id]} times"

    def foreign_claims(self):
        evidence = self.evidence
        claims = {(node_name(h.node_id), h.job) for s in evidence.sightings for h in s.held}
        claims |= {(node_name(run.node), run.job) for run in self.records.values() if run.node}
        for node, job in sorted(claims):
            if job not in evidence.workload.declared_by(evidence.processes[node].release):
                yield f"{node} claimed a run of {job}, for which it has no handler"
        for run in self.records.values():
            untouched = run.state in ("pending", "cancelled", "skipped") and not run.token
            if not self.shape_of(run.job).releases and not untouched:
                yield f"{_label(run)} was touched, though no node has its handler"

    def changed_arguments(self):
        for call in self.evidence.enqueues:
            run = self.records.get(call.run)
            is_own = self.shape_of(call.task).calls not in ("debounced", "unique")
            if (
                run
                and is_own
                and (run.job, json.loads(run.payload)) != (call.task, {"number": call.number})
            ):
                yield f"{call} is stored as {run.job} with {run.payload}"
