"""From a job's table to its declaration, and how a table is shown without its secrets.

A table has the keys that say when the job runs (timing.py), one action (`command` or `http`), and
the options of any job.
"""

import shlex
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

from onbeat._core.actions import (
    Action,
    Command,
    CommandOptions,
    Http,
    HttpOptions,
    UrlCheck,
    referenced_names,
)
from onbeat._core.definitions import Definition, encode
from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.secrets import MASK, is_secret, listed_command, listed_url, secrets_in
from onbeat._core.validation import checked_name
from onbeat._declarations.options import (
    JobOptions,
    checked_after,
    hooks_of,
    job_definition,
    lock_warning,
)
from onbeat._declarations.registry import Declaration, DeclarationSettings, Registry
from onbeat._jobfiles.reading import (
    Finding,
    Mistakes,
    ParsedFile,
    Table,
    checked_table,
    key_of,
)
from onbeat._jobfiles.timing import TIMING_KEYS, has_trigger, triggers_of
from onbeat._runner.actions import action_handler
from onbeat._runner.function import with_hooks
from onbeat.locks import Lock, Locks
from onbeat.triggers.schedule import Schedule, schedule_of

_COMMAND_KEYS = tuple(CommandOptions.__annotations__)
_ACTION_KEYS = ("command", *_COMMAND_KEYS, "http")
# A command is a process of its own already, so there is nothing to isolate. Nor has it exceptions,
# and its output is always kept.
_PYTHON_ONLY = ("name", "isolate", "keep_logs", "retry_on", "fail_on")
_OPTION_KEYS = tuple(key for key in JobOptions.__annotations__ if key not in _PYTHON_ONLY)
KEYS = (*TIMING_KEYS, *_ACTION_KEYS, *_OPTION_KEYS)
_HOOK_KEYS = ("before_window", "after_window")
_LOCK_KEYS = ("name", "at_most", "at_least", "keep_alive", "wait")
_DURATION_KEYS = (
    *("every", "grace", "backoff", "timeout", "warn_after", "expect_success_every"),
    *("deadline", "at_most", "at_least", "wait"),
)
# None is the job's own table.
_TABLES_WITH_DURATIONS = (None, "triggers", "daily", "http", "lock", *_HOOK_KEYS)
_MAX_DURATION_DEPTH = 5
_NO_SCHEDULE = schedule_of([], "UTC")


def declaration(
    name: str, table: Table, timezone: str = "UTC", within: UrlCheck | None = None
) -> Declaration:
    """Build the job that a table describes. A `ConfigError` gives all of its mistakes.

    `timezone` is for a table that names none. `within` says which URLs the job may call, or be
    redirected to.
    """
    mistakes = Mistakes(name)
    if declared := _read_job(name, table, timezone, mistakes, within):
        return declared
    raise ConfigError("; ".join(map(str, mistakes.found)))


def stored_declaration(name: str, table: Table, within: UrlCheck | None = None) -> Declaration:
    """Build a stored job, whose table keeps its meaning even if an import would now refuse it."""
    mistakes = Mistakes(name)
    if declared := _read_job(name, _in_minutes(table), "UTC", mistakes, within, strict=False):
        return declared
    raise ConfigError("; ".join(map(str, mistakes.found)))


def add_tables(parsed: ParsedFile, tables: Mapping[str, Table]) -> None:
    """Check a file's tables, and add each to `parsed`, or else its mistakes."""
    jobs = _checked_jobs(parsed, tables)
    clashes = Registry(DeclarationSettings(), _scratch_lock).clashes(parsed.source, jobs)
    for name, reason in clashes.items():
        parsed.mistakes.append(Finding(reason, name, line=parsed.lines.get(name)))
    parsed.tables |= {job.name: tables[job.name] for job in jobs if job.name not in clashes}
    parsed.warnings += [
        Finding("it has no trigger and no 'after', so it runs only on request", name)
        for name, table in parsed.tables.items()
        if not has_trigger(table) and "after" not in table
    ]
    for job in jobs:
        if job.lock and (text := lock_warning(job.schedule, _scratch_lock(**job.lock)._config)):
            parsed.warnings.append(Finding(text, job.name, "lock", parsed.lines.get(job.name)))


