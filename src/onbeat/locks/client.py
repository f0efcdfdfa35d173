"""`Locks`, which takes, lists and frees the locks in one store."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal, Self, TypeVar
from zoneinfo import ZoneInfo

from onbeat._core.errors import ConfigError, LockHeld, Outdated, StoreError, short_repr
from onbeat._core.secrets import logged_name
from onbeat._core.threads import Offloader
from onbeat._core.time import Clock, Duration, to_millis
from onbeat._core.validation import checked_choice, checked_count, checked_name, checked_switch
from onbeat._shared.emitter import Emitter
from onbeat.events import Event, LockSkipped
from onbeat.locks.lease import Expiry, Lease, LockConfig, lease_watcher, log, release_all
from onbeat.locks.lock import Lock, assert_locked
from onbeat.locks.names import checked_lock_name, checked_prefix, fixed_name
from onbeat.stores import StoreHandle, StoreTarget, open_locks
from onbeat.stores.lock_protocol import LockOptions, LockProvider, LockRecord
from onbeat.triggers.inputs import read_zone

E = TypeVar("E", bound=Event)

_SHEDLOCK_DEFAULTS = LockOptions()
# Seconds between warnings about the records of locks.
_WARNING_INTERVAL = 600


class Locks:
    """The named locks in one store, which Java's ShedLock can share. No scheduler is needed.

    A lock says "run this on one instance at a time". Building this object does no I/O. The defaults
    for the table, keys and paths are ShedLock's own, and never follow a scheduler's namespace. In
    `with`, it is closed at the end.

    On SQL, the name column must be unique, and columns of whole seconds work, with deadlines
    rounded up. A JVM whose zone is ahead of onbeat's can take onbeat's live locks, so a holder
    whose `locked_at` is over five minutes ahead is reported. On SQLite, taking a lock waits for
    your own open write transaction. On Redis, a key without a TTL is held for ever, and is
    reported.

    On ZooKeeper no holder is stored, and a name cannot have a slash or an emoji. Each write also
    creates and removes a child of the lock's node, so the account needs those rights. A node whose
    data is not a deadline is held, and is reported.

    A provider for another store implements `onbeat.stores.lock_protocol.LockProvider`, and
    registers in the entry-point group "onbeat.locks". Its tests subclass
    `onbeat.testing.lock_contract.LockContract`, with a `url` fixture.

    >>> from onbeat import Locks
    >>> with Locks("memory://") as locks, locks.lock("migrate", at_most="1m"):
    ...     [record.name for record in locks.records()]
    ['migrate']

    Args:
        store: A URL or an SQLAlchemy `Engine`. The default is `$ONBEAT_STORE`.
        default_at_most: The `at_most` of a lock that gives none.
        default_at_least: The `at_least` of a lock that gives none.
        table: On SQL, the table, as "table" or "schema.table". It is created if it is missing.
        columns: On SQL, the names of the columns name, lock_until, locked_at and locked_by.
        clock: On SQL, whose time is written: "database" (the default) or "client".
        storage_timezone: On SQL, the zone of the stored times, by default UTC. All clients must use
            the same one. Beside ShedLock, give this or `clock`: with neither, another client's row
            is taken over only once its deadline has passed in every zone.
        connection_timezone: On MySQL, the zone of the connection. The default is the server's.
        key_prefix: On Redis, the first part of the key `key_prefix:environment:name`.
        environment: On Redis, the second part of that key.
        base_path: On ZooKeeper, the parent of the locks' nodes.

    Raises:
        ConfigError: An argument is wrong. Options for another kind of store are accepted.
    """

    def __init__(
        self,
        store: "StoreTarget | None" = None,
        *,
        default_at_most: Duration = "10m",
        default_at_least: Duration = 0,
        table: str = _SHEDLOCK_DEFAULTS.table,
        columns: Sequence[str] = _SHEDLOCK_DEFAULTS.columns,
        clock: Literal["database", "client"] | None = _SHEDLOCK_DEFAULTS.clock,
        storage_timezone: str | ZoneInfo | None = _SHEDLOCK_DEFAULTS.storage_timezone,
        connection_timezone: str | None = None,
        key_prefix: str = _SHEDLOCK_DEFAULTS.key_prefix,
        environment: str = _SHEDLOCK_DEFAULTS.environment,
        base_path: str = _SHEDLOCK_DEFAULTS.base_path,
    ) -> None:
        self._defaults = LockConfig(
            to_millis(default_at_most, "default_at_most", at_least=1),
            to_millis(default_at_least, "default_at_least"),
        )
        self._options = LockOptions(
            table=checked_name(table, "table"),
            columns=_checked_columns(columns),
            clock=None if clock is None else checked_choice(clock, "clock", ("database", "client")),
            storage_timezone=None if storage_timezone is None else read_zone(storage_timezone).key,
            connection_timezone=connection_timezone
            and checked_name(connection_timezone, "connection_timezone"),
            key_prefix=checked_name(key_prefix, "key_prefix"),
            environment=checked_name(environment, "environment"),
            base_path=checked_name(base_path, "base_path"),
        )
        self._events = Emitter()
        self._offloader = Offloader()
        self._clock = Clock()
        self._expiry: Expiry = lease_watcher
        self._next_warning_at = 0.0
        # A framework may have to redirect the locks, as when its tests begin.
        self._before_use: Callable[[], None] = lambda: None
        self._redirect(store)

    def __repr__(self) -> str:
        return f"<Locks on {self._store_handle}>"

    def lock(
        self,
        name: str,
        *,
        at_most: Duration | None = None,
        at_least: Duration | None = None,
        keep_alive: bool | None = None,
        wait: Duration = 0,
    ) -> Lock:
        """Describe a lock, to use as a decorator, in `with` or `async with`, or by `try_acquire`.

        Args:
            name: Up to 255 characters, or 64 in ShedLock's standard table. For a decorator it may
                be a template over the function's arguments, such as "order-{order_id}". In every
                form, `{{` and `}}` stand for plain braces.
            at_most: The lock frees itself this long after it was taken or last renewed, so this is
                how long it outlasts a dead holder. The default is `default_at_most`.
            at_least: The lock stays held this long after it was taken, even if it is released
                sooner. The default is `default_at_least`.
            keep_alive: By default the lease is renewed while a locked function or a `with` block
                runs. True also renews a lease from `try_acquire` until it is released. False
                renews none, so work that outlasts `at_most` can be joined by a second holder.
            wait: How long to keep trying while the lock is held. Waiters are not served in order.

        Raises:
            ConfigError: An argument is wrong, or `at_least` is above `at_most`.
        """
        defaults, fixed = self._defaults, fixed_name(checked_lock_name(name))
        config = LockConfig(
            defaults.at_most if at_most is None else to_millis(at_most, "at_most", at_least=1),
            defaults.at_least if at_least is None else to_millis(at_least, "at_least"),
            None if keep_alive is None else checked_switch(keep_alive, "keep_alive"),
            to_millis(wait, "wait"),
            name if fixed is None else None,
        )
        if fixed is not None:
            self._check_name(fixed)
        return Lock(self, name, fixed, config)

    def assert_locked(self, name: str | None = None) -> None:
        """The same as `onbeat.assert_locked`, which knows the locks of every `Locks`."""
        assert_locked(name)

    def on(self, kind: type[E]) -> Callable[[Callable[[E], object]], Callable[[E], object]]:
        """Register the decorated function as a listener for a class from `onbeat.events`.

        A listener is a plain function that takes the event. It is called in the thread where the
        event happens. If it raises, that is logged and changes nothing.

        `LockLost` comes on time for a locked function or a `with` block, even one that hangs. For a
        lease from `try_acquire` it comes when the lease is next used. For a lock that was forced
        open it comes at the next renewal, extension or release.

        Raises:
            ConfigError: `kind` is not an event class, or the listener is not a plain function.
        """
        return self._events.on(kind)

    def records(
        self, *, prefix: str = "", held_only: bool = True, limit: int = 1000
    ) -> list[LockRecord]:
        """List the store's locks in order of name, whoever took them.

        Args:
            prefix: Only names that start with this are listed.
            held_only: With False, the records of free locks are listed too.
            limit: The most records to return.

        Raises:
            StoreError: The store did not answer.
        """
        if prefix:
            checked_prefix(prefix)
        checked_count(limit, "limit", most=10_000_000)
        return self._provider.records(prefix, held_only=held_only, limit=limit)

    def force_open(self, name: str, *, lease: str | None = None) -> bool:
        """End the lease on `name`, and return whether it was held.

        The holder's code is not stopped.

        Args:
            name: The name as it is stored, never a template.
            lease: The `lease` of the lock's record. Without it, any holder's lease is ended.

        Raises:
            Outdated: The lock has changed hands since that record was read. It stays held.
            StoreError: The store did not answer.
        """
        self._check_name(name)
        if lease is None:
            opened = self._provider.force_open(name)
        else:
            opened = self._provider.force_open(name, checked_name(lease, "lease"))
            if not opened and (record := self._held_record(name)):
                holder = f" to {record.holder}" if record.holder else ""
                raise Outdated(
                    f"the lock has changed hands{holder}, so it was not forced open; "
                    "look at it again"
                )
        if opened:
            log.warning("forced lock %r open", logged_name(name))
        return opened

    def _force_holder_out(self, name: str, lease: str | None) -> LockRecord | None:
        """Do `force_open`, and return the record of the lease that it ended, if there was one."""
        self._check_name(name)
        while record := self._held_record(name):
            try:
                opened = self.force_open(name, lease=record.lease if lease is None else lease)
            except Outdated:
                if lease is not None:
                    raise
            else:
                return record if opened else None
        return None

    def _held_record(self, name: str) -> LockRecord | None:
        record = self._provider.record(name)
        return record if record and record.held else None

    def prune(self, prefix: str, *, expired_for: Duration = "7d") -> int:
        """Delete long-expired records that onbeat wrote last, and return how many.

        On ZooKeeper it deletes only the nodes that a release freed at once, and not those that were
        kept for `at_least`.

        Args:
            prefix: Only names that start with this are deleted. A Java client that knows a deleted
                row skips its task from then on, so choose a prefix that only onbeat uses.
            expired_for: How long ago a lease must have ended.

        Raises:
            StoreError: The store did not answer.
        """
        checked_name(prefix, "prefix")
        return self._provider.prune(prefix, to_millis(expired_for, "expired_for"))

    def close(self) -> None:
        """Release every lease taken through this object, and close the connections."""
        release_all(self._events)
        self._store_handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _provider(self) -> LockProvider:
        self._before_use()
        return self._store_handle.use()

    def _redirect(self, store: "StoreTarget | None") -> None:
        """Use this store from now on."""
        options = self._options
        self._store_handle: StoreHandle[LockProvider] = StoreHandle(
            store, lambda url: open_locks(url, options)
        )

    def _check_name(self, name: str) -> None:
        checked_lock_name(name)
        # Otherwise the provider refuses it at first use.
        if self._store_handle.is_resolved:
            self._store_handle.opened.check_name(name)

    def _try(self, name: str, config: LockConfig, holder: threading.Thread) -> Lease | None:
        """Ask the store for the lock once. None means that it is held."""
        self._check_name(name)
        provider, asked_at = self._provider, self._clock.monotonic()
        grant = provider.acquire(name, config.at_most)
        half_the_lease = config.at_most / 1000 / 2
        if grant and self._clock.monotonic() - asked_at > half_the_lease:
            # The call was so slow, as a first one can be, that little of the lease is certain.
            asked_at = self._clock.monotonic()
            if not provider.extend(grant, config.at_most):
                asked_at = self._clock.monotonic()
                grant = provider.acquire(name, config.at_most)
        if not grant:
            return None
        lease = Lease(
            provider,
            grant,
            config,
            asked_at,
            self._events,
            self._offloader,
            holder,
            self._clock,
            self._expiry,
        )
        lease._begin()
        return lease

    def _refusal(self, name: str, template: str | None) -> LockHeld:
        """Report that a lock was found held, and return the error that names its holder."""
        record = None
        # The refusal itself was the store's answer. This only adds to it.
        with suppress(StoreError):
            record = self._provider.record(name)
        held = record if record and record.held else None
        # The message also becomes a run's reason, which logs and alerts repeat.
        logged = logged_name(name, template)
        if held and held.problem and self._clock.monotonic() >= self._next_warning_at:
            self._next_warning_at = self._clock.monotonic() + _WARNING_INTERVAL
            log.warning("lock %r: %s", logged, held.problem)
        message = f"the lock {logged!r} is held"
        message += f" by {held.holder!r}" if held and held.holder else " elsewhere"
        if held and held.lock_until:
            message += f" until {held.lock_until.isoformat(timespec='milliseconds')}"
        log.debug("%s", message)
        holder = held.holder if held else None
        self._events.emit(LockSkipped(name=name, template=template, holder=holder))
        return LockHeld(message)


def _checked_columns(columns: object) -> tuple[str, str, str, str]:
    if isinstance(columns, str) or not isinstance(columns, Sequence) or len(columns) != 4:
        raise ConfigError(
            f"columns={short_repr(columns)} is not allowed; give four names, in the order "
            + ", ".join(_SHEDLOCK_DEFAULTS.columns)
        )
    name, lock_until, locked_at, locked_by = (checked_name(each, "columns") for each in columns)
    return name, lock_until, locked_at, locked_by
