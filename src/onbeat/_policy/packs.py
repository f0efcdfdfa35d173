"""Many windows in one line of a schedule state.

A *pack* is a message that also stands for later windows, which differ from it only in their times.
It keeps the gaps between those, compressed, so 10,000 regular windows take about 200 bytes. A range
would be shorter, but would take in other windows once a schedule has changed.

The text is a stored format.
"""

import zlib
from base64 import b64decode, b64encode
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from onbeat._policy.schedule_state import Join, UpstreamSucceeded

_Packable = TypeVar("_Packable", Join, UpstreamSucceeded)


def windows_of(message: Join | UpstreamSucceeded) -> list[int]:
    """The times of the windows that a message stands for."""
    gaps = msgspec.json.decode(zlib.decompress(b64decode(message.later))) if message.later else []
    return list(accumulate(gaps, initial=message.due))


def with_windows(message: _Packable, windows: Sequence[int]) -> _Packable:
    """The same message for these windows, of which there must be at least one."""
    gaps = [later - earlier for earlier, later in pairwise(windows)]
    later = b64encode(zlib.compress(msgspec.json.encode(gaps))).decode() if gaps else ""
    return replace(message, due=windows[0], later=later)
