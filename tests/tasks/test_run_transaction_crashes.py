"""A run's transaction takes effect once, through a killed process and a lost reply."""

import signal
import subprocess
import sys

import pytest
from sqlalchemy import event

from onbeat import Scheduler, StoreError, current_run
from tests.support.proxy import Proxy
from tests.support.waiting import wait_for
from tests.tasks.shop import DATABASES, on, open_shop

pytestmark = pytest.mark.slow

DOOMED = """
import os, signal, sys
from onbeat import Scheduler, current_run

url, namespace, statement, where = sys.argv[1:]
app = Scheduler(url, namespace=namespace, node_timeout="2s")

@app.task
def charge():
    with current_run().transaction() as connection:
        connection.exec_driver_sql(statement)
        if where == "inside":
            os.kill(os.getpid(), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)

app.run()
"""


@pytest.fixture
def shop(store_url, namespace):
    with open_shop(store_url, namespace) as shop:
        yield shop


@on(*DATABASES)
@pytest.mark.parametrize(("where", "orders"), [("inside", [2]), ("after", [1])])
def test_a_killed_process(shop, where, orders):
    app = Scheduler(shop.url, namespace=shop.namespace, node_timeout="2s")

    @app.task
    def charge():
        with current_run().transaction() as connection:
            shop.add(connection, 2)

    handle = charge.enqueue()
    command = [sys.executable, "-c", DOOMED, shop.url, shop.namespace, shop.adding(1), where]
    assert subprocess.run(command, timeout=60).returncode == -signal.SIGKILL
    if where == "inside":
        assert shop.orders() == []
        with app:
            handle.result("30s")
    # Once it has succeeded, no node has anything left to run.
    assert ([run.state for run in app.admin.runs()], shop.orders()) == (["succeeded"], orders)


@on("postgresql", "mysql")
@pytest.mark.parametrize(("fault", "orders"), [(Proxy.drop_replies, [1]), (Proxy.go_silent, [2])])
def test_a_commit_that_gets_no_answer(shop, fault, orders):
    errors = []
    with Proxy(shop.url) as proxy:
        app = Scheduler(proxy.url, namespace=shop.namespace, node_timeout="3s")

        @app.task(retries=1, backoff="10ms")
        def charge():
            run = current_run()
            try:
                with run.transaction() as connection:
                    shop.add(connection, run.attempt)
                    if run.attempt == 1:
                        event.listen(connection, "commit", lambda _: fault(proxy))
            except StoreError as error:
                errors.append(error)
                proxy.restore()
                raise

        handle = charge.enqueue()
        with app:
            wait_for(lambda: errors, "the commit to be given up")
            handle.result("30s")
        assert ([run.state for run in app.admin.runs()], shop.orders()) == (["succeeded"], orders)
