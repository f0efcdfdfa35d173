from django.conf import settings
from django.db import transaction
from django.http import HttpRequest, JsonResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.http import require_POST

from shop.jobs import cancel_unpaid
from shop.models import Order
from shop.tasks import send_receipt


@require_POST
@transaction.atomic  # The order and its task are both stored, or neither is.
def place(request: HttpRequest) -> JsonResponse:
    order = Order.objects.create()
    cancel_unpaid.using(delay=settings.TIME_TO_PAY, key=order.pk).enqueue(order.pk)
    return show(request, order.pk)


@require_POST
@transaction.atomic
def pay(request: HttpRequest, order_id: int) -> JsonResponse:
    if Order.objects.filter(id=order_id, status="unpaid").update(status="paid"):
        send_receipt.enqueue(order_id)
    cancel_unpaid.cancel(order_id)
    return show(request, order_id)


def show(request: HttpRequest, order_id: int) -> JsonResponse:
    order = get_object_or_404(Order, id=order_id)
    return JsonResponse({"id": order.pk, "status": order.status})
