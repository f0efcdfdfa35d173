"""The part of a definition that every release can read."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

from msgspec import Struct

from onbeat.model.definitions import decode
from onbeat.model.errors import ConfigError
from onbeat.model.placement import Placement


class Outline(Struct, frozen=True):
    # None if even this is unreadable.
    schedule: dict[str, Any] | None = None
    group: str | None = None
    after: str | None = None
    alias_of: str | None = None
    placement: Placement | None = None
    hooks: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    stored: str | None = None


@lru_cache(maxsize=16_384)
def outline(definition: str) -> Outline:
    with suppress(ConfigError):
        return decode(definition, Outline)
    return Outline()
