"""Shards spread over the nodes, follow them, and each completes once."""

from collections import Counter

import pytest

from onbeat import ConfigError, Scheduler, current_run
from onbeat._shared import cluster
from tests.support.cluster import START


def test_shards_run_in_parallel_and_stay_where_they_are(sync):
    for name in "abc":
        sync.start(name, shards=9, takes=2)
    sync.until(23)
    assert sync.shares(10) == {"a": 3, "b": 3, "c": 3}
    assert [(call.shard, call.shards) for call in sync.of(10)] == [(n, 9) for n in range(9)]
    assert max(call.at for call in sync.of(10)) < 11
    assert sync.states(10) == ["succeeded"] * 9
    assert sync.owners(20) == sync.owners(10)
    assert "".join(each.node for each in sync.cluster.admin.shards("sync")) == sync.owners(10)


def test_a_join_and_a_departure_move_only_what_they_must(memory_sync):
    sync = memory_sync
    nodes = [sync.start(name, shards=12) for name in "bcd"]
    sync.until(11)
    sync.start("a", shards=12)
    sync.until(21)
    nodes[1].begin_stop()
    sync.until(31)
    first, second, third = map(sync.owners, (10, 20, 30))
    assert [new for old, new in zip(first, second, strict=True) if old != new] == ["a"] * 3
    assert [old for old, new in zip(second, third, strict=True) if old != new] == ["c"] * 3
    assert sync.shares(30) == {"a": 4, "b": 4, "d": 4}


@pytest.mark.slow
def test_placement_is_not_worked_out_again_while_nothing_changes(memory_sync, monkeypatch):
    calls, rebalance = [], cluster.rebalance
    monkeypatch.setattr(cluster, "rebalance", lambda *given: calls.append(1) or rebalance(*given))
    for name in "abc":
        memory_sync.start(name, shards=9)
    memory_sync.until(51)
    assert len(calls) == 1
    memory_sync.start("d", shards=9)
    memory_sync.until(101)
    assert len(calls) == 2


def test_membership_changes_inside_a_window(sync):
    nodes = [sync.start(name, shards=9, takes={8: 5}, settings={"workers": 1}) for name in "abc"]
    sync.until(11)
    nodes[0].begin_stop()
    for name in "de":
        sync.start(name, shards=6)
    sync.until(21)
    assert [(call.shard, call.shards) for call in sync.of(10)] == [(n, 9) for n in range(9)]
    assert sync.states(10) == ["succeeded"] * 9
    assert [(call.shard, call.shards) for call in sync.of(20)] == [(n, 6) for n in range(6)]


def test_failover_of_finished_work(sync):
    options = {"shards": 4, "strategy": "average", "failover": True, "every": "30s"}
    first = sync.start("a", takes={1: 20}, **options)
    second = sync.start("b", **options)
    sync.until(31)
    first.kill()
    sync.until(40)
    assert [(call.shard, call.node) for call in sync.of(30)] == list(
        zip([0, 1, 1, 2, 3], "aabbb", strict=True)
    )
    second.begin_stop()
    sync.start("b", **options)
    sync.until(55)
    assert len(sync.calls) == 5
    assert sync.states(30) == ["succeeded"] * 4


def test_a_dead_nodes_unstarted_shards_move_and_its_running_ones_are_lost(sync):
    options = {"shards": 6, "strategy": "average"}
    first = sync.start("a", takes=9, settings={"workers": 1, "node_timeout": "1s"}, **options)
    sync.start("b", settings={"node_timeout": "1s"}, **options)
    sync.until(10.4)
    first.kill()
    sync.until(12.9)
    assert Counter(sync.states(10)) == {"lost": 2, "succeeded": 4}
    assert sync.shares(10) == {"a": 2, "b": 4}


def test_a_graceful_stop_hands_over_without_waiting_for_its_grace(sync):
    options = {"shards": 8, "strategy": "average"}
    first = sync.start("a", takes=15, settings={"workers": 1}, **options)
    sync.start("b", **options)
    sync.until(10.4)
    first.begin_stop()
    sync.until(12)
    assert sync.shares(10) == {"a": 2, "b": 6}
    sync.until(20.9)
    assert sync.owners(20) == "b" * 6
    assert Counter(sync.states(20)) == {"succeeded": 6, "skipped": 2}


