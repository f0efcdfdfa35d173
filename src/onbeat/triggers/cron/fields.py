"""The grammar of a single cron field."""

import re
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from onbeat._core.errors import ConfigError, short_repr
from onbeat.triggers.cron.pattern import WEEKDAY_NAMES, MonthDay, Weekday

CronDialect: TypeAlias = Literal["unix", "spring", "quartz", "celery", "aws"]

MONTH_NAMES = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)


@dataclass(frozen=True)
class CronField:
    """One position in an expression: the values that it takes, and how errors describe it."""

    name: str
    low: int
    high: int
    # How many values pass before the field repeats. Ranges wrap around only if it has one.
    cycle: int | None
    names: tuple[str, ...] = ()
    hint: str = ""

    @property
    def remedy(self) -> str:
        return f"use {self.low} to {self.high}{self.hint}"


SECOND = CronField("second", 0, 59, 60)
MINUTE = CronField("minute", 0, 59, 60)
HOUR = CronField("hour", 0, 23, 24)
MONTH = CronField("month", 1, 12, 12, MONTH_NAMES, " or JAN to DEC")
YEAR = CronField("year", 1970, 2199, None)
_DAY_OF_MONTH = CronField("day of month", 1, 31, 31, hint=", L, L-2, LW or 15W")
_DAY_OF_WEEK = CronField("day of week", 0, 7, 7, WEEKDAY_NAMES, " (both Sunday) or SUN to SAT")
# AWS spells each field as Quartz does.
QUARTZ_LIKE = {"quartz": "Quartz", "aws": "AWS"}
_WEEKDAYS_FROM_ONE = {
    dialect: replace(_DAY_OF_WEEK, low=1, hint=f" (in {name} 1 is Sunday) or SUN to SAT")
    for dialect, name in QUARTZ_LIKE.items()
}
UNIX_FIELDS = (MINUTE, HOUR, _DAY_OF_MONTH, MONTH, _DAY_OF_WEEK)

_RANGE = re.compile(r"(?:\*|(?P<start>\w+)(?:-(?P<end>\w+))?)(?:/(?P<step>.*))?", re.ASCII)
_RANDOM_RANGE = re.compile(r"(?P<start>\w*)~(?P<end>\w*)(?:/(?P<step>.*))?", re.ASCII)
_LAST_DAY = re.compile(r"L(?:-([0-9]+))?(W)?", re.ASCII | re.IGNORECASE)
_NEAREST_WORKDAY = re.compile(r"([0-9]+)W", re.ASCII | re.IGNORECASE)
_NTH_WEEKDAY = re.compile(r"(\w+)(?:L|#(.*))", re.ASCII | re.IGNORECASE)

# Shared by all expressions, because most of them select every day.
_PLAIN_DAYS = {day: MonthDay(day) for day in range(1, 32)}


