"""The series, as a scrape shows them."""

import sys
from contextlib import suppress

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.openmetrics import parser as openmetrics

from onbeat import Admin, ConfigError, LockHeld, Locks, Scheduler
from onbeat._core.time import DAY
from onbeat._policy.stats import Incident, JobStats, NodeCounts
from onbeat._shared.stats import StatsWriter, read_stats
from onbeat.metrics import collector
from onbeat.metrics.exposition import exposition
from tests.metrics.scrapes import Scrape, scrape
from tests.support.cluster import START, Link

pytestmark = pytest.mark.slow


def fail():
    raise ValueError("no")


def registered(*sources):
    registry = CollectorRegistry(auto_describe=True)
    registry.register(collector(*sources))
    return lambda: Scrape(generate_latest(registry))


def test_the_counts_are_those_of_all_nodes_even_once_they_are_gone(any_store_url, cluster):
    def application():
        app = cluster.app()
        app.task(name="mail")(cluster.handler("2s"))
        app.task(name="broken", retries=1, backoff="1s")(fail)
        app.cron("0 0 1 1 *", name="yearly")(fail)
        return app

    for _ in range(2):
        node = cluster.start(application())
        cluster.admin.enqueue("mail", key="ann@example.org")
        cluster.admin.enqueue("broken")
        cluster.advance("5s")
        node.begin_stop()
        cluster.advance("1s")
    seen = scrape(cluster.admin)
    assert seen.outcomes("mail") == {"succeeded": 2}
    assert seen.outcomes("broken") == {"retried": 2, "failed": 2}
    assert seen.by("outcome", "runs_total", job_name="yearly") == dict.fromkeys(
        ("succeeded", "failed", "cancelled", "skipped", "lost", "retried"), 0
    )
    buckets = seen.by("le", "run_duration_seconds_bucket", job_name="mail")
    assert (buckets["1.0"], buckets["5.0"], buckets["+Inf"]) == (0, 2, 2)
    assert seen.value("run_duration_seconds_sum", job_name="mail") == 4
    assert seen.by("job_name", "run_lateness_seconds_count") == {"mail": 2, "broken": 4}
    totals = seen.by("outcome", "cluster_runs_total")
    assert (totals["succeeded"], totals["failed"], totals["retried"]) == (2, 2, 2)
    assert (totals["cancelled"], totals["skipped"], totals["lost"]) == (0, 0, 0)
    assert seen.value("cluster_run_duration_seconds_sum") == 4
    assert seen.value("cluster_run_lateness_seconds_count") == 6
    last = cluster.admin.runs(job="mail")[0].finished.timestamp()
    assert seen.by("job_name", "job_last_success_timestamp_seconds") == {"mail": last}
    assert seen.by("state", "nodes") == {"alive": 0, "silent": 0, "dead": 0, "left": 2}
    assert seen.by("onbeat_namespace", "store_up") == {cluster.admin.namespace: 1}
    labels = {label for sample in seen.samples for label in sample.labels}
    assert labels == {"onbeat_namespace", "job_name", "outcome", "le", "state", "kind", "require"}
    assert "ann@" not in repr(seen.samples)


def test_queues_and_running_runs(cluster):
    app = cluster.app()
    slow = app.task(name="slow", concurrency=1)(cluster.handler("1h"))
    app.task(name="idle")(fail)
    cluster.start(app)
    for delay in 0, 0, 0, "1d":
        slow.using(delay=delay).enqueue()
    cluster.advance("7s")
    seen = scrape(cluster.admin)
    assert seen.by("job_name", "queue_pending_runs") == {"": 0, "idle": 0, "slow": 3}
    assert seen.by("job_name", "queue_ready_runs", kind="task") == {"idle": 0, "slow": 2}
    assert seen.value("queue_age_seconds", job_name="slow") == 7
    assert seen.value("running_runs") == 1