def test_a_shard_leaves_a_node_that_stays_full(sync):
    sync.start("a", shards=6, takes=9, settings={"workers": 1})
    sync.start("b", shards=6)
    sync.until(12.9)
    assert sync.shares(10) == {"a": 2, "b": 3}
    sync.until(14)
    assert sync.shares(10) == {"a": 2, "b": 4}


def test_parameters_and_state_belong_to_their_shards(sync):
    app, seen = sync.app("a"), []

    @app.every("10s", shards=["north", {"db": 2}])
    def visit():
        run = current_run()
        run.state["visits"] = run.state.get("visits", 0) + 1 + run.shard
        seen.append((run.shard, run.parameter, run.state["visits"]))

    sync.cluster.start(app)
    sync.until(21)
    assert sorted(seen[2:]) == [(0, "north", 2), (1, {"db": 2}, 4)]
    assert [run.parameter for run in sync.records(20, "visit")] == ["north", {"db": 2}]


def test_rotate_moves_on_each_window(memory_sync):
    for name in "abc":
        memory_sync.start(name, strategy="rotate")
    memory_sync.until(41)
    assert [call.node for call in memory_sync.calls] == list("bcab")
    assert [each.node for each in memory_sync.cluster.admin.shards("sync")] == ["c"]


def test_a_function_chooses_and_is_asked_again_only_after_a_change(memory_sync):
    asked = []

    def to_the_biggest(job, shards, nodes):
        asked.append((job, shards, [node.name for node in nodes]))
        return [max(nodes, key=lambda node: node.capacity)] * shards

    for name, capacity in (("a", 1), ("b", 2)):
        memory_sync.start(name, shards=3, strategy=to_the_biggest, settings={"capacity": capacity})
    memory_sync.until(31)
    assert memory_sync.owners(30) == "bbb"
    assert asked == [("sync", 3, ["a", "b"])]


@pytest.mark.parametrize("answer", [None, [], ["a", "a"]])
def test_a_function_that_fails_costs_no_window(memory_sync, caplog, answer):
    for name in "ab":
        memory_sync.start(name, shards=2, strategy=lambda *_: answer)
    memory_sync.until(11)
    assert memory_sync.owners(10) == "ab"
    assert "the strategy of job 'sync' failed" in caplog.text
    caplog.clear()


def test_overlap_is_judged_shard_by_shard(sync):
    sync.start("a", shards=2, takes={1: 15})
    sync.until(21)
    assert sync.states(20) == ["succeeded", "skipped"]


def test_a_queued_shard_starts_when_its_own_last_run_ends(sync):
    for name in "ab":
        sync.start(name, shards=["x", "y"], takes={1: 25}, overlap="queue")
    sync.until(31)
    sync.cluster.admin.override("sync", shards=["p", "q", "r"])
    sync.until(37)
    slow = [(c.due, int(c.at), c.shards, c.parameter) for c in sync.calls if c.shard == 1]
    assert slow == [(10, 10, 2, "y"), (20, 35, 2, "y")]
    assert [call.due for call in sync.calls if call.shard == 0] == [10, 20, 30]
    assert sync.states(30) == ["succeeded", "skipped"]


@pytest.mark.parametrize("overlap", ["skip", "queue"])
@pytest.mark.parametrize("count", [1, 3])
def test_a_new_count_waits_for_every_shard_of_the_old(sync, overlap, count):
    sync.start("a", shards=2, takes={1: 14}, overlap=overlap)
    sync.until(11)
    sync.cluster.admin.override("sync", shards=count)
    sync.until(26)
    assert [(int(call.at), call.shards) for call in sync.of(20)] == [(24, count)] * count


def test_concurrency_limits_the_shards_of_all_nodes(sync):
    for name in "ab":
        sync.start(name, shards=4, takes=2, concurrency=2)
    sync.until(11.9)
    assert len(sync.calls) == 2
    sync.until(17)
    assert sync.states(10) == ["succeeded"] * 4


def test_the_downstream_job_waits_for_every_shard_even_through_a_retry(sync):
    app = sync.app("a")
    app.cron("10 0 * * * *", name="sync", shards=3)(sync.handler({2: 3}, fails={1}))
    app.job(name="report", after="sync")(sync.cluster.handler())
    sync.cluster.start(app).link.lose("reply", "complete")
    sync.until(15)
    assert sync.cluster.started("report") == []
    sync.cluster.admin.retry_failed("sync")
    sync.until(19)
    assert sync.cluster.history("report") == [(10, "succeeded")]


