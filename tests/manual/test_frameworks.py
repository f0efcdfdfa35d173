"""The guide to servers does what it says. tests/integrations has the real gunicorn and uWSGI."""

import asyncio
import sys
from types import ModuleType

import httpx
import pytest

from onbeat.integrations import gunicorn
from onbeat.testing import Harness
from tests.manual.pages import run_page


@pytest.fixture
def guide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The real module exists only inside uWSGI.
    monkeypatch.setitem(sys.modules, "uwsgi", ModuleType("uwsgi"))
    return run_page("frameworks.md", monkeypatch)


def test_an_order_is_cancelled_once_after_half_an_hour(guide, capsys):
    async def scenario():
        transport = httpx.ASGITransport(guide.site)
        async with (
            Harness(guide.app, nodes=2) as cluster,
            guide.site.router.lifespan_context(guide.site),
            httpx.AsyncClient(transport=transport, base_url="http://shop") as client,
        ):
            reply = await client.post("/orders/7")
            await cluster.aadvance("29m")
            assert [(run.id, run.state) for run in cluster.runs()] == [
                (reply.json()["run"], "pending")
            ]
            await cluster.aadvance("1m")

    asyncio.run(scenario())
    assert capsys.readouterr().out == "cancelling order 7\n"


def test_the_servers_get_their_hooks(guide):
    assert guide.post_worker_init is gunicorn.post_worker_init
    assert (guide.uwsgi.post_fork_hook, guide.uwsgi.atexit) == (guide.app.start, guide.app.stop)
