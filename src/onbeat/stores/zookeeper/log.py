"""A namespace's znodes: a log of changes, its head, and a snapshot that stands for its start.

A write adds one entry, in a multi-operation that is guarded by the head's version. Writers that
collide wait in a queue. Their order decides nothing, so one that overstays is removed.

A process that waits long for the GIL takes no turn, because its own sidecar would have to wait
behind it. Entries have ids, so a commit whose reply was lost is repeated safely, and a replaced log
is noticed.

These znodes, under `/onbeat/NAMESPACE`, are a stored format:

    head, tip-ID  The format, and the number and id of the last entry
    log/NUMBER    What one write changed: a line of JSON, then JSON lines compressed with zlib
    snapshot      Every record as of one entry, in the same form, a hundred to a line
    parts/        The rest of any entry or snapshot over 512 KiB
    turns/        Writers that are waiting
    clock         Nothing; it is written to read the time
    runs, jobs,
    revision      Nothing; they are written to wake nodes
"""

import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from secrets import token_hex
from threading import Event
from typing import Any, NamedTuple, get_args

import msgspec
from kazoo.exceptions import (
    BadVersionError,
    NodeExistsError,
    NoNodeError,
    RolledBackError,
    RuntimeInconsistency,
)
from msgspec import Struct
from msgspec.structs import replace

from onbeat._core.errors import StoreError
from onbeat._core.operations import Channel
from onbeat.stores import protocols
from onbeat.stores.urls import StoreUrl
from onbeat.stores.zookeeper.connection import ZookeeperCall

# Each has a znode, which a write touches to wake the listeners.
CHANNELS: tuple[Channel, ...] = get_args(Channel)
# Half of what a request or a reply may hold under the default `jute.maxbuffer`.
_PART_BYTES = 512 * 1024
_REQUESTS_AT_ONCE = 200
_SHORTEST_TURN_SECONDS = 0.25
# A turn lasts this many times as long as the work took when it was last tried.
_TURN_MARGIN = 3

_encode = msgspec.json.encode


class _Format(Struct, frozen=True):
    """The part of the head that every release can read."""

    format: int
    oldest_reader: int


class Head(_Format, frozen=True):
    """What the znode `head` holds: where the log ends."""

    # Of the last entry.
    number: int
    id: str
    # The entries, and their bytes, since a client last set out to write a snapshot.
    entries: int = 0
    size: int = 0


class Label(Struct, frozen=True):
    """The first line of an entry or a snapshot. The first part of its compressed text follows."""

    number: int
    id: str
    # The id of the entry before, by which a client notices a log that was replaced or restored.
    parent: str = ""
    # The names of the other parts.
    parts: tuple[str, ...] = ()


class Segment(NamedTuple):
    """An entry or a snapshot, put together from its parts and decompressed."""

    label: Label
    text: bytes


class LogView(NamedTuple):
    """The end of the log, as one look found it."""

    head: Head
    # That of the head's znode.
    version: int
    # The writers that are waiting, in order.
    turns: list[str]
    # The server's time and transaction id, if they were asked for.
    now: int
    zxid: int


