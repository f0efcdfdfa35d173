"""From the options of a job or a task to its `Definition`.

The TypedDicts list the options that each decorator takes, and so also the keys of a jobs file.
`Scheduler.job` says what they mean.

An option travels in the `Definition`, so a new one changes no store. `git grep warn_after` shows a
whole example. To add one:

1. Add its keyword to one of the TypedDicts. Check it in `_common_definition` if jobs and tasks both
   take it, or else in `job_definition` or `task_definition`.
2. Give `Definition` a field with a default. Defaults are not encoded, so stored jobs stay as they
   are. Pin its name in `tests/core/test_stored_spellings.py`.
3. Write the decision as a pure function in `_policy`, and call it from `_engine`. Whether a run
   starts is asked in `Executor._skip_reason`, and how it ends in `completion_of`.
4. For jobs files, list a duration in `_DURATION_KEYS` (`_jobfiles.tables`), and a number or a
   switch in `_UNQUOTED_KEYS` (`_jobfiles.toml`).
5. Add it to `_options` in `admin.views`, so that listings and the console show it.
6. Describe it in the decorators' docstrings, and add a scenario to `tests/engine/`.

An option of one call, such as `delay`, takes another way:

1. Add it to `Task.using`, and to `EnqueueOptions` and `enqueue_options` in `tasks.enqueueing`.
2. Have `insert_params` put it in a new field of `RunMeta`, and pin that name. A new field of `Run`
   would change every store's format. The store sets `due` by its own clock, so carry a duration and
   not an instant.
3. Act on it as above, and have `transitions.replayed` clear it if an operator's retry should ignore
   it.
4. Offer it to operators in `Admin.enqueue`, `onbeat enqueue` and the REST route.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from itertools import pairwise
from typing import Any, Literal, TypeAlias, TypedDict, get_args

from msgspec.structs import replace

from onbeat._core.actions import CommandOptions, HttpOptions
from onbeat._core.definitions import After, Backoff, Definition, Hook, Missed, Overlap
from onbeat._core.errors import ConfigError, short_repr
from onbeat._core.limits import checked_limits
from onbeat._core.placement import (
    ANYWHERE,
    PER_NODE,
    Placement,
    SelectorOption,
    ShardsOption,
    StrategyFunction,
    checked_selector,
    checked_shards,
)
from onbeat._core.time import SECOND, Clock, Duration, format_millis, to_millis
from onbeat._core.validation import (
    checked_choice,
    checked_count,
    checked_name,
    checked_positive,
    checked_priority,
    checked_switch,
    refuse_unknown,
)
from onbeat._policy.effective_definition import is_empty
from onbeat._runner.dataflow.settings import FlowOptions, FlowSettings
from onbeat._runner.retry_rules import BackoffFunction, ExceptionTypes, RetryRules
from onbeat.locks import Lock
from onbeat.locks.lease import LockConfig
from onbeat.locks.names import fixed_name
from onbeat.triggers.base import EARLIEST
from onbeat.triggers.limits import Exclude
from onbeat.triggers.schedule import PacedSchedule, Schedule

_MAX_DESCRIPTION_LENGTH = 1000
# A job's name or its function.
JobReference: TypeAlias = str | Callable[..., Any]

_MOST_UPSTREAMS = 100
_MAX_ALIASES = 10
_MAX_BACKOFFS = 100
# How many coming windows are looked at to find a schedule's shortest interval.
_WINDOWS_SAMPLED = 64
_STRATEGIES = ("balanced", "average", "rotate")


class CommonOptions(TypedDict, total=False):
    """The options that both tasks and jobs take."""

    name: str
    aliases: Iterable[str]
    group: str
    description: str
    failover: bool
    retries: int
    backoff: Duration | Sequence[Duration] | BackoffFunction
    retry_on: type[BaseException] | ExceptionTypes
    fail_on: type[BaseException] | ExceptionTypes
    on_failure: str | Callable[..., Any] | None
    timeout: Duration | None
    warn_after: Duration | None
    expect_success_every: Duration | None
    isolate: bool
    keep_logs: bool
    priority: int
    concurrency: int | None
    lock: Lock
    prefer: SelectorOption | None
    require: SelectorOption | None


class FlowControlOptions(TypedDict, total=False):
    """Which of a task's runs may start, and when."""

    rate: str | None
    partition: str | None
    partition_concurrency: int | None
    partition_rate: str | None
    ordered: bool
    expires: Duration | None


