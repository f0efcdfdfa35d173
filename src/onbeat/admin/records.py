"""The records that `Admin` returns. The REST API returns them too, with these docstrings.

Instants are aware datetimes, and durations are in seconds. Later releases may add fields.
"""

from collections import Counter
from datetime import datetime
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from msgspec import Struct

from onbeat._core.records import RunState
from onbeat._shared.batches import BatchState

T = TypeVar("T")

# What became of a window, the worst first. "late" means that it succeeded, but began late.
Fate: TypeAlias = Literal[
    "failed", "lost", "running", "pending", "cancelled", "skipped", "late", "succeeded"
]


class Page(Struct, Generic[T], frozen=True, kw_only=True):
    """One page of a listing."""

    items: list[T]
    """The records on this page."""
    next: str | None = None
    """Give this as `after` to get the following page. It is None on the last."""
    total: int | None = None
    """How many records match on all pages, or None if they were not counted."""
    capped: bool = False
    """Whether counting stopped early, so that there are at least `total`."""


class Decision(Struct, frozen=True, kw_only=True):
    """Who set a pause, an override or a standby, and when."""

    by: str
    """The operator: `user@host`, or the name that was given to `Admin.acting_as`."""
    at: datetime
    """When it was set, by the store's clock."""


# Jobs


class JobRecord(Struct, frozen=True, kw_only=True):
    """A job or a task, with what is in force for it and what its code declares."""

    name: str
    """The job's name."""
    state: Literal["active", "paused", "retired"] = "active"
    """A job is retired when no node has declared it for `retire_after`, or it was removed."""
    schedule: str = ""
    """The schedule in force, in short. It is "task" for a task."""
    in_words: str = ""
    """The schedule in force, in words."""
    timezone: str = "UTC"
    """The zone in which that schedule is read."""
    dialect: str | None = None
    """The dialect of that schedule, if it is one cron expression."""
    next: datetime | None = None
    """The first window that has not been fired. It is in the past while the job is behind."""
    failover: bool = False
    """Whether a run starts again on another node when its own node dies."""
    group: str | None = None
    """The group that the job is in."""
    description: str | None = None
    """What the job's author says that it does."""
    command: str | None = None
    """A command job's command, or an HTTP job's method and URL, without credentials."""
    stored: bool = False
    """Whether the job was imported into the store, and not declared by nodes."""
    aliases: list[str] = []
    """The old names that it declares."""
    after: str | None = None
    """The upstream job, after whose successes it runs, if it has just one."""
    upstreams: list[str] = []
    """All its upstream jobs."""
    paused: Decision | None = None
    """Who paused it and when, if it is paused."""
    paused_as: Literal["job", "group", "everything"] | None = None
    """Whether that pause is the job's own, its group's or that of the whole namespace."""
    overridden: Decision | None = None
    """Who overrode its schedule and when, if anybody has."""
    declared_schedule: str = ""
    """The schedule in the code, which differs from `schedule` under an override."""
    shards: int | str = 1
    """The number of shards in force, or "per-node"."""
    disabled_shards: list[int] = []
    """The shards that an operator has disabled."""
    strategy: str = "balanced"
    """How its shards are placed on nodes."""
    weight: float = 1
    """The load of one of its shards, against each node's `capacity`."""
    prefer: dict[str, list[str]] = {}
    """The labels, with their values, of the nodes that get its runs first."""
    require: dict[str, list[str]] = {}
    """The labels, with their values, that a node must have to run it."""
    relocated: Decision | None = None
    """Who overrode its shards, `prefer` or `require` and when, if anybody has."""
    declared_shards: int | str = 1
    """The number of shards in the code."""
    requests: list[str] = []
    """The backfills and single runs that wait their turn, in words."""
    downstream: list[str] = []
    """The jobs that name this one in `after`."""
    declared_prefer: dict[str, list[str]] = {}
    """The `prefer` in the code."""
    declared_require: dict[str, list[str]] = {}
    """The `require` in the code."""
    declared_timezone: str = "UTC"
    """The zone of the schedule in the code."""
    options: dict[str, str] = {}
    """Its other options that apply, such as "retries" or "timeout", as they would be typed."""
    limits: dict[str, str] = {}
    """Its "concurrency", "rate", "partition_concurrency" and "partition_rate" that are in force."""
    limits_overridden: Decision | None = None
    """Who overrode a limit and when, if anybody has. `options` has those in the code."""
    paused_partitions: dict[str, Decision] = {}
    """The partitions that are paused, each with who did so and when."""
    version: str = ""
    """Differs once its definition or an override has changed. A change can be made to need it."""
    nodes: int
    """How many live nodes declare it."""
    problems: list[str]
    """What keeps it from running as its owner would expect, with the remedy."""


