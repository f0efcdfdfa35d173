"""The jobs that an application declares."""

from collections.abc import Callable
from threading import Lock
from typing import Any, TypedDict, get_args

from onbeat.engine.settings import Roster
from onbeat.handlers.function import Handler, function_handler
from onbeat.model.clock import Clock
from onbeat.model.definitions import Definition, Missed, Overlap, encode
from onbeat.model.errors import ConfigError, shown
from onbeat.model.names import checked_name
from onbeat.model.options import checked_choice, checked_switch, refuse_unknown
from onbeat.stores.forks import reset_after_fork
from onbeat.triggers.schedule import Schedule

_LONGEST_DESCRIPTION = 1000


class JobOptions(TypedDict, total=False):
    name: str
    group: str
    description: str
    missed: Missed
    overlap: Overlap
    failover: bool


def definition_of(schedule: Schedule, options: JobOptions) -> Definition:
    refuse_unknown(options, JobOptions.__annotations__)
    if schedule.next_after(Clock().wall()) is None:
        raise ConfigError(
            f"{schedule.text!r} never fires from now on; check its day, month and year"
        )
    group, description = options.get("group"), options.get("description")
    return Definition(
        schedule.data,
        failover=checked_switch(options.get("failover", False), "failover"),
        missed=checked_choice(options.get("missed", "latest"), "missed", get_args(Missed)),
        overlap=checked_choice(options.get("overlap", "skip"), "overlap", get_args(Overlap)),
        group=None if group is None else checked_name(group, "group"),
        description=None if description is None else _checked_description(description),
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
        self._roster: Roster | None = None
        self._after_fork()
        reset_after_fork(self)

    def add(self, function: Callable[..., Any], name: str | None, definition: Definition) -> None:
        if name is None:
            name = getattr(function, "__name__", "<lambda>")
            if name == "<lambda>":
                raise ConfigError(f"{shown(function)} has no name of its own; give it name=")
        name = checked_name(name, "name")
        handler = function_handler(function, name)
        with self._lock:
            if name in self._handlers:
                raise ConfigError(f"two jobs are named {name!r}; give one of them another name=")
            self._manifest[name] = encode(definition)
            self._handlers[name] = handler
            self._roster = None

    def roster(self) -> Roster:
        with self._lock:
            self._roster = self._roster or Roster(dict(self._manifest), dict(self._handlers))
            return self._roster

    def _after_fork(self) -> None:
        self._lock = Lock()
