import logging

import pytest

from tests.engine.sharded import Sharded
from tests.support.cluster import Cluster


@pytest.fixture
def cluster(any_store_url, namespace, caplog):
    yield from _cluster(any_store_url, namespace, caplog)


@pytest.fixture
def memory_cluster(namespace, caplog):
    """For long spans of time, where the store's part is already shown by shorter tests."""
    yield from _cluster("memory://", namespace, caplog)


def _cluster(url, namespace, caplog):
    cluster = Cluster(url, namespace)
    yield cluster
    cluster.close()
    # A service survives its own bugs, so they would otherwise go unnoticed.
    crashes = [
        record.getMessage()
        for record in caplog.get_records("call")
        if record.name == "onbeat" and record.levelno >= logging.ERROR and record.exc_info
    ]
    assert crashes == []


@pytest.fixture
def sync(cluster):
    return Sharded(cluster)


@pytest.fixture
def memory_sync(memory_cluster):
    return Sharded(memory_cluster)
