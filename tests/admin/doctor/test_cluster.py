"""Findings about nodes, jobs and runs, each provoked in a running cluster."""

import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from onbeat import current_run
from onbeat._core.time import HOUR
from onbeat.admin.doctor import findings
from onbeat.admin.doctor.checks import check_jobs
from tests.engine.test_crashes import Fleet, shop
from tests.support.cluster import Link

READS = {
    "server_info",
    "revision",
    "members",
    "catalog",
    "controls",
    "jobs",
    "kv_entries",
    "queue_sizes",
    "running",
}


def node(cluster, handler=None, *, every="1m", name="a", skew=0, workers=16, **options):
    app = cluster.app(node_name=name, node_timeout="1m", workers=workers)
    app.every(every, name="report", **options)(handler or cluster.handler())
    app.task(name="mail", concurrency=1)(cluster.handler("4m"))
    return cluster.start(app, skew=skew)


def codes(cluster):
    return [(each.code, each.severity, each.subject) for each in cluster.admin.doctor()]


def test_a_healthy_cluster_has_no_finding_and_is_only_read(cluster):
    node(cluster, every="2s"), node(cluster, every="2s", name="b")
    cluster.admin.enqueue("mail")
    cluster.advance("5s")
    link = cluster.admin._context.handle.opened = Link(cluster.store)
    with cluster.admin:
        # The tests' servers do not flush.
        assert [each for each in cluster.admin.doctor() if each.about == "job"] == []
        assert {each.about for each in cluster.admin.doctor()} <= {"store", "lock"}
    assert set(link.calls) <= {*READS, "stored_format", "close"}


def test_an_unused_namespace_is_only_a_warning(memory_cluster):
    assert codes(memory_cluster) == [("no-nodes", "warning", None)]


def test_the_last_node_dies(memory_cluster, found):
    node(memory_cluster).kill()
    assert codes(memory_cluster) == []
    memory_cluster.advance("3m")
    assert codes(memory_cluster) == [
        ("no-nodes", "error", None),
        ("job-overdue", "error", "report"),
        ("node-silent", "warning", "a"),
    ]
    assert found(memory_cluster.admin, "job-overdue").cause == "no node is running"
    node(memory_cluster, name="b")
    memory_cluster.advance("2m")
    assert codes(memory_cluster) == []


@pytest.mark.parametrize(
    ("skew", "severity", "words"),
    [(4_000, None, ""), (6_000, "warning", "6s ahead of"), (-HOUR, "error", "1h behind")],
)
def test_clock_skew(memory_cluster, found, skew, severity, words):
    node(memory_cluster, skew=skew)
    finding = found(memory_cluster.admin, "clock-skew")
    assert (finding and finding.severity) == severity
    assert not finding or words in finding.summary


def test_alive_but_not_working(memory_cluster, found):
    stuck = node(memory_cluster)
    del stuck._turn_at[stuck.engine.planner]
    memory_cluster.advance("5m")
    assert memory_cluster.admin.nodes()[0].state == "alive"
    assert codes(memory_cluster) == [
        ("node-stalled", "error", "a"),
        ("job-overdue", "error", "report"),
    ]
    assert "planner" in found(memory_cluster.admin, "node-stalled").cause


def test_a_window_that_gets_no_worker_is_overdue(memory_cluster, found):
    app = memory_cluster.app(node_timeout="1m", workers=1)
    for name in "abc":
        app.every("1m", name=name)(memory_cluster.handler("10m"))
    memory_cluster.start(app)
    memory_cluster.advance("7m")
    assert "has waited 6m to start" in found(memory_cluster.admin, "job-overdue").summary


def test_a_job_that_keeps_failing_warns_and_then_misses_its_success(memory_cluster):
    secret = ["hunter2"]

    def report():
        if secret:
            raise ValueError(*secret)

    node(memory_cluster, report, expect_success_every="3m")
    memory_cluster.advance("2m")
    assert codes(memory_cluster) == [("job-failing", "warning", "report")]
    assert "hunter2" not in str(memory_cluster.admin.doctor())
    memory_cluster.advance("2m")
    assert codes(memory_cluster) == [("job-overdue", "error", "report")]
    secret.clear()
    memory_cluster.advance("2m")
    assert codes(memory_cluster) == []