class GroupRecord(Struct, frozen=True, kw_only=True):
    """A group of jobs, which can be paused together."""

    name: str
    """The group's name."""
    jobs: int
    """How many jobs and tasks are in it, without the retired ones."""
    paused: Decision | None
    """Who paused the group and when, if it is paused."""


class ShardRecord(Struct, frozen=True, kw_only=True):
    """One shard of a job, and where its next run is meant to go."""

    shard: int
    """The shard's number, from 0."""
    parameter: Any
    """Its parameter, if the job's `shards` is a list."""
    node: str | None
    """The node's name. It is None if no node can take it, if any may, or if a function decides."""
    disabled: bool
    """Whether an operator has disabled it."""


class PreviewRecord(Struct, frozen=True, kw_only=True):
    """What a schedule means, and when it would fire."""

    schedule: str
    """The schedule in short."""
    in_words: str
    """The schedule in words."""
    timezone: str
    """The zone in which it was read."""
    next: list[datetime]
    """Its next times, in that zone."""


# Runs


class AttemptRecord(Struct, frozen=True, kw_only=True):
    """An earlier attempt of a run, which ended without ending the run."""

    attempt: int
    """The attempt's number, from 1."""
    node: str
    """The name of the node that ran it."""
    started: datetime
    """When it started."""
    finished: datetime
    """When it ended."""
    reason: str
    """Why it ended, such as the last line of its error."""


class RunRecord(Struct, frozen=True, kw_only=True):
    """One run of a job or a task, which is pending, running or finished."""

    id: str
    """The run's id."""
    job: str
    """The name of its job or task. A finished run keeps that name when the job is renamed."""
    state: RunState
    """Whether it is pending or running, or else how it ended."""
    reason: str | None
    """Why it is in that state, such as the last line of its error, or what it waits for."""
    due: datetime
    """The time of its window, or when a task's run was meant to start."""
    windows: int
    """How many windows a skipped record stands for, of which `due` is the first. Otherwise 1."""
    shard: int
    """The number of its shard, from 0."""
    shards: int
    """How many shards its window has."""
    parameter: Any
    """Its shard's parameter, if the job's `shards` is a list."""
    hook: str | None
    """Which hook it is, "before" or "after" the shards, if it is not a shard itself."""
    key: str | None
    """The key with which a task was enqueued or scheduled."""
    partition: str | None = None
    """The partition of a task's run."""
    batch: str | None = None
    """The id of the batch that has it as a member, or as its `then`."""
    attempt: int
    """The number of its latest attempt."""
    node: str | None
    """The name of the node that has it, or had it."""
    node_id: str | None
    """That node's id, which is new each time that the node starts."""
    started: datetime | None
    """When its latest attempt started."""
    finished: datetime | None
    """When it ended."""
    error: str | None
    """The traceback of a failed run."""
    output: str | None
    """The end of a command's output, or the status and beginning of an HTTP reply."""
    arguments: str | None
    """A task's arguments, as JSON text."""
    meta: str | None = None
    """The `meta` of its call, as JSON text."""
    carried: str | None = None
    """The context variables that it carries, as JSON text."""
    result: str | None
    """What a task returned, as JSON text. A command may have a result too."""
    done: int | None
    """How much is done, as its handler last told `progress()`, or a dataflow run has counted."""
    total: int | None
    """How much there is to do, as its handler last told `progress()`."""
    fetched: int | None
    """How many items a dataflow run has fetched."""
    failed: int | None
    """How many items of a dataflow run have failed."""
    request: str | None
    """Who asked for it and how, if its schedule did not."""
    ready: datetime
    """From when it may start, or could. For a retry, that is later than `due`."""
    expires: datetime | None = None
    """When a pending run is skipped, unless it has started."""
    dead_letter: bool
    """Whether it is kept until it is retried or discarded."""
    attempts: list[AttemptRecord]
    """Up to ten of its latest earlier attempts, the oldest first."""
    retriable: bool = False
    """Whether it has failed, was lost or cancelled, or has expired, and so can be retried."""
    version: str = ""
    """Changes when it starts, ends, is retried or is replaced. An action can insist on it."""


