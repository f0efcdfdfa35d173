"""What operators have decided. It is kept apart from the definitions, so that deploys leave it."""

from typing import Any

from msgspec import Struct

from onbeat.model.placement import Placement, Selector, Shards


class Stamp(Struct, frozen=True):
    by: str
    at: int


class Override(Struct, frozen=True):
    schedule: dict[str, Any]
    stamp: Stamp


class Relocation(Struct, frozen=True, omit_defaults=True):
    """An override of a placement. None keeps what the code says; an empty selector drops it."""

    stamp: Stamp
    shards: Shards | None = None
    prefer: Selector | None = None
    require: Selector | None = None


class Lull(Struct, frozen=True):
    """A pause or a retirement that is over."""

    since: int
    until: int
    reason: str


class Choices(Struct, frozen=True, omit_defaults=True):
    """About one job."""

    pause: Stamp | None = None
    override: Override | None = None
    relocation: Relocation | None = None
    # The shards that do not run.
    disabled: tuple[int, ...] = ()


class Controls(Struct, frozen=True, omit_defaults=True):
    """About the namespace. Every node keeps a copy."""

    # Pauses, which also cover jobs that are declared later.
    everything: Stamp | None = None
    groups: dict[str, Stamp] = {}
    # Nodes that take no new work, by name.
    standby: dict[str, Stamp] = {}
    # The rest is in the plans too, but neither dispatchers nor run-time schedules see those.
    # The jobs that are paused in any way.
    held: frozenset[str] = frozenset()
    # Each task's latest.
    lulls: dict[str, Lull] = {}
    # The jobs with hooks.
    hooks: dict[str, tuple[str, ...]] = {}
    # From each alias to its job.
    heirs: dict[str, str] = {}
    # Those in force that are not the default, with counts in place of parameters.
    placements: dict[str, Placement] = {}
