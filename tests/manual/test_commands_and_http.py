"""The guide's Python. tests/cli/test_file_examples.py has its jobs file, crontab and services."""

from datetime import UTC, datetime

from onbeat.testing import Harness
from tests.manual.pages import run_page


def test_both_jobs_are_declared_with_their_schedules(monkeypatch):
    guide = run_page("commands-and-http.md", monkeypatch)
    # The clock never moves, because the program and the host are not ours to call.
    with Harness(guide.app, start=datetime(2030, 1, 7, 0, 1, tzinfo=UTC), nodes=1) as cluster:
        upcoming = {job.name: f"{job.next:%H:%M}" for job in cluster.admin.jobs()}
        assert upcoming == {"backup": "02:30", "warm-cache": "00:05"}
        assert cluster.runs() == []
