"""Turns the TARGET of `onbeat run` and `onbeat check` into a `Scheduler`.

A target is either a file of jobs, which `FileTarget` reads, or a Python application, which
`load_scheduler` imports. `choose_target` tells them apart.
"""

import inspect
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, Self, TextIO, TypeVar

from msgspec import Struct

from onbeat import _jobfiles
from onbeat._app.scheduler import Scheduler
from onbeat._core.errors import ConfigError
from onbeat._jobfiles import Declaration, Finding, ParsedFile, Table
from onbeat._jobfiles.stored import AllowList
from onbeat._runner.actions import can_switch_to
from onbeat.admin import Admin
from onbeat.cli.errors import describe, notice
from onbeat.triggers.inputs import read_zone

T = TypeVar("T")

_REGISTRY_SOURCE = "file"
_WEEK_SECONDS = 7 * 24 * 3600
_TARGET_FORMS = (
    "write app.py, app.py:name, pkg.module, pkg.module:name, jobs.toml or --crontab FILE"
)


class BrokenTarget(ConfigError):
    """The application's own code failed while it was loaded, which an edit of it can mend."""


class FileContents(Struct, frozen=True):
    """The jobs and the node's settings from a file that has no mistakes, with the flags applied."""

    tables: dict[str, Table]
    # Arguments for the `Scheduler`.
    node: dict[str, Any]
    # The file's name, by which its namespace knows it.
    name: str | None = None

    def scheduler(self, store: str | None, namespace: str | None) -> Scheduler:
        """Build a new `Scheduler` that has these settings and jobs."""
        scheduler = Scheduler(store, namespace=namespace, **self.node)
        scheduler._application.name = self.name
        self.apply(scheduler)
        return scheduler

    def apply(self, scheduler: Scheduler) -> None:
        """Give `scheduler` these jobs, in place of those from an earlier reading of the file."""
        scheduler._replace_jobs(_REGISTRY_SOURCE, self.declarations())

    def declarations(self) -> list[Declaration]:
        zone = self.node.get("timezone", "UTC")
        return [_jobfiles.declaration(name, table, zone) for name, table in self.tables.items()]


@dataclass(frozen=True)
class FileTarget:
    """A jobs file or a crontab, with the flags that say how to read it."""

    path: str
    is_crontab: bool
    system: bool
    any_user: bool
    flags: dict[str, Any]

    def read(self, warn: Callable[[str], None], *, to_run: bool = True) -> FileContents:
        """Read and check the file. Warnings go to `warn`, and mistakes raise `ConfigError`.

        Without `to_run`, a user that this process cannot become is only a warning, because a file
        that is merely checked may be meant for another host.
        """
        zone = self.flags.get("timezone")
        if self.is_crontab:
            reading = _jobfiles.read_crontab(self.path, system=self.system, timezone=zone)
        else:
            reading = _jobfiles.read_toml(self.path, timezone=zone)
        if not _host_is_on_utc():
            reading.refuse_unknown_zone(
                f"this host is not on UTC, so add --timezone {_host_zone() or 'ZONE'} to keep "
                "the times that its cron would, or --timezone UTC"
            )
        self._check_users(reading, to_run)
        _check_node(reading)
        for warning in reading.warnings:
            warn(f"{self.path}: {warning}")
        reading.mistakes.sort(key=lambda each: each.line or 0)
        reading.refuse_mistakes()
        if not reading.tables:
            warn(f"{self.path} has no jobs")
        labels = reading.node.get("labels", {}) | self.flags.get("labels", {})
        node = reading.node | self.flags | {"labels": labels}
        return FileContents(reading.tables, node, Path(self.path).name)

    def _check_users(self, reading: ParsedFile, to_run: bool) -> None:
        for name, table in reading.tables.items():
            for command in _commands_in(table):
                if (user := command.get("user")) is None or can_switch_to(user):
                    continue
                if self.any_user:
                    del command["user"]
                    remedy = "it runs as the node's user"
                else:
                    remedy = "run as root where that user exists, or consent with --any-user"
                text = f"this process cannot switch to the user {user!r}; {remedy}"
                findings = reading.mistakes if to_run and not self.any_user else reading.warnings
                findings.append(Finding(text, name, "user", reading.lines.get(name)))


