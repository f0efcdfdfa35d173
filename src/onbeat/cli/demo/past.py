"""The shop's last days, as the engine itself would have recorded them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from onbeat.cli.demo import shop
from onbeat.cli.demo.fast_forward import FastForward
from onbeat.cli.demo.node import store_in
from onbeat.cli.demo.shop_node import NODES, PRODUCTION, STAGING, ShopNode
from onbeat.model.clock import Clock
from onbeat.model.durations import DAY, HOUR, MINUTE, SECOND
from onbeat.scheduler import Scheduler


def write_past(folder: Path, check: Callable[[], None]) -> None:
    """`check` is called all along, and may raise to break off."""
    now = Clock().wall()
    with _Era.since(now - 6 * DAY, folder, PRODUCTION, check) as era:
        era.start_nodes(lambda _, app: shop.declare_daily_jobs(app), node_timeout="2d")
        era.run_until(now - HOUR - 2 * MINUTE)
    with _Era.since(now - 20 * MINUTE, folder, STAGING, check) as era:
        era.start_nodes(ShopNode.declare_jobs, node_timeout="10m")
        era.run_until(now)
    with _Era.since(now - HOUR - MINUTE, folder, PRODUCTION, check) as era:
        _play_the_last_hour(era, now)


def _play_the_last_hour(era: "_Era", now: int) -> None:
    support, on_call = (era.cluster.admin.acting_as(name) for name in ("support", "on-call"))
    on_call.put_job("report_disk_usage", shop.DISK_REPORT)
    era.start_nodes(ShopNode.declare_jobs, node_timeout="5m")
    era.run_until(now - 47 * MINUTE)
    support.run_now("send_daily_report")
    era.run_until(now - 38 * MINUTE)
    on_call.drain("frankfurt-2")
    era.run_until(now - 31 * MINUTE)
    on_call.undrain("frankfurt-2")
    era.run_until(now - 22 * MINUTE)
    support.pause("send_cart_reminders")
    era.run_until(now - 9 * MINUTE)
    on_call.override("archive_old_orders", "0 4 * * *")
    era.run_until(now)
    # All this took a while. The stop needs a moment too, and must not end in the future.
    era.run_until(Clock().wall() - SECOND)


class _Era:
    """The life of one set of nodes."""

    def __init__(
        self, cluster: FastForward, folder: Path, check: Callable[[], None], cleanup: ExitStack
    ) -> None:
        self.cluster = cluster
        self._folder = folder
        self._check = check
        self._cleanup = cleanup

    @classmethod
    @contextmanager
    def since(
        cls, start: int, folder: Path, namespace: str, check: Callable[[], None]
    ) -> Iterator["_Era"]:
        cluster = FastForward(store_in(folder), namespace, start)
        with ExitStack() as cleanup, closing(cluster):
            yield cls(cluster, folder, check, cleanup)
            cluster.stop_nodes()

    def start_nodes(
        self, declare: Callable[[ShopNode, Scheduler], None], node_timeout: str
    ) -> None:
        """The longer the timeout, the fewer heartbeats there are to play."""
        for node in NODES:
            if node.namespace == self.cluster.admin.namespace:
                app = node.scheduler(self._folder, node_timeout=node_timeout, shutdown_grace=0)
                declare(node, app)
                self._cleanup.enter_context(app.locks)
                self.cluster.start(app)

    def run_until(self, instant: int) -> None:
        def is_broken_off() -> bool:
            self._check()
            return False

        self.cluster.run_for(instant - self.cluster.now(), is_broken_off)
