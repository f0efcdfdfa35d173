"""The `Scheduler`: declare jobs on it, then start it in each process that should run them."""

import asyncio
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from typing import Any, Self, TypeVar, Unpack
from zoneinfo import ZoneInfo

from onbeat._alerts import Channels, add_alert_service
from onbeat._app.application import Application, Origin, require_real_threads
from onbeat._app.decorators import JobDecorators
from onbeat._app.jobs import Jobs
from onbeat._app.settings import SchedulerOptions, node_settings, refuse_changes
from onbeat._core.errors import Cancelled, ConfigError, short_repr
from onbeat._core.forks import reset_after_fork, watched
from onbeat._core.runtime import NO_FRAMEWORK
from onbeat._core.time import Duration
from onbeat._core.validation import checked_name, refuse_unknown
from onbeat._core.values import DEFAULT_MAX_PAYLOAD
from onbeat._declarations.registry import Declaration, DeclarationSettings, Registry
from onbeat._engine.lifespan import Lifespan, LifespanFunction, checked_lifespan
from onbeat._engine.node import EngineNode, NodeThreads
from onbeat._engine.pools import real_pools
from onbeat._engine.service import log
from onbeat._engine.state import (
    DEFAULT_HISTORY_BYTES,
    DEFAULT_MAX_TRANSACTIONS,
    LeaseKeeper,
)
from onbeat._jobfiles.stored import AllowList, StoredJobBuilder
from onbeat._runner.context import RunContext, active_run, batch_source
from onbeat._runner.function import codec_of
from onbeat._shared.batch_handle import Batch
from onbeat._shared.emitter import Emitter
from onbeat.admin import Admin
from onbeat.events import Event
from onbeat.locks import Lock, Locks
from onbeat.stores import NamespaceHandle, StoreTarget
from onbeat.stores.protocols import Store
from onbeat.stores.sidecar import relayed, route_of
from onbeat.tasks import Prepared, RemoteTask, task
from onbeat.tasks.enqueueing import Key, Producer
from onbeat.triggers.inputs import read_zone

