"""A change applies to the job that was shown, and what is shown of a job is true."""

import json

import pytest

from onbeat import ConfigError
from onbeat._core.errors import NotFound, Outdated
from onbeat._core.operations import CatalogUpdate, JobChange
from onbeat.triggers import Cron, Every, Weekdays

CITIES = ["berlin", "lyon", "madrid"]
TABLE = {"every": "1h", "command": "true"}


@pytest.fixture
def admin(memory_cluster):
    return memory_cluster.admin


def disabled(admin, job="sync"):
    return [each.parameter for each in admin.shards(job) if each.disabled]


def test_no_change_of_the_count_may_leave_only_disabled_shards(admin):
    admin.put_job("sync", TABLE | {"shards": 4})
    admin.disable_shard("sync", 0)
    with pytest.raises(ConfigError, match="only disabled shards"):
        admin.override("sync", shards=1)
    with pytest.raises(ConfigError) as refusal:
        admin.put_job("sync", TABLE | {"shards": 1})
    assert refusal.value.__notes__[0].startswith("shards: that would leave it with only disabled")
    assert admin.job("sync").shards == 4
    admin.override("sync", shards=2)
    admin.put_job("sync", TABLE | {"shards": 1})
    with pytest.raises(ConfigError, match="only disabled shards"):
        admin.clear_override("sync")


def test_a_deploy_that_leaves_only_disabled_shards_says_so(memory_sync, admin):
    memory_sync.start("a", shards=4)
    admin.disable_shard("sync", 0)
    memory_sync.start("b", shards=1)
    assert any("every shard that it has is disabled" in each for each in admin.job("sync").problems)


def test_a_job_that_loses_its_shards_runs_whole(memory_sync, admin):
    old = memory_sync.start("a", shards=4)
    admin.disable_shard("sync", 0)
    old.begin_stop()
    memory_sync.start("b", before_window=lambda: None)
    memory_sync.until(15)
    assert (memory_sync.owners(10), admin.job("sync").disabled_shards) == ("b", [])


def test_a_disabled_shard_follows_its_parameter_through_overrides_and_deploys(sync):
    admin, old = sync.cluster.admin, sync.start("a", shards=CITIES)
    admin.disable_shard("sync", 1)
    admin.override("sync", shards=["lyon", "madrid"])
    sync.until(11)
    admin.override("sync", shards=["madrid", "oslo"])
    sync.until(21)
    admin.clear_override("sync")
    assert disabled(admin) == ["lyon"]
    old.begin_stop()
    sync.start("b", shards=["madrid", "oslo", "lyon"])
    sync.until(31)
    ran = [[call.parameter for call in sync.of(due)] for due in (10, 20, 30)]
    assert ran == [["madrid"], ["madrid", "oslo"], ["madrid", "oslo"]]
    assert admin.enable_shard("sync", 2)
    admin.override("sync", shards=CITIES)
    assert disabled(admin) == []


def test_a_number_that_the_first_release_stored_follows_an_import_and_a_rename(
    memory_cluster, admin
):
    admin.put_job("sync", TABLE | {"shards": CITIES})
    store = memory_cluster.store
    stored = json.loads(store.schedules("sync", "", 1)[0].stored_definition)
    change = JobChange("sync", json.dumps(stored | {"choices": {"disabled": [1]}}), None)
    assert store.update_catalog(CatalogUpdate(store.revision(), [change]))
    assert disabled(admin) == ["lyon"]
    admin.put_job("sync", TABLE | {"shards": CITIES[1:]})
    assert disabled(admin) == ["lyon"]
    admin.put_job("stock", TABLE | {"shards": ["oslo", *CITIES], "aliases": ["sync"]})
    assert disabled(admin, "stock") == ["lyon"]


def test_a_disabled_shard_does_not_decide_its_windows_fate(memory_sync, admin):
    memory_sync.start("a", shards=6)
    admin.disable_shard("sync", 0)
    memory_sync.until(11)
    assert [(each.fate, each.reason) for each in admin.windows("sync")] == [("succeeded", None)]


def test_a_pause_shows_the_windows_that_resuming_will_record(memory_sync, admin):
    def shown():
        seconds = memory_sync.cluster.seconds
        return [(seconds(each.due), each.fate, each.windows) for each in admin.windows("sync")]

    memory_sync.start("a")
    memory_sync.until(11)
    admin.pause("sync")
    assert shown() == [(10, "succeeded", 1)]
    memory_sync.until(45)
    assert shown() == [(20, "skipped", 3), (10, "succeeded", 1)]
    admin.resume("sync")
    memory_sync.until(47)
    assert shown() == [(20, "skipped", 3), (10, "succeeded", 1)]


def test_a_job_under_a_removed_ones_name_is_fresh(admin):
    admin.put_job("sync", TABLE | {"shards": 2})
    admin.run_now("sync")
    admin.pause("sync")
    admin.override("sync", "every 5m")
    admin.disable_shard("sync", 1)
    admin.remove_jobs("sync")
    outcome = admin.put_job("sync", {"every": "2h", "command": "date", "shards": 2}, create=True)
    assert "starts afresh" in outcome.warnings[0]
    job = admin.job("sync")
    assert (job.state, job.schedule, job.disabled_shards) == ("active", "every 2h", [])
    assert (job.requests, admin.runs(state="pending")) == ([], [])
    admin.pause("sync")
    admin.put_job("sync", TABLE)
    assert admin.job("sync").state == "paused"


