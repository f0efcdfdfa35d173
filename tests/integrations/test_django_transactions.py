"""Rollbacks, a run's transaction and test runners, in a real Django project."""

import json
import os
import sys
from pathlib import Path

import pytest

from onbeat import Admin, Locks
from tests.integrations.test_django import MANAGE, database_at

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SQL = pytest.mark.parametrize("store_url", ["sqlite", "postgresql", "mysql"], indirect=True)


@pytest.fixture
def own_url(store_url, sql_server):
    return sql_server.create_database() if sql_server else store_url


@pytest.fixture
def local(tmp_path):
    return lambda name: f"sqlite:///{tmp_path}/{name}.db"


@pytest.fixture
def start(launch, local):
    def with_settings(*arguments, default=None, onbeat=(), **settings):
        databases = {
            "default": default or local("shop"),
            "other": local("other"),
            "jobs": local("jobs"),
        }
        settings["DATABASES"] = {
            alias: database_at(url) | {"CONN_MAX_AGE": None} for alias, url in databases.items()
        }
        return launch(
            *arguments,
            PROJECT_SETTINGS=json.dumps(settings | {"ONBEAT": dict(onbeat)}),
            DJANGO_SETTINGS_MODULE="config.settings",
            PYTHONPATH=os.pathsep.join([str(ROOT), str(MANAGE.parent), *sys.path]),
        ).finished()

    return with_settings


@pytest.fixture
def passes(start):
    """Run scenarios as production would, outside Django's test environment."""

    def run(name, **settings):
        code = (
            "import unittest; from django.core.management import call_command\n"
            "for alias in 'default', 'other':\n"
            "    call_command('migrate', run_syncdb=True, database=alias, verbosity=0)\n"
            f"unittest.main(None, argv=['', 'scenarios.{name}'])"
        )
        assert "\nOK" in start(MANAGE, "shell", "-c", code, **settings)

    return run


@pytest.mark.matrix
@SQL
def test_a_rollback_undoes_it_in_the_projects_database(passes, own_url):
    passes("rollbacks", default=own_url)


@pytest.mark.matrix
@pytest.mark.parametrize("store_url", ["sqlite", "redis"], indirect=True)
def test_a_rollback_undoes_it_in_a_separate_store(passes, store_url, namespace):
    passes("rollbacks", onbeat={"STORE": store_url, "NAMESPACE": namespace})


@pytest.mark.matrix
def test_a_rollback_undoes_it_in_another_alias(passes):
    passes("rollbacks", onbeat={"DATABASE": "jobs"})


@pytest.mark.matrix
@SQL
def test_a_runs_transaction_covers_the_orm(passes, own_url):
    passes("completions.Covered", default=own_url, onbeat={"WORKERS": 1})


@pytest.mark.matrix
def test_a_runs_transaction_refuses_the_orms_writes_if_the_store_is_elsewhere(passes, local):
    passes("completions.Elsewhere", onbeat={"STORE": local("store")})


CANCELLED_AFTER_THE_LIMIT = """
import pytest
from django.db import connection, transaction
from onbeat import Cancelled
from onbeat.integrations.django.completing import run_transaction
from onbeat.stores import open_store
from onbeat.stores.protocols import StoreOptions

store = open_store(f"sqlite:///{connection.settings_dict['NAME']}", StoreOptions("shop", 5))
store.migrate()
with pytest.raises(Cancelled), run_transaction(store, 1, "default"), transaction.atomic():
    # The next turn begins once this one has been ended.
    with store.transaction(30):
        pass
    raise Cancelled("by an operator")
"""


def test_an_atomic_block_that_outlasts_sqlites_limit_lets_a_cancellation_through(start):
    start(MANAGE, "shell", "-c", CANCELLED_AFTER_THE_LIMIT)


