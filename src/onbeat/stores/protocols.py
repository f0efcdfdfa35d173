"""What a store must do: `Store`, whose operations are grouped by subject.

A store keeps atomic promises and lists records. It decides nothing, and does not know what a
schedule, a failover or a pool is. These rules hold for every operation:

- A store serves one namespace, and may be called from several threads.
- Building a store does no I/O. The first call creates or migrates what it needs, unless that call
  is `stored_format`, `server_info` or `namespaces`.
- Any call may raise `StoreError`, within the deadline. A write may then have happened or not.
  Only an upgrade may take longer.
- Times are epoch milliseconds on the store's clock, and names sort by code points.

The arguments and answers are described in `onbeat._core.operations`, and the records in
`onbeat._core.records`. The memory store is the reference, and
`onbeat.testing.store_contract.StoreContract` checks a store against all of this.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from onbeat._core.errors import ConfigError, FormatTooNew
from onbeat._core.limits import LimitEntry
from onbeat._core.operations import (
    CancelResult,
    Catalog,
    CatalogUpdate,
    ClaimRequest,
    ClaimResult,
    DueJobs,
    DynamicSchedule,
    Effects,
    EntryKey,
    Envelope,
    ExpiredRuns,
    FinishedRun,
    FireResult,
    Firing,
    HeartbeatResult,
    HistoryGroup,
    InsertParams,
    Membership,
    QueueSize,
    Record,
    RecordKind,
    RunPosition,
    ScanCursor,
    ScanPage,
    ServerInfo,
    WaitingRun,
    WakeUp,
    When,
)
from onbeat._core.partitions import NameRange
from onbeat._core.records import Job, KvEntry, Node, NodeStatus, Run, RunState
from onbeat.stores.urls import StoreUrl

# The format that this release writes, and the oldest format whose releases can still use it.
FORMAT = 2
OLDEST_READER = 2

# The reasons with which a store ends a pending run as `cancelled`.
REPLACED = "replaced by a later enqueue of its key"
SUPERSEDED = "superseded: its key was enqueued again while it ran"
CANCELLED_BY_KEY = "cancelled by its key"
# The `cancel_reason` of a run that may finish its attempt, but gets no other and saves no state.
UNSCHEDULED = "its key was unscheduled"


@dataclass(frozen=True)
class StoreOptions:
    """What a store is opened with, beside its URL."""

    namespace: str = "default"
    # Seconds that one call may take.
    deadline: float = 5
    # Replaces the store's clock, for tests. It returns epoch milliseconds.
    clock: Callable[[], int] | None = None


class Listener(Protocol):
    """A subscription to wake-ups. They only shorten a sleep, so may be merged, repeated or lost.

    A write wakes the channel `runs` if it made a run pending, `jobs` if a job needs a planner, and
    `revision` if it raised the catalog's revision. In place of `runs`, a store may send an
    `Arrival` for each queue, which saves every node a survey of all the queues.
    """

    def wait(self, seconds: float) -> set[WakeUp]:
        """Return the wake-ups since the last call, waiting up to `seconds` for one."""

    def close(self) -> None:
        """Stop listening."""


class Transaction(Protocol):
    """A handler's own SQL transaction. Unless `complete` succeeds, it is rolled back."""

    @property
    def connection(self) -> Any:
        """The SQLAlchemy connection on which the handler writes."""

    def complete(self, run: Run, effects: Effects | None = None) -> bool:
        """Complete the run and commit, or return False if its token is stale."""

    def may_have_committed(self) -> bool:
        """Give the transaction up, and say whether the handler may have committed it itself."""


