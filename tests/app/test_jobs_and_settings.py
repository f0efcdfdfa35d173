"""`Jobs`, `include` and `configure`: declaring first, and deciding on the scheduler later."""

import inspect
import pickle
from contextvars import ContextVar
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from onbeat import ConfigError, Jobs, Locks, RunFailed, Scheduler, assert_locked, current_run
from onbeat._app.settings import SchedulerOptions
from onbeat.testing import Harness
from onbeat.triggers import Cron

START = datetime(2030, 1, 7, tzinfo=UTC)
module_jobs = Jobs(prefix="module.")


@module_jobs.task
def module_task():
    pass


def including(*jobs, store="memory://", **options):
    app = Scheduler(store, **options)
    app.include(*jobs)
    return app


def states(cluster):
    return [(run.job, run.due.hour, run.state) for run in cluster.runs()]


def test_every_kind_is_prefixed_and_takes_the_schedulers_zone():
    billing, unsent = Jobs(prefix="billing."), [1]
    billing.cron("0 8 * * *", name="report")(lambda: None)
    billing.cron("0 9 * * *", name="in-utc", timezone="UTC")(lambda: None)
    billing.dataflow(
        Cron("0 11 * * *"), fetch=lambda: list(unsent), between=("11:00", "11:30"), name="send"
    )(lambda items: unsent.clear())

    @billing.task
    def charge(cents: int) -> int:
        return cents

    with Harness(including(billing, timezone="Europe/Berlin"), start=START) as cluster:
        assert (charge.name, charge.enqueue(5).result(), charge(6)) == ("billing.charge", 5, 6)
        cluster.advance("12h")
    assert states(cluster)[1:] == [
        ("billing.report", 7, "succeeded"),
        ("billing.in-utc", 9, "succeeded"),
        ("billing.send", 10, "succeeded"),
    ]
    assert unsent == []


def test_modules_refer_to_each_other_whatever_the_order_of_including():
    imports, reports, support, told = Jobs(prefix="i."), Jobs(prefix="r."), Jobs(prefix="s."), []

    @support.task
    def tell(run_id: str):
        told.append(run_id)

    @imports.cron("0 1 * * *")
    def orders():
        pass

    @reports.job(after=orders, on_failure=tell)
    def summary():
        raise OSError

    with Harness(including(reports, support, imports), start=START) as cluster:
        cluster.advance("2h")
    assert told == [cluster.runs("r.summary")[0].id]


def test_a_name_that_lacks_its_prefix_gets_a_hint():
    jobs = Jobs(prefix="a.")
    jobs.cron("0 1 * * *", name="up")(lambda: None)
    jobs.job(after="up", name="down")(lambda: None)
    (warning,) = including(jobs)._registry.unknown_names()
    assert warning.endswith("did you mean 'a.up'?")


def test_what_is_declared_after_including_arrives_with_its_locks():
    jobs, held = Jobs(), []
    app = including(jobs)

    @jobs.lock("above")
    @jobs.cron("0 1 * * *", lock=jobs.lock("option"))
    def report():
        assert_locked("above")
        held.extend(record.name for record in app.locks.records())

    for scheduler in (app, including(jobs)):
        app = scheduler
        with Harness(app, start=START, raise_errors=True) as cluster:
            cluster.advance("2h")
    assert held == ["above", "option"] * 2


def test_a_task_that_is_in_no_scheduler_says_so():
    task = Jobs(prefix="billing.").task(lambda: 1, name="charge")
    assert task() == 1
    with pytest.raises(ConfigError, match=r"<Jobs 'billing\.'> is in no scheduler.*app\.include"):
        task.enqueue()
    assert pickle.loads(pickle.dumps(module_task)) is module_task


def test_a_clash_adds_nothing_and_including_twice_is_harmless():
    jobs = Jobs()
    first, _ = jobs.task(lambda: None, name="a"), jobs.task(lambda: None, name="b")
    app = Scheduler("memory://")
    app.task(lambda: None, name="b")
    with pytest.raises(ConfigError, match="two jobs are named 'b'"):
        app.include(jobs)
    assert app._registry.local_jobs().jobs == ["b"]
    with pytest.raises(ConfigError, match="give a Jobs object"):
        app.include(first)
    assert including(jobs, jobs)._registry.local_jobs().jobs == ["a", "b"]


