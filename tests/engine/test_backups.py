"""Clusters with so many alike nodes that most are backups, under a fake clock."""

from collections import Counter
from datetime import timedelta

import pytest

from onbeat.triggers import At, Every
from tests.support.cluster import START


@pytest.fixture
def cluster(memory_cluster):
    """Only the memory store has wake-ups under a fake clock, and without them none is a backup."""
    return memory_cluster


def start(cluster, declare, count=6, **settings):
    """Start nodes "0", "1" and so on, and go to the 3rd second, when all know of each other."""
    settings = {"node_timeout": "4s"} | settings
    for number in range(count):
        node = cluster.start(app := _app(cluster, declare, str(number), settings))
        node.app = app
        cluster.advance("1ms")
    until(cluster, 3)
    return cluster.nodes


def _app(cluster, declare, name, settings):
    app = cluster.app(node_name=name, **settings)
    declare(app)
    return app


def every(cluster, interval, takes=0, **options):
    return lambda app: app.every(interval, name="job", **options)(cluster.handler(takes))


def until(cluster, second):
    cluster.advance(round(second - cluster.seconds(cluster.now), 3))


def backups(cluster):
    turns = [node.active and node.engine.node_state.backup_turn() for node in cluster.nodes]
    return [number for number, turn in enumerate(turns) if turn]


def lateness(cluster, since=3, job="job"):
    """For each start of a window from that second on, by how many milliseconds it was late."""
    return [
        (each.at - each.due) // timedelta(milliseconds=1)
        for each in cluster.ledger
        if each.job == job and cluster.seconds(each.due) >= since
    ]


def calls(cluster, seconds):
    """The calls that the nodes make in the next so many seconds."""
    for node in cluster.nodes:
        node.link.calls.clear()
    cluster.advance(seconds)
    return Counter(call for node in cluster.nodes for call in node.link.calls)


# What the store is spared


@pytest.mark.parametrize("count", [6, 16])
def test_looking_for_frequent_windows_costs_the_same_with_more_nodes(cluster, count):
    start(cluster, every(cluster, "1s"), count)
    until(cluster, 5)
    made = calls(cluster, 4)
    assert backups(cluster) == [*range(1, count - 1)]
    assert (lateness(cluster), cluster.started()) == ([0] * 7, [*range(1, 10)])
    # In each second: four turns, a look by each punctual node, and one after the firing.
    assert made["acquire_due"] <= 4 * 7
    assert made["claim"] <= 4 * 8


@pytest.mark.parametrize(("interval", "nodes"), [("1s", 1), ("10s", 8)])
def test_a_crowd_of_windows_is_offered_around_only_if_it_comes_seldom(cluster, interval, nodes):
    def declare(app):
        for number in range(40):
            app.every(interval, name=f"job {number}")(cluster.handler())

    start(cluster, declare, 8, workers=40)
    until(cluster, 10)
    ledger = [each for each in cluster.ledger if cluster.seconds(each.due) == 10]
    assert len(ledger) == 40
    assert len({each.node for each in ledger}) == nodes


def test_a_new_schedule_wakes_only_the_punctual_planners(cluster):
    tasks = []
    start(cluster, lambda app: tasks.append(app.task(name="job")(cluster.handler())))
    tasks[0].schedule(At(cluster.now + timedelta(milliseconds=40)), key="a")
    calls(cluster, "100ms")
    looked = [n for n, node in enumerate(cluster.nodes) if "acquire_due" in node.link.calls]
    assert (looked, lateness(cluster)) == ([0, 5], [0])


def test_without_wake_ups_no_node_is_a_backup(cluster):
    cluster.has_wake_ups = False
    start(cluster, every(cluster, "1s"))
    assert backups(cluster) == []


# When punctual nodes go


@pytest.mark.parametrize("gone", [[0, 1, 2], [3, 4, 5]], ids=["oldest", "newest"])
def test_no_window_is_late_when_half_of_the_nodes_leave(cluster, gone):
    nodes = start(cluster, every(cluster, "200ms"))
    for number in gone:
        nodes[number].begin_stop()
    until(cluster, 6)
    assert lateness(cluster) == [0] * 16


@pytest.mark.parametrize("end", ["kill", "begin_stop"])
def test_a_backup_steps_in_when_both_punctual_nodes_go(cluster, end):
    nodes = start(cluster, every(cluster, "1s"))
    until(cluster, 4.4)
    for number in (0, 5):
        getattr(nodes[number], end)()
    until(cluster, 12)
    assert lateness(cluster, 4.5) == [125] + [0] * 7
    assert backups(cluster) == []


