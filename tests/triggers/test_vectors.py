"""Cron against the answers recorded from cronsim, Spring and Quartz."""

import json
from itertools import pairwise
from pathlib import Path

import pytest

from onbeat._core.errors import ConfigError
from onbeat.triggers import Cron
from onbeat.triggers.cron.dialects import read_cron
from tests.triggers.listing import at, upcoming

DIALECTS = ["unix", "spring", "quartz"]

# Vectors that their own implementation refuses and we accept, each with a plain spelling of its
# meaning: in the same dialect, or in the one named.
ACCEPTED = {
    "unix": {
        "0 0 * * ?": "0 0 * * *",
        "@every 5m": "*/5 * * * *",
        "@Hourly": "0 * * * *",
        "0 0 L-2 * *": ("0 0 0 L-2 * *", "spring"),
        "0 0 15W * *": ("0 0 0 15W * *", "spring"),
        "0 9 * * 7-2": "0 9 * * SUN,MON,TUE",
        "0 9 * * 6-2": "0 9 * * SAT,SUN,MON,TUE",
        "0 9 * * FRI-MON": "0 9 * * FRI,SAT,SUN,MON",
        "0 22-4/2 * * *": "0 22,0,2,4 * * *",
        "50-10 * * * *": "0-10,50-59 * * * *",
        "0 0 1 11-2 *": "0 0 1 11,12,1,2 *",
    },
    "spring": {
        "0 0 9 * * 6-2": "0 0 9 * * SAT,SUN,MON,TUE",
        "0 0 9 * * FRI-MON": "0 0 9 * * FRI,SAT,SUN,MON",
        "0 0 9 l * *": "0 0 9 L * *",
        "0 0 9 lw * *": "0 0 9 LW * *",
        "0 0 9 L-2W * *": ("0 0 9 L-2W * ?", "quartz"),
        "0 45-15/10 * * * *": "0 45,55,5,15 * * * *",
        "0 50-10 * * * *": "0 0-10,50-59 * * * *",
        "0 0 22-4/2 * * *": "0 0 22,0,2,4 * * *",
        "0 0 0 28-3 * *": "0 0 0 1-3,28-31 * *",
        "0 0 0 1 NOV-FEB *": "0 0 0 1 11,12,1,2 *",
        "0 0 0 1 11-2 *": "0 0 0 1 11,12,1,2 *",
        "0\t0\t8\t*\t*\tMON-FRI": "0 0 8 * * MON-FRI",
        "0 0 8 * *\tMON": "0 0 8 * * MON",
    },
    "quartz": {
        "@every 5m": "0 */5 * * * ?",
        "@daily": "0 0 0 * * ?",
        "@hourly": "0 0 * * * ?",
        "0 0 8 1 * *": "0 0 8 1 * ?",
        "0 0 8 * * MON-FRI": "0 0 8 ? * MON-FRI",
        "* * * * * *": "* * * * * ?",
        "0 0 */24 * * ?": "0 0 0 * * ?",
        "0 0 8 ? * 1L,2": ("0 0 8 * * SUNL,MON", "spring"),
        "0 0 9 L-1,L * ?": ("0 0 9 L-1,L * *", "spring"),
        "0 0 9 1,L * ?": ("0 0 9 1,L * *", "spring"),
        "0 0 9 1W,LW * ?": ("0 0 9 1W,LW * *", "spring"),
    },
}

# By line of dst-observed.jsonl: times that Lord Howe's clocks do show, and cronsim passes over.
MISSED_BY_CRONSIM = {122: "2027-10-03T02:30:00+11:00", 145: "2027-04-04T01:30:00+10:30"}


def vectors(name):
    path = Path(__file__).parents[1] / "data" / "cron" / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()]


def valid(dialect):
    found = [vector for vector in vectors(dialect) if not vector.get("invalid")]
    assert len(found) > 800
    return found


def invalid(dialect):
    return [vector["expr"] for vector in vectors(dialect) if vector.get("invalid")]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_valid_vectors_fire_as_recorded(dialect):
    for vector in valid(dialect):
        cron = Cron(vector["expr"], dialect, vector["tz"])
        assert upcoming(cron, vector["after"], 5) == vector["next"], vector
        for earlier, later in pairwise(map(at, vector["next"])):
            assert cron.previous_before(later) == earlier, vector
            assert cron.matches(later), vector


@pytest.mark.parametrize("dialect", DIALECTS)
def test_detection_gives_the_recorded_firings_or_asks_for_the_dialect(dialect):
    refusals = []
    for vector in valid(dialect):
        try:
            cron = Cron(vector["expr"], timezone=vector["tz"])
        except ConfigError as error:
            refusals.append(str(error))
        else:
            assert upcoming(cron, vector["after"], 5) == vector["next"], vector
    assert [refusal for refusal in refusals if "in Spring but" not in refusal] == []


@pytest.mark.parametrize("dialect", ["spring", "quartz"])
def test_the_strict_grammar_is_the_implementations_own(dialect):
    assert [v["expr"] for v in valid(dialect) if not read_cron(v["expr"], dialect).strict] == []
    lenient = [expression for expression in ACCEPTED[dialect] if not expression.startswith("@")]
    assert [expression for expression in lenient if read_cron(expression, dialect).strict] == []


@pytest.mark.parametrize("dialect", DIALECTS)
def test_invalid_vectors_are_refused_unless_listed(dialect):
    assert set(ACCEPTED[dialect]) <= set(invalid(dialect))
    for expression in invalid(dialect):
        if expression not in ACCEPTED[dialect]:
            with pytest.raises(ConfigError):
                Cron(expression, dialect)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_accepted_vectors_have_their_obvious_meaning(dialect):
    for expression, meaning in ACCEPTED[dialect].items():
        plain = Cron(meaning, dialect) if isinstance(meaning, str) else Cron(*meaning)
        expected = upcoming(plain, "2027-01-01T00:00Z", 70)
        assert upcoming(Cron(expression, dialect), "2027-01-01T00:00Z", 70) == expected, expression


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_crosses_clock_changes_as_debian_cron_does(dialect):
    lines = enumerate(vectors("dst-observed"), 1)
    unix = {number: vector for number, vector in lines if vector["dialect"] == "unix"}
    assert set(MISSED_BY_CRONSIM) < set(unix)
    for number, vector in unix.items():
        expected = vector["next"]
        if number in MISSED_BY_CRONSIM:
            expected = sorted([*expected, MISSED_BY_CRONSIM[number]], key=at)[:5]
        expression = vector["expr"] if dialect == "unix" else f"0 {vector['expr']}"
        cron = Cron(expression, dialect, vector["tz"])
        assert upcoming(cron, vector["after"], 5) == expected, vector