def test_a_task_goes_to_the_scheduler_in_use_or_else_to_the_last(namespace):
    jobs = Jobs()
    ping = jobs.task(lambda: "pong", name="ping")
    first, second, third = (including(jobs, namespace=f"{namespace}{n}") for n in range(3))
    ping.enqueue()
    assert [len(app.admin.runs()) for app in (first, second, third)] == [0, 0, 1]
    assert first.enqueue_many([ping.prepare()]) == 1
    with Harness(first):
        assert ping.enqueue().result() == "pong"
    with second:
        assert ping.enqueue().result("30s") == "pong"
        with first, pytest.raises(ConfigError, match="several running schedulers"):
            ping.enqueue()
    assert len(second.admin.runs()) == len(third.admin.runs()) == 1
    with pytest.raises(ConfigError, match="belongs to another scheduler"):
        Scheduler("memory://").enqueue_many([ping.prepare()])


def test_configure_takes_every_option_of_the_constructor():
    assert list(SchedulerOptions.__annotations__) == list(inspect.signature(Scheduler).parameters)


def test_what_was_declared_or_taken_earlier_follows_configure(tmp_path):
    app, tenant = Scheduler(), ContextVar("tenant")
    admin, lock = app.admin, app.lock("export")

    @app.lock("above")
    @app.cron("0 8 * * *")
    def report():
        assert_locked("above")

    @app.task
    def echo(text: str) -> str:
        return text * 50

    url = f"sqlite:///{tmp_path / 'late.db'}"
    app.configure(store=url, namespace="late", timezone="Asia/Tokyo")
    app.configure(max_payload=100, carry=iter([tenant]))
    app.configure(workers=2)
    assert app._settings.carry == (tenant,)
    with pytest.raises(ConfigError, match="over the limit of 100"):
        echo.enqueue("x" * 100)
    echo.enqueue("stored")
    assert (admin.namespace, len(admin.runs())) == ("late", 1)
    with lock, Locks(url) as theirs:
        assert [record.name for record in theirs.records()] == ["export"]
    with Harness(app, start=START, raise_errors=True) as cluster:
        with pytest.raises(RunFailed, match="over the limit of 100"):
            echo.enqueue("abc").result()
        cluster.advance("1d")
    assert states(cluster)[-1] == ("report", 23, "succeeded")
    admin.close()
    app.locks.close()


def test_a_wrong_option_changes_nothing():
    app = Scheduler("memory://", workers=3)
    for wrong in ({"timezone": "Mars/Base"}, {"store": "nosuch://"}, {"worker": 1}, {"carry": [1]}):
        with pytest.raises(ConfigError):
            app.configure(workers=9, **wrong)
    assert app._settings.workers == 3


def test_after_first_use_only_the_same_options_are_taken(namespace):
    app = Scheduler()
    task = app.task(lambda: None, name="ping")
    app.configure(store="memory://", namespace=namespace)
    task.enqueue()
    app.configure(store="memory://", namespace=namespace, carry=[], timezone=ZoneInfo("UTC"))
    with pytest.raises(ConfigError, match=r"store= comes too late") as caught:
        app.configure(store="postgresql://shop:hunter2@db/shop")
    assert "hunter2" not in str(caught.value)


def test_locks_can_be_moved_until_their_first_use(namespace):
    app, url = Scheduler("memory://"), f"memory://{namespace}"
    lock = app.lock("export")
    with pytest.raises(ConfigError, match=r"before the first app\.lock"):
        app.configure(locks=Locks(url))
    app.configure(locks=url)
    with lock:
        assert [record.name for record in Locks(url).records()] == ["export"]


def test_arguments_are_rebuilt_and_have_their_defaults():
    app, seen = Scheduler("memory://"), []

    @app.middleware
    def note(run):
        seen.append(run.arguments)
        yield

    @app.task
    def remind(when: datetime, channel: str = "mail"):
        assert current_run().arguments["when"] == when

    app.cron("0 1 * * *", name="report")(lambda: None)
    with Harness(app, start=START, raise_errors=True) as cluster:
        remind.enqueue(START)
        cluster.admin.enqueue("remind", '["2030-01-07T00:00:00Z", "sms"]')
        cluster.advance("1h")
    assert seen == [{"when": START, "channel": "mail"}, {"when": START, "channel": "sms"}, {}]
