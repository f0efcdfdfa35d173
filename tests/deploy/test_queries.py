"""The dashboard's and the autoscaler's queries, as Prometheus evaluates them on real scrapes."""

import json
import re

import pytest

from tests.deploy.files import LAUNCHES, resources, text_of
from tests.metrics.scrapes import scrape
from tests.metrics.test_rules import promtool
from tests.support.cluster import Cluster

pytestmark = pytest.mark.slow

DASHBOARD = json.loads(text_of("grafana-dashboard.json"))
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
SCALERS = resources("autoscaling.yaml", "ScaledObject")
TRIGGERS = {name: each["spec"]["triggers"][0]["metadata"] for name, each in SCALERS.items()}


@pytest.fixture(scope="module")
def samples():
    """One ordinary node has two runs in hand and three waiting, and four wait for a GPU."""
    cluster = Cluster("memory://", "default")
    app = cluster.app(workers=2)
    mail = app.task(name="mail")(cluster.handler("1h"))
    video = app.task(name="video", require={"gpu": "yes"})(cluster.handler())

    @app.every("3s", name="report", expect_success_every="1m")
    def report():
        with app.lock("nightly"):
            pass

    try:
        cluster.start(app)
        cluster.advance("10s")
        app.enqueue_many([mail.prepare() for _ in range(5)] + [video.prepare() for _ in range(4)])
        cluster.advance("1s")
        return scrape(cluster.admin).samples
    finally:
        cluster.close()


def filled_in(query):
    return re.sub(r"\$__\w+", "5m", query.replace("$namespace", "default"))


def test_every_metric_label_and_value_in_a_query_is_exported(samples):
    queries = [(each["expr"], each.get("legendFormat", "")) for each in TARGETS]
    for query, legend in [*queries, *((each["query"], "") for each in TRIGGERS.values())]:
        selectors = re.findall(r"(onbeat_\w+){(.*?)}", filled_in(query))
        assert len(selectors) == len(re.findall(r"onbeat_(?!namespace)", query)) > 0
        grouped = {label for by in re.findall(r"by \((.*?)\)", query) for label in by.split(", ")}
        assert set(re.findall(r"{{(\w+)}}", legend)) <= grouped, query
        for name, matchers in selectors:
            found = [sample.labels for sample in samples if sample.name == name]
            assert found, name
            assert grouped <= found[0].keys(), query
            for label, values in re.findall(r'(\w+)=~?"(.*?)"', matchers):
                assert set(values.split("|")) <= {labels[label] for labels in found}, query
    _, namespaces = DASHBOARD["templating"]["list"]
    name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", namespaces["query"]).groups()
    assert [sample.labels[label] for sample in samples if sample.name == name] == ["default"]


def test_the_dashboards_queries_are_well_formed(tmp_path):
    rules = [{"record": f"q{n}", "expr": filled_in(each["expr"])} for n, each in enumerate(TARGETS)]
    (file := tmp_path / "rules.yml").write_text(
        json.dumps({"groups": [{"name": "all", "rules": rules}]})
    )
    promtool("check", "rules", file)


def test_each_scaler_sees_its_own_work_once_however_many_consoles_there_are(samples, tmp_path):
    series = []
    for console in "ab":
        for name, labels, value, *_ in samples:
            pairs = ",".join(f'{k}="{v}"' for k, v in (labels | {"instance": console}).items())
            series.append({"series": f"{name}{{{pairs}}}", "values": str(value)})
    expected = {"onbeat-worker": 5, "onbeat-gpu": 4}
    checks = [
        {"expr": each["query"], "exp_samples": [{"labels": "{}", "value": expected[name]}]}
        for name, each in TRIGGERS.items()
    ]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    (tmp_path / "t.yml").write_text(json.dumps({"tests": [test]}))
    promtool("test", "rules", tmp_path / "t.yml")


@pytest.mark.parametrize("name", SCALERS)
def test_each_scaler_fits_its_deployment(name):
    given = LAUNCHES[SCALERS[name]["spec"]["scaleTargetRef"]["name"]]
    slots = int(given.flag("--workers")) * int(given.flag("--processes"))
    assert int(TRIGGERS[name]["threshold"]) == slots
    required = set(re.findall(r'require="(.*?)"', TRIGGERS[name]["query"]))
    assert required == {given.flag("--label") or "none"}


def test_prometheus_scrapes_the_console_with_its_token():
    (monitor,) = resources("autoscaling.yaml", "ServiceMonitor").values()
    (service,) = resources("kubernetes.yaml", "Service").values()
    (endpoint,) = monitor["spec"]["endpoints"]
    assert monitor["spec"]["selector"]["matchLabels"] == service["metadata"]["labels"]
    assert endpoint["port"] == service["spec"]["ports"][0]["name"]
    pod = resources("kubernetes.yaml", "Deployment")["onbeat-console"]["spec"]["template"]
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    given = {each["name"]: each["valueFrom"] for each in pod["spec"]["containers"][0]["env"]}
    assert endpoint["authorization"]["credentials"] == given["ONBEAT_METRICS_TOKEN"]["secretKeyRef"]
