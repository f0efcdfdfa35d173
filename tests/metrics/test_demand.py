"""The series that drive scaling, which count only what more workers could start."""

import pytest

from onbeat import RetryLater
from onbeat._core.definitions import encode
from onbeat._core.records import BREAKERS_BUCKET, KvEntry
from onbeat._policy.crashes import CircuitBreaker
from onbeat._policy.demand import PartitionBacklog, startable_in_partitions
from onbeat.admin import demand
from tests.metrics.scrapes import scrape
from tests.support.cluster import Link

pytestmark = pytest.mark.slow


def startable(cluster):
    return scrape(cluster.admin).by("require", "startable_runs")


def claimed(cluster):
    return scrape(cluster.admin).by("require", "claimed_runs")


def declare_and_leave(cluster, app):
    cluster.start(app).begin_stop()
    cluster.advance("1s")


def enqueue(app, task, count, **options):
    app.enqueue_many([task.using(**options).prepare() for _ in range(count)])


def test_with_no_node_each_kind_of_worker_has_its_own_count(any_store_url, cluster):
    app = cluster.app()
    mail = app.task(name="mail")(cluster.handler("1h"))
    video = app.task(name="video", require={"gpu": "yes"})(cluster.handler("1h"))
    app.task(name="scan", require={"zone": ["b", "a"], "disk": "ssd"})(cluster.handler())
    declare_and_leave(cluster, app)
    enqueue(app, mail, 3)
    enqueue(app, mail, 4, delay="1d")
    enqueue(app, video, 5)
    assert startable(cluster) == {"none": 3, "gpu=yes": 5, "disk=ssd, zone=a|b": 0}
    assert set(claimed(cluster).values()) == {0}
    cluster.admin.pause("mail")
    assert startable(cluster)["none"] == 0
    cluster.admin.pause(everything=True)
    assert set(startable(cluster).values()) == {0}


def test_a_claimed_run_moves_from_one_series_to_the_other(cluster):
    app = cluster.app(labels={"gpu": "yes"}, exclusive=True, workers=2)
    video = app.task(name="video", require={"gpu": "yes"})(cluster.handler("1h"))
    enqueue(app, video, 5)
    cluster.start(app)
    cluster.advance("2s")
    assert claimed(cluster) == {"none": 0, "gpu=yes": 2}
    assert startable(cluster) == {"none": 0, "gpu=yes": 3}


@pytest.mark.parametrize(
    ("options", "with_no_node", "with_two_running"),
    [
        ({}, 10, 8),
        ({"concurrency": 3}, 3, 1),
        ({"concurrency": 2}, 2, 0),
        ({"rate": "5/h"}, 5, 3),
        ({"rate": "2/h"}, 2, 0),
    ],
)
def test_only_what_the_limits_allow_counts(cluster, options, with_no_node, with_two_running):
    app = cluster.app(workers=2)
    task = app.task(name="sync", **options)(cluster.handler("1h"))
    declare_and_leave(cluster, app)
    enqueue(app, task, 10)
    assert startable(cluster) == {"none": with_no_node}
    cluster.start(app)
    cluster.advance("2s")
    assert startable(cluster) == {"none": with_two_running}
    assert scrape(cluster.admin).value("queue_ready_runs", job_name="sync") == 8
    cluster.admin.override("sync", concurrency=2)
    assert startable(cluster) == {"none": 0}


@pytest.mark.parametrize(("hold", "left"), [("task", 0), ("partition", 3)])
def test_held_runs_count_once_the_hold_ends(any_store_url, cluster, hold, left):
    app = cluster.app()

    @app.task(name="sync")
    def sync():
        raise RetryLater("1m", hold=hold)

    enqueue(app, sync, 1, partition="a")
    node = cluster.start(app)
    cluster.advance("2s")
    node.begin_stop()
    cluster.advance("1s")
    enqueue(app, sync, 4, partition="a")
    enqueue(app, sync, 3, partition="b")
    assert startable(cluster) == {"none": left}
    cluster.advance("1m")
    assert startable(cluster) == {"none": 8}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 25 + 2 + 30),
        ({"partition_concurrency": 3}, 3 + 2 + 3),
        ({"partition_rate": "4/h"}, 4 + 2 + 4),
        ({"partition_concurrency": 3, "concurrency": 5}, 5),
        # The call for later holds back all of "c".
        ({"ordered": True}, 2),
    ],
)
def test_partitions_count_as_far_as_their_limits_and_order_allow(
    any_store_url, cluster, monkeypatch, options, expected
):
    monkeypatch.setattr(demand, "_LONGEST_PAGE", 10)
    app = cluster.app()
    task = app.task(name="sync", **options)(cluster.handler("1h"))
    declare_and_leave(cluster, app)
    enqueue(app, task, 1, partition="c", delay="1d")
    for partition, count in {"a": 25, "ab": 2, "c": 30, "paused": 7}.items():
        enqueue(app, task, count, partition=partition)
    cluster.admin.pause("sync", partition="paused")
    assert startable(cluster) == {"none": expected}


def test_an_ordered_partition_with_a_running_run_has_nothing_to_start(cluster):
    app = cluster.app(workers=2)
    task = app.task(name="post", ordered=True)(cluster.handler("1h"))
    for partition in "abc":
        enqueue(app, task, 5, partition=partition)
    cluster.start(app)
    cluster.advance("2s")
    assert (startable(cluster), claimed(cluster)) == ({"none": 1}, {"none": 2})