E = TypeVar("E", bound=Event)
M = TypeVar("M", bound=Callable[[RunContext], Iterator[object] | AbstractContextManager[object]])
L = TypeVar("L", bound=Callable[[], object])

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Scheduler(JobDecorators):
    """One application's jobs and tasks, and the node that runs them in this process.

    Declare jobs with `cron`, `every` and `job`, and tasks with `task`. Then start the scheduler in
    each process that should run them: with `onbeat run app.py`, `run()`, `start()`, `with app:` or
    `async with app:`. Each started scheduler is a *node*, and the nodes on one store share the
    work. Building a scheduler and declaring jobs open no socket and start no thread, and one that
    is never started can still enqueue.

    >>> from onbeat import Scheduler
    >>> app = Scheduler("memory://", timezone="Europe/Berlin")
    >>> @app.cron("0 8 * * MON-FRI")
    ... def send_daily_report() -> None: ...
    >>> @app.task
    ... def add(a: int, b: int) -> int:
    ...     return a + b
    >>> with app:
    ...     add.enqueue(2, 3).result(timeout="30s")
    5

    A duration is a `timedelta`, a number of seconds, or text such as "500ms" or "1h30m". The
    environment variables are read at the first use, so they may be set after this is built.
    So may any option, with `configure`.

    Args:
        store: A URL, such as "postgresql://db/shop", "redis://cache" or "sqlite:///jobs.db", or an
            SQLAlchemy `Engine`. The default is `$ONBEAT_STORE`. "memory://" is private to one
            process, and ends with it.
        namespace: This application's share of the store. The default is `$ONBEAT_NAMESPACE`, or
            else "default", which belongs to the first application that runs a node there. A
            namespace that you name is open to every application that names it. So name "default" to
            share that one, or to keep it after you rename your package.
        timezone: The zone of jobs that name none. The default is UTC, not the host's zone.
        workers: How many plain functions run at once, each on a thread; by default 16. Windows may
            use one more.
        async_workers: How many coroutine functions run at once; by default 256. Windows may use
            one more.
        node_timeout: How long a silent node keeps its runs; by default 10 s. A shorter time
            recovers sooner from a crash, but a pause or an outage that long interrupts live runs.
        node_name: Shown in runs and listings. The default is "host:pid".
        labels: What a job's `prefer` and `require` match, such as `{"zone": "a"}`.
        exclusive: Whether this node takes only the work that `require`s its labels or its name. It
            still fires every job's windows and reaps dead nodes. `prefer` is not enough, but an
            operator's override of `require` counts.
        capacity: This node's share of the shards, relative to other nodes'; by default 1.
        shutdown_grace: How long running handlers get when the node stops; by default 25 s. Keep it
            a few seconds under the time after which your platform kills the process.
        retire_after: How long a job's definition outlives the last node that declares it; by
            default 2 minutes.
        history: How long finished runs, and so tasks' results, are kept; by default 7 days.
        history_limit: How many finished runs the namespace keeps; by default 100,000. The job with
            the most runs loses its oldest first. Trimming starts at a tenth over the limit. It
            spares dead letters, the latest run of each job and state, and runs that ended in the
            last five minutes, so a busy cluster keeps more: at 1,000 runs a second, 300,000 and
            about a third more between trims.
        history_bytes: How many bytes of finished runs it keeps; by default 256 MiB. Arguments,
            results, errors and output count.
        max_transactions: How many handlers may be in `current_run().transaction()` at once; by
            default 5. Each holds a database connection, and the others wait.
        max_payload: The most bytes of JSON in arguments or a result; by default 1 MiB.
        carry: Context variables, such as a request's id or its tenant, whose values travel from
            each enqueue to its run. A value must be JSON data or a UUID.
        locks: A `Locks` or a URL, for `lock`. By default the locks are in the store.
        alerts: Where alerts go: one URL or several. The default is `$ONBEAT_ALERTS`.
        allow_commands: Whether this node runs the command jobs that are imported into the store;
            by default not. With True, whoever can write to the store can run commands here.
        allow_http: Patterns of the URLs that such stored jobs may call, such as
            "https://shop.internal". By default they may call none.
        allow_env: Patterns of the variables that stored HTTP jobs may read, such as "SHOP_*". By
            default they may read none. A job can send their values to any allowed URL.

    Raises:
        ConfigError: An argument is wrong. The message names it and the remedy.
    """

    def __init__(
        self,
        store: "StoreTarget | None" = None,
        *,
        namespace: str | None = None,
        timezone: str | ZoneInfo = "UTC",
        workers: int = 16,
        async_workers: int = 256,
        node_timeout: Duration = "10s",
        node_name: str | None = None,
        labels: Mapping[str, str] | None = None,
        exclusive: bool = False,
        capacity: float = 1,
        shutdown_grace: Duration = "25s",
        retire_after: Duration = "2m",
        history: Duration = "7d",
        history_limit: int = 100_000,
        history_bytes: int = DEFAULT_HISTORY_BYTES,
        max_transactions: int = DEFAULT_MAX_TRANSACTIONS,
        max_payload: int = DEFAULT_MAX_PAYLOAD,
        carry: Iterable[ContextVar[Any]] = (),
        locks: "Locks | StoreTarget | None" = None,
        alerts: str | Iterable[str] | None = None,
        allow_commands: bool = False,
        allow_http: str | Iterable[str] = (),
        allow_env: str | Iterable[str] = (),
    ) -> None:
        self._origin = Origin.of(self)
        self._application = Application(self._origin.top_level_package(), self._origin.project())
        self._registry = Registry(DeclarationSettings(), self.lock)
        self._producer = Producer(
            self._store, self._wake_node, self._check_owner, self._registry.aliases
        )
        self._remote_tasks: dict[str, RemoteTask] = {}
        self._events = Emitter()
        self._lifespans: list[LifespanFunction] = []
        self._framework = NO_FRAMEWORK
        # Whether a test harness stands in for the store.
        self._in_harness = False
        # Whether this process was forked from one in which the scheduler was started.
        self._parent_has_node = False
        self._locks_are_in_the_store = True
        self._locks: Locks | None = None
        # The running node, and the last one that was told to stop.
        self._threads: NodeThreads | None = None
        self._stopping: NodeThreads | None = None
        # Whether a stop has come since the last start began, which may be waiting for a lifespan.
        self._is_told_to_stop = False
        self._previous_signal_handlers: dict[signal.Signals, Any] = {}
        self._lifecycle_mutex = threading.Lock()
        self._locks_mutex = threading.Lock()
        self._options: SchedulerOptions = {}
        self._configure(
            {
                "store": store,
                "namespace": namespace,
                "timezone": timezone,
                "workers": workers,
                "async_workers": async_workers,
                "node_timeout": node_timeout,
                "node_name": node_name,
                "labels": labels,
                "exclusive": exclusive,
                "capacity": capacity,
                "shutdown_grace": shutdown_grace,
                "retire_after": retire_after,
                "history": history,
                "history_limit": history_limit,
                "history_bytes": history_bytes,
                "max_transactions": max_transactions,
                "max_payload": max_payload,
                "carry": carry,
                "locks": locks,
                "alerts": alerts,
                "allow_commands": allow_commands,
                "allow_http": allow_http,
                "allow_env": allow_env,
            }
        )
        reset_after_fork(self)

    def __repr__(self) -> str:
        namespace = self._store_handle.given_namespace
        suffix = f", namespace {namespace!r}" if namespace else ""
        return f"<Scheduler on {self._store_handle}{suffix}>"

    @property
    def admin(self) -> Admin:
        """An `Admin`, which reads and changes this application's cluster. It needs no node."""
        return Admin._on(self._store_handle, lambda: self.locks)

    @property
    def locks(self) -> Locks:
        """This application's `Locks`: those that were given, or else ones in its store."""
        with self._locks_mutex:
            return self._locks or self._use_locks(self._locks_on_the_store())

    def configure(self, **options: Unpack[SchedulerOptions]) -> None:
        """Change any of the options that `Scheduler` takes, once the settings are known.

        Jobs and tasks that are already declared follow.

        >>> from onbeat import Scheduler
        >>> app = Scheduler()
        >>> app.configure(store="memory://", timezone="Europe/Berlin")

        Raises:
            ConfigError: An option is wrong, and none was changed; or the scheduler has already
                used its store or been started, and an option differs from what it was then.
        """
        refuse_unknown(options, SchedulerOptions.__annotations__)
        locks_were_used = self._locks and self._locks._store_handle.was_used
        if self._store_handle.was_used or self._in_harness or locks_were_used:
            refuse_changes(self._options, options)
        else:
            self._configure(options)

    def include(self, *jobs: Jobs) -> None:
        """Add the jobs and tasks of each `Jobs`, and any that are declared on it later.

        Raises:
            ConfigError: One of them does not fit with this scheduler's, as when two share a name.
        """
        for each in jobs:
            if not isinstance(each, Jobs):
                raise ConfigError(f"include() got {short_repr(each)}; give a Jobs object")
            each._add_to(self)

    def remote(self, name: str) -> RemoteTask:
        """Return a task that another program declares, by its name. See `RemoteTask`."""
        if checked_name(name, "name") not in self._remote_tasks:
            self._remote_tasks[name] = RemoteTask(name, self)
        return self._remote_tasks[name]

    def lock(
        self,
        name: str,
        *,
        at_most: Duration | None = None,
        at_least: Duration | None = None,
        keep_alive: bool | None = None,
        wait: Duration = 0,
    ) -> Lock:
        """Describe a named lock, for a job's `lock=`, as a decorator, or for use in `with`.

        This is short for `app.locks.lock(...)`; see `Locks.lock` for the arguments. A job needs no
        lock to run once for each window, only to keep out other code, such as a Java service.

        >>> from onbeat import Scheduler
        >>> app = Scheduler("memory://")
        >>> @app.cron("0 8 * * *", lock=app.lock("sendDailyReport", at_most="5m", at_least="4m"))
        ... def send_daily_report() -> None: ...
        """
        return self.locks.lock(
            name, at_most=at_most, at_least=at_least, keep_alive=keep_alive, wait=wait
        )

    def on(self, kind: type[E]) -> Callable[[Callable[[E], object]], Callable[[E], object]]:
        """Register the decorated function as a listener for a class from `onbeat.events`.

        A listener is a plain function that takes the event. One for a base class, such as
        `RunEvent`, hears all its kinds. If it raises, that is logged and changes nothing. Most
        events are heard on a thread of their own, but `RunStarting` and those of locks are heard
        where they happen, so a slow listener delays that work.

        >>> from onbeat import Scheduler
        >>> from onbeat.events import LockAcquired
        >>> app = Scheduler("memory://")
        >>> @app.on(LockAcquired)
        ... def show(event: LockAcquired) -> None:
        ...     print("took", event.name)
        >>> with app.lock("export"):
        ...     pass
        took export

        Raises:
            ConfigError: `kind` is not an event class, or the listener is not a plain function.
        """
        return self._events.on(kind)

    def middleware(self, function: M) -> M:
        """Wrap every attempt in this function, which takes the run and yields once.

        It may return a context manager instead. The first that is added is the outermost.
        Middleware cannot swallow the handler's exception, and its own is only logged.

        >>> from onbeat import Scheduler
        >>> from onbeat.testing import Harness
        >>> app = Scheduler("memory://")
        >>> @app.middleware
        ... def announce(run):
        ...     print("starting", run.job)
        ...     yield  # The handler runs here, and its exception is raised here.
        >>> @app.task
        ... def ping() -> None: ...
        >>> with Harness(app):
        ...     ping.enqueue().result()
        starting ping

        Raises:
            ConfigError: The function is async. A plain one wraps coroutine handlers too.
        """
        self._events.add_middleware(function)
        return function

    def lifespan(self, function: L) -> L:
        """Have each node open its shared clients and pools with this generator, plain or async.

        It runs up to its `yield` before the node's first claim, and the rest after its last run.
        It may yield a dict, which handlers find in `current_run().resources`. An async one runs on
        the handlers' loop. If it raises before the `yield`, the node does not start. Several
        lifespans open in the order of their declaring, and close in reverse.

        A plain one runs on a thread of its own. Lifespans get what is left of `shutdown_grace` to
        close, and at least two seconds. If one ends while the node is running, as when a task in
        its `TaskGroup` fails, the node stops and `stalled()` names it.

        >>> from onbeat import Scheduler, current_run
        >>> app = Scheduler("memory://")
        >>> @app.lifespan
        ... async def resources():
        ...     yield {"greeting": "hello"}
        ...     print("closed")
        >>> @app.task
        ... def greet() -> str:
        ...     return current_run().resources["greeting"]
        >>> with app:
        ...     print(greet.enqueue().result(timeout="30s"))
        hello
        closed

        Raises:
            ConfigError: The function does not yield or takes arguments, or a node is running.
        """
        if self._threads:
            raise ConfigError("this scheduler is already started; declare its lifespan first")
        self._lifespans.append(checked_lifespan(function))
        return function

    def enqueue_many(self, calls: Iterable[Prepared], *, connection: object = None) -> int:
        """Enqueue a stream of `task.prepare(...)` calls, and return how many.

        Each batch of up to 1,000 is stored whole or not at all. An error has a note of how many
        calls were enqueued before it. See `Prepared` for an example.

        Args:
            calls: Any iterable but an async one. It may mix this scheduler's tasks.
            connection: Your own transaction, as in `Task.using`, for the calls that name none.

        Raises:
            ConfigError: An item is not a prepared call of one of this scheduler's tasks.
            StoreError: The last batch may or may not have been stored.
        """
        return task.enqueue_many(self._producer, calls, connection)

    async def aenqueue_many(self, calls: Iterable[Prepared], *, connection: object = None) -> int:
        """The same as `enqueue_many`, for a coroutine."""
        return await self._producer.awaited(
            lambda chosen: self.enqueue_many(calls, connection=chosen), connection
        )

    def batch(
        self,
        calls: Iterable[Prepared],
        *,
        then: Prepared | None = None,
        key: Key | None = None,
        connection: object = None,
    ) -> Batch:
        """Enqueue a stream of `task.prepare(...)` calls as one batch. See `Batch` for an example.

        Members start while later calls are still being read. A call may have the options of
        `using`, except `on_conflict="keep"`, `max_delay` and `unique_for`.

        A batch and its results are kept as long as the run of its `then`, or else of its last call,
        and for at least five minutes after its end. One that never gets its last call is abandoned:
        at once if the producer raised, and after ten minutes if it was killed. Cancelling such a
        batch frees its key, and its `then` never runs.

        Args:
            calls: Any iterable but an async one. It may mix this scheduler's tasks.
            then: A call to enqueue once, when every member has ended, in whatever way. Its handler
                finds the batch in `current_run().batch`. Its `delay` counts from the end of the
                batch. It is enqueued within 200 ms of that, but if the last member never ran or its
                node died just afterwards, it can take half a `node_timeout` for every 50 unfinished
                batches. A dead letter that is retried later changes the counts, and does not
                enqueue it again.
            key: While a batch with this key is kept, that one is returned. If its producer died
                halfway, it is given the rest of the calls, which must be the same as before.
            connection: Your own transaction, as in `Task.using`.

        Raises:
            ConfigError: An item is not a prepared call of one of this scheduler's tasks, or has an
                option under which another run could stand for it.
            StoreError: Some of the calls may have been stored. With a `key`, it is safe to repeat.
        """
        return self.get_batch(task.make_batch(self._producer, calls, then, key, connection))

    async def abatch(
        self,
        calls: Iterable[Prepared],
        *,
        then: Prepared | None = None,
        key: Key | None = None,
        connection: object = None,
    ) -> Batch:
        """The same as `batch`, for a coroutine."""
        return await self._producer.awaited(
            lambda chosen: self.batch(calls, then=then, key=key, connection=chosen), connection
        )

    def get_batch(self, batch_id: str) -> Batch:
        """Return the handle of the batch with this id, which may have been made in any process."""
        handlers, producer = self._registry.local_jobs().handlers, self._producer
        source = batch_source(
            producer.store, producer.changing, producer.clock, partial(codec_of, handlers)
        )
        return Batch(checked_name(batch_id, "batch_id"), source)

    def start(self) -> None:
        """Start a node on background threads, and return after its first try at joining.

        If the store is away, the node logs that and keeps trying. A node that is still running when
        the program exits is stopped then. A forked child inherits no node.

        Raises:
            ConfigError: The scheduler is already started or has no store, a task could never be
                enqueued, or the default namespace belongs to another application.
            StoreError: The store answers, but onbeat cannot keep its promises on it.
            Exception: Whatever a lifespan raises as it opens.
        """
        self._is_told_to_stop = False
        # A `stop()` from another thread, while a lifespan is opening.
        with suppress(Cancelled):
            self._start(None)

    def stop(self) -> None:
        """Take no more work, give running handlers `shutdown_grace` to end, and leave the cluster.

        This waits for the node to stop, unless a handler calls it. It does nothing if the scheduler
        is not started, and the scheduler may be started again.
        """
        self._is_told_to_stop = True
        with self._lifecycle_mutex:
            # Remembered, so that a second caller also waits for the end.
            threads = self._stopping = self._threads or self._stopping
            self._threads = None
        if threads:
            # A handler cannot wait for its own end.
            threads.stop(wait=active_run.get(None) is None)

    def stalled(self) -> list[str]:
        """List what has made no progress for three `node_timeout`s, such as "planner".

        The list is empty while the node is healthy or not started. This does no I/O, so it suits a
        liveness probe.
        """
        return list(threads.stalled()) if (threads := self._threads) else []

    def run(self) -> None:
        """Run a node until SIGINT, SIGTERM or `stop()`. A second signal cuts the grace short.

        It calls `gc.freeze()`, so that garbage collections skip the objects that exist at its
        start, and stay short.

        Raises:
            ConfigError: The caller is not the main thread, or as for `start`.
            StoreError: As for `start`.
        """
        if threading.current_thread() is not threading.main_thread():
            raise ConfigError(
                "run() waits for signals, so call it in the main thread, or use start()"
            )
        # A signal handler may interrupt any code, and this queue is safe to use from one.
        signals: SimpleQueue[int] = SimpleQueue()
        self._refuse_second_start()
        self._is_told_to_stop = False

        def on_signal(number: int, _frame: object) -> None:
            self._is_told_to_stop = True
            signals.put(number)

        self._previous_signal_handlers = {
            number: signal.signal(number, on_signal) for number in _STOP_SIGNALS
        }
        try:
            threads = self._start(None)
            try:
                threads.serve(signals)
            finally:
                self.stop()
        except Cancelled:
            if not self._is_told_to_stop:
                raise
        finally:
            self._restore_signals()

    def __enter__(self) -> Self:
        """Start a node, which is stopped when the block ends."""
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        """Start a node whose coroutine handlers run on the calling loop, not on a private one."""
        self._is_told_to_stop = False
        loop = asyncio.get_running_loop()
        starting = asyncio.ensure_future(asyncio.to_thread(self._start, loop))
        try:
            await asyncio.shield(starting)
        except asyncio.CancelledError:
            # No `__aexit__` follows, so the node must not be left to start.
            self._is_told_to_stop = True
            await asyncio.wait([starting])
            if not (starting.cancelled() or starting.exception()):
                await asyncio.to_thread(self.stop)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.stop)

    @property
    def _alerts(self) -> Channels:
        """Those that were given, or else those in `$ONBEAT_ALERTS` as it is now."""
        return Channels.checked(self._options["alerts"])

    def _configure(self, changes: SchedulerOptions) -> None:
        """Apply these options on top of the earlier ones. An error leaves everything as it was."""
        # An iterator could not be read a second time.
        given: Any = {k: tuple(v) if isinstance(v, Iterator) else v for k, v in changes.items()}
        options: SchedulerOptions = self._options | given
        settings, timezone = node_settings(options), read_zone(options["timezone"]).key
        allow_list = AllowList.checked(
            options["allow_commands"], options["allow_http"], options["allow_env"]
        )
        if options["alerts"] is not None:
            Channels.checked(options["alerts"])
        handle = NamespaceHandle(options["store"], options["namespace"], settings.deadline)
        own_locks = self._checked_locks(options["locks"]) if "locks" in changes else None
        self._registry.configure(DeclarationSettings(timezone, settings.max_payload, settings.beat))

        if not self._options:
            self._store_handle = handle
        elif changes.keys() & {"store", "namespace", "node_timeout"}:
            self._store_handle.become(handle)
        if "locks" in changes or ("store" in changes and self._locks_are_in_the_store):
            self._move_locks(own_locks, options["store"])
        self._options, self._settings, self._allow_list = options, settings, allow_list
        producer = self._producer
        producer.timezone, producer.max_payload = timezone, settings.max_payload
        producer.carry = settings.carry

    def _checked_locks(self, locks: "Locks | StoreTarget | None") -> Locks | None:
        if not isinstance(locks, Locks):
            return None if locks is None else Locks(locks)
        if self._locks and locks is not self._locks:
            raise ConfigError(
                "locks= is a Locks, whose settings cannot reach the locks that this scheduler has "
                "already described; give it before the first app.lock(), or give a URL"
            )
        return locks

    def _move_locks(self, own: Locks | None, store: "StoreTarget | None") -> None:
        """Use these locks, or else the store's. The locks that are already described follow."""
        self._locks_are_in_the_store = own is None
        if self._locks and self._locks is not own:
            self._locks._redirect(own._store_handle.given if own else store)
        elif own and not self._locks:
            self._use_locks(own)

    def _current_producer(self) -> Producer:
        return self._producer

    def _has_producer(self, producer: Producer) -> bool:
        return producer is self._producer

    def _is_running(self) -> bool:
        """Whether a lifespan or handlers may be running, here or in the parent of this fork."""
        threads, is_starting = self._threads or self._stopping, self._lifecycle_mutex.locked()
        return is_starting or self._parent_has_node or bool(threads and not threads.has_ended)

    def _location(self) -> object:
        return self._store_handle.target, self._store_handle.namespace

    def _start(
        self, loop: asyncio.AbstractEventLoop | None, give_up: Callable[[], bool] = lambda: False
    ) -> NodeThreads:
        """Start a node. Coroutine handlers run on `loop`, or else on a loop of the node's own.

        While a lifespan opens, `give_up` is asked often. It or a `stop()` raises `Cancelled`.
        """
        with self._lifecycle_mutex:
            self._refuse_second_start()
            self._check_ready()
            alerts = self._alerts
            for warning in self._registry.unknown_names():
                log.warning("%s", warning)
            store = relayed(self._store_handle.use())
            node = EngineNode(
                store,
                self._settings,
                self._registry.local_jobs,
                self._events,
                pools=real_pools(loop, self._framework),
                build_stored_job=self._stored_job_builder(),
                before_joining=lambda: self._application.claim(self._store_handle),
            )
            node.node_state.lease_keeper = LeaseKeeper(route_of(store))
            if alerts:
                add_alert_service(node, self.admin, alerts)
            threads = NodeThreads(node, Lifespan(list(self._lifespans), self._framework))
            threads.open_lifespan(lambda: self._is_told_to_stop or give_up())
            self._threads = threads
            threads.start()
        if node.heartbeat.refusal:
            self.stop()
            raise node.heartbeat.refusal
        return threads

    def _refuse_second_start(self) -> None:
        if self._threads:
            raise ConfigError("this scheduler is already started; stop it first")

    def _check_ready(self) -> None:
        require_real_threads()
        self._registry.check()
        if self._origin.module == "__main__" and self._origin.file is not None:
            self._check_script(self._origin.file.name)

    def _check_script(self, file_name: str) -> None:
        """Catch a script whose jobs have landed on a second import of it, or on no scheduler."""
        jobs = set(self._registry.local_jobs().jobs)
        for other in watched(Scheduler):
            module = other._origin.module
            # Apart from its module, an origin is the place in the source that built the scheduler.
            is_second_import = module != "__main__" and other._origin[1:] == self._origin[1:]
            if is_second_import and (missing := set(other._registry.local_jobs().jobs) - jobs):
                raise ConfigError(
                    f"{file_name} runs as a script and is also imported as {module!r}, so "
                    f"there are two schedulers, and this one lacks the job {min(missing)!r}; "
                    f"run `onbeat run {module}`, or build the scheduler in a module of its own"
                )
        if not jobs and not self._allow_list:
            log.warning("this node has no jobs yet; import the modules that declare them")

    def _store(self) -> Store:
        return self._store_handle.use()

    def _check_owner(self, store: Store) -> None:
        """Raise `ConfigError` if the default namespace belongs to another application."""
        # A scheduler with no jobs can only enqueue another application's, and means to.
        if not (self._in_harness or self._registry.is_empty):
            self._application.check(self._store_handle, store)

    def _stop_now(self) -> None:
        """Stop with no grace, even if a stop is under way."""
        if threads := self._threads or self._stopping:
            threads.end_grace()
        self.stop()

    def _stored_job_builder(self) -> StoredJobBuilder | None:
        """What builds the stored jobs that this node allows, or None if it allows none."""
        if not self._allow_list:
            return None
        return StoredJobBuilder(
            self._allow_list, self._settings.beat, self.lock, self._locks_are_in_the_store
        )

    def _restore_signals(self) -> None:
        while self._previous_signal_handlers:
            number, handler = self._previous_signal_handlers.popitem()
            signal.signal(number, handler or signal.SIG_DFL)

    def _wake_node(self, planned: bool) -> None:
        if threads := self._threads:
            threads.nudge(planned)

    def _replace_jobs(self, source: str, declarations: Iterable[Declaration]) -> None:
        """Replace the jobs that came from `source`, as when a jobs file is reloaded."""
        self._registry.replace(source, declarations)
        if threads := self._threads:
            threads.redeclare()

    def _redirect(self, store: str | None, namespace: str | None) -> None:
        """Change the store or the namespace, as the command line's flags and Django's tests do."""
        current = self._store_handle
        if store is not None:
            self._options["store"] = store
        if namespace is not None:
            self._options["namespace"] = namespace
        if store is not None or namespace is not None:
            self._store_handle = NamespaceHandle(
                current.given if store is None else store,
                current.given_namespace if namespace is None else namespace,
                self._settings.deadline,
            )
        if store is not None and self._locks and self._locks_are_in_the_store:
            self._locks._redirect(store)

    def _locks_on_the_store(self) -> Locks:
        return Locks(self._store_handle.target if self._store_handle.is_resolved else None)

    def _use_locks(self, locks: Locks) -> Locks:
        """Make these the scheduler's locks, and pass their events to its listeners."""
        locks.on(Event)(self._events.emit)
        self._locks = locks
        return locks

    def _after_fork(self) -> None:
        # A child that kept the signal handlers of `run()` could not be terminated.
        self._restore_signals()
        self._parent_has_node = self._threads is not None
        self._threads = self._stopping = None
        self._lifecycle_mutex = threading.Lock()
        self._locks_mutex = threading.Lock()
