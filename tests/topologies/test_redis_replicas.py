"""Waiting for replicas."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import pytest

from onbeat import Admin, StoreError
from onbeat.stores import open_locks, open_store
from onbeat.stores.lock_protocol import LockOptions
from onbeat.stores.protocols import StoreOptions
from onbeat.testing.store_contract.rig import Rig
from tests.stores.test_connections import CALLS, make_call
from tests.support.servers import RedisServer
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.server, pytest.mark.slow, pytest.mark.matrix]

READS = {
    *(
        "busy_shards",
        "catalog",
        "controls",
        "count",
        "count_live",
        "live_ids",
        "expired",
        "fronts",
        "limit_entries",
        "queue_sizes",
        "server_info",
        "jobs",
        "members",
    ),
    *("namespaces", "kv_entries", "pending_id", "revision", "run", "running", "runs", "schedules"),
    *("finished", "history_groups", "waiting", "migrate", "stored_format", "acquire_due"),
    *("scan", "last_token"),
}
UNACKNOWLEDGED = "0 of wait_replicas=1 acknowledged"


def findings(url):
    with Admin(url) as admin:
        return {finding.code for finding in admin.doctor()} & {"failover-loses", "few-replicas"}


def test_a_write_is_acknowledged_only_once_a_replica_has_it():
    with RedisServer() as primary, primary.new_replica() as replica:
        primary.wait_for_replicas(1)
        url = f"{primary.url}?wait_replicas=1"
        assert findings(primary.url) == {"failover-loses"}
        assert findings(url) == set()
        with closing(Rig(url)) as rig:
            live = f"onbeat:{{{rig.namespace}}}:live"
            assert replica.ask("HEXISTS", live, rig.enqueue("task", None))

        os.kill(replica.pid, signal.SIGSTOP)
        with closing(open_locks(url, LockOptions(deadline=1))) as locks:
            names = map(str, count())
            wait_for(lambda: UNACKNOWLEDGED in failure(locks.acquire, next(names), 60_000), "it")
        replica.kill()


def test_a_write_that_finds_its_work_done_still_gives_replicas_something_to_confirm():
    def offset():
        return primary.ask("INFO", "replication")["master_repl_offset"]

    with RedisServer() as primary, primary.new_replica():
        primary.wait_for_replicas(1)
        primary.ask("CONFIG", "SET", "repl-ping-replica-period", 3600)
        with closing(Rig(f"{primary.url}?wait_replicas=1")) as rig:
            rig.enqueue("task", None)
            keys = set(primary.ask("KEYS", "*"))
            for limit in (0, 1):
                primary.ask("CONFIG", "SET", "maxmemory", limit)
                before = offset()
                make_call(rig.store, "cancel")
                # More than the request for an acknowledgement.
                assert offset() - before > 100
            assert set(primary.ask("KEYS", "*")) == keys


def test_without_replicas_every_write_fails_and_every_read_works(redis_server, namespace):
    url = f"{redis_server.url}?wait_replicas=1"
    assert findings(url) == {"few-replicas"}

    def check(call):
        with closing(open_store(url, StoreOptions(namespace, 20 if call in READS else 1))) as store:
            if call in READS:
                make_call(store, call)
            else:
                wait_for(lambda: UNACKNOWLEDGED in failure(make_call, store, call), call)

    calls = CALLS.keys() - {"compact", "listen", "transaction"}
    with ThreadPoolExecutor(len(calls)) as threads:
        list(threads.map(check, calls))


def failure(call, *arguments):
    with pytest.raises(StoreError) as caught:
        call(*arguments)
    return str(caught.value)
