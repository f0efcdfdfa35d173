"""The listings of the SQL store."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from sqlalchemy import (
    ColumnElement,
    Connection,
    TableClause,
    literal,
    literal_column,
    select,
)

from onbeat.model.definitions import Manifest
from onbeat.model.operations import Catalog, Facts, Members
from onbeat.model.records import Job, Node, Note, Run
from onbeat.stores.protocols import StoreOptions
from onbeat.stores.sql import schema
from onbeat.stores.sql.batches import Batches
from onbeat.stores.sql.database import Database
from onbeat.stores.sql.tables import (
    Query,
    along,
    declarations,
    history,
    jobs,
    manifests,
    namespaces,
    nodes,
    notes,
    of_jobs,
    runs,
)

T = TypeVar("T")


class SqlReader:
    def __init__(self, database: Database, options: StoreOptions) -> None:
        self._database = database
        self._namespace = options.namespace
        self._clock = options.clock
        self._batches = Batches(database, options.namespace)
        self._migrated = False

    def migrate(self) -> int:
        version = schema.migrate(self._database)
        self._migrated = True
        return version

    def migration_script(self) -> str:
        return schema.script(self._database)

    def close(self) -> None:
        self._database.close()

    def members(self) -> Members:
        def read(connection: Connection) -> Members:
            # The clock is read first, so that no lease looks older than it is.
            now = self._now(connection)
            rows = connection.execute(self._records(nodes).order_by(nodes.c.id))
            return Members(now, [Node(*row) for row in rows], self._manifest_ids(connection))

        return self._call(read)

    def catalog(self) -> Catalog:
        def read(connection: Connection) -> Catalog:
            row = self._of_catalog("revision", "controls")
            revision, controls = connection.execute(row).first() or (0, "")
            found: dict[str, dict[str, str]] = {key: {} for key in self._manifest_ids(connection)}
            for manifest, job, definition in connection.execute(self._records(declarations)).all():
                found.setdefault(manifest, {})[job] = definition
            return Catalog(self._now(connection), revision, dict[str, Manifest](found), controls)

        return self._call(read, bulk=True)

    def controls(self) -> str:
        return self._call(lambda connection: connection.scalar(self._of_catalog("controls")) or "")

    def revision(self) -> int:
        return self._call(lambda connection: connection.scalar(self._of_catalog("revision")) or 0)

    def namespaces(self) -> list[str]:
        return sorted(self._call(lambda own: own.scalars(select(namespaces.c.name)).all()))

    def facts(self) -> Facts:
        version = self.migrate()
        server, settings = self._call(self._database.describe)
        return Facts(server, version, settings)

    def jobs(self, after: str, limit: int) -> list[Job]:
        page = (
            along(self._records(jobs), jobs, "onbeat_jobs_listed")
            .where(jobs.c.schedule_of == "", jobs.c.name > after)
            .order_by(jobs.c.name)
            .limit(limit)
        )
        return self._call(lambda connection: [Job(*row) for row in connection.execute(page).all()])

    def schedules(self, job: str, first: str, limit: int) -> list[Job]:
        page = self._from_key(jobs, first, limit).where(jobs.c.name == job)
        return self._call(lambda connection: [Job(*row) for row in connection.execute(page)])

    def notes(self, topic: str, first: str, limit: int) -> list[Note]:
        page = self._from_key(notes, first, limit).where(notes.c.topic == topic)
        return self._call(lambda connection: [Note(*row) for row in connection.execute(page)])

    def run(self, run_id: str) -> Run | None:
        def read(connection: Connection) -> Run | None:
            # Live again at the end, for a run that is revived between the first two reads.
            for table in (runs, history, runs):
                if row := connection.execute(
                    self._records(table).where(table.c.id == run_id)
                ).first():
                    return Run(*row)
            return None

        return self._call(read)

    def running(self, node_ids: Sequence[str]) -> list[Run]:
        held = self._records(runs).where(runs.c.node.in_(node_ids), runs.c.node.is_not(None))
        return self._call(lambda connection: [Run(*row) for row in connection.execute(held)])

    def busy_shards(self, job: str, shards: Sequence[int]) -> set[int]:
        live = select(runs.c.shard).where(runs.c.namespace == self._namespace, of_jobs(runs, job))
        return self._call(lambda connection: set(connection.scalars(live)) & set(shards))

    def _call(
        self, work: Callable[[Connection], T], *, atomic: bool = False, bulk: bool = False
    ) -> T:
        if not self._migrated:
            self.migrate()
        return self._database.call(work, atomic=atomic, bulk=bulk)

    def _clock_sql(self) -> ColumnElement[int]:
        return literal(self._clock()) if self._clock else literal_column(self._database.now)

    def _now(self, connection: Connection) -> int:
        return int(connection.execute(select(self._clock_sql())).scalar_one())

    def _records(self, table: TableClause) -> Query:
        """This namespace's rows, with the columns in the order of their record's fields."""
        namespace, *fields = (column for column in table.c if column.name != "schedule_of")
        return select(*fields).where(namespace == self._namespace)

    def _from_key(self, table: TableClause, first: str, limit: int) -> Query:
        key = table.c["key"]
        page = self._records(table).where(key >= first).order_by(key).limit(limit)
        return along(page, table, "PRIMARY")

    def _of_catalog(self, *columns: str) -> Query:
        found = select(*(namespaces.c[name] for name in columns))
        return found.where(namespaces.c.name == self._namespace)

    def _manifest_ids(self, connection: Connection) -> list[str]:
        return list(connection.scalars(self._records(manifests).order_by(manifests.c.id)))