class FailedRunsRecord(Struct, frozen=True, kw_only=True):
    """A job's failed and lost runs at one moment, including those under its old names."""

    count: int
    """How many there are."""
    capped: bool
    """Whether counting stopped early, so that there are at least `count`."""
    version: str
    """Give this to `retry_failed` or `discard_failed`, to leave alone any run that fails later."""


class RetryCount(int):
    """How many runs are pending again. It is an `int`, which also has the attribute `left`."""

    left: int
    """How many of the runs that were asked for could not be retried."""

    def __new__(cls, retried: int, left: int = 0) -> "RetryCount":
        count = super().__new__(cls, retried)
        count.left = left
        return count


class WindowRecord(Struct, frozen=True, kw_only=True):
    """What became of one window of a job, over all of its runs. For a task, it is one run."""

    due: datetime
    """The time of the window."""
    fate: Fate
    """The worst state among its enabled shards, or "late" for a success over 5 s late."""
    reason: str | None
    """The reason of the first run that is in that state."""
    windows: int
    """How many windows a skipped record stands for, of which `due` is the first. Otherwise 1."""
    lateness: float | None
    """Seconds from `due`, or from its upstream job's success, to the first start."""
    duration: float | None
    """Seconds for which a last attempt of its runs was in progress. None until all have ended."""
    nodes: list[str]
    """The names of the nodes that have its runs, or had them."""
    runs: list[RunRecord]
    """Its runs, in order of shard. A window with very many has only some of them here.

    The windows of a pause that still lasts have none.
    """


class StepRecord(Struct, frozen=True, kw_only=True):
    """A step that a run has finished."""

    name: str
    """The name that the handler gave it."""
    attempt: int
    """The attempt that ran it."""
    started: datetime
    """When it began, by its node's clock."""
    finished: datetime
    """When it returned."""
    result: str | None
    """What it returned, as JSON, or None if that is over 4 KiB."""


class BatchRecord(Struct, frozen=True, kw_only=True):
    """A batch, and how far it has got."""

    id: str
    """The id, with which each member's id begins."""
    state: BatchState
    """It is "filling" while calls are stored. If they stop short, "abandoned" or "cancelled"."""
    key: str | None
    """The key with which it was made."""
    tasks: list[str]
    """The first 20 tasks among its members."""
    total: int
    """How many members it has."""
    succeeded: int
    """How many of them have succeeded."""
    failed: int
    """How many have ended in any other way. The rest are pending or running."""
    created: datetime
    """When it was made."""
    ended: datetime | None
    """When its last member was found to have ended."""
    then: str | None
    """The task to enqueue at its end."""
    then_id: str | None
    """The id of that run, once it is enqueued."""


class GraphJobRecord(Struct, frozen=True, kw_only=True):
    """One job of a graph."""

    name: str
    """The job's name."""
    after: list[str]
    """Its upstream jobs."""
    fates: list[Fate | None]
    """What became of it in each of the graph's windows, or None where it has no run.

    A window that was backfilled or retried has its latest outcome.
    """


class GraphRecord(Struct, frozen=True, kw_only=True):
    """The jobs that lead to a job and follow from it."""

    windows: list[datetime]
    """The latest windows of the job and of those that lead to it, the oldest first."""
    jobs: list[GraphJobRecord]
    """The jobs, each after its upstreams."""


# The cluster


class SummaryRecord(Struct, frozen=True, kw_only=True):
    """The counts of a whole cluster."""

    namespace: str
    """The cluster's namespace."""
    store: str
    """The store's URL, without its secrets."""
    now: datetime
    """The time by the store's clock."""
    jobs: int
    """How many jobs and tasks there are, without the retired ones."""
    paused_jobs: int
    """How many of those are paused."""
    paused: Decision | None
    """Who paused everything and when, if everything is paused."""
    nodes: int
    """How many nodes have a lease."""
    running: int
    """How many runs are in progress."""
    ready: int
    """How many pending runs could start now."""
    pending: int
    """How many runs are pending, due or not."""
    capped: bool
    """Whether counting stopped early, so that `ready` and `pending` are lower bounds."""


