"""The code in the guide to alerts does what the guide says."""

import pytest

from tests.manual.pages import run_page

pytestmark = pytest.mark.slow


def test_both_channels_are_accepted(monkeypatch):
    monkeypatch.setenv("ONBEAT_STORE", "memory://")
    guide = run_page("alerts.md", monkeypatch)
    assert len(guide.app._alerts) == 2
