"""Parsing one line of a crontab: a setting, an `# onbeat:` comment or an entry.

Cron counts words and nothing else, so a line with one too many still runs: at other times, or
with another program. Most of this module tells when a line's words are in the wrong columns.
"""

import os
import re
import shlex
import shutil
import unicodedata
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from onbeat._core.errors import ConfigError, pluralize, short_repr
from onbeat._core.runtime import IS_POSIX
from onbeat._core.validation import refuse_unknown
from onbeat._jobfiles.reading import unquoted
from onbeat._jobfiles.tables import KEYS
from onbeat.triggers.cron.fields import MONTH_NAMES
from onbeat.triggers.cron.pattern import WEEKDAY_NAMES

if IS_POSIX:
    import pwd

_BLANKS = re.compile(r"[ \t]+")
_SETTING = re.compile(r"""("[^"=]+"|'[^'=]+'|[^ \t=]+)[ \t]*=[ \t]*(.*)""", re.DOTALL)
_DIRECTIVE = re.compile(r"#\s*onbeat\s*:(.*)", re.IGNORECASE)
# The flags of cronie and the BSDs: mail only a failure, log nothing, and run one at a time.
_FLAGS = re.compile(r"(?:-[nqs]+[ \t]+)*+")
_QUOTED = re.compile(r"""\\.|'[^']*'|"[^"]*\"""")
# Text from a web page or a chat has these. They look like a space or nothing, and are neither.
_INVISIBLE = re.compile("[\xa0\u2000-\u200b\u202f\u2060\ufeff]")
_ESCAPE_OR_PERCENT = re.compile(r"\\.|%")
_IN_A_DATE_FORMAT = re.compile(r"\bdate\b[^|;&]{0,200} \+[^ ]{0,200}$")
_MAX_DIRECTIVE_LENGTH = 2000
# In a comment, the values of these stay text even if they look like numbers.
_TEXT_KEYS = (
    *("name", "after", "aliases", "group", "description", "lock"),
    *("prefer", "require", "cwd", "stdin"),
)

# The names of weekdays and months, whole or cut to three letters or more.
_DAY_OR_MONTH = "|".join(
    name[:length] for name in (*WEEKDAY_NAMES, *MONTH_NAMES) for length in range(len(name), 2, -1)
)
# A time field of any dialect and position, or a piece of one that is cut off by a space.
_TIME_FIELD = re.compile(
    rf"(?:[0-9*?/,~#-]|(?:{_DAY_OR_MONTH})(?=L?\b)|(?<!/)[LW]{{1,2}}\b)++", re.I
)
_ZONE = re.compile(
    r"UTC|GMT|(?:Africa|America|Asia|Atlantic|Australia|Etc|Europe|Pacific|US)/[A-Z][\w/+-]*"
)
_USER = re.compile(r"[\w.][\w.@-]*\$?")
_STARTS_A_COMMAND = re.compile(r"""(?![0-9]+[<>]|[0-9]+$)[\w/.~$({\["']""")
_FIVE_FIELDS = "minute, hour, day of month, month and day of week"

# A crontab is often checked or imported on a host that lacks its users and its programs.
_COMMON_USERS = frozenset(
    """apache bitnami centos debian ec2-user httpd jenkins nagios nobody operator oracle postgres
    root tomcat ubuntu www www-data wwwrun zabbix""".split()  # noqa: SIM905
)
_COMMON_USERS_OR_SCRIPTS = frozenset(
    "admin app backup daemon deploy deployer forge pi vagrant web".split()  # noqa: SIM905
)
_COMMON_PROGRAMS = frozenset(
    """. bash bundle cat cd chronic command cp curl date docker echo env export find flock for if
    ionice java kubectl make mv nice node nohup npm perl pg_dump php psql python python3 rake rm
    rsync ruby run-parts set sh sleep source su sudo systemctl tar test time timeout touch umask
    wget""".split()  # noqa: SIM905
)

