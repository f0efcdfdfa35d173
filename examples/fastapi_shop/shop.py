"""A shop that cancels unpaid orders, and reports each morning.

export ONBEAT_TOKEN=$(openssl rand -hex 24)    # for the console
uvicorn shop:site --workers 3
curl -X POST localhost:8000/orders
onbeat runs --store sqlite:///shop.db     # or open localhost:8000/onbeat/
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException
from sqlalchemy import Column, Integer, MetaData, String, Table, create_engine, func, select
from sqlalchemy.schema import CreateTable

from onbeat import Scheduler, current_run
from onbeat.web import Console

TIME_TO_PAY = os.environ.get("TIME_TO_PAY", "30m")

database = create_engine(os.environ.get("DATABASE_URL", "sqlite:///shop.db"))
orders = Table(
    "orders",
    MetaData(),
    Column("id", Integer, primary_key=True),
    Column("status", String(20), nullable=False),
)
app = Scheduler(database, timezone="Europe/Berlin")


@app.cron("0 8 * * *")
def send_daily_report() -> None:
    with database.connect() as connection:
        paid = connection.scalar(select(func.count()).where(orders.c.status == "paid"))
    print("paid orders:", paid)


@app.task(retries=5)
def cancel_unpaid(order_id: int) -> None:
    unpaid = orders.update().where(orders.c.id == order_id, orders.c.status == "unpaid")
    with current_run().transaction() as connection:
        connection.execute(unpaid.values(status="cancelled"))


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    with database.begin() as connection:
        connection.execute(CreateTable(orders, if_not_exists=True))
    async with app:
        yield


site = FastAPI(lifespan=lifespan)
site.mount("/onbeat", Console(app))


@site.post("/orders")
def place() -> dict[str, object]:
    # The order and its task are both stored, or neither is.
    with database.begin() as connection:
        new = orders.insert().values(status="unpaid").returning(orders.c.id)
        order_id: int = connection.execute(new).scalar_one()
        later = cancel_unpaid.using(delay=TIME_TO_PAY, key=order_id, connection=connection)
        later.enqueue(order_id)
    return show(order_id)


@site.post("/orders/{order_id}/pay")
def pay(order_id: int) -> dict[str, object]:
    unpaid = orders.update().where(orders.c.id == order_id, orders.c.status == "unpaid")
    with database.begin() as connection:
        connection.execute(unpaid.values(status="paid"))
        cancel_unpaid.cancel(order_id, connection=connection)
    return show(order_id)


@site.get("/orders/{order_id}")
def show(order_id: int) -> dict[str, object]:
    with database.connect() as connection:
        status = connection.scalar(select(orders.c.status).where(orders.c.id == order_id))
    if status is None:
        raise HTTPException(404)
    return {"id": order_id, "status": status}
