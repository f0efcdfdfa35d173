"""What every exclusion does, and how exclusions combine."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import tzinfo
from functools import reduce
from operator import and_, or_
from typing import Any, ClassVar, Self

from onbeat._core.errors import ConfigError, short_repr
from onbeat.triggers.bitmaps import WHOLE_DAY, repeated_daily
from onbeat.triggers.inputs import read_zone, zone_name
from onbeat.triggers.offsets import SECONDS_PER_DAY, spans_between

# How deeply `|`, `&` and `~` may be nested.
DEEPEST = 20


class Exclusion(ABC):
    """The base class of exclusions: time in which a trigger does not fire.

    Give one, or a list, as a trigger's `exclude`. A firing in excluded time is dropped, not
    postponed. Exclusions are immutable, and equal when their settings are.

    `a | b` is the time in either, `a & b` the time in both, and `~a` all other time. They raise
    `ConfigError` if an operand is no exclusion, or if they are nested over 20 deep.

    >>> from datetime import UTC, datetime
    >>> from onbeat.triggers import Every, TimeRange, Weekdays
    >>> closed = Weekdays("SAT,SUN") | ~TimeRange("09:00", "17:00")
    >>> friday_evening = datetime(2027, 6, 4, 18, tzinfo=UTC)
    >>> print(Every("1h", exclude=closed).next_after(friday_evening))
    2027-06-07 09:00:00+00:00

    An exclusion goes by what the clock shows, so it covers both passes through a repeated hour. `a
    & b` is judged at each instant, so a night's hours after midnight are on the next date.
    """

    def describe(self) -> str:
        """Return the excluded time in plain English, such as "on Saturday and Sunday"."""
        return self._words(None)

    def __or__(self, other: "Exclusion") -> "Exclusion":
        return AnyOf.of(self, other)

    def __and__(self, other: "Exclusion") -> "Exclusion":
        return AllOf.of(self, other)

    def __invert__(self) -> "Exclusion":
        return self.part if isinstance(self, Not) else _checked_depth(Not(self))

    @abstractmethod
    def _with_default_zone(self, default_timezone: str) -> "Exclusion":
        """The same, read in `default_timezone` wherever it has no zone of its own."""

    @abstractmethod
    def _seconds_on(self, day: int) -> int:
        """The bitmap of the excluded seconds of a UTC day."""

    @abstractmethod
    def _words(self, known_timezone: str | None) -> str:
        """The description for a reader who assumes this zone."""

    @property
    @abstractmethod
    def _data(self) -> dict[str, Any]:
        """The stored form. Call `_with_default_zone` first, so that it names every zone."""

    @property
    def _depth(self) -> int:
        return 0


@dataclass(frozen=True, init=False, repr=False)
class ClockExclusion(Exclusion):
    """The base class of the exclusions that users build: certain times of certain days.

    They apply whenever a zone's clock shows them. A subclass narrows the days in `_covers`, the
    times in `_times`, or both.
    """

    _kind: ClassVar[str]

    timezone: str | None

    def __init__(self, timezone: str | tzinfo | None, **fields: object) -> None:
        for name, value in {"timezone": zone_name(timezone), **fields}.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        zone = [f"timezone={self.timezone!r}"] if self.timezone else []
        return f"{type(self).__name__}({', '.join([*map(repr, self._arguments), *zone])})"

    def _with_default_zone(self, default_timezone: str) -> Self:
        copied = copy.copy(self)
        object.__setattr__(copied, "timezone", zone_name(self.timezone or default_timezone))
        return copied

    def _seconds_on(self, day: int) -> int:
        midnight, bitmap, times = day * SECONDS_PER_DAY, 0, self._times
        zone = read_zone(self.timezone)
        for span, first, last in spans_between(zone, midnight, midnight + SECONDS_PER_DAY - 1):
            part = repeated_daily(times, self._covers, first + span.offset, last + span.offset)
            bitmap = part if first == midnight else bitmap | (part << (first - midnight))
        return bitmap

    def _words(self, known_timezone: str | None) -> str:
        if self.timezone in (None, known_timezone):
            return self._phrase
        return f"{self._phrase} ({self.timezone})"

    @property
    def _data(self) -> dict[str, Any]:
        return {"kind": self._kind, "values": self._arguments, "timezone": self.timezone}

    def _covers(self, day: int) -> bool:
        """Whether `_times` are excluded on this local day, counted from 1970-01-01."""
        return True

    @property
    def _times(self) -> int:
        """The bitmap of the excluded seconds of a day that it covers."""
        return WHOLE_DAY

    @property
    @abstractmethod
    def _arguments(self) -> list[Any]:
        """Positional arguments, in plain JSON, that build this exclusion again."""

    @property
    @abstractmethod
    def _phrase(self) -> str:
        """The description without the zone."""


@dataclass(frozen=True, repr=False)
class _Combination(Exclusion):
    """Several exclusions joined by one operator."""

    _kind: ClassVar[str]
    _operator: ClassVar[str]
    _joiner: ClassVar[str]

    parts: tuple[Exclusion, ...]

    @classmethod
    def of(cls, *operands: Exclusion) -> Self:
        """Join the operands, flattening those that are joined by the same operator."""
        parts: list[Exclusion] = []
        for operand in operands:
            if not isinstance(operand, Exclusion):
                raise ConfigError(
                    f"{short_repr(operand)} is not an exclusion; "
                    f'put one such as Dates("2027-12-24") on each side of {cls._operator}'
                )
            parts.extend(operand.parts if isinstance(operand, cls) else [operand])
        combination = cls(tuple(parts))
        _checked_depth(combination)
        return combination

    def __repr__(self) -> str:
        return f"({f' {self._operator} '.join(map(repr, self.parts))})"

    def _with_default_zone(self, default_timezone: str) -> Self:
        return type(self)(tuple(part._with_default_zone(default_timezone) for part in self.parts))

    def _words(self, known_timezone: str | None) -> str:
        return self._joiner.join(_grouped(part, known_timezone) for part in self.parts)

    @property
    def _data(self) -> dict[str, Any]:
        return {"kind": self._kind, "parts": [part._data for part in self.parts]}

    @property
    def _depth(self) -> int:
        return 1 + max(part._depth for part in self.parts)


@dataclass(frozen=True, repr=False)
class AnyOf(_Combination):
    """`a | b`: the time that any part excludes."""

    _kind, _operator, _joiner = "any", "|", " or "

    def _seconds_on(self, day: int) -> int:
        return reduce(or_, (part._seconds_on(day) for part in self.parts))


@dataclass(frozen=True, repr=False)
class AllOf(_Combination):
    """`a & b`: the time that every part excludes."""

    _kind, _operator, _joiner = "all", "&", " when also "

    def _seconds_on(self, day: int) -> int:
        return reduce(and_, (part._seconds_on(day) for part in self.parts))


@dataclass(frozen=True, repr=False)
class Not(Exclusion):
    """`~a`: the time that `part` does not exclude."""

    part: Exclusion

    def __repr__(self) -> str:
        return f"~{self.part!r}"

    def _with_default_zone(self, default_timezone: str) -> Exclusion:
        return Not(self.part._with_default_zone(default_timezone))

    def _seconds_on(self, day: int) -> int:
        return WHOLE_DAY ^ self.part._seconds_on(day)

    def _words(self, known_timezone: str | None) -> str:
        return f"not {_grouped(self.part, known_timezone)}"

    @property
    def _data(self) -> dict[str, Any]:
        return {"kind": "not", "part": self.part._data}

    @property
    def _depth(self) -> int:
        return 1 + self.part._depth


def _grouped(part: Exclusion, known_timezone: str | None) -> str:
    words = part._words(known_timezone)
    return f"({words})" if isinstance(part, _Combination) else words


def _checked_depth(exclusion: Exclusion) -> Exclusion:
    if exclusion._depth > DEEPEST:
        raise ConfigError(f"exclusions are nested over {DEEPEST} deep; give a list of simpler ones")
    return exclusion
