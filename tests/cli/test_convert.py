"""Moves real Celery and APScheduler projects, and runs what is printed beside the originals."""

import json
import pickle
import random
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from uuid import uuid4

import pytest
from apscheduler.executors.debug import DebugExecutor
from apscheduler.schedulers.base import STATE_RUNNING, BaseScheduler
from celery import Celery, _state, beat
from celery.signals import before_task_publish

from onbeat._convert.from_apscheduler import read_apscheduler
from onbeat.testing import Harness

# Celery 5.7 gives this warning about tasks of its own.
pytestmark = pytest.mark.filterwarnings("ignore::celery.exceptions.CDeprecationWarning")

GUIDE = Path(__file__).parents[2] / "docs/migrating.md"
# A Friday, far from any change of the clocks.
START = datetime(2100, 1, 1, 0, 0, tzinfo=UTC)
AWKWARD = 'it\'s "x"\n""")\\\nraise SystemExit  # é'

CELERY = f"""
from datetime import timedelta
from celery import Celery
from celery.schedules import crontab

print("loading")
app = Celery("shop", broker="memory://", include=["shop_tasks"])
app.conf.timezone = "Europe/Berlin"
app.conf.beat_schedule = {{
    "first monday": {{
        "task": "shop_tasks.report",
        "schedule": crontab(0, 8, day_of_month="1-7", day_of_week="mon"),
        "args": ("monthly", 3),
    }},
    "import": {{
        "task": "elsewhere.sync",
        "schedule": timedelta(hours=12),
        "kwargs": {{"class": [1.5, None]}},
        "options": {{"queue": "slow", "priority": 3}},
    }},
    {AWKWARD!r}: {{
        "task": "shop_tasks.report",
        "schedule": crontab({{15, 45}}, "22-1/2", "sat-sun"),
        "args": [{AWKWARD!r}],
    }},
}}
"""
CELERY_TASKS = """
from celery.schedules import crontab
from shop_celery import app

@app.task(queue="reports")
def report(*args): ...

@app.on_after_finalize.connect
def add(sender, **_):
    sender.add_periodic_task(crontab(30, 7, 0), report.s("weekly"), name="app")
"""


def load(write, result, name="converted"):
    write(f"{name}.py", result.out)
    invalidate_caches()
    return import_module(name).app


@pytest.fixture
def sent(monkeypatch):
    """The messages that Celery publishes, each with the time that the test has set."""
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE", raising=False)
    monkeypatch.setattr(_state._tls, "current_app", _state._tls.current_app)

    class Sent(list):
        def note(self, sender, body, routing_key, properties, **_):
            self.append(
                (
                    self.clock(),
                    sender,
                    list(body[0]),
                    body[1],
                    routing_key,
                    properties.get("priority"),
                )
            )

    messages = Sent()
    before_task_publish.connect(messages.note)
    yield messages
    before_task_publish.disconnect(messages.note)


def run_beat(app, sent, start, end):
    now = start
    app.now = lambda: now.astimezone(app.timezone)
    sent.clock = lambda: now
    scheduler = beat.Scheduler(app)
    while now <= end:
        for entry in list(scheduler.schedule.values()):
            if entry.is_due().is_due:
                scheduler.apply_async(entry)
        now += timedelta(minutes=15)


def test_a_celery_project_sends_the_same_messages_at_the_same_times(onbeat, write, sent):
    write("shop_celery.py", CELERY)
    write("shop_tasks.py", CELERY_TASKS)
    result = onbeat("convert", "--celery", "shop_celery:app")
    assert result.status == 0, result.err
    assert "converted 4 schedules" in result.err
    assert not sent
    with Harness(load(write, result), start=START, nodes=2) as cluster:
        sent.clock = lambda: cluster.now
        cluster.advance("12d")
        assert not cluster.errors
    ours = sorted(sent, key=str)
    sent.clear()
    run_beat(sys.modules["shop_celery"].app, sent, START, START + timedelta(days=12))
    assert ours == sorted(sent, key=str)
    monthly = [(time, queue) for time, _, args, _, queue, _ in ours if args == ["monthly", 3]]
    assert monthly == [(datetime(2100, 1, 4, 7, tzinfo=UTC), "reports")]
    assert len(ours) == 1 + 24 + 16 + 2


