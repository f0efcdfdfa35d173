"""The lock provider on any SQL database, and its statements.

A lock is a row of the table in `lock_table`, held while its `lock_until` is in the future. That is
ShedLock's protocol, so Java applications can share the locks.
"""

import logging
import os
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any, TypeVar

from sqlalchemy import Connection, TextClause, text

from onbeat._core.definitions import fingerprint
from onbeat._core.errors import ConfigError, StoreError, short_repr
from onbeat.stores.lock_protocol import Grant, LockOptions, LockRecord
from onbeat.stores.sql.database import Database
from onbeat.stores.sql.lock_table import (
    InspectedTable,
    LockColumn,
    LockDialect,
    LockTableNames,
    create_if_missing,
    create_table_sql,
    find_table,
    read_names,
)
from onbeat.stores.sql.sessions import OwnSession
from onbeat.stores.sql.zones import has_daylight_saving, offset_at, read_zone

T = TypeVar("T")

log = logging.getLogger("onbeat")

# Marks the rows that onbeat wrote. Java writes a host name, and none of those has a colon.
_HOLDER_PREFIX = "onbeat:"
_MICROSECOND = timedelta(microseconds=1)
_HOUR_MICROSECONDS = 3_600_000_000
# How far behind UTC a wall clock can be. In a column of instants, ShedLock's database time is
# behind by as much as its JVM's zone is ahead.
_HOURS_BEHIND = 12
_HOURS_BEHIND_AS_INSTANT = 14
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# More than clocks usually drift, and less than any two zones differ.
_TOLERANCE = timedelta(minutes=5)
_ZONES_ADVICE = (
    "so its clients disagree about the time zone or the time, and can hold it together; give all "
    "of them the same clock, storage_timezone and, on MySQL, connection_timezone"
)


