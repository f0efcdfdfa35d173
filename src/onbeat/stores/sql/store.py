"""The SQL store's writes about nodes, the catalog and old history."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import ColumnElement, Connection, bindparam, false, func, select, text

from onbeat.model.operations import Amendment, JobChange, Pulse, Topic
from onbeat.model.records import Node, NodeState
from onbeat.stores.sql.reader import SqlReader
from onbeat.stores.sql.sessions import CoreSession, Session
from onbeat.stores.sql.tables import declarations, history, jobs, manifests, namespaces, nodes


class SqlStore(SqlReader, ABC):
    def join(self, node: Node) -> Pulse:
        def write(connection: Connection) -> Pulse:
            self._lock_catalog(connection)
            now = self._now(connection)
            state = connection.scalar(
                select(nodes.c.state).where(*self._node(node.id)).with_for_update()
            )
            if state is None:
                row = self._row(replace(node, started=now, seen=now))
                connection.execute(nodes.insert(), row)
            elif state == "alive":
                row = asdict(replace(node, seen=now))
                del row["started"]
                connection.execute(nodes.update().where(*self._node(node.id)).values(row))
            return Pulse(now, state in (None, "alive"))

        return self._call(write, atomic=True)

    def renew(self, node: Node) -> Pulse:
        def write(connection: Connection) -> Pulse:
            renewal = nodes.update().where(*self._live_node(node.id)).values(skew=node.skew)
            if not connection.dialect.update_returning:
                now = self._now(connection)
                return Pulse(now, connection.execute(renewal.values(seen=now)).rowcount == 1)
            seen = connection.scalar(renewal.values(seen=self._clock_sql()).returning(nodes.c.seen))
            return Pulse(self._now(connection), False) if seen is None else Pulse(seen, True)

        return self._call(write)

    def end_node(self, node_id: str, state: NodeState, seen: int | None) -> bool:
        ending = nodes.update().where(*self._live_node(node_id)).values(state=state)
        if seen is not None:
            ending = ending.where(nodes.c.seen == seen)
        return self._call(lambda connection: connection.execute(ending).rowcount == 1)

    def forget_nodes(self, node_ids: Sequence[str]) -> None:
        deletion = nodes.delete().where(
            nodes.c.namespace == self._namespace, nodes.c.id.in_(node_ids), nodes.c.state != "alive"
        )
        self._call(lambda connection: connection.execute(deletion))

    def amend(self, amendment: Amendment) -> bool:
        namespace, revision = self._namespace, amendment.revision + 1
        in_use = self._records(nodes).where(
            nodes.c.state == "alive", nodes.c.manifest.in_(amendment.drop)
        )

        def write(connection: Connection) -> bool:
            if self._lock_catalog(connection) != amendment.revision:
                return False
            if connection.execute(in_use).first():
                return False
            connection.execute(
                namespaces.update().where(namespaces.c.name == namespace).values(revision=revision)
            )
            self._change_manifests(connection, amendment)
            self._change_jobs(connection, amendment.jobs, revision)
            self._signal(CoreSession(connection), "jobs")
            return True

        return self._call(write, atomic=True, bulk=True)

    def prune_history(self, before: int, limit: int) -> int:
        old = (
            select(history.c.id)
            .where(history.c.namespace == self._namespace, history.c.finished < before)
            .where(history.c.dead_letter == false())
            .order_by(history.c.finished)
            .limit(limit)
        )

        def write(connection: Connection) -> int:
            ids = connection.scalars(old).all()
            # Checked again, for a run that was retried and has failed anew since the read.
            deletion = history.delete().where(
                history.c.id.in_(ids), history.c.dead_letter == false()
            )
            return connection.execute(deletion).rowcount if ids else 0

        return self._call(write)

    def _change_manifests(self, connection: Connection, amendment: Amendment) -> None:
        namespace, replaced = self._namespace, [*amendment.drop, *amendment.add]
        for table, key in ((manifests, manifests.c.id), (declarations, declarations.c.manifest)):
            connection.execute(
                table.delete().where(table.c.namespace == namespace, key.in_(replaced))
            )
        for manifest, entries in amendment.add.items():
            connection.execute(manifests.insert(), {"namespace": namespace, "id": manifest})
            rows = [
                {"namespace": namespace, "manifest": manifest, "job": job, "definition": definition}
                for job, definition in entries.items()
            ]
            if rows:
                connection.execute(declarations.insert(), rows)

    def _change_jobs(self, connection: Connection, changes: list[JobChange], version: int) -> None:
        stored = set(
            connection.scalars(select(jobs.c.name).where(jobs.c.namespace == self._namespace))
        )
        new = [self._row(job) | {"version": version} for job in changes if job.name not in stored]
        if new:
            connection.execute(jobs.insert(), new)
        # In order of name, as `fire` locks them, so that the two cannot deadlock.
        changed = [
            {"job": job.name, "new_plan": job.plan, "wake": job.wake_at, "moved": job.cursor}
            for job in sorted(changes, key=lambda job: job.name)
            if job.name in stored
        ]
        if changed:
            connection.execute(
                jobs.update()
                .where(jobs.c.namespace == self._namespace, jobs.c.name == bindparam("job"))
                .values(
                    plan=bindparam("new_plan"),
                    version=version,
                    wake_at=bindparam("wake"),
                    cursor=func.coalesce(bindparam("moved"), jobs.c.cursor),
                ),
                changed,
            )

    def _lock_catalog(self, connection: Connection) -> int:
        """Hold the namespace's row until the transaction ends, and return its revision."""
        addition = "INSERT INTO onbeat_namespaces (name, revision) VALUES (:name, 0) "
        connection.execute(
            text(addition + self._database.or_nothing("name")), {"name": self._namespace}
        )
        row = select(namespaces.c.revision).where(namespaces.c.name == self._namespace)
        return int(connection.execute(row.with_for_update()).scalar_one())

    def _row(self, record: Struct) -> dict[str, object]:
        return asdict(record) | {"namespace": self._namespace}

    def _node(self, node_id: str) -> tuple[ColumnElement[bool], ...]:
        return nodes.c.namespace == self._namespace, nodes.c.id == node_id

    def _live_node(self, node_id: str) -> tuple[ColumnElement[bool], ...]:
        return *self._node(node_id), nodes.c.state == "alive"

    @abstractmethod
    def _signal(self, session: Session, topic: Topic) -> None:
        """Wake the listeners when the transaction commits."""
