"""The web shop whose jobs fill the demo's console, and the nodes that run them.

Its work is only waiting, and calls nobody but its own storefront. Each node is a process that runs
this module.
"""

import logging
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from onbeat._app.scheduler import Scheduler
from onbeat._runner.context import RunContext, current_run
from onbeat.cli.demo import storefront
from onbeat.cli.demo.node import store_url
from onbeat.cli.supervisor.children import ParentPipe
from onbeat.triggers import Cron, Every

_BERLIN = "Europe/Berlin"
_WAREHOUSES = ["berlin", "hamburg", "lyon", "madrid", "milan", "warsaw"]
_PRODUCTS = 4800
_ORDERS_PER_IMPORT = 3
_IMPORT_SECONDS = 120

_SELLERS = ["alpenglow", "brightside", "casa-verde"]

_request_id = ContextVar[str]("request_id")
_log = logging.getLogger("shop")
_log.setLevel(logging.INFO)
# Its lines are for the runs that keep them, and not for the demo's terminal.
_log.addHandler(logging.NullHandler())

PRODUCTION, STAGING = "production", "staging"

# A table of a jobs file.
DISK_REPORT = {
    "every": "10m",
    "command": 'echo "Disk usage for the window $ONBEAT_DUE"; df -h .',
    "timeout": "30s",
    "group": "upkeep",
    "description": "Shows how full the disk is. It is defined in the store, so you can edit it.",
}


class ShopNode(NamedTuple):
    """One of the shop's nodes."""

    name: str
    namespace: str
    zone: str

    def scheduler(self, folder: Path, **settings: Any) -> Scheduler:
        """Build the node's scheduler, which has no jobs yet."""
        return Scheduler(
            store_url(folder),
            namespace=self.namespace,
            node_name=self.name,
            labels={"zone": self.zone},
            allow_commands=True,
            carry=[_request_id],
            **settings,
        )

    def declare_jobs(self, app: Scheduler) -> None:
        if self.namespace == STAGING:
            declare_staging_jobs(app)
        else:
            declare_all_jobs(app)


NODES = (
    ShopNode("frankfurt-1", PRODUCTION, "eu-central"),
    ShopNode("frankfurt-2", PRODUCTION, "eu-central"),
    ShopNode("dublin-1", PRODUCTION, "eu-west"),
    ShopNode("staging-1", STAGING, "eu-west"),
)


class GatewayTimeout(Exception):
    pass


class MailboxUnknown(Exception):
    pass


def declare_daily_jobs(app: Scheduler) -> None:
    """Declare the jobs that run at most once a day, and so need days of history."""

    @app.cron(
        "0 8 * * MON-FRI",
        timezone=_BERLIN,
        group="reports",
        description="Mails yesterday's sales to the management.",
        retries=3,
        warn_after="5m",
        failover=True,
    )
    def send_daily_report() -> None:
        _work(25, 70)

    @app.cron(
        "30 2 * * *",
        timezone=_BERLIN,
        group="upkeep",
        description="Moves orders that were closed a year ago to the archive.",
        require={"zone": "eu-central"},
        failover=True,
    )
    def archive_old_orders() -> None:
        _work(30, 50)

    @app.job(
        Cron("0 0 9 LW * ?", dialect="quartz", timezone=_BERLIN),
        group="billing",
        description="Pays the marketplace's sellers on the last working day of the month.",
    )
    def pay_sellers() -> None:
        _work(20, 40)


def declare_all_jobs(app: Scheduler) -> None:
    declare_daily_jobs(app)
    _declare_catalogue(app)
    _declare_orders(app)
    _declare_billing(app)
    _declare_sales_figures(app)
    _declare_marketplace(app)


def declare_staging_jobs(app: Scheduler) -> None:
    @app.every("2m", group="checks", description="Buys a test product from end to end.")
    def check_checkout() -> None:
        _work(2, 6)

    @app.cron("0 5 * * *", group="upkeep", description="Restores the sample customers and orders.")
    def reset_sample_data() -> None:
        _work(10, 20)


