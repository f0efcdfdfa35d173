"""`current_run().transaction()` in Django, which covers the ORM's writes or refuses them."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, NamedTuple

from django.db import Error, OperationalError, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from sqlalchemy import create_engine

from onbeat._core.errors import ConfigError, StoreError
from onbeat._core.operations import Effects
from onbeat._core.records import Run
from onbeat.integrations.django.blocks import OpenBlocks
from onbeat.stores.memory.store import MemoryStore
from onbeat.stores.protocols import Store, Transaction
from onbeat.stores.sql.borrowing import NonCommittingConnection, as_sqlalchemy, transaction_on
from onbeat.stores.sql.rollbacks import note_failed_statement
from onbeat.stores.sql.sqlite.write_lock import direct_statement
from onbeat.stores.sql.transactions import refuse_commit

_WRITES = re.compile(
    r"(\s|\(|/\*.*?\*/|--[^\n]*\n)*+"
    r"(INSERT|UPDATE|DELETE|REPLACE|MERGE|TRUNCATE|CREATE|ALTER|DROP|CALL"
    r"|WITH\b.*[()]\s*(INSERT|UPDATE|DELETE|MERGE))\b",
    re.IGNORECASE | re.DOTALL,
)
_DIALECTS = {"sqlite": "sqlite", "postgresql": "postgresql+psycopg", "mysql": "mysql+pymysql"}


class _OpenTransaction(NamedTuple):
    connection: Any
    complete: Callable[[Run, Effects | None], bool]
    may_have_committed: Callable[[], bool]


@contextmanager
def run_transaction(store: Store, limit: float, alias: str | None) -> Iterator[Transaction]:
    """Open the transaction in which a handler's writes and its run's completion commit together.

    `limit` is in seconds, as for `Store.transaction`. `alias` is the store's database, if that is
    one of Django's.
    """
    if alias is None:
        with store.transaction(limit) as own, _checking_statements(None):
            yield own
        return
    connection = connections[alias]
    _require_idle(connection)
    if isinstance(store, MemoryStore):
        opening = _on_memory_store(store, connection)
    else:
        opening = _on_djangos_connection(store, connection, limit)
    with opening as opened, _checking_statements(alias) as checks:

        def complete(run: Run, effects: Effects | None = None) -> bool:
            if connection.needs_rollback:
                raise ConfigError(
                    "the ORM marked the run's transaction for rollback, so nothing was written; "
                    "put a query whose error you catch in an atomic() of its own"
                )
            # The `on_commit` hooks may write anywhere.
            checks.close()
            return opened.complete(run, effects)

        yield _OpenTransaction(opened.connection, complete, opened.may_have_committed)  # type: ignore[misc]


@contextmanager
def _on_djangos_connection(
    store: Store, connection: BaseDatabaseWrapper, limit: float
) -> Iterator[Transaction]:
    """Open the store's transaction on the ORM's own connection, so that it covers both."""
    was_closed = connection.connection is None
    try:
        connection.ensure_connection()
    except OperationalError as error:
        # So that the handler waits for a connection, as it does for one of onbeat's own.
        raise StoreError(f"DATABASES[{connection.alias!r}] did not connect: {error}") from None
    # With autocommit off, `atomic()` leaves the beginning and the commit to us.
    autocommit = connection.get_autocommit()
    connection.set_autocommit(False)
    try:
        with (
            transaction.atomic(connection.alias, savepoint=False),
            transaction_on(store, connection.connection, limit) as opened,
        ):

            def if_open(execute: Callable[..., Any], *statement: object) -> Any:
                # After the handler's own rollback, SQLite would commit an inner `atomic()`.
                opened.require_open()
                try:
                    with direct_statement(opened.connection):
                        return execute(*statement)
                except Error as error:
                    note_failed_statement(opened.connection, error)
                    raise
                except StoreError as error:
                    # With any other kind, leaving an `atomic()` would replace a cancellation.
                    raise OperationalError(str(error)) from error

            with connection.execute_wrapper(if_open):
                yield opened
    except BaseException as error:
        try:
            connection.rollback()
            connection.set_autocommit(autocommit)
        except Error:
            connection.close()
        if isinstance(error, StoreError):
            # It may still have the limits that were set for the completion.
            connection.close()
        raise
    else:
        # There is nothing left to commit, but these two run the `on_commit` hooks.
        connection.commit()
        connection.set_autocommit(autocommit)
    finally:
        # This may be a thread of `asyncio.to_thread`, whose connections nobody else looks after.
        if was_closed:
            with suppress(Error):
                connection.close_if_unusable_or_obsolete()


@contextmanager
def _on_memory_store(store: Store, connection: BaseDatabaseWrapper) -> Iterator[Transaction]:
    """For tests: commit the ORM's writes, and then complete the run. No node crashes in between."""
    with ExitStack() as block:
        block.enter_context(transaction.atomic(connection.alias))
        engine = create_engine(f"{_DIALECTS[connection.vendor]}://")

        def complete(run: Run, effects: Effects | None = None) -> bool:
            current = store.run(run.id)
            if not current or (current.state, current.token) != ("running", run.token):
                return False
            block.close()
            # A harness then makes the changes that were given this as their `connection=`.
            own.commit()
            return not store.complete([run], {run.id: effects} if effects else None)

        with closing(as_sqlalchemy(engine, NonCommittingConnection(connection.connection))) as own:
            yield _OpenTransaction(own, complete, lambda: False)  # type: ignore[misc]


def _require_idle(connection: BaseDatabaseWrapper) -> None:
    """Refuse a connection that is already inside an `atomic()` block."""
    if connection in OpenBlocks().connections:
        raise ConfigError(
            f"transaction() is inside an atomic() block on {connection.alias!r}, so it could not "
            "commit; remove that block, since transaction() is one itself"
        )


@contextmanager
def _checking_statements(covered: str | None) -> Iterator[ExitStack]:
    """Refuse a COMMIT on the database `covered`, and a write to any other, until this is closed."""

    def check(
        execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: dict[str, Any]
    ) -> Any:
        connection = context["connection"]
        if connection.alias == covered:
            refuse_commit(str(sql), connection.vendor)
        elif _WRITES.match(str(sql)):
            raise ConfigError(
                f"this write to DATABASES[{connection.alias!r}] would not commit with the run, "
                "because the store is elsewhere; make that database ONBEAT's DATABASE, or move "
                "the write out of transaction() and make it safe to repeat"
            )
        return execute(sql, params, many, context)

    with ExitStack() as checks:
        for each in connections.all():
            checks.enter_context(each.execute_wrapper(check))
        yield checks