CHECKPOINTS = """
import os, sqlite3
from django.db import connections, transaction
from ledger.jobs import app

# One that has the fault, whichever this Python has.
sqlite3.sqlite_version_info = (3, 50, 6)
connections.close_all()
app.admin.migrate()
own, other = connections["default"].cursor(), connections["other"].cursor()
assert own.execute("PRAGMA wal_autocheckpoint").fetchone() == (0,)
assert other.execute("PRAGMA wal_autocheckpoint").fetchone() == (1000,)
own.execute("CREATE TABLE filler (data blob)")
log = own.db.settings_dict["NAME"] + "-wal"
for _ in range(30):
    with transaction.atomic():
        own.execute("INSERT INTO filler VALUES (zeroblob(500000))")
    assert 0 < os.path.getsize(log) < 5_000_000

sqlite3.sqlite_version_info = (3, 50, 7)
connections.close_all()
assert connections["default"].cursor().execute("PRAGMA wal_autocheckpoint").fetchone() == (1000,)
"""


def test_on_an_old_sqlite_onbeat_makes_the_orms_checkpoints_with_no_node(start):
    start(MANAGE, "shell", "-c", CHECKPOINTS)


def test_mail_that_is_kept_in_memory_is_no_sign_of_a_test(start, local):
    code = (
        "import django.test; from django.core.mail import send_mail\n"
        "from ledger.jobs import app, write\n"
        "send_mail('', '', 'a@example.com', ['b@example.com'])\n"
        "write.enqueue(''); app.lock('taken', at_least='1m').try_acquire().release()"
    )
    backend = "django.core.mail.backends.locmem.EmailBackend"
    start(MANAGE, "shell", "-c", code, onbeat={"STORE": local("store")}, EMAIL_BACKEND=backend)
    with Admin(local("store")) as admin, Locks(local("store")) as locks:
        assert [run.job for run in admin.runs()] == ["write"]
        assert [each.name for each in locks.records()] == ["taken"]


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("runner", "store"),
    [
        ([MANAGE, "test", "scenarios.in_tests"], "STORE"),
        ([MANAGE, "test", "scenarios.in_tests", "--parallel=2"], "STORE"),
        ([MANAGE, "test", "scenarios.in_tests"], None),
        ([MANAGE, "test", "scenarios.in_tests.WithoutADatabase"], None),
        ([MANAGE, "test", "scenarios.in_tests.WithoutADatabase"], "STORE"),
        ([MANAGE, "test", "scenarios.in_tests.WithoutADatabase"], "LOCKS"),
    ],
    ids=["store", "parallel", "database", "no test database", "store, no database", "locks apart"],
)
def test_an_applications_tests_roll_back_and_touch_nothing_real(
    start, local, tmp_path, runner, store
):
    assert "\nOK" in start(*runner, onbeat={store: local("store")} if store else {})
    assert list(tmp_path.glob("*.db")) == []


@pytest.mark.matrix
def test_a_harness_in_a_test_case_on_postgresql(start, postgres):
    url = postgres.create_database()
    assert "\nOK" in start(MANAGE, "test", "--noinput", "scenarios.in_tests", default=url)


def test_modules_lifespans_and_carried_variables(passes):
    passes("application", onbeat={"CARRY": ["ledger.tasks.tenant"]})


@pytest.mark.matrix
def test_tests_leave_a_store_from_configure_alone(start, local, tmp_path):
    (tmp_path / "late").mkdir()
    (tmp_path / "late/jobs.py").write_text(
        f"from onbeat.integrations.django import app\napp.configure(store={local('store')!r})"
    )
    apps = ["onbeat.integrations.django", "ledger", "late"]
    command = "-m", "django", "test", "scenarios.in_tests"
    assert "\nOK" in start(*command, INSTALLED_APPS=apps)
    assert list(tmp_path.glob("*.db")) == []
    code = "from ledger.jobs import write; write.enqueue('')"
    start("-m", "django", "shell", "-c", code, INSTALLED_APPS=apps)
    with Admin(local("store")) as admin:
        assert [run.job for run in admin.runs()] == ["write"]
