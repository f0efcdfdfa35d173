"""Which run, and which job, the deaths of nodes point to. Times are the store's.

The store shows only what a dead node held, and for how long. A run that kills its process does so
at about the same point each time, and also when it is alone. A deploy or a neighbour does not.

There are two mechanisms. To find a run, *suspects* are tried in ever smaller groups. To hold back a
whole job whose runs kill nodes, each job has a `CircuitBreaker`.

A group's size is in its queue's name, so a suspect that waits costs nothing. Each round costs a
`node_timeout`, so groups are quartered and not halved. A group is claimed one by one, and after a
death its last two runs are tried alone, which finds a run that kills at once in one round. The
attempt that decides starts after a random delay, so that kills at regular times find it at another
point.

To try a run alone, the newest node takes no task for up to `node_timeout`, and nothing at all while
it watches the run. The oldest node stands still for at most `node_timeout`. If no node becomes
idle, the run starts beside others, where it can succeed but cannot be blamed.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from heapq import nlargest
from typing import NamedTuple

from msgspec import Struct

from onbeat._core.definitions import decode
from onbeat._core.errors import ConfigError
from onbeat._core.operations import Membership
from onbeat._core.partitions import parent_queue
from onbeat._core.records import KvEntry, Node, Run
from onbeat._core.time import DAY, SECOND, format_millis
from onbeat._policy.queues import QueueSpec, group_size, parse_queue_name
from onbeat._policy.run_meta import NodeDeath, read_meta

# How many of a run's latest deaths must agree. It must have been alone in all but the first.
DEATHS_TO_FAIL = 3
# From this many on, a run is a suspect even if its deaths have nothing in common.
_DEATHS_TO_SUSPECT = 4
_DEATHS_TO_BACK_OFF = 6
# Into how many groups the suspects are split. Each round costs a `node_timeout`, so halves would
# take too long.
_GROUPS = 4
# Most runs that kill do so at once, so the last of a group to be claimed are the likeliest.
_NEWEST = 2
# A job's deaths in a row: from the first of these its runs start one at a time, and from the
# second there is a pause before each.
_DEATHS_TO_TRIP, _DEATHS_TO_PAUSE = 2, 3
_MOST_TIMEOUTS_PAUSED = 60
_BREAKER_LIFE = 7 * DAY
MOST_BREAKERS = 10_000


class DeathAssessment(NamedTuple):
    """What a death means for one of the node's runs."""

    # Its latest deaths, this one included.
    deaths: tuple[NodeDeath, ...]
    # It is proved to kill its node, and so fails.
    is_cause: bool
    # How many runs like it may now share a node, or None for any number.
    group: int | None
    # How long it waits before its next attempt, if it is a suspect.
    delay: int


class CircuitBreaker(Struct, frozen=True):
    """A count of the deaths under one job, with no run of it ending in between. A stored format."""

    deaths: int
    # Those in which it had a run that had seen no death before.
    fresh: int
    # Of the latest: the node's last sign of life, the age of the job's youngest run by then, and
    # the node's `node_timeout`.
    at: int
    lasted: int
    timeout: int

    @property
    def is_tripped(self) -> bool:
        """Whether the runs that it covers start one at a time."""
        return self.deaths >= _DEATHS_TO_TRIP

    @property
    def is_pausing(self) -> bool:
        """Whether there is also a pause before each of those runs."""
        return self.deaths >= _DEATHS_TO_PAUSE

    @property
    def covers_new_runs(self) -> bool:
        """Whether it also holds back runs that have seen no death.

        A few runs that die again and again say nothing of the job's others.
        """
        return self.fresh >= _DEATHS_TO_TRIP

    @property
    def next_try(self) -> int:
        """The earliest time at which a run that it covers may start."""
        pause = _backoff(self.deaths - _DEATHS_TO_TRIP, self.timeout) if self.is_pausing else 0
        return self.at + self.timeout + pause

    def covers(self, queue: QueueSpec) -> bool:
        """Whether it holds back the runs in this queue of its job."""
        return self.is_tripped and (self.covers_new_runs or bool(queue.suspicion))

    def has_expired(self, now: int) -> bool:
        return self.at < now - _BREAKER_LIFE


