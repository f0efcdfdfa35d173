"""A command's process group, from its start until the last of it is gone."""

import math
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from onbeat.handlers import process_groups, tethers
from onbeat.handlers.users import Account

# Seconds from SIGTERM to SIGKILL.
PATIENCE = 5.0
_POLL = 0.05
_CHUNK = 64 * 1024
# The most that a pipe can be made to hold, so the most that its dead writers can have left.
_CHUNKS_IN_A_PIPE = 16


class Spawned:
    """Building it starts the command, or raises. `cleanup` kills whatever is then left of it."""

    def __init__(
        self,
        words: Sequence[str],
        account: Account,
        on_output: Callable[[bytes], None],
        cleanup: ExitStack,
        **options: Any,
    ) -> None:
        self._on_output = on_output
        self._pause = 0.001
        self.exited = False
        # Negative for a signal. None also if something else has reaped it.
        self.code: int | None = None
        with tethers.starting_a_child(), ExitStack() as theirs:
            self._pipe, sink = os.pipe()
            cleanup.callback(os.close, self._pipe)
            theirs.callback(os.close, sink)
            # Or that user could not open /dev/stderr.
            account.give(sink)
            # Both ends stay here, because a command may close what it inherits.
            tether = [tethers.kept_from_forks(end, cleanup) for end in socket.socketpair()]
            self._process = subprocess.Popen(
                words, stdout=sink, stderr=sink, start_new_session=True, **account.switch, **options
            )
            self._groups = {self._process.pid}
            for end in tether:
                tethers.kill_at_hangup(end, self._process.pid)
        self._poller = select.poll()
        self._poller.register(self._pipe, select.POLLIN)
        self._open = True
        cleanup.callback(self._kill)

    def wait_for_exit(self, give_up: Callable[[], bool]) -> None:
        """Of the command itself. The end of its output says nothing: others may hold the pipe."""
        while not self.exited and not give_up():
            self._listen()
            self._reap()

    def wait_for_group(self, seconds: float) -> bool:
        """Whether all of it is gone."""
        until = time.monotonic() + seconds
        while self._alive():
            if time.monotonic() >= until:
                return False
            self._listen()
        for _ in range(_CHUNKS_IN_A_PIPE):
            self._read(0)
        return True

    def end(self) -> None:
        """Return once it is gone, with any groups that its members have started."""
        self._send(signal.SIGTERM)
        self._send(signal.SIGCONT)
        if not self.wait_for_group(PATIENCE):
            self._kill()

    def _kill(self) -> None:
        while self._groups:
            self._send(signal.SIGKILL)
            self.wait_for_group(1)

    def _send(self, number: int) -> None:
        # Otherwise the session's id may have been reused.
        if self._process.pid in self._groups:
            self._groups |= process_groups.in_session(self._process.pid)
        self._groups = process_groups.with_offshoots(self._groups)
        process_groups.send(self._groups, number)

    def _alive(self) -> bool:
        # A group that has ended is forgotten, because its id may be reused.
        living = set(filter(process_groups.is_alive, self._groups))
        self._reap()
        self._groups = living if self.exited else living | {self._process.pid}
        return bool(self._groups)

    def _reap(self) -> None:
        # `Popen.poll` would report success if the application ignores SIGCHLD.
        if not self.exited:
            try:
                pid, status = os.waitpid(self._process.pid, os.WNOHANG)
            except ChildProcessError:
                self.exited = True
            else:
                self.exited = bool(pid)
                self.code = os.waitstatus_to_exitcode(status) if pid else None
        if self.exited:
            self._process.returncode = self.code or 0
            for group in self._groups:
                process_groups.reap_orphans(group)

    def _listen(self) -> None:
        if not self._open:
            # The exit usually follows the end of the output at once.
            time.sleep(self._pause)
            self._pause = min(2 * self._pause, _POLL)
        until = time.monotonic() + _POLL
        while self._open and (left := until - time.monotonic()) > 0:
            self._read(left)

    def _read(self, seconds: float) -> None:
        if self._open and self._poller.poll(math.ceil(seconds * 1000)):
            chunk = os.read(self._pipe, _CHUNK)
            self._open = bool(chunk)
            self._on_output(chunk)
