"""Tasks across processes: limits, clocks, deaths and a full store."""

import re
import time
from itertools import accumulate, count

import pytest

from onbeat import StoreError
from tests.processes.cluster import NODE_TIMEOUT
from tests.processes.producing import DELAY
from tests.processes.queueing import CONCURRENCY
from tests.support.servers import RedisServer
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

QUEUEING = {"module": "queueing", "jobs": {}}


def succeeded(cluster, job):
    return len(cluster.admin.runs(job=job, state="succeeded", limit=10_000))


def most_at_once(ledger, job):
    steps = [(entry.at, 1) for entry in ledger.entries("started", job=job)]
    steps += [(entry.at, -1) for entry in ledger.entries("finished", job=job)]
    return max(accumulate(step for _, step in sorted(steps)))


def test_concurrency_holds_across_processes(cluster, tasks_of):
    tasks, total = tasks_of(cluster), 60
    # No node can reach the limit alone, and together they have room for far more.
    cluster.join("a", "b", "c", "d", workers=CONCURRENCY - 1, **QUEUEING)
    tasks.app.enqueue_many(tasks.limited.prepare() for _ in range(total))
    wait_for(lambda: len(cluster.ledger.entries(job="limited")) >= CONCURRENCY, "a full house")
    # Long enough for every node to have looked for work.
    cluster.wait_for_windows(2)
    assert len(cluster.ledger.entries(job="limited")) == CONCURRENCY

    tasks.open_gate()
    wait_for(lambda: succeeded(cluster, "limited") == total, "all to succeed")

    assert most_at_once(cluster.ledger, "limited") == CONCURRENCY
    assert len(cluster.ledger.entries(job="limited")) == total


@pytest.mark.parametrize("offset", [-180, 180])
@pytest.mark.matrix
def test_a_delay_counts_from_the_stores_clock(cluster, tasks_of, offset):
    tasks_of(cluster).open_gate()
    producer = cluster.start("producer", {}, module="producing", clock=offset)
    cluster.join("node", **QUEUEING)
    ready = wait_for(lambda: re.search(r"ready at (\S+)\n", producer.log()), "the producer")
    assert float(ready[1]) - time.time() == pytest.approx(offset, abs=60)

    before = time.time()
    producer.proceed()
    assert producer.wait() == 0
    after = time.time()
    wait_for(lambda: succeeded(cluster, "gated") == 2, "both tasks to succeed")

    enqueued, moved = cluster.ledger.entries(job="gated")
    for entry in (enqueued, moved):
        assert before <= entry.due - DELAY <= after
    assert cluster.ledger.early() == []


@pytest.mark.matrix
def test_a_task_that_kills_its_process_fails_alone(cluster, tasks_of):
    tasks, names = tasks_of(cluster), (f"node-{number}" for number in count())
    innocents = [tasks.innocent.enqueue() for _ in range(4)]
    fatal = tasks.fatal.enqueue()
    innocents += [tasks.innocent.enqueue() for _ in range(4)]
    nodes = cluster.join(next(names), **QUEUEING)
    wait_for(lambda: len(cluster.ledger.entries(job="innocent")) == 8, "all to share one node")
    tasks.open_gate()

    def all_have_ended():
        # As a supervisor would.
        if nodes[-1].process.poll() is not None:
            nodes.append(cluster.start(next(names), **QUEUEING))
        return all(each.status() not in ("pending", "running") for each in (fatal, *innocents))

    wait_for(all_have_ended, "every task to end", 120)

    assert fatal.status() == "failed"
    # Two deaths in company make it a suspect, and two alone show that it is the cause.
    deaths = len(cluster.ledger.entries(job="fatal"))
    assert 4 <= deaths <= 5
    assert [node.process.poll() for node in nodes] == [1] * deaths + [None]
    assert [each.status() for each in innocents] == ["succeeded"] * 8
    assert all(record.attempt > 1 for record in cluster.admin.runs(job="innocent"))


@pytest.mark.matrix
def test_a_full_redis_refuses_new_tasks_and_is_still_drained(cluster_on, tasks_of):
    with RedisServer() as server, server.client() as client:
        cluster = cluster_on(server.url)
        tasks, total = tasks_of(cluster), 2000
        tasks.app.enqueue_many(tasks.count.using(key=n).prepare(n) for n in range(total))
        client.config_set("maxmemory", 1, "maxmemory-policy", "noeviction")

        before = {key: client.dump(key) for key in client.scan_iter()}
        for key in (None, "new", 0):
            with pytest.raises(StoreError, match="maxmemory"):
                tasks.count.using(key=key).enqueue(-1)
        assert {key: client.dump(key) for key in client.scan_iter()} == before

        assert tasks.count.cancel(0)
        assert tasks.count.reschedule(1, delay=0)
        nodes = cluster.join("a", "b", **QUEUEING)
        wait_for(lambda: succeeded(cluster, "count") == total - 1, "the queue to drain")
        # Long enough for a lease to lapse, were heartbeats refused.
        cluster.wait_for_windows(NODE_TIMEOUT + 1)
        for node in nodes:
            node.stop()

        assert sorted(number for number, _ in tasks.start_log) == list(range(1, total))
        assert cluster.states() == [("a", "left"), ("b", "left")]
        assert [node.complaints() for node in nodes] == [[], []]
