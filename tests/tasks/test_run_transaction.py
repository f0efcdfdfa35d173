"""`current_run().transaction()`: a handler's writes commit with its run, or not at all."""

from contextlib import closing, suppress
from threading import Barrier, Event

import pytest
from sqlalchemy import Column, Integer, MetaData, Table, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session, registry

from onbeat import ConfigError, LeaseLost, RetryLater, RunFailed, Scheduler, current_run
from onbeat._runner.context import attempt_of
from onbeat.triggers import Cron
from tests.support.cluster import Cluster
from tests.support.waiting import wait_for
from tests.tasks.shop import DATABASES, on, open_shop


@pytest.fixture
def shop(store_url, namespace):
    with open_shop(store_url, namespace) as shop:
        yield shop


@pytest.fixture
def cluster(shop):
    with closing(Cluster(shop.url, shop.namespace)) as cluster:
        yield cluster


def perform(cluster, handler, retries=0):
    """Run it as a task, through all its attempts, and return its record."""
    app = cluster.app()
    app.task(handler, retries=retries).enqueue()
    cluster.start(app)
    for _ in range(60):
        (run,) = cluster.admin.runs()
        if run.state not in ("pending", "running"):
            return run
        cluster.advance("2s")
    raise AssertionError(f"the run is still {run.state}")


@on(*DATABASES)
def test_the_writes_and_the_completion_commit_together(shop, cluster):
    seen = []

    def charge():
        with current_run().transaction() as connection:
            shop.add(connection, 1)
            seen.append((shop.orders(), cluster.admin.runs()[0].state))
        seen.append((shop.orders(), cluster.admin.runs()[0].state))

    assert perform(cluster, charge).state == "succeeded"
    assert seen == [([], "running"), ([1], "succeeded")]


@on(*DATABASES)
def test_an_exception_rolls_back_and_is_retried(shop, cluster):
    def charge():
        with current_run().transaction() as connection:
            shop.add(connection, current_run().attempt)
            if current_run().attempt == 1:
                raise OSError("declined")

    assert (perform(cluster, charge, retries=1).state, shop.orders()) == ("succeeded", [2])


@on(*DATABASES)
@pytest.mark.slow
def test_an_exception_after_the_block_neither_undoes_nor_repeats_it(shop, cluster, caplog):
    def charge():
        with current_run().transaction() as connection:
            shop.add(connection, 1)
        raise OSError("no receipt")

    assert perform(cluster, charge, retries=3).state == "succeeded"
    cluster.advance("20s")
    assert shop.orders() == [1]
    assert "raised after its transaction" in caplog.text


@on(*DATABASES)
def test_a_failed_commit_that_the_handler_swallows_is_no_success(shop, cluster):
    def charge():
        with suppress(Exception), current_run().transaction() as connection:
            shop.add(connection, current_run().attempt)
            if current_run().attempt == 1:
                connection.rollback()

    assert (perform(cluster, charge, retries=1).state, shop.orders()) == ("succeeded", [2])


@on(*DATABASES)
def test_a_handler_may_roll_back_by_raising_and_still_succeed(shop, cluster):
    def charge():
        with suppress(KeyError), current_run().transaction() as connection:
            shop.add(connection, 1)
            raise KeyError("already paid")

    assert (perform(cluster, charge).state, shop.orders()) == ("succeeded", [])


@on(*DATABASES)
def test_an_attempt_has_one_transaction(shop, cluster, caplog):
    def charge():
        for order in (1, 2):
            with current_run().transaction() as connection:
                shop.add(connection, order)

    assert (perform(cluster, charge).state, shop.orders()) == ("succeeded", [1])
    assert "only once" in caplog.text


@on(*DATABASES)
@pytest.mark.slow
def test_a_node_that_was_taken_for_dead_writes_nothing(shop, cluster):
    errors = []

    def charge():
        run = current_run()
        if run.attempt == 1:
            attempt_of(run).clock.wait(Event(), 30)
        try:
            with run.transaction() as connection:
                shop.add(connection, run.attempt)
        except LeaseLost as error:
            errors.append(error)
            raise

    app = cluster.app()
    handle = app.task(charge).enqueue()
    frozen = cluster.start(app)
    frozen.kill()
    cluster.start(app)
    cluster.advance("31s")
    assert shop.orders() == [2]
    frozen.frozen = False
    cluster.advance("5s")
    assert (len(errors), shop.orders(), handle.status()) == (1, [2], "succeeded")


