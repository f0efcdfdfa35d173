"""A guess at which values of a job's table are secrets, for a warning before they are stored."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from onbeat.model.references import names_in

_WORD = r"(?:pass(?:word|wd|phrase)?|pwd|secret|token|credentials?|auth|authorization|cookie|key)"
_NAME = re.compile(
    rf"(?:^|[^a-z]){_WORD}$|(?:password|secret|token|apikey)(?![_-](?:file|path|url|dir)$)", re.I
)
_INLINE = re.compile(
    r"://[^\s/:@]{0,256}:(?!\$)[^\s/@]{1,1024}@"
    r"|\b(?:bearer|basic) (?!\$)[\w.~+/=-]{8}"
    r"""|(?:password|passwd|secret|token|api[_-]?key)["']?[=:] ?["']?(?!\$)\w""",
    re.I,
)


def flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value under its dotted key."""
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def cut_at_secret(command: str) -> str:
    """All that follows goes too, as only a shell could tell where the value ends."""
    if not (found := _INLINE.search(command)):
        return command
    lead = re.split("(?<=[=: ])", found.group(), maxsplit=1)[0]
    return f"{command[: found.start()]}{lead}***"


def looks_secret(key: str, value: object) -> bool:
    if isinstance(value, list):
        return any(looks_secret(key, each) for each in value)
    if not isinstance(value, str) or not value:
        return False
    *parents, name = key.split(".")
    is_named = parents[-1:] in (["env"], ["headers"]) and name != "PWD" and _NAME.search(name)
    return bool((is_named and not names_in(value)) or _INLINE.search(value))