class TaskDeclarationOptions(CommonOptions, FlowControlOptions, total=False):
    """The options of `@app.task`."""


class WindowOptions(TypedDict, total=False):
    """When windows start, and what late or overlapping ones do. Dynamic schedules take them too."""

    missed: Missed
    grace: Duration
    overlap: Overlap
    jitter: Duration | None


class JobOptions(CommonOptions, WindowOptions, total=False):
    """The options of `@app.job`."""

    after: JobReference | Sequence[JobReference] | None
    shards: ShardsOption
    strategy: Literal["balanced", "average", "rotate"] | StrategyFunction
    weight: float
    before_window: Callable[[], object] | None
    after_window: Callable[[], object] | None


class TriggerOptions(TypedDict, total=False):
    """The limits that every trigger takes."""

    start: datetime | None
    end: datetime | None
    times: int | None
    exclude: Exclude


class ShorthandOptions(JobOptions, TriggerOptions, total=False):
    """The options of `@app.cron` and `@app.every`, which also build the trigger."""


class DataflowOptions(JobOptions, FlowOptions, total=False):
    """The options of `@app.dataflow`."""


class CommandJobOptions(JobOptions, CommandOptions, total=False):
    """The options of `app.command`."""


class HttpJobOptions(JobOptions, HttpOptions, total=False):
    """The options of `app.http`."""


def split_action(options: Mapping[str, Any], kind: type) -> tuple[Any, Any]:
    """Separate a command's or HTTP call's options from the job's. `kind` lists both."""
    refuse_unknown(options, kind.__annotations__)
    job_options, action_options = _partition(options, JobOptions)
    return action_options, job_options


def split_dataflow(options: DataflowOptions, timezone: str) -> tuple[FlowSettings, Any]:
    """Separate a dataflow job's own settings from the options that any job has."""
    refuse_unknown(options, DataflowOptions.__annotations__)
    settings = FlowSettings.read(options, timezone)
    _, job_options = _partition(options, FlowOptions)
    if settings.mode == "continuous":
        overlap = job_options.setdefault("overlap", "queue")
        if overlap != "queue":
            raise ConfigError(
                f"overlap={short_repr(overlap)} does not suit a continuous job, each of whose runs "
                "makes way for the next; remove it"
            )
        if job_options.get("jitter"):
            raise ConfigError("jitter= does not suit a continuous job; remove it")
        # The next window would fetch the same items, so waiting for it avoids no repeat.
        job_options.setdefault("failover", True)
    return settings, job_options


def split_trigger(options: ShorthandOptions) -> tuple[Any, Any]:
    """Separate the trigger's options from the job's."""
    refuse_unknown(options, ShorthandOptions.__annotations__)
    return _partition(options, TriggerOptions)


def job_definition(
    schedule: Schedule, options: JobOptions, after: After, *, strict: bool = True
) -> Definition:
    """Check a job's options, and build its definition. `after` is from `checked_after`.

    With `strict`, an option that the others leave without effect is refused.
    """
    refuse_unknown(options, JobOptions.__annotations__)
    # An application must still start after its one-off job has had its day.
    since = EARLIEST if schedule.expires else Clock().wall()
    if not is_empty(schedule) and schedule.next_after(since) is None:
        raise never_fires_error(schedule)
    definition = replace(
        _common_definition(schedule.data, options, failover=False),
        after=after,
        hooks=tuple(hooks_of(options)),
        timezone=None if schedule.declared_in == "UTC" else schedule.declared_in,
    )
    definition = with_window_options(definition, schedule, options, strict=strict)
    if definition.hooks and definition.overlap == "allow":
        raise ConfigError('windows with hooks never overlap; use overlap="skip" or "queue"')
    if strict:
        _refuse_ineffective(definition, options)
    return definition