def through_a_session(connection):
    with Session(bind=connection) as session:
        session.execute(text("SELECT 1"))
        session.rollback()


ENDINGS = {
    "commit": lambda connection: connection.commit(),
    "rollback": lambda connection: connection.rollback(),
    "close": lambda connection: connection.close(),
    "ROLLBACK": lambda connection: connection.exec_driver_sql("ROLLBACK"),
    "driver's rollback": lambda connection: connection.connection.rollback(),
    "session's rollback": through_a_session,
}


@on(*DATABASES)
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_transaction_that_the_handler_ends_commits_nothing(shop, cluster, ending):
    def charge():
        with current_run().transaction() as connection:
            shop.add(connection, 1)
            with suppress(Exception):
                ENDINGS[ending](connection)
            with suppress(Exception):
                shop.add(connection, 2)

    assert (perform(cluster, charge).state, shop.orders()) == ("failed", [])


@pytest.mark.parametrize(
    ("store_url", "statement"),
    [
        *((database, " commit") for database in DATABASES),
        ("postgresql", "END"),
        ("mysql", "BEGIN"),
        ("mysql", "DROP TABLE IF EXISTS absent"),
    ],
    indirect=["store_url"],
)
def test_a_statement_that_would_commit_is_refused(shop, cluster, statement):
    def charge():
        with current_run().transaction() as connection:
            shop.add(connection, 1)
            connection.exec_driver_sql("CREATE TEMPORARY TABLE scratch (id integer)")
            connection.exec_driver_sql(statement)

    run = perform(cluster, charge)
    assert (run.state, shop.orders()) == ("failed", [])
    assert f"{statement.split()[0].upper()} would commit without the run" in run.reason


@on("postgresql")
@pytest.mark.parametrize("statement", ["{}; COMMIT", "/* paid */ COMMIT", "{}; -- paid\nEND"])
def test_a_commit_is_refused_wherever_it_stands(shop, cluster, statement):
    def charge():
        with current_run().transaction() as connection:
            shop.add(connection, 1)
            connection.exec_driver_sql("SELECT '; COMMIT', $a$; COMMIT$a$ -- ; COMMIT")
            shop.add(connection, 2)
            reached.append(True)
            connection.exec_driver_sql(statement.format(shop.adding(3)))

    reached = []
    run = perform(cluster, charge)
    assert (run.state, shop.orders(), reached) == ("failed", [], [True])
    assert "would commit without the run" in run.reason


def postpone(shop, connection):
    raise RetryLater("1s")


AFTER_A_COMMIT = {
    "the end": lambda shop, connection: None,
    "a write": lambda shop, connection: shop.add(connection, 2),
    "an SQL error": lambda shop, connection: shop.add(connection, "NULL"),
    "RetryLater": postpone,
    "rollback": lambda shop, connection: connection.rollback(),
    "commit": lambda shop, connection: connection.commit(),
    "a raw close": lambda shop, connection: connection.connection.close(),
    "a raw close and a write": lambda shop, connection: (
        connection.connection.close(),
        shop.add(connection, 2),
    ),
}


@on(*DATABASES)
@pytest.mark.parametrize("then", AFTER_A_COMMIT)
def test_a_commit_through_the_driver_is_never_repeated(shop, cluster, then):
    def charge():
        with current_run().transaction() as connection:
            shop.add(connection, 1)
            connection.connection.commit()
            AFTER_A_COMMIT[then](shop, connection)

    run = perform(cluster, charge, retries=2)
    assert (run.state, run.attempt, shop.orders()) == ("failed", 1, [1])
    assert "its writes may have committed" in run.reason


@on("mysql")
@pytest.mark.parametrize("instead", [None, OSError("declined")])
def test_an_implicit_commit_fails_the_run_even_if_the_error_is_caught(shop, cluster, instead):
    def charge():
        with suppress(Exception), current_run().transaction() as connection:
            shop.add(connection, 1)
            # It commits, and then fails.
            connection.exec_driver_sql("PREPARE hidden FROM 'DROP TABLE absent'")
            connection.exec_driver_sql("EXECUTE hidden")
        if instead:
            raise instead

    run = perform(cluster, charge, retries=2)
    assert (run.state, run.attempt, shop.orders()) == ("failed", 1, [1])
    assert "its writes may have committed" in run.reason


