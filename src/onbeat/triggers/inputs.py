"""Settings that several triggers and exclusions share, as people write them."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, time
from typing import TypeAlias

from onbeat.model.errors import ConfigError, shown
from onbeat.model.instants import from_epoch, to_epoch
from onbeat.triggers.base import EARLIEST, LATEST
from onbeat.triggers.cron.days import WEEKDAY_NAMES
from onbeat.triggers.cron.fields import FieldReader
from onbeat.triggers.words import consecutive

Instant: TypeAlias = datetime | str
TimeOfDay: TypeAlias = time | str

_CLOCK = re.compile(r"([01]?[0-9]|2[0-3]):([0-5][0-9])(?::([0-5][0-9]))?")
_DAY_NAMES = re.compile(r"\*|[A-Za-z]+(?:-[A-Za-z]+)?")


def read_instant(value: Instant, option: str) -> int:
    """Epoch milliseconds of an aware datetime, or of one in ISO 8601."""
    if isinstance(value, str):
        try:
            value = datetime.fromisoformat(value)
        except ValueError:
            raise ConfigError(
                f"{option}={shown(value)} is not an instant; "
                'give an aware datetime, or text such as "2027-06-01T09:00+02:00"'
            ) from None
    ms = to_epoch(value, option)
    if not EARLIEST <= ms <= LATEST:
        raise ConfigError(
            f"{option}={value.isoformat()} is out of range; use 0001-01-02 to 9999-12-30"
        )
    return ms


def format_instant(ms: int) -> str:
    """Text that `read_instant` reads back."""
    precision = "milliseconds" if ms % 1000 else "seconds"
    return from_epoch(ms).isoformat(timespec=precision).replace("+00:00", "Z")


def read_time(value: object, option: str) -> int:
    """The second of the day."""
    if isinstance(value, str) and (match := _CLOCK.fullmatch(value.strip())):
        return int(match[1]) * 3600 + int(match[2]) * 60 + int(match[3] or 0)
    if not isinstance(value, time):
        problem = 'is not a time of day; give a datetime.time, or text from "00:00" to "23:59:59"'
    elif value.tzinfo is not None:
        problem = "has a time zone; leave it out, and set timezone= instead"
    elif value.microsecond:
        problem = "has a fraction of a second; use whole seconds"
    else:
        return value.hour * 3600 + value.minute * 60 + value.second
    raise ConfigError(f"{option}={shown(value)} {problem}")


def flattened(values: Iterable[object]) -> list[object]:
    """The values, with each collection among them replaced by its items."""
    items: list[object] = []
    for value in values:
        if isinstance(value, Iterable) and not isinstance(value, str | bytes):
            items.extend(value)
        else:
            items.append(value)
    return items


def read_weekdays(*values: object) -> frozenset[int]:
    """Weekdays numbered from Sunday as 0, from names, ranges and lists of them."""
    days = frozenset(day for value in flattened(values) for day in _named_days(value))
    if not days:
        raise ConfigError('weekdays is empty; name at least one, as in "MON-FRI" or "SAT,SUN"')
    return days


def format_weekdays(weekdays: Iterable[int]) -> str:
    """Text that `read_weekdays` reads back."""
    names = [name[:3].upper() for name in (*WEEKDAY_NAMES, WEEKDAY_NAMES[0])]
    return ",".join(
        names[first] if first == last else f"{names[first]}-{names[last]}"
        for first, last in consecutive(day or 7 for day in weekdays)
    )


def _named_days(value: object) -> set[int]:
    # Numbers are refused: Monday is 0 in Python, 1 in cron and 2 in Quartz.
    if isinstance(value, str):
        items = [item.strip() for item in value.split(",")]
        if all(map(_DAY_NAMES.fullmatch, items)):
            with suppress(ConfigError):
                days = FieldReader("unix").weekdays(",".join(items))
                if not any(day.nth for day in days):
                    return {day.weekday for day in days}
    raise ConfigError(
        f'weekdays={shown(value)} is not understood; use names, as in "MON-FRI" or ["SAT", "SUN"]'
    )
