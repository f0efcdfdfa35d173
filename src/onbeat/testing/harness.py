"""`Harness`: an application's cluster inside one test, under a fake clock."""

import asyncio
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from difflib import get_close_matches
from functools import partial
from typing import Literal, Self, TypeVar

from onbeat._app.scheduler import Scheduler
from onbeat._core.errors import ConfigError, OnbeatError, StoreError, short_repr
from onbeat._core.placement import checked_labels
from onbeat._core.time import Duration, from_epoch, to_epoch, to_millis
from onbeat._core.validation import checked_count, checked_name, checked_positive, checked_switch
from onbeat._engine.outcomes import label
from onbeat._engine.pools import Execution
from onbeat._engine.service import log
from onbeat.admin import Admin
from onbeat.admin.records import RunRecord
from onbeat.stores import NamespaceHandle, StoreTarget, url_of
from onbeat.stores.protocols import all_jobs
from onbeat.testing.simulation.driver import JumpingSimulation
from onbeat.testing.simulation.lifespans import NodeLifespan
from onbeat.testing.simulation.node import SteppedNode
from onbeat.testing.simulation.patching import Patch

T = TypeVar("T")

_ALL_RUNS = 10_000_000
_ERRORS_SHOWN = 3


class HarnessNode:
    """One node of a `Harness`, as its `nodes` and `add_node` give it.

    Pass it, or its name, to the harness's `kill`, `stop`, `freeze` and `thaw`.

    Attributes:
        name: Such as "node-1". It is the `node` of the runs that this node takes.

    >>> from onbeat import Scheduler
    >>> from onbeat.testing import Harness
    >>> with Harness(Scheduler("memory://"), nodes=2) as cluster:
    ...     first, second = cluster.nodes
    ...     cluster.kill(second)
    ...     print(first.name, first.state, second.state)
    node-1 running killed
    """

    def __init__(self, name: str, stepped: SteppedNode) -> None:
        self.name = name
        self._stepped = stepped
        self._killed = False

    def __repr__(self) -> str:
        return f"<node {self.name!r}, {self.state}>"

    @property
    def state(self) -> Literal["running", "frozen", "stopping", "stopped", "killed"]:
        """What the node is doing. It is "stopping" from `Harness.stop` until it has left."""
        engine = self._stepped.engine
        if self._killed:
            return "killed"
        if engine.heartbeat.left.is_set():
            return "stopped"
        if self._stepped.frozen:
            return "frozen"
        return "running" if engine.node_state.grace_ends is None else "stopping"


