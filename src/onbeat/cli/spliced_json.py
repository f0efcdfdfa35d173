"""Records as JSON, with their arguments and results as values in place of text."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from onbeat.admin import RunRecord, ScheduleRecord

_HOLD_JSON = ("arguments", "result")
_NOT_PLAIN = re.compile(r"[^ -~]+")


def spliced_json(records: Sequence[RunRecord | ScheduleRecord]) -> str:
    """Stored JSON is spliced in, because parsing it would round a long number."""
    return "[\n" + ",\n".join(map(_entry, records)) + "\n]\n" if records else "[]\n"


def _entry(record: RunRecord | ScheduleRecord) -> str:
    fields = msgspec.to_builtins(record)
    lines = (f'    "{name}": {_value(name, value)}' for name, value in fields.items())
    return "  {\n" + ",\n".join(lines) + "\n  }"


def _value(name: str, value: object) -> str:
    if name in _HOLD_JSON and isinstance(value, str):
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            line = msgspec.json.format(value, indent=0)
            # Leaves nothing for a terminal to act on.
            return _NOT_PLAIN.sub(lambda found: json.dumps(found[0])[1:-1], line)
    return json.dumps(value)