def test_a_job_without_nodes_falls_behind_unless_it_is_paused(cluster):
    app = cluster.app()
    for name in "active", "paused":
        app.every("10s", name=name)(cluster.handler())
    node = cluster.start(app)
    assert scrape(cluster.admin).by("job_name", "job_nodes") == {"active": 1, "paused": 1}
    cluster.admin.pause("paused")
    node.kill()
    cluster.advance("25s")
    seen = scrape(cluster.admin)
    assert seen.by("job_name", "job_behind_seconds") == {"active": 15, "paused": 0}
    assert seen.by("job_name", "job_paused") == {"active": 0, "paused": 1}
    assert seen.by("job_name", "job_nodes") == {"active": 0, "paused": 0}
    assert seen.value("nodes", state="silent") == 1


def test_a_window_is_not_behind_while_it_waits_for_its_jitter(cluster):
    app = cluster.app()
    app.every("1m", name="job", jitter="50s")(cluster.handler())
    cluster.start(app).kill()
    cluster.advance("66s")
    assert scrape(cluster.admin).by("job_name", "job_behind_seconds") == {"job": 0}
    cluster.advance("1740ms")
    assert scrape(cluster.admin).by("job_name", "job_behind_seconds") == {"job": 1}


def test_a_success_is_awaited_from_the_declaration_the_last_one_or_the_resumption(cluster):
    def awaited():
        return scrape(cluster.admin).by("job_name", "job_without_success_seconds")

    app = cluster.app()
    app.every("10s", name="never", expect_success_every="1m")(fail)
    app.every("10s", name="always", expect_success_every="90s")(cluster.handler())
    app.every("10s", name="unwatched")(fail)
    cluster.start(app)
    cluster.advance("18s")
    expected = scrape(cluster.admin).by("job_name", "job_expect_success_every_seconds")
    assert (expected, awaited()) == ({"never": 60, "always": 90}, {"never": 18, "always": 8})
    cluster.admin.pause("never")
    cluster.advance("5s")
    assert awaited()["never"] == 0
    cluster.admin.resume("never")
    cluster.advance("3s")
    assert awaited()["never"] == 3


def test_nodes_are_counted_and_never_named(cluster):
    nodes = [
        cluster.start(cluster.app(node_name=f"pod-{skew}"), skew=skew) for skew in (0, 2000, -7000)
    ]
    cluster.admin.drain("pod-2000")
    nodes[0].kill()
    cluster.advance("20s")
    seen = scrape(cluster.admin)
    assert seen.by("state", "nodes") == {"alive": 2, "silent": 0, "dead": 1, "left": 0}
    assert (seen.value("standby_nodes"), seen.value("stalled_nodes")) == (1, 0)
    assert seen.value("node_clock_offset_seconds") == -7
    assert "pod-" not in repr(seen.samples)


def test_a_renamed_job_keeps_its_counts_and_its_last_success(cluster):
    old, new = cluster.app(), cluster.app()
    old.every("10s", name="old")(cluster.handler())
    new.every("10s", name="new", aliases=["old"])(cluster.handler())
    node = cluster.start(old)
    cluster.advance("21s")
    node.begin_stop()
    cluster.start(new)
    cluster.advance("2s")
    successes = scrape(cluster.admin).by("job_name", "job_last_success_timestamp_seconds")
    assert successes == {"new": START.timestamp() + 20}
    cluster.advance("15s")
    seen = scrape(cluster.admin)
    assert seen.by("job_name", "runs_total", outcome="succeeded") == {"old": 2, "new": 1}
    assert seen.by("job_name", "job_paused") == {"new": 0}


def test_a_retired_job_raises_no_alarm_and_a_deleted_one_drops_out(cluster):
    app = cluster.app(retire_after="1s")
    app.every("1s", name="gone", expect_success_every="1s")(cluster.handler())
    node = cluster.start(app)
    cluster.advance("2s")
    node.begin_stop()
    successor = cluster.app(retire_after="1s")
    successor.task(name="other")(fail)
    cluster.start(successor)
    cluster.advance("1m")
    seen = scrape(cluster.admin)
    assert seen.outcomes("gone")["succeeded"] == 2
    for series in "job_behind_seconds", "job_nodes", "job_without_success_seconds":
        assert seen.value(series, job_name="gone") is None
    cluster.admin.delete("gone")
    seen = scrape(cluster.admin)
    assert "gone" not in repr(seen.samples)
    assert seen.value("cluster_runs_total", outcome="succeeded") == 2


