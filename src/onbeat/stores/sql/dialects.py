"""The SQL in which the databases' migrations differ, apart from the files in `migrations/`.

It imports no driver, because an application's migration tool may connect with another, or not at
all. Those migrations are replayed for years, so what a released format runs must never change.
"""

from collections.abc import Mapping, Sequence
from textwrap import indent

# The database's clock, in epoch milliseconds.
NOW = {
    "postgresql": "floor(date_part('epoch', statement_timestamp()) * 1000)::bigint",
    "mysql": "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)",
    "sqlite": "CAST(round((julianday('now') - 2440587.5) * 86400000) AS integer)",
}
# Enqueues queue behind a waiting lock, so the wait is short. It outlasts `deadlock_timeout`, after
# which an autovacuum gives way.
POSTGRES_LOCK_WAIT = "1500ms"
# Holding one table, an upgrade never waits for the other, and so cannot be part of a deadlock.
POSTGRES_LOCKS = ("LOCK TABLE onbeat_runs", "LOCK TABLE onbeat_nodes NOWAIT")

_FORMAT_TABLE = """CREATE TABLE IF NOT EXISTS onbeat_format (
    id integer NOT NULL PRIMARY KEY,
    version integer NOT NULL,
    oldest_reader integer NOT NULL
)"""
_FIRST_ROW = "INSERT INTO onbeat_format (id, version, oldest_reader) VALUES (1, 0, 0)"


def preamble(dialect: str) -> list[str]:
    """The statements that create the row for the format version, if it is missing."""
    if dialect == "mysql":
        return [f"{_FORMAT_TABLE} ENGINE = InnoDB", f"{_FIRST_ROW} ON DUPLICATE KEY UPDATE id = id"]
    return [_FORMAT_TABLE, f"{_FIRST_ROW} ON CONFLICT DO NOTHING"]


def repeatable(dialect: str, steps: Mapping[int, Sequence[str]]) -> list[str]:
    """A script's statements for these formats' steps, some of which may have been run."""
    if dialect == "postgresql":
        return [_as_one_block(steps)]
    return [statement for step in steps.values() for statement in step]


def _as_one_block(steps: Mapping[int, Sequence[str]]) -> str:
    """One statement that runs each format's statements, unless the tables have that format.

    A script is then atomic however it is run, and a repeat neither locks nor rebuilds anything.
    """
    body = []
    for number, statements in steps.items():
        locks = POSTGRES_LOCKS if number > 1 else ()
        step = "\n\n".join(f"{statement};" for statement in (*locks, *statements))
        body.append(f"IF found_format < {number} THEN\n{indent(step, '    ')}\nEND IF;\n")
    return "\n".join(
        [
            "DO $onbeat$\nDECLARE",
            "    found_format integer := (SELECT version FROM onbeat_format FOR UPDATE);",
            "    callers_timeout text := current_setting('lock_timeout');",
            f"BEGIN\nPERFORM set_config('lock_timeout', '{POSTGRES_LOCK_WAIT}', true);\n",
            *body,
            "PERFORM set_config('lock_timeout', callers_timeout, true);\nEND $onbeat$",
        ]
    )
