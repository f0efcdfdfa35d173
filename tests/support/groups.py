"""Ending the process groups that a test has started."""

import os
import signal
import subprocess
from contextlib import suppress


def end_group(leader):
    leader.terminate()
    with suppress(subprocess.TimeoutExpired):
        leader.wait(10)
    # Once it is reaped, its id may be another's.
    if leader.poll() is None:
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()
