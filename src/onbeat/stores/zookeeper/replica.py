"""One client's copy of a namespace, on which operations are tried before they are committed."""

import logging
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from secrets import token_hex
from typing import Any

import msgspec
from msgspec.structs import replace

from onbeat.model.errors import StoreError
from onbeat.model.operations import Topic
from onbeat.stores import formats
from onbeat.stores.memory.store import MemoryStore
from onbeat.stores.protocols import StoreOptions
from onbeat.stores.zookeeper.connection import Call, Connection
from onbeat.stores.zookeeper.limits import Limits
from onbeat.stores.zookeeper.log import Head, Label, Log, Segment, View
from onbeat.stores.zookeeper.records import Changes, Records, in_pieces
from onbeat.stores.zookeeper.turns import Turns

log = logging.getLogger("onbeat")

ENTRIES_PER_SNAPSHOT = 1000
_FEWEST_BYTES_PER_SNAPSHOT = 4 * 1024 * 1024
# An older release drops fields that it does not know, so it leaves snapshots to a newer one.
_DEFERENCE = 4
_TRIES_TO_LOAD = 5

_encode = msgspec.json.encode
_decode_lines = msgspec.json.Decoder(Changes).decode_lines


class Draft(MemoryStore):
    """The memory store on a client's copy, at one instant."""

    def __init__(self, records: Records, now: int, format_version: int) -> None:
        super().__init__(records, StoreOptions(clock=lambda: now))
        self.records = records
        self._format_version = format_version

    def migrate(self) -> int:
        return self._format_version


@dataclass
class Request:
    operation: Callable[[Draft], Any]
    # False for a listing that needs no clock.
    timed: bool
    answer: Future[Any] = field(default_factory=Future)

    def reply(self, result: object) -> None:
        # Its caller may have given up.
        with suppress(InvalidStateError):
            self.answer.set_result(result)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.answer.set_exception(error)


@dataclass
class _Entry:
    """What a batch of requests did to the copy."""

    lines: list[bytes] = field(default_factory=list)
    undo: list[Changes] = field(default_factory=list)
    topics: set[Topic] = field(default_factory=set)
    replies: list[Callable[[], None]] = field(default_factory=list)


class Replica:
    """For one thread at a time."""

    def __init__(
        self, connection: Connection, shared: Log, limits: Limits, options: StoreOptions
    ) -> None:
        self._connection = connection
        self._log = shared
        self._limits = limits
        self._clock = options.clock
        self._turns = Turns(shared.root, options.deadline)
        self._records = Records()
        # The last entry in the copy.
        self._at: Label | None = None

    def attempt(
        self, requests: Sequence[Request], in_background: Callable[[Callable[[], None]], None]
    ) -> None:
        """Answer them with one entry. If another writer is first, wait for a turn instead."""
        with self._connection.call() as call:
            view = self._catch_up(call, timed=any(request.timed for request in requests))
            began, entry, head = time.monotonic(), _Entry(), None
            try:
                self._draft(entry, view, requests)
                if entry.lines and self._turns.may_write(view):
                    head = self._append(call, view, entry)
            finally:
                for undo in () if head else reversed(entry.undo):
                    self._records.apply(undo)
            if entry.lines and not head:
                self._turns.wait(call, view, time.monotonic() - began)
                return
            self._turns.leave(call)
        if head and not head.entries:
            in_background(partial(self._write_snapshot, head, self._records.everything()))
        for reply in entry.replies:
            reply()

    def _catch_up(self, call: Call, *, timed: bool) -> View:
        with suppress(msgspec.DecodeError, zlib.error):
            for _ in range(_TRIES_TO_LOAD):
                call.extend()
                if not (view := self._log.look(call, timed=timed)):
                    # So that tokens keep rising even if an earlier namespace was lost.
                    self._log.create(call, lambda now: _encode(Changes(token=now * 1000)))
                elif self._follow(call, view.head):
                    return view
                elif snapshot := self._log.snapshot(call):
                    self._records, self._at = Records(), None
                    self._apply(snapshot)
        raise self._log.damaged()

    def _follow(self, call: Call, head: Head) -> bool:
        """False if the entries do not lead from the copy to the head."""
        if not self._at:
            return False
        for entry in self._log.entries(call, self._at.number + 1, head.number):
            if entry.label.parent != self._at.id:
                return False
            self._apply(entry)
        return self._at.id == head.id

    def _apply(self, segment: Segment) -> None:
        for changes in _decode_lines(segment.text):
            self._records.apply(changes)
        self._at = segment.label

    def _draft(self, entry: _Entry, view: View, requests: Sequence[Request]) -> None:
        records = self._records
        draft = Draft(records, self._clock() if self._clock else view.now, view.head.format)
        for request in (each for each in requests if not each.answer.done()):
            records.begin()
            finished = records.expendable.count
            try:
                reply = partial(request.reply, request.operation(draft))
                if records.expendable.count > finished:
                    self._limits.cut_history(records)
                done, undo = records.journal()
                line = _encode(done)
            except Exception as error:
                records.apply(records.journal()[1])
                request.fail(error)
                continue
            if line != b"{}":
                entry.lines.append(line)
                entry.undo.append(undo)
                entry.topics |= records.topics
            # An answer that rests on uncommitted changes has to wait for them.
            if entry.lines:
                entry.replies.append(reply)
            else:
                reply()

    def _append(self, call: Call, view: View, entry: _Entry) -> Head | None:
        old, text = view.head, b"\n".join(entry.lines)
        head = replace(old, number=old.number + 1, id=token_hex(8))
        head = replace(head, entries=old.entries + 1, size=old.size + len(text))
        if self._needs_snapshot(head):
            head = replace(head, entries=0, size=0)
        call.extend()
        if not self._log.append(call, view, head, text, entry.topics):
            return None
        self._at = Label(head.number, head.id)
        return head

    def _needs_snapshot(self, head: Head) -> bool:
        held = self._records.backlog.size + self._records.expendable.size
        growth = max(
            head.entries / ENTRIES_PER_SNAPSHOT, head.size / max(held, _FEWEST_BYTES_PER_SNAPSHOT)
        )
        return growth >= (_DEFERENCE if head.format > formats.FORMAT else 1)

    def _write_snapshot(self, head: Head, everything: Changes) -> None:
        # Encoded whole, it would hold the GIL for long, and each thread that wrote one would leave
        # as much memory again in its allocator's arena.
        lines = (_encode(piece) + b"\n" for piece in in_pieces(everything))
        try:
            with self._connection.call() as call:
                self._log.publish(call, head, lines)
        except StoreError as error:
            log.info("a snapshot was not written, and a later one will do instead: %s", error)
