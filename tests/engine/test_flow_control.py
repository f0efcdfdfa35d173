"""Rates, partitions, order and holds: which of a task's runs start, and when."""

from collections import Counter
from itertools import pairwise

import pytest

from onbeat import ConfigError, FailForGood, RetryLater, Scheduler, current_run
from onbeat.triggers import Every


class Shop:
    """Nodes with one task, whose calls say how each attempt goes."""

    def __init__(self, cluster, nodes=2, workers=4, **options):
        self.cluster, self.workers = cluster, workers
        self.options = {"name": "sync", **options}
        # The second, the tenant and the number of each start.
        self.starts = []
        self.task = self.declare(cluster.app())
        self.nodes = [self.start() for _ in range(nodes)]

    def declare(self, app, **changes):
        @app.task(**self.options | changes)
        def sync(tenant: str, number: int = 0, takes: float = 0, then: str = "", size: str = ""):
            run = current_run()
            self.starts.append((self.cluster.elapsed / 1000, tenant, number))
            run.sleep(takes)
            if then == "fail for good":
                raise FailForGood("it cannot be done")
            if then == "fail" and run.attempt == 1:
                raise OSError
            if then.startswith("hold") and run.attempt == 1:
                raise RetryLater("10s", hold=then.split()[1])
            return run.partition

        return sync

    def start(self, **changes):
        app = self.cluster.app(workers=self.workers)
        self.declare(app, **changes)
        return self.cluster.start(app)

    def enqueue(self, tenant, count=1, **arguments):
        return [self.task.enqueue(tenant, number, **arguments) for number in range(count)]

    def times(self, tenant=None):
        return [at for at, its_tenant, _ in self.starts if tenant in (None, its_tenant)]

    def numbers(self, tenant):
        return [number for _, its_tenant, number in self.starts if its_tenant == tenant]

    def holder(self):
        (run,) = self.cluster.admin.runs(state="running")
        return next(node for node in self.nodes if node.id == run.node_id)

    def reason(self, handle):
        return self.cluster.admin.run(handle.id).reason


def shortest_span(times, count):
    return round(min(b - a for a, b in zip(times, times[count:], strict=False)), 3)


def test_a_rate_holds_across_nodes_and_no_run_is_claimed_only_to_wait(cluster):
    shop = Shop(cluster, nodes=3, rate="5/s", retries=1, backoff=0)
    shop.enqueue("a", 18)
    shop.enqueue("b", 2, then="fail")
    cluster.advance("6s")
    assert len(shop.starts) == 22
    assert shortest_span(shop.times(), 5) == 1
    assert sum(node.link.calls.count("complete") for node in shop.nodes) <= 22
    assert Counter(run.attempt for run in cluster.admin.runs(limit=99)) == {1: 18, 2: 2}


def test_nodes_do_not_keep_asking_while_a_rate_is_used_up(memory_cluster):
    shop = Shop(memory_cluster, nodes=1, rate="1/h")
    shop.enqueue("a", 2)
    memory_cluster.advance("1s")
    calls = shop.nodes[0].link.calls
    calls.clear()
    for _ in range(100):
        shop.enqueue("a")
        memory_cluster.advance("10ms")
    assert calls.count("claim") <= 2


def test_a_crash_leaks_no_allowance(cluster):
    shop = Shop(cluster, partition="{tenant}", partition_concurrency=1, rate="2/10s")
    shop.enqueue("a", 3, takes=3)
    cluster.advance("1s")
    shop.holder().kill()
    cluster.advance("40s")
    assert sorted(shop.numbers("a")) in ([0, 0, 1, 2], [0, 1, 1, 2], [0, 1, 2, 2])
    assert shortest_span(shop.times(), 2) >= 10


@pytest.mark.parametrize("limit", ["rate", "partition_rate"])
def test_a_tasks_queues_share_its_limit(memory_cluster, limit):
    shop = Shop(memory_cluster, **{limit: "1/s"})
    for number in range(12):
        shop.task.enqueue("a", number, size="x" * 20_000 * (number % 2))
    memory_cluster.advance("7s")
    assert 2 <= sum(number % 2 for number in shop.numbers("a")) <= len(shop.starts) - 2


def test_a_run_whose_node_died_does_not_wait_for_its_tasks_backlog(memory_cluster):
    shop = Shop(memory_cluster, rate="1/s")
    shop.task.enqueue("crashed", takes=0.9)
    memory_cluster.advance("1ms")
    shop.enqueue("a", 80)
    shop.holder().kill()
    memory_cluster.advance("25s")
    assert len(shop.times("crashed")) == 2


