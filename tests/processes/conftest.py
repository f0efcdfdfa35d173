from contextlib import ExitStack, closing

import pytest

from onbeat import Scheduler
from tests.processes.cluster import Cluster
from tests.processes.queueing import Tasks


@pytest.fixture
def cluster_on(namespace, tmp_path):
    """Makes a cluster on the store at a URL, and ends its processes after the test."""
    with ExitStack() as clusters:
        yield lambda url: clusters.enter_context(closing(Cluster(url, namespace, tmp_path)))


@pytest.fixture
def cluster(cluster_on, store_url):
    """A cluster with no nodes yet, on each store in turn."""
    return cluster_on(store_url)


@pytest.fixture
def tasks_of(namespace, tmp_path):
    """Declares the tasks of `queueing.py` in this process, as a producer for a cluster."""
    with ExitStack() as admins:

        def declare(cluster, **options):
            app = Scheduler(cluster.url, namespace=namespace, **options)
            admins.enter_context(app.admin)
            return Tasks(app, tmp_path)

        yield declare
