"""Claim time and a node's memory with a million tasks pending, against ten thousand.

Half of the tasks are due. The other half wait, each under a key. The exit status is 1 if either
figure grows by more than half.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from tempfile import TemporaryDirectory

from rich.console import Console
from rich.table import Table

from onbeat import Scheduler
from tests.support.servers import MariadbServer, PostgresServer, RedisServer

SERVERS = {"postgresql": PostgresServer, "mysql": MariadbServer, "redis": RedisServer}
FEW = 10_000
ROUNDS = 7
RUNS_PER_ROUND = 3000
MOST_GROWTH = 1.5


def filled_store(stack: ExitStack, store: str, pending: int) -> str:
    if store == "sqlite":
        url = f"sqlite:///{stack.enter_context(TemporaryDirectory())}/onbeat.db"
    else:
        url = stack.enter_context(SERVERS[store](durable=True)).url
    enqueue(url, due=pending // 2, later=pending // 2)
    return url


def enqueue(url: str, due: int, later: int = 0) -> None:
    app = Scheduler(url)

    @app.task
    def cancel_unpaid(order_id: int) -> None: ...

    app.enqueue_many(cancel_unpaid.using(delay="1d", key=n).prepare(n) for n in range(later))
    app.enqueue_many(cancel_unpaid.prepare(n) for n in range(due))
    app.admin.close()


def run_node(url: str) -> dict[str, float]:
    enqueue(url, due=RUNS_PER_ROUND)
    command = [sys.executable, "-m", "benchmarks.backlog_worker", str(RUNS_PER_ROUND)]
    return json.loads(subprocess.check_output(command, env=os.environ | {"ONBEAT_STORE": url}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pending", type=int, default=1_000_000)
    parser.add_argument("--store", choices=["sqlite", *SERVERS], action="append")
    arguments = parser.parse_args()
    console, flat = Console(width=110), True
    table = Table("Store", "Claim µs a run, few", "many", "Ratio", "Node MiB, few", "many", "Ratio")
    for store in arguments.store or ["sqlite", *SERVERS]:
        with ExitStack() as stack:
            began = time.monotonic()
            urls = [filled_store(stack, store, size) for size in (FEW, arguments.pending)]
            console.print(f"{store}: filled in {time.monotonic() - began:.0f} s")
            # In turns, so that whatever else the machine does falls on both alike.
            rounds = [[run_node(url) for url in urls] for _ in range(ROUNDS)]
        cells = []
        for figure in ("claim_us", "peak_mib"):
            few, many = (
                statistics.median(each[side][figure] for each in rounds) for side in (0, 1)
            )
            cells += [f"{few:.2f}", f"{many:.2f}", f"{many / few:.2f}"]
            flat &= many / few <= MOST_GROWTH
        table.add_row(store, *cells)
    console.print(table)
    return 0 if flat else 1


if __name__ == "__main__":
    sys.exit(main())
