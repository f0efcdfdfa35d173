"""Wrappers that make a store's writes stand or fall with the application's own transaction.

`JoinedStore` writes inside that transaction, which needs the store to be in the same SQL database.
`DeferredStore` works with any store, by holding the writes back until the transaction commits.
"""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from msgspec.structs import replace

from onbeat._core.limits import unique_keys
from onbeat._core.operations import (
    CancelResult,
    DynamicSchedule,
    Effects,
    Envelope,
    InsertParams,
    RunPosition,
    When,
)
from onbeat._core.records import LIVE_STATES, RESTARTED, Job, KvEntry, Run, RunState
from onbeat._core.runtime import cached_property
from onbeat._policy.queues import task_queue
from onbeat.stores.protocols import Reader, Store, operation_names, read_entry

T = TypeVar("T")

log = logging.getLogger("onbeat")

# What a `DeferredStore` passes straight on, since it changes no record.
_NOT_DEFERRED = operation_names(Reader) | {"migrate"}
_MOST_RUNNING = 100_000
_FAR_OFF = When(366 * 86_400_000)


class JoinedStore:
    """Stands in for a `Store`, and makes its calls in the caller's transaction.

    The connection must lead to that store's own SQL database.
    """

    def __init__(self, store: Store, connection: object) -> None:
        self._store = store
        self._connection = connection

    def enqueue(self, inserts: Sequence[InsertParams], wake: bool, _: object = None) -> list[str]:
        return self._store.enqueue(inserts, wake, self._connection)

    def enqueue_if(
        self,
        guard: KvEntry,
        entries: Sequence[KvEntry],
        inserts: Sequence[InsertParams],
        _: object = None,
    ) -> KvEntry | None:
        return self._store.enqueue_if(guard, entries, inserts, self._connection)

    def pending_id(self, job: str, key: str, _: object = None) -> str | None:
        return self._store.pending_id(job, key, self._connection)

    def cancel_by_key(self, job: str, key: str, _: object = None) -> CancelResult:
        return self._store.cancel_by_key(job, key, self._connection)

    def reschedule(self, job: str, key: str, when: When, _: object = None) -> bool:
        return self._store.reschedule(job, key, when, self._connection)

    def runs(
        self, job: str | None, state: RunState | None, before: RunPosition | None, limit: int
    ) -> list[Run]:
        """List the runs as they are now, which the caller's snapshot may not show."""
        return self._store.runs(job, state, before, limit)

    def __getattr__(self, name: str) -> Any:
        """Serve the calls that take no connection, such as those for dynamic schedules."""
        return getattr(self._on_the_connection, name)

    @cached_property
    def _on_the_connection(self) -> Store:
        from onbeat.stores.sql.borrowing import store_on

        return store_on(self._store, self._connection)


class DeferredWrite(NamedTuple):
    """A write that waits for a commit."""

    make: Callable[[], object]
    # What will be true after it, so that later calls in the transaction get the right answers:
    # ("run", job, key) is the id of the key's pending run or None, ("unique", job, key) that of the
    # run which a unique key stands for, ("schedule", job, key) is that schedule or None,
    # ("messages", job, key) is what is appended to it, ("entry", bucket, key) is that text, and
    # ("new", id) is a run that it enqueues.
    facts: Mapping[Hashable, Any]


class OpenTransaction(Protocol):
    """Somebody else's transaction, with its savepoints."""

    def add(self, change: DeferredWrite, /) -> None:
        """Make the write after the commit, unless it is rolled back before."""

    def latest(self, fact: Hashable, /) -> DeferredWrite | None:
        """Return the last write that has this among its facts and was not rolled back."""


