"""A handler's hold on SQLite's only write lock is bounded."""

import sqlite3
import time
from contextlib import closing, nullcontext

import pytest
from sqlalchemy import event
from sqlalchemy.exc import DBAPIError

from onbeat import ConfigError, Scheduler, StoreError, current_run
from onbeat.stores import open_store
from onbeat.stores.protocols import StoreOptions
from onbeat.stores.sql.sqlite import write_lock
from tests.support.waiting import wait_for
from tests.tasks.shop import open_shop

LIMIT = 0.2
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT {} FROM n"


@pytest.fixture
def shop(tmp_path, namespace):
    with open_shop(f"sqlite:///{tmp_path / 'onbeat.db'}", namespace) as shop:
        yield shop


@pytest.fixture
def store(shop):
    with closing(open_store(shop.url, StoreOptions(shop.namespace, 5))) as store:
        yield store


def await_write_lock(shop):
    with closing(sqlite3.connect(shop.address.database, timeout=5)) as other:
        other.execute("BEGIN IMMEDIATE")


def idle(shop, connection):
    await_write_lock(shop)


def in_a_long_statement(shop, connection):
    connection.exec_driver_sql(ENDLESS.format("count(*)"))


def in_a_long_write(shop, connection):
    connection.exec_driver_sql(shop.adding(f"({ENDLESS.format('count(*)')})"))


def with_a_half_read_result(shop, connection):
    with connection.exec_driver_sql(ENDLESS.format("i")) as result:
        result.fetchone()
        await_write_lock(shop)


def between_the_rows_of_a_batch(shop, connection):
    def rows():
        yield (2,)
        await_write_lock(shop)
        yield (3,)

    connection.connection.cursor().executemany(shop.adding("?"), rows())


@pytest.mark.parametrize(
    "linger", [idle, in_a_long_statement, with_a_half_read_result, between_the_rows_of_a_batch]
)
@pytest.mark.slow
def test_a_block_that_lasts_too_long_is_rolled_back(shop, store, linger):
    reached = []

    def block():
        with store.transaction(LIMIT) as transaction:
            shop.add(transaction.connection, 1)
            linger(shop, transaction.connection)
            reached.append(linger)
            shop.add(transaction.connection, 4)

    with pytest.raises(StoreError, match=r"only write lock for over 0\.2 s"):
        block()
    assert shop.orders() == []
    assert bool(reached) == (linger in (idle, with_a_half_read_result))
    with store.transaction(30) as transaction:
        shop.add(transaction.connection, 5)


@pytest.mark.slow
@pytest.mark.parametrize("linger", [in_a_long_statement, in_a_long_write])
def test_an_aborted_statement_does_not_look_like_a_commit(shop, store, linger):
    with store.transaction(LIMIT) as transaction:
        with pytest.raises((StoreError, DBAPIError)):
            linger(shop, transaction.connection)
        assert not transaction.may_have_committed()


@pytest.mark.slow
def test_the_timer_waits_for_a_statement_that_is_about_to_begin(shop, store, monkeypatch):
    monkeypatch.setattr(write_lock, "_STATEMENT_WAIT_SECONDS", 60)
    open_at_start = []

    def until_expired(connection, cursor, *_):
        wait_for(lambda: write_lock._holds[connection].expired, "the limit")
        open_at_start.append(cursor.connection.in_transaction)

    with store.transaction(LIMIT) as transaction:
        event.listen(transaction.connection, "before_cursor_execute", until_expired)
        with pytest.raises((StoreError, DBAPIError)):
            in_a_long_statement(shop, transaction.connection)
        await_write_lock(shop)
    assert open_at_start == [True]


@pytest.mark.slow
@pytest.mark.parametrize("writes_again", [False, True])
@pytest.mark.parametrize("at_once", [False, True])
def test_the_rollback_of_a_long_block_does_not_hide_a_commit(shop, store, writes_again, at_once):
    with store.transaction(LIMIT) as transaction:
        shop.add(transaction.connection, 1)
        transaction.connection.connection.commit()
        if writes_again:
            shop.add(transaction.connection, 2)
        with pytest.raises((StoreError, DBAPIError)):
            in_a_long_statement(shop, transaction.connection)
        # The next turn begins once this one has been ended.
        with nullcontext() if at_once else store.transaction(30):
            assert transaction.may_have_committed()


@pytest.mark.slow
def test_an_abort_after_the_rollback_does_not_hide_a_commit(shop, store):
    with store.transaction(LIMIT) as transaction:
        shop.add(transaction.connection, 1)
        driver = transaction.connection.connection.dbapi_connection
        driver.commit()
        # The next turn begins once this one has been ended.
        with store.transaction(30):
            pass
        driver.execute("BEGIN")
        with pytest.raises(sqlite3.OperationalError, match="interrupted"):
            driver.execute(ENDLESS.format("count(*)"))
        assert transaction.may_have_committed()


def test_a_refused_commit_frees_the_lock_despite_a_half_read_result(shop, store):
    with store.transaction(30) as transaction:
        result = transaction.connection.exec_driver_sql(ENDLESS.format("i"))
        result.fetchone()
        with pytest.raises(ConfigError, match="do not commit"):
            transaction.connection.commit()
        await_write_lock(shop)


@pytest.mark.slow
def test_a_block_that_ends_as_it_expires_is_all_or_nothing(shop):
    app = Scheduler(shop.url, node_timeout="2s")

    @app.task(retries=0)
    def charge(order: int):
        with current_run().transaction() as connection:
            shop.add(connection, order)
            time.sleep(0.392 + order * 0.002)
            if order == 5:
                await_write_lock(shop)

    with app:
        handles = [charge.enqueue(order) for order in range(6)]
        wait_for(lambda: {each.status() for each in handles} <= {"succeeded", "failed"}, "the ends")
    assert shop.orders() == [n for n, each in enumerate(handles) if each.status() == "succeeded"]
    assert handles[-1].status() == "failed"


@pytest.mark.slow
def test_handlers_in_a_row_do_not_starve_the_heartbeat(shop):
    app = Scheduler(shop.url, node_timeout="3s")

    @app.task(retries=0)
    def charge(order: int):
        with current_run().transaction() as connection:
            shop.add(connection, order)
            time.sleep(0.15)

    app.enqueue_many(charge.prepare(order) for order in range(20))
    beats = set()

    def all_written():
        beats.update(node.last_seen for node in app.admin.nodes())
        return len(shop.orders()) == 20

    with app:
        wait_for(all_written, "every order")
    assert {(run.state, run.attempt) for run in app.admin.runs()} == {("succeeded", 1)}
    assert len(beats) >= 4
