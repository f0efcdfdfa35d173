"""Durations, instants, time zones, and the clock that tests can replace.

Users give durations as text, seconds or timedeltas, and instants as aware datetimes. Everywhere
else both are whole milliseconds, and instants count from the epoch.

A zone's rules come from the newer of the system's database and the `tzdata` package. `zoneinfo`
alone always prefers the system's, which in a container is as old as its base image.
"""

import asyncio
import math
import re
import time
import zoneinfo
from collections.abc import Callable, Coroutine
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from email.utils import parsedate_to_datetime
from fractions import Fraction
from functools import cache
from importlib.resources import files
from pathlib import Path
from threading import Event, Thread
from typing import Any, TypeAlias
from zoneinfo import ZoneInfo

import tzdata

from onbeat._core.errors import ConfigError, short_repr

Duration: TypeAlias = timedelta | float | str

SECOND = 1000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR

_LONGEST = 36_525 * DAY
_LONGEST_TEXT = 100
_UNITS = {
    spelling: size
    for size, spellings in {
        1: "ms millisecond milliseconds",
        SECOND: "s sec secs second seconds",
        MINUTE: "m min mins minute minutes",
        HOUR: "h hr hrs hour hours",
        DAY: "d day days",
        7 * DAY: "w week weeks",
    }.items()
    for spelling in spellings.split()
}
_NUMBER = r"([0-9]+(?:\.[0-9]+)?|\.[0-9]+)"
_TERM = re.compile(rf"{_NUMBER}\s*([a-z]+)\s*")
_TERMS = re.compile(rf"(?:{_TERM.pattern})+")
_ISO_8601 = re.compile(
    rf"p(?=.)(?:{_NUMBER}w)?(?:{_NUMBER}d)?(?:t(?=.)(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s)?)?"
)
# Minutes beside hours or seconds, as in 1H30M. Alone, many tools read a capital M as months.
_CAPITAL_M = re.compile(r"[0-9]\s*M(?![A-Za-z])")
_HOURS_OR_SECONDS = re.compile(r"[0-9]\s*[hs]|^pt|[dw]t")
_EXAMPLES = 'write it like "500ms", "5m", "1h30m" or "PT15M", or give seconds or a timedelta'

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)

# Where Linux and macOS state the release, such as 2025b.
_VERSION_FILES = ("tzdata.zi", "+VERSION")
_VERSION = re.compile(rb"(?:# version )?(\d{4}[a-z]+)")


def to_millis(value: Duration, option: str, *, at_least: int = 0) -> int:
    """Read a duration. `option` names the setting in errors; `at_least` is in milliseconds."""
    exact = _exact_millis(value, option)
    if exact < at_least:
        raise ConfigError(
            f"{option}={short_repr(value)} is too short; use {format_millis(at_least)} or longer"
        )
    if exact > _LONGEST:
        raise ConfigError(f"{option}={short_repr(value)} is too long; use 100 years or less")
    return round(exact)


def format_millis(millis: int) -> str:
    """The shortest text that `to_millis` reads back, such as `1h30m`."""
    parts = []
    for unit in ("d", "h", "m", "s", "ms"):
        count, millis = divmod(millis, _UNITS[unit])
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts) or "0s"


