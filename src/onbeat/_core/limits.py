"""Limits on when a task's runs start: how they are written, and what stores keep to apply them.

Times and durations are in milliseconds. The Structs and the buckets are stored formats.
"""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, astuple

from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.records import STORED_NAMES
from onbeat._core.time import DAY, format_millis, to_millis
from onbeat._core.validation import checked_count

_MOST_AT_ONCE = 10**6
_MOST_STARTS = 10**9
_LONGEST_PERIOD = 31 * DAY
_RATE = re.compile(r"\s*([0-9]{1,10})\s*/\s*([0-9.]?)(.{0,30}?)\s*")

# The buckets of `LimitEntry`s. In these two, the key is a task's name.
HELD_TASKS = "held"
STARTS_OF_TASKS = "starts"


class Rate(Struct, frozen=True, array_like=True):
    """No `period` holds more than `starts` starts."""

    starts: int
    period: int

    def __str__(self) -> str:
        period = format_millis(self.period)
        return f"{self.starts}/{period[1:] if period in ('1s', '1m', '1h', '1d') else period}"


class Limits(Struct, frozen=True, omit_defaults=True):
    """The limits that an operator can change, on all nodes together. None is no limit."""

    concurrency: int | None = None
    rate: Rate | None = None
    partition_concurrency: int | None = None
    partition_rate: Rate | None = None

    def under(self, override: "Limits") -> "Limits":
        """These limits, but for those that `override` has."""
        return Limits(
            *(new or old for old, new in zip(astuple(self), astuple(override), strict=True))
        )

    def as_text(self) -> dict[str, str]:
        """Those that are set, by option, as they would be typed."""
        return {option: str(limit) for option, limit in asdict(self).items() if limit}


class LimitEntry(Struct, frozen=True, gc=False, rename=STORED_NAMES):
    """Something that a store must remember for a while: a hold, recent starts, or a unique key.

    From `until` on it counts for nothing, and may be deleted.
    """

    bucket: str
    key: str
    until: int
    text: str = ""


def held_partitions(job: str) -> str:
    """The bucket of the holds on a task's partitions."""
    return f"{HELD_TASKS}/{job}"


def starts_of_partitions(job: str) -> str:
    """The bucket of the recent starts in each of a task's partitions."""
    return f"{STARTS_OF_TASKS}/{job}"


def entry_keys(
    names: Sequence[str], partition: str | None = None
) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """The buckets and keys of the starts, and of the holds, of a task or one of its partitions."""
    if partition is None:
        return [(STARTS_OF_TASKS, name) for name in names], [(HELD_TASKS, name) for name in names]
    logs = [(starts_of_partitions(name), partition) for name in names]
    return logs, [(held_partitions(name), partition) for name in names]


def unique_keys(job: str) -> str:
    """The bucket of a task's unique keys. Each entry's text is the id of the key's run."""
    return f"unique/{job}"


def checked_limits(options: Any) -> Limits:
    """Read the options that `Limits` has from a mapping, in which any may be missing or None."""
    return Limits(
        _checked_concurrency(options.get("concurrency"), "concurrency"),
        _checked_rate(options.get("rate"), "rate"),
        _checked_concurrency(options.get("partition_concurrency"), "partition_concurrency"),
        _checked_rate(options.get("partition_rate"), "partition_rate"),
    )


def _checked_concurrency(count: object, option: str) -> int | None:
    return None if count is None else checked_count(count, option, most=_MOST_AT_ONCE)


def _checked_rate(text: object, option: str) -> Rate | None:
    if text is None:
        return None
    problem = f"{option}={short_repr(text)} is not a rate"
    examples = 'write it like "5/s", "60/m", "1000/h" or "3/10s"'
    if not (parts := _RATE.fullmatch(text) if isinstance(text, str) else None):
        raise ConfigError(f"{problem}; {examples}")
    try:
        period = to_millis((parts[2] or "1") + parts[3], option, at_least=1)
    except ConfigError:
        raise ConfigError(f"{problem}, as its period cannot be read; {examples}") from None
    if not 1 <= int(parts[1]) <= _MOST_STARTS or period > _LONGEST_PERIOD:
        raise ConfigError(
            f"{option}={short_repr(text)} is not allowed; "
            f"allow 1 to {_MOST_STARTS:,} starts in a period of up to 31 days"
        )
    return Rate(int(parts[1]), period)
