"""What the calls that store a stream in batches have in common."""

from collections.abc import AsyncIterable, Iterable, Iterator
from typing import TypeVar

from onbeat.model.errors import ConfigError, shown

T = TypeVar("T")


def checked_stream(items: Iterable[T]) -> Iterator[T]:
    try:
        return iter(items)
    except TypeError:
        remedy = "give a list or a generator"
        if isinstance(items, AsyncIterable):
            remedy = "collect an async stream into lists, and pass each in turn"
        raise ConfigError(f"{shown(items)} is not an iterable; {remedy}") from None


def total(batch_sizes: Iterable[int], done: str) -> int:
    """Count the batches as they are stored, so that an error can say where to resume."""
    count = 0
    try:
        for size in batch_sizes:
            count += size
    except Exception as error:
        if count:
            error.add_note(f"The first {count:,} {done} before this error.")
        raise
    return count
