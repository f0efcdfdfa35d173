"""Locks for `memory://`, and the reference for what the other providers must do."""

import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from threading import Lock
from uuid import uuid4
from weakref import WeakValueDictionary

from onbeat._core.time import from_epoch
from onbeat.stores.lock_protocol import Grant, LockOptions, LockProvider, LockRecord
from onbeat.stores.urls import StoreUrl


@dataclass(frozen=True)
class _Row:
    proof: str
    locked_at: float
    lock_until: float


@dataclass
class _Table:
    mutex: Lock = field(default_factory=Lock)
    rows: dict[str, _Row] = field(default_factory=dict)


_named: WeakValueDictionary[str, _Table] = WeakValueDictionary()


def open_locks(url: StoreUrl, options: LockOptions) -> LockProvider:
    """`memory://` is private to its owner; `memory://name` is shared within the process."""
    return MemoryLocks(_named.setdefault(str(url), _Table()) if url.addresses else None)


def _real_now() -> float:
    return time.time() * 1000


class MemoryLocks:
    """A `LockProvider` on a table in memory. `now` returns epoch milliseconds."""

    def __init__(self, table: _Table | None = None, now: Callable[[], float] = _real_now) -> None:
        self._table = table or _Table()
        self._rows = self._table.rows
        self._now = now

    def check_name(self, name: str) -> None:
        pass

    def acquire(self, name: str, at_most: int) -> Grant | None:
        with self._table.mutex:
            if self._held(name):
                return None
            row = self._rows[name] = _Row(uuid4().hex, self._now(), self._now() + at_most)
            return Grant(name, row.proof)

    def extend(self, grant: Grant, at_most: int) -> bool:
        with self._table.mutex:
            row = self._held(grant.name)
            if not row or row.proof != grant.proof:
                return False
            self._rows[grant.name] = replace(row, lock_until=self._now() + at_most)
            return True

    def release(self, grant: Grant, keep_for: int) -> bool:
        return self.extend(grant, keep_for)

    def record(self, name: str) -> LockRecord | None:
        with self._table.mutex:
            if not (row := self._rows.get(name)):
                return None
            is_held = bool(self._held(name))
            return LockRecord(
                name=name,
                held=is_held,
                lease=row.proof if is_held else None,
                holder=f"{socket.gethostname()}:{os.getpid()}",
                locked_at=from_epoch(int(row.locked_at)),
                lock_until=from_epoch(int(row.lock_until)),
            )

    def records(self, prefix: str, *, held_only: bool, limit: int) -> list[LockRecord]:
        records = (self.record(name) for name in sorted(self._rows) if name.startswith(prefix))
        return [each for each in records if each and (each.held or not held_only)][:limit]

    def force_open(self, name: str, lease: str | None = None) -> bool:
        with self._table.mutex:
            row = self._held(name)
            if not row or lease not in (None, row.proof):
                return False
            self._rows[name] = replace(row, lock_until=self._now())
            return True

    def prune(self, prefix: str, expired_for: int) -> int:
        with self._table.mutex:
            old = [
                name
                for name, row in self._rows.items()
                if name.startswith(prefix) and row.lock_until <= self._now() - expired_for
            ]
            for name in old:
                del self._rows[name]
            return len(old)

    def close(self) -> None:
        pass

    def _held(self, name: str) -> _Row | None:
        row = self._rows.get(name)
        return row if row and row.lock_until > self._now() else None
