"""The records that a whole cluster shares: its nodes, its catalog and its key-value entries."""

from collections.abc import Sequence
from functools import partial
from secrets import token_hex

from msgspec.structs import asdict, replace
from sqlalchemy import ColumnElement, Connection, TableClause, Update, bindparam, func, select, text

from onbeat._core.definitions import Manifest
from onbeat._core.operations import Catalog, CatalogUpdate, HeartbeatResult, Membership
from onbeat._core.records import Job, KvEntry, Node, NodeStatus
from onbeat.stores.sql.context import SqlContext, SqlNotifier, built_once, chunks, lock_order
from onbeat.stores.sql.sessions import CoreSession, OwnSession, SqlSession
from onbeat.stores.sql.tables import (
    NODE_MARK,
    Query,
    declarations,
    jobs,
    kv_entries,
    manifests,
    namespaces,
    nodes,
    stored_format,
)
from onbeat.stores.upgrading import refuse_if_too_old

_ADD_NAMESPACE = "INSERT INTO onbeat_namespaces (name, revision, controls) VALUES (:name, 0, '')"


class SqlCatalog:
    """The part of the store for nodes and the catalog.

    They belong together because a join and an update of the catalog both lock the namespace's row,
    so that a manifest is never dropped as a node joins with it.
    """

    def __init__(self, context: SqlContext, notifier: SqlNotifier) -> None:
        self.built = context.built
        self._context = context
        self._namespace = context.namespace
        self._notifier = notifier

    # Nodes

    def join(self, node: Node) -> HeartbeatResult:
        node = replace(node, details=NODE_MARK + node.details)

        def write(connection: Connection) -> HeartbeatResult:
            revision = self.lock(connection)
            now = self._context.now(connection)
            state = connection.scalar(
                select(nodes.c.state).where(*self._is_node(node.id)).with_for_update()
            )
            if state is None:
                row = self._context.row(replace(node, started=now, seen=now))
                connection.execute(nodes.insert(), row)
            elif state == "alive":
                row = asdict(replace(node, seen=now))
                del row["started"]
                connection.execute(nodes.update().where(*self._is_node(node.id)).values(row))
            return HeartbeatResult(now, state in (None, "alive"), revision)

        return self._context.call(write, atomic=True)

    def renew(self, node: Node) -> HeartbeatResult:
        renew_and_read, read, renewal = self._renewal_statements()
        values = {"node_id": node.id, "node_skew": node.skew}

        def write(connection: Connection) -> HeartbeatResult:
            execute = OwnSession(connection).execute_cached
            can_return = connection.dialect.update_returning
            if can_return and (renewed := execute(renew_and_read, values).rows):
                now, revision = renewed[0]
                return HeartbeatResult(now, True, revision)
            now, revision = map(int, execute(read, {}).rows[0])
            changed = execute(renewal, values | {"now": now}).changed
            return HeartbeatResult(now, changed == 1, revision)

        return self._context.call(write)

    def end_node(self, node_id: str, state: NodeStatus, seen: int | None) -> bool:
        update = nodes.update().where(*self._is_live_node(node_id)).values(state=state)
        if seen is not None:
            update = update.where(nodes.c.seen == seen)
        return self._context.call(lambda connection: connection.execute(update).rowcount == 1)

    def forget_nodes(self, node_ids: Sequence[str]) -> None:
        deletion = nodes.delete().where(
            nodes.c.namespace == self._namespace, nodes.c.id.in_(node_ids), nodes.c.state != "alive"
        )
        self._context.call(lambda connection: connection.execute(deletion))

    def members(self) -> Membership:
        def read(connection: Connection) -> Membership:
            # The clock is read first, so that no lease looks older than it is.
            now = self._context.now(connection)
            rows = OwnSession(connection).execute_cached(self._in_order_of_id(nodes), {}).rows
            found = [Node(*row) for row in rows]
            found = [replace(node, details=node.details.removeprefix(NODE_MARK)) for node in found]
            return Membership(now, found, self._manifest_ids(connection))

        return self._context.call(read)

    def is_alive(self, connection: Connection, node: Node, *, lock: bool = False) -> bool:
        """Whether the node has not ended. With `lock`, it cannot end before this transaction."""
        query = self._alive_query(lock)
        return bool(OwnSession(connection).execute_cached(query, {"node_id": node.id}).rows)

    @built_once
    def _renewal_statements(self) -> tuple[Update, Query, Update]:
        """An update that returns the time and the revision, and the two that stand in for it."""
        clock = self._context.clock_sql
        renewal = nodes.update().where(*self._is_live_node(bindparam("node_id")))
        renewal = renewal.values(skew=bindparam("node_skew"))
        revision = func.coalesce(self._catalog_query("revision").scalar_subquery(), 0)
        renew_and_read = renewal.values(seen=clock()).returning(nodes.c.seen, revision)
        return renew_and_read, select(clock(), revision), renewal.values(seen=bindparam("now"))

    @built_once
    def _alive_query(self, lock: bool) -> Query:
        alive = select(nodes.c.id).where(*self._is_live_node(bindparam("node_id")))
        return alive.with_for_update(read=True) if lock else alive

    def _is_node(self, node_id: str | ColumnElement[str]) -> tuple[ColumnElement[bool], ...]:
        return nodes.c.namespace == self._namespace, nodes.c.id == node_id

    def _is_live_node(self, node_id: str | ColumnElement[str]) -> tuple[ColumnElement[bool], ...]:
        return *self._is_node(node_id), nodes.c.state == "alive"

    # The catalog

    def catalog(self) -> Catalog:
        def read(connection: Connection) -> Catalog:
            row = connection.execute(self._catalog_query("revision", "controls")).first()
            revision, controls = row or (0, "")
            found: dict[str, dict[str, str]] = {key: {} for key in self._manifest_ids(connection)}
            declared = connection.execute(self._context.records(declarations)).all()
            for manifest, job, definition in declared:
                found.setdefault(manifest, {})[job] = definition
            now = self._context.now(connection)
            return Catalog(now, revision, dict[str, Manifest](found), controls)

        return self._context.call(read, bulk=True)

    def controls(self) -> str:
        query = self._catalog_query("controls")
        return self._context.call(lambda connection: connection.scalar(query) or "")

    def revision(self) -> int:
        query = self._catalog_query("revision")
        return self._context.call(lambda connection: connection.scalar(query) or 0)

    def namespaces(self) -> list[str]:
        # Listing them must not create the tables, or upgrade them.
        if not self._context.is_migrated:
            database = self._context.database
            if not (version := stored_format(database)):
                return []
            refuse_if_too_old(database.url, version)
        names = select(namespaces.c.name)
        return sorted(self._context.call(lambda connection: connection.scalars(names).all()))

    def update_catalog(self, update: CatalogUpdate) -> bool:
        controls = {} if update.controls is None else {"controls": update.controls}
        in_use = self._context.records(nodes).where(
            nodes.c.state == "alive", nodes.c.manifest.in_(bindparam("dropped"))
        )

        def write(connection: Connection) -> bool:
            if self.lock(connection) != update.revision:
                return False
            if connection.execute(in_use, {"dropped": list(update.drop)}).first():
                return False
            self.raise_revision(connection, **controls)
            self._change_manifests(connection, update)
            self._change_jobs(connection, update)
            self._notifier.notify(CoreSession(connection), "jobs")
            return True

        return self._context.call(write, atomic=True, bulk=True)

    def lock(self, connection: Connection) -> int:
        """Lock the namespace's row until the transaction ends, and return its revision."""
        addition = text(f"{_ADD_NAMESPACE} {self._context.database.or_nothing('name')}")
        connection.execute(addition, {"name": self._namespace})
        revision = self._catalog_query("revision").with_for_update()
        return int(connection.execute(revision).scalar_one())

    def raise_revision(self, connection: Connection, **other_columns: str) -> None:
        """Add one to the revision, which makes every node look for what has changed."""
        row = namespaces.update().where(namespaces.c.name == self._namespace)
        connection.execute(row.values(revision=namespaces.c.revision + 1, **other_columns))
        self._notifier.notify(CoreSession(connection), "revision")

    def has_job(self, connection: Connection, node: Node, job: str) -> bool:
        """Whether the node's manifest has this job."""
        values = {"manifest": node.manifest, "name": job}
        return bool(OwnSession(connection).execute_cached(self._has_job_query(), values).rows[0][0])

    @built_once
    def _has_job_query(self) -> Query:
        return select(self.declares(bindparam("name")))

    def declares(self, job: ColumnElement[str]) -> ColumnElement[bool]:
        """The condition that the manifest `:manifest` has this job."""
        declaration = select(declarations.c.job).where(
            declarations.c.namespace == self._namespace,
            declarations.c.manifest == bindparam("manifest"),
            declarations.c.job == job,
        )
        # Not an EXISTS, which MySQL may turn into a join that starts from the wrong side.
        return declaration.scalar_subquery().is_not(None)

    def _change_manifests(self, connection: Connection, update: CatalogUpdate) -> None:
        namespace = self._namespace
        if not (replaced := [*update.drop, *update.add]):
            return
        for table, key in ((manifests, manifests.c.id), (declarations, declarations.c.manifest)):
            connection.execute(
                table.delete().where(table.c.namespace == namespace, key.in_(replaced))
            )
        for manifest, definitions in update.add.items():
            connection.execute(manifests.insert(), {"namespace": namespace, "id": manifest})
            rows = (
                {"namespace": namespace, "manifest": manifest, "job": job, "definition": definition}
                for job, definition in definitions.items()
            )
            self._context.batches.insert(connection, declarations, rows)

    def _change_jobs(self, connection: Connection, update: CatalogUpdate) -> None:
        context = self._context
        names = [*update.delete, *(change.name for change in update.jobs)]
        names += [change.cursor_from for change in update.jobs if change.cursor_from]
        # Locked, so that no firing moves a cursor between this read and the commit.
        existing = context.batches.lock(
            connection, jobs, [(name, "") for name in names], "version", "cursor"
        )
        now = context.now(connection)
        changed = {}
        for change in update.jobs:
            # A new job's version starts at the store's time.
            version, cursor = existing.get((change.name, ""), (now - 1, now))
            if change.cursor_from and (source := existing.get((change.cursor_from, ""))):
                _, cursor = source
            elif change.cursor is not None:
                cursor = change.cursor
            changed[change.name] = Job(
                change.name, change.stored_definition, version + 1, cursor, change.wake_at
            )
        context.write_jobs(connection, changed.values(), "plan", "version", "cursor", "wake_at")
        for chunk in chunks(sorted(update.delete)):
            connection.execute(
                jobs.delete().where(jobs.c.namespace == self._namespace, jobs.c.name.in_(chunk))
            )

    def _manifest_ids(self, connection: Connection) -> list[str]:
        rows = OwnSession(connection).execute_cached(self._in_order_of_id(manifests), {}).rows
        return [manifest for (manifest,) in rows]

    @built_once
    def _catalog_query(self, *columns: str) -> Query:
        query = select(*(namespaces.c[name] for name in columns))
        return query.where(namespaces.c.name == self._namespace)

    @built_once
    def _in_order_of_id(self, table: TableClause) -> Query:
        return self._context.records(table).order_by(table.c.id)


