"""A job with several upstreams runs a window once they have all succeeded for it."""

from contextlib import nullcontext
from datetime import timedelta
from itertools import accumulate
from random import Random

import pytest

from onbeat import ConfigError, Scheduler, current_run
from onbeat._core.operations import batched
from onbeat._jobfiles import read_toml
from onbeat._policy import upstreams
from onbeat._policy.schedule_state import UpstreamSucceeded, read_schedule_state
from onbeat.triggers import Cron, Every
from onbeat.triggers.schedule import schedule_of
from tests.support.cluster import START


class Pipeline:
    """`orders` and `refunds` lead to `reconcile`. Each fails for the seconds in `failing`."""

    def __init__(self, cluster, orders=None, refunds=None):
        self.cluster, self.failing = cluster, set()
        self.app = app = cluster.app()
        for name, takes, options in [("orders", 0, orders), ("refunds", 1, refunds)]:
            options = {"interval": "4s"} | (options or {})
            takes = options.pop("takes", takes)
            app.every(options.pop("interval"), name=name, **options)(self.handler(takes))
        app.job(name="reconcile", after=["refunds", "orders"])(cluster.handler())

    def handler(self, takes=0):
        def handle():
            run = current_run()
            run.sleep(takes)
            if (run.job, self.cluster.seconds(run.due)) in self.failing:
                raise ValueError("the secret is wrong")

        return handle

    def records(self, job="reconcile"):
        runs = reversed(self.cluster.admin.runs(job=job))
        return [(self.cluster.seconds(run.due), run.reason or run.state) for run in runs]


def test_a_window_waits_for_every_shard_of_every_upstream(cluster):
    pipeline = Pipeline(cluster, {"shards": 2}, {"shards": 2})
    cluster.start(pipeline.app), cluster.start(pipeline.app)
    cluster.advance("11s")
    assert cluster.started("reconcile") == [4, 8]
    assert all(each.at > each.due for each in cluster.ledger)
    job = cluster.admin.job("reconcile")
    assert (job.upstreams, job.in_words) == (
        ["orders", "refunds"],
        "after orders and refunds succeed",
    )


def test_a_failure_is_recorded_once_and_a_retry_starts_the_window(cluster):
    pipeline = Pipeline(cluster)
    pipeline.failing = {("orders", 4), ("refunds", 4)}
    cluster.start(pipeline.app)
    cluster.advance("11s")
    assert pipeline.records() == [(4, "its upstream orders failed"), (8, "succeeded")]
    graph = cluster.admin.graph("reconcile")
    assert [(job.name, job.fates) for job in graph.jobs] == [
        ("orders", ["failed", "succeeded"]),
        ("refunds", ["failed", "succeeded"]),
        ("reconcile", ["skipped", "succeeded"]),
    ]
    pipeline.failing = set()
    cluster.admin.retry_failed("orders")
    cluster.advance("4s")
    assert cluster.started("reconcile") == [8, 12]
    cluster.admin.retry_failed("refunds")
    cluster.advance("1900ms")
    assert cluster.started("reconcile") == [8, 12, 4]


def test_a_window_that_an_upstream_skips_is_recorded(cluster):
    pipeline = Pipeline(cluster, refunds={"takes": 5})
    cluster.start(pipeline.app)
    cluster.advance("11s")
    reason = "its upstream refunds was skipped: overlap: the previous run had not finished"
    assert pipeline.records() == [(4, "succeeded"), (8, reason)]


def test_a_skip_is_recorded_although_its_planner_could_not_tell_of_it(memory_cluster):
    pipeline = Pipeline(memory_cluster, refunds={"takes": 5})
    lost = memory_cluster.start(pipeline.app).link.lose("request", "append_messages")
    memory_cluster.advance("13s")
    assert (len(lost), [due for due, _ in pipeline.records()]) == (1, [4, 8])


def test_the_windows_of_a_pause_are_one_record(memory_cluster):
    pipeline = Pipeline(memory_cluster, orders={"interval": "2s"}, refunds={"interval": "6s"})
    memory_cluster.start(pipeline.app)
    memory_cluster.admin.pause("orders")
    memory_cluster.advance("19s")
    memory_cluster.admin.resume("orders")
    memory_cluster.advance("7s")
    latest, skipped = memory_cluster.admin.runs(job="reconcile")
    assert (memory_cluster.seconds(skipped.due), skipped.windows) == (6, 3)
    assert (memory_cluster.seconds(latest.due), latest.state) == (24, "succeeded")


