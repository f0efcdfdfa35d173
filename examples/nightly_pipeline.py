"""Run a nightly pipeline on two processes, and kill the one that is halfway through it.

    python examples/nightly_pipeline.py [STORE_URL]

Two imports lead to a job with two steps, which then fans out to a batch. Without a URL it uses a
temporary SQLite file.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from onbeat import Scheduler, current_run

T = TypeVar("T")

STORES = ["berlin", "lyon", "madrid"]
NIGHTLY = "0 2 * * *"

app = Scheduler(namespace="example", node_timeout="3s")  # On the store in $ONBEAT_STORE.


@app.cron(NIGHTLY, failover=True)
def import_orders() -> None: ...


@app.cron(NIGHTLY, failover=True)
def import_refunds() -> None: ...


def close_the_books() -> str:
    say("The books are closed.")
    return "statement 1"


def check_with_the_bank(statement: str) -> None:
    if current_run().attempt == 1:
        current_run().sleep("1h")  # Long enough to be killed.
    say(f"The bank agrees with {statement}.")


@app.job(after=[import_orders, import_refunds], failover=True)
def reconcile() -> None:
    run = current_run()
    statement = run.step("close", close_the_books)
    run.step("check", check_with_the_bank, statement)
    # With the key, an attempt that gets here again finds the same batch.
    app.batch(map(count_sales.prepare, STORES), then=send_report.prepare(), key=run.id)


@app.task
def count_sales(store: str) -> int:
    return 100 * len(store)


@app.task
def send_report() -> None:
    batch = current_run().batch
    assert batch
    say(f"{batch.succeeded} of {batch.total} stores sold {sum(batch.results())} in all.")


def say(line: str) -> None:
    print(line, flush=True)


def wait_for(find: Callable[[], T]) -> T:
    give_up_at = time.monotonic() + 120
    while not (found := find()):
        if time.monotonic() > give_up_at:
            sys.exit("The pipeline is stuck.")
        time.sleep(0.1)
    return found


def tell_the_story() -> None:
    admin = app.admin
    wait_for(lambda: len(admin.nodes()) == 2 and admin.jobs())
    for job in ("import_orders", "import_refunds"):  # Rather than wait for the night.
        admin.backfill(job, (now := datetime.now(UTC)) - timedelta(days=1), now)

    (run,) = wait_for(lambda: admin.runs(job="reconcile", state="running"))
    wait_for(lambda: admin.steps(run.id))
    (victim,) = (node for node in admin.nodes() if node.id == run.node_id)
    say("Its node is killed during the second step.")
    os.kill(victim.pid, signal.SIGKILL)

    wait_for(lambda: admin.runs(job="send_report", state="succeeded"))
    for step in admin.steps(run.id):
        say(f"The step {step.name!r} was done in attempt {step.attempt}.")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ONBEAT_STORE"] = sys.argv[1] if sys.argv[1:] else f"sqlite:///{folder}/jobs.db"
        app.admin.migrate()
        command = [sys.executable, "-m", "onbeat", "run", __file__]
        nodes = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]
        try:
            tell_the_story()
        finally:
            for node in nodes:
                node.terminate()
                node.wait()
            app.admin.close()


if __name__ == "__main__":
    main()
