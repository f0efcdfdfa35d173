"""Exclusive nodes, which take only the work that requires them."""

import pytest

from onbeat import current_run

GPU = {"gpu": "yes"}


@pytest.fixture
def site(memory_cluster):
    return Site(memory_cluster)


class Site:
    """One application, on nodes of which those named "gpu..." are exclusive."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.ran = []

    def start(self, name, **jobs):
        is_gpu = name.startswith("gpu")
        app = self.cluster.app(node_name=name, labels=GPU if is_gpu else {}, exclusive=is_gpu)
        for job, options in jobs.items():
            declare = app.task if job.endswith("task") else lambda **o: app.every("10s", **o)
            declare(name=job, **options)(self.handler())
        return self.cluster.start(app)

    def handler(self):
        def handle():
            self.ran.append((current_run().job, current_run().node))

        return handle

    def findings(self):
        return {each.code: each.cause for each in self.cluster.admin.doctor()}


def record_requests(node):
    asked, store = [], node.link.store

    def claim(who, requests, survey):
        asked.extend(each.queue for each in requests)
        return store.claim(who, requests, survey)

    node.link.claim = claim
    return asked


def test_it_is_given_and_asks_for_only_what_requires_it(cluster):
    site = Site(cluster)
    jobs = {
        "plain": {},
        "sharded": {"shards": 4},
        "everywhere": {"shards": "per-node"},
        "preferring": {"prefer": GPU},
        "light_task": {},
        "heavy": {"require": GPU, "shards": 2},
        "heavy_task": {"require": GPU},
    }
    asked = record_requests(site.start("gpu", **jobs))
    site.start("web", **jobs)
    for task in ("light_task", "heavy_task"):
        cluster.admin.enqueue(task)
    # Too soon for a run that was placed on the wrong node to move.
    cluster.advance("10100ms")
    assert sorted(site.ran) == [
        ("everywhere", "web"),
        *[("heavy", "gpu")] * 2,
        ("heavy_task", "gpu"),
        ("light_task", "web"),
        ("plain", "web"),
        ("preferring", "web"),
        *[("sharded", "web")] * 4,
    ]
    assert {queue.rpartition("/")[2] for queue in asked} == {"=heavy", "=heavy_task"}


def test_other_tasks_cost_it_no_call(site):
    def claims_in_ten_seconds(enqueue):
        gpu.link.calls.clear()
        for _ in range(100):
            enqueue()
            site.cluster.advance("100ms")
        return gpu.link.calls.count("claim")

    jobs = {"light_task": {"prefer": "web"}, "heavy_task": {"require": GPU}}
    gpu = site.start("gpu", **jobs)
    site.start("web", **jobs)
    site.cluster.advance("1s")
    idle = claims_in_ten_seconds(lambda: None)
    assert claims_in_ten_seconds(lambda: site.cluster.admin.enqueue("light_task")) == idle
    assert site.ran == [("light_task", "web")] * 100


def test_alone_it_leaves_other_work_waiting_until_an_override(site, caplog):
    site.start("gpu", plain={}, light_task={})
    admin = site.cluster.admin
    admin.enqueue("light_task")
    site.cluster.advance("11s")
    assert site.ran == []
    assert ["only exclusive" in run.reason for run in admin.runs(state="pending")] == [True] * 2
    assert "only exclusive" in site.findings()["job-orphaned"]
    assert "node-unrequired" in site.findings()
    assert caplog.text.count("is exclusive, but none") == 1
    assert [node.exclusive for node in admin.nodes()] == [True]

    admin.override("plain", require=GPU)
    admin.override("light_task", require="gpu")
    site.cluster.advance("4s")
    assert sorted(site.ran) == [("light_task", "gpu"), ("plain", "gpu")]
    assert site.findings().keys().isdisjoint({"job-orphaned", "node-unrequired"})

    admin.override("plain", require={})
    site.cluster.advance("20s")
    assert len(site.ran) == 2


def test_a_run_from_before_the_override_says_what_it_needs(site):
    web = site.start("web", plain={})
    web.engine.dispatcher.step = lambda: 60
    site.cluster.advance("11s")
    web.kill()
    site.start("gpu", plain={})
    site.cluster.admin.override("plain", require=GPU)
    site.cluster.advance("30s")
    (run,) = site.cluster.admin.runs(state="pending")
    assert "needs a node that is not exclusive" in run.reason


def test_ordinary_nodes_are_no_backups_of_exclusive_ones(memory_cluster):
    cluster, nodes = memory_cluster, []
    for exclusive in (True, True, False, True, True):
        app = cluster.app(labels=GPU, exclusive=exclusive)
        app.every("10s", name="plain")(cluster.handler())
        nodes.append(cluster.start(app))
        cluster.advance("1s")
    cluster.advance("20s")
    assert [node.engine.node_state.turn for node in nodes] == [None] * 5
