"""Which of a job's shards are disabled, as overrides, imports and deploys change its shards.

The controls have the numbers of the disabled shards. When a list of parameters changes, those are
renumbered, so that each stays with its parameter.
"""

from collections import Counter

from msgspec.structs import replace

from onbeat._core.definitions import StoredDefinition, read_header
from onbeat._core.placement import PER_NODE, Placement


def renumbered(before: StoredDefinition, after: StoredDefinition) -> StoredDefinition:
    """Return `after`, whose controls still number the shards as `before` has them, put right."""
    controls = after.controls
    if not (controls.disabled or controls.disabled_absent):
        return after
    old, new = before.shard_parameters, after.shard_parameters
    if old == new:
        return after
    numbers = {shard for shard in controls.disabled if shard >= len(old)}
    left = Counter(controls.disabled_absent)
    left.update(old[shard] for shard in controls.disabled if shard < len(old))
    for shard, parameter in enumerate(new):
        if left[parameter]:
            left[parameter] -= 1
            numbers.add(shard)
    disabled, absent = tuple(sorted(numbers)), tuple(sorted(left.elements()))
    return replace(after, controls=replace(controls, disabled=disabled, disabled_absent=absent))


def disabled_in_force(stored: StoredDefinition) -> list[int]:
    """The disabled shards among those that the job has now."""
    placement = _placement(stored)
    if placement.shards in (None, PER_NODE):
        return []
    return [shard for shard in stored.controls.disabled if shard < placement.count]


def has_enabled_shard(stored: StoredDefinition) -> bool:
    return len(disabled_in_force(stored)) < _placement(stored).count


def disables_every_shard(before: StoredDefinition, after: StoredDefinition) -> bool:
    """Whether this change would take away the last shard that runs."""
    return has_enabled_shard(before) and not has_enabled_shard(renumbered(before, after))


def _placement(stored: StoredDefinition) -> Placement:
    return stored.placement_over(read_header(stored.definition).placement)
