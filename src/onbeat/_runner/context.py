"""What a handler knows about the run that it is serving, and how it learns that it must stop.

The engine keeps what it knows of one attempt in an `Attempt`. A function sees that through a
`RunContext`, and a command or an HTTP endpoint through `run_variables`.
"""

import asyncio
import inspect
import json
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    contextmanager,
    nullcontext,
    suppress,
)
from contextvars import ContextVar
from datetime import datetime
from functools import partial
from threading import Event, Lock
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar, cast, overload

import msgspec
from msgspec import Struct, field

from onbeat._core.errors import Cancelled, ConfigError, OnbeatError
from onbeat._core.records import Progress, Run, node_name
from onbeat._core.runtime import NO_FRAMEWORK, FrameworkHooks
from onbeat._core.time import Clock, Duration, from_epoch, to_millis
from onbeat._core.validation import checked_count
from onbeat._policy.flow_control import partition_of
from onbeat._policy.keys import passes_state_on
from onbeat._policy.run_meta import batch_id_of, parameter_of, read_meta, shard_of
from onbeat._policy.transitions import StopCause
from onbeat._runner.arguments import Codec
from onbeat._runner.steps import Steps
from onbeat._shared.batch_handle import Batch, BatchSource
from onbeat.stores.protocols import Store

if TYPE_CHECKING:
    from sqlalchemy import Connection
    from sqlalchemy.ext.asyncio import AsyncConnection

P = ParamSpec("P")
T = TypeVar("T")

_MOST_PROGRESS = 10**18

# The run that the current thread or coroutine is serving.
active_run: ContextVar["RunContext"] = ContextVar("onbeat_run")


class StopSignal(Struct, eq=False):
    """The engine's request that a handler stop, and whether the handler has noticed it."""

    cause: StopCause | None = None
    reason: str = ""
    noticed: bool = False
    # The monotonic time at which to kill a process, because its run is about to pass on.
    kill_at: float = math.inf
    # The task that a stop cancels, while the handler is a coroutine that it awaits.
    task: asyncio.Task[Any] | None = None
    _event: Event | None = None
    # It also guards the rest of the attempt, since a lock is costly to make for each run.
    lock: Lock = field(default_factory=Lock)
    _is_final: bool = False

    def send(self, cause: StopCause, reason: str | None = None) -> bool:
        """Tell the handler to stop. It returns False if an earlier cause still holds."""
        with self.lock:
            # A lapsed lease may yet be renewed, so if unnoticed it must not hide a real cause.
            is_unnoticed_lapse = self.cause is StopCause.LEASE and not self.noticed
            if self.cause and not (
                is_unnoticed_lapse and cause in (StopCause.TIMEOUT, StopCause.OPERATOR)
            ):
                return False
            # The reason first, because readers of `cause` take no lock.
            self.reason = reason or cause.value
            self.cause = cause
            if self._event:
                self._event.set()
        self.interrupt()
        return True

    def interrupt(self) -> None:
        """From any thread: cancel the handler's task, if it has one."""
        if task := self.task:
            with suppress(RuntimeError):  # The loop has closed.
                task.get_loop().call_soon_threadsafe(self._cancel, task)

    def _cancel(self, task: asyncio.Task[Any]) -> None:
        if self.task and self.notice():
            task.cancel()

    def notice(self) -> bool:
        """Whether there is a request to stop. If so, the handler now counts as having noticed."""
        if self.cause is None:
            return False
        with self.lock:
            self.noticed = self.cause is not None
            return self.noticed

    def withdraw_lease_stop(self) -> None:
        """Withdraw an unnoticed stop for a lapsed lease, which has now been renewed."""
        with self.lock:
            if self.cause is StopCause.LEASE and not (self.noticed or self._is_final):
                self.cause, self.reason = None, ""

    def make_final(self) -> None:
        """Keep stops from being withdrawn, for a caller that acts on them at once."""
        with self.lock:
            self._is_final = True

    def event(self) -> Event:
        """An event that a stop sets. Asking for it makes stops final.

        It is made on demand: few handlers sleep, and an event costs more than the rest of a run.
        """
        with self.lock:
            self._is_final = True
            self._event = self._event or Event()
            if self.cause:
                self._event.set()
            return self._event


