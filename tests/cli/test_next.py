from datetime import UTC, datetime, timedelta

import pytest

AFTER = ("--after", "2026-03-26T12:00:00Z")


def test_dates_have_weekday_offset_and_dialect(onbeat):
    result = onbeat("next", "0 8 * * MON-FRI", "--timezone", "Europe/Berlin", "--count=2", *AFTER)
    assert (result.status, result.err) == (0, "")
    assert result.out.splitlines() == [
        "Read as unix cron, in Europe/Berlin:",
        "Friday     2026-03-27 08:00:00+01:00",
        "Monday     2026-03-30 08:00:00+02:00",
    ]


@pytest.mark.parametrize(
    ("dialect", "at", "weekday"),
    [("spring", "2026-03-31T08:00:00Z", "Tuesday"), ("Quartz", "2026-03-30T08:00:00Z", "Monday")],
)
def test_json_follows_the_dialect(onbeat, dialect, at, weekday):
    result = onbeat("next", "0 0 8 ? * 2", "--dialect", dialect, "--count=1", "--json", *AFTER)
    assert result.json() == [
        {"at": at, "weekday": weekday, "timezone": "UTC", "dialect": dialect.lower()}
    ]


def test_it_starts_from_now(onbeat):
    before = datetime.now(UTC)
    firings = onbeat("next", "* * * * *", "--json").json()
    assert len(firings) == 5
    first = datetime.fromisoformat(firings[0]["at"])
    assert before < first <= datetime.now(UTC) + timedelta(minutes=1)


def test_an_unquoted_expression_works_if_the_shell_left_it_alone(onbeat):
    assert onbeat("next", "0", "8", "1", "1", "*", *AFTER) == onbeat("next", "0 8 1 1 *", *AFTER)


def test_stars_that_became_file_names_are_not_read_as_fields(onbeat, write):
    write("1")
    assert "put it in quotes" in onbeat("next", "0", "8", "1", "1", "1").refusal()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["0 25 * * *"], "hour"),
        (["0 0 8 ? * 2"], "in Quartz"),
        ([""], "0 fields"),
        (["@daily", "--timezone", "Berlin"], "Europe/Berlin"),
        (["@daily", "--dialect", "vixie"], "not a cron dialect"),
        (["@daily", "--count", "0"], "--count=0"),
        (["@daily", "--after", "tomorrow"], "write it like 2030-01-31T08:00:00Z"),
        (
            ["@daily", "--after", "2026-07-01 09:00", "--timezone", "Europe/Berlin"],
            "has no offset; for Europe/Berlin, write 2026-07-01T09:00:00+02:00",
        ),
    ],
)
def test_mistakes_get_one_message(onbeat, arguments, message):
    assert message in onbeat("next", *arguments).refusal()


def test_a_schedule_that_never_fires_says_so(onbeat):
    result = onbeat("next", "0 0 31 2 *", "--json")
    assert result.json() == []
    assert "never fires; check its day" in result.err


def test_a_schedule_that_has_ended_says_when(onbeat):
    assert "last fired on Wed 2020-01-01" in onbeat("next", "0 0 0 1 1 ? 2020").err


def test_a_schedule_that_ends_says_so(onbeat):
    result = onbeat("next", "0 0 0 1 1 ? 2027", "--json", *AFTER)
    assert len(result.json()) == 1
    assert "never fires after that" in result.err


def test_a_prefix_gives_the_zone(onbeat):
    (time,) = onbeat(
        "next", "CRON_TZ=Asia/Tokyo cron(0 9 ? * 2 *)", "--count", "1", "--json"
    ).json()
    assert (time["weekday"], time["timezone"], time["dialect"]) == ("Monday", "Asia/Tokyo", "aws")
    assert time["at"].endswith("T09:00:00+09:00")
