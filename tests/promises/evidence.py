"""What a trial of a cluster leaves for the checker. Times are epoch seconds on the true clock."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from onbeat._core.limits import LimitEntry
from onbeat._core.records import Run
from tests.processes.ledger import Entry
from tests.promises.workload import Workload


@dataclass
class Process:
    """One node, from outside."""

    release: int
    ended: float = math.inf


@dataclass
class Fault:
    kind: str
    # None if it is the store's, and so everyone's.
    node: str | None
    began: float
    ended: float = math.inf

    def touches(self, since: float, until: float) -> bool:
        return self.began <= until and since <= self.ended


@dataclass
class Enqueue:
    task: str
    number: int
    key: str | None
    # By the store's clock.
    not_before: float
    # None if the call raised, so that its outcome is unknown.
    run: str | None = None
    partition: str | None = None
    # When the reply came, by the store's clock, and how many calls had begun by then.
    acknowledged: float = math.inf
    calls_before_reply: int = 0


@dataclass
class Cancellation:
    task: str
    key: str
    # How many enqueues came before it.
    after: int
    # Whether the caller was told that the run will never start. None if the call raised.
    confirmed: bool | None = None


class Held(NamedTuple):
    node_id: str
    job: str
    run: str
    token: int


class Sighting(NamedTuple):
    """The nodes' states, and then what they held, as an onlooker read them no earlier than `at`."""

    at: float
    states: dict[str, str]
    held: frozenset[Held]

    @classmethod
    def take(cls, store, at):
        states = {node.id: node.state for node in store.members().nodes}
        running = store.running(list(states))
        return cls(at, states, frozenset(Held(r.node, r.job, r.id, r.token) for r in running))


class Allowances(NamedTuple):
    """What the machine may add to the promised times, in seconds."""

    # To `node_timeout`, for a crash to be reaped.
    noticing: float
    # For a node to get through to the store again after a fault.
    recovery: float
    # Whether a node may be taken for dead with no fault of its own, as on a starved machine.
    starvation: bool
    # For an outcome to reach the store with no fault. Until then its run is unfinished there.
    writing: float = 0


class Figures(Counter):
    """How much a trial did, so that a quiet one cannot pass for a proof."""

    def __add__(self, other):
        return Figures(super().__add__(other))

    def __str__(self):
        return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in self.items())


@dataclass
class Evidence:
    workload: Workload
    allowances: Allowances
    # The furthest that the store's clock had got by a time.
    store_clock: Callable[[float], float] = float
    # Every window in this span of the store's clock must be accounted for.
    since: float = 0
    until: float = 0
    processes: dict[str, Process] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    sightings: list[Sighting] = field(default_factory=list)
    enqueues: list[Enqueue] = field(default_factory=list)
    # The size of each batch that was acknowledged, by id.
    batches: dict[str, int] = field(default_factory=dict)
    cancellations: list[Cancellation] = field(default_factory=list)
    # The runs that an operator asked to cancel.
    cancels: set[str] = field(default_factory=set)
    # The runs that kill their node as they start.
    poisons: set[str] = field(default_factory=set)
    # The jobs that one has asked to pause, at any time.
    paused: list[str] = field(default_factory=list)
    # Read in this order, since the cluster may still be working: the store's records, the run id
    # in each row that a `transaction()` wrote, and what the handlers wrote outside the product.
    history: list[Run] = field(default_factory=list)
    effects: list[str] = field(default_factory=list)
    ledger: list[Entry] = field(default_factory=list)
    # Only a simulation sees these: each run as it was claimed, also if it was then released, and
    # each hold that the store accepted, with the number of claimed runs before it.
    claims: list[Run] = field(default_factory=list)
    holds: list[tuple[int, LimitEntry]] = field(default_factory=list)
    # And these: the key and token of each step that was stored, with its run's token at the time,
    # and each batch's results.
    steps: list[tuple[str, int, int | None]] = field(default_factory=list)
    results: dict[str, list[tuple[int, str, str]]] = field(default_factory=dict)

    def faults_of(self, node, since=-math.inf, until=math.inf):
        return [each for each in self.faults if each.node == node and each.touches(since, until)]

    def figures(self):
        starts = Counter(each.run for each in self.ledger if each.event == "started")
        states = [state for each in self.sightings[-1:] for state in each.states.values()]
        return Figures(
            runs=len(starts),
            further_attempts=starts.total() - len(starts),
            acknowledged_tasks=sum(bool(each.run) for each in self.enqueues),
            enqueues_that_raised=sum(not each.run for each in self.enqueues),
            transactions=len(self.effects),
            crashes_by_runs=sum(each.kind == "crash" for each in self.faults),
            nodes_reaped=states.count("dead"),
        )
