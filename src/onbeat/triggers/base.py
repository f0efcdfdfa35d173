"""The base classes: `Trigger`, which users declare, and `Schedule`, which the engine reads."""

from abc import ABC, abstractmethod
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache
from typing import Any, ClassVar

from onbeat._core.time import from_epoch, to_epoch
from onbeat.triggers.bitmaps import Firings, midnight_of

# A day inside datetime's range at each end, so that every firing can be shown in every zone.
EARLIEST = to_epoch(datetime(1, 1, 2, tzinfo=UTC), "earliest")
LATEST = to_epoch(datetime(9999, 12, 31, tzinfo=UTC), "latest") - 1


class Schedule(ABC):
    """The firings of a job's triggers, in epoch milliseconds and with every time zone filled in.

    Any integer is a valid argument. Firings lie between `EARLIEST` and `LATEST`.
    """

    # The scheduler's zone, for a schedule that has none of its own. It is not in `data`.
    declared_in: str = "UTC"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self.data == other.data

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.text!r} in {self.timezone}>"

    @abstractmethod
    def next_after(self, ms: int) -> int | None:
        """The first firing later than `ms`."""

    @abstractmethod
    def last_until(self, ms: int) -> int | None:
        """The latest firing at or before `ms`."""

    @abstractmethod
    def count(self, after: int, until: int) -> int:
        """How many firings are later than `after` and no later than `until`."""

    @property
    @abstractmethod
    def data(self) -> dict[str, Any]:
        """The stored form, which `schedule_from_data` reads back."""

    @property
    @abstractmethod
    def text(self) -> str:
        """A short form for listings."""

    @property
    @abstractmethod
    def words(self) -> str:
        """The schedule in plain English."""

    @property
    @abstractmethod
    def zone(self) -> tzinfo:
        """The zone in which the schedule is read."""

    @property
    def timezone(self) -> str:
        """The IANA name of `zone`."""
        return str(self.zone)

    @property
    def has_zone(self) -> bool:
        """Whether the firings follow a zone. If not, `zone` is UTC only as a placeholder."""
        return False

    @property
    def expires(self) -> bool:
        """Whether `At`, `end` or `times` bounds the schedule, or any part of it."""
        return False

    @property
    def parts(self) -> tuple["Schedule", ...]:
        """The schedule of each of its triggers."""
        return (self,)

    @property
    def clock(self) -> str:
        """A name for the local time that the firings follow, or "UTC" if they follow none."""
        return self.timezone if self.has_zone else "UTC"

    def offset_at(self, ms: int) -> int:
        """By how many milliseconds `clock` is ahead of UTC."""
        offset = from_epoch(min(max(ms, EARLIEST), LATEST), self.zone).utcoffset()
        return (offset or timedelta()) // timedelta(milliseconds=1)

    def anchored(self, since: int) -> "Schedule":
        """The schedule as first stored at `since`, with the same `data`.

        With `times` and no `start`, its firings are the first `times` that are later than `since`.
        Until it is anchored, such a schedule ignores `times`.
        """
        return self

    def firings_on(self, day: int) -> Firings:
        """All the firings of a UTC day. A schedule that can fire often has a quicker way."""
        midnight, firings = midnight_of(day), Firings()
        firing = self.next_after(midnight - 1)
        while firing is not None and firing < midnight_of(day + 1):
            second, millisecond = divmod(firing - midnight, 1000)
            firings.add(millisecond, 1 << second)
            firing = self.next_after(firing)
        return firings


class UnlimitedSchedule(Schedule):
    """The schedule of one trigger before `start`, `end`, `times` and `exclude` are applied."""

    # Whether the firings depend on `zone`.
    is_local: ClassVar[bool] = True
    # Quartz lets only its daily trigger fire exactly at `end`.
    includes_end: ClassVar[bool] = False

    @property
    @abstractmethod
    def phrase(self) -> str:
        """`words` without the zone."""

    @property
    def has_zone(self) -> bool:
        return self.is_local

    @property
    def words(self) -> str:
        return f"{self.phrase}, {self.timezone}" if self.is_local else self.phrase


class Trigger(ABC):
    """The base class of triggers, which say when a job is due.

    Build a `Cron`, `Every`, `At`, `CalendarEvery` or `DailyEvery`, and give it to `Scheduler.job`.
    Triggers are immutable, and equal when their settings are.

    The methods preview a trigger's firings. Their results show the local time of the trigger's
    zone, or of UTC if it has none. They ignore `times` unless the trigger has a `start`.

    >>> from datetime import UTC, datetime
    >>> from onbeat.triggers import Cron
    >>> trigger = Cron("0 8 * * *")
    >>> noon = datetime(2027, 6, 1, 12, tzinfo=UTC)
    >>> print(trigger.previous_before(noon))
    2027-06-01 08:00:00+00:00
    >>> print(trigger.next_after(noon))
    2027-06-02 08:00:00+00:00
    >>> trigger.matches(noon)
    False

    A result's `tzinfo` is a fixed offset, so comparisons work on real time even inside a repeated
    hour. For wall-clock arithmetic, convert it with `astimezone` first.
    """

    def next_after(self, instant: datetime) -> datetime | None:
        """Return the first firing later than `instant`, or None if there is none.

        It raises `ConfigError` unless `instant` is an aware datetime.
        """
        schedule = self._schedule("UTC")
        return _local(schedule.next_after(to_epoch(instant, "instant")), schedule.zone)

    def previous_before(self, instant: datetime) -> datetime | None:
        """Return the last firing earlier than `instant`, or None if there is none.

        It raises `ConfigError` unless `instant` is an aware datetime.
        """
        schedule = self._schedule("UTC")
        ms = to_epoch(instant, "instant")
        until = ms - 1 if _is_whole_millisecond(instant) else ms
        return _local(schedule.last_until(until), schedule.zone)

    def matches(self, instant: datetime) -> bool:
        """Return whether a firing falls exactly on `instant`.

        08:00:30 does not match `0 8 * * *`. It raises `ConfigError` unless `instant` is an aware
        datetime.
        """
        ms = to_epoch(instant, "instant")
        return _is_whole_millisecond(instant) and self._schedule("UTC").count(ms - 1, ms) == 1

    @abstractmethod
    def describe(self) -> str:
        """Return the trigger in plain English, such as "at 08:00 every day"."""

    @abstractmethod
    def _schedule(self, default_timezone: str) -> Schedule:
        """This trigger's schedule, read in `default_timezone` unless it has a zone of its own."""


def _is_whole_millisecond(instant: datetime) -> bool:
    return instant.microsecond % 1000 == 0


def _local(ms: int | None, zone: tzinfo) -> datetime | None:
    if ms is None:
        return None
    local = from_epoch(ms, zone)
    offset, abbreviation = local.utcoffset(), local.tzname()
    assert offset is not None
    # Python compares and subtracts datetimes of one ZoneInfo by wall clock, and one in a repeated
    # hour equals nothing in another zone. With a fixed offset they behave as instants.
    return local.astimezone(_fixed_zone(offset, abbreviation or ""))


@cache
def _fixed_zone(offset: timedelta, abbreviation: str) -> timezone:
    return UTC if abbreviation == "UTC" else timezone(offset, abbreviation)