class Log:
    """Reads and writes one namespace's log. To it, entries and snapshots are only text."""

    def __init__(self, url: StoreUrl, chroot: str, namespace: str) -> None:
        self.url = url
        # ZooKeeper refuses the names . and ..
        name = namespace if namespace.strip(".") else namespace.replace(".", "%2E")
        self.root = f"{chroot}/onbeat/{name}"

    def look(self, call: ZookeeperCall, *, timed: bool) -> LogView | None:
        """Return the log's end, or None if there is no log. `timed` also reads the clock."""

        def attempt() -> LogView:
            # A write is the only way to read the clock. Like a sync, it updates a lagging server.
            kazoo, clock = call.kazoo, f"{self.root}/clock"
            first = kazoo.set_async(clock, b"") if timed else kazoo.sync_async(clock)
            head = kazoo.get_async(f"{self.root}/head")
            turns = kazoo.get_children_async(f"{self.root}/turns")
            data, stat = call.result(head)
            stored = msgspec.json.decode(data or b"", type=_Format)
            protocols.refuse_if_too_new(self.url, stored.format, stored.oldest_reader)
            tick = call.result(first)
            now, zxid = (tick.mtime, tick.mzxid) if timed else (0, 0)
            end = msgspec.json.decode(data, type=Head)
            return LogView(end, stat.version, sorted(call.result(turns)), now, zxid)

        with suppress(NoNodeError):
            return call.repeatable(attempt)
        return None

    def stored_format(self, call: ZookeeperCall) -> int:
        """Return the log's format, or 0 if there is no log."""
        try:
            view = self.look(call, timed=False)
        except msgspec.DecodeError:
            raise self.damaged() from None
        return view.head.format if view else 0

    def create(self, call: ZookeeperCall, first_text: Callable[[int], bytes]) -> None:
        """Create all of the znodes, or none if any exists. `first_text` takes the server's time."""

        def attempt() -> None:
            call.result(call.kazoo.ensure_path_async(self.root))
            now = call.result(call.kazoo.set_async(self.root, b"")).mtime
            head = Head(protocols.FORMAT, protocols.OLDEST_READER, 0, token_hex(8))
            _, snapshot = self._pack(call, Label(0, head.id), [first_text(now)])
            multi = call.kazoo.transaction()
            multi.create(f"{self.root}/head", _encode(head))
            multi.create(f"{self.root}/snapshot", snapshot)
            for name in ("clock", "log", "parts", "turns", f"tip-{head.id}", *CHANNELS):
                multi.create(f"{self.root}/{name}")
            _commit(call, multi)

        call.repeatable(attempt)

    def snapshot(self, call: ZookeeperCall) -> Segment | None:
        return next(self._segments(call, ["snapshot"]), None)

    def entries(self, call: ZookeeperCall, first: int, last: int) -> Iterator[Segment]:
        """Yield the entries from `first` to `last`, stopping at one that has been deleted."""
        return self._segments(call, [f"log/{number}" for number in range(first, last + 1)])

    def append(
        self,
        call: ZookeeperCall,
        view: LogView,
        head: Head,
        text: bytes,
        channels: Iterable[Channel],
    ) -> bool:
        """Add the entry that `head` names, unless the log has moved on since `view`."""
        label, data = self._pack(call, Label(head.number, head.id, view.head.id), [text])
        entry, tries = f"log/{head.number}", 0

        def attempt() -> bool:
            nonlocal tries
            tries += 1
            multi = call.kazoo.transaction()
            multi.set_data(f"{self.root}/head", _encode(head), view.version)
            # A version alone could match again, in a namespace that was deleted and created anew.
            multi.delete(f"{self.root}/tip-{view.head.id}")
            multi.create(f"{self.root}/tip-{head.id}")
            multi.create(f"{self.root}/{entry}", data)
            for channel in channels:
                multi.set_data(f"{self.root}/{channel}", b"")
            return _commit(call, multi)

        if call.repeatable(attempt):
            return True
        if tries > 1:
            # The writer that was first may be this one, in a try whose reply was lost.
            winner = next(self._read(call, [entry]), None)
            if not winner:
                raise self.url.failure("the connection was lost during a write")
            if _label(winner).id == head.id:
                return True
        self._delete(call, [f"parts/{name}" for name in label.parts])
        return False

    def publish(self, call: ZookeeperCall, head: Head, lines: Iterable[bytes]) -> None:
        """Replace the snapshot. What came since the old one stays, for clients that lag."""
        path = f"{self.root}/snapshot"
        old_data, stat = call.repeatable(lambda: call.result(call.kazoo.get_async(path)))
        old = _label(old_data)
        if old.number >= head.number:
            return
        _, data = self._pack(call, Label(head.number, head.id), lines)
        call.extend()
        multi = call.kazoo.transaction()
        multi.check(f"{self.root}/log/{head.number}", 0)
        multi.set_data(path, data, stat.version)
        if not _commit(call, multi):
            return
        for folder in ("log", "parts"):
            names = call.result(call.kazoo.get_children_async(f"{self.root}/{folder}"))
            stale = [name for name in names if int(name.partition("-")[0]) < old.number]
            self._delete(call, [f"{folder}/{name}" for name in stale])

    def damaged(self) -> StoreError:
        """Return the error for a log that cannot be read."""
        return self.url.failure(
            f"nodes under {self.root} are missing or unreadable",
            "restore them, or delete that whole path to start afresh",
        )

    def _pack(
        self, call: ZookeeperCall, label: Label, pieces: Iterable[bytes]
    ) -> tuple[Label, bytes]:
        """Compress a text, and return its label and the data for its own znode.

        What does not fit there is written as parts, which mean nothing until a label names them.
        """
        packer, prefix = zlib.compressobj(1), f"{label.number}-{token_hex(8)}"
        packed = b"".join([*map(packer.compress, pieces), packer.flush()])
        starts = range(_PART_BYTES, len(packed), _PART_BYTES)
        label = replace(label, parts=tuple(f"{prefix}-{n}" for n in range(len(starts))))
        for name, start in zip(label.parts, starts, strict=True):
            part = packed[start : start + _PART_BYTES]
            call.extend()
            call.repeatable(partial(_create, call, f"{self.root}/parts/{name}", part))
        return label, _encode(label) + b"\n" + packed[:_PART_BYTES]

    def _segments(self, call: ZookeeperCall, names: Sequence[str]) -> Iterator[Segment]:
        for data in self._read(call, names):
            label = _label(data)
            parts = list(self._read(call, [f"parts/{name}" for name in label.parts], at_once=4))
            if len(parts) < len(label.parts):
                return
            yield Segment(label, zlib.decompress(b"".join([data.partition(b"\n")[2], *parts])))

    def _read(
        self, call: ZookeeperCall, names: Sequence[str], at_once: int = _REQUESTS_AT_ONCE
    ) -> Iterator[bytes]:
        """Yield the data of these znodes, up to the first that is missing."""

        def attempt(batch: Sequence[str]) -> list[bytes]:
            requests, found = [call.kazoo.get_async(f"{self.root}/{name}") for name in batch], []
            with suppress(NoNodeError):
                for request in requests:
                    found.append(call.result(request)[0] or b"")
            return found

        for start in range(0, len(names), at_once):
            call.extend()
            batch = names[start : start + at_once]
            found = call.repeatable(partial(attempt, batch))
            yield from found
            if len(found) < len(batch):
                return

    def _delete(self, call: ZookeeperCall, names: Sequence[str]) -> None:
        """Delete znodes. A batch that meets another client's deletions waits for a later pass."""
        for start in range(0, len(names), _REQUESTS_AT_ONCE):
            call.extend()
            multi = call.kazoo.transaction()
            for name in names[start : start + _REQUESTS_AT_ONCE]:
                multi.delete(f"{self.root}/{name}")
            _commit(call, multi)


