"""Which failures are retried, after how long, and what follows the last one."""

from datetime import timedelta
from email.utils import format_datetime

import pytest

from onbeat import ConfigError, FailForGood, RetryLater, current_run
from onbeat.triggers import Cron


def raising(cluster, *errors, delay=0, **options):
    """Enqueues a task that raises each of the errors in turn, and then succeeds."""
    app, record = cluster.app(), cluster.handler()

    @app.task(**options)
    def work():
        record()
        cluster.labels.append(current_run().last_attempt)
        if len(cluster.ledger) <= len(errors):
            raise errors[len(cluster.ledger) - 1]

    cluster.start(app)
    return work.using(delay=delay).enqueue()


def starts(cluster):
    return [cluster.seconds(start.at) for start in cluster.ledger]


def group(*types):
    return ExceptionGroup("several", [each() for each in types])


@pytest.mark.parametrize(
    ("options", "error", "is_retried"),
    [
        ({"retry_on": OSError}, ConnectionError(), True),
        ({"retry_on": OSError}, ValueError(), False),
        ({"retry_on": (KeyError, OSError)}, KeyError(), True),
        ({"retry_on": Exception}, FailForGood(), False),
        ({"retry_on": OSError}, RetryLater(0), True),
        ({"fail_on": LookupError}, KeyError(), False),
        ({"fail_on": LookupError}, OSError(), True),
        ({"fail_on": Exception}, RetryLater(0), True),
        ({"retry_on": OSError, "fail_on": PermissionError}, PermissionError(), False),
        ({"retry_on": OSError}, group(OSError, TimeoutError), True),
        ({"retry_on": OSError}, group(OSError, ValueError), False),
        ({"retry_on": ExceptionGroup}, group(OSError, ValueError), True),
        ({"fail_on": ValueError}, group(OSError, ValueError), False),
        ({}, group(OSError, FailForGood), False),
        ({"retry_on": OSError}, ExceptionGroup("busy", [RetryLater(1), RetryLater(2)]), True),
    ],
)
def test_the_exception_decides_whether_a_retry_is_used(memory_cluster, options, error, is_retried):
    handle = raising(memory_cluster, error, retries=3, **options)
    memory_cluster.advance("10s")
    expected = ("succeeded", 2) if is_retried else ("failed", 1)
    assert (handle.status(), len(memory_cluster.ledger)) == expected


@pytest.mark.parametrize(
    ("options", "attempts"),
    [({"retry_on": KeyError}, 1), ({"retry_on": TimeoutError}, 2), ({"fail_on": TimeoutError}, 1)],
)
def test_a_timeout_counts_as_a_timeout_error(memory_cluster, options, attempts):
    app = memory_cluster.app()
    handler = memory_cluster.handler("1m")
    task = app.task(handler, name="slow", timeout="1s", retries=1, **options)
    memory_cluster.start(app)
    handle = task.enqueue()
    memory_cluster.advance("10s")
    assert (handle.status(), len(memory_cluster.ledger)) == ("failed", attempts)


@pytest.mark.parametrize("stop", ["timeout", "shutdown"])
def test_fail_on_holds_for_a_handler_that_has_not_seen_a_request_to_stop(memory_cluster, stop):
    app = memory_cluster.app(shutdown_grace="1s")
    slow = memory_cluster.handler("1500ms", stubborn=True)

    @app.task(retries=3, fail_on=PermissionError, timeout="1s" if stop == "timeout" else None)
    def charge():
        slow()
        raise PermissionError("declined")

    node, handle = memory_cluster.start(app), charge.enqueue()
    memory_cluster.advance(0)
    if stop == "shutdown":
        node.begin_stop()
    memory_cluster.advance("10s")
    run = memory_cluster.admin.run(handle.id)
    assert (run.state, run.attempt, run.reason) == ("failed", 1, "PermissionError: declined")