def test_what_celery_cannot_hand_over_is_listed(onbeat, write, sent, folder):
    write(
        "odd.py",
        """
from celery import Celery, beat, schedules
class Custom(schedules.schedule): ...
app = Celery(broker="memory://", backend="db+sqlite:///results.db")
app.conf.beat_schedule = {
    "custom": {"task": "a", "schedule": Custom(5)},
    "lazy": {"task": "a", "schedule": 5, "args": [beat.BeatLazyFunc(str, "secret")]},
    "no task": {"schedule": 5},
    "rounded": {"task": "a", "schedule": 90 * 60, "relative": True},
}
""",
    )
    result = onbeat("convert", "--celery", "odd")
    assert result.status == 1
    for text in (result.out, result.err):
        assert "'custom': onbeat has no trigger for a Custom schedule" in text
        assert "'lazy': an argument is a BeatLazyFunc" in text
        assert "'no task': reading it raised KeyError" in text
        assert "only Celery fires at" in text
        assert "secret" not in text
    with Harness(load(write, result)) as cluster:
        assert {job.name for job in cluster.admin.jobs()} == {"rounded", "celery.backend_cleanup"}
    assert not (folder / "results.db").exists()


def test_an_unnamed_entry_keeps_its_arguments_out_of_its_name(onbeat, write, sent):
    write(
        "unnamed.py",
        """
from celery import Celery
app = Celery(broker="memory://")
app.conf.beat_schedule = {"sync (all)": {"task": "sync", "schedule": 5}}
for account in (1, 2):
    app.add_periodic_task(5, app.signature("sync", ["hidden", account]))
app.add_periodic_task(5, app.signature("first", ["hidden"]) | app.signature("second"))
""",
    )
    result = onbeat("convert", "--celery", "unnamed")
    assert "hidden" not in result.err
    with Harness(load(write, result)) as cluster:
        assert {job.name for job in cluster.admin.jobs()} == {"sync (all)", "sync", "sync-2"}


WORK = """
calls = []
clock = None
def note(*args, **kwargs): calls.append((clock(), args, kwargs))
async def app(): note("async")
"""
APSCHEDULER = f"""
import datetime, decimal
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.combining import OrTrigger
from apscheduler.triggers.cron import CronTrigger
import work

scheduler = BackgroundScheduler(timezone="America/New_York", jobstores={{"db": STORE}})
def add(name, *trigger, **fields):
    scheduler.add_job(work.note, *trigger, id=name, args=[name], **fields)

add("monday is 0", "cron", day_of_week=0, hour=9)
add("both days", "cron", day="1-7", day_of_week="1-2", hour=8, timezone="Asia/Tokyo")
add("positions", "cron", day="2nd fri,last sun,last,3", hour="*/12")
add("years", "cron", year="2100,2102", day="2-9", day_of_week="sat")
add("ends", "cron", year=2100, hour=1, end_date="2100-01-03 01:00:00")
add("interval", "interval", hours=31, start_date="2099-12-30 05:00:00")
add("steps", "calendarinterval", weeks=2, hour=6, start_date="2100-01-02")
add("either", OrTrigger([CronTrigger(day=5, timezone="UTC"), CronTrigger(day=6, timezone="UTC")]))
add("paused", "cron", hour=3, next_run_time=None)
add({AWKWARD!r}, "date", run_date="2100-01-09 12:00:00", kwargs={{
    "sum": decimal.Decimal("1.10"), "not a name": (datetime.date(2030, 1, 2), {{b"x"}})
}})
scheduler.start()
"""
SQL_STORE = '{"type": "sqlalchemy", "url": "sqlite:///jobs.db"}'


