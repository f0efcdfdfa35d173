"""The guide to schedules does what it says."""

import re
from datetime import UTC, datetime

import pytest

from onbeat import triggers
from onbeat.testing import Harness
from tests.manual.pages import DOCS, run_page


@pytest.fixture
def guide(monkeypatch):
    return run_page("schedules.md", monkeypatch)


def test_the_jobs_fire_on_the_months_last_weekday(guide):
    with Harness(guide.app, start=datetime(2030, 1, 31, 6, 59, tzinfo=UTC)) as cluster:
        cluster.advance("122m")
    assert [run.due.hour for run in cluster.runs("send_report")] == [7]
    assert [run.due.hour for run in cluster.runs("pay_salaries")] == [9]
    assert [run.due.minute for run in cluster.runs("sync_accounts")][:3] == [0, 5, 10]


@pytest.mark.parametrize(
    ("name", "after", "expected"),
    [
        ("monthly", "2027-01-01 00:00", ["01-31 09:00", "02-28 09:00", "03-31 09:00"]),
        ("office_hours", "2027-06-04 16:40", ["06-04 16:45", "06-04 17:00", "06-07 09:00"]),
        ("workdays", "2027-12-23 00:00", ["12-23 08:00", "12-27 08:00"]),
        ("daytime", "2027-06-04 16:58", ["06-04 16:59", "06-05 09:00"]),
    ],
)
def test_the_triggers_fire_when_the_guide_says(guide, name, after, expected):
    instant = datetime.fromisoformat(after + "Z")
    for each in expected:
        instant = getattr(guide, name).next_after(instant)
        assert f"{instant:%m-%d %H:%M}" == each


def test_the_triggers_and_exclusions_in_the_text_can_be_built():
    calls = re.findall(r"`([A-Z]\w+\(.*?\))`", (DOCS / "schedules.md").read_text())
    assert len(calls) > 10
    assert all(eval(call, dict(vars(triggers))).describe() for call in calls)
