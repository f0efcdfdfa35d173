"""The code in the guide to the REST API does what the guide says."""

import asyncio

import httpx
import pytest
from starlette.applications import Starlette

from onbeat import Scheduler
from onbeat.testing import Harness
from tests.manual.pages import run_page

pytestmark = pytest.mark.slow
TOKEN = "a-long-and-random-secret"


async def get(site, path, **headers):
    transport = httpx.ASGITransport(site)
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        return await client.get(path, headers=headers)


def test_the_mounted_console_answers_to_the_token(monkeypatch):
    monkeypatch.setenv("ONBEAT_TOKEN", TOKEN)
    app, site = Scheduler("memory://"), Starlette()
    app.task(name="eu/report")(lambda: None)
    with Harness(app):
        run_page("rest.md", monkeypatch, app=app, site=site)
        path = "/ops/onbeat/api/v1/jobs/-?name=eu/report"
        refused = asyncio.run(get(site, path))
        reply = asyncio.run(get(site, path, Authorization=f"Bearer {TOKEN}"))
        site.routes[0].app.close()
    assert (refused.status_code, reply.json()["name"]) == (401, "eu/report")
