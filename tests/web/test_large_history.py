"""A large history, and a transaction that keeps PostgreSQL from vacuuming, slow nothing down."""

import os

import pytest

from onbeat._core.time import DAY
from tests.support.waiting import wait_for

ROWS = int(os.environ.get("ONBEAT_TEST_HISTORY_ROWS", "20000"))
COPIES = """
    INSERT INTO onbeat_history SELECT copy.* FROM onbeat_history h, generate_series(1, %s) n,
    jsonb_populate_record(h, jsonb_build_object(
        'id', 'old ' || n, 'due', due - %s - n, 'finished', finished - %s - n)) copy
"""
ROWS_READ = """
    SELECT seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes i
    WHERE i.relid = t.relid) FROM pg_stat_user_tables t WHERE relname = 'onbeat_history'
"""
ITS_BACKENDS = """
    SELECT count(*) FROM pg_stat_activity
    WHERE application_name = 'onbeat' AND datname = current_database()
"""


@pytest.fixture
def url(postgres):
    return postgres.create_database()


@pytest.mark.timeout(180 + ROWS // 2000)
def test_the_queue_the_console_and_retention_all_work(postgres, url, cluster, operator):
    app = cluster.app()
    work = app.task(cluster.handler(), name="work")
    node = cluster.start(app)
    work.enqueue()
    cluster.advance("2s")
    with postgres.connect(url) as own, postgres.connect(url) as idle:

        def rows_read():
            # A backend reports its counts as it exits.
            cluster.store.close()
            wait_for(lambda: own.execute(ITS_BACKENDS).fetchone() == (0,), "the backends to exit")
            return own.execute(ROWS_READ).fetchone()[0]

        with postgres.connect(f"{url}?application_name=onbeat") as filler:
            filler.execute(COPIES, [ROWS, 8 * DAY, 8 * DAY])
        idle.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT txid_current()")
        before = rows_read()
        node.frozen = True
        app.enqueue_many(work.prepare() for _ in range(200))
        cluster.advance("3s")
        assert [(each.ready, each.age) for each in cluster.admin.queues()] == [(200, 3)]
        node.frozen = False
        cluster.advance("1s")
        assert len(cluster.ledger) == 201
        assert rows_read() - before < 1000

        page = operator.read("runs", state="succeeded")
        assert (len(page["items"]), page["total"], page["capped"]) == (100, 10_000, True)
        assert operator.get("/runs").raise_for_status().text.count("<tr") < 100

        batches, prune = [], cluster.store.prune_history
        cluster.store.prune_history = lambda *given: batches.append(prune(*given)) or batches[-1]
        cluster.advance("1m")
        assert (sum(batches), max(batches)) == (ROWS, 1000)
        assert cluster.store.count(None, "succeeded", ROWS) == 201