class Harness:
    """Runs an application as a cluster inside one test, under a fake clock.

    The nodes are the real engine, on a store of their own; the application's is never opened.
    Time stands still, and nothing runs, until the test moves it with `advance`.

    Use it in a `with` block, once. Inside the block, the application's tasks, locks and `admin` use
    the harness's store and clock, and a call that would wait, such as `handle.result()`, moves the
    clock instead. When the block ends, handlers that are still running get `Cancelled`, and the
    application is restored. If the block raises, the handlers' errors are added to its exception.

    In a coroutine, use `async with`, and `aadvance` and the other `a...` calls. Coroutine handlers
    and lifespans then run on the test's own loop, and can use its pools and clients.

    Only handlers see fake time; the timers of the test and of lifespans are real. While a coroutine
    handler awaits a socket or a library's thread, the fake clock stands still. It moves on after
    half a real second without an answer, or after ten on the test's loop, so that the handler's
    timeout can fire. In a plain `with` block, let any handler that an `a...` call has started end
    inside the block. Without a `timeout`, `result()` gives up after a fake year.

    On a memory store, `connection=` takes an SQLAlchemy connection or session, and follows its
    commits and savepoints, also under `join_transaction_mode="create_savepoint"`. On an SQL store,
    handlers take turns at `transaction()`, and killing a node rolls its transactions back. A node
    waits five seconds for the test's locks, and on SQLite any uncommitted write is such a lock.

    A separate `Locks` uses the harness's store only if one of its locks is on a job or task.

    The harness jumps over time in which nodes would only poll, so a test's cost follows its number
    of runs, and not the time that it covers.

    Args:
        app: The application's scheduler.
        store: The URL of a PostgreSQL, MySQL or SQLite database, in which `connection=` and
            `transaction()` then work as in production. The harness uses a namespace of its own
            there, and deletes it at the end. By default the store is in memory.
        start: The fake time at the beginning, as an aware datetime. The default is now.
        nodes: How many nodes to begin with, from 0 to 1,000.
        raise_errors: Whether `advance` stops at a handler's exception, and raises it. Otherwise the
            attempt fails as in production, and the exception is kept in `errors`.

    Raises:
        ConfigError: An argument is not valid. Entering the block raises it if the application is
            started or in another harness, or if this harness was entered before.
        Exception: Entering the block raises whatever a lifespan raises as it opens.

    >>> from datetime import UTC, datetime
    >>> from onbeat import Scheduler
    >>> from onbeat.testing import Harness
    >>> app = Scheduler("memory://")
    >>> @app.cron("0 8 * * *")
    ... def send_report():
    ...     pass
    >>> with Harness(app, start=datetime(2030, 1, 7, tzinfo=UTC)) as cluster:
    ...     cluster.advance("2d")
    ...     [(run.due.day, run.state) for run in cluster.runs("send_report")]
    [(7, 'succeeded'), (8, 'succeeded')]
    """

    def __init__(
        self,
        app: Scheduler,
        *,
        store: "StoreTarget | None" = None,
        start: datetime | None = None,
        nodes: int = 3,
        raise_errors: bool = False,
    ) -> None:
        self._app = _checked_app(app)
        self._store = None if store is None or url_of(store).scheme == "memory" else store
        # All the runs, as they were when an SQL store's were deleted.
        self._last_runs: list[RunRecord] | None = None
        start = datetime.now(UTC).replace(microsecond=0) if start is None else start
        self._epoch = to_epoch(start, "start")
        self._first_nodes = checked_count(nodes, "nodes", least=0, most=1000)
        self._raise_errors = checked_switch(raise_errors, "raise_errors")
        self._entered: JumpingSimulation | None = None
        self._nodes: list[HarnessNode] = []
        # Each handler's exception, with words for its attempt; and how many `advance` has passed.
        self._errors: list[tuple[str, BaseException]] = []
        self._errors_seen = 0

    def __enter__(self) -> Self:
        self._begin()
        try:
            self._patch.add(self._app)
            self._start_nodes()
        except BaseException:
            self._close()
            raise
        return self

    async def __aenter__(self) -> Self:
        simulation = self._begin()
        simulation.stays_on_borrowed = True
        try:
            simulation.borrow_loop()
            await self._apatch(self._app)
            await self._drive(self._start_nodes)
        except BaseException:
            await self._aclose()
            raise
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        report = self._error_report(excluding=error)
        await self._aclose()
        if error is not None and report:
            error.add_note(report)

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        report = self._error_report(excluding=error)
        self._close()
        if error is not None and report:
            error.add_note(report)

    @property
    def now(self) -> datetime:
        """The fake time, in UTC."""
        return from_epoch(self._entered.now() if self._entered else self._epoch)

    @property
    def admin(self) -> Admin:
        """An `Admin` on the harness's store. A memory store can be read after the block too.

        Raises:
            ConfigError: The harness has not begun, or has ended and deleted its SQL rows.
        """
        if self._last_runs is not None:
            self._check_live()
        handle = NamespaceHandle("memory://", self._app._store_handle.namespace, 1)
        handle.opened = self._simulation.store
        return Admin._on(handle)

    @property
    def nodes(self) -> list[HarnessNode]:
        """The nodes that have been neither killed nor stopped, oldest first."""
        return [node for node in self._nodes if node.state not in ("killed", "stopped")]

    @property
    def errors(self) -> list[BaseException]:
        """What handlers have raised, oldest first, including in attempts that were retried."""
        return [error for _, error in self._errors]

    def advance(self, duration: Duration) -> None:
        """Move the clock on, and do all that is due up to and including the new time.

        With `raise_errors`, it stops at a handler's exception, and raises that.

        Args:
            duration: Such as "90s", a `timedelta` or a number of seconds. 0 does what is due now.

        Raises:
            ConfigError: The duration is not valid, or the harness has not begun or has ended. Or
                the call would block the event loop that a handler needs; use `aadvance`.
            StoreError: An SQL store did not answer, as when the test's transaction has locked it.
            OnbeatError: A handler called it, or work keeps coming without the clock moving.

        >>> from onbeat import Scheduler
        >>> from onbeat.testing import Harness
        >>> app = Scheduler("memory://")
        >>> @app.task
        ... def cancel_unpaid(order: int):
        ...     print("cancelling", order)
        >>> with Harness(app) as cluster:
        ...     handle = cancel_unpaid.using(delay="30m").enqueue(42)
        ...     cluster.advance("29m")
        ...     print(handle.status())
        ...     cluster.advance("1m")
        pending
        cancelling 42
        """
        self._live_simulation.run_for(to_millis(duration, "duration"), self._must_raise)
        if self._must_raise():
            attempt, error = self._errors[self._errors_seen]
            self._errors_seen = len(self._errors)
            error.add_note(f"Raised in {attempt}")
            raise error

    def advance_to(self, instant: datetime) -> None:
        """Like `advance`, but up to and including an instant, which is an aware datetime.

        Raises:
            ConfigError: The instant is naive or before `now`, or the harness has not begun or has
                ended.
        """
        if (millis := to_epoch(instant, "instant") - self._live_simulation.now()) < 0:
            raise ConfigError(
                f"instant={instant.isoformat()} is before now, {self.now.isoformat()}; "
                "the clock only moves forward"
            )
        self.advance(millis / 1000)

    def runs(self, job: str | None = None) -> list[RunRecord]:
        """List the runs in every state, the earliest `due` first. Nothing is ever pruned.

        Args:
            job: The name of a job or task, to list only its runs.

        Raises:
            ConfigError: There is no such job, or the harness has not begun.
        """
        if self._last_runs is None:
            runs = self.admin.runs(job=job, limit=_ALL_RUNS)
        else:
            runs = [run for run in self._last_runs if job in (None, run.job)]
        if job is not None and not runs:
            self._check_job(job)
        return sorted(runs, key=lambda run: (run.due, run.job, run.shard, run.id))

    def add_node(
        self,
        app: Scheduler | None = None,
        *,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        capacity: float | None = None,
    ) -> HarnessNode:
        """Start a node, do what is due now, and return the node.

        Args:
            app: Another release of the application, as in a deploy. The default is the harness's.
            name: The default is "node-" and the node's number.
            labels: The node's labels, in place of the application's.
            capacity: The node's capacity, in place of the application's.

        Raises:
            ConfigError: An argument is not valid, a live node has that name, `app` is started or in
                another harness, or this harness has not begun or has ended.
            Exception: Whatever a lifespan raises as it opens.
        """
        node = self._add(self._app if app is None else _checked_app(app), name, labels, capacity)
        self.advance(0)
        return node

    def kill(self, node: HarnessNode | str) -> None:
        """End a node, given itself or by name, as SIGKILL would.

        Its handlers go no further, and the other nodes notice after `node_timeout`.

        Raises:
            ConfigError: There is no such live node, or the harness has not begun or has ended.

        >>> from onbeat import Scheduler, current_run
        >>> from onbeat.testing import Harness
        >>> app = Scheduler("memory://")
        >>> @app.task(failover=True)
        ... def export():
        ...     current_run().sleep("1m")
        >>> with Harness(app, nodes=2) as cluster:
        ...     handle = export.enqueue()
        ...     cluster.advance("10s")
        ...     cluster.kill(cluster.runs()[0].node)
        ...     cluster.advance("2m")
        ...     [(run.state, run.attempt) for run in cluster.runs()]
        [('succeeded', 2)]
        """
        found = self._find(node)
        found._killed = found._stepped.frozen = True
        self._simulation.turns.roll_back(found._stepped)

    def stop(self, node: HarnessNode | str) -> None:
        """Stop a node, given itself or by name, as SIGTERM would.

        An idle node leaves at once, and a busy one drains as time moves.

        Raises:
            ConfigError: There is no such live node, or the harness has not begun or has ended.
        """
        self._find(node)._stepped.begin_stop()
        self.advance(0)

    def freeze(self, node: HarnessNode | str) -> None:
        """Suspend a node, given itself or by name, as SIGSTOP would.

        The node and its handlers stand still until `thaw`.

        Raises:
            ConfigError: There is no such live node, or the harness has not begun or has ended.
        """
        self._find(node)._stepped.frozen = True

    def thaw(self, node: HarnessNode | str) -> None:
        """Let a frozen node go on, as SIGCONT would, and do what is due now.

        Raises:
            ConfigError: There is no such live node, or the harness has not begun or has ended.
        """
        self._find(node)._stepped.frozen = False
        self.advance(0)

    async def aadvance(self, duration: Duration) -> None:
        """The same as `advance`, for a coroutine.

        >>> import asyncio
        >>> from onbeat import Scheduler
        >>> from onbeat.testing import Harness
        >>> app = Scheduler("memory://")
        >>> @app.task
        ... async def remind():
        ...     await asyncio.sleep(3600)
        ...     print("an hour later")
        >>> async def test():
        ...     async with Harness(app) as cluster:
        ...         await remind.aenqueue()
        ...         await cluster.aadvance("1h")
        >>> asyncio.run(test())
        an hour later
        """
        await self._drive(partial(self.advance, duration))

    async def aadvance_to(self, instant: datetime) -> None:
        """The same as `advance_to`, for a coroutine."""
        await self._drive(partial(self.advance_to, instant))

    async def aadd_node(
        self,
        app: Scheduler | None = None,
        *,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        capacity: float | None = None,
    ) -> HarnessNode:
        """The same as `add_node`, for a coroutine."""
        if app is not None:
            self._check_live()
            await self._apatch(_checked_app(app))
        add = partial(self.add_node, app, name=name, labels=labels, capacity=capacity)
        return await self._drive(add)

    async def astop(self, node: HarnessNode | str) -> None:
        """The same as `stop`, for a coroutine."""
        await self._drive(partial(self.stop, node))

    async def athaw(self, node: HarnessNode | str) -> None:
        """The same as `thaw`, for a coroutine."""
        await self._drive(partial(self.thaw, node))

    def _begin(self) -> JumpingSimulation:
        if self._entered:
            raise ConfigError("a harness can be entered only once; make a new one")
        self._entered = JumpingSimulation(self._epoch, self._store)
        self._patch = Patch(self._entered)
        return self._entered

    def _start_nodes(self) -> None:
        if sql := self._simulation.sql:
            sql.begin()
        for _ in range(self._first_nodes):
            self._add(self._app, None, None, None)
        self.advance(0)

    async def _apatch(self, app: Scheduler) -> None:
        """Patch on the thread that has the framework's connections, which handlers borrow."""
        if started := app._framework.start_blocking(partial(self._patch.add, app)):
            await started
        else:
            self._patch.add(app)

    async def _drive(self, call: Callable[[], T]) -> T:
        if asyncio.get_running_loop() is self._live_simulation.loop:
            raise OnbeatError("a handler cannot move the clock; use asyncio.sleep()")
        return await self._simulation.borrow_loop().drive(call)

    @property
    def _simulation(self) -> JumpingSimulation:
        """The simulation, which may have ended."""
        if not self._entered:
            raise ConfigError("the harness has not begun; write `with Harness(app) as cluster:`")
        return self._entered

    @property
    def _live_simulation(self) -> JumpingSimulation:
        """The simulation, which must not have ended."""
        self._check_live()
        return self._simulation

    def _check_live(self) -> None:
        if self._simulation.timeline.closed:
            raise ConfigError("the harness has ended; do this inside its `with` block")

    def _add(
        self,
        app: Scheduler,
        name: str | None,
        labels: Mapping[str, str] | None,
        capacity: float | None,
    ) -> HarnessNode:
        simulation = self._live_simulation
        number = len(self._nodes) + 1
        name = f"node-{number}" if name is None else checked_name(name, "name")
        if any(node.name == name for node in self.nodes):
            raise ConfigError(f"there is already a node {name!r}; give another name=")
        settings = replace(app._settings, node_name=name)
        if labels is not None:
            settings = replace(settings, labels=checked_labels(labels))
        if capacity is not None:
            settings = replace(settings, capacity=checked_positive(capacity, "capacity"))
        self._patch.add(app)
        # Once for each application, and not for each of its nodes.
        if not any(each.local_jobs == app._registry.local_jobs for each in simulation.nodes):
            for warning in app._registry.unknown_names():
                log.warning("%s", warning)
        stepped = SteppedNode(
            simulation,
            simulation.store,
            app,
            settings,
            # The ids of runs come from it, and all of a database's namespaces share those.
            seed=f"{simulation.sql.namespace if simulation.sql else ''}{number}",
            on_error=self._record_error,
            turns=simulation.turns,
        )
        if app._lifespans:
            lifespan = NodeLifespan(simulation, app, stepped.begin_stop)
            stepped.engine.node_state.resources = lifespan.begin()
            simulation.lifespans[stepped] = lifespan
        simulation.nodes.append(stepped)
        self._nodes.append(HarnessNode(name, stepped))
        return self._nodes[-1]

    def _find(self, wanted: HarnessNode | str) -> HarnessNode:
        self._check_live()
        for node in self.nodes:
            if wanted in (node, node.name):
                return node
        names = ", ".join(node.name for node in self.nodes) or "none"
        raise ConfigError(
            f"{short_repr(wanted)} is not a live node of this harness; it has {names}"
        )

    def _check_job(self, job: str) -> None:
        """Refuse an unknown name, or a misspelt one would pass for a job that has not run."""
        names = set(self._app._registry.local_jobs().names)
        if self._last_runs is None:
            names.update(each.name for each in all_jobs(self._simulation.store))
        if job not in names:
            near = get_close_matches(job, sorted(names), n=1)
            remedy = f"did you mean {near[0]!r}?" if near else "admin.jobs() lists them"
            raise ConfigError(f"there is no job {short_repr(job)}; {remedy}")

    def _record_error(self, execution: Execution, error: BaseException) -> None:
        if not self._simulation.timeline.closed:
            attempt = f"attempt {execution.run.attempt} of {label(execution.run)}"
            self._errors.append((attempt, error))

    def _must_raise(self) -> bool:
        return self._raise_errors and len(self._errors) > self._errors_seen

    def _error_report(self, excluding: BaseException | None = None) -> str:
        """Describe the handlers' errors, which often explain why a test has failed."""
        errors = [(attempt, error) for attempt, error in self._errors if error is not excluding]
        parts = [
            f"A handler raised in {attempt}:\n{''.join(traceback.format_exception(error))}"
            for attempt, error in errors[:_ERRORS_SHOWN]
        ]
        if len(errors) > _ERRORS_SHOWN:
            parts.append(f"The harness's `errors` has {len(errors) - _ERRORS_SHOWN} more.")
        return "\n".join(parts)

    def _close(self) -> None:
        # This call cannot wait for the test's loop, where handlers are left to end by themselves.
        self._simulation.release_loop()
        try:
            self._end()
        finally:
            self._patch.close()

    async def _aclose(self) -> None:
        try:
            await self._drive(self._end)
        finally:
            self._simulation.release_loop()
            self._patch.close()

    def _end(self) -> None:
        """End the nodes and the store. Handlers that unwind need the patch, so that comes later."""
        try:
            self._simulation.close()
        finally:
            if sql := self._simulation.sql:
                runs = []
                with suppress(StoreError):
                    runs = self.runs() if sql.context.is_migrated else []
                self._last_runs = runs
                sql.end()


def _checked_app(app: object) -> Scheduler:
    if not isinstance(app, Scheduler):
        raise ConfigError(f"app={short_repr(app)} is not an application; give a Scheduler")
    return app