def _checked_jobs(parsed: ParsedFile, tables: Mapping[str, Table]) -> list[Declaration]:
    """The jobs whose own tables are right. The mistakes of the others are added to `parsed`."""
    jobs = []
    by_folded_name = {_folded(name): name for name in tables}
    for name, table in tables.items():
        mistakes = Mistakes(name[:200])
        after = table.get("after") if isinstance(table, dict) else None
        # Any other name may be that of a job in another file, or in code.
        for each in after if isinstance(after, list) else [after]:
            if isinstance(each, str) and each not in tables and _folded(each) in by_folded_name:
                meant = short_repr(by_folded_name[_folded(each)])
                mistakes.add("after", f"there is no job {short_repr(each)}; did you mean {meant}?")
        if job := _read_job(name, table, "UTC", mistakes):
            jobs.append(job)
        parsed.mistakes += [each._replace(line=parsed.lines.get(name)) for each in mistakes.found]
    return jobs


def _in_minutes(value: Any, key: str | None = None, depth: int = 0) -> Any:
    """Put durations in lower case, since release 0.1.0 stored "5M" and read it as minutes."""
    if isinstance(value, str) and key in _DURATION_KEYS:
        return value.lower()
    if depth < _MAX_DURATION_DEPTH and isinstance(value, list):
        return [_in_minutes(each, key, depth + 1) for each in value]
    if depth < _MAX_DURATION_DEPTH and isinstance(value, dict) and key in _TABLES_WITH_DURATIONS:
        return {name: _in_minutes(each, name, depth + 1) for name, each in value.items()}
    return value


def _folded(name: str) -> str:
    """The name without the differences that a typing slip makes, such as those of case."""
    return unicodedata.normalize("NFKC", name).casefold().strip(" .")


def _scratch_lock(**arguments: Any) -> Lock:
    """Build a lock only to check its arguments. It is never taken."""
    return Locks("memory://").lock(**arguments)


def _read_job(
    name: str,
    table: Table,
    timezone: str,
    mistakes: Mistakes,
    within: UrlCheck | None = None,
    *,
    strict: bool = True,
) -> Declaration | None:
    """Check every key of a table, and return its job, or None if there is any mistake."""
    with mistakes.at(None):
        checked_name(name, "name")
    if not isinstance(table, dict):
        mistakes.add(None, "it is not a table; head each job with [jobs.NAME]")
        return None
    table = mistakes.known_keys(table, KEYS)
    schedule = _read_schedule(table, timezone, mistakes)
    action = _read_action(table, mistakes)
    hooks = {key: _read_hook(table[key], key, mistakes) for key in _HOOK_KEYS if key in table}
    lock = _read_lock(name, table["lock"], mistakes) if "lock" in table else None
    options = {key: table[key] for key in _OPTION_KEYS if key in table and key not in hooks}
    options |= {key: action_handler(each, name, within).call for key, each in hooks.items() if each}
    definition = mistakes.build_or_report(
        lambda some: _definition(schedule, some, strict=False), options
    )
    # Strict only now: the call above tries each key alone, where `grace` would lack its `missed`.
    if strict and definition:
        with mistakes.at(None):
            _definition(schedule, options, strict=True)
    if mistakes.found or not action or not definition:
        return None
    handler = with_hooks(
        action_handler(action, name, within), hooks_of(cast("JobOptions", options)), name
    )
    hook_actions = cast("tuple[Action, ...]", tuple(hooks.values()))
    return Declaration(name, action, handler, definition, schedule, lock, hook_actions)


