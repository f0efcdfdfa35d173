import pytest
from conftest import Shop

pytestmark = pytest.mark.anyio


async def test_an_unpaid_order_is_cancelled_after_half_an_hour(shop: Shop) -> None:
    order = await shop.place_order()
    await shop.cluster.aadvance("29m")
    assert (await shop.client.get(order)).json()["status"] == "unpaid"
    await shop.cluster.aadvance("1m")
    assert (await shop.client.get(order)).json()["status"] == "cancelled"
    assert (shop.mail.texts, shop.mail.request_ids) == (["Order 1 was cancelled."], ["placed"])
    assert (await shop.client.post(f"{order}/pay")).status_code == 409


async def test_a_paid_order_is_left_alone(shop: Shop) -> None:
    order = await shop.place_order()
    await shop.client.post(f"{order}/pay")
    await shop.cluster.aadvance("1d")
    assert [run.state for run in shop.cluster.runs("orders.cancel_unpaid")] == ["cancelled"]
    assert shop.mail.texts == ["Order 1 is paid."]


async def test_a_receipt_outlasts_an_outage_and_keeps_its_request(shop: Shop) -> None:
    shop.mail.is_down = True
    order = await shop.place_order()
    await shop.client.post(f"{order}/pay", headers={"x-request-id": "paid"})
    await shop.cluster.aadvance("10s")
    shop.mail.is_down = False
    await shop.cluster.aadvance("5m")
    assert [run.attempt for run in shop.cluster.runs("mail.send")] == [2]
    assert shop.mail.request_ids == ["paid"]
