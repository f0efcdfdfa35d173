"""A handler's exception as text that is safe to store."""

import re
import traceback
from collections.abc import Iterable
from itertools import takewhile
from types import FrameType
from typing import NamedTuple

_OWN_FRAMES = ("onbeat.engine.", "onbeat.handlers.", "onbeat.locks.")
_RELAYED = "_onbeat_failure"
_LONGEST_SUMMARY = 300
_LONGEST_TRACEBACK = 16_000
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,256}:)[^\s/]{1,1024}@")


class Failure(NamedTuple):
    summary: str
    # From the handler's own frame down.
    traceback: str
    # The exception itself may be logged: it can be printed, and shows no password.
    loggable: bool


def relayed(stand_in: BaseException, failure: Failure) -> BaseException:
    """Have `stand_in` described as the exception of another process that it stands for."""
    vars(stand_in)[_RELAYED] = failure
    return stand_in


def describe(error: BaseException) -> Failure:
    """It never raises, whatever the exception's own methods do."""
    if isinstance(known := object.__getattribute__(error, "__dict__").get(_RELAYED), Failure):
        return known
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__", "").startswith(_OWN_FRAMES):
        trace = trace.tb_next
    try:
        report = traceback.TracebackException(type(error), error, trace, compact=True)
        message, full, printable = str(report), "".join(report.format()), True
    except BaseException:
        message, printable = "", False
        full = "".join([*traceback.format_tb(trace), f"{type(error).__name__}\n"])
    message = storable(message).strip().partition("\n")[0]
    summary = f"{type(error).__name__}: {message}" if message else type(error).__name__
    text = storable(full)
    if len(summary) > _LONGEST_SUMMARY:
        summary = summary[: _LONGEST_SUMMARY - 1] + "…"
    if len(text) > _LONGEST_TRACEBACK:
        half = _LONGEST_TRACEBACK // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    return Failure(summary, text, printable and not _URL_PASSWORD.search(full))


def describe_stack(frames: Iterable[tuple[FrameType, int]]) -> str:
    """From the frames of a handler that is still running, the innermost first."""

    def is_handlers(entry: tuple[FrameType, int]) -> bool:
        return not str(entry[0].f_globals.get("__name__")).startswith("onbeat.handlers.")

    lines = traceback.StackSummary.extract([*takewhile(is_handlers, frames)][::-1]).format()
    text = storable("".join(lines))[-_LONGEST_TRACEBACK:]
    return f"Stack when it was told to stop (most recent call last):\n{text}"


def storable(text: str) -> str:
    """PostgreSQL refuses NUL, and no store takes half a surrogate pair."""
    text = _URL_PASSWORD.sub(r"\1***@", text)
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
