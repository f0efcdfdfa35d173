"""The Sentry integration, with the real SDK and a transport that keeps what would be sent."""

import asyncio
import json
import logging
from datetime import UTC, datetime
from itertools import islice

import pytest
import sentry_sdk
from cronsim import CronSim
from sentry_sdk.integrations.dedupe import DedupeIntegration
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

from onbeat import ConfigError, RunFailed, Scheduler, current_run
from onbeat._core.time import from_epoch, to_epoch
from onbeat.integrations.sentry import OnbeatIntegration
from onbeat.testing import Harness
from onbeat.triggers import Cron, Every
from onbeat.triggers.schedule import schedule_of

START = datetime(2030, 1, 7, 7, 59, tzinfo=UTC)


class Inbox(Transport):
    def __init__(self):
        super().__init__()
        self.events, self.check_ins = [], []

    def capture_envelope(self, envelope):
        for item in envelope.items:
            if item.type in ("event", "check_in"):
                kept = self.events if item.type == "event" else self.check_ins
                kept.append(json.loads(item.get_bytes()))

    def statuses(self):
        return [(each["monitor_slug"], each["status"]) for each in self.check_ins]


@pytest.fixture
def sentry():
    def begin(**options):
        inbox = Inbox()
        # Not the default integrations, which would patch `threading` for every later test.
        sentry_sdk.init(
            dsn="http://key@127.0.0.1:1/1",
            transport=inbox,
            default_integrations=False,
            auto_session_tracking=False,
            enable_backpressure_handling=False,
            integrations=[OnbeatIntegration(**options), LoggingIntegration(), DedupeIntegration()],
        )
        return inbox

    with sentry_sdk.isolation_scope():
        yield begin
    sentry_sdk.get_client().close()
    sentry_sdk.get_global_scope().set_client(None)


@pytest.fixture
def app():
    return Scheduler("memory://")


def test_a_final_failure_is_reported_once_with_its_job_run_and_attempt(sentry, app):
    inbox = sentry()
    sentry_sdk.set_tag("region", "eu")

    @app.task(retries=2, backoff=0)
    def charge(invoice: int):
        raise ValueError("declined")

    with app:
        handle = charge.enqueue(7)
        with pytest.raises(RunFailed):
            handle.result("30s")
    (event,) = inbox.events
    assert event["tags"] == {
        "region": "eu",
        "onbeat.job": "charge",
        "onbeat.run": handle.id,
        "onbeat.attempt": 3,
    }
    (error,) = event["exception"]["values"]
    assert (error["value"], error["mechanism"]["handled"]) == ("declined", False)
    assert (event["transaction"], inbox.check_ins) == ("charge", [])


def test_what_a_run_sets_or_logs_reaches_no_other_runs_report(sentry, app):
    inbox = sentry()

    @app.task
    async def sync(tenant: str):
        sentry_sdk.set_tag(tenant, "yes")
        logging.getLogger("shop").warning("syncing %s", tenant)
        await asyncio.sleep(1)
        raise OSError(tenant)

    with Harness(app, nodes=1) as cluster:
        app.enqueue_many(map(sync.prepare, "ab"))
        cluster.advance("5s")
    seen = {
        event["exception"]["values"][0]["value"]: (
            [tag for tag in event["tags"] if len(tag) == 1],
            [
                crumb["message"]
                for crumb in event["breadcrumbs"]["values"]
                if crumb["category"] == "shop"
            ],
        )
        for event in inbox.events
    }
    assert seen == {"a": (["a"], ["syncing a"]), "b": (["b"], ["syncing b"])}


def test_a_timeout_a_child_and_a_password_are_reported_as_text(sentry, app):
    inbox = sentry()
    url = "postgresql://shop:{}@db/shop".format("hunter2")

    @app.task(timeout="50ms")
    def slow():
        current_run().sleep("1m")

    @app.task(isolate=True)
    def apart():
        raise KeyError("gone")

    @app.task
    def connect():
        raise OSError(url)

    with app:
        for task in (slow, apart, connect):
            with pytest.raises(RunFailed):
                task.enqueue().result("30s")
    assert sorted(event["message"] for event in inbox.events) == [
        "apart: KeyError: 'gone'",
        "connect: OSError: postgresql://shop:***@db/shop",
        "slow: timed out after 50ms",
    ]
    assert all("test_sentry.py" in event["extra"]["traceback"] for event in inbox.events)
    assert "hunter2" not in json.dumps(inbox.events)