def test_only_windows_that_all_upstreams_have_count(memory_cluster):
    pipeline = Pipeline(memory_cluster, {"interval": "1s"}, {"interval": "1m", "takes": 50})
    pipeline.failing = {("orders", 3)}
    memory_cluster.start(pipeline.app)
    memory_cluster.advance("115s")
    assert pipeline.records() == [(60, "succeeded")]
    assert memory_cluster.store.schedules("reconcile", "", 1)[0].schedule_state.count("\n") <= 21


def test_a_failure_further_up_reaches_the_job(memory_cluster):
    pipeline = Pipeline(memory_cluster)
    pipeline.app.job(name="clean", after="orders")(pipeline.handler())
    pipeline.app.job(name="report", after=["clean", "reconcile"])(pipeline.handler())
    pipeline.failing = {("orders", 4), ("refunds", 8)}
    memory_cluster.start(pipeline.app)
    memory_cluster.advance("14s")
    assert pipeline.records("clean") == [(8, "succeeded"), (12, "succeeded")]
    assert pipeline.records("report") == [
        (4, "its upstream clean did not run, as orders failed"),
        (8, "its upstream reconcile was skipped: its upstream refunds failed"),
        (12, "succeeded"),
    ]


def test_a_backfill_waits_for_each_upstream_to_run_again(memory_cluster):
    pipeline, admin = (
        Pipeline(memory_cluster, {"interval": "20s"}, {"interval": "20s", "takes": 3}),
        memory_cluster.admin,
    )
    memory_cluster.start(pipeline.app)
    memory_cluster.advance("24s")
    admin.backfill("refunds", START + timedelta(seconds=1))
    memory_cluster.advance("4s")
    for job in ("refunds", "orders"):
        admin.backfill(job, START + timedelta(seconds=1))
    memory_cluster.advance("8s")
    assert [memory_cluster.seconds(each.at) for each in memory_cluster.ledger] == [23, 31]


@pytest.mark.parametrize("cause", ["the job was paused", "its upstream orders failed"])
def test_a_skipped_backfill_is_recorded_apart_from_the_window_that_ran(memory_cluster, cause):
    pipeline = Pipeline(memory_cluster, {"interval": "20s"}, {"interval": "20s"})
    admin = memory_cluster.admin.acting_as("operator")
    memory_cluster.start(pipeline.app)
    memory_cluster.advance("24s")
    if "paused" in cause:
        admin.pause("reconcile")
    else:
        pipeline.failing = {("orders", 20)}
    for job in ("refunds", "orders"):
        admin.backfill(job, START + timedelta(seconds=1))
    memory_cluster.advance("4s")
    records = {run.request: run.reason or run.state for run in admin.runs(job="reconcile")}
    assert records == {None: "succeeded", "backfill by operator": cause}


def test_a_window_that_runs_after_its_skip_shows_how_that_run_went(memory_cluster):
    pipeline = Pipeline(memory_cluster, {"interval": "60s"}, {"interval": "60s"})
    admin = memory_cluster.admin.acting_as("operator")
    pipeline.failing = {("orders", 0), ("orders", 60)}
    memory_cluster.start(pipeline.app)
    for job in ("refunds", "orders"):
        admin.backfill(job, START - timedelta(seconds=1), START + timedelta(seconds=1))
    memory_cluster.advance("80s")
    assert [window.fate for window in admin.windows("reconcile")] == ["skipped", "skipped"]
    pipeline.failing = set()
    admin.retry_failed("orders")
    memory_cluster.advance("4s")
    windows = admin.windows("reconcile")
    assert [(each.fate, each.reason, len(each.runs)) for each in windows] == [
        ("succeeded", None, 2)
    ] * 2


def test_the_graph_shows_a_retry_that_came_after_a_backfill(memory_cluster):
    pipeline = Pipeline(memory_cluster, {"interval": "60s"}, {"interval": "60s"})
    admin, pipeline.failing = memory_cluster.admin, {("orders", 60)}
    memory_cluster.start(pipeline.app)
    memory_cluster.advance("62s")
    (regular,) = admin.runs(job="orders")
    admin.backfill("orders", START + timedelta(seconds=1))
    memory_cluster.advance("4s")
    assert [run.state for run in admin.runs(job="orders")] == ["failed", "failed"]
    pipeline.failing = set()
    admin.retry(regular.id)
    memory_cluster.advance("4s")
    assert admin.graph("orders").jobs[0].fates == ["succeeded"]


