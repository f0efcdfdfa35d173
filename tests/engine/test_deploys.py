"""One definition is in force at a time."""

import pytest


def version(cluster, jobs, name=None):
    app = cluster.app(retire_after="20s", node_name=name)
    for job, expression in jobs.items():
        app.cron(expression, name=job)(cluster.handler())
    return app


EVEN, ODD = {"job": "0/10 * * * * *"}, {"job": "5/10 * * * * *"}


def test_the_newest_definition_wins_and_a_restart_flips_nothing_back(cluster, caplog):
    old = cluster.start(version(cluster, EVEN))
    cluster.advance("12s")
    cluster.start(version(cluster, ODD))
    cluster.advance("10s")
    old.begin_stop()
    cluster.start(version(cluster, EVEN))
    cluster.advance("25s")
    assert cluster.started() == [10, 15, 25, 35, 45]
    (job,) = cluster.admin.jobs()
    assert (job.schedule, job.problems) == (
        "5/10 * * * * *",
        ["1 of its 2 nodes declare an older definition"],
    )
    assert "follows a newer definition" in caplog.text


def test_a_changed_schedule_starts_after_the_present(cluster):
    cluster.start(version(cluster, EVEN)).begin_stop()
    cluster.advance("27s")
    cluster.start(version(cluster, ODD))
    cluster.advance("10s")
    assert cluster.started() == [35]
    (skipped,) = cluster.admin.runs(state="skipped")
    assert (cluster.seconds(skipped.due), skipped.windows) == (10, 2)
    assert skipped.reason.startswith("the schedule changed")


def test_a_changed_option_costs_no_window(cluster):
    cluster.start(version(cluster, EVEN)).begin_stop()
    cluster.advance("12s")
    app = cluster.app()
    app.cron(EVEN["job"], name="job", failover=True)(cluster.handler())
    cluster.start(app)
    assert cluster.started() == [10]
    assert cluster.admin.jobs()[0].failover


def test_a_rollback_takes_over_when_the_newer_definition_lapses(cluster):
    cluster.start(version(cluster, EVEN))
    newer = cluster.start(version(cluster, ODD))
    cluster.advance("6s")
    newer.begin_stop()
    cluster.advance("45s")
    assert cluster.started() == [5, 15, 25, 40, 50]


def test_a_removed_job_retires_and_comes_back_without_a_burst(cluster):
    first = cluster.start(version(cluster, EVEN))
    cluster.advance("11s")
    cluster.start(version(cluster, {}))
    first.begin_stop()
    cluster.advance("15s")
    assert [(job.state, job.problems) for job in cluster.admin.jobs()] == [
        ("active", ["no live node declares it"])
    ]
    cluster.advance("15s")
    assert [(job.state, job.next) for job in cluster.admin.jobs()] == [("retired", None)]
    cluster.start(version(cluster, EVEN))
    cluster.advance("10s")
    assert cluster.history() == [(10, "succeeded"), (20, "skipped"), (50, "succeeded")]
    assert cluster.admin.runs(state="skipped")[0].reason.startswith(
        "the job was retired (3 windows"
    )


def test_a_node_leaves_the_runs_of_other_jobs_alone(cluster):
    owner = cluster.start(version(cluster, EVEN))
    cluster.start(version(cluster, {"other": "@daily"}))
    owner.link.intercept("fire", lambda fire: (owner.kill(), fire())[1])
    cluster.advance("50s")
    assert cluster.history() == [(10, "pending")]
    cluster.start(version(cluster, EVEN))
    assert cluster.started() == [10]


def test_a_handler_that_became_a_coroutine_still_gets_its_pending_run(cluster):
    owner = cluster.start(version(cluster, EVEN))
    owner.link.intercept("fire", lambda fire: (owner.kill(), fire())[1])
    cluster.advance("11s")
    app = cluster.app()

    @app.cron(EVEN["job"])
    async def job():
        cluster.handler()()

    cluster.start(app)
    assert cluster.started() == [10]


def test_runs_that_nobody_can_take_do_not_keep_a_node_asking(cluster):
    app = version(cluster, EVEN)

    @app.cron(EVEN["job"])
    async def coroutine():
        pass

    owner = cluster.start(app)
    owner.link.intercept("fire", lambda fire: (owner.kill(), fire())[1])
    cluster.advance("10s")
    other = cluster.start(version(cluster, {}))
    cluster.advance("10s")
    assert [state for _, state in cluster.history()] == ["pending", "pending"]
    assert other.link.calls.count("claim") < 50


@pytest.mark.slow
def test_schedule_changed_in_a_rolling_deploy(memory_cluster):
    cluster, eight, nine = memory_cluster, {"job": "0 8 * * *"}, {"job": "0 9 * * *"}
    cluster.advance("7h")
    old = cluster.start(version(cluster, eight))
    cluster.start(version(cluster, nine))
    cluster.advance("30m")
    old.begin_stop()
    cluster.advance("1m")
    cluster.start(version(cluster, eight))
    cluster.advance("149m")
    assert cluster.history() == [(9 * 3600, "succeeded")]
    assert cluster.admin.jobs()[0].problems == ["1 of its 2 nodes declare an older definition"]


def test_a_switch_between_the_two_times_fires_nothing_at_once(memory_cluster):
    cluster = memory_cluster
    cluster.advance("7h59m")
    old = cluster.start(version(cluster, {"job": "0 8 * * *"}))
    cluster.advance("31m")
    old.begin_stop()
    cluster.start(version(cluster, {"job": "0 9 * * *"}))
    assert cluster.started() == [8 * 3600]
    cluster.advance("30m")
    assert cluster.started() == [8 * 3600, 9 * 3600]
