"""Puts a batch's new runs into the lanes of the nodes that they are meant for."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from onbeat.engine.owners import Owners
from onbeat.engine.presence import Lease, Presence
from onbeat.model.durations import SECOND
from onbeat.model.memos import HOOK_SLOT
from onbeat.model.operations import Firing
from onbeat.model.placement import PER_NODE
from onbeat.policies.census import Census, tag_of
from onbeat.policies.lanes import tied
from onbeat.policies.placement import OFFER, deal
from onbeat.policies.planning import Step
from onbeat.policies.rules import Rules

# An offer to a node that has just left only lapses, so an old census will do.
_CENSUS_FOR_OFFERS = SECOND
_SLACK_FOR_OFFERS = 3 * OFFER
# So many runs overflow to the other nodes by themselves, and are claimed fastest from one lane.
_CROWD = 400


class Planned(NamedTuple):
    rules: Rules
    step: Step
    firing: Firing


class Placer:
    def __init__(self, presence: Presence, windows_in_hand: Callable[[], int]) -> None:
        self._presence = presence
        self._windows_in_hand = windows_in_hand
        self._owners = Owners(presence.store, save=True)
        self._census: Census | None = None

    def begin_round(self) -> None:
        self._census = None

    def census(self) -> Census:
        """A fresh one for each round."""
        self._census = self._census or self._presence.census.take(self._presence.controls)
        return self._census

    def place(self, lease: Lease, batch: list[Planned], now: int) -> None:
        """It changes the firings' runs."""
        loose = []
        for planned in batch:
            rules, step, firing = planned
            if firing.key or not step.start or rules.placement.shards == PER_NODE:
                continue
            if rules.placement.has_owners:
                self._assign(lease, planned)
            elif _can_wait(planned, now):
                loose.append(planned)
        if 0 < len(loose) < _CROWD:
            self._offer(lease, loose, now)

    def _assign(self, lease: Lease, planned: Planned) -> None:
        rules, step, firing = planned
        function = lease.roster.handlers[firing.job].strategy
        owners = self._owners.of(firing.job, rules.placement, self.census(), step.turn, function)
        for at, run in enumerate(firing.runs if owners else ()):
            if run.state == "pending" and run.shard != HOOK_SLOT:
                # A window that has waited may have more shards than the job has now.
                lane = tied(run.lane, "placed", owners[run.shard % len(owners)].tag)
                firing.runs[at] = replace(run, lane=lane)

    def _offer(self, lease: Lease, loose: list[Planned], now: int) -> None:
        """Or this node, which hears of the runs first, would take them all."""
        presence = self._presence
        census = presence.census.since(now - _CENSUS_FOR_OFFERS, presence.controls)
        if len(seats := census.seats) < 2:
            return
        runs = [
            (firing.runs, at, nodes)
            for rules, _, firing in loose
            if (nodes := census.candidates(firing.job, rules.placement))
            for at, run in enumerate(firing.runs)
            if run.state == "pending"
        ]
        loads, order = [0] * len(seats), presence.random.sample(range(len(seats)), len(seats))
        for position, seat in enumerate(seats):
            if seat.tag == tag_of(lease.node.id):
                loads[position], order[position] = self._windows_in_hand(), -1
        dealt = deal((nodes for *_, nodes in runs), census, loads, order)
        for (siblings, at, _), position in zip(runs, dealt, strict=True):
            lane = tied(siblings[at].lane, "offered", seats[position].tag)
            siblings[at] = replace(siblings[at], lane=lane)


def _can_wait(planned: Planned, now: int) -> bool:
    """Whether an offer that lapses would still cost the job no window."""
    definition, following = planned.rules.definition, planned.step.wake_at
    hurried = definition.missed == "skip" and definition.grace < _SLACK_FOR_OFFERS
    return not hurried and (following is None or following - now >= _SLACK_FOR_OFFERS)
