"""Sets up logging for the commands, as text or as one JSON object a line.

An application's own logging is left alone, unless JSON was asked for.

In JSON, a field of `extra=` that has the name of a standard one gets the prefix `extra_`, and what
JSON cannot hold becomes text. Passwords are hidden, and so is a field whose name ends like
"password", "secret" or "token". A traceback that held a secret goes in `message`, with the secret
hidden.
"""

import json
import logging
import math
import os
import re
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, date, datetime
from enum import StrEnum, auto

from onbeat._app.scheduler import Scheduler
from onbeat._core.secrets import without_passwords
from onbeat._engine.outcomes import RUN_ATTRIBUTE, run_fields
from onbeat._runner.context import active_run, attempt_of
from onbeat.cli import errors
from onbeat.cli.errors import notice
from onbeat.cli.output import printable_lines

log = logging.getLogger("onbeat")

# Logging's own attributes. The rest of a record came from `extra=`, or from a filter.
_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime", RUN_ATTRIBUTE}
# These mean the same on every line, even where they are absent.
_RESERVED_FIELDS = {
    *("time", "level", "logger", "message", "pid", "node"),
    *("job", "run_id", "attempt", "shard", "exception", "stack"),
}
# The names whose values `without_passwords` hides in text.
_SECRET_NAME = re.compile("(password|passwd|pwd|secret|token)$", re.IGNORECASE)
_MAX_DEPTH = 8


class LogLevel(StrEnum):
    DEBUG = auto()
    INFO = auto()
    WARNING = auto()
    ERROR = auto()


class LogFormat(StrEnum):
    TEXT = auto()
    JSON = auto()


def prepare_logging(form: LogFormat) -> None:
    """Make a command's earliest warnings and its last error JSON too, if asked. Call this first."""
    if form is LogFormat.JSON:
        _format_unhandled_as_json()


def install_logging(
    level: LogLevel | None, form: LogFormat = LogFormat.TEXT, node: Scheduler | None = None
) -> None:
    """Log to stderr, unless the application has set up logging. Call this after its import.

    A `level` that was asked for always holds for onbeat's logger. With `node`, each JSON line has
    that node's name.
    """
    if level:
        log.setLevel(level.name)
    root = logging.getLogger()
    if all(isinstance(each, logging.NullHandler) for each in [*root.handlers, *log.handlers]):
        handler = logging.StreamHandler()
        handler.setFormatter(_TextFormatter("%(levelname)s [%(process)d] %(name)s: %(message)s"))
        root.addHandler(handler)
        # Other libraries' debug output would bury onbeat's.
        root.setLevel(max(log.level if level else logging.INFO, logging.INFO))
    if form is LogFormat.JSON:
        _switch_to_json(node)


@contextmanager
def logs_as_notices(verbose: bool = False) -> Iterator[logging.Handler]:
    """Show onbeat's warnings as plain lines, and none of the drivers', during a short command."""
    root = logging.getLogger()
    previous_level = log.level
    handler = _NoticeHandler()
    handler.addFilter(logging.Filter(log.name))
    root.addHandler(handler)
    log.setLevel(logging.INFO if verbose else logging.WARNING)
    try:
        yield handler
    finally:
        log.setLevel(previous_level)
        root.removeHandler(handler)


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A closed stderr must not end the thread that renews a lease.
        with suppress(OSError):
            notice(record.getMessage())


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).astimezone()
        text = "\n".join(printable_lines(without_passwords(super().format(record))))
        return f"{time.isoformat(' ', 'milliseconds')} {text}"


class JsonFormatter(logging.Formatter):
    """Formats a record as one JSON object, with the fields of its run and without secrets."""

    def __init__(self, node: str | None = None) -> None:
        super().__init__()
        self._node_fields = {"node": node} if node else {}

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC)
        fields: dict[str, object] = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": without_passwords(_message_of(record)),
            "pid": record.process,
            **self._node_fields,
            **_run_fields_of(record),
            **_extra_fields(record),
        }
        # Outside an `except` block, `log.exception()` has a triple of None.
        if record.exc_info and record.exc_info[0]:
            fields["exception"] = without_passwords(self.formatException(record.exc_info))
        if record.stack_info:
            fields["stack"] = without_passwords(record.stack_info)
        # The encoder escapes all but ASCII, which leaves nothing for a terminal to act on.
        return json.dumps(fields)


