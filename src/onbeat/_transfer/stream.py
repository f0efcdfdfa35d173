"""The items that stand for a namespace, and the means to page through, tell apart and count them.

A stream is a `Header`, and then any number of `Item`s. These Structs are a backup's format.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from hashlib import blake2b
from typing import TYPE_CHECKING, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from onbeat._core.limits import LimitEntry
from onbeat._core.operations import Record, RecordKind, ScanCursor
from onbeat._core.records import LIVE_STATES, Job, KvEntry, Node, Run
from onbeat.stores.protocols import Reader

if TYPE_CHECKING:
    import sqlite3

# The version of the file that this release writes, and the latest that it reads.
VERSION = 1
# The most that one call to a store carries.
PAGE_RECORDS, PAGE_BYTES = 1000, 2 * 1024 * 1024
FINGERPRINT_BYTES = 8

# Is told the name of a stage, and how many records that has got through.
OnProgress: TypeAlias = Callable[[str, int], None]

_to_json = msgspec.json.Encoder().encode


class Header(Struct, frozen=True):
    """What is known before the records are read."""

    onbeat_backup: int
    # The store's format, which is also that of the texts within the records.
    format: int
    namespace: str
    # When the reading began, by the store's clock.
    began: int
    # At least how many runs were pending, and how many had ended other than as dead letters.
    pending: int
    finished: int


class Declared(Struct, frozen=True):
    """A manifest: the encoded definitions of a set of jobs, by name."""

    id: str
    jobs: dict[str, str]


class Decided(Struct, frozen=True):
    """The namespace's encoded `Controls`."""

    text: str


class LastToken(Struct, frozen=True):
    """No token that the store had given out by the end of the reading is above this."""

    value: int


Item: TypeAlias = Record | Declared | Decided | Node | LastToken
RECORDS = (Run, Job, KvEntry, LimitEntry)
KINDS: tuple[RecordKind, ...] = ("jobs", "limits", "live", "history", "entries")


class RecordCounts(Struct, kw_only=True):
    """How many records of each kind a copy, a backup or a restore has moved.

    Attributes:
        jobs: Jobs and tasks.
        schedules: Run-time schedules.
        pending: Runs that wait.
        running: Runs that were in progress, which a restore makes lost unless they have `failover`.
        dead_letters: Runs of tasks that have failed for good or were lost.
        history: The other finished runs.
        entries: Key-value entries: state, steps, batches, stats and the audit log.
        limits: Unique keys, holds and logs of recent starts.
    """

    jobs: int = 0
    schedules: int = 0
    pending: int = 0
    running: int = 0
    dead_letters: int = 0
    history: int = 0
    entries: int = 0
    limits: int = 0


def counted_as(record: Record) -> str:
    """The field of `RecordCounts` that a record adds to."""
    if isinstance(record, Run):
        if record.state in LIVE_STATES:
            return record.state
        return "dead_letters" if record.dead_letter else "history"
    if isinstance(record, Job):
        return "schedules" if record.key else "jobs"
    return "entries" if isinstance(record, KvEntry) else "limits"


def identity(record: Record) -> bytes:
    """What a record keeps through all its changes, and shares with no other."""
    if isinstance(record, Run):
        return record.id.encode()
    group = record.name if isinstance(record, Job) else record.bucket
    return _to_json((type(record).__name__, group, record.key))


def fingerprint(item: Item) -> bytes:
    """A hash that any change to the item alters."""
    # By position, since whether a default is left out depends on the store that the item is from.
    return blake2b(_to_json(astuple(item)), digest_size=FINGERPRINT_BYTES).digest()


def scanned(store: Reader, *kinds: RecordKind) -> Iterator[Record]:
    """Yield the records of these kinds, a page at a time. Some may come twice."""
    for kind in kinds:
        cursor: ScanCursor | None = ()
        while cursor is not None:
            page = store.scan(kind, cursor, PAGE_RECORDS, PAGE_BYTES)
            yield from page.records
            cursor = page.cursor


def scratch(schema: str) -> "closing[sqlite3.Connection]":
    """A database in a temporary file, which has no name and goes with the process."""
    # Here, since importing onbeat loads no database's driver.
    import sqlite3

    database = sqlite3.connect("")
    database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -8000; {schema}")
    return closing(database)
