"""The time from `kill -9` of a node to the start of its run on another, at default settings.

The exit status is 1 if any takeover was not faster than the mark.
"""

import argparse
import io
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, redirect_stdout
from inspect import signature
from itertools import repeat
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.console import Console
from rich.table import Table

from onbeat import Scheduler
from tests.processes.cluster import Cluster, Node
from tests.promises.chaos.arena import SERVERS

STORES = ["sqlite", *SERVERS]
# Seconds that clustered Quartz takes.
MARK = 12.6
NODE_TIMEOUT = signature(Scheduler).parameters["node_timeout"].default
# A node that has only just started judges no other. The spread is wider than a heartbeat.
SETTLING_SECONDS = (11, 15)
JOBS = {"long": {"kind": "cooperative", "every": "3650d", "failover": True}}


def measure(store: str, kills: int) -> list[float]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        url = f"sqlite:///{folder}/onbeat.db"
        if store in SERVERS:
            url = stack.enter_context(SERVERS[store]()).url
        cluster = stack.enter_context(closing(Cluster(url, "takeover", folder)))
        nodes, times = {}, []
        for name in (f"node-{number}" for number in range(kills + 1)):
            (nodes[name],) = cluster.join(name, jobs=JOBS, node_timeout=NODE_TIMEOUT)
            if len(nodes) == 2:
                times.append(_take_over(cluster, nodes))
        return times


def _take_over(cluster: Cluster, nodes: dict[str, Node]) -> float:
    earlier = len(cluster.ledger.entries())
    cluster.admin.run_now("long")
    time.sleep(random.uniform(*SETTLING_SECONDS))
    (first,) = cluster.ledger.entries()[earlier:]
    killed_at = time.time()
    nodes.pop(first.node).kill()
    second = cluster.wait_for_entry(run=first.run, attempt=2)
    cluster.admin.cancel(first.run)
    cluster.wait_for_state(second, "cancelled")
    return second.at - killed_at


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=STORES, action="append")
    parser.add_argument("--kills", type=int, default=10, help="on each store")
    arguments = parser.parse_args()
    stores = arguments.store or STORES
    # The nodes are all but idle, so the stores can be measured together.
    with redirect_stdout(io.StringIO()), ThreadPoolExecutor(len(stores)) as pool:
        results = list(pool.map(measure, stores, repeat(arguments.kills)))
    table = Table("Store", "Fastest", "Median", "Slowest", f"Slowest / {MARK} s")
    for store, times in zip(stores, results, strict=True):
        figures = (f"{pick(times):.1f} s" for pick in (min, statistics.median, max))
        table.add_row(store, *figures, f"{max(times) / MARK:.2f}")
    Console(width=110).print(table)
    return 0 if max(map(max, results)) < MARK else 1


if __name__ == "__main__":
    sys.exit(main())