# Images name their account after these, as in `node cd /app && npm run report`.
_ALSO_USERS = frozenset({"java", "node", "php", "python", "ruby"})
_PLAINLY_A_COMMAND = re.compile(
    rf"(?:/(?:\S*/)?bin/)?(?:{'|'.join(map(re.escape, sorted(_COMMON_PROGRAMS)))})\s"
)


class CrontabEntry(NamedTuple):
    """A line that schedules a command. An unnamed job's name is a digest of these fields."""

    schedule: str
    user: str | None
    command: str
    stdin: str | None


def parse_setting(line: str) -> tuple[str, str] | None:
    """The name and value of a line such as `PATH=/bin`, or None if it is no setting."""
    match = _SETTING.fullmatch(line)
    if not match or line[0] in "*@":
        return None
    name, value = match.groups()
    _refuse_invisible(name + value[:1] + value[-1:])
    words = value.split(None, 10)
    if value == _strip_quotes(value) and _starts_entry(words[1:]):
        raise ConfigError(
            f"an entry follows the setting {short_repr(name)}, and would be read as its value; "
            "give each a line of its own, or put the value in quotes"
        )
    return _strip_quotes(name), _strip_quotes(value)


def parse_directive(line: str) -> dict[str, Any] | None:
    """The options in a comment such as `# onbeat: name=backup retries=2`."""
    if not (match := _DIRECTIVE.fullmatch(line)):
        return None
    _refuse_invisible(match[1])
    try:
        words = shlex.split(match[1]) if len(line) <= _MAX_DIRECTIVE_LENGTH else []
    except ValueError:
        words = []
    if not words or not all("=" in word for word in words):
        raise ConfigError(
            f"{short_repr(line)} is not understood; write it like # onbeat: name=backup"
        )
    pairs = (word.split("=", 1) for word in words)
    options = {key.lower(): _typed(key.lower(), value) for key, value in pairs}
    refuse_unknown(options, ("name", *KEYS))
    return options


def parse_entry(line: str, system: bool) -> tuple[CrontabEntry, dict[str, Any]]:
    """Return the line's entry, and the job options that its flags stand for."""
    # With a leading -, cronie keeps the entry out of the system's log.
    line = re.sub(r"^-(?=[@*~0-9])", "", line)
    is_macro = line.startswith("@")
    is_interval = line.lower().split()[:1] == ["@every"]
    schedule_columns = 2 if is_interval else 1 if is_macro else 5
    _check_schedule_columns(line, schedule_columns, system)
    columns = _BLANKS.split(line, schedule_columns + 1 if system else schedule_columns)
    schedule = " ".join(columns[:schedule_columns])
    rest = columns[schedule_columns:]
    user = rest.pop(0) if system and rest else None
    text = rest[0] if rest else ""
    flags = match[0] if (match := _FLAGS.match(text)) else ""
    command, *input_lines = _split_at_percents(text.removeprefix(flags))
    if user is not None:
        _refuse_invisible(user)
        _check_user_column(user, command)
    if not command.strip():
        raise ConfigError(f"there is no command after {short_repr(user or schedule)}; add one")
    _check_command_text(command)
    if not is_interval:  # In lower case, a month written as 1M would be a minute.
        schedule = schedule.lower() if is_macro else schedule.upper()
    options = {"overlap": "skip"} if "s" in flags else {}
    return CrontabEntry(schedule, user, command, _stdin_of(input_lines)), options


def is_cut_short(entry: CrontabEntry) -> bool:
    """Whether the % that ends the command looks as if it was meant to be part of it."""
    if entry.stdin is None:
        return False
    bare = _QUOTED.sub("", entry.command)
    unclosed = bare.count("(") > bare.count(")") or bare.count("`") % 2 == 1
    in_quotes = "'" in bare or '"' in bare
    return unclosed or in_quotes or bool(_IN_A_DATE_FORMAT.search(entry.command[-500:]))


def check_command(command: str, path: str | None) -> None:
    """Refuse a line of a user's crontab whose command starts with a user. `path` is its PATH."""
    if not (words := _two_commands(command)):
        return
    first, second = words
    is_account = first in _COMMON_USERS_OR_SCRIPTS or _is_user(first) or second == "cd"
    if first in _COMMON_USERS or (
        is_account and _is_command(second, path) and not _is_program(first, path)
    ):
        raise ConfigError(
            f"the command starts with the user {short_repr(first)}; add --system if the file has a "
            "user column, or give the path of a program with that name"
        )


