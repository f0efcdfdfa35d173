"""Connections to real servers: deadlines, restarts, borrowed engines and clean-up."""

import gc
import os
import re
import signal
import socket
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from threading import Event

import pytest
from sqlalchemy import create_engine, event

from onbeat import Scheduler, StoreError
from onbeat._core.operations import (
    CatalogUpdate,
    ClaimRequest,
    DynamicSchedule,
    Envelope,
    Firing,
    InsertParams,
    When,
)
from onbeat._core.records import KvEntry, Node, Run
from onbeat.stores import open_store
from onbeat.stores.protocols import Store, StoreOptions
from onbeat.stores.sql.networked import NetworkedDatabase, SocketDeadline
from onbeat.stores.sql.sessions import on_driver
from onbeat.testing.store_contract.rig import QUEUE, Rig
from tests.support.pids import stopped
from tests.support.proxy import Proxy
from tests.support.servers import MariadbServer, PostgresServer, RedisServer, ZookeeperServer
from tests.support.waiting import wait_for

DEADLINE = 0.5
# A new connection has two seconds of its own. The rest is for a busy machine.
LONGEST_CALL = DEADLINE + 2 + 3
# These may take ten times the deadline.
BULK_CALLS = {"update_catalog", "catalog", "compact"}

on_sql = pytest.mark.parametrize("store_url", ["sqlite", "postgresql", "mysql"], indirect=True)

NODE = Node("node/1", "manifest", 10_000)
RUN = Run("run", "job", 1, "queue", 1)
CALLS = {
    "update_catalog": [CatalogUpdate(0)],
    "set_progress": [[RUN]],
    "busy_shards": ["job", [0]],
    "cancel": [RUN.id, "reason"],
    "catalog": [],
    "claim": [NODE, [ClaimRequest("queue", 1)]],
    "compact": [],
    "controls": [],
    "count": [None, "failed", 1],
    "delete_history": [[RUN.id]],
    "expire": [[RUN], {}],
    "expired": [1],
    "fronts": [[("~a", "~b")], 1],
    "limit_entries": [[("bucket", "key")]],
    "prune_limit_entries": [1],
    "queue_sizes": [1],
    "scan": ["live", (), 1, 1],
    "load": [[RUN]],
    "unload": [[RUN]],
    "last_token": [],
    "raise_tokens": [1],
    "drop_schedule": ["job", "key"],
    "end_node": [NODE.id, "left", None],
    "enqueue": [[InsertParams(RUN, When(0))], True],
    "server_info": [],
    "finished": [0, 1, 1],
    "fire": [NODE, [Firing("job", 1, 0, 1, 2, [RUN])], "blocked"],
    "forget_nodes": [[NODE.id]],
    "move_schedules": ["old", "new", 1],
    "history_groups": [],
    "jobs": ["", 1],
    "join": [NODE],
    "listen": [],
    "members": [],
    "migrate": [],
    "stored_format": [],
    "namespaces": [],
    "kv_entries": ["bucket", "", 1],
    "pending_id": ["job", "key"],
    "append_messages": [[Envelope("job", "line")]],
    "prune_history": [1, 1],
    "put_schedules": [[DynamicSchedule("job", "key", "definition", "{}")]],
    "renew": [NODE],
    "reschedule": ["job", "key", When(0)],
    "revision": [],
    "retry": [[RUN]],
    "run": [RUN.id],
    "running": [[NODE.id]],
    "runs": [None, None, None, 1],
    "schedules": ["job", "", 1],
    "complete": [[RUN]],
    "swap_kv": [KvEntry("bucket", "key", None), [KvEntry("bucket", "key", "text")]],
    "acquire_due": [NODE, 1, 1],
    "take_key": [RUN],
    "enqueue_if": [KvEntry("bucket", "key", None), [KvEntry("bucket", "key", "text")], []],
    "live_ids": ["a", "b", 1],
    "count_live": ["a", "b"],
    "write_kv_for": [RUN, [KvEntry("bucket", "key", "text")]],
    "transaction": [1],
    "waiting": ["queue", None, 1],
    "cancel_by_key": ["job", "key"],
    "write_kv": [[KvEntry("bucket", "key", "text")]],
}
# Calls that a store has no need to pass on to its server.
LOCAL_CALLS = {
    "postgresql": set(),
    "mysql": {"compact", "listen"},
    "redis": {"compact", "transaction"},
    "zookeeper": {"compact", "transaction"},
}


@pytest.fixture
def store_on(namespace):
    with ExitStack() as stores:
        yield lambda target, deadline=5: stores.enter_context(
            closing(open_store(target, StoreOptions(namespace, deadline)))
        )


@pytest.fixture(
    scope="module", params=[PostgresServer, MariadbServer, RedisServer, ZookeeperServer]
)
def own_server(request):
    """A server that these tests may freeze and restart."""
    with request.param() as server:
        yield server