class LifecycleOperations(Protocol):
    """Creating a store, asking about its server, and the connections to it."""

    def stored_format(self) -> int:
        """Return the store's format version, or 0 if it has not been created.

        Raises `FormatTooNew` if this release may not use it; see `refuse_if_too_new`.
        """

    def migrate(self) -> int:
        """Create or upgrade the store, and return its format version. Clients may race to do so.

        Raises `UpgradeBlocked` while a node that cannot use the new format holds a lease.
        """

    def migration_script(self) -> str | None:
        """Return SQL that does what `migrate` does, or None. It does no I/O."""

    def server_info(self) -> ServerInfo:
        """Return what the server says of itself. A setting that it will not tell is left out."""

    def namespaces(self) -> list[str]:
        """List the server's namespaces that a node has joined or whose catalog was updated, sorted.

        Reading a namespace does not put it on the list.
        """

    def compact(self) -> None:
        """Reclaim the space of old rows, if the server is too slow to do it unasked."""

    def transaction(self, limit: float) -> AbstractContextManager[Transaction]:
        """Begin a transaction that a handler shares with the completion of its run.

        Where a transaction shuts out all other writers, it is rolled back after `limit` seconds.
        A store that is not SQL raises `not_sql("transaction()")`.
        """

    def listen(self) -> Listener | None:
        """Start listening for wake-ups, or return None if the store has none."""

    def close(self) -> None:
        """Close the connections. A later call opens new ones."""


class NodeOperations(Protocol):
    """Nodes and their leases. A node is *live* until it is ended, even if its lease has lapsed."""

    def join(self, node: Node) -> HeartbeatResult:
        """Record a node and start its lease, or update and renew one that is still live.

        The store sets `seen`, and the first time also `started`. A node that has ended stays so.
        This serialises with `update_catalog`: a manifest that is found after it is not dropped.
        """

    def renew(self, node: Node) -> HeartbeatResult:
        """Set the node's `seen` to now and copy its `skew`, unless it has ended or is unknown."""

    def end_node(self, node_id: str, state: NodeStatus, seen: int | None) -> bool:
        """Mark a live node as dead or left, for good, and return whether this call did so.

        If `seen` is given and is not the node's, the node has renewed since, and stays live.
        Once this returns True, `running` shows every run that the node will ever hold.
        """

    def forget_nodes(self, node_ids: Sequence[str]) -> None:
        """Delete the records of those of these nodes that have ended."""

    def members(self) -> Membership:
        """List every node on record, and the ids of the manifests, each in order of id."""


class CatalogOperations(Protocol):
    """The catalog: the manifests, the operators' controls and the jobs, under one revision."""

    def catalog(self) -> Catalog:
        """Return the revision, with manifests and controls that are no older than it."""

    def controls(self) -> str:
        """Return the catalog's controls alone. They are empty at first."""

    def revision(self) -> int:
        """Return the catalog's revision alone. It is 0 at first."""

    def update_catalog(self, update: CatalogUpdate) -> bool:
        """Apply the update whole, and raise the revision by one. Schedule states stay as they are.

        Return False, and change nothing, if the revision is no longer the update's, or if a live
        node has a manifest that it would drop.
        """

    def jobs(self, after: str, limit: int) -> list[Job]:
        """List up to `limit` jobs whose names come after `after`, without dynamic schedules."""


