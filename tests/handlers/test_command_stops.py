"""A run is over only when its command's processes are."""

import os
import socket
import subprocess
import time

import pytest

from onbeat.events import RunFinished, RunTimedOut
from onbeat.handlers.tethers import kill_at_hangup
from tests.support.pids import exists, running
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

NOTE_PIDS = "echo [$$, $!] > draft; mv draft pids"


def test_a_timeout_ends_the_group_and_keeps_the_output(app, ended, notes, tmp_path):
    text = f"trap 'echo told; exit 0' TERM; sleep 600 & {NOTE_PIDS}; wait"
    app.command("job", text, cwd=tmp_path, timeout="1s")
    app.command("other", "true")
    timeouts = []
    app.on(RunTimedOut)(timeouts.append)
    (run,) = ended(meanwhile=lambda: app.admin.run_now("other"))
    shell, child = notes.read("pids")
    assert (exists(shell), running(child)) == (False, False)
    assert (run.state, run.reason, run.output) == ("failed", "timed out after 1s", "told\n")
    assert [each.state for each in app.admin.runs(job="other")] == ["succeeded"]
    wait_for(lambda: timeouts, "the event")


def test_what_ignores_sigterm_is_killed_before_the_outcome(app, ended, notes, tmp_path):
    text = f"(trap '' TERM; exec yes) & {NOTE_PIDS}; wait"
    app.command("job", text, cwd=tmp_path, timeout="1s")
    alive = []
    app.on(RunFinished)(lambda _: alive.append(any(map(running, notes.read("pids")))))
    began = time.monotonic()
    (run,) = ended()
    assert time.monotonic() - began >= 1 + 5
    assert (run.reason, wait_for(lambda: alive, "the event")) == ("timed out after 1s", [False])


@pytest.mark.parametrize(
    "text",
    [
        f"sleep 600 & {NOTE_PIDS}; kill -STOP $$",
        f"timeout 600 sh -c 'sleep 600 & {NOTE_PIDS}; wait'; true",
        f"(timeout 600 sh -c 'sleep 1; sleep 600 & {NOTE_PIDS}; wait' &); sleep 600",
        f"exec >&- 2>&-; sleep 600 & {NOTE_PIDS}; wait",
    ],
    ids=["suspended", "in another group", "in an orphaned group", "without output"],
)
def test_a_cancellation_ends_every_process(app, ended, notes, tmp_path, text):
    def cancel():
        notes.read("pids")
        app.admin.cancel(app.admin.runs()[0].id)

    app.command("job", text, cwd=tmp_path)
    assert ended(meanwhile=cancel)[0].state == "cancelled"
    assert not any(map(running, notes.read("pids")))


def test_a_background_child_that_holds_the_pipe_is_ended(app, ended, notes, tmp_path):
    app.command("job", f"sleep 600 & {NOTE_PIDS}; echo done", cwd=tmp_path)
    (run,) = ended()
    assert not any(map(running, notes.read("pids")))
    assert run.state == "succeeded"
    assert run.output.startswith("done\n\n[onbeat: it left processes running")


def test_a_daemon_neither_holds_up_the_run_nor_ends_with_it(app, ended, notes, tmp_path):
    daemon = "echo $$ > draft; mv draft pid; exec sleep 600"
    text = f"setsid sh -c '{daemon}' & until [ -e pid ]; do sleep 0.01; done"
    app.command("job", text, cwd=tmp_path)
    try:
        assert ended()[0].state == "succeeded"
        assert running(notes.read("pid"))
    finally:
        os.kill(notes.read("pid"), 9)


def test_many_runs_leave_no_descriptors(app, ended):
    def pipes_and_sockets():
        links = (os.path.realpath(each.path) for each in os.scandir("/proc/self/fd"))
        return {link for link in links if "pipe:" in link or "socket:" in link or "memfd" in link}

    app.command("job", "true", shards=60)
    before = pipes_and_sockets()
    assert {run.state for run in ended(count=60)} == {"succeeded"}
    app.stop()
    assert pipes_and_sockets() <= before


def test_tying_a_group_that_is_already_gone_is_no_error():
    with subprocess.Popen(["true"], start_new_session=True) as process:
        pass
    ours, theirs = socket.socketpair()
    with ours, theirs:
        kill_at_hangup(ours, process.pid)
