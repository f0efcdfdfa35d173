"""Triggers whose firings depend on the store: paced intervals, `times` and one-offs."""

from datetime import timedelta

import pytest

from onbeat import ConfigError, Scheduler
from onbeat.triggers import At, Cron, Every
from tests.support.cluster import START


def at(seconds):
    return START + timedelta(seconds=seconds)


def node_with(cluster, *triggers, takes=0, **options):
    app = cluster.app(node_timeout="5s")
    app.job(*triggers, name="job", **options)(cluster.handler(takes))
    return cluster.start(app)


@pytest.mark.parametrize(
    ("mode", "takes", "expected"),
    [
        ("after-finish", "3s", [0, 8, 16]),
        ("after-start", "3s", [0, 5, 10, 15]),
        ("after-start", "7s", [0, 7, 14]),
    ],
)
def test_a_paced_job_counts_from_its_last_run(cluster, mode, takes, expected):
    for _ in range(2):
        node_with(cluster, Every("5s", mode=mode), takes=takes)
    cluster.advance("17s")
    assert cluster.started() == expected
    assert cluster.admin.runs(state="skipped") == []


def test_a_paced_job_repeats_no_window_when_the_stores_clock_steps_back(cluster):
    app = cluster.app(node_timeout="5s")
    app.job(Every("5s", mode="after-finish"), name="job", retries=1)(lambda: 1 / 0)
    cluster.start(app)
    cluster.store_step = -8000
    (retry,) = cluster.admin.runs(state="pending")
    cluster.admin.cancel(retry.id)
    cluster.advance("9s")
    assert [due for due, _ in cluster.history()] == [0, 0.001]


def test_a_change_to_a_paced_trigger_repeats_no_window_when_the_clock_is_back(cluster):
    old = node_with(cluster, Every("5s", start=at(5)))
    cluster.advance("11s")
    old.begin_stop()
    cluster.store_step = -3000
    node_with(cluster, Every("5s", mode="after-finish"))
    cluster.advance("4s")
    assert cluster.started() == [5, 10, 10.001]


def test_a_change_to_a_paced_trigger_repeats_no_window_of_that_very_moment(cluster):
    old = node_with(cluster, Every("5s", start=at(5)))
    cluster.advance("10s")
    old.begin_stop()
    node_with(cluster, Every("5s", mode="after-finish"))
    cluster.advance("1s")
    assert cluster.started() == [5, 10, 10.001]


def test_a_restart_does_not_move_a_paced_job(cluster):
    trigger = Every("10s", mode="after-finish", start=at(1), times=3)
    first = node_with(cluster, trigger, takes="1s")
    cluster.advance("5s")
    first.begin_stop()
    assert cluster.admin.jobs()[0].next == at(12)
    node_with(cluster, trigger, takes="1s")
    cluster.advance("35s")
    assert (cluster.started(), cluster.admin.jobs()[0].next) == ([1, 12, 23], None)


def test_a_lost_run_sets_the_pace_even_if_its_reaper_lacks_the_job(cluster):
    trigger = Every("10s", mode="after-finish")
    node_with(cluster, trigger, takes="1m").kill()
    cluster.start(cluster.app(node_timeout="5s"))
    cluster.advance("8s")
    (lost,) = cluster.admin.runs()
    node_with(cluster, trigger)
    cluster.advance("8s")
    assert lost.state == "lost"
    assert cluster.started() == [0, cluster.seconds(lost.finished) + 10]


def test_a_cancelled_retry_sets_the_pace(cluster):
    app = cluster.app()

    @app.every("5s", mode="after-finish", retries=1, backoff="1h")
    def job():
        cluster.handler()()
        raise OSError("down")

    cluster.start(app)
    cluster.advance("2s")
    assert cluster.admin.cancel(cluster.admin.runs()[0].id)
    cluster.advance("6s")
    assert cluster.started() == [0, 7]


def test_a_paced_job_goes_on_when_no_word_of_the_end_comes(memory_cluster):
    cluster = memory_cluster
    owner = cluster.start(app := cluster.app())
    app.every("5s", name="job", mode="after-finish")(cluster.handler("1s"))
    owner.link.intercept("fire", lambda fire: (owner.kill(), fire())[1])
    cluster.advance("3s")
    assert cluster.store.cancel(cluster.admin.runs()[0].id, "with no effects")
    cluster.start(app)
    cluster.advance("35s")
    assert cluster.started() == [37]


def test_times_counts_from_the_first_deploy_and_outlasts_restarts(cluster):
    cluster.advance("7s")
    first = node_with(cluster, Every("5s", times=3))
    cluster.advance("4s")
    first.begin_stop()
    node_with(cluster, Every("5s", times=3))
    cluster.advance("20s")
    assert cluster.started() == [10, 15, 20]
    assert cluster.admin.jobs()[0].problems == ["its schedule never fires again"]


def test_coinciding_triggers_fire_once(cluster):
    node_with(cluster, Every("4s"), Cron("0/6 * * * * *"), At(at(7)), At(at(8)))
    cluster.advance("12s")
    assert cluster.history() == [(due, "succeeded") for due in (4, 6, 7, 8, 12)]


def test_a_one_off_runs_once_even_late_and_the_application_still_starts(cluster):
    node_with(cluster, At(at(3))).begin_stop()
    for _ in range(2):
        cluster.advance("5s")
        node_with(cluster, At(at(3))).begin_stop()
    assert cluster.started() == [3]
    Scheduler("memory://").job(At(START.replace(year=2001)), name="past")(lambda: None)


def test_a_paced_job_cannot_overlap():
    with pytest.raises(ConfigError, match="never overlap"):
        Scheduler("memory://").every("5s", mode="after-start", overlap="allow")