class StoredJobsOnly(FileTarget):
    """Stands in for a file, with no jobs, when a node runs only the jobs in the store."""

    def __init__(self, flags: dict[str, Any]) -> None:
        super().__init__("the store", is_crontab=False, system=False, any_user=False, flags=flags)

    def read(self, warn: Callable[[str], None], *, to_run: bool = True) -> FileContents:
        return FileContents({}, self.flags)


class StoredJobFlags(Struct, frozen=True):
    """The `--allow-*` flags, which say which stored jobs a node may run."""

    commands: bool
    urls: list[str]
    variables: list[str]

    @classmethod
    def given(
        cls, commands: bool, urls: list[str] | None, variables: list[str] | None
    ) -> Self | None:
        """Check the flags. Return None if they allow nothing."""
        flags = cls(commands, urls or [], variables or [])
        return flags if flags._checked() else None

    def apply(self, scheduler: Scheduler) -> None:
        """Put these flags in the place of what the application's code allows."""
        scheduler._configure(
            {"allow_commands": self.commands, "allow_http": self.urls, "allow_env": self.variables}
        )

    def _checked(self) -> AllowList:
        return AllowList.checked(self.commands, self.urls, self.variables)


def choose_target(
    target: str | None,
    crontab: str | None,
    system: bool,
    any_user: bool,
    flags: dict[str, Any],
    factory: bool = False,
) -> FileTarget | str:
    """Return the jobs file or the crontab that the flags name, or else the Python target's text."""
    if (target is None) == (crontab is None):
        raise ConfigError("give either a TARGET, such as app.py or jobs.toml, or --crontab FILE")
    if system and crontab is None:
        raise ConfigError("--system says how to read a crontab; give it with --crontab FILE")
    if target is None or target.lower().endswith(".toml"):
        path = target or crontab or ""
        if factory:
            raise ConfigError(f"--factory is for a Python application, and {path} is a jobs file")
        return FileTarget(
            path, is_crontab=target is None, system=system, any_user=any_user, flags=flags
        )
    if "timezone" in flags or any_user:
        flag = "any-user" if any_user else "timezone"
        raise ConfigError(
            f"--{flag} is for jobs files and crontabs; an application sets up its own Scheduler"
        )
    return target


def _host_is_on_utc() -> bool:
    """Whether the host's zone equals UTC all year round, which London's does not."""
    coming_weeks = (time.time() + week * _WEEK_SECONDS for week in range(53))
    return all(time.localtime(instant).tm_gmtoff == 0 for instant in coming_weeks)


def _host_zone() -> str | None:
    """Return the name of the host's zone, to suggest, if it can be found."""
    with suppress(OSError, ConfigError):
        setting = os.environ.get("TZ", "").removeprefix(":") or "/etc/localtime"
        name = str(Path(setting).readlink()) if Path(setting).is_symlink() else setting
        return read_zone(name.rpartition("zoneinfo/")[2]).key
    return None


def _commands_in(table: Table) -> Iterator[Table]:
    """Yield the job's own table, and those of its hooks."""
    for each in (table, table.get("before_window"), table.get("after_window")):
        if isinstance(each, dict):
            yield each


def _check_node(reading: ParsedFile) -> None:
    """Add a mistake for each setting under `[node]` that a `Scheduler` refuses."""
    for key, value in reading.node.items():
        try:
            Scheduler("memory://", **{key: value})
        except ConfigError as error:
            reading.mistakes.append(Finding(str(error), key=f"node.{key}"))


