"""Dialect detection, lenient spellings and error messages."""

import pytest

from onbeat._core.errors import ConfigError
from onbeat.triggers import Cron
from tests.triggers.listing import upcoming

START = "2027-01-01T00:00Z"


@pytest.mark.parametrize(
    ("expression", "dialect"),
    [
        ("0 8 * * 2", "unix"),
        ("@daily", "unix"),
        ("0 0 8 ? * 2 *", "quartz"),
        ("0 0 8 * * 2", "spring"),
        ("0 0 8 ? * 0", "spring"),
        ("0 0 8 ? * 1#1,5L", "spring"),
        ("0 */90 8 ? * 2", "spring"),
        ("0 0 22-2 ? * 2", "quartz"),
        ("0\t0\t8\t?\t*\t2", "quartz"),
        ("0 0 8 ? * L", "quartz"),
        ("0 0 8 L-2W * ?", "quartz"),
        ("0 0 8 ? * MON", "spring"),
        ("0 0 8 ? * 1-7", "spring"),
        ("0 0 22-2 * * MONDAY", "spring"),
    ],
)
def test_detection(expression, dialect):
    assert Cron(expression).dialect == dialect


@pytest.mark.parametrize(
    ("expression", "readings"),
    [
        ("0 0 8 ? * 6L", "the last Saturday in Spring but the last Friday in Quartz"),
        ("0 0 8 ? * 6l", "the last Saturday in Spring but the last Friday in Quartz"),
        ("0 0 8 ? * 2#1", "the first Tuesday in Spring but the first Monday in Quartz"),
        ("0 0 8 ? * */4", "Monday, Friday in Spring but Sunday, Thursday in Quartz"),
        ("0 0 22-2 * * 2", "Tuesday in Spring but Monday in Quartz"),
    ],
)
def test_disagreeing_readings_are_both_shown(expression, readings):
    with pytest.raises(ConfigError, match=f"{readings}; set the dialect"):
        Cron(expression)


@pytest.mark.parametrize(
    ("dialect", "lenient", "plain"),
    [
        ("unix", "5/15 * * * *", "5,20,35,50 * * * *"),
        ("unix", "0 8 * * MON-SUN", "0 8 * * *"),
        ("unix", "0 8 * * SAT-SUN", "0 8 * * 6,0"),
        ("unix", "0 8 * January MONDAY", "0 8 * 1 1"),
        ("unix", "0 8 * sept tues,thurs", "0 8 * 9 2,4"),
        ("unix", "0 8 ? * MON", "0 8 * * MON"),
        ("spring", "0 0 8 15w * *", "0 0 8 15W * *"),
        ("spring", "0 0 8 * * SUN-SUN", "0 0 8 * * SUN"),
        ("spring", "0 0 8 * * FridayL", "0 0 8 * * 5L"),
        ("quartz", "0 /20 * * * ?", "0 0,20,40 * * * ?"),
        ("quartz", "0 0 8 ? * MON-FRI/2", "0 0 8 ? * MON,WED,FRI"),
    ],
)
def test_lenient_spellings(dialect, lenient, plain):
    assert upcoming(Cron(lenient, dialect), START, 20) == upcoming(Cron(plain, dialect), START, 20)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("0 60 8 * * *", "minute '60' is out of range; use 0 to 59"),
        ("0 8 * FOO *", "month 'FOO' is not understood; use 1 to 12 or JAN to DEC"),
        ("0 8 1,40 * *", "day of month '40' is out of range; use 1 to 31"),
        ("0 0 8 ? * 0 *", "day of week '0' is out of range; use 1 to 7 (in Quartz 1 is Sunday)"),
        ("0 8 * * MON#6", "day of week 'MON#6' needs 1 to 5 after the #"),
        ("0 8 0W * *", "day of month '0W' is out of range"),
        ("0 0 8 * * ? 1969", "year '1969' is out of range; use 1970 to 2199"),
        ("0 0 8 * * ? 2030-2027", "year '2030-2027' runs backwards; write 2027-2030"),
        ("*/0 * * * *", "minute '*/0' has a bad step"),
        ("1-2-3 * * * *", "minute '1-2-3' is not a value"),
        ("\N{ARABIC-INDIC DIGIT FIVE} * * * *", "is not a value"),
        ("1,,2 * * * *", "minute '1,,2' has an empty item; remove the extra comma"),
        ("0 0 0 13 * FRI *", "day of month '13' and day of week 'FRI' cannot both be set"),
        ("* * * *", "found 4 fields; give 5"),
        ("@reboot", "call the function when your application starts"),
        ("@every", "needs an interval"),
        ("@daily backup.sh", "not a known macro; use one of @yearly"),
        (None, "None is not text"),
    ],
)
def test_errors_name_the_field_the_value_and_the_remedy(expression, message):
    with pytest.raises(ConfigError) as caught:
        Cron(expression)
    assert message in str(caught.value)


@pytest.mark.parametrize("dialect", ["Quartz", "", ["unix"]])
def test_an_unknown_dialect_lists_the_known_ones(dialect):
    with pytest.raises(ConfigError, match='use "unix", "spring", "quartz", "celery" or "aws"'):
        Cron("* * * * *", dialect)


def test_the_length_limit():
    assert Cron("0 8 * * *".ljust(1000)) == Cron("0 8 * * *")
    with pytest.raises(ConfigError, match="has 1,001 characters; shorten it to 1,000"):
        Cron("0 8 * * *".ljust(1001))
    with pytest.raises(ConfigError) as caught:
        Cron("1," * 1_000_000 + "1 * * * *")
    assert len(str(caught.value)) < 200
