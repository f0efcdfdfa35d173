"""The parts of one line of a crontab."""

import re
import shlex
from typing import Any, NamedTuple

from onbeat.jobfiles.tables import KEYS
from onbeat.model.errors import ConfigError, shown
from onbeat.model.options import refuse_unknown

_BLANKS = re.compile(r"[ \t]+")
_SETTING = re.compile(r"""("[^"=]+"|'[^'=]+'|[^ \t=]+)[ \t]*=[ \t]*(.*)""", re.DOTALL)
_DIRECTIVE = re.compile(r"#[ \t]*onbeat[ \t]*:(.*)", re.IGNORECASE)
_USER = re.compile(r"[\w.][\w.@-]*\$?")
_ESCAPE_OR_PERCENT = re.compile(r"\\.|%")
_IN_A_DATE_FORMAT = re.compile(r"\bdate\b[^|;&]{0,200} \+[^ ]{0,200}$")
_LONGEST_DIRECTIVE = 2000
_WORDS = {"true": True, "false": False}


class Entry(NamedTuple):
    schedule: str
    user: str | None
    command: str
    stdin: str | None


def setting_of(line: str) -> tuple[str, str] | None:
    match = _SETTING.fullmatch(line)
    if not match or line[0] in "*@":
        return None
    return _unquoted(match[1]), _unquoted(match[2])


def directive_of(line: str) -> dict[str, Any] | None:
    """The options in a comment such as `# onbeat: name=backup retries=2`."""
    if not (match := _DIRECTIVE.fullmatch(line)):
        return None
    try:
        words = shlex.split(match[1]) if len(line) <= _LONGEST_DIRECTIVE else []
    except ValueError:
        words = []
    if not words or not all("=" in word for word in words):
        raise ConfigError(f"{shown(line)} is not understood; write it like # onbeat: name=backup")
    pairs = (word.split("=", 1) for word in words)
    options = {key.lower(): _typed(key.lower(), value) for key, value in pairs}
    refuse_unknown(options, ("name", *KEYS))
    return options


def entry_of(line: str, system: bool) -> Entry:
    times = 1 if line.startswith("@") else 5
    fields = _BLANKS.split(line, times + system)
    if odd := re.search(r"[^\S ]", " ".join(fields[:times])):
        raise ConfigError(f"the time fields have the character {odd[0]!a}; use spaces or tabs")
    if len(fields) < times or line[0] not in "@*0123456789":
        # What follows may be a secret, as in `export TOKEN=...`, and a reload logs this.
        start = re.sub(r"=.+", "=...", line)
        raise ConfigError(
            f"{shown(start)} is neither a setting, NAME=value, "
            "nor an entry: five time fields and a command"
        )
    schedule, rest = " ".join(fields[:times]), fields[times:]
    user = rest.pop(0) if system and rest else None
    if user is not None and not _USER.fullmatch(user):
        raise ConfigError(
            f"{shown(user)} is in the user column; put a user's name before the command"
        )
    command, *lines = _split_at_percents(rest[0] if rest else "")
    if not command.strip():
        raise ConfigError(f"there is no command after {shown(user or schedule)}; add one")
    # Cron ends the input with a newline.
    stdin = "\n".join(lines).removesuffix("\n") + "\n" if lines and lines != [""] else None
    return Entry(schedule.lower() if times == 1 else schedule.upper(), user, command, stdin)


def is_cut_short(entry: Entry) -> bool:
    """Whether the % that ends the command looks as if it was meant to be part of it."""
    if entry.stdin is None:
        return False
    unquoted = re.sub(r"""\\.|'[^']*'|"[^"]*\"""", "", entry.command)
    unclosed = unquoted.count("(") > unquoted.count(")") or unquoted.count("`") % 2 == 1
    in_quotes = "'" in unquoted or '"' in unquoted
    return unclosed or in_quotes or bool(_IN_A_DATE_FORMAT.search(entry.command[-500:]))


def _split_at_percents(text: str) -> list[str]:
    # No line has a newline of its own.
    meanings = {"%": "\n", "\\%": "%"}
    return _ESCAPE_OR_PERCENT.sub(lambda match: meanings.get(match[0], match[0]), text).split("\n")


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _typed(key: str, value: str) -> object:
    if key in ("name", "after", "aliases", "group", "description", "lock"):
        return value
    return int(value) if re.fullmatch(r"-?[0-9]{1,9}", value) else _WORDS.get(value, value)
