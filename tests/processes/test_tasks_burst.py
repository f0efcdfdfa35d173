"""Eight nodes drain tasks that are due together, while some are cancelled and moved."""

import os
import random
import time
from collections import Counter
from datetime import UTC, datetime

import pytest
from sqlalchemy import make_url

from tests.support.waiting import wait_for

pytestmark = [pytest.mark.matrix, pytest.mark.slow, pytest.mark.timeout(600)]

TASKS = int(os.environ.get("ONBEAT_TEST_BURST_TASKS") or 20_000)
NODES = 8
BATCH = 256
MOVE_SECONDS = 1
# Calls get their longest deadline, since the nodes outnumber the cores. No record is trimmed.
OPTIONS = {"node_timeout": "30s", "history_limit": 10**9}

# The first try to record task 0 fails as a deadlock's victim does. A rollback does not give back
# a generated id, so the row that stays in `tries` says which try succeeded.
DEADLOCK = {
    "postgresql": [
        "CREATE TABLE tries (id serial)",
        """CREATE FUNCTION deadlock() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO tries DEFAULT VALUES;
            IF lastval() = 1 THEN RAISE deadlock_detected; END IF;
            RETURN OLD;
        END $$""",
        """CREATE TRIGGER deadlock BEFORE DELETE ON onbeat_runs
        FOR EACH ROW WHEN (OLD.key = '0') EXECUTE FUNCTION deadlock()""",
    ],
    "mysql": [
        "CREATE TABLE tries (id serial)",
        """CREATE TRIGGER deadlock BEFORE DELETE ON onbeat_runs
        FOR EACH ROW IF OLD.key = '0' THEN
            INSERT INTO tries VALUES ();
            IF LAST_INSERT_ID() = 1 THEN SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213; END IF;
        END IF""",
    ],
}


def execute(server, url, *statements):
    with server.connect(url) as connection, connection.cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)
        return list(cursor.fetchall()) if cursor.description else None


class Meddler:
    """Cancels and moves tasks just ahead of the nodes, where it meets their claims."""

    def __init__(self, tasks):
        self._tasks = tasks
        self._random = random.Random(0)
        self.cancelled = set()
        # The monotonic time before which each moved task must not start.
        self.moved = {}

    def meddle(self):
        task = self._tasks.count
        if task.cancel(number := self._pick()):
            self.cancelled.add(number)
        asked_at = time.monotonic()
        if task.reschedule(number := self._pick(), delay=MOVE_SECONDS):
            # The store counts whole milliseconds.
            self.moved[number] = asked_at + MOVE_SECONDS - 0.001

    def _pick(self):
        ahead = len(self._tasks.start_log) + self._random.randrange(2 * NODES * BATCH)
        return 1 + ahead % (TASKS - 1)


def test_nothing_is_lost_or_run_twice(store_url, sql_server, cluster_on, tasks_of):
    url = sql_server.create_database() if sql_server else store_url
    node_count = NODES
    if url.startswith("zookeeper"):
        # Each node applies every other's writes, so eight on a few cores are late for the ticks.
        url, node_count = f"{url}?max_history=100000", 3
    cluster = cluster_on(url)
    tasks = tasks_of(cluster, **OPTIONS)
    nodes = [
        cluster.start(f"node-{n}", {}, module="queueing", held=True, **OPTIONS)
        for n in range(node_count)
    ]
    due = datetime.now(UTC)
    tasks.app.enqueue_many(tasks.count.using(key=n, at=due).prepare(n) for n in range(TASKS))
    if sql_server:
        execute(sql_server, url, *DEADLOCK[make_url(url).drivername])
    for node in nodes:
        node.wait_for_log("ready")
    for node in nodes:
        node.proceed()

    meddler, began = Meddler(tasks), time.time()

    def all_have_run():
        meddler.meddle()
        return len(tasks.start_log) + len(meddler.cancelled) >= TASKS

    wait_for(all_have_run, "the queue to drain", 400)
    print(f"drained in {time.time() - began:.1f} s")
    cluster.wait_for_windows(1)
    for node in nodes:
        node.stop()

    starts = Counter(number for number, _ in tasks.start_log)
    assert [number for number, times in starts.items() if times > 1] == []
    assert set(range(TASKS)) - starts.keys() == meddler.cancelled != set()
    assert meddler.moved
    assert [number for number, at in tasks.start_log if at < meddler.moved.get(number, 0)] == []

    records = cluster.admin.runs(job="count", limit=2 * TASKS)
    assert Counter((record.state, record.attempt) for record in records) == {
        ("succeeded", 1): len(starts),
        ("cancelled", 0): len(meddler.cancelled),
    }
    claims = Counter((record.node, record.started) for record in records if record.node)
    assert max(claims.values()) <= BATCH
    assert len({node for node, _ in claims}) > 1

    ticks = cluster.ledger.entries(job="tick")
    print(f"the latest tick was {max(tick.at - tick.due for tick in ticks):.2f} s late")
    assert cluster.ledger.gaps("tick") == cluster.ledger.duplicates("tick") == []
    assert cluster.admin.runs(job="tick", state="skipped") == []
    # No window waits behind the backlog. Progress measures this, as load slows both alike.
    times = sorted(at - time.monotonic() + time.time() for _, at in tasks.start_log)
    assert all(tick.at < times[-1] for tick in ticks if tick.due < times[len(times) // 4])

    # A node logs any error that its store lets out.
    assert [line for node in nodes for line in node.complaints()] == []
    if sql_server:
        assert execute(sql_server, url, "SELECT id FROM tries") == [(2,)]
