"""Keeps what libraries log about a channel out of the logs: a URL's every part may be secret."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_LIBRARIES = ("apprise", "urllib3", "requests", "oauthlib")
_withheld: ContextVar[list[logging.LogRecord] | None] = ContextVar("withheld", default=None)


@contextmanager
def withholding_logs() -> Iterator[list[logging.LogRecord]]:
    """Yields the records. The application's own use of these libraries is logged as ever."""
    # A logger's filters do not apply to its children.
    for name, logger in logging.root.manager.loggerDict.copy().items():
        if name.startswith(_LIBRARIES) and isinstance(logger, logging.Logger):
            logger.addFilter(_passes)
    records: list[logging.LogRecord] = []
    token = _withheld.set(records)
    try:
        yield records
    finally:
        _withheld.reset(token)


def _passes(record: logging.LogRecord) -> bool:
    if (records := _withheld.get()) is not None:
        records.append(record)
    return records is None
