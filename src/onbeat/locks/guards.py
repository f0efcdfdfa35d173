"""Ties locks to the jobs whose functions they decorate, in whichever order the decorators stand."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary, WeakMethod

from onbeat.context import active_run
from onbeat.locks.terms import Terms

Function: TypeAlias = Callable[..., Any]
Decorator: TypeAlias = Callable[[Function], Function]


@dataclass
class Guard:
    """What is known about one locked function."""

    name: str
    terms: Terms
    # The jobs that do nothing when this function is skipped.
    jobs: set[str] = field(default_factory=set)

    def skipped(self, reason: str) -> None:
        run = active_run.get(None)
        if run and run.job in self.jobs:
            run._skip_reason = reason


# Not attributes of the functions, which `functools.wraps` would copy to their wrappers.
_guards: WeakKeyDictionary[Function, Guard] = WeakKeyDictionary()
_declared: WeakKeyDictionary[Function, list[tuple[WeakMethod[Any], str]]] = WeakKeyDictionary()


def register(locked: Function, guard: Guard) -> None:
    _guards[locked] = guard


def guards_of(function: Function) -> Iterator[Guard]:
    """The locks among a function's decorators."""
    for layer in _layers(function):
        with suppress(TypeError):  # It cannot be hashed or weakly referenced.
            if layer in _guards:
                yield _guards[layer]


def watch(function: Function, add_lock: Callable[[str, Decorator], None], job: str) -> None:
    """Have `add_lock` called if this job's function is given a lock after it was declared."""
    with suppress(TypeError):
        _declared.setdefault(function, []).append((WeakMethod(add_lock), job))


def lock_declared_jobs(function: Function, decorate: Decorator) -> None:
    """A lock above `@app.cron` would otherwise guard direct calls, and not the scheduled ones."""
    for layer in _layers(function):
        declared = []
        with suppress(TypeError):
            declared = _declared.get(layer, [])
        for reference, job in declared:
            if add_lock := reference():
                add_lock(job, decorate)


def _layers(function: Any) -> Iterator[Function]:
    for _ in range(100):
        yield function
        if isinstance(function, partial):
            function = function.func
        elif not (function := getattr(function, "__func__", None) or _wrapped(function)):
            return


def _wrapped(function: Any) -> Any:
    return getattr(function, "__wrapped__", None)
