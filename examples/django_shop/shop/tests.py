from django.contrib.auth.models import Permission, User
from django.test import TestCase

from onbeat.integrations.django import app
from onbeat.testing import Harness
from shop.models import Order
from shop.tasks import send_receipt


class UnpaidOrders(TestCase):
    def test_only_the_unpaid_order_is_cancelled(self) -> None:
        with Harness(app) as cluster:
            paid, unpaid = (self.client.post("/orders").json()["id"] for _ in range(2))
            self.client.post(f"/orders/{paid}/pay")
            cluster.advance("31m")
        assert self.client.get(f"/orders/{paid}").json()["status"] == "paid"
        assert self.client.get(f"/orders/{unpaid}").json()["status"] == "cancelled"


class Receipts(TestCase):
    def test_a_receipt_is_sent(self) -> None:
        order = Order.objects.create(status="paid")
        with Harness(app) as cluster:
            result = send_receipt.enqueue(order.pk)
            cluster.advance(0)
            result.refresh()
        assert result.return_value == f"receipt for order {order.pk}"


class Console(TestCase):
    def test_it_needs_a_permission(self) -> None:
        user = User.objects.create_user("ada")
        self.client.force_login(user)
        assert self.client.get("/jobs/").status_code == 403
        user.user_permissions.add(Permission.objects.get(codename="view_console"))
        assert self.client.get("/jobs/").status_code == 200
