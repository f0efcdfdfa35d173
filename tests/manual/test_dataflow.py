"""The guide to dataflow jobs does what it says."""

from datetime import UTC, datetime

from onbeat.testing import Harness
from tests.manual.pages import run_page


def test_four_shards_send_every_invoice_once_in_batches(monkeypatch, capsys):
    guide = run_page("dataflow.md", monkeypatch)
    with Harness(guide.app, start=datetime(2030, 1, 7, 0, 0, 59, tzinfo=UTC)) as cluster:
        cluster.advance("10s")
    assert guide.unsent == set()
    assert [run.state for run in cluster.runs()] == ["succeeded"] * 4
    sizes = sorted(int(word) for word in capsys.readouterr().out.split() if word.isdigit())
    assert sizes == [50] * 4 + [100] * 8
