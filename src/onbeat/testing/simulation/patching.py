"""Points applications at a simulation's store and clock, and back again."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

from onbeat._app.scheduler import Scheduler
from onbeat._core.errors import ConfigError
from onbeat._core.threads import Offloader
from onbeat.locks import Locks, guards
from onbeat.locks.lease import Expiring, forget_all
from onbeat.stores import StoreHandle
from onbeat.stores.memory.locks import MemoryLocks
from onbeat.stores.protocols import Store
from onbeat.stores.transactional import DeferredStore
from onbeat.testing.simulation.driver import JumpingSimulation
from onbeat.testing.simulation.timeline import FakeClock

if TYPE_CHECKING:
    from onbeat.testing.simulation.sql_transactions import SqlTransactions

T = TypeVar("T")


class Patch:
    """Makes applications use a simulation's store and clock, until `close`.

    It changes objects in place, so that an `app.admin` or a lock made earlier follows too.
    """

    def __init__(self, simulation: JumpingSimulation) -> None:
        self._store = simulation.store
        self._is_sql = simulation.sql is not None
        self._timeline = simulation.timeline
        self._clock = FakeClock(simulation)
        self._lock_provider = MemoryLocks(now=simulation.now)
        self._expiry = _SteppedExpiry(self._clock)
        self._undo = ExitStack()
        self._transactions: SqlTransactions | None = None

    def add(self, app: Scheduler) -> None:
        """Patch an application, and the locks on its jobs. It may have been added before."""
        if app._producer.clock is not self._clock:
            self._add_scheduler(app)
        for handler in app._registry.local_jobs().handlers.values():
            for guard in guards.guards_of(handler.call):
                if isinstance(guard.locks, Locks):
                    self._add_locks(guard.locks)

    def close(self) -> None:
        """Restore all that was patched."""
        self._undo.close()
        forget_all(self._clock)

    def _add_scheduler(self, app: Scheduler) -> None:
        if isinstance(app._producer.clock, FakeClock):
            raise ConfigError(f"{app!r} is in another harness; leave that one's block first")
        if app._threads:
            raise ConfigError(f"{app!r} is started; stop it, since the harness runs its nodes")
        self._add_locks(app.locks)
        self._divert(app._store_handle, self._store)
        usual = app._producer.joined
        joined = usual if self._is_sql else partial(self._joined, usual)
        self._set(app._producer, clock=self._clock, joined=joined)
        self._timeline.preambles.append(self._undo.enter_context(app._framework.lent()))
        # A web application's start-up code may call `start()` inside the test.
        self._set(app, _start=lambda loop: None, run=_refuse_to_run, _in_harness=True)

    def _joined(
        self,
        usual: Callable[[Store, object], AbstractContextManager[Store]],
        store: Store,
        connection: object,
    ) -> AbstractContextManager[Store]:
        """The store for a call with `connection=`, whose change waits for that one's commit."""
        # Django's own connections, which have an alias, are followed by its scheduler.
        if connection is None or hasattr(connection, "alias"):
            return usual(store, connection)
        # Here, so that other tests need not load SQLAlchemy.
        from onbeat.testing.simulation.sql_transactions import SqlTransactions

        self._transactions = self._transactions or SqlTransactions(self._undo)
        if transaction := self._transactions.open_on(connection):
            store = cast(Store, DeferredStore(store, transaction))
        return nullcontext(store)

    def _add_locks(self, locks: Locks) -> None:
        if locks._clock is self._clock:
            return
        if isinstance(locks._clock, FakeClock):
            raise ConfigError(f"{locks!r} is in another harness; leave that one's block first")
        self._divert(locks._store_handle, self._lock_provider)
        self._set(locks, _clock=self._clock, _expiry=self._expiry, _offloader=_InlineOffloader())

    def _divert(self, handle: "StoreHandle[Any]", opened: object) -> None:
        # Its own store stays unused, so `configure` may still choose another afterwards.
        self._set(handle, opened=opened, was_used=handle.was_used)

    def _set(self, target: object, **values: object) -> None:
        """Set attributes until `close`."""
        for name, value in values.items():
            if name in vars(target):
                self._undo.callback(setattr, target, name, getattr(target, name))
            else:
                self._undo.callback(delattr, target, name)
            setattr(target, name, value)


class _InlineOffloader(Offloader):
    """Makes each call at once, since a real thread would not follow the timeline."""

    async def run(self, call: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
        return call()


class _SteppedExpiry:
    """Notices each lease that runs out, at that moment of the fake clock."""

    def __init__(self, clock: FakeClock) -> None:
        self._clock = clock
        self._leases: set[Expiring] = set()

    def add(self, lease: Expiring) -> None:
        if lease not in self._leases:
            self._leases.add(lease)
            self._clock.spawn(lambda: self._watch(lease), "onbeat-lock-expiry")

    def discard(self, lease: Expiring) -> None:
        self._leases.discard(lease)

    def _watch(self, lease: Expiring) -> None:
        deadline = math.inf

        def changed() -> bool:
            return lease not in self._leases or lease._trusted_until != deadline

        while lease in self._leases:
            deadline = lease._trusted_until
            if (left := deadline - self._clock.monotonic()) > 0:
                self._clock.skip_until(changed, max(left, 0.001))
            else:
                self.discard(lease)
                lease._notice_loss()


def _refuse_to_run() -> NoReturn:
    raise ConfigError("run() would block for ever inside a harness; use its advance()")