def _exact_millis(value: object, option: str) -> Fraction:
    if isinstance(value, timedelta):
        return Fraction(value // timedelta(microseconds=1), 1000)
    if isinstance(value, int) and not isinstance(value, bool):
        return Fraction(value * SECOND)
    if isinstance(value, float) and math.isfinite(value):
        return Fraction(str(value)) * SECOND
    if isinstance(value, str) and len(value) <= _LONGEST_TEXT:
        text = value.strip().lower()
        if re.fullmatch(_NUMBER, text):
            raise ConfigError(
                f'{option}={short_repr(value)} has no unit; write "{text}s" for seconds '
                f'or "{text}ms" for milliseconds'
            )
        if terms := _terms(text):
            if _CAPITAL_M.search(value) and not _HOURS_OR_SECONDS.search(text):
                raise ConfigError(
                    f"{option}={short_repr(value)} could mean minutes or months; "
                    f'write "{text}" for minutes, or days such as "30d"; '
                    "a monthly job needs a cron or calendar trigger"
                )
            return sum((Fraction(number) * _UNITS[unit] for number, unit in terms), Fraction())
    raise ConfigError(f"{option}={short_repr(value)} is not a duration; {_EXAMPLES}")


def _terms(text: str) -> list[tuple[str, str]]:
    """The number and unit of each term, as in `1h30m` or `pt15m`. Empty if it is no duration."""
    if iso := _ISO_8601.fullmatch(text):
        return [term for term in zip(iso.groups(), "wdhms", strict=True) if term[0]]
    terms = _TERM.findall(text) if _TERMS.fullmatch(text) else []
    return terms if all(unit in _UNITS for _, unit in terms) else []


def to_epoch(instant: datetime, option: str) -> int:
    """Epoch milliseconds, rounded down. `option` names the argument in errors."""
    if not isinstance(instant, datetime):
        raise ConfigError(
            f"{option}={short_repr(instant)} is not an instant; give an aware datetime"
        )
    if instant.utcoffset() is None:
        raise ConfigError(
            f"{option}={instant.isoformat()} has no time zone; "
            "give an aware datetime, such as datetime.now(UTC)"
        )
    return (instant - _EPOCH) // _MILLISECOND


def read_http_date(text: str) -> int | None:
    """The epoch milliseconds of a date such as "Wed, 21 Oct 2026 07:28:00 GMT", or None."""
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(text)
        return to_epoch(date.replace(tzinfo=date.tzinfo or UTC), "date")
    return None


def read_retry_after(text: str, now: int) -> int | None:
    """The milliseconds that a Retry-After header asks for, up to a day. None for any other text."""
    if re.fullmatch(_NUMBER, text.strip()):
        millis = float(text) * SECOND
    elif (date := read_http_date(text)) is not None:
        millis = date - now
    else:
        return None
    return math.ceil(min(max(millis, 0), DAY) / SECOND) * SECOND


def from_epoch(millis: int, zone: tzinfo = UTC) -> datetime:
    """Epoch milliseconds as an aware datetime."""
    return (_EPOCH + timedelta(milliseconds=millis)).astimezone(zone)


class _PackagedZone(ZoneInfo):
    """A zone from the `tzdata` package. Like one that was made from its name, it can be pickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return load_zone, (self.key,)

    def __repr__(self) -> str:
        return f"<ZoneInfo {self.key!r} of tzdata {tzdata.IANA_VERSION}>"


@cache
def zone_names() -> frozenset[str]:
    """The names of all the time zones that a schedule may use."""
    # The host's zone folder also holds names such as "localtime", whose meaning differs from one
    # node to the next. The tzdata package lists only real ones, and a placeholder.
    listed = files("tzdata").joinpath("zones").read_text(encoding="utf-8").split()
    return frozenset(listed) - {"Factory"}


# ZoneInfo's own cache keeps only the last few zones alive.
@cache
def load_zone(name: str) -> ZoneInfo:
    """The zone of this name, from the newer source. It raises what `ZoneInfo` does."""
    if name == "UTC" or name not in zone_names() or _system_version(name) >= tzdata.IANA_VERSION:
        return ZoneInfo(name)
    with files("tzdata").joinpath("zoneinfo", *name.split("/")).open("rb") as file:
        return _PackagedZone.from_file(file, key=name)


def _system_version(name: str) -> str:
    """The release of the system's data for a zone. Empty, and so the oldest, if it is unknown."""
    folder = next((each for each in zoneinfo.TZPATH if Path(each, name).is_file()), None)
    if not folder:
        return ""
    for version_file in _VERSION_FILES:
        with suppress(OSError), Path(folder, version_file).open("rb") as file:
            if found := _VERSION.match(file.readline()):
                return found[1].decode()
    return ""


class Clock:
    """The real clocks of this process, and the ways of waiting on them."""

    # Whether another process sees the same time pass.
    is_real = True
    monotonic: Callable[[], float] = staticmethod(time.monotonic)

    def wall(self) -> int:
        """Epoch milliseconds. Nothing is scheduled by it; it only shows the node's skew."""
        return round(time.time() * 1000)

    def wait(self, event: Event, seconds: float) -> None:
        """Block until `event` is set, or for `seconds`."""
        event.wait(seconds)

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def asleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def skip_until(self, done: Callable[[], bool], seconds: float) -> None:
        """Move a fake clock on until `done()`, by up to `seconds`. The real clock does nothing."""

    async def offload(self, call: Callable[[], object]) -> None:
        """From a coroutine, make a blocking call that may move a fake clock."""
        await asyncio.to_thread(call)

    def spawn(self, work: Callable[[], object], name: str) -> None:
        """Start a thread that may wait on this clock."""
        Thread(target=work, name=name, daemon=True).start()

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Run a coroutine to its end, on a loop whose timers follow this clock."""
        return asyncio.run(coroutine)
