"""`keep_logs=True`: the end of what a run has logged becomes its `output`."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from onbeat._core.secrets import without_secrets
from onbeat._runner.context import Attempt, active_run, attempt_of
from onbeat._runner.failures import sanitize

# In characters.
MOST_KEPT = 8 * 1024
_CUT = "[earlier lines left out]\n"

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")

_formatter = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")
_formatter.converter = time.gmtime
_formatter.default_time_format = "%Y-%m-%dT%H:%M:%S"
_formatter.default_msec_format = "%s.%03dZ"


def begin(attempt: Attempt) -> None:
    """Keep this attempt's log records, after those of the run's earlier attempts."""
    _watch_loggers()
    attempt.output, attempt.keeps_logs = attempt.run.output or "", True


@cache
def _watch_loggers() -> None:
    """See each record once its handlers have had it, so after the filters that redact it.

    A handler of our own would miss the loggers that do not propagate. It would also change the
    application's logging, since `basicConfig` and the last resort apply only where there is none.
    """
    call_handlers = logging.Logger.callHandlers

    def call_handlers_and_keep(self: logging.Logger, record: logging.LogRecord) -> None:
        call_handlers(self, record)
        # The run's own record already says how it ended.
        if (run := active_run.get(None)) and record.name != "onbeat.runs":
            _keep(attempt_of(run), self, record)

    logging.Logger.callHandlers = call_handlers_and_keep  # type: ignore[method-assign]


def _keep(attempt: Attempt, logger: logging.Logger, record: logging.LogRecord) -> None:
    # Two threads may have raced to install the hook.
    if not attempt.keeps_logs or vars(record).get("_onbeat_kept"):
        return
    # The application's own handlers have reported a record that cannot be formatted.
    with suppress(Exception):
        vars(record)["_onbeat_kept"] = True
        if (text := _as_logged(logger, record)) is None:
            return
        # Masked before it is cut, which could part a password from what marks it as one.
        line = sanitize(without_secrets(_COLOURS.sub("", text)))
        with attempt.stop.lock:
            attempt.output = _tail(f"{attempt.output}{line}\n")


def _as_logged(logger: logging.Logger, record: logging.LogRecord) -> str | None:
    """The record as text, with no more in it than the application's own log has."""
    handlers = [each for each in _handlers_of(logger) if record.levelno >= each.level]
    # Only formatting gives a record its `message`, so without one the filters have dropped it.
    if any(each.filters for each in handlers) and "message" not in vars(record):
        return None
    # A class of the application's may be there to redact.
    formatters = filter(None, (each.formatter for each in handlers))
    own = next((each for each in formatters if type(each) is not logging.Formatter), None)
    return (own or _formatter).format(record)


def _handlers_of(logger: logging.Logger | None) -> Iterator[logging.Handler]:
    while logger:
        yield from logger.handlers
        logger = logger.parent if logger.propagate else None


def _tail(text: str) -> str:
    """The end of the text, from the start of a line unless the last one is too long."""
    if len(text) <= MOST_KEPT:
        return text
    end = text[len(_CUT) - MOST_KEPT :]
    return _CUT + (end.partition("\n")[2] or end)
