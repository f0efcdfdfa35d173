"""Arguments that arrive as JSON text, from producers that do not have the task's code."""

import msgspec

from onbeat.handlers.arguments import checked_arguments
from onbeat.model.definitions import Definition
from onbeat.model.errors import ConfigError, shown
from onbeat.producer import DEFAULT_MAX_PAYLOAD

_EXAMPLE = """write an object, like '{"order_id": 42}', or an array, like '[42]'"""


def checked_payload(text: str, task: str, definition: Definition) -> str:
    """The values stay as they were typed, so that no number loses a digit."""
    if not isinstance(text, str):
        raise ConfigError(f"arguments={shown(text)} is not JSON text; {_EXAMPLE}")
    try:
        checked_arguments(text.encode(), DEFAULT_MAX_PAYLOAD, task, adjustable=False)
        given = msgspec.json.decode(text, type=dict[str, msgspec.Raw] | list[msgspec.Raw])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ConfigError(f"the arguments cannot be read ({error}); {_EXAMPLE}") from None
    if definition.parameters is not None:
        _check_names(given, task, dict(definition.parameters))
    return msgspec.json.encode(given).decode()


def _check_names(
    given: dict[str, msgspec.Raw] | list[msgspec.Raw], task: str, required: dict[str, bool]
) -> None:
    takes = f"task {task!r} takes {', '.join(required) or 'no arguments'}"
    if isinstance(given, list) and len(given) > len(required):
        raise ConfigError(f"{len(given)} arguments are too many: {takes}")
    names = list(given) if isinstance(given, dict) else list(required)[: len(given)]
    if unknown := [name for name in names if name not in required]:
        raise ConfigError(f"the argument {shown(unknown[0])} is unknown: {takes}")
    if missing := [name for name in required if required[name] and name not in names]:
        raise ConfigError(f"the argument {missing[0]!r} is missing: {takes}")