@on("sqlite")
@pytest.mark.parametrize(
    ("commits", "expected"), [(False, ("succeeded", 2, [2])), (True, ("failed", 1, [1]))]
)
def test_a_constraint_that_rolls_back_is_told_from_a_commit(shop, cluster, commits, expected):
    def charge():
        with current_run().transaction() as connection:
            shop.add(connection, current_run().attempt)
            if commits:
                connection.connection.commit()
            if current_run().attempt == 1:
                connection.exec_driver_sql(shop.adding("NULL").replace("INTO", "OR ROLLBACK INTO"))

    run = perform(cluster, charge, retries=2)
    assert (run.state, run.attempt, shop.orders()) == expected


@on("postgresql", "mysql")
def test_a_lost_connection_is_retried(shop, cluster):
    def charge():
        with current_run().transaction() as connection:
            shop.add(connection, current_run().attempt)
            if current_run().attempt == 1:
                with suppress(Exception):
                    connection.connection.cursor().execute(
                        "KILL CONNECTION_ID()"
                        if shop.kind == "mysql"
                        else "SELECT pg_terminate_backend(pg_backend_pid())"
                    )

    assert (perform(cluster, charge, retries=1).state, shop.orders()) == ("succeeded", [2])


@on(*DATABASES)
def test_a_swallowed_sql_error_leaves_the_run_and_its_writes_together(shop, cluster):
    def charge():
        with current_run().transaction() as connection:
            shop.add(connection, 1)
            with suppress(DBAPIError):
                shop.add(connection, "NULL")

    # Only PostgreSQL gives up the whole transaction for one statement.
    expected = ("failed", []) if shop.kind == "postgresql" else ("succeeded", [1])
    assert (perform(cluster, charge).state, shop.orders()) == expected


@on(*DATABASES)
def test_a_savepoint_contains_an_sql_error(shop, cluster):
    def charge():
        with current_run().transaction() as connection:
            shop.add(connection, 1)
            with suppress(DBAPIError), connection.begin_nested():
                shop.add(connection, 2)
                shop.add(connection, "NULL")

    assert (perform(cluster, charge).state, shop.orders()) == ("succeeded", [1])


@pytest.mark.slow
@on("postgresql", "mysql")
def test_a_swallowed_deadlock_does_not_complete_the_run(shop):
    app, both = Scheduler(shop.url, namespace=shop.namespace), Barrier(2, timeout=30)
    accounts = f"accounts_{shop.namespace}"
    with shop.engine.begin() as connection:
        connection.exec_driver_sql(f"CREATE TABLE {accounts} (id integer PRIMARY KEY)")
        connection.exec_driver_sql(f"INSERT INTO {accounts} VALUES (0), (1)")

    @app.task(retries=0)
    def transfer(side: int):
        lock = text(f"SELECT id FROM {accounts} WHERE id = :id FOR UPDATE")
        with current_run().transaction() as connection:
            shop.add(connection, side)
            connection.execute(lock, {"id": side})
            both.wait()
            with suppress(DBAPIError):
                connection.execute(lock, {"id": 1 - side})
            with suppress(DBAPIError):
                shop.add(connection, side + 10)

    with app:
        handles = [transfer.enqueue(side) for side in (0, 1)]
        wait_for(lambda: {each.status() for each in handles} == {"succeeded", "failed"}, "one each")
    winner = [each.status() for each in handles].index("succeeded")
    assert shop.orders() == [winner, winner + 10]