class NodeRecord(Struct, frozen=True, kw_only=True):
    """One node of a cluster, from its start to its end."""

    id: str
    """The node's id, which is new each time that it starts."""
    name: str
    """Its `node_name`, which by default is its host and process id."""
    state: Literal["alive", "silent", "dead", "left"]
    """A silent node's lease has run out, but no other node has marked it dead yet."""
    host: str
    """The name of its host."""
    pid: int
    """Its process id."""
    labels: dict[str, str]
    """Its labels, which jobs can `prefer` or `require`."""
    exclusive: bool
    """Whether it takes only the work that `require`s its labels or its name."""
    capacity: float
    """Its share of balanced shards, relative to other nodes."""
    started: datetime
    """When it joined."""
    last_seen: datetime
    """When it last renewed its lease."""
    clock_offset: float
    """Seconds by which its host's clock is ahead of the store's."""
    running: int
    """How many runs it has in hand."""
    standby: Decision | None
    """Who drained it and when, while it takes no new work."""
    workers: int
    """How many plain handlers it can run at once."""
    async_workers: int
    """How many coroutine handlers it can run at once."""
    stalled: list[str]
    """The names of its services that have stopped making progress."""


class QueueRecord(Struct, frozen=True, kw_only=True):
    """The pending runs of one task, or of all scheduled jobs together."""

    job: str | None
    """The task's name. It is None for the windows of scheduled jobs, which share a queue."""
    ready: int
    """How many pending runs could start now."""
    pending: int
    """How many runs are pending, due or not."""
    capped: bool
    """Whether counting stopped early, so that `ready` and `pending` are lower bounds."""
    age: float
    """Seconds for which the oldest ready run has waited."""


class PeriodRecord(Struct, frozen=True, kw_only=True):
    """What the cluster did in one period of its activity."""

    start: datetime
    """When the period begins."""
    succeeded: int
    """How many runs succeeded."""
    failed: int
    """How many runs failed or were lost."""
    retried: int
    """How many attempts ended with another to follow."""
    skipped: int
    """How many windows were skipped."""
    mean_lateness: float | None
    """Mean seconds from when an attempt could start until it did. None if no attempt ended."""
    worst_lateness: float | None
    """The longest of those waits, in seconds. None if no attempt ended."""


class ActivityRecord(Struct, frozen=True, kw_only=True):
    """The cluster's outcomes and lateness over a span of the past, period by period."""

    step: float
    """The length of each period, in seconds."""
    periods: list[PeriodRecord]
    """The periods, in order and without gaps. The last is not over yet."""
    slowest: list[tuple[str, float]]
    """Up to ten jobs, with the seconds of their longest attempts in those periods."""
    failing: list[tuple[str, int]]
    """Up to ten jobs, with how many of their runs failed or were lost in those periods."""
    deleted: list[str] = []
    """Those of these jobs that no longer exist."""


class ChangeRecord(Struct, frozen=True, kw_only=True):
    """One thing that an operator did, from the audit log."""

    at: datetime
    """When it was done, by the store's clock."""
    by: str
    """The operator: `user@host`, or the name that was given to `Admin.acting_as`."""
    action: str
    """What was done, such as "pause" or "run now"."""
    target: str
    """The name of the job, group, node, lock or namespace that it was done to."""
    detail: str | None
    """More about it, such as a run's id or a new schedule."""
    run: str | None = None
    """The id of the run, if it was done to one."""
    key: str | None = None
    """That run's key."""


