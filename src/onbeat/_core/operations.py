"""The arguments and results of the operations in `stores.protocols`.

Times are epoch milliseconds, and `now` is always the store's clock at the time of the call.

Most operations take a batch. `batched` and `batched_by_size` cut a stream into such batches.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from enum import Enum
from itertools import islice
from typing import Literal, NamedTuple, TypeAlias, TypeVar, cast, get_args

from msgspec import Struct

from onbeat._core.definitions import Manifest
from onbeat._core.limits import LimitEntry, Rate
from onbeat._core.records import STORED_NAMES, Job, KvEntry, Node, Run, RunState, text_size

# What a wake-up is about: runs became pending, a job needs a planner, or the revision rose.
Channel: TypeAlias = Literal["runs", "jobs", "revision"]

# Where a run stands in a listing: its `due` and its `id`.
RunPosition: TypeAlias = tuple[int, str]

# What finds a `LimitEntry`: its bucket and its key.
EntryKey: TypeAlias = tuple[str, str]

# What `Store.scan` lists: `Job`s, `LimitEntry`s, live `Run`s, finished ones, or `KvEntry`s.
RecordKind: TypeAlias = Literal["jobs", "limits", "live", "history", "entries"]
Record: TypeAlias = Job | LimitEntry | Run | KvEntry
# Where a scan stands. It means something only to the store that gave it, and is empty at first.
ScanCursor: TypeAlias = tuple[str, ...]

T = TypeVar("T")

_DIGITS_OF_A_TIME = 15


class Arrival(NamedTuple):
    """A wake-up in place of `runs`, which says where runs became pending, and the earliest time."""

    queue: str
    ready_at: int


WakeUp: TypeAlias = Channel | Arrival
# A write to more queues than this wakes `runs`, which is then the cheaper way to learn of them.
MOST_ARRIVALS = 16


def read_wake_up(text: str) -> WakeUp:
    """Decode a channel's name, or an arrival's time, a space and its queue."""
    if text in get_args(Channel):
        return cast(Channel, text)
    ready_at, _, queue = text.partition(" ")
    is_time = ready_at.isdecimal() and len(ready_at) <= _DIGITS_OF_A_TIME
    return Arrival(queue, int(ready_at)) if is_time else "runs"


class HeartbeatResult(Struct, frozen=True):
    """The store's answer when a node joins, or renews its lease."""

    now: int
    # Whether the lease was granted.
    alive: bool
    # The catalog's revision, from which a node learns that jobs or controls have changed.
    revision: int


class Membership(Struct, frozen=True):
    """The nodes that the store knows, in any state, and the ids of the manifests that it has."""

    now: int
    nodes: list[Node]
    manifests: list[str]


class Catalog(Struct, frozen=True):
    """What nodes have declared and operators have decided. Each change raises `revision`."""

    now: int
    revision: int
    # By id.
    manifests: dict[str, Manifest]
    # Encoded `Controls`, which stores do not read. Empty at first.
    controls: str


class JobChange(Struct, frozen=True, rename=STORED_NAMES):
    """A job's record to create or replace, as part of a `CatalogUpdate`."""

    name: str
    stored_definition: str
    wake_at: int | None
    # Required for a new job. For an existing one, None leaves the cursor where it is.
    cursor: int | None = None
    # An existing job whose cursor, as it was before the update, is taken in place of `cursor`.
    cursor_from: str | None = None


class CatalogUpdate(Struct, frozen=True):
    """A change to the catalog, which applies only if the catalog is still at `revision`."""

    revision: int
    jobs: list[JobChange] = []
    # Manifests to add and to drop, by id.
    add: dict[str, Manifest] = {}
    drop: list[str] = []
    # The encoded `Controls`. None leaves them as they are.
    controls: str | None = None
    # Jobs to delete, with their dynamic schedules.
    delete: list[str] = []


class DynamicSchedule(Struct, frozen=True, gc=False, rename=STORED_NAMES):
    """A schedule that an application gives to one key of a task at run time."""

    job: str
    key: str
    stored_definition: str
    # The arguments of each of its runs.
    payload: str


class Envelope(Struct, frozen=True, gc=False):
    """A message with its job's address, to be appended to that job's schedule state.

    Appending raises the job's version, and sets its `wake_at` to now.
    """

    job: str
    # The encoded message, with its line break.
    line: str
    # For a dynamic schedule, its key.
    key: str = ""


class Effects(Struct, frozen=True):
    """What is written in one atomic step with a run's outcome."""

    messages: tuple[Envelope, ...] = ()
    kv_entries: tuple[KvEntry, ...] = ()
    # New pending runs, which have no key.
    runs: tuple[Run, ...] = ()
    # Each replaces the entry of its bucket and key, unless that lasts longer.
    holds: tuple[LimitEntry, ...] = ()