class SqlKeyValues:
    """The part of the store for key-value entries. It is the same on every database."""

    def __init__(self, context: SqlContext) -> None:
        self._context = context
        self._batches = context.batches

    def entries(self, bucket: str, first: str, limit: int) -> list[KvEntry]:
        page = self._context.page_by_key(kv_entries)
        return self._context.fetch(KvEntry, page, name=bucket, first=first, limit=limit)

    def write(self, entries: Sequence[KvEntry]) -> None:
        self._context.call(lambda connection: self.write_on(connection, entries), atomic=True)

    def swap(self, guard: KvEntry, entries: Sequence[KvEntry]) -> bool:
        guard_key = guard.bucket, guard.key
        row_keys = [guard_key, *((entry.bucket, entry.key) for entry in entries)]
        expected = guard.text
        if expected is None:
            # An absent row cannot be locked, so a placeholder is added, which no other entry
            # equals. Writing the guard deletes it again, unless a later entry sets that key.
            expected = token_hex(16)
            entries = [guard, *entries]

        def write(connection: Connection) -> bool:
            # All of them, to keep to the order in which other writers lock.
            self._batches.lock(connection, kv_entries, row_keys)
            if guard.text is None:
                placeholder = self._context.row(KvEntry(*guard_key, expected))
                self._batches.upsert(connection, kv_entries, [placeholder], {"text": "old.text"})
            found = self._batches.lock(connection, kv_entries, [guard_key], "text")
            if found.get(guard_key) != (expected,):
                return False
            self.write_on(connection, entries)
            return True

        return self._context.call(write, atomic=True)

    def swap_in(
        self, session: SqlSession, guard: KvEntry, entries: Sequence[KvEntry]
    ) -> KvEntry | None:
        """Do the swap of `Store.enqueue_if`, within a transaction that may be a caller's."""
        table, upsert = kv_entries, partial(self._batches.upsert_each, session, kv_entries)

        def is_row(entry: KvEntry) -> ColumnElement[bool]:
            in_namespace = table.c.namespace == self._context.namespace
            return in_namespace & (table.c.topic == entry.bucket) & (table.c["key"] == entry.key)

        if (expected := guard.text) is None:
            # A placeholder, as in `swap`.
            expected, entries = token_hex(16), [guard, *entries]
            upsert([self._context.row(replace(guard, text=expected))], {"text": "old.text"})
        found = session.execute(select(table.c.text).where(is_row(guard)).with_for_update()).rows
        if found != [(expected,)]:
            return replace(guard, text=found[0][0] if found else None)
        for entry in {(each.bucket, each.key): each for each in entries}.values():
            if entry.text is None:
                session.execute(table.delete().where(is_row(entry)))
            else:
                upsert([self._context.row(entry)], {"text": "new.text"})
        return None

    def append_on(self, connection: Connection, entries: Sequence[KvEntry]) -> None:
        """Add each text to the end of its entry, within the connection's transaction."""
        in_order = sorted(entries, key=lambda entry: (entry.bucket, entry.key))
        changes = {"text": self._batches.appended_text}
        self._batches.upsert(connection, kv_entries, map(self._context.row, in_order), changes)

    def write_on(self, connection: Connection, entries: Sequence[KvEntry]) -> None:
        """Write or delete the entries, within the connection's transaction."""
        texts = {(entry.bucket, entry.key): entry.text for entry in entries}
        # Those to be deleted are written too, so that one pass takes every lock in order.
        rows = (
            self._context.row(KvEntry(*row_key, texts[row_key] or ""))
            for row_key in sorted(texts, key=lock_order)
        )
        self._batches.upsert(connection, kv_entries, rows, {"text": "new.text"})
        deleted = [row_key for row_key, value in texts.items() if value is None]
        self._batches.delete(connection, kv_entries, deleted)
