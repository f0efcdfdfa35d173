"""The exclusions that users build, and how an exclusion is read back from its stored form."""

import copy
import re
import warnings
from calendar import monthrange
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import MAXYEAR, MINYEAR, date, datetime, tzinfo
from functools import lru_cache
from typing import Any

from onbeat._core.errors import ConfigError, short_repr
from onbeat.triggers.bitmaps import seconds_between
from onbeat.triggers.cron.dialects import read_cron
from onbeat.triggers.cron.fields import MONTH_NAMES, CronDialect
from onbeat.triggers.cron.pattern import MonthDay, Pattern, bitmap_of
from onbeat.triggers.exclusions.base import DEEPEST, AllOf, AnyOf, ClockExclusion, Exclusion, Not
from onbeat.triggers.inputs import (
    TimeOfDay,
    check_fields,
    cron_zone_name,
    flattened,
    format_weekdays,
    read_time,
    read_weekdays,
    reader_for,
)
from onbeat.triggers.offsets import EPOCH_ORDINAL, SECONDS_PER_DAY, date_of, weekday_of
from onbeat.triggers.words import (
    consecutive,
    format_time,
    listed,
    month_day_words,
    pattern_words,
    ranges,
    weekday_ranges,
)

# Fixed, not counted from today: the stored dates would change, and look like a new definition.
HOLIDAY_YEARS = range(2000, 2100)

_MOST_SHOWN = 6
_WHOLE_MINUTE = tuple(range(60))

# Annual days are kept as ordinals of this leap year, so that 29 February has one.
_YEAR = 2000
_NEW_YEAR, _YEARS_END = date(_YEAR, 1, 1).toordinal(), date(_YEAR, 12, 31).toordinal()
_ANNUAL = re.compile(r"([0-9]{2}-[0-9]{2})(?:\.\.([0-9]{2}-[0-9]{2}))?")


@dataclass(frozen=True, init=False, repr=False)
class Dates(ClockExclusion):
    """Excludes particular days.

    >>> from onbeat.triggers import Dates
    >>> Dates("2027-12-24", "2027-12-31").describe()
    'on 2027-12-24 and 2027-12-31'

    A `holidays` object is stored as its dates for all of `years`, which is about 17 kB for a dozen
    holidays a year over the century. One made with `expand=False` gives just the dates that it
    holds. An upgrade of that package can change a date, and so the job's definition. For some
    countries it knows the movable holidays for only part of the century.

    Args:
        dates: `datetime.date` values, ISO 8601 text, collections of those, or objects of the
            `holidays` package.
        years: The years whose dates a `holidays` object stands for; 2000 to 2099 by default.
        timezone: The zone whose clock is meant. The default is the trigger's, or else the
            scheduler's.

    Raises:
        ConfigError: A value is no date or has a time of day, or another argument is invalid.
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
                f"years={short_repr(years)} is not a range of years; "
                "give one such as range(2026, 2050)"
            )
        days = frozenset(_read_day(item) for value in dates for item in _items(value, years))
        super().__init__(timezone, _days=_interned(days))

    def __repr__(self) -> str:
        if len(self._days) <= _MOST_SHOWN:
            return super().__repr__()
        zone = f", timezone={self.timezone!r}" if self.timezone else ""
        return f"Dates(<{self._summary}>{zone})"

    def _covers(self, day: int) -> bool:
        return day in self._days

    @property
    def _arguments(self) -> list[Any]:
        return list(_iso_dates(self._days))

    @property
    def _phrase(self) -> str:
        if len(self._days) > _MOST_SHOWN:
            return f"on {self._summary}"
        return f"on {listed(_iso_dates(self._days) or ['no date'])}"

    @property
    def _summary(self) -> str:
        dates = _iso_dates(self._days)
        return f"{len(dates):,} dates from {dates[0]} to {dates[-1]}"


@dataclass(frozen=True, init=False, repr=False)
class DateRange(ClockExclusion):
    """Excludes the days from `first` to `last`, both included.

    >>> from onbeat.triggers import DateRange
    >>> DateRange("2027-08-01", "2027-08-14").describe()
    'from 2027-08-01 to 2027-08-14'

    Args:
        first, last: `datetime.date` values, or ISO 8601 text.
        timezone: The zone whose clock is meant. The default is the trigger's, or else the
            scheduler's.

    Raises:
        ConfigError: A date or the zone is invalid, or `last` is before `first`.
    """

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
        f'{short_repr(value)} is not a date; give a datetime.date or text such as "2027-12-24", '
        'or use AnnualDays("12-24") for every year'
    )


@lru_cache(maxsize=256)
def _interned(days: frozenset[int]) -> frozenset[int]:
    """One copy of equal sets, since thousands of schedules may exclude the same holidays."""
    return days


@lru_cache(maxsize=256)
def _iso_dates(days: frozenset[int]) -> tuple[str, ...]:
    return tuple(date_of(day).isoformat() for day in sorted(days))


@dataclass(frozen=True, init=False, repr=False)
class AnnualDays(ClockExclusion):
    """Excludes the same days in every year.

    >>> from onbeat.triggers import AnnualDays
    >>> AnnualDays("05-01", "12-24..01-02").describe()
    'on 1 May and 24 December to 2 January'

    Args:
        days: Days such as "12-25", month first, ranges of them, or collections of those. A range
            includes both ends, and may cross New Year.
        timezone: The zone whose clock is meant. The default is the trigger's, or else the
            scheduler's.

    Raises:
        ConfigError: No day is given, or a day or the zone is invalid.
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
        stretches = (sorted({first, last}) for first, last in consecutive(self._days))
        return ["..".join(f"{date.fromordinal(day):%m-%d}" for day in ends) for ends in stretches]

    @property
    def _phrase(self) -> str:
        days = set(self._days)
        if _YEARS_END in days and len(days) < 366:
            # Describe a range across New Year as one, by moving its January part to the end.
            day = _NEW_YEAR
            while day in days:
                days.remove(day)
                days.add(day + 366)
                day += 1
        return f"on {listed(ranges(days, _annual_name))}"


