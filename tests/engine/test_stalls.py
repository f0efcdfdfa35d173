"""A node that renews its lease while one of its services does nothing."""

from onbeat import current_run


def ticking(cluster):
    app = cluster.app(node_timeout="2s")
    app.every("1s", name="tick")(lambda: current_run().sleep("100ms"))
    return cluster.start(app)


def test_a_service_that_crashes_in_every_round_is_stalled_until_it_recovers(memory_cluster, caplog):
    node = ticking(memory_cluster)
    node.engine.planner.step = lambda: 1 / 0
    memory_cluster.advance("5900ms")
    assert node.engine.stalled() == ()
    memory_cluster.advance("2100ms")
    assert node.engine.stalled() == ("planner",)
    assert memory_cluster.admin.nodes()[0].stalled == ["planner"]
    assert "no progress in its planner" in caplog.text
    del node.engine.planner.step
    memory_cluster.advance("2s")
    assert (node.engine.stalled(), memory_cluster.admin.nodes()[0].stalled) == ((), [])
    caplog.clear()


def test_a_service_that_is_never_turned_is_stalled(memory_cluster):
    node = ticking(memory_cluster)
    del node._turn_at[node.engine.dispatcher]
    memory_cluster.advance("8s")
    assert node.engine.stalled() == ("dispatcher",)


def test_neither_an_outage_nor_a_freeze_is_a_stall(memory_cluster, caplog):
    node = ticking(memory_cluster)
    node.link.down = True
    memory_cluster.advance("10s")
    assert node.engine.stalled() == ()
    node.link.down, node.frozen = False, True
    memory_cluster.advance("10s")
    node.frozen = False
    memory_cluster.advance("1s")
    assert node.engine.stalled() == ()
    assert "stalled" not in caplog.text


def test_a_stop_during_an_outage_is_not_taken_for_the_stores_return(memory_cluster, caplog):
    node = memory_cluster.start(memory_cluster.app(), begin=False)
    node.link.down = True
    memory_cluster.advance("5s")
    node.begin_stop()
    memory_cluster.advance("5s")
    assert "the store is away" in caplog.text
    assert "the store is back" not in caplog.text
