"""The lock table, in ShedLock's layout: its names, its columns, and each database's SQL for it.

The table may be somebody else's, with other names and types. So it is inspected before it is used,
and refused if it could let two clients hold one lock.
"""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from string import ascii_lowercase, ascii_uppercase
from typing import ClassVar, Literal, NamedTuple

from sqlalchemy import VARCHAR, Connection, DateTime, Table, text
from sqlalchemy.exc import DBAPIError

from onbeat._core.errors import ConfigError, short_repr
from onbeat.stores.lock_protocol import LockOptions

_STANDARD_NAME_LENGTH = 64
# Room in `locked_by` for all of a holder but its host.
_SHORTEST_HOLDER = 32

# Nothing that could end the quoting, or be taken for a parameter.
_QUOTABLE = r"""[^"`'\\:%\x00-\x1f\ud800-\udfff]{1,64}"""
_IDENTIFIER = rf'[^\W\d][\w$]{{0,63}}|"{_QUOTABLE}"|`{_QUOTABLE}`'
_TABLE_NAME = re.compile(rf"(?:({_IDENTIFIER})\.)?({_IDENTIFIER})")
_COLUMN_NAME = re.compile(_IDENTIFIER)
_NAME_ADVICE = "use letters, digits and _, or put the name in double quotes, as in '\"Job Locks\"'"

_SQLITE_TIME_FORMAT = "'%Y-%m-%d %H:%M:%f'"
_SQLITE_COLUMNS = text("""
    SELECT c.name, c.type, EXISTS (
        SELECT 1 FROM pragma_index_list(:table, :schema) AS i
        WHERE i."unique" AND NOT i.partial AND c.name = (
            SELECT CASE count(*) WHEN 1 THEN min(name) END FROM pragma_index_info(i.name, :schema)
        )
    )
    FROM pragma_table_info(:table, :schema) AS c
""")

