"""The harness's simulation on any store, with faults that an application's tests do not need.

It takes every heartbeat and poll, where `Harness` jumps over idle time.
"""

from dataclasses import dataclass
from datetime import UTC, datetime

from onbeat import Admin, Scheduler, StoreError, current_run
from onbeat._core.time import from_epoch, to_epoch, to_millis
from onbeat._runner.context import attempt_of
from onbeat.stores import open_store
from onbeat.stores.protocols import StoreOptions
from onbeat.testing.simulation.driver import Simulation
from onbeat.testing.simulation.node import SteppedNode

START = datetime(2030, 1, 7, tzinfo=UTC)  # A Monday.


class Link:
    """One node's path to the store, which can fail."""

    def __init__(self, store):
        self.store = store
        self.down = False
        self.calls = []
        # The bucket of each call of `kv_entries`.
        self.buckets_read = []
        # Each is called in place of the next call of its method that is accepted by `when`.
        self._faults = {}

    def intercept(self, method, fault, when=lambda *arguments: True):
        self._faults[method] = fault, when

    def lose(self, what, method, when=lambda *arguments: True):
        """Lose the next "request" or "reply". Returns a list that gets the lost call."""
        lost = []

        def fault(call):
            lost.append(call)
            if what == "reply":
                call()
            raise StoreError(f"the {what} was lost")

        self.intercept(method, fault, when)
        return lost

    def __getattr__(self, method):
        def call(*arguments):
            self.calls.append(method)
            if method == "kv_entries":
                self.buckets_read.append(arguments[0])
            if self.down:
                raise StoreError("the link is down")
            fault, when = self._faults.get(method, (None, None))
            if fault and when(*arguments):
                del self._faults[method]
                return fault(lambda: getattr(self.store, method)(*arguments))
            return getattr(self.store, method)(*arguments)

        return call


class Node(SteppedNode):
    def __init__(self, cluster, app, skew, seed):
        self.cluster = cluster
        self.link = Link(cluster.store)
        super().__init__(
            cluster.simulation,
            self.link,
            app,
            app._settings,
            seed=seed,
            wake_ups=cluster.has_wake_ups,
        )
        self.clock.skew = skew

    @property
    def id(self):
        return self.engine.node_state.lease.node.id

    def kill(self):
        self.frozen = True

    def begin_stop(self):
        super().begin_stop()
        self.cluster.advance(0)


@dataclass
class Start:
    """A handler's own record that it was called."""

    job: str
    due: datetime
    at: datetime
    node: str
    attempt: int
    token: int


class Cluster:
    def __init__(self, url, namespace):
        self.epoch = to_epoch(START, "start")
        self.simulation = Simulation(self.epoch)
        self.store_step = 0
        self.has_wake_ups = url.startswith("memory")
        self.store = open_store(url, StoreOptions(namespace, 20, self._store_now))
        self.admin = Admin(url, namespace=namespace)
        self.admin._context.handle.opened = self.store
        # Or an Admin would find no store, and so no fake clock.
        self.store.migrate()
        self.nodes = self.simulation.nodes
        self.ledger = []
        self.labels = []

    @property
    def elapsed(self):
        return self.simulation.timeline.elapsed

    @elapsed.setter
    def elapsed(self, millis):
        self.simulation.timeline.elapsed = millis

    def _store_now(self):
        return self.epoch + self.elapsed + self.store_step

    @property
    def now(self):
        return from_epoch(self._store_now())

    def app(self, **options):
        app = Scheduler("memory://", **options)
        app._store_handle.opened = self.store
        return app

    def handler(self, takes=0, *, stubborn=False):
        """Records its start, then takes that long. A stubborn one does not look for a stop."""

        def handle():
            run = current_run()
            self.ledger.append(Start(run.job, run.due, self.now, run.node, run.attempt, run.token))
            if stubborn:
                attempt_of(run).clock.sleep(to_millis(takes, "takes") / 1000)
            elif takes:
                run.sleep(takes)

        return handle

    def start(self, app, *, skew=0, begin=True):
        node = Node(self, app, skew, seed=f"{self.admin.namespace}{len(self.nodes)}")
        self.nodes.append(node)
        if begin:
            self.advance(0)
        return node

    def advance(self, duration):
        self.simulation.run_for(to_millis(duration, "duration"))

    def seconds(self, instant):
        return (instant - START).total_seconds()

    def started(self, job=None):
        """The windows that handlers were called for, in seconds from the start."""
        return [self.seconds(each.due) for each in self.ledger if job in (None, each.job)]

    def history(self, job=None):
        """Each record's window and state, oldest first."""
        runs = self.admin.runs(job=job, limit=100_000)
        return [(self.seconds(run.due), run.state) for run in reversed(runs)]

    def close(self):
        self.simulation.close()
        self.admin.close()
        self.store.close()
