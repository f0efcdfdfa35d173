import secrets

import pytest

from onbeat.web.serving import serve
from tests.engine.conftest import _cluster
from tests.web.support import TOKEN, VIEWER_TOKEN, Shop, Switchboard, Web


@pytest.fixture(scope="module")
def switchboard():
    switchboard = Switchboard()
    with serve(switchboard, "127.0.0.1", 0) as served:
        switchboard.url = served.url
        yield switchboard


@pytest.fixture
def web(switchboard):
    with Web(switchboard) as web:
        yield web


@pytest.fixture
def url():
    """A module overrides this to run on other stores."""
    return f"memory://{secrets.token_hex(6)}"


@pytest.fixture
def cluster(url, namespace, caplog):
    for cluster in _cluster(url, namespace, caplog):
        with cluster.admin:
            yield cluster


@pytest.fixture
def shop(cluster):
    return Shop(cluster)


@pytest.fixture
def console(web, cluster):
    return web.console(cluster.admin)


@pytest.fixture
def operator(web, console):
    return web.client(TOKEN)


@pytest.fixture
def viewer(web, console):
    return web.client(VIEWER_TOKEN)


@pytest.fixture
def stranger(web, console):
    return web.client()
