"""Redis with very many dynamic schedules, and with no memory left."""

from contextlib import closing

import pytest
from msgspec.structs import replace

from onbeat._core.errors import StoreError
from onbeat._core.limits import Rate
from onbeat._core.operations import (
    CancelResult,
    ClaimRequest,
    Effects,
    Envelope,
    InsertParams,
    PartitionRules,
    When,
)
from onbeat._core.partitions import PartitionQueue
from onbeat._core.records import KvEntry
from onbeat.testing.store_contract.rig import QUEUE, Rig
from tests.support.servers import RedisServer


def test_no_poll_or_listing_does_more_work_for_more_schedules():
    with RedisServer() as server, server.client() as client, closing(Rig(server.url)) as rig:
        owner, other = rig.node("task"), rig.node("job")

        def work():
            client.config_resetstat()
            assert rig.store.acquire_due(other, 5, 0).earliest == rig.now
            assert len(rig.store.acquire_due(owner, 8, 0).jobs) == 5
            assert len(rig.store.jobs("", 5)) == 2
            assert rig.apply(rig.firing("task", [], key="0", wake_at=rig.now)).applied
            stats = client.info("commandstats")
            return sum(each["calls"] for name, each in stats.items() if "eval" not in name)

        rig.now -= 10
        rig.schedule("task", *map(str, range(10)))
        rig.now += 10
        few = work()
        rig.now -= 10
        rig.schedule("task", *map(str, range(20_000)))
        rig.now += 10
        assert work() < 2 * few

        assert rig.update_catalog(delete=["task", "job"])
        left = {key.decode().replace(f"{{{rig.namespace}}}:", "") for key in client.keys("*")}
        kinds = {key.split(":")[1] for key in left}
        assert kinds == {"meta", "nodes", "manifests", "manifest", "namespaces"}


def test_a_full_server_lets_runs_with_partitions_and_expiries_go_on():
    with RedisServer() as server, server.client() as client, closing(Rig(server.url)) as rig:
        node, queue = rig.node("task"), PartitionQueue("task", "a", "", QUEUE).name
        rig.store.enqueue([InsertParams(rig.run("task", queue=queue), When(0), expires=5)], True)
        client.config_set("maxmemory", 1, "maxmemory-policy", "noeviction")

        rules = PartitionRules("task", rate=Rate(9, 1000))
        (run,) = rig.store.claim(node, [ClaimRequest(QUEUE, 9, "task", partitions=rules)]).runs
        assert rig.store.complete([rig.released(run)]) == []
        rig.now += 1000
        outcomes = [rig.finished(each, "skipped") for each in rig.store.expired(9).runs]
        assert rig.store.expire(outcomes, {}) == [run.id]
        assert rig.store.prune_limit_entries(9) == 1


def test_a_full_server_refuses_producers_whole_and_lets_the_others_go_on():
    with RedisServer() as server, server.client() as client, closing(Rig(server.url)) as rig:
        node = rig.node("task")
        rig.schedule("task", "a", "b", "dropped")
        waiting = rig.enqueue("task", None, 99)
        effects = Effects((Envelope("task", "x", "a"),), (KvEntry("bucket", "key", "text"),))
        client.config_set("maxmemory", 1, "maxmemory-policy", "noeviction")

        before = rig.store.schedules("task", "", 9)
        for produce in (lambda: rig.schedule("task", "a", "c"), lambda: rig.enqueue("task", "c")):
            with pytest.raises(StoreError, match="maxmemory"):
                produce()
        assert rig.store.schedules("task", "", 9) == before

        assert rig.store.renew(node).alive
        assert rig.store.drop_schedule("task", "dropped")
        assert len(rig.store.acquire_due(node, 9, 500).jobs) == 3
        rig.apply(*(rig.firing("task", [rig.run("task", key=key)], key=key) for key in "ab"))
        first, second = rig.claim(node)
        rig.store.set_progress([replace(first, progress="1")])
        assert rig.store.cancel(second.id, "why") is CancelResult.STARTED
        assert rig.store.cancel(waiting, "why", effects) is CancelResult.CANCELLED
        outcomes = [rig.finished(first), rig.released(second)]
        assert rig.store.complete(outcomes, {first.id: effects}) == []
        rig.store.append_messages(effects.messages)
        rig.store.write_kv(effects.kv_entries)
        assert rig.store.swap_kv(effects.kv_entries[0], [KvEntry("bucket", "key", "x" * 2**20)])
        assert rig.store.swap_kv(KvEntry("bucket", "new", None), [KvEntry("bucket", "new", "text")])
        assert [len(text) for text in rig.kv_entries("bucket").values()] == [2**20, 4]
        assert rig.store.join(node).alive
        assert rig.store.queue_sizes(9) == rig.store.waiting(QUEUE, None, 9) == []
        assert rig.store.count("task", "cancelled", 9) == 2
        assert rig.store.namespaces() == [rig.namespace]
        assert rig.store.server_info().settings["maxmemory"] == "1"
        assert rig.job("task", "a").schedule_state == "xxx"
        assert rig.update_catalog(delete=["task"])
