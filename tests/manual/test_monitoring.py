"""The code in the guide to monitoring does what the guide says."""

import prometheus_client

from onbeat import Scheduler
from onbeat.testing import Harness
from tests.manual.pages import run_page


def test_the_registry_gets_the_clusters_counts(monkeypatch):
    monkeypatch.setattr(prometheus_client, "REGISTRY", prometheus_client.CollectorRegistry())
    app = Scheduler("memory://")
    greet = app.task(name="greet")(lambda: None)
    with Harness(app) as cluster:
        guide = run_page("monitoring.md", monkeypatch, app=app)
        greet.enqueue()
        cluster.advance("8s")
        labels = {"onbeat_namespace": "default", "job_name": "greet", "outcome": "succeeded"}
        assert guide.REGISTRY.get_sample_value("onbeat_runs_total", labels) == 1
