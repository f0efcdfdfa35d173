"""Seeing and changing a job's shards from the command line."""

import pytest

from onbeat import Scheduler
from tests.support.waiting import wait_for


@pytest.fixture
def app(namespace, monkeypatch, declare):
    monkeypatch.setenv("ONBEAT_STORE", f"memory://{namespace}")
    app = Scheduler(node_name="web-1", labels={"zone": "a"})
    app.job(name="sync", shards=2, after_window=lambda: None)(lambda: None)
    app.job(name="warm", shards=["[north]", {"db": 2}])(lambda: None)
    declare(app)
    return app


def words(result):
    assert result.status == 0, result.err
    return [" ".join(line.split()) for line in result.out.splitlines()]


@pytest.mark.slow
def test_shards_are_listed_with_their_nodes_and_in_runs(onbeat, app):
    with app:
        assert words(onbeat("shards", "warm")) == [
            "SHARD STATE NODE PARAMETER",
            '0 active web-1 "[north]"',
            '1 active web-1 {"db":2}',
        ]
        app.admin.run_now("sync")
        wait_for(lambda: len(app.admin.runs(state="succeeded")) == 3, "the window")
    assert {line.split()[3] for line in words(onbeat("runs"))[1:]} == {"0/2", "1/2", "after"}


def test_a_shard_is_switched_off_and_on(onbeat, app):
    assert words(onbeat("shards", "sync", "--disable", "1")) == ["Disabled shard 1 of 'sync'."]
    assert [each["disabled"] for each in onbeat("shards", "sync", "--json").json()] == [False, True]
    assert "2 shards, 1 of them disabled" in onbeat("jobs").out
    assert words(onbeat("shards", "sync", "--enable", "1")) == ["Enabled shard 1 of 'sync'."]
    assert "nothing changed" in onbeat("shards", "sync", "--enable", "1").out


def test_the_count_and_the_placement_are_overridden(onbeat, app):
    flags = "--shards 5 --prefer zone=a --prefer zone=b --require web-1 --by ann"
    assert words(onbeat("override", "sync", *flags.split())) == ["Overrode 'sync'."]
    listed = onbeat("jobs").out
    assert "5 shards; prefers zone=a|b; requires node=web-1; placement overridden by ann" in listed
    assert "(its code has 2 shards)" in listed
    assert onbeat("override", "sync", "--require", "").status == 0
    assert onbeat("override", "warm", "--shards", '["east"]').status == 0
    assert [(job.shards, job.require) for job in app.admin.jobs()] == [(5, {}), (1, {})]
    assert onbeat("override", "sync", "--clear").status == 0
    assert (app.admin.jobs()[0].shards, app.admin.jobs()[0].prefer) == (2, {})


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("override sync --shards many", "is not a count"),
        ("override sync --shards 0", "from 1 to 10,000"),
        ("override sync --shards 3 --clear", "--clear"),
        ("override sync --prefer zone=", "is not a name"),
        ("override warm --shards 3", "a list of parameters"),
        ("shards sync --disable 2", "from 0 to 1"),
        ("shards sync --disable 1 --enable 0", "only one"),
        ("shards snyc", "did you mean 'sync'"),
    ],
)
def test_mistakes_are_refused(onbeat, app, command, message):
    assert message in onbeat(*command.split()).refusal()


def test_the_schedules_override_is_cleared_apart_from_the_shards(onbeat, app):
    assert onbeat("override", "sync", "--every", "5m", "--shards", "3").status == 0
    cleared = onbeat("override", "sync", "--clear", "--only", "schedule")
    assert words(cleared)[0] == "Cleared the schedule override of 'sync'."
    assert (app.admin.job("sync").overridden, app.admin.job("sync").shards) == (None, 3)
    assert "placement" in onbeat("override", "sync", "--clear", "--only", "shards").refusal()
