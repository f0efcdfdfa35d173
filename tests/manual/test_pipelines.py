"""The guide to pipelines does what it says."""

import sys
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from onbeat import current_run
from onbeat.testing import Harness
from tests.manual.pages import run_page


@pytest.fixture
def calls():
    return []


@pytest.fixture
def guide(monkeypatch, calls):
    def create_account(user_id: int) -> str:
        calls.append("create")
        return f"account-{user_id}"

    def send_welcome(account: str) -> None:
        calls.append(account)
        if current_run().attempt == 1:
            raise ConnectionError("the mail server is away")

    accounts = SimpleNamespace(create_account=create_account, send_welcome=send_welcome)
    monkeypatch.setitem(sys.modules, "accounts", accounts)
    return run_page("pipelines.md", monkeypatch)


@pytest.fixture
def cluster(guide):
    start = datetime(2030, 1, 7, 1, 59, tzinfo=UTC)
    with Harness(guide.app, start=start, raise_errors=False) as cluster:
        yield cluster


def test_an_album_is_published_once_its_photos_are_ready(guide, cluster, capsys):
    assert guide.app.get_batch(guide.upload(7, [1, 2])).total == 2
    cluster.advance("10s")
    assert capsys.readouterr().out == "2 of 2 are ready: ['1-small.jpg', '2-small.jpg']\n"


def test_two_imports_give_one_reconciliation(cluster):
    cluster.advance("2m")
    assert [(run.due.hour, run.state) for run in cluster.runs("reconcile")] == [(2, "succeeded")]


def test_a_retry_does_not_repeat_a_finished_step(guide, cluster, calls):
    guide.onboard.enqueue(7)
    cluster.advance("10s")
    assert calls == ["create", "account-7", "account-7"]
