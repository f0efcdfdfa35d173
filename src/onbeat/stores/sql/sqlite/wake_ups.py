"""Wake-ups on SQLite, which has no notifications: a short log in a table, which listeners poll."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import cast, get_args

from sqlalchemy import text

from onbeat._core.operations import MOST_ARRIVALS, Channel, WakeUp, read_wake_up
from onbeat._core.records import Run
from onbeat.stores.sql.context import SqlNotifier, as_json
from onbeat.stores.sql.sessions import OwnSession, SqlSession
from onbeat.stores.sql.sqlite.database import SqliteDatabase

# Waking up is most of an idle node's work, so a listener looks less often once all is quiet.
_POLL_SECONDS = 0.05
_IDLE_POLL_SECONDS = 0.1
_SECONDS_UNTIL_IDLE = 3.0
# From a write to the log until its commit can be read, with some to spare.
_COMMIT_SECONDS = 0.12
# How many of a namespace's latest wake-ups are kept.
_KEPT = 256
# Stands for the last wake-up of an empty table.
_NOTHING = 0, ""

_LATEST = "(SELECT coalesce(max(serial), 0) FROM onbeat_wake_ups WHERE namespace = :namespace)"
_APPEND = text(
    "INSERT INTO onbeat_wake_ups (namespace, serial, text) "
    f"SELECT :namespace, {_LATEST} + key + 1, value FROM json_each(:texts)"
)
_DROP_OLD = text(
    f"DELETE FROM onbeat_wake_ups WHERE namespace = :namespace AND serial <= {_LATEST} - {_KEPT}"
)
# From the last one that was heard, whose absence shows that some were missed.
_READ = text(
    "SELECT serial, text FROM onbeat_wake_ups "
    f"WHERE namespace = :namespace AND serial >= min(:serial, {_LATEST}) ORDER BY serial"
)


class SqliteListener:
    """Hears wake-ups by polling the table."""

    def __init__(self, read: Callable[[int], list[tuple[int, str]]], log: Path) -> None:
        """`read` gives the wake-ups from a serial number on, and always the latest."""
        self._read = read
        self._log = log
        self._written_at = 0.0
        self._last_heard = max(read(2**62), default=_NOTHING)
        self._heard_at = time.monotonic()

    def wait(self, seconds: float) -> set[WakeUp]:
        end = time.monotonic() + seconds
        while True:
            is_idle = time.monotonic() > self._heard_at + _SECONDS_UNTIL_IDLE
            time.sleep(min(seconds, _IDLE_POLL_SECONDS if is_idle else _POLL_SECONDS))
            if self._may_have_changed() and (heard := self._news()):
                self._heard_at = time.monotonic()
                return heard
            if time.monotonic() >= end:
                return set()

    def close(self) -> None:
        pass

    def _news(self) -> set[WakeUp]:
        last, _ = last_heard = self._last_heard
        rows = self._read(last)
        # The table's first row follows on from nothing.
        if not rows or (not last and rows[0][0] == 1):
            rows = [_NOTHING, *rows]
        self._last_heard = rows[-1]
        if rows[0] != last_heard:
            # The table has overflowed, or has been restored from a backup.
            return set(get_args(Channel))
        return {read_wake_up(wake_up) for _, wake_up in rows[1:]}

    def _may_have_changed(self) -> bool:
        """Judge by the write-ahead log's modification time, which costs far less than a query."""
        with suppress(OSError):
            before = self._written_at
            self._written_at = self._log.stat().st_mtime
            return self._written_at != before or time.time() - before < _COMMIT_SECONDS
        return True


class SqliteNotifier(SqlNotifier):
    """Sends a wake-up by adding it to the table."""

    def notify(self, session: SqlSession, channel: Channel) -> None:
        self._append(session, [channel])

    def announce(self, session: SqlSession, runs: Iterable[Run]) -> None:
        earliest: dict[str, int] = {}
        for run in runs:
            earliest[run.queue] = min(run.ready_at, earliest.get(run.queue, run.ready_at))
        arrivals = [f"{ready_at} {queue}" for queue, ready_at in earliest.items()]
        self._append(session, arrivals if len(arrivals) <= MOST_ARRIVALS else ["runs"])

    def listen(self) -> SqliteListener:
        context = self._context

        def read(serial: int) -> list[tuple[int, str]]:
            values = {"namespace": context.namespace, "serial": serial}
            rows = context.call(lambda own: OwnSession(own).execute_cached(_READ, values).rows)
            return list(map(tuple, rows))

        path = cast(SqliteDatabase, context.database).path
        return SqliteListener(read, Path(f"{path.resolve()}-wal"))

    def _append(self, session: SqlSession, texts: list[str]) -> None:
        values = {"namespace": self._context.namespace}
        session.execute_cached(_APPEND, values | {"texts": as_json(texts)})
        session.execute_cached(_DROP_OLD, values)
