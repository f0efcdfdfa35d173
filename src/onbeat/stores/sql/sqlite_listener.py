"""Wake-ups on SQLite, from the counters that signals raise."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from onbeat.model.operations import Topic

# In seconds. Waking up is most of an idle node's work, so it looks less often after a quiet spell.
_POLL, _IDLE_POLL, _QUIET = 0.05, 0.1, 3.0
# Seconds from a write to the log until its commit can be read, with some to spare.
_AFTERGLOW = 0.12


class CounterListener:
    def __init__(self, read: Callable[[], set[tuple[Topic, int]]], log: Path) -> None:
        self._read = read
        self._log = log
        self._written_at = 0.0
        self._heard = read()
        self._heard_at = time.monotonic()

    def wait(self, seconds: float) -> set[Topic]:
        end = time.monotonic() + seconds
        while True:
            is_idle = time.monotonic() > self._heard_at + _QUIET
            time.sleep(min(seconds, _IDLE_POLL if is_idle else _POLL))
            before, self._heard = self._heard, self._read() if self._is_astir() else self._heard
            if self._heard != before:
                self._heard_at = time.monotonic()
            if self._heard != before or time.monotonic() >= end:
                return {topic for topic, _ in self._heard - before}

    def close(self) -> None:
        pass

    def _is_astir(self) -> bool:
        """The write-ahead log's time tells for far less than a query would cost."""
        with suppress(OSError):
            before, self._written_at = self._written_at, self._log.stat().st_mtime
            return self._written_at != before or time.time() - before < _AFTERGLOW
        return True
