"""The bare loops on sqlite3, with a write-ahead log that is synced at each commit."""

import json
import sqlite3
import time

from benchmarks.contenders.bare import BATCH, BareStore

_TABLES = """
PRAGMA journal_mode = WAL;
CREATE TABLE tasks (id integer PRIMARY KEY, payload text, due real, owner integer, lease real);
CREATE INDEX waiting ON tasks (due) WHERE owner IS NULL;
CREATE TABLE locks (name text PRIMARY KEY, until real, at real, holder text);
"""
_CLAIM = f"""
UPDATE tasks SET owner = :owner, lease = :now + 30 WHERE id IN (
    SELECT id FROM tasks WHERE owner IS NULL AND due <= :now ORDER BY due LIMIT {BATCH}
) RETURNING id, payload
"""
_ACKNOWLEDGE = "DELETE FROM tasks WHERE id IN (SELECT value FROM json_each(?)) AND owner = ?"
_LOCK = """
INSERT INTO locks VALUES (:name, :now + 600, :now, :holder) ON CONFLICT (name)
DO UPDATE SET until = excluded.until, at = :now, holder = :holder WHERE until <= :now
"""
_UNLOCK = "UPDATE locks SET until = :now WHERE name = :name AND holder = :holder"


class Store(BareStore):
    def __init__(self, url: str) -> None:
        path = url.removeprefix("sqlite:///")
        self._connection = sqlite3.connect(path, timeout=60, isolation_level="IMMEDIATE")
        self._connection.execute("PRAGMA synchronous = FULL")

    def create(self) -> None:
        self._connection.executescript(_TABLES)

    def close(self) -> None:
        self._connection.close()

    def add(self, tasks: list[tuple[int, str]]) -> None:
        with self._connection as connection:
            now = time.time()
            rows = [(*task, now) for task in tasks]
            connection.executemany("INSERT INTO tasks (id, payload, due) VALUES (?, ?, ?)", rows)

    def claim(self, owner: int) -> list[tuple[int, str]]:
        with self._connection as connection:
            return connection.execute(_CLAIM, {"owner": owner, "now": time.time()}).fetchall()

    def acknowledge(self, owner: int, ids: list[int]) -> None:
        with self._connection as connection:
            connection.execute(_ACKNOWLEDGE, [json.dumps(ids), owner])

    def lock_and_unlock(self, name: str, holder: str) -> None:
        for statement in (_LOCK, _UNLOCK):
            with self._connection as connection:
                values = {"name": name, "holder": holder, "now": time.time()}
                assert connection.execute(statement, values).rowcount
