"""The shop on a harness: a real database, a fake clock, and a mail service that only records."""

import json
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import UTC, datetime

import httpx
import pytest
from shop.main import create_scheduler, create_site
from shop.models import Base
from shop.settings import Settings

from onbeat.testing import Harness

MONDAY = datetime(2030, 1, 7, tzinfo=UTC)


@dataclass
class MailService:
    is_down: bool = False
    texts: list[str] = field(default_factory=list)
    request_ids: list[str] = field(default_factory=list)

    def respond(self, request: httpx.Request) -> httpx.Response:
        if self.is_down:
            return httpx.Response(503)
        self.texts.append(json.loads(request.content)["text"])
        self.request_ids.append(request.headers["x-request-id"])
        return httpx.Response(202)


@dataclass
class Shop:
    client: httpx.AsyncClient
    cluster: Harness
    mail: MailService

    async def place_order(self, tenant: str = "acme") -> str:
        """Place an order, and return its path."""
        order = {"tenant": tenant, "cents": 500, "email": "buyer@example.com"}
        response = await self.client.post("/orders", json=order, headers={"x-request-id": "placed"})
        return f"/orders/{response.json()['id']}"


@pytest.fixture
def anyio_backend() -> str:
    return "asyncio"


@pytest.fixture
async def shop() -> AsyncIterator[Shop]:
    settings = Settings(os.environ["TEST_DATABASE_URL"], "http://mail.test/send")
    mail = MailService()
    scheduler = create_scheduler(settings, httpx.MockTransport(mail.respond))
    site = create_site(settings, scheduler)
    async with (
        Harness(scheduler, store=settings.database_url, start=MONDAY, nodes=2) as cluster,
        site.router.lifespan_context(site),
        httpx.AsyncClient(transport=httpx.ASGITransport(site), base_url="http://shop") as client,
    ):
        async with site.state.engine.begin() as connection:
            await connection.run_sync(Base.metadata.drop_all)
            await connection.run_sync(Base.metadata.create_all)
        yield Shop(client, cluster, mail)
