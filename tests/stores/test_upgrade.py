"""Upgrading a store from format 1, whose nodes cannot share it with later ones."""

import logging
import re
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from urllib.parse import urlsplit

import psycopg
import pytest

from onbeat import Admin, Scheduler, StoreError
from onbeat._core.errors import FormatTooNew, FormatTooOld, UpgradeBlocked
from onbeat.stores import open_locks, open_store
from onbeat.stores.lock_protocol import LockOptions
from onbeat.stores.protocols import FORMAT, StoreOptions
from onbeat.stores.sql import tables
from tests.stores import test_migrations
from tests.stores.test_migrations import (
    GRANTS,
    columns,
    connect,
    migrate,
    migrate_together,
    on_sql_servers,
    on_sql_stores,
    query,
    run_a_task,
    run_script,
    script_for,
)
from tests.support import format_1
from tests.support.format_1 import old_node, old_release
from tests.support.servers import PgBouncer
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow
on_postgres = pytest.mark.parametrize("store_url", ["postgresql"], indirect=True)
empty_url = test_migrations.empty_url

INDEXES = "SELECT indexname, indexdef FROM pg_indexes WHERE tablename ~ '^onbeat_' ORDER BY 1"


@pytest.fixture
def old_url(empty_url, namespace):
    format_1.create(empty_url, namespace)
    return empty_url


def opened(url, namespace, deadline=5, clock=None):
    return closing(open_store(url, StoreOptions(namespace, deadline, clock)))


def format_of(url, namespace):
    with opened(url, namespace) as store:
        return store.stored_format()


def states(store):
    return {node.id.partition("/")[0]: node.state for node in store.members().nodes}


def enqueue_as_old(url, namespace, connection=None):
    with old_release():
        app = Scheduler(url, namespace=namespace)
        with app.admin:
            return app.task(name="task")(lambda: "done").using(connection=connection).enqueue().id


@contextmanager
def before_each_step(action):
    """Call `action` with each step's line of progress, in the thread that upgrades."""

    def on_record(record):
        if record.getMessage().startswith("upgrading, step"):
            action(record.getMessage())
        return True

    log = logging.getLogger("onbeat")
    level = log.level
    log.setLevel(logging.INFO)
    log.addFilter(on_record)
    try:
        yield
    finally:
        log.removeFilter(on_record)
        log.setLevel(level)


class TestOldNodes:
    @pytest.mark.every_store
    def test_a_new_node_waits_for_them_and_then_upgrades(self, empty_url, namespace, caplog):
        format_1.create(empty_url, namespace, old_node(), old_node("lapsed", timeout=0))
        run_id = enqueue_as_old(empty_url, namespace)
        with pytest.raises(UpgradeBlocked, match=r"1 live node .*: old/0123456789 .*stop every"):
            migrate(empty_url, namespace)

        now = time.time_ns() // 1_000_000
        app = Scheduler(empty_url, namespace=namespace, node_timeout="2s", node_name="new")
        task = app.task(name="task")(lambda: "done")
        with opened(empty_url, namespace, clock=lambda: now) as store:
            app._store_handle.opened = store
            with app:
                (said,) = caplog.messages
                assert "waits to upgrade the store" in said
                assert "old/0123456789" in said
                assert store.stored_format() == 1
                now += 2 * format_1.LONG_LEASE
                wait_for(lambda: store.stored_format() == FORMAT, "the upgrade")
                assert task.handle(run_id).result(30) == "done"
                assert states(store) == {"old": "dead", "lapsed": "dead", "new": "alive"}

    @on_sql_stores
    def test_those_of_any_namespace_count_on_sql(self, empty_url, namespace):
        format_1.create(empty_url, "other", old_node())
        with pytest.raises(UpgradeBlocked, match="old/0123456789 in namespace 'other'"):
            migrate(empty_url, namespace)

    @on_sql_stores
    @pytest.mark.every_store
    def test_one_that_was_frozen_cannot_go_on_or_rejoin(self, empty_url, namespace):
        frozen = old_node(timeout=0)
        with opened(empty_url, namespace) as old:
            with old_release():
                old.join(frozen)
            migrate(empty_url, namespace)
            with old_release():
                assert not old.renew(frozen).alive
                with pytest.raises(StoreError, match=r"upgrade.onbeat"):
                    old.join(old_node("again"))
            assert states(old) == {"old": "dead"}

    @pytest.mark.parametrize("store_url", ["redis", "zookeeper"], indirect=True)
    def test_outside_sql_a_join_looks_at_the_format(self, old_url, namespace):
        with opened(old_url, namespace) as old:
            with old_release():
                old.join(old_node(timeout=0))
            migrate(old_url, namespace)
            with old_release(), pytest.raises(FormatTooNew):
                old.join(old_node("again"))

    @pytest.mark.parametrize("store_url", ["redis"], indirect=True)
    def test_on_redis_one_that_slips_in_is_ended_by_any_new_node(self, old_url, namespace):
        with opened(old_url, namespace) as store:
            store.migrate()
            for name, beat in (("first", store.join), ("second", store.renew)):
                format_1.join_on_redis(old_url, namespace, old_node(name), store.members().now)
                assert beat(old_node("new")).alive
                assert states(store)[name] == "dead"

    @pytest.mark.parametrize("store_url", ["mysql"], indirect=True)
    def test_with_no_lock_one_that_joins_midway_fails_the_upgrade(self, old_url, namespace):
        def join(step):
            if "step 1 " in step:
                format_1.create(old_url, namespace, old_node())

        with before_each_step(join), pytest.raises(StoreError, match="stop_old_nodes"):
            migrate(old_url, namespace)
        assert format_of(old_url, namespace) == 1


