"""Locks in ShedLock's znodes, which are persistent and hold only a deadline.

Each client reads that deadline by its own clock. A znode names no holder, so a holder knows its own
write by the znode's version, and changes the znode only if it is still exactly what was read.
"""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import islice
from typing import Any, NamedTuple, cast
from uuid import uuid4

from kazoo.exceptions import (
    BadVersionError,
    NodeExistsError,
    NoNodeError,
    NotEmptyError,
    RolledBackError,
)

from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.time import from_epoch
from onbeat.stores.lock_protocol import Grant, LockOptions, LockRecord
from onbeat.stores.zookeeper.connection import ZookeeperCall, ZookeeperConnection, children
from onbeat.stores.zookeeper.settings import check_path, check_relative_path

# What Java's Instant.parse reads. Python reads more, but Java would count that as held.
_INSTANT = re.compile(rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{1,9})?(Z|[+-]\d\d:\d\d)")
_MARK = re.compile(rb"(?!0{6})\d{6}Z")
_BATCH = 200
# Milliseconds by which the clock of a client that releases may be ahead of the server's.
_CLOCK_SKEW = 250


class _Znode(NamedTuple):
    """A znode as it was read or written."""

    path: str
    data: bytes
    # kazoo's ZnodeStat.
    stat: Any


@dataclass
class _Proof:
    """What a holder knows of its lock's znode, to tell whether the lock is still its own."""

    written: _Znode
    # Deadlines sent since then with no reply. One of them may have landed.
    unconfirmed: set[bytes] = field(default_factory=set)
    # The nanoseconds of each extension's deadline, which Java reads and leaves at zero. By them,
    # the holder and its sidecar know each other's writes.
    mark: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.mark = _new_mark(self.written)

    def matches(self, znode: _Znode) -> bool:
        """Whether the znode's last write was this holder's, or its sidecar's."""
        ours = self.written.stat
        if znode.stat.czxid == ours.czxid and _mark_in(znode) == self.mark:
            return True
        is_next_write = (znode.stat.czxid, znode.stat.version) == (ours.czxid, ours.version + 1)
        return znode.stat.mzxid == ours.mzxid or (is_next_write and znode.data in self.unconfirmed)


