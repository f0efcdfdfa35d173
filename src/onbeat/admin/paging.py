"""Keyset paging: the token that says where a page ended."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable
from typing import TypeVar

import msgspec

from onbeat.model.errors import ConfigError, shown
from onbeat.model.operations import Position
from onbeat.model.options import checked_count
from onbeat.triggers.base import LATEST

T = TypeVar("T")

LARGEST_PAGE = 1000
# Counting stops here, so that a page costs the same however many records there are.
COUNT_CAP = 10_000


def checked_limit(limit: int) -> int:
    return checked_count(limit, "limit", most=LARGEST_PAGE)


def cut(
    found: list[T], limit: int, position_of: Callable[[T], Position]
) -> tuple[list[T], str | None]:
    """A page and its token, from up to one item more than fits."""
    if len(found) <= limit:
        return found, None
    token = urlsafe_b64encode(msgspec.json.encode(position_of(found[limit - 1])))
    return found[:limit], token.decode().rstrip("=")


def position(token: str | None) -> Position | None:
    if token is None:
        return None
    try:
        number, text = msgspec.json.decode(urlsafe_b64decode(f"{token}=="), type=tuple[int, str])
        if 0 <= number <= LATEST and len(text) <= 255 and text.isprintable():
            return number, text
    except (ValueError, msgspec.DecodeError):
        pass
    raise ConfigError(f"after={shown(token)} is not the `next` of a page; leave it out to begin")