def test_shards_are_retried_together_but_never_beside_themselves(sync):
    sync.start("a", shards=3, takes={0: 1, 1: 1, 2: 4}, fails={0, 1, 2})
    sync.until(22)
    admin = sync.cluster.admin
    with pytest.raises(ConfigError, match="it would overlap an unfinished run"):
        admin.retry(sync.records(10)[2].id)
    assert admin.retry_failed("sync") == 2
    sync.until(25)
    assert len({call.at for call in sync.calls[6:]}) == 1
    assert sync.states(20) == ["succeeded", "succeeded", "failed"]
    admin.override("sync", shards=2)
    with pytest.raises(ConfigError, match="shards have changed since"):
        admin.retry(sync.records(10)[0].id)


def test_a_retry_gives_way_to_a_window_that_fires_at_that_moment(memory_sync, monkeypatch):
    sync, store = memory_sync, memory_sync.cluster.store
    sync.start("a", shards=2, takes={1: 4}, fails={1})
    sync.until(19)
    retry = store.retry
    monkeypatch.setattr(
        store, "retry", lambda runs, keys=(): (runs and sync.until(20.5), retry(runs, keys))[1]
    )
    assert not sync.cluster.admin.retry(sync.records(10)[1].id)
    sync.until(29)
    assert [call.due for call in sync.calls if call.shard == 1] == [10, 20]


@pytest.mark.parametrize("part", [{"shards": 3}, {"before_window": print, "after_window": print}])
def test_a_rollback_leaves_no_run_waiting_for_code_that_is_gone(sync, part):
    quick = {"settings": {"retire_after": "12s"}}
    sync.start("a", **quick)
    sync.start("b", **quick, **part).begin_stop()
    sync.until(31)
    expected = [30] if "shards" in part else [10, 30]
    assert [call.due for call in sync.calls if call.due != 20] == expected
    assert sync.cluster.admin.runs(state="pending") == []


def test_weight_is_set_against_capacity_across_jobs(memory_sync):
    for name, capacity in (("a", 3), ("b", 1)):
        app = memory_sync.app(name, capacity=capacity)
        app.every("10s", name="heavy", weight=6)(lambda: None)
        for number in range(2):
            app.every("10s", name=f"light-{number}", shards=1)(memory_sync.handler())
        memory_sync.cluster.start(app)
    memory_sync.until(11)
    assert (memory_sync.records(10, "heavy")[0].node, memory_sync.owners(10)) == ("a", "bb")


@pytest.mark.parametrize(("mode", "starts"), [("after-finish", [0, 13]), ("after-start", [0, 10])])
def test_a_paced_job_counts_from_its_whole_window(sync, mode, starts):
    sync.start("a", shards=3, takes={0: 1, 1: 3}, mode=mode)
    sync.until(15)
    assert sorted({int(call.at) for call in sync.calls}) == starts
    assert len(sync.calls) == 6


def test_run_now_and_backfill_run_every_shard(sync):
    sync.until(25)
    sync.start("a", shards=2, takes={1: 1}, every="10s")
    run_id = sync.cluster.admin.run_now("sync")
    sync.cluster.admin.backfill("sync", START.replace(second=5))
    sync.until(39)
    assert Counter(call.due for call in sync.calls) == {25: 2, 10: 2, 20: 2, 30: 2}
    assert run_id in {run.id for run in sync.records(25)}


def test_a_release_without_shards_takes_none_of_them(sync):
    sync.start("a")
    sync.start("b", shards=4, takes=4, settings={"workers": 1})
    sync.until(19.9)
    assert sync.owners(10) == "bbbb"


