"""Checks on a schedule's stored form, which another release or a person may have written."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypeVar

from onbeat.model.errors import ConfigError, shown
from onbeat.model.instants import from_epoch
from onbeat.triggers.base import EARLIEST, LATEST

_Reader = TypeVar("_Reader")


def reader_for(data: object, readers: Mapping[str, _Reader], noun: str) -> _Reader:
    """The reader of the data's `kind`. `noun` names the data in errors."""
    kind = data.get("kind") if isinstance(data, dict) else None
    if not isinstance(kind, str):
        raise ConfigError(f"the stored {noun} {shown(data)} has no kind; declare the job again")
    if kind not in readers:
        raise ConfigError(
            f"the stored {noun} is of the unknown kind {shown(kind)}; "
            "upgrade onbeat if a later release wrote it"
        )
    return readers[kind]


def stored_instant(ms: int, name: str) -> datetime:
    if not EARLIEST <= ms <= LATEST:
        raise ConfigError(
            f"the stored schedule has {name}={ms}, which is out of range; declare the job again"
        )
    return from_epoch(ms)


def check_fields(data: dict[str, Any], noun: str = "schedule", /, **types: type) -> None:
    """Require exactly these fields besides `kind`, each of its type."""
    subject = f"the stored {data['kind']} {noun}"
    for name in data:
        # Ignoring a later release's field, such as an end date, would fire at the wrong times.
        if name != "kind" and name not in types:
            raise ConfigError(
                f"{subject} has the unknown field {shown(name)}; "
                "upgrade onbeat if a later release wrote it"
            )
    for name, expected in types.items():
        if name not in data:
            raise ConfigError(f"{subject} has no {name!r}; declare the job again")
        value = data[name]
        if type(value) is not expected:
            raise ConfigError(
                f"{subject} has {name}={shown(value)}, which is not of type {expected.__name__}; "
                "declare the job again"
            )
        if isinstance(value, int) and value.bit_length() > 63:
            raise ConfigError(f"{subject} has {name} beyond 64 bits; declare the job again")
