"""Which days of a month the two day fields select. Weekdays run from 0, Sunday, to 6."""

from dataclasses import dataclass

_SUNDAY, _SATURDAY = 0, 6
WEEKDAY_NAMES = ("Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
_ORDINALS = {1: "first", 2: "second", 3: "third", 4: "fourth", 5: "fifth", -1: "last"}

# All that the day fields need to know of a month: its length, and the weekday of its 1st.
MONTH_SHAPES = tuple((length, weekday) for length in range(28, 32) for weekday in range(7))


@dataclass(frozen=True, slots=True)
class MonthDay:
    """`15`, `15W`, `L`, `L-2` or `L-2W`. A negative `day` counts from the end: -1 is the last."""

    day: int
    nearest_workday: bool = False

    def select(self, length: int, first_weekday: int) -> tuple[int, ...]:
        day = self.day if self.day > 0 else length + 1 + self.day
        if not 1 <= day <= length:
            return ()
        weekday = (first_weekday + day - 1) % 7
        if self.nearest_workday and weekday == _SATURDAY:
            day += -1 if day > 1 else 2
        elif self.nearest_workday and weekday == _SUNDAY:
            day += 1 if day < length else -2
        return (day,)


@dataclass(frozen=True, slots=True, order=True)
class Weekday:
    """`FRI`, `FRI#2` or `FRIL`. `nth` is 0 for every such day of the month, and -1 for the last."""

    weekday: int
    nth: int = 0

    def select(self, length: int, first_weekday: int) -> tuple[int, ...]:
        days = tuple(range(1 + (self.weekday - first_weekday) % 7, length + 1, 7))
        if self.nth == 0:
            return days
        return days[-1:] if self.nth == -1 else days[self.nth - 1 : self.nth]

    def __str__(self) -> str:
        name = WEEKDAY_NAMES[self.weekday]
        return f"the {_ORDINALS[self.nth]} {name}" if self.nth else name


class DayRule:
    """Both day fields. A day must satisfy the two, or just one of them if `either` is set."""

    __slots__ = ("_by_shape", "either", "month_days", "weekdays")

    def __init__(
        self, month_days: frozenset[MonthDay], weekdays: frozenset[Weekday], *, either: bool
    ) -> None:
        self.month_days = month_days
        self.weekdays = weekdays
        self.either = either
        self._by_shape: dict[tuple[int, int], tuple[int, ...]] = {}

    def select(self, length: int, first_weekday: int) -> tuple[int, ...]:
        """The selected days of a month of this shape, in order."""
        shape = (length, first_weekday)
        days = self._by_shape.get(shape)
        if days is None:
            by_date = {day for item in self.month_days for day in item.select(*shape)}
            by_weekday = {day for item in self.weekdays for day in item.select(*shape)}
            chosen = by_date | by_weekday if self.either else by_date & by_weekday
            days = self._by_shape[shape] = tuple(sorted(chosen))
        return days

    def selects_same_days(self, other: "DayRule") -> bool:
        return all(self.select(*shape) == other.select(*shape) for shape in MONTH_SHAPES)
