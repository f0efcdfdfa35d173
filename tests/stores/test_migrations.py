"""Creating a store, upgrading it, and refusing one that is too new."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Barrier

import psycopg
import pytest
import redis
from sqlalchemy import TableClause

from onbeat import Admin, Scheduler, StoreError
from onbeat.model.errors import FormatTooNew
from onbeat.stores import formats, open_store
from onbeat.stores.protocols import StoreOptions
from onbeat.stores.sql import schema, tables
from tests.support.waiting import wait_for

RACERS = 12
FORMAT = formats.FORMAT
GRANTS = """
GRANT SELECT ON onbeat_format TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON onbeat_namespaces, onbeat_nodes, onbeat_manifests,
    onbeat_declarations, onbeat_jobs, onbeat_runs, onbeat_history TO {role};
GRANT USAGE ON SEQUENCE onbeat_tokens TO {role};
"""

on_sql_stores = pytest.mark.parametrize("store_url", ["sqlite", "postgresql"], indirect=True)


@pytest.fixture
def empty_url(store_url, request):
    """A store that nothing has used. On Redis, each namespace has a format of its own."""
    if store_url.startswith("postgresql:"):
        return request.getfixturevalue("postgres").create_database()
    return store_url


def connect(url):
    if url.startswith("sqlite:"):
        return closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None))
    return psycopg.connect(url, autocommit=True)


def query(url, statement):
    with connect(url) as connection:
        return connection.execute(statement).fetchall()


def run_script(url, script):
    with connect(url) as connection:
        getattr(connection, "executescript", connection.execute)(script)


def columns(url):
    if url.startswith("sqlite:"):
        listing = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c"
    else:
        listing = (
            "SELECT table_name, column_name FROM information_schema.columns "
            "WHERE table_schema = 'public'"
        )
    return set(query(url, listing))


def stamp(url, namespace, version, oldest_reader):
    """Leave the mark of a later release."""
    if url.startswith("redis:"):
        with redis.Redis.from_url(url) as client:
            fields = {"format": version, "oldest_reader": oldest_reader}
            client.hset(f"onbeat:{{{namespace}}}:meta", mapping=fields)
    else:
        run_script(
            url, f"UPDATE onbeat_format SET version = {version}, oldest_reader = {oldest_reader}"
        )


def migrate(url, namespace):
    with Admin(url, namespace=namespace) as admin:
        return admin.migrate()


def migrate_together(url, namespace):
    start = Barrier(RACERS, timeout=60)

    def race(_):
        with Admin(url, namespace=namespace) as admin:
            start.wait()
            return admin.migrate()

    with ThreadPoolExecutor(RACERS) as threads:
        return set(threads.map(race, range(RACERS)))


def script_for(url):
    return open_store(url, StoreOptions()).migration_script()


def run_a_job(url, namespace):
    app = Scheduler(url, namespace=namespace)
    app.every("100ms", name="job")(lambda: None)
    earlier = app.admin.runs(state="succeeded", limit=1)
    with app:
        wait_for(lambda: app.admin.runs(state="succeeded", limit=1) != earlier, "a run to succeed")


class TestCreation:
    def test_many_connections_may_race(self, empty_url, namespace):
        assert migrate_together(empty_url, namespace) == {FORMAT}
        run_a_job(empty_url, namespace)

    @on_sql_stores
    def test_the_tables_are_as_the_statements_expect(self, empty_url, namespace):
        migrate(empty_url, namespace)
        described = [each for each in vars(tables).values() if isinstance(each, TableClause)]
        if empty_url.startswith("postgresql:"):
            described.remove(tables.counters)
        expected = {(table.name, column.name) for table in described for column in table.c}
        assert columns(empty_url) == expected | {("onbeat_format", "id")}

    @on_sql_stores
    def test_the_script_does_all_that_first_use_would(self, empty_url, namespace):
        for _ in range(2):
            run_script(empty_url, script_for(empty_url))
        versions = query(empty_url, "SELECT version, oldest_reader FROM onbeat_format")
        assert versions == [(FORMAT, formats.OLDEST_READER)]
        run_a_job(empty_url, namespace)


class TestAnAccountThatMayNotCreateTables:
    @pytest.fixture
    def owner_url(self, postgres):
        return postgres.create_database()

    @pytest.fixture
    def limited_url(self, postgres, owner_url, namespace):
        run_script(
            owner_url,
            f"CREATE ROLE {namespace} LOGIN PASSWORD '{postgres.password}';"
            "REVOKE CREATE ON SCHEMA public FROM PUBLIC",
        )
        return owner_url.replace(f"//{postgres.user}:", f"//{namespace}:")

    def test_it_is_told_how_to_get_them(self, limited_url, owner_url):
        with Admin(limited_url) as admin, pytest.raises(StoreError) as caught:
            admin.jobs()
        assert "permission denied" in str(caught.value)
        assert "`onbeat migrate`" in str(caught.value)
        assert columns(owner_url) == set()

    def test_it_is_told_which_rights_it_lacks(self, limited_url, owner_url):
        run_script(owner_url, script_for(owner_url))
        with Admin(limited_url) as admin, pytest.raises(StoreError) as caught:
            admin.jobs()
        assert "SELECT, INSERT, UPDATE and DELETE" in str(caught.value)

    def test_plain_rights_are_enough_once_they_exist(
        self, limited_url, owner_url, namespace, caplog
    ):
        run_script(owner_url, script_for(owner_url) + GRANTS.format(role=namespace))
        run_a_job(limited_url, namespace)
        with closing(open_store(limited_url, StoreOptions(namespace))) as store:
            store.compact()
            store.forget_nodes([node.id for node in store.members().nodes])
            assert store.members().nodes == []
            assert store.prune_history(2**60, 1000) > 0
        assert [text for text in caplog.messages if "skipped its window" not in text] == []


class TestALaterFormat:
    def test_one_that_is_too_new_is_refused(self, empty_url, namespace):
        migrate(empty_url, namespace)
        stamp(empty_url, namespace, FORMAT + 2, oldest_reader=FORMAT + 1)
        app = Scheduler(empty_url, namespace=namespace)
        with app.admin as admin:
            for use in (admin.jobs, admin.migrate, app.start, app.run):
                with pytest.raises(FormatTooNew, match=f"format {FORMAT + 2}.*upgrade onbeat"):
                    use()

    def test_one_that_is_compatible_is_used_and_left_as_it_is(self, empty_url, namespace):
        migrate(empty_url, namespace)
        stamp(empty_url, namespace, FORMAT + 1, oldest_reader=FORMAT)
        run_a_job(empty_url, namespace)
        assert migrate(empty_url, namespace) == FORMAT + 1


@on_sql_stores
class TestALaterStep:
    @pytest.fixture
    def add_step(self, monkeypatch):
        def add(text):
            released = schema._step_text
            monkeypatch.setattr(formats, "FORMAT", FORMAT + 1)
            monkeypatch.setattr(
                schema,
                "_step_text",
                lambda dialect, number: text if number > FORMAT else released(dialect, number),
            )

        return add

    def test_it_applies_once_and_keeps_the_data(self, empty_url, namespace, add_step, monkeypatch):
        run_a_job(empty_url, namespace)
        history = query(empty_url, "SELECT * FROM onbeat_history ORDER BY id")
        add_step(
            "ALTER TABLE onbeat_jobs ADD COLUMN upgrades integer NOT NULL DEFAULT 0;"
            "UPDATE onbeat_jobs SET upgrades = upgrades + 1;"
        )

        assert migrate_together(empty_url, namespace) == {FORMAT + 1}
        assert migrate(empty_url, namespace) == FORMAT + 1

        assert query(empty_url, "SELECT name, upgrades FROM onbeat_jobs") == [("job", 1)]
        assert query(empty_url, "SELECT * FROM onbeat_history ORDER BY id") == history
        # The release before it carries on, as it must in a rolling deploy.
        monkeypatch.undo()
        run_a_job(empty_url, namespace)

    def test_one_that_fails_changes_nothing(self, empty_url, namespace, add_step):
        migrate(empty_url, namespace)
        before = columns(empty_url)
        add_step("ALTER TABLE onbeat_jobs ADD COLUMN note text; SELECT * FROM no_such_table;")

        with pytest.raises(StoreError, match="no_such_table"):
            migrate(empty_url, namespace)

        assert columns(empty_url) == before
        assert query(empty_url, "SELECT version FROM onbeat_format") == [(FORMAT,)]
