"""The records that stores keep: runs, jobs, nodes and key-value entries.

Times are epoch milliseconds on the store's clock, and durations are milliseconds. Some fields hold
text that a higher layer has encoded, which stores keep without reading it.
"""

from hashlib import sha256
from random import Random
from typing import Literal, NamedTuple, Self, TypeAlias, get_args

from msgspec import Struct
from msgspec.structs import replace

RunState: TypeAlias = Literal[
    "pending", "running", "succeeded", "failed", "cancelled", "skipped", "lost"
]
NodeStatus: TypeAlias = Literal["alive", "dead", "left"]

RUN_STATES: tuple[RunState, ...] = get_args(RunState)
LIVE_STATES, FINISHED_STATES = RUN_STATES[:2], RUN_STATES[2:]


# How format 1 spells these fields, as SQL columns and as keys in JSON and MessagePack.
STORED_NAMES = {
    "queue": "lane",
    "meta": "terms",
    "stored_definition": "plan",
    "schedule_state": "memo",
    "bucket": "topic",
}

# The buckets and fixed keys of key-value entries. These are stored formats.

# What operators have changed, by `change_key`.
CHANGES_BUCKET = "changes"
# Each job's circuit breaker.
BREAKERS_BUCKET = "crashes"
# Which application uses the namespace.
OWNER_BUCKET = "owner"
# Where the balanced jobs' shards are.
PLACEMENT_BUCKET, SHARD_MAP_KEY = "placement", "map"
# The stats of jobs and locks, and those of each hour by `hour_key`.
STATS_BUCKET, HOURLY_STATS_BUCKET = "tallies", "activity"
# When the history was last trimmed to its limit, and last cut for lack of memory.
HISTORY_BUCKET, LAST_TRIM_KEY, LAST_CUT_KEY = "history", "trim", "cut"
# The mark of a namespace that a copy or a restore has not finished, and what that has loaded.
RESTORE_BUCKET, UNFINISHED_KEY, JOURNAL_BUCKET = "restore", "unfinished", "restore/journal"

# The line with which a store marks that a schedule's state is that of a schedule it has replaced.
RESTARTED = "restarted"

_END_OF_TIME = 16**12 - 1


class Run(Struct, frozen=True, omit_defaults=True, gc=False, rename=STORED_NAMES):
    """One unit of work, live or finished: a window of a job, a shard of one, or a call of a task.

    A run is created pending, a claim makes it running, and `_policy.transitions` says what follows.
    It keeps its record through all its attempts.
    """

    # From `new_run_id`.
    id: str
    # The name of its job or task.
    job: str
    # The time of its window, or the time that a call was enqueued for. Retries leave it as it is.
    due: int
    # Where it waits while it is pending. A store reads of this only what `partitions` describes.
    queue: str
    # The earliest time at which it may be claimed. A queue is in this order.
    ready_at: int
    state: RunState = "pending"
    # Its slot, which overlap goes by: the shard's number, unless `meta` gives that.
    shard: int = 0
    # How many shards its window has.
    shards: int = 1
    # A task has at most one pending and one running run with each key.
    key: str | None = None
    # Whether it starts again if its node dies. This is as its producer declared it, until a node
    # takes the run and applies its own declaration.
    failover: bool = False
    # The number of its current or last attempt, or 0 before the first.
    attempt: int = 0
    # How many nodes have died while they held it.
    deaths: int = 0
    # The fencing token of its latest claim. An outcome is accepted only with this token.
    token: int = 0
    # The id of the node that claimed it. None while it is pending.
    node: str | None = None
    # When its current or last attempt was claimed. While a debounced run is pending, when its key
    # was first enqueued.
    started: int | None = None
    # When it reached a final state. While it is live, when it expires unless it has started.
    finished: int | None = None
    # In a line, why it ended as it did, or why it waits.
    reason: str | None = None
    # The traceback of its last failure.
    error: str | None = None
    # One skipped record may stand for many windows, of which `due` is the first.
    windows: int = 1
    # Attempts that have used up `retries`: exceptions, and interruptions without `failover`.
    failures: int = 0
    # A task's arguments, and its or a command's result, as JSON that stores do not read.
    payload: str | None = None
    result: str | None = None
    # It is a task's run that failed or was lost. Pruning spares it, so that it can be retried.
    dead_letter: bool = False
    # Encoded `RunMeta`, which stores do not read.
    meta: str | None = None
    # How far its handler says that it has got, as `Progress.text`.
    progress: str | None = None
    # Set while it is running, once an operator has cancelled it.
    cancel_reason: str | None = None
    # The end of a command's output or of a function's logs, or the beginning of an HTTP reply.
    output: str | None = None


def as_running(run: Run, token: int, started: int, node: str) -> Run:
    """A pending run as a claim leaves it."""
    return replace(
        run, state="running", token=token, started=started, node=node, attempt=run.attempt + 1
    )


def has_expired(run: Run, now: int) -> bool:
    """Whether it is too late for a live run to start."""
    return run.finished is not None and run.finished < now


