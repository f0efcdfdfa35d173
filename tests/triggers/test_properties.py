"""Cron against two independent oracles: a plain scan of the clock, and cronsim."""

import calendar
from bisect import bisect_right
from datetime import date, datetime, timedelta
from functools import cache
from itertools import islice

import pytest
from cronsim import CronSim
from hypothesis import given, settings
from hypothesis import strategies as st

from onbeat._core.errors import ConfigError
from onbeat.triggers import Cron
from onbeat.triggers.inputs import read_zone
from onbeat.triggers.schedule import schedule_from_data, schedule_of
from tests.support.texts import ANY_TEXT
from tests.triggers.listing import at, between, upcoming

MINUTE = timedelta(minutes=1)


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, database=None, deadline=None)


def field(*likely, low, high):
    """A field's text, with the values that it stands for."""
    everything = range(low, high + 1)
    value = st.sampled_from([*likely * 8, *everything])
    return st.one_of(
        st.sets(value, min_size=1, max_size=4).map(lambda s: (",".join(map(str, s)), s)),
        st.sampled_from([1, 2, 7, 15]).map(lambda n: (f"*/{n}", set(everything[::n]))),
        st.lists(value, min_size=2, max_size=2)
        .map(sorted)
        .map(lambda ends: (f"{ends[0]}-{ends[1]}", set(range(ends[0], ends[1] + 1)))),
    )


CLOCK_CHANGES = [
    ("America/New_York", "2027-03-14T07:00Z"),
    ("America/New_York", "2027-11-07T06:00Z"),
    ("Australia/Lord_Howe", "2027-10-02T15:30Z"),
    ("Australia/Lord_Howe", "2027-04-03T15:00Z"),
    ("America/Santiago", "2027-09-05T04:00Z"),  # Midnight is skipped.
    ("America/Santiago", "2027-04-04T03:00Z"),  # The clock goes back into yesterday.
    ("Antarctica/Troll", "2027-10-31T01:00Z"),  # Two hours repeat.
    ("Pacific/Apia", "2011-12-30T10:00Z"),  # A whole day is skipped.
    ("Pacific/Kwajalein", "1969-09-30T13:00Z"),  # 23 hours repeat.
]


@cache
def clock_readings(zone, change):
    """For each minute around a change: its epoch time, the time shown, and times newly reached."""
    readings, reached = [], None
    for n in range(-26 * 60, 26 * 60):
        instant = at(change) + n * MINUTE
        wall = instant.astimezone(read_zone(zone)).replace(tzinfo=None)
        reached, new = reached or wall - MINUTE, []
        while reached < wall:
            reached += MINUTE
            new.append(reached)
        readings.append((int(instant.timestamp()) * 1000, wall, new))
    assert any(len(new) != 1 for _, _, new in readings), "the clock does not change here"
    return readings


def scan(readings, seconds, shows_match, fixed):
    found = set()
    for ms, wall, new in readings:
        if shows_match(wall) and (new or not fixed):
            found.update(ms + second * 1000 for second in seconds)
        if fixed and any(map(shows_match, new[:-1])):
            found.add(ms)
    return sorted(found)


