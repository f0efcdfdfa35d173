"""The `Cron` trigger, which places a cron pattern in a time zone, daylight saving included."""

from dataclasses import dataclass, field
from datetime import tzinfo
from typing import Any, Self
from zoneinfo import ZoneInfo

from onbeat.triggers.base import EARLIEST, LATEST, UnlimitedSchedule
from onbeat.triggers.bitmaps import Firings, repeated_daily
from onbeat.triggers.cron.dialects import ParsedCron, ParsedInterval, read_cron_or_interval
from onbeat.triggers.cron.fields import CronDialect
from onbeat.triggers.cron.pattern import bitmap_of
from onbeat.triggers.every import GridSchedule
from onbeat.triggers.inputs import InstantLike, cron_zone_name, read_zone
from onbeat.triggers.limits import Exclude, LimitedTrigger, TriggerLimits, stored_limits
from onbeat.triggers.offsets import LARGEST_SHIFT, SECONDS_PER_DAY, Span, span_at, spans_between
from onbeat.triggers.words import pattern_words

_FIRST_SECOND, _LAST_SECOND = EARLIEST // 1000, LATEST // 1000


@dataclass(frozen=True, init=False, repr=False)
class Cron(LimitedTrigger):
    """Fires at the times that a Unix, Spring, Quartz, Celery or AWS cron expression matches.

    When the clocks change, an expression whose minute or hour starts with `*` follows elapsed time.
    Any other fires a skipped time as the gap ends, and a repeated time only once.

    >>> from datetime import UTC, datetime
    >>> from onbeat.triggers import Cron
    >>> report = Cron("0 8 * * MON-FRI", timezone="Europe/Berlin")
    >>> report.describe()
    'at 08:00 on Monday to Friday, Europe/Berlin'
    >>> print(report.next_after(datetime(2027, 6, 5, tzinfo=UTC)))
    2027-06-07 08:00:00+02:00

    Across a change of the clocks, `0 0 0/1 * * ?` counts as 24 fixed times, because it has no star
    in its hour. So it is silent during a repeated hour.

    The weekday `*/2` starts on Monday in Spring, and on Sunday in the others. The minute `*/90` is
    minute 0, but Quartz refuses it. A bare `L` as the weekday is Saturday in Quartz, and is refused
    elsewhere. `15W` and `L-2W` stay within the month, and a month without the day is skipped.
    `@annually` and `@midnight` work too, and `@weekly` is on Sunday. `@reboot` is refused, because
    a cluster has no single start.

    Six fields are tried against the strict grammars of Spring and Quartz first. So `0 0 8 * * 2` is
    Spring's Tuesday, since Quartz requires a `?`. The attribute `dialect` holds the result.

    A spelling that the dialect's own parser refuses is accepted if it has one obvious meaning:

    - A range such as `22-2` or `FRI-MON` wraps around, and a step carries across.
    - A name may have three letters or more, as in `Sept`. Case and white space do not matter.
    - In Unix, `5/15` runs from 5 to the end of the field.
    - In Quartz, each item of `1,L` counts, `*` may stand for `?`, and the minute `*/60` is 0.

    `SUN-SUN` is Sunday, where Spring reads every day. The step in `MON-FRI/2` counts, where Quartz
    ignores it. The Celery dialect refuses `fri#2`, which Celery reads as every Friday. AWS's six
    fields end with the year, and are spelled as in Quartz. `rate(...)` and `@every` count on
    `Every`'s grid, and not from when the schedule was made.

    Args:
        expression: Five, six or seven fields, or a macro such as "@daily". "@every 5m" and
            "rate(5 minutes)" fire as `Every` does. A prefix such as "CRON_TZ=Asia/Tokyo " sets the
            zone.
        dialect: "unix", "spring", "quartz", "celery" or "aws". The first three are detected if it
            is left out, and so is AWS's "cron(...)".
        timezone: An IANA name, a `ZoneInfo` or `datetime.UTC`. The default is the scheduler's zone,
            or UTC outside a job. For AWS it is always UTC, as it is there.
        start: The earliest instant that may fire: an aware datetime, or ISO 8601 text with an
            offset.
        end: No firing falls at or after this instant.
        times: How many firings there are in all, counted from `start`, or else from when the store
            first saw the schedule. Excluded ones do not count.
        exclude: An exclusion, or a list of them. A firing in excluded time is dropped.

    Raises:
        ConfigError: An argument is invalid, or no dialect is given and the expression means
            different days in Spring and Quartz. So too if it has a zone prefix, and means other
            days in robfig/cron.
    """

    expression: str
    dialect: CronDialect
    _parsed: ParsedCron | ParsedInterval = field(compare=False)

    def __init__(
        self,
        expression: str,
        dialect: str | None = None,
        timezone: str | tzinfo | None = None,
        *,
        start: InstantLike | None = None,
        end: InstantLike | None = None,
        times: int | None = None,
        exclude: Exclude = None,
    ) -> None:
        parsed = read_cron_or_interval(expression, dialect)
        zone = cron_zone_name(parsed.timezone, timezone)
        if zone is None and parsed.dialect == "aws" and isinstance(parsed, ParsedCron):
            zone = "UTC"
        super().__init__(
            TriggerLimits.read(start, end, times, exclude),
            zone,
            expression=parsed.expression,
            dialect=parsed.dialect,
            _parsed=parsed,
        )

    @classmethod
    def _from_data(cls, data: dict[str, Any]) -> Self:
        limits = stored_limits(data, expression=str, dialect=str, timezone=str)
        return cls(data["expression"], data["dialect"], data["timezone"], **limits)

    def __repr__(self) -> str:
        return self._repr_with(self.expression, dialect=self.dialect)

    def _unlimited_schedule(self, timezone: str) -> UnlimitedSchedule:
        if isinstance(self._parsed, ParsedInterval):
            return GridSchedule(self._parsed.interval_ms, self._limits.start or 0)
        return CronSchedule(self._parsed, read_zone(timezone))


