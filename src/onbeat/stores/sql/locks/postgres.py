"""The lock table on PostgreSQL. Nothing here depends on the connection's time zone."""

from collections.abc import Iterable
from string import ascii_lowercase, ascii_uppercase

from sqlalchemy import Connection, text

from onbeat.stores.sql.locks.dialect import Column, Dialect
from onbeat.stores.sql.locks.names import Names

_LOWER_ASCII = str.maketrans(ascii_uppercase, ascii_lowercase)
# What a varchar's type modifier counts besides its characters.
_HEADER_BYTES = 4
# A domain is looked through. The conditions on the index are those of ON CONFLICT.
_COLUMNS = text("""
    SELECT a.attname, format_type(a.atttypid, a.atttypmod), base.typname, base.typcategory = 'S',
        greatest(a.atttypmod, t.typtypmod),
        EXISTS (
            SELECT FROM pg_index AS i
            WHERE i.indrelid = a.attrelid AND i.indnkeyatts = 1 AND i.indkey[0] = a.attnum
                AND i.indisunique AND i.indisvalid AND i.indimmediate AND i.indpred IS NULL
        )
    FROM pg_attribute AS a
    JOIN pg_type AS t ON t.oid = a.atttypid
    JOIN pg_type AS base ON base.oid = coalesce(nullif(t.typbasetype, 0), t.oid)
    WHERE a.attrelid = to_regclass(:table) AND a.attnum > 0 AND NOT a.attisdropped
    ORDER BY a.attnum
""")


class PostgresDialect(Dialect):
    now = "round(date_part('epoch', statement_timestamp()) * 1000000)::bigint"

    def fold(self, identifier: str) -> str:
        return identifier.translate(_LOWER_ASCII)

    def same_column(self, one: str, other: str) -> bool:
        return one == other

    def columns(self, connection: Connection, names: Names) -> list[Column]:
        return [
            _column(*row) for row in connection.execute(_COLUMNS, {"table": names.quoted_table})
        ]

    def warnings(self, connection: Connection, times: list[Column]) -> Iterable[str]:
        if any(column.instant for column in times):
            yield (
                "the lock table has timestamptz columns, where onbeat keeps true instants; "
                "ShedLock with usingDbTime does so only if its JVM runs in UTC, so run it in UTC "
                "or change the columns to timestamp"
            )

    def timestamp(self, microseconds: str, column: Column) -> str:
        kind = "timestamptz" if column.instant else "timestamp"
        return f"({kind} 'epoch' + ({microseconds}) * interval '1 microsecond')"

    def microseconds(self, column: str) -> str:
        return f"date_part('epoch', {column}) * 1000000"

    def exact(self, text: str) -> str:
        return f'CAST({text} AS text) COLLATE "C"'


def _column(
    name: str, declared: str, base: str, is_text: bool, modifier: int, unique: bool
) -> Column:
    if base in ("timestamp", "timestamptz"):
        digits = modifier if modifier >= 0 else None
        return Column(name, declared, "time", digits, unique, instant=base == "timestamptz")
    length = modifier - _HEADER_BYTES if modifier >= 0 else None
    return Column(name, declared, "text" if is_text else "other", length, unique)