def test_a_window_is_one_check_in_through_its_retries(sentry, app):
    inbox = sentry()

    @app.cron("0 8 * * *", timezone="UTC", name="Billing.report", retries=1, jitter="90s")
    def report():
        if current_run().attempt == 1 or current_run().due.day == 8:
            raise OSError

    with Harness(app, start=START) as cluster:
        cluster.advance("25h")
        assert [status for _, status in inbox.statuses()] == [
            *("in_progress", "in_progress", "ok"),
            *("in_progress", "in_progress", "error"),
        ]
        cluster.admin.run_now("Billing.report")
        cluster.advance("1m")
    ids = [each["check_in_id"] for each in inbox.check_ins]
    assert ids == [ids[0]] * 3 + [ids[3]] * 3 != [ids[0]] * 6
    assert inbox.check_ins[0]["monitor_slug"] == "billing-report"
    assert inbox.check_ins[0]["monitor_config"] == {
        "schedule": {"type": "crontab", "value": "0 8 * * *"},
        "timezone": "UTC",
        "checkin_margin": 3,
    }


def test_a_run_that_is_lost_with_its_node_is_reported_by_another(sentry, app):
    inbox = sentry()
    app.cron("0 8 * * *", name="report")(lambda: current_run().sleep("1h"))
    with Harness(app, start=START) as cluster:
        cluster.advance("2m")
        (run,) = cluster.runs()
        cluster.kill(run.node)
        cluster.advance("1m")
        assert [(each["message"], each["tags"]["onbeat.run"]) for each in inbox.events] == [
            (f"report: node {run.node} died during the run", run.id)
        ]
        assert inbox.statuses() == [("report", "in_progress"), ("report", "error")]


def test_a_windows_shards_share_a_check_in_and_no_success_hides_a_failure(sentry, app):
    inbox = sentry()

    @app.cron("0 8 * * *", shards=3)
    def sync():
        current_run().sleep(current_run().shard)
        assert current_run().shard

    with Harness(app, start=START) as cluster:
        cluster.advance("2m")
    assert inbox.statuses() == [("sync", "in_progress"), ("sync", "error")]
    assert len({each["check_in_id"] for each in inbox.check_ins}) == 1


def windows_of(trigger, count):
    schedule, times = schedule_of(trigger, "UTC"), [to_epoch(START, "start")]
    for _ in range(count):
        times.append(schedule.next_after(times[-1]))
    return [from_epoch(each) for each in times[1:]]


def first_check_in(inbox, app, trigger, **options):
    app.job(trigger, **{"name": "job", **options})(lambda: None)
    with Harness(app, start=START, nodes=1) as cluster:
        cluster.advance_to(windows_of(trigger, 1)[0])
    return inbox.check_ins[0] if inbox.check_ins else None


@pytest.mark.parametrize(
    "expression", ["*/20 8-9 * * MON-FRI", "0 30 8 ? * SUN,SAT", "0 8 1,15 * SUN", "@monthly"]
)
def test_sentry_expects_the_windows_that_the_job_has(sentry, app, expression):
    trigger = Cron(expression, timezone="UTC")
    crontab = first_check_in(sentry(), app, trigger)["monitor_config"]["schedule"]["value"]
    assert list(islice(CronSim(crontab, START), 50)) == windows_of(trigger, 50)


@pytest.mark.parametrize(
    "trigger",
    [Cron("0 0 8 L * ?"), Cron("0 8 * * *", times=3), Cron("0 8 */2 * MON"), Every("90s")],
)
def test_a_schedule_that_sentry_cannot_express_creates_no_monitor(sentry, app, trigger):
    assert "monitor_config" not in first_check_in(sentry(), app, trigger)


def test_an_interval_is_given_in_minutes_and_a_strange_name_gets_a_hash(sentry, app):
    check_in = first_check_in(sentry(), app, Every("2h"), name="报告", timeout="10m")
    assert check_in["monitor_slug"].startswith("job-")
    assert check_in["monitor_config"] == {
        "schedule": {"type": "interval", "value": 120, "unit": "minute"},
        "max_runtime": 11,
    }


@pytest.mark.parametrize(
    ("trigger", "monitors"),
    [
        (Every("10s"), True),
        (Cron("*/5 * * * * *"), True),
        (Every("1h"), False),
        (Every("1h"), ["x"]),
    ],
)
def test_frequent_jobs_and_those_left_out_do_not_check_in(sentry, app, trigger, monitors):
    assert first_check_in(sentry(monitors=monitors), app, trigger) is None


def test_one_name_is_not_taken_for_its_letters():
    with pytest.raises(ConfigError, match="a list of jobs' names"):
        OnbeatIntegration(monitors="report")
