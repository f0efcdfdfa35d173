"""Reading a crontab as cron reads it, into a table for each entry.

Settings apply to the entries below them, without their quotes and with nothing expanded. `TZ` only
goes to the command. An entry runs in the user's home, or in / if that does not exist. An unnamed
entry is named after its program and a digest of its line, so moving the line keeps the job, and
equal lines get -2 and -3.

A random range takes its value from the job's name, so that every node and every reload agree. A
random day of the month is at most the 28th if the range allows. The flag -s means `overlap=skip`. A
leading - and the flags -n and -q concern cron's mail and log, and are ignored. An entry that never
fires is switched off, with a warning.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from onbeat._core.actions import escape_references, has_pipe
from onbeat._core.definitions import encode, fingerprint
from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.secrets import listed_command
from onbeat._jobfiles.crontab_lines import (
    CrontabEntry,
    check_command,
    is_cut_short,
    parse_directive,
    parse_entry,
    parse_setting,
    user_column_warning,
)
from onbeat._jobfiles.reading import (
    MAX_FILE_BYTES,
    Finding,
    ParsedFile,
    Table,
    refuse_too_many,
    text_of,
)
from onbeat._jobfiles.tables import add_tables
from onbeat._jobfiles.timing import has_trigger
from onbeat.triggers.cron.dialects import read_cron, without_random_ranges
from onbeat.triggers.inputs import read_zone, zone_name

# Cron starts an entry whether or not its last run has ended, and never makes up for lost time.
_CRON_BEHAVIOUR = {"overlap": "allow", "missed": "skip"}
_NOT_HONOURED = {
    "MAILTO": "onbeat sends no mail, and keeps the end of each run's output in the history",
    "RANDOM_DELAY": "entries start on time",
}
# What may come before the program in a command: a `cd`, variables and opening brackets.
_BEFORE_THE_PROGRAM = re.compile(r"(?:cd +\S+ *(?:&&|;) *|\w+=\S* +|[({] *)*+")
_GENERATED_NAME = re.compile(r".+-[0-9a-f]{8}(?:-[0-9]+)?")
# In bytes. Each entry holds a copy of the settings above it.
_MAX_COPIED = 8 * MAX_FILE_BYTES


class _CrontabJob(NamedTuple):
    line: int
    name: str
    is_named: bool
    table: Table


def read_crontab(
    path: Path | str, *, system: bool = False, timezone: str | None = None
) -> ParsedFile:
    """Read a crontab. `system` says that it has a user column, as /etc/crontab does.

    `timezone` is for entries that name none. A file that cannot be read raises `ConfigError`, and a
    wrong line is among the result's `mistakes`.
    """
    return parse_crontab(text_of(path), str(path), system=system, timezone=timezone)


def parse_crontab(
    text: str, source: str, *, system: bool = False, timezone: str | None = None
) -> ParsedFile:
    """Do as `read_crontab` does, for text. `source` names it in messages."""
    defaults = {} if timezone is None else {"timezone": zone_name(timezone)}
    if "\0" in text:
        raise ConfigError(f"{source} is not text, as it has a NUL byte; save it as UTF-8")
    parsed = ParsedFile(source, is_crontab=True, is_empty=not text.strip())
    reader = _Reader(parsed, system)
    if "\r" in text:
        parsed.warnings.append(Finding("its lines end in carriage returns, which are ignored"))
    # One more line, so that a comment on the last line is found to have no entry.
    for number, line in enumerate([*re.split(r"\r\n|\r|\n", text), ""], 1):
        reader.read(number, line.strip(" \t"))
    tables = _by_name(reader.jobs, parsed)
    add_tables(parsed, {name: defaults | table for name, table in tables.items()})
    parsed.warnings.sort(key=lambda each: each.line or 0)
    parsed.mistakes.sort(key=lambda each: each.line or 0)
    return parsed


def is_unnamed_entry(name: str, table: Table) -> bool:
    """Whether the job is a crontab's entry whose name changes with each edit of its line."""
    return bool(_GENERATED_NAME.fullmatch(name)) and table.keys() >= {
        "cron",
        "cwd",
        *_CRON_BEHAVIOUR,
    }


