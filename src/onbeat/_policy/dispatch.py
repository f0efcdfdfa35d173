"""What a node claims next: which queues are worth asking, and how its free slots are shared out.

The dispatcher describes the node as a `Capacity`, and gets a `Shortlist` of ready queues from its
`QueueTracker`. The shortlist plans a `Claim`, and the store's answer goes back to
`QueueTracker.observe`. Times are the store's.

Tasks take turns. A claim asks only so many queues for each pool: those of the highest priority, and
among equals those that have waited longest. A queue that ran empty comes back first in line, unless
others have waited since before its last turn. A queue whose ready runs this node cannot take is not
asked again until a poll, a wake-up for its job, or the end of one of its job's runs here.

A claim starts at the head that the node knows, which is its request's `since`. PostgreSQL keeps the
rows of claimed runs while any snapshot can see them, and the claim thus need not pass those.
"""

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple, TypeAlias

from msgspec.structs import replace

from onbeat._core.limits import Limits
from onbeat._core.operations import ClaimRequest, ClaimResult, PartitionRules, QueueHead
from onbeat._core.partitions import parent_queue
from onbeat._policy.cluster import AffinityPolicy
from onbeat._policy.crashes import CircuitBreaker
from onbeat._policy.queues import Partitioning, PoolName, QueueSpec, group_size, parse_queue_name

# The most runs that one claim takes from a queue, and from a queue of large payloads.
_BATCH = 1000
_HEAVY_BATCH = 8
# Each pool keeps this many slots from tasks, so that a window need not wait for one.
_WINDOW_SLOTS = 1
# The most queues of tasks that one claim asks for each pool. The others have their turns after
# them, since each queue that is asked costs as much as several runs.
_MOST_QUEUES = 32
# Of how many queues that have run empty the last turn is remembered.
_MOST_EMPTIED = 10_000
# Milliseconds. A queue that a rate has closed for longer is asked even so, as the clock may step.
_LONGEST_CLOSED = 5000
# Milliseconds. A node stops other work for suspects, and must not keep doing so for paused ones.
_PAUSED_SUSPECTS_WAIT = 60_000
_NO_LIMITS = Limits()


class JobRouting(NamedTuple):
    """How this node runs a job."""

    pool: PoolName
    limits: Limits = _NO_LIMITS
    # The job's name, and then its aliases.
    names: tuple[str, ...] = ()
    failover: bool = False
    # The kind of queue in which all its runs belong, if there is one.
    partitioning: Partitioning | None = None
    # Its limit of one is what keeps its windows from overlapping, so no operator can change that.
    is_exclusive: bool = False
    paused_partitions: tuple[str, ...] = ()

    @property
    def is_limited(self) -> bool:
        """Whether one of its runs may have to wait for others."""
        return self.limits != _NO_LIMITS or self.partitioning is not None


class SuspectQueue(NamedTuple):
    """A queue whose runs may kill a node."""

    queue: str
    # How many of them one node may try at once, and how many this one is trying.
    most: int
    here: int = 0
    # No other node may run them.
    is_pinned: bool = False
    # Tries of its job have killed nodes already.
    is_likely: bool = False


class Capacity(NamedTuple):
    """What a node has room for, and may take, at the time of one claim."""

    # Free slots, including the one that each pool keeps for windows.
    free: Mapping[PoolName, int]
    paused_jobs: frozenset[str] = frozenset()
    affinity_policy: AffinityPolicy | None = None
    # How many runs may be prefetched from each queue, beyond the free slots.
    prefetch_limits: Mapping[str, int] = {}
    # The most that one claim may take from a task's queue.
    most_tasks: int = _BATCH
    # The slots of handlers that wait for a task's result, and those tasks, which may use them.
    lent: Mapping[PoolName, int] = {}
    awaited: frozenset[str] = frozenset()
    # The jobs whose circuit breakers have tripped.
    tripped: Mapping[str, CircuitBreaker] = {}
    # The one queue of suspects that is open, and what the node takes from the queues of other runs.
    suspects: SuspectQueue | None = None
    takes: Literal["all", "windows", "nothing"] = "all"
    # The pools that have no free slots because they are unfit, or the node is drained.
    closed: frozenset[PoolName] = frozenset()
    # How many more tasks the node may take in its life, if there is a limit.
    tasks_left: int = sys.maxsize


