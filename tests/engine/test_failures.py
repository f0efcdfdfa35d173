"""Nodes die, stores go away, and messages get lost."""

import logging

import pytest


def node_with(cluster, name, handler, interval="1m", **options):
    app = cluster.app(node_name=name)
    app.every(interval, name="job", **options)(handler)
    return cluster.start(app)


def pair(cluster, handler, interval="1m", **options):
    return [node_with(cluster, name, handler, interval, **options) for name in "AB"]


def asks_for_runs(node, requests, survey):
    return bool(requests)


def test_a_failover_run_starts_again_within_the_node_timeout(cluster):
    a, _ = pair(cluster, cluster.handler("5s"), "20s", failover=True)
    cluster.advance("21s")
    a.kill()
    killed = cluster.now
    cluster.advance("15s")
    first, second = cluster.ledger
    assert (second.node, second.due, second.attempt) == ("B", first.due, 2)
    assert (second.at - killed).total_seconds() <= 10
    assert cluster.history() == [(20, "succeeded")]


def test_any_other_run_is_lost_and_the_schedule_goes_on(cluster):
    a, _ = pair(cluster, cluster.handler("5s"), "20s")
    cluster.advance("21s")
    a.kill()
    cluster.advance("25s")
    assert cluster.started() == [20, 40]
    assert cluster.history() == [(20, "lost"), (40, "succeeded")]
    assert cluster.admin.runs(state="lost")[0].reason == "node A died during the run"


def test_a_run_that_was_not_yet_claimed_is_never_lost(cluster):
    a, _ = pair(cluster, cluster.handler(), "20s")
    a.link.intercept("fire", lambda fire: (a.kill(), fire())[1])
    cluster.advance("35s")
    assert [(start.node, start.attempt) for start in cluster.ledger] == [("B", 1)]


def test_three_deaths_at_one_point_fail_a_run_that_was_alone(memory_cluster):
    cluster = memory_cluster
    nodes = {
        name: node_with(cluster, name, cluster.handler("1h"), failover=True) for name in "ABCD"
    }
    for attempt in (1, 2, 3):
        while len(cluster.ledger) < attempt:
            cluster.advance("1s")
        nodes[cluster.ledger[-1].node].kill()
    cluster.advance("11s")
    (run,) = cluster.admin.runs(state="failed")
    assert run.reason == "3 nodes died while running it, the last two with no other run"
    assert run.attempt == 3


def test_a_reaper_that_dies_leaves_the_rest_to_another(cluster):
    a, b = pair(cluster, cluster.handler("1m"), "20s")
    node_with(cluster, "C", cluster.handler(), "20s")
    cluster.advance("21s")
    a.kill()
    b.link.intercept("end_node", lambda end: (b.kill(), setattr(b.link, "down", True), end())[2])
    cluster.advance("16s")
    assert b.frozen
    assert cluster.history() == [(20, "lost")]


def test_a_reaper_that_comes_second_soon_looks_again(memory_cluster):
    cluster = memory_cluster
    a, b = pair(cluster, cluster.handler("5s"), "20s", failover=True)
    cluster.advance("21s")
    a.kill()
    killed = cluster.now
    # The first call stands for another reaper, which is then cut off.
    b.link.intercept("end_node", lambda end: (end(), end())[1])
    cluster.advance("15s")
    assert (cluster.ledger[1].at - killed).total_seconds() <= 10


def test_a_resumed_node_is_refused_and_rejoins(cluster, caplog):
    a, b = pair(cluster, cluster.handler("5s", stubborn=True), "30s", failover=True)
    cluster.advance("31s")
    old_id, a.frozen = a.id, True
    cluster.advance("11s")
    a.frozen = False
    cluster.advance("1s")
    assert "was refused" in caplog.text
    assert [(run.state, run.node_id) for run in cluster.admin.runs()] == [("running", b.id)]
    states = {node.id: node.state for node in cluster.admin.nodes(ended=True)}
    assert states == {old_id: "dead", a.id: "alive", b.id: "alive"}


def test_a_claim_that_arrives_after_a_freeze_is_not_started(cluster):
    a, _ = pair(cluster, cluster.handler(), "30s", failover=True)

    def freeze(claim):
        claimed, a.frozen = claim(), True
        cluster.advance("15s")
        a.frozen = False
        return claimed

    a.link.intercept(
        "claim", freeze, lambda _, requests, survey: requests and cluster.elapsed >= 30_000
    )
    cluster.advance("50s")
    assert [(start.node, start.attempt) for start in cluster.ledger] == [("B", 2)]


@pytest.mark.parametrize("lost", ["request", "reply"])
@pytest.mark.parametrize(
    "step", ["join", "update_catalog", "acquire_due", "fire", "claim", "renew", "complete"]
)
def test_a_store_error_at_each_step_costs_no_window(cluster, step, lost):
    app = cluster.app()
    app.every("2s", name="job")(cluster.handler("100ms"))
    node = cluster.start(app, begin=False)
    at_work = {
        "acquire_due": lambda *_: cluster.elapsed >= 2000,
        "claim": lambda _, requests, survey: requests and cluster.elapsed >= 2000,
    }
    dropped = node.link.lose(lost, step, at_work.get(step, lambda *_: True))
    cluster.advance("7s")
    assert dropped
    assert [(cluster.seconds(each.due), each.attempt) for each in cluster.ledger] == [
        (2, 1),
        (4, 1),
        (6, 1),
    ]
    assert cluster.history() == [(2, "succeeded"), (4, "succeeded"), (6, "succeeded")]


