"""`onbeat run` and `check` with a jobs file or a crontab."""

import os
import re
import signal
import time
from pathlib import Path

import pytest

from onbeat import Admin, Locks
from tests.support.waiting import wait_for

STORE = "sqlite:///shop.db"
SAMPLES = Path(__file__).parent.parent / "data" / "crontabs"
NO_SUCH_USER = "@daily no-such-user true\n"

alone_and_supervised = pytest.mark.parametrize("mode", [[], ["--processes", "2"]], ids=["1", "N"])


def ticking(name, more=""):
    return f"[jobs.{name}]\nevery = '100ms'\ncommand = 'echo >> {name}.log'\n{more}\n"


def ticks(name):
    path = Path(f"{name}.log")
    return path.stat().st_size if path.exists() else 0


def wait_for_ticks(name, count=3):
    wanted = ticks(name) + count
    wait_for(lambda: ticks(name) >= wanted, f"{name} to run")


def runs(**filters):
    with Admin(STORE) as admin:
        return admin.runs(**filters)


@pytest.fixture
def running(spawn, write):
    def start(text, *flags):
        write("jobs.toml", text)
        process = spawn("run", "jobs.toml", "--store", STORE, *flags)
        process.wait_for_log("joined", times=2 if "--processes" in flags else 1)
        return process

    return start


def test_check_shows_the_zone_of_each_entry(onbeat):
    crontab = str(SAMPLES / "zones.crontab")
    result = onbeat("check", "--crontab", crontab, "--timezone", "Asia/Tokyo", "--json")
    zones = {job["command"].removeprefix("/opt/billing/bin/"): job for job in result.json()}
    assert zones["rates"]["timezone"] == zones["summary"]["timezone"] == "Asia/Tokyo"
    assert zones["audit in"]["timezone"] == "Asia/Kolkata"
    assert "line 9" in result.err


@pytest.fixture
def set_host_zone():
    with pytest.MonkeyPatch.context() as patch:

        def set_zone(name):
            patch.setenv("TZ", name)
            time.tzset()

        yield set_zone
    time.tzset()


@pytest.mark.parametrize(
    ("host", "flag"),
    [
        ("America/New_York", "--timezone America/New_York"),
        (":Europe/London", "--timezone Europe/London"),
        ("JST-9", "--timezone ZONE"),
    ],
)
def test_a_crontab_needs_a_zone_on_a_host_that_is_not_on_utc(
    onbeat, write, set_host_zone, host, flag
):
    set_host_zone(host)
    write("crontab", "0 9 * * * a\nCRON_TZ=Asia/Tokyo\n0 9 * * * b\n")
    check = "check", "--crontab", "crontab", "--json"
    assert f"line 1; this host is not on UTC, so add {flag} " in onbeat(*check).refusal()
    zones = [job["timezone"] for job in onbeat(*check, "--timezone", "UTC").json()]
    assert zones == ["UTC", "Asia/Tokyo"]
    write("crontab", "CRON_TZ=Asia/Tokyo\n0 9 * * * b\n")
    assert [job["timezone"] for job in onbeat(*check).json()] == ["Asia/Tokyo"]


def test_a_crontab_needs_no_zone_on_a_host_that_is_on_utc(onbeat, write, set_host_zone):
    set_host_zone("Etc/UTC")
    write("crontab", "0 9 * * * a\n")
    (job,) = onbeat("check", "--crontab", "crontab", "--json").json()
    assert job["timezone"] == "UTC"


@pytest.mark.slow
def test_a_node_does_not_start_with_a_crontab_in_an_unknown_zone(spawn, write):
    write("crontab", "0 9 * * * a\n")
    process = spawn("run", "--crontab", "crontab", "--store", STORE, TZ="America/New_York")
    assert "add --timezone America/New_York" in process.result().refusal()


def test_the_flag_gives_the_zone_of_a_local_time(onbeat, write):
    write("jobs.toml", "[jobs.a]\nat = 2040-06-01T09:00:00\ncommand = 'x'")
    (job,) = onbeat("check", "jobs.toml", "--timezone", "Asia/Tokyo", "--json").json()
    assert job["next"] == "2040-06-01T09:00:00+09:00"


def test_check_gives_each_mistake_a_line(onbeat, write):
    write("jobs.toml", "node.workers = 0\n" + ticking("a", "retrys = 1"))
    result = onbeat("check", "jobs.toml")
    assert (result.status, result.out) == (2, "")
    assert result.err.splitlines()[:2] == [
        "onbeat: jobs.toml has 2 mistakes",
        "onbeat:   job 'a', key 'retrys': there is no such key; did you mean 'retries'?",
    ]
    assert "key 'node.workers'" in result.err


