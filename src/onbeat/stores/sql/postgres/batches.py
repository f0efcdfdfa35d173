"""Batches on PostgreSQL: one statement each, which looks every row up by its whole key."""

from collections.abc import Iterable, Mapping
from typing import Any

from sqlalchemy import Connection, CursorResult, TableClause

from onbeat.stores.sql.batches import (
    ROWS_AT_ONCE,
    Address,
    Batches,
    Rows,
    as_json,
    chunks,
    lock_order,
)


class PostgresBatches(Batches):
    def insert(self, connection: Connection, table: TableClause, rows: Rows) -> None:
        self._insert(connection, table, rows, "")

    def upsert(
        self, connection: Connection, table: TableClause, rows: Rows, changes: Mapping[str, str]
    ) -> None:
        self._insert(connection, table, rows, self._on_conflict(table, changes))

    def lock(
        self,
        connection: Connection,
        table: TableClause,
        addresses: Iterable[Address],
        *columns: str,
    ) -> dict[Address, tuple[Any, ...]]:
        if not (ordered := sorted(set(addresses), key=lock_order)):
            return {}
        found = self._execute(
            connection, _locking(table, table.c[1].name, "key", *columns), ordered
        )
        return {(row[0], row[1]): tuple(row[2:]) for row in found}

    def delete(
        self, connection: Connection, table: TableClause, addresses: Iterable[Address]
    ) -> None:
        if held := list(addresses):
            deletion = (
                f"DELETE FROM {table.name} WHERE ctid = ANY (ARRAY({_locking(table, 'ctid')}))"
            )
            self._execute(connection, deletion, held)

    def _insert(self, connection: Connection, table: TableClause, rows: Rows, ending: str) -> None:
        statement = (
            f"{self._into(table)} SELECT {', '.join(map(self._quote, table.c.keys()))} "
            f"FROM json_populate_recordset(NULL::{table.name}, %(batch)s::json) {ending}"
        )
        for chunk in chunks(rows, ROWS_AT_ONCE):
            self._execute(connection, statement, chunk)

    def _execute(
        self, connection: Connection, statement: str, batch: object
    ) -> "CursorResult[*tuple[Any, ...]]":
        arguments = {"namespace": self._namespace, "batch": as_json(batch)}
        return connection.exec_driver_sql(statement, arguments)


def _locking(table: TableClause, *columns: str) -> str:
    """The lock also keeps the planner from turning the look-ups into a join."""
    return (
        "SELECT found.* FROM jsonb_array_elements(%(batch)s::jsonb) AS address, LATERAL ("
        f"SELECT {', '.join(columns)} FROM {table.name} WHERE namespace = %(namespace)s "
        f"AND {table.c[1].name} = address ->> 0 AND key = address ->> 1 FOR UPDATE) AS found"
    )