def test_the_totals_do_not_fall_when_the_stats_of_old_jobs_expire(cluster):
    writer, failure = StatsWriter(cluster.store, "writer"), Incident(1, 0, "run", "private")
    stats = JobStats({"failed": 1}, incidents={"failed": failure})
    stats.duration.observe(1000)
    for serial in range(3):
        counts = NodeCounts({f"job-{serial}-{number}": stats for number in range(500)})
        assert writer.add(counts, serial, "node", cluster.epoch + serial * 401 * DAY)
        stored, seen = read_stats(cluster.store), scrape(cluster.admin)
        assert (stored.jobs.keys(), stored.expired.incidents) == (counts.jobs.keys(), {})
        assert seen.value("cluster_runs_total", outcome="failed") == 500 * (serial + 1)
        assert seen.value("cluster_run_duration_seconds_sum") == 500 * (serial + 1)


@pytest.mark.parametrize("accept", [None, "application/openmetrics-text;version=1.0.0", ";=,,"])
def test_hostile_names_stay_text(cluster, accept):
    name, app = 'a"} 1 # \\n{x="\\ 账单 <b>', cluster.app()

    @app.every("1s", name=name)
    def job():
        with app.lock('l"\\n'):
            pass

    cluster.start(app)
    cluster.advance("3s")
    body, content_type = exposition(cluster.admin, accept)
    if "openmetrics" in (accept or ""):
        assert content_type.startswith("application/openmetrics-text")
        seen = Scrape(body, openmetrics.text_string_to_metric_families)
    else:
        assert content_type.startswith("text/plain")
        seen = Scrape(body)
    assert list(seen.by("job_name", "run_duration_seconds_count")) == [name]
    assert list(seen.by("lock", "lock_attempts_total")) == ['l"\\n']


def test_a_store_that_is_away_gives_zero_and_nothing_else(cluster):
    cluster.admin._context.handle.opened = link = Link(cluster.store)
    link.down = True
    read = registered(cluster.admin)
    assert link.calls == []
    assert [(s.name, s.value) for s in read().samples] == [("onbeat_store_up", 0)]
    link.down = False
    assert read().value("store_up") == 1


def use_locks(locks):
    @locks.lock("invoice-{customer}")
    def invoice(customer): ...

    invoice("ann")
    invoice("bob")
    for order in 17, 18:
        with locks.lock(f"order-{order}"):
            pass
    lease = locks.lock("nightly").try_acquire()
    with suppress(LockHeld), locks.lock("nightly"):
        pytest.fail("the lock was free")
    locks.force_open("nightly")
    with suppress(Exception):
        lease.extend("1m")


def check_locks(seen, namespace):
    def by_lock(name):
        return seen.by("lock", name, onbeat_namespace=namespace)

    assert by_lock("lock_attempts_total") == {"invoice-{customer}": 2, "order-*": 2, "nightly": 2}
    assert by_lock("lock_skips_total") == {"invoice-{customer}": 0, "order-*": 0, "nightly": 1}
    assert by_lock("lock_losses_total") == {"invoice-{customer}": 0, "order-*": 0, "nightly": 1}
    assert by_lock("lock_hold_seconds_count")["order-*"] == 2


def test_an_applications_locks_are_counted_in_the_store(cluster):
    app = cluster.app()
    app.task(name="work")(lambda: use_locks(app.locks)).enqueue()
    cluster.start(app)
    cluster.advance("8s")
    check_locks(registered(app)(), app.admin.namespace)


def test_bare_locks_are_counted_in_the_process_beside_other_sources():
    with Locks("memory://") as locks:
        read = registered(locks, Admin("memory://", namespace="a"), Scheduler("memory://"))
        use_locks(locks)
    check_locks(read(), "")
    assert read().by("onbeat_namespace", "store_up") == {"a": 1, "default": 1}


def test_mistakes_are_explained(monkeypatch):
    with pytest.raises(ConfigError, match="give a Scheduler, an Admin or a Locks"):
        collector("memory://")
    with pytest.raises(ConfigError, match="two sources have the namespace 'default'"):
        collector(Admin("memory://"), Scheduler("memory://"))
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    for call in collector, lambda admin: exposition(admin, None):
        with pytest.raises(ConfigError, match=r"pip install 'onbeat\[metrics\] @ git"):
            call(Admin("memory://"))