@pytest.mark.slow
@on("mysql")
@pytest.mark.parametrize("way", ["swallowed", "through the driver"])
def test_a_deadlock_is_retried_though_the_server_ends_the_transaction(shop, way):
    app, both = Scheduler(shop.url, namespace=shop.namespace), Barrier(2, timeout=30)
    accounts = f"accounts_{shop.namespace}"
    with shop.engine.begin() as connection:
        connection.exec_driver_sql(f"CREATE TABLE {accounts} (id integer PRIMARY KEY)")
        connection.exec_driver_sql(f"INSERT INTO {accounts} VALUES (0), (1)")

    @app.task(retries=1, backoff="1ms")
    def transfer(side: int):
        lock = f"SELECT id FROM {accounts} WHERE id = %s FOR UPDATE"
        with current_run().transaction() as connection:
            shop.add(connection, side)
            if current_run().attempt == 1:
                connection.exec_driver_sql(lock, (side,))
                both.wait()
                if way == "swallowed":
                    with suppress(DBAPIError):
                        connection.exec_driver_sql(lock, (1 - side,))
                else:
                    connection.connection.cursor().execute(lock, (1 - side,))

    with app:
        for handle in [transfer.enqueue(side) for side in (0, 1)]:
            handle.result("30s")
    assert (sorted(run.attempt for run in app.admin.runs()), shop.orders()) == ([1, 2], [0, 1])


def write():
    with current_run().transaction():
        pass


def annotated() -> int:
    write()
    return 7


def unannotated():
    with current_run().transaction():
        return 7 if current_run().attempt else None


def returning_early():
    with current_run().transaction():
        if current_run().attempt:
            return
    write()


def passing_none_on() -> "None":
    return write()


@on("sqlite")
@pytest.mark.parametrize("handler", [annotated, unannotated])
def test_a_result_that_was_not_kept_is_not_given_as_none(cluster, handler):
    app = cluster.app()
    task = app.task(handler)
    handle, batch = task.enqueue(), app.batch([task.prepare()])
    cluster.start(app)
    cluster.advance("2s")
    assert (handle.status(), batch.succeeded) == ("succeeded", 1)
    for read in (handle.result, lambda: list(batch.results())):
        with pytest.raises(RunFailed, match=r"succeeded.*result was not kept: transaction\(\)"):
            read()


@on("sqlite")
@pytest.mark.parametrize("handler", [write, returning_early, passing_none_on])
def test_a_task_that_returns_nothing_can_be_waited_for(cluster, handler):
    app = cluster.app()
    handle = app.task(handler).enqueue()
    cluster.start(app)
    assert handle.result() is None


@on(*DATABASES)
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.slow
def test_an_orm_session_and_a_follow_up_share_the_transaction(shop, cluster, fails):
    class Order:
        pass

    mapping = Table(shop.table.name, MetaData(), Column("id", Integer, primary_key=True))
    registry().map_imperatively(Order, mapping)
    app = cluster.app()

    @app.task(retries=0)
    def charge():
        with current_run().transaction() as connection:
            with Session(bind=connection) as session:
                session.add(Order(id=1))
                session.commit()
            charge.using(key=1, delay="1h", connection=connection).enqueue()
            if fails:
                raise OSError("declined")

    charge.using(key=1).enqueue()
    cluster.start(app)
    states = sorted(run.state for run in cluster.admin.runs())
    assert (states, shop.orders()) == (
        (["failed"], []) if fails else (["pending", "succeeded"], [1])
    )


@pytest.mark.parametrize(
    ("ending", "orders"), [("left open", [1]), ("closed", [1]), ("closed by an error", [])]
)
@on("sqlite")
def test_an_orm_session_needs_no_flush(shop, cluster, ending, orders):
    class Order:
        pass

    mapping = Table(shop.table.name, MetaData(), Column("id", Integer, primary_key=True))
    registry().map_imperatively(Order, mapping)

    def charge():
        with current_run().transaction() as connection:
            if ending == "left open":
                Session(bind=connection).add(Order(id=1))
                return
            with suppress(KeyError), Session(bind=connection) as session:
                session.add(Order(id=1))
                if ending == "closed by an error":
                    raise KeyError

    assert (perform(cluster, charge).state, shop.orders()) == ("succeeded", orders)


