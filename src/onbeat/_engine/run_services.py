"""What a handler's node gives it through `current_run()`, such as `state` and `transaction()`."""

import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import (
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib.util import find_spec
from threading import Event, Lock, RLock, get_ident
from typing import Any

import msgspec

from onbeat._core.errors import ConfigError, LeaseLost, StoreError, missing_extra
from onbeat._core.polling import through_outage
from onbeat._core.records import Run, state_bucket
from onbeat._core.threads import BlockingCalls
from onbeat._core.time import Clock
from onbeat._core.verdicts import FailForGood
from onbeat._engine.completer import Completion, OnCompleted
from onbeat._engine.outcomes import changed_state, label, run_log, with_report
from onbeat._engine.service import LogThrottle
from onbeat._engine.state import NodeState
from onbeat._policy import transitions
from onbeat._policy.keys import passes_state_on
from onbeat._policy.run_meta import state_key_of
from onbeat._policy.schedule_state import effects_of
from onbeat._runner.arguments import Codec
from onbeat._runner.context import Attempt, RunContext, attempt_of
from onbeat._runner.function import codec_of
from onbeat.stores.protocols import Store, Transaction, read_entry

# Seconds between a waiting handler's checks of whether it is told to stop.
_STOP_CHECK_INTERVAL = 0.1
_STRAY_COMMIT = (
    "the handler ended the run's transaction itself, so its writes may have committed; check them "
    "before you retry the run, and neither commit nor roll back inside transaction()"
)


class RunServices:
    """Makes the store calls that handlers ask for. It implements `NodeServices`."""

    def __init__(self, node_state: NodeState, on_completed: OnCompleted) -> None:
        self._node_state = node_state
        self._on_completed = on_completed
        self.store = node_state.store
        self.max_payload = node_state.settings.max_payload
        self._slots = TransactionSlots(node_state.settings.max_transactions, node_state.clock)
        self._throttle = LogThrottle(node_state.clock)
        # Set by the executor, which is built after this.
        self.lend_slot: Callable[[RunContext, tuple[str, ...]], AbstractContextManager[object]]

    @property
    def resources(self) -> Mapping[str, Any]:
        return self._node_state.resources

    def codec_of(self, task: str) -> Codec | None:
        lease = self._node_state.lease
        return codec_of(lease.local_jobs.handlers if lease else {}, task)

    def load_state(self, context: RunContext) -> tuple[dict[str, Any], str]:
        """Read the job's `state`, from the first of its names that has one.

        Also return the text that it need not be saved as. That is empty if the state came from an
        old name, so that a success saves it under the new one.
        """
        attempt = attempt_of(context)
        if passes_state_on(attempt.run):
            key = state_key_of(attempt.run)
            for name in attempt.names:
                if text := read_entry(self.store, state_bucket(name), key):
                    return msgspec.json.decode(text), text if name == context.job else ""
        return {}, "{}"

    @contextmanager
    def waiting_for(self, context: RunContext, task: tuple[str, ...]) -> Iterator[None]:
        """While a handler waits for a task's result, let that task use the handler's slots."""
        in_transaction = in_run_transaction(self.store)
        lend_transaction_slot = self._slots.lent() if in_transaction else nullcontext()
        with self.lend_slot(context, task), lend_transaction_slot:
            yield

    def is_draining(self) -> bool:
        """Whether the node is on standby or shutting down."""
        return self._node_state.on_standby or self._node_state.grace_ends is not None

    @contextmanager
    def transaction(self, context: RunContext) -> Iterator[Any]:
        """Yield a connection, and then commit the handler's writes with the run's success."""
        # Not at the top, because a node that never gets here need not load SQLAlchemy's ORM.
        from onbeat.stores.sql.orm_sessions import flushing_sessions

        with (
            self._completing(context) as connection,
            _joinable(_RunTransaction(self.store, connection, get_ident())),
            flushing_sessions(connection),
        ):
            yield connection
            attempt_of(context).completing = True

    @asynccontextmanager
    async def atransaction(self, context: RunContext) -> AsyncIterator[Any]:
        """The same transaction, whose blocking calls are made on a thread."""
        if not find_spec("greenlet"):
            raise missing_extra("atransaction() needs greenlet", "asyncio")
        from onbeat.stores.sql.awaiting import awaiting
        from onbeat.stores.sql.orm_sessions import flushing_sessions

        attempt = attempt_of(context)
        with BlockingCalls(attempt.framework, attempt.clock) as calls:
            async with calls.entered(self._completing(context)) as connection:
                with (
                    awaiting(connection, calls) as awaitable,
                    _joinable(_RunTransaction(self.store, connection, None)),
                    flushing_sessions(connection) as flush,
                ):
                    yield awaitable
                    attempt.completing = True
                    await awaitable.run_sync(lambda _: flush())

    @contextmanager
    def _completing(self, context: RunContext) -> Iterator[Any]:
        """Begin a transaction, yield its connection, and complete the run in it."""
        node_state, attempt = self._node_state, attempt_of(context)
        if attempt.transacted:
            raise ConfigError("transaction() completes the run, so an attempt can use it only once")
        attempt.transacted = True
        # A framework's hooks run as its transaction ends, and may raise after the commit.
        with ExitStack() as once_committed, ExitStack() as until_commit:
            wait_began = node_state.clock.monotonic()
            attempt.wait = wait_began, math.inf
            try:
                until_commit.enter_context(self._slots.held(context))
                sql = self._begin(context, until_commit)
            finally:
                attempt.wait = wait_began, node_state.clock.monotonic()
            try:
                yield sql.connection
                outcome = self._complete(attempt, sql)
            except BaseException as error:
                if sql.may_have_committed():
                    attempt.stray_commit = FailForGood(_STRAY_COMMIT)
                    # A cancellation must still pass the handler's `except Exception`.
                    if isinstance(error, Exception):
                        raise attempt.stray_commit from error
                raise
            attempt.completed = True
            once_committed.callback(self._on_completed, [Completion(attempt.run, outcome)])

    def _complete(self, attempt: Attempt, sql: Transaction) -> Run:
        """Commit the run's success with the handler's writes, and return that outcome."""
        run, now = attempt.run, self._node_state.time.now()
        codec = self.codec_of(run.job)
        remark = transitions.COMPLETED_EARLY if codec and codec.has_result else None
        outcome = with_report(transitions.succeeded(run, now, remark=remark), attempt)
        if not sql.complete(outcome, effects_of(outcome, changed_state(attempt))):
            raise LeaseLost(f"{label(run)} no longer belongs to this node; nothing was written")
        return outcome

    def _begin(self, context: RunContext, until_commit: ExitStack) -> Any:
        """Begin the transaction.

        It keeps trying, because a new attempt would repeat what the handler has done so far.
        """
        store, limit = self._node_state.store, self._node_state.settings.longest_write_lock
        attempt = attempt_of(context)

        def begin() -> Any:
            return until_commit.enter_context(attempt.framework.transaction(store, limit))

        def on_error(error: StoreError) -> None:
            if self._throttle.allows("begin"):
                run_log.warning("%s waits to begin its transaction: %s", label(attempt.run), error)
            context.check()

        return through_outage(begin, self._node_state.clock, on_error)


class TransactionSlots:
    """Bounds how many of a node's handlers are in `transaction()`, since each has a connection.

    Handlers get the slots in the order in which they ask.
    """

    def __init__(self, slots: int, clock: Clock) -> None:
        self._clock = clock
        self._lock = Lock()
        self._free = slots
        self._waiting: deque[Event] = deque()

    @contextmanager
    def held(self, context: RunContext) -> Iterator[None]:
        """Wait for a slot and hold it. Raise `Cancelled` if the run is told to stop meanwhile."""
        granted = Event()
        try:
            with self._lock:
                self._waiting.append(granted)
            self._grant()
            while not granted.is_set():
                context.check()
                self._clock.wait(granted, _STOP_CHECK_INTERVAL)
            yield
        finally:
            with self._lock:
                if not granted.is_set():
                    self._waiting.remove(granted)
            self._grant(added=1 if granted.is_set() else 0)

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Add a slot while a holder waits for a task's result, since that task may need one too."""
        self._grant(added=1)
        try:
            yield
        finally:
            self._grant(added=-1)

    def _grant(self, added: int = 0) -> None:
        """Change the number of free slots, and give those to the handlers that wait."""
        with self._lock:
            self._free += added
            while self._free > 0 and self._waiting:
                self._free -= 1
                self._waiting.popleft().set()


@dataclass
class _RunTransaction:
    """A `transaction()` or an `atransaction()` in progress, which an enqueue inside it joins."""

    store: Store
    connection: object
    # The one thread that may use the connection. With `atransaction()`, any may in its turn.
    thread: int | None
    turn: RLock = field(default_factory=RLock)


_run_transaction: ContextVar[_RunTransaction | None] = ContextVar(
    "onbeat_transaction", default=None
)


def _transaction_on(store: Store) -> _RunTransaction | None:
    current = _run_transaction.get()
    is_open = current and current.connection and current.store == store
    return current if current and is_open and current.thread in (None, get_ident()) else None


def in_run_transaction(store: Store) -> bool:
    """Whether the caller is inside a run's transaction on this store."""
    return _transaction_on(store) is not None


def run_connection(store: Store) -> AbstractContextManager[object] | None:
    """If the caller is inside a run's transaction on this store, a turn on its connection."""
    current = _transaction_on(store)
    return _turn_on(current) if current else None


@contextmanager
def _turn_on(transaction: _RunTransaction) -> Iterator[object]:
    with transaction.turn:
        if transaction.connection is None:
            raise ConfigError("the run's transaction has ended; await this call inside its block")
        yield transaction.connection


@contextmanager
def _joinable(current: _RunTransaction) -> Iterator[None]:
    """Inside the block, `run_connection` leads to this transaction."""
    outer = _run_transaction.set(current)
    try:
        yield
    finally:
        # A copy of the context may outlast the block.
        with current.turn:
            current.connection = None
        _run_transaction.reset(outer)