def test_a_quiet_tenant_does_not_wait_behind_a_noisy_one(cluster):
    shop = Shop(cluster, nodes=1, workers=2, partition="{tenant}")
    shop.enqueue("noisy", 200, takes=1)
    cluster.advance("1500ms")
    (quiet,) = shop.enqueue("quiet", takes=1)
    cluster.advance("3s")
    assert shop.times("quiet")[0] <= 2.3
    assert quiet.result() == "quiet"


def test_each_partition_has_its_own_limits_and_blocks_no_other(cluster):
    shop = Shop(cluster, partition="{tenant}", partition_concurrency=2, partition_rate="3/10s")
    shop.enqueue("a", 7, takes=1)
    cluster.advance("500ms")
    shop.enqueue("b", 2, takes=1)
    cluster.advance("25s")
    first = shop.times("a")[0]
    assert [round(at - first) for at in shop.times("a")] == [0, 0, 1, 10, 10, 11, 20]
    assert max(shop.times("b")) < 1


def test_a_partition_may_be_given_with_the_call(memory_cluster):
    shop = Shop(memory_cluster, partition_concurrency=1)
    for partition in (7, "7", None, None):
        shop.task.using(partition=partition).enqueue(str(partition), takes=1)
    memory_cluster.advance("3s")
    assert (shop.times("7"), shop.times("None")) == ([0, 1], [0, 1])


def test_order_holds_through_a_retry_but_not_a_dead_letter(cluster):
    shop = Shop(cluster, partition="{tenant}", ordered=True, retries=1, backoff="5s")
    for number, then in enumerate(["", "fail", "fail for good", ""]):
        shop.task.enqueue("a", number, 0.1, then)
    shop.enqueue("b", 3, takes=0.1)
    cluster.advance("7s")
    assert (shop.numbers("a"), shop.numbers("b")) == ([0, 1, 1, 2, 3], [0, 1, 2])
    assert max(shop.times("b")) < 1
    assert min(later - earlier for earlier, later in pairwise(shop.times("a"))) > 0.099


def test_a_call_made_while_its_partition_runs_does_not_overtake_the_retry(memory_cluster):
    shop = Shop(memory_cluster, partition="{tenant}", ordered=True, retries=1, backoff="5s")
    shop.task.enqueue("a", 0)
    shop.task.enqueue("a", 1, 1, "fail")
    memory_cluster.advance(0)
    shop.task.enqueue("a", 2)
    memory_cluster.advance("7s")
    assert shop.numbers("a") == [0, 1, 1, 2]


def test_a_call_made_while_its_partition_runs_does_not_overtake_the_failover(memory_cluster):
    shop = Shop(memory_cluster, partition="{tenant}", ordered=True)
    shop.task.enqueue("a", 0)
    shop.task.enqueue("a", 1, 1)
    memory_cluster.advance(0)
    shop.task.enqueue("a", 2)
    shop.holder().kill()
    memory_cluster.advance("30s")
    assert shop.numbers("a") == [0, 1, 1, 2]


def test_order_outranks_delay_priority_and_size(memory_cluster):
    shop = Shop(memory_cluster, ordered=True)
    shop.task.using(delay="2s").enqueue("a", 0)
    shop.task.enqueue("a", 1, size="x" * 20_000)
    shop.task.using(priority=9).enqueue("a", 2)
    shop.task.enqueue("a", 3)
    memory_cluster.advance("3s")
    assert shop.starts == [(2, "a", number) for number in range(4)]


@pytest.mark.parametrize("end", ["kill", "begin_stop"])
def test_order_holds_when_a_node_ends(cluster, end):
    shop = Shop(cluster, partition="{tenant}", ordered=True)
    shop.task.enqueue("a", 0, 35)
    shop.task.enqueue("a", 1)
    cluster.advance("1s")
    getattr(shop.holder(), end)()
    cluster.advance("70s")
    assert shop.numbers("a") == [0, 0, 1]


def test_order_holds_while_a_task_is_renamed(memory_cluster):
    shop = Shop(memory_cluster, nodes=1, partition="{tenant}", ordered=True)
    renamed = {"name": "sync 2", "aliases": ["sync"]}
    shop.start(**renamed)
    new_task = shop.declare(memory_cluster.app(), **renamed)
    for number in range(6):
        (new_task if number % 2 else shop.task).enqueue("a", number, 1)
        memory_cluster.advance("1ms")
    memory_cluster.advance("12s")
    assert shop.numbers("a") == list(range(6))
    assert shortest_span(shop.times(), 1) >= 1