class _Reader:
    """Takes a crontab's lines in order, and keeps the settings that apply to the entries below."""

    def __init__(self, parsed: ParsedFile, system: bool) -> None:
        self.parsed = parsed
        self.jobs: list[_CrontabJob] = []
        self._system = system
        self._settings: dict[str, str] = {}
        # From an `# onbeat:` comment on the line before: its options, or its number if it is wrong.
        self._comment_options: Table | None = None
        self._wrong_comment: int | None = None
        self._entry_count = 0
        self._copied_bytes = 0

    def read(self, number: int, line: str) -> None:
        options = self._comment_options
        self._comment_options = None
        is_comment = not line.strip() or line.startswith("#")
        if not is_comment:
            self._limit_copies()
        try:
            setting = None if is_comment else parse_setting(line)
            if options and (is_comment or setting):
                self._warn(number - 1, "this comment is ignored, as no entry is on the next line")
            if is_comment:
                self._comment_options = parse_directive(line)
            elif setting:
                self._add_setting(number, *setting)
            else:
                self._entry_count += 1
                entry, flags = parse_entry(line, self._system)
                self._add_entry(number, entry, flags | (options or {}))
        except ConfigError as error:
            self.parsed.mistakes.append(Finding(str(error), line=number))
            self._wrong_comment = number if is_comment else None
        refuse_too_many(self._entry_count, self.parsed.source)

    def _limit_copies(self) -> None:
        self._copied_bytes += sum(
            len(name) + len(value) + 16 for name, value in self._settings.items()
        )
        if self._copied_bytes > _MAX_COPIED:
            raise ConfigError(f"{self.parsed.source} has too many settings; split it up")

    def _add_setting(self, number: int, name: str, value: str) -> None:
        self._settings[name] = value
        if value and name in _NOT_HONOURED:
            self._warn(number, f"{name} is not honoured: {_NOT_HONOURED[name]}")
        if re.search(r"\$[{A-Za-z_]|(?:^|:)~/", value):
            self._warn(number, f"{name} is taken literally, as cron expands nothing in a setting")
        if re.search(r"[ \t]#", value):
            self._warn(number, f"the # and what follows it are part of {name}, not a comment")
        if name == "CRON_TZ" and value:
            read_zone(value)

    def _add_entry(self, number: int, entry: CrontabEntry, options: Table) -> None:
        if entry.schedule == "@reboot":
            self._warn(number, "@reboot is not scheduled, because a cluster has no single start")
            return
        name = options.get("name") or _name_for(entry)
        schedule = without_random_ranges(entry.schedule, name)
        if _never_fires(schedule) and not has_trigger(options):
            self._warn(number, f"{short_repr(schedule)} never fires, so the entry is switched off")
            return
        path = self._settings.get("PATH")
        if not entry.user:
            check_command(entry.command, path)
        if warning := user_column_warning(entry.user, entry.command, path):
            self._warn(number, warning)
        for warning in _likely_slips(entry):
            self._warn(number, warning)
        table = self._table_of(entry, schedule) | _CRON_BEHAVIOUR | options
        is_named = bool(table.pop("name", None))
        # After a wrong comment, a partial import would lack the name and options that were meant.
        if self._wrong_comment != number - 1:
            self.jobs.append(_CrontabJob(number, name, is_named, table))

    def _table_of(self, entry: CrontabEntry, schedule: str) -> Table:
        """The entry as a table, with the settings that are in force at its line."""
        env = {name: escape_references(value) for name, value in self._settings.items()}
        given = {
            "cron": schedule,
            "timezone": env.pop("CRON_TZ", None),
            "command": entry.command,
            "stdin": entry.stdin and escape_references(entry.stdin),
            "user": entry.user,
            "shell": self._settings.get("SHELL"),
            "cwd": "~",
            "env": env,
        }
        table: Table = {key: value for key, value in given.items() if value}
        if has_pipe(entry.command):
            # Cron goes by a pipeline's last stage alone.
            table["pipefail"] = False
        return table

    def _warn(self, number: int, text: str) -> None:
        self.parsed.warnings.append(Finding(text, line=number))


def _likely_slips(entry: CrontabEntry) -> Iterator[str]:
    """Warnings about what cron accepts, but reads otherwise than its author probably meant."""
    if is_cut_short(entry):
        yield (
            f"a bare % ends the command at {short_repr(listed_command(entry.command))}, "
            "and the rest is its input; write \\% for a percent sign"
        )
    days = entry.schedule.split()[2::2]
    if "*" not in days and any(day.startswith("*") for day in days):
        yield (
            f"it runs only on days that match both {short_repr(days[0])} and "
            f"{short_repr(days[1])}, as in cron when a day field starts with *"
        )


def _never_fires(schedule: str) -> bool:
    # A wrong schedule is reported with the rest of its table.
    with suppress(ConfigError):
        return read_cron(schedule, "unix").pattern.first_from(0) is None
    return False


def _name_for(entry: CrontabEntry) -> str:
    """Name an entry by its program and a digest, so that moving its line changes nothing."""
    words = _BEFORE_THE_PROGRAM.sub("", entry.command, count=1).split()
    program = re.sub(r"[^\w.-]", "", words[0].rpartition("/")[2] if words else "").strip("-.")
    return f"{program[:40] or 'job'}-{fingerprint(encode(entry))[:8]}"


def _by_name(jobs: list[_CrontabJob], parsed: ParsedFile) -> dict[str, Table]:
    """The tables in the file's order, each under a name of its own."""
    counts = Counter(job.name for job in jobs)
    seen = Counter[str]()
    tables = {}
    # Entries that differ only in their settings are numbered by those, not by their order.
    for job in sorted(jobs, key=lambda job: encode(job.table) if counts[job.name] > 1 else ""):
        seen[job.name] += 1
        name = job.name
        if not job.is_named and seen[job.name] > 1:
            name = f"{job.name}-{seen[job.name]}"
        if name in tables:
            text = f"line {parsed.lines[name]} is named {short_repr(name)} too; rename one of them"
            parsed.mistakes.append(Finding(text, name, line=job.line))
        else:
            tables[name] = job.table
            parsed.lines[name] = job.line
    return {name: tables[name] for name in sorted(tables, key=parsed.lines.__getitem__)}