class ZookeeperLocks:
    """A `LockProvider` with a znode for each lock, under the base path."""

    def __init__(self, connection: ZookeeperConnection, options: LockOptions) -> None:
        base_path = options.base_path.removesuffix("/") or options.base_path
        check_path(base_path, "base_path")
        self._connection = connection
        self._base = connection.chroot + base_path

    def check_name(self, name: str) -> None:
        if "/" in name:
            raise ConfigError(
                f"the lock name {short_repr(name)} has a slash, which in ZooKeeper would leave "
                f"{short_repr(name.partition('/')[0])} locked for ever; "
                "use another separator, such as :"
            )
        check_relative_path(name, "the lock name")

    def acquire(self, name: str, at_most: int) -> Grant | None:
        self.check_name(name)
        path = self._path(name)
        with self._connection.call() as call:
            znode = _read(call, path)
            if znode is None:
                written = _create(call, path, _deadline_in(at_most))
            elif _is_held(znode):
                return None
            else:
                written = _replace(call, znode, _deadline_in(at_most))
        return Grant(name, _Proof(written)) if written else None

    def extend(self, grant: Grant, at_most: int) -> bool:
        return self._move_deadline(cast(_Proof, grant.proof), at_most, marked=True)

    def release(self, grant: Grant, keep_for: int) -> bool:
        return self._move_deadline(cast(_Proof, grant.proof), keep_for)

    def record(self, name: str) -> LockRecord | None:
        path = self._path(name)
        with self._connection.call() as call:
            znode = _read(call, path)
        return self._record(znode) if znode else None

    def records(self, prefix: str, *, held_only: bool, limit: int) -> list[LockRecord]:
        found = map(self._record, self._walk(self._base, prefix))
        wanted = (record for record in found if record.held or not held_only)
        return sorted(islice(wanted, limit), key=lambda record: record.name)

    def force_open(self, name: str, lease: str | None = None) -> bool:
        path = self._path(name)
        with self._connection.call() as call:
            while (znode := _read(call, path)) and _is_held(znode):
                if lease not in (None, _lease_of(znode)):
                    break
                if _replace(call, znode, _deadline_in(0)):
                    return True
        return False

    def prune(self, prefix: str, expired_for: int) -> int:
        """Delete the znodes whose last write freed them, at least `expired_for` ago.

        Java recreates a missing znode when it acquires, but throws when it releases. A znode names
        no owner, so one whose lease merely ran out stays: its holder may be Java, still working.
        So does one released before its `at_least`, which looks the same.
        """
        pruned = 0
        for znode in self._walk(self._base, prefix):
            if _was_freed_before(znode, _now() - expired_for) and not znode.stat.numChildren:
                with self._connection.call() as call:
                    pruned += _delete(call, znode)
        return pruned

    def close(self) -> None:
        self._connection.close()

    def _path(self, name: str) -> str:
        # Java's names may have slashes, and those locks can be shown and forced open.
        check_relative_path(name, "the lock name")
        return f"{self._base}/{name}"

    def _move_deadline(self, proof: _Proof, millis: int, *, marked: bool = False) -> bool:
        with self._connection.call() as call:
            written = None
            # The write that came in between may have been the sidecar's.
            while not written:
                znode = _read(call, proof.written.path)
                if not (znode and proof.matches(znode) and _is_held(znode)):
                    return False
                if znode.stat.mzxid != proof.written.stat.mzxid:
                    proof.written, proof.unconfirmed = znode, set()
                deadline = _deadline_in(millis)[:-1] + (proof.mark if marked else b"Z")
                proof.unconfirmed.add(deadline)
                written = _replace(call, znode, deadline)
                proof.unconfirmed = set()
        proof.written = written
        return True

    def _walk(self, parent: str, prefix: str) -> Iterator[_Znode]:
        """Yield the locks under `parent`. They may be many, so each request has its deadline."""
        start = f"{self._base}/{prefix}"
        with self._connection.call() as call:
            paths = [f"{parent}/{child}" for child in children(call, parent)]
        paths = [path for path in paths if path.startswith(start) or start.startswith(f"{path}/")]
        for first in range(0, len(paths), _BATCH):
            with self._connection.call() as call:
                batch = _read_many(call, paths[first : first + _BATCH])
            for znode in batch:
                if znode.path.startswith(start) and not znode.stat.ephemeralOwner:
                    yield znode
                if znode.stat.numChildren:
                    yield from self._walk(znode.path, prefix)

    def _record(self, znode: _Znode) -> LockRecord:
        deadline, problem = _deadline_of(znode), None
        if deadline is None:
            problem = (
                f"its node holds {short_repr(znode.data.decode(errors='replace'))} in place of a "
                "deadline, so it is held for ever; force it open"
            )
        is_held = _is_held(znode)
        return LockRecord(
            name=znode.path.removeprefix(f"{self._base}/"),
            held=is_held,
            lease=_lease_of(znode) if is_held else None,
            holder=None,
            locked_at=None,
            lock_until=deadline,
            problem=problem,
        )


def _new_mark(acquired: _Znode) -> bytes:
    return b"%06dZ" % (acquired.stat.version % 999_999 + 1)


def _mark_in(znode: _Znode) -> bytes | None:
    """The mark in a deadline that an extension wrote."""
    mark = znode.data.partition(b".")[2][3:]
    return mark if _MARK.fullmatch(mark) else None


def _lease_of(znode: _Znode) -> str:
    """Name an acquisition by its mark, which each of its extensions repeats."""
    mark = _mark_in(znode) or _new_mark(znode)
    return f"{znode.stat.czxid:x}-{int(mark[:-1])}"


def _now() -> int:
    return time.time_ns() // 1_000_000


def _deadline_in(millis: int) -> bytes:
    # The clock is cut down to milliseconds, which must not shorten a lease.
    deadline = from_epoch(_now() + millis + (1 if millis else 0))
    return deadline.isoformat(timespec="milliseconds").replace("+00:00", "Z").encode()


