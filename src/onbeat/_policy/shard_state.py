"""Where a shard keeps its `state`, so that the state stays with the shard's parameter.

State is stored under the shard's number. When a job's list of parameters first changes, the job
remembers that list. Its parameters keep their numbers for good, and any other goes by its
fingerprint. So no state is ever moved, and runs of different lists can go on side by side.
"""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from onbeat._core.definitions import StoredDefinition, fingerprint


def with_first_parameters(before: StoredDefinition, after: StoredDefinition) -> StoredDefinition:
    """Return `after`, with the parameters whose state is stored by number."""
    first = before.first_parameters
    if not first and (old := before.shard_parameters) and old != after.shard_parameters:
        first = tuple(_fingerprints(old))
    return replace(after, first_parameters=first)


def state_slots(first_parameters: tuple[str, ...], parameters: tuple[str, ...]) -> dict[int, str]:
    """What the state of each shard goes by, for those where that is not the shard's number."""
    if not first_parameters:
        return {}
    numbers = {each: str(number) for number, each in enumerate(first_parameters)}
    slots = (numbers.get(each, each) for each in _fingerprints(parameters))
    return {shard: slot for shard, slot in enumerate(slots) if slot != str(shard)}


def _fingerprints(parameters: tuple[str, ...]) -> Iterator[str]:
    """Equal parameters are told apart by their order. This is a stored format."""
    seen: Counter[str] = Counter()
    for parameter in parameters:
        yield fingerprint(f"{seen[parameter]} {parameter}")
        seen[parameter] += 1
