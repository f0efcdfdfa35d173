"""An attempt's way through the store: its claim, its progress and its completion.

Cancelling a run by its id, expiring one, and retrying a finished one are here too, as they race
with those.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from operator import attrgetter

from msgspec.structs import replace
from sqlalchemy import Connection, TableClause, Update, bindparam, case, func, select

from onbeat._core.batches import appends_for
from onbeat._core.limits import LimitEntry
from onbeat._core.operations import (
    CancelResult,
    ClaimRequest,
    ClaimResult,
    Effects,
    EntryKey,
    ExpiredRuns,
    WaitingRun,
)
from onbeat._core.partitions import FIRST_PARTITIONED, NameRange
from onbeat._core.records import LIVE_STATES, KvEntry, Node, Run, as_running, has_expired
from onbeat.stores.limited_claims import PartitionTurn, RunningRun, take_within_limits
from onbeat.stores.protocols import SUPERSEDED, UNSCHEDULED, starts_of
from onbeat.stores.sql.catalog import SqlCatalog, SqlKeyValues
from onbeat.stores.sql.context import SqlContext, built_once, chunks
from onbeat.stores.sql.queue import SqlQueue
from onbeat.stores.sql.schedules import LockedStates, SqlSchedules
from onbeat.stores.sql.sessions import CoreSession, OwnSession
from onbeat.stores.sql.tables import PENDING, Query, history, jobs, runs, using_index

# The row of `counters` that tokens are drawn from, where there is no sequence.
TOKEN_COUNTER = "token"
_PROGRESS_ROWS_AT_ONCE = 200


class SqlAttempts:
    """The part of the store that moves runs into and out of `running`."""

    def __init__(
        self,
        context: SqlContext,
        catalog: SqlCatalog,
        queue: SqlQueue,
        schedules: SqlSchedules,
        key_values: SqlKeyValues,
    ) -> None:
        self.built = context.built
        self._context = context
        self._catalog = catalog
        self._queue = queue
        self._schedules = schedules
        self._key_values = key_values

    # Claiming

    def claim(self, node: Node, requests: Sequence[ClaimRequest], survey: bool) -> ClaimResult:
        limited = [request for request in requests if request.is_limited]
        others = [request for request in requests if not request.is_limited]
        if others or survey or not limited:
            claimed = self._claim_plainly(node, others, survey)
        else:
            claimed = ClaimResult(0, [], [])
        # A survey stops at the first queue of a partition, which shows that there may be turns.
        has_partitions = bool(claimed.heads) and claimed.heads[-1].queue >= FIRST_PARTITIONED
        if not (limited or has_partitions):
            return claimed

        def finish(connection: Connection) -> ClaimResult:
            heads = [head for head in claimed.heads if head.queue < FIRST_PARTITIONED]
            result = ClaimResult(claimed.now, [], [])
            if limited:
                result = self._claim_within_limits(connection, node, limited, survey)
            starts = starts_of(request for request in limited if request.partitions)
            partitions = self._queue.partitions
            if survey:
                starts = dict.fromkeys(
                    partitions.parents(connection) if has_partitions else starts, 0
                )
            heads += partitions.heads(connection, starts, result.now) + result.heads
            heads.sort(key=attrgetter("queue"))
            return replace(result, runs=claimed.runs + result.runs, heads=heads)

        return self._context.call(finish, atomic=bool(limited))

    def _claim_within_limits(
        self, connection: Connection, node: Node, requests: list[ClaimRequest], survey: bool
    ) -> ClaimResult:
        """Serve limited requests. Unless there is a `survey`, read their own queues' heads too."""
        is_alive = self._catalog.is_alive(connection, node, lock=True)
        names = {name for request in requests for name in request.names}
        self._context.batches.lock(connection, jobs, [(name, "") for name in names])
        # After the lock, so that the starts of all claims are in order.
        now = self._context.now(connection)
        starts = starts_of(request for request in requests if not (request.partitions or survey))
        heads = self._queue.heads(connection, starts, now) if starts else []
        found, ask_again = [], dict[str, int]()
        records = _LimitedRecords(self, self._queue, connection, node)
        for request in requests if is_alive else ():
            rules = request.partitions
            if rules and not self._catalog.has_job(connection, node, rules.job):
                continue
            taken = take_within_limits(records, request, now)
            found += taken.runs
            ask_again.update(taken.ask_again)
        return ClaimResult(now, self._start(connection, node, found, now), heads, ask_again)

    def _claim_plainly(
        self, node: Node, requests: Sequence[ClaimRequest], survey: bool
    ) -> ClaimResult:
        """Do `Store.claim` for requests that are not limited."""

        def look(connection: Connection) -> ClaimResult:
            now = self._context.now(connection)
            if survey:
                return ClaimResult(now, [], self._queue.all_heads(connection, now))
            return ClaimResult(now, [], self._queue.heads(connection, starts_of(requests), now))

        # An idle node looks without taking the write lock.
        before = self._context.call(look)
        ready_queues = {head.queue for head in before.heads if head.first <= before.now}
        if not any(request.queue in ready_queues for request in requests):
            return before

        def take(connection: Connection) -> ClaimResult:
            now = self._context.now(connection)
            return ClaimResult(now, self._take(connection, node, requests, now), before.heads)

        return self._context.call(take, atomic=True)

    def _take(
        self, connection: Connection, node: Node, requests: Sequence[ClaimRequest], now: int
    ) -> list[Run]:
        # The lock makes a reaper wait for this claim, or this claim see that the node has ended.
        if not self._catalog.is_alive(connection, node, lock=True):
            return []
        running = self._count_running(connection, requests)
        held = self._queue.limits.held_tasks(connection, now)
        found: list[Run] = []
        for together in in_rounds([each for each in requests if held.isdisjoint(each.names)]):
            allowed = [within_limit(request, running) for request in together]
            ready = self.lock_ready(connection, node, allowed, now)
            running.update(run.job for run in ready)
            found += ready
        return self._start(connection, node, found, now)

    def _start(self, connection: Connection, node: Node, found: list[Run], now: int) -> list[Run]:
        """Make these locked runs the node's."""
        if not found:
            return []
        token = self._next_token(connection)
        self._mark_running(connection, [run.id for run in found], node.id, token, now)
        return [as_running(run, token, now, node.id) for run in found]

    def _count_running(
        self, connection: Connection, requests: Sequence[ClaimRequest]
    ) -> Counter[str]:
        """Count running runs by job. No other claim adds to a limited job's until the commit."""
        limited = [request for request in requests if request.most_running is not None]
        if not limited:
            return Counter()
        # The aliases too, since a node of an older release locks the job under its old name.
        names = {name for request in limited for name in request.names}
        self._context.batches.lock(connection, jobs, [(name, "") for name in names])
        # A statement of its own, so that it sees the claims that it has just waited for.
        return self._running_by_job(connection, names)

    def _running_by_job(self, connection: Connection, names: set[str]) -> Counter[str]:
        """Count the running runs of these jobs, and perhaps of others."""
        rows = connection.execute(
            select(runs.c.job, func.count())
            .where(runs.c.namespace == self._context.namespace, runs.c.node.is_not(None))
            .group_by(runs.c.job)
        )
        return Counter({job: count for job, count in rows})  # noqa: C416

    def lock_ready(
        self, connection: Connection, node: Node, requests: list[ClaimRequest], now: int
    ) -> list[Run]:
        """Lock and read the runs that the requests may take, skipping those of other claims."""
        found: list[Run] = []
        for request in requests:
            values = {"manifest": node.manifest, "queue": request.queue, "limit": request.limit}
            values |= {"since": request.since, "now": now}
            found += (Run(*row) for row in connection.execute(self._ready_query(), values))
        return found

    @built_once
    def _ready_query(self) -> Query:
        other = runs.alias("other")
        running_with_key = select(other.c.id).where(
            other.c.namespace == self._context.namespace,
            other.c.job == runs.c.job,
            other.c["key"] == runs.c["key"],
            other.c.state == "running",
        )
        return (
            using_index(self._context.records(runs), runs, "onbeat_runs_waiting")
            .where(PENDING, runs.c.lane == bindparam("queue"))
            .where(runs.c.ready_at.between(bindparam("since"), bindparam("now")))
            .where(self._catalog.declares(runs.c.job))
            .where(runs.c["key"].is_(None) | running_with_key.scalar_subquery().is_(None))
            .order_by(runs.c.ready_at)
            .limit(bindparam("limit"))
            .with_for_update(skip_locked=True)
        )

    def lock_live(self, connection: Connection, run_ids: Sequence[str]) -> list[Run]:
        """Lock and read these live runs, skipping those that others have locked."""
        return [
            Run(*row)
            for some in chunks(run_ids)
            for row in connection.execute(self._live_query(), {"ids": some})
        ]

    @built_once
    def _live_query(self) -> Query:
        query = using_index(self._context.records(runs), runs, "PRIMARY")
        query = query.where(self._context.batches.is_among(runs.c.id, "ids"))
        return query.with_for_update(skip_locked=True)

    def running_of(self, connection: Connection, names: Sequence[str]) -> list[RunningRun]:
        """List these jobs' running runs."""
        execute = OwnSession(connection).execute_cached
        found = (execute(self._running_of_query(), {"name": name}).rows for name in names)
        return list(map(RunningRun._make, chain.from_iterable(found)))

    @built_once
    def _running_of_query(self) -> Query:
        query = select(runs.c.job, runs.c.lane, runs.c["key"]).where(
            runs.c.namespace == self._context.namespace,
            runs.c.job == bindparam("name"),
            runs.c.node.is_not(None),
        )
        return using_index(query, runs, "onbeat_runs_held")

    def _next_token(self, connection: Connection) -> int:
        session = OwnSession(connection)
        self._context.increment(session, TOKEN_COUNTER)
        return self._context.read_counter(session, TOKEN_COUNTER)

    def _mark_running(
        self, connection: Connection, run_ids: list[str], node_id: str, token: int, now: int
    ) -> None:
        changes = {"state": "running", "node": node_id, "token": token, "started": now}
        connection.execute(self._mark_running_statement(), {"ids": run_ids, **changes})

    @built_once
    def _mark_running_statement(self) -> Update:
        update = using_index(runs.update(), runs, "PRIMARY")
        update = update.where(self._context.batches.is_among(runs.c.id, "ids"))
        return update.values(attempt=runs.c.attempt + 1)

    # While a run is running

    def running(self, node_ids: Sequence[str]) -> list[Run]:
        return self._context.fetch(Run, self._held_query(), nodes=node_ids)

    @built_once
    def _held_query(self) -> Query:
        node = runs.c.node
        return self._context.records(runs).where(node.in_(bindparam("nodes")), node.is_not(None))

    def take_key(self, run: Run) -> bool:
        holder = select(runs.c.id).where(*self._queue.has_key(run.job, [run.key or ""], "running"))
        update = using_index(runs.update(), runs, "PRIMARY").where(runs.c.id == run.id)

        def write(connection: Connection) -> bool:
            held = self._lock_matching(connection, runs, [run])
            # A claim of the key after this read fails the update, and the call is made again.
            if not held or connection.scalar(holder) not in (None, run.id):
                return False
            connection.execute(update.values(key=run.key, terms=run.meta))
            return True

        return self._context.call(write, atomic=True)

    def set_progress(self, records: Sequence[Run]) -> None:
        def write(connection: Connection) -> None:
            held = self._lock_matching(connection, runs, records)
            for chunk in chunks((run for run, _ in held), _PROGRESS_ROWS_AT_ONCE):
                connection.execute(
                    runs.update()
                    .where(runs.c.id.in_([run.id for run in chunk]))
                    .values(
                        reason=case({run.id: run.reason for run in chunk}, value=runs.c.id),
                        progress=case({run.id: run.progress for run in chunk}, value=runs.c.id),
                        output=case({run.id: run.output for run in chunk}, value=runs.c.id),
                    )
                )

        self._context.call(write, atomic=True)

    def write_kv_for(self, run: Run, entries: Sequence[KvEntry]) -> bool:
        def write(connection: Connection) -> bool:
            if is_held := bool(self._lock_matching(connection, runs, [run])):
                self._key_values.write_on(connection, entries)
            return is_held

        return self._context.call(write, atomic=True)

    # Completing

    def complete(self, records: Sequence[Run], effects: Mapping[str, Effects]) -> list[str]:
        return self._context.call(
            lambda connection: self.complete_on(connection, records, effects), atomic=True
        )

    def complete_on(
        self, connection: Connection, records: Sequence[Run], effects: Mapping[str, Effects]
    ) -> list[str]:
        """Do `Store.complete` within the connection's transaction, which may be a handler's."""
        with_effects = (run for run in records if run.id in effects)
        messages = (message for run in with_effects for message in effects[run.id].messages)
        recipients = self._schedules.lock_recipients(connection, messages)
        held = self._lock_matching(connection, runs, records)
        held_ids = {run.id for run, _ in held}
        self._context.batches.delete_by_id(CoreSession(connection), runs, held_ids)
        self._queue.insert(connection, self._replacements(connection, held))
        # A run whose key was unscheduled saves no state.
        accepted = [
            replace(effects[run.id], kv_entries=()) if reason == UNSCHEDULED else effects[run.id]
            for run, reason in held
            if run.id in effects
        ]
        self._key_values.append_on(connection, appends_for(run for run, _ in held))
        self._write_effects(connection, accepted, recipients)
        return [run.id for run in records if run.id not in held_ids]

    def _replacements(
        self, connection: Connection, held: list[tuple[Run, str | None]]
    ) -> list[Run]:
        """The records to store: as given, but cancelled if they may not return to a queue."""
        # A key that becomes pending after this read fails the insert, and the call is made again.
        taken = self._pending_keys(connection, [run for run, _ in held])
        replacements = []
        now = None
        for run, reason in held:
            if run.state == "pending" and (reason is not None or (run.job, run.key) in taken):
                now = now or self._context.now(connection)
                run = _cancelled(run, SUPERSEDED if reason is None else reason, now)
            replacements.append(run)
        return replacements

    def _write_effects(
        self, connection: Connection, effects: list[Effects], recipients: LockedStates
    ) -> None:
        messages = [message for each in effects for message in each.messages]
        self._schedules.append_on(connection, messages, recipients)
        entries = [entry for each in effects for entry in each.kv_entries]
        self._key_values.write_on(connection, entries)
        if new_runs := [run for each in effects for run in each.runs]:
            self._queue.insert(connection, new_runs)
        self._queue.limits.extend_holds(
            connection, [hold for each in effects for hold in each.holds]
        )

    # Cancelling, expiring and retrying

    def cancel(self, run_id: str, reason: str, effects: Effects | None) -> CancelResult:
        call = self._context.call
        look = select(runs.c.state).where(
            runs.c.id == run_id, runs.c.namespace == self._context.namespace
        )
        if self._context.is_borrowed:
            # A plain read might show the same old snapshot for ever.
            look = look.with_for_update()

        def end(connection: Connection) -> bool:
            return self._cancel_pending(connection, run_id, reason, effects or Effects())

        def ask_to_stop(connection: Connection) -> bool:
            return self._set_cancel_reason(connection, run_id, reason)

        # A miss proves nothing: the run may have been claimed, or be back in its queue as a new
        # row.
        while (state := call(lambda connection: connection.scalar(look))) in LIVE_STATES:
            if state == "pending" and call(end, atomic=True):
                return CancelResult.CANCELLED
            if state == "running" and call(ask_to_stop, atomic=True):
                return CancelResult.STARTED
        return CancelResult.NOT_FOUND

    def _cancel_pending(
        self, connection: Connection, run_id: str, reason: str, effects: Effects
    ) -> bool:
        recipients = self._schedules.lock_recipients(connection, effects.messages)
        query = self._context.records(runs).where(runs.c.id == run_id)
        row = connection.execute(query.with_for_update()).first()
        if not row or row.state != "pending":
            return False
        connection.execute(runs.delete().where(runs.c.id == run_id))
        now = self._context.now(connection)
        self._queue.insert(connection, [_cancelled(Run(*row), reason, now)])
        self._queue.let_next_go(CoreSession(connection), [Run(*row)])
        self._write_effects(connection, [effects], recipients)
        return True

    def _set_cancel_reason(self, connection: Connection, run_id: str, reason: str) -> bool:
        self._catalog.lock(connection)
        update = runs.update().where(runs.c.id == run_id, runs.c.state == "running")
        if not connection.execute(update.values(cancel_reason=reason)).rowcount:
            return False
        self._catalog.raise_revision(connection)
        return True

    def expired(self, limit: int) -> ExpiredRuns:
        def read(connection: Connection) -> ExpiredRuns:
            execute = OwnSession(connection).execute_cached
            ((now, earliest),) = execute(self._earliest_expiry_query(), {}).rows
            if earliest is None or earliest >= now:
                return ExpiredRuns(int(now), [], earliest)
            rows = connection.execute(self._expiring().where(runs.c.finished < now).limit(limit))
            return ExpiredRuns(int(now), [Run(*row) for row in rows], earliest)

        return self._context.call(read)

    @built_once
    def _expiring(self) -> Query:
        query = using_index(self._context.records(runs), runs, "onbeat_runs_expiring")
        # Not by the state, for which the query planner might take the index of all waiting runs.
        query = query.where(runs.c.finished.is_not(None), runs.c.node.is_(None))
        return query.where(runs.c.state != "cancelled").order_by(runs.c.finished)

    @built_once
    def _earliest_expiry_query(self) -> Query:
        first = self._expiring().with_only_columns(runs.c.finished).limit(1)
        return select(self._context.clock_sql(), first.scalar_subquery())

    def expire(self, records: Sequence[Run], effects: Mapping[str, Effects]) -> list[str]:
        def write(connection: Connection) -> list[str]:
            messages = (message for each in effects.values() for message in each.messages)
            recipients = self._schedules.lock_recipients(connection, messages)
            now = self._context.now(connection)
            expired = {
                (run.id, run.token)
                for run in self.lock_live(connection, [run.id for run in records])
                if run.state == "pending" and has_expired(run, now)
            }
            ended = [run for run in records if (run.id, run.token) in expired]
            run_ids, session = [run.id for run in ended], OwnSession(connection)
            self._context.batches.delete_by_id(session, runs, run_ids)
            self._queue.insert(connection, ended)
            self._queue.let_next_go(session, ended)
            its_effects = [effects[run_id] for run_id in run_ids if run_id in effects]
            self._write_effects(connection, its_effects, recipients)
            return run_ids

        return self._context.call(write, atomic=True)

    def retry(self, records: Sequence[Run], reservations: Sequence[LimitEntry]) -> list[str]:
        def write(connection: Connection) -> list[str]:
            taken = self._pending_keys(connection, records)
            # A refused run stays in its block. A reader would miss one that moved to a row.
            locked = self._queue.blocks.lock_all(connection, {run.id for run in records})
            in_rows = [run for run, _ in self._lock_matching(connection, history, records)]
            finished = {(run.id, run.token) for run in chain(in_rows, *locked)}
            accepted = []
            for run in records:
                is_free = run.key is None or (run.job, run.key) not in taken
                if is_free and (run.id, run.token) in finished:
                    taken.add((run.job, run.key))
                    accepted.append(run)
            accepted_ids = {run.id for run in accepted}
            if wanted := [entry for entry in reservations if entry.text in accepted_ids]:
                now = self._context.now(connection)
                refused = self._queue.limits.reserve(OwnSession(connection), wanted, now)
                accepted = [run for run in accepted if run.id not in refused]
            run_ids = [run.id for run in accepted]
            self._queue.blocks.remove(connection, locked, set(run_ids))
            self._context.batches.delete_by_id(CoreSession(connection), history, run_ids)
            self._queue.insert(connection, accepted)
            return run_ids

        return self._context.call(write, atomic=True)

    # Steps that several operations share

    def _lock_matching(
        self, connection: Connection, table: TableClause, records: Sequence[Run]
    ) -> list[tuple[Run, str | None]]:
        """Lock these runs, and keep those that the table has under the same token, not pending.

        Each comes with its stored `cancel_reason`.
        """
        rows = connection.execute(self._lock_query(table), {"ids": [run.id for run in records]})
        found = {(run_id, token): why for run_id, token, state, why in rows if state != "pending"}
        return [(run, found[run.id, run.token]) for run in records if (run.id, run.token) in found]

    @built_once
    def _lock_query(self, table: TableClause) -> Query:
        columns = select(table.c.id, table.c.token, table.c.state, table.c.cancel_reason)
        query = using_index(columns, table, "PRIMARY").where(table.c.id.in_(bindparam("ids")))
        return query.order_by(table.c.id).with_for_update()

    def _pending_keys(
        self, connection: Connection, records: Sequence[Run]
    ) -> set[tuple[str, str | None]]:
        """The jobs and keys of these pending records that have a pending run already."""
        wanted = [(run.job, run.key) for run in records if run.key and run.state == "pending"]
        taken: set[tuple[str, str | None]] = set()
        for job in {job for job, _ in wanted}:
            keys = [key for name, key in wanted if name == job]
            query = select(runs.c["key"]).where(*self._queue.has_key(job, keys, "pending"))
            taken.update((job, key) for key in connection.scalars(query))
        return taken


