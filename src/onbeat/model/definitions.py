"""A job's definition as data, and the plan that a store keeps around the one in force."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Struct

from onbeat.model.controls import Choices, Stamp
from onbeat.model.durations import MINUTE
from onbeat.model.errors import ConfigError

Missed: TypeAlias = Literal["latest", "skip", "all"]
Overlap: TypeAlias = Literal["skip", "queue", "allow"]

# Each job that a node declares, with its encoded definition.
Manifest: TypeAlias = Mapping[str, str]

T = TypeVar("T")


class Definition(Struct, frozen=True, omit_defaults=True):
    """Defaults are left out when encoded, so a release that adds an option changes no job."""

    # Empty for a task.
    schedule: dict[str, Any]
    failover: bool = False
    missed: Missed = "latest"
    overlap: Overlap = "skip"
    group: str | None = None
    description: str | None = None
    priority: int = 0
    concurrency: int | None = None
    retries: int = 0
    # A fixed wait between attempts; None is exponential.
    backoff: int | None = None
    # For producers without the code: a task's parameters, each with whether it is required.
    # None if it takes *args or **kwargs.
    parameters: tuple[tuple[str, bool], ...] | None = None
    grace: int = MINUTE
    after: str | None = None
    timeout: int | None = None
    warn_after: int | None = None
    isolate: bool = False
    aliases: tuple[str, ...] = ()
    # A manifest lists each alias too, with only this set, so that its nodes get that name's runs.
    alias_of: str | None = None

    @property
    def most_running(self) -> int | None:
        return 1 if self.schedule and self.overlap != "allow" else self.concurrency

    @property
    def takes_turns(self) -> bool:
        """Whether its runs must often wait for each other, which takes a lane of its own."""
        return bool(self.concurrency) or self.overlap == "queue"


class Gap(Struct, frozen=True):
    """The windows of `schedule` up to `until` are to be recorded as skipped, not run."""

    schedule: dict[str, Any]
    until: int
    reason: str


class Plan(Struct, frozen=True, omit_defaults=True):
    # Stays encoded, so that an older release never drops the options that it does not know.
    definition: str
    # The fingerprints of this job's definitions, in the order that the store first saw them.
    seen: tuple[str, ...]
    # When the definition came into force.
    adopted: int = 0
    gap: Gap | None = None
    retired: bool = False
    choices: Choices = Choices()
    # The pause of the job, of its group or of everything.
    paused: Stamp | None = None
    # The jobs that name it in `after`.
    downstream: tuple[str, ...] = ()
    # The job that has taken over this name, with its cursor and its choices.
    alias_of: str | None = None

    def schedule_over(self, declared: dict[str, Any]) -> dict[str, Any]:
        override = self.choices.override
        return override.schedule if override and declared else declared


def encode(document: object) -> str:
    """JSON that is the same for equal documents."""
    return msgspec.json.encode(document, order="deterministic").decode()


def decode(text: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise ConfigError(f"the stored {kind.__name__.lower()} is unreadable: {error}") from None


def fingerprint(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]
