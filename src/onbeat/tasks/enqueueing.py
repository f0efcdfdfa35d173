"""From a call of a task to a pending run in the store.

`enqueue_options` checks the caller's choices, `insert_params` builds the run, and `submit` stores
it. `Admin` calls those directly. A scheduler's tasks go through its `Producer`, which also joins
the caller's transaction and wakes the local node.
"""

import asyncio
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import datetime
from random import SystemRandom
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar, cast, get_args
from uuid import UUID

from msgspec.structs import replace

from onbeat._core.definitions import Definition
from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.limits import unique_keys
from onbeat._core.operations import CancelResult, InsertParams, When, batched_by_size
from onbeat._core.partitions import LONGEST_PARTITION
from onbeat._core.records import Run, next_run_id
from onbeat._core.time import Clock, Duration, format_millis, to_epoch, to_millis
from onbeat._core.validation import LONGEST_NAME, checked_choice, checked_name, checked_priority
from onbeat._core.values import DEFAULT_MAX_PAYLOAD
from onbeat._engine.run_services import run_connection
from onbeat._policy.flow_control import partitioning_of, queue_in_partition
from onbeat._policy.keys import spare_key
from onbeat._policy.queues import task_queue
from onbeat._policy.run_meta import CarriedValue, RunMeta, encode_meta
from onbeat._runner import tracing
from onbeat._runner.carry import Carry, checked_meta
from onbeat.locks.names import NameTemplate
from onbeat.stores.protocols import Store
from onbeat.stores.transactional import DeferredStore, JoinedStore
from onbeat.triggers.base import LATEST

T = TypeVar("T")
Key: TypeAlias = str | int | UUID
OnConflict: TypeAlias = Literal["replace", "keep"]
# From a call's `args` and `kwargs` to its partition.
PartitionFunction: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], str]
_Enqueue: TypeAlias = Callable[[list[InsertParams]], list[str]]

# The most calls or schedules, and the most bytes of them, in one store call.
BATCH_SIZE = 1000
BATCH_BYTES = 4 * 1024 * 1024

# Milliseconds. Polling finds work that is further off in good time, so it needs no wake-up.
_SOON = 5000
_clock = Clock()
# Has no state for a forked child to repeat.
_random = SystemRandom()
# Threads and forked children may start from the same one, since each then adds a random number.
_last_id = ""


class EnqueueOptions(NamedTuple):
    """When and how a call is to be run."""

    when: When = When(0)
    key: str | None = None
    priority: int | None = None
    # Whether a pending run with the same key stays, and this call is dropped.
    keep: bool = False
    partition: str | None = None
    # In milliseconds.
    expires: int | None = None
    max_delay: int | None = None
    unique_for: int | None = None
    # As JSON.
    meta: str | None = None
    carried: tuple[CarriedValue, ...] = ()


def enqueue_options(
    delay: Duration | None,
    at: datetime | None,
    key: Key | None,
    priority: int | None,
    on_conflict: OnConflict,
    *,
    partition: Key | None = None,
    expires: Duration | None = None,
    max_delay: Duration | None = None,
    unique_for: Duration | None = None,
    meta: Mapping[str, Any] | None = None,
) -> EnqueueOptions:
    """Check the arguments of `Task.using`."""
    if on_conflict == "keep" and key is None:
        raise ConfigError(
            'on_conflict="keep" has no effect without a key, so every call would be enqueued; '
            "add a key, or remove on_conflict"
        )
    options = EnqueueOptions(
        checked_when(delay, at),
        None if key is None else checked_key(key),
        None if priority is None else checked_priority(priority),
        checked_choice(on_conflict, "on_conflict", get_args(OnConflict)) == "keep",
        None if partition is None else checked_partition(partition),
        None if expires is None else to_millis(expires, "expires", at_least=1),
        None if max_delay is None else to_millis(max_delay, "max_delay"),
        None if unique_for is None else to_millis(unique_for, "unique_for", at_least=1),
        checked_meta(meta),
    )
    for option, value in (("max_delay", max_delay), ("unique_for", unique_for)):
        if value is not None and key is None:
            raise ConfigError(
                f"{option}={short_repr(value)} has no effect without a key; add key=, or remove it"
            )
    if options.max_delay is not None:
        _check_debounce(options, options.max_delay)
    return options


