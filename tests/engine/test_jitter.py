"""Windows that start later than their time, each schedule by an offset of its own."""

from collections import defaultdict

import pytest

from onbeat import current_run
from onbeat._core.records import Job
from onbeat._policy.jitter import start_time
from onbeat.triggers import At, Every
from onbeat.triggers.schedule import schedule_of

# What the hash of the name "job" gives, for each second of jitter.
SHARE = 0.134814


def node_with(cluster, interval, jitter, takes=0, **options):
    app = cluster.app()
    app.every(interval, name="job", jitter=jitter, **options)(cluster.handler(takes))
    return cluster.start(app)


def offsets(cluster):
    return [(each.at - each.due).total_seconds() for each in cluster.ledger]


def test_the_offset_is_a_stored_format():
    hourly = schedule_of([Every("1h")], "UTC")
    jobs = Job("job", "", 0, 0, 0), Job("job", "", 0, 0, 0, key="42")
    assert [start_time(job, hourly, 600_000, 0) for job in jobs] == [80_888, 180_045]


def test_each_window_runs_once_at_its_offset_and_keeps_its_due(cluster):
    for _ in range(3):
        node_with(cluster, "20s", "10s")
    cluster.advance("79s")
    assert cluster.history() == [(20, "succeeded"), (40, "succeeded"), (60, "succeeded")]
    assert offsets(cluster) == [pytest.approx(10 * SHARE, abs=0.002)] * 3


def test_a_run_that_lasts_beyond_the_next_due_time_is_no_overlap(memory_cluster):
    node_with(memory_cluster, "1m", "50s", takes="55s")
    memory_cluster.advance("239s")
    assert memory_cluster.started() == [60, 120, 180]


def test_grace_and_lateness_count_from_the_offset(memory_cluster):
    node_with(memory_cluster, "10m", "9m", missed="skip", grace="1s")
    memory_cluster.advance("1199s")
    (window,) = memory_cluster.admin.windows("job")
    assert (window.fate, window.lateness) == ("succeeded", 0)


def test_a_window_that_waits_for_its_offset_is_not_overdue(memory_cluster):
    node_with(memory_cluster, "1h", "50m")
    memory_cluster.advance(3600 + 3000 * SHARE - 1)
    assert memory_cluster.ledger == []
    assert [each for each in memory_cluster.admin.doctor() if each.about == "job"] == []


@pytest.mark.parametrize(
    ("missed", "ran"), [("latest", [120]), ("all", [60, 120]), ("skip", [120])]
)
def test_after_downtime_the_newest_window_still_waits_for_its_offset(memory_cluster, missed, ran):
    node_with(memory_cluster, "1m", "50s", missed=missed).begin_stop()
    memory_cluster.advance("181s")
    node_with(memory_cluster, "1m", "50s", missed=missed)
    memory_cluster.advance("1s")
    assert memory_cluster.started() == ran
    memory_cluster.advance("50s")
    assert memory_cluster.started() == [*ran, 180]
    assert offsets(memory_cluster)[-1] == pytest.approx(50 * SHARE, abs=0.002)


def test_a_deploy_that_changes_the_jitter_repeats_no_window(memory_cluster):
    old = node_with(memory_cluster, "1m", "1s")
    memory_cluster.advance("62s")
    old.begin_stop()
    node_with(memory_cluster, "1m", "50s")
    memory_cluster.advance("117s")
    assert memory_cluster.started() == [60, 120]


def test_keys_are_spread_evenly_and_none_passes_its_next_window(memory_cluster):
    app, by_key = memory_cluster.app(), defaultdict(list)

    @app.task
    def digest():
        run = current_run()
        by_key[run.key].append((memory_cluster.now - run.due).total_seconds())

    memory_cluster.start(app)
    digest.schedule_many(((Every("10s"), key, ()) for key in range(200)), jitter="1h")
    memory_cluster.advance("29999ms")
    assert len(by_key) == 200
    assert all(first == second for first, second in by_key.values())
    thirds = [int(first // 3) for first, _ in by_key.values()]
    assert set(thirds) == {0, 1, 2}
    assert min(map(thirds.count, range(3))) > 50


def test_a_schedule_is_kept_until_its_last_window_has_started(cluster):
    app = cluster.app()
    task = app.task(cluster.handler(), name="remind")
    cluster.start(app)
    task.schedule(At(cluster.now.replace(second=5)), key=1, jitter="20s")
    cluster.advance("5001ms")
    assert (cluster.ledger, len(task.schedules())) == ([], 1)
    cluster.advance("20s")
    assert (cluster.started(), task.schedules()) == ([5], [])


def waiting_schedule(cluster, **options):
    """A schedule whose window of 10 s is due, and does not start for a while yet."""
    app = cluster.app()
    task = app.task(cluster.handler(), name="job")
    cluster.start(app)
    task.schedule(Every("10s"), key=42, jitter="8s", **options)
    cluster.advance("10100ms")
    assert cluster.history() == []
    return task


@pytest.mark.parametrize(
    ("interval", "jitter", "state"),
    [("10s", "9s", "succeeded"), ("10s", None, "succeeded"), ("1h", "8s", "skipped")],
)
def test_replacing_a_schedule_keeps_or_records_the_waiting_window(cluster, interval, jitter, state):
    task = waiting_schedule(cluster)
    task.schedule(Every("1d"), key=42)
    task.schedule(Every(interval), key=42, jitter=jitter)
    cluster.advance("9800ms")
    assert cluster.history() == [(10, state)]


def test_replacing_a_schedule_repeats_no_window(memory_cluster):
    task = waiting_schedule(memory_cluster)
    memory_cluster.advance("8s")
    task.schedule(Every("10s"), key=42, jitter="9s")
    memory_cluster.advance("1800ms")
    assert memory_cluster.history() == [(10, "succeeded")]


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(("pause", "state"), [("100ms", "succeeded"), ("9s", "skipped")])
def test_a_pause_skips_a_window_only_if_it_covers_its_start(
    memory_cluster, is_dynamic, pause, state
):
    if is_dynamic:
        waiting_schedule(memory_cluster)
    else:
        node_with(memory_cluster, "10s", "8s")
        memory_cluster.advance("10100ms")
    memory_cluster.admin.pause("job")
    memory_cluster.advance(pause)
    memory_cluster.admin.resume("job")
    memory_cluster.advance((19_900 - memory_cluster.elapsed) / 1000)
    assert memory_cluster.history() == [(10, state)]


def test_a_new_schedule_that_has_the_waiting_window_runs_it_at_its_offset(memory_cluster):
    options = {"missed": "skip", "grace": "1s"}
    old = node_with(memory_cluster, "1m", "50s", **options)
    memory_cluster.advance("63s")
    old.begin_stop()
    node_with(memory_cluster, "30s", "50s", **options)
    memory_cluster.advance("20s")
    assert memory_cluster.history() == [(60, "succeeded")]
    assert offsets(memory_cluster) == [pytest.approx(27 * SHARE, abs=0.002)]
