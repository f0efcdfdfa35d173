"""`fake_run`: a `current_run()` for calling a handler as a plain function."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import datetime
from random import SystemRandom
from threading import Event
from typing import TYPE_CHECKING, Any

from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.records import Run, new_run_id
from onbeat._core.time import Clock, to_epoch
from onbeat._core.validation import checked_count, checked_name, checked_switch
from onbeat._core.values import DEFAULT_MAX_PAYLOAD
from onbeat._policy.flow_control import queue_in_partition
from onbeat._policy.run_meta import RunMeta, encode_meta
from onbeat._policy.transitions import StopCause
from onbeat._runner.carry import checked_meta
from onbeat._runner.context import Attempt, RunContext, StopSignal, active_run
from onbeat.stores.memory.data import Data
from onbeat.stores.memory.store import MemoryStore
from onbeat.stores.protocols import Store, StoreOptions
from onbeat.tasks import enqueueing

if TYPE_CHECKING:
    from sqlalchemy import Connection
    from sqlalchemy.ext.asyncio import AsyncConnection

_MOST = 10**9


class _NoWaitClock(Clock):
    """The real time, except that a wait returns at once."""

    is_real = False

    def wait(self, event: Event, seconds: float) -> None:
        pass


class _FakeServices:
    """Stands in for the node, with the state and the connection that the test gave."""

    max_payload = DEFAULT_MAX_PAYLOAD

    def __init__(
        self, run: Run, state: dict[str, Any], resources: Mapping[str, Any], connection: Any
    ) -> None:
        self.resources = resources
        # It holds the run, so that steps can be stored.
        data = Data()
        data.put(run)
        self.store: Store = MemoryStore(data, StoreOptions())
        self._state = state
        self._connection = connection

    def codec_of(self, task: str) -> None:
        return None

    def load_state(self, context: RunContext) -> tuple[dict[str, Any], str]:
        return self._state, ""

    def waiting_for(self, _: RunContext, task: tuple[str, ...]) -> AbstractContextManager[None]:
        return nullcontext()

    def is_draining(self) -> bool:
        return False

    def transaction(self, context: RunContext) -> nullcontext[Any]:
        if self._connection is None:
            raise ConfigError("transaction() has no database here; give fake_run a connection=")
        return nullcontext(self._connection)

    atransaction = transaction


class _FakeRun(RunContext):
    """A run whose `parameter`, `batch` and `arguments` are the objects that the test gave."""

    given_parameter: Any = None
    given_batch: Any = None
    given_arguments: Mapping[str, Any] | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.given_arguments or {})

    @property
    def batch(self) -> Any:
        return self.given_batch

    @property
    def parameter(self) -> Any:
        return self.given_parameter


@contextmanager
def fake_run(
    *,
    job: str = "job",
    due: datetime | None = None,
    attempt: int = 1,
    last_attempt: bool = True,
    key: enqueueing.Key | None = None,
    partition: enqueueing.Key | None = None,
    shard: int = 0,
    shards: int | None = None,
    parameter: object = None,
    batch: object = None,
    arguments: Mapping[str, Any] | None = None,
    meta: Mapping[str, Any] | None = None,
    resources: Mapping[str, Any] | None = None,
    state: dict[str, Any] | None = None,
    cancelled: bool = False,
    connection: "Connection | AsyncConnection | None" = None,
) -> Iterator[RunContext]:
    """Make `current_run()` work inside a `with` block, with no scheduler, store or node.

    A test can then call a handler as a plain function. The block is given the run, whose `sleep`
    returns at once.

    Args:
        job: The job's name.
        due: The scheduled instant, as an aware datetime. The default is now.
        attempt: The attempt's number, from 1.
        last_attempt: Whether the run has no retry left.
        key: The key of a task's run.
        partition: The partition of a task's run.
        shard: The run's shard, from 0.
        shards: How many shards its window has. The default is `shard + 1`.
        parameter: The shard's entry in `shards=[...]`.
        batch: Any object with what the handler reads of `current_run().batch`.
        arguments: The run's `arguments`, by parameter name.
        meta: The `meta` of its call.
        resources: What a lifespan would have yielded.
        state: The job's `state`, which the handler changes in place. The default is empty.
        cancelled: Whether the run was told to stop, so that `check` and `sleep` raise `Cancelled`.
        connection: What `transaction()` or `atransaction()` yields. Nothing is committed. Without
            one, they raise `ConfigError`.

    Raises:
        ConfigError: An argument is not valid. It is raised as the block is entered.

    >>> from onbeat import current_run
    >>> from onbeat.testing import fake_run
    >>> def count_reports():
    ...     run = current_run()
    ...     run.sleep("5m")
    ...     run.state["sent"] += 1
    >>> with fake_run(state={"sent": 4}) as run:
    ...     count_reports()
    >>> run.state
    {'sent': 5}
    """
    clock, stop = _NoWaitClock(), StopSignal()
    if shards is None:
        shards = checked_count(shard, "shard", least=0, most=_MOST) + 1
    checked_count(shards, "shards", most=_MOST)
    checked_count(shard, "shard", least=0, most=shards - 1)
    if state is not None and not isinstance(state, dict):
        raise ConfigError(f"state={short_repr(state)} is not allowed; give a dict")
    if checked_switch(cancelled, "cancelled"):
        stop.send(StopCause.OPERATOR)
    due_at = clock.wall() if due is None else to_epoch(due, "due")
    partition = None if partition is None else enqueueing.checked_partition(partition)
    run = Run(
        id=new_run_id(clock.wall(), SystemRandom()),
        job=checked_name(job, "job"),
        due=due_at,
        queue=queue_in_partition(job, "", partition, None),
        ready_at=due_at,
        state="running",
        shard=shard,
        shards=shards,
        key=None if key is None else enqueueing.checked_key(key),
        attempt=checked_count(attempt, "attempt", most=_MOST),
        token=1,
        node="node-1/0",
        meta=encode_meta(RunMeta(user_meta=checked_meta(meta))),
    )
    services = _FakeServices(run, {} if state is None else state, resources or {}, connection)
    retries = 0 if checked_switch(last_attempt, "last_attempt") else 1
    context = _FakeRun(Attempt(run, (job,), stop, clock, services, retries=retries))
    context.given_parameter, context.given_batch = parameter, batch
    context.given_arguments = arguments
    previous = active_run.set(context)
    try:
        yield context
    finally:
        active_run.reset(previous)
