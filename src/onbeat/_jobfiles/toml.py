"""Reading a jobs file, which is TOML with a `[jobs.NAME]` table for each job."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any, Self

import msgspec

from onbeat._core.errors import ConfigError
from onbeat._jobfiles.reading import (
    Mistakes,
    ParsedFile,
    Table,
    as_list,
    checked_table,
    refuse_too_many,
    text_of,
    unquoted,
)
from onbeat._jobfiles.tables import add_tables
from onbeat.triggers.inputs import zone_name

# The options of `Scheduler` that a file may set, under [node].
NODE_KEYS = (
    "labels",
    "exclusive",
    "capacity",
    "workers",
    "async_workers",
    "node_timeout",
    "shutdown_grace",
    "retire_after",
    "history",
    "history_limit",
    "history_bytes",
)
# tomllib takes time and memory in the square of a dotted key's length.
_LONG_KEY = re.compile(
    r"""(?:^|[\[{,])[ \t]*+(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){64}""",
    re.MULTILINE,
)
# These hold text, where TOML may have read a number or a switch.
_TEXT_KEYS = ("env", "headers", "labels", "prefer", "require", "command")
# These hold a number or a switch, which people put in quotes.
_UNQUOTED_KEYS = (
    *("retries", "priority", "concurrency", "times", "weight", "shards", "failover"),
    *("sharding_context", "redirects", "keep_alive", "exclusive"),
    *("capacity", "workers", "async_workers", "history_limit", "history_bytes"),
    *("years", "months", "weeks", "days", "hours", "minutes", "seconds"),
)
# These hold tables, whose own keys are converted too.
_TABLE_KEYS = ("http", "lock", "calendar", "triggers", "before_window", "after_window")


class _SpelledFloat(float):
    """A float that remembers its spelling, since `VERSION = 3.10` does not mean "3.1"."""

    text: str

    @classmethod
    def read(cls, text: str) -> Self:
        number = cls(text)
        number.text = text
        return number


def read_toml(path: Path | str, *, timezone: str | None = None) -> ParsedFile:
    """Read a jobs file. `timezone` is for a file that names none.

    A file that cannot be read or is not TOML raises `ConfigError`. Any other fault is among the
    result's `mistakes`.
    """
    return parse_toml(text_of(path), str(path), timezone=timezone)


def parse_toml(text: str, source: str, *, timezone: str | None = None) -> ParsedFile:
    """Do as `read_toml` does, for text. `source` names it in messages."""
    mistakes = Mistakes()
    parsed = ParsedFile(source, is_empty=not text.strip())
    document = mistakes.known_keys(_load_document(text, source), ("jobs", "node", "timezone"))
    defaults = {} if timezone is None else {"timezone": zone_name(timezone)}
    jobs = {}
    if "timezone" in document:
        with mistakes.at("timezone"):
            defaults["timezone"] = zone_name(document["timezone"])
    # Or a partial import would put the jobs in another zone than was meant.
    zone_is_wrong = any(each.key == "timezone" for each in mistakes.found)
    with mistakes.at("node"):
        node = checked_table(document.get("node", {}), "[node]")
        parsed.node = mistakes.known_keys(node, NODE_KEYS, "node.")
    with mistakes.at("jobs"):
        if not isinstance(given := document.get("jobs", {}), dict):
            raise ConfigError("it is not a table; head each job with [jobs.NAME]")
        jobs = given
    refuse_too_many(len(jobs), source)
    parsed.mistakes += mistakes.found
    add_tables(parsed, {name: _with_defaults(defaults, table) for name, table in jobs.items()})
    if zone_is_wrong:
        parsed.tables = {
            name: table for name, table in parsed.tables.items() if "timezone" in jobs[name]
        }
    return parsed


def _with_defaults(defaults: Table, table: Table) -> Table:
    """Copy the file's defaults into a table, so that it means the same once it is stored."""
    return defaults | table if isinstance(table, dict) else table


def _load_document(text: str, source: str) -> Table:
    text = re.sub(r"\r\n?", "\n", text)
    try:
        if not _LONG_KEY.search(text):
            document = tomllib.loads(text, parse_float=_SpelledFloat.read)
            jobs = document.get("jobs")
            for table in [document.get("node"), *(jobs.values() if isinstance(jobs, dict) else ())]:
                _convert_types(table)
            plain: Table = msgspec.to_builtins(document, enc_hook=float)
            return plain
    except RecursionError:
        pass
    except ValueError as error:
        raise ConfigError(
            f"{source} is not valid TOML: {error}{_syntax_hint(text, error)}"
        ) from None
    raise ConfigError(f"{source} is nested too deeply to be a jobs file")


def _convert_types(table: Any) -> None:
    """Give each value, in place, the type that its key takes."""
    if not isinstance(table, dict):
        return
    for key, value in table.items():
        if key in _TEXT_KEYS and isinstance(value, dict | list):
            table[key] = _as_text(value)
        elif key in _UNQUOTED_KEYS and isinstance(value, str):
            table[key] = unquoted(value)
        elif key in _TABLE_KEYS:
            for each in as_list(value):
                _convert_types(each)


def _as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_text(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_as_text(each) for each in value]
    if isinstance(value, _SpelledFloat):
        return value.text
    return str(value).lower() if isinstance(value, int) else value


def _syntax_hint(text: str, error: ValueError) -> str:
    """What tomllib's message leaves out. It never quotes the line, which may hold a secret."""
    if not (place := re.search(r"line (\d+), column (\d+)\)$", str(error))):
        return ""
    line, column = text.split("\n")[int(place[1]) - 1], int(place[2]) - 1
    if line.lstrip().startswith("```"):
        return "; that line is a Markdown code fence, so remove it"
    if not (character := line[column : column + 1]).isascii():
        name = unicodedata.name(character, ascii(character)).lower()
        return f"; that character is a {name}, so retype it in ASCII or put it in straight quotes"
    if "Unescaped '\\'" in str(error):
        return "; put text that has a backslash in single quotes"
    if re.match(r"""[^=]*=[ \t]*[^\s"'\[{]""", line) and "overwrite" not in str(error):
        return "; if the value is text, put it in quotes"
    return ""
