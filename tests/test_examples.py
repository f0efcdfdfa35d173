"""The examples, run and type-checked as a user would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from sqlalchemy import create_engine, make_url

from onbeat import Admin

pytestmark = [pytest.mark.slow, pytest.mark.matrix]

UNPAID_ORDERS = Path(__file__).parent.parent / "examples" / "unpaid_orders.py"
PIPELINE = UNPAID_ORDERS.with_name("nightly_pipeline.py")
PIPELINE_STORY = """\
The books are closed.
Its node is killed during the second step.
The bank agrees with statement 1.
3 of 3 stores sold 1600 in all.
The step 'close' was done in attempt 1.
The step 'check' was done in attempt 2.
"""
STORY = """\
Placed orders {0} and {1}, each with 2s to pay.
Order {0} was paid in time.
The payment for order {1} came too late.
Order {0} is paid; the state of its task is cancelled.
Order {1} is cancelled; the state of its task is succeeded.
"""
DRIVERS = {"postgresql": "postgresql+psycopg", "mysql": "mysql+pymysql"}
WITHOUT_EXTRAS = """\
import runpy, sys
sys.modules.update(dict.fromkeys(["psycopg", "pymysql", "redis", "kazoo"]))
runpy.run_path(sys.argv.pop(), run_name="__main__")
"""
TYPED_CALLS = """\
from typing import assert_type
from onbeat import Scheduler

app = Scheduler("memory://")

@app.task
def plain(order_id: int) -> str: return ""

@app.task(retries=1)
def plain_with_options(order_id: int) -> str: return ""

@app.task
async def coroutine(order_id: int) -> list[int]: return []

@app.task(retries=1)
async def coroutine_with_options(order_id: int) -> list[int]: return []
"""
CALLS_OF_EACH = """
assert_type({task}.enqueue(1).result(), {result})
assert_type({task}.using(delay="1m").enqueue(order_id=1).result(timeout=1), {result})
app.enqueue_many([{task}.prepare(1), {task}.using(key=1).prepare(1)])
{task}.enqueue("1")  # arg-type
{task}.enqueue()  # call-arg
{task}.using(delay="1m").enqueue("1")  # arg-type
{task}.using(delay="1m").enqueue(1, 2)  # call-arg
{task}.prepare("1")  # arg-type
{task}.using(key=1).prepare(order_id="1")  # arg-type
"""


def python(*arguments, folder):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | {"TMPDIR": str(folder)},
        capture_output=True,
        text=True,
        timeout=150,
    )


@pytest.fixture(
    params=[
        "sqlite",
        pytest.param("postgres", marks=pytest.mark.server),
        pytest.param("mariadb", marks=pytest.mark.server),
    ]
)
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/shop.db"
    url = make_url(request.getfixturevalue(request.param).create_database())
    return url.set(drivername=DRIVERS[url.drivername]).render_as_string(hide_password=False)


def test_unpaid_orders_needs_no_extras_and_leaves_nothing(tmp_path):
    done = python("-c", WITHOUT_EXTRAS, UNPAID_ORDERS, folder=tmp_path)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", STORY.format(1, 2))
    assert list(tmp_path.iterdir()) == []


def test_unpaid_orders_on_each_sql_store(database_url, tmp_path):
    done = python(UNPAID_ORDERS, database_url, folder=tmp_path)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", STORY.format(1, 2))
    engine = create_engine(database_url)
    with engine.connect() as connection:
        orders = connection.exec_driver_sql("SELECT id, status FROM example_orders").all()
    engine.dispose()
    assert sorted(orders) == [(1, "paid"), (2, "cancelled")]
    with Admin(database_url, namespace="example") as admin:
        runs = sorted((run.key, run.state, run.attempt) for run in admin.runs())
    assert runs == [("order-1", "cancelled", 0), ("order-2", "succeeded", 1)]


def test_the_nightly_pipeline_goes_on_after_a_kill(tmp_path):
    done = python(PIPELINE, folder=tmp_path)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", PIPELINE_STORY)


def test_a_type_checker_sees_a_tasks_own_signature(tmp_path):
    source = TYPED_CALLS + "".join(
        CALLS_OF_EACH.format(task=kind + suffix, result=result)
        for kind, result in [("plain", "str"), ("coroutine", "list[int]")]
        for suffix in ["", "_with_options"]
    )
    (tmp_path / "calls.py").write_text(source)
    done = python("-m", "mypy", "--strict", UNPAID_ORDERS, PIPELINE, "calls.py", folder=tmp_path)
    expected = [
        ("calls.py", str(number), line.partition("  # ")[2])
        for number, line in enumerate(source.splitlines(), 1)
        if "  # " in line
    ]
    found = re.findall(r"^(.+?):(\d+): error: .*\[([\w-]+)\]$", done.stdout, re.MULTILINE)
    assert found == expected, done.stdout + done.stderr
