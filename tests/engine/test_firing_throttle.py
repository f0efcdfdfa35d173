"""How tasks and maintenance make way for a window, under a fake clock."""

import pytest

from onbeat._policy import retention
from onbeat._policy.firing_throttle import FiringThrottle
from onbeat.triggers import Every

SLOTS = 200


def worker_with_a_window_each_second(cluster, **options):
    app = cluster.app(workers=SLOTS, **options)
    app.every("1s", name="tick")(cluster.handler())
    return app


def claims_for_a_burst(cluster, app, after):
    """The size of each claim, when a task gets a run for every slot."""
    work, asked = app.task(name="work")(cluster.handler("10s")), []

    def record(node, requests, survey):
        asked.extend(request.limit for request in requests)

    link = cluster.start(app).link
    cluster.advance(after)
    link.intercept("claim", pytest.fail, when=record)
    app.enqueue_many(work.prepare() for _ in range(SLOTS))
    cluster.advance(0)
    return asked


@pytest.mark.parametrize(("after", "claims"), [("100ms", 1), ("930ms", 2), ("950ms", 4)])
def test_claims_shrink_before_a_window_and_still_fill_every_slot(memory_cluster, after, claims):
    app = worker_with_a_window_each_second(memory_cluster)
    asked = claims_for_a_burst(memory_cluster, app, after)
    assert (len(asked), sum(asked)) == (claims, SLOTS)
    assert len(memory_cluster.started("work")) == SLOTS


def test_claims_stay_whole_on_a_node_that_has_only_tasks(memory_cluster):
    memory_cluster.start(worker_with_a_window_each_second(memory_cluster, node_name="other"))
    app = memory_cluster.app(workers=SLOTS)
    assert claims_for_a_burst(memory_cluster, app, "950ms") == [SLOTS]


def test_claims_shrink_before_a_window_of_a_run_time_schedule(memory_cluster):
    app = memory_cluster.app(workers=SLOTS)
    app.task(name="remind")(memory_cluster.handler()).schedule(Every("1s"), key="Ann")
    assert max(claims_for_a_burst(memory_cluster, app, "950ms")) == 64


def test_claims_stay_whole_on_a_node_whose_windows_never_pause(memory_cluster):
    app = memory_cluster.app(workers=SLOTS)
    app.every("50ms", name="tick")(memory_cluster.handler())
    assert claims_for_a_burst(memory_cluster, app, "1020ms") == [SLOTS]


def test_the_slots_that_a_small_claim_leaves_go_to_no_lower_priority(memory_cluster):
    app = worker_with_a_window_each_second(memory_cluster)
    tasks = [
        app.task(name=name, priority=priority)(memory_cluster.handler("10s"))
        for name, priority in (("high", 5), ("low", 0))
    ]
    memory_cluster.start(app)
    memory_cluster.advance("950ms")
    app.enqueue_many(task.prepare() for task in tasks for _ in range(SLOTS))
    memory_cluster.advance(0)
    assert (len(memory_cluster.started("high")), memory_cluster.started("low")) == (SLOTS, [])


def test_history_is_trimmed_on_a_node_whose_windows_never_pause(memory_cluster, monkeypatch):
    monkeypatch.setattr(retention, "KEPT_AT_LEAST", 1000)
    app = memory_cluster.app(history_limit=100)
    app.every("50ms", name="tick")(memory_cluster.handler())
    memory_cluster.start(app)
    memory_cluster.advance("30s")
    assert len(memory_cluster.started("tick")) == 600
    assert len(memory_cluster.admin.runs(limit=1000)) < 300


def test_the_throttle_lasts_while_this_node_fires_and_briefly_if_another_does():
    expecting = FiringThrottle(0, 1000)
    assert [expecting.is_on(now) for now in (940, 941)] == [False, True]
    firing = expecting.after_planning(1000, 500, None)
    assert firing.is_on(1400)
    fired = firing.after_planning(1010, 0, 2000)
    assert [fired.is_on(now) for now in (1039, 1040)] == [True, False]
    beaten = expecting.after_planning(1000, 0, 2000)
    assert [beaten.is_on(now) for now in (1029, 1030)] == [True, False]


@pytest.mark.parametrize(("apart", "overlong"), [(80, [2, 3, 4, 5]), (100, [])])
def test_only_a_throttle_with_no_gap_is_on_too_long(apart, overlong):
    firing_throttle, found = FiringThrottle(0, 1000), []
    for window in range(6):
        due = 1000 + window * apart
        found += [window] * firing_throttle.is_on_too_long(due)
        firing_throttle = firing_throttle.after_planning(due, 500, None).after_planning(
            due + 2, 0, due + apart
        )
    assert found == overlong
