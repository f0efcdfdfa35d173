"""Jobs files."""

import re
import tomllib
from pathlib import Path

import msgspec

from onbeat.jobfiles.keys import Mistakes, checked_table
from onbeat.jobfiles.reading import Reading, Table, refuse_too_many, text_of
from onbeat.jobfiles.tables import admit
from onbeat.model.errors import ConfigError
from onbeat.triggers.zones import zone_name

NODE_KEYS = (
    "labels",
    "capacity",
    "workers",
    "async_workers",
    "node_timeout",
    "shutdown_grace",
    "retire_after",
    "history",
    "history_limit",
)
# tomllib takes time and memory in the square of a dotted key's length.
_LONG_KEY = re.compile(
    r"""(?:^|[\[{,])[ \t]*+(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){64}""",
    re.MULTILINE,
)


def read_toml(path: Path | str) -> Reading:
    """A file that cannot be read or is not TOML is a `ConfigError`; the rest are `mistakes`."""
    return parse_toml(text_of(path), str(path))


def parse_toml(text: str, source: str) -> Reading:
    mistakes, reading = Mistakes(), Reading(source)
    document = mistakes.known(_document(text, source), ("jobs", "node", "timezone"))
    defaults, jobs = {}, {}
    if "timezone" in document:
        with mistakes.at("timezone"):
            defaults["timezone"] = zone_name(document["timezone"])
    # Or a partial import would put the jobs in another zone than was meant.
    zone_is_wrong = "timezone" in document and not defaults
    with mistakes.at("node"):
        node = checked_table(document.get("node", {}), "[node]")
        reading.node = mistakes.known(node, NODE_KEYS, "node.")
    with mistakes.at("jobs"):
        if not isinstance(given := document.get("jobs", {}), dict):
            raise ConfigError("it is not a table; head each job with [jobs.NAME]")
        jobs = given
    refuse_too_many(len(jobs), source)
    reading.mistakes += mistakes.found
    admit(reading, {name: _with(defaults, table) for name, table in jobs.items()})
    if zone_is_wrong:
        reading.tables = {name: each for name, each in reading.tables.items() if "timezone" in each}
    return reading


def _with(defaults: Table, table: Table) -> Table:
    """A table stands alone, so that it means the same once it is stored."""
    return defaults | table if isinstance(table, dict) else table


def _document(text: str, source: str) -> Table:
    try:
        if not _LONG_KEY.search(text):
            document: Table = msgspec.to_builtins(tomllib.loads(text))
            return document
    except RecursionError:
        pass
    except ValueError as error:
        raise ConfigError(f"{source} is not valid TOML: {error}") from None
    raise ConfigError(f"{source} is nested too deeply to be a jobs file")