class FieldReader:
    """Reads the fields of one expression in one dialect.

    It takes every spelling that has one obvious meaning. For Spring and Quartz it also records
    whether their own parser would refuse one, since that is what tells the two apart.
    """

    def __init__(self, dialect: CronDialect) -> None:
        self.dialect = dialect
        self.strict = True

    def lenient_in(self, *dialects: CronDialect) -> None:
        """Record that the expression has a spelling that these dialects' own parsers refuse."""
        if self.dialect in dialects:
            self.strict = False

    def numbers(self, field: CronField, text: str) -> tuple[int, ...]:
        """The values that a field selects, in order. The two day fields have their own methods."""
        items = _items(field, text)
        return tuple(sorted({number for item in items for number in self._range(field, item)}))

    def month_days(self, text: str) -> frozenset[MonthDay]:
        items = _items(_DAY_OF_MONTH, "*" if text == "?" else text)
        days: set[MonthDay] = set()
        for item in items:
            if special := self._special_month_day(item):
                if not item.isupper():
                    self.lenient_in("spring")
                if len(items) > 1:
                    self.lenient_in("quartz")
                days.add(special)
            else:
                days.update(_PLAIN_DAYS[day] for day in self._range(_DAY_OF_MONTH, item))
        return frozenset(days)

    def weekdays(self, text: str) -> frozenset[Weekday]:
        field = _WEEKDAYS_FROM_ONE.get(self.dialect, _DAY_OF_WEEK)
        items = _items(field, "*" if text == "?" else text)
        if self.dialect in QUARTZ_LIKE and text.upper() == "L":
            items = ["SAT"]
        days: set[Weekday] = set()
        for item in items:
            if special := self._special_weekday(field, item):
                if len(items) > 1:
                    self.lenient_in("quartz")
                days.add(special)
            else:
                days.update(Weekday((day - field.low) % 7) for day in self._range(field, item))
        return frozenset(days)

    def picked(self, field: CronField, item: str, chance: int) -> str:
        """A random range such as `0~30`, `~` or `~/10`, as the values that `chance` picks."""
        if not (match := _RANDOM_RANGE.fullmatch(item)):
            raise _error(field, item, "is not a random range; write it like 0~30")
        # Sunday is both 0 and 7, and would be picked twice as often.
        high = field.low + (field.cycle or 0) - 1
        start = self._value(field, match["start"], item) if match["start"] else field.low
        end = self._value(field, match["end"], item) if match["end"] else max(start, high)
        values = self._range(field, f"{start}-{end}")
        if match["step"] is not None:
            step = self._step(field, item, match["step"], open_ended=False)
            return ",".join(map(str, values[chance % min(step, len(values)) :: step]))
        if field is _DAY_OF_MONTH:
            # A later day would leave some months out.
            values = [day for day in values if day <= 28] or values[:1]
        return str(values[chance % len(values)])

    def _special_month_day(self, item: str) -> MonthDay | None:
        if nearest := _NEAREST_WORKDAY.fullmatch(item):
            return MonthDay(self._value(_DAY_OF_MONTH, nearest[1], item), nearest_workday=True)
        if last := _LAST_DAY.fullmatch(item):
            days_before, workday = int(last[1] or 0), bool(last[2])
            if days_before > 30:
                raise _error(_DAY_OF_MONTH, item, "counts back too far; use L-1 to L-30")
            if last[1] and (workday or not days_before):
                self.lenient_in("spring")
            return MonthDay(-1 - days_before, nearest_workday=workday)
        return None

    def _special_weekday(self, field: CronField, item: str) -> Weekday | None:
        if item.upper() == "L":
            raise _error(field, item, "needs a weekday; write FRIL for the month's last Friday")
        match = _NTH_WEEKDAY.fullmatch(item)
        if not match:
            return None
        weekday = (self._value(field, match[1], item) - field.low) % 7
        self._refuse_ignored_ending(field, item, match[1])
        if match[2] is None:
            return Weekday(weekday, nth=-1)
        if not _is_number(match[2]) or not 1 <= int(match[2]) <= 5:
            raise _error(field, item, "needs 1 to 5 after the #, as in FRI#2")
        return Weekday(weekday, nth=int(match[2]))

    def _refuse_ignored_ending(self, field: CronField, item: str, value: str) -> None:
        # Celery looks at only the first three letters of a name: its `fri#2` is every Friday.
        if self.dialect == "celery" and not _is_number(value):
            raise _error(
                field, item, f"is plain {value} to Celery, which ignores the rest; write that"
            )

    def _range(self, field: CronField, item: str) -> list[int]:
        """The values of one item, such as `5`, `1-5` or `*/15`."""
        implied_star = self.dialect in QUARTZ_LIKE and item.startswith("/")
        match = _RANGE.fullmatch(f"*{item}" if implied_star else item)
        if not match:
            if "?" in item:
                problem = (
                    "is misplaced: ? stands alone in a day field; check the order of the fields"
                )
                raise _error(field, item, problem)
            if "~" in item:
                raise _error(field, item, "is a random range, which only a crontab has; pick one")
            problem = f"is not a value, a range (a-b) or a step (*/n, a-b/n); {field.remedy}"
            raise _error(field, item, problem)
        spring_weekday = self.dialect == "spring" and field is _DAY_OF_WEEK
        if match["start"] is None:
            # Spring's week begins on Monday, which shows in steps such as */2.
            start = 1 if spring_weekday else field.low
            end = field.high
        else:
            start = end = self._value(field, match["start"], item)
            if match["end"] is not None:
                end = self._value(field, match["end"], item)
            elif match["step"] is not None:
                self._refuse_ignored_ending(field, item, match["start"])
                end = field.high
        step = self._step(field, item, match["step"], open_ended=match["end"] is None)
        if start <= end:
            return list(range(start, end + 1, step))
        if field.cycle is None:
            ending = f"/{step}" if match["step"] else ""
            first = end + (start - end) % step
            raise _error(field, item, f"runs backwards; write {first}-{start}{ending}")
        if not (spring_weekday and start == 7):
            self.lenient_in("spring")
        wrapped = range(start, end + field.cycle + 1, step)
        return [(number - field.low) % field.cycle + field.low for number in wrapped]

    def _step(self, field: CronField, item: str, text: str | None, *, open_ended: bool) -> int:
        if text is None:
            return 1
        if not _is_number(text) or int(text) == 0:
            raise _error(field, item, "has a bad step; put a whole number from 1 up after the /")
        step = int(text)
        if self.dialect in QUARTZ_LIKE and open_ended and step > field.high:
            # */60 minutes and */24 hours still do what they say; */90 would not.
            if step != field.cycle:
                problem = f"has a step above {field.high}; for a longer interval use Every"
                raise _error(field, item, problem)
            self.lenient_in("quartz")
        return step

    def _value(self, field: CronField, text: str, item: str) -> int:
        if _is_number(text):
            if field.low <= int(text) <= field.high:
                return int(text)
            raise _error(field, item, f"is out of range; {field.remedy}")
        for number, name in enumerate(field.names, field.low):
            if len(text) >= 3 and name.upper().startswith(text.upper()):
                if len(text) > 3:
                    self.lenient_in("spring", "quartz")
                spring_sunday = self.dialect == "spring" and name == "Sunday"
                return 7 if spring_sunday else number
        raise _error(field, item, f"is not understood; {field.remedy}")


def _items(field: CronField, text: str) -> list[str]:
    items = text.split(",")
    if "" in (items[0], items[-1]):
        # Without its comma, `0, 30 8 * * *` would be six fields.
        problem = (
            "has an empty item; write a list without spaces, and with commas only between items"
        )
        raise _error(field, text, problem)
    if "" in items:
        raise _error(field, text, "has an empty item; remove the extra comma")
    return items


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit()


def _error(field: CronField, value: str, problem: str) -> ConfigError:
    return ConfigError(f"{field.name} {short_repr(value)} {problem}")
