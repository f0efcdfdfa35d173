"""Particular dates, year included."""

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import MAXYEAR, MINYEAR, date, datetime, tzinfo
from functools import lru_cache
from typing import Any

from onbeat.model.errors import ConfigError, shown
from onbeat.triggers.exclusions.base import ClockExclusion
from onbeat.triggers.offsets import EPOCH_ORDINAL, date_of
from onbeat.triggers.words import listed

# Fixed, not counted from today: the stored dates would change, and look like a new definition.
HOLIDAY_YEARS = range(2000, 2100)

_MOST_SHOWN = 6


@dataclass(frozen=True, init=False, repr=False)
class Dates(ClockExclusion):
    """Whole days: dates, ISO strings, collections of them, and objects of the `holidays` package.

    A `holidays` object stands for its dates in `years`, which are 2000 to 2099 unless set.

        Dates("2027-12-24", date(2027, 12, 31), holidays.Germany(subdiv="BE"))
    """

    _kind = "dates"

    _days: frozenset[int]

    def __init__(
        self,
        *dates: date | str | Iterable[date | str],
        years: range = HOLIDAY_YEARS,
        timezone: str | tzinfo | None = None,
    ) -> None:
        if (
            not isinstance(years, range)
            or not years
            or not MINYEAR < years[0] <= years[-1] < MAXYEAR
        ):
            raise ConfigError(
                f"years={shown(years)} is not a range of years; give one such as range(2026, 2050)"
            )
        days = frozenset(_read_day(item) for value in dates for item in _items(value, years))
        super().__init__(timezone, _days=_shared(days))

    def __repr__(self) -> str:
        if len(self._days) <= _MOST_SHOWN:
            return super().__repr__()
        zone = f", timezone={self.timezone!r}" if self.timezone else ""
        return f"Dates(<{self._summary}>{zone})"

    def _covers(self, day: int) -> bool:
        return day in self._days

    @property
    def _arguments(self) -> list[Any]:
        return list(_written(self._days))

    @property
    def _phrase(self) -> str:
        if len(self._days) > _MOST_SHOWN:
            return f"on {self._summary}"
        return f"on {listed(_written(self._days) or ['no date'])}"

    @property
    def _summary(self) -> str:
        dates = _written(self._days)
        return f"{len(dates):,} dates from {dates[0]} to {dates[-1]}"


@dataclass(frozen=True, init=False, repr=False)
class DateRange(ClockExclusion):
    """The whole days from `first` to `last`, both included."""

    _kind = "date-range"

    _days: range

    def __init__(
        self, first: date | str, last: date | str, *, timezone: str | tzinfo | None = None
    ) -> None:
        days = range(_read_day(first), _read_day(last) + 1)
        if not days:
            raise ConfigError(
                f"the date range from {first} to {last} runs backwards; put the earlier date first"
            )
        super().__init__(timezone, _days=days)

    def _covers(self, day: int) -> bool:
        return day in self._days

    @property
    def _arguments(self) -> list[Any]:
        return [date_of(self._days[index]).isoformat() for index in (0, -1)]

    @property
    def _phrase(self) -> str:
        return "from {} to {}".format(*self._arguments)


def _items(value: object, years: range) -> Iterator[object]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        yield value
    elif _fills_itself(value):
        yield from _holidays_in(value, years)
    else:
        for item in value:
            yield from _holidays_in(item, years) if _fills_itself(item) else [item]


def _fills_itself(value: object) -> bool:
    """Whether this is a `holidays` object that adds each year when first asked about it."""
    return (
        isinstance(value, Mapping) and hasattr(value, "years") and getattr(value, "expand", False)
    )


def _holidays_in(calendar: Any, years: range) -> list[date]:
    calendar = copy.deepcopy(calendar)
    with warnings.catch_warnings():
        # Some countries warn about each year that they have no table for.
        warnings.simplefilter("ignore")
        # A year more at each end, since a holiday may be observed in the year beside its own.
        for year in range(years[0] - 1, years[-1] + 2):
            calendar.get(date(year, 1, 1))
    return [day for day in calendar if day.year in years]


def _read_day(value: object) -> int:
    if isinstance(value, datetime):
        raise ConfigError(f"{value.isoformat()} has a time of day; give its .date()")
    if isinstance(value, date):
        return value.toordinal() - EPOCH_ORDINAL
    if isinstance(value, str):
        with suppress(ValueError):
            return date.fromisoformat(value).toordinal() - EPOCH_ORDINAL
    raise ConfigError(
        f'{shown(value)} is not a date; give a datetime.date or text such as "2027-12-24", '
        'or use AnnualDays("12-24") for every year'
    )


@lru_cache(maxsize=256)
def _shared(days: frozenset[int]) -> frozenset[int]:
    """One copy of equal sets, since thousands of schedules may exclude the same holidays."""
    return days


@lru_cache(maxsize=256)
def _written(days: frozenset[int]) -> tuple[str, ...]:
    return tuple(date_of(day).isoformat() for day in sorted(days))
