"""The guide to timers does what it says."""

from tests.manual.pages import run_page


def test_each_timer_runs(monkeypatch):
    printed = []
    run_page("timers.md", monkeypatch, print=printed.append)
    assert set(printed) == {"tick", "poll", 1024}
