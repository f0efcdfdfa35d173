"""The bare loops on psycopg."""

import psycopg

from benchmarks.contenders.bare import BATCH, BareJobs

_TABLES = """
CREATE TABLE tasks (
    id bigint PRIMARY KEY, payload text, due timestamptz DEFAULT now(), owner int, lease timestamptz
);
CREATE INDEX ON tasks (due) WHERE owner IS NULL;
CREATE TABLE jobs (id int PRIMARY KEY, next int NOT NULL DEFAULT 0);
CREATE INDEX ON jobs (next);
CREATE TABLE runs (job int, due int, state text, finished timestamptz, PRIMARY KEY (job, due));
CREATE TABLE locks (name text PRIMARY KEY, until timestamptz, at timestamptz, holder text)
"""
_CLAIM = f"""
UPDATE tasks SET owner = %s, lease = now() + '30 s' WHERE id = ANY (ARRAY(
    SELECT id FROM tasks WHERE owner IS NULL AND due <= now()
    ORDER BY due LIMIT {BATCH} FOR UPDATE SKIP LOCKED
)) RETURNING id, payload
"""
_DUE = (
    f"SELECT id, next FROM jobs WHERE next < %s ORDER BY next LIMIT {BATCH} FOR UPDATE SKIP LOCKED"
)
_FIRE = """
WITH moved AS (
    UPDATE jobs SET next = due + 1 FROM unnest(%b::int[], %b::int[]) AS given (job, due)
    WHERE id = job AND next = due RETURNING job, due
) INSERT INTO runs SELECT job, due, 'running' FROM moved RETURNING job, due
"""
_FINISH = """
UPDATE runs SET state = 'succeeded', finished = now() WHERE ctid = ANY (ARRAY(
    SELECT (SELECT ctid FROM runs WHERE job = given.job AND due = given.due AND state = 'running')
    FROM unnest(%b::int[], %b::int[]) AS given (job, due)
))
"""
_LOCK = """
INSERT INTO locks VALUES (%(name)s, now() + '10 min', now(), %(holder)s) ON CONFLICT (name)
DO UPDATE SET until = excluded.until, at = now(), holder = %(holder)s WHERE locks.until <= now()
"""
_UNLOCK = "UPDATE locks SET until = now() WHERE name = %(name)s AND holder = %(holder)s"


class Store(BareJobs):
    def __init__(self, url: str) -> None:
        self._connection = psycopg.connect(url, autocommit=True)
        self._execute = self._connection.execute

    def create(self) -> None:
        self._execute(_TABLES)

    def close(self) -> None:
        self._connection.close()

    def add(self, tasks: list[tuple[int, str]]) -> None:
        insert = "INSERT INTO tasks (id, payload) SELECT * FROM unnest(%b::bigint[], %b::text[])"
        self._execute(insert, _columns(tasks))

    def claim(self, owner: int) -> list[tuple[int, str]]:
        return self._execute(_CLAIM, [owner]).fetchall()

    def acknowledge(self, owner: int, ids: list[int]) -> None:
        self._execute(
            "DELETE FROM tasks WHERE id = ANY (%b::bigint[]) AND owner = %s", [ids, owner]
        )

    def lock_and_unlock(self, name: str, holder: str) -> None:
        for statement in (_LOCK, _UNLOCK):
            assert self._execute(statement, {"name": name, "holder": holder}).rowcount

    def declare(self, jobs: int) -> None:
        self._execute("INSERT INTO jobs SELECT generate_series(0, %s - 1)", [jobs])

    def fire(self, windows: int) -> list[tuple[int, int]] | None:
        with self._connection.transaction():
            due = self._execute(_DUE, [windows]).fetchall()
            return self._execute(_FIRE, _columns(due)).fetchall() if due else None

    def finish(self, runs: list[tuple[int, int]]) -> None:
        self._execute(_FINISH, _columns(runs))


def _columns(rows: list[tuple]) -> list[list]:
    return [[row[0] for row in rows], [row[1] for row in rows]]
