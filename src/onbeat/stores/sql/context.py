"""What the parts of an SQL store share: the database, the namespace, the clock and batched writes.

A transaction takes its locks in this order: the catalog, its node, jobs, dynamic schedules, runs,
turns, key-value entries, limit entries. Writers that keep to it cannot deadlock each other.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from copy import copy
from functools import wraps
from typing import Any, ClassVar, Concatenate, ParamSpec, Protocol, Self, TypeAlias, TypeVar

import msgspec
from msgspec.structs import astuple
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Delete,
    TableClause,
    TextClause,
    Update,
    bindparam,
    literal_column,
    select,
    text,
)

from onbeat._core.operations import Channel, batched
from onbeat._core.records import Job, Run
from onbeat.stores.protocols import Listener, StoreOptions
from onbeat.stores.sql import tables
from onbeat.stores.sql.database import Database, NoTable
from onbeat.stores.sql.sessions import OwnSession, SqlSession
from onbeat.stores.sql.tables import Query, counters, jobs, using_index

ROWS_AT_ONCE = 1000
# MariaDB turns a list of a thousand values into a join, which locks in an order of its own.
_LONGEST_LIST = 900

# What finds a row within a namespace: a job's name and key, or an entry's bucket and key.
RowKey: TypeAlias = tuple[str, str]
Rows: TypeAlias = Iterable[Mapping[str, object]]


class _KeepsStatements(Protocol):
    built: dict[object, Any]


T = TypeVar("T")
_Owner = TypeVar("_Owner", bound=_KeepsStatements)
_Shape = ParamSpec("_Shape")


def built_once(
    build: Callable[Concatenate[_Owner, _Shape], T],
) -> Callable[Concatenate[_Owner, _Shape], T]:
    """Keep the statement that a method builds in its object's `built` dictionary.

    Building a statement costs several times as much as running it. The method's arguments must
    choose among a few shapes; values go in `bindparam`s. `functools.cache` would keep a dropped
    store, and so its connections, alive.
    """

    @wraps(build)
    def get(owner: _Owner, /, *shape: _Shape.args, **named: _Shape.kwargs) -> T:
        known: dict[object, T] = owner.built
        key = (build, *shape, *named.items())
        if key not in known:
            known[key] = build(owner, *shape, **named)
        return known[key]

    return get


def chunks(items: Iterable[T], size: int = _LONGEST_LIST) -> Iterator[list[T]]:
    """Split items into lists, by default of a length that suits an `IN (...)`."""
    return batched(items, size)


def as_json(batch: object) -> str:
    return msgspec.json.encode(batch).decode()


def lock_order(row_key: RowKey) -> tuple[bool, RowKey]:
    """Sort rows into the order in which they are locked: jobs before dynamic schedules."""
    return row_key[1] != "", row_key


class Batches:
    """Writes and locks many rows in few statements.

    Most are for the jobs and the two kinds of entries, whose rows a `RowKey` finds.
    """

    # As a change of `upsert`.
    appended_text: ClassVar[str] = "old.text || new.text"

    def __init__(self, database: Database, namespace: str) -> None:
        self.built: dict[object, Any] = {}
        self._quote = database.engine.dialect.identifier_preparer.quote
        self._namespace = namespace

    def insert(self, connection: Connection, table: TableClause, rows: Rows) -> None:
        for chunk in chunks(rows, ROWS_AT_ONCE):
            connection.execute(table.insert(), chunk)

    def upsert(
        self, connection: Connection, table: TableClause, rows: Rows, changes: Mapping[str, str]
    ) -> None:
        """Insert each row, or else make `changes`, which are SQL over `old.x` and `new.x`.

        MySQL makes them in order, so none may read a column that an earlier one has set.
        """
        for chunk in chunks(rows, ROWS_AT_ONCE):
            connection.execute(self._upsert_statement(table, *changes.items()), chunk)

    def upsert_each(
        self, session: SqlSession, table: TableClause, rows: Rows, changes: Mapping[str, str]
    ) -> None:
        """Do `upsert` for a few rows, in a way that any caller's driver understands."""
        for row in rows:
            session.execute_cached(self._upsert_statement(table, *changes.items()), row)

    def lock(
        self, connection: Connection, table: TableClause, row_keys: Iterable[RowKey], *columns: str
    ) -> dict[RowKey, tuple[Any, ...]]:
        """Lock the rows that exist until the transaction ends, and read these columns of them."""
        return {
            (row[0], row[1]): tuple(row[2:])
            for group in _key_groups(row_keys)
            for row in connection.execute(self._lock_query(table, *columns), group)
        }

    def update(
        self,
        connection: Connection,
        table: TableClause,
        row_keys: Iterable[RowKey],
        **values: object,
    ) -> None:
        """Set columns to the same values in rows that the transaction has locked."""
        for group in _key_groups(row_keys):
            connection.execute(self._update_statement(table), group | values)

    def delete(
        self, connection: Connection, table: TableClause, row_keys: Iterable[RowKey]
    ) -> None:
        """Delete rows that the transaction has locked."""
        for group in _key_groups(row_keys):
            connection.execute(self._delete_statement(table), group)

    def delete_by_id(self, session: SqlSession, table: TableClause, ids: Collection[Any]) -> None:
        """Delete runs, live or finished, or turns."""
        if ids:
            session.execute(table.delete().where(table.c.id.in_(ids)))

    def is_among(self, column: ColumnElement[Any], parameter: str) -> ColumnElement[bool]:
        """The condition that the column's value is in the list which is given as this parameter."""
        return column.in_(bindparam(parameter))

    def insert_into(self, table: TableClause) -> str:
        """The start of an INSERT of all the table's columns."""
        return f"INSERT INTO {table.name} ({', '.join(map(self._quote, table.c.keys()))})"

    def insert_values(self, table: TableClause) -> str:
        """An INSERT of one row, with a parameter named after each column."""
        values = ", ".join(f":{column.name}" for column in table.c)
        return f"{self.insert_into(table)} VALUES ({values})"

    @built_once
    def _upsert_statement(self, table: TableClause, *changes: tuple[str, str]) -> TextClause:
        return text(f"{self.insert_values(table)} {self._on_conflict(table, dict(changes))}")

    @built_once
    def _lock_query(self, table: TableClause, *columns: str) -> Query:
        row_key = table.c[1], table.c["key"]
        query = select(*row_key, *(table.c[name] for name in columns))
        query = using_index(query, table, "PRIMARY").where(*self._in_group(table))
        return query.order_by(*row_key).with_for_update()

    @built_once
    def _update_statement(self, table: TableClause) -> Update:
        return table.update().where(*self._in_group(table))

    @built_once
    def _delete_statement(self, table: TableClause) -> Delete:
        return table.delete().where(*self._in_group(table))

    def _in_group(self, table: TableClause) -> tuple[ColumnElement[bool], ...]:
        return (
            table.c.namespace == self._namespace,
            table.c[1].in_(bindparam("names")),
            table.c["key"].in_(bindparam("keys")),
        )

    def _on_conflict(self, table: TableClause, changes: Mapping[str, str]) -> str:
        """The clause that turns an INSERT into the upsert that makes these changes."""

        def spell(found: re.Match[str]) -> str:
            column = self._quote(found[2])
            return f"{table.name}.{column}" if found[1] == "old" else self._new_value(column)

        assignments = ", ".join(
            f"{self._quote(name)} = " + re.sub(r"\b(old|new)\.(\w+)", spell, value)
            for name, value in changes.items()
        )
        return f"{self._or_update(table)} {assignments}"

    def _new_value(self, column: str) -> str:
        return f"excluded.{column}"

    def _or_update(self, table: TableClause) -> str:
        return f'ON CONFLICT (namespace, {table.c[1].name}, "key") DO UPDATE SET'