class TestTheUpgrade:
    def test_many_may_race(self, old_url, namespace, caplog):
        caplog.set_level(logging.INFO, "onbeat")
        assert migrate_together(old_url, namespace) == {FORMAT}
        assert sum(text.startswith("upgraded ") for text in caplog.messages) == 1

    @pytest.mark.every_store
    def test_reading_says_that_it_is_needed_and_changes_nothing(self, old_url, namespace):
        with Admin(old_url, namespace=namespace) as admin:
            for read in (admin.jobs, admin.nodes, admin.runs):
                with pytest.raises(FormatTooOld, match=r"in format 1.*`onbeat migrate`"):
                    read()
            with suppress(FormatTooOld):
                admin.namespaces()
            (finding,) = admin.doctor()
            assert (finding.code, finding.severity) == ("schema-older", "error")
            assert format_of(old_url, namespace) == 1
            admin.migrate()
            assert admin.jobs() == []

    @on_sql_stores
    @pytest.mark.every_store
    def test_it_may_be_cut_off_before_any_step(self, old_url, namespace):
        run_id = enqueue_as_old(old_url, namespace)
        cut_at = set()

        def cut_off(step):
            if step not in cut_at:
                cut_at.add(step)
                # The connection is then closed with no rollback, as by a kill.
                raise KeyboardInterrupt

        with before_each_step(cut_off):
            while format_of(old_url, namespace) == 1:
                with suppress(KeyboardInterrupt):
                    migrate(old_url, namespace)
        assert len(cut_at) == len(tables._steps(urlsplit(old_url).scheme, 1, "0")[2])
        with opened(old_url, namespace) as store:
            assert store.run(run_id).state == "pending"
        assert ("onbeat_history_blocks", "ids") in columns(old_url)

    @on_postgres
    def test_a_slow_one_outlasts_the_deadlines(self, old_url, namespace, monkeypatch):
        # The longest deadline is then a second, and the usual `statement_timeout` two.
        for module in ("database", "postgres.database"):
            monkeypatch.setattr(f"onbeat.stores.sql.{module}.BULK_DEADLINE_FACTOR", 1)
        slow = tables._step_text("postgresql", 2) + "SELECT pg_sleep(2.1);"
        monkeypatch.setattr(tables, "_step_text", lambda *_: slow)
        with opened(old_url, namespace, deadline=1) as store:
            assert store.migrate() == FORMAT

    @pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
    def test_the_node_that_does_it_is_not_stalled_meanwhile(self, old_url, namespace):
        app, overdue = Scheduler(old_url, namespace=namespace), []

        def look(_):
            overdue.append(app._threads._node.heartbeat.progress_at < time.monotonic())

        with before_each_step(look), app:
            assert app._threads._node.heartbeat.progress_at < time.monotonic() + 60
        assert set(overdue) == {False}

    @pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
    def test_on_sqlite_it_is_part_of_a_callers_transaction(self, empty_url, namespace):
        format_1.create(empty_url, namespace, old_node())
        app = Scheduler(empty_url, namespace=namespace)
        with app.admin, connect(empty_url) as connection:
            enqueue = app.task(name="task")(lambda: None).using(connection=connection).enqueue
            connection.execute("BEGIN IMMEDIATE")
            with pytest.raises(UpgradeBlocked, match="old/0123456789"):
                enqueue()
            connection.execute("UPDATE onbeat_nodes SET state = 'left'")
            connection.commit()
            for end, expected in ((connection.rollback, 1), (connection.commit, FORMAT)):
                connection.execute("BEGIN IMMEDIATE")
                enqueue()
                end()
                assert format_of(empty_url, namespace) == expected
            assert len(app.admin.runs(state="pending")) == 1