def load_scheduler(
    target: str,
    store: str | None,
    namespace: str | None,
    *,
    factory: bool = False,
    show_warnings: bool = True,
) -> Scheduler:
    """Import the target, and return its scheduler. `store` and `namespace` win over its code.

    With `factory`, the target names a function that returns the scheduler.
    """
    source, colon, name = target.rpartition(":")
    if not colon:
        source, name = target, ""
    is_file = source.endswith(".py")
    if (colon and not _is_dotted(name)) or not (is_file or _is_dotted(source)):
        raise ConfigError(f"{target!r} is not a target; {_TARGET_FORMS}")
    if is_file and not Path(source).is_file():
        raise ConfigError(f"there is no file {Path(source).absolute()}")
    if factory and not name:
        raise ConfigError(f"--factory needs the function's name, as in {source}:create_scheduler")
    _export_flags(store, namespace)
    with _warnings_as_notices(show_warnings):
        module = _import(source, is_file)
        if factory:
            scheduler = _scheduler_from_factory(module, source, name)
        elif name:
            scheduler = _scheduler_named(module, source, name)
        else:
            scheduler = _only_scheduler(module, source)
    scheduler._redirect(store, namespace)
    return scheduler


def load_object(target: str, kind: type[T]) -> tuple[T, str, str]:
    """Import another library's object, given as `module:name` or as a module that has only one.

    Return it, with the names of its module and of itself.
    """
    source, _, name = target.partition(":")
    is_file = source.endswith(".py")
    if not (Path(source).is_file() if is_file else _is_dotted(source)):
        raise ConfigError(f"{target!r} names no module or file; write pkg.module:name")
    with _warnings_as_notices(True):
        module = _import(source, is_file)
    found = {key: each for key, each in vars(module).items() if issubclass(type(each), kind)}
    if not name and len(set(map(id, found.values()))) == 1:
        name = next(iter(found))
    with suppress(AttributeError):
        if isinstance(value := attrgetter(name)(module), kind):
            return value, module.__name__, name
    choices = " or ".join(f"{source}:{key}" for key in found)
    remedy = f"use {choices}" if choices else "name one that a module creates when it is imported"
    raise ConfigError(f"{target} is not a {kind.__name__} object; {remedy}")


def no_jobs_warning(target: str) -> str:
    return (
        f"the scheduler in {target} has no jobs; "
        "declare some with @app.cron, @app.every or @app.task, or import the modules that do"
    )


def _is_dotted(text: str) -> bool:
    return all(part.replace("-", "_").isidentifier() for part in text.split("."))


def _export_flags(store: str | None, namespace: str | None) -> None:
    """Put the flags in the environment too, which the application reads while it is imported."""
    if store is not None or namespace is not None:
        # Checked first, or a bad flag would be blamed on a line of the application.
        Admin("memory://" if store is None else store, namespace=namespace).close()
    flags = {"ONBEAT_STORE": store, "ONBEAT_NAMESPACE": namespace}
    os.environ.update({variable: value for variable, value in flags.items() if value})


def _import(source: str, is_file: bool) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    # An application that parses its arguments on import should not find ours.
    sys.argv = [source]
    try:
        with _starting_refused():
            return _import_file(Path(source).resolve()) if is_file else import_module(source)
    except (Exception, SystemExit) as error:
        if is_file or not _says_module_is_missing(error, source):
            raise BrokenTarget(f"importing {source} raised {describe(error)}") from None
        if Path(source).is_file():
            raise ConfigError(f"{source} is not a Python file; {_TARGET_FORMS}") from None
        raise ConfigError(
            f"there is no module {source!r} in {Path.cwd()} or among the installed packages"
        ) from None


def _says_module_is_missing(error: BaseException, module: str) -> bool:
    """Whether the missing module is `module` or a package above it, and not one that it imports."""
    return isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")


