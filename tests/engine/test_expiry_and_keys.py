"""Runs that expire, and calls that are debounced or dropped as repeats."""

from collections import Counter

import pytest

from onbeat import ConfigError, RunFailed, current_run, events
from onbeat._policy.transitions import EXPIRED
from onbeat.triggers import Every


def declare(cluster, app=None, **options):
    app = app or cluster.app(workers=1)

    @app.task(name="push", **options)
    def push(text: str = "", takes: float = 0, fails: int = 0):
        cluster.labels.append((cluster.elapsed / 1000, text))
        current_run().sleep(takes)
        if current_run().attempt <= fails:
            raise OSError("the line is down")
        return text

    return app, push


def serve(cluster, **options):
    app, push = declare(cluster, **options)
    cluster.start(app)
    return push


def fate(cluster, handle):
    run = cluster.admin.run(handle.id)
    return run.state, run.reason, run.attempt


@pytest.mark.parametrize("partition", [None, "{text}"])
@pytest.mark.parametrize("is_declared", [True, False])
def test_a_run_expires_on_time_although_no_slot_is_free(cluster, partition, is_declared):
    app, push = declare(cluster, partition=partition, expires="20s" if is_declared else None)
    heard = []
    app.on(events.RunFinished)(heard.append)
    cluster.start(app)
    push.enqueue("long", 60)
    cluster.advance("1s")
    late = push.using(delay="1s", expires=None if is_declared else "20s").enqueue("late")
    cluster.advance("21s")
    run = cluster.admin.run(late.id)
    assert (cluster.seconds(run.expires), run.finished) == (22, None)
    cluster.advance("300ms")
    assert fate(cluster, late) == ("skipped", EXPIRED, 0)
    assert [(event.state, event.duration.total_seconds()) for event in heard] == [("skipped", 0)]
    with pytest.raises(RunFailed, match="expired"):
        late.result()


def test_a_backlog_that_expired_while_no_node_ran_does_not_start(cluster):
    app, push = declare(cluster, expires="5s", rate="1/m")
    app.enqueue_many(push.prepare("late") for _ in range(250))
    cluster.advance("6s")
    push.enqueue("in time")
    cluster.start(app)
    cluster.advance("1s")
    assert [text for _, text in cluster.labels] == ["in time"]
    assert len(cluster.admin.runs(state="skipped", limit=999)) == 250


def test_each_retry_has_its_own_time_to_start(cluster):
    push = serve(cluster, expires="2s", retries=2, backoff="10s")
    handle = push.enqueue("retried", fails=9)
    cluster.advance("15s")
    push.enqueue("in the way", 30)
    cluster.advance("10s")
    assert fate(cluster, handle) == ("skipped", EXPIRED, 2)
    assert "the line is down" in cluster.admin.run(handle.id).error


def test_the_workers_declaration_holds_for_a_producer_without_it(memory_cluster):
    serve(memory_cluster, expires="2s")
    _, stub = declare(memory_cluster)
    stub.enqueue("long", 5)
    memory_cluster.advance(0)
    late, patient = stub.enqueue("late"), stub.using(expires="1m").enqueue("patient")
    memory_cluster.advance("6s")
    assert (fate(memory_cluster, late), patient.status()) == (("skipped", EXPIRED, 0), "succeeded")


def test_waiting_for_a_lock_does_not_put_off_the_expiry(memory_cluster, namespace):
    app = memory_cluster.app(namespace=namespace)
    _, push = declare(memory_cluster, app, expires="5s", lock=app.lock("line"))
    memory_cluster.start(app)
    with app.lock("line"):
        handle = push.enqueue()
        memory_cluster.advance("6s")
    assert fate(memory_cluster, handle) == ("skipped", EXPIRED, 0)


def test_an_operators_retry_does_not_expire_and_may_be_of_an_expired_run(memory_cluster):
    push = serve(memory_cluster, expires="2s")
    failed, _, late = push.enqueue(fails=1), push.enqueue("long", 10), push.enqueue()
    memory_cluster.advance("3s")
    assert memory_cluster.admin.retry_many([failed.id, late.id]) == 2
    memory_cluster.advance("9s")
    assert failed.status() == late.status() == "succeeded"