class ScheduleOperations(Protocol):
    """Where jobs stand in their schedules, and firing their windows.

    A `Job` record with a key is one of a task's *dynamic schedules*, which the manual calls
    run-time schedules. The record with the empty key is the job itself.
    """

    def schedules(self, job: str, first: str, limit: int) -> list[Job]:
        """List up to `limit` of the job's records, in order of key from the key `first` on."""

    def put_schedules(self, schedules: Sequence[DynamicSchedule]) -> None:
        """Create or replace dynamic schedules, with `wake_at` now. Each appears at most once.

        One that is new, or whose stored definition differs, gets a cursor no earlier than now. If
        it has a schedule state, the line `RESTARTED` and a line break are appended to that.
        """

    def drop_schedule(self, job: str, key: str) -> bool:
        """Delete a dynamic schedule, and return whether there was one.

        No firing of it commits afterwards. The empty key deletes nothing.
        """

    def append_messages(self, messages: Sequence[Envelope]) -> None:
        """Add each message, in order, to the end of its record's schedule state.

        That raises the record's version, and sets its `wake_at` to now. A message for a record
        that does not exist is dropped.
        """

    def move_schedules(self, old_name: str, new_name: str, limit: int) -> bool:
        """Move a renamed job's schedule state, and up to `limit` of its dynamic schedules.

        The state is appended to that of the job `new_name`, which wakes now. Each schedule wakes
        now too, and replaces any that the new name has with its key, but keeps the later of their
        two cursors. Return False if there was nothing to move, or no job `new_name`.
        """

    def acquire_due(self, node: Node, limit: int, hold: int) -> DueJobs:
        """Take those jobs in the node's manifest, and their schedules, whose `wake_at` has come.

        The jobs form one group, and each task's dynamic schedules another. Each group that has
        something due gives `share_of` the limit, earliest first. A group may be left out in favour
        of `limit` jobs or groups that are earlier.

        What is taken has its `wake_at` moved to `hold` from now, so that other planners take other
        jobs. That only shares out the work: `fire` decides. A node that has ended takes nothing.
        """

    def fire(self, node: Node | None, firings: Sequence[Firing], blocked_reason: str) -> FireResult:
        """Apply, whole, each firing whose record still has the version and cursor that it expects.

        If a node is given and has ended, none is applied. `Firing` says when a run is blocked.
        A blocked run goes to the history as `skipped`, with `blocked_reason`.
        """

    def busy_shards(self, job: str, shards: Sequence[int]) -> set[int]:
        """Return those of these shards of the job that have a live run, all at one moment."""