def _deadline_of(znode: _Znode) -> datetime | None:
    text = znode.data.upper()
    if not _INSTANT.fullmatch(text):
        return None
    try:
        return datetime.fromisoformat(text.decode()).astimezone(UTC)
    except (ValueError, OverflowError):
        return None


def _is_held(znode: _Znode) -> bool:
    deadline = _deadline_of(znode)
    return deadline is None or deadline > from_epoch(_now())


def _was_freed_before(znode: _Znode, cutoff: int) -> bool:
    # A release writes the present, and an acquisition the future. A first write acquires.
    deadline, written_at = _deadline_of(znode), znode.stat.mtime
    if deadline is None or znode.stat.version == 0:
        return False
    is_release = deadline <= from_epoch(written_at + _CLOCK_SKEW)
    return is_release and max(deadline, from_epoch(written_at)) <= from_epoch(cutoff)


def _read(call: ZookeeperCall, path: str) -> _Znode | None:
    return next(iter(_read_many(call, [path])), None)


def _read_many(call: ZookeeperCall, paths: Sequence[str]) -> list[_Znode]:
    """Read those of these znodes that exist."""

    def attempt() -> list[_Znode]:
        # A follower may lag behind the leader until it is told to catch up.
        caught_up = call.kazoo.sync_async("/")
        requests = [call.kazoo.get_async(path) for path in paths]
        call.result(caught_up)
        found = []
        for path, request in zip(paths, requests, strict=True):
            with suppress(NoNodeError):
                data, stat = call.result(request)
                found.append(_Znode(path, data or b"", stat))
        return found

    return call.repeatable(attempt)


def _create(call: ZookeeperCall, path: str, data: bytes) -> _Znode | None:
    """Create a znode, or return None if it exists."""
    try:
        _, stat = call.result(call.kazoo.create_async(path, data, makepath=True, include_data=True))
    except NodeExistsError:
        return None
    return _Znode(path, data, stat)


def _replace(call: ZookeeperCall, znode: _Znode, data: bytes) -> _Znode | None:
    """Write a znode, or return None if it has changed since it was read."""
    if transaction := _pinned_transaction(call, znode):
        transaction.set_data(znode.path, data, znode.stat.version)
        if results := _commit(call, transaction):
            return _Znode(znode.path, data, results[-1])
    return None


def _delete(call: ZookeeperCall, znode: _Znode) -> bool:
    """Delete a znode, or return False if it has changed or has children."""
    if transaction := _pinned_transaction(call, znode):
        transaction.delete(znode.path, znode.stat.version)
        return bool(_commit(call, transaction))
    return False


def _pinned_transaction(call: ZookeeperCall, znode: _Znode) -> Any:
    """Begin a transaction that fails if the znode is deleted, even if it is then recreated.

    A version is not enough, because a recreated znode counts from 0 again. So the znode gets an
    ephemeral child, the pin, which the transaction removes: nobody can delete the znode and leave
    the pin. Returns None if the znode has already changed.
    """
    pin = f"{znode.path}/onbeat-pin-{uuid4().hex}"
    pinned = call.kazoo.create_async(pin, ephemeral=True)
    current = call.kazoo.exists_async(znode.path)
    try:
        call.result(pinned)
    except NoNodeError:
        return None
    stat = call.result(current)
    if not stat or stat.mzxid != znode.stat.mzxid:
        _unpin(call, pin)
        return None
    transaction = call.kazoo.transaction()
    transaction.delete(pin)
    return transaction


def _commit(call: ZookeeperCall, transaction: Any) -> list[Any] | None:
    """Return the results, or None if another client was first."""
    results: list[Any] = call.result(transaction.commit_async())
    errors = [each for each in results if isinstance(each, Exception)]
    if not errors:
        return results
    _unpin(call, transaction.operations[0].path)
    cause = next(error for error in errors if not isinstance(error, RolledBackError))
    if isinstance(cause, BadVersionError | NoNodeError | NotEmptyError):
        return None
    raise cause


def _unpin(call: ZookeeperCall, pin: str) -> None:
    with suppress(NoNodeError):
        call.result(call.kazoo.delete_async(pin))