def test_a_hook_that_succeeds_is_not_its_jobs_success(memory_cluster):
    node(memory_cluster, lambda: 1 / 0, after_window=lambda: None, expect_success_every="3m")
    memory_cluster.advance("2m")
    assert codes(memory_cluster) == [("job-failing", "warning", "report")]
    memory_cluster.advance("2m")
    assert codes(memory_cluster) == [("job-overdue", "error", "report")]


def test_one_failed_shard_is_a_failing_job_until_it_is_retried(memory_cluster):
    broken = {1}

    def report():
        assert current_run().shard not in broken
        current_run().sleep("1s")

    node(memory_cluster, report, every="10m", shards=3)
    memory_cluster.advance("11m")
    assert codes(memory_cluster) == [("job-failing", "warning", "report")]
    broken.clear()
    memory_cluster.admin.retry_failed("report")
    memory_cluster.advance("10s")
    assert codes(memory_cluster) == []


def test_a_lost_run_is_a_failing_job(memory_cluster):
    doomed = node(memory_cluster, memory_cluster.handler("5m"), every="10m")
    memory_cluster.advance("601s")
    doomed.kill()
    node(memory_cluster, every="10m", name="b")
    memory_cluster.advance("3m")
    assert codes(memory_cluster) == [("job-failing", "warning", "report")]


def test_pending_runs_of_a_task_that_was_deployed_away_are_orphans(memory_cluster, found):
    old = node(memory_cluster)
    memory_cluster.admin.enqueue("mail", delay="1m")
    old.begin_stop()
    app = memory_cluster.app(node_timeout="1m")
    app.every("1m", name="report")(lambda: None)
    memory_cluster.start(app)
    assert codes(memory_cluster) == [("job-orphaned", "warning", "mail")]
    memory_cluster.advance("7m")
    assert codes(memory_cluster) == [("job-orphaned", "error", "mail")]
    assert "aliases" in found(memory_cluster.admin, "job-orphaned").remedy


def test_a_job_that_requires_an_absent_label_is_an_orphan_unless_paused(memory_cluster, found):
    node(memory_cluster, require={"zone": "moon"})
    memory_cluster.advance("10m")
    assert codes(memory_cluster) == [("job-orphaned", "error", "report")]
    assert "zone=moon" in found(memory_cluster.admin, "job-orphaned").cause
    memory_cluster.admin.pause(everything=True)
    assert codes(memory_cluster) == [("all-paused", "warning", None)]


def test_conflicting_definitions(memory_cluster, found):
    old = node(memory_cluster)
    node(memory_cluster, every="2m", name="b")
    assert "1 of 2 declare" in found(memory_cluster.admin, "definitions-conflict").cause
    old.begin_stop()
    assert codes(memory_cluster) == []


def test_a_stored_job_that_code_displaces_is_a_conflict(memory_cluster, found):
    memory_cluster.admin.put_job("report", {"every": "1h", "command": "true"})
    node(memory_cluster)
    assert "both stored" in found(memory_cluster.admin, "definitions-conflict").summary


def test_a_cursor_that_the_stores_clock_left_ahead(memory_cluster, found):
    memory_cluster.store_step = 5 * HOUR
    node(memory_cluster)
    memory_cluster.store_step = 0
    assert "for 5h" in found(memory_cluster.admin, "cursor-ahead").summary
    memory_cluster.admin.reset_cursor("report")
    assert not found(memory_cluster.admin, "cursor-ahead")


def test_a_definition_that_this_release_cannot_read(memory_cluster):
    node(memory_cluster)
    admin = memory_cluster.admin
    survey = admin._context.survey()
    damaged = [replace(each.job, stored_definition="{}") for each in survey.jobs]
    survey = survey._replace(
        jobs=admin._context.directory.survey_jobs(damaged, survey.cluster_view)
    )
    assert {each.code for each in check_jobs(survey, admin._context.stats(), {}, {}, {})} == {
        "job-unreadable"
    }


