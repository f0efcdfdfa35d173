"""Finds and ends a command's processes.

As a script, it kills them once the wrapper that holds its stdin is gone. That interpreter is bare,
so only the standard library can be imported here.
"""

import os
import signal
import sys
from collections.abc import Iterator, Set
from contextlib import suppress
from pathlib import Path

FORWARDED = tuple(
    each
    for each in signal.Signals
    if each.name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
)
_PROC = Path("/proc")


def send(groups: Set[int], number: int) -> None:
    for group in groups:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)


def with_offshoots(groups: Set[int]) -> set[int]:
    """These groups and, on Linux, those that their members started, as `timeout` does."""
    found, processes = set(groups), list(_processes())
    while True:
        members = {pid for pid, _, group in processes if group in found}
        more = {group for _, parent, group in processes if parent in members}
        if not (more := more - found - {os.getpgrp()}):
            return found
        found |= more


def in_session(leader: int) -> set[int]:
    """On Linux, its groups, also those whose parents have exited."""
    groups = set()
    for pid, _, group in _processes():
        with suppress(OSError):
            if os.getsid(pid) == leader:
                groups.add(group)
    return groups


def is_alive(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    # Zombies answer too, and in a container nothing may ever reap them.
    return not (_PROC / "self/stat").exists() or any(each == group for *_, each in _processes())


def reap_orphans(group: int) -> None:
    """They fall to this process if it is a container's first."""
    with suppress(ChildProcessError):
        while os.waitpid(-group, os.WNOHANG)[0]:
            pass


def _processes() -> Iterator[tuple[int, int, int]]:
    """The id, parent and group of each live process. Empty without Linux's /proc."""
    for entry in _PROC.glob("[0-9]*"):
        with suppress(OSError, ValueError):
            state, parent, group = (entry / "stat").read_bytes().rpartition(b")")[2].split()[:3]
            if state != b"Z":
                yield int(entry.name), int(parent), int(group)


if __name__ == "__main__":
    # systemd signals every process of a service.
    for _number in FORWARDED:
        signal.signal(_number, signal.SIG_IGN)
    # Each line lists the groups as they then were. An id in an older one may have been reused.
    if _lines := sys.stdin.read().splitlines():
        send(with_offshoots(set(map(int, _lines[-1].split()))), signal.SIGKILL)
