"""The code in the guide to operating does what the guide says."""

from datetime import UTC, datetime, timedelta

from onbeat.testing import Harness
from tests.manual.pages import run_page


def test_the_script_replays_the_failures_of_active_jobs(monkeypatch):
    guide = run_page("operating.md", monkeypatch)
    outage = True

    def call_the_bank():
        if outage:
            raise ConnectionError

    tasks = [guide.app.task(name=name, retries=0)(call_the_bank) for name in ("charge", "refund")]
    with Harness(guide.app, start=datetime(2030, 1, 7, tzinfo=UTC)) as cluster:
        runs = [task.enqueue().id for task in tasks]
        cluster.advance("1s")
        cluster.admin.pause("refund")
        outage = False
        guide.replay_after_outage(cluster.admin)
        cluster.advance("5s")
        assert [cluster.admin.run(each).state for each in runs] == ["succeeded", "failed"]
        assert "ana" in {change.by for change in cluster.admin.changes()}


def test_the_listeners_report_and_veto(monkeypatch, capsys):
    guide = run_page("operating.md", monkeypatch)
    greet = guide.app.task(name="greet")(lambda: None)
    sunday_night = datetime(2030, 1, 6, 23, 59, 58, tzinfo=UTC)
    with Harness(guide.app, start=sunday_night) as cluster:
        runs = [greet.enqueue().id, greet.using(delay=timedelta(seconds=3)).enqueue().id]
        cluster.advance("5s")
        assert [cluster.admin.run(each).state for each in runs] == ["skipped", "succeeded"]
    printed = capsys.readouterr().out
    assert printed.count("starting greet") == 1
    assert "greet succeeded" in printed
