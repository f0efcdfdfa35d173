"""A job's stored definition, decoded and with its overrides applied: what is in force."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from onbeat._core.definitions import Definition, StoredDefinition, decode, encode, fingerprint
from onbeat._core.limits import Limits
from onbeat._core.placement import Placement
from onbeat.triggers.schedule import Schedule, schedule_from_data, schedule_of

_EMPTY = schedule_of([], "UTC")


class EffectiveDefinition(NamedTuple):
    """All that a planner needs to know of a job, apart from its cursor and schedule state."""

    stored_definition: StoredDefinition
    # As it was declared.
    definition: Definition
    # With any override. None for a task.
    schedule: Schedule | None
    # The fingerprint of that schedule.
    fingerprint: str
    # With any override.
    placement: Placement
    # Empty if it has no shards.
    shards_fingerprint: str

    @property
    def limits(self) -> Limits:
        """The limits, with any override."""
        declared, override = self.definition.limits, self.stored_definition.controls.limits_override
        return declared.under(override.limits) if override else declared


@lru_cache(maxsize=16_384)
def effective_definition_of(text: str) -> EffectiveDefinition:
    """Read `Job.stored_definition`. Raises `ConfigError` if this release cannot."""
    stored = decode(text, StoredDefinition)
    definition = decode(stored.definition, Definition)
    data = stored.schedule_over(definition.schedule)
    schedule = schedule_from_data(data) if data else None
    placement = stored.placement_over(definition.placement)
    shards_fingerprint = "" if placement.shards is None else fingerprint(encode(placement.shards))
    return EffectiveDefinition(
        stored, definition, schedule, fingerprint(encode(data)), placement, shards_fingerprint
    )


@lru_cache(maxsize=16_384)
def anchored_schedule(text: str, since: int) -> Schedule | None:
    """The schedule in a stored definition, with its `times` counted from `since`.

    It is cached because it remembers how far it has counted.
    """
    schedule = effective_definition_of(text).schedule
    return schedule.anchored(since) if schedule else None


def schedule_text(definition: Definition) -> str:
    """What starts a job, in short, as its code has it."""
    if not definition.schedule:
        return "task"
    schedule = schedule_from_data(definition.schedule)
    return (
        after_text(definition.upstreams)
        if definition.after and is_empty(schedule)
        else schedule.text
    )


def after_text(upstreams: Sequence[str]) -> str:
    *others, last = upstreams
    return f"after {', '.join(others)} and {last}" if others else f"after {last}"


def is_empty(schedule: Schedule) -> bool:
    """Whether the job was declared with no trigger."""
    return schedule == _EMPTY


def schedule_in_words(effective: EffectiveDefinition) -> str:
    """What starts a job, in plain English, with any override."""
    schedule, after = effective.schedule, effective.definition.upstreams
    if not schedule:
        return "when it is enqueued"
    if not after:
        return schedule.words
    upstream = f"{after_text(after)} {'succeed' if len(after) > 1 else 'succeeds'}"
    return upstream if is_empty(schedule) else f"{schedule.words}, and {upstream}"