@pytest.mark.parametrize("end", ["kill", "begin_stop"])
def test_with_retry_on_an_interruption_is_not_retried(memory_cluster, end):
    cluster, nodes = memory_cluster, {}
    for name in "AB":
        app = cluster.app(node_name=name, shutdown_grace="1s")
        options = {"failover": False, "retries": 3, "retry_on": ConnectionError}
        task = app.task(cluster.handler("1m"), name="charge", **options)
        nodes[name] = cluster.start(app)
    handle = task.enqueue()
    cluster.advance("1s")
    getattr(nodes[cluster.ledger[0].node], end)()
    cluster.advance("30s")
    assert (handle.status(), len(cluster.ledger)) == ("lost", 1)


@pytest.mark.parametrize(("error", "fetches"), [(ConnectionError, 2), (ValueError, 1)])
def test_a_dataflow_run_is_judged_by_its_functions_exception(memory_cluster, error, fetches):
    app, attempts = memory_cluster.app(), set()

    @app.dataflow(fetch=lambda: [1], mode="once", retries=1, retry_on=ConnectionError)
    def send(items):
        attempts.add(current_run().attempt)
        raise error

    memory_cluster.start(app)
    memory_cluster.admin.run_now("send")
    memory_cluster.advance("10s")
    assert len(attempts) == fetches


def test_a_lists_last_wait_repeats_and_only_failures_move_along_it(cluster):
    errors = OSError(), RetryLater("1s"), OSError(), OSError(), OSError()
    handle = raising(cluster, *errors, delay="1s", retries=3, backoff=["2s", 5])
    cluster.advance("20s")
    assert starts(cluster) == [1, 3, 4, 9, 14]
    assert cluster.labels == [False, False, False, False, True]
    assert handle.status() == "failed"


def test_a_function_gets_the_attempt_and_the_exception(memory_cluster):
    asked = []

    def backoff(attempt, error):
        asked.append(attempt)
        return timedelta(seconds=error.args[0])

    raising(memory_cluster, OSError(7), OSError(20), OSError(1), retries=2, backoff=backoff)
    memory_cluster.advance("1m")
    assert (starts(memory_cluster), asked) == ([0, 7, 27], [1, 2])


@pytest.mark.parametrize("backoff", [lambda *_: 1 / 0, lambda *_: None, lambda *_: -1])
def test_a_function_that_fails_costs_no_retry(memory_cluster, caplog, backoff):
    handle = raising(memory_cluster, OSError(), retries=1, backoff=backoff)
    memory_cluster.advance("1s")
    assert handle.status() == "succeeded"
    assert "job 'work' has the default backoff, as its own failed" in caplog.text


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("120", 120), (" 1.5 ", 2), (timedelta(seconds=90), 90), (timedelta(days=-1), 0)],
)
def test_retry_later_takes_a_retry_after_header(memory_cluster, header, seconds):
    if isinstance(header, timedelta):
        header = format_datetime(memory_cluster.now + header, usegmt=True)
    raising(memory_cluster, RetryLater(header))
    memory_cluster.advance("3m")
    assert starts(memory_cluster) == [0, seconds]


def test_a_header_postpones_by_a_day_at_most_and_a_duration_by_any_time(memory_cluster):
    handle = raising(memory_cluster, RetryLater("9" * 400))
    memory_cluster.advance(0)
    assert memory_cluster.admin.run(handle.id).ready == memory_cluster.now + timedelta(days=1)
    assert RetryLater("30d")._millis_from(0) == 30 * 86_400_000
    for wrong in (None, "soon", "", "-5"):
        with pytest.raises(ConfigError, match="is not a duration"):
            RetryLater(wrong)


def with_on_failure(cluster, handler, node_name="A", **options):
    """A node whose task `work` reports to a task that notes the run's id and state."""
    app = cluster.app(node_name=node_name, shutdown_grace="1s")

    @app.task(priority=5)
    def tell_support(run_id: str):
        cluster.labels.append((run_id, cluster.admin.run(run_id).state))

    work = app.task(handler, name="work", on_failure=tell_support, **options)
    return work, cluster.start(app)


