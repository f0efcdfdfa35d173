"""`Admin`: a cluster as seen from its store alone, without the application's code.

This file has the signatures and their documentation. Each method calls a function in the module
for its subject.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from copy import copy
from datetime import datetime
from typing import Any, ClassVar, Self
from zoneinfo import ZoneInfo

from onbeat._core.errors import ConfigError
from onbeat._core.limits import checked_limits
from onbeat._core.operations import CancelResult
from onbeat._core.placement import SelectorOption, ShardsOption
from onbeat._core.records import RunState
from onbeat._core.time import Duration, from_epoch
from onbeat._core.validation import checked_name, checked_namespace
from onbeat._jobfiles import Table
from onbeat._jobfiles.stored import exported
from onbeat._transfer import copying, files
from onbeat._transfer.files import BackupFile
from onbeat._transfer.stream import OnProgress, RecordCounts
from onbeat.admin import (
    batches,
    controls,
    dead_letters,
    doctor,
    graphs,
    importing,
    jobs,
    overview,
    runs,
    schedules,
    work,
)
from onbeat.admin.access import AdminContext
from onbeat.admin.controls import OverridePart
from onbeat.admin.directory import JobState
from onbeat.admin.importing import FileKind
from onbeat.admin.jobs import JobKind
from onbeat.admin.records import (
    ActivityRecord,
    BatchRecord,
    ChangeRecord,
    Decision,
    FailedRunsRecord,
    FindingRecord,
    GraphRecord,
    GroupRecord,
    ImportRecord,
    JobRecord,
    NodeRecord,
    Page,
    PreviewRecord,
    QueueRecord,
    RetryCount,
    RunRecord,
    ShardRecord,
    StepRecord,
    SummaryRecord,
    WindowRecord,
)
from onbeat.locks import LockRecord, Locks
from onbeat.stores import NamespaceHandle, StoreTarget
from onbeat.stores.lock_protocol import LockTable
from onbeat.tasks.enqueueing import Key, OnConflict, enqueue_options
from onbeat.tasks.schedules import ScheduleRecord
from onbeat.triggers import Trigger

# Seconds that one call to the store may take.
_DEADLINE = 5.0


class Admin:
    """Reads and changes a cluster through its store: its jobs, runs, nodes and locks.

    Use `app.admin` in the application, or build one from the store's URL anywhere else. It needs
    neither the application's code nor a running node, and any thread may use it. No method waits
    for the nodes to act on a change. Changes are recorded in an audit log, which `changes` reads.

    Any method that uses the store raises `StoreError` if that is away, and `ConfigError` for an
    argument that is not valid. A renamed job can also be called by its old name, unless a method
    says otherwise.

    Args:
        store: The store's URL, or an SQLAlchemy `Engine`. The default is `$ONBEAT_STORE`.
        namespace: Which cluster in that store. The default is `$ONBEAT_NAMESPACE`, or "default".
        locks: The application's `Locks`, or their URL, if they are not in the same store.

    Raises:
        ConfigError: A URL or the namespace is not valid, or the store's driver is not installed.

    >>> from onbeat import Scheduler
    >>> from onbeat.testing import Harness
    >>> app = Scheduler("memory://")
    >>> @app.every("1h")
    ... def report(): ...
    >>> with Harness(app) as cluster:
    ...     admin = cluster.admin.acting_as("ana")
    ...     admin.pause("report")
    ...     [(job.name, job.state, job.paused.by) for job in admin.jobs()]
    True
    [('report', 'paused', 'ana')]
    """

    # A framework's `Admin` has a context of its own, which chooses the store for each call.
    _context_class: ClassVar[type[AdminContext]] = AdminContext

    def __init__(
        self,
        store: "StoreTarget | AdminContext | None" = None,
        *,
        namespace: str | None = None,
        locks: "Locks | StoreTarget | None" = None,
    ) -> None:
        if isinstance(store, AdminContext):  # From `_on`.
            self._context = store
            return
        handle = NamespaceHandle(store, namespace, _DEADLINE)
        if isinstance(locks, Locks):
            self._context = self._context_class(handle, lambda: locks)
        else:
            self._context = self._context_class(handle)
            if locks is not None:
                self._context.own_locks = Locks(locks)

    @classmethod
    def _on(cls, handle: NamespaceHandle, locks: Callable[[], Locks] | None = None) -> Self:
        """Build an `Admin` that shares the store, and perhaps the locks, of a scheduler."""
        return cls(cls._context_class(handle, locks))

    def _with_context(self, context: AdminContext) -> Self:
        admin = copy(self)
        admin._context = context
        return admin

    # The store and its namespaces

    @property
    def namespace(self) -> str:
        """The name of the cluster that this `Admin` reads and changes."""
        return self._context.handle.namespace

    def namespaces(self) -> list[str]:
        """Return this namespace and the others that are in use in its store, in order of name."""
        return sorted({self.namespace, *self._context.store.namespaces()})

    def in_namespace(self, namespace: str) -> Self:
        """Return an `Admin` for another namespace of the same store.

        It has the same locks and operator, but its own connections: close it when you are done.
        """
        target = self._context.handle.target
        handle = NamespaceHandle(target, checked_namespace(namespace), _DEADLINE)
        return self._with_context(self._context.with_handle(handle))

    def acting_as(self, operator: str) -> Self:
        """Return an `Admin` that records its changes under this name, and not as `user@host`.

        It shares this one's connections.
        """
        return self._with_context(self._context.with_operator(checked_name(operator, "operator")))

    def migrate(self) -> int:
        """Create or upgrade the store and the lock table, and return the store's format version.

        A node or an enqueue does so too, if its account may.

        Raises:
            StoreError: Nodes of an older release, which could not use the new format, are alive.
        """
        version = self._context.store.migrate()
        provider = self._context.locks._provider
        if isinstance(provider, LockTable):
            # The locks may be an application's that never uses them, and so never closes them.
            with closing(provider):
                provider.migrate()
        return version

    def close(self) -> None:
        """Close the idle connections, as the end of a `with` block does.

        A later call opens new ones. A `Locks` object that was passed in is left open.
        """
        self._context.close()

    def backup(self, file: BackupFile, *, progress: OnProgress | None = None) -> RecordCounts:
        """Write the whole namespace to a file, and return how many records that has.

        Nodes and producers may go on meanwhile. `docs/data.md` says what the file then holds.

        A batch that is still being filled is saved with the calls that it had at the start. If a
        run ends during the backup, its `on_failure` task or the window of a job that comes `after`
        it may be missing. So may runs and backfills that an operator asks for meanwhile. A job's
        `state` and a run's steps may be a little newer than the runs.

        The memory that a backup, a restore or a copy needs does not grow with the store, except on
        ZooKeeper, where every client holds the whole namespace. They keep their notes in the
        system's temporary folder.

        Args:
            file: A path, or a file that is open in binary mode. A path gets a file that only its
                owner can read, and an earlier backup there is replaced once the new one is whole.
            progress: Is called now and then with the name of a stage, and its count of records.

        Raises:
            ConfigError: The namespace is empty, or the path has a file that is not a backup.
            OnbeatError: The file cannot be written.
        """
        return files.backup(self._context.handle, file, progress or _no_progress)

    def restore(self, file: BackupFile, *, progress: OnProgress | None = None) -> RecordCounts:
        """Load a backup into this namespace, which must be empty, and return what it had.

        Runs that were in progress are pending again if they have `failover`, and else lost. If the
        call fails halfway, nodes refuse the namespace until another restore or copy has finished.
        See `backup` for the arguments.

        A second attempt deletes what the first one loaded. It keeps what producers have enqueued
        meanwhile, but not what operators have changed in the jobs. Where both have a pending run of
        one key, the producer's stays, and the other ends as replaced. A `unique_for` key that has
        not been loaded yet does not stop an enqueue.

        ZooKeeper's `max_pending` and `max_history`, and Redis's `maxmemory`, are compared with the
        numbers of runs before anything is loaded. A target that fills up all the same stops the
        call, and no record is dropped to make room. On PostgreSQL, the account needs `UPDATE` on
        the sequence `onbeat_tokens`. All the namespaces of a database share that, so the fencing
        tokens of the others jump to 16 digits as well.

        The list of past nodes is not restored, and partitions may take their first turns in another
        order.

        Raises:
            ConfigError: The file is not a whole backup that this release can read, or the
                namespace is not empty, has live nodes or is too small.
        """
        return files.restore(self._context.handle, file, progress or _no_progress)

    def copy_to(self, target: "Admin", *, progress: OnProgress | None = None) -> RecordCounts:
        """Copy this namespace into that of `target`, as a backup and a restore of it would.

        Raises:
            ConfigError: This namespace is empty or has live nodes, or `restore` would refuse the
                other one.
            StoreError: Something wrote to this namespace meanwhile, so the copy must be made again.

        >>> from onbeat import Admin, Scheduler
        >>> app = Scheduler("memory://")
        >>> @app.task(name="remind")
        ... def remind() -> None: ...
        >>> handle = remind.enqueue()
        >>> app.admin.copy_to(Admin("memory://")).pending
        1
        """
        if not isinstance(target, Admin):
            raise ConfigError(f"the target is a {type(target).__name__}; give Admin(url)")
        return copying.copy(self._context.handle, target._context.handle, progress or _no_progress)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The cluster as a whole

    def now(self) -> datetime:
        """Return the time by the store's clock, which is the one that schedules follow."""
        return from_epoch(self._context.now())

    def summary(self) -> SummaryRecord:
        """Return the cluster's counts of jobs, nodes, and running and pending runs."""
        return overview.summarize(self._context)

    def nodes(self, *, ended: bool = False) -> list[NodeRecord]:
        """Return the cluster's nodes, the oldest first.

        Args:
            ended: Also return the nodes that died or left, which are kept for an hour.
        """
        return overview.list_nodes(self._context, ended)

    def drained(self) -> dict[str, Decision]:
        """Return each name that is on standby, with who drained it, even if no such node runs."""
        return overview.list_drained(self._context)

    def queues(self) -> list[QueueRecord]:
        """Return the size and age of each queue that has pending runs.

        The queue that the windows of all scheduled jobs share comes first, and then each task's,
        in order of name. Use `queue` for the runs themselves.
        """
        return overview.list_queues(self._context)

    def activity(self, span: Duration = "1h") -> ActivityRecord:
        """Return outcomes and lateness by period, with the slowest and the most failing jobs.

        The figures come from what the nodes have counted, so they outlast the history.

        Args:
            span: How much of the past to cover, from "1m" to "7d".
        """
        return overview.read_activity(self._context, span)

    def doctor(self) -> list[FindingRecord]:
        """Examine the store, nodes, jobs, runs and locks, and return what is wrong, errors first.

        Each finding has a cause and a remedy. Of many findings of one kind, only ten are returned,
        and the last of those says how many more there are.

        `FindingRecord` lists the kinds. The doctor has these blind spots:

        - A lock client whose zone is behind the doctor's writes deadlines that have already passed,
          so its locks look free. With that client's `storage_timezone`, the others' locks show up
          instead.
        - `lock-always-skipped` and `lock-one-holder` rest on what nodes count, so they leave out
          Java clients and processes without a node.
        - PostgreSQL does not say for how long a slot or a standby has held rows back, nor, without
          `pg_read_all_stats`, another role's transaction. The doctor compares these with a run that
          finished 2 to 15 min ago, and misses them if there is none. In a namespace with few runs,
          `vacuum-blocked` can come up to 15 min after the holder began.
        - `vacuum-blocked` is left out if the server hides its statistics, if `onbeat_history` is
          locked, or if the search takes half of a call's deadline.
        - A long transaction also keeps MySQL from purging old rows, but seeing that would need the
          `PROCESS` privilege.
        - The doctor does not read Alembic's `env.py`, so `alembic-drops` stays until the Alembic
          that is installed beside it is upgraded, even with the hook.
        - A server's settings are left out if the account may not read them, or if it holds only the
          locks.

        >>> from onbeat import Admin
        >>> with Admin("memory://", namespace="unused") as admin:
        ...     [finding.summary for finding in admin.doctor()]
        ['No node is running']
        """
        return doctor.examine(self._context)

    def changes(self, *, search: str = "", limit: int = 100) -> list[ChangeRecord]:
        """Return what operators have done in the last year, the newest first.

        Args:
            search: Words, each of which must be in the change's text, in any case.
            limit: The most changes to return, up to 100,000.
        """
        return overview.list_changes(self._context, search, limit)

    def find_changes(
        self, *, search: str = "", after: str | None = None, limit: int = 50
    ) -> Page[ChangeRecord]:
        """Return one page of what operators have done, the newest first. It has no `total`.

        Args:
            search: Words, each of which must be in the change's text, in any case. A page covers
                at most 5,000 changes, so it may be short or empty and still have a `next`.
            after: The `next` of the page before.
            limit: The size of the page, up to 1,000.
        """
        return overview.find_changes(self._context, search, after, limit)

    # Reading jobs

    def jobs(self) -> list[JobRecord]:
        """Return every job and task in order of name, including stored and retired ones.

        This reads them all. Among thousands, `find_jobs` is much faster.
        """
        return jobs.list_jobs(self._context)

    def job(self, name: str) -> JobRecord:
        """Return one job or task. An old name leads to the job that has taken it over.

        Raises:
            NotFound: There is no such job.
        """
        return jobs.describe_job(self._context, name)

    def find_jobs(
        self,
        *,
        search: str = "",
        group: str | None = None,
        state: JobState | None = None,
        kind: JobKind | None = None,
        after: str | None = None,
        limit: int = 50,
    ) -> Page[JobRecord]:
        """Return one page of the jobs and tasks that match, in order of name.

        Args:
            search: Words, each of which must be in the job's name, aliases, group or description,
                in any case. Up to 200 characters.
            group: Only the jobs of this group.
            state: Only "active", "paused" or "retired" jobs.
            kind: "job" for those with a schedule, "task" for the others, or "stored" for those
                that were imported.
            after: The `next` of the page before.
            limit: The size of the page, up to 1,000.
        """
        return jobs.find_jobs(self._context, search, group, state, kind, after, limit)

    def groups(self) -> list[GroupRecord]:
        """Return each group's size and pause, in order of name.

        A paused group is listed even when no job is in it any more.
        """
        return jobs.list_groups(self._context)

    def upcoming(self, limit: int = 10) -> list[JobRecord]:
        """Return the jobs that are due soonest, the soonest first.

        Among more than 1,000 scheduled jobs, they are picked by a ranking up to a minute old.

        Args:
            limit: The most jobs to return, up to 1,000.
        """
        return jobs.upcoming_jobs(self._context, limit)

    def shards(self, job: str) -> list[ShardRecord]:
        """Return each shard of a job, with the node that its next window is meant for.

        Raises:
            NotFound: There is no such job.
        """
        return jobs.list_shards(self._context, job)

    def schedules(
        self, task: str, *, prefix: str = "", after: Key | None = None, limit: int | None = None
    ) -> list[ScheduleRecord]:
        """Return a task's run-time schedules, in order of key.

        Args:
            task: The task's name.
            prefix: Only the schedules whose keys begin with this.
            after: Start beyond this key.
            limit: The most schedules to return. By default, all are returned.

        Raises:
            NotFound: There is no such task, and no schedule for one.
        """
        return schedules.list_schedules(self._context, task, prefix, after, limit)

    def preview(
        self,
        expression: str,
        *,
        timezone: str | ZoneInfo = "UTC",
        dialect: str | None = None,
        count: int = 5,
    ) -> PreviewRecord:
        """Return a schedule in words, and the next times at which it would fire.

        Args:
            expression: A cron expression, or an interval such as "every 5m".
            timezone: The zone to read it in.
            dialect: The dialect of the cron expression, as for `Cron`.
            count: How many times to return, up to 100.

        Raises:
            ConfigError: The expression or the zone cannot be read.

        >>> from onbeat import Admin
        >>> with Admin("memory://") as admin:
        ...     preview = admin.preview("30 8 * * MON", timezone="Europe/Paris", count=2)
        >>> [f"{time:%a %H:%M}" for time in preview.next]
        ['Mon 08:30', 'Mon 08:30']
        """
        return jobs.preview_schedule(self._context, expression, timezone, dialect, count)

    # Reading runs

    def runs(
        self, *, job: str | None = None, state: RunState | None = None, limit: int = 100
    ) -> list[RunRecord]:
        """Return pending, running and finished runs, the latest `due` first.

        Args:
            job: Only the runs that have exactly this job name. An unknown name gives none.
            state: Only the runs in this state.
            limit: The most runs to return.
        """
        return runs.list_runs(self._context, job, state, limit)

    def run(self, run_id: str) -> RunRecord:
        """Return one run.

        Raises:
            NotFound: There is no such run, or it has left the history.
        """
        return runs.describe_run(self._context, run_id)

    def find_runs(
        self,
        *,
        job: str | None = None,
        state: RunState | Iterable[RunState] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        after: str | None = None,
        limit: int = 50,
    ) -> Page[RunRecord]:
        """Return one page of the runs that match, the latest `due` first.

        The page's `total` stops at 10,000, and is then `capped`. With `since` or `until`, it may
        stop at 1,000.

        Args:
            job: Only the runs of this job, including those under its old names.
            state: Only the runs in this state, or in one of these.
            since: Only the runs that are due at or after this time.
            until: Only the runs that are due at or before this time.
            after: The `next` of the page before.
            limit: The size of the page, up to 1,000.

        Raises:
            NotFound: There is no such job, and no run of one.
        """
        return runs.find_runs(self._context, job, state, since, until, after, limit)

    def count_failed(self, job: str) -> FailedRunsRecord:
        """Count a job's failed and lost runs, so that a bulk action can apply to just those.

        Raises:
            NotFound: There is no such job, and no run of one.
        """
        return dead_letters.count_failed(self._context, job)

    def windows(self, job: str, limit: int = 20) -> list[WindowRecord]:
        """Return what became of a job's latest windows, the newest first.

        For a task, each run that has come due counts as a window.

        Args:
            job: The name of the job or task.
            limit: The most windows to return, up to 1,000. A job with many shards may give fewer.

        Raises:
            NotFound: There is no such job.
        """
        return runs.list_windows(self._context, job, limit)

    def graph(self, job: str, limit: int = 10) -> GraphRecord:
        """Return the jobs that lead to this one and follow from it, with their latest windows.

        It has the nearest 25 jobs in each direction, and up to 100 windows, as `limit` says.

        Raises:
            NotFound: There is no such job.
        """
        return graphs.describe_graph(self._context, job, limit)

    def steps(self, run_id: str) -> list[StepRecord]:
        """Return the steps that a run has finished, in the order in which they began.

        Raises:
            NotFound: There is no such run.
        """
        return runs.list_steps(self._context, run_id)

    def find_batches(self, *, after: str | None = None, limit: int = 50) -> Page[BatchRecord]:
        """Return a page of the batches, the newest first. `after` is the last page's `next`."""
        return batches.find_batches(self._context, after, limit)

    def batch(self, batch_id: str) -> BatchRecord:
        """Return one batch, with its counts.

        Raises:
            NotFound: There is no such batch.
        """
        return batches.describe_batch(self._context, batch_id)

    def failed_members(
        self, batch_id: str, *, after: str | None = None, limit: int = 50
    ) -> Page[RunRecord]:
        """Return a page of a batch's members that have ended without success, in the calls' order.

        Those that the history has lost are left out. `after` is the last page's `next`.

        Raises:
            NotFound: There is no such batch.
        """
        return batches.failed_members(self._context, batch_id, after, limit)

    def cancel_batch(self, batch_id: str) -> int:
        """Cancel a batch's pending members, tell its running ones to stop, and return how many.

        Its `then` still runs, unless the batch's last call was never stored.

        Raises:
            NotFound: There is no such batch.
        """
        return batches.cancel_batch(self._context, batch_id)

    def queue(
        self,
        *,
        job: str | None = None,
        key: Key | None = None,
        after: str | None = None,
        limit: int = 50,
    ) -> Page[RunRecord]:
        """Return one page of pending runs, the soonest first.

        Args:
            job: Only the runs of this job or task, including those under its old names.
            key: Only the runs that have exactly this key.
            after: The `next` of the page before.
            limit: The size of the page, up to 1,000.

        Raises:
            NotFound: There is no such job, and no run of one.
        """
        return runs.find_pending(self._context, job, key, after, limit)

    # Pauses, overrides and standby, which survive deploys

    def pause(
        self,
        job: str | None = None,
        *,
        group: str | None = None,
        everything: bool = False,
        partition: Key | None = None,
    ) -> bool:
        """Stop one job, a group or everything from starting runs. Those in progress go on.

        Pending runs and retries wait. Returns False if the same pause was set already.

        Args:
            job: The name of a job or task.
            group: The name of a group. The pause also covers jobs that join it later.
            everything: Pause the whole namespace.
            partition: With the name of a task, pause only this partition of it.

        Raises:
            NotFound: There is no such job.
            ConfigError: No job is in the group, or not exactly one argument is given.
        """
        return controls.pause(self._context, job, group, everything, partition)

    def resume(
        self,
        job: str | None = None,
        *,
        group: str | None = None,
        everything: bool = False,
        partition: Key | None = None,
    ) -> bool:
        """Lift the pause that `pause` set with the same argument. Returns False if there is none.

        A job stays paused while any other pause covers it. The windows that went by during the
        pause do not run, unless you `backfill` them.

        Under `missed="all"`, the windows from before the pause still run.

        Raises:
            NotFound: There is no such job.
            ConfigError: Not exactly one argument is given.
        """
        return controls.resume(self._context, job, group, everything, partition)

    def override(
        self,
        job: str,
        schedule: str | Trigger | Sequence[Trigger] | None = None,
        *,
        timezone: str | ZoneInfo | None = None,
        dialect: str | None = None,
        shards: ShardsOption | None = None,
        prefer: SelectorOption | None = None,
        require: SelectorOption | None = None,
        concurrency: int | None = None,
        rate: str | None = None,
        partition_concurrency: int | None = None,
        partition_rate: str | None = None,
        version: str | None = None,
    ) -> bool:
        """Replace a job's schedule, shards, placement or limits, until `clear_override`.

        What is not given stays as it is, and so do a schedule and shards that are in force already.
        Returns False if nothing changed.

        Args:
            job: The job's name.
            schedule: A cron expression, an interval such as "every 5m", or triggers.
            timezone: The zone to read `schedule` in. The default is that of the job's triggers,
                or else of its scheduler or jobs file.
            dialect: The dialect of the cron expression, as for `Cron`.
            shards: A count or a list of parameters, whichever the job's code has.
            prefer: The labels of the nodes to prefer. An empty one lifts that in the code.
            require: The labels that a node must have. An empty one lifts that in the code.
            concurrency: The most runs at once. A scheduled job must have this option in its code.
            rate: The most starts of a task in any period, such as "5/s".
            partition_concurrency: The most runs at once in each partition of a task.
            partition_rate: The rate of each partition of a task.
            version: The `version` of the job as you read it. If it has changed since, the call
                raises `Outdated` and does nothing.

        Raises:
            NotFound: There is no such job.
            ConfigError: Nothing is given; the schedule never fires, is for a task, or has no use
                for the zone; the job's code does not expect such shards or limits; or only
                disabled shards would be left.

        >>> from onbeat import Scheduler
        >>> from onbeat.testing import Harness
        >>> app = Scheduler("memory://")
        >>> @app.cron("0 8 * * *")
        ... def report(): ...
        >>> with Harness(app) as cluster:
        ...     cluster.admin.override("report", "0 9 * * *")
        ...     job = cluster.admin.job("report")
        True
        >>> job.schedule, job.declared_schedule
        ('0 9 * * *', '0 8 * * *')
        """
        limits = checked_limits(
            {
                "concurrency": concurrency,
                "rate": rate,
                "partition_concurrency": partition_concurrency,
                "partition_rate": partition_rate,
            }
        )
        return controls.override(
            self._context,
            job,
            schedule,
            timezone,
            shards,
            prefer,
            require,
            limits,
            dialect,
            version,
        )

    def clear_override(
        self, job: str, *, only: OverridePart | None = None, version: str | None = None
    ) -> bool:
        """Return a job to the schedule, shards, placement and limits in its code.

        Returns False if it had no such override. Disabled shards stay disabled.

        Args:
            job: The job's name.
            only: Clear just its "schedule", its "limits", or its "placement", which is the shards,
                `prefer` and `require`.
            version: As for `override`.

        Raises:
            NotFound: There is no such job.
            ConfigError: Only disabled shards would be left.
        """
        return controls.clear_override(self._context, job, only, version)

    def disable_shard(self, job: str, shard: int, *, version: str | None = None) -> bool:
        """Record this shard as skipped, and do not run it, from the job's next window on.

        Shards are numbered from 0. If the job's list of parameters changes, the shard with the same
        parameter stays disabled. Returns False if it was disabled already. `version` is as for
        `override`.

        Raises:
            NotFound: There is no such job.
            ConfigError: The job has no such shard, runs per node, or would have no shard left.
        """
        return controls.disable_shard(self._context, job, shard, version)

    def enable_shard(self, job: str, shard: int, *, version: str | None = None) -> bool:
        """Let a disabled shard run again. Returns False if it was not disabled.

        `version` is as for `override`.

        Raises:
            NotFound: There is no such job.
        """
        return controls.enable_shard(self._context, job, shard, version)

    def pause_schedule(self, task: str, key: Key) -> bool:
        """Stop one run-time schedule from firing. Returns False if it was paused already.

        Raises:
            NotFound: The task has no schedule with this key.
        """
        return schedules.set_paused(self._context, task, key, paused=True)

    def resume_schedule(self, task: str, key: Key) -> bool:
        """Let a run-time schedule go on from the present. Returns False if it was not paused.

        Raises:
            NotFound: The task has no schedule with this key.
        """
        return schedules.set_paused(self._context, task, key, paused=False)

    def unschedule(self, task: str, key: Key, *, version: str | None = None) -> None:
        """Delete a run-time schedule and cancel its pending runs, as the task's `unschedule` does.

        Raises:
            NotFound: The task has no schedule with this key.
            Outdated: `version` is given, and is no longer that of the schedule's record.
        """
        schedules.unschedule(self._context, task, key, version)

    def drain(self, node: str) -> bool:
        """Put the nodes of one name on standby: they finish their runs, and take no more.

        That holds after a restart under the same name, too. Returns False if it was so already.

        Args:
            node: A node's name or id.

        Raises:
            NotFound: There is no such node.
        """
        return controls.drain(self._context, node)

    def undrain(self, node: str) -> bool:
        """Let the nodes of one name take runs again. Returns False if they were not on standby.

        Args:
            node: A node's name or id.

        Raises:
            NotFound: There is no such node, and no such name is on standby.
        """
        return controls.undrain(self._context, node)

    def reset_cursor(self, job: str) -> bool:
        """Resume a job that fired while the store's clock was far ahead.

        This brings the job's cursor back to the present, so the windows that ran early will run
        again. Returns False if the cursor was not ahead.

        Raises:
            NotFound: There is no such job.
        """
        return controls.reset_cursor(self._context, job)

    def delete(self, job: str, *, force: bool = False, version: str | None = None) -> None:
        """Forget a retired job, with its state, pause and overrides. Its history ages out as usual.

        Args:
            job: The job's name. An old name does not lead to the job that has taken it over.
            force: Also cancel its pending runs and delete its run-time schedules.
            version: As for `override`.

        Raises:
            NotFound: There is no such job.
            ConfigError: The job is not retired, or it needs `force`.
        """
        controls.delete_job(self._context, job, force, version)

    # Starting, stopping and repeating runs

    def enqueue(
        self,
        task: str,
        arguments: str = "{}",
        *,
        delay: Duration | None = None,
        at: datetime | None = None,
        key: Key | None = None,
        priority: int | None = None,
        on_conflict: OnConflict = "replace",
        partition: Key | None = None,
        expires: Duration | None = None,
        max_delay: Duration | None = None,
        unique_for: Duration | None = None,
    ) -> str:
        """Enqueue a task that a node has declared, without its code, and return the run's id.

        Args:
            task: The task's name.
            arguments: JSON text: an object for arguments by name, or an array. Their names are
                checked now, and their types when the task runs.
            delay: How long from now the run is due. By default it is due at once.
            at: When the run is due, in place of `delay`.
            key: Allows only one pending run of the task with this key.
            priority: Among due runs, higher ones start first. The default is the task's.
            on_conflict: Whether to "replace" or to "keep" a pending run that has the same key.
            partition: The run's partition. By default a node works that out from the task's
                template, but an ordered task with a template needs it here.
            expires: Skip the run if it has not started this long after it was due.
            max_delay: Debounce the key, as in `Task.using`.
            unique_for: For this long, another such call with the key returns this run's id.

        Raises:
            NotFound: There is no such task.
            ConfigError: It is a scheduled job, or the arguments do not fit its parameters.

        >>> from onbeat import Scheduler
        >>> from onbeat.testing import Harness
        >>> app = Scheduler("memory://")
        >>> @app.task()
        ... def double(number: int) -> int:
        ...     return 2 * number
        >>> with Harness(app) as cluster:
        ...     run_id = cluster.admin.enqueue("double", '{"number": 21}')
        ...     cluster.advance("1s")
        ...     cluster.admin.run(run_id).result
        '42'
        """
        options = enqueue_options(
            delay,
            at,
            key,
            priority,
            on_conflict,
            partition=partition,
            expires=expires,
            max_delay=max_delay,
            unique_for=unique_for,
        )
        return work.enqueue(self._context, task, arguments, options)

    def run_now(self, job: str) -> str:
        """Run a scheduled job once, even if it is paused, and return the run's id.

        If the job's `overlap` rules that out for now, the run is created when the job is idle.
        Until the run is created, `run` does not find the id.

        Raises:
            NotFound: There is no such job.
            ConfigError: It is a task, is retired, is continuous and running, or has 100 requests
                waiting.
        """
        return work.run_now(self._context, job)

    def backfill(self, job: str, start: datetime, end: datetime | None = None) -> int:
        """Run past windows of a job's present schedule, and return how many there are.

        They run one at a time, the oldest first, whether or not they have run before.

        Downstream jobs follow. Regular windows wait for the run in hand, which can cost those with
        `missed="skip"` their `grace`.

        Args:
            job: The job's name.
            start: Run the windows that are due at or after this time.
            end: Run those that are due before this time. The default is the present.

        Raises:
            NotFound: There is no such job.
            ConfigError: It is a task, is retired or continuous, or has 100 requests waiting; or
                the range ends before it starts, or has more than 100,000 windows.
        """
        return work.backfill(self._context, job, start, end)

    def clear_requests(self, job: str) -> bool:
        """Drop the rest of a backfill, and any `run_now` that waits for the job to be idle.

        Returns False if nothing was waiting.

        Raises:
            NotFound: There is no such job.
        """
        return work.clear_requests(self._context, job)

    def cancel(self, run_id: str, *, version: str | None = None) -> bool:
        """Cancel a pending run, or tell a running one to stop. Returns False if it had ended.

        A handler that does not look for the request goes on, and its run can still succeed.

        Args:
            run_id: The run's id.
            version: The `version` of the run as you saw it.

        Raises:
            NotFound: There is no such run.
            Outdated: The run has changed since that version.
        """
        return work.cancel(self._context, run_id, version)

    def cancel_key(self, task: str, key: Key) -> CancelResult:
        """Cancel the pending run that has this key, as the task's own `cancel` does.

        The result is truthy only if a run was cancelled, and so will never start.

        Raises:
            NotFound: There is no such task.
            ConfigError: It is a scheduled job.
        """
        return work.cancel_key(self._context, task, key)

    def retry(self, run_id: str, *, now: bool = False, version: str | None = None) -> bool:
        """Make a failed, lost, cancelled or expired run pending again, with all its retries.

        A run that is not due yet waits for its time. Returns False if it is in another state, or
        if its key already has a pending run; `why_not_retried` says which.

        Args:
            run_id: The run's id.
            now: Make a run that is not due yet due at once.
            version: The `version` of the run as you saw it.

        Raises:
            NotFound: There is no such run.
            ConfigError: It is a shard or a hook that cannot safely run again.
            Outdated: The run has changed since that version.
        """
        return work.retry(self._context, run_id, now, version)

    def why_not_retried(self, run_id: str) -> str:
        """Say why `retry` has just returned False for this run.

        Raises:
            NotFound: There is no such run.
        """
        return work.why_not_retried(self._context, run_id)

    def retry_many(
        self, run_ids: Iterable[str], *, versions: Mapping[str, str] | None = None
    ) -> RetryCount:
        """Retry those of these runs that can be, and return how many are pending again.

        The count's `left` says how many are not.

        Args:
            run_ids: Up to 1,000 ids. Unknown ones are passed over.
            versions: The `version` of each run as you saw it, by id. A run that has changed since
                is passed over.
        """
        return work.retry_many(self._context, run_ids, versions)

    def retry_failed(self, job: str, *, version: str | None = None) -> RetryCount:
        """Retry a job's failed and lost runs that can be, and return how many that is.

        The count's `left` says how many cannot. See `discard_failed` for the arguments and errors.
        """
        return work.retry_failed(self._context, job, version)

    def discard(self, run_id: str, *, version: str | None = None) -> bool:
        """Delete a finished run, such as a dead letter. Returns False if it is not finished.

        Args:
            run_id: The run's id.
            version: The `version` of the run as you saw it.

        Raises:
            NotFound: There is no such run.
            Outdated: The run has changed since that version.
        """
        return work.discard(self._context, run_id, version)

    def discard_failed(self, job: str, *, version: str | None = None) -> int:
        """Delete a job's failed and lost runs, and return how many that is.

        Args:
            job: The job's name.
            version: The `version` that `count_failed` returned, to take only the runs that it
                counted. Without it, all the runs that have exactly this job name are taken.

        Raises:
            NotFound: There is no such job, and no run of one.
            Outdated: The runs of that version cannot be told from later ones.
        """
        return work.discard_failed(self._context, job, version)

    # Jobs that are defined in the store

    def import_jobs(
        self,
        text: str,
        *,
        kind: FileKind = "toml",
        source: str | None = None,
        timezone: str | None = None,
        prune: bool = False,
        partial: bool = False,
        dry_run: bool = False,
    ) -> ImportRecord:
        """Store the jobs of a jobs file or a crontab in one atomic step, and return what changed.

        Args:
            text: The content of the file.
            kind: "toml" for a jobs file, "crontab", or "system-crontab" for one that names users.
            source: The file's name. The import replaces the jobs that came from it before.
            timezone: The zone for jobs that name none. A crontab needs one.
            prune: Remove all other stored jobs.
            partial: Store the jobs that have no mistake, even if others have one.
            dry_run: Only return what would change.

        Raises:
            ConfigError: The text has mistakes, which are the error's notes. With `partial` or
                `dry_run` they are returned instead. It is also raised where an empty text would
                remove jobs; to do that, leave a comment in it.

        >>> from onbeat import Admin
        >>> crontab = "0 3 * * * /usr/local/bin/backup"
        >>> with Admin("memory://") as admin:
        ...     admin.import_jobs(crontab, kind="crontab", timezone="UTC", dry_run=True).summary
        '1 added'
        """
        return importing.import_text(
            self._context,
            text,
            kind=kind,
            source=source,
            timezone=timezone,
            prune=prune,
            partial=partial,
            dry_run=dry_run,
        )

    def put_job(
        self,
        job: str,
        table: Mapping[str, Any],
        *,
        create: bool = False,
        replacing: Mapping[str, Any] | None = None,
    ) -> ImportRecord:
        """Store one job, or replace the stored job of that name, and return what changed.

        A job that takes the name of a retired one has none of that one's pause or overrides.

        Args:
            job: The job's name.
            table: Its options, with the keys of a job's table in a jobs file.
            create: Refuse a name that a job has already.
            replacing: The table as you read it. Refuse if the store no longer has that.

        Raises:
            ConfigError: The table has mistakes. They are the error's notes, and each that lies in
                one key begins with it, as in "retries: ...".
            Outdated: `create` or `replacing` refuses it.
        """
        return importing.put_job(self._context, job, table, create, replacing)

    def remove_jobs(self, *jobs: str, version: str | None = None) -> None:
        """Retire these stored jobs at once. Their runs in progress go on.

        With one job, `version` is as for `override`.

        Raises:
            NotFound: One of the names is not that of a stored job. Then none is removed.
        """
        importing.remove_jobs(self._context, jobs, version)

    def stored_jobs(self) -> dict[str, Table]:
        """Return each stored job's table, in order of name. You may edit one for `put_job`."""
        return importing.stored_tables(self._context)

    def export_jobs(self) -> str:
        """Return the stored jobs as a jobs file, whose import would change nothing."""
        return exported(self.stored_jobs())

    # Locks

    def find_locks(
        self, *, prefix: str = "", held_only: bool = True, limit: int = 200
    ) -> Page[LockRecord]:
        """Return locks in order of name, whichever application took them.

        There is only one page. If it is `capped`, use a longer prefix to see the rest.

        Args:
            prefix: Only the locks whose names start with this.
            held_only: Leave out the locks that are open.
            limit: The size of the page, up to 1,000.
        """
        return overview.find_locks(self._context, prefix, held_only, limit)

    def force_open(self, name: str, *, lease: str | None = None) -> bool:
        """End the lease on a lock, and record who held it. Returns False if it was not held.

        The holder's code is not stopped, so it may overlap that of the next holder.

        Args:
            name: The lock's name.
            lease: The `lease` of the lock as you saw it. Without it, any holder's lease is ended.

        Raises:
            Outdated: The lock has changed hands since. It stays held.
        """
        return overview.force_open(self._context, name, lease)


def _no_progress(stage: str, count: int) -> None:
    pass
