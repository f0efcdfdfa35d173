"""Copies a namespace from one store to another, and makes sure that it stood still meanwhile."""

from collections.abc import Iterable, Iterator

from onbeat._core.errors import StoreError
from onbeat._transfer.loading import load, place_of, refuse_if_nodes
from onbeat._transfer.reading import read_header, read_items
from onbeat._transfer.stream import (
    PAGE_RECORDS,
    Item,
    LastToken,
    OnProgress,
    RecordCounts,
    fingerprint,
)
from onbeat.stores import NamespaceHandle


def copy(source: NamespaceHandle, target: NamespaceHandle, on_progress: OnProgress) -> RecordCounts:
    """Load the target with the source's items, and then read the source a second time."""
    store, first, second = source.use_without_creating(), _Digest(), _Digest()
    refuse_if_nodes(store, place_of(source))
    header = read_header(store, source.namespace, source.url)

    def refuse_if_changed() -> None:
        for count, _ in enumerate(second.of(read_items(store)), 1):
            if not count % PAGE_RECORDS:
                on_progress("checking the source", count)
        refuse_if_nodes(store, place_of(source))
        if first.total != second.total:
            raise StoreError(
                f"a node, a producer or an operator wrote to {place_of(source)} during the copy; "
                "stop them all, and run the command again"
            )

    items = first.of(read_items(store))
    return load(target, header, items, on_progress, refuse_if_changed)


class _Digest:
    """The sum of a stream's fingerprints, which does not depend on their order."""

    def __init__(self) -> None:
        self.total = 0

    def of(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            # On PostgreSQL, other namespaces move it.
            if not isinstance(item, LastToken):
                self.total += int.from_bytes(fingerprint(item))
            yield item
