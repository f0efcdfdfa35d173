"""Jobs and dynamic schedules: their records, their messages, and firing their windows.

Both are rows of the table `jobs`. A job's row has the empty key.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from msgspec.structs import replace
from sqlalchemy import Connection, bindparam, func, select

from onbeat._core.operations import DueJobs, DynamicSchedule, Envelope, FireResult, Firing
from onbeat._core.records import LIVE_STATES, RESTARTED, Job, Node, Run
from onbeat.stores.protocols import share_of
from onbeat.stores.sql.catalog import SqlCatalog
from onbeat.stores.sql.context import (
    ROWS_AT_ONCE,
    RowKey,
    SqlContext,
    SqlNotifier,
    built_once,
    chunks,
)
from onbeat.stores.sql.queue import SqlQueue
from onbeat.stores.sql.sessions import CoreSession, OwnSession
from onbeat.stores.sql.tables import Query, jobs, live_shards, runs, using_index

# The version and schedule state of each job that is locked so that messages can be appended.
LockedStates: TypeAlias = dict[RowKey, tuple[Any, ...]]

# What becomes of a dynamic schedule's columns when another of the same key is put in its place.
_REPLACE_SCHEDULE = {
    "cursor": (
        "CASE WHEN old.plan <> new.plan AND old.cursor < new.cursor "
        "THEN new.cursor ELSE old.cursor END"
    ),
    "plan": "new.plan",
    "payload": "new.payload",
    "version": "old.version + 1",
    "wake_at": "new.wake_at",
}
# The same, when the other comes from the task's old name.
_INHERIT_SCHEDULE = _REPLACE_SCHEDULE | {
    "cursor": "CASE WHEN old.cursor < new.cursor THEN new.cursor ELSE old.cursor END",
    "memo": "new.memo",
}


class _LiveRuns:
    """What a batch of firings needs to know of the runs that are pending or running."""

    def __init__(self) -> None:
        # How many each job or dynamic schedule has, by shard.
        self.by_shard: defaultdict[RowKey, Counter[int]] = defaultdict(Counter)
        self.pending_keys: set[tuple[str, str | None]] = set()
        # Schedules whose key has a pending run for later, which is in neither of the above.
        self.for_later: set[RowKey] = set()

    def add(self, run: Run) -> None:
        self.by_shard[run.job, ""][run.shard] += 1
        if run.key is not None:
            self.by_shard[run.job, run.key][run.shard] += 1
            self.pending_keys.add((run.job, run.key))


class SqlSchedules:
    """The part of the store for jobs and dynamic schedules."""

    def __init__(
        self, context: SqlContext, notifier: SqlNotifier, catalog: SqlCatalog, queue: SqlQueue
    ) -> None:
        self.built = context.built
        self._context = context
        self._batches = context.batches
        self._notifier = notifier
        self._catalog = catalog
        self._queue = queue

    # Records

    def jobs(self, after: str, limit: int) -> list[Job]:
        page = (
            using_index(self._context.records(jobs), jobs, "onbeat_jobs_listed")
            .where(jobs.c.schedule_of == "", jobs.c.name > after)
            .order_by(jobs.c.name)
            .limit(limit)
        )
        return self._context.call(
            lambda connection: [Job(*row) for row in connection.execute(page).all()]
        )

    def schedules(self, job: str, first: str, limit: int) -> list[Job]:
        page = self._context.page_by_key(jobs)
        return self._context.fetch(Job, page, name=job, first=first, limit=limit)

    def put_schedules(self, schedules: Sequence[DynamicSchedule]) -> None:
        ordered = sorted(schedules, key=lambda each: (each.job, each.key))

        line, is_mysql = f"'{RESTARTED}\n'", self._context.database.name == "mysql"
        marked = f"CONCAT(old.memo, {line})" if is_mysql else f"old.memo || {line}"
        state = f"CASE WHEN old.plan = new.plan OR old.memo = '' THEN old.memo ELSE {marked} END"
        # First, because MySQL's later assignments see what the earlier ones have set.
        changes = {"memo": state} | _REPLACE_SCHEDULE

        def write(connection: Connection) -> None:
            now = self._context.now(connection)
            records = (
                Job(each.job, each.stored_definition, now, now, now, "", each.key, each.payload)
                for each in ordered
            )
            rows = map(self._context.job_row, records)
            self._batches.upsert(connection, jobs, rows, changes)
            self._notifier.notify(CoreSession(connection), "jobs")

        self._context.call(write, atomic=True, bulk=len(ordered) > ROWS_AT_ONCE)

    def drop_schedule(self, job: str, key: str) -> bool:
        # The empty key is the job itself.
        if not key:
            return False
        deletion = jobs.delete().where(
            jobs.c.namespace == self._context.namespace, jobs.c.name == job, jobs.c["key"] == key
        )
        return self._context.call(lambda connection: connection.execute(deletion).rowcount == 1)

    def move_schedules(self, old_name: str, new_name: str, limit: int) -> bool:
        # Planners ask at each step of a renamed job, so the usual answer must take no lock.
        found = self.schedules(old_name, "", limit + 1)
        keys = [record.key for record in found if record.key][:limit]
        if not keys and not any(record.schedule_state for record in found):
            return False

        def write(connection: Connection) -> bool:
            both = [(old_name, ""), (new_name, "")]
            locked = self._batches.lock(connection, jobs, both, "version", "memo")
            if (new_name, "") not in locked:
                return False
            version, state = locked.get((old_name, ""), (0, ""))
            if state:
                emptied = Job(old_name, "", version + 1, 0, None)
                self._context.write_jobs(connection, [emptied], "version", "memo")
            self.append_on(connection, [Envelope(new_name, state)], locked)
            self._move_keys(connection, old_name, new_name, keys)
            return True

        return self._context.call(write, atomic=True)

    def _move_keys(
        self, connection: Connection, old_name: str, new_name: str, keys: list[str]
    ) -> None:
        row_keys = [(name, key) for name in (old_name, new_name) for key in keys]
        locked = self._batches.lock(connection, jobs, row_keys, "plan", "cursor", "memo", "payload")
        now = self._context.now(connection)
        moving = {row_key: row for row_key, row in locked.items() if row_key[0] == old_name}
        moved = (
            Job(new_name, stored, now, cursor, now, state, key, payload)
            for (_, key), (stored, cursor, state, payload) in moving.items()
        )
        self._batches.upsert(connection, jobs, map(self._context.job_row, moved), _INHERIT_SCHEDULE)
        self._batches.delete(connection, jobs, moving)

    # Messages

    def append_messages(self, messages: Sequence[Envelope]) -> None:
        def write(connection: Connection) -> None:
            self.append_on(connection, messages, self.lock_recipients(connection, messages))

        self._context.call(write, atomic=True)

    def lock_recipients(self, connection: Connection, messages: Iterable[Envelope]) -> LockedStates:
        """Lock the jobs that these messages are for, and read what `append_on` needs of them.

        Call it before any run is locked: a firing holds its job while it waits for a key's run.
        """
        recipients = [(message.job, message.key) for message in messages]
        return self._batches.lock(connection, jobs, recipients, "version", "memo")

    def append_on(
        self, connection: Connection, messages: Sequence[Envelope], locked: LockedStates
    ) -> None:
        """Append the messages whose jobs exist, within the connection's transaction."""
        texts = defaultdict(list)
        for message in messages:
            if (message.job, message.key) in locked:
                texts[message.job, message.key].append(message.line)
        if not texts:
            return
        now = self._context.now(connection)
        changed = []
        for (name, key), added in texts.items():
            version, state = locked[name, key]
            changed.append(Job(name, "", version + len(added), 0, now, state + "".join(added), key))
        self._context.write_jobs(connection, changed, "version", "wake_at", "memo")
        self._notifier.notify(CoreSession(connection), "jobs")

    # Acquiring what is due. The node's jobs are one group, and each task's dynamic schedules
    # another. A group is known by its `schedule_of`: the task's name, or "" for the jobs.

    def acquire_due(self, node: Node, limit: int, hold: int) -> DueJobs:
        def look(connection: Connection) -> tuple[list[tuple[int, str]], int]:
            is_alive = self._catalog.is_alive(connection, node)
            groups = self._groups(connection, node) if is_alive else []
            return groups, self._context.now(connection)

        # An idle node looks without taking the write lock.
        groups, looked_at = self._context.call(look)
        earliest = groups[0][0] if groups else None
        if earliest is None or earliest > looked_at:
            return DueJobs(looked_at, [], earliest)

        def acquire(connection: Connection) -> DueJobs:
            now = self._context.now(connection)
            tasks = [task for wake_at, task in groups if wake_at <= now][:limit]
            values = {"manifest": node.manifest, "now": now, "limit": share_of(limit, len(tasks))}
            due: list[Job] = []
            if self._catalog.is_alive(connection, node):
                for task in tasks:
                    rows = connection.execute(self._due_query(bool(task)), values | {"task": task})
                    due += [Job(*row) for row in rows]
            due.sort(key=_wake_at)
            row_keys = [(job.name, job.key) for job in due]
            self._batches.update(connection, jobs, row_keys, wake_at=now + hold)
            return DueJobs(now, [replace(job, wake_at=now + hold) for job in due], earliest)

        return self._context.call(acquire, atomic=True)

    def _groups(self, connection: Connection, node: Node) -> list[tuple[int, str]]:
        """The earliest `wake_at` and the name of each group that the node declares, sorted.

        It steps from task to task along the index, so the cost does not grow with the schedules.
        """
        execute = OwnSession(connection).execute_cached
        groups = []
        task = ""
        is_declared = True
        while True:
            values = {"manifest": node.manifest, "task": task}
            if is_declared:
                rows = execute(self._earliest_query(bool(task)), values).rows
                groups += [(wake_at, task) for (wake_at,) in rows]
            if not (following := execute(self._next_task(), values).rows):
                return sorted(groups)
            ((task, is_declared),) = following

    def _in_order_of_waking(self, of_task: bool) -> Query:
        """The schedules of `:task`, or else the jobs of `:manifest`, earliest first."""
        query = (
            using_index(self._context.records(jobs), jobs, "onbeat_jobs_waking")
            .where(jobs.c.schedule_of == bindparam("task"), jobs.c.wake_at.is_not(None))
            .order_by(jobs.c.wake_at)
        )
        return query if of_task else query.where(self._catalog.declares(jobs.c.name))

    @built_once
    def _due_query(self, of_task: bool) -> Query:
        due = self._in_order_of_waking(of_task).where(jobs.c.wake_at <= bindparam("now"))
        return due.limit(bindparam("limit")).with_for_update(skip_locked=True)

    @built_once
    def _earliest_query(self, of_task: bool) -> Query:
        return self._in_order_of_waking(of_task).with_only_columns(jobs.c.wake_at).limit(1)

    @built_once
    def _next_task(self) -> Query:
        """The first task after `:task` that has schedules, and whether `:manifest` has it."""
        task = jobs.c.schedule_of
        query = using_index(select(task, self._catalog.declares(task)), jobs, "onbeat_jobs_listed")
        query = query.where(jobs.c.namespace == self._context.namespace, task > bindparam("task"))
        return query.order_by(task).limit(1)

    # Firing

    def fire(self, node: Node | None, firings: Sequence[Firing], blocked_reason: str) -> FireResult:
        def write(connection: Connection) -> FireResult:
            if node and not self._catalog.is_alive(connection, node):
                return FireResult([], [])
            return self._fire(connection, firings, blocked_reason)

        return self._context.call(write, atomic=True)

    def _fire(self, connection: Connection, firings: Sequence[Firing], reason: str) -> FireResult:
        row_keys = [(firing.job, firing.key) for firing in firings]
        locked = self._batches.lock(connection, jobs, row_keys, "version", "cursor")
        now = self._context.now(connection)
        # A key that becomes pending after this read fails the insert, and the call is made again.
        live = self._live_runs(connection, firings, now)
        fired = FireResult([], [])
        created = []
        moves: dict[RowKey, Firing] = {}
        for position, (row_key, firing) in enumerate(zip(row_keys, firings, strict=True)):
            if row_key in moves or locked.get(row_key) != (firing.version, firing.expected):
                continue
            # A copy, so that the firing's own runs do not count against each other.
            live_before = dict(live.by_shard.get(row_key, ()))
            if firing.only_if_idle and live_before:
                if firing.busy_wake_at is not None:
                    moves[row_key] = _postponed(firing)
                continue
            moves[row_key] = firing
            fired.applied.append(position)
            for run in firing.runs:
                if run.state != "pending":
                    created.append(run)
                elif _is_full(firing, run, live_before) or (run.job, run.key) in live.pending_keys:
                    fired.blocked.append(run.id)
                    created.append(replace(run, state="skipped", reason=reason, finished=now))
                else:
                    live.add(run)
                    is_key_taken = row_key in live.for_later
                    created.append(replace(run, key=firing.spare_key) if is_key_taken else run)
        ended = [row_key for row_key, firing in moves.items() if firing.last]
        self._batches.delete(connection, jobs, ended)
        self._move_cursors(connection, [firing for firing in moves.values() if not firing.last])
        self._queue.insert(connection, created)
        return fired

    def _move_cursors(self, connection: Connection, firings: list[Firing]) -> None:
        # Jobs that are due together mostly move to the same place, so one update does for many.
        by_destination = defaultdict(list)
        schedules = []
        with_state = []
        for each in firings:
            job = Job(each.job, "", each.version + 1, each.cursor, each.wake_at, key=each.key)
            if each.schedule_state is not None:
                with_state.append(replace(job, schedule_state=each.schedule_state))
            elif each.key:
                schedules.append(job)
            else:
                by_destination[each.cursor, each.wake_at].append((each.job, ""))
        for (cursor, wake_at), row_keys in by_destination.items():
            self._batches.update(connection, jobs, row_keys, cursor=cursor, wake_at=wake_at)
        self._context.write_jobs(connection, schedules, "cursor", "wake_at")
        self._context.write_jobs(connection, with_state, "cursor", "wake_at", "memo", "version")

    def _live_runs(self, connection: Connection, firings: Sequence[Firing], now: int) -> _LiveRuns:
        live = _LiveRuns()
        self._count_runs_of_jobs(connection, firings, live)
        self._count_runs_of_keys(connection, firings, now, live)
        return live

    def _count_runs_of_jobs(
        self, connection: Connection, firings: Sequence[Firing], live: _LiveRuns
    ) -> None:
        # Not a task, which fires with no runs and whose backlog could take too long to count.
        limited = [
            each.job
            for each in firings
            if not each.key and (each.only_if_idle or (each.most_live is not None and each.runs))
        ]
        for names in chunks(limited):
            found = live_shards(self._context.namespace, *names)
            counts = select(found, func.count()).group_by(*found.c)
            for job, shard, count in connection.execute(counts):
                live.by_shard[job, ""][shard] = count

    def _count_runs_of_keys(
        self, connection: Connection, firings: Sequence[Firing], now: int, live: _LiveRuns
    ) -> None:
        # A run under a spare key counts for the schedule that the key is spare for.
        real_keys = {(each.job, each.spare_key): each.key for each in firings if each.spare_key}
        with_spare = {(job, key) for (job, _), key in real_keys.items()}
        query = select(runs.c["key"], runs.c.shard, runs.c.state, runs.c.due)
        for job, keys in _keys_by_job(firings).items():
            for chunk in chunks(keys):
                rows = connection.execute(query.where(*self._queue.has_key(job, chunk)))
                for stored_key, shard, state, due in rows:
                    if state == "pending" and due > now and (job, stored_key) in with_spare:
                        live.for_later.add((job, stored_key))
                        continue
                    key = real_keys.get((job, stored_key), stored_key)
                    if state in LIVE_STATES:
                        live.by_shard[job, key][shard] += 1
                    if state == "pending":
                        live.pending_keys.add((job, key))


def _keys_by_job(firings: Sequence[Firing]) -> dict[str, set[str]]:
    """The keys of the firings' schedules, their spare keys, and the keys of their runs."""
    keys: defaultdict[str, set[str]] = defaultdict(set)
    for firing in firings:
        if firing.key:
            keys[firing.job].update(filter(None, (firing.key, firing.spare_key)))
        for run in firing.runs:
            if run.key is not None:
                keys[run.job].add(run.key)
    return keys


def _is_full(firing: Firing, run: Run, live_by_shard: dict[int, int]) -> bool:
    return firing.most_live is not None and live_by_shard.get(run.shard, 0) >= firing.most_live


def _postponed(firing: Firing) -> Firing:
    """The firing, changed so that it moves nothing but `wake_at`."""
    return replace(
        firing, cursor=firing.expected, wake_at=firing.busy_wake_at, schedule_state=None, last=False
    )


def _wake_at(job: Job) -> int:
    return job.wake_at or 0