def user_column_warning(user: str | None, command: str, path: str | None) -> str | None:
    """Warn of a word that may be a user on another host and a program on this, or the reverse."""
    if user:
        if user not in _COMMON_USERS and not _is_user(user) and _is_program(user, path):
            return f"{short_repr(user)} is in the user column, but it is a program on this host"
    elif words := _two_commands(command):
        first, second = words
        # Of a program such as git, a bare word is likelier to be an argument.
        may_be_user = not _is_program(first, path) or (_is_user(first) and "/" in second)
        if may_be_user and _is_command(second, path):
            return (
                f"the command starts with {short_repr(first)}; "
                "if that is a user column, add --system"
            )
    return None


def _check_schedule_columns(line: str, count: int, system: bool) -> None:
    words = _BLANKS.split(line, 12)
    schedule = " ".join(words[:count])
    if odd := re.search(r"[^\S ]", schedule):
        raise ConfigError(f"the time fields have the character {odd[0]!a}; use spaces or tabs")
    _refuse_invisible(schedule)
    if line[0] not in "@*~0123456789":
        raise _not_an_entry_error(line, words)
    _check_time_fields(words, system)


def _stdin_of(lines: list[str]) -> str | None:
    if lines in ([], [""]):
        return None
    # Cron ends the input with a newline.
    return "\n".join(lines).removesuffix("\n") + "\n"


def _not_an_entry_error(line: str, words: list[str]) -> ConfigError:
    if line.startswith("```"):
        return ConfigError("it is a Markdown code fence; remove it")
    if _starts_entry(words[1:]):
        return ConfigError(
            f"{_without_value(words[0])} comes before the time fields; start the line with them"
        )
    return ConfigError(
        f"{_without_value(line)} is neither a setting, NAME=value, "
        "nor an entry: five time fields and a command"
    )


def _check_command_text(command: str) -> None:
    bare = re.split(r"[ \t]#", _QUOTED.sub("x", command))[0]
    _refuse_invisible(bare)
    if bare.startswith("-"):
        raise ConfigError("the command starts with an option; put the program before it")
    if bare.endswith(" \\"):
        raise ConfigError("it ends in a backslash, and cron does not continue lines; join them")
    if re.search(r"[0-9*][ \t]+\*[ \t]+\*[ \t]+[^ \t]+[ \t]+[^ \t]", bare):
        raise ConfigError(
            "the command has the time fields of another entry in it; "
            "give each entry a line of its own, or put the stars in quotes"
        )


def _refuse_invisible(text: str) -> None:
    if "\x1b[" in text:
        raise ConfigError("it has a terminal's colour codes; save it without them")
    if found := _INVISIBLE.search(text):
        name = unicodedata.name(found[0]).lower()
        raise ConfigError(f"it has a {name}, {found[0]!a}; use a plain space, or remove it")


def _split_at_percents(text: str) -> list[str]:
    # No line has a newline of its own.
    meanings = {"%": "\n", "\\%": "%"}
    return _ESCAPE_OR_PERCENT.sub(lambda match: meanings.get(match[0], match[0]), text).split("\n")