def test_check_only_warns_of_a_user_that_this_host_lacks(onbeat, write):
    write("crontab", NO_SUCH_USER)
    result = onbeat("check", "--crontab", "crontab", "--system", "--timezone", "UTC", "--json")
    assert len(result.json()) == 1
    assert "--any-user" in result.err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["check"], "give either"),
        (["check", "jobs.toml", "--crontab", "c"], "give either"),
        (["check", "jobs.toml", "--system"], "--crontab"),
        (["check", "jobs.toml"], "No such file"),
        (["check", "--crontab", "."], "Is a directory"),
        (["run", "app.py", "--timezone", "UTC"], "--timezone is for jobs files"),
        (["run", "jobs.toml", "--label", "a"], "zone=a"),
    ],
)
def test_bad_usage(onbeat, arguments, expected):
    assert expected in onbeat(*arguments).refusal()


@pytest.mark.matrix
@pytest.mark.slow
def test_a_user_that_cannot_be_had_needs_consent(spawn, write):
    write("crontab", NO_SUCH_USER)
    command = ["run", "--crontab", "crontab", "--system", "--timezone", "UTC", "--store", STORE]
    refused = spawn(*command).result()
    assert refused.status == 2
    assert "line 1: this process cannot switch to the user 'no-such-user'" in refused.err
    spawn(*command, "--any-user").wait_for_log("joined, with 1 job")


@pytest.mark.matrix
@pytest.mark.slow
def test_an_entry_runs_at_home_with_its_settings_and_input(spawn, write, folder):
    write("home/.keep")
    entry = '@yearly (echo "$A" 5\\%; cat) > out%${B}%two'
    write("crontab", f"CRON_TZ=UTC\nHOME={folder}/home\nA=${{B}}\n# onbeat: name=a\n{entry}")
    spawn("run", "--crontab", "crontab", "--store", STORE).wait_for_log("joined")
    with Admin(STORE) as admin:
        admin.run_now("a")
    wait_for(lambda: runs(state="succeeded"), "the run")
    assert Path("home/out").read_text() == "${B} 5%\n${B}\ntwo\n"


@pytest.mark.matrix
@pytest.mark.slow
def test_flags_add_to_the_files_node_settings(running):
    node = "[node]\ncapacity = 2\nlabels = { zone = 'a', disk = 'ssd' }\n"
    job = ticking("a", "require = { zone = 'b' }")
    running(node + job, "--label", "zone=b", "--node-name", "n1", "--capacity", "4")
    wait_for_ticks("a")
    with Admin(STORE) as admin:
        (seen,) = admin.nodes()
    assert (seen.name, seen.capacity) == ("n1", 4)
    assert seen.labels == {"zone": "b", "disk": "ssd"}


@pytest.mark.matrix
@pytest.mark.slow
def test_hooks_and_locks_apply(running):
    hooked = ticking("a", "shards = 2\nafter_window = 'echo >> hook.log'")
    with Locks(STORE) as locks, locks.lock("taken"):
        running(hooked + ticking("b", "lock = 'taken'"))
        wait_for_ticks("hook")
        assert ticks("b") == 0
    wait_for_ticks("b")


@pytest.mark.matrix
@pytest.mark.slow
@alone_and_supervised
def test_sighup_swaps_the_jobs_and_lets_runs_finish(running, write, mode):
    held = "[jobs.held]\nevery = '100ms'\ncommand = 'until [ -e release ]; do sleep 0.05; done'\n"
    # Its heartbeat is too slow to be what declares the new jobs.
    process = running(ticking("old") + held, "--node-timeout", "10m", *mode)
    wait_for_ticks("old")
    wait_for(lambda: runs(job="held", state="running"), "a run to start")
    write("jobs.toml", ticking("new"))
    process.send_signal(signal.SIGHUP)
    wait_for_ticks("new", 10)
    last = ticks("old")
    wait_for_ticks("new", 5)
    assert ticks("old") == last
    write("release")
    wait_for(lambda: runs(job="held", state="succeeded"), "the run to finish")
    write("jobs.toml", ticking("new").replace("new.log", "edited.log"))
    process.send_signal(signal.SIGHUP)
    wait_for_ticks("edited")
    process.terminate()
    assert process.result().status == 0
    assert "ERROR" not in process.err()


@pytest.mark.matrix
@pytest.mark.slow
@alone_and_supervised
def test_a_broken_file_changes_nothing(running, write, mode):
    process = running(ticking("a"), "--node-timeout", "2s", *mode)
    write("jobs.toml", ticking("b") + ticking("c", "retrys = 1"))
    process.send_signal(signal.SIGHUP)
    process.wait_for_log("did you mean 'retries'?")
    write("jobs.toml", "\n")
    process.send_signal(signal.SIGHUP)
    process.wait_for_log("is empty")
    if mode:
        for pid in re.findall(r"process (\d+) started", process.err()):
            os.kill(int(pid), signal.SIGKILL)
        process.wait_for_log("joined", times=4)
    wait_for_ticks("a")
    assert ticks("b") == 0
    write("jobs.toml", "node.workers = 2\n" + ticking("b"))
    process.send_signal(signal.SIGHUP)
    wait_for_ticks("b")
    assert "take effect at the next start" in process.err()
