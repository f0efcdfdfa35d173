"""What operators have decided. It is kept apart from the definitions, so that deploys leave it."""

from typing import Any

from msgspec import Struct


class Stamp(Struct, frozen=True):
    by: str
    at: int


class Override(Struct, frozen=True):
    schedule: dict[str, Any]
    stamp: Stamp


class Choices(Struct, frozen=True, omit_defaults=True):
    """About one job."""

    pause: Stamp | None = None
    override: Override | None = None


class Controls(Struct, frozen=True, omit_defaults=True):
    """About the namespace. Every node keeps a copy."""

    # Pauses, which also cover jobs that are declared later.
    everything: Stamp | None = None
    groups: dict[str, Stamp] = {}
    # Nodes that take no new work, by name.
    standby: dict[str, Stamp] = {}
    # The tasks that are paused in any way. The plans say so too, but dispatchers read no plans.
    held: frozenset[str] = frozenset()
