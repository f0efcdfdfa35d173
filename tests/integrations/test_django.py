"""A real Django project, through `manage.py`."""

import json
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from onbeat import Admin
from tests.locks.test_sql_java import sql
from tests.support import format_1
from tests.support.servers import HOST, PgBouncer, PostgresServer
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

MANAGE = Path(__file__).with_name("project") / "manage.py"
IN_TRANSACTIONS = """
from asgiref.sync import async_to_sync
from django.db import connection, transaction
from ledger.jobs import app, write
from ledger.models import Entry

def pending():
    return sorted(run.key for run in app.admin.runs(state="pending"))

write.using(key="outside").enqueue("")
with transaction.atomic():
    write.using(key="kept").enqueue("")
    assert pending() == ["outside"], "it is visible before the commit"
    try:
        with transaction.atomic():
            write.using(key="inner").enqueue("")
            write.cancel("outside")
            raise KeyError
    except KeyError:
        pass
    app.enqueue_many([write.using(key="bulk").prepare("")])
with transaction.atomic():
    Entry.objects.create(text="undone")
    write.using(key="undone").enqueue("")
    transaction.set_rollback(True)

async def place():
    await Entry.objects.acreate(text="undone")
    await write.using(key="awaited").aenqueue("")
    await write.using(key="named", connection=connection).aenqueue("")
    assert await write.acancel("kept")

with transaction.atomic():
    async_to_sync(place)()
    transaction.set_rollback(True)
print(pending(), Entry.objects.count())
"""


def database_at(url, **more):
    parts = urlsplit(url)
    if parts.scheme == "sqlite":
        options = {"transaction_mode": "IMMEDIATE"}
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": parts.path[1:], "OPTIONS": options}
    return {
        "ENGINE": f"django.db.backends.{parts.scheme}",
        "NAME": parts.path[1:],
        "USER": parts.username,
        "PASSWORD": unquote(parts.password),
        "HOST": parts.hostname,
        "PORT": parts.port,
        **more,
    }


@pytest.fixture
def project(launch):
    def configure(url, settings=(), **database):
        given = json.dumps(
            {"DATABASES": {"default": database_at(url, **database)}, **dict(settings)}
        )
        return lambda *words: launch(MANAGE, *words, PROJECT_SETTINGS=given)

    return configure


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/shop.db"


@pytest.mark.matrix
@pytest.mark.parametrize("store_url", ["sqlite", "postgresql", "mysql"], indirect=True)
def test_an_enqueue_joins_the_atomic_block_and_no_other_command_starts_a_node(
    project, store_url, sql_server
):
    url = sql_server.create_database() if sql_server else store_url
    manage = project(url)
    manage("migrate", "--run-syncdb").finished()
    output = manage("shell", "-c", IN_TRANSACTIONS).finished()
    assert output.splitlines()[-1] == "['bulk', 'kept', 'outside'] 0"
    assert len(json.loads(manage("onbeat", "runs", "--json").finished())) == 3
    with Admin(url) as admin:
        assert admin.nodes(ended=True) == []


@pytest.mark.matrix
@pytest.mark.parametrize(
    "database",
    [{}, {"CONN_MAX_AGE": None}, {"OPTIONS": {"pool": {"max_size": 12}}}],
    ids=["per run", "persistent", "pooled"],
)
def test_connections_stay_bounded_and_survive_a_restart(project, database):
    runs = 500 if database.get("CONN_MAX_AGE", 0) is None else 60
    with PostgresServer() as server, Admin(server.url) as admin:
        settings = {"ONBEAT": {"WORKERS": 4, "ASYNC_WORKERS": 4}}
        application = {"application_name": "orm"} | database.get("OPTIONS", {})
        checks = {"CONN_HEALTH_CHECKS": "pool" in application}
        manage = project(server.url, settings, **database | checks | {"OPTIONS": application})
        manage("migrate", "--run-syncdb").finished()
        node = manage("onbeat", "run", "--log-level=warning")
        wait_for(admin.jobs, "the node's jobs")

        def work(count, expected):
            for task in ("write", "awrite") * count:
                admin.enqueue(task, '["x"]')
            peak = 0
            with server.connect() as connection:
                connection.autocommit = True

                def entries():
                    nonlocal peak
                    connected = "SELECT count(*) FROM pg_stat_activity WHERE datname IS NOT NULL"
                    peak = max(peak, connection.execute(connected).fetchone()[0])
                    return connection.execute("SELECT count(*) FROM ledger_entry").fetchone()[0]

                wait_for(lambda: entries() >= expected, "the runs", timeout=120)
                wait_for(lambda: not admin.runs(state="running"), "their outcomes")
            return peak

        assert work(runs, 2 * runs) <= 30
        server.stop()
        server.start()
        admin.close()
        work(5, 2 * runs + 10)
        assert admin.runs(state="failed") == []
        node.terminate()
        node.finished()