class TopQueues(NamedTuple):
    """Of a pool's queues that have ready runs, those of the best rank."""

    rank: int
    queues: list[str]
    # Whether the runs of them all may be prefetched, and so wait on this node for a slot.
    may_wait: bool
    # The ready queues of that rank whose turn has not come, each with whether its runs may wait.
    # They are many and seldom matter, so they are found as this is read.
    later: Iterator[tuple[str, bool]]


class Claim(NamedTuple):
    """What to ask of the store in one round."""

    requests: list[ClaimRequest]
    survey: bool
    # Whether it leaves queues that this node could take runs from for a later claim.
    passes_over: bool


@dataclass(slots=True)
class _KnownQueue:
    """What a node knows about one queue that has pending runs."""

    name: str
    spec: QueueSpec
    rank: int
    # Its task, if it takes turns with others. Windows and suspects do not wait for a turn.
    task: str | None
    # Its earliest `ready_at`, and since when that has been known. A preference lapses from then,
    # because a released run keeps its place, however long ago it was ready.
    first: int
    known_since: int
    # When it will next have a run that is worth asking for.
    ask_at: float = math.inf
    # The serial number of the last request to it, so that equals take turns.
    last_asked: int = 0
    # Until when its task's rate, or a hold, lets none of its runs start.
    closed_until: int = 0

    def ask_from(self, time: float) -> None:
        self.ask_at = max(time, self.closed_until)


class _ReadyQueue(NamedTuple):
    """A queue that has ready runs, and that this node can serve."""

    known: _KnownQueue
    routing: JobRouting
    # For how long this node leaves its runs to other nodes, and when it may thus ask for them.
    wait: float
    opens_at: float


# Queues that take turns with each other: their rank, their tasks' pool, and whether they have had a
# turn yet. The pool is empty for those that need not wait for one.
_Line: TypeAlias = tuple[int, PoolName | Literal[""], bool]