class Stepped(BaseScheduler):
    """The real scheduler, which looks for due jobs only when the test tells it to."""

    def shutdown(self, wait=True):
        super().shutdown(wait)

    def wakeup(self): ...


def store_jobs(store):
    scheduler = Stepped(timezone="Europe/Berlin", jobstores={"default": eval(store)})
    scheduler.start(paused=True)
    for name in ("stored", "stored and paused"):
        scheduler.add_job(
            "work:note",
            "cron",
            day_of_week="4,6",
            hour=7,
            start_date=START,
            id=name,
            args=[name],
            kwargs={"user": 7},
        )
    scheduler.pause_job("stored and paused")
    scheduler.shutdown()


def run_apscheduler(original, store, work, monkeypatch, end):
    now = START

    class Frozen(datetime):
        @classmethod
        def now(cls, tz=None):
            return now.astimezone(tz)

    for module in ("apscheduler.schedulers.base", "apscheduler.executors.base"):
        monkeypatch.setattr(f"{module}.datetime", Frozen)
    work.clock = lambda: now
    scheduler = Stepped(
        timezone="UTC", jobstores={"db": eval(store)}, executors={"default": DebugExecutor()}
    )
    for job in original.get_jobs():
        paused = {"next_run_time": None} if hasattr(job, "next_run_time") else {}
        scheduler.add_job(job.func, job.trigger, job.args, job.kwargs, **paused)
    scheduler.start()
    assert scheduler.state == STATE_RUNNING
    while now <= end:
        now += timedelta(seconds=scheduler._process_jobs())
    scheduler.shutdown()


@pytest.fixture
def work(onbeat, write, folder, monkeypatch):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE", raising=False)
    write("work.py", WORK)
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    return import_module("work")


@pytest.mark.parametrize("kind", ["sql", pytest.param("redis", marks=pytest.mark.server)])
def test_an_apscheduler_project_makes_the_same_calls_at_the_same_times(
    onbeat, write, work, monkeypatch, request, kind
):
    store = SQL_STORE
    if kind == "redis":
        server, key = request.getfixturevalue("redis_server"), uuid4().hex
        store = repr(
            {
                "type": "redis",
                "host": "127.0.0.1",
                "port": server.port,
                "password": server.password,
                "jobs_key": key,
                "run_times_key": f"{key}.times",
            }
        )
    store_jobs(store)
    write("plan.py", APSCHEDULER.replace("STORE", store))
    result = onbeat("convert", "--apscheduler", "plan:scheduler")
    assert result.status == 0, result.err
    assert "converted 12 schedules" in result.err
    assert "2 switched off" in result.err
    assert "APScheduler starts when plan is loaded" in result.err
    original = sys.modules["plan"].scheduler
    assert not original.running
    with Harness(load(write, result), start=START, nodes=2) as cluster:
        work.clock = lambda: cluster.now
        cluster.advance("33d")
        ours = sorted(work.calls, key=str)
        cluster.admin.run_now("stored and paused")
        cluster.advance(0)
        assert work.calls[-1][1:] == (("stored and paused",), {"user": 7})
    work.calls.clear()
    run_apscheduler(original, store, work, monkeypatch, START + timedelta(days=33))
    assert ours == sorted(work.calls, key=str)
    assert len({args for _, args, _ in ours}) == 10


def scheduler_module(lines="", store='{"type": "memory"}'):
    return (
        "from apscheduler.schedulers.blocking import BlockingScheduler\nimport work\n"
        f"stores = {{'default': {store}}}\n"
        "scheduler = BlockingScheduler(timezone='Europe/Berlin', jobstores=stores)\n"
        f"{lines}\nscheduler.start()\n"
    )