_LOWER_ASCII = str.maketrans(ascii_uppercase, ascii_lowercase)
# What a varchar's type modifier counts besides its characters.
_POSTGRES_HEADER_BYTES = 4
# A domain counts as its base type. The conditions on the index are those of ON CONFLICT.
_POSTGRES_COLUMNS = text("""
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

_MYSQL_NO_SUCH_TABLE = 1146
_MYSQL_EPOCH = "CAST('1970-01-01' AS DATETIME(6))"
_MYSQL_TYPE = re.compile(r"(\w*)(?:\((\d+)\))?")
_MYSQL_TEXT_TYPES = ("varchar", "char", "varbinary", "tinytext", "text", "mediumtext", "longtext")
# Where a zone keeps its offset, each of these spans is a whole number of days by the wall clock.
_MYSQL_ZONE_SHIFTS = " OR ".join(
    "TIMESTAMPDIFF(SECOND, FROM_UNIXTIME(UNIX_TIMESTAMP()), "
    f"FROM_UNIXTIME(UNIX_TIMESTAMP() + {seconds})) <> {seconds}"
    for seconds in (months * 28 * 86400 for months in range(1, 14))
)
_MYSQL_ZONE = text(
    f"SELECT IF(@@time_zone = 'SYSTEM', @@system_time_zone, @@time_zone), {_MYSQL_ZONE_SHIFTS}"
)


class ColumnNames(NamedTuple):
    """What the table calls each of its four columns."""

    name: str
    lock_until: str
    locked_at: str
    locked_by: str


@dataclass(frozen=True)
class LockTableNames:
    """The names of the table and its columns, as the database has them: folded, and unquoted."""

    schema: str | None
    table: str
    columns: ColumnNames
    quote: str

    @property
    def quoted_table(self) -> str:
        return ".".join(self._quoted(part) for part in (self.schema, self.table) if part)

    @property
    def quoted_columns(self) -> ColumnNames:
        return ColumnNames(*map(self._quoted, self.columns))

    def _quoted(self, identifier: str) -> str:
        return f"{self.quote}{identifier}{self.quote}"


def read_identifier(text: object, option: str, fold: Callable[[str], str]) -> str:
    """Read a name, which is folded unless it is quoted. Raises `ConfigError`."""
    if not isinstance(text, str) or not _COLUMN_NAME.fullmatch(text):
        raise ConfigError(f"{option}={short_repr(text)} is not a name; {_NAME_ADVICE}")
    return text[1:-1] if text[0] in '"`' else fold(text)


def read_names(options: LockOptions, fold: Callable[[str], str], quote: str) -> LockTableNames:
    """Read `table=` and `columns=` as Java's statements would. Raises `ConfigError`."""

    def read(identifier: str) -> str:
        return read_identifier(identifier, "table", fold)

    table = _TABLE_NAME.fullmatch(options.table) if isinstance(options.table, str) else None
    if not table:
        raise ConfigError(
            f"table={short_repr(options.table)} is not a table or schema.table; {_NAME_ADVICE}"
        )
    given = options.columns
    if not isinstance(given, tuple | list) or len(given) != len(ColumnNames._fields):
        raise ConfigError(
            f"columns={short_repr(given)} must be four names, like {ColumnNames._fields}"
        )
    for column in given:
        if not isinstance(column, str) or not _COLUMN_NAME.fullmatch(column):
            raise ConfigError(
                f"columns has {short_repr(column)}, which is not a name; {_NAME_ADVICE}"
            )
    columns = ColumnNames(*map(read, given))
    if len(set(columns)) < len(columns):
        raise ConfigError(f"columns={short_repr(given)} has a name twice; give four different ones")
    return LockTableNames(table[1] and read(table[1]), read(table[2]), columns, quote)


@dataclass(frozen=True)
class LockColumn:
    """A column of the table as it really is."""

    name: str
    declared_type: str
    kind: Literal["text", "time", "other"]
    # Characters of a text, or digits after a time's seconds. None if it has no limit.
    size: int | None
    # Whether it is a key on its own.
    unique: bool
    # Whether it keeps an instant, and not the reading of a wall clock.
    instant: bool = False


@dataclass(frozen=True)
class InspectedTable:
    """The four columns as they were found, and what could go wrong with them."""

    name: LockColumn
    lock_until: LockColumn
    locked_at: LockColumn
    locked_by: LockColumn
    warnings: tuple[str, ...]


class LockDialect(ABC):
    """What differs between databases for locks. Times in SQL are microseconds from 1970."""

    # SQL for the database's clock.
    now: ClassVar[str]
    quote: ClassVar[str] = '"'
    time_type: ClassVar[str] = "TIMESTAMP"
    locked_at_default: ClassVar[str] = ""
    table_options: ClassVar[str] = ""
    # Whether one statement can insert or take over a row, and tell whether it did.
    has_upsert: ClassVar[bool] = True
    writes_in_transaction: ClassVar[bool] = False

    def fold(self, identifier: str) -> str:
        """The name that an unquoted identifier stands for."""
        return identifier

    def same_column(self, one: str, other: str) -> bool:
        return one.lower() == other.lower()

    def comparable(self, column: str) -> str:
        """SQL for a time column, to compare with a `timestamp`. NULL if it is unreadable."""
        return column

    def warnings(self, connection: Connection, times: list[LockColumn]) -> Iterable[str]:
        """What could go wrong with these time columns."""
        return ()

    @abstractmethod
    def columns(self, connection: Connection, names: LockTableNames) -> list[LockColumn]:
        """Read the table's columns. The list is empty if there is no such table."""

    @abstractmethod
    def timestamp(self, microseconds: str, column: LockColumn) -> str:
        """SQL for a value of the column's type."""

    @abstractmethod
    def microseconds(self, column: str) -> str:
        """SQL for a time column's value in microseconds: the reverse of `timestamp`."""

    @abstractmethod
    def exact(self, text: str) -> str:
        """SQL for a text that compares and sorts by code point, whatever its collation."""


def create_table_sql(dialect: LockDialect, names: LockTableNames) -> str:
    name, lock_until, locked_at, locked_by = names.quoted_columns
    return (
        f"CREATE TABLE IF NOT EXISTS {names.quoted_table} ("
        f"{name} VARCHAR({_STANDARD_NAME_LENGTH}) NOT NULL, "
        f"{lock_until} {dialect.time_type} NOT NULL, "
        f"{locked_at} {dialect.time_type} NOT NULL{dialect.locked_at_default}, "
        f"{locked_by} VARCHAR(255) NOT NULL, "
        f"PRIMARY KEY ({name})){dialect.table_options}"
    )


def is_lock_table(table: Table) -> bool:
    """Whether a reflected table has the usual four columns, or `create_table_sql`'s types."""
    # Its owner may have widened a column or added one, and ShedLock's users choose their own types.
    if {each.name.lower() for each in table.columns} >= set(ColumnNames._fields):
        return True
    if len(table.columns) != len(ColumnNames._fields) or table.foreign_keys:
        return False
    name, lock_until, locked_at, locked_by = table.columns
    lengths = [each.type.length for each in (name, locked_by) if isinstance(each.type, VARCHAR)]
    return (
        lengths == [_STANDARD_NAME_LENGTH, 255]
        and all(isinstance(each.type, DateTime) for each in (lock_until, locked_at))
        and table.primary_key.columns.keys() == [name.key]
        and not any(each.nullable for each in table.columns)
    )


def create_if_missing(connection: Connection, dialect: LockDialect, names: LockTableNames) -> None:
    # Looking comes first because even IF NOT EXISTS needs the right to create.
    if not dialect.columns(connection, names):
        connection.execute(text(create_table_sql(dialect, names)))


def find_table(
    connection: Connection, dialect: LockDialect, names: LockTableNames
) -> InspectedTable | None:
    """Inspect the table, or return None if it is missing. Raises `ConfigError` if it is unfit."""
    found = dialect.columns(connection, names)
    if not found:
        return None

    def column(wanted: str, kind: str) -> LockColumn:
        match = next((each for each in found if dialect.same_column(each.name, wanted)), None)
        if not match:
            raise ConfigError(
                f"the table {names.quoted_table} has no column {wanted}; set columns= to four of "
                f"{', '.join(each.name for each in found)}"
            )
        if match.kind != kind:
            raise ConfigError(
                f"the column {wanted} of {names.quoted_table} is {match.declared_type}, and must "
                f"be a {'varchar' if kind == 'text' else 'timestamp'}; change it, or the order of "
                "columns=, which is name, lock_until, locked_at, locked_by"
            )
        return match

    name, lock_until, locked_at, locked_by = map(
        column, names.columns, ("text", "time", "time", "text")
    )
    if not name.unique:
        raise ConfigError(
            f"the column {name.name} of {names.quoted_table} is not unique, so two clients could "
            "hold one lock; make that column alone the primary key"
        )
    if locked_by.size is not None and locked_by.size < _SHORTEST_HOLDER:
        raise ConfigError(
            f"the column {locked_by.name} of {names.quoted_table} is too short to tell holders "
            "apart; make it a varchar(255)"
        )
    warnings = tuple(dialect.warnings(connection, [lock_until, locked_at]))
    return InspectedTable(name, lock_until, locked_at, locked_by, warnings)


class SqliteLockDialect(LockDialect):
    """The lock table on SQLite, where times are text and declared types are not enforced."""

    now = "CAST(round((julianday('now') - 2440587.5) * 86400000) AS integer) * 1000"
    # Threads then take turns, instead of sleeping and trying again.
    writes_in_transaction = True

    def columns(self, connection: Connection, names: LockTableNames) -> list[LockColumn]:
        rows = connection.execute(
            _SQLITE_COLUMNS, {"table": names.table, "schema": names.schema or "main"}
        )
        return [self._column(names, *row) for row in rows]

    def _column(self, names: LockTableNames, name: str, declared: str, unique: int) -> LockColumn:
        times = (names.columns.lock_until, names.columns.locked_at)
        if any(self.same_column(name, each) for each in times):
            return LockColumn(name, declared, "time", None, bool(unique))
        is_lock_name = self.same_column(name, names.columns.name)
        if is_lock_name and not re.search("CHAR|CLOB|TEXT|^$", declared.upper()):
            # Any other type would turn the names 1 and 01 into one number.
            return LockColumn(name, declared, "other", None, bool(unique))
        length = re.search(r"\(\s*(\d+)", declared)
        usual = _STANDARD_NAME_LENGTH if is_lock_name else None
        return LockColumn(name, declared, "text", int(length[1]) if length else usual, bool(unique))

    def comparable(self, column: str) -> str:
        return f"strftime({_SQLITE_TIME_FORMAT}, {column})"

    def timestamp(self, microseconds: str, column: LockColumn) -> str:
        return f"strftime({_SQLITE_TIME_FORMAT}, ({microseconds}) / 1e6, 'unixepoch')"

    def microseconds(self, column: str) -> str:
        return f"round((julianday({column}) - 2440587.5) * 86400000) * 1000"

    def exact(self, text: str) -> str:
        return f"{text} COLLATE BINARY"


class PostgresLockDialect(LockDialect):
    """The lock table on PostgreSQL. Nothing here depends on the connection's time zone."""

    now = "round(date_part('epoch', statement_timestamp()) * 1000000)::bigint"

    def fold(self, identifier: str) -> str:
        return identifier.translate(_LOWER_ASCII)

    def same_column(self, one: str, other: str) -> bool:
        return one == other

    def columns(self, connection: Connection, names: LockTableNames) -> list[LockColumn]:
        return [
            _postgres_column(*row)
            for row in connection.execute(_POSTGRES_COLUMNS, {"table": names.quoted_table})
        ]

    def warnings(self, connection: Connection, times: list[LockColumn]) -> Iterable[str]:
        if any(column.instant for column in times):
            yield (
                "the lock table has timestamptz columns, where onbeat keeps true instants; "
                "ShedLock with usingDbTime does so only if its JVM runs in UTC, so run it in UTC "
                "or change the columns to timestamp"
            )

    def timestamp(self, microseconds: str, column: LockColumn) -> str:
        kind = "timestamptz" if column.instant else "timestamp"
        return f"({kind} 'epoch' + ({microseconds}) * interval '1 microsecond')"

    def microseconds(self, column: str) -> str:
        return f"date_part('epoch', {column}) * 1000000"

    def exact(self, text: str) -> str:
        return f'CAST({text} AS text) COLLATE "C"'


def _postgres_column(
    name: str, declared: str, base: str, is_text: bool, modifier: int, unique: bool
) -> LockColumn:
    if base in ("timestamp", "timestamptz"):
        digits = modifier if modifier >= 0 else None
        return LockColumn(name, declared, "time", digits, unique, instant=base == "timestamptz")
    length = modifier - _POSTGRES_HEADER_BYTES if modifier >= 0 else None
    return LockColumn(name, declared, "text" if is_text else "other", length, unique)


class MysqlLockDialect(LockDialect):
    """The lock table on MySQL and MariaDB.

    Like Java, onbeat hands the server a wall-clock reading. A `timestamp` column takes it to be in
    the connection's zone, so all clients need the same one.
    """

    now = f"TIMESTAMPDIFF(MICROSECOND, {_MYSQL_EPOCH}, UTC_TIMESTAMP(6))"
    quote = "`"
    # ShedLock works with it as with its own TIMESTAMP, and no connection's zone has a say in it.
    time_type = "DATETIME(3)"
    locked_at_default = " DEFAULT CURRENT_TIMESTAMP(3)"
    # The usual collations make one lock of names that differ in case, accents or emoji.
    table_options = " ENGINE = InnoDB DEFAULT CHARACTER SET utf8mb4 COLLATE utf8mb4_bin"
    # With matched rows counted, ON DUPLICATE KEY UPDATE answers 1 for both a new and a held lock.
    has_upsert = False

    def columns(self, connection: Connection, names: LockTableNames) -> list[LockColumn]:
        try:
            columns = connection.execute(text(f"SHOW COLUMNS FROM {names.quoted_table}")).all()
        except DBAPIError as error:
            if error.orig and error.orig.args[:1] == (_MYSQL_NO_SUCH_TABLE,):
                return []
            raise
        parts = connection.execute(text(f"SHOW INDEX FROM {names.quoted_table}")).all()
        widths = Counter(part.Key_name for part in parts)
        # The characters that each key covers; None for all.
        keys = {
            part.Column_name: part.Sub_part
            for part in parts
            if not int(part.Non_unique) and widths[part.Key_name] == 1
        }
        return [_mysql_column(column.Field, column.Type, keys) for column in columns]

    def warnings(self, connection: Connection, times: list[LockColumn]) -> Iterable[str]:
        if any(column.declared_type.startswith("timestamp") for column in times):
            zone, shifts = connection.execute(_MYSQL_ZONE).one()
            if shifts:
                yield (
                    f"the connection's time zone, {zone}, has daylight saving, so the lock table's "
                    "timestamp columns will refuse an hour of deadlines each spring; put every "
                    "client's connections in UTC (ours with connection_timezone='UTC'), or change "
                    "the columns to datetime(3)"
                )

    def timestamp(self, microseconds: str, column: LockColumn) -> str:
        return f"({_MYSQL_EPOCH} + INTERVAL ({microseconds}) MICROSECOND)"

    def microseconds(self, column: str) -> str:
        return f"TIMESTAMPDIFF(MICROSECOND, {_MYSQL_EPOCH}, {column})"

    def exact(self, text: str) -> str:
        return f"CAST(CONVERT({text} USING utf8mb4) AS BINARY)"


def _mysql_column(name: str, declared: str | bytes, keys: dict[str, int | None]) -> LockColumn:
    # Some releases of MySQL 8 send the type as bytes.
    declared = (declared.decode() if isinstance(declared, bytes) else declared).lower()
    base, size = _MYSQL_TYPE.findall(declared)[0]
    if base in ("timestamp", "datetime"):
        return LockColumn(name, declared, "time", int(size or 0), name in keys)
    length = keys.get(name) or (int(size) if size else None)
    is_text = base in _MYSQL_TEXT_TYPES
    return LockColumn(name, declared, "text" if is_text else "other", length, name in keys)
