"""The interval triggers against the answers recorded from Quartz."""

import json
from datetime import timedelta
from itertools import islice
from pathlib import Path

import pytest

from onbeat.triggers import CalendarEvery, DailyEvery, Every
from tests.triggers.listing import at, firings

FILE = Path(__file__).parents[1] / "data" / "cron" / "quartz-triggers.jsonl"
VECTORS = [json.loads(line) for line in FILE.read_text().splitlines()]


def build(vector):
    repeats = vector.get("repeat_count")
    limits = {
        "start": at(vector["start"]),
        "end": vector["end"] and at(vector["end"]),
        "times": None if repeats is None else repeats + 1,
    }
    step = {f"{vector['unit']}s": vector["interval"]}
    if vector["type"] == "simple":
        return Every(timedelta(**step), **limits)
    if vector["type"] == "calendar_interval":
        return CalendarEvery(**step, timezone=vector["tz"], **limits)
    return DailyEvery(
        timedelta(**step),
        between=(vector["start_time_of_day"], vector["end_time_of_day"]),
        weekdays=vector["days_of_week"],
        timezone=vector["tz"],
        **limits,
    )


@pytest.mark.parametrize("kind", ["simple", "calendar_interval", "daily_time_interval"])
def test_the_firings_are_quartzs_unless_its_day_drifts(kind):
    vectors = [vector for vector in VECTORS if vector["type"] == kind]
    assert len(vectors) > 20
    for vector in vectors:
        ours = list(islice(firings(build(vector), "2000-01-01T00:00Z"), 12))
        same = ours == list(map(at, vector["fires"]))
        assert same != vector.get("day_drifts", False), vector
