"""What a job is: its definition, what operators have decided about it, and how both are stored.

A `Definition` comes from the code, or from a jobs file. Controls come from operators, and are kept
apart so that a deploy leaves them alone. A `StoredDefinition` joins the two in the job's record.

All the records here are stored formats. Times and durations are in milliseconds.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from typing import Any, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from onbeat._core.errors import ConfigError
from onbeat._core.limits import Limits, Rate
from onbeat._core.placement import ANYWHERE, Placement, Selector, Shards
from onbeat._core.time import MINUTE

Missed: TypeAlias = Literal["latest", "skip", "all"]
Overlap: TypeAlias = Literal["skip", "queue", "allow"]
Hook: TypeAlias = Literal["before", "after"]
# The waits before a run's retries: one for all, or a list whose last entry repeats. A function of
# the application's is known only to its own nodes.
Backoff: TypeAlias = int | tuple[int, ...] | Literal["function"]

# One name is stored as text, and several in order.
After: TypeAlias = str | tuple[str, ...] | None

# Each job that a node declares, with its encoded definition.
Manifest: TypeAlias = Mapping[str, str]

T = TypeVar("T")


class Definition(Struct, frozen=True, omit_defaults=True):
    """The options that a job or task was declared with, as data.

    Defaults are left out when it is encoded, so a release that adds an option changes no job.
    """

    # The job's triggers, as `Schedule.data`. Empty for a task.
    schedule: dict[str, Any]
    # Whether a run that is cut short, as by its node's death, starts again without using a retry.
    failover: bool = False
    # Which overdue windows run: the latest, the latest if it is within `grace`, or all of them.
    missed: Missed = "latest"
    # What becomes of a window that is due while the previous run is unfinished.
    overlap: Overlap = "skip"
    # A name under which operators can pause several jobs at once.
    group: str | None = None
    # For listings.
    description: str | None = None
    # Runs with a higher priority are claimed first.
    priority: int = 0
    # The most runs at once, on all nodes together. None is no limit.
    concurrency: int | None = None
    # How many more attempts a run gets after its first failure.
    retries: int = 0
    # None is exponential.
    backoff: Backoff | None = None
    # For producers without the code: a task's parameters, each with whether it is required.
    # None if it takes *args or **kwargs.
    parameters: tuple[tuple[str, bool], ...] | None = None
    # With `missed="skip"`, how late a window may start.
    grace: int = MINUTE
    # The upstream job, each success of which starts this one, or several that must all succeed.
    after: After = None
    # For how long an attempt may run before it is told to stop, and before it counts as slow.
    timeout: int | None = None
    warn_after: int | None = None
    # The job counts as unhealthy after this long without a success.
    expect_success_every: int | None = None
    # Whether each attempt runs in a child process.
    isolate: bool = False
    # The job's old names, whose cursor, controls and runs it takes over.
    aliases: tuple[str, ...] = ()
    # A manifest lists each alias too, with only this set, so that its nodes get that name's runs.
    alias_of: str | None = None
    # Its shards and its choice of nodes. None is one run, anywhere.
    placement: Placement | None = None
    # Which of `before_window` and `after_window` it has.
    hooks: tuple[Hook, ...] = ()
    # Each run goes on until the next window is due.
    continuous: bool = False
    # For a job that is defined in the store, the version of its table.
    stored: str | None = None
    # For listings: a job's command, or its method and URL. No node executes this.
    command: str | None = None
    # The zone that it was declared in, if its triggers have none. Overrides are read in it.
    timezone: str | None = None
    # The names of the only exceptions that are retried, and of those that never are.
    retry_on: tuple[str, ...] = ()
    fail_on: tuple[str, ...] = ()
    # The task that gets the id of each run that fails or is lost.
    on_failure: str | None = None
    # The most by which a window starts after its time.
    jitter: int = 0
    # Whether the end of what a run logs is kept as its output.
    keep_logs: bool = False
    # The rest are a task's. The most starts in any period, on all nodes together.
    rate: Rate | None = None
    # The template that makes a run's partition from its arguments, and each partition's limits.
    partition: str | None = None
    partition_concurrency: int | None = None
    partition_rate: Rate | None = None
    # A partition's runs go one at a time, in the order of their enqueueing.
    ordered: bool = False
    # For how long after it is due a run, or a retry, may still start.
    expires: int | None = None

    @property
    def upstreams(self) -> tuple[str, ...]:
        return names_in(self.after)

    @property
    def limits(self) -> Limits:
        """Those of its options that an operator can override."""
        return Limits(self.concurrency, self.rate, self.partition_concurrency, self.partition_rate)

    @property
    def is_sharded(self) -> bool:
        """Whether its handler is written to serve one shard of the work."""
        return self.placement is not None and self.placement.shards is not None

    @property
    def is_split(self) -> bool:
        """Whether a window can have several runs. The planner then keeps them from overlapping."""
        return self.is_sharded or bool(self.hooks)

    @property
    def is_exclusive(self) -> bool:
        """Whether it is a job whose windows must not overlap."""
        return bool(self.schedule) and self.overlap != "allow"

    @property
    def most_running(self) -> int | None:
        """The limit that the store puts on its running runs, if any."""
        return 1 if self.is_exclusive and not self.is_split else self.concurrency

    @property
    def needs_own_queue(self) -> bool:
        """Whether it needs a queue of its own, because its runs must often wait for each other."""
        return bool(self.concurrency) or (self.overlap == "queue" and not self.is_split)


class DefinitionHeader(Struct, frozen=True):
    """The part of a `Definition` that every release can read, whatever options were added since."""

    # None if even this is unreadable.
    schedule: dict[str, Any] | None = None
    group: str | None = None
    after: After = None
    alias_of: str | None = None
    placement: Placement | None = None
    hooks: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    stored: str | None = None
    jitter: int = 0


class AuditStamp(Struct, frozen=True):
    """Who made a decision, and when."""

    by: str
    at: int


class ScheduleOverride(Struct, frozen=True):
    """An operator's schedule for a job, which stands in for the declared one."""

    schedule: dict[str, Any]
    stamp: AuditStamp