def test_a_long_pause_is_recorded_once_and_can_be_backfilled(memory_cluster, monkeypatch):
    monkeypatch.setattr(upstreams, "MOST_LOOSE", 3)
    pipeline, admin = Pipeline(memory_cluster), memory_cluster.admin
    memory_cluster.start(pipeline.app)
    for change, seconds in ((admin.pause, 21), (admin.resume, 1)):
        change("orders"), change("refunds")
        memory_cluster.advance(seconds)
    assert [run.windows for run in admin.runs(job="reconcile")] == [5]
    for job in ("orders", "refunds"):
        admin.backfill(job, START + timedelta(seconds=1), START + timedelta(seconds=9))
    memory_cluster.advance("2500ms")
    assert memory_cluster.started("reconcile") == [4, 8]
    assert [job.fates[:2] for job in admin.graph("reconcile").jobs] == [["succeeded"] * 2] * 3


@pytest.fixture
def small_packs(monkeypatch):
    monkeypatch.setattr(upstreams, "MOST_LOOSE", 3)
    monkeypatch.setattr(upstreams, "_PACK_SIZE", 8)


def backfill_days(cluster, job, first, end=0):
    """Backfill the daily windows from `first` days ago until just before `end` days ago."""
    cluster.admin.backfill(job, START - timedelta(days=first), START - timedelta(days=end))


def days_started(cluster, job="reconcile"):
    return [(START - each.due).days for each in cluster.ledger if each.job == job]


DAILY = {"interval": "1d", "takes": 0}


def test_a_long_backfill_runs_each_window_once_although_one_upstream_ends_first(
    cluster, small_packs
):
    pipeline = Pipeline(cluster, DAILY, DAILY)
    pipeline.failing = {("orders", -7 * 86_400)}
    cluster.start(pipeline.app)
    for job in ("orders", "refunds"):
        backfill_days(cluster, job, 15)
        cluster.advance("10s")
    assert days_started(cluster) == [day for day in range(15, 0, -1) if day != 7]
    (skipped,) = cluster.admin.runs(job="reconcile", state="skipped")
    assert skipped.reason == "its upstream orders failed"
    assert not cluster.store.schedules("reconcile", "", 1)[0].schedule_state.count("later")


def test_a_backfill_takes_back_only_its_own_part_of_a_pack(memory_cluster, small_packs):
    pipeline = Pipeline(memory_cluster, DAILY, DAILY)
    memory_cluster.start(pipeline.app)
    backfill_days(memory_cluster, "orders", 12)
    memory_cluster.advance("2s")
    backfill_days(memory_cluster, "orders", 10, 8)
    memory_cluster.admin.clear_requests("orders")
    backfill_days(memory_cluster, "refunds", 12)
    memory_cluster.advance("2s")
    assert days_started(memory_cluster) == [12, 11, *range(8, 0, -1)]


@pytest.mark.parametrize("after", [["orders"], ["orders", "refunds"]])
def test_a_backfill_that_waits_for_a_slow_job_takes_little_room(memory_cluster, small_packs, after):
    pipeline = Pipeline(memory_cluster, DAILY, DAILY)
    pipeline.app.job(name="slow", after=after)(memory_cluster.handler(takes=1))
    memory_cluster.start(pipeline.app)
    for job in after:
        backfill_days(memory_cluster, job, 30)
    memory_cluster.advance("900ms")
    assert memory_cluster.store.schedules("slow", "", 1)[0].schedule_state.count("\n") < 15
    memory_cluster.advance("35s")
    assert days_started(memory_cluster, "slow") == list(range(30, 0, -1))


def test_a_pause_skips_every_window_of_a_pack(memory_cluster, small_packs):
    pipeline = Pipeline(memory_cluster, DAILY, DAILY)
    pipeline.app.job(name="slow", after="orders")(memory_cluster.handler(takes=1))
    memory_cluster.start(pipeline.app)
    backfill_days(memory_cluster, "orders", 20)
    memory_cluster.advance("500ms")
    memory_cluster.admin.pause("slow")
    memory_cluster.advance("2s")
    states = [state for _, state in memory_cluster.history("slow")]
    assert states == ["succeeded", *["skipped"] * 19]


