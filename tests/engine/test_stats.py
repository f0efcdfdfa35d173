"""What nodes count, and add up in the store."""

from collections import Counter
from contextlib import suppress

import pytest

from onbeat import ConfigError, LockHeld, current_run
from onbeat._core.records import HOURLY_STATS_BUCKET, STATS_BUCKET, KvEntry
from onbeat._core.time import DAY


def ticking(cluster, handler=None, **options):
    app = cluster.app(node_name=f"n{len(cluster.nodes)}")
    app.every("2s", name="tick", **options)(handler or cluster.handler())
    return cluster.start(app)


def final_stats(cluster):
    """The stats, once the jobs are quiet and every node has had time to write."""
    cluster.admin.pause(everything=True)
    cluster.advance("9s")
    return cluster.admin._context.stats()


def fail():
    raise ValueError("no paper")


def test_the_stats_of_several_nodes_equal_the_history(cluster):
    def sometimes():
        current_run().sleep("300ms")
        if current_run().due.second % 6 == 0:
            fail()

    for _ in range(2):
        ticking(cluster, sometimes, shards=2)
    cluster.advance("13s")
    stats = final_stats(cluster).jobs["tick"]
    assert stats.outcomes == Counter(state for _, state in cluster.history())
    assert stats.outcomes == {"succeeded": 8, "failed": 4}
    assert (stats.duration.counts[3], stats.duration.total) == (12, 3600)
    assert sum(stats.lateness.counts) == 12
    assert stats.incidents["failed"].count == 4
    assert cluster.admin.run(stats.incidents["failed"].run).due.second == 12
    assert stats.last_success == round(
        cluster.admin.runs(state="succeeded")[0].finished.timestamp() * 1000
    )


@pytest.mark.parametrize("what", ["request", "reply"])
def test_a_lost_write_is_counted_once(memory_cluster, what):
    lost = ticking(memory_cluster).link.lose(what, "swap_kv")
    memory_cluster.advance("11s")
    assert lost
    assert final_stats(memory_cluster).jobs["tick"].outcomes == {"succeeded": 5}
    # It arrives after all.
    assert lost[0]() is False


def test_a_writer_that_is_overtaken_adds_its_counts_afterwards(memory_cluster):
    def overtaken(call):
        memory_cluster.store.write_kv([KvEntry(STATS_BUCKET, "guard", '{"writers":{"other":1}}')])
        return call()

    ticking(memory_cluster).link.intercept("swap_kv", overtaken)
    memory_cluster.advance("3s")
    assert memory_cluster.admin._context.stats().jobs["tick"].outcomes == {"succeeded": 1}


def test_retries_skips_and_slow_and_lost_runs_are_told_apart(memory_cluster):
    cluster = memory_cluster

    def start():
        app = cluster.app()
        app.task(name="flaky", retries=2, backoff="1s")(fail)
        app.every("2s", name="long", warn_after="1s")(cluster.handler("1h"))
        return cluster.start(app)

    first = start()
    cluster.admin.enqueue("flaky")
    cluster.advance("9s")
    first.kill()
    start()
    cluster.admin.pause("long")
    cluster.advance("20s")
    jobs = cluster.admin._context.stats().jobs
    assert jobs["flaky"].outcomes == {"retried": 2, "failed": 1}
    assert jobs["long"].outcomes["lost"] == 1
    assert jobs["long"].outcomes["skipped"] >= 2
    assert sum(jobs["long"].duration.counts) == 0
    assert jobs["long"].incidents["slow"].reason == "still running after 1s"
    assert "died" in jobs["long"].incidents["lost"].reason


def stats_reads(node):
    return sum(each in (STATS_BUCKET, HOURLY_STATS_BUCKET) for each in node.link.buckets_read)


def test_an_idle_node_writes_nothing(memory_cluster):
    node = ticking(memory_cluster)
    memory_cluster.advance("3s")
    final_stats(memory_cluster)
    node.link.calls.clear()
    reads = stats_reads(node)
    memory_cluster.advance("20s")
    assert ("swap_kv" in node.link.calls, stats_reads(node)) == (False, reads)


