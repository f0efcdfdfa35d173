"""Messages on stderr, and the exit status that each kind of error leads to."""

import sys
import sysconfig
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import onbeat
from onbeat._core.errors import ConfigError, OnbeatError
from onbeat._core.secrets import without_passwords
from onbeat.cli.output import printable

FAILED = 1
BAD_USAGE = 2


@runtime_checkable
class _UsageError(Protocol):
    """A mistake in the command line. It is recognised by its shape, because its class is Click's or
    Typer's own, depending on the release.
    """

    ctx: Any

    def format_message(self) -> str: ...


def _print(message: str) -> None:
    print(f"onbeat: {printable(without_passwords(message))}", file=sys.stderr, flush=True)


# JSON logging replaces this function, as a line of plain text would break their reader.
notice_writer: Callable[[str], None] = _print


def notice(message: str) -> None:
    """Write one line to stderr, for anything that is not the command's result."""
    notice_writer(message)


def report(error: Exception) -> int:
    """Say what went wrong on stderr, and return the exit status."""
    if isinstance(error, _UsageError):
        command = error.ctx.command_path if error.ctx else "onbeat"
        notice(f"{error.format_message()} (see `{command} --help`)")
        return BAD_USAGE
    if isinstance(error, OnbeatError):
        for line in message_lines(error):
            notice(line)
    else:
        notice(f"unexpected {describe(error, in_application=False)}")
    return exit_status(error)


def message_lines(error: Exception) -> list[str]:
    """Return the error's message, and then its notes, which each describe one mistake."""
    return [str(error), *(f"  {note}" for note in getattr(error, "__notes__", ()))]


def exit_status(error: Exception) -> int:
    return BAD_USAGE if isinstance(error, ConfigError) else FAILED


def describe(error: BaseException, *, in_application: bool = True) -> str:
    """Return the error's type, message, file and line, in place of a whole traceback.

    With `in_application`, the line is the last one in the user's own code, if there is any.
    """
    if isinstance(error, SyntaxError) and error.filename and not error.filename.startswith("<"):
        return f"{type(error).__name__}: {error.msg} ({error.filename}, line {error.lineno})"
    message = " ".join(str(error).split())
    summary = f"{type(error).__name__}: {message}" if message else type(error).__name__
    frames = traceback.extract_tb(error.__traceback__)
    if not frames:
        return summary
    frame = frames[-1]
    if in_application:
        frame = max(reversed(frames), key=lambda frame: _closeness_to_user(frame.filename))
    return f"{summary} ({frame.filename}, line {frame.lineno})"


def _closeness_to_user(filename: str) -> int:
    """Rank a file by how likely it is to be the user's own code, from 0 to 3."""
    path = Path(filename)
    if filename.startswith("<"):
        return 0
    if path.is_relative_to(Path(onbeat.__file__).parent):
        return 1
    # The application itself may be an installed package.
    if {"site-packages", "dist-packages"} & set(path.parts):
        return 2
    return 0 if path.is_relative_to(sysconfig.get_path("stdlib")) else 3
