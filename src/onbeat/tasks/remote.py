"""Enqueueing a task whose code is elsewhere, by what its nodes have declared in the store.

`Scheduler.remote` makes a `RemoteTask`. `Admin.enqueue` uses the two functions at the end.
"""

import math
import time
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, NoReturn

import msgspec
from msgspec.structs import replace

from onbeat._core import values
from onbeat._core.definitions import Controls, Definition, decode
from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.operations import InsertParams
from onbeat._policy.effective_definition import effective_definition_of
from onbeat._runner.arguments import Codec
from onbeat.stores.protocols import Store, all_jobs
from onbeat.tasks import enqueueing
from onbeat.tasks.enqueueing import EnqueueOptions, TaskOwner
from onbeat.tasks.task import Task

# Seconds for which a definition is kept, so that a deploy of the task's own code is soon followed.
_REFRESH_INTERVAL = 5.0
# A node applies its own declaration to a run that was enqueued without one.
_UNDECLARED = Definition({}, failover=True)


class RemoteTask(Task[..., NoReturn, Any]):
    """A task that another program declares, as `Scheduler.remote` returns it.

    It is enqueued, cancelled and scheduled like any `Task`. Give a call's arguments all by name,
    or all by position. Their names are checked against the task's declaration in the store, and
    their values by the node that runs it. A result comes back as plain JSON data.

    >>> from onbeat import Scheduler
    >>> charge = Scheduler("memory://").remote("billing.charge")
    >>> charge.using(delay="5m").enqueue(invoice=7).status()
    'pending'

    Once any node has declared jobs in the namespace, a name that none has declared raises
    `ConfigError`, since such a run would wait for ever.
    """

    def __init__(self, name: str, owner: TaskOwner) -> None:
        def remote(*args: Any, **kwargs: Any) -> NoReturn:
            raise ConfigError(f"task {name!r} has no code in this program; enqueue it")

        codec = _UntypedCodec(remote, name, values.DEFAULT_MAX_PAYLOAD)
        super().__init__(remote, name, _UNDECLARED, codec, owner)
        self._refresh_at = -math.inf

    def _insert_params(
        self, payload: str, options: EnqueueOptions, connection: object
    ) -> InsertParams:
        self._check_payload(payload, connection)
        return insert_without_code(self.name, self._definition, payload, options)

    def _check_payload(self, payload: str, connection: object) -> None:
        self._refresh(connection)
        check_names(
            msgspec.json.decode(payload, type=dict[str, msgspec.Raw] | list[msgspec.Raw]),
            self.name,
            self._definition,
        )

    def _refresh(self, connection: object) -> None:
        if time.monotonic() < self._refresh_at:
            return
        producer = self._producer
        # On the caller's connection, so that a coroutine's does not block the loop.
        with producer.changing(connection) as store:
            name, definition = _declaration_of(store, self.name)
            # A test's harness has none of the other program's tasks.
            if not definition and producer.clock.is_real:
                _refuse_unless_empty(store, self.name)
        if definition and definition.schedule:
            raise ConfigError(f"{self.name!r} is a scheduled job; only a task can be enqueued")
        self._definition = definition or _UNDECLARED
        # The given name stays first, since nodes run a task under its old names too.
        self._names = tuple(dict.fromkeys([self.name, name, *self._definition.aliases]))
        producer.aliases[self.name] = self._names[1:]
        if definition:
            self._refresh_at = time.monotonic() + _REFRESH_INTERVAL


class _UntypedCodec(Codec):
    """Encodes any arguments that JSON can hold, since only the task's nodes know their types."""

    def _payload_of(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], *, raw: bool = False
    ) -> bytes:
        if args and kwargs:
            raise TypeError("it is remote, so give them all by name, or all by position")
        return values.encode_untyped(args or dict(kwargs), self._limit)


def _declaration_of(store: Store, name: str) -> tuple[str, Definition | None]:
    """The present name of a job, and its definition if any node has declared one."""
    name = decode(store.controls() or "{}", Controls).new_names.get(name, name)
    for job in store.schedules(name, "", 1):
        if not job.key:
            return name, effective_definition_of(job.stored_definition).definition
    return name, None


def _refuse_unless_empty(store: Store, name: str) -> None:
    if declared := [job.name for job in all_jobs(store)]:
        near = get_close_matches(name, declared, n=1)
        remedy = f"did you mean {near[0]!r}?" if near else "start a node that has it first"
        raise ConfigError(f"no node has declared a task {name!r}; {remedy}")


def check_names(
    given: dict[str, msgspec.Raw] | list[msgspec.Raw], task: str, definition: Definition
) -> None:
    """Raise `ConfigError` for an argument that the task does not take, or one that is missing."""
    if definition.parameters is None:
        return
    parameters = dict(definition.parameters)
    takes = f"task {task!r} takes {', '.join(parameters) or 'no arguments'}"
    if isinstance(given, list) and len(given) > len(parameters):
        raise ConfigError(f"{len(given)} arguments are too many: {takes}")
    names = list(given) if isinstance(given, dict) else list(parameters)[: len(given)]
    for name in names:
        if name not in parameters:
            raise ConfigError(f"the argument {short_repr(name)} is unknown: {takes}")
    for name, is_required in parameters.items():
        if is_required and name not in names:
            raise ConfigError(f"the argument {name!r} is missing: {takes}")


def insert_without_code(
    task: str, definition: Definition, payload: str, options: EnqueueOptions
) -> InsertParams:
    """Build a new run of a task whose `partition` template cannot be filled in here."""
    if definition.partition and options.partition is None:
        # A node could work it out, but later runs might start meanwhile.
        if definition.ordered:
            raise ConfigError(
                f"task {task!r} goes in order within the partition {definition.partition!r}, "
                "which only its code can fill in; give the partition"
            )
        # So the run waits outside the partitions, until a node has worked out its own.
        definition = replace(
            definition, partition=None, partition_concurrency=None, partition_rate=None
        )
    return enqueueing.insert_params(task, definition, payload, options)