class QueueTracker:
    """What a node knows about the queues, from the answers to its claims and from wake-ups."""

    def __init__(self) -> None:
        self._queues: dict[str, _KnownQueue] = {}
        # The same queues, in the order of their turns, by the routings that were last given.
        self._lines: dict[_Line, dict[str, _KnownQueue]] = {}
        self._routings: Mapping[str, JobRouting] = {}
        # When a queue last gave less than was asked. The runs that were ready then are not for this
        # node at present: their key is busy, their job is saturated, or it has no handler.
        self._drained_at: dict[str, int] = {}
        self._requests_made = 0
        # The `last_asked` of tasks' queues that have run empty, and of the last to leave each line.
        self._emptied: dict[str, int] = {}
        self._reached: dict[_Line, int] = {}
        # Whether other queues that seem ready may well be empty too, as the last that were asked.
        self._is_outdated = False

    def expect(self, queue: str, ready_at: int, now: int = 0) -> None:
        """Learn of a pending run without asking the store."""
        if known := self._with_run(parent_queue(queue), ready_at, now):
            known.ask_from(min(ready_at, known.ask_at))

    def __len__(self) -> int:
        return len(self._queues)

    def reconsider(self) -> None:
        """Forget which queues were drained, so that the next answer can reopen any of them."""
        self._drained_at.clear()

    def unblock(self, jobs: set[str]) -> None:
        """Reopen these jobs' drained queues, whose runs may have waited for some that ended."""
        for name in self._drained_at:
            if (known := self._queues[name]).spec.job in jobs:
                known.ask_from(0)

    def has_blocked_placed_runs(self) -> bool:
        """Whether ready runs that are meant for one node could not be claimed, as under a limit."""
        return any(self._queues[name].spec.node for name in self._drained_at)

    def observe(self, claim: Claim, claimed: ClaimResult) -> None:
        """Learn from the answer to a claim. Queues that it should list, and does not, are empty."""
        requests, survey, passes_over = claim
        self._is_outdated = passes_over and not (survey or claimed.runs)
        given: Counter[str] = Counter()
        for queue, count in Counter(map(attrgetter("queue"), claimed.runs)).items():
            given[parent_queue(queue)] += count
        for request in requests:
            self._requests_made += 1
            known = self._queues[request.queue]
            # Or another queue of its task would be first again whenever the limit allows a run.
            if given[request.queue] or not request.is_limited:
                self._leave_line(known)
                self._reached[self._line_of(known)] = known.last_asked
                known.last_asked = self._requests_made
                self._join_line(known)
            known.ask_at = math.inf
            self._drained_at.pop(request.queue, None)
            again_at = claimed.ask_again.get(request.queue)
            known.closed_until = min(again_at or 0, claimed.now + _LONGEST_CLOSED)
            has_paused = request.partitions and request.partitions.paused
            if has_paused and group_size(known.spec) and not given[request.queue]:
                known.closed_until = claimed.now + _PAUSED_SUSPECTS_WAIT
            if given[request.queue] < request.limit and again_at is None:
                self._drained_at[request.queue] = claimed.now
        looked_at = self._queues.keys() if survey else {request.queue for request in requests}
        for name in looked_at - {head.queue for head in claimed.heads}:
            self._forget(self._queues[name])
        for head in claimed.heads:
            self._observe_head(head, claimed.now)
        for queue in claimed.ask_again.keys() - {request.queue for request in requests}:
            self.expect(queue, claimed.now, claimed.now)

    def shortlist(
        self, now: int, routings: Mapping[str, JobRouting], capacity: Capacity
    ) -> "Shortlist":
        """The ready queues that this node can serve, of which only a few tasks have their turn.

        It passes over no more of a pool's ready tasks than it lists.
        """
        if routings is not self._routings:
            self._sort_into_lines(routings)
        listed, next_ready, has_more = [], math.inf, False
        places = dict.fromkeys(capacity.free, _MOST_QUEUES)
        # An awaited task may be all that the node has room for, and a tripped one is a suspect.
        skip_the_line = capacity.awaited.union(capacity.tripped)
        for (_, pool, _), line in sorted(self._lines.items()):
            for known in line.values():
                if known.ask_at > now:
                    next_ready = known.ask_at if known.ask_at < next_ready else next_ready
                    continue
                in_line = pool and known.task not in skip_the_line
                if in_line and pool and not places[pool]:
                    has_more = True
                    if not skip_the_line:
                        break
                elif queue := _ready_queue(known, routings, capacity):
                    listed.append(queue)
                    if in_line and pool and queue.opens_at <= now:
                        places[pool] -= 1
        listed.sort(key=_PLACE_IN_LINE)
        later = partial(self._later, {each.known.name for each in listed}, now, capacity)
        return Shortlist(now, listed, later if has_more else None, next_ready, self._is_outdated)

    def _later(
        self, listed: set[str], now: int, capacity: Capacity, rank: int, pool: PoolName
    ) -> Iterator[tuple[str, bool]]:
        for was_asked in (False, True):
            for name, known in self._lines.get((rank, pool, was_asked), {}).items():
                if known.ask_at <= now and name not in listed:
                    queue = _ready_queue(known, self._routings, capacity)
                    if queue and queue.opens_at <= now:
                        yield name, _may_wait(known.spec, queue.routing)

    def waiting(self, claim: Claim, now: int) -> set[str]:
        """The queues that the claim leaves for a later one.

        Only for a survey is it worth leaving out those that are not ready.
        """
        names: Iterable[str] = self._queues
        if claim.survey:
            names = (name for name, known in self._queues.items() if known.ask_at <= now)
        return set(names).difference(request.queue for request in claim.requests)

    def _sort_into_lines(self, routings: Mapping[str, JobRouting]) -> None:
        old, self._routings, self._lines = self._routings, routings, {}
        for known in sorted(self._queues.values(), key=attrgetter("last_asked")):
            # An operator may have raised a limit, or resumed a partition.
            if old and old.get(job := known.spec.job or "") != routings.get(job):
                known.closed_until, known.ask_at = 0, known.first
            self._join_line(known)

    def _line_of(self, known: _KnownQueue) -> _Line:
        routing = self._routings.get(known.task) if known.task else None
        return known.rank, routing.pool if routing else "", bool(known.last_asked)

    def _join_line(self, known: _KnownQueue) -> None:
        self._lines.setdefault(self._line_of(known), {})[known.name] = known

    def _leave_line(self, known: _KnownQueue) -> None:
        line = self._line_of(known)
        del self._lines[line][known.name]
        if not self._lines[line]:
            del self._lines[line]

    def _forget(self, known: _KnownQueue) -> None:
        self._leave_line(self._queues.pop(known.name))
        self._drained_at.pop(known.name, None)
        if known.task and known.last_asked:
            if len(self._emptied) >= _MOST_EMPTIED:
                self._emptied.clear()
            self._emptied[known.name] = known.last_asked

    def _admit(self, known: _KnownQueue) -> None:
        """Put a new queue first in line, unless others have waited since before its last turn.

        Otherwise a task that enqueues itself would always come before one with a backlog.
        """
        rank, pool, _ = self._line_of(known)
        if self._emptied.pop(known.name, 0) > self._reached.get((rank, pool, True), 0):
            self._requests_made += 1
            known.last_asked = self._requests_made
        self._queues[known.name] = known
        self._join_line(known)

    def _with_run(self, queue: str, ready_at: int, now: int) -> _KnownQueue | None:
        """The queue, which has a run of this time. None for a queue of a later release."""
        if known := self._queues.get(queue):
            if ready_at < known.first:
                known.first, known.known_since = ready_at, now
        elif spec := parse_queue_name(queue):
            task = spec.job if spec.kind == "task" and not group_size(spec) else None
            known = _KnownQueue(queue, spec, rank_of(spec), task, ready_at, now)
            self._admit(known)
        return known

    def _observe_head(self, head: QueueHead, now: int) -> None:
        if not (known := self._with_run(head.queue, head.first, now)):
            return
        known.first = head.first
        if head.first > self._drained_at.get(head.queue, -1):
            self._drained_at.pop(head.queue, None)
            known.ask_from(head.first)
        elif head.upcoming is not None:
            # Its head is a run that this node could not get, so only a later one counts.
            known.ask_from(min(head.upcoming, known.ask_at))