class LockStatements:
    """The statements for one lock table.

    Their times are parameters in microseconds: `duration`; `offset` and `later_offset`, the storage
    zone's distance from UTC now and at the deadline; and `now`, which only the client's clock uses.
    """

    def __init__(
        self,
        dialect: LockDialect,
        names: LockTableNames,
        table: InspectedTable,
        options: LockOptions,
    ) -> None:
        self.table = table
        self._dialect = dialect
        self._names = names
        self._now = ":now" if options.clock == "client" else dialect.now
        locks = names.quoted_table
        name, lock_until, locked_at, locked_by = names.quoted_columns

        # Values and conditions.
        now = dialect.timestamp(self._wall_clock(table.lock_until), table.lock_until)
        just_now = self._rounded_down(table.lock_until)
        # Qualified, because an upsert has a second row with the same columns.
        stored = dialect.comparable(f"{locks}.{lock_until}")
        is_free = f"{stored} <= {now}"
        is_held = f"({stored} > {now} OR {stored} IS NULL)"
        is_ours = f"{name} = :name AND {locked_by} = :holder AND {stored} > {now}"
        by_onbeat = self._starts_with(f"coalesce({locks}.{locked_by}, '')", f"'{_HOLDER_PREFIX}'")

        # Where no option says in which zone other clients write, their lock is free only once it
        # has expired in every zone. This query finds the holder of one that is not so certain.
        self.holder_in_doubt: TextClause | None = None
        forced_to = just_now
        if options.clock is None and options.storage_timezone is None:
            hours = _HOURS_BEHIND_AS_INSTANT if table.lock_until.instant else _HOURS_BEHIND
            everywhere_past = self._rounded_down(table.lock_until, hours * _HOUR_MICROSECONDS)
            is_certain = f"({by_onbeat} OR {stored} <= {everywhere_past})"
            self.holder_in_doubt = text(
                f"SELECT {locked_by} FROM {locks} "
                f"WHERE {name} = :name AND {is_free} AND NOT {is_certain}"
            )
            is_free = f"{is_free} AND {is_certain}"
            forced_to = f"CASE WHEN {by_onbeat} THEN {just_now} ELSE {everywhere_past} END"

        # The lock is taken as soon as one of these affects a row.
        self.acquire = [text(statement) for statement in self._ways_to_acquire(is_free)]

        # Assigning `locked_at` keeps MySQL's ON UPDATE CURRENT_TIMESTAMP from doing so.
        move = f"UPDATE {locks} SET {locked_at} = {locked_at}, {lock_until} ="
        self.hold_for = text(f"{move} {self._deadline(table.lock_until)} WHERE {is_ours}")
        self.free = text(f"{move} {just_now} WHERE {is_ours}")
        force_open = f"{move} {forced_to} WHERE {name} = :name AND {is_held}"
        self.force_open = text(force_open)
        # Java writes the same holder each time, so the time tells its acquisitions apart.
        self.force_lease_open = text(
            f"{force_open} AND coalesce({locked_by}, '') = :holder "
            f"AND coalesce({dialect.microseconds(locked_at)}, 0) = :taken"
        )

        select = (
            f"SELECT {name}, {is_held}, {locked_by}, {dialect.microseconds(locked_at)}, "
            f"{dialect.microseconds(lock_until)}, {self._now} FROM {locks}"
        )
        has_prefix = self._starts_with(name, ":prefix")
        in_order = f"ORDER BY {dialect.exact(name)} LIMIT :limit"
        self.record = text(f"{select} WHERE {name} = :name")
        self.records = text(f"{select} WHERE {has_prefix} {in_order}")
        self.held_records = text(f"{select} WHERE {has_prefix} AND {is_held} {in_order}")

        long_ago = f"{self._wall_clock(table.lock_until)} - :duration"
        self.prune = text(
            f"DELETE FROM {locks} WHERE {has_prefix} AND {by_onbeat} "
            f"AND {stored} <= {dialect.timestamp(long_ago, table.lock_until)}"
        )

    def _ways_to_acquire(self, is_free: str) -> list[str]:
        """The SQL that adds the lock's row, or takes over one that `is_free`."""
        locks = self._names.quoted_table
        name, lock_until, locked_at, locked_by = self._names.quoted_columns
        taken_at = self._rounded_down(self.table.locked_at)
        deadline = self._deadline(self.table.lock_until)
        insert = f"INSERT INTO {locks} ({name}, {lock_until}, {locked_at}, {locked_by})"
        values = f":name, {deadline}, {taken_at}, :holder"
        take = f"SET {lock_until} = {deadline}, {locked_at} = {taken_at}, {locked_by} = :holder"
        if self._dialect.has_upsert:
            return [
                f"{insert} VALUES ({values}) ON CONFLICT ({name}) DO UPDATE {take} WHERE {is_free}"
            ]
        # The loser of a race to insert gets a duplicate key, and starts again.
        return [
            f"UPDATE {locks} {take} WHERE {name} = :name AND {is_free}",
            f"{insert} SELECT {values} FROM DUAL "
            f"WHERE NOT EXISTS (SELECT 1 FROM {locks} WHERE {name} = :name)",
        ]

    def _wall_clock(self, column: LockColumn, offset: str = ":offset") -> str:
        """SQL for the present time in microseconds, as the column counts it."""
        return f"({self._now})" if column.instant else f"({self._now} + {offset})"

    def _rounded_down(self, column: LockColumn, ago: int = 0) -> str:
        """SQL for the time `ago` microseconds ago, rounded down to what the column can hold.

        Left to itself, a server may round up, and a released lock would stay held.
        """
        now = f"({self._wall_clock(column)} - {ago})" if ago else self._wall_clock(column)
        return self._dialect.timestamp(f"{now} - {now} % {_resolution(column)}", column)

    def _deadline(self, column: LockColumn) -> str:
        """SQL for the end of `:duration`, rounded up so that a coarse column shortens no lease."""
        step = _resolution(column)
        end = f"({self._wall_clock(column, ':later_offset')} + :duration + {step})"
        return self._dialect.timestamp(f"{end} - {end} % {step}", column)

    def _starts_with(self, column: str, prefix: str) -> str:
        """SQL that tests for a prefix. LIKE has wildcards, and follows the collation."""
        exact = self._dialect.exact
        return f"substr({exact(column)}, 1, length({exact(prefix)})) = {exact(prefix)}"


def _resolution(column: LockColumn) -> int:
    """A time column's step in microseconds, but at least the millisecond of Java's clock."""
    digits = 3 if column.size is None else min(column.size, 3)
    return int(10 ** (6 - digits))


