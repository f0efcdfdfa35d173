import sqlite3
from contextlib import closing

import pytest

from onbeat import Scheduler
from tests.support import format_1


def test_migrate_can_be_repeated(onbeat, store_url, namespace):
    first, second = (
        onbeat("migrate", "--store", store_url, "--namespace", namespace) for _ in "12"
    )
    assert first == second
    assert first.status == 0
    assert "is ready, in format" in first.out
    assert "hunter2" not in first.out


def test_only_migrate_upgrades_and_not_while_an_old_node_is_alive(onbeat, folder):
    url, node = f"sqlite:///{folder}/old.db", format_1.old_node()
    format_1.create(url, "default", node)
    assert node.id in onbeat("migrate", "--store", url).refusal(1)
    format_1.stop(url, "default", node)

    for command in ("jobs", "runs", "nodes"):
        assert "then run `onbeat migrate`" in onbeat(command, "--store", url).refusal(1)
    doctor = onbeat("doctor", "--store", url)
    assert doctor.status == 1
    assert "The store needs upgrading [schema-older]" in doctor.out

    result = onbeat("migrate", "--store", url)
    assert "is ready, in format 2" in result.out
    assert "CREATE TABLE IF NOT EXISTS onbeat_history_blocks" in result.err
    assert result.err.endswith("from format 1 to 2\n")


def test_the_printed_sql_prepares_sqlite(onbeat, folder):
    script = onbeat("migrate", "--sql", "--store", "sqlite:///by-hand.db").out
    assert list(folder.iterdir()) == []
    assert onbeat("migrate", "--store", "sqlite:///migrated.db").status == 0
    with closing(sqlite3.connect("by-hand.db")) as a, closing(sqlite3.connect("migrated.db")) as b:
        a.executescript(script)
        assert list(a.iterdump()) == list(b.iterdump())


def test_the_printed_sql_prepares_postgresql(onbeat, postgres):
    url = postgres.create_database()
    with postgres.connect(url) as connection:
        connection.execute(onbeat("migrate", "--sql", "--store", url).out)
        (version,) = connection.execute("SELECT version FROM onbeat_format").fetchone()
    assert f"in format {version}." in onbeat("migrate", "--store", url).out


def test_the_printed_sql_follows_the_schema_and_leaves_an_enclosing_migration_open(
    onbeat, postgres
):
    url = postgres.create_database()
    script = onbeat("migrate", "--sql", "--store", f"{url}?schema=jobs", "--table", "locks").out
    ours = "SELECT schemaname, tablename FROM pg_tables WHERE tablename ~ '^(onbeat_|locks$)'"
    with postgres.connect(url) as connection:
        with connection.transaction(force_rollback=True):
            connection.execute("CREATE SCHEMA jobs")
            connection.execute(script)
            made = connection.execute(ours).fetchall()
        assert {("jobs", "onbeat_runs"), ("jobs", "locks")} < set(made)
        assert {schema for schema, _ in made} == {"jobs"}
        assert connection.execute(ours).fetchall() == []


def test_printing_sql_needs_no_connection_but_an_sql_store(onbeat, unreachable_url):
    result = onbeat("migrate", "--sql", "--store", unreachable_url)
    if unreachable_url.startswith("redis"):
        assert "is not an SQL store" in result.refusal()
    else:
        assert result.status == 0
        assert "CREATE TABLE" in result.out


@pytest.mark.slow
def test_reset_cursor(onbeat, monkeypatch):
    monkeypatch.setenv("ONBEAT_STORE", "sqlite:///shop.db")
    app = Scheduler()
    app.every("1d", name="report")(lambda: None)
    app.start()
    app.stop()
    assert "nothing changed" in onbeat("reset-cursor", "report").out
    assert "did you mean 'report'?" in onbeat("reset-cursor", "reprot").refusal()

    with closing(sqlite3.connect("shop.db")) as database, database:
        database.execute('UPDATE onbeat_jobs SET "cursor" = "cursor" + 1000000000')
    assert "reset-cursor" in onbeat("jobs").out
    assert "back at the present" in onbeat("reset-cursor", "report").out
    assert "reset-cursor" not in onbeat("jobs").out
