"""`connection=`: the queue changes if and only if the caller commits."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from threading import Barrier, Event

import psycopg
import pytest
from sqlalchemy import NullPool, create_engine, event, select
from sqlalchemy.ext.asyncio import (
    AsyncSession,
    async_scoped_session,
    async_sessionmaker,
    create_async_engine,
)
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from onbeat import CancelResult, ConfigError, Scheduler, StoreError
from onbeat.stores.transactional import JoinedStore
from tests.support.waiting import wait_for
from tests.tasks.shop import DATABASES, on, open_shop

SOON, LATER = datetime(2090, 1, 1, tzinfo=UTC), datetime(2091, 1, 1, tzinfo=UTC)


@pytest.fixture
def shop(store_url, namespace):
    with open_shop(store_url, namespace) as shop:
        yield shop


@pytest.fixture
def app(shop):
    app = Scheduler(shop.url, namespace=shop.namespace)
    app.admin.migrate()
    return app


@pytest.fixture
def expire(app):
    return declare(app)


def declare(app):
    @app.task
    def expire(order: int, note: str = "") -> str:
        return f"{order}{note}"

    return expire


def pending(app):
    return {run.id: run.due for run in app.admin.runs(state="pending")}


def callers(shop, kind):
    """A connection of that kind, and a way to add an order on it."""
    if kind in ("driver", "dict rows", "raw"):
        if kind == "raw":
            connection = shop.cleanup.enter_context(closing(shop.engine.raw_connection()))
        else:
            connection = shop.connect(dict_rows=kind == "dict rows")
        return connection, lambda order: connection.cursor().execute(shop.adding(order))
    connection = {
        "connection": shop.engine.connect,
        "session": lambda: Session(shop.engine),
        "scoped session": lambda: scoped_session(sessionmaker(shop.engine)),
    }[kind]()
    shop.cleanup.callback(connection.close)
    return connection, lambda order: shop.add(connection, order)


@on(*DATABASES)
@pytest.mark.parametrize(
    "kind", ["connection", "session", "scoped session", "driver", "dict rows", "raw"]
)
@pytest.mark.slow
def test_both_changes_happen_or_neither(shop, app, expire, kind):
    connection, add = callers(shop, kind)

    def commit_after_a_rollback(change):
        before = orders, _ = shop.orders(), pending(app)
        for end in (connection.rollback, connection.commit):
            assert (shop.orders(), pending(app)) == before
            # Either may be what opens the transaction.
            if end == connection.commit:
                add(len(orders))
            answer = change()
            if end == connection.rollback:
                add(len(orders))
            assert (shop.orders(), pending(app)) == before
            end()
        assert shop.orders() == [*orders, len(orders)]
        return answer

    def enqueued(**options):
        using = expire.using(at=SOON, connection=connection, **options)
        return commit_after_a_rollback(lambda: using.enqueue(1, "100% :a ? \\ ' 🙂")).id

    key = "50%:k'🙂"
    plain, first = enqueued(), enqueued(key=key)
    assert pending(app) == {plain: SOON, first: SOON}
    assert enqueued(key=key, on_conflict="keep") == first
    second = enqueued(key=key)
    assert pending(app) == {plain: SOON, second: SOON}
    assert expire.handle(first).status() == "cancelled"

    for _ in range(2):
        assert commit_after_a_rollback(
            lambda: expire.reschedule(key, at=LATER, connection=connection)
        )
        assert pending(app) == {plain: SOON, second: LATER}
    for result in (CancelResult.CANCELLED, CancelResult.NOT_FOUND):
        assert commit_after_a_rollback(lambda: expire.cancel(key, connection=connection)) is result
        assert pending(app) == {plain: SOON}

    calls = [expire.using(at=SOON, key=key).prepare(1) for key in ("a", "b", "a", None)]
    assert commit_after_a_rollback(lambda: app.enqueue_many(calls, connection=connection)) == 4
    assert len(pending(app)) == 4


@on(*DATABASES)
def test_a_transaction_sees_its_own_changes(shop, app, expire):
    expire.using(at=SOON, key="old").enqueue(1)
    with shop.engine.begin() as connection:
        using = expire.using(at=SOON, key="new", connection=connection)
        using.enqueue(1)
        last = using.enqueue(2)
        assert last.status() is None
        assert expire.reschedule("new", at=LATER, connection=connection)
        assert expire.cancel("old", connection=connection) is CancelResult.CANCELLED
        assert expire.cancel("old", connection=connection) is CancelResult.NOT_FOUND
    assert pending(app) == {last.id: LATER}


@on(*DATABASES)
def test_a_savepoint_undoes_an_enqueue(shop, app, expire):
    with shop.engine.begin() as connection:
        kept = expire.using(at=SOON, key=1, connection=connection).enqueue(1)
        with connection.begin_nested() as savepoint:
            expire.using(at=LATER, key=1, connection=connection).enqueue(2)
            savepoint.rollback()
    assert pending(app) == {kept.id: SOON}


@on(*DATABASES)
def test_in_autocommit_each_call_takes_effect_at_once(shop, app, expire):
    connection = shop.connect(autocommit=True)
    using = expire.using(at=SOON, key=1, connection=connection)
    using.enqueue(1)
    second = using.enqueue(2)
    assert expire.reschedule(1, at=LATER, connection=connection)
    assert pending(app) == {second.id: LATER}
    assert expire.cancel(1, connection=connection) is CancelResult.CANCELLED
    assert pending(app) == {}


@on(*DATABASES)
@pytest.mark.parametrize("statement", ["INSERT INTO onbeat_history", "DELETE .*FROM onbeat_runs"])
def test_a_cancel_cut_off_in_autocommit_does_not_jam_its_key(shop, app, expire, statement):
    first = expire.using(at=SOON, key=1).enqueue(1)
    with shop.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:

        @event.listens_for(connection, "before_cursor_execute")
        def cut_off(_, cursor, sql, *rest):
            # The deletion is by id, and on MySQL has hints in the statement.
            if re.search(statement, sql) and re.search("onbeat_runs.job|id IN", sql):
                raise OSError("cut off")

        with pytest.raises(StoreError, match="cut off"):
            expire.cancel(1, connection=connection)
    second = expire.using(at=SOON, key=1).enqueue(2)
    assert expire.cancel(1) is CancelResult.CANCELLED
    assert sorted(run.id for run in app.admin.runs()) == sorted([first.id, second.id])


@on("postgresql")
@pytest.mark.parametrize("opened", [AsyncSession, lambda engine: engine.connect()])
def test_the_async_forms(shop, app, expire, opened):
    async def main():
        async with opened(create_async_engine(shop.address, poolclass=NullPool)) as connection:
            using = expire.using(at=SOON, key=1, connection=connection)
            with pytest.raises(ConfigError, match="async form, such as aenqueue"):
                using.enqueue(1)
            await using.aenqueue(1)
            await connection.rollback()
            handle = await using.aenqueue(1)
            assert pending(app) == {}
            await connection.commit()
            assert await expire.acancel(1, connection=connection) is CancelResult.CANCELLED
            await connection.rollback()
            assert await expire.areschedule(1, at=LATER, connection=connection)
            assert pending(app) == {handle.id: SOON}
            await connection.commit()
            assert pending(app) == {handle.id: LATER}

    asyncio.run(main())


@on("postgresql")
def test_async_connections_that_cannot_be_used_are_refused(shop, expire):
    async def main():
        sessions = async_sessionmaker(create_async_engine(shop.address, poolclass=NullPool))
        scoped = async_scoped_session(sessions, asyncio.current_task)
        async with await psycopg.AsyncConnection.connect(shop.url) as driver:
            for connection in (scoped, driver):
                with pytest.raises(ConfigError, match="connection= is a"):
                    await expire.using(connection=connection).aenqueue(1)

    asyncio.run(main())


@on(*DATABASES)
@pytest.mark.slow
def test_a_running_node_picks_the_task_up_after_the_commit(shop, app, expire):
    with app:
        assert expire.enqueue(1).result("30s") == "1"
        connection = shop.connect()
        handle = expire.using(connection=connection).enqueue(2, "% :a \\ 🙂")
        assert handle.status() is None
        connection.commit()
        assert handle.result("30s") == "2% :a \\ 🙂"


def new_database(request, kind):
    if kind == "sqlite":
        return f"sqlite:///{request.getfixturevalue('tmp_path') / 'other.db'}"
    server = request.getfixturevalue("mariadb" if kind == "mysql" else "postgres")
    return server.create_database()


@on(*DATABASES)
def test_a_store_that_has_never_been_used(request, shop):
    with open_shop(new_database(request, shop.kind), shop.namespace) as new:
        app = Scheduler(new.url)
        expire = declare(app)
        with new.engine.connect() as connection:
            for end in (connection.rollback, connection.commit):
                new.add(connection, 1)
                handle = expire.using(at=SOON, key=1, connection=connection).enqueue(1)
                end()
        assert (new.orders(), pending(app)) == ([1], {handle.id: SOON})


@on("sqlite")
def test_a_deferred_transaction_waits_for_the_write_lock(shop, app, expire):
    about_to_write = Event()

    def enqueue():
        with shop.engine.connect() as connection:
            connection.exec_driver_sql("BEGIN")
            driver = connection.connection.dbapi_connection
            driver.set_trace_callback(lambda sql: "onbeat_runs" in sql and about_to_write.set())
            expire.using(at=SOON, key=1, connection=connection).enqueue(1)
            connection.commit()

    with ThreadPoolExecutor() as pool, shop.engine.connect() as writer:
        shop.add(writer, 1)
        enqueueing = pool.submit(enqueue)
        assert about_to_write.wait(30)
        writer.commit()
        enqueueing.result()
    assert len(pending(app)) == 1


@pytest.fixture
def old_snapshot(shop, app):
    """Call it for a connection whose plain reads stay in the present moment."""

    def take():
        connection = shop.cleanup.enter_context(shop.engine.connect())
        connection.execution_options(isolation_level="REPEATABLE READ")
        if shop.kind == "mysql":
            # Where it is on, the server refuses such writes and the caller has to start over.
            for _ in connection.exec_driver_sql("SHOW VARIABLES LIKE 'innodb_snapshot_iso%%'"):
                connection.exec_driver_sql("SET innodb_snapshot_isolation = OFF")
        connection.execute(select(shop.table)).all()
        return connection

    return take


@on("mysql")
def test_an_old_snapshot_works_on_the_present_queue(app, expire, old_snapshot):
    keys = ("keep", "replace", "cancel", "move")
    expire.using(at=SOON, key="keep").enqueue(0)
    expire.using(at=SOON, key="gone").enqueue(0)
    connection = old_snapshot()
    newer = {key: expire.using(at=SOON, key=key).enqueue(1).id for key in keys}
    expire.cancel("gone")

    kept = expire.using(key="keep", on_conflict="keep", connection=connection).enqueue(2)
    replacement = expire.using(at=LATER, key="replace", connection=connection).enqueue(2)
    assert expire.cancel("cancel", connection=connection) is CancelResult.CANCELLED
    assert expire.cancel("gone", connection=connection) is CancelResult.NOT_FOUND
    assert expire.reschedule("move", at=LATER, connection=connection)
    connection.commit()
    assert kept.id == newer["keep"]
    assert pending(app) == {kept.id: SOON, replacement.id: LATER, newer["move"]: LATER}


@on("mysql")
def test_an_old_snapshot_learns_that_a_run_has_started(app, old_snapshot):
    finish = Event()
    slow = app.task(lambda: finish.wait(30), name="slow")
    connection = old_snapshot()
    with app:
        handle = slow.using(key=1).enqueue()
        wait_for(lambda: handle.status() == "running", "the start")
        result = slow.cancel(1, connection=connection)
        finish.set()
        try:
            assert handle.result("10s")
        finally:
            connection.rollback()
    assert result is CancelResult.STARTED


@on("postgresql")
def test_a_serialisation_failure_is_the_cause_of_the_error(expire, old_snapshot):
    connection = old_snapshot()
    expire.using(at=SOON, key=1).enqueue(1)
    with pytest.raises(StoreError) as raised:
        expire.using(key=1, connection=connection).enqueue(2)
    assert isinstance(raised.value.__cause__.orig, psycopg.errors.SerializationFailure)


@on("postgresql", "mysql")
def test_callers_with_new_keys_do_not_wait_for_each_other(shop, app, expire):
    all_enqueued = Barrier(4, timeout=10)

    def order(number):
        with shop.engine.begin() as connection:
            expire.using(at=SOON, key=number, connection=connection).enqueue(number)
            all_enqueued.wait()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(order, range(4)))
    assert len(pending(app)) == 4


@on("postgresql", "mysql")
def test_an_open_enqueue_does_not_hold_up_other_keys(shop, app, expire):
    with app, shop.engine.begin() as connection:
        expire.using(key=2, connection=connection).enqueue(2)
        assert expire.cancel(4, connection=connection) is CancelResult.NOT_FOUND
        assert not expire.reschedule(0, delay=0, connection=connection)
        for key in (1, 3):
            assert expire.using(key=key).enqueue(key).result("10s") == str(key)


@on(*DATABASES)
@pytest.mark.parametrize("has_a_store", [False, True])
def test_a_connection_to_another_database_is_refused(request, shop, expire, has_a_store):
    with open_shop(new_database(request, shop.kind), shop.namespace) as other:
        if has_a_store:
            Scheduler(other.url).admin.migrate()
        with other.engine.begin() as connection:
            other.add(connection, 1)
            for given in (connection, other.connect()):
                with pytest.raises(ConfigError, match="cannot span the two"):
                    expire.using(connection=given).enqueue(1)
        assert other.orders() == [1]


@on("postgresql", "mysql")
def test_a_connection_to_another_kind_of_database_is_refused(expire):
    with create_engine("sqlite://", poolclass=NullPool).connect() as connection:
        for given in (connection, connection.connection, connection.connection.dbapi_connection):
            with pytest.raises(ConfigError, match="leads to sqlite"):
                expire.cancel(1, connection=given)


@on("sqlite")
def test_what_is_not_a_connection_is_refused(shop, expire):
    for given in (shop.engine, shop.url, shop.connect().cursor(), sessionmaker(shop.engine), False):
        with pytest.raises(ConfigError, match="give an SQLAlchemy connection or session"):
            expire.using(connection=given).enqueue(1)


@pytest.mark.parametrize("any_store_url", ["memory", "redis", "zookeeper"], indirect=True)
def test_a_store_that_is_not_sql_refuses(any_store_url, namespace):
    app = Scheduler(any_store_url, namespace=namespace)
    expire = declare(app)
    with create_engine("sqlite://", poolclass=NullPool).connect() as connection:
        for call in (
            lambda: expire.using(connection=connection).enqueue(1),
            lambda: app.enqueue_many([expire.prepare(1)], connection=connection),
            lambda: expire.cancel(1, connection=connection),
            lambda: expire.reschedule(1, delay=0, connection=connection),
        ):
            with pytest.raises(ConfigError, match="SQL"):
                call()
    with app.admin:
        assert pending(app) == {}


@on("postgresql", "mysql")
def test_an_open_enqueue_of_a_retried_key_holds_up_no_other_run(shop, app):
    started, enqueued, failed = Event(), Event(), Event()

    @app.task(retries=1, backoff=0)
    def flaky(version: int):
        if version == 1:
            started.set()
            enqueued.wait(30)
            failed.set()
            raise OSError("declined")

    other = app.task(lambda: None, name="other")
    with app, shop.engine.connect() as connection:
        first = flaky.using(key="k").enqueue(1)
        assert started.wait(30)
        second = flaky.using(key="k", connection=connection).enqueue(2)
        enqueued.set()
        assert failed.wait(30)
        for _ in range(3):
            other.enqueue().result(30)
        connection.commit()
        second.result(30)
        assert first.status() == "cancelled"


@on("mysql")
def test_a_joined_store_cancels_a_run_that_started_after_the_callers_snapshot(shop, app):
    release = Event()

    @app.task
    def slow() -> None:
        release.wait(30)

    handle = slow.enqueue()
    with shop.engine.connect() as connection:
        connection.exec_driver_sql("SELECT count(*) FROM onbeat_runs")
        store = JoinedStore(app._producer.store(), connection)
        with app:
            wait_for(lambda: store.runs("slow", "running", None, 1), "its start")
            assert store.cancel(handle.id, "unwanted") is CancelResult.STARTED
            connection.rollback()
            release.set()
    assert handle.status() == "succeeded"


@on(*DATABASES)
@pytest.mark.parametrize("kind", ["session", "driver", "dict rows"])
def test_flow_control_stands_or_falls_with_the_caller(shop, app, kind):
    post = app.task(name="post", ordered=True, expires="1h")(lambda text: text)
    connection, _ = callers(shop, kind)
    unique = post.using(key="unique", unique_for="1h", connection=connection)
    debounced = post.using(key="debounced", max_delay="1h", connection=connection)
    for end in (connection.rollback, connection.commit):
        cancelled = unique.enqueue("cancelled")
        assert post.cancel("unique", connection=connection)
        handles = [each.enqueue(text) for text in ("first", "last") for each in (unique, debounced)]
        assert pending(app) == {}
        end()
    assert [each.id for each in handles[:2]] == [each.id for each in handles[2:]]
    assert post.cancel("unique", connection=connection)
    again = unique.enqueue("again")
    connection.commit()
    with app:
        assert [each.result(timeout=30) for each in (handles[1], again)] == ["last", "again"]
    assert cancelled.status() == handles[0].status() == "cancelled"


@on(*DATABASES)
def test_in_autocommit_a_unique_key_is_never_stored_without_its_run(shop, app, expire):
    with shop.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:

        @event.listens_for(connection, "before_cursor_execute")
        def cut_off(_, cursor, sql, *rest):
            if "INSERT INTO" in sql and "onbeat_runs" in sql:
                raise OSError("cut off")

        handle = expire.using(key=1, unique_for="1h", connection=connection).enqueue(1)
    assert list(pending(app)) == [handle.id]


@on(*DATABASES)
@pytest.mark.parametrize("kind", ["session", "driver", "dict rows"])
def test_a_batch_stands_or_falls_with_the_caller(shop, app, expire, kind):
    connection, _ = callers(shop, kind)

    def make():
        calls = map(expire.prepare, range(1500))
        return app.batch(calls, then=expire.prepare(-1), key="night", connection=connection)

    make()
    connection.rollback()
    assert (app.admin.find_batches().items, pending(app)) == ([], {})
    batch = make()
    assert make().id == batch.id
    connection.commit()
    assert (batch.status(), make().id) == (("running", 1500, 0, 0), batch.id)
    connection.rollback()
