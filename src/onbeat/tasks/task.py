"""`Task`, which `@app.task` makes of a function, and the objects that its methods return."""

from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import update_wrapper
from itertools import groupby
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, TypeVar, Unpack, overload

from onbeat._core.definitions import Definition
from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.operations import CancelResult, InsertParams
from onbeat._core.time import Duration
from onbeat._core.validation import checked_name
from onbeat._declarations.options import WindowOptions
from onbeat._runner import carry
from onbeat._runner.arguments import Codec
from onbeat.tasks import enqueueing
from onbeat.tasks.batching import BatchWriter, checked_member
from onbeat.tasks.enqueueing import (
    EnqueueOptions,
    Key,
    OnConflict,
    PartitionFunction,
    Producer,
    TaskOwner,
)
from onbeat.tasks.handle import Handle
from onbeat.tasks.schedules import (
    Arguments,
    ScheduleRecord,
    TaskSchedules,
    Triggers,
)

P = ParamSpec("P")
# What calling the function returns, and what its run does: they differ for a coroutine function.
C = TypeVar("C")
R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class Prepared:
    """One call of a task, checked and encoded but not yet stored.

    `task.prepare(...)` makes one, and `Scheduler.enqueue_many` stores a stream of them in batches.
    Each time that it is enqueued, it becomes a new run.

    >>> from onbeat import Scheduler
    >>> app = Scheduler("memory://")
    >>> @app.task
    ... def remind(customer_id: int) -> None: ...
    >>> app.enqueue_many(remind.using(delay="1h").prepare(number) for number in range(3))
    3
    """

    _task: "Task[..., Any, Any]"
    _payload: str
    _options: EnqueueOptions
    _connection: object

    def __repr__(self) -> str:
        return f"<prepared call of {self._task.name!r}>"

    def _insert_params(self, connection: object = None) -> InsertParams:
        """Build a new run for this call."""
        return self._task._insert_params(self._payload, self._options, connection)


class TaskOptions(Generic[P, R]):
    """A task together with the options that were given to `Task.using`. It can be used again."""

    def __init__(
        self, task: "Task[P, Any, R]", options: EnqueueOptions, connection: object
    ) -> None:
        self._task = task
        self._options = options
        self._connection = connection

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> Prepared:
        """Check and encode a call with these arguments, for `Scheduler.enqueue_many`.

        The call carries the values that the scheduler's `carry` variables have now.

        Raises:
            ConfigError: The arguments do not fit the function, or would not come back the same
                from JSON.
        """
        task, options = self._task, self._options
        producer = task._producer
        payload = task._codec.limited_to(producer.max_payload).encode(args, kwargs)
        if producer.carry:
            options = options._replace(carried=carry.capture(producer.carry))
        if task._partition_of and options.partition is None:
            options = options._replace(partition=task._partition_of(args, kwargs))
        return Prepared(task, payload, options, self._connection)

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R]:
        """Store a call with these arguments, for any node that declares the task to run.

        The arguments are stored as JSON, and rebuilt from the function's annotations. Whoever can
        read the store can read them, so pass ids and not secrets.

        The handler gets a value of the same type that behaves the same, except that an `int`
        becomes the `float` or `Decimal` that is annotated. So a subclass of the annotated class is
        refused, as are a `SecretStr` and a field that a serializer drops or changes. So is a
        datetime in a zone such as Europe/Berlin, of which JSON keeps only the offset; convert it to
        UTC.

        Returns:
            A handle for the run's state and result.

        Raises:
            ConfigError: The arguments do not fit the function, would not come back the same from
                JSON, or exceed the scheduler's `max_payload`.
            StoreError: The call may or may not have been stored. One with a key is safe to repeat
                while its run waits.
        """
        return self._submit(self.prepare(*args, **kwargs), self._connection)

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R]:
        """The same as `enqueue`, for a coroutine."""
        prepared = self.prepare(*args, **kwargs)
        return await self._task._producer.awaited(
            lambda connection: self._submit(prepared, connection), self._connection
        )

    def _submit(self, prepared: Prepared, connection: object) -> Handle[R]:
        task, producer = self._task, self._task._producer
        (run_id,) = producer.enqueue([prepared._insert_params(connection)], connection)
        return Handle(run_id, task._names, producer, task._codec)


