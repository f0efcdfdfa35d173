"""Keeps secrets out of the output of commands and HTTP calls, and bounds its size.

These become `***`, also where they are URL-encoded, JSON-escaped or quoted by `set -x`:

- any variable, header or query parameter whose name says that it is secret, such as `API_TOKEN`,
  but not `TOKEN_FILE` or `SORT_KEY`;
- any other variable of the node that the job names, unless it is plainly a setting: its name ends
  in a word such as `HOST` or `DIR`, or its value is a switch or a number of up to five digits;
- what looks like a secret inside a variable, a command, its input, a URL or a body, such as a URL's
  password, `mysqldump -p...` or a generated key in a URL's path.

A result is parsed first, so that it stays JSON. A number is hidden only if the whole of it is a
secret, so a PIN of 5432 leaves 154320 alone.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from urllib.parse import unquote_to_bytes

from onbeat._core.actions import WITHHELD, expand_references
from onbeat._core.secrets import MASK, is_secret, is_setting, secrets_in
from onbeat._runner.failures import run_failure, sanitize

# Some text, and where each of its bytes, and its end, are in the original.
_Decoding = tuple[bytes, Sequence[int]]

# Bytes of output that the history keeps.
MOST_KEPT = 8 * 1024
# JSON can spell one byte as \u0026.
_MOST_PER_BYTE = 6
# Hiding every "1" or "on" would only garble the output.
_SHORTEST = 4
# So many digits in a row are no coincidence.
_UNMISTAKABLE = 10

_MASK = MASK.encode()
_STRING_OR_NUMBER = re.compile(r'"(?:[^"\\]|\\.)*+"|[-0-9][-+.0-9eE]*')
_IN_URLS = re.compile(rb"%[0-9A-Fa-f]{2}")
_IN_JSON = re.compile(
    rb'\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|\\u[0-9A-Fa-f]{4}|\\["\\/bfnrt]'
)


class Secrets:
    """The secrets of one attempt: it collects them, and then hides them in any output."""

    def __init__(self) -> None:
        # Each way in which a secret may be spelled.
        self._forms: set[bytes] = set()

    @property
    def longest(self) -> int:
        """The most bytes that any of the secrets can take once it is escaped."""
        return _MOST_PER_BYTE * max(map(len, self._forms), default=0)

    def resolve(self, text: str) -> str:
        """Fill in each `${NAME}` from the node's environment, and collect the values."""
        return expand_references(text, self._value_of)

    def add_variable(self, name: str) -> None:
        """Collect a variable of the node that the job names, unless it is plainly no secret."""
        if not is_setting(name, value := os.environ.get(name, "")):
            self.add(value)
        self.add_found_in(value)

    def add_named(self, values: Mapping[str, str]) -> None:
        """Collect those of some variables or headers whose name or value suggests a secret."""
        for name, value in values.items():
            if is_secret(name, value):
                self.add(value)
            self.add_found_in(value)

    def add_found_in(self, text: str) -> None:
        """Collect the secrets that can be recognised in a text, such as a URL's password."""
        for secret in secrets_in(text):
            self.add(secret)

    def add(self, value: str) -> None:
        """Collect a secret, and each of its lines, as shells and terminals change line ends."""
        for part in map(str.strip, (value, *value.splitlines())):
            if len(part) >= _SHORTEST:
                raw = os.fsencode(part)
                self._forms |= {raw, raw.replace(b" ", b"+"), *_as_traced(raw)}

    def scrub(self, data: bytes, start: int = 0, end: int | None = None) -> bytes:
        """`data[start:end]` with its secrets masked. The rest reveals those that are cut in two."""
        end = len(data) if end is None else end
        pieces: list[bytes] = []
        for first, last in sorted(self._spans(data)):
            if last > start and first < end:
                # Secrets that overlap share one mask.
                if first >= start or not pieces:
                    pieces += [data[start:first], _MASK]
                start = last
        return b"".join([*pieces, data[start:end]])

    def scrub_json(self, document: str) -> str:
        """Mask a document value by value, so that it stays JSON. A number must match in full."""
        return _STRING_OR_NUMBER.sub(self._scrub_value, document) if self._forms else document

    def _scrub_value(self, found: re.Match[str]) -> str:
        if not (token := found[0]).startswith('"'):
            return f'"{MASK}"' if token.encode() in self._forms else token
        plain = json.loads(token).encode(errors="surrogatepass")
        if (hidden := self.scrub(plain)) == plain:
            return token
        return json.dumps(hidden.decode(errors="replace"), ensure_ascii=False)

    def _spans(self, data: bytes) -> Iterator[tuple[int, int]]:
        """The start and end in `data` of each secret, however it is escaped."""
        for text, places in _decodings(data) if self._forms else ():
            for form in self._forms:
                at = -1
                while (at := text.find(form, at + 1)) >= 0:
                    end = at + len(form)
                    # Digits that happen to be in a longer number are not the secret.
                    is_chance = text[at - 1 : at].isdigit() or text[end : end + 1].isdigit()
                    if not (is_chance and form.isdigit() and len(form) < _UNMISTAKABLE):
                        yield places[at], places[end]

    def _value_of(self, name: str) -> str:
        # An action that came from a store may never have been checked.
        if name in WITHHELD:
            raise run_failure(f"it refers to ${{{name}}}, which no job is given")
        if name not in os.environ:
            raise run_failure(f"it refers to ${{{name}}}, which is not set on this node")
        self.add_variable(name)
        return os.environ[name]