def _declare_catalogue(app: Scheduler) -> None:
    @app.every(
        "20s",
        group="catalogue",
        description="Applies discounts and exchange rates to the prices on display.",
        expect_success_every="5m",
        failover=True,
    )
    def refresh_prices() -> None:
        _work(0.1, 2.5)

    @app.every(
        "3m",
        group="catalogue",
        description="Reads each warehouse's stock levels.",
        shards=_WAREHOUSES,
        failover=True,
    )
    def sync_stock() -> None:
        _work(1, 3 + 2 * current_run().shard)

    @app.every(
        "2m",
        group="catalogue",
        description="Indexes every product. When it outlasts its interval, a window is skipped.",
        lock=app.lock("searchIndex", at_most="90s"),
        failover=True,
    )
    def rebuild_search_index() -> None:
        run, steps = current_run(), 8
        seconds = _random_for_run().uniform(85, 140)
        for step in range(steps):
            run.progress(step * _PRODUCTS // steps, _PRODUCTS)
            run.sleep(seconds / steps)
        run.progress(_PRODUCTS, _PRODUCTS)

    @app.every("10m", group="marketing", description="Reminds customers of carts that they left.")
    def send_cart_reminders() -> None:
        _work(2, 9)


def _declare_orders(app: Scheduler) -> None:
    @app.task(group="orders", description="Frees the stock of an order that nobody paid for.")
    def cancel_unpaid_order(order_id: int) -> None:
        _work(0.05, 0.4)

    @app.task(
        group="orders",
        description="Renders an order's receipt and mails it. A retry goes on from its last step.",
        retries=2,
        backoff="20s",
        keep_logs=True,
    )
    def send_receipt(order_id: int, email: str) -> None:
        run = current_run()
        document = run.step("render", _render_receipt, order_id)
        _log.info("Attempt %d at mailing %s", run.attempt, document)
        run.step("mail", _send_mail, email)

    @app.every(
        _IMPORT_SECONDS,
        group="orders",
        description="Takes in the marketplace's orders, and gives each 30 minutes to be paid.",
        failover=True,
    )
    def import_orders() -> None:
        _work(0.5, 4)
        window = int(current_run().due.timestamp()) // _IMPORT_SECONDS % 100_000
        first = 100_000 + window * _ORDERS_PER_IMPORT
        for order in range(first, first + _ORDERS_PER_IMPORT):
            cancel_unpaid_order.using(delay="30m", key=f"order-{order}").enqueue(order)
        paid = first - 2 * _ORDERS_PER_IMPORT
        if cancel_unpaid_order.cancel(f"order-{paid}"):
            domain = "exmaple.invalid" if window % 7 == 0 else "example.com"
            _request_id.set(f"req-{paid:x}")
            send_receipt.enqueue(paid, f"customer-{paid % 997}@{domain}")


def _declare_billing(app: Scheduler) -> None:
    backlogs: dict[str, Iterator[int]] = {}

    def unsent_invoices(run: RunContext, limit: int) -> list[int]:
        backlog = backlogs.setdefault(run.id, iter(range(_random_for_run().randrange(150, 500))))
        if not (invoices := list(islice(backlog, limit))):
            del backlogs[run.id]
        return invoices

    @app.dataflow(
        Every("5m"),
        fetch=unsent_invoices,
        batch=50,
        group="billing",
        description="Renders and sends the invoices that are waiting, 50 at a time.",
        failover=True,
    )
    def send_invoices(invoices: list[int]) -> None:
        current_run().sleep(len(invoices) * 0.2)

    @app.every(
        "1m",
        group="billing",
        description="Captures authorised card payments. The gateway is not always there.",
        retries=1,
        backoff="10s",
        timeout="30s",
        failover=True,
    )
    def capture_payments() -> None:
        _work(0.4, 3)
        _call_gateway("/v2/captures")


def _declare_sales_figures(app: Scheduler) -> None:
    shared: dict[str, Any] = {"group": "reports", "failover": True}

    @app.every("10m", description="Copies new orders to the data warehouse.", **shared)
    def export_orders() -> None:
        _work(6, 18)

    @app.every("10m", description="Copies new refunds to the data warehouse.", **shared)
    def export_refunds() -> None:
        _work(3, 9)

    @app.job(
        after=[export_orders, export_refunds],
        description="Sums up sales by product and country.",
        **shared,
    )
    def aggregate_sales() -> None:
        _work(10, 35)

    @app.job(after=aggregate_sales, description="Redraws the sales dashboard.", **shared)
    def publish_dashboard() -> None:
        _work(1, 4)


def _declare_marketplace(app: Scheduler) -> None:
    @app.task(
        group="catalogue",
        description="Resizes a seller's photo. No seller can hold up the others.",
        rate="30/m",
        partition="{seller}",
        partition_concurrency=1,
    )
    def resize_photo(seller: str, photo: int) -> None:
        _work(1, 6)

    @app.task(group="catalogue", description="Shows the new photos, once all have been resized.")
    def publish_photos() -> None:
        _work(0.5, 2)

    @app.every("15m", group="catalogue", description="Takes in the sellers' photos as one batch.")
    def import_photos() -> None:
        calls = (resize_photo.prepare(seller, photo) for seller in _SELLERS for photo in range(3))
        app.batch(calls, then=publish_photos.prepare(), key=f"photos-{current_run().due:%d-%H%M}")

    @app.task(
        group="marketing", description="Mails the prices that a customer has asked to follow."
    )
    def mail_price_alert(customer: int) -> None:
        _work(0.2, 1)


def subscribe_customers(app: Scheduler) -> None:
    """Give some customers a run-time schedule each."""
    alerts = app.remote("mail_price_alert")
    for customer, trigger in {
        118: Every("20m"),
        207: Every("30m"),
        342: Cron("0 7 * * *", timezone=_BERLIN),
        586: Cron("30 18 * * FRI", timezone="Europe/Dublin"),
    }.items():
        alerts.schedule(trigger, key=f"customer-{customer}", args={"customer": customer})


def _render_receipt(order_id: int) -> str:
    _work(0.2, 1.2)
    return f"receipt-{order_id}.pdf"


def _call_gateway(path: str) -> None:
    """Pretend to call a payment gateway, which sometimes times out."""
    # By the clock, so that any hour has both runs that recover and runs that fail for good.
    run = current_run()
    if run.due.minute % 20 == 13 or (run.due.minute % 6 == 2 and run.attempt == 1):
        try:
            raise TimeoutError("the read operation timed out")
        except TimeoutError as error:
            raise GatewayTimeout(f"the payment gateway did not answer POST {path}") from error


def _send_mail(address: str) -> None:
    if address.endswith(".invalid"):
        raise MailboxUnknown(f"550 5.1.2 <{address}>: the domain does not exist")


def _work(shortest: float, longest: float) -> None:
    """Sleep for some seconds in this range. Most runs are quick, and a few take far longer."""
    current_run().sleep(shortest + (longest - shortest) * _random_for_run().betavariate(1.3, 4))


def _random_for_run() -> Random:
    """Return a generator that gives the same numbers for the same attempt."""
    run = current_run()
    return Random(f"{run.job} {run.due} {run.shard} {run.key} {run.attempt}")


def main(folder: Path, name: str) -> None:
    """Run the node called `name` until the demo stops it."""
    ParentPipe()
    (node,) = (each for each in NODES if each.name == name)
    app = node.scheduler(folder, shutdown_grace=0, allow_http=storefront.url_of(folder))
    node.declare_jobs(app)
    app.run()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
