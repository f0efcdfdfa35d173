"""The values and replies that several operations share."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Annotated, TypeAlias, TypeVar

from msgspec import Meta, Struct

from onbeat.admin.insights import Page
from onbeat.admin.paging import LARGEST_PAGE, cut, position
from onbeat.model.operations import Position

T = TypeVar("T")

PAGE = 100

Limit: TypeAlias = Annotated[int, Meta(ge=1, le=LARGEST_PAGE, description="The most items.")]
After: TypeAlias = Annotated[str, Meta(description="The `next` of the page before.")]
Instant: TypeAlias = Annotated[datetime, Meta(tz=True)]


class Changed(Struct, frozen=True):
    """False if it was so already, or could no longer be done."""

    changed: bool


class Counted(Struct, frozen=True):
    """How many runs or windows it applied to."""

    changed: bool
    count: int


class Created(Struct, frozen=True):
    """The id of the run."""

    id: str


def counted(count: int) -> Counted:
    return Counted(count > 0, count)


def paged(
    records: Iterable[T], position_of: Callable[[T], Position], after: str, limit: int
) -> Page[T]:
    """One page of a listing that `Admin` returns whole."""
    ordered, beyond = sorted(records, key=position_of), position(after or None)
    rest = [each for each in ordered if not beyond or position_of(each) > beyond]
    items, following = cut(rest, limit, position_of)
    return Page(items=items, next=following, total=len(ordered))
