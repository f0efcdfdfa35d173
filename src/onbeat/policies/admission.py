"""The last checks on a claimed run, for what its lane could not tell the dispatcher."""

from msgspec.structs import replace

from onbeat.model.controls import Controls
from onbeat.model.definitions import Definition
from onbeat.model.durations import SECOND
from onbeat.model.names import minted_at
from onbeat.model.placement import ANYWHERE, Candidate, selector_text
from onbeat.model.records import Run
from onbeat.policies import outcomes
from onbeat.policies.census import matches, tag_of
from onbeat.policies.lanes import own_lane, read_lane
from onbeat.policies.memos import read_terms

_AGAIN = SECOND


def diversion(
    run: Run, own: Definition, node: Candidate, controls: Controls, known_at: int, now: int
) -> Run | None:
    """What becomes of a run that must not start here. The controls held at `known_at`."""
    terms, job = read_terms(run.terms), controls.heirs.get(run.job, run.job)
    placement, lane = controls.placements.get(job, ANYWHERE), read_lane(run.lane)
    pin = lane.node if lane and lane.tie == "pinned" else None
    if pin and pin != tag_of(node.id):
        return outcomes.skipped(run, now, "its node left the cluster, or was drained")
    if placement.require and not matches(node, placement.require):
        reason = f"it requires {selector_text(placement.require)}"
        if pin:
            return outcomes.skipped(run, now, reason)
        return replace(outcomes.deferred(run, now, reason), lane=own_lane(run.lane, run.job))
    # During a deploy, this node's release may lack the part that it was given. After a rollback,
    # all do; but controls that are older than the run cannot show that.
    informed = known_at > minted_at(run.id)
    if terms.hook and terms.hook not in own.hooks:
        option = f"{terms.hook}_window="
        if informed and terms.hook not in controls.hooks.get(job, ()):
            return outcomes.succeeded(run, now, remark=f"its job has no {option} any more")
        return outcomes.deferred(run, now + _AGAIN, f"it waits for a node with {option}")
    if not terms.hook and run.shards > 1 and not own.is_sharded:
        if informed and placement.shards is None:
            return outcomes.skipped(run, now, "its job has no shards= any more")
        return outcomes.deferred(run, now + _AGAIN, "it waits for a node whose code has shards=")
    if run.job in controls.held and not terms.request:
        return outcomes.deferred(run, now + _AGAIN, "its job is paused")
    return None
