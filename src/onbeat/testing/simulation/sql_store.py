"""A harness's store on a real SQL database, in a namespace that lasts as long as the test."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from secrets import token_hex
from typing import Any, get_args

from sqlalchemy import ColumnElement, Connection, func, inspect, select

from onbeat._core.definitions import Manifest
from onbeat._core.errors import ConfigError, StoreError
from onbeat._core.limits import HELD_TASKS
from onbeat._core.operations import (
    CatalogUpdate,
    Channel,
    ClaimRequest,
    ClaimResult,
    FireResult,
    Firing,
    HistoryGroup,
    WakeUp,
)
from onbeat._core.records import Node
from onbeat._engine.service import log
from onbeat.stores import StoreTarget, open_store, url_of
from onbeat.stores.protocols import FORMAT, Listener, StoreOptions, Transaction
from onbeat.stores.sql import tables
from onbeat.stores.sql.store import SqlStore
from onbeat.testing.simulation.timeline import current_process

# Real seconds for a call, and for a handler's wait for a row's lock.
DEADLINE = 5
_LOCK_LIMITS = {
    "postgresql": "SET LOCAL lock_timeout = '{}s'",
    "mysql": "SET SESSION innodb_lock_wait_timeout = {}",
}
_REMEDY = "if the test has a transaction open, commit it or roll it back before the cluster moves"


class SqlHarnessStore(SqlStore):
    """What `HarnessStore` is in memory. It prunes nothing, and its wake-ups take no real time."""

    def __init__(self, target: StoreTarget, now: Callable[[], int]) -> None:
        self.namespace = f"harness-{token_hex(8)}"
        plain = open_store(target, StoreOptions(self.namespace, DEADLINE, now))
        if not isinstance(plain, SqlStore):
            raise ConfigError(
                f"store={url_of(target)} is not an SQL database; give a URL of PostgreSQL, MySQL "
                "or SQLite, or leave it out for a memory store"
            )
        super().__init__(plain.context, plain.parts)
        self.has_one_writer = self.context.database.has_one_writer
        self._listeners: list[_Listener] = []
        self._opens_at: dict[str, int] = {}
        self._failure: StoreError | None = None
        self._call = self.context.database.call
        vars(self.context.database)["call"] = self._call_unless_failed

    def begin(self) -> None:
        """Create the tables if there are none, but leave those of an older release as they are."""
        if 0 < (version := self.stored_format()) < FORMAT:
            raise ConfigError(
                f"{self.context.database.url} is in format {version}, and a harness does not "
                "upgrade it; run `onbeat migrate`, or give the tests a database of their own"
            )
        self.migrate()

    def end(self) -> None:
        """Delete the namespace, and close the connections."""

        def delete(connection: Connection) -> None:
            present = set(inspect(connection).get_table_names())
            optional = (each for each in (tables.counters, tables.wake_ups) if each.name in present)
            for table in (
                *(tables.namespaces, tables.nodes, tables.declarations, tables.manifests),
                *(tables.jobs, tables.runs, tables.history, tables.blocks, tables.turns),
                *(tables.kv_entries, tables.limit_entries, *optional),
            ):
                owner = table.c["name" if table is tables.namespaces else "namespace"]
                connection.execute(table.delete().where(owner == self.namespace))

        try:
            if self.context.is_migrated:
                self._call(delete, atomic=True)
        except StoreError as error:
            log.warning(
                "the harness could not delete its namespace %s; end the test's transactions "
                "before the harness: %s",
                self.namespace,
                error,
            )
        finally:
            self.close()

    def raise_failure(self) -> None:
        """Raise what a node's call has met, or each step would wait for the database again."""
        if failure := self._failure:
            self._failure = None
            raise StoreError(f"a node could not use the store ({failure}); {_REMEDY}")

    def wake(self, *channels: Channel) -> None:
        """Wake the nodes on these channels, or else on all."""
        for listener in self._listeners:
            listener.heard.update(channels or get_args(Channel))

    def first_wake(self, manifest: Manifest) -> int | None:
        jobs = tables.jobs.c
        query = select(jobs.name, func.min(jobs.wake_at)).where(jobs.namespace == self.namespace)
        rows = self.context.fetch(lambda *row: row, query.group_by(jobs.name))
        return min((at for name, at in rows if at is not None and name in manifest), default=None)

    def first_ready_after(self, instant: int) -> int | None:
        return self._first_after(tables.runs.c.ready_at, instant, tables.PENDING)

    def first_limit_after(self, instant: int) -> int | None:
        turn = self._first_after(tables.turns.c.ready_at, instant)
        expiry = self._first_after(tables.runs.c.finished, instant - 1, tables.PENDING)
        times = turn, expiry and expiry + 1, *self._opens_at.values()
        return min((at for at in times if at and at > instant), default=None)

    def listen(self) -> Listener:
        self._listeners.append(listener := _Listener(self._listeners.remove))
        return listener

    @contextmanager
    def transaction(self, limit: float) -> Iterator[Transaction]:
        with super().transaction(limit) as opened:
            if statement := _LOCK_LIMITS.get(self.context.database.name):
                opened.connection.exec_driver_sql(statement.format(DEADLINE))
            yield opened

    def claim(
        self, node: Node, requests: Sequence[ClaimRequest], survey: bool = True
    ) -> ClaimResult:
        claimed = super().claim(node, requests, survey)
        self._opens_at |= claimed.ask_again
        # A request that is not limited is not told of a hold.
        if keys := [(HELD_TASKS, name) for request in requests for name in request.names]:
            self._opens_at |= {hold.key: hold.until for hold in self.limit_entries(keys)}
        return claimed

    def fire(self, node: Node | None, firings: Sequence[Firing], blocked_reason: str) -> FireResult:
        self.wake("runs")
        return super().fire(node, firings, blocked_reason)

    def update_catalog(self, update: CatalogUpdate) -> bool:
        if is_updated := super().update_catalog(update):
            self.wake()
        return is_updated

    def prune_history(self, before: int, limit: int) -> int:
        return 0

    def history_groups(self) -> list[HistoryGroup]:
        return []

    def compact(self) -> None:
        """Do nothing, since the tables may be a real cluster's too."""

    def _first_after(self, column: Any, instant: int, *more: ColumnElement[bool]) -> int | None:
        is_ours = column.table.c.namespace == self.namespace
        query = select(func.min(column)).where(is_ours, column > instant, *more)
        first: int | None = self.context.fetch(lambda at: at, query)[0]
        return first

    def _call_unless_failed(self, work: Callable[[Connection], Any], **options: Any) -> Any:
        if not current_process.get():
            return self._call(work, **options)
        if self._failure:
            raise StoreError(*self._failure.args)
        try:
            return self._call(work, **options)
        except StoreError as error:
            if type(error) is StoreError:
                self._failure = error
            raise


class _Listener:
    """Hears what `SqlHarnessStore.wake` is told."""

    def __init__(self, on_close: Callable[["_Listener"], None]) -> None:
        self.heard: set[WakeUp] = set()
        self._on_close: Callable[[_Listener], None] | None = on_close

    def wait(self, seconds: float) -> set[WakeUp]:
        heard, self.heard = self.heard, set()
        return heard

    def close(self) -> None:
        if self._on_close:
            self._on_close(self)
            self._on_close = None
