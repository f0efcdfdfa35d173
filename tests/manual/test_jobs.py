"""The guide to jobs does what it says."""

from datetime import UTC, datetime

import pytest

from onbeat.testing import Harness
from tests.manual.pages import run_page


@pytest.fixture
def guide(monkeypatch):
    return run_page("jobs.md", monkeypatch)


@pytest.fixture
def cluster(guide):
    start = datetime(2030, 1, 7, 7, 59, tzinfo=UTC)
    with Harness(guide.app, start=start, nodes=2, raise_errors=False) as cluster:
        yield cluster


def test_the_job_its_chain_and_the_task_each_run_once(guide, cluster, capsys):
    guide.send_receipt.enqueue(42)
    cluster.advance("2m")
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("the ")]
    assert lines == ["the receipt for 42", "the report for 2030-01-07"]
    for job in ("send_report", "archive_report", "sync_stock"):
        assert [(run.due.hour, run.state) for run in cluster.runs(job)] == [(8, "succeeded")]


def test_five_retries_follow_the_list_and_its_last_entry_repeats(guide, cluster):
    guide.push.enqueue(1)
    cluster.advance("4h")
    (run,) = cluster.runs("push")
    assert (run.state, run.attempt) == ("failed", 6)
    assert (run.finished.hour, run.finished.minute) == (11, 5)


def test_support_hears_once_of_a_failure(guide, cluster, capsys):
    guide.charge.enqueue(1)
    cluster.advance("30s")
    assert capsys.readouterr().out.count("charge failed") == 1


def test_the_export_goes_on_where_it_ended(cluster, capsys):
    cluster.advance("62m")
    lines = [line for line in capsys.readouterr().out.splitlines() if "page" in line]
    assert lines == [f"exporting page {page}" for page in range(20)]
