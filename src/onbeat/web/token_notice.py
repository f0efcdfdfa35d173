"""Gets a generated token to the person who started the process, and keeps it out of logs."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO


@contextmanager
def token_notice(token: str, variable: str, stream: TextIO | None) -> Iterator[str]:
    """Yield the words that follow "log in with" on `stream`. `variable` would replace the token.

    Only a terminal gets the token itself, since anything else may be a log. For the others it is
    in a file that only this user can read, for the time of the block.
    """
    if stream is not None and stream.isatty():
        yield token
        return
    with ExitStack() as cleanup:
        try:
            descriptor, path = tempfile.mkstemp(prefix="onbeat-token-")
            cleanup.callback(_remove, path, os.getpid())
            with os.fdopen(descriptor, "w", encoding="ascii") as file:
                file.write(f"{token}\n")
        except OSError:
            words = (
                f"a token of your own: set ${variable} to a random secret, such as `openssl rand "
                "-hex 24` prints, and start again. A generated one goes only to a terminal or a "
                "temporary file, and here there is no terminal and no file can be written"
            )
        else:
            words = (
                f"the token in the file {path} (if this runs in a container, read the file there, "
                f"or set ${variable})"
            )
        yield words


def _remove(path: str, owner: int) -> None:
    # A forked child that exits must leave its parent's file.
    if os.getpid() == owner:
        with suppress(OSError):
            Path(path).unlink()
