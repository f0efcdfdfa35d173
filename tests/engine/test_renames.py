"""`aliases`: a job's old names share its cursor, its pending runs and its overrides."""

import pytest

from onbeat import CancelResult, ConfigError, Scheduler
from onbeat.triggers import Every

QUICK = {"retire_after": "6s", "node_timeout": "2s"}


def version(cluster, name, *aliases, takes=0, trigger=None, **options):
    app = cluster.app(**QUICK)
    app.job(trigger or Every("5s"), name=name, aliases=aliases, **options)(cluster.handler(takes))
    return cluster.start(app)


def task_version(cluster, name, *aliases, takes=0, start=True, **options):
    app, record = cluster.app(**QUICK), cluster.handler(takes)

    @app.task(name=name, aliases=aliases, **options)
    def work(label: int):
        cluster.labels.append(label)
        record()

    return work, cluster.start(app) if start else None


def fired(cluster):
    return [(each.job, cluster.seconds(each.due)) for each in cluster.ledger]


@pytest.mark.parametrize("first", ["old", "new"])
def test_old_and_new_nodes_never_both_fire(cluster, first):
    versions = [["old"], ["new", "old"]]
    version(cluster, *versions[first == "new"])
    cluster.advance("6s")
    version(cluster, *versions[first == "old"])
    cluster.advance("10s")
    assert fired(cluster) == [(first, 5), ("new", 10), ("new", 15)]
    assert [(job.name, job.aliases) for job in cluster.admin.jobs()] == [("new", ["old"])]


def test_a_window_that_was_missed_during_the_rename_is_caught_up(cluster):
    version(cluster, "old").begin_stop()
    cluster.advance("7s")
    version(cluster, "new", "old")
    assert fired(cluster) == [("new", 5)]


def test_the_new_name_does_not_overlap_a_run_of_the_old(cluster):
    version(cluster, "old", takes="7s")
    cluster.advance("6s")
    version(cluster, "new", "old")
    cluster.advance("7s")
    assert fired(cluster) == [("old", 5), ("new", 10)]
    assert cluster.seconds(cluster.ledger[1].at) >= 12


def test_a_rollback_gives_the_cursor_back(cluster):
    version(cluster, "old")
    newer = version(cluster, "new", "old")
    cluster.advance("6s")
    newer.begin_stop()
    cluster.advance("10s")
    assert fired(cluster) == [("new", 5), ("old", 10), ("old", 15)]
    assert cluster.admin.runs(state="skipped") == []


@pytest.mark.parametrize("shards", [1, 2])
def test_a_run_that_a_rollback_left_behind_overlaps_none_of_the_old_name(cluster, shards):
    options = {"trigger": Every("20s"), "shards": shards, "failover": True}
    newer = version(cluster, "new", "old", takes="1h", **options)
    cluster.advance("21s")
    newer.kill()
    version(cluster, "old", takes="10s", **options)
    cluster.advance("20s")
    version(cluster, "new", "old", **options)
    cluster.advance("15s")
    starts = [
        (each.job, cluster.seconds(each.due), cluster.seconds(each.at)) for each in cluster.ledger
    ]
    assert starts[::shards] == [("new", 20, 20), ("old", 40, 40), ("new", 20, 50)]


def test_a_rename_can_be_undone_by_another(cluster):
    version(cluster, "b", "a")
    cluster.advance("6s")
    version(cluster, "a", "b")
    cluster.advance("5s")
    assert cluster.started() == [5, 10]
    assert [run.job for run in cluster.admin.runs()] == ["a", "b"]


def test_choices_pass_to_the_new_name_and_outlast_the_alias(cluster):
    old = version(cluster, "old")
    cluster.admin.pause("old")
    cluster.admin.override("old", Every("3s"))
    old.begin_stop()
    version(cluster, "new", "old").begin_stop()
    assert not cluster.admin.pause("old")
    version(cluster, "new")
    cluster.advance("10s")
    assert cluster.admin.resume("new")
    cluster.advance("5s")
    assert fired(cluster) == [("new", 12), ("new", 15)]


def test_the_pace_and_the_count_pass_to_the_new_name(cluster):
    trigger = Every("5s", mode="after-finish", times=3)
    old = version(cluster, "old", trigger=trigger)
    cluster.advance("6s")
    old.begin_stop()
    version(cluster, "new", "old", trigger=trigger)
    cluster.advance("15s")
    assert fired(cluster) == [("old", 0), ("old", 5), ("new", 10)]


def test_a_rollback_gives_back_the_pace_and_the_requests(cluster):
    trigger = Every("1d", mode="after-finish")
    version(cluster, "old", trigger=trigger)
    newer = version(cluster, "new", "old", trigger=trigger)
    cluster.advance("3s")
    newer.begin_stop()
    cluster.admin.run_now("old")
    cluster.advance("15s")
    assert fired(cluster) == [("old", 0), ("old", 3)]


def test_a_second_try_at_a_rename_brings_back_no_pause(cluster):
    version(cluster, "old")
    version(cluster, "new", "old").begin_stop()
    cluster.admin.pause("new")
    cluster.advance("11s")
    assert cluster.admin.resume("old")
    version(cluster, "new", "old")
    cluster.advance("5s")
    assert fired(cluster) == [("new", 15)]