def assess_death(
    node: Node, runs: Sequence[Run], membership: Membership, chance: float
) -> list[DeathAssessment]:
    """What a node's death means for each of `runs`, which are all that it held.

    `chance` is a random number from 0 to 1.
    """
    is_alone = len(runs) == 1 and not any(_died_together(node, each) for each in membership.nodes)
    in_queue = Counter(parent_queue(run.queue) for run in runs)
    has_other_jobs = len({run.job for run in runs}) > 1
    newest_suspects = nlargest(_NEWEST, (run.token for run in runs if _group_of(run)))
    found = []
    for run in runs:
        death = NodeDeath(_lasted(node, run), is_alone)
        deaths = (*read_meta(run.meta).deaths, death)[-DEATHS_TO_FAIL:]
        repeats = len(deaths) > 1 and _at_one_point(deaths[-2:], node)
        alike = in_queue[parent_queue(run.queue)]
        if group := _group_of(run):
            group = _shrunk_group(group, alike, run.token in newest_suspects)
        elif repeats or run.deaths + 1 >= _DEATHS_TO_SUSPECT:
            group = _first_group(alike, has_other_jobs)
        delay = _backoff_for_suspect(run, group, node)
        if repeats and is_alone:
            # The next death decides, so kills at regular times must find it at another point.
            delay += round(node.timeout * (0.5 + chance))
        found.append(DeathAssessment(deaths, _is_cause(deaths, node), group, delay))
    return found


def _at_one_point(deaths: Sequence[NodeDeath], node: Node) -> bool:
    """Whether these deaths came at about the same point of the run."""
    return _ages_agree([each.lasted for each in deaths], node.timeout)


def _is_cause(deaths: Sequence[NodeDeath], node: Node) -> bool:
    """Whether a run's last deaths show that it kills its nodes."""
    return (
        len(deaths) == DEATHS_TO_FAIL
        and all(each.alone for each in deaths[1:])
        and _at_one_point(deaths, node)
    )


def _first_group(in_queue: int, has_other_jobs: bool) -> int:
    """The size of a new suspect's group. Parting it from the node's other jobs may be enough."""
    return in_queue if has_other_jobs else math.ceil(in_queue / _GROUPS)


def _shrunk_group(group: int, in_queue: int, is_newest: bool) -> int:
    """The size of a suspect's group after another death. The last to start are tried alone."""
    return 1 if is_newest else min(group, math.ceil(in_queue / _GROUPS))


def _backoff_for_suspect(run: Run, group: int | None, node: Node) -> int:
    """Milliseconds that a run waits if it is tried alone and keeps seeing deaths."""
    death_count = run.deaths + 1
    if group == 1 and death_count >= _DEATHS_TO_BACK_OFF:
        return _backoff(death_count - _DEATHS_TO_BACK_OFF, node.timeout)
    return 0


