"""Exit, forks and a stepped wall clock, in real processes."""

import os
import subprocess
import sys

import pytest

from tests.support.servers import faketime_environment

pytestmark = pytest.mark.slow

PRELUDE = """
import os, pathlib, sys, threading, time
from datetime import UTC, datetime, timedelta
from onbeat import ScheduledExecutor
timers = ScheduledExecutor()
"""


def output_of(program, *arguments, environment=None):
    result = subprocess.run(
        [sys.executable, "-u", "-W", "ignore", "-c", PRELUDE + program, *arguments],
        env=os.environ | (environment or {}),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


def test_exit_finishes_what_is_due_and_drops_the_rest():
    program = """
exiting = threading.Event()
timers.schedule("1d", print, "later").add_done_callback(lambda _: exiting.set())
timers.schedule_at(datetime.max.replace(tzinfo=UTC), print, "never")
timers.at_fixed_rate("1h", print, "again")
timers.submit(lambda: exiting.wait() and print("running"))
timers.submit(print, "queued")
"""
    assert output_of(program) == ["running", "queued"]


def test_a_forked_child_inherits_no_timer_and_can_set_its_own():
    program = """
parent, forked = os.getpid(), threading.Event()
timers.submit(forked.wait)
timers.submit(lambda: print("parent" if os.getpid() == parent else "inherited"))
far = timers.schedule("1d", int)
if os.fork() == 0:
    timers.schedule("1ms", print, "child")
    timers.shutdown()
    far.cancel()
    sys.exit()
os.wait()
forked.set()
"""
    assert output_of(program) == ["child", "parent"]


def test_instants_follow_a_stepped_wall_clock_and_delays_do_not(tmp_path):
    program = """
def step(offset):
    new = pathlib.Path(sys.argv[1] + ".new")
    new.write_text(offset)
    new.replace(sys.argv[1])

now = datetime.now(UTC)
soon = timers.schedule_at(now + timedelta(seconds=2), int)
distant = timers.schedule_at(now + timedelta(hours=1), int)
delay = timers.schedule("30m", int)
step("-1h")
timers.schedule("2500ms", int).result(20)
print(soon.done())
step("+2h")
distant.result(20)
print(soon.done(), delay.done())
"""
    file = tmp_path / "offset"
    printed = output_of(program, str(file), environment=faketime_environment(file=file))
    assert printed == ["False", "True", "False"]
