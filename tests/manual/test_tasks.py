"""The guide to tasks does what it says."""

from datetime import UTC, datetime

import pytest

from onbeat.testing import Harness
from tests.manual.pages import run_page


@pytest.fixture
def guide(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    guide = run_page("tasks.md", monkeypatch)
    yield guide
    guide.engine.dispose()


def test_only_the_unpaid_order_is_cancelled(guide, capsys):
    with Harness(guide.app) as cluster:
        guide.order_placed(1)
        guide.order_placed(2)
        cluster.advance("29m")
        guide.order_paid(1)
        cluster.advance("2m")
    assert capsys.readouterr().out == "cancelling order 2\n"


def test_a_caller_gets_the_result(guide):
    with Harness(guide.app):
        assert guide.add_on_a_node() == 5


def test_a_digest_comes_at_eight_in_its_zone_until_it_is_unscheduled(guide):
    with Harness(guide.app, start=datetime(2030, 1, 7, 6, 59, tzinfo=UTC)) as cluster:
        guide.subscribe(1, "Europe/Berlin")
        guide.subscribe(2, "Europe/Berlin")
        guide.unsubscribe(2)
        cluster.advance("2m")
        runs = cluster.runs("digest")
    assert [(run.key, run.due.hour, run.state) for run in runs] == [("1", 7, "succeeded")]


def test_rows_and_runs_are_committed_together(guide, tmp_path):
    with guide.engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE orders (id INTEGER)")
        connection.exec_driver_sql("CREATE TABLE payments (id INTEGER)")
    with Harness(guide.app, store=f"sqlite:///{tmp_path}/shop.db") as cluster:
        guide.place_order(42)
        guide.pay.enqueue(7)
        cluster.advance("1s")
        states = {run.job: run.state for run in cluster.runs()}
    assert states == {"cancel_unpaid": "pending", "pay": "succeeded"}
    with guide.engine.connect() as connection:
        assert connection.exec_driver_sql("SELECT * FROM orders, payments").all() == [(42, 7)]
