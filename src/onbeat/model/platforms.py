"""The one test for what only POSIX systems have: forks, process groups and most signals."""

import os

from onbeat.model.errors import ConfigError

IS_POSIX = hasattr(os, "fork")


def require_posix(feature: str, remedy: str = "use Linux or macOS, or WSL on Windows") -> None:
    if not IS_POSIX:
        raise ConfigError(f"{feature} needs a POSIX system; {remedy}")