_PLACE_IN_LINE = attrgetter("known.rank", "known.last_asked")


class Shortlist:
    """The queues among which one round shares out the node's slots. It is for one moment only."""

    def __init__(
        self,
        now: int,
        queues: list[_ReadyQueue],
        later: Callable[[int, PoolName], Iterator[tuple[str, bool]]] | None,
        next_ready: float,
        is_outdated: bool,
    ) -> None:
        """`queues` are in order of rank, and among equals the longest unasked is first."""
        self._now = now
        self._queues = queues
        # Finds the ready queues of a rank and a pool whose turn has not come, if there are any.
        self._later = later
        # When the first queue that is not ready will be.
        self._next_ready = next_ready
        self._is_outdated = is_outdated

    def claim(self, capacity: Capacity, polling: bool = False) -> Claim:
        """The next claim. Unless the node is `polling`, one with no requests need not be made."""
        requests = self._requests(capacity)
        asked = {request.queue for request in requests}
        are_open = [each.known for each in self._queues if each.opens_at <= self._now]
        # Windows are placed on nodes, and each node must see what the others have taken.
        has_windows = any(each.spec.kind == "window" and each.name in asked for each in are_open)
        survey = polling or has_windows or self._is_outdated
        if survey:
            # With `since`, a survey could show earlier runs, which would be taken for unclaimable.
            requests = [replace(request, since=0) for request in requests]
        return Claim(requests, survey, bool(self._later) or len(are_open) > len(asked))

    def next_ask(self, capacity: Capacity) -> float:
        """When the next claim may be worth making, or infinity.

        A ready queue with no room needs no timer, because a freed slot wakes the dispatcher.
        """
        return min([self._next_ready, *(each.opens_at for each in self._with_room(capacity))])

    def left_to_others(self, by: int, capacity: Capacity) -> int | None:
        """When this node last learnt of a queue that was ready `by` then, but is for others."""
        times = (
            known.known_since
            for known, _, wait, _ in self._with_room(capacity)
            if known.ask_at <= by and wait and (known.spec.node or wait < math.inf)
        )
        return max(times, default=None)

    def suspects(self, capacity: Capacity) -> list[SuspectQueue]:
        """The open queues of suspects, of the pools that the node may claim for.

        Large groups come first, as most of their runs are sound.
        """
        found = []
        for known, routing, _, opens_at in self._queues:
            spec = known.spec
            # Making room for a run that the node cannot take would only stop its other pool.
            if opens_at > self._now or routing.pool in capacity.closed:
                continue
            if not (most := _most_suspects(spec, capacity)):
                continue
            breaker = _breaker(spec, capacity)
            if not breaker or self._now >= breaker.next_try:
                order = -most, known.rank, known.first
                is_pinned = spec.affinity == "pinned"
                is_likely = bool(breaker and breaker.is_pausing)
                found.append((order, SuspectQueue(known.name, most, 0, is_pinned, is_likely)))
        return [suspects for _, suspects in sorted(found)]

    def top_queues(self, capacity: Capacity) -> dict[PoolName, TopQueues]:
        """For each pool, the open queues that come first, whether or not it has a free slot."""
        found: dict[PoolName, TopQueues] = {}
        for known, routing, _, opens_at in self._allowed(capacity):
            if opens_at > self._now:
                continue
            if not (best := found.get(routing.pool)):
                later = self._later(known.rank, routing.pool) if self._later else iter(())
                best = found[routing.pool] = TopQueues(known.rank, [], True, later)
            if known.rank == best.rank:
                best.queues.append(known.name)
                if not _may_wait(known.spec, routing) or _breaker(known.spec, capacity):
                    found[routing.pool] = best._replace(may_wait=False)
        return found

    def _requests(self, capacity: Capacity) -> list[ClaimRequest]:
        """Share out the free slots among the open queues."""
        free, tasks_left = dict(capacity.free), capacity.tasks_left
        requests = []
        limited_jobs = set()
        in_order = self._open_in_order(capacity)
        # A task's misplaced runs may be earlier than those that have their place in its order.
        unsorted = {each.routing.names for some in in_order for each in some if _is_misplaced(each)}
        for equals in in_order:
            for index, (known, routing, _, _) in enumerate(equals):
                name, spec = known.name, known.spec
                job = _job_of(spec, routing)
                room = max(_room(spec, free[routing.pool], routing.pool, capacity), 0)
                # Rounded up, so that the queues which have waited longest get the odd slots.
                share = math.ceil(room / (len(equals) - index))
                limit = _claim_limit(name, spec, routing, share, capacity)
                is_too_soon = spec.partitioning == "ordered" and routing.names in unsorted
                if spec.kind == "task":
                    limit = min(limit, tasks_left)
                if limit <= 0 or job in limited_jobs or is_too_soon:
                    continue
                # This comes before the throttle below: what a queue leaves for the next round must
                # not go to a lower priority. Prefetched runs take no slot.
                free[routing.pool] -= min(limit, share)
                if spec.kind == "task":
                    limit = min(limit, capacity.most_tasks)
                    tasks_left -= limit
                requests.append(request := _request(known, routing, job, limit))
                # A job with a limit is asked for once in each claim.
                if routing.is_limited or request.is_limited:
                    limited_jobs.add(job)
        return requests

    def _open_in_order(self, capacity: Capacity) -> list[list[_ReadyQueue]]:
        """The queues to ask now, in groups of equals. In each, the longest unasked is first.

        The groups go by priority, then windows before tasks, then this node's own runs before
        those that were meant for others.
        """

        def precedence(queue: _ReadyQueue) -> tuple[int, bool, PoolName]:
            return queue.known.rank, bool(queue.wait), queue.routing.pool

        are_open = (each for each in self._with_room(capacity) if each.opens_at <= self._now)
        groups = groupby(sorted(are_open, key=precedence), key=precedence)
        return [list(equals) for _, equals in groups]

    def _allowed(self, capacity: Capacity) -> Iterable[_ReadyQueue]:
        """The queues whose runs this node may take at present."""
        for queue in self._queues:
            if _may_take(queue.known.name, queue.known.spec, capacity):
                yield queue

    def _with_room(self, capacity: Capacity) -> Iterable[_ReadyQueue]:
        """The allowed queues that have a free slot, or may be prefetched from."""
        for queue in self._allowed(capacity):
            known, pool = queue.known, queue.routing.pool
            room = _room(known.spec, capacity.free[pool], pool, capacity)
            if room > 0 or capacity.prefetch_limits.get(known.name):
                yield queue