def _read_schedule(table: Table, timezone: str, mistakes: Mistakes) -> Schedule:
    """The job's schedule. After a mistake, an empty one lets the other keys be checked."""
    before = len(mistakes.found)
    triggers = triggers_of(table, mistakes)
    if len(mistakes.found) == before:
        with mistakes.at(None):
            schedule = schedule_of(triggers, table.get("timezone", timezone))
            # This refuses a schedule that never fires.
            job_definition(schedule, {}, None)
            return schedule
    return _NO_SCHEDULE


def _definition(schedule: Schedule, options: Any, *, strict: bool) -> Definition:
    return job_definition(schedule, options, checked_after(options.get("after")), strict=strict)


def _read_lock(job: str, value: Any, mistakes: Mistakes) -> Table | None:
    """The arguments of the job's lock, which by default has the job's name."""
    with mistakes.at("lock"):
        given = {"name": value} if isinstance(value, str) else value
        arguments = {"name": job} | checked_table(
            given, '{ name = "a", at_most = "1h" }', _LOCK_KEYS
        )
        _scratch_lock(**arguments)
        return arguments
    return None


def _read_action(table: Table, mistakes: Mistakes, prefix: str = "") -> Action | None:
    """The table's command or HTTP call, or None after a mistake."""
    if ("command" in table) == ("http" in table):
        problem = "both" if "command" in table else "neither"
        mistakes.add(key_of(prefix), f"give either 'command' or 'http'; it has {problem}")
        return None
    options = {key: table[key] for key in _COMMAND_KEYS if key in table}
    if "command" in table:
        given = {"command": table["command"], **options}
        return _build_action(Command.checked, given, {"command": "true"}, mistakes, prefix)
    for key in options:
        remedy = "move it into 'http'" if key in HttpOptions.__annotations__ else "remove it"
        mistakes.add(f"{prefix}{key}", f"here it is for a command; {remedy}")
    with mistakes.at(f"{prefix}http"):
        http = {"url": table["http"]} if isinstance(table["http"], str) else table["http"]
        http = checked_table(http, '{ url = "https://host/path" }')
        given = mistakes.known_keys(http, ("url", *HttpOptions.__annotations__), f"{prefix}http.")
        placeholder = {"url": "https://host/"}
        return _build_action(
            Http.checked, {"url": ""} | given, placeholder, mistakes, f"{prefix}http."
        )
    return None


def _read_hook(value: Any, key: str, mistakes: Mistakes) -> Action | None:
    """A hook's action, which is written as a command, or as a table with `command` or `http`."""
    table = value if isinstance(value, dict) else {"command": value}
    return _read_action(mistakes.known_keys(table, _ACTION_KEYS, f"{key}."), mistakes, f"{key}.")


def _build_action(
    build: Callable[..., Action], given: Table, placeholder: Table, mistakes: Mistakes, prefix: str
) -> Action | None:
    """`placeholder` stands in for the required key, while each of the others is tried alone."""
    action = mistakes.build_or_report(lambda some: build(**placeholder | some), given, prefix)
    with mistakes.at(key_of(prefix)):
        # Building the handler shows whether an extra that it needs is missing.
        if action and action_handler(action, mistakes.job or ""):
            return action
    return None


def flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of a table and its nested tables, under its dotted key."""
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def looks_secret(key: str, value: object) -> bool:
    """Whether the value at this dotted key seems to hold a password or a token."""
    if isinstance(value, list):
        value = shlex.join(map(str, value))
    if not isinstance(value, str) or not value:
        return False
    *parents, name = key.split(".")
    is_named = parents[-1:] in (["env"], ["headers"]) and is_secret(name, value)
    return (is_named and not referenced_names(value)) or any(secrets_in(value))


def listed_value(key: str, value: object) -> str:
    """The value as JSON for a listing: masked if secret, and with commands and URLs cut short."""
    return MASK if looks_secret(key, value) else encode(_shortened(key, value))


def _shortened(key: str, value: object) -> object:
    if isinstance(value, list):
        return [_shortened(key, each) for each in value]
    if not isinstance(value, str):
        return value
    is_url = f".{key}".endswith((".http", ".http.url"))
    return listed_url(value) if is_url else listed_command(value)
