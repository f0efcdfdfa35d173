"""A parent's hold on a child process. The child's end is `Lifeline`."""

import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import IO

import onbeat

_LONGEST_REASON = 65_536


class Child:
    """A fresh interpreter that runs `module`, with a socket to this process as its stdin."""

    def __init__(
        self,
        module: str,
        arguments: Sequence[str],
        environment: Mapping[str, str] | None = None,
        folder: Path | None = None,
        stderr: IO[bytes] | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        # -P keeps the folder's files from shadowing our imports, unless onbeat is among them.
        isolation = [] if Path(onbeat.__file__).parents[1] == (folder or Path.cwd()) else ["-P"]
        self._line, theirs = socket.socketpair()
        self._line.setblocking(False)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, *isolation, "-m", module, *arguments],
                stdin=theirs.fileno(),
                stderr=stderr,
                pass_fds=descriptors,
                env=environment,
                cwd=folder,
                # Out of the terminal's reach, so that only the parent hears Ctrl-C.
                start_new_session=True,
            )
        self.pid = self._process.pid

    def status(self) -> int | None:
        """None while it runs, and minus the signal's number if one killed it."""
        return self._process.poll()

    def forward(self, number: int) -> None:
        """Have it receive a signal, as soon as it is far enough along to take one cleanly."""
        with suppress(OSError):
            self._line.send(bytes([number]))

    def reason(self) -> str:
        """Why starting it again would not help, if it said so before it exited."""
        with suppress(OSError):
            return self._line.recv(_LONGEST_REASON).decode(errors="replace")
        return ""

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def release(self) -> None:
        """Let go. If it still runs, it drains and exits."""
        self._line.close()


def ending(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


@contextmanager
def queued_signals(*numbers: signal.Signals) -> Iterator[SimpleQueue[int]]:
    """Queue these signals, so that none lands between starting a child and noting it down."""
    queue: SimpleQueue[int] = SimpleQueue()
    previous = {each: signal.signal(each, lambda number, _: queue.put(number)) for each in numbers}
    try:
        yield queue
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
