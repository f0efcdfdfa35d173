"""Neither stale statistics nor dead rows may make PostgreSQL read a whole index for a few rows."""

from functools import partial

import pytest
from psycopg._queries import MAX_CACHED_STATEMENT_LENGTH

from onbeat._core.operations import ClaimRequest
from onbeat.stores.sql.postgres.store import _read_statement
from onbeat.testing.store_contract.rig import QUEUE, START, Rig
from tests.support.waiting import wait_for

JOBS = 300
SCANS = "SELECT indexrelname, idx_scan FROM pg_stat_user_indexes"
ENTRIES_READ = "SELECT indexrelname, idx_tup_read FROM pg_stat_user_indexes"


def close_and_await_counts(rig, postgres, url):
    """A backend reports its counts as it exits."""
    rig.close()
    others = (
        "SELECT count(*) FROM pg_stat_activity "
        "WHERE application_name = 'onbeat' AND datname = current_database()"
    )
    with postgres.connect(url) as connection:
        wait_for(lambda: connection.execute(others).fetchone() == (0,), "the backends to exit")


@pytest.mark.parametrize("name", ["acquire_due", "claim", "finish", "fire"])
def test_a_frequent_statement_is_short_enough_for_the_drivers_cache(name):
    assert len(_read_statement(name)) <= MAX_CACHED_STATEMENT_LENGTH


@pytest.mark.parametrize("statistics", ["SELECT", "VACUUM", "VACUUM ANALYZE"])
def test_each_index_serves_only_the_statements_meant_for_it(postgres, statistics):
    url = postgres.create_database()
    rig = Rig(url)
    names = [f"job {number}" for number in range(JOBS)]
    node = rig.node(*names)
    stored = {job.name: job for job in rig.store.jobs("", JOBS)}
    rig.job = stored.get
    with postgres.connect(url) as connection:
        for window in range(2):
            connection.execute(statistics)
            stored.update((job.name, job) for job in rig.store.jobs("", JOBS))
            rig.fire(node, *(rig.run(name, window) for name in names), most_live=1)
            while runs := rig.claim(node, 3):
                rig.store.complete([rig.finished(run) for run in runs])
        assert rig.store.delete_history([run.id for run in rig.store.finished(0, START + 1, 9)[:9]])
        while rig.store.prune_history(START + 1, 3):
            pass
        close_and_await_counts(rig, postgres, url)
        scans = dict(connection.execute(SCANS).fetchall())
    # The checks for overlap, which count a job's pending runs in one, and its running in the other.
    assert scans["onbeat_runs_by_job"] == scans["onbeat_runs_held"] == 2 * JOBS
    assert scans["onbeat_history_by_job"] == scans["onbeat_history_by_state"] == 0
    assert scans["onbeat_blocks_by_job"] == scans["onbeat_blocks_by_due"] == 0


@pytest.mark.parametrize("statistics", ["SELECT", "VACUUM ANALYZE"])
def test_the_runs_of_a_large_claim_are_finished_with_one_search(postgres, statistics):
    url = postgres.create_database()
    rig = Rig(url)
    node = rig.node("job")
    rig.fire(node, *(rig.run("job") for _ in range(200)))
    with postgres.connect(url) as connection:
        connection.execute(statistics)
        others = rig.claim(node, 100)
        unfinished, released, *rest = rig.claim(node, 100)
        assert rig.store.complete([rig.released(released)]) == []
        close_and_await_counts(rig, postgres, url)
        before = dict(connection.execute(SCANS).fetchall())
        assert rig.store.complete([rig.finished(run) for run in [released, *rest]]) == [released.id]
        close_and_await_counts(rig, postgres, url)
        after = dict(connection.execute(SCANS).fetchall())
        live = {run_id for (run_id,) in connection.execute("SELECT id FROM onbeat_runs")}
    assert live == {run.id for run in [*others, unfinished, released]}
    assert after["onbeat_runs_held"] - before["onbeat_runs_held"] == 1
    assert after["onbeat_runs_pkey"] - before["onbeat_runs_pkey"] <= 1


@pytest.mark.parametrize("statistics", ["SELECT", "VACUUM ANALYZE"])
def test_each_index_of_the_blocks_serves_only_the_statements_meant_for_it(postgres, statistics):
    url = postgres.create_database()
    rig = Rig(url)
    store, node = rig.store, rig.node("job")
    rig.fire(node, *(rig.run("job") for _ in range(12)))
    runs = [rig.finished(run) for run in rig.claim(node)]
    assert store.complete(runs) == []

    uses = {
        "onbeat_history_blocks_pkey": [
            partial(store.run, runs[0].id),
            partial(store.delete_history, [runs[0].id]),
            partial(store.retry, [rig.released(runs[1])]),
        ],
        "onbeat_blocks_by_due": [
            partial(store.runs, None, "succeeded", (START + 1, ""), 3),
            partial(store.count, None, "succeeded", 3),
        ],
        "onbeat_blocks_by_job": [
            partial(store.runs, "job", "succeeded", (START + 1, ""), 3),
            partial(store.count, "job", "succeeded", 3),
            store.history_groups,
        ],
        "onbeat_blocks_by_age": [partial(store.finished, 0, START + 1, 3)],
    }
    with postgres.connect(url) as connection:

        def scans():
            close_and_await_counts(rig, postgres, url)
            return dict(connection.execute(SCANS).fetchall())

        connection.execute(statistics)
        before = scans()
        for index, calls in uses.items():
            assert all(call() for call in calls)
            after = scans()
            assert [name for name in uses if after[name] > before[name]] == [index]
            before = after


@pytest.mark.parametrize("statistics", ["SELECT", "ANALYZE"])
def test_claims_and_outcomes_do_not_pass_the_dead_rows_that_a_snapshot_keeps(postgres, statistics):
    url = postgres.create_database()
    rig = Rig(url)
    node = rig.node("job", "limited")
    with postgres.connect(url) as holder:
        holder.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        holder.execute("SELECT 1")
        rig.fire(node, *(rig.run("job", due) for due in range(2000)))
        with postgres.connect(url) as connection:
            connection.execute(statistics)
        for since in range(0, 2000, 100):
            request = ClaimRequest(QUEUE, 100, since=since)
            runs = rig.store.claim(node, [request], False).runs
            assert len(runs) == 100
            assert rig.store.complete([rig.finished(run) for run in runs]) == []
        rig.fire(node, rig.run("limited", 2000))
        request = ClaimRequest(QUEUE, 1, "limited", most_running=1, since=2000)
        assert len(rig.store.claim(node, [request], False).runs) == 1
        close_and_await_counts(rig, postgres, url)
    with postgres.connect(url) as connection:
        read = dict(connection.execute(ENTRIES_READ).fetchall())
    # From the front of the queue each time, the claims would read twenty times its length.
    assert 2000 <= read["onbeat_runs_waiting"] < 3000
    assert read["onbeat_runs_held"] == 2000