class QueueOperations(Protocol):
    """Live runs: adding pending ones, claiming them, and completing them.

    A job and key have at most one pending run and one running run. An operation that is given a
    `connection` works in the caller's transaction on it, or raises `not_sql("connection=")`.
    """

    def enqueue(
        self, inserts: Sequence[InsertParams], wake: bool, connection: object = None
    ) -> list[str]:
        """Add pending runs, all or none, and return the id of the run that stands for each.

        A job and key appear at most once in a batch. If they already have a pending run, that is
        either kept or ended as `REPLACED`. Without `wake`, listeners need not be woken.

        `stores.inserts` has the rules for times and positions. With `max_delay`, a run takes the
        place and the id of its key's pending run, which leaves no record, unless that is a batch's
        member. With `unique_for`, it is not added while its key has an entry in `unique_keys`, and
        otherwise the key gets one. Any operation that ends a run without success deletes the entry
        that names it.
        """

    def enqueue_if(
        self,
        guard: KvEntry,
        entries: Sequence[KvEntry],
        inserts: Sequence[InsertParams],
        connection: object = None,
    ) -> KvEntry | None:
        """Do `swap_kv` and `enqueue` in one atomic step, and wake the listeners.

        If the guard does not hold, write nothing, and return it with the text that it has.
        """

    def pending_id(self, job: str, key: str, connection: object = None) -> str | None:
        """Return the id of the key's pending run, or None."""

    def cancel_by_key(self, job: str, key: str, connection: object = None) -> CancelResult:
        """End the key's pending run as `CANCELLED_BY_KEY`.

        If the key has only a running run, nothing changes, and the answer is `STARTED`.
        """

    def reschedule(self, job: str, key: str, when: When, connection: object = None) -> bool:
        """Set the `due` and `ready_at` of the key's pending run. Return False if it has none.

        The time at which it expires moves as far as its `ready_at`.
        """

    def claim(
        self, node: Node, requests: Sequence[ClaimRequest], survey: bool = True
    ) -> ClaimResult:
        """Give a live node pending runs that are ready, of jobs in its manifest, earliest first.

        Each becomes `running`, with its node, its start, its next attempt number, and a token above
        those of all earlier claims. A run waits while another of its job and key is running.

        With `survey`, the answer has the head of every queue. Without, it has only those of the
        requests' queues, each from its `since` on, and no other queue adds to the call's cost.

        A request gets nothing while its job has an entry in `HELD_TASKS`. `stores.limited_claims`
        has the rules for one with a rate or partitions. The queues of partitions have no heads.
        Their parent has one, which gives the times of their turns, as they are after the call.
        """

    def running(self, node_ids: Sequence[str]) -> list[Run]:
        """List the runs that these nodes have claimed and not completed, in any order."""

    def take_key(self, run: Run, /) -> bool:
        """Copy `key` and `meta` to the keyed run that is running under the same id and token.

        Return False if there is none, or if another run of its job is running with that key.
        """

    def set_progress(self, runs: Sequence[Run], /) -> None:
        """Copy `reason`, `progress` and `output` to each run that runs under its id and token."""

    def complete(
        self, runs: Sequence[Run], effects: Mapping[str, Effects] | None = None, /
    ) -> list[str]:
        """Replace each run that is running under the same token, and return the ids of the others.

        No two of `runs` may have the same id.

        A replacement in a final state moves to the history. A pending one goes back to its queue,
        and may have another key, but ends as `cancelled` in two cases. If the stored run has a
        `cancel_reason`, that becomes its reason. Else, if its key has a newer pending run, its
        reason is `SUPERSEDED`.

        `effects` are by run id, and are written in the same atomic step, for accepted runs only.
        Their key-value entries are left out if the `cancel_reason` is `UNSCHEDULED`.

        If the store can never hold one of the records, it writes none and raises `Unstorable`.

        The successes of batches' members are appended to entries, as `appends_for` says.
        """

    def cancel(self, run_id: str, reason: str, effects: Effects | None = None) -> CancelResult:
        """End a pending run as `cancelled`, and write the effects.

        A running run only gets `reason` as its `cancel_reason`, and the catalog's revision rises,
        so that its node looks. The answer is then `STARTED`.
        """

    def expired(self, limit: int) -> ExpiredRuns:
        """List up to `limit` pending runs that have expired, earliest first."""

    def expire(self, runs: Sequence[Run], effects: Mapping[str, Effects], /) -> list[str]:
        """Replace expired pending runs of the same id and token with these finished ones.

        Write the effects of those that are replaced, and return their ids.
        """

    def retry(self, runs: Sequence[Run], reservations: Sequence[LimitEntry] = (), /) -> list[str]:
        """Replace finished runs of the same id and token with these pending ones; return their ids.

        A run whose key already has a pending run stays finished. Each of `reservations` names one
        of the runs, and is written with it. If it would replace another's, that run stays too.
        """


class LimitOperations(Protocol):
    """The entries by which claims and enqueues keep to rates, holds and unique keys."""

    def limit_entries(self, keys: Sequence[EntryKey]) -> list[LimitEntry]:
        """Return those of these entries that exist and have not lapsed, in any order."""

    def prune_limit_entries(self, limit: int) -> int:
        """Delete up to `limit` entries that have lapsed, and return how many."""