def _check_debounce(options: EnqueueOptions, max_delay: int) -> None:
    if options.keep or options.unique_for is not None:
        other = 'on_conflict="keep"' if options.keep else "unique_for="
        raise ConfigError(
            f"max_delay= lets the last call win, and {other} the first; use one of them"
        )
    if not options.when.is_delay:
        raise ConfigError("max_delay= and at= were both given; debounce with delay=")
    if options.when.millis > max_delay:
        raise ConfigError(
            f"max_delay={format_millis(max_delay)} is shorter than "
            f"delay={format_millis(options.when.millis)}; make it at least as long"
        )


def checked_when(delay: Duration | None, at: datetime | None) -> When:
    if at is None:
        return When(0 if delay is None else to_millis(delay, "delay"))
    if delay is not None:
        raise ConfigError("delay= and at= were both given; use one of them")
    millis = to_epoch(at, "at")
    if at.microsecond % 1000:
        # Rounded up, so that the run cannot start early.
        millis += 1
    if millis > LATEST:
        raise ConfigError(f"at={at.isoformat()} is out of range; use 9999-12-30 or earlier")
    return When(max(millis, 0), is_delay=False)


def checked_key(key: object, option: str = "key", longest: int = LONGEST_NAME) -> str:
    """The key as the text that is stored, so 42 and "42" are the same key."""
    is_id = isinstance(key, UUID) or (type(key) is int and key.bit_length() < 512)
    return checked_name(str(key) if is_id else key, option, longest)


def checked_partition(partition: object) -> str:
    return checked_key(partition, "partition", LONGEST_PARTITION)


def partition_function(
    template: str | None, function: Callable[..., Any]
) -> PartitionFunction | None:
    """Check a task's `partition` against its function's parameters."""
    if template is None:
        return None
    fill = NameTemplate(template, function, "partition").fill
    return lambda args, kwargs: checked_partition(fill(args, kwargs))


def insert_params(
    task: str, definition: Definition, payload: str, options: EnqueueOptions
) -> InsertParams:
    """Build a new run of the task, with a new id. `payload` is the encoded arguments."""
    global _last_id
    priority = definition.priority if options.priority is None else options.priority
    queue = task_queue(task, priority, payload)
    queue = queue_in_partition(task, queue, options.partition, partitioning_of(definition))
    run_id = _last_id = next_run_id(_last_id, _clock.wall(), _random)
    # The store fills in the two times, from `options.when` and its own clock.
    run = Run(
        run_id, task, 0, queue, 0, key=options.key, failover=definition.failover, payload=payload
    )
    call = None if options.max_delay is None else run_id
    if options.expires or options.unique_for or call or options.meta or options.carried:
        meta = RunMeta(
            expires=options.expires,
            unique_for=options.unique_for,
            call=call,
            user_meta=options.meta,
            carried=options.carried,
        )
        run = replace(run, meta=encode_meta(meta))
    expires = options.expires or definition.expires
    return InsertParams(
        run, options.when, options.keep, expires, options.max_delay, options.unique_for
    )


def submit(
    store: Store,
    inserts: list[InsertParams],
    aliases: Mapping[str, tuple[str, ...]],
    connection: object,
    enqueue: _Enqueue | None = None,
) -> list[str]:
    """Enqueue, and return the id of the run that stands for each insert.

    `enqueue` takes the place of the store's own operation.
    """
    if spans := tracing.active():
        return spans.enqueue(
            inserts, lambda runs: _submit(store, runs, aliases, connection, enqueue)
        )
    return _submit(store, inserts, aliases, connection, enqueue)