class WriterQueue:
    """The queue in which writers wait once they have collided, so that a slow one cannot starve.

    It decides nothing: the log's head does. So a writer that overstays its turn is simply removed.
    """

    def __init__(self, root: str, longest: float) -> None:
        self._folder = f"{root}/turns"
        self._longest = longest
        # The name of this client's turn: its place in the order, its milliseconds, a random part.
        self._mine: str | None = None

    def may_write(self, view: LogView) -> bool:
        return not view.turns or view.turns[0] == self._mine

    def wait(self, call: ZookeeperCall, view: LogView, work_seconds: float) -> None:
        """Join the queue, and return at its front or once removed from it."""
        if self._mine not in view.turns:
            # One that was removed for being slow asks for longer.
            least = 2 * _seconds(self._mine) if self._mine else _SHORTEST_TURN_SECONDS
            seconds = min(max(work_seconds * _TURN_MARGIN, least), self._longest)
            self._mine = f"{view.zxid:016x}-{round(seconds * 1000)}-{token_hex(4)}"
            call.repeatable(lambda: self._join(call))
        call.extend()
        call.repeatable(lambda: self._reach_front(call))

    def leave(self, call: ZookeeperCall) -> None:
        if self._mine:
            # Nobody waits for the answer: if this is lost, the next in line removes the turn.
            call.kazoo.delete_async(f"{self._folder}/{self._mine}")
            self._mine = None

    def _join(self, call: ZookeeperCall) -> None:
        with suppress(NodeExistsError):
            call.result(call.kazoo.create_async(f"{self._folder}/{self._mine}", ephemeral=True))

    def _reach_front(self, call: ZookeeperCall) -> None:
        """Wait behind the other writers, removing each that overstays its turn."""
        front, ends_at, moved = "", 0.0, Event()

        def on_change(_: object) -> None:
            moved.set()

        while True:
            turns = sorted(call.result(call.kazoo.get_children_async(self._folder)))
            if self._mine not in turns[1:]:
                return
            if turns[0] != front:
                front = turns[0]
                ends_at = time.monotonic() + _seconds(front)
            moved.clear()
            call.extend()
            with suppress(NoNodeError):
                if time.monotonic() >= ends_at:
                    call.result(call.kazoo.delete_async(f"{self._folder}/{front}"))
                    continue
                ahead = turns[turns.index(self._mine) - 1]
                call.result(call.kazoo.get_async(f"{self._folder}/{ahead}", on_change))
                moved.wait(ends_at - time.monotonic())
                call.extend()


def _seconds(turn: str) -> float:
    return int(turn.split("-")[1]) / 1000


def _label(data: bytes) -> Label:
    return msgspec.json.decode(data.partition(b"\n")[0], type=Label)


def _create(call: ZookeeperCall, path: str, data: bytes) -> None:
    with suppress(NodeExistsError):
        call.result(call.kazoo.create_async(path, data))


def _commit(call: ZookeeperCall, multi: Any) -> bool:
    """Commit a multi-operation. Return False if another client was first."""
    for result in call.result(multi.commit_async()):
        if isinstance(result, BadVersionError | NodeExistsError | NoNodeError):
            return False
        if isinstance(result, Exception) and not isinstance(
            result, RolledBackError | RuntimeInconsistency
        ):
            raise result
    return True
