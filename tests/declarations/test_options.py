"""An option that is accepted takes effect, or is refused."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from onbeat import ConfigError, Scheduler
from onbeat._jobfiles import parse_toml
from onbeat.testing import Harness
from onbeat.triggers import At, CalendarEvery, Cron, Every

TOKYO = ZoneInfo("Asia/Tokyo")
START = datetime(2030, 1, 7, tzinfo=TOKYO)


def nothing():
    pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grace": "5m"}, "grace='5m' has no effect with missed='latest'"),
        ({"grace": "5m", "missed": "all"}, 'set missed="skip"'),
        ({"backoff": "5s"}, "backoff='5s' has no effect without retries"),
        ({"backoff": ["5s", "1m"]}, "has no effect without retries"),
        ({"mode": "after-finish", "jitter": "5s"}, "no effect without windows at fixed times"),
        ({"concurrency": 4}, 'concurrency=4 has no effect with overlap="skip"'),
        ({"mode": "after-finish", "missed": "all"}, "no windows to catch up on"),
        ({"shards": "per-node", "strategy": "rotate"}, 'no effect with shards="per-node"'),
        ({"shards": "per-node", "weight": 2}, 'no effect with shards="per-node"'),
        ({"strategy": "rotate", "weight": 2}, "weight=2 has no effect"),
    ],
)
def test_an_option_without_effect_is_refused_in_code_and_in_a_file(options, message):
    app = Scheduler("memory://")
    with pytest.raises(ConfigError, match=message):
        app.every("1m", **options)
    with pytest.raises(ConfigError) as refusal:
        app.admin.put_job("a", {"every": "1m", "command": "true", **options})
    refusal.match(message)


@pytest.mark.parametrize(
    "options",
    [
        {"grace": "5m", "missed": "skip"},
        {"backoff": "5s", "retries": 0},
        {"concurrency": 1},
        {"concurrency": 4, "overlap": "allow"},
        {"concurrency": 4, "shards": 8},
    ],
)
def test_it_is_accepted_beside_what_it_needs(options):
    Scheduler("memory://").every("1m", **options)(nothing)


async def async_backoff(attempt, error):
    return 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"retry_on": "OSError"}, "retry_on='OSError' is not allowed; give an exception class"),
        ({"retry_on": ()}, "give an exception class"),
        ({"fail_on": (OSError, ValueError())}, "give an exception class"),
        ({"backoff": []}, "list 1 to 100 durations"),
        ({"backoff": ["1s", "5"]}, "backoff='5' has no unit"),
        ({"backoff": lambda attempt: 1}, "takes .attempt, exception."),
        ({"backoff": async_backoff}, "give a plain function"),
        ({"on_failure": nothing}, "is not a task of this scheduler"),
        ({"on_failure": Scheduler("memory://").task(nothing)}, "is not a task of this scheduler"),
        ({"on_failure": 7}, "on_failure=7 is not a name"),
    ],
)
def test_a_wrong_retry_policy_is_refused_where_it_is_declared(options, message):
    app = Scheduler("memory://")
    with pytest.raises(ConfigError, match=message):
        app.task(retries=1, **options)
    with pytest.raises(ConfigError, match=message):
        app.every("1m", retries=1, **options)


@pytest.mark.parametrize("option", ["retry_on", "fail_on"])
def test_exception_classes_need_retries_and_a_function(option):
    app = Scheduler("memory://")
    with pytest.raises(ConfigError, match=f"{option}=.* has no effect without retries"):
        app.task(**{option: OSError})
    with pytest.raises(ConfigError, match="raises no exceptions"):
        app.command("backup", "true", retries=1, **{option: OSError})


def test_on_failure_must_be_a_task_and_lead_to_an_end():
    app = Scheduler("memory://")
    app.job(name="job", on_failure="later")(nothing)
    app.task(nothing, name="a", on_failure="b")
    for declare, message in [
        (app.task(name="c", on_failure="job"), "on_failure='job', which is a scheduled job"),
        (app.job(name="later"), "on_failure='later', which is a scheduled job"),
        (app.task(name="c", on_failure="c"), "from 'c' to 'c', without end"),
        (app.task(name="b", on_failure="a"), "from 'b' to 'a' to 'b', without end"),
    ]:
        with pytest.raises(ConfigError, match=message):
            declare(nothing)
    assert "job 'a' has the on_failure task 'b', which" in app._registry.unknown_names()[1]


def test_a_node_refuses_an_on_failure_task_that_cannot_take_an_id():
    app = Scheduler("memory://")

    @app.task
    def refund(order_id: int) -> None: ...

    app.task(nothing, on_failure=refund)
    with pytest.raises(ConfigError, match="cannot be called with a run's id alone"):
        app.start()


def test_a_stored_job_takes_the_options_that_are_data_and_lists_them():
    app = Scheduler("memory://")
    options = {"retries": 2, "backoff": ["1m", "1h"], "on_failure": "page", "jitter": "10m"}
    app.admin.put_job("a", {"every": "1h", "command": "true", **options})
    listed = app.admin.job("a").options
    assert [listed[name] for name in options] == ["2", "1m, 1h", "page", "10m"]


def test_the_options_of_tasks_are_checked_too():
    app = Scheduler("memory://")
    with pytest.raises(ConfigError, match="without retries"):
        app.task(backoff="5s")
    task = app.task(nothing, concurrency=4)
    with pytest.raises(ConfigError, match="no effect without a key"):
        task.using(on_conflict="keep")
    with pytest.raises(ConfigError, match="grace='5m' has no effect"):
        task.schedule(Every("1h"), key=1, grace="5m")


def test_a_file_blames_only_the_key_that_is_wrong():
    job = '[jobs.a]\ncommand = "true"\nmissed = "skip"\ngrace = "5m"\nevery = "1M"\ntimeout = "x"'
    mistakes = parse_toml(job, "jobs.toml").mistakes
    assert [each.key for each in mistakes] == ["every", "timeout"]
    assert "minutes or months" in mistakes[0].text


@pytest.mark.parametrize(
    ("triggers", "zone"),
    [
        ([Every("1h")], "Asia/Tokyo"),
        ([Every("1h", mode="after-finish")], "Asia/Tokyo"),
        ([Every("1h", times=99), At("2031-01-01T00:00Z")], "Asia/Tokyo"),
        ([], "Asia/Tokyo"),
        ([Cron("0 3 * * *", timezone="UTC", times=99), Every("1h")], "UTC"),
        ([Cron("0 3 * * *", timezone="Europe/Berlin")], "Europe/Berlin"),
    ],
)
def test_a_cron_override_is_read_in_the_zone_of_its_job(triggers, zone):
    app = Scheduler("memory://", timezone="Asia/Tokyo")
    app.job(triggers)(nothing)
    with Harness(app, start=START, nodes=1) as cluster:
        for earlier in (None, "every 5m"):
            if earlier:
                cluster.admin.override("nothing", earlier)
            # The console offers this zone in its form.
            assert cluster.admin.job("nothing").timezone == zone
            cluster.admin.override("nothing", "0 8 * * *")
            cluster.advance("2s")
            assert cluster.admin.job("nothing").next.astimezone(ZoneInfo(zone)).hour == 8


def test_the_zone_of_an_interval_job_in_a_file_applies_to_its_override():
    admin = Scheduler("memory://").admin
    admin.put_job("a", {"every": "1h", "timezone": "Asia/Tokyo", "command": "true"})
    admin.override("a", "0 8 * * *")
    assert admin.job("a").next.astimezone(TOKYO).hour == 8


def test_calendar_steps_keep_the_date_in_the_named_zone_of_their_start():
    start = datetime(2030, 3, 1, tzinfo=TOKYO)
    assert CalendarEvery(months=1, start=start).next_after(start) == start.replace(month=4)
    in_utc = CalendarEvery(months=1, start=start, timezone="UTC")
    assert in_utc.next_after(start) == datetime(2030, 3, 28, 15, tzinfo=UTC)