def test_backups_stand_down_again_after_the_punctual_nodes_have_thawed(cluster):
    nodes = start(cluster, every(cluster, "500ms"))
    nodes[0].frozen = nodes[5].frozen = True
    until(cluster, 4.2)
    assert len(backups(cluster)) == 3
    nodes[0].frozen = nodes[5].frozen = False
    until(cluster, 8)
    assert (backups(cluster), lateness(cluster, 4)) == ([1, 2, 3, 4], [0] * 9)


def test_draining_the_punctual_nodes_makes_no_window_late(cluster):
    start(cluster, every(cluster, "200ms"), 7)
    for name in "06":
        cluster.admin.drain(name)
    until(cluster, 4)
    assert (backups(cluster), lateness(cluster)) == ([2, 3, 4], [0] * 6)


@pytest.mark.parametrize("has_new_job", [False, True])
def test_a_rolling_deploy_makes_no_window_late(cluster, has_new_job):
    def declare(app):
        every(cluster, "250ms")(app)
        if has_new_job:
            app.every("250ms", name="new")(cluster.handler())

    for old in list(start(cluster, every(cluster, "250ms"))):
        cluster.start(_app(cluster, declare, f"new {len(cluster.nodes)}", {"node_timeout": "4s"}))
        old.begin_stop()
        cluster.advance("500ms")
    assert lateness(cluster) == [0] * 13
    assert lateness(cluster, job="new") == [0] * 12 * has_new_job


def test_a_backup_steps_in_while_the_punctual_nodes_are_full(cluster):
    def declare(app):
        every(cluster, "200ms")(app)
        for name in "abcd":
            app.job(At(START + timedelta(seconds=4)), name=name)(cluster.handler("1m"))

    nodes = start(cluster, declare, workers=1)
    until(cluster, 3.9)
    for node in nodes[1:5]:
        node.frozen = True
    until(cluster, 4.3)
    assert Counter(each.node for each in cluster.ledger if each.job != "job") == {"0": 2, "5": 2}
    for node in nodes[1:5]:
        node.frozen = False
    until(cluster, 8)
    assert lateness(cluster, 5.6) == [0] * 13


# Work that is meant for a backup


@pytest.mark.parametrize("shards", [6, "per-node"])
def test_a_backup_starts_its_shard_on_time(cluster, shards):
    start(cluster, every(cluster, "1s", shards=shards))
    until(cluster, 7)
    assert lateness(cluster) == [0] * 30
    assert Counter(each.node for each in cluster.ledger[-30:]) == dict.fromkeys("012345", 5)


@pytest.mark.parametrize("option", ["require", "prefer"])
def test_a_frequent_job_that_names_its_node_is_on_time(cluster, option):
    start(cluster, every(cluster, "200ms", **{option: {"node": "2"}}))
    until(cluster, 7)
    assert lateness(cluster) == [0] * 21
    assert {each.node for each in cluster.ledger[-21:]} == {"2"}


def test_a_shard_that_waits_for_its_jobs_limit_waits_no_longer_on_a_backup(cluster):
    start(cluster, every(cluster, "5s", "200ms", shards=2, concurrency=1), 18)
    until(cluster, 11.3)
    assert {int(each.node) for each in cluster.ledger} & set(backups(cluster))
    late = sorted(lateness(cluster))
    assert (len(late), late[:2]) == (4, [0, 0])
    assert 200 <= late[2] <= late[3] <= 1200


def test_a_backup_takes_no_shard_for_the_wait_of_an_earlier_one(cluster):
    nodes = start(cluster, every(cluster, "1s", shards=1, overlap="allow"), 18, node_timeout="5s")
    until(cluster, 4.9)
    owner = nodes[int(cluster.ledger[-1].node)]
    for second in range(5, 10):
        owner.frozen = True
        until(cluster, second + 0.7)
        owner.frozen = False
        until(cluster, second + 0.9)
    assert len({each.node for each in cluster.ledger[-6:]}) == 1
    assert lateness(cluster, 5) == [700] * 5


def test_a_job_that_a_backup_declares_at_run_time_is_on_time(cluster):
    node = start(cluster, every(cluster, "1h"), node_timeout="5s")[2]
    node.app.every("600ms", name="new")(cluster.handler())
    node.engine.heartbeat.wakeup.set()
    until(cluster, 4.9)
    assert lateness(cluster, job="new") == [0] * 3


