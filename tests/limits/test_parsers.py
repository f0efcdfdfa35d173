"""Any text gives a result or a `ConfigError`. A hang runs into pytest's timeout."""

import os

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from onbeat import ConfigError
from onbeat._core.definitions import encode
from onbeat._core.time import format_millis, to_millis
from onbeat._jobfiles import declaration, parse_crontab
from onbeat.triggers import Cron
from onbeat.triggers.schedule import schedule_from_data, schedule_of
from tests.support.texts import ANY_TEXT, nearly

# Read on import, because tests run with every ONBEAT_ variable cleared.
TEXTS = int(os.environ.get("ONBEAT_TEST_PARSER_TEXTS", "200"))
pytestmark = [pytest.mark.slow, pytest.mark.timeout(180 + TEXTS // 20)]

EXPRESSIONS = [
    "*/5 9-17 1,15 jan-JUN mon-fri",
    "30 2 29 2 7",
    "0 0/15 8-18/2 ? * MON#2",
    "0 0 12 L-3 * ? 2027-2030/2",
    "0 0 0 LW * ?",
    "0 30 1 15W 3 ?",
    "0 0 0 ? * 6L",
    "@weekly",
]
DURATIONS = ["500ms", "1h 30m", "1.5 days", ".5s", "2 weeks 3 sec", "PT15M", "P1W2DT3H4M5.5S"]
LINES = [
    "*/5 9-17 * * mon-fri root cd /srv && ./report --day $(date +\\%F) 2>&1",
    "@daily root mail -s 'it is done' a@example.com%Dear all,%%Done",
    "0 4 1 * * www-data curl https://user:secret@example.com/?token=${TOKEN}",
    "@reboot root start",
    "-0~30/5 ~ ~ jan~ mon~fri root -n report",
    "CRON_TZ=Europe/Berlin",
    "SHELL = '/bin/bash'",
    '"HOME"="/srv/app" # comment',
    "# onbeat: name=backup retries=2 timeout=5m lock=backup",
    "# onbeat: shards=3 weight=2 after=backup aliases=old prefer=a missed=all times=9",
    "# onbeat: start=2027-01-01T00:00Z end=2999-01-01T00:00Z timezone=UTC exclude=x",
]


@settings(max_examples=TEXTS)
@given(
    ANY_TEXT | nearly(EXPRESSIONS),
    st.sampled_from([None, None, "unix", "spring", "quartz", "celery", "aws"]),
)
def test_cron(text, dialect):
    try:
        trigger = Cron(text, dialect)
    except ConfigError as error:
        assert_fit_to_show(error)
        return
    schedule = schedule_of(trigger, "Australia/Lord_Howe")
    assert schedule.words
    assert schedule_from_data(schedule.data).next_after(0) == schedule.next_after(0)


@settings(max_examples=TEXTS)
@given(ANY_TEXT | nearly(DURATIONS))
def test_durations(text):
    try:
        millis = to_millis(text, "timeout")
    except ConfigError as error:
        assert_fit_to_show(error)
        return
    assert to_millis(format_millis(millis), "timeout") == millis


@settings(max_examples=TEXTS)
@given(st.lists(ANY_TEXT | nearly(LINES) | st.sampled_from(LINES), max_size=4), st.booleans())
@example([f"# onbeat: name={'n' * 201}"], False)
def test_crontabs(lines, system):
    # Files and imports that are not UTF-8 are refused before they are parsed.
    text = "\n".join([*lines, LINES[0]]).encode(errors="replace").decode()
    try:
        reading = parse_crontab(text, "crontab", system=system)
    except ConfigError as error:
        assert_fit_to_show(error)
        return
    assert all(each.line for each in reading.mistakes)
    # What it lets through can be declared and stored.
    for name, table in reading.tables.items():
        assert declaration(name, table).name == name
        assert encode(table)


def assert_fit_to_show(error):
    assert str(error).isprintable()
    assert len(str(error)) < 500
