"""The shipped alert rules, as Prometheus itself evaluates them."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from onbeat.metrics.exposition import exposition
from scripts.system_packages import locate_promtool
from tests.metrics.scrapes import scrape

pytestmark = pytest.mark.slow

RULES = Path(__file__).parents[2] / "monitoring/prometheus-rules.yml"
JOB, LOCK = ',job_name="report"', ',lock="nightly"'
ALIVE, FAILED = 'nodes,state="alive"', f'runs_total{JOB},outcome="failed"'
AGE = f'queue_age_seconds{JOB},kind="task"'
EXPECTED = {f"job_expect_success_every_seconds{JOB}": "600x30"}

# The minute, the one alert that then fires, and each series with a value a minute. A pair gives two
# consoles' values; otherwise both export the same.
CASES = {
    "no target": (10, "MetricsAbsent", {"store_up": "_x30"}),
    "store away": (5, "StoreDown", {"store_up": "0x30"}),
    "one console cut off": (5, None, {"store_up": ("0x30", "1x30")}),
    "no nodes": (20, "NoNodes", {ALIVE: "0x30", f"job_nodes{JOB}": "0x30"}),
    "restart": (5, None, {ALIVE: "1 1 1 1 0 0 1"}),
    "stalled": (5, "NodeStalled", {"stalled_nodes": "1x30"}),
    "death": (5, "NodeDied", {'nodes,state="dead"': "1 1 1 2x30"}),
    "old death": (25, None, {'nodes,state="dead"': "1 1 1 2x30"}),
    "slow clock": (15, "ClockSkew", {"node_clock_offset_seconds": "-30x30"}),
    "first failure": (5, "RunFailed", {FAILED: "0 0 0 1x30"}),
    "old failure": (25, None, {FAILED: "0 0 0 1x30"}),
    "failure between consoles": (6, "RunFailed", {FAILED: ("7 7 7 stale", "_ _ _ _ 8x30")}),
    "new console": (6, None, {FAILED: ("7 7 7 stale", "_ _ _ _ 7x30")}),
    "retry": (5, None, {f'runs_total{JOB},outcome="retried"': "0+1x30"}),
    "no success": (
        15,
        "JobNotSucceeding",
        EXPECTED | {f"job_without_success_seconds{JOB}": "0+60x30"},
    ),
    "success in time": (10, None, EXPECTED | {f"job_without_success_seconds{JOB}": "0+60x30"}),
    "behind": (15, "JobBehind", {f"job_behind_seconds{JOB}": "0+60x30"}),
    "orphan": (15, "JobWithoutNode", {f"job_nodes{JOB}": "0x30"}),
    "paused orphan": (15, None, {f"job_nodes{JOB}": "0x30", f"job_paused{JOB}": "1x30"}),
    "backlog": (20, "QueueBacklog", {AGE: "0+60x30"}),
    "backlog of windows": (20, "QueueBacklog", {'queue_age_seconds,kind="windows"': "0+60x30"}),
    "paused backlog": (20, None, {AGE: "0+60x30", f"job_paused{JOB}": "1x30"}),
    "lock lost": (5, "LockLost", {f"lock_losses_total{LOCK}": "0 0 0 1x30"}),
    "processes that differ": (5, None, {f"lock_losses_total{LOCK}": ("1x30", "4x30")}),
    "starved": (
        380,
        "LockAlwaysSkipped",
        {f"lock_attempts_total{LOCK}": "9+1x400", f"lock_skips_total{LOCK}": "2+1x400"},
    ),
    "another process gets it": (
        380,
        None,
        {f"lock_attempts_total{LOCK}": "0+1x400", f"lock_skips_total{LOCK}": ("0+1x400", "0x400")},
    ),
    "a daily lock, an hour in": (
        60,
        None,
        {f"lock_attempts_total{LOCK}": "1+1x400", f"lock_skips_total{LOCK}": "0+1x400"},
    ),
}


def promtool(*arguments, **options):
    done = subprocess.run([locate_promtool(), *arguments], capture_output=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def unit_test(title, minute, alert, given):
    healthy = {"store_up": "1x400", ALIVE: "2x400", f"job_paused{JOB}": "0x400"}
    inputs = []
    for series, values in (healthy | given).items():
        name, comma, labels = series.partition(",")
        for console, own in enumerate([values] * 2 if isinstance(values, str) else values):
            target = f'onbeat_namespace="shop",instance="{console}"'
            inputs.append({"series": f"onbeat_{name}{{{target}{comma}{labels}}}", "values": own})
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{minute}m",
        "exp_samples": [{"labels": f'{{alertname="Onbeat{alert}"}}', "value": 1}] if alert else [],
    }
    return {"name": title, "interval": "1m", "input_series": inputs, "promql_expr_test": [check]}


def test_the_rules_are_well_formed():
    promtool("check", "rules", "--lint-fatal", RULES)


def test_each_alert_fires_once_for_two_consoles_and_only_when_it_should(tmp_path):
    tests = [unit_test(title, *case) for title, case in CASES.items()]
    (tmp_path / "t.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": tests}))
    promtool("test", "rules", tmp_path / "t.yml")
    provoked = {alert for _, alert, _ in CASES.values() if alert}
    assert provoked == set(re.findall(r"alert: Onbeat(\w+)", RULES.read_text()))


def test_what_the_rules_and_the_manual_name_is_what_is_exported(cluster):
    app = cluster.app()

    @app.every("1s", name="report", expect_success_every="1m")
    def report():
        with app.lock("nightly"):
            pass

    cluster.start(app)
    cluster.advance("8s")
    samples = scrape(cluster.admin).samples
    exported = {sample.name for sample in samples}
    rules = RULES.read_text()
    assert set(re.findall(r"onbeat_\w+", rules)) - {"onbeat_namespace"} <= exported
    for name, label, values in re.findall(r'(onbeat_\w+){(\w+)=~?"(.*?)"}', rules):
        assert set(values.split("|")) <= {s.labels[label] for s in samples if s.name == name}
    grouped = {
        label for each in re.findall(r"(?:by|on) \((.*?)\)", rules) for label in each.split(", ")
    }
    assert grouped <= {label for sample in samples for label in sample.labels}

    manual = (RULES.parents[1] / "docs/reference/series.md").read_text()
    families = {re.sub("_(bucket|count|sum)$", "", name) for name in exported}
    described = dict(re.findall(r"^- \*\*`(onbeat_\w+)`\*\* \(\w+\): (.+)", manual, re.MULTILINE))
    assert described.keys() == families
    for sample in samples:
        description = described[re.sub("_(bucket|count|sum)$", "", sample.name)]
        assert all(
            each in description for each in sample.labels.keys() - {"onbeat_namespace", "le"}
        )
    promtool("check", "metrics", input=exposition(cluster.admin, None)[0])
