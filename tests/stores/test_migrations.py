"""Creating a store, upgrading it, and refusing one that is too new."""

import json
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Barrier
from urllib.parse import urlsplit

import psycopg
import pytest
import redis
from sqlalchemy import TableClause

from onbeat import Admin, Scheduler, StoreError
from onbeat._core.errors import FormatTooNew
from onbeat.stores import open_locks, open_store, protocols
from onbeat.stores.lock_protocol import LockOptions
from onbeat.stores.protocols import StoreOptions
from onbeat.stores.sql import tables
from scripts import system_packages
from tests.support.servers import HOST, mysql, zookeeper
from tests.support.waiting import wait_for

RACERS = 12
FORMAT = protocols.FORMAT
GRANTS = {
    "postgresql": """
GRANT SELECT ON onbeat_format TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON onbeat_namespaces, onbeat_nodes, onbeat_manifests,
    onbeat_declarations, onbeat_jobs, onbeat_notes, onbeat_runs, onbeat_history TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON onbeat_history_blocks TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON onbeat_limits TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON onbeat_turns TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON shedlock TO {role};
GRANT USAGE ON SEQUENCE onbeat_tokens TO {role};
""",
    "mysql": """
GRANT SELECT ON onbeat_format TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON onbeat_namespaces TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON onbeat_nodes TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON onbeat_manifests TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON onbeat_declarations TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON onbeat_jobs TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON onbeat_notes TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON onbeat_runs TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON onbeat_history TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON onbeat_history_blocks TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON onbeat_limits TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON onbeat_turns TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON onbeat_counters TO {role};
GRANT SELECT, INSERT, UPDATE, DELETE ON shedlock TO {role};
""",
}

on_sql_servers = pytest.mark.parametrize("store_url", ["postgresql", "mysql"], indirect=True)
on_sql_stores = pytest.mark.parametrize(
    "store_url", ["sqlite", "postgresql", "mysql"], indirect=True
)


@pytest.fixture
def empty_url(store_url, sql_server):
    """A store that nothing has used. Outside SQL, each namespace has a format of its own."""
    return sql_server.create_database() if sql_server else store_url


def connect(url):
    if url.startswith("sqlite:"):
        return closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None))
    if url.startswith("mysql:"):
        return mysql.connect(url)
    return psycopg.connect(url, autocommit=True)


def query(url, statement):
    with connect(url) as connection, closing(connection.cursor()) as cursor:
        cursor.execute(statement)
        return list(cursor.fetchall())


def run_script(url, script):
    if url.startswith("mysql:"):
        run_mariadb_client(urlsplit(url), script)
        return
    with connect(url) as connection:
        getattr(connection, "executescript", connection.execute)(script)


def run_mariadb_client(url, script):
    command = [
        system_packages.locate_mariadb_tool("mariadb"),
        *("--no-defaults", f"--host={url.hostname}", f"--port={url.port or 3306}"),
        *(f"--user={url.username}", f"--password={url.password}", url.path[1:]),
    ]
    subprocess.run(command, input=script, text=True, check=True)


def columns(url):
    if url.startswith("sqlite:"):
        listing = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c"
    else:
        here = "database()" if url.startswith("mysql:") else "'public'"
        listing = (
            "SELECT table_name, column_name FROM information_schema.columns "
            f"WHERE table_schema = {here}"
        )
    return set(query(url, listing))


def set_format(url, namespace, version, oldest_reader):
    """Leave the mark of a later release."""
    if url.startswith("redis:"):
        with redis.Redis.from_url(url) as client:
            fields = {"format": version, "oldest_reader": oldest_reader}
            client.hset(f"onbeat:{{{namespace}}}:meta", mapping=fields)
    elif url.startswith("zookeeper:"):
        with zookeeper.connect(url) as client:
            path = f"/onbeat/{namespace}/head"
            fields = {"format": version, "oldest_reader": oldest_reader}
            client.set(path, json.dumps(json.loads(client.get(path)[0]) | fields).encode())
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
    parts = open_store(url, StoreOptions()), open_locks(url, LockOptions())
    return "".join(part.migration_script() for part in parts)


