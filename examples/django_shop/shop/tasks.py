from django.tasks import task

from shop.models import Order


@task
def send_receipt(order_id: int) -> str:
    receipt = f"receipt for order {Order.objects.get(id=order_id).pk}"
    print(receipt)
    return receipt
