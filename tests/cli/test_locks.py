"""`onbeat locks`."""

import sqlite3
from contextlib import closing

import pytest

from onbeat import Locks
from tests.support.waiting import wait_for

STORE = "sqlite:///locks.db"


@pytest.fixture
def locks(monkeypatch):
    monkeypatch.setenv("ONBEAT_STORE", STORE)
    with Locks(STORE) as locks:
        yield locks


def names(result):
    return [entry["name"] for entry in result.json()]


def test_list_and_force_open(onbeat, lock_url, namespace, monkeypatch):
    monkeypatch.setenv("ONBEAT_STORE", lock_url)
    with Locks(lock_url) as locks, locks.lock(namespace):
        assert names(onbeat("locks", "--prefix", namespace, "--json")) == [namespace]
        assert "is open" in onbeat("locks", "--force-open", namespace).out
        assert "nothing changed" in onbeat("locks", "--force-open", namespace).out
        assert "no held locks" in onbeat("locks", "--prefix", namespace).refusal(status=0)


def test_all_and_limit(onbeat, locks):
    locks.lock("a").try_acquire().release()
    with locks.lock("b"):
        assert names(onbeat("locks", "--json")) == ["b"]
        assert names(onbeat("locks", "--all", "--json")) == ["a", "b"]
        result = onbeat("locks", "--all", "--limit", "1", "--json")
    assert names(result) == ["a"]
    assert "raise --limit" in result.err


def test_a_foreign_holder_is_inert(onbeat, locks):
    with locks.lock("a"), closing(sqlite3.connect("locks.db")) as database:
        with database:
            database.execute("UPDATE shedlock SET locked_by = ?", ["java\x1b[2J\n[red]"])
        assert r"java\x1b[2J\n[red]" in onbeat("locks").out


@pytest.mark.slow
def test_provider_options_reach_both_commands(onbeat, locks):
    options = ["--table", "mutex", "--columns", "n, until, since, who"]
    assert onbeat("lock", "a", "--at-least", "5m", *options, "--", "true").status == 0
    assert names(onbeat("locks", "--json", *options)) == ["a"]
    assert names(onbeat("locks", "--json")) == []


def test_prune(onbeat, locks):
    for name in ("order-1", "report"):
        locks.lock(name).try_acquire().release()
    assert "Deleted 0 records" in onbeat("locks", "--prune", "order-").out
    prune = ["locks", "--prune", "order-", "--expired-for", "1ms"]
    wait_for(lambda: "Deleted 1 record " in onbeat(*prune).out, "the record to be old enough")
    assert names(onbeat("locks", "--all", "--json")) == ["report"]


@pytest.mark.parametrize(
    "arguments",
    [
        "--prune=",
        "--prune a --force-open a",
        "--prune a --prefix b",
        "--expired-for 1d",
        "--limit 0",
    ],
)
def test_bad_usage(onbeat, locks, arguments):
    onbeat("locks", *arguments.split()).refusal()


def test_looking_creates_no_database(onbeat, folder, monkeypatch):
    assert "no store is set" in onbeat("locks", "--json").refusal()
    monkeypatch.setenv("ONBEAT_STORE", "sqlite:///jobs.db")
    assert onbeat("locks", "--json").json() == []
    assert "there is no file" in onbeat("locks", "--force-open", "a").refusal()
    assert list(folder.iterdir()) == []


def test_forcing_one_lease_open_names_its_holder_and_spares_the_next(onbeat, locks):
    with locks.lock("a"):
        (first,) = onbeat("locks", "--json").json()
    assert first["holder"] not in onbeat("locks", "--all").out
    with locks.lock("a"):
        (second,) = onbeat("locks", "--json").json()
        force = ("locks", "--force-open", "a", "--lease")
        assert "changed hands" in onbeat(*force, first["lease"]).refusal()
        assert second["holder"] in onbeat(*force, second["lease"]).out


def test_a_java_host_that_took_the_lock_again_has_another_lease(onbeat, locks):
    def take_as_java(at):
        with closing(sqlite3.connect("locks.db")) as database, database:
            database.execute("UPDATE shedlock SET locked_by = 'jvm-1', locked_at = ?", [at])
        return onbeat("locks", "--json").json()[0]["lease"]

    with locks.lock("a"):
        first, second = map(take_as_java, ["2020-01-01 08:00:00.000", "2020-01-01 09:00:00.000"])
        assert "to jvm-1" in onbeat("locks", "--force-open", "a", "--lease", first).refusal()
        assert "is open" in onbeat("locks", "--force-open", "a", "--lease", second).out
