"""What the manual says of changes to a running cluster, by a deploy or by an operator."""

from datetime import timedelta

from onbeat.triggers import Every
from tests.support.cluster import START


def release(cluster, trigger, takes=0, **options):
    app = cluster.app(node_name="worker", retire_after="2s", node_timeout="2s")
    app.job(trigger, name="job", group="reports", **options)(cluster.handler(takes))
    return cluster.start(app)


def test_each_change_records_who_and_when(cluster):
    node = release(cluster, Every("1h"), takes="1h")
    admin = cluster.admin.acting_as("on call")
    cluster.advance("1s")
    admin.pause(group="reports")
    admin.resume(group="reports")
    admin.pause(everything=True)
    admin.resume(everything=True)
    admin.drain("worker")
    run_id = admin.run_now("job")
    admin.cancel(run_id)
    admin.retry(run_id)
    admin.backfill("job", START - timedelta(hours=2))
    admin.clear_requests("job")
    admin.undrain("worker")
    node.begin_stop()
    cluster.start(cluster.app(retire_after="2s", node_timeout="2s"))
    cluster.advance("10s")
    admin.delete("job", force=True)
    deletion, *earlier = admin.changes()
    assert (deletion.action, deletion.by, deletion.at) == ("delete", "on call", cluster.now)
    assert {(each.by, cluster.seconds(each.at)) for each in earlier} == {("on call", 1)}
    assert [each.action for each in reversed(earlier)] == [
        "pause group",
        "resume group",
        "pause everything",
        "resume everything",
        "drain",
        "run now",
        "cancel",
        "retry",
        "backfill",
        "clear requests",
        "undrain",
    ]


def test_a_switch_to_a_time_that_has_passed_runs_at_neither(cluster):
    old = release(cluster, Every("10s", start=START + timedelta(seconds=6)))
    cluster.advance("4s")
    old.begin_stop()
    release(cluster, Every("10s", start=START + timedelta(seconds=2)))
    cluster.advance("9s")
    assert cluster.history() == [(12, "succeeded")]


def test_timeout_and_retries_follow_the_node_that_takes_the_run(cluster):
    release(cluster, Every("5s"), takes="1h", timeout="1s", retries=1, backoff="1s")
    newer = cluster.app(node_name="newer")
    newer.every("5s", name="job", timeout="1h")(cluster.handler())
    cluster.start(newer)
    cluster.admin.drain("newer")
    cluster.advance("9s")
    (run,) = cluster.admin.runs()
    assert (run.state, run.attempt, run.reason) == ("failed", 2, "timed out after 1s")
