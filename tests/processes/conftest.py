from contextlib import ExitStack, closing

import pytest

from tests.processes.cluster import Cluster


@pytest.fixture
def cluster_on(namespace, tmp_path):
    """Makes a cluster on the store at a URL, and ends its processes after the test."""
    with ExitStack() as clusters:
        yield lambda url: clusters.enter_context(closing(Cluster(url, namespace, tmp_path)))


@pytest.fixture
def cluster(cluster_on, store_url):
    """A cluster with no nodes yet, on each store in turn."""
    return cluster_on(store_url)
