"""The faults that a seed brings on its cluster."""

import math
from functools import partial

from onbeat import Cancelled
from tests.promises.evidence import Fault
from tests.promises.simulation.links import FATES, NetworkFault

MOST_NODES = 5
NODES_OF_A_LARGE_CLUSTER = 7
WRITES = ("claim", "claim", "fire", "complete", "commit", "end_node")


class Storm:
    def __init__(self, world):
        self._world, self._random, self._evidence = world, world.random, world.evidence
        self._release = 1
        self._most_nodes = NODES_OF_A_LARGE_CLUSTER if world.is_large else MOST_NODES
        # Those that have been neither killed nor told to stop.
        self._nodes = []
        # On the timeline: when the last of the faults so far ends.
        self.calm_at = 0
        self.count = 0
        world.crash = self._crash
        weights = {
            self._kill: 4,
            self._restart: 2,
            self._deploy: 2,
            self._freeze: 4,
            self._block_loop: 2,
            self._refuse_outcomes: 1,
            self._spoil_link: 5,
            self._trap: 5,
            self._spoil_clients_link: 1,
            self._spoil_store: 2,
            self._step_node_clock: 1,
            self._step_store_clock: 1,
            self._poison: 2,
        }
        # A seed with few kinds of fault has each of them often enough to go deep.
        kept = {kind: weight for kind, weight in weights.items() if self._random.random() < 0.7}
        self._weights = kept or weights

    def strike(self):
        self.count += 1
        self._random.choices(list(self._weights), list(self._weights.values()))[0]()

    def add_node(self, release=None):
        if len(self._nodes) < self._most_nodes:
            self._nodes.append(node := self._world.start_node(release or self._release))
            node.clock.skew = self._random.choice([0, 0, 700, -180_000, 180_000])

    def _kill(self):
        # Nodes that hold runs are the interesting ones.
        if node := self._take(lambda node: node.engine.executor.active()):
            self._record("kill", node.name, math.inf)
            self._end(node)
            # An old release can come back during a deploy.
            release = self._evidence.processes[node.name].release
            self._later(self._random.uniform(0, 6), lambda: self.add_node(release))

    def _poison(self):
        """Some runs of a task whose others are sound."""
        shapes = self._evidence.workload.shapes
        # A coroutine cannot be halted in the middle of the loop that all nodes share.
        tasks = [each for each in shapes if each.is_task and each.handler != "awaiting"]
        # An ordered run holds back its partition by design, and a shared key may not be its own.
        tasks = [each.name for each in tasks if each.calls in ("plain", "partitioned")]
        task = self._random.choice(tasks)
        for _ in range(self._random.choice([1, 1, 2, 3])):
            self._later(0, partial(self._world.clients.enqueue_poison, task))
        self._defer_calm(2)

    def _crash(self, name):
        """From the poison run's own thread. It goes on after the storm, as does the supervisor."""
        world = self._world
        node = next(each for each in world.nodes if each.name == name)
        self._record("crash", name, math.inf)
        if node in self._nodes:
            self._nodes.remove(node)
            release = self._evidence.processes[name].release
            world.later(self._random.uniform(0.1, 2), lambda: self.add_node(release))
        node.frozen = True
        world.later(0, lambda: self._end(node))
        world.timeline.suspend(math.inf, world.is_over)
        raise Cancelled("the simulation is over")

    def _restart(self, is_wanted=lambda node: True):
        if node := self._take(is_wanted):
            self._record("stop", node.name, math.inf)
            node.terminate(lambda: self._end(node))
            self._later(self._random.uniform(0, 2), self.add_node)

    def _deploy(self):
        """To the other release, a node at a time. It may stall half-way, or be overtaken."""
        self._release = release = 3 - self._release
        self._world.tell(f"deploy of release {release}")
        processes, delay = self._evidence.processes, 0
        for _ in range(self._random.randint(1, self._most_nodes)):
            self._later(
                delay, lambda: self._restart(lambda n: processes[n.name].release != release)
            )
            delay += self._random.uniform(0, 2)

    def _freeze(self):
        if self._nodes:
            self._freeze_node(self._random.choice(self._nodes))

    def _freeze_node(self, node):
        if not node.frozen:
            seconds = self._length()
            self._record("freeze", node.name, seconds)
            node.frozen, process = True, self._evidence.processes[node.name]
            self._later(seconds, lambda: setattr(node, "frozen", process.ended < math.inf))

    def _block_loop(self):
        """For a while, or until the node reports a stall and its supervisor replaces it."""
        if not (free := [node for node in self._nodes if not node.loop.blocked]):
            return
        node, seconds = self._random.choice(free), self._random.choice([self._length(), 15])
        self._record("block", node.name, seconds)
        node.loop.blocked = True
        self._later(seconds, lambda: setattr(node.loop, "blocked", False))

        def supervise():
            if node in self._nodes and "event loop" in node.engine.stalled():
                self._restart(lambda each: each is node)

        self._world.repeat(supervise, lambda: 0.5, lambda: not node.loop.blocked)

    def _refuse_outcomes(self):
        """It is recorded as no fault, so the checker excuses nothing for it."""
        refusals = self._world.refusals
        refusals.tracebacks = max(refusals.tracebacks, self._random.choice([0.3, 1]))
        self._world.tell(f"fault: the store refuses {refusals.tracebacks:.0%} of tracebacks")

    def _spoil_link(self):
        if clear := [node for node in self._nodes if not node.link.current_fault]:
            node = self._random.choice(clear)
            node.link.fault = self._network_fault(node.name, self._random.choice([0.15, 0.5, 1, 1]))

    def _trap(self):
        """A node freezes, or its requests are held up, just as it sends a write."""
        if not self._nodes:
            return
        node, method = self._random.choice(self._nodes), self._random.choice(WRITES)

        def spring():
            if self._random.random() < 0.3:
                self._freeze_node(node)
            elif not node.link.current_fault:
                node.link.fault = self._network_fault(node.name, 1, ("late",))

        node.link.traps[method] = spring
        self._later(3, node.link.traps.clear)

    def _spoil_clients_link(self):
        if not self._world.clients_link.current_fault:
            self._world.clients_link.fault = self._network_fault("clients", 0.5)

    def _spoil_store(self):
        """Down, frozen with requests waiting for it, or cut off from everyone."""
        world = self._world
        if not world.store_fault or world.store_fault.until <= world.timeline.elapsed:
            world.store_fault = self._network_fault(None, 1, (self._random.choice(FATES[:3]),))

    def _step_node_clock(self):
        for node in self._random.sample(self._nodes, min(len(self._nodes), 1)):
            node.clock.skew += self._random.choice([-86_400_000, -1500, 1500, 86_400_000])

    def _step_store_clock(self):
        millis = round(
            self._random.choice([-5000, -500, 500, 5000, 20_000]) * self._random.random()
        )
        self._record(f"step of {millis} ms", None, 0)
        self._world.step_store_clock(millis)

    def _network_fault(self, name, chance, fates=None):
        seconds, random = self._length(), self._random
        fates = fates or random.choice([FATES, ("late",), tuple(random.sample(FATES, 2))])
        self._record("network", name, seconds, f"{chance:.0%} {fates}")
        return NetworkFault(chance, fates, self._world.timeline.elapsed + round(seconds * 1000))

    def _length(self):
        """Short, about as long as a lease, or well past it."""
        low, high = self._random.choice([(0.05, 0.7), (0.7, 1.3), (1.3, 2), (1.3, 3)])
        return round(self._random.uniform(low, high) * self._evidence.workload.node_timeout, 3)

    def _take(self, is_wanted):
        if not self._nodes:
            return None
        node = self._random.choice(list(filter(is_wanted, self._nodes)) or self._nodes)
        self._nodes.remove(node)
        return node

    def _end(self, node):
        self._world.timeline.bury(node)
        self._evidence.processes[node.name].ended = self._world.now()

    def _record(self, kind, name, seconds, detail=""):
        now = self._world.now()
        self._world.tell(f"fault: {kind} of {name or 'the store'} for {seconds} s {detail}")
        self._evidence.faults.append(Fault(kind, name, now, now + seconds))
        if seconds < math.inf:
            self._defer_calm(seconds)

    def _later(self, seconds, action):
        self._defer_calm(seconds)
        self._world.later(seconds, action)

    def _defer_calm(self, seconds):
        self.calm_at = max(self.calm_at, self._world.timeline.elapsed + math.ceil(seconds * 1000))