def _submit(
    store: Store,
    inserts: list[InsertParams],
    aliases: Mapping[str, tuple[str, ...]],
    connection: object,
    enqueue: _Enqueue | None,
) -> list[str]:
    """Enqueue, and apply `on_conflict` and `unique_for` to runs under a task's old names too."""
    under_old_names = [
        (insert, old_name, insert.run.key)
        for insert in inserts
        if insert.run.key is not None
        for old_name in aliases.get(insert.run.job, ())
    ]
    # From each insert's own id to that of the run which stands for it.
    run_ids: dict[str, str] = {}
    for insert, old_name, key in under_old_names:
        if insert.keep and (kept_id := store.pending_id(old_name, key, connection)):
            run_ids[insert.run.id] = kept_id
        if insert.unique_for is not None:
            for entry in store.limit_entries([(unique_keys(old_name), key)]):
                run_ids[insert.run.id] = entry.text
    if new := [insert for insert in inserts if insert.run.id not in run_ids]:
        stored_ids = enqueue(new) if enqueue else store.enqueue(new, any_due_soon(new), connection)
        run_ids |= zip((insert.run.id for insert in new), stored_ids, strict=True)
    # Last, so that a failure in between loses nothing.
    for insert, old_name, key in under_old_names:
        is_repeat = insert.unique_for is not None and run_ids[insert.run.id] != insert.run.id
        if not (insert.keep or is_repeat):
            store.cancel_by_key(old_name, key, connection)
    return [run_ids[insert.run.id] for insert in inserts]


def cancel_by_key(
    store: Store, names: tuple[str, ...], key: str, connection: object
) -> CancelResult:
    """Cancel the key's pending run under any of a task's names, or else a window of that key."""
    for stored_key in (key, spare_key(key)):
        results = {store.cancel_by_key(name, stored_key, connection) for name in names}
        if results != {CancelResult.NOT_FOUND}:
            break
    # The members are in order of precedence.
    return next(each for each in CancelResult if each in results)


def _reschedule_by_key(store: Store, names: tuple[str, ...], key: str, when: When) -> bool:
    for stored_key in (key, spare_key(key)):
        moved = [store.reschedule(name, stored_key, when) for name in names]
        if any(moved):
            return True
    return False


def any_due_soon(inserts: Iterable[InsertParams]) -> bool:
    """Whether nodes need a wake-up. This host's clock decides, as its error costs only a poll."""
    now = _clock.wall()
    return any(each.when.resolve(now) < now + _SOON for each in inserts)


