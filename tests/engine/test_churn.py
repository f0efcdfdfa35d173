"""Nodes, lock names and failures come and go, and leave nothing behind."""

import gc
import os
import weakref

import pytest

from onbeat import Locks, Scheduler
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

# The share of 1,000 nodes, 10,000 lock names and 200 failures.
SCALE = float(os.environ.get("ONBEAT_TEST_CHURN_SCALE", "0.1"))


def test_nodes_with_ever_new_names_and_jobs_leave_no_records(memory_cluster):
    cluster, on_record = memory_cluster, []
    options = {"node_timeout": "10m", "retire_after": "10m"}
    cluster.start(cluster.app(node_name="stays", **options))
    for number in range(int(1000 * SCALE)):
        app = cluster.app(node_name=f"pod-{number}", **options)
        app.task(lambda: None, name="work", description=f"release {number}")
        node = cluster.start(app)
        node.kill() if number % 2 else node.begin_stop()
        cluster.advance("2m")
        members = cluster.store.members()
        on_record.append(len(members.nodes) + len(members.manifests))
    # An hour's nodes, and the manifests that have yet to lapse.
    assert max(on_record) < 60
    cluster.advance("2h")
    assert [node.name for node in cluster.admin.nodes(ended=True)] == ["stays"]
    assert len(cluster.store.members().manifests) == 1


def test_a_lock_for_each_order_leaves_no_objects_and_its_rows_can_be_pruned(tmp_path):
    orders = int(10_000 * SCALE)
    with Locks(f"sqlite:///{tmp_path}/locks.db") as locks:

        @locks.lock("order-{number}")
        def ship(number):
            pass

        def objects_after(numbers):
            for number in numbers:
                ship(number)
            gc.collect()
            return len(gc.get_objects())

        halfway = objects_after(range(orders // 2))
        assert objects_after(range(orders // 2, orders)) - halfway < orders / 10
        with locks.lock("order-held"):
            pruned = []

            def prune():
                pruned.append(locks.prune("order-", expired_for=0))
                return sum(pruned) == orders

            wait_for(prune, "the last deadline to pass")
            assert [record.name for record in locks.records()] == ["order-held"]


@pytest.mark.parametrize("kind", ["plain", "coroutine"])
def test_failures_do_not_keep_their_frames_alive(kind, caplog):
    class Buffer(bytearray):
        pass

    # pytest would keep each record, and with it the exception.
    caplog.set_level("CRITICAL", "onbeat")
    app, buffers, failures = Scheduler("memory://", workers=1, async_workers=1), [], 200 * SCALE

    def plain():
        buffer = Buffer(int(50_000_000 * SCALE))
        buffers.append(weakref.ref(buffer))
        raise ValueError("it failed")

    async def coroutine():
        plain()

    work = app.task(coroutine if kind == "coroutine" else plain)
    with app:
        for _ in range(int(failures)):
            work.enqueue()
        wait_for(lambda: len(app.admin.runs(state="failed", limit=999)) == failures, "the failures")
        # With no help from the collector, which a few large objects would never set off.
        wait_for(lambda: sum(each() is not None for each in buffers) <= 1, "the memory to be freed")