class DueJobs(Struct, frozen=True):
    """The jobs that a planner has acquired, because their `wake_at` has come."""

    now: int
    jobs: list[Job]
    # The earliest `wake_at` among the node's jobs, as it was before this call.
    earliest: int | None


class Firing(Struct, frozen=True, gc=False, rename=STORED_NAMES):
    """A planner's write: move a job's cursor, and create the runs of the windows that it passes.

    It applies only if the job still has this `version`, and its cursor is at `expected`.
    """

    job: str
    version: int
    expected: int
    cursor: int
    wake_at: int | None
    # Pending runs join their queues; final ones go straight to the history.
    runs: list[Run]
    # A pending run is blocked if its job and shard already had this many live runs.
    most_live: int | None = None
    # While the job has a live run, change nothing, except `wake_at` to any `busy_wake_at`.
    only_if_idle: bool = False
    busy_wake_at: int | None = None
    # Replaces the schedule state and raises the version. None leaves both as they are.
    schedule_state: str | None = None
    # For a dynamic schedule. Only live runs with this key then count, above. It has at most one
    # pending run, with this key, which is also blocked if the key already has a pending run.
    key: str = ""
    # Delete the dynamic schedule, which is over.
    last: bool = False
    # Live runs with this key count as the schedule's too, and a pending run of `key` that is not
    # due yet does not count at all. Beside such a one, the new run is stored with this key.
    spare_key: str = ""


class FireResult(Struct, frozen=True):
    """The store's answer to a batch of firings."""

    # The positions of the firings that were applied, in any order.
    applied: list[int]
    # The ids of the runs that were blocked.
    blocked: list[str]


class PartitionRules(Struct, frozen=True):
    """How a claim takes runs from the partitions below a queue."""

    # The name of the task that the queue's runs have.
    job: str
    # Whether they have positions. A run then waits for all before it, whatever their parent queue.
    is_ordered: bool = False
    # The limits of each partition.
    concurrency: int | None = None
    rate: Rate | None = None
    # The partitions from which to take nothing.
    paused: tuple[str, ...] = ()
    # Take nothing while the task has a running run with no position, which may be an earlier one.
    waits_for_unordered: bool = False


class ClaimRequest(Struct, frozen=True, rename=STORED_NAMES):
    """A node's request for up to `limit` ready runs from a queue."""

    queue: str
    limit: int
    # For a queue of one job: the most runs of that job that may then be running, on all nodes.
    job: str | None = None
    most_running: int | None = None
    # Other jobs whose runs, starts and holds count as that job's.
    aliases: tuple[str, ...] = ()
    # Runs that were ready before this time are left out. So the store need not pass what earlier
    # claims have taken, which a database keeps for as long as somebody's snapshot can see it.
    since: int = 0
    # The most runs of the job that claims may take in any period, on all nodes.
    rate: Rate | None = None
    # Set if the queue is the parent of partitions.
    partitions: PartitionRules | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """The job and its aliases."""
        return self.aliases if self.job is None else (self.job, *self.aliases)

    @property
    def is_limited(self) -> bool:
        """Whether it has a rate or partitions. No other request of its claim may be for its job."""
        return self.rate is not None or self.partitions is not None


class QueueHead(Struct, frozen=True, rename=STORED_NAMES):
    """The front of a queue that has pending runs."""

    queue: str
    # The earliest `ready_at`, and the earliest that is still in the future.
    first: int
    upcoming: int | None


class ClaimResult(Struct, frozen=True):
    """The store's answer to a claim: the runs that are now the node's, and what else waits."""

    now: int
    runs: list[Run]
    # In order of name, as they were before this call. See `Store.claim` for which queues they are.
    heads: list[QueueHead]
    # For some of the limited requests' queues, when a rate or a hold will let more runs start. Now,
    # for a queue from which another claim may get more at once.
    ask_again: dict[str, int] = {}


class WaitingRun(NamedTuple):
    """As much of a pending run as it takes to decide whether it may be claimed."""

    id: str
    job: str
    queue: str
    ready_at: int
    key: str | None


class ExpiredRuns(Struct, frozen=True):
    """The pending runs that have expired."""

    now: int
    runs: list[Run]
    # The earliest time at which any pending run expires, or has.
    earliest: int | None


class QueueSize(Struct, frozen=True, rename=STORED_NAMES):
    """How many pending runs a queue has."""

    queue: str
    # The earliest `ready_at`.
    first: int
    # How many runs are ready, and how many there are, each up to the cap that was asked for.
    ready: int
    pending: int


class VacuumBlocker(Struct, frozen=True):
    """What has for long kept a server from removing dead rows. It holds no query's text."""

    kind: Literal["transaction", "prepared", "slot", "standby"]
    # A process id on the server, a prepared transaction's gid, or a slot's name.
    name: str
    application: str | None
    # A transaction's database, if that is not the store's.
    database: str | None
    # For how long a transaction has been open or prepared, if the server tells it.
    open_for: int | None
    # The server's estimate, for the tables in which work is looked for.
    dead_rows: int


