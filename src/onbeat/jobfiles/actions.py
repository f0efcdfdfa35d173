"""From a job's table to what it does."""

from collections.abc import Callable
from typing import Any

from onbeat.handlers.actions import action_handler
from onbeat.jobfiles.keys import Mistakes, checked_table
from onbeat.jobfiles.reading import Table
from onbeat.model.actions import Action, Command, CommandOptions, Http, HttpOptions

_COMMAND_KEYS = tuple(CommandOptions.__annotations__)
ACTION_KEYS = ("command", *_COMMAND_KEYS, "http")


def action_of(table: Table, mistakes: Mistakes, prefix: str = "") -> Action | None:
    """None after a mistake."""
    if ("command" in table) == ("http" in table):
        problem = "both" if "command" in table else "neither"
        mistakes.add(prefix[:-1] or None, f"give either 'command' or 'http'; it has {problem}")
        return None
    options = {key: table[key] for key in _COMMAND_KEYS if key in table}
    if "command" in table:
        given = {"command": table["command"], **options}
        return _built(Command.checked, given, {"command": "true"}, mistakes, prefix)
    for key in options:
        remedy = "move it into 'http'" if key in HttpOptions.__annotations__ else "remove it"
        mistakes.add(f"{prefix}{key}", f"here it is for a command; {remedy}")
    with mistakes.at(f"{prefix}http"):
        http = {"url": table["http"]} if isinstance(table["http"], str) else table["http"]
        http = checked_table(http, '{ url = "https://host/path" }')
        given = mistakes.known(http, ("url", *HttpOptions.__annotations__), f"{prefix}http.")
        valid = {"url": "https://host/"}
        return _built(Http.checked, {"url": ""} | given, valid, mistakes, f"{prefix}http.")
    return None


def hook_of(value: Any, key: str, mistakes: Mistakes) -> Action | None:
    """A command, or a table with the keys of one or with `http`."""
    table = value if isinstance(value, dict) else {"command": value}
    return action_of(mistakes.known(table, ACTION_KEYS, f"{key}."), mistakes, f"{key}.")


def _built(
    build: Callable[..., Action], given: Table, valid: Table, mistakes: Mistakes, prefix: str
) -> Action | None:
    action = mistakes.built(lambda some: build(**valid | some), given, prefix)
    with mistakes.at(prefix[:-1] or None):
        # An extra may be missing.
        if action and action_handler(action, mistakes.job or ""):
            return action
    return None
