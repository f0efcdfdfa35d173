"""Reads the values that triggers and exclusions share: zones, instants, times and weekdays.

They come from users, or from a schedule's stored form, which another release or a person may have
written. A bad one raises `ConfigError`. The host's own time zone is never used.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, time, timezone
from difflib import get_close_matches
from typing import Any, TypeAlias, TypeVar
from zoneinfo import ZoneInfo

from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.time import from_epoch, load_zone, to_epoch, zone_names
from onbeat.triggers.base import EARLIEST, LATEST
from onbeat.triggers.cron.fields import FieldReader
from onbeat.triggers.cron.pattern import WEEKDAY_NAMES
from onbeat.triggers.words import consecutive

InstantLike: TypeAlias = datetime | str
TimeOfDay: TypeAlias = time | str
_Reader = TypeVar("_Reader")

_ZONE_REMEDY = 'use an IANA name such as "Europe/Berlin" or "UTC"'
_LONGEST_ZONE_NAME = 64
_TIME_OF_DAY = re.compile(r"([01]?[0-9]|2[0-3]):([0-5][0-9])(?::([0-5][0-9]))?")
_DAY_NAMES = re.compile(r"\*|[A-Za-z]+(?:-[A-Za-z]+)?")


def read_zone(value: object) -> ZoneInfo:
    """The zone for an IANA name, a `ZoneInfo` or `datetime.UTC`."""
    if isinstance(value, ZoneInfo):
        name: object = value.key
    elif isinstance(value, timezone) and value == UTC:
        name = "UTC"
    else:
        name = value
    if not isinstance(name, str):
        raise ConfigError(f"timezone={short_repr(value)} is not a named time zone; {_ZONE_REMEDY}")
    if name not in zone_names():
        near = _near_spelling(name)
        remedy = f'did you mean "{near}"?' if near else _ZONE_REMEDY
        raise ConfigError(f"timezone={short_repr(name)} is not a known time zone; {remedy}")
    return load_zone(name)


def zone_name(value: object) -> str | None:
    """The IANA name of an optional `timezone` setting."""
    return None if value is None else read_zone(value).key


def cron_zone_name(prefixed: str | None, timezone: object) -> str | None:
    """The zone that an expression's `CRON_TZ=` prefix or the `timezone` setting names, if any."""
    own, given = zone_name(prefixed), zone_name(timezone)
    if own and given and own != given:
        raise ConfigError(
            f"the cron expression names the zone {own}, but the timezone is {given}; "
            "remove the one that you do not mean"
        )
    return own or given


def _near_spelling(name: str) -> str | None:
    wanted = name[:_LONGEST_ZONE_NAME].strip().lower().replace(" ", "_")
    # Offsets get no guess: "Etc/GMT+2" looks like "GMT+2" but is two hours behind UTC.
    if any(map(str.isdigit, wanted)):
        return None
    names = sorted(known for known in zone_names() if not any(map(str.isdigit, known)))
    spellings = {known.rpartition("/")[2].lower(): known for known in names}
    spellings |= {known.lower(): known for known in names}
    # Abbreviations are all alike, so a short name must match but for its case.
    cutoff = 0.8 if len(wanted) > 4 else 1.0
    close = get_close_matches(wanted, spellings, n=1, cutoff=cutoff)
    return spellings[close[0]] if close else None


def read_instant(value: InstantLike, option: str) -> int:
    """Epoch milliseconds of an aware datetime, or of one in ISO 8601."""
    if isinstance(value, str):
        try:
            value = datetime.fromisoformat(value)
        except ValueError:
            raise ConfigError(
                f"{option}={short_repr(value)} is not an instant; "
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
    """The second of the day for a `datetime.time`, or for text such as "08:00"."""
    if isinstance(value, str) and (match := _TIME_OF_DAY.fullmatch(value.strip())):
        return int(match[1]) * 3600 + int(match[2]) * 60 + int(match[3] or 0)
    if not isinstance(value, time):
        problem = 'is not a time of day; give a datetime.time, or text from "00:00" to "23:59:59"'
    elif value.tzinfo is not None:
        problem = "has a time zone; leave it out, and set timezone= instead"
    elif value.microsecond:
        problem = "has a fraction of a second; use whole seconds"
    else:
        return value.hour * 3600 + value.minute * 60 + value.second
    raise ConfigError(f"{option}={short_repr(value)} {problem}")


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
        f"weekdays={short_repr(value)} is not understood; "
        'use names, as in "MON-FRI" or ["SAT", "SUN"]'
    )


def reader_for(data: object, readers: Mapping[str, _Reader], noun: str) -> _Reader:
    """The reader of the data's `kind`. `noun` names the data in errors."""
    kind = data.get("kind") if isinstance(data, dict) else None
    if not isinstance(kind, str):
        raise ConfigError(
            f"the stored {noun} {short_repr(data)} has no kind; declare the job again"
        )
    if kind not in readers:
        raise ConfigError(
            f"the stored {noun} is of the unknown kind {short_repr(kind)}; "
            "upgrade onbeat if a later release wrote it"
        )
    return readers[kind]


def stored_instant(ms: int, name: str) -> datetime:
    """The datetime for the epoch milliseconds in the stored field `name`."""
    if not EARLIEST <= ms <= LATEST:
        raise ConfigError(
            f"the stored schedule has {name}={ms}, which is out of range; declare the job again"
        )
    return from_epoch(ms)


def check_fields(data: dict[str, Any], noun: str = "schedule", /, **types: type) -> None:
    """Require that stored data has exactly these fields besides `kind`, each of its type."""
    subject = f"the stored {data['kind']} {noun}"
    for name in data:
        # Ignoring a later release's field, such as an end date, would fire at the wrong times.
        if name != "kind" and name not in types:
            raise ConfigError(
                f"{subject} has the unknown field {short_repr(name)}; "
                "upgrade onbeat if a later release wrote it"
            )
    for name, expected in types.items():
        if name not in data:
            raise ConfigError(f"{subject} has no {name!r}; declare the job again")
        value = data[name]
        if type(value) is not expected:
            raise ConfigError(
                f"{subject} has {name}={short_repr(value)}, "
                f"which is not of type {expected.__name__}; declare the job again"
            )
        if isinstance(value, int) and value.bit_length() > 63:
            raise ConfigError(f"{subject} has {name} beyond 64 bits; declare the job again")
