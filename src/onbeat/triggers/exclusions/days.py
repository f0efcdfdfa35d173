"""Days that come round each year, month or week."""

import re
from calendar import monthrange
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, tzinfo
from typing import Any

from onbeat.model.errors import ConfigError, shown
from onbeat.triggers.cron.days import MonthDay
from onbeat.triggers.cron.fields import MONTH_NAMES
from onbeat.triggers.cron.words import month_day_words
from onbeat.triggers.exclusions.base import ClockExclusion
from onbeat.triggers.inputs import flattened, format_weekdays, read_weekdays
from onbeat.triggers.offsets import date_of, weekday_of
from onbeat.triggers.words import consecutive, listed, ranges, weekday_ranges

# Annual days are kept as ordinals of this leap year, so that 29 February has one.
_YEAR = 2000
_NEW_YEAR, _YEARS_END = date(_YEAR, 1, 1).toordinal(), date(_YEAR, 12, 31).toordinal()
_ANNUAL = re.compile(r"([0-9]{2}-[0-9]{2})(?:\.\.([0-9]{2}-[0-9]{2}))?")


@dataclass(frozen=True, init=False, repr=False)
class AnnualDays(ClockExclusion):
    """Whole days of every year, month first. A range includes both ends and may cross New Year.

    AnnualDays("05-01", "12-24..01-02")
    """

    _kind = "annual-days"

    _days: frozenset[int]

    def __init__(self, *days: str | Iterable[str], timezone: str | tzinfo | None = None) -> None:
        ordinals = frozenset(day for value in flattened(days) for day in _read_annual(value))
        if not ordinals:
            raise ConfigError('AnnualDays has no days; give at least one, such as "12-25"')
        super().__init__(timezone, _days=ordinals)

    def _covers(self, day: int) -> bool:
        return date_of(day).replace(year=_YEAR).toordinal() in self._days

    @property
    def _arguments(self) -> list[Any]:
        runs = (sorted({first, last}) for first, last in consecutive(self._days))
        return ["..".join(f"{date.fromordinal(day):%m-%d}" for day in run) for run in runs]

    @property
    def _phrase(self) -> str:
        days = set(self._days)
        if _YEARS_END in days and len(days) < 366:
            # Tell a run across New Year as one, by moving its January part to the end.
            day = _NEW_YEAR
            while day in days:
                days ^= {day, day + 366}
                day += 1
        return f"on {listed(ranges(days, _annual_name))}"


@dataclass(frozen=True, init=False, repr=False)
class MonthDays(ClockExclusion):
    """Whole days of every month. "last" or -1 is the last day, and -2 the one before."""

    _kind = "month-days"

    _days: frozenset[int]

    def __init__(
        self, *days: int | str | Iterable[int | str], timezone: str | tzinfo | None = None
    ) -> None:
        numbers = frozenset(map(_read_month_day, flattened(days)))
        if not numbers:
            raise ConfigError('MonthDays has no days; give at least one, such as 15 or "last"')
        super().__init__(timezone, _days=numbers)

    def _covers(self, day: int) -> bool:
        today = date_of(day)
        from_end = today.day - monthrange(today.year, today.month)[1] - 1
        return today.day in self._days or from_end in self._days

    @property
    def _arguments(self) -> list[Any]:
        return sorted(self._days, key=lambda day: (day < 0, day))

    @property
    def _phrase(self) -> str:
        return f"on {month_day_words([MonthDay(day) for day in self._days])} of the month"


@dataclass(frozen=True, init=False, repr=False)
class Weekdays(ClockExclusion):
    """Whole days of every week, by name: `Weekdays("SAT", "SUN")` or `Weekdays("FRI-MON")`."""

    _kind = "weekdays"

    _days: frozenset[int]

    def __init__(self, *days: str | Iterable[str], timezone: str | tzinfo | None = None) -> None:
        super().__init__(timezone, _days=read_weekdays(*days))

    def _covers(self, day: int) -> bool:
        return weekday_of(day) in self._days

    @property
    def _arguments(self) -> list[Any]:
        return [format_weekdays(self._days)]

    @property
    def _phrase(self) -> str:
        return f"on {listed(weekday_ranges(self._days))}"


def _read_annual(value: object) -> Iterable[int]:
    if isinstance(value, str) and (match := _ANNUAL.fullmatch(value)):
        with suppress(ValueError):
            ends = (match[1], match[2] or match[1])
            first, last = (date.fromisoformat(f"{_YEAR}-{end}").toordinal() for end in ends)
            if first <= last:
                return range(first, last + 1)
            return [*range(first, _YEARS_END + 1), *range(_NEW_YEAR, last + 1)]
    raise ConfigError(
        f"{shown(value)} is not a day of the year; "
        'write the month first, as in "12-25", or a range such as "12-24..01-02"'
    )


def _annual_name(ordinal: int) -> str:
    day = date.fromordinal(_NEW_YEAR + (ordinal - _NEW_YEAR) % 366)
    return f"{day.day} {MONTH_NAMES[day.month - 1]}"


def _read_month_day(value: object) -> int:
    if isinstance(value, str) and value.lower() in ("last", "l"):
        return -1
    if type(value) is int and 1 <= abs(value) <= 31:
        return value
    raise ConfigError(
        f"{shown(value)} is not a day of the month; "
        'use 1 to 31, "last", or -1 to -31 to count from the end'
    )
