"""A job's shards: where they are, and switching one off."""

from msgspec.structs import replace

from onbeat.admin.records import ShardRecord
from onbeat.admin.steering import Steering
from onbeat.engine.owners import Owners
from onbeat.model.controls import Choices
from onbeat.model.errors import ConfigError
from onbeat.model.options import checked_count
from onbeat.model.placement import MOST_SHARDS, PER_NODE, decode_parameter
from onbeat.policies.census import Seat
from onbeat.policies.memos import read_memo
from onbeat.policies.rules import read_rules


class Shards(Steering):
    def shards(self, job: str) -> list[ShardRecord]:
        """Each shard, with the node that its next window is meant for."""
        stored, census = self._job(job), self._census()
        rules = read_rules(stored.plan)
        placement, owners = rules.placement, list[Seat]()
        if placement.shards == PER_NODE:
            owners = [census.seats[at] for at in census.candidates(stored.name, placement)]
        # Only nodes have the code of a strategy that is a function.
        elif placement.has_owners and placement.strategy != "custom":
            turn = read_memo(stored.memo).position.rotation + 1
            owners = Owners(self._store, save=False).of(stored.name, placement, census, turn)
        parameters = placement.shards if isinstance(placement.shards, tuple) else ()
        disabled = set() if placement.shards == PER_NODE else set(rules.plan.choices.disabled)
        return [
            ShardRecord(
                shard=shard,
                parameter=decode_parameter(parameters[shard] if parameters else None),
                node=owners[shard].node.name if owners else None,
                disabled=shard in disabled,
            )
            for shard in range(len(owners) if placement.shards == PER_NODE else placement.count)
        ]

    def disable_shard(self, job: str, shard: int) -> bool:
        """From the next window on, record this shard as skipped."""
        rules = read_rules(self._job(job).plan)
        placement = rules.placement
        if placement.shards is None or placement.shards == PER_NODE:
            remedy = "drain its node" if placement.shards else "pause it"
            raise ConfigError(f"job {job!r} has no numbered shards to disable; {remedy}")
        checked_count(shard, "shard", least=0, most=placement.count - 1)
        if {shard, *rules.plan.choices.disabled} >= set(range(placement.count)):
            raise ConfigError(f"that would leave job {job!r} with no shard; pause it instead")
        return self._switch_shard(job, shard, "disable shard", {shard})

    def enable_shard(self, job: str, shard: int) -> bool:
        checked_count(shard, "shard", least=0, most=MOST_SHARDS)
        return self._switch_shard(job, shard, "enable shard", set())

    def _switch_shard(self, job: str, shard: int, action: str, added: set[int]) -> bool:
        def choose(old: Choices) -> Choices:
            return replace(old, disabled=tuple(sorted(set(old.disabled) - {shard} | added)))

        return self._choose(job, choose, self._stamp(), action, str(shard))