@pytest.mark.parametrize("lateness", ["1s", "5m"])
@pytest.mark.slow
def test_a_claim_that_commits_long_after_it_failed_is_released(memory_cluster, lateness):
    cluster = memory_cluster
    node = node_with(cluster, "A", cluster.handler(), "10m")
    cluster.advance("1s")
    delayed = node.link.lose("request", "claim", asks_for_runs)
    cluster.advance("599s")
    cluster.advance(lateness)
    # Another window's run is pending just as the old request reaches the store.
    node.link.intercept("fire", lambda fire: (fire(), delayed[0]())[0])
    cluster.advance(1200 - cluster.elapsed / 1000 + 31)
    assert cluster.started() == [600, 1200]
    assert [start.attempt for start in cluster.ledger] == [1, 1]


def test_nobody_is_reaped_after_an_outage_longer_than_the_lease(cluster, caplog):
    nodes = pair(cluster, cluster.handler("20s", stubborn=True), "30s")
    cluster.advance("31s")
    for node in nodes:
        node.link.down = True
    cluster.advance("65s")
    # B is back first, and sees a lease that ran out long ago.
    nodes[1].link.down = False
    cluster.advance("5s")
    nodes[0].link.down = False
    # The third window waits for A's outcome, and then takes twenty seconds.
    cluster.advance("25s")
    assert [node.state for node in cluster.admin.nodes(ended=True)] == ["alive", "alive"]
    # The handler never heard of the doubt and did all its work.
    assert cluster.history()[:3] == [(30, "succeeded"), (60, "skipped"), (90, "succeeded")]
    warnings = [each.message for each in caplog.records if each.levelno >= logging.WARNING]
    assert sum("the store is away" in each for each in warnings) == 2 * 3
    assert sum("the store is back" in each for each in warnings) == 2


@pytest.mark.parametrize(("failover", "states"), [(False, ["lost"]), (True, ["running"])])
def test_a_handler_that_stopped_for_a_lapsed_lease_did_not_succeed(cluster, failover, states):
    node = node_with(cluster, "A", cluster.handler("25s"), "30s", failover=failover)
    cluster.advance("31s")
    node.link.down = True
    cluster.advance("12s")
    node.link.down = False
    cluster.advance("3s")
    assert [run.state for run in cluster.admin.runs()] == states
    assert len(cluster.ledger) == 1 + failover


def test_a_starting_node_retries_at_least_every_two_seconds(memory_cluster):
    cluster = memory_cluster
    node = cluster.start(cluster.app(), begin=False)
    node.link.down = True
    for _ in range(30):
        node.link.buckets_read.clear()
        cluster.advance("2s")
        # Each try to join begins with a look for an unfinished restore.
        assert "restore" in node.link.buckets_read
    node.link.down = False
    cluster.advance("2s")
    assert len(cluster.admin.nodes()) == 1


@pytest.mark.slow
def test_records_of_ended_nodes_expire(memory_cluster):
    cluster = memory_cluster
    cluster.start(cluster.app(node_name="stays", node_timeout="1m"))
    cluster.start(cluster.app()).kill()
    cluster.start(cluster.app()).begin_stop()
    cluster.advance("59m")
    assert len(cluster.admin.nodes(ended=True)) == 3
    cluster.advance("2m")
    assert [node.name for node in cluster.admin.nodes(ended=True)] == ["stays"]


@pytest.mark.parametrize("downtime", ["130s", "95s"], ids=["after the window", "just before it"])
def test_a_crashed_run_does_not_cost_the_window_after_a_restart(cluster, downtime):
    node = node_with(cluster, "A", cluster.handler("5s"), "100s")
    cluster.advance("101s")
    node.kill()
    cluster.advance(downtime)
    node_with(cluster, "B", cluster.handler("5s"), "100s")
    cluster.advance("20s")
    assert cluster.history() == [(100, "lost"), (200, "succeeded")]


@pytest.mark.parametrize("end_node", ["kill", "begin_stop"])
def test_a_missed_window_waits_behind_a_run_that_starts_again(cluster, end_node):
    node = node_with(cluster, "A", cluster.handler("1h"), "100s", failover=True)
    cluster.advance("101s")
    getattr(node, end_node)()
    cluster.advance("130s")
    node_with(cluster, "B", cluster.handler("5s"), "100s", failover=True)
    cluster.advance("25s")
    assert cluster.history() == [(100, "succeeded"), (200, "succeeded")]
    _, again, missed = cluster.ledger
    assert (missed.at - again.at).total_seconds() >= 5


def test_a_claim_that_returns_after_the_stop_began_is_released(cluster):
    node = node_with(cluster, "A", cluster.handler(), "10s")
    node.link.intercept(
        "claim", lambda claim: (node.engine.begin_stop(0), claim())[1], asks_for_runs
    )
    cluster.advance("11s")
    assert (cluster.ledger, cluster.history()) == ([], [(10, "pending")])