def test_a_damaged_entry_starts_again(memory_cluster):
    ticking(memory_cluster)
    memory_cluster.advance("3s")
    store = memory_cluster.store
    for bucket in (STATS_BUCKET, HOURLY_STATS_BUCKET):
        store.write_kv(
            [KvEntry(bucket, entry.key, "{") for entry in store.kv_entries(bucket, "", 99)]
        )
    memory_cluster.advance("2s")
    assert final_stats(memory_cluster).jobs["tick"].outcomes == {"succeeded": 1}


@pytest.mark.slow
def test_large_stats_are_read_in_parts(memory_cluster):
    app = memory_cluster.app()
    tasks = [app.task(name=f"{n:0190}")(lambda: None) for n in range(500)]
    node = memory_cluster.start(app)
    for some in (tasks, tasks[:1], tasks[:1]):
        for task in some:
            task.enqueue()
        node.link.buckets_read.clear()
        memory_cluster.advance("6s")
    # The guard, one part, and the hour.
    assert stats_reads(node) == 3
    counts = [
        each.outcomes["succeeded"] for each in memory_cluster.admin._context.stats().jobs.values()
    ]
    assert Counter(counts) == {1: 499, 3: 1}


def test_locks_are_counted_by_kind_and_never_by_key(memory_cluster):
    app = memory_cluster.app(node_name="a")
    memory_cluster.start(app)
    charge = app.lock("charge-{customer}")(lambda customer: None)
    charge("ada"), charge("bob")
    for order in (17, "0b9d7c1e-55aa-4c1f-9d0e-6f1a2b3c4d5e"):
        with app.lock(f"order-{order}"):
            assert app.lock(f"order-{order}").try_acquire() is None
    memory_cluster.advance("1s")
    locks = memory_cluster.admin._context.stats().locks
    counts = {label: (each.acquired, each.skipped) for label, each in locks.items()}
    assert counts == {"charge-{customer}": (2, 0), "order-*": (2, 2)}
    assert sum(locks["order-*"].held.counts) == 2


def test_a_lock_that_one_node_keeps_shows_its_streak_and_that_the_others_starve(memory_cluster):
    apps = [memory_cluster.app(node_name=name, locks="memory://kept") for name in "ab"]
    for app in apps:
        memory_cluster.start(app)
    with apps[0].lock("report"):
        for _ in range(3):
            memory_cluster.advance("5s")
            with suppress(LockHeld), apps[1].lock("report"):
                pytest.fail("it was held")
        memory_cluster.advance("5s")
        stats = memory_cluster.admin._context.stats().locks["report"]
    assert (stats.taker, stats.streak, stats.rivals, stats.starved) == ("a", 1, 3, 3)
    with apps[1].lock("report"):
        memory_cluster.advance("5s")
    stats = memory_cluster.admin._context.stats().locks["report"]
    assert (stats.taker, stats.rivals, stats.starved, stats.starved_since) == ("b", 0, 0, None)


def test_activity_is_by_period_with_the_leading_jobs(cluster):
    app = cluster.app()
    app.task(name="slow")(cluster.handler("2s"))
    app.task(name="broken")(fail)
    cluster.start(app)
    for task in ("slow", "broken", "broken"):
        cluster.admin.enqueue(task)
    cluster.advance("8s")
    cluster.elapsed += 120_000
    activity = cluster.admin.activity("1h")
    assert (activity.step, len(activity.periods)) == (60, 60)
    assert [(each.succeeded, each.failed) for each in activity.periods[-3:]] == [
        (1, 2),
        (0, 0),
        (0, 0),
    ]
    assert cluster.seconds(activity.periods[-3].start) == 0
    assert activity.periods[-1].mean_lateness is None
    assert (activity.slowest[0], activity.failing) == (("slow", 2), [("broken", 2)])
    week = cluster.admin.activity("7d")
    assert (week.step, len(week.periods), week.periods[-1].failed) == (3 * 3600, 56, 2)
    with pytest.raises(ConfigError, match="use 7d or less"):
        cluster.admin.activity("8d")


def test_old_hours_are_deleted(memory_cluster):
    ticking(memory_cluster)
    memory_cluster.advance("3s")
    memory_cluster.nodes[0].kill()
    memory_cluster.elapsed += 9 * DAY
    ticking(memory_cluster)
    memory_cluster.advance("3s")
    assert len(memory_cluster.store.kv_entries(HOURLY_STATS_BUCKET, "", 9)) == 1
