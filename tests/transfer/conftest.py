import secrets
from contextlib import ExitStack, closing

import pytest

from tests.support.cluster import Cluster


@pytest.fixture
def open_cluster(namespace):
    """Opens a cluster under a fake clock. With `after`, its clock starts where that one's is."""

    def opened(url=None, *, after=None):
        cluster = Cluster(url or f"memory://{secrets.token_hex(6)}", namespace)
        cluster.elapsed = after.elapsed if after else 0
        return stack.enter_context(closing(cluster))

    with ExitStack() as stack:
        yield opened
