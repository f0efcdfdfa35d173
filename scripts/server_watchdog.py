"""Ends a test server and removes its folder when the process that owns it dies.

Usage: server_watchdog.py OWNER_PID FOLDER PID_FILE STOP_SIGNAL

The owner starts this as the leader of a new process group, and starts the server in that group.
Linux's parent-death signal would not do: it fires when the starting *thread* ends, and it leaves
the folder behind.
"""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

POLL_SECONDS = 0.1
SHUTDOWN_SECONDS = 5


def main(owner_pid: int, folder: Path, pid_file: Path, stop_signal: signal.Signals) -> None:
    signal.signal(stop_signal, signal.SIG_IGN)
    # The kernel hangs up on an orphaned group that has a frozen member.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    while os.getppid() == owner_pid:
        time.sleep(POLL_SECONDS)

    # Ask first, because a killed PostgreSQL leaves its shared memory behind.
    group = os.getpid()
    os.killpg(group, stop_signal)
    os.killpg(group, signal.SIGCONT)
    deadline = time.monotonic() + SHUTDOWN_SECONDS
    while pid_file.exists() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), signal.Signals[sys.argv[4]])