@pytest.mark.parametrize("partition", [None, "{tenant}"])
def test_a_backlog_keeps_its_order_when_a_deploy_adds_ordered(cluster, partition):
    shop = Shop(cluster, nodes=0, partition=partition)
    for number in range(9):
        shop.task.enqueue("a", number, 0.1, "fail" if number == 1 else "")
        cluster.advance("1ms")
    ordered = {"partition": "{tenant}", "ordered": True, "retries": 1, "backoff": "1s"}
    shop.declare(cluster.app(), **ordered).enqueue("a", 9)
    shop.start(**ordered)
    cluster.advance("4s")
    assert shop.numbers("a") == [0, 1, *range(1, 10)]
    assert {run.attempt for run in cluster.admin.runs()} == {1, 2}


def test_an_ordered_run_waits_for_one_that_started_before_the_task_was_ordered(cluster):
    shop = Shop(cluster, nodes=1)
    shop.task.enqueue("a", 0, 3)
    cluster.advance("1s")
    shop.nodes[0].begin_stop()
    shop.start(ordered=True)
    shop.declare(cluster.app(), ordered=True).enqueue("a", 1)
    cluster.advance("5s")
    assert shop.times()[1] >= shop.times()[0] + 3


def test_dead_letters_are_retried_in_their_order(memory_cluster):
    shop, back = Shop(memory_cluster, nodes=1, ordered=True), []
    handles = shop.enqueue("a", 450, then="fail")
    memory_cluster.advance("1s")
    retry = memory_cluster.store.retry
    memory_cluster.store.retry = lambda runs, *rest: back.extend(runs) or retry(runs, *rest)
    assert memory_cluster.admin.retry_failed("sync") == 450
    assert [run.id for run in back] == [handle.id for handle in handles]


def test_windows_and_calls_without_the_code_find_their_partitions(memory_cluster):
    shop = Shop(memory_cluster, partition="{tenant}", partition_concurrency=1)
    shop.enqueue("a", takes=5)
    shop.task.schedule(Every("2s", times=1), key="key", args=["a", 1, 1])
    memory_cluster.admin.enqueue("sync", '["a", 2, 1]')
    broken = memory_cluster.admin.enqueue("sync", "[5]")
    memory_cluster.advance("9s")
    assert shop.times() == [0, 5, 6]
    assert memory_cluster.admin.run(broken).state == "failed"


def test_a_dead_letter_that_is_retried_goes_before_those_that_wait(memory_cluster):
    shop = Shop(memory_cluster, partition="{tenant}", ordered=True)
    dead = shop.task.enqueue("a", 0, then="fail")
    shop.task.enqueue("a", 1, 5)
    shop.task.enqueue("a", 2)
    memory_cluster.advance("1s")
    memory_cluster.admin.retry(dead.id)
    memory_cluster.advance("6s")
    assert shop.starts == [(0, "a", 0), (0, "a", 1), (5, "a", 0), (5, "a", 2)]


@pytest.mark.parametrize(
    ("partition", "hold", "others_wait"),
    [(None, "task", True), (None, "partition", True), ("{tenant}", "task", True),
     ("{tenant}", "partition", False)],
)  # fmt: skip
def test_a_hold_stops_every_node(cluster, partition, hold, others_wait):
    shop = Shop(cluster, partition=partition)
    shop.enqueue("a", then=f"hold {hold}")
    cluster.advance("1s")
    (same,), _ = shop.enqueue("a"), shop.enqueue("b")
    cluster.advance("1s")
    assert " is held by a RetryLater until 2030-01-07T00:00:10" in shop.reason(same)
    cluster.advance("10s")
    assert [round(at) for at in shop.times("a")] == [0, 10, 10]
    assert round(shop.times("b")[0]) == (10 if others_wait else 1)


def test_a_hold_stops_the_runs_that_its_node_has_prefetched(memory_cluster):
    shop = Shop(memory_cluster, nodes=1, workers=1)
    for number in range(300):
        shop.task.enqueue("a", number, 0.001, "hold task" if number == 100 else "")
        memory_cluster.elapsed += 1
    memory_cluster.advance("5s")
    assert shop.numbers("a") == list(range(101))
    memory_cluster.advance("7s")
    assert len(shop.starts) == 301


def test_an_operator_changes_limits_without_a_deploy(cluster):
    shop, admin = Shop(cluster, rate="1/h"), cluster.admin
    calls = shop.enqueue("a", 9, takes=4)
    cluster.advance("1s")
    # Runs of one millisecond start in any order.
    reasons = [shop.reason(call) for call in calls if call.status() == "pending"]
    assert reasons == ["its task has used its rate of 1/h until 2030-01-07T01:00:00+00:00"] * 8
    assert admin.override("sync", rate="100/s")
    assert admin.override("sync", concurrency=2)
    assert not admin.override("sync", concurrency=2)
    cluster.advance("2500ms")
    assert len(shop.starts) == 2
    job = admin.job("sync")
    assert (job.limits, job.options["rate"]) == ({"concurrency": "2", "rate": "100/s"}, "1/h")
    assert "its job is at its concurrency limit of 2" in {run.reason for run in admin.runs()}
    assert admin.clear_override("sync")
    cluster.advance("3s")
    started = len(shop.starts)
    cluster.advance("10s")
    assert (len(shop.starts), admin.job("sync").limits) == (started, {"rate": "1/h"})


