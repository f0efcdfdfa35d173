"""`Jobs`: a module's jobs and tasks, declared without a scheduler."""

from typing import Any, NamedTuple, Protocol, cast
from weakref import WeakSet

from onbeat._app.decorators import JobDecorators
from onbeat._core.errors import ConfigError
from onbeat._core.time import Duration
from onbeat._core.validation import checked_name
from onbeat._declarations.registry import DeclarationSettings, Registry
from onbeat.locks import Lock, Locks
from onbeat.locks.lock import LeaseSource
from onbeat.tasks.enqueueing import Producer


class Includer(Protocol):
    """What `Jobs` needs of a `Scheduler` that includes it."""

    _producer: Producer
    _registry: Registry
    _in_harness: bool

    @property
    def locks(self) -> Locks: ...

    def _is_running(self) -> bool: ...

    def _location(self) -> object: ...


class Jobs(JobDecorators):
    """Jobs and tasks that are declared before there is a scheduler, as in a module of their own.

    It has a scheduler's decorators, and `Scheduler.include` adds all that they declare. Its tasks
    can then be enqueued, and its jobs get that scheduler's time zone.

    >>> from onbeat import Jobs, Scheduler
    >>> billing = Jobs(prefix="billing.")
    >>> @billing.task(retries=5)
    ... def charge(invoice: int) -> None: ...
    >>> app = Scheduler("memory://")
    >>> app.include(billing)
    >>> charge.name, charge.enqueue(7).status()
    ('billing.charge', 'pending')

    Several schedulers may include it, as when each test calls the application's factory. A task is
    then enqueued with the one that is running or in a harness, or else with the last to include it.

    Args:
        prefix: Text that goes before each name, also one that is given as `name=`. The names in
            `aliases`, `after` and `on_failure` are whole ones, and get no prefix.
    """

    def __init__(self, *, prefix: str = "") -> None:
        self._prefix = prefix if prefix == "" else checked_name(prefix, "prefix")
        self._registry = Registry(DeclarationSettings(), self.lock, is_includable=True)
        self._schedulers: WeakSet[Includer] = WeakSet()
        self._latest: Includer | None = None
        self._lease_source = cast(LeaseSource, _SchedulersLocks(self))

    def __repr__(self) -> str:
        return f"<Jobs {self._prefix!r}>" if self._prefix else "<Jobs>"

    def lock(
        self,
        name: str,
        *,
        at_most: Duration | None = None,
        at_least: Duration | None = None,
        keep_alive: bool | None = None,
        wait: Duration = 0,
    ) -> Lock:
        """Describe a lock among those of the scheduler that includes this. See `Locks.lock`.

        Without `at_most` and `at_least`, it has ten minutes and zero.
        """
        described = Locks("memory://").lock(
            name, at_most=at_most, at_least=at_least, keep_alive=keep_alive, wait=wait
        )
        return Lock(self._lease_source, name, described._fixed, described._config)

    def _add_to(self, scheduler: Includer) -> None:
        scheduler._registry.include(self._registry)
        self._schedulers.add(scheduler)
        self._latest = scheduler

    def _scheduler(self) -> Includer:
        """The scheduler that the tasks and locks now use."""
        if not self._latest:
            raise ConfigError(
                f"{self!r} is in no scheduler yet, so its tasks and locks have no store; "
                "call app.include() with it first"
            )
        if len(self._schedulers) == 1:
            return self._latest
        schedulers = list(self._schedulers)
        if tested := [each for each in schedulers if each._in_harness]:
            return self._latest if self._latest in tested else tested[0]
        running = [each for each in schedulers if each._is_running()]
        if len({each._location() for each in running}) > 1:
            raise ConfigError(
                f"{self!r} is in several running schedulers, which have different stores or "
                "namespaces; choose one, and enqueue with its remote(name)"
            )
        return running[0] if running else self._latest

    def _current_producer(self) -> Producer:
        return self._scheduler()._producer

    def _has_producer(self, producer: Producer) -> bool:
        return any(each._producer is producer for each in self._schedulers)


class _SchedulersLocks(NamedTuple):
    """Stands in for the `Locks` of whichever scheduler the jobs use."""

    jobs: Jobs

    def __getattr__(self, name: str) -> Any:
        return getattr(self.jobs._scheduler().locks, name)
