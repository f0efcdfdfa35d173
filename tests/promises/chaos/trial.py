"""Rounds of real faults on one store, a calm, and the checker."""

import time
from collections import Counter
from contextlib import ExitStack
from random import Random

from onbeat import StoreError
from tests.promises.chaos import faults
from tests.promises.chaos.arena import Arena
from tests.promises.checker import Violation, violations
from tests.promises.evidence import Figures
from tests.support.waiting import wait_for

NODES = 3
PATIENCE_SECONDS = 100


def random_rounds(random, count):
    """Up to two faults at a time, until there have been `count`."""
    while count > 0:
        kinds = random.sample(faults.OF_NODES, random.choice([1, 2]))
        if random.random() < 0.3:
            kinds[1:] = [random.choice(faults.OF_THE_STORE)]
        count -= len(kinds)
        yield kinds


def run_chaos(store, folder, rounds, seed, allowances):
    """Return the violations and the figures."""
    random, struck = Random(seed), Counter()
    with Arena(store, folder, seed, allowances, workers=8) as arena:
        for _ in range(NODES):
            arena.start_node(release=1)
        arena.wait_until_joined()
        arena.evidence.since = time.time()
        arena.repeat(arena.sight, 0.2)
        stop_clients = arena.repeat(arena.clients.act, 0.1)
        for kinds in rounds:
            _strike(arena, kinds, random)
            struck.update(kind.__name__ for kind in kinds)
        stop_clients()
        arena.evidence.until = time.time()
        found = _verdict(arena)
        for log in arena.logs_with_tracebacks():
            found.append(Violation("the engine expects every error", f"see {log}"))
        return found, Figures(faults=struck.total(), **struck) + arena.evidence.figures()


def _strike(arena, kinds, random):
    lease = arena.evidence.workload.node_timeout
    with ExitStack() as in_force:
        for kind, node in zip(kinds, random.sample(list(arena.nodes), len(kinds)), strict=True):
            in_force.enter_context(kind(arena, node))
        # The fault's length. A freeze always outlasts the lease.
        is_long = faults.freeze in kinds or random.random() < 0.5
        time.sleep(lease * (random.uniform(1.2, 1.8) if is_long else random.uniform(0.2, 1)))
    arena.wait_until_joined()
    # Faults that strike a cluster which is not working would prove little.
    arena.cluster.wait_for_windows(1, "tick")


def _verdict(arena):
    found = [Violation("the store comes back", "it did not answer")]

    def is_clean():
        nonlocal found
        try:
            arena.clients.resume()
            found = violations(arena.gather())
        except StoreError:
            return False
        return not found

    try:
        wait_for(is_clean, "the cluster to finish its work", PATIENCE_SECONDS, every=1)
    except AssertionError:
        return found
    return []