def _import_file(path: Path) -> ModuleType:
    """Import a file under the name that its neighbours use, or their jobs would land on a copy."""
    root = path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    sys.path.insert(0, str(root))
    if root != path.parent:
        # Last, because a package's modules may be named like the libraries that they wrap.
        sys.path.append(str(path.parent))
        if "." not in path.stem:
            parts = path.relative_to(root).with_suffix("").parts
            return import_module(".".join(parts).removesuffix(".__init__"))
    name = path.stem.replace(".", "_")
    if name in sys.modules:
        name = f"onbeat_target_{name}"
    spec = spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _starting_refused() -> Iterator[None]:
    """Make starting a scheduler an error, for the time of the import.

    A module that ends in a bare `app.run()` would make `onbeat check` run its jobs for ever.
    """

    def refuse(_: Scheduler) -> NoReturn:
        raise ConfigError(
            'the scheduler is started on import; put that under `if __name__ == "__main__":`'
        )

    methods = {name: getattr(Scheduler, name) for name in ("run", "start")}
    for name in methods:
        setattr(Scheduler, name, refuse)
    try:
        yield
    finally:
        for name, method in methods.items():
            setattr(Scheduler, name, method)


@contextmanager
def _warnings_as_notices(show: bool) -> Iterator[None]:
    """Show each Python warning as one line, or not at all, for the time of the import.

    `catch_warnings` would undo the filters that the application sets.
    """
    original = warnings.showwarning
    importing = True

    def show_as_notice(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        # The application may have kept this function, to pass its warnings on to.
        if not importing:
            original(message, category, filename, lineno, file, line)
        elif show:
            notice(f"warning: {' '.join(str(message).split())} ({filename}, line {lineno})")

    warnings.showwarning = show_as_notice
    try:
        yield
    finally:
        importing = False
        if warnings.showwarning is show_as_notice:
            warnings.showwarning = original


def _scheduler_from_factory(module: ModuleType, source: str, name: str) -> Scheduler:
    target = f"{source}:{name}"
    try:
        factory = attrgetter(name)(module)
    except AttributeError:
        raise ConfigError(f"{source} has nothing named {name!r}") from None
    if isinstance(factory, Scheduler):
        raise ConfigError(f"{target} is a Scheduler already; leave out --factory")
    if not callable(factory) or inspect.iscoroutinefunction(factory):
        raise ConfigError(
            f"{target} is not a plain function; --factory needs one that takes no arguments and "
            "returns the Scheduler. Open async resources in an @app.lifespan"
        )
    try:
        with _starting_refused():
            built = factory()
    except (Exception, SystemExit) as error:
        raise BrokenTarget(f"calling {target}() raised {describe(error)}") from None
    if not isinstance(built, Scheduler):
        what = "None" if built is None else f"a {type(built).__name__}"
        raise BrokenTarget(f"{target}() returned {what}; it must return the Scheduler")
    return built


def _scheduler_named(module: ModuleType, source: str, name: str) -> Scheduler:
    try:
        found = attrgetter(name)(module)
    except AttributeError:
        problem = f"{source} has nothing named {name!r}"
    else:
        if isinstance(found, Scheduler):
            return found
        problem = f"{source}:{name} is a {type(found).__name__}, not a Scheduler"
        if inspect.isroutine(found) or isinstance(found, partial):
            problem += "; add --factory if it returns one"
    choices = " or ".join(f"{source}:{other}" for other in _schedulers_in(module).values())
    raise ConfigError(f"{problem}; use {choices}" if choices else problem)


def _only_scheduler(module: ModuleType, source: str) -> Scheduler:
    schedulers = _schedulers_in(module)
    if not schedulers:
        raise ConfigError(
            f"{getattr(module, '__file__', None) or source} has no Scheduler; "
            "create one at its top level: app = Scheduler(...), or name a function that returns "
            f"one: --factory {source}:create_scheduler"
        )
    if len(schedulers) > 1:
        choices = " or ".join(f"{source}:{name}" for name in schedulers.values())
        raise ConfigError(f"{source} has {len(schedulers)} schedulers; name one: {choices}")
    return next(iter(schedulers))


def _schedulers_in(module: ModuleType) -> dict[Scheduler, str]:
    # `isinstance` would wake lazy proxies, such as Django's settings and Flask's request.
    return {
        value: name for name, value in vars(module).items() if issubclass(type(value), Scheduler)
    }
