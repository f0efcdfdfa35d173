"""Expressions from Celery, AWS, robfig/cron, Jenkins and systemd keep their meaning."""

import random
import re
from datetime import UTC, datetime, timedelta

import pytest
from celery import Celery
from celery.schedules import crontab

from onbeat import ConfigError
from onbeat.triggers import Cron, CronPattern, Every
from onbeat.triggers.schedule import schedule_from_data, schedule_of

# A Friday.
START = datetime(2027, 1, 1, tzinfo=UTC)


def times(trigger, count):
    found = [START]
    while len(found) <= count and (following := trigger.next_after(found[-1])):
        found.append(following)
    return found[1:]


def shown(trigger, count=3):
    return ", ".join(f"{each:%y-%m-%d %H:%M}" for each in times(trigger, count))


def refusal(expression, dialect=None):
    with pytest.raises(ConfigError) as raised:
        Cron(expression, dialect)
    return str(raised.value)


def celery_field(chance, low, high, names=()):
    def value():
        number = chance.randint(low, high)
        return names[number - low] if names and chance.random() < 0.5 else str(number)

    def item():
        step = chance.randint(1, high + 2)
        return chance.choice(
            [value(), f"{value()}-{value()}", f"{value()}-{value()}/{step}", f"*/{step}"]
        )

    return "*" if chance.random() < 0.3 else ",".join(item() for _ in range(chance.randint(1, 3)))


def test_the_celery_dialect_fires_when_celery_does():
    chance, app = random.Random(26), Celery(set_as_current=False)
    weekdays = ["sun", "Mon", "tues", "WED", "thursday", "fri", "sat"]
    months = ["jan", "feb", "march", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "DEC"]
    for _ in range(400):
        ranges = [(0, 59), (0, 23), (1, 31), (1, 12, months), (0, 6, weekdays)]
        minute, hour, day, month, weekday = fields = [
            celery_field(chance, *each) for each in ranges
        ]
        ours = Cron(" ".join(fields), dialect="celery")
        for _ in range(10):
            last = START + timedelta(minutes=chance.randrange(2_000_000))
            if expected := ours.next_after(last):
                theirs = crontab(
                    minute, hour, weekday, day, month, app=app, nowfun=lambda at=last: at
                )
                assert last + theirs.remaining_estimate(last) == expected, (fields, last)
            else:
                with pytest.raises((ValueError, RuntimeError)):
                    crontab(minute, hour, weekday, day, month, app=app).remaining_estimate(last)


def test_celerys_first_monday_is_one_day_a_month():
    first_monday = Cron("0 8 1-7 * mon", dialect="celery")
    assert shown(first_monday) == "27-01-04 08:00, 27-02-01 08:00, 27-03-01 08:00"


@pytest.mark.parametrize("weekday", ["fri#2", "friL", "fri/2"])
def test_an_ending_that_celery_ignores_is_refused(weekday):
    assert crontab(day_of_week=weekday).day_of_week == {5}
    assert "is plain fri to Celery" in refusal(f"0 8 * * {weekday}", "celery")


# The times follow from the rules in the EventBridge User Guide, and a calendar.
AWS = {
    "0 10 * * ? *": "27-01-01 10:00, 27-01-02 10:00, 27-01-03 10:00",
    "15 12 * * ? *": "27-01-01 12:15, 27-01-02 12:15, 27-01-03 12:15",
    "0 0 * * ? *": "27-01-02 00:00, 27-01-03 00:00, 27-01-04 00:00",
    "0 * * * ? *": "27-01-01 01:00, 27-01-01 02:00, 27-01-01 03:00",
    "* * * * ? *": "27-01-01 00:01, 27-01-01 00:02, 27-01-01 00:03",
    "0 18 ? * MON-FRI *": "27-01-01 18:00, 27-01-04 18:00, 27-01-05 18:00",
    "0 18 ? * 2-6 *": "27-01-01 18:00, 27-01-04 18:00, 27-01-05 18:00",
    "0 3 ? * 1 *": "27-01-03 03:00, 27-01-10 03:00, 27-01-17 03:00",
    "0 3 ? * 7 *": "27-01-02 03:00, 27-01-09 03:00, 27-01-16 03:00",
    "0 3 ? * L *": "27-01-02 03:00, 27-01-09 03:00, 27-01-16 03:00",
    "0 4 ? * * *": "27-01-01 04:00, 27-01-02 04:00, 27-01-03 04:00",
    "0 8 1 * ? *": "27-01-01 08:00, 27-02-01 08:00, 27-03-01 08:00",
    "0 8 1 1/3 ? *": "27-01-01 08:00, 27-04-01 08:00, 27-07-01 08:00",
    "0/15 * * * ? *": "27-01-01 00:15, 27-01-01 00:30, 27-01-01 00:45",
    "1/10 * * * ? *": "27-01-01 00:01, 27-01-01 00:11, 27-01-01 00:21",
    "0 */6 * * ? *": "27-01-01 06:00, 27-01-01 12:00, 27-01-01 18:00",
    "0/5 8-17 ? * MON-FRI *": "27-01-01 08:00, 27-01-01 08:05, 27-01-01 08:10",
    "0/30 20-2 ? * MON-FRI *": "27-01-01 00:30, 27-01-01 01:00, 27-01-01 01:30",
    "0 9 ? * 3#2 *": "27-01-12 09:00, 27-02-09 09:00, 27-03-09 09:00",
    "15 10 ? * 6L 2027-2028": "27-01-29 10:15, 27-02-26 10:15, 27-03-26 10:15",
    "0 23 L * ? *": "27-01-31 23:00, 27-02-28 23:00, 27-03-31 23:00",
    "0 6 3W * ? *": "27-01-04 06:00, 27-02-03 06:00, 27-03-03 06:00",
    "30 7 24 DEC ? 2028": "28-12-24 07:30",
}