class NodeServices(Protocol):
    """What a run needs from the node that runs it."""

    # For its steps and its batch.
    store: Store
    max_payload: int

    @property
    def resources(self) -> Mapping[str, Any]:
        """What the node's lifespans have yielded."""

    def codec_of(self, task: str, /) -> Codec | None:
        """The codec of a task that the node declares."""

    def load_state(self, context: "RunContext", /) -> tuple[dict[str, Any], str]:
        """Read the run's state. With it comes its JSON, by which to tell whether it has changed."""

    def transaction(self, context: "RunContext", /) -> AbstractContextManager["Connection"]:
        """Open the transaction of `RunContext.transaction`."""

    def atransaction(
        self, context: "RunContext", /
    ) -> AbstractAsyncContextManager["AsyncConnection"]:
        """Open the transaction of `RunContext.atransaction`."""

    def waiting_for(
        self, context: "RunContext", task: tuple[str, ...], /
    ) -> AbstractContextManager[object]:
        """A block in which the handler only waits for a run of the task with these names."""

    def is_draining(self) -> bool:
        """Whether the node is on standby or shutting down. It must be cheap."""


class Attempt(Struct, eq=False):
    """What the engine and the runner share about one attempt of a run.

    The handler sees it only through a `RunContext`.
    """

    # The record as this node claimed it.
    run: Run
    # The job's name, and then its aliases.
    names: tuple[str, ...]
    # How the engine tells the handler to stop.
    stop: StopSignal
    # The node's clock, which is a fake one under a test harness.
    clock: Clock
    # The node, or its proxy in an isolated child.
    services: NodeServices
    # Whether the job has a timeout.
    timed: bool = False
    # The job's `retries`.
    retries: int = 0
    # What a framework such as Django does around the application's code. The pool sets it.
    framework: FrameworkHooks = NO_FRAMEWORK
    # Whether it is a dataflow run, which cannot use `transaction()`.
    is_dataflow: bool = False

    # `RunContext.state`, or None until the handler looks at it.
    state: dict[str, Any] | None = None
    # The state's JSON when it was loaded. An unchanged state is not saved.
    stored_state: str = ""
    # What `preload_state` read, or the error that it met.
    preloaded: tuple[dict[str, Any], str] | Exception | None = None

    # None until the handler begins one.
    steps: Steps | None = None

    # Whether the handler has entered `transaction()`.
    transacted: bool = False
    # Whether that block has ended without an exception, so that the commit is being tried.
    completing: bool = False
    # Whether the transaction has completed the run, so that the engine need not.
    completed: bool = False
    # The run's failure, if the handler may have committed that transaction without the run.
    stray_commit: Exception | None = None
    # The monotonic start and end of the wait for a transaction, which the timeout leaves out.
    wait: tuple[float, float] = (0.0, 0.0)

    # The latest `Progress`, as text.
    progress: str | None = None
    # The output and the result of a command or an HTTP call, which are kept however it ends.
    output: str | None = None
    result: str | None = None
    # Whether its log records are being added to `output`.
    keeps_logs: bool = False
    # Why the handler did nothing: its lock was held, or a dataflow job's hours were over.
    skip_reason: str | None = None

    @property
    def keeps_state(self) -> bool:
        """Whether the state passes to a later run, which it does not for a task without a key."""
        return passes_state_on(self.run)


