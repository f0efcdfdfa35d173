"""The stores whose wake-ups say where new runs are, and SQLite's log of them."""

import sqlite3
from contextlib import closing

import pytest

from onbeat._core.operations import MOST_ARRIVALS, Arrival, InsertParams, When, read_wake_up
from onbeat.stores.sql.sqlite.wake_ups import _KEPT
from onbeat.testing.store_contract.rig import START, Rig

EVERYTHING = {"runs", "jobs", "revision"}


@pytest.mark.parametrize(
    ("text", "wake_up"),
    [
        ("jobs", "jobs"),
        ("000000000000012 task/0/0/light/=a b", Arrival("task/0/0/light/=a b", 12)),
        ("of a later release", "runs"),
        ("9" * 5000 + " queue", "runs"),
        ("", "runs"),
    ],
    ids=range(5),
)
def test_a_wake_up_that_cannot_be_read_causes_a_poll(text, wake_up):
    assert read_wake_up(text) == wake_up


@pytest.fixture
def rig(request, tmp_path):
    server = getattr(request, "param", "sqlite")
    is_file = server == "sqlite"
    url = f"sqlite:///{tmp_path}/jobs.db" if is_file else request.getfixturevalue(server).url
    with closing(Rig(url)) as rig:
        rig.store.migrate()
        yield rig


def enqueue(rig, *queues, wake=True):
    inserts = [
        InsertParams(rig.run("job", queue=queue), When(delay))
        for queue in queues
        for delay in (9, 2)
    ]
    rig.store.enqueue(inserts, wake)


def hear(listener, count=1):
    heard = set()
    while len(heard) < count and (more := listener.wait(30)):
        heard |= more
    return heard


def arrivals(*queues):
    return {Arrival(queue, START + 2) for queue in queues}


@pytest.mark.parametrize("rig", ["sqlite", "postgres", "redis_server"], indirect=True)
def test_an_enqueue_names_a_few_queues_but_not_many(rig):
    with closing(rig.open().listen()) as listener:
        enqueue(rig, "far off", wake=False)
        enqueue(rig, "a b", "é")
        assert hear(listener, 2) == arrivals("a b", "é")
        enqueue(rig, *map(str, range(MOST_ARRIVALS + 1)))
        assert hear(listener) == {"runs"}


@pytest.mark.parametrize("rig", ["postgres", "redis_server"], indirect=True)
def test_a_firing_names_the_queues_of_its_pending_runs_but_not_many(rig):
    node = rig.node("job")

    def windows(*queues, **fields):
        return [rig.run("job", START + n, queue=each, **fields) for each in queues for n in (9, 2)]

    with closing(rig.open().listen()) as listener:
        rig.fire(node, *windows("skipped", state="skipped", finished=START))
        rig.fire(node, *windows("a b", "é"))
        assert hear(listener, 2) == arrivals("a b", "é")
        assert rig.fire(node, *windows("blocked"), most_live=1).blocked
        most = list(map(str, range(MOST_ARRIVALS)))
        rig.fire(node, *windows(*most))
        assert hear(listener, len(most)) == arrivals(*most)
        rig.fire(node, *windows(*most, "one more"))
        assert hear(listener) == {"runs"}


def test_on_sqlite_each_listener_hears_what_is_new_in_its_namespace_once(rig):
    enqueue(rig, "before")
    first, second, other = (rig.open(each).listen() for each in (None, None, "other"))
    enqueue(rig, "a")
    assert hear(first) == arrivals("a")
    enqueue(rig, "b")
    assert (hear(first), hear(second)) == (arrivals("b"), arrivals("a", "b"))
    assert first.wait(0) == other.wait(0) == set()


@pytest.mark.parametrize("earlier", [[], ["before"]])
def test_on_sqlite_a_listener_that_has_missed_wake_ups_hears_every_channel(rig, tmp_path, earlier):
    if earlier:
        enqueue(rig, *earlier)
    listener = rig.open().listen()
    for _ in range(_KEPT // MOST_ARRIVALS + 1):
        enqueue(rig, *map(str, range(MOST_ARRIVALS)))
    assert hear(listener) == EVERYTHING
    enqueue(rig, "after")
    assert hear(listener) == arrivals("after")
    with closing(sqlite3.connect(tmp_path / "jobs.db")) as database:
        assert database.execute("SELECT count(*) FROM onbeat_wake_ups").fetchone() == (_KEPT,)


@pytest.mark.parametrize("in_backup", [[], ["old"]])
@pytest.mark.parametrize("since_restore", [[], ["new"], ["new", "newer"]])
def test_on_sqlite_a_listener_hears_every_channel_after_a_restore(
    rig, tmp_path, in_backup, since_restore
):
    with (
        closing(sqlite3.connect(tmp_path / "jobs.db")) as database,
        closing(sqlite3.connect(":memory:")) as backup,
    ):
        for queue in in_backup:
            enqueue(rig, queue)
        database.backup(backup)
        enqueue(rig, "lost")
        listener = rig.open().listen()
        backup.backup(database)
    for queue in since_restore:
        enqueue(rig, queue)
    assert listener.wait(0) == EVERYTHING
    enqueue(rig, "after")
    assert hear(listener) == arrivals("after")