class PlacementOverride(Struct, frozen=True, omit_defaults=True):
    """An operator's placement for a job.

    None keeps what is declared; an empty selector drops it.
    """

    stamp: AuditStamp
    shards: Shards | None = None
    prefer: Selector | None = None
    require: Selector | None = None


class LimitsOverride(Struct, frozen=True):
    """An operator's limits for a job. Those that are None stay as they are declared."""

    limits: Limits
    stamp: AuditStamp


class PausePeriod(Struct, frozen=True):
    """A time during which a job was paused or retired, and that is now over."""

    since: int
    until: int
    reason: str


class JobControls(
    Struct, frozen=True, omit_defaults=True, rename={"placement_override": "relocation"}
):
    """What operators have decided about one job."""

    # Set while the job itself is paused, whatever holds for its group.
    pause: AuditStamp | None = None
    override: ScheduleOverride | None = None
    placement_override: PlacementOverride | None = None
    # The shards that do not run, by their present numbers.
    disabled: tuple[int, ...] = ()
    limits_override: LimitsOverride | None = None
    # The partitions of which nothing starts, by name.
    paused_partitions: dict[str, AuditStamp] = {}
    # The parameters of disabled shards that the job no longer has. One that returns is disabled.
    disabled_absent: tuple[str, ...] = ()


class Controls(
    Struct,
    frozen=True,
    omit_defaults=True,
    rename={"paused_jobs": "held", "last_pauses": "lulls", "new_names": "heirs"},
):
    """What operators have decided about the namespace, and a digest of the stored definitions.

    Every node keeps a copy. The digest serves dispatchers and dynamic schedules, which do not see
    their job's stored definition.
    """

    # The pause of all jobs, and those of groups by name. They cover jobs declared later too.
    everything: AuditStamp | None = None
    groups: dict[str, AuditStamp] = {}
    # Nodes that take no new work, by name.
    standby: dict[str, AuditStamp] = {}
    # The digest begins here. The jobs that are paused in any way, under their old names too.
    paused_jobs: frozenset[str] = frozenset()
    # Each task's latest pause that is over.
    last_pauses: dict[str, PausePeriod] = {}
    # The hooks of each job that has any.
    hooks: dict[str, tuple[str, ...]] = {}
    # From each alias to the present name of its job.
    new_names: dict[str, str] = {}
    # The placements in force that are not the default, with counts in place of parameters.
    placements: dict[str, Placement] = {}
    # The limits that are overridden, and the partitions that are paused, of each job that has any.
    limits: dict[str, Limits] = {}
    paused_partitions: dict[str, tuple[str, ...]] = {}


