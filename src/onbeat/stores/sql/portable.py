"""The hot path as ordinary transactions, for databases that cannot do each in one statement."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import get_args

from msgspec.structs import replace
from sqlalchemy import (
    ColumnElement,
    Connection,
    func,
    literal_column,
    select,
)

from onbeat.model.operations import Claimed, Fired, Firing, Head, HistoryGroup, Taken, Topic, Want
from onbeat.model.records import Job, Node, Run
from onbeat.stores.protocols import Listener
from onbeat.stores.sql.reader import along
from onbeat.stores.sql.sessions import CoreSession, Session
from onbeat.stores.sql.settling import SqlSettling
from onbeat.stores.sql.tables import counters, declarations, history, jobs, nodes, of_jobs, runs

# A literal, because a partial index is used only when the statement repeats its condition.
_PENDING = runs.c.state == literal_column("'pending'")
_LISTENER_POLL = 0.05


class PortableStore(SqlSettling):
    def take_due(self, node: Node, limit: int, hold: int) -> Taken:
        waiting = (
            along(self._records(jobs), jobs, "onbeat_jobs_waking")
            .where(jobs.c.wake_at.is_not(None), self._declares(node, jobs.c.name))
            .order_by(jobs.c.wake_at)
        )

        def look(connection: Connection) -> Taken:
            first = (
                self._is_alive(connection, node) and connection.execute(waiting.limit(1)).first()
            )
            return Taken(self._now(connection), [], first.wake_at if first else None)

        def take(connection: Connection) -> Taken:
            now = self._now(connection)
            due = (
                waiting.where(jobs.c.wake_at <= now).limit(limit).with_for_update(skip_locked=True)
            )
            rows = connection.execute(due) if self._is_alive(connection, node) else ()
            taken = [replace(Job(*row), wake_at=now + hold) for row in rows]
            connection.execute(
                jobs.update()
                .where(jobs.c.namespace == self._namespace)
                .where(jobs.c.name.in_([job.name for job in taken]))
                .values(wake_at=now + hold)
            )
            return Taken(now, taken, before.earliest)

        # An idle node looks without taking the write lock.
        before = self._call(look)
        if before.earliest is None or before.earliest > before.now:
            return before
        return self._call(take, atomic=True)

    def fire(self, node: Node, firings: Sequence[Firing], blocked_reason: str) -> Fired:
        # Not a task, which fires with no runs and whose backlog could take too long to count.
        guarded = [
            each.job for each in firings if each.only_if_idle or (each.most_live and each.runs)
        ]

        def write(connection: Connection) -> Fired:
            alive = self._is_alive(connection, node)
            live = self._live_counts(connection, guarded)
            busy = {job for job, _ in live}
            ready = [each for each in firings if not (each.only_if_idle and each.job in busy)]
            won = self._move_cursors(connection, ready) if alive else []
            fired = Fired([firing.job for firing in won], [])
            now = self._now(connection)
            created = []
            for firing in won:
                for run in firing.runs:
                    most = firing.most_live
                    if run.state == "pending" and most and live[run.job, run.shard] >= most:
                        fired.blocked.append(run.id)
                        run = replace(run, state="skipped", reason=blocked_reason, finished=now)
                    created.append(run)
            self._insert(connection, created)
            return fired

        return self._call(write, atomic=True)

    def claim(self, node: Node, wants: Sequence[Want]) -> Claimed:
        def look(connection: Connection) -> Claimed:
            now = self._now(connection)
            return Claimed(now, [], self._heads(connection, now))

        def take(connection: Connection) -> Claimed:
            now = self._now(connection)
            # The lock makes a reaper wait for this claim, or this claim see the mark.
            alive = self._is_alive(connection, node, hold=True)
            allowed = self._within_limits(connection, wants) if alive else []
            found = [run for want in allowed for run in self._ready(connection, node, want, now)]
            if not found:
                return Claimed(now, [], before.heads)
            self._count_up(CoreSession(connection), "token")
            token = connection.scalar(select(counters.c.value).where(*self._counter("token")))
            stamp = {"state": "running", "node": node.id, "token": token, "started": now}
            connection.execute(
                runs.update()
                .where(runs.c.id.in_([run.id for run in found]))
                .values(attempt=runs.c.attempt + 1, **stamp)
            )
            claimed = [replace(run, attempt=run.attempt + 1, **stamp) for run in found]
            return Claimed(now, claimed, before.heads)

        before = self._call(look)
        ready = {head.lane for head in before.heads if head.first <= before.now}
        if not any(want.lane in ready for want in wants):
            return before
        return self._call(take, atomic=True)

    def trim_history(self, groups: Sequence[HistoryGroup], keep: int, limit: int) -> int:
        def write(connection: Connection) -> int:
            excess: list[str] = []
            for group in groups:
                excess += connection.scalars(
                    select(history.c.id)
                    .where(history.c.namespace == self._namespace)
                    .where(of_jobs(history, group.job), history.c.state == group.state)
                    .order_by(history.c.due.desc(), history.c.id.desc())
                    .offset(keep)
                    .limit(limit - len(excess))
                )
            deletion = history.delete().where(history.c.id.in_(excess))
            return connection.execute(deletion).rowcount if excess else 0

        return self._call(write)

    def compact(self) -> None:
        pass

    def listen(self) -> Listener | None:
        signals = self._records(counters).where(counters.c.name.in_(get_args(Topic)))
        return _CounterListener(
            lambda: self._call(lambda connection: set(map(tuple, connection.execute(signals))))
        )

    def _signal(self, session: Session, topic: Topic) -> None:
        self._count_up(session, topic)

    def _count_up(self, session: Session, name: str) -> None:
        raised = counters.update().where(*self._counter(name)).values(value=counters.c.value + 1)
        if not session.execute(raised).changed:
            session.execute(counters.insert().values(namespace=self._namespace, name=name, value=1))

    def _counter(self, name: str) -> tuple[ColumnElement[bool], ...]:
        return counters.c.namespace == self._namespace, counters.c.name == name

    def _is_alive(self, connection: Connection, node: Node, *, hold: bool = False) -> bool:
        alive = select(nodes.c.id).where(*self._live_node(node.id))
        return bool(connection.scalar(alive.with_for_update(read=True) if hold else alive))

    def _declares(self, node: Node, job: ColumnElement[str]) -> ColumnElement[bool]:
        """Not an EXISTS, which MySQL may turn into a join that starts from the wrong side."""
        declaration = select(declarations.c.job).where(
            declarations.c.namespace == self._namespace,
            declarations.c.manifest == node.manifest,
            declarations.c.job == job,
        )
        return declaration.scalar_subquery().is_not(None)

    def _move_cursors(self, connection: Connection, firings: Sequence[Firing]) -> list[Firing]:
        mine = jobs.c.namespace == self._namespace
        rows = connection.execute(
            select(jobs.c.name, jobs.c.version, jobs.c.cursor)
            .where(mine, jobs.c.name.in_([firing.job for firing in firings]))
            .order_by(jobs.c.name)
            .with_for_update()
        )
        current = set(map(tuple, rows))
        won = [each for each in firings if (each.job, each.version, each.expected) in current]
        # Jobs that are due together mostly move to the same place.
        moves = defaultdict(list)
        for each in won:
            moves[each.cursor, each.wake_at].append(each.job)
        for (cursor, wake_at), names in moves.items():
            move = jobs.update().where(mine, jobs.c.name.in_(names))
            connection.execute(move.values(cursor=cursor, wake_at=wake_at))
        return won

    def _live_counts(self, connection: Connection, names: list[str]) -> Counter[tuple[str, int]]:
        rows = connection.execute(
            select(runs.c.job, runs.c.shard, func.count())
            .where(runs.c.namespace == self._namespace, of_jobs(runs, *names))
            .group_by(runs.c.job, runs.c.shard)
        )
        return Counter({(job, shard): count for job, shard, count in rows})

    def _ready(self, connection: Connection, node: Node, want: Want, now: int) -> list[Run]:
        twin = runs.alias("twin")
        running_twin = select(twin.c.id).where(
            twin.c.namespace == self._namespace,
            twin.c.job == runs.c.job,
            twin.c["key"] == runs.c["key"],
            twin.c.state == "running",
        )
        rows = connection.execute(
            along(self._records(runs), runs, "onbeat_runs_waiting")
            .where(_PENDING, runs.c.lane == want.lane, runs.c.ready_at <= now)
            .where(self._declares(node, runs.c.job))
            .where(runs.c["key"].is_(None) | running_twin.scalar_subquery().is_(None))
            .order_by(runs.c.ready_at)
            .limit(want.limit)
            .with_for_update(skip_locked=True)
        )
        return [Run(*row) for row in rows]

    def _heads(self, connection: Connection, now: int) -> list[Head]:
        """Hop from lane to lane along the index, so the cost does not grow with the backlog."""
        front = (
            along(select(runs.c.lane, runs.c.ready_at), runs, "onbeat_runs_waiting")
            .where(runs.c.namespace == self._namespace, _PENDING)
            .order_by(runs.c.lane, runs.c.ready_at)
            .limit(1)
        )
        heads, lane = [], ""
        while row := connection.execute(front.where(runs.c.lane > lane)).first():
            lane, first = row
            future = front.where(runs.c.lane == lane, runs.c.ready_at > now)
            future = future.order_by(None).order_by(runs.c.ready_at)
            upcoming = row if first > now else connection.execute(future).first()
            heads.append(Head(lane, first, upcoming.ready_at if upcoming else None))
        return heads


class _CounterListener:
    """Watches the counters that signals raise."""

    def __init__(self, read: Callable[[], set[tuple[Topic, int]]]) -> None:
        self._read = read
        self._heard = read()

    def wait(self, seconds: float) -> set[Topic]:
        end = time.monotonic() + seconds
        while True:
            time.sleep(min(seconds, _LISTENER_POLL))
            before, self._heard = self._heard, self._read()
            if self._heard != before or time.monotonic() >= end:
                return {topic for topic, _ in self._heard - before}

    def close(self) -> None:
        pass
