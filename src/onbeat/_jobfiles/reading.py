"""What the readers of jobs files and crontabs share: their result, their limits and their mistakes.

Reading goes on after a mistake, so that a file's mistakes are all reported together.
"""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

from onbeat._core.errors import ConfigError, pluralize, short_repr

T = TypeVar("T")
# One job as a jobs file has it, with dates and times as text.
Table: TypeAlias = dict[str, Any]

MAX_FILE_BYTES = 2 * 1024 * 1024
MAX_JOBS = 10_000
_MAX_LISTED = 100
# A suggestion is slow, and a table with more unknown keys than this is something else.
_MAX_UNKNOWN_KEYS = 20
# Remedies that are worded for Python, and their wording for a file.
_REMEDIES = {
    "True or False": "true or false",
    "give seconds or a timedelta": "give seconds",
    "give an aware datetime, such as datetime.now(UTC)": (
        "set timezone, or end it with Z or an offset, like +02:00"
    ),
}


class Finding(NamedTuple):
    """A mistake or a warning, with as much of its place as is known."""

    text: str
    job: str | None = None
    key: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        if self.line:
            return f"line {self.line}: {self.text}"
        parts = {"job": self.job, "key": self.key}
        place = [f"{kind} {name!r}" for kind, name in parts.items() if name is not None]
        return f"{', '.join(place)}: {self.text}" if place else self.text


@dataclass
class ParsedFile:
    """What one jobs file or crontab holds, and what is wrong with it."""

    source: str
    # Only the jobs without a mistake.
    tables: dict[str, Table] = field(default_factory=dict)
    warnings: list[Finding] = field(default_factory=list)
    mistakes: list[Finding] = field(default_factory=list)
    # Keyword arguments for the `Scheduler`.
    node: dict[str, Any] = field(default_factory=dict)
    # The line on which a crontab has each job.
    lines: dict[str, int] = field(default_factory=dict)
    is_crontab: bool = False
    # The file has not even a comment, as after a save or a pipe that failed.
    is_empty: bool = False

    def refuse_unknown_zone(self, remedy: str) -> None:
        """Refuse a crontab entry with no zone. Cron uses its host's, which the file omits."""
        without_zone = [name for name, table in self.tables.items() if "timezone" not in table]
        if self.is_crontab and without_zone and (line := self.lines.get(without_zone[0])):
            raise ConfigError(f"{self.source} names no time zone for line {line}; {remedy}")

    def refuse_mistakes(self) -> None:
        """If there are mistakes, raise a `ConfigError` with a note for each."""
        if not self.mistakes:
            return
        listed = [str(each) for each in self.mistakes[:_MAX_LISTED]]
        if more := len(self.mistakes) - len(listed):
            listed.append(f"and {more:,} more")
        error = ConfigError(f"{self.source} has {pluralize(len(self.mistakes), 'mistake')}")
        for each in listed:
            error.add_note(each)
        raise error


def text_of(path: Path | str) -> str:
    """Read a file as UTF-8. A `ConfigError` says that it is unreadable, too large or not text."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{Path(path).absolute()} cannot be read: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB; split it up")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{path} is not UTF-8 text: line {line} has the byte "
            f"{error.object[error.start]:#04x}; save it as UTF-8"
        ) from None


def refuse_too_many(count: int, source: str) -> None:
    if count > MAX_JOBS:
        raise ConfigError(f"{source} has more than {MAX_JOBS:,} jobs; split it up")


class Mistakes:
    """Collects the mistakes in one job's table, or in the rest of a file, each with its key.

    The methods' `prefix` is the dotted path to a nested table, such as "http.".
    """

    def __init__(self, job: str | None = None) -> None:
        self.job = job
        self.found: list[Finding] = []

    def add(self, key: str | None, text: str) -> None:
        self.found.append(Finding(text, self.job, key))

    @contextmanager
    def at(self, key: str | None) -> Iterator[None]:
        """Catch a `ConfigError` from the block, and record it as a mistake at this key."""
        try:
            yield
        except ConfigError as error:
            text = str(error)
            for in_python, in_a_file in _REMEDIES.items():
                text = text.replace(in_python, in_a_file)
            self.add(key, text)

    def build_or_report(
        self, build: Callable[[Table], T], given: Table, prefix: str = ""
    ) -> T | None:
        """Return `build(given)`. If that fails, blame each key that fails alone, or else all."""
        with suppress(ConfigError):
            return build(given)
        before = len(self.found)
        for key, value in given.items():
            with self.at(f"{prefix}{key}"):
                build({key: value})
        if len(self.found) == before:
            with self.at(key_of(prefix)):
                build(given)
        return None

    def known_keys(self, table: Table, keys: Collection[str], prefix: str = "") -> Table:
        """The table without its unknown keys, each of which is a mistake."""
        for key in islice((key for key in table if key not in keys), _MAX_UNKNOWN_KEYS):
            self.add(
                f"{prefix}{key[:80]}", f"there is no such key; {_remedy_for_unknown(key, keys)}"
            )
        return {key: value for key, value in table.items() if key in keys}


def checked_table(value: Any, example: str, keys: Collection[str] | None = None) -> Table:
    """Return the value if it is a table, with no keys but `keys` if those are given."""
    if not isinstance(value, dict):
        raise ConfigError(f"{short_repr(value)} is not a table; write it like {example}")
    for key in value:
        if keys is not None and key not in keys:
            raise ConfigError(
                f"there is no key {short_repr(key)} in it; {_remedy_for_unknown(key, keys)}"
            )
    return value


def key_of(prefix: str) -> str | None:
    """The key of the table whose own keys have this prefix: "http" for "http.", None for a job."""
    return prefix.removesuffix(".") or None


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def unquoted(text: str) -> object:
    """The number or the switch that the text spells, or else the text."""
    if re.fullmatch(r"-?[0-9]{1,16}(\.[0-9]{1,16})?", text):
        return float(text) if "." in text else int(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _remedy_for_unknown(key: str, keys: Collection[str]) -> str:
    near = get_close_matches(key[:80].lower(), keys, n=1)
    return f"did you mean {near[0]!r}?" if near else f"there are {', '.join(keys)}"
