"""`current_run().atransaction()`, and schedules in a caller's transaction, on real nodes."""

import asyncio
from contextlib import nullcontext, suppress

import pytest
from sqlalchemy import Column, Integer, MetaData, NullPool, Table, select, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, create_async_engine
from sqlalchemy.orm import Session, registry

from onbeat import ConfigError, RunFailed, Scheduler, current_run
from onbeat.triggers import Every
from tests.tasks.shop import DATABASES, on, open_shop


@pytest.fixture
def shop(store_url, namespace):
    with open_shop(store_url, namespace) as shop:
        yield shop


@pytest.fixture
def app(shop):
    app = Scheduler(shop.url, namespace=shop.namespace, max_transactions=2)
    yield app
    app.stop()
    app.admin.close()


def perform(app, handler, **options):
    """Run it as a task, through all its attempts, and return its record."""
    handle = app.task(handler, **options).enqueue()
    with app, suppress(RunFailed):
        handle.result("30s")
    return app.admin.run(handle.id)


async def add(shop, connection, order):
    await connection.execute(text(shop.adding(order)))


@on(*DATABASES)
def test_the_writes_the_enqueues_and_the_completion_commit_together(shop, app):
    later = app.task(lambda: None, name="later").using(delay="1h")

    async def charge():
        attempt = current_run().attempt
        async with current_run().atransaction() as connection:
            assert isinstance(connection, AsyncConnection)
            await add(shop, connection, attempt)
            await asyncio.gather(later.aenqueue(), asyncio.to_thread(later.enqueue))
            later.enqueue()
            with suppress(DBAPIError):
                async with connection.begin_nested():
                    await add(shop, connection, 9)
                    await connection.execute(text("SELECT * FROM no_such_table"))
            assert (await connection.scalars(select(shop.table))).all() == [attempt]
            assert [row.id async for row in await connection.stream(select(shop.table))] == [
                attempt
            ]
            if attempt == 1:
                raise OSError("declined")

    run = perform(app, charge, retries=1, backoff=0)
    assert (run.state, run.attempts[0].reason, run.error) == (
        "succeeded",
        "OSError: declined",
        None,
    )
    assert (shop.orders(), len(app.admin.runs(job="later"))) == ([2], 3)


@on(*DATABASES)
def test_an_async_session_loses_no_change_and_keeps_none_that_it_dropped(shop, app):
    class Order:
        def __init__(self, number):
            self.id = number

    table = Table(shop.table.name, MetaData(), Column("id", Integer, primary_key=True))
    registry().map_imperatively(Order, table)

    async def charge():
        async with current_run().atransaction() as connection:
            async with AsyncSession(connection) as session:
                session.add(Order(1))
            with suppress(KeyError):
                async with AsyncSession(connection) as session:
                    session.add(Order(2))
                    raise KeyError
            async with AsyncSession(connection) as session, session.begin():
                assert (await session.get(Order, 1)).id == 1
                session.add(Order(3))
                await later.using(connection=session, delay="1h").aenqueue()
            AsyncSession(connection).add(Order(4))

    later = app.task(lambda: None, name="later")
    run = perform(app, charge)
    assert (run.state, run.error, shop.orders()) == ("succeeded", None, [1, 3, 4])
    assert len(app.admin.runs(job="later")) == 1


@on(*DATABASES)
def test_many_runs_await_inside_while_others_wait_for_their_turn(shop, app):
    @app.task
    async def charge(order: int):
        async with current_run().atransaction() as connection:
            await asyncio.sleep(0.001)
            await asyncio.to_thread(int)
            await add(shop, connection, order)

    # More than the loop's default executor has threads.
    batch = app.batch(map(charge.prepare, range(40)))
    with app:
        batch.wait("60s")
    assert shop.orders() == list(range(40))


@on(*DATABASES)
def test_a_commit_or_a_timeout_inside_writes_nothing_and_frees_the_connection(shop, app):
    async def charge():
        attempt = current_run().attempt
        async with current_run().atransaction() as connection:
            await add(shop, connection, attempt)
            if attempt == 1:
                await connection.commit()
            while attempt in (2, 3):
                await connection.execute(text("SELECT 1"))

    run = perform(app, charge, retries=3, backoff=0, timeout="500ms")
    assert "do not commit here" in run.attempts[0].reason
    assert ["timed out" in each.reason for each in run.attempts[1:3]] == [True, True]
    assert (run.state, shop.orders()) == ("succeeded", [4])


