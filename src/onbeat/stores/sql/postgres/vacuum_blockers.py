"""Finds what has for long kept PostgreSQL's VACUUM from removing dead rows.

The server does not say for how long a slot or a standby has held rows back, nor, to an ordinary
role, when another role's transaction began. So the history serves as a clock: whatever is older
than the transaction that finished a run has held rows back since that run finished.
"""

from typing import Any

import psycopg
from psycopg.rows import namedtuple_row

from onbeat._core.operations import VacuumBlocker
from onbeat._core.time import MINUTE

# Below the five minutes for which every run stays in the history, so that one this old is found.
_LONG = 2 * MINUTE
# Bounds the search of the history, which may have to pass dead rows itself.
_LOOK_BACK = 15 * MINUTE

# Any role may read these columns, except that `xact_start` is null in other roles' sessions.
_OLDEST_HOLDER = """
WITH sessions AS (
    SELECT pid, datname, application_name, xact_start, backend_xid, backend_xmin,
        datid IS NULL AND pid IN (SELECT pid FROM pg_stat_replication) AS is_standby
    FROM pg_stat_activity
    -- A VACUUM has a snapshot, but other VACUUMs ignore it.
    WHERE pid <> pg_backend_pid() AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
), holders (kind, name, application, database, began, xid, has_written) AS (
    -- A transaction that has written counts in any database, as all new snapshots go back to it.
    SELECT 'transaction', pid::text, application_name, datname, xact_start, backend_xid, true
    FROM sessions
    UNION ALL
    SELECT 'prepared', gid, '', database, prepared, transaction, true FROM pg_prepared_xacts
    UNION ALL
    SELECT 'transaction', pid::text, application_name, datname, xact_start, backend_xmin, false
    FROM sessions WHERE datname = current_database()
    UNION ALL
    SELECT 'standby', pid::text, application_name, NULL, NULL, backend_xmin, false
    FROM sessions WHERE is_standby
    UNION ALL
    -- Not `catalog_xmin`, which holds back only the system's tables.
    SELECT 'slot', slot_name::text, '', NULL, NULL, xmin, false FROM pg_replication_slots
)
SELECT kind, name, application, nullif(database, current_database())::text AS database,
    floor(date_part('epoch', statement_timestamp() - began) * 1000)::bigint AS open_for,
    age(xid) AS age,
    (
        SELECT age FROM (
            (SELECT age(xmin), finished FROM onbeat_history
             WHERE namespace = %(namespace)s AND dead_letter = false AND finished IS NOT NULL
                AND finished BETWEEN %(earliest)s AND %(latest)s
             ORDER BY finished DESC LIMIT 1)
            UNION ALL
            (SELECT age(xmin), first_finished FROM onbeat_history_blocks
             WHERE namespace = %(namespace)s AND last_finished >= 0
                AND first_finished BETWEEN %(earliest)s AND %(latest)s
                -- A space marks a block that a later transaction has written again.
                AND substr(fields, 1, 1) <> ' '
             ORDER BY first_finished DESC LIMIT 1)
        ) AS latest ORDER BY finished DESC LIMIT 1
    ) AS age_of_run,
    pg_stat_get_dead_tuples('onbeat_runs'::regclass)
        + pg_stat_get_dead_tuples('onbeat_jobs'::regclass) AS dead_rows
FROM holders WHERE xid IS NOT NULL
-- Snapshots taken while a writer is open are as old as it is, but it is the cause.
ORDER BY age DESC, has_written DESC, began, name LIMIT 1
"""


def find_blocker(
    connection: psycopg.Connection[Any], namespace: str, now: int
) -> VacuumBlocker | None:
    """Return the oldest holder of dead rows, unless it has held them only for a short time."""
    values = {"namespace": namespace, "earliest": now - _LOOK_BACK, "latest": now - _LONG}
    with connection.cursor(row_factory=namedtuple_row) as cursor:
        oldest: Any = cursor.execute(_OLDEST_HOLDER, values).fetchone()
    if oldest is None:
        return None
    if oldest.age_of_run is not None:
        is_long = oldest.age >= oldest.age_of_run
    else:
        is_long = oldest.open_for is not None and oldest.open_for >= _LONG
    if not is_long:
        return None
    return VacuumBlocker(
        kind=oldest.kind,
        name=oldest.name,
        application=oldest.application or None,
        database=oldest.database,
        open_for=oldest.open_for,
        dead_rows=oldest.dead_rows,
    )