def _ready_queue(
    known: _KnownQueue, routings: Mapping[str, JobRouting], capacity: Capacity
) -> _ReadyQueue | None:
    """How and when this node would take the queue's ready runs, or None if it cannot."""
    if not (routing := _routing(known.spec, routings, capacity)):
        return None
    policy, job = capacity.affinity_policy, _job_of(known.spec, routing)
    if policy and policy.ignores(known.spec):
        return None
    wait = policy.wait(known.spec, job, known.known_since) if policy else 0
    if not wait:
        return _ReadyQueue(known, routing, wait, known.ask_at)
    opens_at = max(known.ask_at, known.first, known.known_since) + wait
    return _ReadyQueue(known, routing, wait, opens_at)


def _is_misplaced(queue: _ReadyQueue) -> bool:
    return queue.known.spec.lacks(queue.routing.partitioning)


def _request(known: _KnownQueue, routing: JobRouting, job: str | None, limit: int) -> ClaimRequest:
    spec, rules = known.spec, None
    # Misplaced runs are only claimed to be moved, so no limit is for them.
    limits = _NO_LIMITS if spec.lacks(routing.partitioning) else routing.limits
    if spec.partitioning:
        is_ordered = spec.partitioning == "ordered"
        most = 1 if is_ordered else limits.partition_concurrency
        paused = routing.paused_partitions
        rules = PartitionRules(spec.job or "", is_ordered, most, limits.partition_rate, paused)
        rules = replace(rules, waits_for_unordered=is_ordered and routing.partitioning == "ordered")
    most, aliases = limits.concurrency, routing.names[1:]
    return ClaimRequest(known.name, limit, job, most, aliases, known.first, limits.rate, rules)


