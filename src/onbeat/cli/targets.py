"""From a TARGET on the command line to the application's `Scheduler`."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import NoReturn, TextIO

from onbeat.admin import Admin
from onbeat.cli.errors import described, tell
from onbeat.model.errors import ConfigError
from onbeat.scheduler import Scheduler

_FORMS = "write app.py, app.py:name, pkg.module, pkg.module:name, jobs.toml or --crontab FILE"


def load_scheduler(
    target: str, store: str | None, namespace: str | None, *, show_warnings: bool = True
) -> Scheduler:
    """Import the target. `store` and `namespace` are flags, which win over its code."""
    source, colon, name = target.rpartition(":")
    if not colon:
        source, name = target, ""
    is_file = source.endswith(".py")
    if (colon and not _is_dotted(name)) or not (is_file or _is_dotted(source)):
        raise ConfigError(f"{target!r} is not a target; {_FORMS}")
    if is_file and not Path(source).is_file():
        raise ConfigError(f"there is no file {Path(source).absolute()}")
    _export_flags(store, namespace)
    with _warnings_told(show_warnings):
        module = _import(source, is_file)
    scheduler = _named(module, source, name) if name else _only_one(module, source)
    scheduler._redirect(store, namespace)
    return scheduler


def no_jobs_warning(target: str) -> str:
    return (
        f"the scheduler in {target} has no jobs; "
        "declare some with @app.cron, @app.every or @app.task, or import the modules that do"
    )


def _is_dotted(text: str) -> bool:
    return all(part.replace("-", "_").isidentifier() for part in text.split("."))


def _export_flags(store: str | None, namespace: str | None) -> None:
    """Flags replace the variables too, which the application reads while it is imported."""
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
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if is_file or not f"{source}.".startswith(f"{missing}."):
            raise ConfigError(f"importing {source} raised {described(error)}") from None
        if Path(source).is_file():
            raise ConfigError(f"{source} is not a Python file; {_FORMS}") from None
        raise ConfigError(
            f"there is no module {source!r} in {Path.cwd()} or among the installed packages"
        ) from None


def _import_file(path: Path) -> ModuleType:
    """Give it the name that its neighbours import it by, or their jobs would land on a copy."""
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
    """A module that ends in a bare `app.run()` would make `onbeat check` run its jobs for ever."""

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
def _warnings_told(show: bool) -> Iterator[None]:
    """One line for each. `catch_warnings` would undo the filters that the application sets."""
    original, importing = warnings.showwarning, True

    def tell_warning(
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
            tell(f"warning: {' '.join(str(message).split())} ({filename}, line {lineno})")

    warnings.showwarning = tell_warning
    try:
        yield
    finally:
        importing = False
        if warnings.showwarning is tell_warning:
            warnings.showwarning = original


def _named(module: ModuleType, source: str, name: str) -> Scheduler:
    try:
        found = attrgetter(name)(module)
    except AttributeError:
        problem = f"{source} has nothing named {name!r}"
    else:
        if isinstance(found, Scheduler):
            return found
        problem = f"{source}:{name} is a {type(found).__name__}, not a Scheduler"
    choices = " or ".join(f"{source}:{other}" for other in _schedulers(module).values())
    raise ConfigError(f"{problem}; use {choices}" if choices else problem)


def _only_one(module: ModuleType, source: str) -> Scheduler:
    schedulers = _schedulers(module)
    if not schedulers:
        raise ConfigError(
            f"{getattr(module, '__file__', None) or source} has no Scheduler; "
            "create one at its top level: app = Scheduler(...)"
        )
    if len(schedulers) > 1:
        choices = " or ".join(f"{source}:{name}" for name in schedulers.values())
        raise ConfigError(f"{source} has {len(schedulers)} schedulers; name one: {choices}")
    return next(iter(schedulers))


def _schedulers(module: ModuleType) -> dict[Scheduler, str]:
    # `isinstance` would wake lazy proxies, such as Django's settings and Flask's request.
    return {
        value: name for name, value in vars(module).items() if issubclass(type(value), Scheduler)
    }