@pytest.mark.matrix
def test_isolated_runs_and_dataflow_threads_have_connections_of_their_own(project, postgres):
    url = postgres.create_database()
    manage = project(url, {"ONBEAT": {"WORKERS": 1}}, CONN_MAX_AGE=None)
    manage("migrate", "--run-syncdb").finished()
    node = manage("onbeat", "run", "--processes", "1")
    node.wait_for_log("joined")
    with Admin(url) as admin, postgres.connect(url) as connection:
        connection.autocommit = True

        def result(run_id):
            wait_for(lambda: admin.run(run_id).finished, "the run")
            assert admin.run(run_id).state == "succeeded", admin.run(run_id).error
            return admin.run(run_id).result

        before, apart, after = (result(admin.enqueue(task)) for task in ("here", "apart", "here"))
        assert before == after != apart
        admin.run_now("flow")
        wait_for(lambda: admin.runs(job="flow", state="succeeded"), "the dataflow")
        assert connection.execute("SELECT count(*) FROM ledger_entry").fetchone() == (20,)
        theirs = "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'INSERT INTO \"ledger%'"
        # The run's own thread is one of the four, and keeps its connection.
        wait_for(lambda: connection.execute(theirs).fetchone() <= (1,), "the others' connections")


@pytest.mark.matrix
def test_djangos_tests_use_the_test_database_and_leave_the_real_one_alone(
    project, postgres, tmp_path
):
    (tmp_path / "test_ledger.py").write_text(
        "from django.test import TransactionTestCase\n"
        "from ledger.jobs import app, write\n"
        "from ledger.models import Entry\n"
        "class Test(TransactionTestCase):\n"
        "    def test(self):\n"
        "        with app:\n"
        "            write.enqueue('x').result('30s')\n"
        "        assert Entry.objects.count() == 1\n"
    )
    url = postgres.create_database()
    assert "Ran 1 test" in project(url)("test", "--noinput", str(tmp_path)).finished()
    with postgres.connect(url) as connection:
        tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
        assert connection.execute(tables).fetchall() == []


@pytest.mark.matrix
def test_djangos_tests_leave_a_separate_store_alone(project, sqlite_url, tmp_path):
    (tmp_path / "test_ledger.py").write_text(
        "from django.test import SimpleTestCase\n"
        "from ledger.jobs import write\n"
        "class Test(SimpleTestCase):\n"
        "    def test(self):\n"
        "        assert write.enqueue('x').status() == 'pending'\n"
    )
    manage = project(sqlite_url, {"ONBEAT": {"STORE": f"sqlite:///{tmp_path}/real.db"}})
    assert "Ran 1 test" in manage("test", str(tmp_path)).finished()
    assert not (tmp_path / "real.db").exists()


def test_djangos_error_reports_show_no_url(project, sqlite_url):
    urls = {"STORE": "redis://:hunter2@127.0.0.1", "alerts": ["json://127.0.0.1/hunter2"]}
    code = (
        "from django.views.debug import ExceptionReporter as R; r = R(None, None, None, None); "
        "print(r.get_traceback_text(), r.get_traceback_html())"
    )
    report = project(sqlite_url, {"ONBEAT": urls})("shell", "-c", code).finished()
    assert "'STORE': '***'" in report
    assert "hunter2" not in report


def test_check_lists_the_discovered_jobs_and_opens_no_store(project, sqlite_url, tmp_path):
    manage = project(sqlite_url)
    jobs = json.loads(manage("onbeat", "check", "--json").finished())
    assert {job["name"] for job in jobs} == {
        "write",
        "awrite",
        "here",
        "apart",
        "flow",
        "books.tenant",
    }
    assert not (tmp_path / "shop.db").exists()


@pytest.mark.parametrize(
    ("onbeat", "remedy"),
    [
        ({"WORKER": 8}, "did you mean WORKERS?"),
        ({"DATABASE": "jobs"}, "DATABASES has no 'jobs'"),
        ({"CARRY": ["ledger.tasks.absent"]}, "give the dotted paths of ContextVars"),
        ({"DATABASE": "default", "STORE": "memory://"}, "remove one"),
    ],
)
@pytest.mark.matrix
def test_a_mistake_in_the_settings_has_a_remedy(project, sqlite_url, onbeat, remedy):
    assert remedy in project(sqlite_url, {"ONBEAT": onbeat})("check").finished(1)


IN_A_SNAPSHOT = """
import time
from threading import Event
from django.db import connection, transaction
from ledger.jobs import app
from onbeat.triggers import Cron

started, go = Event(), Event()
bill = app.task(lambda: started.set() or go.wait(60), name="bill")
bill.schedule(Cron("0 0 29 2 *"), key="a")

def is_planned():
    cursor = connection.cursor()
    cursor.execute("SELECT wake_at FROM onbeat_jobs WHERE key = 'a'")
    return cursor.fetchone()[0] > (time.time() + 10) * 1000

with app:
    handle = bill.using(key="a").enqueue()
    assert started.wait(60)
    # If the planner wrote the schedule after the snapshot, PostgreSQL would refuse to delete it.
    while not is_planned():
        time.sleep(0.01)
    with transaction.atomic():
        connection.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        go.set()
        handle.result(60)
        bill.unschedule("a")
"""


