"""The store's tables: their columns, for building statements, and the migrations that create them.

A table has a column for each field of its record. Five columns keep the names that format 1 gave
them (see `STORED_NAMES`), so statements spell these fields differently from the rest of the code:

    Column   Field
    lane     Run.queue
    terms    Run.meta
    plan     Job.stored_definition
    memo     Job.schedule_state
    topic    KvEntry.bucket, in the table `onbeat_notes`

The files in `migrations/` are the numbered steps, for each dialect. A released step never changes.
"""

from importlib.resources import files
from typing import Any, TypeAlias, TypeVar

from sqlalchemy import (
    Boolean,
    ColumnElement,
    Connection,
    Select,
    Subquery,
    TableClause,
    Update,
    column,
    inspect,
    literal_column,
    select,
    table,
    text,
    union_all,
)

from onbeat._core.records import Job, KvEntry, Node, Run
from onbeat.stores import protocols
from onbeat.stores.sql.database import Database
from onbeat.stores.sql.sessions import CoreSession, SqlSession, in_schema

Query: TypeAlias = "Select[*tuple[Any, ...]]"
_Hinted = TypeVar("_Hinted", Query, Update)

_BOOLEAN_COLUMNS = ("failover", "dead_letter")
_FORMAT_TABLE = """CREATE TABLE IF NOT EXISTS onbeat_format (
    id integer NOT NULL PRIMARY KEY,
    version integer NOT NULL,
    oldest_reader integer NOT NULL
)"""
_GRANTS_ADVICE = "grant this account SELECT, INSERT, UPDATE and DELETE on the onbeat_* tables"
_CREATION_ADVICE = (
    "if this account may not create tables, have one that may run `onbeat migrate`, "
    "or the output of `onbeat migrate --sql`"
)


def _table(name: str, *columns: str) -> TableClause:
    typed = (column(each, Boolean if each in _BOOLEAN_COLUMNS else None) for each in columns)
    return table(f"onbeat_{name}", *typed)


formats = _table("format", "version", "oldest_reader")
namespaces = _table("namespaces", "name", "revision", "controls")
nodes = _table("nodes", "namespace", *Node.__struct_encode_fields__)
manifests = _table("manifests", "namespace", "id")
declarations = _table("declarations", "namespace", "manifest", "job", "definition")
# `schedule_of` is a dynamic schedule's task, and empty for a job. In an index it keeps each task's
# schedules together, so that a statement can step over all of them at once.
jobs = _table("jobs", "namespace", *Job.__struct_encode_fields__, "schedule_of")
kv_entries = _table("notes", "namespace", *KvEntry.__struct_encode_fields__)
# Pending and running runs. A finished one moves to `history`.
runs = _table("runs", "namespace", *Run.__struct_encode_fields__)
history = _table("history", "namespace", *Run.__struct_encode_fields__)
# Runs that succeeded together, many to a row. See `history_blocks`.
blocks = _table(
    "history_blocks",
    *("namespace", "id_prefix", "first_id", "last_id", "job", "first_due", "last_due"),
    *("first_finished", "last_finished", "size", "bytes", "ids", "fields"),
)
# For databases without sequences.
counters = _table("counters", "namespace", "name", "value")
# For SQLite.
wake_ups = _table("wake_ups", "namespace", "serial", "text")

# A literal, because a partial index is used only when the statement repeats its condition.
PENDING = runs.c.state == literal_column("'pending'")
_VERSIONS = select(formats)


def live_shards(namespace: str, *names: str) -> Subquery:
    """The job and the shard of each live run of these jobs.

    Pending and running runs are asked for apart, as PostgreSQL has an index for each.
    """
    of_jobs = select(runs.c.job, runs.c.shard).where(
        runs.c.namespace == namespace, runs.c.job.in_(names), runs.c.shards > literal_column("0")
    )
    pending, running = runs.c.node.is_(None), runs.c.node.is_not(None)
    return union_all(of_jobs.where(pending), of_jobs.where(running)).subquery()


def using_index(statement: _Hinted, table: TableClause, index: str) -> _Hinted:
    """Make MySQL use this index. Left to choose, it may read more rows, and it locks them all."""
    return statement.with_hint(
        selectable=table, text=f"FORCE INDEX ({index})", dialect_name="mysql"
    )


def stored_format(database: Database) -> int:
    """Read the tables' format version, or 0 if there are none yet. Raises `FormatTooNew`."""
    remedy = _GRANTS_ADVICE + database.grants_advice
    version, oldest_reader = database.call(_read_versions, inspects=True, if_denied=remedy)
    protocols.refuse_if_too_new(database.url, version, oldest_reader)
    return version


def migrate(database: Database) -> int:
    """Bring the tables up to this release's format. An up-to-date store is only read."""
    version = stored_format(database)
    if version >= protocols.FORMAT:
        return version

    def write(connection: Connection) -> int:
        with database.migration_lock(connection):
            return upgrade(database, CoreSession(connection))

    return database.call(write, atomic=True, bulk=True, if_denied=_CREATION_ADVICE)


def upgrade(database: Database, session: SqlSession) -> int:
    """Run the missing migration steps in this session, and return the format version."""
    for statement in _preamble(database):
        session.execute(text(statement))
    # Nodes that start together queue on this row, and all but the first find nothing to do.
    ((version, oldest_reader),) = session.execute(_VERSIONS.with_for_update()).rows
    protocols.refuse_if_too_new(database.url, version, oldest_reader)
    for statement in _steps(database.name, version):
        session.execute(text(statement))
    return max(int(version), protocols.FORMAT)


def migration_script(database: Database) -> str:
    """The SQL that `migrate` runs on an empty database.

    It may become part of somebody's own migration, so it neither begins nor ends a transaction.
    """
    statements = [*_preamble(database), *_steps(database.name, 0)]
    whole = "\n".join(f"{statement};\n" for statement in statements)
    return in_schema(whole, database.schema_for_new_tables())


def _preamble(database: Database) -> list[str]:
    """The statements that create the row for the format version, if it is missing."""
    first_row = "INSERT INTO onbeat_format (id, version, oldest_reader) VALUES (1, 0, 0)"
    return [_FORMAT_TABLE + database.table_options, f"{first_row} {database.or_nothing('id')}"]


def _read_versions(connection: Connection) -> tuple[int, int]:
    exists = inspect(connection).has_table(formats.name)
    row = connection.execute(_VERSIONS).first() if exists else None
    return (row.version, row.oldest_reader) if row else (0, 0)


def _steps(dialect: str, after: int) -> list[str]:
    """The statements that bring the tables from format `after` to the present one."""
    statements = [
        statement.strip()
        for number in range(after + 1, protocols.FORMAT + 1)
        for statement in _step_text(dialect, number).split(";")
        if statement.strip()
    ]
    new_version = (
        f"UPDATE onbeat_format SET version = {protocols.FORMAT}, "
        f"oldest_reader = {protocols.OLDEST_READER} WHERE version < {protocols.FORMAT}"
    )
    return [*statements, new_version]


def _step_text(dialect: str, number: int) -> str:
    return (files(__package__) / "migrations" / f"{dialect}-{number}.sql").read_text("utf-8")