class OutputBuffer:
    """Keeps the end of a stream, or its beginning, in a fixed amount of memory."""

    def __init__(self, secrets: Secrets, *, tail: bool) -> None:
        self._secrets = secrets
        self._tail = tail
        self._capacity = MOST_KEPT + secrets.longest
        self._data = b""
        self._size = 0

    def add(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._tail:
            self._data = (self._data + chunk[-self._capacity :])[-self._capacity :]
        else:
            self._data += chunk[: self._capacity - len(self._data)]

    def text(self) -> str:
        """What was kept, without secrets, and with a line that says how much was left out."""
        start = max(len(self._data) - MOST_KEPT, 0) if self._tail else 0
        kept = self._secrets.scrub(self._data, start, start + MOST_KEPT)
        text = sanitize(kept.replace(b"\0", b"\xff").decode(errors="replace"))
        if self._size <= MOST_KEPT:
            return text
        omission = f"[{self._size - MOST_KEPT:,} bytes left out]"
        return f"{omission}\n{text}" if self._tail else f"{text}\n{omission}"


def _as_traced(raw: bytes) -> tuple[bytes, bytes]:
    """A secret as bash's `set -x` quotes it: in '...', and in $'...' if it cannot be printed."""
    escaped = raw.replace(b"\\", b"\\\\").replace(b"'", b"\\'")
    in_octal = re.sub(rb"[\x80-\xff]", lambda byte: b"\\%o" % byte[0][0], escaped)
    return raw.replace(b"'", b"'\\''"), in_octal


def _decodings(data: bytes) -> Iterator[_Decoding]:
    """The data as it is, unescaped as JSON, and each of those unescaped as a URL.

    Escaping the secrets would not do, since each encoder escapes other characters.
    """
    plain = data, range(len(data) + 1)
    for decoding in (plain, _unescape(plain, _IN_JSON, _from_json)):
        yield decoding
        yield _unescape(decoding, _IN_URLS, unquote_to_bytes)


def _unescape(
    decoding: _Decoding, escapes: re.Pattern[bytes], meaning_of: Callable[[bytes], bytes]
) -> _Decoding:
    text, places = decoding
    unescaped = bytearray()
    new_places: list[int] = []
    done = 0
    for escape in escapes.finditer(text):
        start, meaning = escape.start(), meaning_of(escape[0])
        unescaped += text[done:start] + meaning
        new_places += [*places[done:start], *[places[start]] * len(meaning)]
        done = escape.end()
    return bytes(unescaped) + text[done:], [*new_places, *places[done:]]


def _from_json(escape: bytes) -> bytes:
    character: str = json.loads(b'"%b"' % escape)
    # Python writes a byte that is not UTF-8 as one of these.
    is_a_byte = "\udc80" <= character <= "\udcff"
    return character.encode(errors="surrogateescape" if is_a_byte else "replace")
