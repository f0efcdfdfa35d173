"""The guide's jobs from Quartz and ElasticJob. tests/cli/test_convert.py runs those from Celery."""

from datetime import UTC, datetime

import pytest

from onbeat.testing import Harness
from tests.manual.pages import blocks_of


@pytest.fixture
def app():
    _celery, _first_step, _second_step, *blocks = blocks_of("migrating.md")
    names = {"__name__": "guide"}
    exec("\n".join(blocks), names)
    return names["app"]


def test_sellers_are_paid_on_the_last_working_day(app):
    # 31 March 2030 is a Sunday.
    with Harness(app, start=datetime(2030, 3, 29, 8, 59, tzinfo=UTC), nodes=1) as cluster:
        cluster.advance("1m")
        assert [run.state for run in cluster.runs("pay_sellers")] == ["succeeded"]


def test_each_shard_gets_its_parameter(app, capsys):
    with Harness(app, start=datetime(2030, 1, 7, 0, 1, tzinfo=UTC), nodes=2) as cluster:
        cluster.advance("5m")
    assert sorted(capsys.readouterr().out.splitlines()) == ["syncing north", "syncing south"]