class FindingRecord(Struct, frozen=True, kw_only=True):
    """Something wrong that the doctor has found, with its cause and its remedy.

    These are the codes, each with its severity. About the store:

    - `store-away` (error): The store does not answer. `Admin.doctor` raises `StoreError` instead.
    - `schema-newer` (warning, or error if it cannot be opened): A newer release has upgraded the
      store.
    - `schema-older` (error): The store is in an older format. Nothing else is checked until it is
      upgraded.
    - `redis-evicts` (error, or warning with `accept_loss`): Redis has a `maxmemory` and a policy
      other than `noeviction`, or does not tell its policy.
    - `redis-forgets` (error if writes are refused for it, else warning): `appendonly` or
      `appendfsync` is `no`.
    - `commits-unflushed` (warning): PostgreSQL's `fsync` is off, MySQL does not flush its redo log
      or its binary log at each commit, or Redis has `no-appendfsync-on-rewrite`.
    - `narrow-encoding` (warning): A PostgreSQL database is in an encoding, such as LATIN1, that
      cannot hold every character.
    - `alembic-drops` (warning): The table `alembic_version` is beside onbeat's, and the installed
      Alembic is older than 1.18, so its autogenerate needs a hook.
    - `failover-loses` (warning): Redis has replicas and the URL no `wait_replicas`, or a PostgreSQL
      URL has several hosts and the server no `synchronous_standby_names`.
    - `few-replicas` (error): Redis has fewer replicas than `wait_replicas`.
    - `history-gives-way` (warning): In the last day, Redis was short of memory, and finished runs
      were deleted early.
    - `vacuum-blocked` (warning): For 2 min or more, something has kept PostgreSQL from removing
      dead rows, and `onbeat_runs` and `onbeat_jobs` have 10,000 of them.

    About the cluster and its nodes:

    - `no-nodes` (error if there is work, else warning): No node has a lease.
    - `all-paused` (warning): Everything is paused.
    - `clock-skew` (warning from 5 s, error from 1 min): A node's clock differs from the store's.
    - `node-stalled` (error): A node renews its lease, but one of its services makes no progress.
    - `node-unrequired` (warning): A node is exclusive, and none of its jobs requires it.
    - `node-silent` (warning): A lease has run out, and no other node has marked it dead yet.

    About jobs, runs and batches:

    - `job-overdue` (error): A window is unfired after 1 min or unstarted after 5, or
      `expect_success_every` has passed.
    - `job-orphaned` (warning during a deploy or a drain, then error): Nodes run, but none declares
      the job, allows it, has the labels that it requires, or takes work; or all that could are
      exclusive.
    - `upstream-gone` (error): A job runs `after` one that is retired, or that no node has declared.
    - `batch-abandoned` (error): The producer of one of the 100 oldest unfinished batches stopped
      before its last call.
    - `job-failing` (warning): A scheduled job has not succeeded, on every shard, since a run failed
      for good or was lost.
    - `job-crashing` (error): Nodes have died under a job or task three times in a row, so it is
      held back.
    - `job-unreadable` (error): Its stored definition is damaged, or from a newer release.
    - `cursor-ahead` (error): The store's clock was once ahead, so the job waits for it to catch up.
    - `definitions-conflict` (warning): Live nodes declare a job differently, or code displaces a
      stored job.
    - `backlog` (warning): A ready run has waited for over 5 min. One that was enqueued for a past
      time counts from then.
    - `run-hung` (error 10 s past its `timeout`, else warning): A run is past `warn_after`. With
      neither limit, it is past 15 min, ten times the job's mean, and its longest run; or, for a
      first run, past 6 h.

    About locks:

    - `locks-unreadable` (warning): The locks' store or table cannot be read.
    - `lock-stuck` (error with no deadline, else warning): A lock has been held, or will be, for
      over a day.
    - `lock-time-zone` (error): A lock was taken over 5 min in the future.
    - `lock-always-skipped` (warning): No node has got it in 10 tries over 10 min, or in 3 over an
      hour.
    - `lock-one-holder` (warning): One node got it 20 times running, while others were skipped as
      often.
    """

    code: str
    """The kind of finding, such as "job-overdue"."""
    severity: Literal["error", "warning"]
    """How serious it is."""
    about: Literal["store", "cluster", "job", "node", "lock", "run", "batch"]
    """What kind of thing its subject is."""
    subject: str | None
    """That thing's name, or a run's id. None if it is about the whole, or stands for many."""
    summary: str
    """What is wrong."""
    cause: str
    """Why, as far as the store shows."""
    remedy: str
    """What to do about it."""


# Imports


class DifferenceRecord(Struct, frozen=True, kw_only=True):
    """What an import does to one stored job."""

    name: str
    """The job's name."""
    change: Literal["added", "changed", "removed", "unchanged"]
    """What happens to it."""
    keys: dict[str, tuple[str | None, str | None]]
    """Each dotted key that differs, with its JSON before and after. A likely secret is "***"."""
    schedule: str = ""
    """Its schedule in short: the new one, unless it is removed."""
    timezone: str = "UTC"
    """The zone in which that schedule is read."""
    next: datetime | None = None
    """Its next window. It is None for a job that is removed."""
    command: str | None = None
    """Its command, or its HTTP method and URL, without credentials."""


class ImportRecord(Struct, frozen=True, kw_only=True):
    """What an import did to the stored jobs, or in a dry run would do."""

    jobs: list[DifferenceRecord]
    """The jobs in the order of the file, and then those that are removed."""
    others: list[str]
    """The names of the stored jobs that the file does not have, and that stay."""
    warnings: list[str]
    """What may not be as the file's author meant it."""
    mistakes: list[str]
    """What is wrong in the file. Only a dry run or a partial import returns any."""

    @property
    def summary(self) -> str:
        """The changes in a few words, such as "2 added, 1 unchanged"."""
        counts = Counter(job.change for job in self.jobs)
        return ", ".join(f"{count:,} {change}" for change, count in counts.items()) or "no jobs"