class HistoryOperations(Protocol):
    """Browsing runs, live or finished, and deleting finished ones."""

    def run(self, run_id: str) -> Run | None:
        """Return the run with this id, or None."""

    def runs(
        self, job: str | None, state: RunState | None, before: RunPosition | None, limit: int
    ) -> list[Run]:
        """List up to `limit` runs whose `due` and `id` come before `before`, highest first.

        An argument that is None leaves out no run.
        """

    def count(self, job: str | None, state: RunState, cap: int) -> int:
        """Count the runs in this state, of one job or of all, up to `cap`."""

    def queue_sizes(self, cap: int) -> list[QueueSize]:
        """List each queue that has pending runs, in order of name, counting up to `cap`.

        Here and in `waiting`, a task's partitions are one queue, named by `all_partitions`.
        """

    def waiting(self, queue: str, after: RunPosition | None, limit: int) -> list[Run]:
        """List up to `limit` of a queue's runs, by `ready_at` and `id`, from after `after`."""

    def live_ids(self, first: str, end: str, limit: int) -> list[str]:
        """List a batch's live members, from just before the id `end` down to the id `first`."""

    def count_live(self, first: str, end: str) -> int:
        """Count the members that `live_ids` would list."""

    def fronts(self, ranges: Sequence[NameRange], count: int) -> list[list[WaitingRun]]:
        """For each range of partitions' queues, list its first runs, by queue and `ready_at`."""

    def history_groups(self) -> list[HistoryGroup]:
        """Count and weigh the finished runs, dead letters included, in order of job and state.

        The cost of this call may grow with the history.
        """

    def finished(self, since: int, before: int, limit: int) -> list[FinishedRun]:
        """List the runs that finished from `since` to before `before`, by that time and then id.

        Dead letters are left out. After `limit` runs, the page goes on to the last that finished
        at the same instant, so that the next page can start one millisecond later.
        """

    def delete_history(self, run_ids: Sequence[str]) -> int:
        """Delete those of these runs that are finished, and return how many."""

    def prune_history(self, before: int, limit: int) -> int:
        """Delete up to `limit` runs that finished before `before`, and return how many.

        Dead letters stay.
        """


class KeyValueOperations(Protocol):
    """Text that the store does not read, kept by bucket and key."""

    def kv_entries(self, bucket: str, first: str, limit: int) -> list[KvEntry]:
        """List up to `limit` of a bucket's entries, in order of key from the key `first` on."""

    def write_kv(self, entries: Sequence[KvEntry]) -> None:
        """Write all the entries, deleting those whose text is None.

        Of two with the same bucket and key, the later one holds.
        """

    def write_kv_for(self, run: Run, entries: Sequence[KvEntry], /) -> bool:
        """Write the entries if the run is running under its token, and say whether it is."""

    def swap_kv(self, guard: KvEntry, entries: Sequence[KvEntry], /) -> bool:
        """Write all the entries if the guard is stored with exactly its text, and say if it was.

        A guard whose text is None must be absent. The check and the writes are one atomic step.
        The guard itself changes only if it is among `entries`, as it usually is.
        """


class TransferOperations(Protocol):
    """Reading and writing whole records as they are, for copies and backups."""

    def scan(self, kind: RecordKind, cursor: ScanCursor, limit: int, size: int) -> ScanPage:
        """List a page of the records of one kind, in any order. Lapsed entries are among them.

        The page ends at about `limit` records, or once their texts come to about `size` bytes.
        A record that is of this kind throughout a scan is listed at least once, however it changes.
        """

    def load(self, records: Sequence[Record]) -> list[str]:
        """Add the records as they are, all or none. No two may have the same id or key.

        A record that is there already, in whatever state, stays as it is. So does the live run of
        a job, key and state; return the ids of the runs that are left out for that reason.
        Partitions get their turns, and nothing else follows from a record. No listener is woken.
        """

    def unload(self, records: Sequence[Record]) -> None:
        """Delete the records that have the ids or keys of these, and leave no trace of them."""

    def last_token(self) -> int:
        """Return a number that no token given out so far is above."""

    def raise_tokens(self, floor: int) -> None:
        """Give out only tokens above `floor` from now on. This never lowers them."""


class Store(
    LifecycleOperations,
    NodeOperations,
    CatalogOperations,
    ScheduleOperations,
    QueueOperations,
    LimitOperations,
    HistoryOperations,
    KeyValueOperations,
    TransferOperations,
    Protocol,
):
    """Every operation that a store must have."""


