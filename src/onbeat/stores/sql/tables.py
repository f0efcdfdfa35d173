"""The store's tables: their columns, for building statements, and the migrations that create them.

A table has a column for each field of its record. Five columns keep the names that format 1 gave
them (see `STORED_NAMES`), so statements spell these fields differently from the rest of the code:

    Column   Field
    lane     Run.queue
    terms    Run.meta
    plan     Job.stored_definition
    memo     Job.schedule_state
    topic    KvEntry.bucket, in the table `onbeat_notes`, and LimitEntry.bucket

The files in `migrations/` are the numbered steps, for each dialect. A released step never changes.
In them, `{now}` stands for the store's clock, and a statement ends at a semicolon that ends a line,
unless the next line is indented.

Times are epoch milliseconds. Each table's name has the prefix `onbeat_`:

    format, namespaces       The format, the catalog's revision and operators' controls
    counters                 The last token; on PostgreSQL, the sequence `onbeat_tokens`
    wake_ups                 The last wake-ups, on SQLite only
    nodes                    Nodes and their leases
    manifests, declarations  The sets of jobs that nodes declare
    jobs                     Jobs and dynamic schedules, with their cursors
    notes                    Key-value entries
    runs                     Pending and running runs
    limits                   Recent starts under a rate, holds and unique keys
    turns                    The partitions that wait for their turn
    history, history_blocks  Finished runs
"""

import logging
import re
import time
from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib.resources import files
from textwrap import shorten
from typing import Any, TypeAlias, TypeVar

from sqlalchemy import (
    Boolean,
    Connection,
    Select,
    Subquery,
    TableClause,
    Update,
    column,
    false,
    inspect,
    literal_column,
    select,
    table,
    text,
    union_all,
)

from onbeat._core.limits import LimitEntry
from onbeat._core.records import Job, KvEntry, Node, Run
from onbeat.stores import protocols, upgrading
from onbeat.stores.sql import dialects
from onbeat.stores.sql.database import Database
from onbeat.stores.sql.sessions import CoreSession, SqlSession, in_schema

Query: TypeAlias = "Select[*tuple[Any, ...]]"
_Hinted = TypeVar("_Hinted", Query, Update)

log = logging.getLogger("onbeat")

# Comes before a node's `details`. Step 2 refuses a live node without it, because format 1's `join`
# does not look at the format. A column would be plainer, but SQLite's script could not repeat it.
NODE_MARK = " "