def fail():
    raise OSError("down")


def test_on_failure_follows_only_the_last_failure_and_each_replay(cluster):
    work, _ = with_on_failure(cluster, fail, retries=2, backoff="1s")
    handle = work.using(delay="1s").enqueue()
    cluster.advance("2999ms")
    assert cluster.labels == []
    cluster.advance("1ms")
    assert cluster.labels == [(handle.id, "failed")]
    cluster.admin.retry(handle.id)
    cluster.advance("10s")
    assert cluster.labels == [(handle.id, "failed")] * 2
    (run, _) = cluster.store.runs("tell_support", None, None, 9)
    assert run.queue == "task/5/0/light/=tell_support"


def test_on_failure_does_not_follow_a_success_or_a_cancel(memory_cluster):
    work, _ = with_on_failure(memory_cluster, memory_cluster.handler("2s"))
    handles = work.enqueue(), work.enqueue()
    memory_cluster.advance("1s")
    memory_cluster.admin.cancel(handles[1].id)
    memory_cluster.advance("10s")
    assert [each.status() for each in handles] == ["succeeded", "cancelled"]
    assert memory_cluster.admin.runs(job="tell_support") == []


def test_a_reaper_without_the_code_enqueues_on_failure_for_a_lost_run(cluster):
    work, node = with_on_failure(cluster, cluster.handler("1m"), failover=False)
    cluster.start(cluster.app(node_name="reaper"))
    handle = work.enqueue()
    cluster.advance("1s")
    node.kill()
    cluster.advance("15s")
    (waiting,) = cluster.admin.runs(job="tell_support")
    assert (handle.status(), waiting.state) == ("lost", "pending")
    with_on_failure(cluster, fail, "B")
    assert cluster.labels == [(handle.id, "lost")]


@pytest.mark.parametrize("fault", ["request", "reply", "death"])
def test_on_failure_runs_once_whatever_befalls_the_write(cluster, fault):
    work, node = with_on_failure(cluster, fail)
    if fault == "death":
        node.link.intercept("complete", lambda complete: (node.kill(), complete())[1])
    else:
        node.link.lose(fault, "complete")
    handle = work.enqueue()
    cluster.advance("500ms")
    assert "complete" in node.link.calls
    with_on_failure(cluster, fail, "B")
    cluster.advance("30s")
    assert cluster.labels == [(handle.id, "failed")]


def test_the_node_that_runs_the_last_attempt_decides_on_failure(memory_cluster):
    cluster = memory_cluster
    work, node = with_on_failure(cluster, fail, retries=1, backoff="10s")
    handle = work.enqueue()
    cluster.advance("1s")
    node.begin_stop()
    app = cluster.app(node_name="B")
    app.task(fail, name="work", retries=1)
    cluster.start(app)
    cluster.advance("15s")
    assert (handle.status(), cluster.admin.runs(job="tell_support")) == ("failed", [])


def test_a_cycle_across_two_applications_comes_to_an_end(memory_cluster):
    for name, other in ("ab", "ba"):
        app = memory_cluster.app()
        task = app.task(fail, name=name, on_failure=other)
        memory_cluster.start(app)
    task.enqueue()
    memory_cluster.advance("10s")
    assert [state for _, state in memory_cluster.history()] == ["failed"] * 11


def test_each_failed_shard_of_a_job_is_reported_by_the_tasks_name(memory_cluster):
    app, reported = memory_cluster.app(), []

    @app.job(Cron("1 * * * *"), shards=3, on_failure="report")
    def sync():
        if current_run().shard:
            raise OSError

    @app.task
    def report(run_id: str):
        reported.append(memory_cluster.admin.run(run_id).shard)

    memory_cluster.start(app)
    memory_cluster.advance("61s")
    assert sorted(reported) == [1, 2]