@pytest.mark.parametrize(("zone", "change"), CLOCK_CHANGES)
@seeded(20)
@given(
    seconds=st.sampled_from([(0,), (59,), (0, 30)]),
    minutes=field(0, 15, 30, 45, 59, low=0, high=59),
    hours=field(0, 1, 2, 3, 23, low=0, high=23),
    weekdays=st.sampled_from([range(1, 8), range(1, 8), (7,), (5, 6), (2,)]),
    random=st.randoms(use_true_random=True),
)
@pytest.mark.slow
def test_clock_changes_agree_with_a_scan(zone, change, seconds, minutes, hours, weekdays, random):
    listed = [",".join(map(str, values)) for values in (seconds, weekdays)]
    cron = Cron(f"{listed[0]} {minutes[0]} {hours[0]} * * {listed[1]}", "spring", zone)
    schedule, readings = schedule_of(cron, "UTC"), clock_readings(zone, change)
    expected = scan(
        readings,
        seconds,
        lambda w: w.hour in hours[1] and w.minute in minutes[1] and w.isoweekday() in weekdays,
        fixed="*" not in minutes[0] + hours[0],
    )
    first, last, middle = readings[0][0], readings[-1][0], readings[len(readings) // 2][0]
    probes = [first, last, *(middle + n for n in (-1001, -1, 0, 1, 1000))]
    probes += [middle + random.randrange(-7_200_000, 7_200_000) for _ in range(8)]
    probes += [ms + n for ms in random.sample(expected, min(4, len(expected))) for n in (-1, 0)]
    for ms in probes:
        if not first <= ms <= last:
            continue
        passed = bisect_right(expected, ms)
        following, latest = schedule.next_after(ms), schedule.last_until(ms)
        assert following == expected[passed] if expected[passed:] else following > last
        assert latest == expected[passed - 1] if passed else latest < first
        assert schedule.count(first - 1, ms) == passed
        assert schedule.count(ms, last + 59_999) == len(expected) - passed
        assert cron.matches(at("1970-01-01T00:00Z") + timedelta(milliseconds=ms)) == (ms == latest)


def days_of(year, month):
    return [date(year, month, n + 1) for n in range(calendar.monthrange(year, month)[1])]


def nearest_workday(days, target):
    workdays = [day for day in days if day.isoweekday() <= 5]
    return [min(workdays, key=lambda day: abs(day - wanted)) for wanted in target]


def on(days, weekday):
    return [day for day in days if day.isoweekday() == weekday]


MONTH_DAYS = st.one_of(
    st.just(("*", lambda days: days)),
    st.integers(1, 31).map(lambda n: (f"{n}", lambda days: days[n - 1 : n])),
    st.integers(0, 30).map(lambda n: (f"L-{n}", lambda days: days[::-1][n : n + 1])),
    st.sampled_from([1, 2, 15, 28, 29, 30, 31]).map(
        lambda n: (f"{n}W", lambda days: nearest_workday(days, days[n - 1 : n]))
    ),
    st.sampled_from([0, 1, 27, 29]).map(
        lambda n: (f"L-{n}W", lambda days: nearest_workday(days, days[::-1][n : n + 1]))
    ),
)
WEEKDAYS = st.one_of(
    st.just(("*", lambda days: days)),
    st.integers(1, 7).map(lambda n: (f"{n}", lambda days: on(days, n))),
    st.integers(1, 7).map(lambda n: (f"{n}L", lambda days: on(days, n)[-1:])),
    st.tuples(st.integers(1, 7), st.integers(1, 5)).map(
        lambda nk: (f"{nk[0]}#{nk[1]}", lambda days: on(days, nk[0])[nk[1] - 1 : nk[1]])
    ),
)


@seeded(100)
@given(MONTH_DAYS, WEEKDAYS, st.sampled_from([1969, 2000, 2027, 2028, 2100]), st.booleans())
@pytest.mark.slow
def test_day_rules_agree_with_a_scan(month_day, weekday, year, unix):
    fields = f"0 12 {month_day[0]} * {weekday[0]}"
    cron = Cron(fields) if unix else Cron(f"0 {fields}", "spring")
    either = unix and "*" not in (month_day[0], weekday[0])
    expected = []
    for month in range(1, 13):
        days = days_of(year, month)
        by_date, by_weekday = set(month_day[1](days)), set(weekday[1](days))
        expected += sorted(by_date | by_weekday if either else by_date & by_weekday)
    start, end = f"{year}-01-01T00:00Z", f"{year + 1}-01-01T00:00Z"
    instants = between(cron, start, end)
    assert [instant.date() for instant in instants] == expected
    assert [cron.previous_before(instant) for instant in instants[1:]] == instants[:-1]
    bounds = [int(at(bound).timestamp()) * 1000 for bound in (start, end)]
    assert schedule_of(cron, "UTC").count(*bounds) == len(expected)


@seeded(100)
@given(
    fields=st.tuples(
        field(low=0, high=59),
        field(1, 2, low=0, high=23),
        # cronsim refuses a day that none of the months has.
        st.just(("*",)) | field(low=1, high=28),
        st.just(("*",)) | field(low=1, high=12),
        st.just(("*",)) | field(low=0, high=7),
    ),
    # cronsim misses times on Lord Howe, which the scan covers.
    zone=st.sampled_from(["UTC", "America/New_York", "Europe/Berlin", "Asia/Kolkata"]),
    day=st.dates(date(2026, 1, 1), date(2031, 1, 1))
    | st.sampled_from([date(2027, 3, 13), date(2027, 3, 27), date(2027, 10, 30)]),
)
@pytest.mark.slow
def test_unix_agrees_with_cronsim(fields, zone, day):
    expression = " ".join(text for text, *_ in fields)
    # From noon, because cronsim can go back in time when it starts inside a repeated hour.
    start = datetime(day.year, day.month, day.day, 12, tzinfo=read_zone(zone))
    expected = [instant.isoformat() for instant in islice(CronSim(expression, start), 20)]
    assert upcoming(Cron(expression, timezone=zone), start.isoformat(), 20) == expected


ATOMS = ["*", "?", "0", "1", "7", "31", "L", "W", "LW", "SUN", "feb", "2027", "9" * 40, "\0", "²"]
JOINED = [a + sign + b for a in ATOMS for sign in ("", *"-/,#") for b in ATOMS]
NEARLY_CRON = st.lists(
    st.sampled_from(["*", "1"]) | st.sampled_from(["*", "?", "2"]) | st.sampled_from(JOINED),
    min_size=5,
    max_size=7,
).map(" ".join)


@seeded(300)
@given(
    ANY_TEXT | NEARLY_CRON,
    st.sampled_from([None, None, "unix", "spring", "quartz", "celery", "aws"]),
)
@pytest.mark.slow
def test_any_text_gives_a_schedule_or_a_config_error(text, dialect):
    try:
        outcome = schedule_of(Cron(text, dialect), "Europe/Berlin")
    except ConfigError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert outcome.startswith("cron expression ")
        assert outcome.isprintable()
    else:
        following = outcome.next_after(0)
        assert following is None or outcome.count(0, following) == 1
        assert schedule_from_data(outcome.data).next_after(0) == following