@on_postgres
class TestOnPostgres:
    def test_it_waits_for_an_open_enqueue_and_holds_up_no_other(self, old_url, namespace):
        waiting = "SELECT FROM pg_stat_activity WHERE query ~ '^\\s*SELECT virtualtransaction'"
        with psycopg.connect(old_url) as open_one, ThreadPoolExecutor(1) as thread:
            enqueue_as_old(old_url, namespace, open_one)
            with opened(old_url, namespace, deadline=1) as store:
                blocker = f"process {open_one.info.backend_pid}"
                with pytest.raises(UpgradeBlocked, match=blocker):
                    store.migrate()
            with opened(old_url, namespace, deadline=60) as store:
                upgrade = thread.submit(store.migrate)
                wait_for(lambda: query(old_url, waiting), "the upgrade to wait")
                run_script(old_url, "BEGIN; LOCK onbeat_runs IN ROW EXCLUSIVE MODE NOWAIT; COMMIT")
                open_one.execute("SELECT FROM onbeat_nodes")
                open_one.commit()
                assert upgrade.result() == FORMAT
        assert query(old_url, "SELECT job FROM onbeat_runs") == [("task",)]

    def test_through_a_pooler_in_the_second_schema_of_a_path(self, empty_url, postgres, namespace):
        run_script(empty_url, "CREATE SCHEMA first; CREATE SCHEMA jobs")
        format_1.create(f"{empty_url}?schema=jobs", namespace)
        with PgBouncer(postgres) as pooler:
            url = pooler.before(f"{empty_url}?options=-csearch_path%3Dfirst,jobs")
            run_a_task(url, namespace)
        ours = "SELECT DISTINCT schemaname FROM pg_tables WHERE tablename ~ '^onbeat_'"
        assert query(empty_url, ours) == [("jobs",)]
        assert query(empty_url, "SELECT version FROM jobs.onbeat_format") == [(FORMAT,)]

    def test_the_script_keeps_to_its_schema_and_a_repeat_takes_no_lock(self, old_url, namespace):
        url, in_public = f"{old_url}?schema=jobs", query(old_url, INDEXES)
        run_script(old_url, "CREATE SCHEMA jobs")
        format_1.create(url, namespace)
        run_script(old_url, script_for(url))
        indexes = query(old_url, INDEXES)
        assert [each for each in indexes if " public." in each[1]] == in_public
        assert "node IS NULL" in dict(set(indexes) - set(in_public))["onbeat_runs_by_job"]
        with psycopg.connect(old_url) as open_one, psycopg.connect(old_url) as migration:
            open_one.execute("LOCK jobs.onbeat_runs IN ROW EXCLUSIVE MODE")
            migration.execute("SET lock_timeout = '7s'")
            migration.execute(script_for(url))
            assert migration.execute("SHOW lock_timeout").fetchone() == ("7s",)


@on_sql_stores
@pytest.mark.every_store
def test_the_script_refuses_old_nodes_upgrades_and_spares_new_ones(empty_url, namespace, capfd):
    format_1.create(empty_url, namespace, old_node(), old_node("lapsed", timeout=0))
    script = script_for(empty_url)
    with pytest.raises((sqlite3.Error, psycopg.Error, subprocess.CalledProcessError)) as caught:
        run_script(empty_url, script)
    assert "old node" in f"{caught.value} {capfd.readouterr().err}".replace("_", " ")
    assert format_of(empty_url, namespace) == 1

    format_1.stop(empty_url, namespace, old_node())
    run_script(empty_url, script)
    assert format_of(empty_url, namespace) == FORMAT
    with opened(empty_url, namespace) as store:
        store.join(old_node("new", timeout=0))
        run_script(empty_url, script)
        assert states(store) == {"old": "left", "lapsed": "dead", "new": "alive"}


@on_sql_servers
@pytest.mark.every_store
class TestAnAccountWithTheGrantsOfFormat1:
    accounts = test_migrations.TestAnAccountThatMayNotCreateTables
    owner_url, role, limited_url = accounts.owner_url, accounts.role, accounts.limited_url

    def test_it_is_told_what_is_left_to_do(self, old_url, limited_url, role, namespace):
        grants = GRANTS[urlsplit(old_url).scheme].format(role=role).splitlines()
        on_new_tables = [line for line in grants if re.search("_(blocks|limits|turns) ", line)]
        run_script(old_url, open_locks(old_url, LockOptions()).migration_script())
        run_script(old_url, "\n".join(line for line in grants if line not in on_new_tables))
        with pytest.raises(StoreError, match=r"in format 1.* owner run `onbeat migrate`"):
            migrate(limited_url, namespace)

        run_script(old_url, script_for(old_url))
        if old_url.startswith("mysql:"):
            with pytest.raises(StoreError, match=r"grant .* on onbeat_history_blocks"):
                migrate(limited_url, namespace)
            with opened(limited_url, namespace) as store, pytest.raises(StoreError, match="grant"):
                store.join(old_node("new"))
            run_script(old_url, "\n".join(on_new_tables))
        assert migrate(limited_url, namespace) == FORMAT
        for table in ("history_blocks", "limits", "turns"):
            run_script(limited_url, f"DELETE FROM onbeat_{table}")
        run_a_task(limited_url, namespace)