@pytest.mark.parametrize(("expression", "expected"), AWS.items())
def test_aws_expressions_keep_their_times(expression, expected):
    assert shown(Cron(expression, dialect="aws")) == expected
    assert shown(Cron(f"cron({expression})")) == expected


@pytest.mark.parametrize("dialect", [None, "unix", "spring", "quartz", "celery"])
def test_no_other_dialect_takes_an_aws_expression_or_advises_an_edit(dialect):
    for expression in AWS:
        advice = refusal(expression, dialect).partition(": ")[2]
        assert advice.endswith('set the dialect to "aws", or put them inside cron(...)')
        assert "*" not in advice


def test_aws_stays_in_utc_unless_the_trigger_has_a_zone():
    assert schedule_of(Cron("cron(0 10 * * ? *)"), "Asia/Tokyo").timezone == "UTC"
    assert schedule_of(Cron("0 10 * * ? *", "aws", "Asia/Tokyo"), "UTC").timezone == "Asia/Tokyo"


def test_an_aws_pattern_excludes_whole_minutes():
    trigger = Every("30s", exclude=CronPattern("0-1 * * * ? *", "aws"))
    assert times(trigger, 1) == [START + timedelta(minutes=2)]


@pytest.mark.parametrize(
    ("expression", "interval"),
    [
        ("@every 1h30m10s", "5410s"),
        ("@every 1.5h", "90m"),
        ("@every 2500ms", "2s"),
        ("@every 100ms", "1s"),
        ("TZ=Asia/Tokyo @every 5m", "5m"),
        ("rate(1 minute)", "1m"),
        ("rate(12 hours)", "12h"),
        ("rate(7 days)", "7d"),
    ],
)
def test_an_interval_is_the_same_schedule_as_every(expression, interval):
    limits = {"start": START + timedelta(seconds=7), "times": 3}
    assert schedule_of(Cron(expression), "UTC") == schedule_of(Every(interval), "UTC")
    assert schedule_of(Cron(expression, **limits), "UTC") == schedule_of(
        Every(interval, **limits), "UTC"
    )
    with pytest.raises(ConfigError, match="is an interval"):
        CronPattern(expression)


@pytest.mark.parametrize("prefix", ["CRON_TZ", "TZ"])
def test_a_prefix_sets_the_zone(prefix):
    expression = f"{prefix}=Asia/Tokyo 30 4 * * *"
    assert Cron(expression) == Cron("30 4 * * *", timezone="Asia/Tokyo")
    assert Cron(expression) == Cron(expression, timezone="Asia/Tokyo")
    assert CronPattern(expression) == CronPattern("30 4 * * *", timezone="Asia/Tokyo")
    with pytest.raises(ConfigError, match="names the zone Asia/Tokyo, but the timezone is UTC"):
        Cron(expression, timezone="UTC")


@pytest.mark.parametrize(
    ("fields", "dialect", "reading"),
    [
        ("0 0 8 13 * FRI", "spring", "match both in Spring, but either in robfig/cron"),
        ("0 0 8 */2 * FRI", "spring", "match both in Spring, but either in robfig/cron"),
        ("0 8 */2 * FRI", "unix", "match both in Unix, but either in robfig/cron"),
        ("0 0 8 * * */2", "spring", "in Spring but"),
    ],
)
def test_a_prefix_needs_a_dialect_where_robfig_means_other_days(fields, dialect, reading):
    expression = f"CRON_TZ=Asia/Tokyo {fields}"
    message = refusal(expression, None)
    assert reading in message
    assert f'set the dialect to "{dialect}"' in message
    assert Cron(expression, dialect) == Cron(fields, timezone="Asia/Tokyo")


