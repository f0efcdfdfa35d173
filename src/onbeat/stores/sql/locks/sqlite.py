"""The lock table on SQLite, where times are text and declared types are only a wish."""

import re

from sqlalchemy import Connection, text

from onbeat.stores.sql.locks.dialect import STANDARD_NAME_LENGTH, Column, Dialect
from onbeat.stores.sql.locks.names import Names

_FORMAT = "'%Y-%m-%d %H:%M:%f'"
_COLUMNS = text("""
    SELECT c.name, c.type, EXISTS (
        SELECT 1 FROM pragma_index_list(:table, :schema) AS i
        WHERE i."unique" AND NOT i.partial AND c.name = (
            SELECT CASE count(*) WHEN 1 THEN min(name) END FROM pragma_index_info(i.name, :schema)
        )
    )
    FROM pragma_table_info(:table, :schema) AS c
""")


class SqliteDialect(Dialect):
    now = "CAST(round((julianday('now') - 2440587.5) * 86400000) AS integer) * 1000"
    # Threads then take turns, instead of sleeping and trying again.
    writes_in_transaction = True

    def columns(self, connection: Connection, names: Names) -> list[Column]:
        rows = connection.execute(
            _COLUMNS, {"table": names.table, "schema": names.schema or "main"}
        )
        return [self._column(names, *row) for row in rows]

    def _column(self, names: Names, name: str, declared: str, unique: int) -> Column:
        times = (names.columns.lock_until, names.columns.locked_at)
        if any(self.same_column(name, each) for each in times):
            return Column(name, declared, "time", None, bool(unique))
        if self.same_column(name, names.columns.name) and not re.search(
            "CHAR|CLOB|TEXT|^$", declared.upper()
        ):
            # Any other type would turn the names 1 and 01 into one number.
            return Column(name, declared, "other", None, bool(unique))
        length = re.search(r"\(\s*(\d+)", declared)
        usual = STANDARD_NAME_LENGTH if self.same_column(name, names.columns.name) else None
        return Column(name, declared, "text", int(length[1]) if length else usual, bool(unique))

    def comparable(self, column: str) -> str:
        return f"strftime({_FORMAT}, {column})"

    def timestamp(self, microseconds: str, column: Column) -> str:
        return f"strftime({_FORMAT}, ({microseconds}) / 1e6, 'unixepoch')"

    def microseconds(self, column: str) -> str:
        return f"round((julianday({column}) - 2440587.5) * 86400000) * 1000"

    def exact(self, text: str) -> str:
        return f"{text} COLLATE BINARY"
