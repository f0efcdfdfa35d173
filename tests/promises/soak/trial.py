"""Steady load on one store, while nodes come and go beside two that stay."""

import time
from dataclasses import replace
from itertools import cycle
from random import Random
from unittest.mock import patch

from onbeat.admin import access
from tests.promises.chaos.arena import Arena
from tests.promises.evidence import Figures
from tests.promises.soak import gauges

TASKS_PER_SECOND = 40


def run_soak(store, folder, seconds, churn_seconds=15):
    """Return the readings, the figures, and the logs that hold a traceback."""
    history = max(seconds / 30, 1)
    arena = Arena(store, folder, seed=0, allowances=None, history=history)
    # A task that no node can run would be kept for ever, as it should be.
    workload = arena.evidence.workload
    shapes = [shape for shape in workload.shapes if 1 in shape.releases]
    arena.evidence.workload = replace(workload, shapes=shapes)
    # The operator acts every second. Like the history, that record is kept for less than the soak.
    with patch.object(access, "_CHANGES_KEPT", round(history * 1000)), arena:
        stayers = [arena.start_node(release=1) for _ in range(2)]
        arena.start_node(release=1)
        arena.wait_until_joined()
        kills = cycle([True, False])

        def replace_a_node():
            arena.end_node(next(iter(arena.nodes.keys() - stayers)), kill=next(kills))
            arena.nodes[arena.start_node(release=1)].wait_until_joined()

        stops = [
            arena.repeat(arena.clients.act, 0.1),
            arena.repeat(lambda: arena.clients.enqueue_batch("mail", TASKS_PER_SECOND), 1),
            arena.repeat(arena.clients.discard_dead_letters, seconds / 60),
            arena.repeat(replace_a_node, churn_seconds),
        ]
        pids, began, readings = [arena.nodes[n].process.pid for n in stayers], time.time(), []
        for moment in _moments(seconds):
            time.sleep(max(began + moment - time.time(), 0))
            assert all(arena.nodes[n].process.poll() is None for n in stayers), "a node has exited"
            readings.append(gauges.read(arena.server, pids))
        for stop in stops:
            stop()
        starts = arena.cluster.ledger.entries("started")
        # An idle node would level off too.
        lately = {entry.node for entry in starts if entry.at > began + seconds * 2 / 3}
        assert lately.issuperset(stayers), f"only {lately} worked in the last third"
        runs = {entry.run for entry in starts}
        figures = Figures(runs=len(runs), nodes=len(arena.evidence.processes))
        return readings, figures, arena.logs_with_tracebacks()


def _moments(seconds):
    """When to take readings: at a random point of each second, and at the end.

    ZooKeeper's log doubles between snapshots, so rare or regular readings could all catch it full.
    """
    random = Random(0)
    return [*(second + random.random() for second in range(int(seconds))), seconds]
