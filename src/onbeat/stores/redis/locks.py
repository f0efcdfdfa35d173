"""Locks in ShedLock's Redis keys, always handled as its safe-update mode does."""

import re
import socket
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha1
from uuid import uuid4

from onbeat._core.time import from_epoch
from onbeat.stores.lock_protocol import Grant, LockOptions, LockRecord
from onbeat.stores.redis.scripts import run_standalone
from onbeat.stores.redis.server import Server

# ShedLock 5 and older leave out the UUID.
_VALUE = re.compile(r"ADDED:(?P<at>[^@]+Z)@(?P<host>.+?)(?::[0-9a-f-]{36})?")
_GLOB_CHARACTER = re.compile(rb"[\\*?\[\]]")
_BATCH = 1000
# What PTTL answers in place of a time.
_NO_KEY, _NO_TTL = -2, -1


class RedisLocks:
    """A `LockProvider` with a key for each held lock, which expires at the lock's deadline."""

    def __init__(self, server: Server, options: LockOptions) -> None:
        self._server = server
        self._prefix = f"{options.key_prefix}:{options.environment}:".encode()

    def check_name(self, name: str) -> None:
        """A key can hold any name."""

    def acquire(self, name: str, at_most: int) -> Grant | None:
        key = self._key(name)
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        value = f"ADDED:{now}@{socket.gethostname() or 'unknown'}:{uuid4()}"
        taken = self._server.write(key, "SET", key, value, "NX", "PX", at_most)
        return Grant(name, value) if taken else None

    def extend(self, grant: Grant, at_most: int) -> bool:
        return self._move_deadline(grant, at_most)

    def release(self, grant: Grant, keep_for: int) -> bool:
        return self._move_deadline(grant, keep_for)

    def record(self, name: str) -> LockRecord | None:
        return next(iter(self._read([self._key(name)])), None)

    def records(self, prefix: str, *, held_only: bool, limit: int) -> list[LockRecord]:
        # A free lock has no key, so `held_only` has nothing to leave out.
        keys = sorted(self._scan(prefix))
        found: list[LockRecord] = []
        for first in range(0, len(keys), _BATCH):
            if len(found) >= limit:
                break
            found += self._read(keys[first : first + _BATCH])
        return found[:limit]

    def force_open(self, name: str, lease: str | None = None) -> bool:
        key = self._key(name)
        if lease is None:
            return bool(self._server.write(key, "DEL", key))
        return bool(run_standalone(self._server, "lock_force", [key], lease))

    def prune(self, prefix: str, expired_for: int) -> int:
        """Redis removes an expired key itself."""
        return 0

    def close(self) -> None:
        self._server.close()

    def _key(self, name: str) -> bytes:
        return self._prefix + name.encode()

    def _move_deadline(self, grant: Grant, millis: int) -> bool:
        keys = [self._key(grant.name)]
        return bool(run_standalone(self._server, "lock_move", keys, str(grant.proof), millis))

    def _scan(self, prefix: str) -> set[bytes]:
        return self._server.scan(_GLOB_CHARACTER.sub(rb"\\\g<0>", self._key(prefix)) + b"*")

    def _read(self, keys: list[bytes]) -> list[LockRecord]:
        found = {}
        for group in self._server.by_slot(keys):
            now, locks = run_standalone(self._server, "lock_read", group)
            for key, (ttl, value) in zip(group, locks, strict=True):
                if ttl != _NO_KEY:
                    found[key] = _record(key.removeprefix(self._prefix), value, ttl, now)
        return [found[key] for key in keys if key in found]


def _record(name: bytes, value: bytes, ttl: int, now: int) -> LockRecord:
    holder = locked_at = lock_until = problem = None
    if parts := _VALUE.fullmatch(value.decode(errors="replace")):
        holder = parts["host"]
        with suppress(ValueError):
            locked_at = datetime.fromisoformat(parts["at"])
    if ttl == _NO_TTL:
        problem = "its key has no TTL, so it is held for ever; force it open"
    else:
        try:
            lock_until = from_epoch(now + ttl)
        except OverflowError:
            problem = "its key's TTL ends after the year 9999; force it open"
    return LockRecord(
        name=name.decode(errors="replace"),
        held=True,
        holder=holder,
        locked_at=locked_at,
        lock_until=lock_until,
        problem=problem,
        lease=sha1(value, usedforsecurity=False).hexdigest(),
    )
