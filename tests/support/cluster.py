"""Real engine nodes on a real store, turned by hand under a fake clock.

Handlers run on the engine's own threads. `current_run().sleep()` waits for the fake clock, and
time moves only when every handler has ended or is asleep.
"""

import math
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from random import Random
from threading import Event, Lock

from onbeat import Admin, Scheduler, StoreError, current_run
from onbeat.engine.node import EngineNode
from onbeat.model.clock import Clock
from onbeat.model.durations import to_millis
from onbeat.model.instants import from_epoch, to_epoch
from onbeat.policies.outcomes import Stop
from onbeat.stores import open_store
from onbeat.stores.protocols import StoreOptions

START = datetime(2030, 1, 7, tzinfo=UTC)  # A Monday.


@dataclass
class Sleeper:
    until: int
    stop: Event
    gate: Event = field(default_factory=Event)


class NodeClock(Clock):
    def __init__(self, cluster, skew):
        self.cluster = cluster
        self.skew = skew
        self.sleepers = []
        self.lock = Lock()
        self.monotonic = lambda: cluster.elapsed / 1000

    def wall(self):
        return self.cluster.epoch + self.cluster.elapsed + self.skew

    def wait(self, event, seconds):
        sleeper = Sleeper(self.cluster.elapsed + round(seconds * 1000), event)
        with self.lock:
            self.sleepers.append(sleeper)
        sleeper.gate.wait()

    def wake_sleepers(self):
        with self.lock:
            for sleeper in list(self.sleepers):
                if sleeper.until <= self.cluster.elapsed or sleeper.stop.is_set():
                    self.sleepers.remove(sleeper)
                    sleeper.gate.set()


class Link:
    """One node's path to the store, which can fail."""

    def __init__(self, store):
        self.store = store
        self.down = False
        self.calls = []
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
            if self.down:
                raise StoreError("the link is down")
            fault, when = self._faults.get(method, (None, None))
            if fault and when(*arguments):
                del self._faults[method]
                return fault(lambda: getattr(self.store, method)(*arguments))
            return getattr(self.store, method)(*arguments)

        return call


class SteppedNode:
    def __init__(self, cluster, app, skew, seed):
        self.cluster = cluster
        self.clock = NodeClock(cluster, skew)
        self.link = Link(cluster.store)
        self.engine = EngineNode(
            self.link,
            app._settings,
            app._registry.roster,
            app._events,
            clock=self.clock,
            random=Random(seed),
        )
        self.engine.wake_ups.patience = 0
        # A server's wake-ups arrive in real time, so on those stores the nodes only poll.
        services = [
            service
            for service in self.engine.services
            if cluster.wake_ups or service is not self.engine.wake_ups
        ]
        self.turn_at = dict.fromkeys(services, 0)
        self.frozen = False

    @property
    def id(self):
        return self.engine.presence.lease.node.id

    @property
    def active(self):
        return not self.frozen and not self.engine.heartbeat.left.is_set()

    def kill(self):
        self.frozen = True

    def begin_stop(self):
        self.engine.begin_stop(self.engine.presence.settings.shutdown_grace / 1000)
        self.cluster.advance(0)

    def turn(self):
        """Give each service that wants one a turn. True if any did."""
        self.await_handlers()
        turned = False
        for service, turn_at in self.turn_at.items():
            wanted = service.alarm.is_set() or turn_at <= self.cluster.elapsed
            if self.active and (wanted or service is self.engine.wake_ups):
                delay = service.turn() * 1000
                if 0 < delay < math.inf:
                    delay = max(math.ceil(round(delay, 6)), 1)
                self.turn_at[service] = self.cluster.elapsed + delay
                self.await_handlers()
                turned |= wanted
        return turned or any(service.alarm.is_set() for service in self.turn_at)

    def await_handlers(self):
        self.clock.wake_sleepers()
        give_up = time.monotonic() + 30
        while len(self.engine.executor.active()) != len(self.clock.sleepers):
            assert time.monotonic() < give_up, "a handler neither ended nor slept"
            time.sleep(0.0001)
        if any(each.stop.is_set() for each in self.clock.sleepers):
            self.await_handlers()

    def next_event(self):
        return min([*self.turn_at.values(), *(each.until for each in self.clock.sleepers)])

    def close(self):
        self.frozen = True
        for execution in self.engine.executor.active():
            execution.stop.send(Stop.SHUTDOWN)
        for sleeper in self.clock.sleepers:
            sleeper.gate.set()
        self.engine.executor.close()


@dataclass
class Start:
    """A handler's own note that it was called."""

    job: str
    due: datetime
    at: datetime
    node: str
    attempt: int
    token: int


class Cluster:
    def __init__(self, url, namespace):
        self.epoch = to_epoch(START, "start")
        self.elapsed = 0
        self.store_step = 0
        self.wake_ups = url.startswith("memory")
        self.store = open_store(url, StoreOptions(namespace, 20, self._store_now))
        self.admin = Admin(url, namespace=namespace)
        self.admin._choice.opened = self.store
        self.nodes = []
        self.ledger = []
        self.labels = []

    def _store_now(self):
        return self.epoch + self.elapsed + self.store_step

    @property
    def now(self):
        return from_epoch(self._store_now())

    def app(self, **options):
        app = Scheduler("memory://", **options)
        app._choice.opened = self.store
        return app

    def handler(self, takes=0, *, stubborn=False):
        """Notes its start, then takes that long. A stubborn one does not look for a stop."""

        def handle():
            run = current_run()
            self.ledger.append(Start(run.job, run.due, self.now, run.node, run.attempt, run.token))
            if stubborn:
                run._clock.wait(Event(), to_millis(takes, "takes") / 1000)
            elif takes:
                run.sleep(takes)

        return handle

    def start(self, app, *, skew=0, begin=True):
        node = SteppedNode(self, app, skew, seed=f"{self.admin._choice.namespace}{len(self.nodes)}")
        self.nodes.append(node)
        if begin:
            self.advance(0)
        return node

    def advance(self, duration):
        end = self.elapsed + to_millis(duration, "duration")
        while True:
            for _ in range(10_000):
                if not [node for node in self.nodes if node.active and node.turn() and node.active]:
                    break
            else:
                raise AssertionError("a service keeps asking for another turn")
            if self.elapsed >= end:
                return
            self.elapsed = min([end, *(node.next_event() for node in self.nodes if node.active)])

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
        for node in self.nodes:
            node.close()
        self.store.close()
