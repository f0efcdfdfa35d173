"""Time zones by IANA name. The host's own zone is never used."""

from datetime import UTC, timezone
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from zoneinfo import ZoneInfo

from onbeat.model.errors import ConfigError, shown

_REMEDY = 'use an IANA name such as "Europe/Berlin" or "UTC"'
_LONGEST_NAME = 64


def read_zone(value: object) -> ZoneInfo:
    """The zone for an IANA name, a `ZoneInfo` or `datetime.UTC`."""
    if isinstance(value, ZoneInfo):
        name: object = value.key
    elif isinstance(value, timezone) and value == UTC:
        name = "UTC"
    else:
        name = value
    if not isinstance(name, str):
        raise ConfigError(f"timezone={shown(value)} is not a named time zone; {_REMEDY}")
    if name not in _names():
        near = _near_spelling(name)
        remedy = f'did you mean "{near}"?' if near else _REMEDY
        raise ConfigError(f"timezone={shown(name)} is not a known time zone; {remedy}")
    return _load(name)


def zone_name(value: object) -> str | None:
    """The IANA name of an optional `timezone` setting."""
    return None if value is None else read_zone(value).key


@cache
def _load(name: str) -> ZoneInfo:
    # ZoneInfo's own cache keeps only the last few zones alive.
    return ZoneInfo(name)


@cache
def _names() -> frozenset[str]:
    # The host's zone folder also holds names such as "localtime", whose meaning differs from one
    # node to the next. The tzdata package lists only real ones, and a placeholder.
    listed = files("tzdata").joinpath("zones").read_text(encoding="utf-8").split()
    return frozenset(listed) - {"Factory"}


def _near_spelling(name: str) -> str | None:
    wanted = name[:_LONGEST_NAME].strip().lower().replace(" ", "_")
    # Offsets get no guess: "Etc/GMT+2" looks like "GMT+2" but is two hours behind UTC.
    if any(map(str.isdigit, wanted)):
        return None
    names = sorted(known for known in _names() if not any(map(str.isdigit, known)))
    spellings = {known.rpartition("/")[2].lower(): known for known in names}
    spellings |= {known.lower(): known for known in names}
    # Abbreviations are all alike, so a short name must match but for its case.
    cutoff = 0.8 if len(wanted) > 4 else 1.0
    close = get_close_matches(wanted, spellings, n=1, cutoff=cutoff)
    return spellings[close[0]] if close else None