def hooks_of(options: JobOptions) -> dict[Hook, Callable[[], object]]:
    """The functions given as `before_window` and `after_window`."""
    before, after = options.get("before_window"), options.get("after_window")
    given: dict[Hook, Callable[[], object] | None] = {"before": before, "after": after}
    return {hook: function for hook, function in given.items() if function is not None}


def task_definition(options: TaskDeclarationOptions) -> Definition:
    """Check a task's options, and build its definition, which has no schedule."""
    refuse_unknown(options, TaskDeclarationOptions.__annotations__)
    limits, template = checked_limits(options), options.get("partition")
    definition = replace(
        _common_definition({}, options, failover=True),
        rate=limits.rate,
        partition=None if template is None else _checked_template(template),
        partition_concurrency=limits.partition_concurrency,
        partition_rate=limits.partition_rate,
        ordered=checked_switch(options.get("ordered", False), "ordered"),
        expires=_optional_millis(options.get("expires"), "expires", 1),
    )
    if definition.ordered and (limits.partition_concurrency or 1) > 1:
        raise ConfigError(
            f"partition_concurrency={limits.partition_concurrency} has no effect with "
            "ordered=True, under which one run of a partition goes at a time; remove one of them"
        )
    _refuse_ineffective(definition, options)
    return definition


def with_window_options(
    definition: Definition, schedule: Schedule, options: WindowOptions, *, strict: bool = True
) -> Definition:
    """Check the `WindowOptions`, and return the definition with them."""
    missed = checked_choice(options.get("missed", "latest"), "missed", get_args(Missed))
    overlap = checked_choice(options.get("overlap", "skip"), "overlap", get_args(Overlap))
    if isinstance(schedule, PacedSchedule) and overlap == "allow":
        raise ConfigError(
            f'runs of mode="{schedule.mode}" never overlap; remove overlap=, or use mode="grid"'
        )
    grace = to_millis(options.get("grace", definition.grace / 1000), "grace", at_least=1)
    if strict and "grace" in options and missed != "skip":
        raise ConfigError(
            f"grace={short_repr(options['grace'])} has no effect with "
            f"missed={short_repr(missed)}, under which a window runs however late; "
            'set missed="skip", or remove grace'
        )
    if strict and missed == "all" and isinstance(schedule, PacedSchedule) and not definition.after:
        raise ConfigError(
            f'missed="all" has no effect with mode="{schedule.mode}", which has no windows to '
            'catch up on; use mode="grid", or remove missed'
        )
    jitter = _optional_millis(options.get("jitter"), "jitter", 0) or 0
    if strict and jitter and (isinstance(schedule, PacedSchedule) or is_empty(schedule)):
        raise ConfigError(
            f"jitter={short_repr(options['jitter'])} has no effect without windows at fixed times; "
            'add a trigger that has them, such as an interval with mode="grid", or remove jitter'
        )
    return replace(definition, missed=missed, overlap=overlap, grace=grace, jitter=jitter)


def never_fires_error(schedule: Schedule) -> ConfigError:
    return ConfigError(
        f"{schedule.text!r} never fires from now on; check its day, month, year and exclusions"
    )


def name_of(function: Callable[..., Any], options: CommonOptions) -> str:
    """The job's name: the `name` option, or else the function's own."""
    name = options.get("name")
    if name is None:
        name = getattr(function, "__name__", "<lambda>")
        if name == "<lambda>":
            raise ConfigError(f"{short_repr(function)} has no name of its own; give it name=")
    return checked_name(name, "name")