class SqlLocks:
    """A `LockProvider` on an SQL database.

    No call is part of the caller's transaction, or remembers which rows exist.
    """

    def __init__(self, database: Database, dialect: LockDialect, options: LockOptions) -> None:
        if options.clock not in (None, "database", "client"):
            raise ConfigError(
                f"clock={short_repr(options.clock)} is unknown; use database or client"
            )
        self._database = database
        self._dialect = dialect
        self._options = options
        self._zone = read_zone(
            "storage_timezone",
            "UTC" if options.storage_timezone is None else options.storage_timezone,
        )
        self._names = read_names(options, dialect.fold, dialect.quote)
        self._grants_advice = (
            f"grant this account SELECT, INSERT and UPDATE on {self._names.quoted_table}, "
            "and DELETE if it is to prune"
        )
        self._creation_advice = (
            f"{self._grants_advice}; if the table is missing, have an account that may create it "
            f"run `onbeat migrate`, or: {self._create_table_sql()}"
        )
        self._statements: LockStatements | None = None
        self._warned: dict[str, object] = {}

    def migrate(self) -> None:
        self._database.call(
            lambda connection: create_if_missing(connection, self._dialect, self._names),
            if_denied=self._creation_advice,
        )

    def migration_script(self) -> str:
        return f"{self._create_table_sql()};\n"

    def check_name(self, name: str) -> None:
        # Until the table has been seen no name is too long: its column may be wider than usual.
        room = self._statements.table.name.size if self._statements else None
        if room is not None and len(name) > room:
            raise ConfigError(
                f"the lock name {short_repr(name)} has {len(name)} characters, and the table "
                f"{self._names.quoted_table} keeps {room}; shorten it"
            )

    def acquire(self, name: str, at_most: int) -> Grant | None:
        statements = self._require_statements()
        self.check_name(name)
        holder = _new_holder(statements.table.locked_by.size)
        if self._write(statements.acquire, at_most, name=name, holder=holder):
            return Grant(name, holder)
        if statements.holder_in_doubt is not None:
            self._refuse_if_in_doubt(statements.holder_in_doubt, name)
        return None

    def extend(self, grant: Grant, at_most: int) -> bool:
        statement = self._require_statements().hold_for
        return bool(self._write([statement], at_most, name=grant.name, holder=grant.proof))

    def release(self, grant: Grant, keep_for: int) -> bool:
        statements = self._require_statements()
        statement = statements.hold_for if keep_for > 0 else statements.free
        return bool(self._write([statement], keep_for, name=grant.name, holder=grant.proof))

    def record(self, name: str) -> LockRecord | None:
        return next(iter(self._read(lambda statements: statements.record, name=name)), None)

    def records(self, prefix: str, *, held_only: bool, limit: int) -> list[LockRecord]:
        return self._read(
            lambda statements: statements.held_records if held_only else statements.records,
            prefix=prefix,
            limit=limit,
        )

    def force_open(self, name: str, lease: str | None = None) -> bool:
        if not (statements := self._find_statements()):
            return False
        if lease is None:
            return bool(self._write([statements.force_open], 0, name=name))
        for _, _, holder, taken, *_ in self._rows(statements.record, name=name):
            if _lease_of(holder, taken) == lease:
                as_read = {"name": name, "holder": holder or "", "taken": taken or 0}
                return bool(self._write([statements.force_lease_open], 0, bulk=False, **as_read))
        return False

    def prune(self, prefix: str, expired_for: int) -> int:
        if not (statements := self._find_statements()):
            return 0
        return self._write([statements.prune], expired_for, bulk=True, prefix=prefix)

    def close(self) -> None:
        self._database.close()

    def _create_table_sql(self) -> str:
        schema = self._names.schema or self._database.schema_for_new_tables()
        return create_table_sql(self._dialect, replace(self._names, schema=schema))

    def _refuse_if_in_doubt(self, query: TextClause, name: str) -> None:
        """Raise `ConfigError` if only the unknown zone of another client kept the lock from us."""
        values = {"name": name, **self._times(0)}
        for (holder,) in self._call(lambda own: OwnSession(own).execute_cached(query, values).rows):
            raise ConfigError(
                f"a lock in {self._names.quoted_table} was last taken by "
                f"{short_repr(_as_text(holder))}, "
                "which is not onbeat and may still hold it, since nothing says in which time zone "
                "it writes; give Locks clock='database' if ShedLock has usingDbTime(), or else "
                "clock='client' with storage_timezone= the JVM's zone "
                "(for a command, --clock and --storage-timezone)"
            )

    def _require_statements(self) -> LockStatements:
        """The statements for the table, which is created if it is missing."""
        if not (statements := self._find_statements()):
            self.migrate()
            statements = self._find_statements()
        if not statements:
            raise self._database.url.failure(f"{self._names.quoted_table} was dropped just now")
        return statements

    def _find_statements(self) -> LockStatements | None:
        """The statements for the table, or None if it is missing. It is inspected at first use."""
        if statements := self._statements:
            return statements
        table = self._database.call(
            lambda connection: find_table(connection, self._dialect, self._names),
            inspects=True,
            if_denied=self._creation_advice,
        )
        if not table:
            return None
        for warning in table.warnings:
            self._warn_once(warning)
        if has_daylight_saving(self._zone) and not table.lock_until.instant:
            self._warn_once(
                f"storage_timezone={self._zone} has daylight saving, so a lock can have two "
                "holders on the nights that its clocks change; move every client to UTC"
            )
        statements = self._statements = LockStatements(
            self._dialect, self._names, table, self._options
        )
        return statements

    def _write(
        self, statements: list[TextClause], duration: int, *, bulk: bool = False, **values: object
    ) -> int:
        """Run statements until one affects any rows, and return how many."""

        def work(connection: Connection) -> int:
            session = OwnSession(connection)
            for statement in statements:
                parameters = values | self._times(duration)
                if rows := session.execute_cached(statement, parameters).changed:
                    return rows
            return 0

        return self._call(work, atomic=self._dialect.writes_in_transaction, bulk=bulk)

    def _read(
        self, choose: Callable[[LockStatements], TextClause], **values: object
    ) -> list[LockRecord]:
        if not (statements := self._find_statements()):
            return []
        rows = self._rows(choose(statements), **values)
        return [_read_record(row, statements.table, self._zone) for row in rows]

    def _rows(self, query: TextClause, **values: object) -> Sequence[Sequence[Any]]:
        return self._call(
            lambda connection: connection.execute(query, values | self._times(0)).all()
        )

    def _call(
        self, work: Callable[[Connection], T], *, atomic: bool = False, bulk: bool = False
    ) -> T:
        try:
            return self._database.call(
                work, atomic=atomic, bulk=bulk, if_denied=self._grants_advice
            )
        except StoreError:
            # The table may have been dropped or altered.
            self._statements = None
            raise

    def _times(self, duration: int) -> dict[str, int]:
        """The statements' time parameters, for a `duration` in milliseconds.

        The offsets come from here because MySQL often has no tables of time zones.
        """
        microseconds = time.time_ns() // 1000
        now = datetime.fromtimestamp(microseconds / 1e6, UTC)
        offset = offset_at(self._zone, now)
        # The greater, or a deadline just after the clocks go back would already have passed.
        later_offset = max(offset, offset_at(self._zone, now + timedelta(milliseconds=duration)))
        return {
            "now": microseconds,
            "duration": duration * 1000,
            "offset": offset // _MICROSECOND,
            "later_offset": later_offset // _MICROSECOND,
        }

    def _warn_once(self, warning: str) -> None:
        # `setdefault` is atomic, so one of several threads wins without a lock to mind in a fork.
        marker = object()
        if self._warned.setdefault(warning, marker) is marker:
            log.warning("%s: %s", self._database.url, warning)