def test_a_schedules_windows_expire_too(cluster):
    push = serve(cluster, expires="2s", rate="1/m")
    for key in range(3):
        push.schedule(Every("5s", times=1), key=key)
    cluster.advance("9s")
    assert Counter(run.state for run in cluster.admin.runs()) == {"succeeded": 1, "skipped": 2}


def test_nothing_expires_by_default(memory_cluster):
    app, push = declare(memory_cluster)
    handle = push.enqueue()
    memory_cluster.advance("400d")
    memory_cluster.start(app)
    assert handle.status() == "succeeded"


def test_a_steady_stream_runs_at_its_longest_wait_with_the_last_arguments(cluster):
    push, ids = serve(cluster), set()
    for second in range(0, 24, 2):
        ids.add(push.using(key="doc", delay="3s", max_delay="9s").enqueue(str(second)).id)
        cluster.advance("2s")
    cluster.advance("2s")
    assert cluster.labels == [(9, "8"), (19, "18"), (25, "22")]
    assert {(run.id, run.state) for run in cluster.admin.runs()} == {(e, "succeeded") for e in ids}


def test_a_unique_key_outlasts_the_history_but_not_a_failure(cluster):
    app, push = declare(cluster, cluster.app(history="1s"))
    cluster.start(app)
    once = push.using(key=7, unique_for="1m")
    failed = once.enqueue("failed", fails=1)
    cluster.advance("1s")
    first = once.enqueue("first", 2)
    for _ in range(5):
        assert once.enqueue("repeat").id == first.id != failed.id
        cluster.advance("11s")
    assert first.status() is None
    cluster.advance("5s")
    once.enqueue("later")
    cluster.advance("1s")
    assert [text for _, text in cluster.labels] == ["failed", "first", "later"]


def test_an_operators_retry_takes_a_unique_key_back_unless_another_run_has_it(cluster):
    push = serve(cluster)
    once, twice = (push.using(key=key, unique_for="1h") for key in "ab")
    retried, overtaken = once.enqueue(fails=1), twice.enqueue(fails=1)
    cluster.advance("1s")
    twice.enqueue()
    cluster.advance("1s")
    assert [cluster.admin.retry(each.id) for each in (retried, overtaken)] == [True, False]
    cluster.advance("1s")
    assert (retried.status(), once.enqueue().id) == ("succeeded", retried.id)


def test_a_unique_key_holds_across_a_rename(memory_cluster):
    _, old = declare(memory_cluster)
    new = memory_cluster.app().task(name="push 2", aliases=["push"])(lambda: None)
    first = old.using(key=7, unique_for="1m").enqueue()
    assert new.using(key=7, unique_for="1m").enqueue().id == first.id
    assert first.status() == "pending"


def test_lapsed_keys_are_deleted(memory_cluster):
    serve(memory_cluster).using(key=7, unique_for="5s").enqueue()
    assert len(memory_cluster.store.kv_entries("limits", "", 9)) == 1
    memory_cluster.advance("50s")
    assert memory_cluster.store.kv_entries("limits", "", 9) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_delay": "1m"}, "max_delay='1m' has no effect without a key"),
        ({"unique_for": "1m"}, "unique_for='1m' has no effect without a key"),
        ({"key": 1, "max_delay": 9, "unique_for": 9}, "use one of them"),
        ({"key": 1, "max_delay": 9, "on_conflict": "keep"}, "use one of them"),
        ({"key": 1, "max_delay": 9, "delay": 10}, "max_delay=9s is shorter than delay=10s"),
        ({"key": 1, "unique_for": 0}, "too short"),
        ({"expires": "soon"}, "is not a duration"),
        ({"partition": 1.5}, "partition=1.5 is not a name"),
    ],
)
def test_options_that_cannot_work_are_refused(memory_cluster, options, message):
    with pytest.raises(ConfigError, match=message):
        declare(memory_cluster)[1].using(**options)