class CronSchedule(UnlimitedSchedule):
    """The schedule of a `Cron` trigger. It searches one span of constant offset at a time.

    A pattern that follows elapsed time fires whenever the clock shows a match. One with fixed times
    fires when the clock first reaches or passes a match: so skipped times fire together as the gap
    ends, and repeated ones do not fire again.
    """

    def __init__(self, parsed: ParsedCron, zone: ZoneInfo) -> None:
        self._parsed = parsed
        self._pattern = parsed.pattern
        self._zone = zone

    def next_after(self, ms: int) -> int | None:
        start = max(ms // 1000 + 1, _FIRST_SECOND)
        while start <= _LAST_SECOND:
            span = span_at(self._zone, start)
            wall = self._pattern.first_from(self._first_wall(span, start))
            if wall is not None and wall - span.offset <= span.last:
                firing = max(wall - span.offset, span.first)
                return firing * 1000 if firing <= _LAST_SECOND else None
            if span.last - start < LARGEST_SHIFT:
                # The clock may soon go back, and show times that this search began after.
                start = span.last + 1
            elif wall is None:
                return None
            else:
                start = max(span.last + 1, wall - SECONDS_PER_DAY)
        return None

    def last_until(self, ms: int) -> int | None:
        end = min(ms // 1000, _LAST_SECOND)
        while end >= _FIRST_SECOND:
            span = span_at(self._zone, end)
            wall = self._pattern.last_until(end + span.offset)
            if wall is not None and wall >= self._first_wall(span, span.first):
                firing = max(wall - span.offset, span.first)
                return firing * 1000 if firing >= _FIRST_SECOND else None
            if end - span.first < LARGEST_SHIFT:
                # The clock may have shown later times than this before it went back.
                end = span.first - 1
            elif wall is None:
                return None
            else:
                end = min(span.first - 1, wall + SECONDS_PER_DAY)
        return None

    def count(self, after: int, until: int) -> int:
        start, end = max(after // 1000 + 1, _FIRST_SECOND), min(until // 1000, _LAST_SECOND)
        total = 0
        while start <= end:
            span = span_at(self._zone, start)
            first_wall, start_wall = self._first_wall(span, start), start + span.offset
            if first_wall < start_wall:
                # The skipped times, and the one that ends the gap, are a single firing.
                total += min(1, self._pattern.count(first_wall, start_wall))
                first_wall = start_wall + 1
            total += self._pattern.count(first_wall, min(end, span.last) + span.offset)
            start = span.last + 1
        return total

    def firings_on(self, day: int) -> Firings:
        pattern, midnight, bitmap = self._pattern, day * SECONDS_PER_DAY, 0
        times = bitmap_of(pattern.times)
        for span, first, last in spans_between(
            self._zone, midnight, midnight + SECONDS_PER_DAY - 1
        ):
            first_wall, start_wall = self._first_wall(span, first), first + span.offset
            if first_wall < start_wall and pattern.count(first_wall, start_wall):
                bitmap |= 1 << (first - midnight)
            first_wall = max(first_wall, start_wall)
            matches = repeated_daily(times, pattern.matches_day, first_wall, last + span.offset)
            bitmap |= matches << (first_wall - span.offset - midnight)
        return Firings({0: bitmap})

    def _first_wall(self, span: Span, start: int) -> int:
        """The earliest wall time that can fire in this span at `start` or later."""
        if not self._pattern.fixed_time:
            return start + span.offset
        if start == span.first:
            return span.first_new_wall
        return max(start + span.offset, span.first_new_wall)

    @property
    def data(self) -> dict[str, Any]:
        return {
            "kind": "cron",
            "expression": self._parsed.expression,
            "dialect": self._parsed.dialect,
            "timezone": self.timezone,
        }

    @property
    def text(self) -> str:
        return self._parsed.expression

    @property
    def phrase(self) -> str:
        return pattern_words(self._pattern)

    @property
    def zone(self) -> ZoneInfo:
        return self._zone