@pytest.mark.matrix
def test_unschedule_gives_up_on_a_run_that_only_the_snapshot_still_has(project, postgres):
    manage = project(postgres.create_database())
    assert "roll back, and unschedule again" in manage("shell", "-c", IN_A_SNAPSHOT).finished(1)


@pytest.mark.matrix
def test_the_default_namespace_belongs_to_the_first_project(project, sqlite_url):
    start = "shell", "-c", "from ledger.jobs import app; app.start(); app.stop()"
    project(sqlite_url, {"ROOT_URLCONF": "shop.urls"})(*start).finished()
    project(sqlite_url, {"ROOT_URLCONF": "shop.api.urls"})(*start).finished()
    refusal = project(sqlite_url, {"ROOT_URLCONF": "blog.urls"})(*start).finished(1)
    assert "belongs to the application 'shop', and this is 'blog'" in refusal


def test_sqlites_default_transactions_draw_a_warning(project, sqlite_url):
    plain = {"default": database_at(sqlite_url) | {"OPTIONS": {}}}
    assert "onbeat.W001" in project(sqlite_url, {"DATABASES": plain})("check").finished()


WITH_AN_EXPIRED_TOKEN = """
import os, pathlib
from django.db import connection
from ledger.jobs import app, write
from onbeat import StoreError

write.enqueue("first")
connection.cursor().execute(os.environ["ROTATION"])
(token := pathlib.Path(connection.settings_dict["OPTIONS"]["token_file"])).unlink()
app.admin.close()
try:
    write.enqueue("without a token")
except StoreError as error:
    print(error)
token.write_text("second-token")
write.enqueue("second")
assert app.lock("report").try_acquire()
"""


@pytest.mark.matrix
@pytest.mark.parametrize(
    "step", ["parameters", pytest.param("connection", marks=pytest.mark.matrix)]
)
@pytest.mark.parametrize("store_url", ["postgresql", "mysql"], indirect=True)
def test_a_backend_that_makes_a_password_for_each_connection(
    launch, store_url, sql_server, step, namespace, tmp_path
):
    url = sql_server.create_database()
    database = database_at(url, USER=namespace, PASSWORD="")
    if store_url.startswith("mysql"):
        account = f"{namespace}@'{HOST}'"
        setting = f"USER {account} IDENTIFIED BY"
        sql(url, f"CREATE {setting} 'first-token'", f"GRANT ALL ON *.* TO {account}")
    else:
        setting = f"ROLE {namespace} LOGIN SUPERUSER PASSWORD"
        sql(url, f"CREATE {setting} 'first-token'")
    (token := tmp_path / "token").write_text("first-token")
    ours = database | {"ENGINE": "tokens", "OPTIONS": {"token_file": str(token)}}
    manage = partial(
        launch,
        MANAGE,
        PROJECT_SETTINGS=json.dumps({"DATABASES": {"default": ours}}),
        STOCK_BACKEND=database["ENGINE"],
        TOKEN_STEP=step,
        ROTATION=f"ALTER {setting} 'second-token'",
    )
    output = manage("shell", "-c", WITH_AN_EXPIRED_TOKEN).finished()
    assert "no password was made: FileNotFoundError" in output
    assert len(json.loads(manage("onbeat", "runs", "--json").finished())) == 2


@pytest.mark.matrix
@pytest.mark.parametrize("store_url", ["sqlite", "postgresql"], indirect=True)
def test_migrate_upgrades_the_store_but_does_not_fail_for_old_nodes(project, store_url, sql_server):
    url, node = sql_server.create_database() if sql_server else store_url, format_1.old_node()
    format_1.create(url, "default", node)
    assert node.id in project(url)("migrate").finished()
    format_1.stop(url, "default", node)
    project(url)("migrate").finished()
    with Admin(url) as admin:
        assert [each.state for each in admin.nodes(ended=True)] == ["left"]


@pytest.mark.matrix
def test_migrate_creates_every_table_as_the_assumed_role_through_a_pooler(
    project, postgres, namespace
):
    url = postgres.create_database()
    sql(url, f"CREATE ROLE {namespace}", f"GRANT ALL ON SCHEMA public TO {namespace}")
    with PgBouncer(postgres, pool_size=5) as pooler:
        project(pooler.before(url), OPTIONS={"assume_role": namespace})("migrate").finished()
    owners = dict(sql(url, "SELECT tablename, tableowner FROM pg_tables"))
    assert owners["onbeat_runs"] == owners["shedlock"] == namespace


@pytest.mark.parametrize(
    ("first_line", "status"), [("", 0), ("from onbeat.integrations.django import app", 1)]
)
def test_only_another_queues_tasks_py_may_fail_to_import(
    project, sqlite_url, tmp_path, first_line, status
):
    (tmp_path / "older").mkdir()
    (tmp_path / "older/tasks.py").write_text(f"{first_line}\nfrom absent_queue import shared_task")
    manage = project(sqlite_url, {"INSTALLED_APPS": ["onbeat.integrations.django", "older"]})
    assert "absent_queue" in manage("check", f"--pythonpath={tmp_path}").finished(status)
