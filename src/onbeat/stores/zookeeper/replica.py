"""One client's copy of a namespace, on which operations are tried before they are committed.

`Replica` keeps the copy in step with the log. `ReplicaWorker` has the thread that uses it, which
commits all the calls that are waiting as one entry.
"""

import logging
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from secrets import token_hex
from threading import Condition, Thread
from typing import Any, TypeVar, cast

import msgspec
from msgspec.structs import replace

from onbeat._core import forks
from onbeat._core.errors import StoreError
from onbeat._core.operations import Channel
from onbeat.stores import protocols, upgrading
from onbeat.stores.memory.store import MemoryStore
from onbeat.stores.protocols import StoreOptions
from onbeat.stores.sidecar import gil_wait
from onbeat.stores.zookeeper.connection import ZookeeperCall, ZookeeperConnection
from onbeat.stores.zookeeper.log import Head, Label, Log, LogView, Segment, WriterQueue
from onbeat.stores.zookeeper.records import Changes, Records, SizeLimits, in_pieces

T = TypeVar("T")

log = logging.getLogger("onbeat")

ENTRIES_PER_SNAPSHOT = 1000
_FEWEST_BYTES_PER_SNAPSHOT = 4 * 1024 * 1024
# An older release drops fields that it does not know, so it leaves snapshots to a newer one:
# it lets the log grow this many times as long before it writes one itself.
_OLDER_RELEASE_FACTOR = 4
_TRIES_TO_LOAD = 5
_THREAD_NAME = "onbeat-zookeeper-store"
# Seconds that the serving thread waits for another call. A node polls more often than this.
_LINGER = 1.5

_encode = msgspec.json.encode
_decode_lines = msgspec.json.Decoder(Changes).decode_lines


class DraftStore(MemoryStore):
    """The memory store on a client's copy, at one instant."""

    def __init__(self, records: Records, now: int, format_version: int) -> None:
        super().__init__(records, StoreOptions(clock=lambda: now))
        self.records = records
        self._format_version = format_version

    def migrate(self) -> int:
        return self._format_version


@dataclass
class _Request:
    """A call that waits for the serving thread."""

    operation: Callable[[DraftStore], Any]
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

    # For each request that changed something: its changes as JSON, and those that undo them.
    lines: list[bytes] = field(default_factory=list)
    undo: list[Changes] = field(default_factory=list)
    channels: set[Channel] = field(default_factory=set)
    # To be given once the entry is committed.
    replies: list[Callable[[], None]] = field(default_factory=list)