def rank_of(spec: QueueSpec) -> int:
    """A queue's place in line, the lowest first: by priority, and then windows before tasks."""
    rank = -2 * spec.priority
    return rank + 1 if spec.kind == "task" else rank


def _job_of(spec: QueueSpec, routing: JobRouting) -> str | None:
    """The present name of the queue's job, or None if jobs share the queue."""
    return routing.names[0] if routing.names else spec.job


def _routing(
    spec: QueueSpec, routings: Mapping[str, JobRouting], capacity: Capacity
) -> JobRouting | None:
    """How this node runs the queue's runs. None if it lacks the job, or the task is paused."""
    if spec.kind == "task" and spec.job in capacity.paused_jobs:
        return None
    return JobRouting(spec.pool) if spec.pool else routings.get(spec.job or "")


def _room(spec: QueueSpec, free: int, pool: PoolName, capacity: Capacity) -> int:
    """How many slots the queue's runs may use, if `free` of the pool's are left."""
    lent = capacity.lent.get(pool, 0)
    if spec.kind == "window":
        return free + lent
    # In a lent slot, any other task would only wait too, on yet another thread.
    return free - _WINDOW_SLOTS + (lent if spec.job in capacity.awaited else 0)


def _claim_limit(
    name: str, spec: QueueSpec, routing: JobRouting, share: int, capacity: Capacity
) -> int:
    """How many runs a queue may give: its share of the slots and its prefetch, within limits."""
    limit = min(share + capacity.prefetch_limits.get(name, 0), _batch_size(name, spec, capacity))
    return min(limit, routing.limits.concurrency or limit)


def _batch_size(name: str, spec: QueueSpec, capacity: Capacity) -> int:
    # One by one, so that a run which kills at once spares the rest, and is the last to be claimed.
    if capacity.suspects and capacity.suspects.queue == name:
        return 1
    return _HEAVY_BATCH if spec.heavy else _BATCH


def _may_wait(spec: QueueSpec, routing: JobRouting) -> bool:
    """Whether the queue's runs may be prefetched.

    A crash must not lose such a run, and it must hold no place under a limit while it waits.
    """
    is_plain = spec.kind == "task" and not (spec.suspicion or spec.heavy or spec.partitioning)
    return is_plain and routing.failover and not routing.is_limited


def _may_take(name: str, spec: QueueSpec, capacity: Capacity) -> bool:
    """Whether the trying of suspects and the node's limit on runs leave this queue open."""
    if spec.kind == "task" and not capacity.tasks_left:
        return False
    if capacity.suspects and capacity.suspects.queue == name:
        return capacity.suspects.here < capacity.suspects.most
    if (spec.suspicion or capacity.tripped) and _most_suspects(spec, capacity):
        return False
    return capacity.takes == "all" or (capacity.takes == "windows" and spec.kind == "window")


def _most_suspects(spec: QueueSpec, capacity: Capacity) -> int | None:
    """How many of the queue's runs one node may try at once. None if they are no suspects."""
    return 1 if _breaker(spec, capacity) else group_size(spec)


def _breaker(spec: QueueSpec, capacity: Capacity) -> CircuitBreaker | None:
    """The tripped circuit breaker that covers the queue, if there is one."""
    breaker = capacity.tripped.get(spec.job or "")
    return breaker if breaker and breaker.covers(spec) else None