class Reader(Protocol):
    """The listings of a `Store`, where they are described, for code that must not write."""

    def server_info(self) -> ServerInfo: ...
    def namespaces(self) -> list[str]: ...
    def members(self) -> Membership: ...
    def catalog(self) -> Catalog: ...
    def controls(self) -> str: ...
    def revision(self) -> int: ...
    def jobs(self, after: str, limit: int) -> list[Job]: ...
    def schedules(self, job: str, first: str, limit: int) -> list[Job]: ...
    def busy_shards(self, job: str, shards: Sequence[int]) -> set[int]: ...
    def running(self, node_ids: Sequence[str]) -> list[Run]: ...
    def run(self, run_id: str) -> Run | None: ...
    def runs(
        self, job: str | None, state: RunState | None, before: RunPosition | None, limit: int
    ) -> list[Run]: ...
    def count(self, job: str | None, state: RunState, cap: int) -> int: ...
    def queue_sizes(self, cap: int) -> list[QueueSize]: ...
    def waiting(self, queue: str, after: RunPosition | None, limit: int) -> list[Run]: ...
    def fronts(self, ranges: Sequence[NameRange], count: int) -> list[list[WaitingRun]]: ...
    def live_ids(self, first: str, end: str, limit: int) -> list[str]: ...
    def count_live(self, first: str, end: str) -> int: ...
    def limit_entries(self, keys: Sequence[EntryKey]) -> list[LimitEntry]: ...
    def history_groups(self) -> list[HistoryGroup]: ...
    def finished(self, since: int, before: int, limit: int) -> list[FinishedRun]: ...
    def kv_entries(self, bucket: str, first: str, limit: int) -> list[KvEntry]: ...
    def scan(self, kind: RecordKind, cursor: ScanCursor, limit: int, size: int) -> ScanPage: ...
    def last_token(self) -> int: ...


def running_of(store: Reader, job: str) -> list[Run]:
    """Return all the running runs of a job."""
    # More than any cluster has slots.
    return store.runs(job, "running", None, 10**7)


def read_entry(store: Reader, bucket: str, key: str) -> str | None:
    """Return the text of one key-value entry, or None if there is no such entry."""
    return next((each.text for each in store.kv_entries(bucket, key, 1) if each.key == key), None)


def operation_names(protocol: type) -> frozenset[str]:
    """Return the names of a protocol's operations, for wrappers that pass calls on by name."""
    return frozenset(name for name in dir(protocol) if not name.startswith("_"))


def refuse_if_too_new(url: StoreUrl, version: int, oldest_reader: int) -> None:
    """Raise `FormatTooNew` if what a store says of its format shuts this release out."""
    if oldest_reader > FORMAT:
        raise FormatTooNew(
            f"{url} is in format {version}, which needs a release that knows format "
            f"{oldest_reader}; this one knows format {FORMAT}, so upgrade onbeat"
        )


def not_sql(what: str) -> ConfigError:
    """Return the error with which a store refuses a feature that only SQL stores have."""
    return ConfigError(
        f"{what} needs an SQL store, where onbeat's tables and yours share a database; "
        "use PostgreSQL, MySQL or SQLite"
    )


def share_of(limit: int, groups: int) -> int:
    """Return how many `acquire_due` takes from each group, so that a large one delays no other."""
    return max(limit // max(groups, 1), 1)


def starts_of(requests: Iterable[ClaimRequest]) -> dict[str, int]:
    """Return the queues whose heads a claim reads without a survey, each with its `since`."""
    return {request.queue: request.since for request in requests}


def all_jobs(reader: Reader, page: int = 2000) -> Iterator[Job]:
    """Yield every job in order of name, reading `page` of them at a time."""
    after = ""
    while jobs := reader.jobs(after, page):
        yield from jobs
        if len(jobs) < page:
            return
        after = jobs[-1].name


def merge_run_pages(runs: Iterable[Run], limit: int) -> list[Run]:
    """Merge listings into one page, ordered as `Store.runs` orders it.

    A run that finished between two reads appears once, as it was read last.
    """
    merged = {run.id: run for run in runs}
    return sorted(merged.values(), key=lambda run: (run.due, run.id), reverse=True)[:limit]
