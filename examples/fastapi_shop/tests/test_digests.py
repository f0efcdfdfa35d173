import pytest
from conftest import Shop

pytestmark = pytest.mark.anyio

DIGEST = "/tenants/acme/digest"
MORNINGS = {"email": "owner@example.com", "cron": "0 8 * * *", "timezone": "Europe/Berlin"}


async def test_a_tenant_gets_its_own_figures_at_its_own_hour(shop: Shop) -> None:
    created = await shop.client.put(DIGEST, json=MORNINGS)
    assert created.json()["next"] == "2030-01-07T07:00:00Z"
    for tenant in ("acme", "other"):
        await shop.client.post(f"{await shop.place_order(tenant)}/pay")
    await shop.cluster.aadvance("7h")
    assert shop.mail.texts[2:] == ["Paid orders: 1"]


async def test_a_paused_digest_is_not_sent_until_it_is_resumed(shop: Shop) -> None:
    await shop.client.put(DIGEST, json=MORNINGS)
    assert (await shop.client.post(f"{DIGEST}/pause")).json()["paused"]
    await shop.cluster.aadvance("3d")
    assert not (await shop.client.post(f"{DIGEST}/resume")).json()["paused"]
    assert shop.mail.texts == []
    await shop.cluster.aadvance("2d")
    assert shop.mail.texts == ["Paid orders: 0"] * 2


async def test_a_wrong_schedule_is_refused(shop: Shop) -> None:
    refused = await shop.client.put(DIGEST, json=MORNINGS | {"cron": "0 25 * * *"})
    assert (refused.status_code, "25" in refused.text) == (422, True)
    assert (await shop.client.get(DIGEST)).status_code == 404
