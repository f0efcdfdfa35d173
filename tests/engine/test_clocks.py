"""Only the store's clock decides."""

import pytest

DAY = 86_400_000


def node_with(cluster, interval, name="A", skew=0, takes=0):
    app = cluster.app(node_name=name)
    app.every(interval, name="job")(cluster.handler(takes))
    return cluster.start(app, skew=skew)


def test_skewed_instance_clocks(cluster, caplog):
    nodes = [
        node_with(cluster, "5s", name, skew)
        for name, skew in (("slow", -180_000), ("right", 0), ("fast", 180_000))
    ]
    cluster.advance("12s")
    offsets = {node.name: node.clock_offset for node in cluster.admin.nodes()}
    for node in nodes:
        cluster.advance("10s")
        node.begin_stop()
    assert cluster.started() == list(range(5, 41, 5))
    assert all(start.at == start.due for start in cluster.ledger)
    assert {start.node for start in cluster.ledger} == {"slow", "right", "fast"}
    assert offsets == {"slow": -180, "right": 0, "fast": 180}
    assert caplog.text.count("180.0 s behind") == caplog.text.count("180.0 s ahead of") == 1


@pytest.mark.parametrize("skew", [-180_000, 180_000])
def test_a_skewed_instance_starts_a_delayed_task_on_time(memory_cluster, skew):
    cluster, app = memory_cluster, memory_cluster.app()
    task = app.task(cluster.handler(), name="task")
    cluster.start(app, skew=skew)
    task.using(delay="10s").enqueue()
    cluster.advance("20s")
    assert [cluster.seconds(start.at) for start in cluster.ledger] == [10]


def test_an_instance_clock_that_steps_back_has_no_effect(cluster):
    node = node_with(cluster, "2s")
    cluster.advance("5s")
    node.clock.skew = -DAY
    cluster.advance("10s")
    node.clock.skew = 0
    cluster.advance("5s")
    assert cluster.started() == list(range(2, 21, 2))


def test_a_store_clock_that_steps_back_repeats_no_window(cluster, caplog):
    node_with(cluster, "2s")
    node_with(cluster, "2s", "B")
    cluster.advance("21s")
    cluster.store_step = -10_000
    cluster.advance("20s")
    assert cluster.started() == list(range(2, 31, 2))
    assert all(start.at >= start.due for start in cluster.ledger)
    assert "the store's clock jumped 10s back" in caplog.text


def test_a_store_clock_that_jumps_a_day_ahead_and_back(cluster, caplog):
    node_with(cluster, "2s")
    node_with(cluster, "2s", "B")
    cluster.advance("15s")
    cluster.store_step = DAY
    cluster.advance("4s")
    cluster.store_step = 0
    before = cluster.started()
    cluster.advance("10s")
    assert cluster.started() == before
    assert len(set(before)) == len(before)
    assert [node.state for node in cluster.admin.nodes(ended=True)] == ["alive", "alive"]
    (job,) = cluster.admin.jobs()
    assert job.problems == [
        "its cursor is 23h59m ahead of the store's clock; reset-cursor resumes it at once"
    ]
    assert "onbeat reset-cursor" in caplog.text

    assert cluster.admin.reset_cursor("job")
    cluster.advance("6s")
    assert cluster.started()[-2:] == [32, 34]
    assert cluster.admin.jobs()[0].problems == []
    assert not cluster.admin.reset_cursor("job")


@pytest.mark.parametrize("delay", range(0, 5000, 700))
def test_a_jump_ahead_gets_no_healthy_node_reaped_and_no_history_pruned(memory_cluster, delay):
    cluster = memory_cluster
    node_with(cluster, "30s")
    cluster.advance("700ms")
    node_with(cluster, "30s", "B")
    cluster.advance(65 + delay / 1000)
    cluster.store_step = 30 * DAY
    cluster.advance("8s")
    assert [node.state for node in cluster.admin.nodes(ended=True)] == ["alive", "alive"]
    assert cluster.history()[:2] == [(30, "succeeded"), (60, "succeeded")]


def test_a_node_that_died_while_the_clock_was_ahead_is_still_reaped(cluster):
    cluster.store_step = DAY
    dying = node_with(cluster, "1h")
    dying.kill()
    cluster.store_step = 0
    node_with(cluster, "1h", "B")
    cluster.advance("11s")
    assert [node.name for node in cluster.admin.nodes()] == ["B"]
