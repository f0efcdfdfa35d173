"""Orders, which are cancelled unless they are paid in time."""

from fastapi import APIRouter, HTTPException, Request
from pydantic import BaseModel, PositiveInt
from sqlalchemy.ext.asyncio import AsyncSession

from onbeat import Jobs, current_run
from shop import mail
from shop.models import Order
from shop.requests import Session

jobs = Jobs(prefix="orders.")
router = APIRouter(prefix="/orders")


class NewOrder(BaseModel):
    tenant: str
    cents: PositiveInt
    email: str


class OrderStatus(BaseModel):
    id: int
    status: str


@jobs.task(retries=5)
async def cancel_unpaid(order_id: int) -> None:
    # The change, the mail's task and this run's success are committed together.
    async with current_run().atransaction() as connection, AsyncSession(connection) as session:
        order = await session.get_one(Order, order_id, with_for_update=True)
        if order.status == "unpaid":
            order.status = "cancelled"
            await mail.send.aenqueue(order.email, f"Order {order_id} was cancelled.")


@router.post("")
async def place(new: NewOrder, session: Session, request: Request) -> OrderStatus:
    session.add(order := Order(**new.model_dump()))
    await session.flush()
    # The order and its task are both stored, or neither is.
    delay = request.app.state.settings.time_to_pay
    await cancel_unpaid.using(delay=delay, key=order.id, connection=session).aenqueue(order.id)
    return OrderStatus(id=order.id, status=order.status)


@router.post("/{order_id}/pay")
async def pay(order_id: int, session: Session) -> OrderStatus:
    if not (order := await session.get(Order, order_id, with_for_update=True)):
        raise HTTPException(404)
    if order.status != "unpaid":
        raise HTTPException(409, f"the order is {order.status}")
    order.status = "paid"
    await cancel_unpaid.acancel(order_id, connection=session)
    await mail.send.using(connection=session).aenqueue(order.email, f"Order {order_id} is paid.")
    return OrderStatus(id=order.id, status=order.status)


@router.get("/{order_id}")
async def show(order_id: int, session: Session) -> OrderStatus:
    if not (order := await session.get(Order, order_id)):
        raise HTTPException(404)
    return OrderStatus(id=order.id, status=order.status)
