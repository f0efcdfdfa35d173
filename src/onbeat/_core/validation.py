"""Checks on the options and names that users give.

Each `checked_` function returns its value, or raises a `ConfigError` that gives the option, the
value and the remedy.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from typing import TypeVar

from onbeat._core.errors import ConfigError, short_repr

T = TypeVar("T")

# Sums and products of such numbers stay finite.
_LARGEST_NUMBER = 10**18

# Mistaken options whose nearest in spelling is not what was meant.
_MEANT = {"retry": "retries"}

LONGEST_NAME = 200
_NAMESPACE = re.compile(r"[A-Za-z0-9_.:-]{1,64}")


def checked_count(value: object, option: str, *, least: int = 1, most: int) -> int:
    """A whole number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise ConfigError(
            f"{option}={short_repr(value)} is not allowed; "
            f"use a whole number from {least:,} to {most:,}"
        )
    return value


def checked_priority(value: object) -> int:
    return checked_count(value, "priority", least=-1000, most=1000)


def checked_positive(value: object, option: str) -> float:
    """A finite number above 0."""
    largest = _LARGEST_NUMBER
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= largest:
        raise ConfigError(
            f"{option}={short_repr(value)} is not allowed; use a number above 0, up to {largest:,}"
        )
    return value


def checked_switch(value: object, option: str) -> bool:
    """True or False, and nothing that merely acts like them."""
    if not isinstance(value, bool):
        raise ConfigError(f"{option}={short_repr(value)} is not allowed; use True or False")
    return value


def checked_choice(value: T, option: str, choices: Sequence[T]) -> T:
    if value not in choices:
        allowed = " or ".join(map(repr, choices))
        raise ConfigError(f"{option}={short_repr(value)} is not allowed; use {allowed}")
    return value


def refuse_unknown(given: Iterable[str], known: Collection[str]) -> None:
    """Raise `ConfigError` for an option that is not `known`, and suggest the nearest that is."""
    for option in given:
        if option not in known:
            near = get_close_matches(_MEANT.get(option, option), known, n=1)
            remedy = f"did you mean {near[0]}?" if near else f"there are {', '.join(known)}"
            raise ConfigError(f"there is no option {short_repr(option)}; {remedy}")


def checked_name(name: object, option: str, longest: int = LONGEST_NAME) -> str:
    """The name of a job, group, node or lock. Stores rely on it holding no control character."""
    if not isinstance(name, str) or not name.strip():
        raise ConfigError(f"{option}={short_repr(name)} is not a name; give some text")
    if len(name) > longest:
        raise ConfigError(
            f"{option}={short_repr(name)} has {len(name)} characters; use {longest} or fewer"
        )
    if not name.isprintable():
        raise ConfigError(
            f"{option}={short_repr(name)} has a character that does not print; remove it"
        )
    return name


def checked_namespace(namespace: object) -> str:
    if not isinstance(namespace, str) or not _NAMESPACE.fullmatch(namespace):
        raise ConfigError(
            f"namespace={short_repr(namespace)} is not allowed; "
            "use 1 to 64 letters, digits or _ . : -"
        )
    return namespace
