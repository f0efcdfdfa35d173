"""Results on stdout, as text or JSON."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime

import msgspec
import typer
from rich.console import Console
from rich.text import Text

_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


def write(text: str) -> None:
    """Print `text` as it is. If the reader has gone, as `head` does, end the command quietly."""
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit from None


def write_json(records: Sequence[object]) -> None:
    # The standard encoder escapes all but ASCII, which leaves nothing for a terminal to act on.
    write(json.dumps(msgspec.to_builtins(records), indent=2) + "\n")


def write_lines(lines: Iterable[Text]) -> None:
    """Styled in a terminal and plain elsewhere, but never cut or wrapped."""
    console = Console()
    if not console.is_terminal:
        write("".join(f"{line.plain}\n" for line in lines))
        return
    with console.capture() as capture:
        for line in lines:
            console.print(line, soft_wrap=True)
    write(capture.get())


def terminal_width() -> int | None:
    return Console().width if sys.stdout.isatty() else None


def weekday(instant: datetime) -> str:
    return _WEEKDAYS[instant.weekday()]


def timestamp(instant: datetime) -> str:
    precision = "milliseconds" if instant.microsecond else "seconds"
    return instant.isoformat(" ", precision)


def dated(instant: datetime | None) -> str | None:
    return f"{weekday(instant)[:3]} {timestamp(instant)}" if instant else None