def test_the_longest_backfill_fits_into_a_schedule_state():
    # With uneven gaps, which take the most room.
    dues = list(accumulate(Random(0).choices([60_000, 120_000, 3_600_000], k=100_000)))
    top = upstreams.UpstreamJob(("top",), None, ())
    jobs = {name: upstreams.UpstreamJob((name,), None, ("top",)) for name in "ab"} | {"top": top}
    text, ready = "", []
    for job in "ab":
        for some in batched(dues, 10_000):
            state = read_schedule_state(text)
            state.upstream = [UpstreamSucceeded(due, 0, "backfill by ann", job) for due in some]
            assert upstreams.join_windows(state, upstreams.Upstreams("ab", jobs.get)) == []
            ready += [each.due for each in state.upstream]
            state.upstream = []
            text = state.text()
            assert len(text) < 100_000
    assert (ready, text) == (dues, "")


def test_an_upstream_with_several_of_its_own_has_only_their_shared_windows(memory_cluster):
    pipeline = Pipeline(memory_cluster, {"interval": "2s"}, {"interval": "10s"})
    pipeline.app.job(name="report", after=["orders", "reconcile"])(pipeline.handler())
    pipeline.app.cron("2 * * * * *", name="other")(pipeline.handler())
    with pytest.raises(ConfigError, match="would never run"):
        pipeline.app.job(name="never", after=["other", "reconcile"])(pipeline.handler())
    pipeline.failing = {("orders", 4)}
    memory_cluster.start(pipeline.app)
    memory_cluster.advance("12s")
    assert pipeline.records("report") == [(10, "succeeded")]


def test_a_skipped_span_is_passed_on_without_the_window_that_runs(memory_cluster):
    pipeline = Pipeline(memory_cluster)
    pipeline.app.job(name="report", after=["orders", "reconcile"])(pipeline.handler())
    node = memory_cluster.start(pipeline.app)
    node.frozen = True
    memory_cluster.advance("17s")
    node.frozen = False
    memory_cluster.advance("2500ms")
    runs = memory_cluster.admin.runs(job="report")
    assert [(run.state, run.windows) for run in runs] == [("succeeded", 1), ("skipped", 3)]


def test_a_window_of_the_jobs_own_trigger_runs_whatever_its_upstreams_do(memory_cluster):
    pipeline = Pipeline(memory_cluster, refunds={"takes": 5})
    pipeline.app.every("4s", name="report", after=["orders", "refunds"])(pipeline.handler())
    memory_cluster.start(pipeline.app)
    memory_cluster.advance("17s")
    assert pipeline.records("report") == [(due, "succeeded") for due in (4, 8, 12, 16)]


def test_an_operator_starts_a_whole_diamond_from_its_top(memory_cluster):
    app = memory_cluster.app()
    for name, after in [
        ("top", None),
        ("left", "top"),
        ("right", "top"),
        ("end", ["left", "right"]),
    ]:
        app.job(name=name, after=after)(memory_cluster.handler())
    memory_cluster.start(app)
    memory_cluster.admin.run_now("top")
    memory_cluster.advance("1s")
    assert [each.job for each in memory_cluster.ledger][3:] == ["end"]


def test_a_renamed_upstream_still_counts(memory_cluster):
    app = memory_cluster.app()
    app.every("4s", name="sales", aliases=["orders"])(lambda: None)
    app.every("4s", name="refunds")(lambda: None)
    app.job(name="reconcile", after=["orders", "refunds"])(memory_cluster.handler())
    memory_cluster.start(app)
    memory_cluster.advance("5s")
    assert memory_cluster.started("reconcile") == [4]
    assert "upstream-gone" not in [each.code for each in memory_cluster.admin.doctor()]


def test_an_upstream_that_never_reports_leaves_records(memory_cluster, monkeypatch):
    monkeypatch.setattr(upstreams, "MOST_LOOSE", 2)
    monkeypatch.setattr(upstreams, "_MOST_PACKED_BYTES", 0)
    pipeline = Pipeline(memory_cluster)
    memory_cluster.start(pipeline.app)
    memory_cluster.admin.pause("refunds")
    memory_cluster.advance("13s")
    assert pipeline.records() == [(4, "too many windows were waiting for its upstreams")]


