"""The factories: one for the scheduler, and one for the site that runs it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx
from fastapi import FastAPI
from sqlalchemy.ext.asyncio import create_async_engine

from onbeat import Scheduler
from onbeat.web import Console
from shop import digests, mail, orders
from shop.requests import identify, request_id
from shop.settings import Settings


def create_scheduler(
    settings: Settings | None = None, transport: httpx.AsyncBaseTransport | None = None
) -> Scheduler:
    settings = settings or Settings.from_environment()
    scheduler = Scheduler(settings.database_url, carry=[request_id])
    scheduler.include(orders.jobs, digests.jobs, mail.jobs)

    @scheduler.lifespan
    async def resources() -> AsyncIterator[dict[str, object]]:
        engine = create_async_engine(settings.database_url)
        async with httpx.AsyncClient(transport=transport) as http:
            yield {"engine": engine, "http": http, "mail_url": settings.mail_url}
        await engine.dispose()

    return scheduler


def create_site(settings: Settings | None = None, scheduler: Scheduler | None = None) -> FastAPI:
    settings = settings or Settings.from_environment()
    scheduler = scheduler or create_scheduler(settings)

    @asynccontextmanager
    async def lifespan(site: FastAPI) -> AsyncIterator[None]:
        site.state.engine = create_async_engine(settings.database_url)
        async with scheduler:
            yield
        await site.state.engine.dispose()

    site = FastAPI(lifespan=lifespan)
    site.state.settings = settings
    site.middleware("http")(identify)
    site.include_router(orders.router)
    site.include_router(digests.router)
    site.mount("/onbeat", Console(scheduler))
    return site
