"""Spells sets of values as the fields of a cron expression."""

from collections.abc import Iterable

from onbeat.triggers.cron.pattern import WEEKDAY_NAMES


def number_field(values: Iterable[int], low: int, high: int) -> str:
    """A short field for these values, out of `low` to `high`."""
    chosen = sorted(set(values))
    if len(chosen) == high - low + 1:
        return "*"
    if len(chosen) > 2 and chosen == list(range(low, high + 1, chosen[1] - chosen[0])):
        return f"*/{chosen[1] - chosen[0]}"
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in _ranges(chosen))


def weekday_field(days: Iterable[int]) -> str:
    """The field for these days, of which 0 is Sunday. Names mean the same in every dialect."""
    chosen = sorted(set(days))
    if len(chosen) == 7:
        return "*"
    names = [name[:3].upper() for name in WEEKDAY_NAMES]
    return ",".join(names[a] if a == b else f"{names[a]}-{names[b]}" for a, b in _ranges(chosen))


def _ranges(numbers: list[int]) -> Iterable[tuple[int, int]]:
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    return zip(firsts, lasts, strict=True)
