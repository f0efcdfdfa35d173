import re
import signal

import pytest

from onbeat.cli.demo.node import LedgerEntry, WindowCounts, count_windows
from tests.support.pids import running
from tests.support.waiting import wait_for
from tests.web.support import Client, token_file


def started(window, node, attempt=1):
    return [LedgerEntry("started", window, attempt, node, 0)]


def ran(window, node, attempt=1):
    return [*started(window, node, attempt), LedgerEntry("finished", window, attempt, node, 0)]


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([], WindowCounts(0, 0, 0, 0)),
        (ran(1, "a") + ran(2, "b"), WindowCounts(2, 0, 0, 0)),
        (ran(1, "a") + ran(4, "b"), WindowCounts(4, 0, 2, 0)),
        (ran(1, "a") + ran(1, "b"), WindowCounts(1, 1, 0, 0)),
        (ran(1, "a") + ran(1, "a"), WindowCounts(1, 1, 0, 0)),
        (started(1, "killed") + ran(1, "b", 2), WindowCounts(1, 0, 0, 1)),
        (started(1, "killed") + ran(2, "b"), WindowCounts(2, 0, 1, 0)),
        (ran(1, "killed") + ran(1, "b", 2), WindowCounts(1, 1, 0, 0)),
        (started(1, "a") + ran(1, "b", 2), WindowCounts(1, 1, 0, 0)),
    ],
)
def test_the_count_excuses_only_the_killed_start(entries, expected):
    assert count_windows(entries, "killed") == expected


def assert_nothing_is_left(output, folder):
    pids = re.findall(r"is pid (\d+)", output)
    assert len(pids) == 3
    assert not any(map(running, pids))
    assert list(folder.iterdir()) == []


@pytest.mark.slow
@pytest.mark.matrix
def test_the_demo_survives_its_kill(spawn, folder):
    result = spawn("demo", TMPDIR=str(folder), ONBEAT_STORE="not for the demo").result()
    assert (result.status, result.err) == (0, "")
    victim, window = re.search(r"(\S+) dies in the middle of window (\S+)\.", result.out).groups()
    successor = re.search(rf"window {window}  run by (\S+) \(attempt 2\)", result.out)[1]
    assert successor != victim
    windows = result.out.count("run by")
    assert result.out.splitlines()[-1] == f"{windows} windows, 0 duplicates, 0 gaps"
    assert_nothing_is_left(result.out, folder)


@pytest.mark.matrix
@pytest.mark.slow
@pytest.mark.parametrize("moment", ["is pid", "run by"])
def test_ctrl_c_leaves_nothing(spawn, folder, moment):
    process = spawn("demo", TMPDIR=str(folder))
    wait_for(lambda: moment in process.out(), "the demo to get going")
    process.press_ctrl_c()
    result = process.result()
    assert (result.status, result.err) == (128 + signal.SIGINT, "")
    assert_nothing_is_left(result.out, folder)


@pytest.mark.matrix
@pytest.mark.slow
def test_the_console_demo_has_a_past_a_healthy_cluster_and_leaves_nothing(spawn, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    process = spawn("demo", "--console", "--bind=0", TMPDIR=str(scratch))
    wait_for(lambda: "The shop is live" in process.out(), "the demo to start", timeout=120)
    url = re.search(r"Console +(\S+)", process.out())[1]
    token = token_file(process.out()).read_text().strip()
    assert token not in process.out() + process.err()
    with Client(url, token) as client:
        assert len(client.items("jobs")) > 10
        assert client.items("dead-letters")
        assert client.items("batches")[-1]["succeeded"] == 9
        assert client.read("jobs/resize_photo")["limits"]["rate"] == "30/m"
        assert client.items("runs", job="resize_photo")[0]["partition"]
        assert len(client.read("jobs/aggregate_sales")["upstreams"]) == 2
        assert client.items("runs", job="aggregate_sales", state="succeeded")
        receipt = client.items("runs", job="send_receipt", state="succeeded")[-1]
        assert "req-" in receipt["carried"]
        assert "at mailing receipt-" in receipt["output"]
        assert len(client.items(f"runs/{receipt['id']}/steps")) == 2
        schedules = client.items("jobs/mail_price_alert/schedules")
        assert [each["paused"] for each in schedules] == [False, True, False, False]
        wait_for(lambda: client.items("runs", job="warm_page_cache", state="succeeded"), "the call")
        assert [each for each in client.items("doctor") if each["severity"] == "error"] == []
    process.press_ctrl_c()
    assert process.result().status == 0
    assert not any(map(running, re.findall(r"is pid (\d+)", process.out())))
    assert list(scratch.iterdir()) == []