class Producer:
    """Writes the calls of one scheduler's tasks to its store, within the caller's transaction."""

    def __init__(
        self,
        store: Callable[[], Store],
        wake_node: Callable[[bool], None],
        check_owner: Callable[[Store], None],
        aliases: dict[str, tuple[str, ...]],
    ) -> None:
        """`wake_node` wakes this process's own node, which not every store can do.

        `check_owner` raises `ConfigError` if the namespace belongs to another application.
        `aliases` has each task's old names.
        """
        self._check_owner = check_owner
        self.store = store
        self._wake_node = wake_node
        self.aliases = aliases
        self.clock = Clock()
        # The scheduler sets these three from its options.
        self.timezone = "UTC"
        self.max_payload = DEFAULT_MAX_PAYLOAD
        self.carry: Carry = ()
        # Django and the test harness replace this, as they know of more kinds of transaction.
        self.joined: Callable[[Store, object], AbstractContextManager[Store]] = joined
        # Django replaces this too, as it knows on which thread its transaction is.
        self.awaited = awaited

    @contextmanager
    def changing(self, connection: object = None) -> Iterator[Store]:
        """The store for a change, which takes effect only if the caller's transaction commits."""
        with self.joined(self.store(), connection) as store:
            # Within that transaction, whose lock another connection might have to wait for.
            self._check_owner(store)
            yield store

    def enqueue(self, inserts: list[InsertParams], connection: object) -> list[str]:
        """Store one batch, and return the id of the run that stands for each insert."""
        with self.changing(connection) as store:
            ids = submit(store, inserts, self.aliases, None)
        if any_due_soon(inserts):
            self.wake(store, planned=False)
        return ids

    def cancel_by_key(self, names: tuple[str, ...], key: str, connection: object) -> CancelResult:
        with self.changing(connection) as store:
            return cancel_by_key(store, names, key, None)

    def reschedule(self, names: tuple[str, ...], key: str, when: When, connection: object) -> bool:
        """Move the key's pending run, and return whether there was one."""
        with self.changing(connection) as store:
            is_moved = _reschedule_by_key(store, names, key, when)
        if is_moved:
            self.wake(store, planned=False)
        return is_moved

    def wake(self, changed: object, *, planned: bool) -> None:
        """Wake this process's node, once a change that was made through `changing` can be seen.

        `changed` is the store that `changing` gave. `planned` says that a schedule has changed.
        """
        if isinstance(changed, DeferredStore):
            changed.defer(lambda: self._wake_node(planned))
        elif not isinstance(changed, JoinedStore):
            self._wake_node(planned)


class TaskOwner(Protocol):
    """What a task was declared on: a `Scheduler`, or `Jobs` that schedulers include."""

    def _current_producer(self) -> Producer:
        """The producer that the task's own methods use."""

    def _has_producer(self, producer: Producer, /) -> bool:
        """Whether this producer's scheduler has the task."""


def joined(store: Store, connection: object) -> AbstractContextManager[Store]:
    """The store within the transaction of `connection=`, or else of the run's `transaction()`."""
    if connection is not None:
        return _joined_to(store, nullcontext(connection))
    turn = run_connection(store)
    return _joined_to(store, turn) if turn else nullcontext(store)


@contextmanager
def _joined_to(store: Store, turn: AbstractContextManager[object]) -> Iterator[Store]:
    with turn as connection:
        yield cast(Store, JoinedStore(store, connection))


async def awaited(call: Callable[[Any], T], connection: Any) -> T:
    """Make a store call from a coroutine. `call` takes the connection to use."""
    if connection is None:
        return await asyncio.to_thread(call, None)
    if hasattr(connection, "run_sync"):  # SQLAlchemy's AsyncSession or AsyncConnection.
        result: T = await connection.run_sync(call)
        return result
    # A blocking connection may be tied to its thread, so it is used where it is.
    return call(connection)


def checked_stream(items: Iterable[T]) -> Iterator[T]:
    """An iterator over the items, or a `ConfigError` that says what to pass instead."""
    try:
        return iter(items)
    except TypeError:
        remedy = "give a list or a generator"
        if isinstance(items, AsyncIterable):
            remedy = "collect an async stream into lists, and pass each in turn"
        raise ConfigError(f"{short_repr(items)} is not an iterable; {remedy}") from None


def count_stored(batch_sizes: Iterable[int], done: str) -> int:
    """Add up the batches as they are stored, so that an error can say where to resume."""
    count = 0
    try:
        for size in batch_sizes:
            count += size
    except Exception as error:
        if count:
            error.add_note(f"The first {count:,} {done} before this error.")
        raise
    return count


def batches(inserts: Iterable[InsertParams]) -> Iterator[list[InsertParams]]:
    """Cut a stream into batches of bounded count and size. A repeated key starts a new batch."""
    return batched_by_size(inserts, BATCH_SIZE, BATCH_BYTES, _payload_size, _job_and_key)


def _payload_size(params: InsertParams) -> int:
    return len(params.run.payload or "")


def _job_and_key(params: InsertParams) -> tuple[str, str] | None:
    run = params.run
    return None if run.key is None else (run.job, run.key)