def _read_annual(value: object) -> Iterable[int]:
    if isinstance(value, str) and (match := _ANNUAL.fullmatch(value)):
        with suppress(ValueError):
            ends = (match[1], match[2] or match[1])
            first, last = (date.fromisoformat(f"{_YEAR}-{end}").toordinal() for end in ends)
            if first <= last:
                return range(first, last + 1)
            return [*range(first, _YEARS_END + 1), *range(_NEW_YEAR, last + 1)]
    raise ConfigError(
        f"{short_repr(value)} is not a day of the year; "
        'write the month first, as in "12-25", or a range such as "12-24..01-02"'
    )


def _annual_name(ordinal: int) -> str:
    day = date.fromordinal(_NEW_YEAR + (ordinal - _NEW_YEAR) % 366)
    return f"{day.day} {MONTH_NAMES[day.month - 1]}"


@dataclass(frozen=True, init=False, repr=False)
class MonthDays(ClockExclusion):
    """Excludes the same days in every month.

    >>> from onbeat.triggers import MonthDays
    >>> MonthDays(15, "last").describe()
    'on the 15th and the last day of the month'

    Args:
        days: Numbers from 1 to 31, or collections of them. "last" or -1 is the last day, and -2 the
            one before.
        timezone: The zone whose clock is meant. The default is the trigger's, or else the
            scheduler's.

    Raises:
        ConfigError: No day is given, or a day or the zone is invalid.
    """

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


def _read_month_day(value: object) -> int:
    if isinstance(value, str) and value.lower() in ("last", "l"):
        return -1
    if type(value) is int and 1 <= abs(value) <= 31:
        return value
    raise ConfigError(
        f"{short_repr(value)} is not a day of the month; "
        'use 1 to 31, "last", or -1 to -31 to count from the end'
    )


@dataclass(frozen=True, init=False, repr=False)
class Weekdays(ClockExclusion):
    """Excludes the same days in every week.

    >>> from onbeat.triggers import Weekdays
    >>> Weekdays("SAT", "SUN").describe()
    'on Saturday and Sunday'

    Args:
        days: Names, ranges such as "FRI-MON", or collections of those. Numbers are refused, because
            Python, cron and Quartz each number the days differently.
        timezone: The zone whose clock is meant. The default is the trigger's, or else the
            scheduler's.

    Raises:
        ConfigError: No day is given, or a day or the zone is invalid.
    """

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


