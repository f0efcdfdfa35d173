"""The triggers that fire at an interval of elapsed time: `Every` and `DailyEvery`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, timedelta, tzinfo
from functools import lru_cache
from math import lcm
from typing import Any, Literal, Self, TypeAlias, get_args
from zoneinfo import ZoneInfo

from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.time import DAY, Duration, format_millis, to_millis
from onbeat.triggers.base import EARLIEST, LATEST, Schedule, UnlimitedSchedule
from onbeat.triggers.bitmaps import WHOLE_DAY, Firings, day_of, midnight_of
from onbeat.triggers.inputs import (
    InstantLike,
    TimeOfDay,
    format_weekdays,
    read_time,
    read_weekdays,
    read_zone,
    zone_name,
)
from onbeat.triggers.limits import (
    Exclude,
    FiringFilter,
    LimitedTrigger,
    TriggerLimits,
    stored_limits,
)
from onbeat.triggers.offsets import first_reaching, span_at, weekday_of
from onbeat.triggers.words import (
    amount_words,
    duration_amounts,
    every,
    format_time,
    listed,
    weekday_ranges,
)

EveryMode: TypeAlias = Literal["grid", "after-start", "after-finish"]
PacedMode: TypeAlias = Literal["after-start", "after-finish"]

_SHORTEST_INTERVAL_MS = 10


@dataclass(frozen=True, init=False, repr=False)
class Every(LimitedTrigger):
    """Fires each time that an interval has elapsed.

    >>> from datetime import UTC, datetime
    >>> from onbeat.triggers import Every
    >>> print(Every("5m").next_after(datetime(2027, 6, 1, 9, 2, tzinfo=UTC)))
    2027-06-01 09:05:00+00:00
    >>> Every("30s", mode="after-finish").describe()
    '30 seconds after each run finishes'

    On the default grid, "1w" fires on Thursdays at midnight UTC, because 1970 began on one.

    Args:
        interval: A `timedelta`, seconds, or text such as "1h30m". It must be 10 ms or longer.
        mode: "grid" counts from `start`, or else from 1970-01-01 00:00 UTC, so a restart does not
            move the firings. "after-start" and "after-finish" count from the start or the finish of
            the last run, and cannot be combined with other triggers. Their runs never overlap, and
            one that falls in excluded time waits until that ends.
        start: The earliest instant that may fire: an aware datetime, or ISO 8601 text with an
            offset.
        end: No firing falls at or after this instant.
        times: How many firings there are in all, counted from `start`, or else from when the store
            first saw the schedule. Excluded ones do not count.
        exclude: An exclusion, or a list of them. A firing in excluded time is dropped.

    Raises:
        ConfigError: An argument is invalid.
    """

    interval: timedelta
    mode: EveryMode

    def __init__(
        self,
        interval: Duration,
        *,
        mode: EveryMode = "grid",
        start: InstantLike | None = None,
        end: InstantLike | None = None,
        times: int | None = None,
        exclude: Exclude = None,
    ) -> None:
        millis = to_millis(interval, "interval", at_least=_SHORTEST_INTERVAL_MS)
        if mode not in get_args(EveryMode):
            raise ConfigError(
                f"mode={short_repr(mode)} is not a mode of Every; "
                'use "grid", "after-start" or "after-finish"'
            )
        limits = TriggerLimits.read(start, end, times, exclude)
        super().__init__(limits, interval=timedelta(milliseconds=millis), mode=mode)

    @classmethod
    def _from_data(cls, data: dict[str, Any]) -> Self:
        limits = stored_limits(data, interval_ms=int, mode=str)
        return cls(f"{data['interval_ms']}ms", mode=data["mode"], **limits)

    def __repr__(self) -> str:
        mode = None if self.mode == "grid" else self.mode
        return self._repr_with(format_millis(self._interval_ms), mode=mode)

    def describe(self) -> str:
        if self.mode == "grid":
            return super().describe()
        return PacedSchedule(self.mode, self._interval_ms, self._limits).words

    @property
    def _interval_ms(self) -> int:
        return self.interval // timedelta(milliseconds=1)

    def _unlimited_schedule(self, timezone: str) -> UnlimitedSchedule:
        return GridSchedule(self._interval_ms, self._limits.start or 0)

    def _schedule(self, default_timezone: str) -> Schedule:
        if self.mode == "grid":
            return super()._schedule(default_timezone)
        return PacedSchedule(
            self.mode, self._interval_ms, self._limits.with_default_zone(default_timezone)
        )


class GridSchedule(UnlimitedSchedule):
    """Evenly spaced firings, on a grid that no restart moves.

    `origin` is any one firing. `data` leaves it out, because it is stored as the trigger's `start`.
    """

    is_local = False

    def __init__(self, interval_ms: int, origin: int = 0) -> None:
        self.interval_ms = interval_ms
        self._origin = origin

    def next_after(self, ms: int) -> int | None:
        firing = self._floor(max(ms, EARLIEST - 1)) + self.interval_ms
        return firing if firing <= LATEST else None

    def last_until(self, ms: int) -> int | None:
        firing = self._floor(min(ms, LATEST))
        return firing if firing >= EARLIEST else None

    def count(self, after: int, until: int) -> int:
        after, until = max(after, EARLIEST - 1), min(until, LATEST)
        return max(0, (self._floor(until) - self._floor(after)) // self.interval_ms)

    def firings_on(self, day: int) -> Firings:
        first = (self._origin - midnight_of(day)) % self.interval_ms
        # The grid returns to the same millisecond of a second after this long.
        period = lcm(self.interval_ms, 1000)
        bitmap = _every_nth_second(period // 1000)
        return Firings(
            (firing % 1000, (bitmap << (firing // 1000)) & WHOLE_DAY)
            for firing in range(first, min(first + period, DAY), self.interval_ms)
        )

    def _floor(self, ms: int) -> int:
        """The last point of the grid at or before `ms`."""
        return ms - (ms - self._origin) % self.interval_ms

    @property
    def data(self) -> dict[str, Any]:
        return {"kind": "every", "interval_ms": self.interval_ms, "mode": "grid"}

    @property
    def text(self) -> str:
        return f"every {format_millis(self.interval_ms)}"

    @property
    def phrase(self) -> str:
        return every(duration_amounts(self.interval_ms))

    @property
    def zone(self) -> tzinfo:
        return UTC


@lru_cache(maxsize=256)
def _every_nth_second(step: int) -> int:
    """The bitmap of every `step`th second of a day."""
    bitmap = 1
    while step < DAY // 1000:
        bitmap |= bitmap << step
        step *= 2
    return bitmap & WHOLE_DAY


class PacedSchedule(Schedule):
    """The schedule of an `Every` trigger that counts from the last run.

    It has no firings of its own, because only the engine knows when that run was. The engine places
    each run, and counts the runs against `times`.
    """

    def __init__(self, mode: PacedMode, interval_ms: int, limits: TriggerLimits) -> None:
        self.mode = mode
        self.interval_ms = interval_ms
        self.times = limits.times
        self._limits = limits
        # Excluded time always ends on a whole second.
        self._seconds = FiringFilter(GridSchedule(1000), limits)

    def earliest_from(self, ms: int) -> int | None:
        """The first instant at or after `ms` that `start`, `end` and the exclusions allow."""
        ms = max(ms, self._seconds.first)
        return ms if self._seconds.allows(ms) else self._seconds.next_after(ms)

    def next_after(self, ms: int) -> int | None:
        """A preview: the first run if `start` is ahead, else the one after a run at `ms`."""
        start = self._limits.start
        ahead = start is not None and start > ms
        return self.earliest_from(ms if ahead else ms + self.interval_ms)

    def last_until(self, ms: int) -> int | None:
        return None

    def count(self, after: int, until: int) -> int:
        return 0

    @property
    def expires(self) -> bool:
        return self._limits.expires

    @property
    def data(self) -> dict[str, Any]:
        own = {"kind": "every", "interval_ms": self.interval_ms, "mode": self.mode}
        return own | self._limits.data

    @property
    def text(self) -> str:
        lead = f"every {format_millis(self.interval_ms)} {self.mode.replace('-', ' ')}"
        return self._limits.text(lead, UTC)

    @property
    def words(self) -> str:
        interval = amount_words(duration_amounts(self.interval_ms))
        event = "starts" if self.mode == "after-start" else "finishes"
        return self._limits.words(f"{interval} after each run {event}", None)

    @property
    def zone(self) -> tzinfo:
        return UTC


@dataclass(frozen=True, init=False, repr=False)
class DailyEvery(LimitedTrigger):
    """Fires at an interval during certain hours of each chosen day.

    It fires as those hours begin, and then each `interval` until they end. Hours that cross
    midnight belong to the day on which they begin.

    >>> from datetime import UTC, datetime
    >>> from onbeat.triggers import DailyEvery
    >>> poll = DailyEvery("15m", between=("09:00", "17:00"), weekdays="MON-FRI")
    >>> friday_evening = datetime(2027, 6, 4, 18, tzinfo=UTC)
    >>> print(poll.next_after(friday_evening))
    2027-06-07 09:00:00+00:00

    Args:
        interval: A `timedelta`, seconds, or text such as "15m", from 10 ms to 24 hours.
        between: The first and the last time of day that may fire, as `datetime.time` values or
            text.
        weekdays: Names, ranges or a list of them, such as "MON-FRI". Numbers are refused.
        timezone: An IANA name, a `ZoneInfo` or `datetime.UTC`. The default is the scheduler's zone,
            or UTC outside a job.
        start: The earliest instant that may fire: an aware datetime, or ISO 8601 text with an
            offset.
        end: The last instant that may fire. Other triggers do not fire at their `end`.
        times: How many firings there are in all, counted from `start`, or else from when the store
            first saw the schedule. Excluded ones do not count.
        exclude: An exclusion, or a list of them. A firing in excluded time is dropped.

    Raises:
        ConfigError: An argument is invalid.
    """

    interval: timedelta
    _between: tuple[int, int]
    _weekdays: frozenset[int]

    def __init__(
        self,
        interval: Duration,
        *,
        between: Sequence[TimeOfDay] = ("00:00", "23:59:59"),
        weekdays: str | Iterable[str] = "MON-SUN",
        timezone: str | tzinfo | None = None,
        start: InstantLike | None = None,
        end: InstantLike | None = None,
        times: int | None = None,
        exclude: Exclude = None,
    ) -> None:
        millis = to_millis(interval, "interval", at_least=_SHORTEST_INTERVAL_MS)
        if millis > DAY:
            raise ConfigError(
                f"interval={short_repr(interval)} is longer than a day; "
                "use 24h or less, or CalendarEvery"
            )
        if not isinstance(between, tuple | list) or len(between) != 2:
            raise ConfigError(
                f"between={short_repr(between)} is not a pair of times; "
                'write it like ("09:00", "17:00")'
            )
        super().__init__(
            TriggerLimits.read(start, end, times, exclude, includes_end=True),
            zone_name(timezone),
            interval=timedelta(milliseconds=millis),
            _between=tuple(read_time(value, "between") for value in between),
            _weekdays=read_weekdays(weekdays),
        )

    @classmethod
    def _from_data(cls, data: dict[str, Any]) -> Self:
        limits = stored_limits(data, interval_ms=int, between=list, weekdays=str, timezone=str)
        own = {name: data[name] for name in ("between", "weekdays", "timezone")}
        return cls(f"{data['interval_ms']}ms", **own, **limits)

    def __repr__(self) -> str:
        return self._repr_with(
            format_millis(self._interval_ms),
            between=tuple(map(format_time, self._between)),
            weekdays=format_weekdays(self._weekdays) if len(self._weekdays) < 7 else None,
        )

    @property
    def _interval_ms(self) -> int:
        return self.interval // timedelta(milliseconds=1)

    def _unlimited_schedule(self, timezone: str) -> UnlimitedSchedule:
        return DailySchedule(self._interval_ms, self._between, self._weekdays, read_zone(timezone))


class DailySchedule(UnlimitedSchedule):
    """The schedule of a `DailyEvery` trigger.

    When the clocks change, each day's hours open and close as fixed cron times fire. Between the
    two, the interval is elapsed time.
    """

    includes_end = True

    def __init__(
        self, interval_ms: int, between: tuple[int, int], weekdays: frozenset[int], zone: ZoneInfo
    ) -> None:
        self._interval_ms = interval_ms
        self._between = between
        self._weekdays = weekdays
        self._zone = zone
        self._opens, self._closes = between[0] * 1000, between[1] * 1000
        if self._closes < self._opens:
            self._closes += DAY

    def next_after(self, ms: int) -> int | None:
        ms = min(max(ms, EARLIEST - 1), LATEST)
        day = self._local_day(ms) - 2
        while not (later := _after(self._firings_of(day), ms)):
            day += 1
        return later[0] if later[0] <= LATEST else None

    def last_until(self, ms: int) -> int | None:
        ms = min(max(ms, EARLIEST - 1), LATEST)
        day = self._local_day(ms) + 1
        while not (earlier := _until(self._firings_of(day), ms)):
            day -= 1
        return earlier[-1] if earlier[-1] >= EARLIEST else None

    def count(self, after: int, until: int) -> int:
        return sum(map(len, self._firings_by_day(max(after, EARLIEST - 1), min(until, LATEST))))

    def firings_on(self, day: int) -> Firings:
        midnight, firings = midnight_of(day), Firings()
        for stretch in filter(None, self._firings_by_day(midnight - 1, midnight + DAY - 1)):
            grid = GridSchedule(self._interval_ms, stretch[0]).firings_on(day)
            firings.merge(grid.between(stretch[0] - midnight, stretch[-1] - midnight))
        return firings

    def _firings_by_day(self, after: int, until: int) -> Iterable[range]:
        if after >= until:
            return ()
        days = range(self._local_day(after) - 2, self._local_day(until) + 2)
        return (_until(_after(self._firings_of(day), after), until) for day in days)

    def _firings_of(self, day: int) -> range:
        """The firings of the hours that open on this local day."""
        if weekday_of(day) not in self._weekdays:
            return range(0)
        midnight = midnight_of(day)
        stop = first_reaching(self._zone, midnight + self._closes) + 1
        if weekday_of(day + 1) in self._weekdays:
            # One gap may hold both this closing and the next opening, which must not fire twice.
            stop = min(stop, first_reaching(self._zone, midnight + DAY + self._opens))
        return range(first_reaching(self._zone, midnight + self._opens), stop, self._interval_ms)

    def _local_day(self, ms: int) -> int:
        """The local day of `ms`. Searches start beside it, as a clock change may cross midnight."""
        return day_of(ms + span_at(self._zone, ms // 1000).offset * 1000)

    @property
    def data(self) -> dict[str, Any]:
        return {
            "kind": "daily",
            "interval_ms": self._interval_ms,
            "between": list(map(format_time, self._between)),
            "weekdays": format_weekdays(self._weekdays),
            "timezone": self.timezone,
        }

    @property
    def text(self) -> str:
        days = f" {format_weekdays(self._weekdays)}" if len(self._weekdays) < 7 else ""
        opens, closes = map(format_time, self._between)
        return f"every {format_millis(self._interval_ms)} {opens}-{closes}{days}"

    @property
    def phrase(self) -> str:
        opens, closes = map(format_time, self._between)
        overnight = " the next day" if self._closes >= DAY else ""
        words = f"{every(duration_amounts(self._interval_ms))} from {opens} to {closes}{overnight}"
        if len(self._weekdays) == 7:
            return words
        days = listed(weekday_ranges(self._weekdays))
        return f"{words}, opening on {days}" if overnight else f"{words} on {days}"

    @property
    def zone(self) -> ZoneInfo:
        return self._zone


def _after(firings: range, ms: int) -> range:
    return firings[max(0, (ms - firings.start) // firings.step + 1) :]


def _until(firings: range, ms: int) -> range:
    return firings[: max(0, (ms - firings.start) // firings.step + 1)]
