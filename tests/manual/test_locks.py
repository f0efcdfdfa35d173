"""The guide to locks does what it says."""

import asyncio
from datetime import UTC, datetime

import pytest

from onbeat import LeaseLost
from onbeat.testing import Harness
from tests.manual.pages import run_page

MONDAY = datetime(2030, 1, 7, tzinfo=UTC)


@pytest.fixture
def guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = run_page("locks.md", monkeypatch)
    with module.locks:
        yield module


def test_locked_work_runs_unless_the_lock_is_held(capsys, guide):
    assert capsys.readouterr().out == "only one instance is here\n"
    guide.test_the_report_is_skipped_while_another_instance_sends_it()
    with guide.locks.lock("order-1").try_acquire():
        assert [asyncio.run(guide.settle(order)) for order in (1, 2)] == [None, "settled"]


def test_the_export_stops_once_it_has_lost_its_lock(guide, capsys):
    def pages():
        yield "first"
        guide.locks.close()
        yield "second"

    with pytest.raises(LeaseLost):
        guide.export(pages())
    assert capsys.readouterr().out.endswith("exporting first\n")


@pytest.mark.parametrize(
    ("app", "lock", "just_before"),
    [("app", "migrate", "2h59m"), ("shop", "sendDailyReport", "7h59m")],
)
def test_a_window_is_skipped_while_its_lock_is_held(guide, app, lock, just_before):
    app = getattr(guide, app)
    with Harness(app, start=MONDAY, nodes=1) as cluster:
        cluster.advance(just_before)
        assert app.lock(lock, at_most="5m").try_acquire()
        cluster.advance("1d2m")
        assert [run.state for run in cluster.runs()] == ["skipped", "succeeded"]