class Replica:
    """A copy of a namespace's records, which follows the log. It is for one thread at a time."""

    def __init__(
        self,
        connection: ZookeeperConnection,
        shared_log: Log,
        limits: SizeLimits,
        options: StoreOptions,
    ) -> None:
        self._connection = connection
        self._log = shared_log
        self._limits = limits
        self._clock = options.clock
        self._namespace = options.namespace
        self._writers = WriterQueue(shared_log.root, options.deadline)
        self._records = Records()
        # The last entry in the copy.
        self._at: Label | None = None

    def attempt(
        self, requests: Sequence[_Request], in_background: Callable[[Callable[[], None]], None]
    ) -> None:
        """Answer the requests with one entry. If another writer is first, only wait for a turn."""
        with self._connection.call() as call:
            view = self._catch_up(call, timed=any(request.timed for request in requests))
            if view.head.format < protocols.FORMAT and not view.now:
                view = self._catch_up(call, timed=True)
            began, entry = time.monotonic(), _Entry()
            # The log's new head, once the entry is committed.
            head = None
            try:
                if view.head.format < protocols.FORMAT:
                    # The requests stay unanswered, and so get the next attempt.
                    self._draft_upgrade(entry, view)
                else:
                    self._draft(entry, view, requests)
                if entry.lines and self._writers.may_write(view):
                    head = self._append(call, view, entry)
            finally:
                if not head:
                    for undo in reversed(entry.undo):
                        self._records.apply(undo)
            if entry.lines and not head:
                if gil_wait():
                    # It could not use a turn in time, and would keep its own sidecar waiting.
                    self._writers.leave(call)
                else:
                    self._writers.wait(call, view, time.monotonic() - began)
                return
            self._writers.leave(call)
        # `_append` starts the count again when a snapshot is due.
        if head and not head.entries:
            in_background(partial(self._write_snapshot, head, self._records.everything()))
        for reply in entry.replies:
            reply()

    def _catch_up(self, call: ZookeeperCall, *, timed: bool) -> LogView:
        """Bring the copy up to the log's head. That may create the log, or load its snapshot."""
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

    def _follow(self, call: ZookeeperCall, head: Head) -> bool:
        """Apply the entries up to the head. Return False if they do not lead there from here."""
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

    def _draft(self, entry: _Entry, view: LogView, requests: Sequence[_Request]) -> None:
        """Run the requests on the copy, and collect their changes in `entry`."""
        records = self._records
        draft = DraftStore(records, self._clock() if self._clock else view.now, view.head.format)
        for request in requests:
            if request.answer.done():
                continue
            records.begin()
            finished = records.expendable.count
            try:
                reply = partial(request.reply, request.operation(draft))
                if records.expendable.count > finished:
                    self._limits.cut_history(records)
                done, undo = records.journal()
                line = _encode(done)
            except Exception as error:
                _, undo = records.journal()
                records.apply(undo)
                request.fail(error)
                continue
            if line != b"{}":
                entry.lines.append(line)
                entry.undo.append(undo)
                entry.channels |= records.channels
            # An answer that rests on uncommitted changes has to wait for them.
            if entry.lines:
                entry.replies.append(reply)
            else:
                reply()

    def _draft_upgrade(self, entry: _Entry, view: LogView) -> None:
        """Draft the entry whose head has the new format, which an old client reads at each call."""
        records, version, url = self._records, view.head.format, self._log.url
        now = self._clock() if self._clock else view.now
        records.begin()
        if version < protocols.OLDEST_READER:
            live = [node for node in records.nodes.values() if node.state == "alive"]
            leased = [(self._namespace, node.id) for node in live if node.seen + node.timeout > now]
            upgrading.refuse_if_old_nodes(url, version, leased)
            records.nodes.update({node.id: replace(node, state="dead") for node in live})
        done, undo = records.journal()
        entry.lines.append(_encode(done))
        entry.undo.append(undo)
        entry.replies.append(partial(upgrading.log_upgraded, url, version))

    def _append(self, call: ZookeeperCall, view: LogView, entry: _Entry) -> Head | None:
        """Commit the entry and return the new head, or None if another writer was first."""
        old, text = view.head, b"\n".join(entry.lines)
        head = replace(old, number=old.number + 1, id=token_hex(8))
        head = replace(head, entries=old.entries + 1, size=old.size + len(text))
        if old.format < protocols.FORMAT:
            head = replace(head, format=protocols.FORMAT, oldest_reader=protocols.OLDEST_READER)
        if self._needs_snapshot(head):
            head = replace(head, entries=0, size=0)
        call.extend()
        if not self._log.append(call, view, head, text, entry.channels):
            return None
        self._at = Label(head.number, head.id)
        return head

    def _needs_snapshot(self, head: Head) -> bool:
        held = self._records.backlog.size + self._records.expendable.size
        growth = max(
            head.entries / ENTRIES_PER_SNAPSHOT, head.size / max(held, _FEWEST_BYTES_PER_SNAPSHOT)
        )
        return growth >= (_OLDER_RELEASE_FACTOR if head.format > protocols.FORMAT else 1)

    def _write_snapshot(self, head: Head, everything: Changes) -> None:
        # Encoded whole, it would hold the GIL for long, and each thread that wrote one would leave
        # as much memory again in its allocator's arena.
        lines = (_encode(piece) + b"\n" for piece in in_pieces(everything))
        try:
            with self._connection.call() as call:
                self._log.publish(call, head, lines)
        except StoreError as error:
            log.info("a snapshot was not written, and a later one will do instead: %s", error)


