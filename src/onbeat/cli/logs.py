"""Logging for a process whose application has set up none."""

import logging
from datetime import UTC, datetime
from enum import StrEnum, auto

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
