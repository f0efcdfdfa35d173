"""Gives the demo's shop a history, by running real nodes on its store under a fake clock."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from random import Random

from onbeat._app.scheduler import Scheduler
from onbeat._core.time import DAY, HOUR, MINUTE, SECOND, Clock
from onbeat._engine.service import Service
from onbeat.admin import Admin
from onbeat.cli.demo import shop
from onbeat.cli.demo.node import store_url
from onbeat.cli.demo.shop import NODES, PRODUCTION, STAGING, ShopNode
from onbeat.stores import open_store
from onbeat.stores.protocols import StoreOptions, all_jobs
from onbeat.testing.simulation.driver import Simulation
from onbeat.testing.simulation.node import SteppedNode

_STORE_TIMEOUT_SECONDS = 30
# Milliseconds by which nodes notice work, as real ones are never on the dot.
_USUAL_LATENESS = 25


class FastForward(Simulation):
    """A simulation on a real store, whose clock jumps from each piece of work to the next.

    The harness can jump only on its own memory store, and a plain `Simulation` takes every poll,
    which for an hour on SQLite is minutes of real time.
    """

    def __init__(self, url: str, namespace: str, epoch: int) -> None:
        super().__init__(epoch)
        self._store = open_store(url, StoreOptions(namespace, _STORE_TIMEOUT_SECONDS, self.now))
        self._random = Random(epoch)
        self._quiet_nodes: list[_QuietNode] = []
        # When a planner and the dispatchers next have work, on the timeline.
        self._fire_at = self._claim_at = math.inf
        self._is_stale = True
        self.admin = Admin(url, namespace=namespace)
        self.admin._context.handle.opened = self._store

    def now(self) -> int:
        return self.epoch + self.timeline.elapsed

    def start(self, app: Scheduler) -> None:
        app._store_handle.opened = self._store
        seed = f"{app._settings.node_name} {self.now()}"
        node = _QuietNode(self, self._store, app, app._settings, seed=seed, wake_ups=False)
        app._producer.clock = node.clock
        # Nothing steps this service, which would pass for a stall.
        node.engine.notifier.vital = False
        # So that its planner does not send it looking for what other nodes may have fired.
        node.engine.node_state.listening = True
        self._quiet_nodes.append(node)
        self.nodes.append(node)
        self.run_for(0)

    def stop_nodes(self) -> None:
        for node in self.active_nodes():
            node.begin_stop()
        while self.active_nodes():
            self.run_for(100)

    def close(self) -> None:
        super().close()
        self._store.close()

    def _move_on(self, limit: float) -> None:
        # Most moves only take a handler through its sleep, and change nothing in the store.
        if self._is_stale or any(node.has_worked for node in self._quiet_nodes):
            self._look_ahead()
        super()._move_on(min(limit, self._fire_at, self._claim_at))
        engines = [node.engine for node in self.active_nodes()]
        at_work = [each for each in engines if not each.node_state.on_standby]
        now = self.timeline.elapsed
        if now == self._fire_at and at_work:
            self._random.choice(at_work).planner.wakeup.set()
        if now == self._claim_at:
            # The first in line takes most of the work.
            self._random.shuffle(self.nodes)
            for engine in at_work:
                engine.dispatcher.poll_now()
        self._is_stale = now in (self._fire_at, self._claim_at)

    def _look_ahead(self) -> None:
        """Ask the store when the next window is due, and when the next run is ready."""
        self._fire_at = self._first_noticed(job.wake_at for job in all_jobs(self._store))
        self._claim_at = self._first_noticed(queue.first for queue in self._store.queue_sizes(1))
        for node in self._quiet_nodes:
            node.has_worked = False

    def _first_noticed(self, instants: Iterable[int | None]) -> float:
        """Return when a node notices the earliest of these instants, on the timeline."""
        first = min((each for each in instants if each is not None), default=math.inf)
        lateness = 1 + round(self._random.expovariate(1 / _USUAL_LATENESS))
        return max(first, self.now()) + lateness - self.epoch


class _QuietNode(SteppedNode):
    """A simulated node that polls no more often than it renews its lease."""

    has_worked = False

    def turn_service(self, service: Service) -> None:
        engine, now = self.engine, self._timeline.elapsed
        if service is engine.planner or service is engine.dispatcher:
            self.has_worked = True
        super().turn_service(service)
        if self._turn_at[service] > now and not engine.node_state.grace_ends:
            beat = now + engine.node_state.settings.beat * 1000
            self._turn_at[service] = max(self._turn_at[service], beat)


def write_past(folder: Path, check: Callable[[], None]) -> None:
    """Record the shop's last days in the store. `check` is called often, and may raise to stop."""
    now = Clock().wall()
    with _Period.since(now - 6 * DAY, folder, PRODUCTION, check) as period:
        period.start_nodes(lambda _, app: shop.declare_daily_jobs(app), node_timeout="2d")
        period.run_until(now - HOUR - 2 * MINUTE)
    with _Period.since(now - 20 * MINUTE, folder, STAGING, check) as period:
        period.start_nodes(ShopNode.declare_jobs, node_timeout="10m")
        period.run_until(now)
    with _Period.since(now - HOUR - MINUTE, folder, PRODUCTION, check) as period:
        _play_the_last_hour(period, now)