def text_size(run: Run) -> int:
    """The number of characters in those of a run's fields that can be large."""
    return (
        len(run.payload or "")
        + len(run.result or "")
        + len(run.error or "")
        + len(run.output or "")
    )


class Job(Struct, frozen=True, gc=False, rename=STORED_NAMES):
    """A job's position in its schedule, or with a `key`, that of a task's dynamic schedule."""

    # The name of the job or task.
    name: str
    # An encoded `StoredDefinition`, which stores do not read.
    stored_definition: str
    # Starts at the store's time, and grows with each write of `stored_definition`, `schedule_state`
    # or `payload`. A firing that was planned from an older version is refused.
    version: int
    # Every window up to this time has been fired or recorded as skipped.
    cursor: int
    # When a planner should next look at it; None is never.
    wake_at: int | None
    # An encoded `ScheduleState`: the planner's own messages, then those appended by others since.
    schedule_state: str = ""
    # A dynamic schedule's key. Empty in the record of the job or task itself.
    key: str = ""
    # A dynamic schedule's arguments.
    payload: str | None = None


class KvEntry(Struct, frozen=True, gc=False, rename=STORED_NAMES):
    """A key-value entry, whose text stores do not read. Writing one with no text deletes it."""

    bucket: str
    key: str
    text: str | None


def state_bucket(job: str) -> str:
    """The bucket of the `state` that a job's runs pass on to each other."""
    return f"state/{job}"


def state_key(key: str | None, shard: int | str = 0) -> str:
    """The key of the state of one shard, or of one of a task's keys."""
    return f"shard/{shard}" if key is None else f"key/{key}"


def change_key(at: int, serial: str = "") -> str:
    """The key of an operator's change at this time. The newest sorts first."""
    return f"{_END_OF_TIME - at:012x}/{serial}"


def hour_key(hour: int) -> str:
    """The key of an hour's stats. `hour` counts from the epoch."""
    return f"{hour:08x}"


class Node(Struct, frozen=True):
    """One start of one scheduler, and its lease, which ends at `seen + timeout`."""

    # From `new_node_id`.
    id: str
    # The id of the set of jobs that it declares.
    manifest: str
    timeout: int
    # Encoded `NodeDetails`, which stores do not read.
    details: str = "{}"
    # Its wall clock minus the store's.
    skew: int = 0
    state: NodeStatus = "alive"
    # When it joined, and when it last renewed its lease.
    started: int = 0
    seen: int = 0


class NodeDetails(Struct, frozen=True, omit_defaults=True):
    """What a node says about itself, for placement and for operators."""

    host: str = ""
    pid: int = 0
    labels: dict[str, str] = {}
    # Its size relative to other nodes, which decides its share of the shards.
    capacity: float = 1
    # How many plain functions, and how many coroutines, it can run at once.
    workers: int = 0
    async_workers: int = 0
    # It is shutting down, and takes no more work.
    leaving: bool = False
    # Those of its services that have stopped making progress.
    stalled: tuple[str, ...] = ()
    # It takes only the work whose `require` it matches.
    exclusive: bool = False


class Progress(NamedTuple):
    """How far a run has got, as its handler reports it."""

    done: int | None = None
    total: int | None = None
    # Only a dataflow run has these.
    fetched: int | None = None
    failed: int | None = None

    @classmethod
    def read(cls, text: str | None) -> Self:
        """Decode `Run.progress`."""
        parts = (text or "").split("/")[: len(cls._fields)]
        return cls(*(int(part) if part.isdecimal() else None for part in parts))

    @property
    def text(self) -> str:
        """The stored form, such as "3/10"."""
        return "/".join("" if each is None else str(each) for each in self).rstrip("/")


def new_run_id(now: int, random: Random) -> str:
    """A unique id for a run. The time comes first, so that new ids land together in an index."""
    return f"{now:011x}{random.getrandbits(72):018x}"


def next_run_id(last: str, now: int, random: Random) -> str:
    """Like `new_run_id`, but above `last` if that is of the same millisecond.

    An index takes ascending ids for much less than scattered ones.
    """
    time = f"{now:011x}"
    if not last.startswith(time):
        # The highest bit is left for the steps below, which are random too.
        return f"{time}{random.getrandbits(71):018x}"
    return f"{int(last, 16) + 1 + random.getrandbits(52):029x}"


def derived_run_id(now: int, origin: str) -> str:
    """Like `new_run_id`, for a run that something unique gives rise to."""
    return f"{now:011x}{sha256(origin.encode()).hexdigest()[:18]}"


def run_created_at(run_id: str) -> int:
    """The time at which a run's id was made."""
    return int(run_id[:11], 16)


def new_node_id(name: str, random: Random) -> str:
    """A unique id for one start of a node.

    The name is part of the id, so that a run can name its node long after the node is gone.
    """
    return f"{name}/{random.getrandbits(40):010x}"


def node_name(node_id: str) -> str:
    """The name within a node's id."""
    return node_id.rpartition("/")[0]
