"""How long the console's pages take, with 10,000 jobs and a million history rows on PostgreSQL.

A node runs the jobs meanwhile. The exit status is 1 if a page's median is over 200 ms.
"""

import argparse
import os
import re
import secrets
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from random import Random

import httpx
import psycopg
from rich.console import Console
from rich.table import Table

from benchmarks.console_worker import job_name
from onbeat import Admin, Scheduler
from onbeat._core.operations import Firing
from onbeat._core.records import Run, new_run_id
from onbeat._core.time import HOUR
from onbeat._policy.stats import NodeCounts
from onbeat._shared.stats import StatsWriter
from onbeat.stores.protocols import all_jobs
from tests.support.servers import PostgresServer
from tests.support.waiting import wait_for

LIMIT_MS = 200
LIMIT_SERIES = 50_000
ROUNDS = 20
PENDING = 100_000
JOBS_AT_ONCE = 100


def past_run(job: str, due: int, random: Random) -> Run:
    state = random.choices(("succeeded", "failed", "skipped"), (96, 3, 1))[0]
    return Run(
        *(new_run_id(due, random), job, due, "window/0/0/light/threads", due, state),
        attempt=1,
        node="web-1/0123456789",
        started=due + 20,
        finished=due + 20 + random.randrange(5000),
        reason=None if state == "succeeded" else "TimeoutError: the bank did not answer",
        error="Traceback (most recent call last):\n" * 20 if state == "failed" else None,
    )


def fill(url: str, admin: Admin, rows: int) -> None:
    """Before any node runs the jobs, so that no firing here loses its race."""
    store, random, counts = admin._context.store, Random(0), NodeCounts()
    jobs = [job for job in all_jobs(store) if job.name.startswith("job-")]
    hours = range(1, rows // len(jobs) + 1)
    for start in range(0, len(jobs), JOBS_AT_ONCE):
        firings = [
            Firing(
                *(job.name, job.version, job.cursor, job.cursor, job.wake_at),
                [past_run(job.name, job.cursor - hour * HOUR, random) for hour in hours],
            )
            for job in jobs[start : start + JOBS_AT_ONCE]
        ]
        assert len(store.fire(None, firings, "").applied) == len(firings)
        for run in (run for firing in firings for run in firing.runs):
            counts.count_attempts([(run, run)], run.due)
    assert StatsWriter(store, "past").add(counts, 1, "web-1", store.members().now)
    app = Scheduler(url)
    remind = app.task(name="remind")(lambda order: None)
    app.enqueue_many(remind.using(delay=86_400 + n, key=n).prepare(n) for n in range(PENDING))
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("VACUUM ANALYZE")


def start(stack: ExitStack, *arguments: str, **options: object) -> subprocess.Popen:
    process = stack.enter_context(subprocess.Popen([sys.executable, "-m", *arguments], **options))
    stack.callback(process.terminate)
    return process


def start_console(stack: ExitStack, environment: dict[str, str]) -> str:
    arguments = "onbeat", "console", "--bind", "127.0.0.1:0"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    for line in start(stack, *arguments, env=environment, **pipes).stdout:
        if found := re.search(r"http://127\.0\.0\.1:\d+", line):
            return found[0]
    raise RuntimeError("the console did not start")


def pages(admin: Admin, jobs: int) -> list[str]:
    job, failed = job_name(jobs // 2), admin.runs(state="failed", limit=1)[0]
    return [
        "/",
        "/jobs",
        "/jobs?search=77",
        "/jobs?group=team-7",
        f"/job?name={job}",
        "/job?name=sharded",
        "/job?name=remind",
        "/runs",
        "/runs?state=failed",
        f"/runs?job={job}",
        f"/run?id={failed.id}",
        "/queue",
        "/queue?key=4242",
        "/dead-letters",
        "/nodes",
        "/locks",
        "/audit",
        "/api/v1/jobs",
        "/api/v1/runs",
    ]


def milliseconds(client: httpx.Client, page: str) -> float:
    began = time.perf_counter()
    client.get(page).raise_for_status()
    return (time.perf_counter() - began) * 1000


def scrape(client: httpx.Client) -> str:
    text = client.get("/metrics").raise_for_status().text
    series = sum(not line.startswith("#") for line in text.splitlines())
    median = statistics.median(milliseconds(client, "/metrics") for _ in range(3))
    counted = f"{series:,} series ({series / LIMIT_SERIES:.2f} of the limit of {LIMIT_SERIES:,})"
    return f"/metrics: {counted}, {len(text) / 1e6:.0f} MB, {median:.0f} ms"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--history", type=int, default=1_000_000)
    arguments, console, token = parser.parse_args(), Console(width=110), secrets.token_hex()
    with ExitStack() as stack:
        url = stack.enter_context(PostgresServer(durable=True)).url
        admin = stack.enter_context(Admin(url))
        environment = os.environ | {"ONBEAT_STORE": url, "ONBEAT_TOKEN": token}
        worker = "benchmarks.console_worker", str(arguments.jobs)
        with ExitStack() as deploy:
            start(deploy, *worker, env=environment)
            wait_for(lambda: admin.summary().jobs > arguments.jobs, "the deploy", 120)
        console.print("filling the history")
        fill(url, admin, arguments.history)
        start(stack, *worker, env=environment)
        address = start_console(stack, environment)
        wait_for(lambda: admin.runs(job="sharded", state="succeeded"), "a sharded window", 120)
        headers = {"Authorization": f"Bearer {token}", "Accept": "text/html"}
        client = stack.enter_context(httpx.Client(base_url=address, headers=headers, timeout=60))
        paths = pages(admin, arguments.jobs)
        # In turns, so that the doctor's rounds fall on every page alike.
        rounds = [[milliseconds(client, page) for page in paths] for _ in range(ROUNDS + 1)]
        scraped = scrape(client)
    table, fast = Table("Page", "First, ms", "Median", "Slowest", f"Median / {LIMIT_MS}"), True
    for page, (first, *times) in zip(paths, zip(*rounds, strict=True), strict=True):
        median = statistics.median(times)
        cells = (f"{each:.0f}" for each in (first, median, max(times)))
        table.add_row(page, *cells, f"{median / LIMIT_MS:.2f}")
        fast &= median <= LIMIT_MS
    console.print(table, scraped)
    return 0 if fast else 1


if __name__ == "__main__":
    sys.exit(main())