def test_a_backup_that_plans_a_schedule_keeps_a_window_that_falls_within_its_hold(cluster):
    tasks = []
    nodes = start(cluster, lambda app: tasks.append(app.task(name="job")(cluster.handler())))
    until(cluster, 3.125)
    tasks[0].schedule(At(cluster.now + timedelta(milliseconds=40)), key="a")
    planner = nodes[2].engine.planner

    def acquire(call):
        due = call()
        # The punctual planners look after this one has acquired the schedule, and see its hold.
        for node in (nodes[0], nodes[5]):
            node.turn_service(node.engine.notifier)
            node.turn_service(node.engine.planner)
        return due

    nodes[2].link.intercept("acquire_due", acquire)
    nodes[2].turn_service(planner)
    until(cluster, 4)
    assert lateness(cluster) == [0]


def test_a_changed_schedule_is_on_time(cluster):
    tasks = []
    start(cluster, lambda app: tasks.append(app.task(name="job")(cluster.handler())))
    tasks[0].schedule(Every("1h"), key="a")
    until(cluster, 3.3)
    tasks[0].schedule(Every("200ms"), key="a")
    until(cluster, 4)
    assert lateness(cluster) == [0] * 4


def test_a_burst_beside_a_job_that_fires_each_second_gets_every_node_at_once(cluster):
    def declare(app):
        every(cluster, "1s")(app)
        burst = app.job(At(START + timedelta(seconds=5)), name="burst", **options)
        burst(cluster.handler("1s"))

    # A grace this short keeps the window from being offered to one node, as in a large burst.
    options = {"missed": "skip", "grace": "500ms", "priority": 1}
    nodes = start(cluster, declare)
    until(cluster, 4.9)
    calls(cluster, "100ms")
    assert all("claim" in node.link.calls for node in nodes)


def test_each_backup_finds_a_task_that_sent_no_wake_up_before_it_is_due(cluster):
    tasks = []
    nodes = start(cluster, lambda app: tasks.append(app.task(name="job")(cluster.handler())), 24)
    for node in nodes:
        node.engine.dispatcher.on_arrival = lambda arrival: None
    tasks[0].using(delay="5s").enqueue()
    until(cluster, 7.999)
    assert [len(node.engine.dispatcher._queues) for node in nodes] == [1] * 24
    until(cluster, 8)
    assert lateness(cluster) == [0]


# Chores


def test_only_the_punctual_nodes_prune_and_others_take_that_over(cluster):
    nodes = start(cluster, every(cluster, "1s"), 7, history="2s")
    until(cluster, 8)
    assert [n for n, node in enumerate(nodes) if "prune_history" in node.link.calls] == [0, 6]
    nodes[0].kill()
    nodes[6].kill()
    until(cluster, 16)
    assert 13 <= min(due for due, _ in cluster.history("job")) <= 14


def test_the_history_is_pruned_while_the_newest_nodes_keep_restarting(cluster):
    settings = {"node_timeout": "4s", "history": "2s"}
    start(cluster, every(cluster, "1s"), 5, **settings)
    for second in range(4, 10):
        new = [cluster.start(_app(cluster, every(cluster, "1s"), name, settings)) for name in "ab"]
        until(cluster, second)
        for node in new:
            node.begin_stop()
    assert min(due for due, _ in cluster.history("job")) >= 6


def test_the_pause_between_counts_allows_for_the_nodes_that_count(cluster, monkeypatch):
    counted_by = []
    monkeypatch.setattr(
        "onbeat._policy.retention.pause_between_counts",
        lambda size, nodes: counted_by.append(nodes) or 30,
    )
    start(cluster, every(cluster, "1h"))
    until(cluster, 5)
    assert counted_by == [2, 2]


def test_a_slow_compaction_is_followed_by_a_pause(cluster, monkeypatch):
    monkeypatch.setattr("onbeat._engine.maintenance._RECORDS_BETWEEN_COMPACTIONS", 1)
    node = cluster.start(_app(cluster, every(cluster, "5s"), "0", {"node_timeout": "5m"}))

    def take_a_minute(call):
        cluster.elapsed += 60_000

    node.link.intercept("compact", take_a_minute)
    until(cluster, 94)
    assert node.link.calls.count("compact") == 1
    until(cluster, 101)
    assert node.link.calls.count("compact") == 2


def test_stats_that_are_written_less_often_arrive_whole_and_raise_no_false_alarm(cluster):
    start(cluster, every(cluster, "1s", shards=1, expect_success_every="2s"), 12)
    lags = []
    for second in range(4, 30):
        until(cluster, second + 0.5)
        stats = cluster.admin._context.stats().jobs["job"]
        lags.append(second - stats.outcomes["succeeded"])
        assert "job-overdue" not in [finding.code for finding in cluster.admin.doctor()]
    assert 10 <= max(lags) <= 12
    for node in cluster.nodes:
        node.begin_stop()
        node.turn_service(node.engine.stats_flusher)
    assert cluster.admin._context.stats().jobs["job"].outcomes == {"succeeded": 29}
