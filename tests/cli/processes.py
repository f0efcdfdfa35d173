"""Looking at processes that a command under test has started."""

import re
from pathlib import Path


def arguments_of(pid):
    return Path(f"/proc/{pid}/cmdline").read_text().split("\0")


def children_of(process):
    """The pids that a supervisor says it has started, in order."""
    return [int(pid) for pid in re.findall(r"process (\d+) started", process.err())]
