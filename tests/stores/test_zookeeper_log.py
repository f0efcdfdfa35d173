"""The ZooKeeper store's log: its size, its copies, and what can happen to its server."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random

import pytest
from kazoo.client import KazooClient
from msgspec.structs import replace

from onbeat import StoreError
from onbeat._core.operations import Effects, Envelope, InsertParams, When
from onbeat._core.records import KvEntry
from onbeat.stores import open_store
from onbeat.stores.memory.store import MemoryStore
from onbeat.stores.protocols import StoreOptions, all_jobs
from onbeat.stores.zookeeper import replica
from onbeat.stores.zookeeper.log import Log
from onbeat.stores.zookeeper.records import Records
from onbeat.testing.store_contract.rig import Rig
from tests.support.proxy import Proxy
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

SNAPSHOT_EVERY = 10


@pytest.fixture
def rig(zookeeper, monkeypatch):
    monkeypatch.setattr(replica, "ENTRIES_PER_SNAPSHOT", SNAPSHOT_EVERY)
    with closing(Rig(zookeeper.url)) as rig:
        yield rig


@pytest.fixture
def client(zookeeper):
    with zookeeper.client() as client:
        yield client


def root(rig):
    return f"/onbeat/{rig.namespace}"


def write(store, key, text="text"):
    store.write_kv([KvEntry("bucket", str(key), text)])


def keys(store):
    return [each.key for each in store.kv_entries("bucket", "", 10_000)]


def contents(store):
    return (
        store.members(),
        store.catalog(),
        [store.schedules(job.name, "", 10_000) for job in all_jobs(store)],
        store.kv_entries("bucket", "", 10_000),
        store.runs(None, None, None, 10_000),
    )


def before_next_append(monkeypatch, action):
    append = Log.append

    def delayed(*arguments):
        monkeypatch.setattr(Log, "append", append)
        action()
        return append(*arguments)

    monkeypatch.setattr(Log, "append", delayed)


def test_a_snapshot_is_never_held_whole(zookeeper, monkeypatch):
    lines, publish = [], Log.publish

    def observed(log, call, head, given):
        publish(log, call, head, (lines.append(len(line)) or line for line in given))

    monkeypatch.setattr(Log, "publish", observed)
    monkeypatch.setattr(replica, "ENTRIES_PER_SNAPSHOT", 2)
    with closing(Rig(zookeeper.url)) as rig:
        rig.store.write_kv([KvEntry("bucket", str(key), "text") for key in range(250)])
        rig.store.enqueue([InsertParams(rig.run("job"), When(0)) for _ in range(1050)], False)
        rig.store.close()
        with closing(open_store(zookeeper.url, StoreOptions(rig.namespace))) as newcomer:
            assert (len(keys(newcomer)), newcomer.count(None, "pending", 2000)) == (250, 1050)
    assert max(lines) < sum(lines) / 10


def random_step(rig, node, random):
    store, key = rig.store, random.choice("abc")
    running, failed = rig.runs(state="running")[:2], rig.runs(state="failed")[:1]
    effects = {
        run.id: Effects((Envelope("job", "x"),), (KvEntry("bucket", key, "s"),)) for run in running
    }
    steps = [
        lambda: rig.enqueue("job", key),
        lambda: rig.fire(node, rig.run("job"), most_live=3),
        lambda: rig.claim(node, 2),
        lambda: store.complete([rig.finished(run, "failed") for run in running], effects),
        lambda: store.complete([rig.released(run) for run in running]),
        lambda: store.set_progress([replace(run, progress=key) for run in running]),
        lambda: store.retry([rig.released(run) for run in failed]),
        lambda: [store.cancel(run.id, "why") for run in running],
        lambda: store.reschedule("job", key, When(1)),
        lambda: store.delete_history([run.id for run in rig.runs("job", "cancelled")[2:]]),
        lambda: rig.schedule(random.choice(["job", "other"]), key),
        lambda: store.drop_schedule("job", key),
        lambda: store.acquire_due(node, 2, 5),
        lambda: store.renew(node),
        lambda: write(store, key, None),
        lambda: rig.update_catalog(controls=random.choice(["", key]), delete=["other"]),
        lambda: store.end_node(rig.node("other").id, "left", None),
        lambda: store.forget_nodes([each.id for each in store.members().nodes]),
    ]
    rig.now += 1
    random.choice(steps)()


def test_every_copy_agrees_with_the_writers(rig):
    node, follower, random = rig.node("job"), rig.open(), Random(0)
    for step in range(150):
        random_step(rig, node, random)
        assert contents(follower) == contents(rig.store)
        if step % 50 == 0:
            assert contents(rig.open()) == contents(rig.store)


def test_an_operation_that_is_undone_leaves_no_trace():
    rig, records, random = Rig("memory://"), Records(), Random(0)
    rig.store = MemoryStore(records, StoreOptions(clock=lambda: rig.now))
    node = rig.node("job")
    for _ in range(400):
        random_step(rig, node, random)
        records.begin()
        now, before = rig.now, (contents(rig.store), dict(records.keys), replace(records.backlog))
        random_step(rig, node, random)
        records.apply(records.journal()[1])
        rig.now = now
        assert (contents(rig.store), records.keys, records.backlog) == before


def test_the_log_stays_short_and_a_client_that_slept_through_it_catches_up(rig, client):
    sleeper, long_text = rig.open(), os.urandom(600_000).hex()
    write(sleeper, "long", long_text)
    for number in range(10 * SNAPSHOT_EVERY):
        write(rig.store, number)
        if number % SNAPSHOT_EVERY == SNAPSHOT_EVERY - 1:
            rig.store.close()  # It waits for the snapshot.
    assert len(client.get_children(f"{root(rig)}/log")) <= 2 * SNAPSHOT_EVERY
    assert len(client.get_children(f"{root(rig)}/parts")) == 2
    assert len(client.get_children(root(rig))) == 10
    assert contents(sleeper) == contents(rig.store)
    assert rig.kv_entries("bucket")["long"] == long_text


def test_a_producer_that_exits_without_closing_still_writes_its_snapshot(rig, client):
    program = """
