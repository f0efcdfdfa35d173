"""Reads a jobs file again on SIGHUP, and passes its contents on to the processes that run it."""

import os
import signal
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

from onbeat._core.definitions import decode, encode
from onbeat._core.errors import ConfigError, pluralize
from onbeat._core.runtime import IS_POSIX
from onbeat._jobfiles.reading import text_of
from onbeat.cli.errors import describe, message_lines
from onbeat.cli.logs import log
from onbeat.cli.targets import FileContents, FileTarget

if IS_POSIX:
    import fcntl


class ReloadListener:
    """Catches SIGHUP from the moment it is built, so that one during start-up kills nothing."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[int] = SimpleQueue()
        signal.signal(signal.SIGHUP, lambda number, _: self._queue.put(number))

    def request(self) -> None:
        """Do as if SIGHUP had come."""
        self._queue.put(signal.SIGHUP)

    def start(self, reload: Callable[[], None]) -> None:
        """Call `reload` on a thread for each SIGHUP, those that have already come included."""
        Thread(target=self._serve, args=[reload], name="onbeat-reload", daemon=True).start()

    def _serve(self, reload: Callable[[], None]) -> None:
        while self._queue.get():
            try:
                reload()
            except ConfigError as error:
                log.error(
                    "not reloaded; the jobs stay as they are: %s", "\n".join(message_lines(error))
                )
            except Exception as error:
                log.error("not reloaded: unexpected %s", describe(error, in_application=False))


def reload_file(
    file: FileTarget, first: FileContents | None, apply: Callable[[FileContents], None]
) -> None:
    """Read `file` again, and `apply` its jobs. The node's settings stay those of any `first`."""
    # A pipe that has been read, or a save that failed, would pass for a file without jobs.
    if (path := Path(file.path)).exists() and not path.is_file():
        raise ConfigError(f"{path} is not a regular file, so it cannot be read again")
    if not text_of(path).strip():
        raise ConfigError(f"{path} is empty; to remove every job, leave a comment in it")
    contents = file.read(log.warning)
    if first and contents.node != first.node:
        log.warning("%s: changes under [node] take effect at the next start", file.path)
    apply(FileContents(contents.tables, (first or contents).node, contents.name))
    log.info("reloaded %s, with %s", file.path, pluralize(len(contents.tables), "job"))


class SharedContents:
    """A file's last good contents, in a nameless file that a supervisor shares with its children.

    If the children read the original, one that restarts while that is broken would have no jobs.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        os.set_inheritable(descriptor, False)

    def write(self, contents: FileContents) -> None:
        content = encode(contents).encode()
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
        try:
            # Room first, so that a full disk leaves the old contents whole.
            old_size = os.fstat(self.descriptor).st_size
            padding = b" " * (len(content) - old_size)
            if os.pwrite(self.descriptor, padding, old_size) < len(padding):
                raise OSError("the temporary folder is full")
            os.pwrite(self.descriptor, content.ljust(old_size), 0)
        finally:
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def read(self) -> FileContents:
        fcntl.lockf(self.descriptor, fcntl.LOCK_SH)
        try:
            content = os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0)
        finally:
            fcntl.lockf(self.descriptor, fcntl.LOCK_UN)
        return decode(content.decode(), FileContents)
