"""Logging for a process whose application has set up none."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from enum import StrEnum, auto

from onbeat.cli.errors import tell
from onbeat.cli.text import inert_lines, without_passwords

log = logging.getLogger("onbeat")


class LogLevel(StrEnum):
    DEBUG = auto()
    INFO = auto()
    WARNING = auto()
    ERROR = auto()


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).astimezone()
        text = "\n".join(inert_lines(without_passwords(super().format(record))))
        return f"{time.isoformat(' ', 'milliseconds')} {text}"


def install_logging(level: LogLevel | None) -> None:
    """Call after the application's import. A `level` that was asked for always holds for onbeat."""
    if level:
        log.setLevel(level.name)
    root = logging.getLogger()
    if any(not isinstance(each, logging.NullHandler) for each in [*root.handlers, *log.handlers]):
        return
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(levelname)s [%(process)d] %(name)s: %(message)s"))
    root.addHandler(handler)
    # Other libraries' debug output would bury onbeat's.
    root.setLevel(max(log.level if level else logging.INFO, logging.INFO))


class _Teller(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A closed stderr must not end the thread that renews a lease.
        with suppress(OSError):
            tell(record.getMessage())


@contextmanager
def logs_told(verbose: bool = False) -> Iterator[logging.Handler]:
    """For a short command: onbeat's warnings as plain lines, and none of the drivers'."""
    handler, root, level = _Teller(), logging.getLogger(), log.level
    handler.addFilter(logging.Filter(log.name))
    root.addHandler(handler)
    log.setLevel(logging.INFO if verbose else logging.WARNING)
    try:
        yield handler
    finally:
        log.setLevel(level)
        root.removeHandler(handler)