def test_a_job_store_is_left_as_it_was(onbeat, write, work, folder):
    store_jobs(SQL_STORE)
    with closing(sqlite3.connect("jobs.db")) as database, database:
        state = pickle.loads(
            database.execute("select job_state from apscheduler_jobs").fetchone()[0]
        )
        rows = [
            ("corrupt", b"?"),
            ("gone", pickle.dumps(state | {"id": "gone", "func": "work:gone"})),
        ]
        database.executemany("insert into apscheduler_jobs values (?, 1, ?)", rows)
    before = (folder / "jobs.db").read_bytes()
    write("plan.py", scheduler_module("scheduler.add_job(work.note)", SQL_STORE))
    result = onbeat("convert", "--apscheduler", "plan")
    assert result.status == 1
    assert "not converted: 'corrupt'" in result.err
    assert "not converted: 'gone'" in result.err
    assert "'note' differs: it has no time left" in result.err
    assert (folder / "jobs.db").read_bytes() == before
    assert not work.calls


@pytest.mark.parametrize("exists", [False, True])
def test_no_file_or_table_is_created(onbeat, write, work, folder, exists):
    write("plan.py", scheduler_module(store=SQL_STORE))
    if exists:
        write("jobs.db")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = onbeat("convert", "--apscheduler", "plan")
    assert result.status == 1
    assert "no schedule was found" in result.err
    assert ("has no table" if exists else "there is no file") in result.err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_job_with_no_id_is_not_doubled_by_its_stored_copy(onbeat, write, work):
    earlier = Stepped(timezone="Europe/Berlin", jobstores={"default": eval(SQL_STORE)})
    earlier.start(paused=True)
    earlier.add_job(work.note, "interval", hours=1, args=[1])
    earlier.shutdown()
    lines = "for n in (1, 2): scheduler.add_job(work.note, 'interval', hours=1, args=[n])"
    write("plan.py", scheduler_module(lines, SQL_STORE))
    result = onbeat("convert", "--apscheduler", "plan")
    assert re.findall(r"note\((\d)\)", result.out) == ["1", "2"]
    assert "only the stored one was converted" in result.err


def test_apschedulers_first_and_last_runs(onbeat, write, work):
    lines = """
from datetime import datetime
scheduler.add_job(work.note, "cron", hour=6, id="at once", next_run_time=datetime(2020, 1, 1))
scheduler.add_job(work.note, "interval", hours=1, id="ended", end_date="2020-01-01")
scheduler.add_job(work.note, "interval", hours=1, id="later", jitter=5, next_run_time="2100-01-01")
"""
    write("plan.py", scheduler_module(lines) + "scheduler.shutdown()")
    result = onbeat("convert", "--apscheduler", "plan")
    assert result.status == 0, result.err
    assert "'at once' differs: the run that was due at 2020-01-01 00:00:00+01:00" in result.err
    assert "'ended' differs: it has no time left" in result.err
    assert "start='2099-12-31T23:00:00Z'" in result.out


@pytest.mark.matrix
def test_apschedulers_jobs_may_use_djangos_models(write, folder, monkeypatch):
    write("site_settings.py", "INSTALLED_APPS = ['django.contrib.contenttypes']")
    write("work.py", "import django.contrib.contenttypes.models\ndef note(): ...")
    write("plan.py", scheduler_module("scheduler.add_job(work.note, 'cron', hour=1)"))
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "site_settings")
    command = [sys.executable, "-m", "onbeat", "convert", "--apscheduler", "plan"]
    write("converted.py", subprocess.check_output(command, text=True))
    subprocess.run([sys.executable, "-c", "import converted"], check=True)