def _play_the_last_hour(period: "_Period", now: int) -> None:
    """Run every job for an hour, with some operators' changes for the audit log."""
    support, on_call = (period.cluster.admin.acting_as(name) for name in ("support", "on-call"))
    on_call.put_job("report_disk_usage", shop.DISK_REPORT)
    period.start_nodes(ShopNode.declare_jobs, node_timeout="5m")
    shop.subscribe_customers(period.apps[0])
    period.run_until(now - 47 * MINUTE)
    support.run_now("send_daily_report")
    period.run_until(now - 38 * MINUTE)
    on_call.drain("frankfurt-2")
    period.run_until(now - 31 * MINUTE)
    on_call.undrain("frankfurt-2")
    period.run_until(now - 22 * MINUTE)
    support.pause("send_cart_reminders")
    support.pause_schedule("mail_price_alert", "customer-207")
    period.run_until(now - 9 * MINUTE)
    on_call.override("archive_old_orders", "0 4 * * *")
    period.run_until(now)
    # All this took a while. The stop needs a moment too, and must not end in the future.
    period.run_until(Clock().wall() - SECOND)


class _Period:
    """A stretch of simulated time, with one set of nodes from its start to its end."""

    def __init__(
        self, cluster: FastForward, folder: Path, check: Callable[[], None], cleanup: ExitStack
    ) -> None:
        self.cluster = cluster
        self.apps: list[Scheduler] = []
        self._folder = folder
        self._check = check
        self._cleanup = cleanup

    @classmethod
    @contextmanager
    def since(
        cls, start: int, folder: Path, namespace: str, check: Callable[[], None]
    ) -> Iterator["_Period"]:
        cluster = FastForward(store_url(folder), namespace, start)
        with ExitStack() as cleanup, closing(cluster):
            yield cls(cluster, folder, check, cleanup)
            cluster.stop_nodes()

    def start_nodes(
        self, declare: Callable[[ShopNode, Scheduler], None], node_timeout: str
    ) -> None:
        """Start the namespace's nodes. The longer the timeout, the fewer heartbeats to simulate."""
        for node in NODES:
            if node.namespace == self.cluster.admin.namespace:
                app = node.scheduler(self._folder, node_timeout=node_timeout, shutdown_grace=0)
                declare(node, app)
                self._cleanup.enter_context(app.locks)
                self.cluster.start(app)
                self.apps.append(app)

    def run_until(self, instant: int) -> None:
        def check_and_go_on() -> bool:
            self._check()
            return False

        self.cluster.run_for(instant - self.cluster.now(), check_and_go_on)