def lock_warning(schedule: Schedule, config: LockConfig) -> str | None:
    """Say what is wrong, and what to set, if a job's lock would make it skip windows."""
    at_most, at_least = config.at_most, config.at_least
    interval = _shortest_interval(schedule, Clock().wall())
    if interval is None:
        return None
    every = format_millis(interval)
    if at_least >= interval:
        return (
            f"at_least={format_millis(at_least)} reaches its interval of {every}, so windows will "
            f"find the lock still held and be skipped; "
            f'set at_least="{_fraction_of(interval, 0.5)}" '
            f'and at_most="{_fraction_of(interval, 0.9)}"'
        )
    if at_most > interval:
        suggestion = (
            format_millis(interval) if at_least > 0.9 * interval else _fraction_of(interval, 0.9)
        )
        return (
            f"at_most={format_millis(at_most)} exceeds its interval of {every}, so after a crash "
            f'windows will be skipped until the lock expires; set at_most="{suggestion}", which '
            "a longer run renews unless keep_alive=False"
        )
    return None


def _partition(options: Mapping[str, Any], kind: type) -> tuple[Any, Any]:
    """The options that the TypedDict `kind` lists, and the others."""
    inside = {key: value for key, value in options.items() if key in kind.__annotations__}
    return inside, {key: value for key, value in options.items() if key not in inside}


def _common_definition(
    schedule: dict[str, Any], options: CommonOptions, *, failover: bool
) -> Definition:
    """Check the options that jobs and tasks share. `failover` is that option's default."""
    group, description = options.get("group"), options.get("description")
    rules, on_failure = RetryRules.read(options), options.get("on_failure")
    return Definition(
        schedule,
        failover=checked_switch(options.get("failover", failover), "failover"),
        group=None if group is None else checked_name(group, "group"),
        description=None if description is None else _checked_description(description),
        priority=checked_priority(options.get("priority", 0)),
        concurrency=checked_limits(options).concurrency,
        retries=checked_count(options.get("retries", 0), "retries", least=0, most=10**6),
        backoff=_checked_backoff(options.get("backoff")),
        retry_on=tuple(sorted(each.__name__ for each in rules.retry_on)),
        fail_on=tuple(sorted(each.__name__ for each in rules.fail_on)),
        on_failure=None if on_failure is None else checked_name(on_failure, "on_failure"),
        timeout=_optional_millis(options.get("timeout"), "timeout", 1),
        warn_after=_optional_millis(options.get("warn_after"), "warn_after", 1),
        expect_success_every=_optional_millis(
            options.get("expect_success_every"), "expect_success_every", SECOND
        ),
        isolate=checked_switch(options.get("isolate", False), "isolate"),
        keep_logs=checked_switch(options.get("keep_logs", False), "keep_logs"),
        aliases=_checked_aliases(options.get("aliases", ())),
        placement=_placement(options),
    )


def _refuse_ineffective(definition: Definition, options: Mapping[str, Any]) -> None:
    """Raise `ConfigError` for an option that the others leave without effect."""
    # An explicit retries=0 switches them off on purpose, as a setting for tests may.
    for option in ("backoff", "retry_on", "fail_on"):
        if options.get(option) is not None and "retries" not in options:
            raise ConfigError(
                f"{option}={short_repr(options[option])} has no effect without retries; "
                f"add retries=, or remove {option}"
            )
    if definition.concurrency and definition.concurrency != definition.most_running:
        raise ConfigError(
            f"concurrency={definition.concurrency} has no effect with "
            f'overlap="{definition.overlap}", under which one run goes at a time; '
            'set overlap="allow" or shards=, or remove concurrency'
        )
    placement = definition.placement or ANYWHERE
    if placement.shards == PER_NODE and (placement.strategy != "balanced" or placement.weight != 1):
        raise ConfigError(
            'strategy= and weight= have no effect with shards="per-node", which gives each node '
            "one shard; remove them"
        )
    if placement.weight != 1 and placement.strategy in ("rotate", "custom"):
        raise ConfigError(
            f"weight={placement.weight} has no effect with this strategy, which places shards "
            'whatever their load; use strategy="balanced" or "average", or remove weight'
        )


