"""When a node surveys all the queues, and when it only asks some, under a fake clock."""

from collections import Counter
from datetime import timedelta

import pytest

from onbeat import current_run
from onbeat._core.operations import InsertParams, When
from onbeat._core.records import Run
from onbeat._policy.queues import task_queue
from onbeat.tasks.enqueueing import _SOON
from tests.support.cluster import START


def record_claims(node):
    """From now on, list each claim's queues, and whether it is a survey."""
    claims = []
    node.link.intercept(
        "claim",
        pytest.fail,
        when=lambda _, requests, survey: claims.append(([each.queue for each in requests], survey)),
    )
    return claims


def test_an_enqueue_is_claimed_with_one_call_and_no_survey(memory_cluster):
    cluster, app = memory_cluster, memory_cluster.app()
    tasks = [app.task(name=f"task {number}")(cluster.handler()) for number in range(50)]
    app.enqueue_many(task.using(delay="1d").prepare() for task in tasks)
    node = cluster.start(app)
    cluster.advance("100ms")
    claims = record_claims(node)
    tasks[7].enqueue()
    tasks[8].using(delay="50ms").enqueue()
    cluster.advance("50ms")
    assert claims == [(["task/0/0/light/=task 7"], False), (["task/0/0/light/=task 8"], False)]
    assert [(start.job, start.at - start.due) for start in cluster.ledger] == [
        ("task 7", timedelta()),
        ("task 8", timedelta()),
    ]


@pytest.mark.parametrize("workers", [2, 16])
def test_a_backlog_of_many_tasks_drains_in_large_claims(cluster, workers):
    app = cluster.app(workers=workers)
    tasks = [app.task(name=str(number))(cluster.handler()) for number in range(40)]
    app.enqueue_many(task.prepare() for task in tasks for _ in range(15))
    node = cluster.start(app)
    assert Counter(start.job for start in cluster.ledger) == {str(n): 15 for n in range(40)}
    # Without prefetching, it would take 600 / workers claims.
    assert node.link.calls.count("claim") < 600 / workers / 2


def test_a_run_that_is_put_before_the_known_head_is_found_in_time(cluster):
    app = cluster.app(workers=1)
    work = app.task(name="work", failover=False)(cluster.handler("300ms"))
    app.enqueue_many(work.prepare() for _ in range(20))
    cluster.start(app)
    cluster.advance("10ms")
    overdue = START - timedelta(hours=1)
    work.using(at=overdue).enqueue()
    cluster.advance("300ms")
    assert [start.due for start in cluster.ledger] == [START, overdue]


def test_a_poll_finds_an_earlier_run_whose_wake_up_was_lost(memory_cluster):
    cluster, app = memory_cluster, memory_cluster.app(workers=1)
    work = app.task(name="work", failover=False)(cluster.handler("300ms"))
    app.enqueue_many(work.prepare() for _ in range(20))
    node = cluster.start(app)
    node.engine.dispatcher.on_arrival = lambda arrival: None
    overdue = START - timedelta(hours=1)
    work.using(at=overdue).enqueue()
    cluster.advance("1300ms")
    assert [start.due for start in cluster.ledger] == [START] * 4 + [overdue]


def test_a_steady_stream_stays_with_the_preferred_node(memory_cluster):
    cluster = memory_cluster
    for name, labels in (("near", {"zone": "a"}), ("far", {})):
        app = cluster.app(node_name=name, labels=labels)
        work = app.task(name="work", prefer={"zone": "a"})(cluster.handler())
        cluster.start(app)
    cluster.advance("5s")
    for _ in range(80):
        work.enqueue()
        cluster.advance("100ms")
    assert Counter(start.node for start in cluster.ledger) == {"near": 80}


def test_prefetching_keeps_its_limit_while_tasks_take_turns(memory_cluster):
    cluster, app = memory_cluster, memory_cluster.app(workers=2)
    tasks = [app.task(name=str(number))(cluster.handler("1ms")) for number in range(100)]
    app.enqueue_many(task.prepare() for task in tasks for _ in range(4))
    node, held = cluster.start(app), []
    while len(cluster.ledger) < 400:
        cluster.advance("1ms")
        held.append(len(cluster.store.running([node.id])))
    # Thirty milliseconds of work for two workers, and what a turn of 32 queues rounds up to.
    assert 32 <= max(held) <= 60 + 32


