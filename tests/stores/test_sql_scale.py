"""Many run-time schedules, or many blocks of history, must not add to the work of other calls."""

from collections.abc import Callable
from contextlib import closing

import pytest
from sqlalchemy import event

from onbeat._core.operations import ClaimRequest, Effects, Envelope, Firing, JobChange
from onbeat._core.records import KvEntry, Run
from onbeat.stores.sql.history_blocks import pack
from onbeat.testing.store_contract.rig import QUEUE, Rig
from tests.support.waiting import wait_for

MANY = 10_000
BLOCKS = 2000
KEYS = [f"key {number:06}" for number in range(MANY)]


def use_everything(rig: Rig, node) -> None:
    store = rig.store
    assert [job.name for job in store.jobs("", 9)] == ["job", "mine", "theirs", "zebra"]
    assert len(store.schedules("mine", KEYS[MANY // 2], 3)) == 3
    assert rig.update_catalog(jobs=[JobChange("mine", "new", None, cursor_from="theirs")])
    rig.schedule("mine", KEYS[-1], "extra")
    # The one job, and half of the limit in schedules.
    assert len(store.acquire_due(node, 8, 500).jobs) == 5
    assert rig.apply(
        rig.firing("mine", []),
        rig.firing("mine", [rig.run("mine", key=KEYS[-2])], 1, key=KEYS[-2]),
        rig.firing("mine", [], key="extra", last=True),
    ).applied == [0, 1, 2]
    (run,) = store.claim(node, [ClaimRequest(QUEUE, 5, "mine", 1, ("theirs",))]).runs
    messages = (Envelope("mine", "message"), Envelope("mine", "message", KEYS[-2]))
    effects = Effects(messages, (KvEntry("bucket", "key", None),))
    assert store.complete([rig.finished(run)], {run.id: effects}) == []
    assert not store.drop_schedule("mine", "extra")


def rows_read_by_postgres(server, url: str, rig: Rig, table: str, work: Callable[[], None]) -> int:
    read = (
        "SELECT seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes i "
        "WHERE i.relid = t.relid) FROM pg_stat_user_tables t WHERE relname = %s"
    )
    others = (
        "SELECT count(*) FROM pg_stat_activity "
        "WHERE application_name = 'onbeat' AND datname = current_database()"
    )
    with server.connect(url) as connection:
        work()
        # A backend reports its counts as it exits.
        rig.close()
        wait_for(lambda: connection.execute(others).fetchone() == (0,), "the backends to exit")
        return connection.execute(read, [table]).fetchone()[0]


def fill(rig: Rig, before: Callable[[object], object] = lambda node: None):
    """The node's own schedules wake after those of a task that it does not declare."""
    rig.node("theirs", "zebra")
    node = rig.node("job", "mine")
    before(node)
    rig.schedule("theirs", *KEYS)
    rig.now += 1
    rig.schedule("mine", *KEYS)
    return node


@pytest.mark.parametrize("statistics", ["none", "of few rows", "of all rows"])
def test_postgres_reads_few_rows(postgres, statistics):
    url = postgres.create_database()
    with closing(Rig(url)) as rig, postgres.connect(url) as connection:

        def fix_query_plans(node) -> None:
            connection.execute("ALTER TABLE onbeat_jobs SET (autovacuum_enabled = false)")
            if statistics == "of few rows":
                connection.execute("VACUUM ANALYZE")
            rig.schedule("mine", *KEYS[MANY // 2 :][:9], *KEYS[-2:])
            for _ in range(3):
                use_everything(rig, node)
                rig.now += 1000

        def work() -> None:
            node = fill(rig, fix_query_plans)
            if statistics == "of all rows":
                connection.execute("ANALYZE")
            use_everything(rig, node)

        assert rows_read_by_postgres(postgres, url, rig, "onbeat_jobs", work) < MANY / 10


def rows_read_by_mysql(rig: Rig, work: Callable[[], None]) -> int:
    def rows_read() -> int:
        # The store hands one thread the same connection each time.
        status = "SHOW SESSION STATUS LIKE 'Handler_read%%'"
        return rig.store.context.call(
            lambda own: sum(int(n) for _, n in own.exec_driver_sql(status))
        )

    before = rows_read()
    work()
    return rows_read() - before


def steps_of_sqlite(rig: Rig, work: Callable[[], None]) -> int:
    hundreds = []
    driver = rig.store.context.call(lambda own: own.connection.dbapi_connection)
    driver.set_progress_handler(lambda: hundreds.append(1), 100)
    work()
    return len(hundreds) * 100


def test_mysql_reads_few_rows(mariadb):
    with closing(Rig(mariadb.url)) as rig:
        node = fill(rig)
        assert 0 < rows_read_by_mysql(rig, lambda: use_everything(rig, node)) < MANY / 10


@pytest.mark.slow
def test_sqlite_takes_few_steps(tmp_path):
    with closing(Rig(f"sqlite:///{tmp_path}/onbeat.db")) as rig:
        node = fill(rig)
        assert steps_of_sqlite(rig, lambda: use_everything(rig, node)) < MANY


def test_postgres_takes_a_batch_in_a_few_statements(postgres):
    with closing(Rig(postgres.url)) as rig:
        node, statements = rig.node("task"), []

        @event.listens_for(rig.store.context.database.engine, "before_cursor_execute")
        def count(connection, cursor, statement, arguments, context, many) -> None:
            statements.extend([statement] * (len(arguments) if many else 1))

        rig.schedule("task", *KEYS[:2000])
        firings = [
            Firing(
                "task", job.version, job.cursor, at, at, [rig.run("task", key=job.key)], key=job.key
            )
            for at, job in enumerate(rig.store.schedules("task", KEYS[0], 2000))
        ]
        assert len(rig.apply(*firings).applied) == 2000
        runs = rig.claim(node, 2000)
        effects = {
            run.id: Effects(
                (Envelope("task", "message", run.key),), (KvEntry("bucket", run.id, "text"),)
            )
            for run in runs
        }
        assert rig.store.complete([rig.finished(run) for run in runs], effects) == []
        assert len(statements) < 30


def add_blocks(rig: Rig, count: int) -> list[Run]:
    """Add a block of six runs each second. Only the first is of the job `rare`."""
    runs, packed = [], []
    for number in range(count):
        rig.now += 1000
        batch = [rig.finished(rig.run("job" if number else "rare")) for _ in range(6)]
        runs += sorted(batch, key=lambda run: run.id)
        packed += pack(batch)[0]
    assert len(packed) == count
    rig.store.context.call(lambda own: rig.store.queue.insert_blocks(own, packed), atomic=True)
    return runs


def use_the_history(rig: Rig, runs: list[Run]) -> None:
    """Make each call but `history_groups`, whose cost may grow with the history."""
    store, at = rig.store, len(runs) // 2
    middle = runs[at]
    assert store.run(middle.id) == middle
    assert store.run(middle.id + "0") is None
    assert store.runs("rare", None, None, 3) == runs[5:2:-1]
    for job in ("job", None):
        assert store.runs(job, None, (middle.due, middle.id), 30) == runs[at - 30 : at][::-1]
        assert store.runs(job, "succeeded", None, 1) == runs[-1:]
        assert store.count(job, "succeeded", 9) == 9
    assert len(store.finished(middle.finished, rig.now, 30)) == 30
    assert store.delete_history([runs[12].id, middle.id, runs[-1].id]) == 3
    assert store.retry([rig.released(runs[at + 1])]) == [runs[at + 1].id]
    assert store.prune_history(rig.now, 9) == 9


@pytest.mark.parametrize("statistics", ["none", "of few rows", "of all rows"])
def test_postgres_reads_few_blocks(postgres, statistics):
    url = postgres.create_database()
    with closing(Rig(url)) as rig, postgres.connect(url) as connection:
        rig.store.migrate()
        connection.execute("ALTER TABLE onbeat_history_blocks SET (autovacuum_enabled = false)")

        def work() -> None:
            if statistics == "of few rows":
                rig.store.delete_history([run.id for run in add_blocks(rig, 2)[1:]])
                connection.execute("VACUUM ANALYZE")
                rig.store.prune_history(rig.now, 1)
            runs = add_blocks(rig, BLOCKS)
            if statistics == "of all rows":
                connection.execute("ANALYZE")
            use_the_history(rig, runs)

        read = rows_read_by_postgres(postgres, url, rig, "onbeat_history_blocks", work)
        assert 0 < read < BLOCKS / 4


def test_mysql_reads_few_blocks(mariadb):
    with closing(Rig(mariadb.create_database())) as rig:
        runs = add_blocks(rig, BLOCKS)
        assert 0 < rows_read_by_mysql(rig, lambda: use_the_history(rig, runs)) < BLOCKS / 4


def test_sqlite_reads_few_blocks(tmp_path):
    with closing(Rig(f"sqlite:///{tmp_path}/onbeat.db")) as rig:
        runs = add_blocks(rig, BLOCKS)
        # To pass one entry of an index takes at least three steps.
        assert 0 < steps_of_sqlite(rig, lambda: use_the_history(rig, runs)) < BLOCKS * 2