def _key_groups(row_keys: Iterable[RowKey]) -> Iterator[dict[str, object]]:
    """Lists of names and keys that find these rows by primary key, in the order of locking."""
    ordered = sorted(set(row_keys))
    for names in chunks(name for name, key in ordered if not key):
        yield {"names": names, "keys": [""]}
    keys_of = defaultdict(list)
    for name, key in ordered:
        if key:
            keys_of[name].append(key)
    for name, keys in keys_of.items():
        for chunk in chunks(keys):
            yield {"names": [name], "keys": chunk}


class SqlContext:
    """One namespace of one database, as each part of a store sees it.

    It refers to no part. With no cycle, dropping a store closes its connections at once.
    """

    def __init__(
        self, database: Database, options: StoreOptions, batches: type[Batches] = Batches
    ) -> None:
        self.database = database
        self.namespace = options.namespace
        # A test's clock, which replaces the database's.
        self.clock = options.clock
        self.batches = batches(database, options.namespace)
        # The statements of `built_once`, for all the parts.
        self.built: dict[object, Any] = {}
        self.is_migrated = False
        self.is_borrowed = False

    def borrowing(self, database: Database) -> Self:
        """A copy that works in a caller's transaction, where the tables are known to exist."""
        borrowed = copy(self)
        borrowed.database = database
        borrowed.is_migrated = borrowed.is_borrowed = True
        return borrowed

    def migrate(self) -> int:
        if not self.is_migrated:
            self.database.refuse_if_unfit()
        version = tables.migrate(self.database, self.clock)
        self.is_migrated = True
        return version

    def ensure_migrated(self) -> None:
        if not self.is_migrated:
            self.migrate()

    def call(
        self, work: Callable[[Connection], T], *, atomic: bool = False, bulk: bool = False
    ) -> T:
        """Do `work` as `Database.call` does, after creating the tables if need be."""
        self.ensure_migrated()
        try:
            return self.database.call(work, atomic=atomic, bulk=bulk)
        except NoTable:
            # The database may have been recreated empty. If so, the next call creates the tables.
            self.is_migrated = False
            raise

    def fetch(self, record: Callable[..., T], query: Query, **values: object) -> list[T]:
        """Run a query as a call of its own, and make a record of each row."""
        return self.call(
            lambda connection: [record(*row) for row in connection.execute(query, values)]
        )

    def now(self, connection: Connection) -> int:
        """Read the store's clock, in epoch milliseconds."""
        return int(OwnSession(connection).execute_cached(self.clock_query(), {}).rows[0][0])

    def clock_sql(self) -> ColumnElement[int]:
        """The store's clock, as an expression."""
        if self.clock:
            return bindparam("clock", type_=BigInteger, callable_=self.clock, unique=True)
        return literal_column(self.database.now)

    @built_once
    def clock_query(self) -> Query:
        return select(self.clock_sql())

    @built_once
    def records(self, table: TableClause) -> Query:
        """This namespace's rows, with the columns in the order of their record's fields."""
        namespace, *fields = (column for column in table.c if column.name != "schedule_of")
        return select(*fields).where(namespace == self.namespace)

    @built_once
    def page_by_key(self, table: TableClause) -> Query:
        """Up to `:limit` records of the job or bucket `:name`, from the key `:first` on."""
        name, key = table.c[1], table.c["key"]
        page = self.records(table).where(name == bindparam("name"), key >= bindparam("first"))
        return using_index(page.order_by(key).limit(bindparam("limit")), table, "PRIMARY")

    def row(self, record: msgspec.Struct) -> dict[str, object]:
        """A record's values, by the names of their columns."""
        values = dict(zip(record.__struct_encode_fields__, astuple(record), strict=True))
        return values | {"namespace": self.namespace}

    def job_row(self, job: Job) -> dict[str, object]:
        return self.row(job) | {"schedule_of": job.name if job.key else ""}

    def write_jobs(self, connection: Connection, records: Iterable[Job], *columns: str) -> None:
        """Set only these columns of each job that exists, and create each that does not."""
        changes = {name: f"new.{name}" for name in columns}
        self.batches.upsert(connection, jobs, map(self.job_row, records), changes)

    def increment(self, session: SqlSession, counter: str) -> None:
        """Add one to a row of `counters`, which is created at its first use."""
        if not session.execute_cached(self._increment_statement(counter), {}).changed:
            first = counters.insert().values(namespace=self.namespace, name=counter, value=1)
            session.execute(first)

    def read_counter(self, session: SqlSession, counter: str) -> int:
        return int(session.execute_cached(self._counter_query(counter), {}).rows[0][0])

    @built_once
    def _increment_statement(self, counter: str) -> Update:
        row = counters.update().where(*self._is_counter(counter))
        return row.values(value=counters.c.value + 1)

    @built_once
    def _counter_query(self, counter: str) -> Query:
        return select(counters.c.value).where(*self._is_counter(counter))

    def _is_counter(self, counter: str) -> tuple[ColumnElement[bool], ...]:
        return counters.c.namespace == self.namespace, counters.c.name == counter


class SqlNotifier:
    """Sends wake-ups to nodes. This one sends none, and so leaves the nodes to poll."""

    def __init__(self, context: SqlContext) -> None:
        self._context = context

    def notify(self, session: SqlSession, channel: Channel) -> None:
        """Wake the listeners when the session's transaction commits."""

    def announce(self, session: SqlSession, runs: Iterable[Run]) -> None:
        """Like `notify`, for runs that were enqueued."""
        self.notify(session, "runs")

    def listen(self) -> Listener | None:
        return None
