"""Judges the promises of batches, of several upstreams and of steps."""

import json
from collections import defaultdict

from onbeat._core.batches import batch_of, index_of
from onbeat._core.records import LIVE_STATES
from onbeat._policy.run_meta import read_meta


class PipelineCase:
    def __init__(self, evidence, attempts, windows):
        """`attempts` are the ledger's, by run. `windows` has each job's records, by `due`."""
        self.evidence, self.attempts, self.windows = evidence, attempts, windows
        self.members, self.thens = defaultdict(list), defaultdict(list)
        for run in evidence.history:
            if batch := batch_of(run.id):
                self.members[batch].append(run)
            elif batch := read_meta(run.meta).batch:
                self.thens[batch].append(run)

    def wrong_thens(self):
        for batch, size in self.evidence.batches.items():
            if len(self.members[batch]) != size:
                yield f"batch {batch} has {len(self.members[batch])} of its {size} members"
        for batch in sorted({*self.evidence.batches, *self.members, *self.thens}):
            members, thens = self.members[batch], self.thens[batch]
            is_over = all(run.state not in LIVE_STATES for run in members)
            if len(thens) > 1 or (is_over and not thens):
                yield f"batch {batch} has {len(thens)} runs of its then"
            tokens = [a.start.token for run in thens for a in self.attempts.get(run.id, [])]
            if thens and not (is_over and all(run.token < t for run in members for t in tokens)):
                yield f"batch {batch} enqueued its then before a member had ended"

    def wrong_results(self):
        for batch, kept in self.evidence.results.items():
            succeeded = [run for run in self.members[batch] if run.state == "succeeded"]
            expected = sorted((index_of(run.id), run.job, run.result or "") for run in succeeded)
            if kept != expected:
                yield f"batch {batch} has the results {kept}, and not {expected}"

    def wrong_joins(self):
        for shape in self.evidence.workload.shapes:
            if not isinstance(upstreams := shape.options.get("after"), list):
                continue
            own, until = self.windows[shape.name], self.evidence.until * 1000
            for due in sorted({*own, *self.windows[upstreams[0]]}):
                states = [
                    run.state for name in upstreams for run in self.windows[name].get(due, [])
                ]
                is_whole = len(states) == len(upstreams)
                is_good = is_whole and set(states) == {"succeeded"}
                for run in own.get(due, []):
                    blames_upstream = (run.reason or "").startswith("its upstream")
                    if blames_upstream == is_good:
                        yield f"{shape.name} is {run.state} for {due}, whose upstreams are {states}"
                # Of a skip, its planner may have failed to tell. A success has it looked up.
                is_told = is_whole and set(states) != {"skipped"}
                if is_told and due <= until and due not in own:
                    yield f"{shape.name} has no record of {due}, whose upstreams are {states}"

    def repeated_steps(self):
        first_tokens = {}
        for key, token, holders_token in self.evidence.steps:
            if token != holders_token:
                yield f"the step {key} was stored under the stale token {token}"
            if first_tokens.setdefault(key, token) != token:
                yield f"the step {key} was stored, and yet ran again under token {token}"
        for run in self.evidence.history:
            first = first_tokens.get(f"{run.id}/first")
            if first and run.state == "succeeded" and json.loads(run.result) != first:
                yield f"run {run.id} got {run.result} from a step that returned {first}"