class Task(TaskOptions[P, R], Generic[P, C, R]):
    """A function that can be enqueued, to run now or later on any node that declares it.

    `@app.task` makes one. Calling it calls the plain function, here and now. A scheduler need not
    be started to enqueue. A task may run more than once, because by default it starts again if its
    node dies; `current_run().transaction()` makes its SQL writes land once.

    >>> from onbeat import Scheduler
    >>> from onbeat.testing import Harness
    >>> app = Scheduler("memory://")
    >>> @app.task(retries=5)
    ... def cancel_unpaid(order_id: int) -> None:
    ...     print("cancelled order", order_id)
    >>> with Harness(app) as cluster:
    ...     for order_id in (1, 2):
    ...         handle = cancel_unpaid.using(delay="30m", key=order_id).enqueue(order_id)
    ...     was_pending = cancel_unpaid.cancel(1)  # The first order has been paid.
    ...     cluster.advance("1h")
    cancelled order 2

    Each method that uses the store raises `StoreError` if that does not answer. The change may
    then have been made or not.

    Its type has the function's parameters, what a call returns and what a run returns, as in
    `Task[[int], str, str]`. The last two differ only for a coroutine function.

    Attributes:
        name: The task's name in the store.
    """

    def __init__(
        self,
        function: Callable[P, C],
        name: str,
        definition: Definition,
        codec: Codec,
        owner: TaskOwner,
        partition_of: PartitionFunction | None = None,
    ) -> None:
        update_wrapper(self, function, updated=())
        super().__init__(self, EnqueueOptions(), None)
        self.name = name
        self._function = function
        self._definition = definition
        self._codec = codec
        self._owner = owner
        self._partition_of = partition_of
        self._names = name, *definition.aliases

    def __repr__(self) -> str:
        return f"<task {self.name!r}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> C:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> str:
        """A task is pickled by name and never copied, as a function is."""
        return str(getattr(self, "__qualname__", self.name))

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            # The function's own attributes, by which frameworks also know a coroutine function.
            return getattr(vars(self).get("_function"), name)

    def using(
        self,
        *,
        delay: Duration | None = None,
        at: datetime | None = None,
        key: Key | None = None,
        priority: int | None = None,
        on_conflict: OnConflict = "replace",
        partition: Key | None = None,
        expires: Duration | None = None,
        max_delay: Duration | None = None,
        unique_for: Duration | None = None,
        meta: Mapping[str, Any] | None = None,
        connection: object = None,
    ) -> TaskOptions[P, R]:
        """Choose when and how a call is to run, as in `task.using(delay="5m").enqueue(42)`.

        Args:
            delay: How long from now the run is due, by the store's clock. The default is now.
            at: An aware datetime at which the run is due, in place of `delay`.
            key: Text, an integer or a UUID. A task has at most one pending run for each key, and
                runs of one key never overlap. `cancel` and `reschedule` find a run by it. A run
                that would return to pending beside a newer one, for a retry or after a crash, is
                cancelled as superseded.
            priority: Higher goes first, among due runs. The default is the task's.
            on_conflict: If the key has a pending run, "replace" cancels that one, and "keep" drops
                the new call and returns the handle of that one.
            partition: Text, an integer or a UUID. The default is what the task's template makes.
            expires: The run, or a retry, is skipped if it has not started this long after it was
                due. The default is the task's.
            max_delay: Debounce the key. Each call gives the key's pending run new arguments and a
                new `delay`, but never moves it further than this from the first call.
            unique_for: For this long, another such call with the key returns the handle of this
                one, unless this one has ended without success.
            meta: A small dict of JSON data, which the run finds in `current_run().meta`.
            connection: Your own SQLAlchemy connection or session, or DB-API connection, to an SQL
                store's database. The run then exists only if you commit. The `a...` calls take an
                async connection or session. After a `StoreError`, roll back; its `__cause__` is the
                driver's error, which may be a serialisation failure that you can retry. Under
                MySQL's REPEATABLE READ, a key that you change can also block its neighbours, and a
                transaction cannot use tables that were created after its first read.

        Raises:
            ConfigError: An option is wrong, lacks the key that it needs, or contradicts another.
                `on_conflict="keep"`, `unique_for` and `max_delay` need a `key`. `max_delay` also
                needs a `delay` that is no longer than it, and is refused with `at`, `unique_for` or
                `on_conflict="keep"`.
        """
        options = enqueueing.enqueue_options(
            delay,
            at,
            key,
            priority,
            on_conflict,
            partition=partition,
            expires=expires,
            max_delay=max_delay,
            unique_for=unique_for,
            meta=meta,
        )
        return TaskOptions(self, options, connection)

    def handle(self, run_id: str) -> Handle[R]:
        """Return the handle of an earlier enqueue, made in any process. This asks no store."""
        return Handle(checked_name(run_id, "run_id"), self._names, self._producer, self._codec)

    def cancel(self, key: Key, *, connection: object = None) -> CancelResult:
        """Cancel the pending run with this key. A run that has started is left to finish.

        Args:
            key: The key that was given to `using`.
            connection: Your own transaction, as in `using`.

        Returns:
            `CancelResult.CANCELLED` if the run will never start, and otherwise `STARTED` or
            `NOT_FOUND`. Only the first is truthy.
        """
        self._refresh(connection)
        return self._producer.cancel_by_key(self._names, enqueueing.checked_key(key), connection)

    def reschedule(
        self,
        key: Key,
        *,
        delay: Duration | None = None,
        at: datetime | None = None,
        connection: object = None,
    ) -> bool:
        """Move the pending run with this key to another time, and return whether there was one.

        Args:
            key: The key that was given to `using`.
            delay: How long from now the run is due.
            at: An aware datetime at which the run is due, in place of `delay`.
            connection: Your own transaction, as in `using`.

        Raises:
            ConfigError: Neither `delay` nor `at` is given, or both are.
        """
        if delay is None and at is None:
            raise ConfigError("reschedule needs delay= or at=; use delay=0 for now")
        when = enqueueing.checked_when(delay, at)
        self._refresh(connection)
        return self._producer.reschedule(self._names, enqueueing.checked_key(key), when, connection)

    def schedule(
        self,
        trigger: Triggers,
        *,
        key: Key,
        args: Arguments = (),
        connection: object = None,
        **options: Unpack[WindowOptions],
    ) -> None:
        """Run this task at each of a trigger's windows, until `unschedule(key)`.

        The schedule is kept in the store, and outlasts restarts and deploys. It replaces any that
        the key has. If the trigger and options are the same, it keeps its place and takes the new
        arguments; otherwise it starts from the present. A paused schedule stays paused.

        >>> from onbeat import Scheduler
        >>> from onbeat.triggers import Cron
        >>> app = Scheduler("memory://")
        >>> @app.task
        ... def digest(customer_id: int) -> None: ...
        >>> digest.schedule(Cron("0 8 * * *", timezone="Europe/Berlin"), key=42, args=[42])
        >>> [(each.key, each.timezone) for each in digest.schedules()]
        [('42', 'Europe/Berlin')]
        >>> digest.unschedule(42)
        True

        Pausing the task skips its windows, and a schedule that has finished is deleted. If a
        schedule is replaced while a window waits for its jitter, that window runs only if the new
        trigger has it too.

        A call that is enqueued under the schedule's key replaces a window that is pending at that
        moment. If the call is for later, it counts for `overlap` only once it is due.

        Args:
            trigger: One from `onbeat.triggers`, or a list of them.
            key: Text, an integer or a UUID. It names the schedule, and is the key of its runs.
            args: The function's arguments: a list or tuple, or a mapping by parameter name.
            connection: Your own transaction, as in `using`.
            **options: `missed`, `grace`, `overlap` and `jitter`, as in `Scheduler.job`. Each key
                has its own offset and its own `overlap`, which cannot be "allow".

        Raises:
            ConfigError: The trigger will never fire, or an argument or option is wrong.
        """
        self._schedules(connection).put([(trigger, key, args)], options)

    def schedule_many(
        self,
        entries: Iterable[tuple[Triggers, Key, Arguments]],
        *,
        connection: object = None,
        **options: Unpack[WindowOptions],
    ) -> int:
        """Do as `schedule` does for each `(trigger, key, args)` of a stream, and return how many.

        Of two entries with one key, the later holds. They are stored in batches of up to 1,000, and
        an error has a note of how many were stored before it.
        """
        return self._schedules(connection).put(entries, options)

    def unschedule(self, key: Key, *, connection: object = None) -> bool:
        """Delete the key's schedule and state, and cancel its pending run.

        An attempt in progress may finish, but no other follows it.

        Returns:
            Whether the key had a schedule, or an unfinished window of one.
        """
        return self._schedules(connection).drop(enqueueing.checked_key(key))

    def get_schedule(self, key: Key, *, connection: object = None) -> ScheduleRecord | None:
        """Return the key's run-time schedule, or None if it has none.

        With `connection`, the answer includes what that transaction has changed.
        """
        return self._schedules(connection).get(enqueueing.checked_key(key))

    def pause_schedule(self, key: Key, *, connection: object = None) -> bool:
        """Keep the key's schedule from firing until `resume_schedule`. False if it has none.

        A window that has already fired still runs, and so do calls that are enqueued with the key.

        >>> from onbeat import Scheduler
        >>> from onbeat.triggers import Cron
        >>> app = Scheduler("memory://")
        >>> @app.task
        ... def digest(customer_id: int) -> None: ...
        >>> digest.schedule(Cron("0 8 * * *"), key=42, args=[42])
        >>> digest.pause_schedule(42), digest.get_schedule(42).paused
        (True, True)
        """
        return self._schedules(connection).set_paused(enqueueing.checked_key(key), True)

    def resume_schedule(self, key: Key, *, connection: object = None) -> bool:
        """Let the key's schedule fire again, from now on. False if it has none.

        The windows that passed during the pause are recorded as skipped.
        """
        return self._schedules(connection).set_paused(enqueueing.checked_key(key), False)

    def schedules(
        self, *, after: Key | None = None, limit: int | None = None, connection: object = None
    ) -> list[ScheduleRecord]:
        """List this task's run-time schedules, in order of their keys as text.

        Args:
            after: Only keys beyond this one are listed. Give a page's last key to get the next.
            limit: The most schedules to return. The default is all.
            connection: Your own transaction, as in `using`.
        """
        return self._schedules(connection).page(after, limit)

    async def aschedule(
        self,
        trigger: Triggers,
        *,
        key: Key,
        args: Arguments = (),
        connection: object = None,
        **options: Unpack[WindowOptions],
    ) -> None:
        """The same as `schedule`, for a coroutine."""
        await self._producer.awaited(
            lambda chosen: self.schedule(trigger, key=key, args=args, connection=chosen, **options),
            connection,
        )

    async def aschedule_many(
        self,
        entries: Iterable[tuple[Triggers, Key, Arguments]],
        *,
        connection: object = None,
        **options: Unpack[WindowOptions],
    ) -> int:
        """The same as `schedule_many`, for a coroutine."""
        return await self._producer.awaited(
            lambda chosen: self.schedule_many(entries, connection=chosen, **options), connection
        )

    async def aunschedule(self, key: Key, *, connection: object = None) -> bool:
        """The same as `unschedule`, for a coroutine."""
        return await self._producer.awaited(
            lambda chosen: self.unschedule(key, connection=chosen), connection
        )

    async def aget_schedule(self, key: Key, *, connection: object = None) -> ScheduleRecord | None:
        """The same as `get_schedule`, for a coroutine."""
        return await self._producer.awaited(
            lambda chosen: self.get_schedule(key, connection=chosen), connection
        )

    async def apause_schedule(self, key: Key, *, connection: object = None) -> bool:
        """The same as `pause_schedule`, for a coroutine."""
        return await self._producer.awaited(
            lambda chosen: self.pause_schedule(key, connection=chosen), connection
        )

    async def aresume_schedule(self, key: Key, *, connection: object = None) -> bool:
        """The same as `resume_schedule`, for a coroutine."""
        return await self._producer.awaited(
            lambda chosen: self.resume_schedule(key, connection=chosen), connection
        )

    async def aschedules(
        self, *, after: Key | None = None, limit: int | None = None, connection: object = None
    ) -> list[ScheduleRecord]:
        """The same as `schedules`, for a coroutine."""
        return await self._producer.awaited(
            lambda chosen: self.schedules(after=after, limit=limit, connection=chosen), connection
        )

    async def acancel(self, key: Key, *, connection: object = None) -> CancelResult:
        """The same as `cancel`, for a coroutine."""
        return await self._producer.awaited(
            lambda connection: self.cancel(key, connection=connection), connection
        )

    async def areschedule(
        self,
        key: Key,
        *,
        delay: Duration | None = None,
        at: datetime | None = None,
        connection: object = None,
    ) -> bool:
        """The same as `reschedule`, for a coroutine."""
        return await self._producer.awaited(
            lambda connection: self.reschedule(key, delay=delay, at=at, connection=connection),
            connection,
        )

    @property
    def _producer(self) -> Producer:
        return self._owner._current_producer()

    def _schedules(self, connection: object) -> TaskSchedules:
        self._refresh(connection)
        producer = self._producer
        codec = self._codec.limited_to(producer.max_payload)
        return TaskSchedules(self._names, codec, producer, connection, self._check_payload)

    def _insert_params(
        self, payload: str, options: EnqueueOptions, connection: object
    ) -> InsertParams:
        return enqueueing.insert_params(self.name, self._definition, payload, options)

    def _refresh(self, connection: object) -> None:
        """Bring the definition and the names up to date. Only a remote task's can change."""

    def _check_payload(self, payload: str, connection: object) -> None:
        """Make those checks of a call's arguments that the codec cannot."""