class TestPerNode:
    def test_each_node_runs_one_shard(self, sync):
        for name in "abc":
            sync.start(name, shards="per-node")
        sync.until(11)
        assert [(c.node, c.shard, c.shards) for c in sync.of(10)] == [
            (name, shard, 3) for shard, name in enumerate("abc")
        ]
        assert [run.shard for run in sync.records(10)] == [0, 1, 2]

    def test_overlap_follows_the_node_when_the_numbers_shift(self, sync):
        first = sync.start("a", shards="per-node")
        sync.start("b", shards="per-node", takes=15)
        sync.start("c", shards="per-node")
        sync.until(11)
        first.begin_stop()
        sync.until(21)
        assert [(call.node, call.shard, call.shards) for call in sync.of(20)] == [("c", 1, 2)]
        assert sync.states(20) == ["skipped", "succeeded"]

    def test_a_departed_nodes_run_is_skipped_and_never_moves(self, sync):
        sync.start("a", shards="per-node", failover=True)
        second = sync.start("b", shards="per-node", failover=True)
        sync.until(9.9)
        second.kill()
        sync.until(13)
        assert sync.states(10) == ["succeeded", "pending"]
        sync.until(17)
        assert sync.owners(10) == "a"
        assert sync.records(10)[1].reason == "its node left the cluster, or was drained"

    def test_a_window_with_no_node_is_recorded(self, memory_sync):
        memory_sync.start("a", shards="per-node", require={"gpu": "yes"})
        memory_sync.until(11)
        assert [run.reason for run in memory_sync.records(10)] == ["no live node could take it"]


class TestUnshardedJobs:
    def start(self, sync, jobs, takes, **settings):
        for name in "abc":
            app = sync.app(name, **settings)
            for number in range(jobs):
                app.every("10s", name=f"job-{number}")(sync.handler(takes))
            sync.cluster.start(app)

    def test_a_few_spread_although_one_node_has_room_for_all(self, sync):
        self.start(sync, 12, 1)
        sync.until(11)
        assert sync.shares(10) == {"a": 4, "b": 4, "c": 4}

    @pytest.mark.slow
    def test_many_small_jobs(self, memory_sync):
        self.start(memory_sync, 100, 1, workers=10)
        memory_sync.until(105)
        calls = memory_sync.calls
        assert Counter(call.due for call in calls) == dict.fromkeys(range(10, 101, 10), 100)
        assert min(Counter(call.node for call in calls).values()) >= 300
        for start in {(call.node, call.at) for call in calls}:
            assert sum(c.node == start[0] and start[1] <= c.at < start[1] + 1 for c in calls) <= 11

    def test_a_frozen_node_holds_up_its_share_only_for_a_moment(self, sync):
        self.start(sync, 6, 0)
        sync.until(9.9)
        sync.cluster.nodes[2].kill()
        sync.until(10.3)
        assert len(sync.calls) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shards": 0}, "shards=0 is not allowed; use a whole number from 1 to 10,000"),
        ({"shards": True}, "shards=True is not allowed"),
        ({"shards": "8"}, "shards='8' is not a count, a list of parameters"),
        ({"shards": {"a", "b"}}, "is not a count, a list of parameters"),
        ({"shards": []}, "has 0 parameters"),
        ({"shards": [START]}, "would not come back from JSON"),
        ({"shards": ["x" * 300_000]}, "keep them within 262,144"),
        ({"strategy": "even"}, "use 'balanced' or 'average' or 'rotate'"),
        ({"strategy": lambda nodes: nodes}, r"must take \(job, shards, nodes\)"),
        ({"require": "zone=a"}, "write labels like"),
        ({"weight": 0}, "weight=0 is not allowed"),
        ({"prefer": {"zone": 1}}, "prefer=1 is not a name"),
        ({"require": ""}, "require='' is not a name"),
        ({"before_window": "setup"}, "needs a function"),
        ({"after_window": lambda result: None}, "is called with no arguments"),
        ({"after_window": print, "overlap": "allow"}, "windows with hooks never overlap"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        Scheduler("memory://").every("1m", name="sync", **options)(lambda: None)


def test_a_lock_is_refused_with_shards():
    app = Scheduler("memory://")
    lock = app.lock("sync", at_most="30s")
    app.every("1m", name="whole", shards=1, lock=lock)(lambda: None)
    for declare in (
        lambda: app.every("1m", name="a", shards=2, lock=lock)(lambda: None),
        lambda: app.every("1m", name="b", shards=2)(lock(lambda: None)),
        lambda: lock(app.every("1m", name="c", shards=2)(lambda: None)),
    ):
        with pytest.raises(ConfigError, match="has a lock, which its shards"):
            declare()