class ServerInfo(Struct, frozen=True):
    """What a store's server says of itself. Nothing here is secret."""

    # Such as "PostgreSQL 15.4".
    server: str
    format: int
    # Those of its settings that bear on losing data, by their own names, as far as it tells them.
    settings: dict[str, str] = {}
    vacuum_blocker: VacuumBlocker | None = None
    # Whether Alembic keeps its version table beside the store's tables.
    has_alembic: bool = False
    # The URL's `max_pending` and `max_history`, for a store that has such limits.
    limits: dict[str, int] = {}


class HistoryGroup(Struct, frozen=True):
    """The number and size of the finished runs of one job in one state."""

    job: str
    state: RunState
    size: int
    # Roughly what their arguments, results, errors and output take.
    bytes: int = 0


class HistoryCut(Struct, frozen=True):
    """A record that finished runs were deleted early, because the store was short of memory."""

    at: int
    runs: int
    # The server's limit in bytes, or 0 if it does not tell.
    memory: int


class FinishedRun(Struct, frozen=True, gc=False):
    """As much of a finished run as it takes to decide whether to keep it."""

    at: int
    id: str
    job: str
    state: RunState


class ScanPage(Struct, frozen=True):
    """Some of a namespace's records. A page may be empty without being the last."""

    records: list[Record]
    # None once the scan is over.
    cursor: ScanCursor | None


def record_size(record: Record) -> int:
    """The number of characters in those of a record's fields that can be large."""
    if isinstance(record, Run):
        return text_size(record) + len(record.meta or "")
    if isinstance(record, Job):
        return sum(
            map(len, (record.stored_definition, record.schedule_state, record.payload or ""))
        )
    return len(record.text or "")


class When(Struct, frozen=True, gc=False):
    """An instant, or a delay that the store adds to its own clock."""

    millis: int
    is_delay: bool = True

    def resolve(self, now: int) -> int:
        return now + self.millis if self.is_delay else self.millis


class InsertParams(Struct, frozen=True, gc=False, omit_defaults=True):
    """A pending run, whose `due` and `ready_at` the store sets from `when`."""

    run: Run
    when: When
    # What to do if its job and key have a pending run: keep that one, or replace it.
    keep: bool = False
    # For how long after it is due it may start.
    expires: int | None = None
    # Debounces it: it is due at most this long after the first enqueue of the key's pending run.
    max_delay: int | None = None
    # For how long its key stands for it, unless it ends without success.
    unique_for: int | None = None


class CancelResult(Enum):
    """What came of an attempt to cancel a run, as `task.cancel(key)` returns it.

    `CANCELLED` means that the run was pending, and will never start. `STARTED` means that it is
    already running. `NOT_FOUND` means that no such run is pending or running. Only `CANCELLED` is
    truthy, so `if task.cancel(key):` asks whether the run was prevented.

    >>> from onbeat import Scheduler
    >>> from onbeat.testing import Harness
    >>> app = Scheduler("memory://")
    >>> @app.task(name="remind")
    ... def remind() -> None: ...
    >>> with Harness(app, nodes=1):
    ...     handle = remind.using(key="order-42", delay="1h").enqueue()
    ...     remind.cancel("order-42"), remind.cancel("order-42")
    (<CancelResult.CANCELLED: 'cancelled'>, <CancelResult.NOT_FOUND: 'not_found'>)
    """

    CANCELLED = "cancelled"
    STARTED = "started"
    NOT_FOUND = "not_found"

    def __bool__(self) -> bool:
        return self is CancelResult.CANCELLED


def batched(items: Iterable[T], count: int) -> Iterator[list[T]]:
    """Lists of up to `count` items. `itertools.batched` needs Python 3.12, and gives tuples."""
    rest = iter(items)
    while batch := list(islice(rest, count)):
        yield batch


def batched_by_size(
    items: Iterable[T],
    count: int,
    size: int,
    size_of: Callable[[T], int],
    key_of: Callable[[T], Hashable | None] | None = None,
) -> Iterator[list[T]]:
    """Lists of up to `count` items, each of which ends once its items' sizes reach `size`.

    An item whose key is already in the batch starts a new one. None is no key.
    """
    batch: list[T] = []
    keys: set[Hashable] = set()
    total = 0
    for item in items:
        key = key_of(item) if key_of else None
        if key in keys:
            yield batch
            batch, keys, total = [], set(), 0
        batch.append(item)
        total += size_of(item)
        if key is not None:
            keys.add(key)
        if len(batch) >= count or total >= size:
            yield batch
            batch, keys, total = [], set(), 0
    if batch:
        yield batch
