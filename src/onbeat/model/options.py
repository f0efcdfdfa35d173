"""Checks for plain option values, whose errors give the value and the remedy."""

from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from typing import TypeVar

from onbeat.model.errors import ConfigError, shown

T = TypeVar("T")

# Sums and products of such numbers stay finite.
_LARGEST_NUMBER = 10**18


def checked_count(value: object, option: str, *, least: int = 1, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise ConfigError(
            f"{option}={shown(value)} is not allowed; use a whole number from {least:,} to {most:,}"
        )
    return value


def checked_positive(value: object, option: str) -> float:
    largest = _LARGEST_NUMBER
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= largest:
        raise ConfigError(
            f"{option}={shown(value)} is not allowed; use a number above 0, up to {largest:,}"
        )
    return value


def checked_switch(value: object, option: str) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{option}={shown(value)} is not allowed; use True or False")
    return value


def checked_choice(value: T, option: str, choices: Sequence[T]) -> T:
    if value not in choices:
        allowed = " or ".join(map(repr, choices))
        raise ConfigError(f"{option}={shown(value)} is not allowed; use {allowed}")
    return value


def refuse_unknown(given: Iterable[str], known: Collection[str]) -> None:
    for option in given:
        if option not in known:
            near = get_close_matches(option, known, n=1)
            remedy = f"did you mean {near[0]}?" if near else f"there are {', '.join(known)}"
            raise ConfigError(f"there is no option {shown(option)}; {remedy}")


def checked_priority(value: object) -> int:
    return checked_count(value, "priority", least=-1000, most=1000)