@pytest.fixture
def engine_on():
    engines = []

    def make(url, **options):
        engines.append(create_engine(url.replace("postgresql:", "postgresql+psycopg:"), **options))
        return engines[-1]

    yield make
    for engine in engines:
        engine.dispose()


def connected(store):
    """Connect before the test proper, which a short deadline may need a few tries for."""

    def answers():
        try:
            return store.members()
        except StoreError:
            return None

    wait_for(answers, "the store to answer")
    return store


def make_call(store, call):
    result = getattr(store, call)(*CALLS[call])
    if call == "transaction":
        with result as transaction:
            transaction.complete(RUN)


def seconds_to_fail(store, call="members"):
    began = time.monotonic()
    with pytest.raises(StoreError):
        make_call(store, call)
    return time.monotonic() - began


def run_a_job(target, namespace):
    app, ran = Scheduler(target, namespace=namespace), Event()
    app.every("100ms", name="job")(ran.set)
    with app:
        wait_for(lambda: app.admin.runs(state="succeeded"), "a run to succeed")
    assert ran.is_set()


@contextmanager
def frozen(server):
    pids = [server.pid]
    if isinstance(server, PostgresServer):
        with server.connect() as connection:
            ours = "SELECT pid FROM pg_stat_activity WHERE application_name = 'onbeat'"
            pids += [pid for (pid,) in connection.execute(ours)]
    with ExitStack() as thaw:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
            thaw.callback(os.kill, pid, signal.SIGCONT)
        wait_for(lambda: all(map(stopped, pids)), "the server to freeze")
        yield


class TestDeadlines:
    def test_every_call_that_does_io_is_listed(self):
        methods = {name for name in dir(Store) if not name.startswith("_")}
        assert methods - {"close", "migration_script"} == CALLS.keys()

    @pytest.mark.slow
    def test_the_thread_that_enforces_them_ends_when_no_call_is_made(self):
        def enforcers():
            return [each for each in threading.enumerate() if each.name == "onbeat-deadlines"]

        with SocketDeadline(60):
            assert len(enforcers()) == 1
        wait_for(lambda: not enforcers(), "the thread to end")

    @pytest.mark.parametrize("fault", ["go_silent", "drop_replies"])
    @pytest.mark.matrix
    def test_every_call_ends_when_the_network_goes_silent(self, fault, server_url, store_on):
        calls = sorted(CALLS.keys() - LOCAL_CALLS[server_url.partition(":")[0]])
        with ThreadPoolExecutor(len(calls)) as threads, Proxy(server_url) as proxy:
            stores = [connected(store_on(proxy.url, DEADLINE)) for _ in calls]
            getattr(proxy, fault)()
            seconds = threads.map(seconds_to_fail, stores, calls, timeout=60)
            for call, taken in zip(calls, seconds, strict=True):
                assert taken < LONGEST_CALL + (9 * DEADLINE if call in BULK_CALLS else 0), call

    @pytest.mark.slow
    @pytest.mark.parametrize("server_url", ["postgresql", "mysql"], indirect=True)
    def test_a_claim_that_goes_silent_before_its_commit_leaves_the_run_to_others(
        self, server_url, monkeypatch
    ):
        # A limit makes the claim a transaction that holds the job's row as well as the run's.
        requests, silenced = [ClaimRequest(QUEUE, 1, "task", 1)], Event()
        with closing(Rig(server_url)) as rig, Proxy(server_url) as proxy:
            silent, other = rig.node("task"), rig.node("task")
            run_id = rig.enqueue("task", None)
            options = StoreOptions(rig.namespace, DEADLINE, lambda: rig.now)
            with closing(open_store(proxy.url, options)) as store:
                engine = connected(store).context.database.engine

                def go_silent(connection, statement):
                    if statement == "COMMIT" and connection.engine is engine:
                        proxy.go_silent()
                        silenced.set()
                    return on_driver(connection, statement)

                monkeypatch.setattr("onbeat.stores.sql.database.on_driver", go_silent)

                def fails_at_its_commit():
                    with pytest.raises(StoreError):
                        store.claim(silent, requests)
                    return silenced.is_set()

                wait_for(fails_at_its_commit, "a claim to get as far as its commit")
                # The server has not heard that the client gave up.
                (run,) = wait_for(
                    lambda: rig.store.claim(other, requests).runs, "the other's claim"
                )
        assert (run.id, run.node, run.attempt) == (run_id, other.id, 1)

    def test_a_first_connection_has_a_deadline_too(self, server_url, store_on):
        with Proxy(server_url) as proxy:
            proxy.go_silent()
            store = store_on(proxy.url, DEADLINE)
            assert seconds_to_fail(store) < LONGEST_CALL
            proxy.restore()
            assert connected(store).join(NODE).alive

    @pytest.mark.server
    def test_calls_to_a_frozen_server_end(self, own_server, store_on):
        store = connected(store_on(own_server.url, DEADLINE))
        with frozen(own_server):
            on_the_old_connection, on_a_new_one = seconds_to_fail(store), seconds_to_fail(store)
        assert max(on_the_old_connection, on_a_new_one) < LONGEST_CALL
        assert connected(store).join(NODE).alive

    @pytest.mark.slow
    @pytest.mark.parametrize("call", ["join", "renew"])
    def test_a_write_to_a_locked_sqlite_file_ends(self, call, tmp_path, store_on):
        store = connected(store_on(f"sqlite:///{tmp_path}/onbeat.db", DEADLINE))
        with closing(sqlite3.connect(tmp_path / "onbeat.db")) as other:
            other.execute("BEGIN IMMEDIATE")
            assert seconds_to_fail(store, call) < LONGEST_CALL
        assert store.join(NODE).alive