def _new_holder(room: int | None) -> str:
    """Make the `locked_by` of one acquisition, `onbeat:host:pid:random`, to fit in `room`."""
    suffix = f":{os.getpid()}:{secrets.token_hex(8)}"
    host = socket.gethostname().encode("ascii", "replace").decode()
    room_for_host = max((room or 255) - len(_HOLDER_PREFIX) - len(suffix), 0)
    return _HOLDER_PREFIX + host[:room_for_host] + suffix


def _read_record(row: Sequence[Any], table: InspectedTable, zone: tzinfo) -> LockRecord:
    """Make a record of a row of `LockStatements.record`, with any problem that it shows."""
    name, held, holder, raw_locked_at, raw_lock_until, now = row
    locked_at = _instant(raw_locked_at, UTC if table.locked_at.instant else zone)
    lock_until = _instant(raw_lock_until, UTC if table.lock_until.instant else zone)
    problem = None
    if held and not lock_until:
        problem = "it has no readable deadline, so it is held for ever; force it open"
    elif locked_at and (lead := locked_at - _EPOCH - timedelta(microseconds=now)) > _TOLERANCE:
        minutes = round(lead / timedelta(minutes=1))
        problem = (
            f"it was taken {minutes // 60} h {minutes % 60} min in the future, {_ZONES_ADVICE}"
        )
    return LockRecord(
        name=_as_text(name),
        held=bool(held),
        holder=None if holder is None else _as_text(holder),
        locked_at=locked_at,
        lock_until=lock_until,
        problem=problem,
        lease=_lease_of(holder, raw_locked_at) if held else None,
    )


def _lease_of(holder: object, raw_locked_at: float | None) -> str:
    return fingerprint(f"{_as_text(holder)} {raw_locked_at}")


def _instant(microseconds: float | None, zone: tzinfo) -> datetime | None:
    """Turn a reading of the zone's wall clock into an instant, or None if it is unreadable."""
    if microseconds is None:
        return None
    try:
        reading = _EPOCH + timedelta(microseconds=round(microseconds))
        return reading.replace(tzinfo=zone).astimezone(UTC)
    except OverflowError:  # Such as PostgreSQL's infinity.
        return None


def _as_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
