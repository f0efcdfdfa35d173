"""Upgrading PostgreSQL's tables while an application uses them.

An upgrade is one transaction, so a client that is killed leaves nothing half done. Building indexes
CONCURRENTLY would give that up, and would wait for every open transaction in the database, even
that of the caller whose enqueue began the upgrade.

The new tables get the owner and grants of `onbeat_history`. The time for the indexes depends on the
live runs, and not on the history. With a million of each, on two cores with PostgreSQL 15, the two
large ones held the table for 1.5 s. An upgrade may take an hour, whatever the server's
`statement_timeout`.
"""

import time
from typing import Any

import psycopg
from psycopg import errors

from onbeat._core.errors import UpgradeBlocked
from onbeat.stores.sql.dialects import POSTGRES_LOCK_WAIT, POSTGRES_LOCKS
from onbeat.stores.urls import StoreUrl

LONGEST_UPGRADE_SECONDS = 3600
_SECONDS_BETWEEN_LOOKS = 0.1

_SET_UP = f"""
SELECT set_config('statement_timeout', '{LONGEST_UPGRADE_SECONDS}s', true),
    set_config('lock_timeout', '0', true),
    -- New tables go beside the old, which need not be in the first schema of the path.
    set_config('search_path', relnamespace::regnamespace::text, true)
FROM pg_class WHERE oid = 'onbeat_format'::regclass"""
# A vacuum is left out, since it gives way. A prepared transaction has no process.
_OPEN_TRANSACTIONS = """
SELECT virtualtransaction, coalesce('process ' || pid, 'a prepared transaction') FROM pg_locks
WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
    AND relation IN ('onbeat_runs'::regclass, 'onbeat_nodes'::regclass)
    AND granted AND mode <> 'ShareUpdateExclusiveLock'
    AND pid IS DISTINCT FROM pg_backend_pid()"""


def set_up(connection: psycopg.Connection[Any]) -> None:
    """Let this transaction take long, to build indexes or to wait for a client that does."""
    connection.execute(_SET_UP, prepare=False)


def lock_tables(connection: psycopg.Connection[Any], url: StoreUrl, give_up_at: float) -> None:
    """Take the tables that an upgrade alters, or raise `UpgradeBlocked` after `give_up_at`.

    It asks for them only once the transactions that were using them have ended, so that one which
    stays open for long does not hold up everybody else's enqueues.
    """
    connection.execute(f"SET LOCAL lock_timeout = '{POSTGRES_LOCK_WAIT}'; SAVEPOINT unlocked")
    while not (still_open := _outwait_transactions(connection, give_up_at)):
        try:
            connection.execute("; ".join(POSTGRES_LOCKS), prepare=False)
        except errors.LockNotAvailable:
            connection.execute("ROLLBACK TO unlocked", prepare=False)
        else:
            return
        if time.monotonic() >= give_up_at:
            break
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    users = f" ({', '.join(sorted(still_open))})" if still_open else ""
    raise UpgradeBlocked(
        f"{url} cannot be upgraded while an open transaction is using its tables{users}; "
        "let that transaction end"
    )


def _outwait_transactions(connection: psycopg.Connection[Any], give_up_at: float) -> set[str]:
    """Wait for the transactions that use the tables now, and name those that outlast the wait."""

    def look() -> dict[str, str]:
        return dict(connection.execute(_OPEN_TRANSACTIONS, prepare=False).fetchall())

    waited_for = look()
    while waited_for and time.monotonic() < give_up_at:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        waited_for = dict(waited_for.items() & look().items())
    return set(waited_for.values())