def test_a_connection_is_kept_between_calls_but_not_past_a_close(tmp_path, store_on):
    database = store_on(f"sqlite:///{tmp_path}/onbeat.db").context.database

    def close_meanwhile(connection):
        database.close()
        assert on_driver(connection, "SELECT 1").rows == [(1,)]
        return connection

    kept = database.call(lambda connection: connection)
    assert database.call(close_meanwhile) is kept
    assert kept.closed
    assert database.call(lambda connection: connection) is not kept


@pytest.mark.parametrize("store_url", ["postgresql", "mysql"], indirect=True)
@pytest.mark.parametrize("call", ["members", "transaction"])
def test_new_connections_that_break_at_once_give_a_store_error(
    store_url, store_on, monkeypatch, call
):
    store, open_connection = store_on(store_url), NetworkedDatabase._open
    store.members()
    with store.transaction(30):
        pass
    store.close()

    def open_and_break(database, prepare):
        connection = open_connection(database, prepare)
        with socket.socket(fileno=os.dup(database.descriptor_of(connection))) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)
        return connection

    with monkeypatch.context() as patch:
        patch.setattr(NetworkedDatabase, "_open", open_and_break)
        with pytest.raises(StoreError):
            make_call(store, call)
    assert store.members()


@on_sql
def test_a_write_after_an_interrupted_begin_is_committed(store_url, store_on, monkeypatch):
    store, other = connected(store_on(store_url)), store_on(store_url)
    store.join(NODE)
    begin = store.context.database.begin

    def interrupted(connection):
        begin(connection)
        raise KeyboardInterrupt

    monkeypatch.setattr(store.context.database, "begin", interrupted)
    with pytest.raises(KeyboardInterrupt):
        store.join(NODE)
    monkeypatch.undo()
    assert store.end_node(NODE.id, "left", None)
    assert [node.state for node in other.members().nodes] == ["left"]


@on_sql
def test_a_failed_call_retires_the_idle_connections(store_url, store_on):
    database = store_on(store_url).context.database
    idle = database.call(lambda outer: [outer, database.call(lambda inner: inner)])
    with pytest.raises(StoreError):
        database.call(lambda connection: on_driver(connection, "SELECT FROM FROM"))
    assert [connection.closed for connection in idle] == [True, True]


@pytest.mark.server
def test_the_first_calls_after_a_restart_succeed(own_server, store_on):
    store = store_on(own_server.url)
    store.join(NODE)
    # Several connections are left idle in the pool, and the restart kills them all.
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(store.renew, [NODE] * 40))
        own_server.stop()
        own_server.start()
        assert all(result.alive for result in threads.map(store.renew, [NODE] * 40))