def test_a_job_says_that_its_upstream_is_gone(admin):
    def problem():
        return next((each for each in admin.job("b").problems if "runs after" in each), "")

    admin.put_job("b", {"after": "a", "command": "true"})
    assert "'a', which does not exist, so it never runs" in problem()
    admin.put_job("a", TABLE)
    admin.put_job("renamed", TABLE | {"aliases": ["a"]})
    assert problem() == ""
    admin.remove_jobs("renamed")
    assert "'a', which is retired" in problem()


@pytest.mark.parametrize(
    "timing",
    [
        {"cron": "0 0 9 LW * ?", "timezone": "Europe/Berlin"},
        {"cron": "0 0 9 ? * 2", "dialect": "quartz"},
        {"cron": "@daily"},
        {"every": "90m", "timezone": "Asia/Tokyo"},
    ],
)
def test_what_is_in_force_already_makes_no_override(admin, timing):
    admin.put_job("sync", {"command": "true", "shards": 2} | timing)
    job = admin.job("sync")
    given = {"timezone": job.timezone, "dialect": job.dialect, "shards": 2}
    assert not admin.override("sync", job.schedule, **given)
    assert admin.job("sync") == job


def test_a_zone_that_would_be_ignored_is_refused(admin):
    admin.put_job("sync", TABLE)
    with pytest.raises(ConfigError, match="Asia/Tokyo would change nothing"):
        admin.override("sync", "every 5m", timezone="Asia/Tokyo")
    assert admin.override("sync", Every("5m", exclude=Weekdays("SUN")), timezone="Asia/Tokyo")


def test_each_override_is_cleared_by_itself(admin):
    admin.put_job("sync", TABLE | {"shards": 2, "concurrency": 1})
    admin.override("sync", "every 5m", shards=3, concurrency=2)
    for only, left in [
        ("schedule", ("every 1h", 3, "2")),
        ("limits", ("every 1h", 3, "1")),
        ("placement", ("every 1h", 2, "1")),
    ]:
        assert admin.clear_override("sync", only=only)
        job = admin.job("sync")
        assert (job.schedule, job.shards, job.limits["concurrency"]) == left


@pytest.mark.parametrize(
    "change",
    [
        lambda admin, version: admin.override("sync", "every 1m", version=version),
        lambda admin, version: admin.clear_override("sync", version=version),
        lambda admin, version: admin.disable_shard("sync", 0, version=version),
        lambda admin, version: admin.enable_shard("sync", 1, version=version),
        lambda admin, version: admin.remove_jobs("sync", version=version),
    ],
)
def test_a_change_of_a_job_that_is_no_longer_as_it_was_shown_is_refused(admin, change):
    admin.put_job("sync", TABLE | {"shards": CITIES})
    admin.disable_shard("sync", 2)
    shown = admin.job("sync")
    admin.override("sync", shards=["lyon", "madrid", "oslo"])
    present = admin.job("sync")
    with pytest.raises(Outdated):
        change(admin, shown.version)
    assert admin.job("sync") == present
    change(admin, present.version)
    assert admin.job("sync") != present


def test_a_table_is_not_saved_over_another(admin):
    admin.put_job("sync", TABLE, create=True)
    with pytest.raises(Outdated, match="already"):
        admin.put_job("sync", TABLE, create=True)
    admin.put_job("sync", TABLE | {"retries": 1}, replacing=TABLE)
    with pytest.raises(Outdated, match="has been changed"):
        admin.put_job("sync", TABLE | {"retries": 2}, replacing=TABLE)
    shown = admin.job("sync")
    admin.put_job("sync", TABLE)
    admin.remove_jobs("sync")
    with pytest.raises(Outdated, match="has been removed"):
        admin.put_job("sync", TABLE, replacing=TABLE)
    with pytest.raises(Outdated):
        admin.delete("sync", version=shown.version)


def test_run_time_schedules_are_searched_paused_and_deleted(cluster):
    admin, app = cluster.admin, cluster.app()
    task = app.task(cluster.handler(), name="remind")
    cluster.start(app)
    for key in ("a", "b", "b-1", "b-2", "c"):
        task.schedule(Every("10s"), key=key)

    def keys(**options):
        return [each.key for each in admin.schedules("remind", **options)]

    assert keys(prefix="b") == ["b", "b-1", "b-2"]
    assert (keys(prefix="b", after="b", limit=1), keys(prefix="bb")) == (["b-1"], [])
    assert [admin.pause_schedule("remind", "a") for _ in range(2)] == [True, False]
    (shown,) = admin.schedules("remind", prefix="c")
    task.schedule(Cron("0 8 * * *"), key="c")
    with pytest.raises(Outdated):
        admin.unschedule("remind", "c", version=shown.version)
    admin.unschedule("remind", "b")
    with pytest.raises(NotFound):
        admin.pause_schedule("remind", "b")
    cluster.advance("12s")
    assert sorted(run.key for run in admin.runs(state="succeeded")) == ["b-1", "b-2"]
    assert [each.key for each in admin.schedules("remind") if each.paused] == ["a"]
    assert admin.resume_schedule("remind", "a")
    assert [(each.action, each.target, each.detail) for each in admin.changes()] == [
        ("resume schedule", "remind", "a"),
        ("unschedule", "remind", "b"),
        ("pause schedule", "remind", "a"),
    ]
