"""Logging for a process whose application has set up none, or that was asked for JSON."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from enum import StrEnum, auto

from onbeat.cli import json_logs
from onbeat.cli.errors import tell
from onbeat.cli.text import inert_lines, without_passwords
from onbeat.scheduler import Scheduler

log = logging.getLogger("onbeat")


class LogLevel(StrEnum):
    DEBUG = auto()
    INFO = auto()
    WARNING = auto()
    ERROR = auto()


class LogFormat(StrEnum):
    TEXT = auto()
    JSON = auto()


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).astimezone()
        text = "\n".join(inert_lines(without_passwords(super().format(record))))
        return f"{time.isoformat(' ', 'milliseconds')} {text}"


def install_logging(
    level: LogLevel | None, form: LogFormat = LogFormat.TEXT, node: Scheduler | None = None
) -> None:
    """Call after the application's import. A `level` that was asked for always holds for onbeat."""
    if level:
        log.setLevel(level.name)
    root = logging.getLogger()
    if all(isinstance(each, logging.NullHandler) for each in [*root.handlers, *log.handlers]):
        handler = logging.StreamHandler()
        handler.setFormatter(_Formatter("%(levelname)s [%(process)d] %(name)s: %(message)s"))
        root.addHandler(handler)
        # Other libraries' debug output would bury onbeat's.
        root.setLevel(max(log.level if level else logging.INFO, logging.INFO))
    if form is LogFormat.JSON:
        json_logs.switch_to_json(node)


def prepare_logging(form: LogFormat) -> None:
    """Call first, so that a command's earliest warnings and its last words are JSON too."""
    if form is LogFormat.JSON:
        json_logs.catch_strays()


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