_END_OF_STATEMENT = re.compile(r";$(?!\n )", re.MULTILINE)
_LEASED_NODES = (
    "SELECT namespace, id FROM onbeat_nodes WHERE state = 'alive' AND seen + timeout > {now}"
)
# What `OLDEST_READER` was in each earlier format, for applications' migrations that name one.
_PAST_READERS = {1: 1}
_BOOLEAN_COLUMNS = ("failover", "dead_letter")
_GRANTS_ADVICE = "grant this account SELECT, INSERT, UPDATE and DELETE on the onbeat_* tables"
_CREATION_ADVICE = (
    "if this account may not create tables, have one that may run `onbeat migrate`, "
    "or the output of `onbeat migrate --sql`"
)
_UPGRADE_ADVICE = (
    "the store is in format {}, and this account may not upgrade it; stop the old nodes, and have "
    "the tables' owner run `onbeat migrate`, or the output of `onbeat migrate --sql`"
)
_NEW_TABLES_ADVICE = (
    "grant this account SELECT, INSERT, UPDATE and DELETE on onbeat_history_blocks, "
    "onbeat_limits and onbeat_turns, which are new in format 2"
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
limit_entries = _table("limits", "namespace", *LimitEntry.__struct_encode_fields__)
# A partition's turn: `lane` is the parent queue, `key` the partition, and `id` breaks ties.
turns = _table("turns", "id", "namespace", "lane", "key", "ready_at")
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


def migrate(database: Database, clock: Callable[[], int] | None = None) -> int:
    """Bring the tables up to this release's format. An up-to-date store is only read.

    `clock` is a test's, which replaces the database's.
    """
    version = stored_format(database)
    if version >= protocols.FORMAT:
        return version
    now = str(clock()) if clock else database.now
    give_up_at = time.monotonic() + database.deadline

    def write(connection: Connection) -> int:
        session = CoreSession(connection)
        with database.migration_lock(connection):
            if version:
                database.set_up_upgrade(connection)
            else:
                _run(session, dialects.preamble(database.name))
            lock_tables = partial(database.lock_for_upgrade, connection, give_up_at)
            return _run_missing_steps(database, session, now, lock_tables)

    found = database.call(
        write,
        atomic=True,
        bulk=True,
        if_denied=_UPGRADE_ADVICE.format(version) if version else _CREATION_ADVICE,
        seconds=database.longest_upgrade if version else None,
    )
    if 0 < found < protocols.FORMAT:
        upgrading.log_upgraded(database.url, found)
    return max(found, protocols.FORMAT)


def upgrade(database: Database, session: SqlSession) -> None:
    """Run the missing migration steps in the session of a caller that may be the only writer."""
    _run(session, dialects.preamble(database.name))
    _run_missing_steps(database, session, database.now, lock_tables=lambda: None)


def check_rights_on_new_tables(database: Database) -> None:
    """Raise if the account's grants date from format 1, or its node would fail only at work."""
    new_tables = blocks, limit_entries, turns
    nothing = union_all(*(select(each.c.namespace).where(false()) for each in new_tables))
    database.call(lambda own: own.execute(nothing).all(), if_denied=_NEW_TABLES_ADVICE)


def migration_script(database: Database) -> str:
    """SQL that does what `migrate` does, to an empty database or one in any earlier format.

    It may become part of somebody's own migration, so it neither begins nor ends a transaction.
    """
    schema = database.schema_for_new_tables()
    statements = migration_statements(database.name, protocols.FORMAT, schema)
    return "\n".join(f"{statement};\n" for statement in statements)


def migration_statements(dialect: str, store_format: int, schema: str | None) -> list[str]:
    """The statements that bring an empty database, or one in an earlier format, to this format."""
    steps = _steps(dialect, 0, dialects.NOW[dialect], store_format)
    statements = [*dialects.preamble(dialect), *dialects.repeatable(dialect, steps)]
    if schema:
        # An index is created in its table's schema, but is changed by a name of its own.
        for start in ("DROP INDEX IF EXISTS ", "ALTER INDEX "):
            statements = [each.replace(start, f'{start}"{schema}".') for each in statements]
    return [in_schema(each, schema) for each in statements]


@cache
def table_names() -> frozenset[str]:
    """The names of the store's tables, in any database."""
    scripts = (
        "\n".join(migration_statements(each, protocols.FORMAT, None)) for each in dialects.NOW
    )
    return frozenset(re.findall(r"CREATE TABLE IF NOT EXISTS (\w+)", "\n".join(scripts)))


def shares_schema_with_alembic(connection: Connection) -> bool:
    return inspect(connection).has_table("alembic_version")


def _run_missing_steps(
    database: Database, session: SqlSession, now: str, lock_tables: Callable[[], None]
) -> int:
    """Return the format that the tables had. `now` is SQL for the store's clock."""
    # Nodes that start together queue on this row, and all but the first find nothing to do.
    ((version, oldest_reader),) = session.execute(_VERSIONS.with_for_update()).rows
    protocols.refuse_if_too_new(database.url, version, oldest_reader)
    steps = _steps(database.name, version, now)
    statements = [statement for step in steps.values() for statement in step]
    if not 0 < version < protocols.FORMAT:
        _run(session, statements)
        return int(version)
    # Before the locks, so that a node that waits for the old ones does not hold them up.
    _refuse_if_old_nodes(database, session, version, now)
    lock_tables()
    _refuse_if_old_nodes(database, session, version, now)
    for number, statement in enumerate(statements, 1):
        log.info("upgrading, step %d of %d: %s", number, len(statements), _summary(statement))
        session.execute(text(statement))
    return int(version)


def _refuse_if_old_nodes(database: Database, session: SqlSession, version: int, now: str) -> None:
    """Step 2 itself refuses a node that joins after this look, but cannot name it."""
    if version < protocols.OLDEST_READER:
        leased = session.execute(text(_LEASED_NODES.format(now=now))).rows
        upgrading.refuse_if_old_nodes(database.url, version, leased)


def _run(session: SqlSession, statements: Iterable[str]) -> None:
    for statement in statements:
        session.execute(text(statement))


def _summary(statement: str) -> str:
    """The start of a statement, without its comments."""
    return shorten(re.sub("--.*", "", statement), 80, placeholder=" ...")


def _read_versions(connection: Connection) -> tuple[int, int]:
    exists = inspect(connection).has_table(formats.name)
    row = connection.execute(_VERSIONS).first() if exists else None
    return (row.version, row.oldest_reader) if row else (0, 0)


def _steps(dialect: str, after: int, now: str, last: int | None = None) -> dict[int, list[str]]:
    """By format, the statements that lead from format `after` to `last`, or to the present one."""
    last = last or protocols.FORMAT
    steps = {}
    for number in range(after + 1, last + 1):
        statements = _END_OF_STATEMENT.split(_step_text(dialect, number).replace("{now}", now))
        steps[number] = [statement.strip() for statement in statements if statement.strip()]
    if steps:
        oldest_reader = protocols.OLDEST_READER if last == protocols.FORMAT else _PAST_READERS[last]
        steps[last].append(
            f"UPDATE onbeat_format SET version = {last}, "
            f"oldest_reader = {oldest_reader} WHERE version < {last}"
        )
    return steps


def _step_text(dialect: str, number: int) -> str:
    return (files(__package__) / "migrations" / f"{dialect}-{number}.sql").read_text("utf-8")
