"""The options of a `Scheduler`, and their checks. Its docstring says what they mean."""

from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any, TypedDict
from zoneinfo import ZoneInfo

from onbeat._core.errors import ConfigError
from onbeat._core.placement import checked_labels
from onbeat._core.time import SECOND, Duration, to_millis
from onbeat._core.validation import checked_count, checked_name, checked_positive, checked_switch
from onbeat._core.values import DEFAULT_MAX_PAYLOAD
from onbeat._engine.state import NodeSettings
from onbeat._runner.carry import checked_carry
from onbeat.locks import Locks
from onbeat.stores import StoreTarget


class SchedulerOptions(TypedDict, total=False):
    """The options of `Scheduler` and of `Scheduler.configure`."""

    store: "StoreTarget | None"
    namespace: str | None
    timezone: str | ZoneInfo
    workers: int
    async_workers: int
    node_timeout: Duration
    node_name: str | None
    labels: Mapping[str, str] | None
    exclusive: bool
    capacity: float
    shutdown_grace: Duration
    retire_after: Duration
    history: Duration
    history_limit: int
    history_bytes: int
    max_transactions: int
    max_payload: int
    carry: Iterable[ContextVar[Any]]
    locks: "Locks | StoreTarget | None"
    alerts: str | Iterable[str] | None
    allow_commands: bool
    allow_http: str | Iterable[str]
    allow_env: str | Iterable[str]


def node_settings(options: SchedulerOptions) -> NodeSettings:
    """Check those of a full set of options that concern the node."""
    labels, name = options["labels"], options["node_name"]
    return NodeSettings(
        workers=checked_count(options["workers"], "workers", most=10_000),
        async_workers=checked_count(options["async_workers"], "async_workers", most=100_000),
        node_timeout=to_millis(options["node_timeout"], "node_timeout", at_least=SECOND),
        shutdown_grace=to_millis(options["shutdown_grace"], "shutdown_grace"),
        retire_after=to_millis(options["retire_after"], "retire_after"),
        history=to_millis(options["history"], "history"),
        history_limit=checked_count(options["history_limit"], "history_limit", most=10**9),
        history_bytes=checked_count(options["history_bytes"], "history_bytes", most=10**15),
        max_transactions=checked_count(
            options["max_transactions"], "max_transactions", most=10_000
        ),
        max_payload=checked_count(
            options["max_payload"], "max_payload", most=4 * DEFAULT_MAX_PAYLOAD
        ),
        capacity=checked_positive(options["capacity"], "capacity"),
        labels=checked_labels({} if labels is None else labels),
        exclusive=checked_switch(options["exclusive"], "exclusive"),
        node_name=None if name is None else checked_name(name, "node_name"),
        carry=checked_carry(options["carry"]),
    )


def refuse_changes(old: SchedulerOptions, new: SchedulerOptions) -> None:
    """Raise `ConfigError` if any of the `new` options differs from the `old`."""
    if changed := [name for name, value in new.items() if _plain(value) != _plain(old.get(name))]:
        # Without the value, which may have a password.
        raise ConfigError(
            f"{changed[0]}= comes too late, since this scheduler is already in use; call "
            "configure() before the first enqueue or start, or build another Scheduler"
        )


def _plain(value: object) -> object:
    if isinstance(value, ZoneInfo):
        return value.key
    return tuple(value) if isinstance(value, list) else value