def test_backlog(memory_cluster, found):
    node(memory_cluster)
    for _ in range(3):
        memory_cluster.admin.enqueue("mail")
    memory_cluster.advance("6m")
    assert codes(memory_cluster) == [("backlog", "warning", "mail")]
    assert "only 1 may run" in found(memory_cluster.admin, "backlog").cause
    memory_cluster.advance("3m")
    assert codes(memory_cluster) == []


@pytest.mark.parametrize(
    ("options", "severity", "cause"),
    [({"timeout": "1m"}, "error", "has not stopped"), ({"warn_after": "1m"}, "warning", "1m")],
)
def test_a_run_that_outlasts_its_own_limit_is_hung(memory_cluster, found, options, severity, cause):
    node(memory_cluster, memory_cluster.handler("3m", stubborn=True), **options)
    memory_cluster.advance("110s")
    assert codes(memory_cluster) == []
    memory_cluster.advance("1m")
    (run,) = memory_cluster.admin.runs(state="running")
    assert codes(memory_cluster) == [("run-hung", severity, run.id)]
    assert cause in found(memory_cluster.admin, "run-hung").cause


def test_a_run_without_a_limit_is_judged_by_those_before_it(memory_cluster, found):
    handlers = iter([memory_cluster.handler("2s"), memory_cluster.handler("1h")])
    node(memory_cluster, lambda: next(handlers)())
    memory_cluster.advance("16m")
    assert codes(memory_cluster) == []
    memory_cluster.advance("2m")
    assert found(memory_cluster.admin, "run-hung").cause == "its runs usually take 2s"


def test_a_flood_of_one_kind_is_cut_short(memory_cluster):
    app = memory_cluster.app()
    for number in range(30):
        app.every("1m", name=f"job-{number:02}")(lambda: None)
    memory_cluster.start(app).kill()
    memory_cluster.advance("3m")
    overdue = [each for each in memory_cluster.admin.doctor() if each.code == "job-overdue"]
    assert [each.subject for each in overdue[-2:]] == ["job-08", None]
    assert overdue[-1].summary.endswith("and 20 more are like it")


def test_a_task_that_kills_its_nodes_is_named_until_it_is_paused(memory_cluster):
    fleet = Fleet(memory_cluster, 1, shop)
    fleet.enqueue("parse", 100)
    fleet.run(30)
    assert codes(memory_cluster) == [("job-crashing", "error", "parse")]
    assert "3 or more times in a row" in memory_cluster.admin.doctor()[0].cause

    memory_cluster.admin.pause("parse")
    fleet.run(120)
    assert (codes(memory_cluster), len(fleet.crashes)) == ([], 3)


def test_an_exclusive_node_that_no_job_requires(cluster, found):
    app = cluster.app(node_name="big", labels={"gpu": "yes"}, exclusive=True)
    app.task(name="transcode", require={"gpu": "true"})(cluster.handler())
    cluster.start(app)
    finding = found(cluster.admin, "node-unrequired")
    assert (finding.severity, finding.subject) == ("warning", "big")
    assert "gpu=true" in found(cluster.admin, "job-orphaned").cause
    cluster.admin.override("transcode", require={"gpu": "yes"})
    assert not found(cluster.admin, "node-unrequired")


def test_each_code_is_documented_and_provoked_by_a_test():
    here = Path(__file__).parent
    known = {
        each.code for each in vars(findings).values() if isinstance(each, findings.FindingKind)
    }
    manual = (here.parents[2] / "docs/reference/admin.md").read_text()
    listed = re.findall(r"^- `([a-z-]+)` \((?:error|warning)", manual, re.MULTILINE)
    assert sorted(listed) == sorted(known)
    others = [here.parents[1] / "cli/test_doctor.py", *here.parents[1].glob("topologies/test_*.py")]
    others += [here.parents[1] / f"engine/test_{each}.py" for each in ("batches", "upstreams")]
    tests = "".join(path.read_text() for path in [*here.glob("*.py"), *others])
    assert {code for code in known if f'"{code}"' not in tests} == set()