class DeferredStore:
    """Stands in for a `Store`, and holds its writes back until the caller's transaction commits.

    A call answers from the store and from the writes that already wait. If it answers that it found
    nothing to change, it also changes nothing at the commit.
    """

    def __init__(self, store: Store, transaction: OpenTransaction) -> None:
        self.underlying = store
        self._transaction = transaction

    def __getattr__(self, name: str) -> Any:
        # Only reads, so that no write can take effect early.
        if name in _NOT_DEFERRED:
            return getattr(self.underlying, name)
        raise AttributeError(f"{name}() cannot wait for a commit")

    def defer(
        self, make: Callable[[], object], facts: Mapping[Hashable, Any] | None = None
    ) -> None:
        """Have `make` called after the commit. `facts` says what will then be true."""
        self._transaction.add(DeferredWrite(make, facts or {}))

    def enqueue(self, inserts: Sequence[InsertParams], wake: bool, _: object = None) -> list[str]:
        # A harness's store chooses the ids, and the caller needs them now.
        if numbered := getattr(type(self.underlying), "numbered", None):
            inserts = numbered(self.underlying, inserts)
        ids: list[str] = []
        deferred: list[InsertParams] = []
        facts: dict[Hashable, Any] = {}
        for insert in inserts:
            run = insert.run
            fact = "run", run.job, run.key
            if insert.unique_for and (first_id := self._unique_id(run.job, run.key or "")):
                ids.append(first_id)
                continue
            keeps_id = insert.keep or insert.max_delay is not None
            kept_id = self.pending_id(run.job, run.key) if keeps_id and run.key else None
            ids.append(kept_id or run.id)
            if insert.unique_for:
                facts["unique", run.job, run.key] = kept_id or run.id
            if run.key and not kept_id:
                facts[fact] = run.id
            # A kept run that is already in the store may start before the commit, and miss the
            # transaction's writes. So only one that itself waits for the commit can stand in.
            if not (insert.keep and kept_id and self._transaction.latest(fact)):
                deferred.append(insert)
                facts["new", run.id] = run
        if deferred:
            self.defer(lambda: self._enqueue_now(deferred, wake, set(ids)), facts)
        return ids

    def enqueue_if(
        self,
        guard: KvEntry,
        entries: Sequence[KvEntry],
        inserts: Sequence[InsertParams],
        _: object = None,
    ) -> KvEntry | None:
        def stored() -> str | None:
            return read_entry(self.underlying, guard.bucket, guard.key)

        if (text := self._known(("entry", guard.bucket, guard.key), stored)) != guard.text:
            return replace(guard, text=text)
        facts: dict[Hashable, Any] = {
            ("entry", each.bucket, each.key): each.text for each in entries
        }
        facts |= {
            ("run", each.run.job, each.run.key): each.run.id for each in inserts if each.run.key
        }

        def write() -> None:
            if self.underlying.enqueue_if(guard, entries, inserts):
                log.warning(
                    "a change of a batch was dropped: another process had made or changed that "
                    "batch by the time that the transaction committed"
                )

        self.defer(write, facts)
        return None

    def pending_id(self, job: str, key: str, _: object = None) -> str | None:
        return self._known(("run", job, key), lambda: self.underlying.pending_id(job, key))

    def cancel_by_key(self, job: str, key: str, _: object = None) -> CancelResult:
        if run_id := self.pending_id(job, key):
            self.defer(
                lambda: _warn_unless(
                    self.underlying.cancel_by_key(job, key), "cancel", job, run_id
                ),
                {("run", job, key): None},
            )
            return CancelResult.CANCELLED
        running = self.underlying.runs(job, "running", None, _MOST_RUNNING)
        started = any(run.key == key for run in running)
        return CancelResult.STARTED if started else CancelResult.NOT_FOUND

    def reschedule(self, job: str, key: str, when: When, _: object = None) -> bool:
        if not (run_id := self.pending_id(job, key)):
            return False
        self.defer(
            lambda: _warn_unless(self.underlying.reschedule(job, key, when), "move", job, run_id)
        )
        return True

    def cancel(self, run_id: str, reason: str, effects: Effects | None = None) -> CancelResult:
        if not (run := self.underlying.run(run_id)) or run.state not in LIVE_STATES:
            return CancelResult.NOT_FOUND
        self.defer(lambda: self.underlying.cancel(run_id, reason, effects))
        return CancelResult.CANCELLED if run.state == "pending" else CancelResult.STARTED

    def put_schedules(self, schedules: Sequence[DynamicSchedule]) -> None:
        facts: dict[Hashable, Any] = {("schedule", each.job, each.key): each for each in schedules}
        self.defer(lambda: self.underlying.put_schedules(schedules), facts)

    def drop_schedule(self, job: str, key: str) -> bool:
        if not any(each.key == key for each in self.schedules(job, key, 1)):
            return False
        facts: dict[Hashable, Any] = {("schedule", job, key): None, ("messages", job, key): ""}
        self.defer(lambda: self.underlying.drop_schedule(job, key), facts)
        return True

    def schedules(self, job: str, first: str, limit: int) -> list[Job]:
        """List schedules. That of the key `first` is as the waiting writes will leave it."""
        listed = self.underlying.schedules(job, first, limit)
        stored = next((each for each in listed if each.key == first), None)
        if change := self._transaction.latest(("schedule", job, first)):
            stored = _replaced(stored, change.facts["schedule", job, first], self.members().now)
        others = [each for each in listed if each.key != first]
        if not stored:
            return others
        state = stored.schedule_state + self._known(("messages", job, first), str)
        return [replace(stored, schedule_state=state), *others][:limit]

    def append_messages(self, messages: Sequence[Envelope]) -> None:
        facts: dict[Hashable, Any] = {}
        for each in messages:
            fact = "messages", each.job, each.key
            facts[fact] = facts.get(fact, self._known(fact, str)) + each.line
        self.defer(lambda: self.underlying.append_messages(messages), facts)

    def write_kv(self, entries: Sequence[KvEntry]) -> None:
        self.defer(lambda: self.underlying.write_kv(entries))

    def waiting_run(self, run_id: str) -> Run | None:
        """Return a run whose enqueue waits for the commit. Its times are not set yet."""
        if not (change := self._transaction.latest(("new", run_id))):
            return None
        run: Run = change.facts["new", run_id]
        if run.key and self.pending_id(run.job, run.key) != run.id:
            return replace(run, state="cancelled", reason="its key was cancelled or enqueued again")
        return run

    def _unique_id(self, job: str, key: str) -> str | None:
        def stored() -> str | None:
            entries = self.underlying.limit_entries([(unique_keys(job), key)])
            return entries[0].text if entries else None

        run_id = self._known(("unique", job, key), stored)
        # This transaction may have cancelled or replaced the run, which frees the key.
        change = self._transaction.latest(("run", job, key))
        return None if change and change.facts["run", job, key] != run_id else run_id

    def _known(self, fact: Hashable, stored: Callable[[], T]) -> T:
        """Return what the waiting writes will make of a fact, or else what the store says."""
        change = self._transaction.latest(fact)
        return cast(T, change.facts[fact]) if change else stored()

    def _enqueue_now(self, inserts: list[InsertParams], wake: bool, promised: set[str]) -> None:
        """Enqueue after the commit. `promised` has the ids that the caller was given."""
        for insert, stored_id in zip(inserts, self.underlying.enqueue(inserts, wake), strict=True):
            run = insert.run
            if run.id in promised and stored_id != run.id:
                # Another producer took the key meanwhile. The caller's handle must learn of that,
                # so its run is recorded as cancelled.
                queue = task_queue(run.job, 0, run.payload or "")
                far_off = InsertParams(replace(run, key=None, queue=queue), _FAR_OFF)
                self.underlying.enqueue([far_off], False)
                self.underlying.cancel(run.id, f"its key's pending run {stored_id} was kept")


def uncommitted_run(store: object, run_id: str) -> Run | None:
    """Return a run that the caller's transaction has enqueued, if `store` stands for one."""
    if isinstance(store, DeferredStore):
        return store.waiting_run(run_id) or uncommitted_run(store.underlying, run_id)
    return cast(Store, store).run(run_id) if isinstance(store, JoinedStore) else None


def _replaced(stored: Job | None, new: DynamicSchedule | None, now: int) -> Job | None:
    """A schedule's record after `put_schedules`, as far as a reader can tell."""
    if not new:
        return None
    stored = stored or Job(new.job, "", now, now, now, key=new.key)
    if stored.stored_definition != new.stored_definition:
        stored = replace(stored, cursor=now, schedule_state=f"{stored.schedule_state}{RESTARTED}\n")
    return replace(stored, stored_definition=new.stored_definition, payload=new.payload)


def _warn_unless(done: object, action: str, job: str, run_id: str) -> None:
    if not done:
        log.warning(
            "could not %s run %s of %r: it had started or ended by the time that the "
            "transaction committed",
            action,
            run_id,
            job,
        )