def _message_of(record: logging.LogRecord) -> str:
    try:
        return record.getMessage()
    except (TypeError, ValueError, KeyError) as error:
        # Logging's own report takes many lines, and shows the arguments.
        return f"{record.msg} (its arguments do not fit: {error})"


def _run_fields_of(record: logging.LogRecord) -> dict[str, object]:
    if isinstance(given := getattr(record, RUN_ATTRIBUTE, None), dict):
        return given
    context = active_run.get(None)
    return run_fields(attempt_of(context).run) if context else {}


def _extra_fields(record: logging.LogRecord) -> dict[str, object]:
    fields = {}
    for attribute, value in vars(record).items():
        name = str(attribute)
        if attribute in _STANDARD_ATTRIBUTES or name.startswith("_"):
            continue
        field = f"extra_{name}" if name in _RESERVED_FIELDS else name
        fields[field] = _as_json(name, value, ())
    return fields


def _as_json(name: str, value: object, parents: tuple[int, ...]) -> object:
    """Convert a value for JSON. What JSON cannot hold becomes text, so that the line is not lost.

    `parents` has the ids of the containers around the value, to stop at a cycle.
    """
    if _SECRET_NAME.search(name):
        return "***"
    if isinstance(value, int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if id(value) in parents or len(parents) > _MAX_DEPTH:
        return "..."
    parents = (*parents, id(value))
    try:
        if isinstance(value, Mapping):
            return {str(key): _as_json(str(key), each, parents) for key, each in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            return [_as_json(name, each, parents) for each in value]
        return value.isoformat() if isinstance(value, date) else without_passwords(str(value))
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _format_unhandled_as_json() -> None:
    """Write JSON for notices, Python's warnings, and records that reach no handler.

    The root logger stays free for the application's `basicConfig`.
    """
    logging.lastResort = _json_handler()
    warnings = logging.getLogger("py.warnings")
    warnings.addHandler(_json_handler())
    warnings.propagate = False
    logging.captureWarnings(True)
    errors.notice_writer = _write_json_notice


def _switch_to_json(node: Scheduler | None) -> None:
    """Switch every handler that writes to stdout or stderr. The application's others stay."""
    root = logging.getLogger()
    outermost = root if log.propagate else log
    if not any(map(_is_standard_stream, [*outermost.handlers, *log.handlers])):
        outermost.addHandler(logging.StreamHandler())
    loggers = [root, *root.manager.loggerDict.values()]
    handlers = [each for logger in loggers for each in getattr(logger, "handlers", ())]
    formatter = JsonFormatter(_node_name(node) if node else None)
    for handler in filter(_is_standard_stream, handlers):
        handler.setFormatter(formatter)
    if threading.excepthook is threading.__excepthook__:
        threading.excepthook = _log_crash


def _write_json_notice(message: str) -> None:
    text = message.removeprefix("warning: ")
    level = logging.ERROR if text == message else logging.WARNING
    _json_handler().handle(logging.LogRecord("onbeat", level, "", 0, text, None, None))


def _json_handler() -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setLevel(logging.WARNING)
    handler.setFormatter(JsonFormatter())
    return handler


def _node_name(node: Scheduler) -> str:
    return node._settings.node_name or f"{socket.gethostname()}:{os.getpid()}"


def _is_standard_stream(handler: logging.Handler) -> bool:
    streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return isinstance(handler, logging.StreamHandler) and handler.stream in filter(None, streams)


def _log_crash(crash: threading.ExceptHookArgs) -> None:
    if crash.exc_type is not SystemExit:
        name = crash.thread.name if crash.thread else "?"
        logging.getLogger("threading").error("thread %s crashed", name, exc_info=crash.exc_value)