def _strip_quotes(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _typed(key: str, value: str) -> object:
    return value if key in _TEXT_KEYS else unquoted(value)


def _check_time_fields(words: Sequence[str], system: bool) -> None:
    """Refuse an entry unless it starts with a macro or five time fields, and no more."""
    if words[0].startswith("@"):
        if words[0].lower() != "@every" and _count_extra_fields(words[1:], system):
            raise ConfigError(
                f"{short_repr(words[1])} is a time field, and {short_repr(words[0])} stands for "
                "all five; remove one of them"
            )
        expected = 1
    else:
        _refuse_too_few_fields(words)
        _refuse_too_many_fields(words, system)
        expected = 5
    if len(words) > expected and _ZONE.fullmatch(zone := words[expected]):
        raise ConfigError(
            f"the time zone {short_repr(zone)} is where the command starts; "
            f"put CRON_TZ={zone[:64]} on a line of its own above"
        )


def _starts_entry(words: Sequence[str]) -> bool:
    """Whether a schedule and a command come next, where they were not expected."""
    if words and re.fullmatch("@(hourly|daily|midnight|weekly|monthly|yearly|annually)", words[0]):
        return len(words) > 1
    fields = list(takewhile(_TIME_FIELD.fullmatch, words))
    return 5 <= len(fields) < len(words) and "*" in fields


def _check_user_column(user: str, command: str) -> None:
    """Refuse a line of a system crontab whose command starts in the user column."""
    is_program = user in _COMMON_PROGRAMS and not _is_user(user)
    if user in _ALSO_USERS and _PLAINLY_A_COMMAND.match(command):
        is_program = False
    if is_program or not _USER.fullmatch(user) or command.startswith(("-", "|", "&", ";")):
        raise ConfigError(
            f"{_without_value(user)} is in the user column; put a user's name before the command, "
            "or leave out --system if the file has no such column"
        )


def _without_value(text: str) -> str:
    """Quote text for a message, without what follows an =, which may be a secret and be logged."""
    return short_repr(re.sub(r"=.+", "=...", text))


def _refuse_too_few_fields(words: Sequence[str]) -> None:
    # A field with a slip in it is still in its column, and the cron parser names the slip.
    is_field = [bool(_TIME_FIELD.fullmatch(word) or word[0] in "*0123456789") for word in words[:5]]
    count = len(list(takewhile(bool, is_field)))
    if count == len(words) < 5:
        raise ConfigError(
            f"the line ends after {pluralize(count, 'time field')}; "
            f"give {_FIVE_FIELDS}, and a command"
        )
    if count < 5 and not (len(words) > 5 and is_field[4]):
        raise ConfigError(
            f"it has only {pluralize(count, 'time field')} before {_without_value(words[count])}; "
            f"give five, with spaces between them: {_FIVE_FIELDS}"
        )


def _refuse_too_many_fields(words: Sequence[str], system: bool) -> None:
    if not (extra := _count_extra_fields(words[5:], system)):
        return
    fields = words[: 5 + extra]
    text = " ".join(fields)
    if re.search(r"[,/-] | [,/-]", text):
        remedy = "remove the space inside a list, a range or a step"
    elif re.fullmatch(r"[0-9]{4}\S*", fields[-1]) and extra == 1:
        remedy = "remove the year"
    else:
        remedy = "remove the seconds or the year, or use a jobs file, which takes both"
    raise ConfigError(
        f"{short_repr(text)} is {len(fields)} time fields, and a crontab has five, so the sixth "
        f"would be read as the {'user' if system else 'command'}; {remedy}"
    )


def _count_extra_fields(words: Sequence[str], system: bool) -> int:
    """How many time fields come where the user or the command should."""
    if system and words and words[0].isalpha() and _is_user(words[0]):
        return 0
    if words and re.fullmatch(r"w|~?/[A-Za-z]+|#.*", words[0]):
        return 0
    return len(list(takewhile(_TIME_FIELD.fullmatch, words)))


def _two_commands(command: str) -> tuple[str, str] | None:
    """The first two words, if the first could be a user and the second could start a command."""
    first, second, *_ = [*command.split(None, 2), "", ""]
    could_be_user = _USER.fullmatch(first) and first not in _COMMON_PROGRAMS
    return (first, second) if could_be_user and _STARTS_A_COMMAND.match(second) else None


def _is_user(word: str) -> bool:
    try:
        return IS_POSIX and bool(pwd.getpwnam(word))
    except (KeyError, ValueError):
        return False


def _is_command(word: str, path: str | None) -> bool:
    is_spelled_so = re.match(r"[\w.~${}-]*/|\w+=|[({\[]", word)
    return bool(is_spelled_so) or word in _COMMON_PROGRAMS or _is_program(word, path)


def _is_program(word: str, path: str | None) -> bool:
    return bool(shutil.which(word, path=path or os.environ.get("PATH", os.defpath)))