def test_a_backfill_that_was_crowded_out_is_named_and_can_be_repeated(
    memory_cluster, small_packs, monkeypatch
):
    pipeline, admin = Pipeline(memory_cluster, DAILY, DAILY), memory_cluster.admin
    memory_cluster.start(pipeline.app)
    with monkeypatch.context() as patch:
        patch.setattr(upstreams, "_MOST_PACKED_BYTES", 0)
        backfill_days(memory_cluster, "orders", 4)
        memory_cluster.advance("2s")
    (skip,) = admin.runs(job="reconcile")
    assert (skip.windows, skip.request) == (3, admin.runs(job="orders")[0].request)
    for job in ("orders", "refunds"):
        backfill_days(memory_cluster, job, 4)
    memory_cluster.advance("2s")
    first = [each for each in admin.windows("reconcile") if each.due == skip.due]
    assert [(each.fate, each.windows) for each in first] == [("succeeded", 1), ("skipped", 3)]


def test_a_skipped_span_of_a_backfill_counts_each_shared_window():
    top = upstreams.UpstreamJob(("top",), schedule_of(Every("1h"), "UTC"), ())
    jobs = {name: upstreams.UpstreamJob((name,), None, ("top",)) for name in "ab"} | {"top": top}
    shared = upstreams.Upstreams("ab", jobs.get).shared
    hour = 3_600_000
    assert shared(hour, 3 * hour, is_requested=True) == [hour, 2 * hour, 3 * hour]
    # A single window that was asked for need not be on the schedule.
    assert shared(hour + 1, hour + 1, is_requested=True) == [hour + 1]


def test_an_upstream_that_is_gone_is_a_finding(memory_cluster):
    app = memory_cluster.app()
    app.every("1h", name="orders")(lambda: None)
    app.job(name="reconcile", after=["orders", "refunds"])(lambda: None)
    memory_cluster.start(app)
    (finding,) = [each for each in memory_cluster.admin.doctor() if each.code == "upstream-gone"]
    assert (finding.subject, finding.cause) == (
        "reconcile",
        "it runs after refunds, which no node declares",
    )


@pytest.mark.parametrize("is_declared_first", [True, False])
@pytest.mark.parametrize(
    ("one", "other", "can_share"),
    [
        (Cron("0 2 * * *"), Cron("0 3 * * *"), False),
        (Cron("0 2 * * MON"), Cron("0 2 * * TUE"), False),
        (Every("1h", mode="after-finish"), Every("1h"), False),
        ([], [], False),
        (Cron("0 * * * *"), Cron("0 2 29 2 *"), True),
        (Cron("0 8 * * *", timezone="Europe/Berlin"), Cron("0 6 * * *"), True),
        (Every("7s"), Every("11m"), True),
    ],
)
def test_upstreams_that_never_share_a_window_are_refused(one, other, can_share, is_declared_first):
    app = Scheduler("memory://")
    jobs = [(one, {"name": "a"}), (other, {"name": "b"}), ([], {"name": "c", "after": ["a", "b"]})]
    refusal = pytest.raises(ConfigError, match="'c' would never run after a and b")
    with nullcontext() if can_share else refusal:
        for trigger, options in jobs[:: -1 if is_declared_first else 1]:
            app.job(trigger, **options)(lambda: None)


def test_a_cycle_through_one_of_several_upstreams_is_refused():
    app = Scheduler("memory://")
    app.every("1h", name="a")(lambda: None)
    app.job(name="c", after=["a", "b"])(lambda: None)
    with pytest.raises(ConfigError, match="'b' after 'c' after 'b' is a cycle"):
        app.job(name="b", after=["a", "c"])(lambda: None)
    with pytest.raises(ConfigError, match="has 0 jobs"):
        app.job(after=[])


def test_a_jobs_file_takes_a_list(tmp_path):
    upstream = 'every = "1h"\ncommand = "true"\n'
    text = (
        f'[jobs.a]\n{upstream}[jobs.b]\n{upstream}[jobs.c]\ncommand = "true"\nafter = ["a", "B"]\n'
    )
    (path := tmp_path / "jobs.toml").write_text(text)
    assert "did you mean 'b'" in str(read_toml(path).mistakes)
    path.write_text(text.replace('"B"', '"b"'))
    assert read_toml(path).mistakes == []


def test_a_cancel_that_only_the_store_applies_is_recorded_too(cluster):
    pipeline = Pipeline(cluster, {"takes": 0.5, "retries": 1})
    pipeline.failing.add(("orders", 4))
    node = cluster.start(pipeline.app)
    cluster.advance("4.4s")
    (running,) = cluster.admin.runs(job="orders", state="running")

    def cancel_first(complete):
        cluster.admin.cancel(running.id)
        return complete()

    node.link.intercept("complete", cancel_first)
    cluster.advance("7s")
    assert pipeline.records() == [(4, "its upstream orders was cancelled"), (8, "succeeded")]
