"""Undoes the escapes of URLs and JSON, since each encoder escapes other characters."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from urllib.parse import unquote_to_bytes

# JSON can spell one byte as \u0026.
MOST_PER_BYTE = 6

_IN_URLS = re.compile(rb"%[0-9A-Fa-f]{2}")
_IN_JSON = re.compile(
    rb'\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|\\u[0-9A-Fa-f]{4}|\\["\\/bfnrt]'
)

# Some text, and where each of its bytes, and its end, are in the original.
_Reading = tuple[bytes, Sequence[int]]


def readings(data: bytes) -> Iterator[_Reading]:
    """As it is, as JSON, and each of those as a URL."""
    plain = data, range(len(data) + 1)
    for reading in (plain, _undone(plain, _IN_JSON, _from_json)):
        yield reading
        yield _undone(reading, _IN_URLS, unquote_to_bytes)


def _undone(
    reading: _Reading, escapes: re.Pattern[bytes], meaning_of: Callable[[bytes], bytes]
) -> _Reading:
    text, places = reading
    undone, moved, done = bytearray(), list[int](), 0
    for escape in escapes.finditer(text):
        start, meaning = escape.start(), meaning_of(escape[0])
        undone += text[done:start] + meaning
        moved += [*places[done:start], *[places[start]] * len(meaning)]
        done = escape.end()
    return bytes(undone) + text[done:], [*moved, *places[done:]]


def _from_json(escape: bytes) -> bytes:
    character: str = json.loads(b'"%b"' % escape)
    # Python writes a byte that is not UTF-8 as one of these.
    is_a_byte = "\udc80" <= character <= "\udcff"
    return character.encode(errors="surrogateescape" if is_a_byte else "replace")
