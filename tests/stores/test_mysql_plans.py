"""MySQL must not read, and so wait for, rows that a call has no use for."""

from contextlib import closing

import pytest

from onbeat._core.operations import CancelResult, When
from onbeat.stores.sql.borrowing import store_on
from onbeat.testing.store_contract.rig import BLOCKED, Rig

BACKLOG = 2000
HOUR = 3_600_000


@pytest.fixture
def rig(mariadb):
    with closing(Rig(mariadb.create_database())) as rig:
        yield rig


def rows_read(store):
    """So far, on the one connection that a store with one caller has."""
    status = "SHOW SESSION STATUS LIKE 'Handler_read%%'"
    rows = store.context.database.call(lambda connection: connection.exec_driver_sql(status).all())
    return sum(int(count) for _, count in rows)


def test_firing_a_task_does_not_read_its_backlog(rig):
    node = rig.node("task", "job")
    rig.store.enqueue([rig.insert_params("task", None) for _ in range(BACKLOG)], False)
    firings = [rig.firing("task", [], 1), rig.firing("job", [rig.run("job")], 1)]
    before = rows_read(rig.store)
    assert sorted(rig.store.fire(node, firings, BLOCKED).applied) == [0, 1]
    assert 0 < rows_read(rig.store) - before < BACKLOG / 10


# Failed runs have a row each, and the others are in blocks.
@pytest.mark.parametrize("state", ["failed", "succeeded"])
@pytest.mark.parametrize("job", ["task", None])
def test_a_page_of_history_does_not_read_the_pages_before_it(rig, job, state):
    node = rig.node("task")
    rig.fire(node, *(rig.finished(rig.run("task", due), state) for due in range(BACKLOG)))
    for due in range(BACKLOG // 4, BACKLOG, BACKLOG // 4):
        before = rows_read(rig.store)
        page = rig.store.runs(job, state, (due, ""), 10)
        assert [run.due for run in page] == list(range(due - 1, due - 11, -1))
        assert 0 < rows_read(rig.store) - before < BACKLOG / 10


@pytest.mark.parametrize("state", ["failed", "succeeded"])
@pytest.mark.parametrize("job", ["task", None])
def test_nor_does_it_among_runs_that_were_due_together(rig, job, state):
    runs = [rig.finished(rig.run("task", 1), state) for _ in range(BACKLOG)]
    rig.fire(rig.node("task"), *runs)
    ids, before = sorted(run.id for run in runs), rows_read(rig.store)
    page = rig.store.runs(job, state, (1, ids[BACKLOG // 2]), 10)
    assert [run.id for run in page] == ids[BACKLOG // 2 - 10 : BACKLOG // 2][::-1]
    assert 0 < rows_read(rig.store) - before < BACKLOG / 10


@pytest.mark.parametrize("batch", [1, 3, 30, pytest.param(1000, marks=pytest.mark.slow)])
def test_in_a_small_table_nobody_waits_for_a_callers_open_enqueue(mariadb, rig, batch):
    node, keys = rig.node("task"), [str(number) for number in range(batch)]
    rig.store.enqueue([rig.insert_params("task", key) for key in [*keys, "later"]], False)
    with mariadb.connect(rig.url) as caller, caller.cursor() as cursor:
        cursor.execute("ANALYZE TABLE onbeat_runs")
        caller.begin()
        rig.store.enqueue([rig.insert_params("task", "open", HOUR)], False, caller)

        assert rig.store.reschedule("task", "later", When(HOUR))
        assert rig.store.cancel_by_key("task", "later") is CancelResult.CANCELLED
        rig.store.enqueue([rig.insert_params("task", key) for key in keys], False)
        runs = rig.claim(node, batch)
        assert len(runs) == batch
        assert rig.store.complete([rig.finished(run) for run in runs]) == []


def test_in_a_small_table_nobody_waits_for_a_block_that_is_being_written(mariadb, rig):
    node = rig.node("task")
    rig.fire(node, *(rig.run("task") for _ in range(18)))
    runs = [rig.finished(run) for run in rig.claim(node)]
    assert rig.store.complete(runs[::3]) == rig.store.complete(runs[1::3]) == []
    with mariadb.connect(rig.url) as writer, writer.cursor() as cursor:
        cursor.execute("ANALYZE TABLE onbeat_history_blocks")
        writer.begin()
        assert store_on(rig.store, writer).complete(runs[2::3]) == []
        assert cursor.execute("SELECT 1 FROM onbeat_history_blocks") == 3

        assert rig.store.retry([rig.released(runs[0])]) == [runs[0].id]
        assert rig.store.delete_history([runs[1].id, runs[2].id]) == 1
        assert rig.store.prune_history(rig.now + 1, 99) == 10