class SkippedRange(Struct, frozen=True):
    """Windows that a pause, a retirement or a change of schedule has passed over.

    The windows of `schedule` from the job's cursor to `until` are to be recorded as skipped.
    """

    schedule: dict[str, Any]
    until: int
    reason: str
    # But those up to here were due before the pause or change, and `missed` may yet run them.
    owed_until: int = 0


class StoredDefinition(
    Struct,
    frozen=True,
    omit_defaults=True,
    rename={
        "skipped_range": "gap",
        "controls": "choices",
        "old_names": "former",
        "last_pause": "lull",
    },
):
    """What a job's record holds: the definition in force, its controls, and what deploys left.

    `_policy.deploys` writes it, and `_policy.effective_definition` reads it for the planner.
    """

    # A `Definition`. It stays encoded, so that an older release never drops options that it does
    # not know.
    definition: str
    # The fingerprints of this job's definitions, in the order that the store first saw them.
    seen: tuple[str, ...]
    # When the definition came into force.
    adopted: int = 0
    # The windows that the latest resumption or change of schedule passed over.
    skipped_range: SkippedRange | None = None
    # No manifest declares the job any more, so its schedule does not fire.
    retired: bool = False
    # What operators have decided about this job alone.
    controls: JobControls = JobControls()
    # The pause in force: that of the job, of its group or of everything.
    paused: AuditStamp | None = None
    # The jobs that name it in `after`.
    downstream: tuple[str, ...] = ()
    # The job that has taken over this name, with its cursor and its controls.
    alias_of: str | None = None
    # The names whose schedule state and dynamic schedules are now this job's.
    old_names: tuple[str, ...] = ()
    # Its latest pause or retirement that is over.
    last_pause: PausePeriod | None = None
    # Once its shards' parameters have changed, the fingerprints of those that it had at first.
    # See `_policy.shard_state`.
    first_parameters: tuple[str, ...] = ()

    @property
    def shard_parameters(self) -> tuple[str, ...]:
        """Each shard's parameter as JSON, with any override. Empty if they have none."""
        shards = self.placement_over(read_header(self.definition).placement).shards
        return shards if isinstance(shards, tuple) else ()

    @property
    def version(self) -> str:
        """Differs after any change of the definition or of an override."""
        controls = self.controls
        overrides = controls.override, controls.placement_override, controls.limits_override
        return fingerprint(encode([self.definition, *overrides]))

    def schedule_over(self, declared: dict[str, Any]) -> dict[str, Any]:
        """The schedule in force: any override, or else the declared one. A task never has one."""
        override = self.controls.override
        return override.schedule if override and declared else declared

    def placement_over(self, declared: Placement | None) -> Placement:
        """The placement in force: the declared one, with any override applied."""
        placement, override = declared or ANYWHERE, self.controls.placement_override
        if not override:
            return placement
        # A deploy may have taken the shards out of the handler.
        if placement.shards and override.shards:
            placement = replace(placement, shards=override.shards)
        return replace(
            placement,
            prefer=placement.prefer if override.prefer is None else override.prefer or None,
            require=placement.require if override.require is None else override.require or None,
        )


def names_in(after: After) -> tuple[str, ...]:
    return (after,) if isinstance(after, str) else after or ()


def encode(document: object) -> str:
    """JSON that is the same for equal documents."""
    return msgspec.json.encode(document, order="deterministic").decode()


def decode(text: str, kind: type[T]) -> T:
    """Read a stored record from JSON, or raise `ConfigError`."""
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        what = re.sub(r"\B(?=[A-Z])", " ", kind.__name__.removeprefix("Stored")).lower()
        raise ConfigError(f"the stored {what} is unreadable: {error}") from None


def fingerprint(text: str) -> str:
    """A short hash of `text`, which is the same in every process and release."""
    return sha256(text.encode()).hexdigest()[:16]


@lru_cache(maxsize=16_384)
def read_header(definition: str) -> DefinitionHeader:
    """The header of an encoded definition. It is empty if the definition is unreadable."""
    with suppress(ConfigError):
        return decode(definition, DefinitionHeader)
    return DefinitionHeader()