@pytest.mark.parametrize("what", ["request", "reply"])
def test_moving_the_schedules_survives_a_store_error(cluster, what):
    trigger = Every("1s", times=2)
    old = version(cluster, "old", trigger=trigger)
    cluster.advance("5s")
    old.begin_stop()
    app = cluster.app(**QUICK)
    app.job(trigger, name="new", aliases="old")(cluster.handler())
    lost = cluster.start(app, begin=False).link.lose(what, "move_schedules")
    cluster.advance("10s")
    assert (len(lost), cluster.started()) == (1, [1, 2])


def test_a_key_has_one_schedule_under_both_names(cluster):
    (old, _), (new, _) = task_version(cluster, "old"), task_version(cluster, "new", "old")
    new.schedule(Every("5s"), key=1, args=[1])
    old.schedule(Every("5s"), key=1, args=[2])
    cluster.advance("11s")
    assert (cluster.started(), cluster.labels) == ([5, 10], [2, 2])
    assert [each.key for each in old.schedules()] == ["1"]
    assert old.unschedule(1)
    assert new.schedules() == []


@pytest.mark.parametrize("last", ["new", "old"])
def test_schedules_outlast_the_alias_and_a_rollback(cluster, last):
    old, node = task_version(cluster, "old")
    old.schedule(Every("20s"), key=1, args=[1])
    node.begin_stop()
    task_version(cluster, "new", "old")[1].begin_stop()
    task_version(cluster, last)
    cluster.advance("21s")
    assert fired(cluster) == [(last, 20)]


def test_function_renamed_with_tasks_pending(cluster):
    work, node = task_version(cluster, "send")
    node.begin_stop()
    for label in range(100):
        work.using(delay="1s" if label < 50 else "5s").enqueue(label)
    moved = cluster.app(**QUICK)

    @moved.task(name="send")
    def deliver(label: int):
        cluster.labels.append(label)

    node = cluster.start(moved)
    cluster.advance("2s")
    assert sorted(cluster.labels) == [*range(50)]
    node.begin_stop()
    task_version(cluster, "dispatch")
    cluster.advance("10s")
    waiting = cluster.admin.runs(state="pending")
    assert [run.reason for run in waiting] == ["no live node has a handler for it"] * 50
    assert cluster.admin.jobs()[1].problems[0].startswith("its pending runs have no handler")
    assert cluster.admin.runs(state="pending") == waiting
    task_version(cluster, "dispatch", "send")
    assert sorted(cluster.labels) == [*range(100)]


def test_keys_cover_both_names(cluster):
    old, _ = task_version(cluster, "old", start=False)
    handles = [old.using(key=key, delay="3s").enqueue(key) for key in range(4)]
    new, _ = task_version(cluster, "new", "old")
    assert new.cancel(0) is CancelResult.CANCELLED
    assert new.reschedule(1, delay="1s")
    new.using(key=2, delay="2s").enqueue(20)
    assert new.using(key=3, on_conflict="keep").enqueue(30).id == handles[3].id
    cluster.advance("4s")
    assert cluster.labels == [1, 20, 3]
    assert new.handle(handles[3].id).status() == "succeeded"


def test_concurrency_covers_both_names(cluster):
    old, _ = task_version(cluster, "old", start=False)
    new, _ = task_version(cluster, "new", "old", start=False)
    for work in (old, new, old, new):
        work.enqueue(0)
    task_version(cluster, "new", "old", takes="2s", concurrency=1)
    cluster.advance("7s")
    assert [cluster.seconds(each.at) for each in cluster.ledger] == [0, 2, 4, 6]


@pytest.mark.parametrize(
    ("name", "aliases", "message"),
    [
        ("b", ["b"], "its own name"),
        ("b", ["a"], "both claim the name 'a'"),
        ("former", [], "both claim the name 'former'"),
        ("b", [""], "is not a name"),
    ],
)
def test_a_name_has_one_owner(name, aliases, message):
    app = Scheduler("memory://")
    app.every("5s", name="a", aliases="former")(lambda: None)
    with pytest.raises(ConfigError, match=message):
        app.every("5s", name=name, aliases=aliases)(lambda: None)


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_key_does_not_overlap_itself_under_two_names(cluster, nodes):
    old, _ = task_version(cluster, "old", "new", start=False)
    new, _ = task_version(cluster, "new", "old", start=False)
    old.using(key=1).enqueue(1)
    task_version(cluster, "old", "new", takes="3s")
    if nodes == 2:
        task_version(cluster, "new", "old", takes="3s")
    new.using(key=1).enqueue(2)
    new.using(key=2).enqueue(3)
    cluster.advance("2900ms")
    assert cluster.labels == [1, 3]
    cluster.advance("3s")
    assert cluster.labels == [1, 3, 2]


def test_of_a_keys_runs_in_one_claim_one_starts(cluster):
    # Without the aliases, neither call replaces the other.
    for label, name in enumerate(["old", "new"]):
        task_version(cluster, name, start=False)[0].using(key=1).enqueue(label)
    task_version(cluster, "new", "old", takes="3s")
    cluster.advance("2900ms")
    assert len(cluster.labels) == 1
    cluster.advance("3s")
    assert sorted(cluster.labels) == [0, 1]