def _placement(options: Mapping[str, Any]) -> Placement | None:
    shards, strategy = options.get("shards"), options.get("strategy", "balanced")
    # Beside a lock, shards=1 only spells out the default.
    unsharded = shards is None or (shards == 1 and options.get("lock") is not None)
    placement = Placement(
        None if unsharded else checked_shards(shards),
        "custom" if callable(strategy) else checked_choice(strategy, "strategy", _STRATEGIES),
        checked_positive(options.get("weight", 1), "weight"),
        checked_selector(options.get("prefer"), "prefer"),
        checked_selector(options.get("require"), "require"),
    )
    return None if placement == ANYWHERE else placement


def _optional_millis(duration: Duration | None, option: str, least: int) -> int | None:
    return None if duration is None else to_millis(duration, option, at_least=least)


def _checked_template(template: object) -> str:
    text = checked_name(template, "partition")
    if fixed_name(text) is not None:
        raise ConfigError(
            f"partition={short_repr(text)} is not a template over the arguments; "
            'put a parameter\'s name in braces, as in "{tenant_id}"'
        )
    return text


def _checked_backoff(backoff: Any) -> Backoff | None:
    if callable(backoff):
        return "function"
    if not isinstance(backoff, list | tuple):
        return _optional_millis(backoff, "backoff", 0)
    if not 1 <= len(backoff) <= _MAX_BACKOFFS:
        raise ConfigError(
            f"backoff={short_repr(backoff)} is not allowed; "
            f"list 1 to {_MAX_BACKOFFS} durations, of which the last repeats"
        )
    return tuple(to_millis(each, "backoff") for each in backoff)


def checked_after(after: object, name_of: Callable[[Any], str] | None = None) -> After:
    """Read one upstream job or a list of them. `name_of` finds the job of a function."""
    if after is None:
        return None
    given = after if isinstance(after, list | tuple | set | frozenset) else [after]
    if not 1 <= len(given) <= _MOST_UPSTREAMS:
        raise ConfigError(
            f"after= has {len(given):,} jobs; give 1 to {_MOST_UPSTREAMS}, or leave it out"
        )
    names = sorted(
        {name_of(job) if name_of and callable(job) else checked_name(job, "after") for job in given}
    )
    return tuple(names) if len(names) > 1 else names[0]


def _checked_aliases(aliases: object) -> tuple[str, ...]:
    given = [aliases] if isinstance(aliases, str) or not isinstance(aliases, Iterable) else aliases
    # Sorted, because the order of a set would make each process's definition a new one.
    names = sorted({checked_name(alias, "aliases") for alias in given})
    if len(names) > _MAX_ALIASES:
        raise ConfigError(f"{len(names)} aliases are too many; keep the last {_MAX_ALIASES}")
    return tuple(names)


def _checked_description(text: object) -> str:
    if not isinstance(text, str) or len(text) > _MAX_DESCRIPTION_LENGTH:
        raise ConfigError(
            f"description={short_repr(text)} is not allowed; "
            f"give text of up to {_MAX_DESCRIPTION_LENGTH:,} characters"
        )
    return text.encode(errors="backslashreplace").decode()


def _shortest_interval(schedule: Schedule, now: int) -> int | None:
    windows: list[int] = []
    following = schedule.next_after(now)
    while following is not None and len(windows) < _WINDOWS_SAMPLED:
        windows.append(following)
        following = schedule.next_after(following)
    return min((later - earlier for earlier, later in pairwise(windows)), default=None)


def _fraction_of(interval: int, share: float) -> str:
    """A share of the interval as text, in whole seconds unless it is short."""
    millis = int(interval * share)
    return format_millis(millis - millis % SECOND if millis >= 5 * SECOND else millis)