def run_a_job(url, namespace):
    app = Scheduler(url, namespace=namespace)
    app.every("100ms", name="job")(lambda: None)
    earlier = app.admin.runs(state="succeeded", limit=1)
    with app:
        wait_for(lambda: app.admin.runs(state="succeeded", limit=1) != earlier, "a run to succeed")


def run_a_task(url, namespace):
    app = Scheduler(url, namespace=namespace)
    task = app.task(name="task", concurrency=1, lock=app.lock("task"))(lambda: "done")
    with app:
        for key in ("moved", "moved", "cancelled"):
            task.using(key=key, delay="1h").enqueue()
        handle = task.using(key="moved", on_conflict="keep").enqueue()
        assert task.cancel("cancelled")
        assert task.reschedule("moved", delay=0)
        assert handle.result(30) == "done"


class TestCreation:
    @pytest.mark.slow
    def test_many_connections_may_race(self, empty_url, namespace):
        assert migrate_together(empty_url, namespace) == {FORMAT}
        run_a_job(empty_url, namespace)

    @on_sql_stores
    def test_the_tables_are_as_the_statements_expect(self, empty_url, namespace):
        migrate(empty_url, namespace)
        described = [each for each in vars(tables).values() if isinstance(each, TableClause)]
        if empty_url.startswith("postgresql:"):
            described.remove(tables.counters)
        if not empty_url.startswith("sqlite:"):
            described.remove(tables.wake_ups)
        expected = {(table.name, column.name) for table in described for column in table.c}
        expected |= {("shedlock", name) for name in LockOptions().columns}
        assert columns(empty_url) == expected | {("onbeat_format", "id")}

    @on_sql_stores
    @pytest.mark.slow
    def test_the_script_does_all_that_first_use_would(self, empty_url, namespace):
        for _ in range(2):
            run_script(empty_url, script_for(empty_url))
        versions = query(empty_url, "SELECT version, oldest_reader FROM onbeat_format")
        assert versions == [(FORMAT, protocols.OLDEST_READER)]
        run_a_job(empty_url, namespace)

    @on_sql_stores
    def test_the_scripts_tables_tell_similar_keys_apart(self, empty_url, namespace):
        run_script(empty_url, script_for(empty_url))
        app, keys = Scheduler(empty_url, namespace=namespace), ["cafe", "Cafe", "café", "cafe "]
        task = app.task(name="task")(lambda: None)
        with app.admin as admin:
            for key in keys:
                task.using(key=key).enqueue()
            assert sorted(run.key for run in admin.runs(state="pending")) == sorted(keys)


@on_sql_servers
class TestAnAccountThatMayNotCreateTables:
    @pytest.fixture
    def owner_url(self, empty_url):
        return empty_url

    @pytest.fixture
    def role(self, owner_url, namespace):
        return f"{namespace}@'{HOST}'" if owner_url.startswith("mysql:") else namespace

    @pytest.fixture
    def limited_url(self, sql_server, owner_url, role, namespace):
        if owner_url.startswith("mysql:"):
            # Without any right in a database, an account cannot even connect to it.
            script = (
                f"CREATE USER {role} IDENTIFIED BY '{sql_server.password}';"
                f"GRANT EXECUTE ON * TO {role}"
            )
        else:
            script = (
                f"CREATE ROLE {role} LOGIN PASSWORD '{sql_server.password}';"
                "REVOKE CREATE ON SCHEMA public FROM PUBLIC"
            )
        run_script(owner_url, script)
        return owner_url.replace(f"//{sql_server.user}:", f"//{namespace}:")

    def test_it_is_told_how_to_get_them(self, limited_url, owner_url):
        with Admin(limited_url) as admin, pytest.raises(StoreError) as caught:
            admin.migrate()
        denial = "command denied" if owner_url.startswith("mysql:") else "permission denied"
        assert denial in str(caught.value)
        assert "`onbeat migrate`" in str(caught.value)
        assert columns(owner_url) == set()

    def test_it_is_told_which_rights_it_lacks(self, limited_url, owner_url):
        run_script(owner_url, script_for(owner_url))
        with Admin(limited_url) as admin, pytest.raises(StoreError) as caught:
            admin.jobs()
        assert "SELECT, INSERT, UPDATE and DELETE" in str(caught.value)
        assert ("sequence" in str(caught.value)) == owner_url.startswith("postgresql:")

    def test_plain_rights_are_enough_once_they_exist(
        self, limited_url, owner_url, role, namespace, caplog
    ):
        migrate(owner_url, namespace)
        run_script(owner_url, GRANTS[urlsplit(owner_url).scheme].format(role=role))
        assert migrate(limited_url, namespace) == FORMAT
        run_a_job(limited_url, namespace)
        run_a_task(limited_url, namespace)
        with closing(open_store(limited_url, StoreOptions(namespace))) as store:
            store.compact()
            store.forget_nodes([node.id for node in store.members().nodes])
            assert store.members().nodes == []
            assert store.prune_history(2**60, 1000) > 0
        assert [text for text in caplog.messages if "skipped its window" not in text] == []


