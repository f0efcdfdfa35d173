"""Findings about the servers' settings and the schema."""

import pytest

from onbeat import Admin
from onbeat.stores.protocols import FORMAT
from tests.locks.test_sql_java import sql
from tests.stores.test_migrations import migrate, set_format
from tests.support import format_1
from tests.support.servers import MariadbServer, RedisServer


def about_the_store(url):
    with Admin(url) as admin:
        return [(each.code, each.severity) for each in admin.doctor() if each.about == "store"]


def test_a_redis_that_evicts_or_does_not_persist():
    steps = [
        ({}, []),
        ({"no-appendfsync-on-rewrite": "yes"}, [("commits-unflushed", "warning")]),
        ({"no-appendfsync-on-rewrite": "no", "maxmemory-policy": "allkeys-lru"}, []),
        ({"maxmemory": "1gb"}, [("redis-evicts", "error")]),
        ({"maxmemory-policy": "volatile-lru"}, [("redis-evicts", "error")]),
        ({"maxmemory-policy": "noeviction", "appendfsync": "no"}, [("redis-forgets", "warning")]),
        ({"appendonly": "no"}, [("redis-forgets", "error")]),
        ({"save": "3600 1"}, [("redis-forgets", "error")]),
    ]
    with RedisServer(durable=True) as server, server.client() as client:
        for settings, expected in steps:
            for name, value in settings.items():
                client.config_set(name, value)
            assert about_the_store(server.url) == expected, settings
            accepted = [(code, "warning") for code, _ in expected]
            assert about_the_store(f"{server.url}?accept_loss=true") == accepted, settings
        client.execute_command("ACL SETUSER", "default", "-info", "-config")
        assert about_the_store(server.url) == [("redis-evicts", "error")]


def test_a_postgres_that_does_not_wait_for_the_disk(postgres):
    with Admin(postgres.url) as admin:
        (cause,) = [each.cause for each in admin.doctor() if each.code == "commits-unflushed"]
    assert cause.startswith("fsync is off")


@pytest.mark.parametrize(("encoding", "is_narrow"), [("LATIN1", True), ("SQL_ASCII", False)])
def test_a_database_that_cannot_hold_every_character(postgres, encoding, is_narrow):
    found = about_the_store(postgres.create_database(encoding))
    assert (("narrow-encoding", "warning") in found) == is_narrow


@pytest.mark.matrix
def test_a_binary_log_that_is_not_flushed():
    with MariadbServer(durable=True, settings={"log-bin": "log", "sync-binlog": 0}) as server:
        assert about_the_store(server.url) == [("commits-unflushed", "warning")]
        sql(server.url, "SET GLOBAL sync_binlog = 1")
        assert about_the_store(server.url) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("oldest_reader", "severity"), [(FORMAT, "warning"), (FORMAT + 1, "error")]
)
def test_a_schema_from_a_newer_release(tmp_path, oldest_reader, severity):
    url = f"sqlite:///{tmp_path}/onbeat.db"
    migrate(url, "default")
    assert about_the_store(url) == []
    set_format(url, "default", FORMAT + 1, oldest_reader)
    assert about_the_store(url) == [("schema-newer", severity)]


@pytest.mark.slow
def test_a_schema_that_needs_upgrading(tmp_path):
    url = f"sqlite:///{tmp_path}/onbeat.db"
    format_1.create(url, "default")
    assert about_the_store(url) == [("schema-older", "error")]
    migrate(url, "default")
    assert about_the_store(url) == []
