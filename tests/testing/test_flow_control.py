"""The harness jumps over idle time, but not over a rate, a hold or an expiry."""

import pytest

from onbeat import RetryLater, Scheduler, current_run
from onbeat.testing import Harness, fake_run


def minutes(cluster, began):
    return [round((run.finished - began).total_seconds() / 60) for run in cluster.admin.runs()][
        ::-1
    ]


@pytest.mark.parametrize("limit", ["rate", "partition_rate"])
def test_runs_start_as_a_rate_allows_and_expire_on_time(limit):
    app = Scheduler("memory://")
    push = app.task(name="push", expires="25m", **{limit: "1/10m"})(lambda: None)
    with Harness(app) as cluster:
        began, handles = cluster.now, [push.enqueue() for _ in range(4)]
        handles[1].result()
        assert (cluster.now - began).total_seconds() < 602
        cluster.advance("2h")
        assert minutes(cluster, began) == [0, 10, 20, 25]
        assert handles[3].status() == "skipped"


def test_a_hold_ends_on_time_even_if_its_run_is_cancelled():
    app = Scheduler("memory://")

    @app.task
    def call(is_refused: bool):
        if is_refused:
            raise RetryLater("10m", hold="task")

    with Harness(app) as cluster:
        began, refused = cluster.now, call.enqueue(True)
        cluster.advance("1s")
        cluster.admin.cancel(refused.id)
        call.enqueue(False)
        cluster.advance("1h")
        assert minutes(cluster, began) == [0, 10]


def test_a_fake_run_has_a_partition():
    with fake_run(partition=42):
        assert current_run().partition == "42"
    with fake_run():
        assert current_run().partition is None
