"""The jobs that an application has declared.

A registry keeps the function that builds each job, so that `include` and `configure` can build it
again under a scheduler's zone and limits.
"""

import threading
from collections.abc import Callable, Container, Iterable, Mapping
from random import Random
from typing import Any, NamedTuple
from weakref import WeakSet

from msgspec.structs import replace

from onbeat._core.actions import Action, Command
from onbeat._core.definitions import Definition, encode
from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.forks import reset_after_fork
from onbeat._core.records import new_run_id
from onbeat._core.signatures import layers_of
from onbeat._core.values import DEFAULT_MAX_PAYLOAD
from onbeat._declarations.options import lock_warning
from onbeat._engine.state import LocalJobs
from onbeat._policy.effective_definition import after_text
from onbeat._policy.upstreams import UpstreamJob, Upstreams
from onbeat._runner import tracing
from onbeat._runner.actions import HeldLock
from onbeat._runner.arguments import Codec
from onbeat._runner.function import Handler, to_completion
from onbeat._runner.isolation import isolated
from onbeat.locks import Lock, current_lease, guards
from onbeat.locks.guards import warn_caller
from onbeat.triggers.schedule import Schedule


class Declaration(NamedTuple):
    """A command or HTTP job that was read from a file or the store, and is ready to be declared."""

    name: str
    action: Action
    handler: Handler
    definition: Definition
    schedule: Schedule
    # The arguments of `Locks.lock`.
    lock: Mapping[str, Any] | None = None
    # What its `before_window` and `after_window` do. Whoever checks `action` must check these too.
    hooks: tuple[Action, ...] = ()


class DeclarationSettings(NamedTuple):
    """Those of a scheduler's options that go into its jobs."""

    timezone: str = "UTC"
    max_payload: int = DEFAULT_MAX_PAYLOAD
    # Seconds from a lapse of a node's lease until its runs pass on.
    lease_margin: float = 0


class BuiltJob(NamedTuple):
    """What a declaration in Python comes to, under some `DeclarationSettings`."""

    handler: Handler
    definition: Definition
    # None for a task.
    schedule: Schedule | None = None


class _Recipe(NamedTuple):
    """A declaration in Python, from which its job is built again under other settings."""

    build: Callable[[DeclarationSettings], BuiltJob]
    lock: Lock | None
    # The locks whose decorators stand above the declaration's.
    locks_above: tuple[guards.Decorator, ...] = ()


class _RegisteredJob(NamedTuple):
    # What the application declared, before any lock or isolation was put around it.
    function: Callable[..., Any]
    handler: Handler
    definition: Definition
    # None for a task.
    schedule: Schedule | None


