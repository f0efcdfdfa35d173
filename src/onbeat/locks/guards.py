"""Connects lock decorators to the jobs whose functions they wrap, in either order.

A lock below `@app.cron` is found among the function's wrappers when the job is declared. A lock
above it is applied after that, so each declaration is remembered with the line that made it. If the
same statement then locks the function, the job gets the lock too.
"""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol, Self, TypeAlias
from weakref import WeakKeyDictionary, ref

from onbeat._core.definitions import Definition
from onbeat._core.signatures import layers_of
from onbeat._runner.context import active_run, attempt_of
from onbeat.locks.lease import LockConfig

_PACKAGE = Path(__file__).parent.parent


Function: TypeAlias = Callable[..., Any]
Decorator: TypeAlias = Callable[[Function], Function]


@dataclass
class Guard:
    """One lock on one function."""

    locks: object
    name: str
    config: LockConfig
    # The jobs that do nothing when this function is skipped.
    jobs: set[str] = field(default_factory=set)

    def record_skip(self, reason: str) -> None:
        """If the function is the running job's own, have that run count as skipped."""
        run = active_run.get(None)
        if run and run.job in self.jobs:
            attempt_of(run).skip_reason = reason


class JobRegistry(Protocol):
    """What this module needs of a scheduler's `Registry`, which is in a layer above it."""

    is_includable: bool

    def call_of(self, name: str) -> Function: ...

    def add_lock(self, name: str, decorate: Decorator) -> None: ...


class _CallSite(NamedTuple):
    """The line of the application from which onbeat was called."""

    code: CodeType
    line: int
    # How far the code had run. Lines alone cannot tell a wrapping call from a loop's next round.
    instruction: int

    @classmethod
    def of_caller(cls) -> Self | None:
        frame = next(filter(_is_outside, _stack()), None)
        return cls(frame.f_code, frame.f_lineno, frame.f_lasti) if frame else None

    def wraps(self, earlier: Self) -> bool:
        """Whether this call is written around an earlier one, as in `outer(inner(...))`.

        Statements run downwards, so a later call that is no further down is in the same statement.
        """
        is_later = self.code is earlier.code and self.instruction > earlier.instruction
        return is_later and self.line <= earlier.line


@dataclass
class _DeclaredJob:
    name: str
    site: _CallSite | None
    # Weak, or a function that outlives its scheduler would keep that alive.
    registry: ref[JobRegistry]
    has_lock_above: bool = False


# Not attributes of the functions, which `functools.wraps` would copy to their wrappers.
_guards: WeakKeyDictionary[Function, Guard] = WeakKeyDictionary()
_declared_jobs: WeakKeyDictionary[Function, list[_DeclaredJob]] = WeakKeyDictionary()


def register(locked: Function, guard: Guard) -> None:
    """Record that `locked` is the wrapper that a lock has made."""
    _guards[locked] = guard


def guards_of(function: Function) -> Iterator[Guard]:
    """The locks among a function's decorators."""
    for layer in layers_of(function):
        with suppress(TypeError):  # It cannot be hashed or weakly referenced.
            if layer in _guards:
                yield _guards[layer]


def without_locks(function: Function) -> Function:
    """The function beneath its outermost locks, which pass every call on as it is."""
    while inspect.isfunction(function) and function in _guards:
        function = vars(function)["__wrapped__"]
    return function


def is_task(function: Function) -> bool:
    """Whether the function is or wraps a `Task`, whose class is in a layer above this one."""
    definitions = (getattr(layer, "_definition", None) for layer in layers_of(function))
    return any(isinstance(each, Definition) for each in definitions)


def remember_job(function: Function, registry: JobRegistry, name: str) -> None:
    """Record that `function` is a job's, in case the same statement goes on to lock it."""
    with suppress(TypeError):
        job = _DeclaredJob(name, _CallSite.of_caller(), ref(registry))
        # A loop is back at this line, so the locks that follow are not meant for its earlier jobs.
        earlier = _declared_jobs.get(function, [])
        kept = [each for each in earlier if not (each.has_lock_above and each.site == job.site)]
        _declared_jobs[function] = [*kept, job]


def lock_declared_jobs(function: Function, guard: Guard, decorate: Decorator) -> None:
    """Put a lock on the jobs that this statement has declared for `function`, and warn of others.

    A lock above `@app.cron` would otherwise guard direct calls, and not the scheduled ones.
    """
    layers = list(layers_of(function))
    for job in _jobs_of(layers):
        registry = job.registry()
        if not registry or _has_lock(registry.call_of(job.name), guard):
            continue
        here = _CallSite.of_caller()
        if (here and job.site and here.wraps(job.site)) or _is_being_decorated(layers[-1]):
            registry.add_lock(job.name, decorate)
            job.has_lock_above = True
        else:
            warn_caller(
                f"job {job.name!r} is already declared, so this lock guards direct calls and not "
                "the job's runs; give the job lock=, or use `with` around a direct call"
            )


def includable_jobs_of(function: Function) -> list[str]:
    """The names under which any `Jobs` has declared this function."""
    jobs = _jobs_of(list(layers_of(function)))
    return [job.name for job in jobs if (registry := job.registry()) and registry.is_includable]


def warn_caller(message: str) -> None:
    """Issue a warning that points at the application's line, not at one of onbeat's."""
    level = 2
    for frame in _stack():
        if _is_outside(frame):
            break
        level += 1
    warnings.warn(message, stacklevel=level)


def _jobs_of(layers: list[Function]) -> list[_DeclaredJob]:
    found: list[_DeclaredJob] = []
    for layer in layers:
        with suppress(TypeError):
            found += _declared_jobs.get(layer, [])
    return found


def _has_lock(function: Function, guard: Guard) -> bool:
    return any(
        each.locks is guard.locks and each.name == guard.name for each in guards_of(function)
    )


def _is_being_decorated(function: object) -> bool:
    """Whether the caller is, or was called by, one of the decorators on this function's `def`.

    That is so if the code around the function is at one of the function's own lines.
    """
    code = getattr(function, "__code__", None)
    if not isinstance(code, CodeType):
        return False
    first_line = code.co_firstlineno
    last_line = max(line or 0 for *_, line in code.co_lines())
    return any(
        frame.f_code is not code
        and frame.f_code.co_filename == code.co_filename
        and frame.f_code.co_firstlineno <= first_line <= frame.f_lineno <= last_line
        for frame in _stack()
    )


def _stack() -> Iterator[FrameType]:
    """The frames that led to the function that iterates over this."""
    frame = sys._getframe(1).f_back
    while frame:
        yield frame
        frame = frame.f_back


def _is_outside(frame: FrameType) -> bool:
    return not Path(frame.f_code.co_filename).is_relative_to(_PACKAGE)
