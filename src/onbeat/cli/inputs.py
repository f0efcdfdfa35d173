"""Values as people type, paste and pipe them."""

import codecs
import io
import json
import os
import sys
from datetime import datetime, tzinfo

from onbeat.model.errors import ConfigError, shown

_CHUNK = 4096


def read_instant(text: str, flag: str, zone: tzinfo) -> datetime:
    """`zone` only serves to suggest an offset."""
    try:
        instant = datetime.fromisoformat(text.strip())
    except ValueError:
        raise ConfigError(
            f"{flag} {shown(text)} is not an instant; "
            "write it like 2030-01-31T08:00:00Z or 2030-01-31T08:00:00+01:00"
        ) from None
    if instant.tzinfo is None:
        meant = instant.replace(tzinfo=zone).isoformat()
        raise ConfigError(f"{flag} {shown(text)} has no offset; for {zone}, write {meant}")
    return instant


def read_expression(words: list[str], command: str) -> str:
    # Without quotes, the shell has put this folder's file names in place of each star.
    if len(words) > 1 and any(map(os.path.lexists, words)):
        raise ConfigError(
            "the shell replaced the expression's * with file names; "
            f'put it in quotes: {command} "0 8 * * MON-FRI"'
        )
    return " ".join(words)


def read_json_text(given: str, limit: int) -> str:
    """`given`, or standard input for `-`, without the marks that an editor adds."""
    if given == "-":
        return _standard_input(limit)
    return given.removeprefix("\ufeff").replace("\r\n", "\n")


def _standard_input(limit: int) -> str:
    """`limit` counts UTF-8 bytes, apart from a byte-order mark, CRs and the last newline."""
    if sys.stdin is None:
        raise ConfigError("standard input is closed; pipe the JSON in, or give it to --args")
    chunk = sys.stdin.buffer.read(_CHUNK)
    # Windows PowerShell saves UTF-16.
    characters = codecs.getincrementaldecoder(json.detect_encoding(chunk))()
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)
    text = bytearray()
    while True:
        ended = len(chunk) < _CHUNK
        try:
            text += decoder.decode(chunk, final=ended).encode()
        except UnicodeError:
            raise ConfigError("standard input is not UTF-8 text; save it as UTF-8") from None
        if len(text) - text.endswith(b"\n") > limit:
            raise ConfigError(
                f"standard input is over the limit of {limit:,} bytes; "
                "pass an id or a file's name in place of the data"
            )
        if ended:
            return text.decode().removesuffix("\n")
        chunk = sys.stdin.buffer.read(_CHUNK)