@dataclass(frozen=True, init=False, repr=False)
class TimeRange(ClockExclusion):
    """Excludes each day from `start` until just before `end`. It may cross midnight.

    >>> from onbeat.triggers import TimeRange
    >>> TimeRange("22:00", "06:00").describe()
    'from 22:00 until 06:00'

    Args:
        start, end: `datetime.time` values in whole seconds, or text such as "22:00".
        timezone: The zone whose clock is meant. The default is the trigger's, or else the
            scheduler's.

    Raises:
        ConfigError: A time or the zone is invalid, or the two times are equal.
    """

    _kind = "time-range"

    _start: int
    _end: int

    def __init__(
        self, start: TimeOfDay, end: TimeOfDay, *, timezone: str | tzinfo | None = None
    ) -> None:
        first, after = read_time(start, "start"), read_time(end, "end")
        if first == after:
            raise ConfigError(
                f"the time range starts and ends at {short_repr(format_time(first))}; "
                "give a different end, or use Weekdays or Dates for whole days"
            )
        super().__init__(timezone, _start=first, _end=after)

    @property
    def _times(self) -> int:
        if self._start < self._end:
            return seconds_between(self._start, self._end - 1)
        return seconds_between(self._start, SECONDS_PER_DAY) | seconds_between(0, self._end - 1)

    @property
    def _arguments(self) -> list[Any]:
        return [format_time(self._start), format_time(self._end)]

    @property
    def _phrase(self) -> str:
        return f"from {format_time(self._start)} until {format_time(self._end)}"


@dataclass(frozen=True, init=False, repr=False)
class CronPattern(ClockExclusion):
    """Excludes each second that a cron expression matches, or each minute if it has no seconds.

    >>> from onbeat.triggers import CronPattern
    >>> CronPattern("* 0-7 * * MON").describe()
    'every minute from 00:00 to 07:59 on Monday'

    Args:
        expression, dialect: The same as those of `Cron`.
        timezone: The zone whose clock is meant. The default is the trigger's, or else the
            scheduler's.

    Raises:
        ConfigError: An argument is invalid.
    """

    _kind = "cron-pattern"

    expression: str
    dialect: CronDialect
    _pattern: Pattern = field(compare=False)

    def __init__(
        self, expression: str, dialect: str | None = None, timezone: str | tzinfo | None = None
    ) -> None:
        parsed = read_cron(expression, dialect)
        super().__init__(
            cron_zone_name(parsed.timezone, timezone),
            expression=parsed.expression,
            dialect=parsed.dialect,
            _pattern=parsed.pattern,
        )

    def _covers(self, day: int) -> bool:
        return self._pattern.matches_day(day)

    @property
    def _times(self) -> int:
        times = self._pattern.times
        has_seconds = self.dialect != "aws" and len(self.expression.split()) > 5
        return bitmap_of(times if has_seconds else replace(times, seconds=_WHOLE_MINUTE))

    @property
    def _arguments(self) -> list[Any]:
        return [self.expression, self.dialect]

    @property
    def _phrase(self) -> str:
        return pattern_words(self._pattern)


_TAKE_TWO_VALUES = (DateRange, TimeRange, CronPattern)
_KINDS: dict[str, Callable[..., Exclusion]] = {
    "not": Not,
    **{cls._kind: cls.of for cls in (AnyOf, AllOf)},
    **{cls._kind: cls for cls in (Dates, AnnualDays, MonthDays, Weekdays, *_TAKE_TWO_VALUES)},
}


def exclusion_from_data(data: Any, depth: int = 0) -> Exclusion:
    """Read back an exclusion's stored form, or raise `ConfigError`."""
    build = reader_for(data, _KINDS, "exclusion")
    if depth > DEEPEST:
        raise _malformed(data)
    if build is Not:
        check_fields(data, "exclusion", part=dict)
        return ~exclusion_from_data(data["part"], depth + 1)
    if data["kind"] in (AnyOf._kind, AllOf._kind):
        check_fields(data, "exclusion", parts=list)
        if len(data["parts"]) < 2:
            raise _malformed(data)
        return build(*(exclusion_from_data(part, depth + 1) for part in data["parts"]))
    check_fields(data, "exclusion", values=list, timezone=str)
    values = data["values"]
    if not set(map(type, values)) <= {str, int} or (build in _TAKE_TWO_VALUES and len(values) != 2):
        raise _malformed(data)
    return build(*values, timezone=data["timezone"])


def _malformed(data: object) -> ConfigError:
    return ConfigError(
        f"the stored exclusion {short_repr(data)} is malformed; declare the job again"
    )
