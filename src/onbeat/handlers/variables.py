"""The environment that a command inherits."""

import os
from contextlib import suppress
from pathlib import Path

from onbeat.model.references import WITHHELD

# The URLs of alert channels hold their tokens.
_SECRETS = {*WITHHELD, "ONBEAT_ALERTS"}


def inherited_variables() -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name not in _SECRETS}
    # In cron's C locale Python sets this for itself, which would change how the command reads text.
    with suppress(OSError):
        if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
            variables.pop("LC_CTYPE", None)
    return variables