class TestTheApplicationsEngine:
    def test_its_connect_args_and_listeners_apply(self, postgres, engine_on, namespace):
        url = postgres.create_database()
        engine = engine_on(
            url.replace(f":{postgres.password}", ""), connect_args={"password": postgres.password}
        )
        event.listen(engine, "connect", lambda driver, _: driver.execute("SET search_path = jobs"))
        with postgres.connect(url) as connection:
            connection.execute("CREATE SCHEMA jobs")
            run_a_job(engine, namespace)
            assert connection.execute("SELECT FROM jobs.onbeat_history").rowcount > 0

    def test_its_pool_is_neither_drawn_on_nor_altered(self, postgres, engine_on, namespace):
        engine = engine_on(postgres.url, pool_size=1, max_overflow=0, pool_timeout=1)
        pool = engine.pool
        state = "SELECT pg_backend_pid(), array_agg(setting ORDER BY name) FROM pg_settings"
        with engine.connect() as the_only_connection:
            before = the_only_connection.exec_driver_sql(state).one()
            run_a_job(engine, namespace)
        assert engine.pool is pool
        with engine.connect() as connection:
            assert connection.exec_driver_sql(state).one() == before
            assert not connection.connection.dbapi_connection.autocommit

    def test_connecting_through_it_has_a_deadline(self, postgres, engine_on, store_on):
        with ThreadPoolExecutor(1) as thread, Proxy(postgres.url) as proxy:
            store = store_on(engine_on(proxy.url), DEADLINE)
            proxy.go_silent()
            assert thread.submit(seconds_to_fail, store).result(15) < LONGEST_CALL
            proxy.restore()
            assert connected(store).join(NODE).alive

    def test_its_url_may_allow_more_time_to_connect(self, postgres, engine_on, store_on):
        engine = engine_on(f"{postgres.url}?connect_timeout=30")
        event.listen(engine, "do_connect", lambda *_: time.sleep(2.5))
        assert store_on(engine, deadline=1).migrate() > 0

    def test_its_failure_to_connect_is_a_store_error(self, postgres, engine_on, store_on):
        engine = engine_on(postgres.url.replace(postgres.password, "sesame"))
        with pytest.raises(StoreError, match="password authentication failed") as caught:
            store_on(engine).members()
        assert "sesame" not in str(caught.value)

    @pytest.mark.slow
    def test_a_sqlite_engine_names_the_file(self, tmp_path, engine_on, namespace):
        engine = engine_on(f"sqlite:///{tmp_path}/my shop.db")
        run_a_job(engine, namespace)
        with engine.connect() as connection:
            assert connection.exec_driver_sql("SELECT count(*) FROM onbeat_history").scalar() > 0


class TestRedis:
    def test_scripts_are_sent_again_when_the_server_has_forgotten_them(
        self, redis_server, store_on
    ):
        store = store_on(redis_server.url)
        store.join(NODE)
        assert store.renew(NODE).alive
        with redis_server.client() as client:
            client.script_flush()
        assert store.renew(NODE).alive


class TestCleanUp:
    @pytest.fixture
    def tagged(self, server_url, namespace, request):
        """A URL, and a function that counts the server's connections that were made with it."""
        if server_url.startswith("redis"):
            with request.getfixturevalue("redis_server").client() as client:
                yield (
                    f"{server_url}?client_name={namespace}",
                    lambda: sum(each["name"] == namespace for each in client.client_list()),
                )
        elif server_url.startswith("zookeeper"):
            server = request.getfixturevalue("zookeeper")
            others = set(re.findall(r"sid=\w+", server.ask("cons")))
            yield server_url, lambda: len(set(re.findall(r"sid=\w+", server.ask("cons"))) - others)
        elif server_url.startswith("mysql"):
            server = request.getfixturevalue("mariadb")
            url = server.create_database()
            ours = "SELECT id FROM information_schema.processlist WHERE db = %s"
            with server.connect() as connection, connection.cursor() as cursor:
                yield url, lambda: cursor.execute(ours, [url.rpartition("/")[2]])
        else:
            ours = "SELECT FROM pg_stat_activity WHERE application_name = %s"
            with request.getfixturevalue("postgres").connect() as connection:
                yield (
                    f"{server_url}?application_name={namespace}",
                    lambda: connection.execute(ours, [namespace]).rowcount,
                )

    def test_dropping_a_store_closes_its_connections(self, tagged, namespace):
        url, connections = tagged
        store = open_store(url, StoreOptions(namespace))
        store.migrate()
        # SQLAlchemy finds a table absent on MySQL by an error, which it leaves in a cycle.
        gc.collect()
        gc.disable()
        try:
            store.members()
            assert connections() == 1
            del store
            wait_for(lambda: connections() == 0, "the connection to close", 10)
        finally:
            gc.enable()

    def test_a_closed_store_connects_again(self, tagged, store_on):
        url, connections = tagged
        store = store_on(url)
        store.join(NODE)
        store.close()
        wait_for(lambda: connections() == 0, "the connection to close")
        assert store.renew(NODE).alive

    def test_a_stopped_scheduler_keeps_no_connection(self, tagged, namespace):
        url, connections = tagged
        app = Scheduler(url, namespace=namespace)
        # MySQL has no listener, and ZooKeeper's shares the connection.
        least = 1 if url.startswith(("mysql", "zookeeper")) else 2
        with app:
            wait_for(lambda: connections() >= least, "the node's connections and its listener")
        wait_for(lambda: connections() == 0, "the connections to close")

    def test_dropping_a_sqlite_store_closes_its_file(self, tmp_path):
        store = open_store(f"sqlite:///{tmp_path}/onbeat.db", StoreOptions())
        store.members()
        # The last connection to close removes the write-ahead log.
        assert (tmp_path / "onbeat.db-wal").exists()
        del store
        assert not (tmp_path / "onbeat.db-wal").exists()
