import logging
from datetime import UTC, datetime

import pytest

from onbeat import Scheduler
from onbeat.testing import Harness


@pytest.fixture
def app(tmp_path):
    yield Scheduler(f"sqlite:///{tmp_path}/real.db")
    assert not (tmp_path / "real.db").exists()


@pytest.fixture
def start():
    return datetime(2030, 1, 7, tzinfo=UTC)


@pytest.fixture
def harness(app, start):
    return lambda **options: Harness(app, start=start, **options)


@pytest.fixture
def seconds(start):
    return lambda instant: (instant - start).total_seconds()


@pytest.fixture(autouse=True)
def _fail_on_crashed_services(caplog):
    yield
    records = [each for each in caplog.get_records("call") if each.name in ("onbeat", "asyncio")]
    assert [each.getMessage() for each in records if each.levelno >= logging.ERROR] == []
