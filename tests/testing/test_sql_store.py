"""`Harness(store=...)`, on real databases."""

import asyncio
from contextlib import closing
from uuid import uuid4

import pytest
from sqlalchemy import NullPool, create_engine, inspect, make_url, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from onbeat import ConfigError, Scheduler, StoreError, current_run
from onbeat.testing import Harness
from onbeat.testing.simulation import sql_store
from onbeat.triggers import Cron

DRIVERS = {"postgresql": "postgresql+psycopg", "mysql": "mysql+pymysql", "sqlite": "sqlite"}
ASYNC_DRIVERS = {"postgresql": "postgresql+asyncpg", "sqlite": "sqlite+aiosqlite"}


@pytest.fixture(params=["sqlite", "postgresql", "mysql"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/test.db"
    return request.getfixturevalue("mariadb" if request.param == "mysql" else "postgres").url


@pytest.fixture
def engine(url):
    parsed = make_url(url)
    return create_engine(parsed.set(drivername=DRIVERS[parsed.drivername]), poolclass=NullPool)


@pytest.fixture
def counter(engine):
    class Counter:
        table = f"counter_{uuid4().hex}"
        add = text(f"UPDATE {table} SET n = n + 1")

        def read(self):
            with engine.connect() as connection:
                return connection.scalar(text(f"SELECT n FROM {self.table}"))

    with engine.begin() as connection:
        connection.execute(text(f"CREATE TABLE {Counter.table} (n integer)"))
        connection.execute(text(f"INSERT INTO {Counter.table} VALUES (0)"))
    return Counter()


def rows_of(engine, namespace):
    with engine.connect() as connection:
        return {
            (table, repr(row))
            for table in inspect(connection).get_table_names()
            if table.startswith("onbeat_")
            for row in connection.execute(text(f"SELECT * FROM {table}"))
            if namespace in tuple(row)
        }


def test_transactions_are_real(app, harness, url, engine, counter, seconds):
    @app.task
    def count(fails: bool) -> None:
        with current_run().transaction() as connection:
            connection.execute(counter.add)
            if fails:
                raise ValueError

    with harness(store=url) as cluster, engine.connect() as connection:
        count.using(connection=connection).enqueue(False)
        connection.rollback()
        count.using(connection=connection).enqueue(True)
        count.using(connection=connection, delay="300d").enqueue(False)
        connection.commit()
        cluster.advance(0)
        assert [run.state for run in cluster.runs()] == ["failed", "pending"]
        cluster.advance("1000d")
    assert (counter.read(), seconds(cluster.runs("count")[1].finished)) == (1, 300 * 86_400)


@pytest.mark.parametrize("on_own_loop", [False, True])
def test_coroutines_that_write_the_same_row_take_turns(app, harness, url, counter, on_own_loop):
    @app.task
    async def count() -> None:
        async with current_run().atransaction() as connection:
            await connection.execute(counter.add)
            await connection.execute(counter.add)

    async def test():
        async with harness(store=url) as cluster:
            app.enqueue_many(count.prepare() for _ in range(4))
            await cluster.aadvance(0)

    if on_own_loop:
        asyncio.run(test())
    else:
        with harness(store=url) as cluster:
            app.enqueue_many(count.prepare() for _ in range(4))
            cluster.advance(0)
    assert counter.read() == 8


@pytest.mark.parametrize("url", ["sqlite", "postgresql"], indirect=True)
def test_an_async_pool_in_use_serves_the_test_and_the_handlers(app, harness, url, counter):
    parsed = make_url(url)
    parsed = parsed.set(drivername=ASYNC_DRIVERS[parsed.drivername])
    engine = create_async_engine(parsed)

    @app.task
    async def count(again: bool) -> None:
        async with AsyncSession(engine) as session, session.begin():
            await session.execute(counter.add)
            if again:
                await count.using(connection=session).aenqueue(False)

    async def test():
        async with harness(store=parsed.render_as_string(False)) as cluster:
            async with AsyncSession(engine) as session, session.begin():
                await count.using(connection=session, delay="30m").aenqueue(True)
                await count.aschedule(Cron("45 * * * *"), key=1, args=[False], connection=session)
            await cluster.aadvance("45m")
        await engine.dispose()

    asyncio.run(test())
    assert counter.read() == 3


def test_harnesses_and_a_real_cluster_share_nothing(url, engine, namespace, start):
    def release():
        app = Scheduler(url, namespace=namespace)
        app.cron("0 8 * * *", name="daily")(lambda: None)
        return app, app.task(lambda: None, name="digest", rate="1/s")

    (real, digest), (one, first), (two, second) = release(), release(), release()
    with closing(real.admin):
        digest.using(unique_for="1h", key=1).enqueue()
        digest.schedule(Cron("0 9 * * *"), key=1)
    before = rows_of(engine, namespace)
    with (
        Harness(one, store=url, start=start, nodes=1) as cluster,
        Harness(two, store=url, start=start, nodes=1) as other,
    ):
        own = cluster._simulation.sql.namespace
        first.schedule(Cron("0 10 * * *"), key=2)
        for each in cluster, other:
            each.advance("2d")
        assert [run.due.hour for run in cluster.runs()] == [8, 10, 8, 10]
        assert ([run.due.hour for run in other.runs()], second.schedules()) == ([8, 8], [])
        assert rows_of(engine, own)
    assert (rows_of(engine, own), rows_of(engine, namespace)) == (set(), before)
    real._store_handle.close()


@pytest.mark.slow
def test_an_open_transaction_does_not_hang_the_test(
    app, harness, url, engine, counter, monkeypatch
):
    monkeypatch.setattr(sql_store, "DEADLINE", 2)

    @app.task(retries=1, backoff="1m")
    def count() -> None:
        with current_run().transaction() as connection:
            connection.execute(counter.add)

    with harness(store=url, nodes=1) as cluster, engine.connect() as connection:
        handle = count.enqueue()
        connection.execute(counter.add)
        if url.startswith("sqlite"):
            with pytest.raises(StoreError, match="commit it or roll it back"):
                cluster.advance("1d")
        else:
            cluster.advance(0)
            assert "lock" in str(cluster.errors[0]).lower()
        connection.commit()
        handle.result()
    assert counter.read() == 2


@pytest.mark.parametrize("url", ["postgresql", "mysql"], indirect=True)
def test_a_killed_nodes_transaction_is_rolled_back(app, harness, url, counter):
    @app.task
    def count() -> None:
        with current_run().transaction() as connection:
            connection.execute(counter.add)
            current_run().sleep("5s")

    with harness(store=url, nodes=2) as cluster:
        handle = count.enqueue()
        cluster.advance(1)
        cluster.kill(cluster.runs()[0].node)
        handle.result()
    assert (counter.read(), cluster.errors) == (1, [])


def test_limits_shards_and_batches_keep_their_times(app, harness, url, seconds):
    limited = app.task(lambda: None, name="limited", rate="1/h", expires="90m")
    app.cron("0 8 * * *", name="sharded", shards=4)(lambda: None)
    with harness(store=url, nodes=2) as cluster:
        batch = app.batch(limited.prepare() for _ in range(3))
        batch.wait()
        assert (batch.succeeded, batch.failed, seconds(cluster.now) // 60) == (2, 1, 90)
        cluster.advance_to(cluster.now.replace(hour=8, minute=0, second=0, microsecond=0))
        assert [run.state for run in cluster.runs("sharded")] == ["succeeded"] * 4


def test_a_store_that_is_not_sql_is_refused(harness):
    with pytest.raises(ConfigError, match="is not an SQL database"), harness(store="redis://none"):
        pass
