from onbeat.integrations.django import app
from shop.models import Order


@app.cron("0 8 * * *")
def send_daily_report() -> None:
    print("paid orders:", Order.objects.filter(status="paid").count())


@app.task(retries=5)
def cancel_unpaid(order_id: int) -> None:
    Order.objects.filter(id=order_id, status="unpaid").update(status="cancelled")