@on("postgresql")
def test_a_statement_that_waits_does_not_block_the_loop(shop, app):
    async def charge():
        with shop.engine.begin() as blocker:
            blocker.execute(text(f"LOCK TABLE {shop.table.name}"))
            async with current_run().atransaction() as connection:
                adding = asyncio.ensure_future(add(shop, connection, 1))
                waiting = text("SELECT count(*) FROM pg_locks WHERE NOT granted")
                while not blocker.scalar(waiting):
                    await asyncio.sleep(0.01)
                blocker.commit()
                await adding

    assert (perform(app, charge).error, shop.orders()) == (None, [1])


@on("sqlite")
def test_a_write_that_a_timeout_interrupts_is_not_taken_for_a_commit(shop, app):
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"

    async def charge():
        async with current_run().atransaction() as connection:
            await add(shop, connection, f"({endless})")

    assert "timed out" in perform(app, charge, timeout="300ms").reason


@on("postgresql", "sqlite")
def test_a_timeout_ends_the_statement_in_progress(shop, app):
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"

    async def charge():
        async with current_run().atransaction() as connection:
            await add(shop, connection, 1)
            await connection.execute(text(endless))

    assert "timed out" in perform(app, charge, timeout="300ms").reason
    assert shop.orders() == []


@on("sqlite")
def test_the_blocking_form_is_refused_on_the_loop(shop, app):
    async def charge():
        with current_run().transaction():
            await asyncio.sleep(0)

    assert "use `async with current_run().atransaction()`" in perform(app, charge).reason


def test_it_needs_an_sql_store(namespace):
    async def charge():
        async with current_run().atransaction():
            pass

    run = perform(Scheduler("memory://", namespace=namespace), charge)
    assert "needs an SQL store" in run.reason


def keys_of(task):
    return [(each.key, each.paused) for each in task.schedules()]


@on(*DATABASES)
@pytest.mark.parametrize("kind", ["connection", "session", "driver"])
def test_schedules_change_only_if_the_caller_commits(shop, app, kind):
    connect = {
        "connection": shop.engine.connect,
        "session": lambda: Session(shop.engine),
        "driver": lambda: nullcontext(shop.connect(dict_rows=True)),
    }[kind]
    digest = app.task(lambda: None, name="digest")
    digest.schedule_many((Every("1h"), key, []) for key in "ab")
    for commits in (False, True):
        assert keys_of(digest) == [("a", False), ("b", False)]
        with connect() as connection:
            digest.schedule(Every("1h"), key="c", connection=connection)
            digest.schedule_many([(Every("1h"), "d", [])], connection=connection)
            assert digest.unschedule("a", connection=connection)
            assert digest.pause_schedule("c", connection=connection)
            assert digest.get_schedule("c", connection=connection).paused
            assert digest.get_schedule("c") is None
            (connection.commit if commits else connection.rollback)()
    assert keys_of(digest) == [("b", False), ("c", True), ("d", False)]


@on("postgresql", "sqlite")
def test_schedules_join_an_async_session(shop, app):
    digest = app.task(lambda: None, name="digest")
    driver = {"postgresql": "asyncpg", "sqlite": "aiosqlite"}[shop.kind]
    address = shop.address.set(drivername=f"{shop.kind}+{driver}")
    app.admin.migrate()

    async def main():
        async with AsyncSession(create_async_engine(address, poolclass=NullPool)) as session:
            with pytest.raises(ConfigError, match="async form"):
                digest.schedule(Every("1h"), key=0, connection=session)
            for end in (session.rollback, session.commit):
                assert await digest.aschedules() == []
                await digest.using(key="c", unique_for="1h", connection=session).aenqueue()
                await digest.aschedule(Every("1h"), key="a", connection=session)
                await digest.aschedule_many(
                    [(Every("1h"), k, []) for k in "bc"], connection=session
                )
                for key in "ab":
                    assert await digest.apause_schedule(key, connection=session)
                assert await digest.aresume_schedule("b", connection=session)
                assert await digest.aunschedule("c", connection=session)
                assert (await digest.aget_schedule("a", connection=session)).paused
                await end()

    asyncio.run(main())
    assert keys_of(digest) == [("a", True), ("b", False)]