def test_an_operator_pauses_one_partition(cluster):
    shop, admin = Shop(cluster, partition="{tenant}"), cluster.admin
    assert admin.pause("sync", partition="a")
    assert not admin.pause("sync", partition="a")
    cluster.advance("3s")
    (paused,), (other,) = shop.enqueue("a"), shop.enqueue("b")
    cluster.advance("3s")
    assert (paused.status(), other.status()) == ("pending", "succeeded")
    (run,) = admin.queue(job="sync").items
    assert (run.partition, run.reason) == (
        "a",
        f"its partition was paused by {admin.changes()[0].by}",
    )
    assert list(admin.job("sync").paused_partitions) == ["a"]
    assert [(each.job, each.ready) for each in admin.queues()] == [("sync", 1)]
    assert admin.resume("sync", partition="a")
    cluster.advance("3s")
    assert paused.status() == "succeeded"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"partition_concurrency": 1}, "its partition is at its concurrency limit of 1"),
        ({"partition_rate": "1/10s"}, "its partition has used its rate of 1/10s until"),
        ({"ordered": True}, "its partition goes in order, and waits for run {first}"),
    ],
)
def test_an_operator_sees_why_a_run_waits(memory_cluster, options, reason):
    shop = Shop(memory_cluster, partition="{tenant}", **options)
    first, second = shop.enqueue("a", 2, takes=5)
    memory_cluster.advance("1s")
    assert shop.reason(second).startswith(reason.format(first=first.id))


@pytest.mark.parametrize(
    ("text", "stored"),
    [("5/s", "5/s"), (" 60 / min ", "60/m"), ("3/10s", "3/10s"), ("1/1.5h", "1/1h30m")],
)
def test_a_rate_is_read_as_people_write_it(memory_cluster, text, stored):
    Shop(memory_cluster, nodes=1, rate=text)
    assert memory_cluster.admin.job("sync").limits == {"rate": stored}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"rate": each}, "is not a rate") for each in (5, "5", "5/", "/s", "1.5/s", "-1/s")),
        *(({"rate": each}, "period cannot be read") for each in ("5/x", "5/10", "5/0s", "5/M")),
        ({"partition_rate": "0/s"}, "partition_rate='0/s' is not allowed"),
        ({"partition_concurrency": 0}, "partition_concurrency=0 is not allowed"),
        ({"partition": "tenant"}, "put a parameter's name in braces"),
        ({"partition": "{tenant"}, "is not a template"),
        ({"partition": "{tenant!z}"}, "is not a template"),
        ({"partition": "{customer}"}, "the function's parameters are tenant"),
        ({"ordered": True, "partition_concurrency": 2}, "has no effect with ordered=True"),
        ({"ordered": 1}, "use True or False"),
        ({"expires": 0}, "expires=0 is too short"),
    ],
)
def test_a_bad_option_is_refused_when_it_is_declared(options, message):
    with pytest.raises(ConfigError, match=message):
        Scheduler("memory://").task(name="sync", **options)(lambda tenant: None)


def test_what_cannot_have_a_limit_or_a_partition_is_refused(memory_cluster):
    app, admin = memory_cluster.app(), memory_cluster.admin
    app.every("1h", name="report", overlap="allow")(lambda: None)
    app.every("1h", name="close", overlap="queue", concurrency=1)(lambda: None)
    post = app.task(name="post", partition="{account}", ordered=True)(lambda account: None)
    memory_cluster.start(app)
    refusals = {
        "only a task takes rate=": lambda: admin.override("report", rate="1/s"),
        "deploy it with concurrency= first": lambda: admin.override("report", concurrency=2),
        "one run goes at a time": lambda: admin.override("close", concurrency=2),
        "is ordered": lambda: admin.override("post", partition_concurrency=2),
        "has no partitions": lambda: admin.pause("report", partition="a"),
        "belongs to one task": lambda: admin.pause(everything=True, partition="a"),
        "give the partition": lambda: admin.enqueue("post", '["a"]'),
        "use 128 or fewer": lambda: post.enqueue("a" * 129),
        "does not print": lambda: post.enqueue("a\x1eb"),
        "hold='job' is not allowed": lambda: RetryLater(1, hold="job"),
        "there is no option 'rate'": lambda: app.every("1h", rate="1/s"),
    }
    for message, call in refusals.items():
        with pytest.raises(ConfigError, match=message):
            call()
