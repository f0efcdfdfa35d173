"""Each tenant's digest, on a schedule of its own."""

from datetime import datetime

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel
from sqlalchemy import func, select
from sqlalchemy.ext.asyncio import AsyncSession

from onbeat import ConfigError, Jobs, current_run
from onbeat.triggers import Cron
from shop import mail
from shop.models import Order, Tenant
from shop.requests import Session

jobs = Jobs(prefix="digests.")
router = APIRouter(prefix="/tenants/{name}/digest")


class NewDigest(BaseModel):
    email: str
    cron: str
    timezone: str = "UTC"


class Digest(BaseModel):
    when: str
    next: datetime | None
    paused: bool


@jobs.task(retries=3)
async def send_digest(name: str) -> None:
    async with AsyncSession(current_run().resources["engine"]) as session:
        tenant = await session.get_one(Tenant, name)
        query = select(func.count()).where(Order.tenant == name, Order.status == "paid")
        paid = await session.scalar(query)
    await mail.send(tenant.email, f"Paid orders: {paid}")


@router.put("")
async def create(name: str, new: NewDigest, session: Session) -> Digest:
    await session.merge(Tenant(name=name, email=new.email))
    try:
        trigger = Cron(new.cron, timezone=new.timezone)
        await send_digest.aschedule(trigger, key=name, args=[name], connection=session)
    except ConfigError as error:
        raise HTTPException(422, str(error)) from None
    return await show(name, session)


@router.get("")
async def show(name: str, session: Session) -> Digest:
    if not (schedule := await send_digest.aget_schedule(name, connection=session)):
        raise HTTPException(404)
    return Digest(when=schedule.in_words, next=schedule.next, paused=schedule.paused)


@router.post("/pause")
async def pause(name: str, session: Session) -> Digest:
    await send_digest.apause_schedule(name, connection=session)
    return await show(name, session)


@router.post("/resume")
async def resume(name: str, session: Session) -> Digest:
    await send_digest.aresume_schedule(name, connection=session)
    return await show(name, session)