def test_apschedulers_options_and_differences(onbeat, write, work):
    lines = """
scheduler.add_job(work.app, "interval", hours=1, jitter=5, max_instances=3,
    coalesce=False, misfire_grace_time=None)
scheduler.add_job(work.note, "cron", month=10, day="last sun", hour=2, minute=30, id="repeated")
scheduler.add_job(work.note, "cron", week="*/2", id="weeks")
scheduler.add_job(lambda: 1, "cron", hour=1, id="lambda")
"""
    write("plan.py", scheduler_module(lines))
    result = onbeat("convert", "--apscheduler", "plan.py")
    assert "'weeks': onbeat's cron has no week of the year" in result.err
    assert "'lambda': its function cannot be imported" in result.err
    assert re.search(
        r"'repeated' differs: .* only APScheduler fires at \S+ 02:30:00\+01:00", result.err
    )
    assert 'missed="all",overlap="allow",concurrency=3,jitter=5' in "".join(result.out.split())
    with Harness(load(write, result)) as cluster:
        work.clock = lambda: None
        cluster.advance("90m")
    assert (None, ("async",), {}) in work.calls


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give one of"),
        (["--celery", "work", "--apscheduler", "work"], "give one of"),
        (["--celery", "work:note"], "is not a Celery object"),
        (["--celery", "my-app.py"], "rename"),
        (["--apscheduler", "absent:scheduler"], "there is no module 'absent'"),
    ],
)
def test_a_wrong_target_is_refused(onbeat, work, write, arguments, message):
    write("my-app.py", "from celery import Celery\napp = Celery(set_as_current=False)")
    assert message in onbeat("convert", *arguments).refusal()


SETTINGS = """
SECRET_KEY = "x"
INSTALLED_APPS = ["django_celery_beat", "onbeat.integrations.django"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.db"}}
TIME_ZONE = "UTC"
"""
ROWS = """
import django; django.setup()
from datetime import UTC, datetime
from django.core.management import call_command
from django_celery_beat.models import *
call_command("migrate", "django_celery_beat", verbosity=0)
def day(number): return datetime(2100, 1, number, tzinfo=UTC)
def add(name, **fields): PeriodicTask.objects.create(name=name, task=name, **fields)
def cron(**fields): return CrontabSchedule.objects.create(minute="0", hour="8", **fields)
add("monday", crontab=cron(day_of_month="1-7", day_of_week="1", timezone="Asia/Tokyo"),
    args='[1, "a"]', kwargs='{"b": true}', queue="q")
add("bounded", crontab=cron(), start_time=day(3), expires=day(5))
add("once", crontab=cron(), start_time=day(6), one_off=True)
add("off", crontab=cron(), enabled=False)
add("interval", interval=IntervalSchedule.objects.create(every=4, period="days"),
    last_run_at=day(1))
add("clocked", clocked=ClockedSchedule.objects.create(clocked_time=day(2)), one_off=True)
add("expires first", interval=IntervalSchedule.objects.create(every=7, period="days"),
    last_run_at=day(1), expires=day(8))
add("broken", crontab=cron(), args="[oops")
add("sun", solar=SolarSchedule.objects.create(event="sunset", latitude=1, longitude=1))
"""
REPLAY = """
import django; django.setup()
import json
from datetime import UTC, datetime
from celery.signals import before_task_publish
from onbeat._convert.from_apscheduler import read_apscheduler
from onbeat.testing import Harness
from converted import app
@before_task_publish.connect
def note(sender, body, routing_key, **_):
    print(json.dumps([f"{cluster.now:%d %H:%M}", sender, *body[:2], routing_key]))
with Harness(app, start=datetime(2100, 1, 1, tzinfo=UTC)) as cluster:
    cluster.advance("9d")
    assert not cluster.errors
    assert cluster.admin.job("off").schedule == "on request"
"""


