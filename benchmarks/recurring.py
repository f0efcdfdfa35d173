"""Thousands of jobs that each fire every second, on two worker processes and a durable store.

Every count comes from what the handlers noted. The exit status is 1 if any window was missed or
ran twice.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
from array import array
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.console import Console
from rich.table import Table

from onbeat import Admin
from tests.support.servers import PostgresServer, RedisServer
from tests.support.waiting import wait_for

SERVERS = {"postgresql": PostgresServer, "redis": RedisServer}
PROCESSES = 2
WARM_UP_SECONDS = 5


@dataclass
class Result:
    expected: int
    missed: int
    duplicates: int
    lateness: list[float]
    busy_cores: float


def measure(store: str, handlers: str, jobs: int, seconds: int, options: dict[str, int]) -> Result:
    with ExitStack() as stack:
        server = stack.enter_context(SERVERS[store](durable=True))
        folder = Path(stack.enter_context(TemporaryDirectory()))
        admin = stack.enter_context(Admin(server.url))
        ledgers = [folder / str(number) for number in range(PROCESSES)]
        command = [sys.executable, "-m", "benchmarks.recurring_worker", str(jobs), handlers]
        workers = []
        for ledger in ledgers:
            worker = subprocess.Popen(
                [*command, json.dumps(options), ledger],
                env=os.environ | {"ONBEAT_STORE": server.url},
            )
            stack.callback(worker.wait)
            stack.callback(worker.kill)
            workers.append(worker)
        wait_for(lambda: len(admin.nodes()) == PROCESSES and admin.runs(limit=1), "the first run")
        first = math.ceil(time.time()) + WARM_UP_SECONDS
        time.sleep(first - time.time())
        busy_before = _busy_seconds()
        time.sleep(seconds)
        busy_cores = (_busy_seconds() - busy_before) / seconds
        # Lets the last window's runs end, so that a late one does not count as missed.
        time.sleep(2)
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.wait(60)
        notes = array("d", b"".join(ledger.read_bytes() for ledger in ledgers))
    calls = list(zip(notes[0::3], notes[1::3], notes[2::3], strict=True))
    counts = Counter((job, due) for job, due, _ in calls)
    measured = range(first, first + seconds)
    return Result(
        expected=jobs * seconds,
        missed=jobs * seconds - sum(int(due) in measured for _, due in counts),
        duplicates=len(calls) - len(counts),
        lateness=[started - due for _, due, started in calls if int(due) in measured],
        busy_cores=busy_cores,
    )


def _busy_seconds() -> float:
    """CPU time used by the whole machine, the store included. Linux only."""
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=5000)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--store", choices=SERVERS, action="append")
    parser.add_argument("--handlers", choices=["plain", "coroutine"], action="append")
    # A job without failover is claimed only for a free slot, so this is also the size of a batch.
    parser.add_argument("--workers", type=int, default=128, help="threads per node")
    arguments = parser.parse_args()
    options = {"workers": arguments.workers}
    console, clean = Console(width=110), True
    table = Table(
        *("Store", "Handlers", "Runs/s", "Of expected", "Missed", "Twice"),
        *("Late p50", "Late p99", "Cores busy"),
    )
    for store in arguments.store or SERVERS:
        for handlers in arguments.handlers or ["plain", "coroutine"]:
            console.print(f"{arguments.jobs:,} {handlers} jobs on {store}, {arguments.seconds} s")
            result = measure(store, handlers, arguments.jobs, arguments.seconds, options)
            ran, late = (
                result.expected - result.missed,
                statistics.quantiles(result.lateness, n=100),
            )
            table.add_row(
                *(
                    store,
                    handlers,
                    f"{ran / arguments.seconds:,.0f}",
                    f"{ran / result.expected:.2%}",
                ),
                *(f"{result.missed:,}", f"{result.duplicates:,}"),
                *(
                    f"{late[49] * 1000:.0f} ms",
                    f"{late[98] * 1000:.0f} ms",
                    f"{result.busy_cores:.2f}",
                ),
            )
            clean &= not result.missed and not result.duplicates
    console.print(table)
    return 0 if clean else 1


if __name__ == "__main__":
    sys.exit(main())