class RunContext:
    """The run in progress, as `current_run()` returns it.

    It says which run this is, carries `state` from one run to the next, and tells the handler when
    to stop. onbeat cannot interrupt a thread, so a long handler should call `check` or `sleep` now
    and then. If it finishes without noticing the request to stop, its own outcome counts.

    >>> from onbeat import current_run
    >>> from onbeat.testing import fake_run
    >>> def count_runs():
    ...     run = current_run()
    ...     run.check()
    ...     run.state["runs"] = run.state.get("runs", 0) + 1
    >>> with fake_run(state={"runs": 2}) as run:
    ...     count_runs()
    ...     run.state
    {'runs': 3}

    A handler has noticed once `cancelled` was true, a call has raised `Cancelled`, or its coroutine
    or process was interrupted. If it has not, its `FailForGood` or an exception in `fail_on`
    stands, and so does `RetryLater` unless an operator cancelled the run. Any other exception is
    put down to the cause of the stop, unless that was a lapsing lease.

    A lease is lapsing when the node could not renew it for four fifths of `node_timeout`. If it is
    renewed before a plain function has noticed, the request is withdrawn, unless the attempt is
    isolated or has used `sleep`. If the node has been reaped meanwhile, the store refuses the
    outcome, and no listener or metric hears of it.
    """

    __slots__ = ("_attempt",)

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def __repr__(self) -> str:
        return f"<run {self.id} of {self.job!r}, due {self.due.isoformat()}>"

    @property
    def id(self) -> str:
        """The run's id. It is the same on every attempt, so it can serve as an idempotency key."""
        return self._attempt.run.id

    @property
    def job(self) -> str:
        """The name of the job or task."""
        return self._attempt.names[0]

    @property
    def due(self) -> datetime:
        """The scheduled instant, in UTC, however late the run is."""
        return from_epoch(self._attempt.run.due)

    @property
    def attempt(self) -> int:
        """The number of this attempt, counted from 1."""
        return self._attempt.run.attempt

    @property
    def last_attempt(self) -> bool:
        """Whether the run has no retry left, so that a failure now is final."""
        return self._attempt.run.failures >= self._attempt.retries

    @property
    def token(self) -> int:
        """A fencing token: higher than that of any earlier claim in the namespace."""
        return self._attempt.run.token

    @property
    def node(self) -> str:
        """The name of this node."""
        return node_name(self._attempt.run.node or "")

    @property
    def key(self) -> str | None:
        """The key that a task was enqueued or scheduled with, or None."""
        return self._attempt.run.key

    @property
    def partition(self) -> str | None:
        """The partition of a task's run, or None."""
        return partition_of(self._attempt.run)

    @property
    def arguments(self) -> dict[str, Any]:
        """A task's arguments by parameter name, with any defaults. A scheduled job has none."""
        run = self._attempt.run
        codec = self._attempt.services.codec_of(run.job)
        return codec.arguments(run.payload) if codec and run.payload else {}

    @property
    def meta(self) -> dict[str, Any]:
        """What the call was given as `using(meta=...)`, or an empty dict."""
        return msgspec.json.decode(read_meta(self._attempt.run.meta).user_meta or "{}", type=dict)

    @property
    def resources(self) -> Mapping[str, Any]:
        """What the scheduler's `lifespan` has yielded on this node."""
        return self._attempt.services.resources

    @property
    def shard(self) -> int:
        """The number of this run's shard, counted from 0."""
        return shard_of(self._attempt.run)

    @property
    def shards(self) -> int:
        """How many shards the run's window has. It is 1 for a job that is not sharded."""
        return self._attempt.run.shards

    @property
    def parameter(self) -> Any:
        """This shard's entry in `shards=[...]`, or None."""
        return parameter_of(self._attempt.run)

    @property
    def failed_shards(self) -> list[int]:
        """In an `after_window` hook, the shards that did not succeed."""
        return list(read_meta(self._attempt.run.meta).failed)

    @property
    def state(self) -> dict[str, Any]:
        """A dict of JSON data that passes from one run to the next.

        Changes are saved if the run succeeds. A value that would come back different, such as a
        date or a tuple, fails the run. Each shard and each key has its own state, and a task
        without a key starts with an empty one.
        """
        attempt = self._attempt
        if attempt.state is None:
            if isinstance(attempt.preloaded, Exception):
                raise attempt.preloaded
            attempt.state, attempt.stored_state = attempt.preloaded or attempt.services.load_state(
                self
            )
        return attempt.state

    @property
    def batch(self) -> Batch | None:
        """The batch that has this run as its `then` or as a member, or None."""
        if not (batch_id := batch_id_of(self._attempt.run)):
            return None
        services = self._attempt.services
        source = batch_source(
            lambda: services.store,
            lambda: nullcontext(services.store),
            self._attempt.clock,
            services.codec_of,
        )
        return Batch(batch_id, source)

    def step(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `function` and store its result, or return what an earlier attempt has stored.

        A step that is cut short before its result is stored runs again. The result is rebuilt from
        the function's return annotation, as a task's is.

        Stored steps outlast `RetryLater`, a failover and an operator's retry, and work in scheduled
        and isolated jobs too. A step that has raised may be tried again under its name. Steps are
        deleted with their run, or by a sweep some time after it has aged out of the history.

        Raises:
            Cancelled: The run is told to stop, and the step has not begun.
            FailForGood: The result would not come back the same from JSON.
            LeaseLost: The run has passed to another node, and the result was not stored.
            ConfigError: Another step of this attempt has the name, the attempt has used
                `transaction()`, or the caller or the function is a coroutine, which needs `astep`.
        """
        if inspect.iscoroutinefunction(function) or (self._attempt.stop.task and _on_event_loop()):
            raise ConfigError(
                f"step({name!r}) cannot serve a coroutine; use `await run.astep(...)`"
            )
        with self._steps().begin(name, function) as step:
            if not step.load():
                step.save(function(*args, **kwargs))
            return cast(T, step.result)

    @overload
    async def astep(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    @overload
    async def astep(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    async def astep(
        self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """The same as `step`, for a coroutine. A plain function is called on a thread."""
        with self._steps().begin(name, function) as step:
            if not await asyncio.to_thread(step.load):
                call = partial(function, *args, **kwargs)
                is_plain = not inspect.iscoroutinefunction(function)
                result = (
                    await asyncio.to_thread(call_with_thread_hooks, call) if is_plain else call()
                )
                result = await result if inspect.isawaitable(result) else result
                await asyncio.to_thread(step.save, result)
            return step.result

    def _steps(self) -> Steps:
        attempt = self._attempt
        if attempt.transacted:
            raise ConfigError("transaction() completes the run, so put every step before it")
        # Its handler's threads may begin their first steps together.
        with attempt.stop.lock:
            store, limit = attempt.services.store, attempt.services.max_payload
            attempt.steps = attempt.steps or Steps(
                attempt.run, store, attempt.clock, limit, self.check
            )
            return attempt.steps

    def progress(self, done: int, total: int | None = None) -> None:
        """Tell operators that `done` of `total` units of work are finished.

        It is cheap, because the store is told about once a second. It raises `ConfigError` unless
        both are whole numbers from 0 up; `total` may also be None.
        """
        checked_count(done, "done", least=0, most=_MOST_PROGRESS)
        if total is not None:
            checked_count(total, "total", least=0, most=_MOST_PROGRESS)
        earlier = Progress.read(self._attempt.progress)
        self._attempt.progress = earlier._replace(done=done, total=total).text

    @property
    def cancelled(self) -> bool:
        """Whether the run has been told to stop, as by a timeout, an operator or a shutdown.

        A handler that reads True here counts as having noticed the request.
        """
        return self._attempt.stop.notice()

    def check(self) -> None:
        """Raise `Cancelled` if the run has been told to stop."""
        if self.cancelled:
            raise Cancelled(self._attempt.stop.reason)

    def transaction(self) -> AbstractContextManager["Connection"]:
        """Open a transaction on the store's database that also completes the run.

        The `with` block gets an SQLAlchemy connection. Leaving it commits the handler's writes and
        the run's success together, so use it once in an attempt, and last.

        A task's result comes too late to be kept, so `result()` raises `RunFailed`. It gives None
        if the function is declared `-> None`, or has no `return` with a value.

        The handler waits while `max_transactions` blocks are open, or the database refuses to
        connect. That uses no retry and none of the `timeout`, and ends if the run is told to stop.

        For a partial rollback, use `connection.begin_nested()`. An ORM `Session` that is bound to
        the connection is flushed when it is closed or the block ends. If the commit fails, so does
        the attempt, even if you catch the error. If a `StoreError` hides a commit that did land,
        the run is complete and is not tried again.

        A `COMMIT`, and DDL on MySQL, are refused. If the handler ends the transaction in another
        way, as through the raw driver or a stored procedure, its writes may have committed. The run
        then fails for good, even if you catch the error. That is found out as the block ends, so a
        crash, a lost connection or a deadlock before then can hide it, and the run is tried again.

        Raises:
            FailForGood: The handler has ended the transaction itself, perhaps by a commit.
            LeaseLost: The run has passed to another node, and nothing was written.
            ConfigError: The store is not an SQL one, the attempt has used it already, the run is
                isolated or a dataflow, or the caller is a coroutine, which needs `atransaction`.
        """
        self._refuse_dataflow()
        # At an `await` in the block, another run would block the loop and wait for this one.
        if self._attempt.stop.task and _on_event_loop():
            raise ConfigError(
                "transaction() would block the event loop, and an await inside it can deadlock; "
                "use `async with current_run().atransaction()`"
            )
        return self._attempt.services.transaction(self)

    def atransaction(self) -> AbstractAsyncContextManager["AsyncConnection"]:
        """The same as `transaction`, for a coroutine. It needs the extra `onbeat[asyncio]`.

        The `async with` block gets an SQLAlchemy `AsyncConnection`, to which an `AsyncSession` can
        be bound. It is one of onbeat's own connections, so it needs no async driver.

        A task's calls inside the block are part of it, also through `asyncio.to_thread`. A timeout
        or a cancellation ends the statement in progress, but on MySQL waits for it.
        """
        self._refuse_dataflow()
        return self._attempt.services.atransaction(self)

    def _refuse_dataflow(self) -> None:
        if self._attempt.is_dataflow:
            raise ConfigError(
                "transaction() completes the run, and a dataflow run has many batches; "
                "use a transaction of your own for each"
            )

    def sleep(self, duration: Duration) -> None:
        """Wait for a `timedelta`, a number of seconds, or text such as "5m".

        Raises:
            Cancelled: The run is told to stop, which ends the wait at once.
            ConfigError: The duration is invalid, or the caller is a coroutine, which should use
                `asyncio.sleep`.
        """
        seconds = to_millis(duration, "duration") / 1000
        if self._attempt.stop.task and _on_event_loop():
            raise ConfigError(
                "sleep() would block the event loop; use `await asyncio.sleep(...)`, "
                "which is cancelled when the run is told to stop"
            )
        self._attempt.clock.wait(self._attempt.stop.event(), seconds)
        self.check()


def _on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def current_run() -> RunContext:
    """Return the run that the calling handler is serving.

    >>> from datetime import UTC, datetime
    >>> from onbeat import Scheduler, current_run
    >>> from onbeat.testing import Harness
    >>> app, seen = Scheduler("memory://"), []
    >>> @app.cron("0 8 * * *", name="report")
    ... def report():
    ...     seen.append(f"{current_run().job} for {current_run().due}")
    >>> with Harness(app, start=datetime(2030, 1, 7, 7, 59, tzinfo=UTC)) as cluster:
    ...     cluster.advance("2m")
    >>> seen
    ['report for 2030-01-07 08:00:00+00:00']

    Raises:
        OnbeatError: The caller is not in a run. A thread that a handler starts is in the run only
            if it is given the handler's context, as by `contextvars.copy_context().run`.
    """
    try:
        return active_run.get()
    except LookupError:
        raise OnbeatError(
            "current_run() was called outside a run; it works in a handler that onbeat started, "
            "and in threads that are given its context (contextvars.copy_context().run)"
        ) from None


def batch_source(
    store: Callable[[], Store],
    changing: Callable[[], AbstractContextManager[Store]],
    clock: Clock,
    codec_of: Callable[[str], Codec | None],
) -> BatchSource:
    """What a batch's handle needs. Results of a task that has no codec here are plain JSON data."""

    def decode_result(task: str, text: str) -> Any:
        codec = codec_of(task)
        return codec.decode_result(text) if codec else msgspec.json.decode(text)

    @contextmanager
    def waiting_for(tasks: tuple[str, ...]) -> Iterator[Callable[[], None]]:
        if caller := active_run.get(None):
            with attempt_of(caller).services.waiting_for(caller, tasks):
                yield caller.check
        else:
            yield lambda: None

    return BatchSource(store, changing, clock, decode_result, waiting_for)


def attempt_of(context: RunContext) -> Attempt:
    """The engine's side of a run in progress, which is no part of the public API."""
    return context._attempt


def preload_state(context: RunContext) -> None:
    """Read `state` now, so that it will not block. A failure concerns only a handler that looks."""
    attempt = attempt_of(context)
    try:
        attempt.preloaded = attempt.services.load_state(context)
    except Exception as error:
        attempt.preloaded = error


def call_with_thread_hooks(work: Callable[[], T]) -> T:
    """Call `work` inside the framework's hooks, on a thread that the run started or borrowed."""
    with attempt_of(current_run()).framework.of_thread():
        return work()


def run_coroutine(
    context: RunContext, awaitable: Awaitable[Any], task: asyncio.Task[Any] | None = None
) -> Coroutine[Any, Any, Any]:
    """Await the application's code. A stop cancels it, but not the framework's tidying up.

    `task` is the current one, if the caller has it at hand.
    """
    attempt = context._attempt
    if attempt.framework is NO_FRAMEWORK:
        return interruptibly(attempt.stop, awaitable, task)
    return _in_framework(attempt, awaitable)


async def _in_framework(attempt: Attempt, awaitable: Awaitable[Any]) -> Any:
    async with attempt.framework.of_coroutine():
        return await interruptibly(attempt.stop, awaitable)


async def interruptibly(
    stop: StopSignal, awaitable: Awaitable[Any], task: asyncio.Task[Any] | None = None
) -> Any:
    """Await `awaitable`, and cancel the current task if `stop` is sent meanwhile."""
    stop.task = task or asyncio.current_task()
    # A stop that was sent just before the line above found nothing to cancel.
    if stop.cause:
        stop.interrupt()
    try:
        return await awaitable
    finally:
        stop.task = None


def run_variables(run: RunContext) -> dict[str, str]:
    """What a command gets as `ONBEAT_*` variables, and an HTTP call as `Onbeat-*` headers."""
    return {
        "JOB": run.job,
        "RUN_ID": run.id,
        "DUE": run.due.isoformat(),
        "ATTEMPT": str(run.attempt),
        "SHARD": str(run.shard),
        "SHARDS": str(run.shards),
        "PARAMETER": _parameter_text(run),
    }


def sharding_context(run: RunContext) -> str:
    """The run in the JSON form that ElasticJob gives. It is ASCII, so it fits a header."""
    fields = {
        "jobName": run.job,
        "taskId": "@-@".join([run.job, str(run.shard), "READY", run.node]),
        "shardingTotalCount": run.shards,
        "jobParameter": "",
        "shardingItem": run.shard,
    }
    if run.parameter is not None:
        fields["shardingParameter"] = _parameter_text(run)
    return json.dumps(fields, separators=(",", ":"))


def _parameter_text(run: RunContext) -> str:
    if (parameter := run.parameter) is None:
        return ""
    return parameter if isinstance(parameter, str) else json.dumps(parameter, separators=(",", ":"))
