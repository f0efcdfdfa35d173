"""The commands that change limits, pause partitions and enqueue with flow control."""

import secrets
from datetime import timedelta

import pytest

from onbeat import Scheduler


@pytest.fixture
def admin(namespace, monkeypatch, declare):
    monkeypatch.setenv("ONBEAT_STORE", f"memory://{secrets.token_hex(6)}")
    monkeypatch.setenv("ONBEAT_NAMESPACE", namespace)
    app = Scheduler()
    app.task(name="sync", rate="5/s", partition="{tenant}")(lambda tenant=0, revision=0: None)
    app.task(name="post", ordered=True, partition="{account}")(lambda account: None)
    with app.admin:
        declare(app)
        yield app.admin


def enqueue(onbeat, *flags):
    result = onbeat("enqueue", "sync", *flags)
    assert (result.status, result.err) == (0, "")
    return result.out.strip()


def test_a_paused_partition_is_the_reason_that_its_runs_wait(onbeat, admin):
    enqueue(onbeat, "--partition", "acme")
    paused = onbeat("pause", "sync", "--partition", "acme", "--by", "on-call")
    assert paused.out.startswith("Paused partition 'acme' of 'sync'")
    assert "1 partition paused" in onbeat("jobs").out
    listing = onbeat("runs", "--state", "pending").out
    assert "acme" in listing
    assert "its partition was paused by on-call" in listing
    assert onbeat("resume", "sync", "--partition", "acme").status == 0
    assert [run.reason for run in admin.runs() if "paused" in (run.reason or "")] == []
    assert "nothing changed" in onbeat("resume", "sync", "--partition", "acme").out


def test_limits_are_overridden_one_by_one_and_cleared_together(onbeat, admin):
    assert onbeat("override", "sync", "--rate", "2/s", "--concurrency", "3").status == 0
    flags = "--partition-concurrency", "1", "--partition-rate", "9/m"
    assert onbeat("override", "sync", *flags).status == 0
    assert admin.job("sync").limits == {
        "concurrency": "3",
        "rate": "2/s",
        "partition_concurrency": "1",
        "partition_rate": "9/m",
    }
    assert "limits overridden by" in onbeat("jobs").out
    assert onbeat("override", "sync", "--clear").status == 0
    assert admin.job("sync").limits == {"rate": "5/s"}


def test_enqueue_takes_the_options_of_a_call(onbeat, admin):
    run = admin.run(enqueue(onbeat, "--partition", "7", "--expires", "1m"))
    assert (run.partition, run.expires - run.due) == ("7", timedelta(minutes=1))

    unique = "--key", "once", "--unique-for", "1h", "--args"
    assert enqueue(onbeat, *unique, "[1, 1]") == (first := enqueue(onbeat, *unique, "[1, 2]"))
    assert admin.run(first).arguments == "[1,1]"

    debounced = "--key", "last", "--delay", "1m", "--max-delay", "5m", "--args"
    assert enqueue(onbeat, *debounced, "[1, 1]") == (last := enqueue(onbeat, *debounced, "[1, 2]"))
    assert admin.run(last).arguments == "[1,2]"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("override sync --rate fast", "'fast' is not a rate"),
        ("override sync --rate 2/s --clear", "or else --clear"),
        ("pause --all --partition acme", "a partition belongs to one task"),
        ("enqueue sync --expires soon", "--expires"),
        ("enqueue sync --unique-for 1h", "without a key"),
        ('enqueue post --args ["cash"]', "partition"),
    ],
)
def test_a_mistake_changes_nothing(onbeat, admin, command, message):
    result = onbeat(*command.split())
    assert (result.status, message in result.err) == (2, True), result.err
    assert (admin.changes(), admin.runs()) == ([], [])