class _LimitedRecords:
    """The `LimitedRecords` of one claim's transaction."""

    def __init__(
        self, attempts: SqlAttempts, queue: SqlQueue, connection: Connection, node: Node
    ) -> None:
        self._attempts = attempts
        self._limits, self._partitions = queue.limits, queue.partitions
        self._connection = connection
        self._session = OwnSession(connection)
        self._node = node
        # The ids of the turns of the partitions that were last found to be first in line.
        self._turns: dict[str, set[int]] = {}

    def running(self, jobs: Sequence[str]) -> list[RunningRun]:
        return self._attempts.running_of(self._connection, jobs)

    def entries(self, keys: Sequence[EntryKey], now: int) -> list[LimitEntry]:
        return self._limits.read(self._connection, keys, now)

    def put_entries(self, entries: Sequence[LimitEntry]) -> None:
        self._limits.put(self._connection, entries)

    def ready(self, request: ClaimRequest, now: int) -> list[Run]:
        return self._attempts.lock_ready(self._connection, self._node, [request], now)

    def first_in_line(
        self, request: ClaimRequest, count: int, now: int, passed_over: Collection[str]
    ) -> list[str] | None:
        found = self._partitions.first_in_line(self._connection, request, count, now, passed_over)
        self._turns = found or {}
        return None if found is None else list(found)

    def end_turns(self, queue: str, partitions: Iterable[str]) -> None:
        ids = [turn for partition in partitions for turn in self._turns[partition]]
        self._partitions.delete_turns(self._connection, ids)

    def add_turns(self, turns: Sequence[PartitionTurn]) -> None:
        self._partitions.add_turns(self._session, turns)

    def fronts(self, ranges: Sequence[NameRange], count: int) -> list[list[WaitingRun]]:
        return self._partitions.fronts(self._connection, ranges, count)

    def lock(self, run_ids: Sequence[str]) -> list[Run]:
        return self._attempts.lock_live(self._connection, run_ids)


def within_limit(request: ClaimRequest, running: Counter[str]) -> ClaimRequest:
    """The request, cut down to the room that its job's concurrency limit leaves."""
    if request.most_running is None:
        return request
    room = request.most_running - sum(running[name] for name in request.names)
    return replace(request, limit=max(min(request.limit, room), 0))


def in_rounds(requests: Sequence[ClaimRequest]) -> list[list[ClaimRequest]]:
    """Split requests into groups that one statement can serve.

    A request with a limit has the room that earlier ones left, so it waits for their answers.
    """
    rounds: list[list[ClaimRequest]] = [[]]
    for request in requests:
        is_limited = request.most_running is not None
        if is_limited and any(_may_use_room(request, earlier) for earlier in rounds[-1]):
            rounds.append([])
        rounds[-1].append(request)
    return rounds


def _may_use_room(limited: ClaimRequest, earlier: ClaimRequest) -> bool:
    # A queue that names no job may hold runs of any.
    return earlier.job is None or not set(earlier.names).isdisjoint(limited.names)


def _cancelled(run: Run, reason: str, now: int) -> Run:
    return replace(run, state="cancelled", reason=reason, started=None, finished=now)
