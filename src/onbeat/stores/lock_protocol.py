"""What a lock provider must do: keep atomic promises about named leases, as ShedLock does.

Building a provider does no I/O. It may be called from several threads. Any call may raise
`StoreError`, within the deadline; an error is never reported as a refusal. Durations are
milliseconds. `onbeat.testing.lock_contract.LockContract` checks all of this.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, Protocol, runtime_checkable

from msgspec import Struct


@dataclass(frozen=True)
class LockOptions:
    """What a lock provider is opened with, beside its URL.

    Each provider reads only the options that concern it, so a test can swap in `memory://`.
    """

    # Seconds that one call may take.
    deadline: float = 5
    # On SQL: the table and its columns.
    table: str = "shedlock"
    columns: tuple[str, str, str, str] = ("name", "lock_until", "locked_at", "locked_by")
    # With neither of these two, times are the database's in UTC, but other clients' may be in any
    # zone.
    clock: Literal["database", "client"] | None = None
    storage_timezone: str | None = None
    # On MySQL. None leaves the connection in the server's zone.
    connection_timezone: str | None = None
    # On Redis, a lock's key is `key_prefix:environment:name`.
    key_prefix: str = "job-lock"
    environment: str = "default"
    # On ZooKeeper: the parent of the locks' znodes.
    base_path: str = "/shedlock"


class LockRecord(Struct, frozen=True, kw_only=True):
    """A lock as its store shows it, whether onbeat or a ShedLock client wrote it.

    Attributes:
        name: The lock's name.
        held: Whether it was held when it was read.
        holder: Who acquired it last, or None if the store does not keep that.
        locked_at: When it was acquired last, or None if the store does not keep that.
        lock_until: When its lease ends. None if it has no readable deadline, and so is held until
            it is forced open.
        problem: Something that is wrong with the record, and the remedy. Usually None.
        lease: Tells the present acquisition from any other, and stays the same through renewals.
            Give it to `force_open`. None if the lock is free.
    """

    name: str
    held: bool
    holder: str | None
    locked_at: datetime | None
    lock_until: datetime | None
    problem: str | None = None
    lease: str | None = None


@dataclass
class Grant:
    """One acquisition of a lock, which the holder gives back to extend or release it.

    `proof` is whatever the provider needs to recognise it. No other acquisition ever matches it.
    """

    name: str
    proof: object


class LockProvider(Protocol):
    """Every operation that a lock provider must have."""

    def check_name(self, name: str) -> None:
        """Raise `ConfigError` for a name that the store cannot keep whole. It does no I/O.

        The name is printable text of 1 to 255 characters. `acquire` may refuse more, once it has
        seen the store.
        """

    def acquire(self, name: str, at_most: int) -> Grant | None:
        """Take the lock for no less than `at_most`, if it is free or its deadline has come.

        Return None if it is held, even through this same provider.
        """

    def extend(self, grant: Grant, at_most: int) -> bool:
        """Move the deadline to `at_most` from now. Return False if the grant has lost the lock."""

    def release(self, grant: Grant, keep_for: int) -> bool:
        """Move the deadline to `keep_for` from now. Return False if the grant has lost the lock.

        With 0, the lock is free at once.
        """

    def record(self, name: str) -> LockRecord | None:
        """Return the lock as the store shows it, or None if the store has nothing of it."""

    def records(self, prefix: str, *, held_only: bool, limit: int) -> list[LockRecord]:
        """List up to `limit` locks whose names start with `prefix`, in order of name."""

    def force_open(self, name: str, lease: str | None = None) -> bool:
        """End the current lease, whoever holds it. Return False if there was none.

        With the `lease` of a record, end only that one, in one atomic step.
        """

    def prune(self, prefix: str, expired_for: int) -> int:
        """Delete records under `prefix` that expired at least `expired_for` ago; return how many.

        A record stays if a Java client may still depend on it.
        """

    def close(self) -> None:
        """Close the connections. A later call opens new ones."""


@runtime_checkable
class LockTable(Protocol):
    """What a provider also has if its locks need a table, which not every account may create."""

    def migrate(self) -> None:
        """Create the table if it is missing, as the first `acquire` also does."""

    def migration_script(self) -> str:
        """Return the SQL that `migrate` runs. It does no I/O."""
