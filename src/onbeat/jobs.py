"""The jobs that an application declares."""

import threading
from collections.abc import Callable
from typing import Any, TypedDict, get_args

from msgspec.structs import replace

from onbeat.engine.settings import Roster
from onbeat.handlers.function import Handler
from onbeat.locks import Lock, guards
from onbeat.locks.sites import warn_caller
from onbeat.model.clock import Clock
from onbeat.model.definitions import Definition, Missed, Overlap, encode
from onbeat.model.durations import Duration, to_millis
from onbeat.model.errors import ConfigError, shown
from onbeat.model.names import checked_name
from onbeat.model.options import (
    checked_choice,
    checked_count,
    checked_priority,
    checked_switch,
    refuse_unknown,
)
from onbeat.policies.lock_advice import advice
from onbeat.stores.forks import reset_after_fork
from onbeat.triggers.schedule import Schedule

_LONGEST_DESCRIPTION = 1000


class TaskSettings(TypedDict, total=False):
    name: str
    group: str
    description: str
    failover: bool
    retries: int
    backoff: Duration
    priority: int
    concurrency: int | None
    lock: Lock


class JobOptions(TaskSettings, total=False):
    missed: Missed
    overlap: Overlap


def job_definition(schedule: Schedule, options: JobOptions) -> Definition:
    refuse_unknown(options, JobOptions.__annotations__)
    if schedule.next_after(Clock().wall()) is None:
        raise ConfigError(
            f"{schedule.text!r} never fires from now on; check its day, month and year"
        )
    return replace(
        _definition(schedule.data, options, failover=False),
        missed=checked_choice(options.get("missed", "latest"), "missed", get_args(Missed)),
        overlap=checked_choice(options.get("overlap", "skip"), "overlap", get_args(Overlap)),
    )


def task_definition(options: TaskSettings) -> Definition:
    refuse_unknown(options, TaskSettings.__annotations__)
    return _definition({}, options, failover=True)


def name_of(function: Callable[..., Any], options: TaskSettings) -> str:
    name = options.get("name")
    if name is None:
        name = getattr(function, "__name__", "<lambda>")
        if name == "<lambda>":
            raise ConfigError(f"{shown(function)} has no name of its own; give it name=")
    return checked_name(name, "name")


def _definition(schedule: dict[str, Any], options: TaskSettings, *, failover: bool) -> Definition:
    group, description = options.get("group"), options.get("description")
    concurrency, backoff = options.get("concurrency"), options.get("backoff")
    return Definition(
        schedule,
        failover=checked_switch(options.get("failover", failover), "failover"),
        group=None if group is None else checked_name(group, "group"),
        description=None if description is None else _checked_description(description),
        priority=checked_priority(options.get("priority", 0)),
        concurrency=None
        if concurrency is None
        else checked_count(concurrency, "concurrency", most=10**6),
        retries=checked_count(options.get("retries", 0), "retries", least=0, most=10**6),
        backoff=None if backoff is None else to_millis(backoff, "backoff"),
    )


def _checked_description(text: object) -> str:
    if not isinstance(text, str) or len(text) > _LONGEST_DESCRIPTION:
        raise ConfigError(
            f"description={shown(text)} is not allowed; "
            f"give text of up to {_LONGEST_DESCRIPTION:,} characters"
        )
    return text.encode(errors="backslashreplace").decode()


class Registry:
    """Jobs may be added while a node runs; it declares them at its next heartbeat."""

    def __init__(self) -> None:
        self._manifest: dict[str, str] = {}
        self._handlers: dict[str, Handler] = {}
        self._definitions: dict[str, Definition] = {}
        self._schedules: dict[str, Schedule | None] = {}
        self._roster: Roster | None = None
        self._after_fork()
        reset_after_fork(self)

    def add(
        self,
        name: str,
        handler: Handler,
        definition: Definition,
        lock: Lock | None,
        schedule: Schedule | None = None,
    ) -> None:
        function = handler.call
        if lock is not None and not isinstance(lock, Lock):
            raise ConfigError(f'lock={shown(lock)} is not a lock; write lock=app.lock("{name}")')
        if lock:
            handler = handler._replace(call=lock._decorate(function))
        with self._mutex:
            if name in self._handlers:
                raise ConfigError(f"two jobs are named {name!r}; give one of them another name=")
            self._manifest[name] = encode(definition)
            self._handlers[name] = handler
            self._definitions[name] = definition
            self._schedules[name] = schedule
            self._roster = None
        guards.watch(function, self, name)
        self._adopt_locks(name)

    def call_of(self, name: str) -> guards.Function:
        return self._handlers[name].call

    def add_lock(self, name: str, decorate: guards.Decorator) -> None:
        with self._mutex:
            handler = self._handlers[name]
            self._handlers[name] = handler._replace(call=decorate(handler.call))
            self._roster = None
        self._adopt_locks(name)

    def _adopt_locks(self, name: str) -> None:
        for guard in guards.guards_of(self._handlers[name].call):
            if name in guard.jobs:
                continue
            guard.jobs.add(name)
            schedule, terms, now = self._schedules[name], guard.terms, Clock().wall()
            if schedule and (mistake := advice(schedule, now, terms.at_most, terms.at_least)):
                warn_caller(f"job {name!r} has the lock {guard.name!r}, whose {mistake}")

    def roster(self) -> Roster:
        with self._mutex:
            self._roster = self._roster or Roster(
                dict(self._manifest), dict(self._handlers), dict(self._definitions)
            )
            return self._roster

    def _after_fork(self) -> None:
        self._mutex = threading.Lock()
