"""Writes values as Python source, in which no text can become code."""

import math
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import PosixPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from onbeat._core.errors import ConfigError

# The modules that a literal may need. Nothing else in the printed module may take their names.
MODULES = ("datetime", "decimal", "pathlib", "uuid", "zoneinfo")
_BUILT_FROM_TEXT = {Decimal: "decimal.Decimal", UUID: "uuid.UUID", PosixPath: "pathlib.Path"}


def literal(value: Any, modules: set[str] | None = None) -> str:
    """Source that builds `value`, or `ConfigError`. The modules that it needs go in `modules`."""
    modules = set() if modules is None else modules
    # Exact types only: a subclass, such as an enum, would lose its type or bring its own repr.
    kind = type(value)
    if kind is str:
        return repr(value) if '"' in value or "'" in value else f'"{repr(value)[1:-1]}"'
    if kind is float and not math.isfinite(value):
        return f'float("{value}")'
    if value is None or kind in (bool, int, float, bytes):
        return repr(value)
    if kind is dict:
        pairs = (f"{literal(key, modules)}: {literal(value[key], modules)}" for key in value)
        return f"{{{', '.join(pairs)}}}"
    if kind in (list, tuple, set, frozenset):
        items = ", ".join(literal(item, modules) for item in value)
        if kind is tuple:
            return f"({items},)" if len(value) == 1 else f"({items})"
        return f"[{items}]" if kind is list else f"{kind.__name__}([{items}])"
    if kind in _BUILT_FROM_TEXT:
        modules.add(_BUILT_FROM_TEXT[kind].partition(".")[0])
        return f"{_BUILT_FROM_TEXT[kind]}({literal(str(value))})"
    if kind in (date, timedelta) or (kind in (datetime, time) and _has_plain_zone(value, modules)):
        modules.add("datetime")
        return repr(value)
    if kind is datetime:
        return literal(value.astimezone(UTC), modules)
    # The value itself may be a secret.
    raise ConfigError(
        f"an argument is a {kind.__name__}, which cannot be written as source; "
        "declare this job yourself, and build the value in its function"
    )


def _has_plain_zone(value: datetime | time, modules: set[str]) -> bool:
    if type(value.tzinfo) is ZoneInfo and value.tzinfo.key:
        modules.add("zoneinfo")
        return True
    return value.tzinfo is None or value.tzinfo is UTC