import sys
from onbeat._core.records import KvEntry
from onbeat.stores import open_store
from onbeat.stores.protocols import StoreOptions
from onbeat.stores.zookeeper import replica

replica.ENTRIES_PER_SNAPSHOT = 1
store = open_store(sys.argv[1], StoreOptions(sys.argv[2]))
store.write_kv([KvEntry("bucket", "key", "text")])
"""
    subprocess.run([sys.executable, "-c", program, rig.url, rig.namespace], check=True, timeout=60)
    label = client.get(f"{root(rig)}/snapshot")[0].partition(b"\n")[0]
    assert json.loads(label)["number"] == 1


def test_a_poll_that_finds_nothing_adds_no_entry(rig, client):
    node = rig.node()
    before = client.get(f"{root(rig)}/head")
    assert (rig.claim(node), rig.store.acquire_due(node, 1, 1).jobs) == ([], [])
    assert client.get(f"{root(rig)}/head") == before


def test_a_slow_writer_is_not_starved_by_fast_ones(rig, monkeypatch):
    append, done = Log.append, []

    def slow_append(log, call, view, head, text, channels):
        time.sleep(0.4 if b"slow" in text else 0)
        return append(log, call, view, head, text, channels)

    def keep_writing(store):
        while not done:
            write(store, "fast", os.urandom(4).hex())

    monkeypatch.setattr(Log, "append", slow_append)
    with ThreadPoolExecutor(3) as threads:
        writers = [threads.submit(keep_writing, rig.open()) for _ in range(3)]
        try:
            wait_for(lambda: keys(rig.store), "the fast writers")
            write(rig.store, "slow")
        finally:
            done.append(True)
        assert [writer.result() for writer in writers] == [None] * 3
    assert keys(rig.store) == ["fast", "slow"]


def test_a_frozen_writer_loses_its_turn(rig, client):
    rig.store.migrate()
    client.create(f"{root(rig)}/turns/{0:016x}-250-frozen", ephemeral=True)
    write(rig.store, "key")
    wait_for(lambda: not client.get_children(f"{root(rig)}/turns"), "the queue to empty")


def test_a_writer_that_waits_for_the_gil_takes_no_turn(rig, client, monkeypatch):
    rig.store.migrate()
    turns, queued = f"{root(rig)}/turns", []
    other = client.create(f"{turns}/{0:016x}-60000-other", ephemeral=True)

    def gil_wait():
        queued.append(len(client.get_children(turns)))
        if len(queued) == 3:
            client.delete(other)
        return 1.0

    monkeypatch.setattr(replica, "gil_wait", gil_wait)
    write(rig.store, "key")
    assert (queued, keys(rig.store)) == ([1, 1, 1], ["key"])


def test_a_store_and_its_listener_outlive_their_session(rig, zookeeper):
    node, listener = rig.node("job"), rig.store.listen()
    with rig.store._connection.call() as call:
        session = call.kazoo.client_id
    # Whoever has a session's password may close it.
    intruder = KazooClient(zookeeper.url.removeprefix("zookeeper://"), client_id=session)
    while call.kazoo.client_id in (session, None):
        intruder.start()
        intruder.stop()
        wait_for(lambda: call.kazoo.connected, "a connection")
    intruder.close()
    assert rig.store.renew(node).alive
    rig.open().enqueue([rig.insert_params("job", None)], True)
    assert listener.wait(30) == {"runs"}
    assert len(rig.claim(node)) == 1


@pytest.mark.parametrize("fault", [Proxy.drop_replies, Proxy.go_silent])
def test_a_write_whose_connection_breaks_is_applied_once(rig, fault, monkeypatch):
    rig.node("job")
    with Proxy(rig.url) as proxy, ThreadPoolExecutor(1) as thread:
        store = open_store(proxy.url, StoreOptions(rig.namespace, 20))
        with closing(store):
            before_next_append(monkeypatch, lambda: fault(proxy))
            appended = thread.submit(store.append_messages, [Envelope("job", "line")])
            wait_for(lambda: any(link.damaged for link in list(proxy._links)), "a lost message")
            proxy.restore()
            appended.result()
            assert store.jobs("", 1)[0].schedule_state == rig.job("job").schedule_state == "line"


def test_a_write_does_not_land_on_a_namespace_that_was_created_anew(rig, client, monkeypatch):
    def start_afresh():
        client.delete(root(rig), recursive=True)
        write(rig.open(), "new")

    write(rig.store, "old")
    before_next_append(monkeypatch, start_afresh)
    write(rig.store, "late")
    assert keys(rig.store) == keys(rig.open()) == ["late", "new"]


def test_tokens_keep_rising_after_a_namespace_is_deleted(rig, client):
    def token():
        node = rig.node("job")
        rig.enqueue("job", None)
        return rig.claim(node)[0].token

    first = token()
    client.delete(root(rig), recursive=True)
    assert token() > first


@pytest.mark.parametrize("name", ["head", "snapshot", "log/1"])
@pytest.mark.parametrize("deleted", [True, False])
def test_damage_is_reported(rig, client, name, deleted):
    write(rig.store, "key")
    path = f"{root(rig)}/{name}"
    client.delete(path) if deleted else client.set(path, b"nonsense")
    with pytest.raises(StoreError, match=f"{root(rig)} are missing or unreadable; restore"):
        rig.open().members()


@pytest.mark.parametrize("name", [".", ".."])
def test_a_chroot_is_created_and_any_namespace_fits_in_it(zookeeper, client, namespace, name):
    with closing(open_store(f"{zookeeper.url}/{namespace}/a", StoreOptions(name))) as store:
        write(store, "key")
    assert client.get_children(f"/{namespace}/a/onbeat") == ["%2E" * len(name)]


def test_a_private_store_refuses_another_account(zookeeper, namespace):
    def rig_of(password):
        url = zookeeper.url.replace("//", f"//me:{password}@")
        return closing(Rig(f"{url}/{namespace}?acl=creator", namespace))

    with rig_of("sesame") as owner, rig_of("hunter2") as stranger:
        write(owner.store, "key")
        with pytest.raises(StoreError, match="access to a node was refused") as caught:
            keys(stranger.store)
    assert "hunter2" not in str(caught.value)