@on(*DATABASES)
@pytest.mark.slow
def test_calls_inside_the_block_are_part_of_it_unasked(shop):
    app, yearly = Scheduler(shop.url, namespace=shop.namespace), Cron("0 0 1 1 *")

    @app.task
    def remind():
        pass

    @app.task(retries=1, backoff="1ms")
    def charge():
        attempt = current_run().attempt
        with current_run().transaction():
            remind.using(key=attempt, delay="1h").enqueue()
            remind.schedule(yearly, key=attempt)
            assert remind.unschedule(f"old {attempt}")
            if attempt == 1:
                raise OSError("declined")

    remind.schedule_many((yearly, f"old {attempt}", ()) for attempt in (1, 2))
    with app:
        charge.enqueue().result("30s")
    assert [run.key for run in app.admin.runs(state="pending")] == ["2"]
    assert [each.key for each in remind.schedules()] == ["2", "old 1"]


@on(*DATABASES)
@pytest.mark.slow
def test_a_scheduled_job_has_one_too(shop, cluster):
    app = cluster.app()

    @app.cron("*/5 * * * * *")
    def bill():
        with current_run().transaction() as connection:
            shop.add(connection, current_run().due.second)

    cluster.advance("1s")
    cluster.start(app)
    cluster.advance("15s")
    assert shop.orders() == [5, 10, 15]
    assert cluster.history() == [(5, "succeeded"), (10, "succeeded"), (15, "succeeded")]


@pytest.mark.parametrize("any_store_url", ["memory", "redis", "zookeeper"], indirect=True)
@pytest.mark.slow
def test_a_store_that_is_not_sql_refuses(any_store_url, namespace):
    app = Scheduler(any_store_url, namespace=namespace)

    @app.task(retries=0)
    def charge():
        with current_run().transaction():
            pass

    with app, pytest.raises(RunFailed, match=f"{ConfigError.__name__}.*SQL"):
        charge.enqueue().result("30s")


@on("postgresql")
@pytest.mark.slow
def test_a_handler_that_waits_for_its_turn_can_be_cancelled_and_the_next_gets_it(shop):
    app = Scheduler(shop.url, namespace=shop.namespace, max_transactions=1)
    asked, inside, may_leave = [], [], Event()

    @app.task
    def charge(order: int):
        asked.append(order)
        with current_run().transaction() as connection:
            inside.append(order)
            may_leave.wait(30)
            shop.add(connection, order)

    with app, app.admin as admin:
        handles = [charge.enqueue(1)]
        wait_for(lambda: inside, "the first to begin")
        handles += [charge.enqueue(2), charge.enqueue(3)]
        wait_for(lambda: len(asked) == 3, "the others to ask")
        admin.cancel(handles[1].id)
        wait_for(lambda: admin.runs(state="cancelled"), "the second to give up")
        assert inside == [1]
        may_leave.set()
        handles[2].result(timeout=30)
    assert shop.orders() == [1, 3]


@on("postgresql")
@pytest.mark.slow
def test_a_block_that_waits_for_a_result_lends_its_turn(shop):
    app = Scheduler(shop.url, namespace=shop.namespace, max_transactions=1)
    is_inside = Event()

    @app.task
    def charge():
        is_inside.wait(30)
        with current_run().transaction() as connection:
            shop.add(connection, 1)

    @app.task
    def check_out():
        charged = charge.enqueue()
        with current_run().transaction() as connection:
            is_inside.set()
            charged.result(timeout=30)
            shop.add(connection, 2)

    with app:
        check_out.enqueue().result(timeout=30)
    assert shop.orders() == [1, 2]


@on("postgresql")
@pytest.mark.slow
@pytest.mark.matrix
def test_the_timeout_leaves_out_the_wait_for_a_turn(shop):
    app = Scheduler(shop.url, namespace=shop.namespace, max_transactions=1)
    has_asked, is_inside, may_leave = Event(), Event(), Event()

    @app.task
    def hold():
        with current_run().transaction():
            is_inside.set()
            may_leave.wait(30)

    @app.task(timeout="2s", retries=0)
    def charge():
        has_asked.set()
        with current_run().transaction() as connection:
            shop.add(connection, 1)

    @app.task(timeout="2s", retries=0)
    def hang():
        current_run().sleep("1h")

    with app:
        hold.enqueue()
        assert is_inside.wait(30)
        charged = charge.enqueue()
        assert has_asked.wait(30)
        # It starts later, so by its end the other's timeout would have passed too.
        with pytest.raises(RunFailed, match="timed out"):
            hang.enqueue().result(timeout=30)
        may_leave.set()
        charged.result(timeout=30)
    assert shop.orders() == [1]