class TaskDecorator(Protocol):
    """What `app.task(**options)` returns, for type checkers."""

    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Task[P, Coroutine[Any, Any, R], R]: ...

    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, R, R]: ...


def enqueue_many(producer: Producer, calls: Iterable[Prepared], connection: object) -> int:
    """Store a stream of calls in batches, each on one connection, and return how many."""

    def connection_of(call: Prepared) -> object:
        _check_prepared(call, producer)
        return connection if call._connection is None else call._connection

    def store_batches() -> Iterator[int]:
        for group_connection, group in groupby(enqueueing.checked_stream(calls), key=connection_of):
            inserts = (call._insert_params(group_connection) for call in group)
            for batch in enqueueing.batches(inserts):
                producer.enqueue(batch, group_connection)
                yield len(batch)

    return enqueueing.count_stored(store_batches(), "calls had been enqueued")


def make_batch(
    producer: Producer,
    calls: Iterable[Prepared],
    then: Prepared | None,
    key: Key | None,
    connection: object,
) -> str:
    """Store a stream of calls as a batch, and return its id."""

    def insert_of(call: Prepared) -> InsertParams:
        _check_prepared(call, producer)
        if call._connection is not None and call._connection is not connection:
            raise ConfigError("a call in a batch has its own connection=; give it to the batch")
        return checked_member(call._insert_params(connection))

    inserts = map(insert_of, enqueueing.checked_stream(calls))
    key = None if key is None else enqueueing.checked_key(key)
    return BatchWriter(producer, None if then is None else insert_of(then), key, connection).write(
        inserts
    )


def _check_prepared(call: object, producer: Producer) -> None:
    if not isinstance(call, Prepared):
        raise ConfigError(f"{short_repr(call)} is not a prepared call; give task.prepare(...)")
    if not call._task._owner._has_producer(producer):
        raise ConfigError(f"task {call._task.name!r} belongs to another scheduler; use that one")
