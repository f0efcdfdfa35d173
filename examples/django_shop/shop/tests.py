from django.test import TestCase

from onbeat.integrations.django import app
from onbeat.testing import Harness


class UnpaidOrders(TestCase):
    def test_only_the_unpaid_order_is_cancelled(self) -> None:
        with Harness(app) as cluster:
            paid, unpaid = (self.client.post("/orders").json()["id"] for _ in range(2))
            self.client.post(f"/orders/{paid}/pay")
            cluster.advance("31m")
        assert self.client.get(f"/orders/{paid}").json()["status"] == "paid"
        assert self.client.get(f"/orders/{unpaid}").json()["status"] == "cancelled"
