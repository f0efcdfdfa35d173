"""A handler's exception as text that is safe to store."""

import re
import traceback

HIDDEN = "***@"
_LONGEST_SUMMARY = 300
_LONGEST_TRACEBACK = 16_000
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,256}:)[^\s/]{1,1024}@")


def describe(error: BaseException) -> tuple[str, str]:
    """A one-line summary, and the traceback from the handler's own frame down."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__", "").startswith("onbeat.engine."):
        trace = trace.tb_next
    report = traceback.TracebackException(type(error), error, trace, compact=True)
    message = _storable(str(report)).strip().partition("\n")[0]
    summary = f"{type(error).__name__}: {message}" if message else type(error).__name__
    text = _storable("".join(report.format()))
    if len(summary) > _LONGEST_SUMMARY:
        summary = summary[: _LONGEST_SUMMARY - 1] + "…"
    if len(text) > _LONGEST_TRACEBACK:
        half = _LONGEST_TRACEBACK // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    return summary, text


def _storable(text: str) -> str:
    """PostgreSQL refuses NUL, and no store takes half a surrogate pair."""
    text = _URL_PASSWORD.sub(rf"\1{HIDDEN}", text)
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