class TestALaterFormat:
    def test_one_that_is_too_new_is_refused(self, empty_url, namespace):
        migrate(empty_url, namespace)
        set_format(empty_url, namespace, FORMAT + 2, oldest_reader=FORMAT + 1)
        app = Scheduler(empty_url, namespace=namespace)
        with app.admin as admin:
            for use in (admin.jobs, admin.migrate, app.start, app.run):
                with pytest.raises(FormatTooNew, match=f"format {FORMAT + 2}.*upgrade onbeat"):
                    use()

    def test_one_that_is_compatible_is_used_and_left_as_it_is(self, empty_url, namespace):
        migrate(empty_url, namespace)
        set_format(empty_url, namespace, FORMAT + 1, oldest_reader=FORMAT)
        run_a_job(empty_url, namespace)
        assert migrate(empty_url, namespace) == FORMAT + 1


class TestALaterStep:
    @pytest.fixture
    def add_step(self, monkeypatch):
        def add(text):
            released = tables._step_text
            monkeypatch.setattr(protocols, "FORMAT", FORMAT + 1)
            monkeypatch.setattr(
                tables,
                "_step_text",
                lambda dialect, number: text if number > FORMAT else released(dialect, number),
            )

        return add

    @on_sql_stores
    @pytest.mark.slow
    def test_it_applies_once_and_keeps_the_data(self, empty_url, namespace, add_step, monkeypatch):
        run_a_job(empty_url, namespace)
        history = query(empty_url, "SELECT * FROM onbeat_history ORDER BY id")
        add_step(
            "ALTER TABLE onbeat_jobs ADD COLUMN upgrades integer NOT NULL DEFAULT 0;\n"
            "UPDATE onbeat_jobs SET upgrades = upgrades + 1;"
        )

        assert migrate_together(empty_url, namespace) == {FORMAT + 1}
        assert migrate(empty_url, namespace) == FORMAT + 1

        assert query(empty_url, "SELECT name, upgrades FROM onbeat_jobs") == [("job", 1)]
        assert query(empty_url, "SELECT * FROM onbeat_history ORDER BY id") == history
        # The release before it carries on, as it must in a rolling deploy.
        monkeypatch.undo()
        run_a_job(empty_url, namespace)

    @pytest.mark.parametrize("store_url", ["sqlite", "postgresql"], indirect=True)
    def test_one_that_fails_changes_nothing(self, empty_url, namespace, add_step):
        migrate(empty_url, namespace)
        before = columns(empty_url)
        add_step("ALTER TABLE onbeat_jobs ADD COLUMN note text;\nSELECT * FROM no_such_table;")

        with pytest.raises(StoreError, match="no_such_table"):
            migrate(empty_url, namespace)

        assert columns(empty_url) == before
        assert query(empty_url, "SELECT version FROM onbeat_format") == [(FORMAT,)]

    @pytest.mark.parametrize("store_url", ["mysql"], indirect=True)
    def test_where_ddl_commits_one_that_fails_is_repeated(self, empty_url, namespace, add_step):
        migrate(empty_url, namespace)
        add_step("CREATE TABLE IF NOT EXISTS onbeat_extras (id integer);\nSELECT * FROM absent;")
        with pytest.raises(StoreError, match="absent"):
            migrate(empty_url, namespace)
        assert query(empty_url, "SELECT version FROM onbeat_format") == [(FORMAT,)]

        run_script(empty_url, "CREATE TABLE absent (id integer)")
        assert migrate(empty_url, namespace) == FORMAT + 1