def breakers_after_deaths(
    breakers: Mapping[str, CircuitBreaker], nodes: Iterable[Node], runs: Iterable[Run]
) -> dict[str, CircuitBreaker]:
    """The breakers after the deaths of these nodes. Counting a death again changes nothing."""
    held: dict[str | None, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        held[run.node][run.job].append(run)
    after = dict(breakers)
    for node in sorted(nodes, key=lambda node: (node.seen, node.id)):
        jobs = held[node.id]
        # A job that was already being tried takes the blame from those beside it.
        tripped = [job for job in jobs if job in after and after[job].is_tripped]
        for job in tripped or jobs:
            after[job] = _count_death(after.get(job), node, jobs[job], is_only_job=len(jobs) == 1)
    return after


def breakers_in(entries: Iterable[KvEntry]) -> dict[str, CircuitBreaker]:
    """Decode circuit breakers from their entries, by job. Unreadable ones are left out."""
    breakers = {}
    for entry in entries:
        with suppress(ConfigError):
            breakers[entry.key] = decode(entry.text or "", CircuitBreaker)
    return breakers


def describe_breaker(breaker: CircuitBreaker, now: int) -> str:
    """What a tripped breaker is doing to its job, in words for an operator."""
    runs = "runs" if breaker.covers_new_runs else "suspected runs"
    text = (
        f"nodes died under it {breaker.deaths} or more times in a row, "
        f"so its {runs} are tried one at a time"
    )
    wait = (breaker.next_try - now) // SECOND * SECOND
    return f"{text}, the next in {format_millis(wait)}" if wait > 0 else text


def silent_nodes(membership: Membership) -> list[Node]:
    """The nodes that may have died, as far as one can tell before their leases end."""
    nodes = [node for node in membership.nodes if node.state != "left"]
    overdue = [node for node in nodes if node.state == "alive" and is_overdue(node, membership.now)]
    since = min((node.seen for node in overdue), default=math.inf)
    return [
        node
        for node in nodes
        if node.state == "dead"
        or node in overdue
        # A replacement that has yet to renew its lease may have gone the same way.
        or (node.started > since and node.seen - node.started < _heartbeat(node.timeout))
    ]


def is_overdue(node: Node, now: int) -> bool:
    """Whether a node has missed a heartbeat."""
    return now - node.seen > _heartbeat(node.timeout) * 1.25


def time_to_clear(run: Run, breaker: CircuitBreaker | None, timeout: int) -> int:
    """For how long a suspect must run to be well past the point of the earlier deaths."""
    ages = [each.lasted for each in read_meta(run.meta).deaths[-2:]]
    return max([*ages, breaker.lasted if breaker else 0]) * 3 // 2 + 2 * _heartbeat(timeout)


def _count_death(
    old: CircuitBreaker | None, node: Node, runs: Sequence[Run], is_only_job: bool
) -> CircuitBreaker:
    """A job's breaker after the death of a node that held these of its runs."""
    at = max(node.seen, *(run.started or 0 for run in runs))
    lasted = min(_lasted(node, run) for run in runs)
    fresh = 1 if any(not run.deaths for run in runs) else 0
    if not old or old.has_expired(at):
        return CircuitBreaker(1, fresh, at, lasted, node.timeout)
    # Nodes that died together, with their host perhaps, count as one.
    if node.started <= old.at and at < old.at + old.timeout:
        return old
    fits_pattern = old.is_tripped or _ages_agree([old.lasted, lasted], node.timeout)
    # The pause grows with the number of runs that kill, and not while one of them is being proved.
    is_being_proved = old.is_pausing and is_only_job and all(map(_has_died_alone, runs))
    if fits_pattern and not is_being_proved:
        return CircuitBreaker(old.deaths + 1, old.fresh + fresh, at, lasted, node.timeout)
    return CircuitBreaker(old.deaths, old.fresh, at, lasted, node.timeout)


def _group_of(run: Run) -> int | None:
    """The size of the group that a run is tried in, or None if it is no suspect."""
    return group_size(queue) if (queue := parse_queue_name(run.queue)) else None


def _has_died_alone(run: Run) -> bool:
    return any(each.alone for each in read_meta(run.meta).deaths)


def _died_together(node: Node, other: Node) -> bool:
    is_other = other.id != node.id and other.state != "left"
    return is_other and abs(other.seen - node.seen) <= _heartbeat(node.timeout)


def _lasted(node: Node, run: Run) -> int:
    """For how long a dead node had the run. It may be up to a heartbeat too short."""
    return max(node.seen - (run.started or node.seen), 0)


def _ages_agree(ages: Sequence[int], timeout: int) -> bool:
    """Whether deaths that came this long into a run were at about the same point of it."""
    return max(ages) - min(ages) <= _heartbeat(timeout) + max(ages) // 4


def _backoff(doublings: int, timeout: int) -> int:
    return timeout * min(1 << min(doublings, 8), _MOST_TIMEOUTS_PAUSED)


def _heartbeat(timeout: int) -> int:
    """The time between the heartbeats of a node with this `node_timeout`."""
    return timeout // 5
