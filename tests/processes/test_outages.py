"""The store is late, restarts, or loses its data."""

import sqlite3
import time
from contextlib import closing

import pytest

from tests.processes.cluster import A_FEW_SECONDS, NODE_TIMEOUT
from tests.support.servers import MariadbServer, PostgresServer, RedisServer, ZookeeperServer

pytestmark = [pytest.mark.slow, pytest.mark.server]

AWAY = "WARNING the store is away"
BACK = "WARNING the store is back"
SECONDS_BETWEEN_REPORTS = 30


@pytest.fixture(params=[PostgresServer, MariadbServer, RedisServer, ZookeeperServer])
def server(request):
    with request.param() as server:
        yield server


def skipped_windows(cluster):
    """Since the first that ran. Nodes that are slow to join may skip one before it."""
    first = min(entry.due for entry in cluster.ledger.entries(job="tick"))
    return sorted(
        round(record.due.timestamp()) + n
        for record in cluster.admin.runs(state="skipped")
        if record.due.timestamp() > first
        for n in range(record.windows)
    )


def test_a_node_that_starts_before_its_store_joins_when_it_comes(server, cluster_on):
    cluster = cluster_on(server.url)
    server.stop()
    early, impatient = cluster.start("early"), cluster.start("impatient")
    early.wait_for_log(AWAY)
    impatient.wait_for_log(AWAY)
    impatient.stop()

    server.start()
    back_at = time.time()
    cluster.wait_for_windows(1)

    (node,) = cluster.admin.nodes(ended=True)
    assert (node.name, node.state) == ("early", "alive")
    # It retries at least every two seconds.
    assert node.started.timestamp() - back_at < 2 + A_FEW_SECONDS
    assert f":{server.port}" in early.complaints()[0]
    for log in (early.log(), impatient.log()):
        assert server.password not in log
        assert "Traceback" not in log


def test_a_restart_that_outlasts_every_lease_costs_no_node(server, cluster_on):
    cluster = cluster_on(server.url)
    began = time.monotonic()
    nodes = cluster.join("a", "b")
    cluster.wait_for_windows(1)

    server.stop()
    time.sleep(NODE_TIMEOUT + 1)  # The length of the outage.
    server.start()
    for node in nodes:
        node.wait_for_log(BACK)
    # Long enough for each node to have judged the other's lease.
    cluster.wait_for_windows(NODE_TIMEOUT + 2)

    assert cluster.states() == [("a", "alive"), ("b", "alive")]
    assert cluster.ledger.duplicates("tick") == []
    assert cluster.ledger.gaps("tick") == skipped_windows(cluster) != []
    reports = 1 + (time.monotonic() - began) // SECONDS_BETWEEN_REPORTS
    for node in nodes:
        assert 1 <= node.log().count(AWAY) <= reports
        assert [line for line in node.complaints() if not line.startswith((AWAY, BACK))] == []
        assert server.password not in node.log()


@pytest.mark.matrix
def test_a_locked_sqlite_file_that_outlasts_every_lease_costs_no_node(cluster_on, tmp_path):
    cluster = cluster_on(f"sqlite:///{tmp_path}/jobs.db")
    nodes = cluster.join("a", "b")
    cluster.wait_for_windows(1)

    with closing(sqlite3.connect(tmp_path / "jobs.db", timeout=30)) as other_program:
        other_program.execute("BEGIN EXCLUSIVE")
        for node in nodes:
            node.wait_for_log(AWAY)
        time.sleep(NODE_TIMEOUT + 1)  # The rest of the outage.
    for node in nodes:
        node.wait_for_log(BACK)
    cluster.wait_for_windows(NODE_TIMEOUT + 2)

    assert cluster.states() == [("a", "alive"), ("b", "alive")]
    assert cluster.ledger.duplicates("tick") == []
    assert cluster.ledger.gaps("tick") == skipped_windows(cluster) != []


@pytest.mark.matrix
def test_no_window_runs_twice_when_the_sqlite_file_is_replaced(cluster_on, tmp_path):
    cluster = cluster_on(f"sqlite:///{tmp_path}/jobs.db")
    (old,) = cluster.join("a")
    cluster.wait_for_windows(2)

    for file in list(tmp_path.glob("jobs.db*")):
        file.unlink()
    cluster.join("b")
    old.wait_for_log("was replaced or removed while this process had it open")
    cluster.wait_for_windows(3)

    assert cluster.ledger.duplicates("tick") == []


@pytest.mark.matrix
def test_the_schedule_recovers_when_redis_is_emptied(cluster_on):
    with RedisServer() as server, server.client() as client:
        cluster = cluster_on(server.url)
        nodes = cluster.join("a", "b")
        cluster.wait_for_windows(2)

        client.flushall()
        for node in nodes:
            node.wait_for_log("the store has lost its data")
            node.wait_until_joined(times=2)
        cluster.wait_for_windows(2)

        assert cluster.states() == [("a", "alive"), ("b", "alive")]
        assert [(job.name, job.nodes) for job in cluster.admin.jobs()] == [("tick", 2)]
    assert cluster.ledger.duplicates("tick") == []
    tokens = [entry.token for entry in cluster.ledger.entries()]
    assert tokens == sorted(set(tokens))
    assert not any("Traceback" in node.log() for node in nodes)