class ReplicaWorker:
    """The thread that serves a client's calls, all that wait at once, and one for its snapshots.

    So a heartbeat never queues behind a crowd of other threads, and a copy that takes longer to
    load than a call may last is still loaded. On a node both threads last: each new one would take
    another of the allocator's arenas, and leave memory there.
    """

    _requests: list[_Request]
    # Whether a thread is serving the requests, or waiting for more.
    _has_thread: bool
    _thread: Thread | None
    _snapshot: Future[None] | None
    _snapshotter: ThreadPoolExecutor | None

    def __init__(self, connection: ZookeeperConnection, new_replica: Callable[[], Replica]) -> None:
        self._connection = connection
        self._new_replica = new_replica
        self._replica = new_replica()
        self._is_busy = False
        self._after_fork()
        forks.reset_after_fork(self, even_if_missed=True)

    def ask(self, operation: Callable[[DraftStore], T], *, timed: bool, seconds: float) -> T:
        """Have an operation run and committed, and wait up to `seconds` for its result."""
        request = _Request(operation, timed)
        with self._changed:
            self._requests.append(request)
            self._changed.notify()
            had_thread = self._has_thread
            self._has_thread = self._lingers = True
        try:
            if not had_thread:
                self._start_serving()
            wait([request.answer], seconds)
        finally:
            is_overdue = request.answer.cancel()
        if is_overdue:
            raise self._connection.overdue()
        return cast(T, request.answer.result())

    def finish(self) -> None:
        """Wait for work in progress, which would otherwise open the connection again."""
        with self._changed:
            self._lingers = False
            self._changed.notify()
        if thread := self._thread:
            thread.join(self._connection.deadline)
        with self._changed:
            snapshotter, self._snapshotter = self._snapshotter, None
        if snapshotter:
            snapshotter.shutdown(wait=False)
        wait([self._snapshot] if self._snapshot else [], self._connection.deadline)

    def _start_serving(self) -> None:
        thread = Thread(target=self._serve, args=[_LINGER], name=_THREAD_NAME, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # The interpreter is exiting, or has no thread to spare.
            self._serve(0)
        else:
            self._thread = thread

    def _serve(self, linger: float) -> None:
        while requests := self._waiting(linger):
            try:
                self._replica.attempt(requests, self._in_background)
            except Exception as error:
                for request in requests:
                    request.fail(error)

    def _waiting(self, linger: float) -> list[_Request]:
        """Return the unanswered requests, waiting up to `linger` seconds for one."""

        def unanswered() -> list[_Request]:
            self._requests = [each for each in self._requests if not each.answer.done()]
            return self._requests

        with self._changed:
            self._is_busy = False
            self._changed.wait_for(lambda: unanswered() or not self._lingers, linger)
            self._is_busy = self._has_thread = bool(self._requests)
            return list(self._requests)

    def _in_background(self, work: Callable[[], None]) -> None:
        """Write a snapshot on another thread.

        An exit waits for it, or a short-lived producer would never complete a snapshot.
        """
        if self._snapshot:
            # If it has not begun, this one will do instead.
            self._snapshot.cancel()
        # Once the main thread has ended, an executor refuses work, and later so does a thread.
        with suppress(RuntimeError), self._changed:
            self._snapshotter = self._snapshotter or ThreadPoolExecutor(1, _THREAD_NAME)
            self._snapshot = self._snapshotter.submit(work)
            return self._snapshot.add_done_callback(_report)
        with suppress(RuntimeError):
            return Thread(target=work, name=_THREAD_NAME, daemon=False).start()
        return work()

    def _after_fork(self) -> None:
        if self._is_busy:
            # The copy may be halfway through a change.
            self._replica = self._new_replica()
        self._changed = Condition()
        self._requests = []
        self._is_busy = self._has_thread = self._lingers = False
        self._thread = self._snapshotter = self._snapshot = None


def _report(done: Future[None]) -> None:
    """Raise a snapshot's error again, since what a future's callback raises is logged."""
    if not done.cancelled():
        done.result()