def test_a_task_that_is_not_prefetched_gets_its_share_among_many(memory_cluster):
    cluster, app = memory_cluster, memory_cluster.app(workers=8)
    tasks = [
        app.task(name=str(number), failover=number > 0)(cluster.handler("1ms"))
        for number in range(70)
    ]
    app.enqueue_many(task.prepare() for task in tasks for _ in range(10))
    cluster.start(app)
    cluster.advance("50ms")
    counts = Counter(start.job for start in cluster.ledger)
    assert (len(counts), set(counts.values())) == (70, {5, 6})


def test_an_arrival_does_not_pass_an_urgent_run_that_waited_for_the_limit(memory_cluster):
    cluster = memory_cluster
    idle, busy = cluster.app(workers=1), cluster.app(workers=1)
    for app in (idle, busy):
        pay = app.task(name="pay", concurrency=1)(cluster.handler("300ms"))
    other = busy.task(name="other", priority=9)(cluster.handler("5s"))
    pay.enqueue()
    cluster.start(busy)
    cluster.start(idle)
    urgent = pay.using(priority=5).enqueue()
    other.enqueue()
    cluster.advance("400ms")
    routine = pay.enqueue()
    cluster.advance("1ms")
    assert (urgent.status(), routine.status()) == ("running", "pending")


def test_one_survey_finds_all_the_queues_that_have_run_empty(memory_cluster):
    cluster, app = memory_cluster, memory_cluster.app(workers=1)
    tasks = [app.task(name=str(number))(cluster.handler("1ms")) for number in range(100)]
    app.enqueue_many(task.prepare() for task in tasks)
    node = cluster.start(app)
    cluster.advance("200ms")
    assert len(cluster.ledger) == 100
    assert node.link.calls.count("claim") <= 105


def test_a_task_that_enqueues_itself_does_not_starve_one_with_a_backlog(memory_cluster):
    cluster, app = memory_cluster, memory_cluster.app(workers=1)
    backlog = app.task(name="backlog")(cluster.handler("100ms"))

    @app.task(name="chain")
    def chain():
        chain.enqueue()
        cluster.handler("100ms")()

    app.enqueue_many([chain.prepare(), *(backlog.prepare() for _ in range(20))])
    cluster.start(app)
    cluster.advance("1950ms")
    assert Counter(start.job for start in cluster.ledger) == {"chain": 10, "backlog": 10}


def test_a_paused_task_does_not_stop_prefetching_among_many(memory_cluster):
    cluster, app = memory_cluster, memory_cluster.app(workers=2)
    tasks = [app.task(name=str(number))(cluster.handler()) for number in range(41)]
    node = cluster.start(app)
    cluster.admin.pause("40")
    cluster.advance(0)
    app.enqueue_many(task.prepare() for task in tasks for _ in range(15))
    cluster.advance(0)
    assert len(cluster.ledger) == 600
    assert node.link.calls.count("claim") < 600 / 2 / 2


def start_among_waiting_queues(cluster, app, count):
    runs = (Run(str(n), str(n), 0, task_queue(str(n), 0, ""), 0) for n in range(count))
    cluster.store.enqueue([InsertParams(run, When(3_600_000)) for run in runs], False)
    return cluster.start(app)


@pytest.mark.parametrize(("queues", "polls"), [(250, 8), (500, 4), (3000, 2)])
def test_polls_come_less_often_among_many_queues(memory_cluster, queues, polls):
    node = start_among_waiting_queues(memory_cluster, memory_cluster.app(), queues)
    claims = record_claims(node)
    memory_cluster.advance("8s")
    assert claims == [([], True)] * polls


def test_the_longest_poll_finds_a_task_that_sent_no_wake_up_before_it_is_due(memory_cluster):
    cluster, app = memory_cluster, memory_cluster.app()
    task = app.task(name="task")(cluster.handler())
    node = start_among_waiting_queues(cluster, app, 3000)
    node.engine.dispatcher.on_arrival = lambda arrival: None
    task.using(delay=timedelta(milliseconds=_SOON)).enqueue()
    cluster.advance("5s")
    assert [start.at - start.due for start in cluster.ledger] == [timedelta()]


def test_progress_is_written_each_second_between_polls(memory_cluster):
    cluster, app = memory_cluster, memory_cluster.app()

    @app.task(name="long")
    def long():
        for step in range(1, 9):
            current_run().progress(step, 8)
            current_run().sleep("1s")

    long.enqueue()
    node = start_among_waiting_queues(cluster, app, 1000)
    node.link.calls.clear()
    cluster.advance("3500ms")
    assert (node.link.calls.count("set_progress"), node.link.calls.count("claim")) == (3, 0)
