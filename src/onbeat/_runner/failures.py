"""A handler's exception as text that is safe to store."""

import re
import traceback
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from onbeat._core.errors import RunFailed

# The packages that call a handler. Their frames are left off the top of its traceback.
_CALLING_PACKAGES = (
    "onbeat._core.threads",
    "onbeat._engine.",
    "onbeat._runner.",
    "onbeat._shared.",
    "onbeat.locks.",
)
_RUNNER_FOLDER = Path(__file__).parent
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
# The attribute in which an exception carries a `Failure` that was made beforehand.
_KNOWN_FAILURE = "_onbeat_failure"
_LONGEST_SUMMARY = 300
_LONGEST_TRACEBACK = 16_000
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,256}:)[^\s/]{1,1024}@")


class RetryDecision(NamedTuple):
    """What a job's `RetryRules` make of an exception."""

    is_retried: bool
    # Milliseconds, if the job's own function has chosen them.
    backoff: int | None = None


class Failure(NamedTuple):
    """What the history keeps of an exception."""

    # One line.
    summary: str
    # From the handler's own frame down.
    traceback: str
    # The exception itself may be logged: it can be printed, and shows no password.
    loggable: bool
    # Milliseconds that must pass before a retry, whatever the backoff.
    retry_after: int = 0
    # Set by an isolated child, since the exception stays there.
    decision: RetryDecision | None = None


def remote_error(error: BaseException, failure: Failure) -> BaseException:
    """Make `describe(error)` return `failure`, which happened in another process."""
    vars(error)[_KNOWN_FAILURE] = failure
    return error


def run_failure(summary: str, retry_after: int = 0) -> BaseException:
    """The error for a failed command or HTTP call. It is described with no Python traceback."""
    summary = sanitize(summary)[:_LONGEST_SUMMARY]
    return remote_error(RunFailed(summary), Failure(summary, "", False, retry_after))


def describe(error: BaseException) -> Failure:
    """The summary and traceback of an exception.

    It never raises, whatever that one's methods do.
    """
    known = object.__getattribute__(error, "__dict__").get(_KNOWN_FAILURE)
    if isinstance(known, Failure):
        return known
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__", "").startswith(_CALLING_PACKAGES):
        trace = trace.tb_next
    try:
        report = traceback.TracebackException(type(error), error, trace, compact=True)
        message, full = str(report), "".join(report.format())
        printable = True
    except BaseException:
        message, printable = "", False
        full = "".join([*traceback.format_tb(trace), f"{type(error).__name__}\n"])
    message = sanitize(message).strip().partition("\n")[0]
    summary = f"{type(error).__name__}: {message}" if message else type(error).__name__
    text = sanitize(full)
    if len(summary) > _LONGEST_SUMMARY:
        summary = summary[: _LONGEST_SUMMARY - 1] + "…"
    if len(text) > _LONGEST_TRACEBACK:
        half = _LONGEST_TRACEBACK // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    return Failure(summary, text, printable and not _URL_PASSWORD.search(full))


def describe_death(summary: str, dump: str) -> Failure:
    """The failure of a handler whose process has ended.

    `dump` is the stack that `faulthandler` wrote, if it wrote any.
    """
    innermost_first = (
        traceback.FrameSummary(file, int(line), name)
        for file, line, name in _DUMPED_FRAME.findall(dump)
    )
    frames = [*takewhile(lambda frame: not _calls_handlers(frame), innermost_first)]
    stack = sanitize("".join(traceback.format_list(frames[::-1])))[-_LONGEST_TRACEBACK:]
    heading = "Stack (most recent call last):\n" if stack else ""
    return Failure(summary, f"{heading}{stack}{summary}\n", loggable=False)


def _calls_handlers(frame: traceback.FrameSummary) -> bool:
    """Whether a frame belongs to the code around a handler, where its dumped stack is cut off."""
    file = Path(frame.filename)
    # A handler calls into `context` itself, as with `current_run().sleep()`.
    if file == _RUNNER_FOLDER / "context.py":
        return False
    return file.parent in (_RUNNER_FOLDER, _RUNNER_FOLDER / "dataflow")


def sanitize(text: str) -> str:
    """Text that every store takes, with the passwords of URLs hidden.

    PostgreSQL refuses NUL, and no store takes half a surrogate pair.
    """
    text = _URL_PASSWORD.sub(r"\1***@", text)
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