@pytest.mark.parametrize(
    "fields",
    [
        *("0 8 13 * FRI", "0 8 * * */2", "0 0 8 13 * *", "0 0 8 ? * FRI", "0 0 8 */1 * 5"),
        *("0 0 8 ? * 2 2030", "0 0 8 ? * L", "@weekly", "@every 5m"),
    ],
)
def test_a_prefix_needs_no_dialect_where_the_days_are_not_in_doubt(fields):
    assert Cron(f"CRON_TZ=Asia/Tokyo {fields}") == Cron(fields, timezone="Asia/Tokyo")


@pytest.mark.parametrize(
    "trigger",
    [
        Cron("cron(0 9 ? * 2 *)"),
        Cron("0 9 ? * 2 *", "aws"),
        Cron("TZ=Asia/Tokyo 0 8 1-7 * 1", "celery"),
    ],
)
def test_the_stored_form_and_the_repr_read_back(trigger):
    schedule = schedule_of(trigger, "UTC")
    assert schedule_from_data(schedule.data) == schedule
    assert eval(repr(trigger)) == trigger


@pytest.mark.parametrize(
    ("expression", "system", "expected"),
    [
        ("H/15 * * * *", "Jenkins", "27-01-01 00:15, 27-01-01 00:30, 27-01-01 00:45"),
        ("H(0-29)/10 * * * *", "Jenkins", "27-01-01 00:10, 27-01-01 00:20, 27-01-01 01:00"),
        ("H H(2-7) * * 1-5", "Jenkins", "27-01-01 02:00, 27-01-04 02:00, 27-01-05 02:00"),
        ("H H H * *", "Jenkins", "27-02-01 00:00, 27-03-01 00:00, 27-04-01 00:00"),
        ("H 8 1-7 * 1", "Jenkins", "27-01-04 08:00, 27-02-01 08:00, 27-03-01 08:00"),
        ("TZ=Asia/Tokyo\nH 8 * * *", "Jenkins", "27-01-02 08:00, 27-01-03 08:00, 27-01-04 08:00"),
        ("daily America/Lima", "systemd", "27-01-01 00:00, 27-01-02 00:00, 27-01-03 00:00"),
        ("weekly", "systemd", "27-01-04 00:00, 27-01-11 00:00, 27-01-18 00:00"),
        ("OnCalendar=daily", "systemd", "27-01-02 00:00, 27-01-03 00:00, 27-01-04 00:00"),
        ("*-*-* 04:00:00", "systemd", "27-01-01 04:00, 27-01-02 04:00, 27-01-03 04:00"),
        ("Mon..Fri 08:30", "systemd", "27-01-01 08:30, 27-01-04 08:30, 27-01-05 08:30"),
        ("Sat,Sun", "systemd", "27-01-02 00:00, 27-01-03 00:00, 27-01-09 00:00"),
        ("*:0/20", "systemd", "27-01-01 00:20, 27-01-01 00:40, 27-01-01 01:00"),
        ("Mon *-*-01..07 08:00", "systemd", "27-01-04 08:00, 27-02-01 08:00, 27-03-01 08:00"),
        ("*-02~03", "systemd", "27-02-26 00:00, 28-02-27 00:00, 29-02-26 00:00"),
        ("2028-03-05 05:40", "systemd", "28-03-05 05:40"),
        ("06:00 Asia/Tokyo", "systemd", "27-01-02 06:00, 27-01-03 06:00, 27-01-04 06:00"),
    ],
)
def test_jenkins_and_systemd_get_an_equivalent(expression, system, expected):
    advice = refusal(expression).partition("': ")[2]
    assert system in advice
    equivalent, dialect = re.search(r"is '(.*)'(?: with the dialect \"(\w+)\")?", advice).groups()
    assert shown(Cron(equivalent, dialect)) == expected


@pytest.mark.parametrize(
    ("expression", "dialect", "advice"),
    [
        ("0, 30 8 * * *", None, "write a list without spaces"),
        ("0 ? * * *", None, "check the order of the fields"),
        ("0 0 0 13 * 6", "quartz", "the weekdays by name"),
        ("0 0 0 1 1 ? 2031-2028/2", None, "write 2029-2031/2"),
        ("0 8 * * 2 2030", None, "the fields of AWS"),
        ("cron(0 8 * * ?)", None, "found 5 fields; AWS takes 6"),
        ("cron(0 8 ? * 0 *)", None, "in AWS 1 is Sunday"),
        ("cron(0 8 1 * 2 *)", None, "cannot both be set in AWS"),
        ("cron(0 8 * * ? *)", "quartz", "belongs to AWS"),
        ("rate(0 minutes)", None, "too short"),
        ("rate(5 seconds)", None, "minutes, hours or days"),
        ("at(2030-01-01T08:00:00)", None, "to At"),
        ("Mon *-05~07/1", None, "no one cron expression"),
        ("CRON_TZ=Europe/Berlim 0 8 * * *", None, "Europe/Berlin"),
        ("TZ= 0 8 * * *", None, "not a known time zone"),
    ],
)
def test_advice_keeps_the_meaning(expression, dialect, advice):
    assert advice in refusal(expression, dialect)
