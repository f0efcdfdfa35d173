"""One seed's cluster: the real engine, a store, a network and clocks that all follow the seed."""

import logging
from bisect import bisect_right
from contextlib import ExitStack
from hashlib import blake2b
from random import Random
from unittest.mock import patch

import msgspec

from onbeat import Scheduler
from onbeat._shared.batches import read_results
from onbeat.admin import access, work
from onbeat.tasks import batching, enqueueing
from onbeat.testing.simulation.driver import Simulation
from onbeat.testing.simulation.timeline import FakeClock
from tests.processes.ledger import Entry
from tests.promises.clients import Clients
from tests.promises.evidence import Allowances, Evidence, Process, Sighting
from tests.promises.simulation.links import Link
from tests.promises.simulation.local_faults import Refusals
from tests.promises.simulation.nodes import ConcurrentNode
from tests.promises.simulation.timeline import GreenTimeline
from tests.promises.workload import Handlers, Workload

EPOCH = 1_900_000_000_000
# Reaping takes seven calls, of up to 60 ms each. To recover, a call may be waiting out its deadline
# of a second, and then a second's back-off. An outcome waits for a call, and then travels one way.
ALLOWANCES = Allowances(noticing=0.42, recovery=2.5, starvation=False, writing=0.09)
SIGHTING_SECONDS = 0.25
# One seed in so many has enough nodes for some to be backups, and the wake-ups that those need.
LARGE_EVERY = 20


class World(Simulation):
    def __init__(self, seed, store_class, narrate=None):
        """`narrate` is given a line for each store call, ledger entry and fault."""
        self.seed, self.random = seed, Random(seed)
        super().__init__(EPOCH + self.random.randrange(60_000), GreenTimeline())
        self.store = store_class(self.store_now)
        self.evidence = Evidence(Workload.draw(seed), ALLOWANCES, self._furthest_store_time)
        self.latency = self.random.choice([0.002, 0.002, 0.03])
        self.is_large = seed % LARGE_EVERY == LARGE_EVERY - 1
        self.has_wake_ups = self.random.random() < 0.7 or self.is_large
        self.store_fault = None
        # Is given the name of a node on which a poison run starts, and does not return.
        self.crash = None
        self.refusals = Refusals()
        self.signals = self.calls = 0
        # The names of the nodes that have been seen as backups.
        self.backups = set()
        # Of all that has happened, in order.
        self.digest = blake2b(digest_size=8)
        # Errors that the engine did not expect, and survived.
        self.crashes = []
        self._narrate = narrate
        # From each true time on: the store clock's offset, and the furthest that it had got.
        self._steps = [(0.0, 0, 0.0)]
        self._handlers = Handlers(self._record, list.append)
        self._undo = ExitStack()

    def __enter__(self):
        ids, clock = Random(f"ids {self.seed}"), FakeClock(self)
        self._undo.enter_context(patch.multiple(enqueueing, _random=ids, _clock=clock))
        self._undo.enter_context(patch.object(batching, "_random", ids))
        for module in (access, work):
            self._undo.enter_context(patch.object(module, "random", ids))
        listener = _LogListener(self)
        logger = logging.getLogger("onbeat")
        self._undo.enter_context(patch.multiple(logger, handlers=[listener], propagate=False))
        app = Scheduler("memory://")
        self.clients_link = app._store_handle.opened = Link(self, "clients", deadline=1)
        app._producer.clock = clock
        self.clients = Clients(app, self.evidence, self.random, lambda: self.store_now() / 1000)
        self.repeat(self._sight, lambda: SIGHTING_SECONDS, self.is_over)
        return self

    def __exit__(self, *_):
        self._narrate = None
        with self._undo:
            self.close()

    def now(self):
        return (self.epoch + self.timeline.elapsed) / 1000

    def store_now(self):
        return self.epoch + self.timeline.elapsed + self._steps[-1][1]

    def step_store_clock(self, millis):
        now = self.now()
        self._steps.append((now, self._steps[-1][1] + millis, self._furthest_store_time(now)))

    def is_over(self):
        return self.timeline.closed

    def start_node(self, release):
        name = f"node-{len(self.nodes)}"
        app = self.evidence.workload.application(
            release, self._handlers, "memory://", node_name=name
        )
        self.tell(f"{name} starts, with release {release}")
        self.evidence.processes[name] = Process(release)
        self.nodes.append(ConcurrentNode(self, name, app))
        return self.nodes[-1]

    def serve(self, client, method, arguments):
        if method == "complete":
            self.refusals.screen(arguments[0])
        answer = getattr(self.store, method)(*arguments)
        self.signals, self.calls = self.store.signals(), self.calls + 1
        self.digest.update(f"{self.timeline.elapsed} {client} {method}".encode())
        if self._narrate:
            self.tell(f"{client} {method}{arguments} -> {answer}")
        return answer

    def later(self, seconds, action):
        def wait_and_act():
            self.timeline.suspend(seconds, self.is_over)
            if not self.is_over():
                action()

        self.timeline.spawn(wait_and_act, "onbeat-later", None)

    def repeat(self, action, pause, until):
        def loop():
            while not (until() or self.is_over()):
                action()
                self.timeline.suspend(pause(), self.is_over)

        self.timeline.spawn(loop, "onbeat-repeat", None)

    def gather(self):
        evidence = self.evidence
        evidence.history = self.store.runs(None, None, None, 10**6)
        evidence.effects = self.store.effects
        evidence.claims, evidence.holds = self.store.claims, self.store.holds
        evidence.steps = self.store.steps
        evidence.results = {each: list(read_results(self.store, each)) for each in evidence.batches}
        self.digest.update(msgspec.json.encode([evidence.history, evidence.ledger]))
        return evidence

    def tell(self, line):
        if self._narrate:
            self._narrate(f"{self.now():.3f} {line}")

    def _run_until_idle(self):
        self.timeline.run_ready()

    def _move_on(self, limit):
        self.timeline.elapsed = int(min(limit, self.timeline.next_event()))

    def _furthest_store_time(self, at):
        _, offset, furthest = self._steps[bisect_right(self._steps, at, key=lambda s: s[0]) - 1]
        return max(at + offset / 1000, furthest)

    def _sight(self):
        self.evidence.sightings.append(Sighting.take(self.store, self.now()))
        self.backups.update(each.name for each in self.nodes if each.engine.node_state.turn)

    def _record(self, event, run):
        if not self.is_over():
            self.evidence.ledger.append(entry := Entry.of(event, run, self.now()))
            self.tell(entry)
            if event == "started" and run.id in self.evidence.poisons:
                self.crash(run.node)


class _LogListener(logging.Handler):
    def __init__(self, world):
        super().__init__()
        self._world = world

    def emit(self, record):
        self._world.tell(f"log: {record.getMessage()}")
        # Handlers' own errors go to another logger.
        if record.exc_info and record.name == "onbeat" and not self._world.is_over():
            self._world.crashes.append(self.format(record))