class Registry:
    """The jobs and tasks of one scheduler or `Jobs`, each with its definition and its handler.

    Jobs may be added or replaced while a node runs, which declares them at its next heartbeat.
    """

    def __init__(
        self,
        settings: DeclarationSettings,
        new_lock: Callable[..., Lock],
        *,
        is_includable: bool = False,
    ) -> None:
        """A registry that `is_includable` belongs to `Jobs`, and no node runs it directly."""
        self.settings = settings
        self._new_lock = new_lock
        self.is_includable = is_includable
        # The registries that have included this one, and so get its later jobs too.
        self._includers: WeakSet[Registry] = WeakSet()
        # Each task's old names.
        self.aliases: dict[str, tuple[str, ...]] = {}
        self._recipes: dict[str, _Recipe] = {}
        self._jobs: dict[str, _RegisteredJob] = {}
        # From each name and alias to the name of its job.
        self._owners: dict[str, str] = {}
        # The `after` of each job that has one.
        self._upstreams: dict[str, tuple[str, ...]] = {}
        # Those of them with several, whose schedules are not all known yet.
        self._unchecked: dict[str, tuple[str, ...]] = {}
        # From each name that is given as `on_failure` to one of the jobs that give it.
        self._failure_tasks: dict[str, str] = {}
        self._warn: Callable[[str], None] = warn_caller
        # The names of the jobs that came from each file, or from the store.
        self._sources: dict[str, set[str]] = {}
        self._local_jobs: LocalJobs | None = None
        self._after_fork()
        reset_after_fork(self)

    @property
    def is_empty(self) -> bool:
        return not self._jobs

    def add(
        self, name: str, build: Callable[[DeclarationSettings], BuiltJob], lock: Lock | None
    ) -> None:
        """Declare one job or task. A `ConfigError` says why it does not fit with the others."""
        recipe = _Recipe(build, lock)
        self._build(name, recipe)
        guards.remember_job(self._jobs[name].function, self, name)
        for includer in self._includers:
            includer._build(name, recipe)

    def include(self, other: "Registry") -> None:
        """Add the jobs of `other`, and those that it gets later. On an error, change nothing."""
        if self not in other._includers:
            self._build_all(self._without(()), other._recipes)
            other._includers.add(self)

    def configure(self, settings: DeclarationSettings) -> None:
        """Build the jobs again under these settings or, on an error, change nothing."""
        if settings != self.settings:
            staged = self._without(self._recipes)
            staged.settings = settings
            self._build_all(staged, self._recipes)

    def _build_all(self, staged: "Registry", recipes: Mapping[str, _Recipe]) -> None:
        for name, recipe in recipes.items():
            staged._build(name, recipe)
        with self._mutex:
            self._adopt(staged)

    def _build(self, name: str, recipe: _Recipe) -> None:
        handler, definition, schedule = recipe.build(self.settings)
        self._add(name, handler, definition, recipe.lock, schedule)
        self._recipes[name] = recipe._replace(locks_above=())
        if not schedule:
            self.aliases[name] = definition.aliases
        for decorate in recipe.locks_above:
            self.add_lock(name, decorate)

    def _add(
        self,
        name: str,
        handler: Handler,
        definition: Definition,
        lock: Lock | None,
        schedule: Schedule | None,
    ) -> None:
        function = handler.function or handler.call
        if lock is not None and not isinstance(lock, Lock):
            raise ConfigError(
                f'lock={short_repr(lock)} is not a lock; write lock=app.lock("{name}")'
            )
        if handler.function and any(guards.guards_of(function)):
            raise ConfigError(
                f"job {name!r} has a lock on its function, which would skip single batches; "
                "give the job lock= instead"
            )
        if handler.action:
            definition = replace(definition, command=handler.action.summary)
        handler = self._wrapped(name, handler, definition, lock)
        with self._mutex:
            self._check_names(name, definition.aliases)
            self._check_chain(name, definition)
            self._check_on_failure(name, definition)
            job = _RegisteredJob(function, handler, definition, schedule)
            self._check_shared_windows(name, job)
            self._jobs[name] = job
            self._owners |= dict.fromkeys((name, *definition.aliases), name)
            if definition.after:
                self._upstreams[name] = definition.upstreams
            if definition.on_failure:
                self._failure_tasks[definition.on_failure] = name
            self._local_jobs = None
        self._attach_guards(name)

    def replace(self, source: str, declarations: Iterable[Declaration]) -> None:
        """Swap all the jobs of `source` for these or, on an error, change nothing."""
        declarations = list(declarations)
        with self._mutex:
            staged = self._without(self._sources.get(source, ()))
            for each in declarations:
                staged._declare(each)
            self._adopt(staged)
            self._sources[source] = {each.name for each in declarations}

    def clashes(self, source: str, declarations: Iterable[Declaration]) -> dict[str, str]:
        """The jobs to leave out for `replace` to succeed, each with the reason."""
        with self._mutex:
            staged = self._without(self._sources.get(source, ()))
        reasons = {}
        for each in declarations:
            try:
                staged._declare(each)
            except ConfigError as error:
                reasons[each.name] = str(error)
        return reasons

    def upstream_name(self, after: Callable[..., Any]) -> str:
        """The name of the job that `after` gives by its function."""
        layers = list(layers_of(after))
        names = [name for name, job in self._jobs.items() if job.function in layers]
        # Another module's `Jobs` may be included after this one, or never.
        names = names or guards.includable_jobs_of(after)
        if len(names) != 1:
            raise ConfigError(
                f"after={short_repr(after)} is the function of {len(names)} jobs; "
                "give the job's name"
            )
        return names[0]

    def check(self) -> None:
        """Raise `ConfigError` for a task that can never be enqueued. Call it after the imports."""
        for name, handler in self.local_jobs().handlers.items():
            if handler.codec:
                handler.codec.check()
                if job := self._failure_tasks.get(name):
                    _check_takes_run_id(job, name, handler.codec)

    def unknown_names(self) -> list[str]:
        """A warning for each `after` or `on_failure` that names no job here. Others may have it."""
        return [
            f"job {name!r} {relation} {other!r}, which this application does not declare"
            + self._hint_of_prefix(other)
            for name, job in self._jobs.items()
            for relation, other in (
                *(("runs after", each) for each in job.definition.upstreams),
                ("has the on_failure task", job.definition.on_failure),
            )
            if other and other not in self._owners
        ]

    def call_of(self, name: str) -> guards.Function:
        """What a run of the job calls, with its locks around it."""
        return self._jobs[name].handler.call

    def add_lock(self, name: str, decorate: guards.Decorator) -> None:
        """Put a lock around a job that is already declared."""
        _check_lockable(name, self._jobs[name].definition)
        with self._mutex:
            job = self._jobs[name]
            locked = job.handler._replace(call=decorate(job.handler.call))
            self._jobs[name] = job._replace(handler=locked)
            recipe = self._recipes[name]
            self._recipes[name] = recipe._replace(locks_above=(*recipe.locks_above, decorate))
            self._local_jobs = None
        self._attach_guards(name)
        for includer in self._includers:
            includer.add_lock(name, decorate)

    def local_jobs(self) -> LocalJobs:
        """A snapshot of the jobs for the engine. It is the same object until they change."""
        with self._mutex:
            self._local_jobs = self._local_jobs or self._new_local_jobs()
            return self._local_jobs

    def _hint_of_prefix(self, name: str) -> str:
        whole = [each for each in self._jobs if each.endswith(name)]
        return f"; did you mean {whole[0]!r}?" if whole else ""

    def _adopt(self, staged: "Registry") -> None:
        """Under the mutex: take over a copy on which a change has succeeded."""
        self.settings = staged.settings
        self._jobs = staged._jobs
        self._owners = staged._owners
        self._upstreams = staged._upstreams
        self._unchecked = staged._unchecked
        self._failure_tasks = staged._failure_tasks
        self._recipes = self._recipes | staged._recipes
        self.aliases |= staged.aliases
        self._local_jobs = None

    def _without(self, removed: Container[str]) -> "Registry":
        """A copy that lacks these jobs, on which a change can be tried."""
        copy = Registry(self.settings, self._new_lock)
        copy._jobs = {name: job for name, job in self._jobs.items() if name not in removed}
        copy._owners = {name: owner for name, owner in self._owners.items() if owner not in removed}
        copy._upstreams = {name: up for name, up in self._upstreams.items() if name not in removed}
        copy._unchecked = {name: up for name, up in self._unchecked.items() if name not in removed}
        copy._failure_tasks = {
            task: name for name, job in copy._jobs.items() if (task := job.definition.on_failure)
        }
        # The warnings were given where the jobs were declared or read.
        copy._warn = lambda _: None
        return copy

    def _declare(self, job: Declaration) -> None:
        lock = self._new_lock(**job.lock) if job.lock else None
        self._add(job.name, job.handler, job.definition, lock, job.schedule)

    def _wrapped(
        self, name: str, handler: Handler, definition: Definition, lock: Lock | None
    ) -> Handler:
        """Put the handler in its child process and its lock, if it has those."""
        function = handler.function or handler.call
        if not handler.action and not handler.function:
            # Inside the lock, which must be held until the work is really done.
            call = to_completion(function, is_coroutine=handler.pool == "coroutines")
            handler = handler._replace(call=call)
        if definition.isolate:
            handler = self._isolated(handler, name)
        if lock or any(guards.guards_of(function)):
            _check_lockable(name, definition)
        if not lock:
            return handler
        if lock._block_config.keep_alive and isinstance(handler.action, Command):
            handler = handler._replace(call=_with_held_lock(handler.call))
        # Around the child, so that the lock is released even if that is killed.
        return handler._replace(call=lock._decorate(handler.call))

    def _isolated(self, handler: Handler, name: str) -> Handler:
        def in_a_child(inner: Handler) -> Handler:
            return isolated(inner, name, self.settings.lease_margin, tracing.flush)

        hooks = {
            hook: in_a_child(handler._replace(call=call)).call
            for hook, call in (handler.hooks or {}).items()
        }
        # A command or an HTTP call can be ended as it is.
        main = handler if handler.action else in_a_child(handler)
        return main._replace(hooks=hooks)

    def _new_local_jobs(self) -> LocalJobs:
        manifest, handlers, definitions, names = {}, {}, {}, {}
        for name, owner in self._owners.items():
            job = self._jobs[owner]
            declared = job.definition if name == owner else _alias_of(owner, job.definition)
            manifest[name] = encode(declared)
            handlers[name] = job.handler
            definitions[name] = job.definition
            names[name] = (owner, *job.definition.aliases)
        return LocalJobs(manifest, handlers, definitions, names)

    def _check_names(self, name: str, aliases: tuple[str, ...]) -> None:
        if name in aliases:
            raise ConfigError(f"job {name!r} has its own name among its aliases; remove it")
        if name in self._jobs:
            raise ConfigError(f"two jobs are named {name!r}; give one of them another name=")
        for each in (name, *aliases):
            if each in self._owners:
                raise ConfigError(
                    f"jobs {self._owners[each]!r} and {name!r} both claim the name {each!r}; "
                    "an alias is a former name, which no other job may have"
                )

    def _check_chain(self, name: str, definition: Definition) -> None:
        """Refuse a job that would close a cycle of `after`, or put a task upstream of a job."""
        names = (name, *definition.aliases)
        if not definition.schedule:
            for follower, followed in self._upstreams.items():
                if not set(followed).isdisjoint(names):
                    raise _after_a_task_error(follower, name)
        # Each name in an `after`, with the chain of jobs that leads to it.
        unvisited = [(after, [name]) for after in definition.upstreams]
        visited = set()
        while unvisited:
            after, chain = unvisited.pop()
            if after in names:
                cycle = " after ".join(map(repr, [*chain, name]))
                raise ConfigError(f"{cycle} is a cycle; remove one after=")
            if (owner := self._owners.get(after)) and owner not in visited:
                visited.add(owner)
                if not (upstream := self._jobs[owner].definition).schedule:
                    raise _after_a_task_error(name, after)
                unvisited += [(each, [*chain, owner]) for each in upstream.upstreams]

    def _check_shared_windows(self, name: str, job: _RegisteredJob) -> None:
        """Refuse several upstreams that never have the same window, once all are declared."""

        def find(each: str) -> UpstreamJob | None:
            owner = name if each in (name, *job.definition.aliases) else self._owners.get(each, "")
            if not (found := job if owner == name else self._jobs.get(owner)):
                return None
            return UpstreamJob((owner,), found.schedule, found.definition.upstreams)

        for follower, names in [*self._unchecked.items(), (name, job.definition.upstreams)]:
            if len(names) < 2:
                continue
            if not (upstreams := Upstreams(names, find)).are_all_known:
                self._unchecked[follower] = names
            elif upstreams.can_share():
                self._unchecked.pop(follower, None)
            else:
                raise ConfigError(
                    f"job {follower!r} would never run {after_text(names)}, because they have no "
                    "window at the same time; give them the same schedule, or chain them"
                )

    def _check_on_failure(self, name: str, definition: Definition) -> None:
        """Refuse a scheduled job as `on_failure`, and a cycle, whose failures would never end."""
        names = (name, *definition.aliases)
        for each in names:
            if definition.schedule and (job := self._failure_tasks.get(each)):
                raise _not_a_task_error(job, each)
        chain, task = [name], definition.on_failure
        while task:
            if task in names:
                cycle = " to ".join(map(repr, [*chain, name]))
                raise ConfigError(f"on_failure leads from {cycle}, without end; remove one")
            if task not in self._owners:
                return
            chain.append(self._owners[task])
            following = self._jobs[chain[-1]].definition
            if following.schedule:
                raise _not_a_task_error(name, task)
            task = following.on_failure

    def _attach_guards(self, name: str) -> None:
        """Tell each new lock on the job whose it is, and warn if it does not suit the schedule."""
        job = self._jobs[name]
        for guard in guards.guards_of(job.handler.call):
            if name in guard.jobs:
                continue
            guard.jobs.add(name)
            if job.schedule and (warning := lock_warning(job.schedule, guard.config)):
                self._warn(f"job {name!r} has the lock {guard.name!r}, whose {warning}")

    def _after_fork(self) -> None:
        self._mutex = threading.Lock()