def test_a_window_that_no_node_is_there_to_fire_counts(cluster):
    app = cluster.app()
    app.every("1m", name="report", shards=3)(cluster.handler())
    app.every("1m", name="paused")(cluster.handler())
    declare_and_leave(cluster, app)
    cluster.admin.pause("paused")
    assert startable(cluster) == {"none": 0}
    cluster.advance("1m")
    assert startable(cluster) == {"none": 3}


def test_a_cluster_that_has_scaled_to_zero_wakes_for_a_window(cluster):
    def application(**options):
        app = cluster.app(**options)
        app.every("1h", name="train", require={"gpu": "yes"})(cluster.handler())
        return app

    declare_and_leave(cluster, application())
    cluster.advance("63m")
    assert startable(cluster) == {"none": 0, "gpu=yes": 1}
    cluster.admin.pause(everything=True)
    assert startable(cluster) == {"none": 0, "gpu=yes": 0}
    cluster.admin.resume(everything=True)
    cluster.advance("1h")
    assert startable(cluster) == {"none": 0, "gpu=yes": 1}
    cluster.start(application(labels={"gpu": "yes"}, exclusive=True))
    cluster.advance("3s")
    assert cluster.admin.runs(state="succeeded")
    assert startable(cluster) == {"none": 0, "gpu=yes": 0}


def test_the_waiting_windows_of_a_paused_job_do_not_count(cluster):
    app = cluster.app(workers=1)
    for number in range(5):
        app.every("1m", name=f"job-{number}")(cluster.handler("1h"))
    cluster.start(app)
    cluster.advance("65s")
    waiting = [run.job for run in cluster.admin.runs(state="pending")]
    assert startable(cluster) == {"none": len(waiting)}
    cluster.admin.pause(waiting[0])
    assert startable(cluster) == {"none": len(waiting) - 1}


def test_a_task_that_no_node_has_declared_counts_until_there_is_a_node(cluster):
    producer = cluster.app()
    enqueue(producer, producer.task(name="new")(cluster.handler()), 2)
    assert startable(cluster) == {"none": 2}
    cluster.start(cluster.app())
    assert startable(cluster) == {"none": 0}


def test_the_series_are_bounded(cluster):
    app = cluster.app()
    for number in range(105):
        task = app.task(name=f"task-{number}", require=f"host-{number}")(cluster.handler())
        enqueue(app, task, 1)
    declare_and_leave(cluster, app)
    counts = startable(cluster)
    assert (len(counts), counts["(other)"], sum(counts.values())) == (102, 5, 105)


def test_what_a_scrape_reads_does_not_grow_with_the_backlog(cluster, monkeypatch):
    monkeypatch.setattr(demand, "_MOST_RUNS_READ", 400)
    app = cluster.app()
    task = app.task(name="post", ordered=True)(cluster.handler())
    declare_and_leave(cluster, app)
    link = cluster.admin._context.handle.opened = Link(cluster.store)
    calls = []
    for end in 1000, 2000:
        for _ in range(2):
            app.enqueue_many(task.using(partition=n).prepare() for n in range(end - 1000, end))
        link.calls.clear()
        assert startable(cluster) == {"none": end}
        calls.append(link.calls.count("fronts"))
    assert calls == [2, 2]


@pytest.mark.parametrize(
    ("seen", "saw_all", "expected"),
    [
        # The unread runs may all be in the partition that has no room.
        ([(200, 0, True), (200, float("inf"), True)], True, 200),
        ([(200, 0, True)], False, 1),
        # Only calls for later were read, which says nothing of the ready ones.
        ([(0, 1, False)], False, 1000),
    ],
)
def test_runs_that_were_not_read(seen, saw_all, expected):
    backlogs = [PartitionBacklog(*each) for each in seen]
    assert startable_in_partitions(1000, backlogs, saw_all) == expected


def test_runs_under_an_old_name_share_their_tasks_limit(cluster):
    old, new = cluster.app(), cluster.app()
    task = new.task(name="new", aliases=["old"], concurrency=5)(cluster.handler())
    declare_and_leave(cluster, new)
    enqueue(old, old.task(name="old")(cluster.handler()), 3)
    assert startable(cluster) == {"none": 3}
    enqueue(new, task, 3)
    assert startable(cluster) == {"none": 5}


def test_a_run_that_only_a_busy_node_may_take_does_not_count(cluster):
    app = cluster.app(workers=1)
    for number in range(4):
        app.every("1m", name=f"sweep-{number}", shards="per-node")(cluster.handler("1h"))
    cluster.start(app)
    cluster.advance("65s")
    assert cluster.admin.runs(state="pending")
    assert startable(cluster) == {"none": 0}


def test_a_task_that_kills_nodes_counts_once_and_not_during_its_pause(cluster):
    app = cluster.app()
    task = app.task(name="render")(cluster.handler())
    declare_and_leave(cluster, app)
    enqueue(app, task, 10)
    breaker = CircuitBreaker(3, 3, cluster.epoch + cluster.elapsed, lasted=0, timeout=10_000)
    cluster.store.write_kv([KvEntry(BREAKERS_BUCKET, "render", encode(breaker))])
    assert startable(cluster) == {"none": 0}
    cluster.advance("1m")
    assert startable(cluster) == {"none": 1}