@pytest.mark.matrix
@pytest.mark.skipif(
    not find_spec("django_celery_beat"), reason="it is installed with Django 5 only"
)
def test_the_tables_of_django_celery_beat(write, folder, monkeypatch):
    def python(*arguments, status=0):
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

    write("proj/__init__.py", "from proj.celery import app as celery_app")
    write("proj/celery.py", "from celery import Celery\napp = Celery('proj', broker='memory://')")
    write("proj/settings.py", SETTINGS)
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "proj.settings")
    python("-c", ROWS)
    before = (folder / "site.db").read_bytes()
    done = python("-m", "django", "onbeat", "convert", "--django-celery-beat", status=1)
    assert "1 with differences, 2 switched off, 2 not converted" in done.stderr
    assert python("-m", "onbeat", "convert", "--django-celery-beat", status=1).stdout == done.stdout
    assert (folder / "site.db").read_bytes() == before
    write("converted.py", done.stdout)
    assert list(map(json.loads, python("-c", REPLAY).stdout.splitlines())) == [
        ["02 00:00", "clocked", [], {}, "celery"],
        ["03 08:00", "bounded", [], {}, "celery"],
        ["03 23:00", "monday", [1, "a"], {"b": True}, "q"],
        ["04 08:00", "bounded", [], {}, "celery"],
        ["05 00:00", "interval", [], {}, "celery"],
        ["06 08:00", "once", [], {}, "celery"],
        ["09 00:00", "interval", [], {}, "celery"],
    ]


def test_the_guide_hands_each_window_over_once(onbeat, write, sent, folder):
    section = GUIDE.read_text().partition("## Coming from Celery")[2].partition("\n## ")[0]
    celery_file, first_step, second_step = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    write("proj/__init__.py")
    write(
        "proj/celery.py",
        celery_file.replace('Celery("proj")', 'Celery("proj", broker="memory://")'),
    )
    write("first_step.py", first_step)
    write("second_step.py", second_step)
    write("reports.py", "built = []\ndef build(kind): built.append(kind)")
    assert "0 8 1-7 * MON" in onbeat("convert", "--celery", "proj.celery:app").out
    celery_app = sys.modules["proj.celery"].app
    assert isinstance(celery_app, Celery)
    # Beat sends May's report, and is stopped. No node is up at 08:00 on 3 June either.
    run_beat(celery_app, sent, datetime(2030, 5, 6, tzinfo=UTC), datetime(2030, 5, 7, tzinfo=UTC))
    with Harness(
        import_module("first_step").app, start=datetime(2030, 5, 1, tzinfo=UTC), nodes=1
    ) as cluster:
        sent.clock = lambda: cluster.now
        cluster.advance_to(datetime(2030, 6, 3, 5, 59, tzinfo=UTC))
        cluster.stop(cluster.nodes[0])
        cluster.advance("11m")
        cluster.add_node()
        cluster.advance("29d")
        assert [f"{each[0]:%m-%d %H:%M}" for each in sent] == [
            "05-06 06:00",
            "06-03 06:10",
            "07-01 06:00",
        ]
        assert all(each[1:] == sent[0][1:] for each in sent)
        cluster.stop(cluster.nodes[0])
        cluster.add_node(import_module("second_step").app)
        cluster.advance("35d")
        assert not cluster.errors
    assert (len(sent), sys.modules["reports"].built) == (3, ["monthly"])


def test_random_apscheduler_crons_keep_their_times():
    chance, scheduler = random.Random(26), Stepped(timezone="Asia/Tokyo")

    def field(low, high):
        first, last = sorted(chance.randint(low, high) for _ in range(2))
        step = chance.randint(1, max(1, last - first))
        forms = ["*", "*", first, f"{first},{last}", f"{first}-{last}", f"*/{step}"]
        return chance.choice(forms + [f"{first}-{last}/{step}", f"{first}/{step}"] * (first < last))

    for _ in range(60):
        scheduler.add_job(
            json.dumps,
            "cron",
            args=[1],
            month=field(1, 12),
            day=chance.choice([field(1, 28), field(1, 28), "last", "2nd mon,last sun,9"]),
            day_of_week=chance.choice([field(0, 6), "mon-fri"]),
            hour=field(0, 23),
            minute=field(0, 59),
            second=chance.choice([0, field(0, 59)]),
        )
    conversion = read_apscheduler(scheduler, "json", START, starts=False)
    assert (len(conversion.entries), conversion.failures) == (60, [])
    assert [
        text for each in conversion.entries for text in each.differences if "only" in text
    ] == []