def _with_held_lock(command: Callable[[HeldLock], None]) -> Callable[[], None]:
    """Pass a command its lease, so that it is ended if that is lost."""

    def call() -> None:
        lease = current_lease()
        # A lease counts as lost a tenth of `at_most` before it can pass on. The command gets half
        # of that to end in.
        seconds_to_stop = lease._config.at_most / 1000 / 20
        command(HeldLock(lease.name, lambda: lease.lost, seconds_to_stop))

    return call


def _alias_of(job: str, definition: Definition) -> Definition:
    return Definition({}, alias_of=job, stored=definition.stored)


def _check_lockable(name: str, definition: Definition) -> None:
    if definition.is_split:
        raise ConfigError(
            f"job {name!r} has a lock, which its shards or hooks would take from each other; "
            "remove the lock, as each of them runs once without it"
        )


def _check_takes_run_id(job: str, task: str, codec: Codec) -> None:
    try:
        codec.encode((new_run_id(0, Random(0)),), {})
    except ConfigError:
        raise ConfigError(
            f"job {job!r} has on_failure={task!r}, which cannot be called with a run's id alone; "
            "give that task one parameter, such as run_id: str"
        ) from None


def _not_a_task_error(job: str, other: str) -> ConfigError:
    return ConfigError(
        f"job {job!r} has on_failure={other!r}, which is a scheduled job and takes no arguments; "
        "give a task"
    )


def _after_a_task_error(job: str, task: str) -> ConfigError:
    return ConfigError(
        f"job {job!r} cannot run after {task!r}, which is a task and has no windows; "
        "have that task enqueue the next one"
    )
