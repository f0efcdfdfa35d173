"""Resolves one attempt's references, and keeps their values out of what it leaves behind."""

import os
from collections.abc import Iterator

from onbeat.handlers.escapes import MOST_PER_BYTE, readings
from onbeat.handlers.failures import setback
from onbeat.model.references import WITHHELD, substituted

# Hiding every "1" or "on" would only garble the output.
_SHORTEST = 4
_PUBLIC = frozenset("HOME HOSTNAME LANG LOGNAME PATH PWD SHELL TMPDIR TZ USER".split())  # noqa: SIM905
_MASK = b"***"


class Secrets:
    def __init__(self) -> None:
        self._forms: set[bytes] = set()

    @property
    def longest(self) -> int:
        return MOST_PER_BYTE * max(map(len, self._forms), default=0)

    def resolve(self, text: str) -> str:
        return substituted(text, self._value_of)

    def note_variable(self, name: str) -> None:
        if name not in _PUBLIC:
            self.note(os.environ.get(name, ""))

    def note(self, value: str) -> None:
        """Hide each of its lines too, because shells and terminals change what is between them."""
        for part in map(str.strip, (value, *value.splitlines())):
            if len(part) >= _SHORTEST:
                raw = os.fsencode(part)
                self._forms |= {raw, raw.replace(b" ", b"+")}

    def scrub(self, data: bytes, start: int = 0, end: int | None = None) -> bytes:
        """`data[start:end]`. The rest is there so that a secret cut in two is still known."""
        end = len(data) if end is None else end
        pieces: list[bytes] = []
        for first, last in sorted(self._spans(data)):
            if last > start and first < end:
                if first >= start or not pieces:
                    pieces += [data[start:first], _MASK]
                start = last
        return b"".join([*pieces, data[start:end]])

    def _spans(self, data: bytes) -> Iterator[tuple[int, int]]:
        for text, places in readings(data) if self._forms else ():
            for form in self._forms:
                at = -1
                while (at := text.find(form, at + 1)) >= 0:
                    yield places[at], places[at + len(form)]

    def _value_of(self, name: str) -> str:
        # An action that came from a store may never have been checked.
        if name in WITHHELD:
            raise setback(f"it refers to ${{{name}}}, which no job is given")
        if name not in os.environ:
            raise setback(f"it refers to ${{{name}}}, which is not set on this node")
        self.note_variable(name)
        return os.environ[name]
